//! From the labels as a file writes them to a classifier's outputs, which are known only once all have been seen.

use std::collections::HashMap;

use hasten::{Result, refuse};
use hasten_models::{Label, Labels};

use crate::finetune::announce::say;

const MOST_CLASSES: usize = 10_000;

/// A label before the outputs are known: its number among those seen, and its value if it is a number.
pub(super) type Provisional = (u32, f32);

pub(crate) enum Expected<'a> {
    /// Those of a trained model. Any other is a fault of its row.
    Exactly(&'a Labels),
    /// Whatever the data has: in the order of the model's own if it has them all. `as_values` is the user's word.
    Any { own: Option<&'a Labels>, as_values: Option<bool> },
}

pub(super) struct Seen<'a> {
    expected: Expected<'a>,
    numbers: HashMap<String, u32>,
    /// The first label that is no number.
    word: Option<String>,
    rows: usize,
    /// The rows whose label looks like a fraction, with a point or a comma.
    fractions: usize,
    has_too_many: bool,
}

fn number(name: &str) -> Option<f64> {
    name.parse::<f64>().ok().filter(|number| (*number as f32).is_finite())
}

/// A class is known by its name, or by its position if no class has a number for a name.
fn position(names: &[String], name: &str) -> Option<u32> {
    let by_number =
        || name.parse().ok().filter(|at| *at < names.len() && names.iter().all(|name| number(name).is_none()));
    names.iter().position(|known| known == name).or_else(by_number).map(|at| at as u32)
}

impl<'a> Seen<'a> {
    pub(super) fn new(expected: Expected<'a>) -> Self {
        Self { expected, numbers: HashMap::new(), word: None, rows: 0, fractions: 0, has_too_many: false }
    }

    pub(super) fn add(&mut self, written: &str) -> Result<Provisional, String> {
        let value = number(written);
        // A spreadsheet writes the class 1 as 1.0.
        let name = written.strip_suffix(".0").filter(|_| value.is_some()).unwrap_or(written);
        let shown = || name.chars().take(80).collect::<String>();
        match self.expected {
            Expected::Exactly(Labels::Value) | Expected::Any { as_values: Some(true), .. } if value.is_none() => {
                return Err(format!("has the label {:?}, where a number is needed.", shown()));
            }
            Expected::Exactly(Labels::Classes(names))
                if !self.numbers.contains_key(name) && position(names, name).is_none() =>
            {
                return Err(format!("has the label {:?}, which is not among the model's {}.", shown(), names.len()));
            }
            _ => {}
        }
        self.word = self.word.take().or(value.is_none().then(shown));
        self.rows += 1;
        self.fractions += usize::from(number(&written.replacen(',', ".", 1)).is_some_and(|value| value.fract() != 0.0));
        let next = self.numbers.len();
        let seen = match self.numbers.get(name) {
            Some(seen) => *seen,
            None if next < MOST_CLASSES => *self.numbers.entry(name.to_owned()).or_insert(next as u32),
            None => {
                self.has_too_many = true;
                0
            }
        };
        Ok((seen, value.unwrap_or_default() as f32))
    }

    pub(super) fn settle(self) -> Result<Outputs> {
        let has_words = self.word.is_some();
        let labels = match self.expected {
            Expected::Exactly(labels) => labels.clone(),
            Expected::Any { own, as_values }
                if as_values.unwrap_or(!has_words && (self.fractions > 0 || own == Some(&Labels::Value))) =>
            {
                Labels::Value
            }
            Expected::Any { as_values: None, .. }
                if let Some(word) = self.word.as_ref().filter(|_| 2 * self.fractions > self.rows) =>
            {
                refuse!(
                    "most labels look like fractions, but {word:?} is no number. Mend it, or for classes pass --regression=false."
                )
            }
            _ if self.has_too_many => refuse!(
                "there are more than {MOST_CLASSES} different labels. Check --target, or for numbers pass --regression."
            ),
            Expected::Any { own: Some(own @ Labels::Classes(names)), .. }
                if self.numbers.keys().all(|name| {
                    names.contains(name) || (position(names, name).is_some() && self.numbers.len() == names.len())
                }) =>
            {
                own.clone()
            }
            Expected::Any { .. } => {
                let mut names: Vec<_> = self.numbers.keys().cloned().collect();
                let value = |name: &str| number(name).filter(|_| !has_words).unwrap_or_default();
                names.sort_by(|first, second| value(first).total_cmp(&value(second)).then(first.cmp(second)));
                Labels::Classes(names)
            }
        };
        let mut classes = vec![0; self.numbers.len()];
        if let Labels::Classes(names) = &labels {
            if self.numbers.keys().any(|name| !names.contains(name)) {
                let shown: Vec<_> =
                    names.iter().enumerate().take(5).map(|(at, name)| format!("{at} is {name:?}")).collect();
                say(format_args!(
                    "Notice: numbers are taken for the positions of the model's classes, where {}",
                    shown.join(", ")
                ));
            }
            self.numbers
                .iter()
                .for_each(|(name, seen)| classes[*seen as usize] = position(names, name).unwrap_or_default());
        }
        Ok(Outputs { labels, classes })
    }
}

pub(crate) struct Outputs {
    pub(crate) labels: Labels,
    /// For each label in the order that they were seen.
    classes: Vec<u32>,
}

impl Outputs {
    pub(super) fn label(&self, (seen, value): Provisional) -> Label {
        if self.labels == Labels::Value { Label::Value(value) } else { Label::Class(self.classes[seen as usize]) }
    }
}
