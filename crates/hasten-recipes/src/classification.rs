//! From a classifier's logits to its labels and their probabilities, as transformers' pipeline gives them.

use hasten::{DType, Result, Tensor, refuse};
use hasten_models::{Label, Labels};
use serde_json::Value;

/// What a classifier says of one text.
pub(crate) struct Classification {
    pub(crate) label: Label,
    /// Of each class. A number has none.
    pub(crate) probabilities: Vec<f32>,
}

/// Refuses a `--threshold` that a classifier with these labels would not use.
pub(crate) fn check_threshold(threshold: Option<f64>, labels: Option<&Labels>) -> Result<()> {
    if threshold.is_some() && labels.is_some_and(|labels| !labels.is_multi_label()) {
        refuse!("--threshold is for a multi-label classifier, and this one gives each text one label. Leave it out.");
    }
    Ok(())
}

/// One for each row of logits. With several labels, a text gets those whose probability reaches the `threshold`.
pub(crate) fn classify(logits: &Tensor, labels: &Labels, threshold: f64) -> Result<Vec<Classification>> {
    let [_, num_labels] = logits.dims()?;
    let logits = logits.to_dtype(DType::F32)?;
    let mut results = Vec::new();
    match labels {
        Labels::Classes(_) => {
            let probabilities = logits.softmax(1)?.to_vec::<f32>()?;
            for (row, class) in probabilities.chunks(num_labels).zip(logits.argmax(1)?.to_vec::<i64>()?) {
                results.push(Classification { label: Label::Class(class as u32), probabilities: row.to_vec() });
            }
        }
        Labels::MultiLabel(_) => {
            for row in logits.sigmoid()?.to_vec::<f32>()?.chunks(num_labels) {
                let classes = (0..).zip(row).filter(|(_, probability)| **probability >= threshold as f32);
                let label = Label::Classes(classes.map(|(class, _)| class).collect());
                results.push(Classification { label, probabilities: row.to_vec() });
            }
        }
        _ => {
            for value in logits.to_vec::<f32>()? {
                results.push(Classification { label: Label::Value(value), probabilities: Vec::new() });
            }
        }
    }
    Ok(results)
}

/// A class's name, a list of names, or a number.
pub(crate) fn label_as_json(labels: &Labels, label: &Label) -> Value {
    let name = |class: &u32| labels.names().get(*class as usize).cloned().unwrap_or_default();
    match label {
        Label::Class(class) => name(class).into(),
        Label::Classes(classes) => classes.iter().map(name).collect(),
        Label::Value(value) => number(*value),
        _ => Value::Null,
    }
}

/// The same to print. A list stays JSON, since a name may have any separator in it.
pub(crate) fn label_as_text(labels: &Labels, label: &Label) -> String {
    if let Label::Value(value) = label {
        return format!("{value:.4}");
    }
    match label_as_json(labels, label) {
        Value::String(name) => name,
        list => list.to_string(),
    }
}

/// With only the digits that 32 bits hold: 0.1, and not 0.10000000149011612.
pub(crate) fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}
