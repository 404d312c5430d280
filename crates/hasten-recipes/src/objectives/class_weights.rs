//! `--class-weights`: how much each class counts in the training loss.

use std::collections::BTreeMap;
use std::fmt;

use hasten::{Dataset, Result, refuse};
use hasten_models::{Label, Labels};

use crate::data::remarks::{MOST_NAMED, list};
use crate::data::{Items, Outputs, shortened};
use crate::finetune::announce::say;

const BALANCED: &str = "balanced";
/// Within these bounds, a batch's weighted sum is safe in 32 bits.
const LEAST: f32 = 1e-6;
const MOST: f32 = 1e6;

pub(super) enum ClassWeights {
    Balanced,
    /// Any other class has the weight 1.
    Named(BTreeMap<String, f32>),
}

impl ClassWeights {
    /// From the flag's value, which has been cut at its commas. `None` if it was not given.
    pub(super) fn parse(parts: &[String]) -> Result<Option<Self>> {
        match parts {
            [] => return Ok(None),
            [only] if only.trim().eq_ignore_ascii_case(BALANCED) => return Ok(Some(Self::Balanced)),
            _ => {}
        }
        let mut weights = BTreeMap::new();
        // A class's name may have commas, so an entry runs to the next part that has a weight.
        for entry in parts.split_inclusive(|part| part.contains('=')) {
            let entry = entry.join(",");
            let Some((name, weight)) = entry.rsplit_once('=') else {
                refuse!("--class-weights takes `{BALANCED}` or NAME=WEIGHT,NAME=WEIGHT, and {entry:?} is neither");
            };
            let Ok(weight @ LEAST..=MOST) = weight.trim().parse() else {
                refuse!("--class-weights: the weight in {entry:?} must be a number from {LEAST} to {MOST}");
            };
            if weights.insert(name.trim().to_owned(), weight).is_some() {
                refuse!("--class-weights names {name:?} twice. Give each class one weight.");
            }
        }
        Ok(Some(Self::Named(weights)))
    }

    /// A weight for each class of the training data, in order.
    pub(super) fn resolve(&self, items: &Items, outputs: &Outputs) -> Result<Vec<f32>> {
        if outputs.labels == Labels::Value {
            refuse!("--class-weights is for classes, and these labels are numbers to predict. Leave it out.");
        }
        let weights = match self {
            Self::Balanced => balanced(items, &outputs.labels)?,
            Self::Named(named) => in_order(named, outputs)?,
        };
        let names = outputs.labels.names().iter();
        let shown = names.zip(&weights).map(|(name, weight)| format!("{:?} ({weight:.3})", shortened(name)));
        say(format_args!(
            "Class weights: {}. Held-out loss is not weighted.",
            list(shown.collect(), MOST_NAMED).unwrap_or_default()
        ));
        Ok(weights)
    }
}

/// scikit-learn's `balanced`, or for several labels the `pos_weight` that PyTorch's manual suggests.
fn balanced(items: &Items, labels: &Labels) -> Result<Vec<f32>> {
    let total = items.count();
    let mut counts = vec![0_usize; labels.names().len()];
    for position in 0..total {
        let classes = match items.example(position)?.sequences.remove(0).label {
            Some(Label::Class(class)) => vec![class],
            Some(Label::Classes(classes)) => classes,
            _ => Vec::new(),
        };
        for class in classes {
            counts[class as usize] += 1;
        }
    }
    let occurring = counts.iter().filter(|count| **count > 0).count();
    let weight = |count: usize| {
        // With nothing on one side, there is nothing to balance.
        if count == 0 || count == total {
            1.0
        } else if labels.is_multi_label() {
            (total - count) as f32 / count as f32
        } else {
            total as f32 / (occurring * count) as f32
        }
    };
    Ok(counts.into_iter().map(weight).collect())
}

fn in_order(named: &BTreeMap<String, f32>, outputs: &Outputs) -> Result<Vec<f32>> {
    let classes = outputs.labels.names();
    let mut weights = vec![None; classes.len()];
    for (name, weight) in named {
        let Some(class) = outputs.class(name) else {
            let classes = list(classes.iter().map(|class| format!("{:?}", shortened(class))).collect(), MOST_NAMED);
            refuse!("--class-weights: there is no class {name:?}. The classes are {}.", classes.unwrap_or_default());
        };
        if weights[class].replace(*weight).is_some() {
            refuse!("--class-weights names {:?} twice. Give each class one weight.", classes[class]);
        }
    }
    Ok(weights.into_iter().map(|weight| weight.unwrap_or(1.0)).collect())
}

impl fmt::Display for ClassWeights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Named(named) = self else { return formatter.write_str(BALANCED) };
        let entries: Vec<_> = named.iter().map(|(name, weight)| format!("{name}={weight}")).collect();
        formatter.write_str(&entries.join(","))
    }
}
