//! Supervised training of a classifier: the cross-entropy of a class, or the squared error of a number.

use hasten::{Loss, Pass, Result, Tensor};
use hasten_models::{Label, Labels, Task, label_loss};
use hasten_report::scores::{accuracy, macro_f1, pearson};
use serde::{Deserialize, Serialize};

use super::{Context, Kind, Objective};
use crate::data::{Item, RecordKind, sequences_of};
use crate::scoring::{MustStop, Sample, Scorer, Scores};

pub(super) const KIND: Kind = Kind {
    name: "sft",
    title: "supervised training",
    tasks: &[Task::Classify],
    records: RecordKind::Labelled,
    options: &[],
    infer: |_| Some("the model learns labels".to_owned()),
    turns_dropout_off: false,
    batch_size: None,
    learning_rates: None,
    new: |_| Ok(Box::new(Classify)),
};

pub(super) struct Classify;

/// What a model made of a held-out batch. A class is its position.
#[derive(Deserialize, Serialize)]
struct BatchResult {
    loss_sum: f64,
    predictions: Vec<f64>,
    labels: Vec<f64>,
}

/// The class with the highest logit, or the one output.
pub(crate) fn predictions(logits: &Tensor) -> Result<Vec<f64>> {
    let [_, outputs] = logits.dims()?;
    if outputs == 1 { logits.to_vec() } else { logits.argmax(1)?.to_vec() }
}

pub(crate) fn label_name(labels: Option<&Labels>, prediction: f64) -> String {
    match labels {
        Some(Labels::Classes(names)) => names.get(prediction as usize).cloned().unwrap_or_default(),
        _ => format!("{prediction:.4}"),
    }
}

impl Objective for Classify {
    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let examples = sequences_of(items);
        Ok(Loss::new(label_loss(&context.model.logits(pass, &examples)?, &examples)?, examples.len()))
    }

    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        let results = scorer.map_batches(must_stop, |pass, items| {
            let examples = sequences_of(items);
            let logits = scorer.context.model.logits(pass, &examples)?;
            let labels = examples.iter().map(|example| match example.label {
                Some(Label::Class(class)) => class.into(),
                Some(Label::Value(value)) => value.into(),
                _ => f64::NAN,
            });
            let loss_sum = label_loss(&logits, &examples)?.item()?;
            Ok(BatchResult { loss_sum, predictions: predictions(&logits)?, labels: labels.collect() })
        })?;
        let Some(results) = results else { return Ok(None) };

        let predicted: Vec<f64> = results.iter().flat_map(|result| result.predictions.iter().copied()).collect();
        let expected: Vec<f64> = results.iter().flat_map(|result| result.labels.iter().copied()).collect();
        let loss_sum: f64 = results.iter().map(|result| result.loss_sum).sum();
        let mut values = vec![("loss", loss_sum / expected.len() as f64)];
        let labels = scorer.data.labels();
        if let Some(Labels::Classes(_)) = labels {
            let [predicted, expected] =
                [&predicted, &expected].map(|classes| classes.iter().map(|class| *class as usize).collect::<Vec<_>>());
            values.push(("accuracy", accuracy(&predicted, &expected)));
            values.push(("f1", macro_f1(&predicted, &expected)));
        } else {
            values.push(("pearson", pearson(&predicted, &expected)));
        }
        let outputs = predicted.iter().map(|prediction| label_name(labels, *prediction));
        Ok(Some(scorer.scores(values).with_outputs(outputs)))
    }

    fn samples(&self, scorer: &Scorer, results: &Scores) -> Result<Vec<Sample>> {
        Ok(scorer.samples_of(results))
    }
}
