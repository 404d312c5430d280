//! The scores of each class, for programs.

use serde_json::{Map, Value, json};

use super::{ClassScore, ClassScores};

/// A whole matrix of 10,000 classes would be 200 MB of zeros.
const LARGEST_MATRIX: usize = 1000;

impl ClassScores {
    /// `per_class`, `confusion_matrix` in the same order, and for one label an example `mistakes`.
    pub fn to_json(&self) -> Map<String, Value> {
        let per_class = self.classes.iter().map(|class| {
            json!({
                "label": class.label,
                "precision": class.precision(),
                "recall": class.recall(),
                "f1": class.f1(),
                "support": class.support(),
            })
        });
        let mut keys = Map::new();
        keys.insert("per_class".to_owned(), per_class.collect());
        if self.confusions.is_none() {
            let matrices = self.classes.iter().map(|class| self.one_against_rest(class));
            keys.insert("confusion_matrix".to_owned(), matrices.collect());
            return keys;
        }
        let label = |class: usize| &self.classes[class].label;
        let mistakes = self.mistakes().into_iter().map(
            |cell| json!({ "expected": label(cell.expected), "predicted": label(cell.predicted), "count": cell.count }),
        );
        keys.insert("confusion_matrix".to_owned(), json!(self.matrix(LARGEST_MATRIX)));
        keys.insert("mistakes".to_owned(), mistakes.collect());
        keys
    }

    /// As in scikit-learn's `multilabel_confusion_matrix`.
    fn one_against_rest(&self, class: &ClassScore) -> Value {
        let true_negatives = self.examples.saturating_sub(class.support() + class.false_positives);
        json!([[true_negatives, class.false_positives], [class.false_negatives, class.true_positives]])
    }
}
