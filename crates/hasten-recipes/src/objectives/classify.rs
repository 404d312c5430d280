//! Supervised training of a classifier: the cross-entropy of a class, the binary cross-entropy of each of several labels,
//! or the squared error of a number.

use std::collections::BTreeSet;

use hasten::{Loss, Pass, Result, Run, bug};
use hasten_models::{Label, Labels, Task, label_loss, weighted_label_loss};
use hasten_report::scores::{ClassScores, accuracy, exact_match, macro_f1, pearson};
use serde::{Deserialize, Serialize};

use super::class_weights::ClassWeights;
use super::{Context, Kind, Objective, Phase, Prepared, Setup};
use crate::classification::{check_threshold, classify, label_as_text};
use crate::data::{Data, Item, Items, RecordKind, sequences_of};
use crate::scoring::{MustStop, Sample, Scorer, Scores};

pub(super) const KIND: Kind = Kind {
    name: "sft",
    title: "supervised training",
    tasks: &[Task::Classify],
    records: RecordKind::Labelled,
    options: &["class_weights"],
    infer: |_| Some("the model learns labels".to_owned()),
    turns_dropout_off: false,
    batch_size: None,
    learning_rates: None,
    new,
};

pub(super) struct Classify {
    asked_weights: Option<ClassWeights>,
    /// What those come to for each class, once the data has been read.
    weights: Option<Vec<f32>>,
    /// Any `--threshold`. The model's usage has the one that applies.
    threshold: Option<f64>,
}

pub(super) static UNWEIGHTED: Classify = Classify { asked_weights: None, weights: None, threshold: None };

/// What a model made of a held-out batch.
#[derive(Default, Deserialize, Serialize)]
struct BatchResult {
    loss_sum: f64,
    predicted: Vec<Label>,
    expected: Vec<Label>,
}

fn new(setup: &Setup) -> Result<Box<dyn Objective>> {
    let asked_weights = ClassWeights::parse(&setup.flags.objective.class_weights)?;
    Ok(Box::new(Classify { asked_weights, weights: None, threshold: setup.flags.rows.labels.threshold }))
}

impl Objective for Classify {
    fn settings(&self) -> Vec<(&'static str, String)> {
        let weights = self.asked_weights.as_ref().map(|weights| ("class weights", weights.to_string()));
        let threshold = self.threshold.map(|threshold| ("threshold", threshold.to_string()));
        weights.into_iter().chain(threshold).collect()
    }

    fn fit_to(&mut self, data: &Data) -> Result<()> {
        check_threshold(self.threshold, data.labels())?;
        if let Some(asked) = &self.asked_weights
            && let Some(outputs) = &data.items.outputs
        {
            self.weights = Some(asked.resolve(&data.items, outputs)?);
        }
        Ok(())
    }

    /// A setting would not tell a resume that weights have been added or taken away.
    fn attach_to(&self, _context: &Context, run: &mut Run<Items>) -> Result<()> {
        if let Some(weights) = &self.asked_weights {
            run.identify("weighting of the classes", weights);
        }
        Ok(())
    }

    /// PyTorch's `CrossEntropyLoss` divides by the sum of the batch's weights, where the step divides by its size. Each
    /// item carries the ratio of the two. `BCEWithLogitsLoss` divides by the size too.
    fn prepare(&self, _context: &Context, _phase: Phase, mut batch: Vec<Item>) -> Result<Prepared> {
        if let Some(weights) = &self.weights {
            let weight_of = |item: &Item| match item.sequences[0].label {
                Some(Label::Class(class)) => f64::from(weights[class as usize]),
                _ => 1.0,
            };
            let ratio = batch.len() as f64 / batch.iter().map(weight_of).sum::<f64>();
            for item in &mut batch {
                item.weight = ratio;
            }
        }
        Ok(Prepared::of(batch))
    }

    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let examples = sequences_of(items);
        let logits = context.model.logits(pass, &examples)?;
        let mut sum = weighted_label_loss(&logits, &examples, self.weights.as_deref())?;
        if self.weights.is_some() {
            sum = sum.scale(items[0].weight)?;
        }
        Ok(Loss::new(sum, examples.len()))
    }

    /// The loss is not weighted, so that it is the one that `evaluate` gives, whatever the run's weights.
    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        let Some(labels) = scorer.data.labels() else { bug!("a classifier's data has no labels") };
        let threshold = scorer.context.pretrained.usage().threshold();
        let results = scorer.map_batches(must_stop, |pass, items| {
            let examples = sequences_of(items);
            let logits = scorer.context.model.logits(pass, &examples)?;
            Ok(BatchResult {
                loss_sum: label_loss(&logits, &examples)?.item()?,
                predicted: classify(&logits, labels, threshold)?.into_iter().map(|result| result.label).collect(),
                expected: examples.into_iter().filter_map(|example| example.label).collect(),
            })
        })?;
        let Some(results) = results else { return Ok(None) };

        let mut all = BatchResult::default();
        for result in results {
            all.loss_sum += result.loss_sum;
            all.predicted.extend(result.predicted);
            all.expected.extend(result.expected);
        }
        let mut values = vec![("loss", all.loss_sum / all.expected.len() as f64)];
        let classes = add_scores(&mut values, labels, &all);
        let outputs = all.predicted.iter().map(|label| label_as_text(labels, label));
        Ok(Some(scorer.scores(values).with_outputs(outputs).with_classes(classes)))
    }

    fn samples(&self, scorer: &Scorer, results: &Scores) -> Result<Vec<Sample>> {
        Ok(scorer.samples_of(results))
    }
}

/// Adds the scores that suit the labels, and gives those of each class if there are classes.
fn add_scores(values: &mut Vec<(&str, f64)>, labels: &Labels, all: &BatchResult) -> Option<ClassScores> {
    let BatchResult { predicted, expected, .. } = all;
    match labels {
        Labels::Classes(names) => {
            let predicted: Vec<_> = predicted.iter().flat_map(classes_of).collect();
            let expected: Vec<_> = expected.iter().flat_map(classes_of).collect();
            values.push(("accuracy", accuracy(&predicted, &expected)));
            values.push(("f1", macro_f1(&predicted, &expected)));
            Some(ClassScores::single_label(names, &predicted, &expected))
        }
        Labels::MultiLabel(names) => {
            let predicted: Vec<_> = predicted.iter().map(classes_of).collect();
            let expected: Vec<_> = expected.iter().map(classes_of).collect();
            let classes = ClassScores::multi_label(names, &predicted, &expected);
            values.push(("micro_f1", classes.micro_f1()));
            values.push(("macro_f1", classes.macro_f1()));
            values.push(("exact_match", exact_match(&predicted, &expected)));
            Some(classes)
        }
        _ => {
            let predicted: Vec<_> = predicted.iter().map(value_of).collect();
            let expected: Vec<_> = expected.iter().map(value_of).collect();
            values.push(("pearson", pearson(&predicted, &expected)));
            None
        }
    }
}

fn classes_of(label: &Label) -> BTreeSet<usize> {
    match label {
        Label::Class(class) => [*class as usize].into(),
        Label::Classes(classes) => classes.iter().map(|class| *class as usize).collect(),
        _ => BTreeSet::new(),
    }
}

fn value_of(label: &Label) -> f64 {
    if let Label::Value(value) = label { f64::from(*value) } else { f64::NAN }
}
