//! Precision, recall and F1 for each class, and which classes are taken for which. All are as in scikit-learn, with
//! `zero_division=0`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What a classifier made of some examples, as counts. It displays as tables for a terminal.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClassScores {
    /// How many examples were scored.
    pub examples: usize,
    /// In the model's order.
    pub classes: Vec<ClassScore>,
    /// The cells of the confusion matrix that are not 0. `None` if an example may have several labels.
    pub confusions: Option<Vec<Confusion>>,
}

/// The counts of one class.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClassScore {
    /// The class's name.
    pub label: String,
    /// The examples that have it, and were given it.
    pub true_positives: usize,
    /// The examples that were given it wrongly.
    pub false_positives: usize,
    /// The examples that have it, and were not given it.
    pub false_negatives: usize,
}

/// A cell of a confusion matrix. A class is its position in [`ClassScores::classes`].
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Confusion {
    /// The class that the examples have.
    pub expected: usize,
    /// The class that they were given.
    pub predicted: usize,
    /// How many they are.
    pub count: usize,
}

fn ratio(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl ClassScore {
    fn new(label: &str) -> Self {
        Self { label: label.to_owned(), ..Self::default() }
    }

    /// The examples that have this class.
    pub fn support(&self) -> usize {
        self.true_positives + self.false_negatives
    }

    /// The share of its predictions that are right.
    pub fn precision(&self) -> f64 {
        ratio(self.true_positives, self.true_positives + self.false_positives)
    }

    /// The share of its examples that are found.
    pub fn recall(&self) -> f64 {
        ratio(self.true_positives, self.support())
    }

    /// The harmonic mean of precision and recall.
    pub fn f1(&self) -> f64 {
        ratio(2 * self.true_positives, 2 * self.true_positives + self.false_positives + self.false_negatives)
    }
}

impl ClassScores {
    /// For examples with one class each, which is a position in `names`. A class that is in neither list is left out.
    pub fn single_label(names: &[String], predicted: &[usize], expected: &[usize]) -> Self {
        let mut cells = BTreeMap::<(usize, usize), usize>::new();
        for (&predicted, &expected) in predicted.iter().zip(expected) {
            *cells.entry((expected, predicted)).or_default() += 1;
        }
        let occurring: BTreeSet<usize> =
            cells.keys().flat_map(|&(expected, predicted)| [expected, predicted]).collect();
        let occurring = Vec::from_iter(occurring);
        let name = |class: usize| names.get(class).map_or("", String::as_str);
        let mut classes: Vec<_> = occurring.iter().map(|class| ClassScore::new(name(*class))).collect();

        let mut confusions = Vec::new();
        for (&(expected, predicted), &count) in &cells {
            let expected = occurring.partition_point(|class| *class < expected);
            let predicted = occurring.partition_point(|class| *class < predicted);
            if predicted == expected {
                classes[expected].true_positives += count;
            } else {
                classes[expected].false_negatives += count;
                classes[predicted].false_positives += count;
            }
            confusions.push(Confusion { expected, predicted, count });
        }
        Self { examples: cells.values().sum(), classes, confusions: Some(confusions) }
    }

    /// For examples with any number of classes each. All of `names` are scored.
    pub fn multi_label(names: &[String], predicted: &[BTreeSet<usize>], expected: &[BTreeSet<usize>]) -> Self {
        let mut classes: Vec<_> = names.iter().map(|name| ClassScore::new(name)).collect();
        for (predicted, expected) in predicted.iter().zip(expected) {
            for class in predicted.union(expected) {
                let Some(counts) = classes.get_mut(*class) else { continue };
                if !expected.contains(class) {
                    counts.false_positives += 1;
                } else if predicted.contains(class) {
                    counts.true_positives += 1;
                } else {
                    counts.false_negatives += 1;
                }
            }
        }
        Self { examples: predicted.len().min(expected.len()), classes, confusions: None }
    }

    /// The mean of the classes' F1.
    pub fn macro_f1(&self) -> f64 {
        self.classes.iter().fold(0.0, |sum, class| sum + class.f1()) / self.classes.len().max(1) as f64
    }

    /// The F1 of all the classes' counts together.
    pub fn micro_f1(&self) -> f64 {
        let mut total = ClassScore::default();
        for class in &self.classes {
            total.true_positives += class.true_positives;
            total.false_positives += class.false_positives;
            total.false_negatives += class.false_negatives;
        }
        total.f1()
    }

    /// A row for each expected class, and a column for each predicted one. `None` for more than `most` classes, and for
    /// several labels.
    pub(crate) fn matrix(&self, most: usize) -> Option<Vec<Vec<usize>>> {
        let size = self.classes.len();
        if size > most || self.confusions.is_none() {
            return None;
        }
        let mut rows = vec![vec![0; size]; size];
        for cell in self.cells() {
            rows[cell.expected][cell.predicted] = cell.count;
        }
        Some(rows)
    }

    /// Counts that were read from a file may name a class that is not there.
    pub(crate) fn cells(&self) -> impl Iterator<Item = &Confusion> {
        self.confusions.iter().flatten().filter(|cell| cell.expected.max(cell.predicted) < self.classes.len())
    }

    /// The cells off the diagonal, the largest first.
    pub(crate) fn mistakes(&self) -> Vec<&Confusion> {
        let mut mistakes: Vec<_> = self.cells().filter(|cell| cell.expected != cell.predicted).collect();
        mistakes.sort_by_key(|cell| Reverse(cell.count));
        mistakes
    }

    /// The classes by rising F1, and then by their mistakes. Those that nothing has or was given come last.
    pub(crate) fn weakest_first(&self) -> Vec<&ClassScore> {
        let mistakes = |class: &ClassScore| class.false_positives + class.false_negatives;
        let mut classes: Vec<_> = self.classes.iter().collect();
        classes.sort_by_key(|class| Reverse(mistakes(class)));
        classes.sort_by(|first, second| first.f1().total_cmp(&second.f1()));
        classes.sort_by_key(|class| class.true_positives + mistakes(class) == 0);
        classes
    }

    /// All the classes in order, or if there are more than `most`, so many of the weakest.
    pub(crate) fn at_most(&self, most: usize) -> Vec<&ClassScore> {
        if self.classes.len() <= most {
            return self.classes.iter().collect();
        }
        self.weakest_first().into_iter().take(most).collect()
    }
}
