//! A classifier's loss, for each of transformers' three values of `problem_type`.

use hasten::torch::{operator, without_autocast};
use hasten::{DType, Result, Tensor, refuse};

use crate::indices::index_tensor;
use crate::{Example, Label};

/// ATen's `Reduction::Sum`.
const SUM: i64 = 2;

/// A classifier's loss from its logits, summed over the examples. It is the cross-entropy of a class, the squared
/// error of a number, or for several labels the binary cross-entropy's mean over the classes.
pub fn label_loss(logits: &Tensor, examples: &[Example]) -> Result<Tensor> {
    weighted_label_loss(logits, examples, None)
}

/// As [`label_loss`], with the `weight` of PyTorch's `CrossEntropyLoss` or the `pos_weight` of its `BCEWithLogitsLoss`.
pub fn weighted_label_loss(logits: &Tensor, examples: &[Example], class_weights: Option<&[f32]>) -> Result<Tensor> {
    let [batch_size, num_labels] = logits.dims()?;
    let device = logits.device();
    let mut classes = Vec::new();
    let mut values = Vec::new();
    let mut multi_hot = Vec::new();
    let is_known = |class: &u32| (*class as usize) < num_labels;
    for example in examples {
        match &example.label {
            Some(Label::Class(class)) if num_labels > 1 && is_known(class) => classes.push(i64::from(*class)),
            Some(Label::Value(value)) if num_labels == 1 => values.push(*value),
            Some(Label::Classes(present)) if present.iter().all(is_known) => {
                let mut row = vec![0.0_f32; num_labels];
                for class in present {
                    row[*class as usize] = 1.0;
                }
                multi_hot.extend(row);
            }
            label => refuse!("a classifier with {num_labels} outputs cannot learn the label {label:?}"),
        }
    }
    if !multi_hot.is_empty() && multi_hot.len() != batch_size * num_labels {
        refuse!("either all of a batch's examples have a list of classes, or none has");
    }

    let weights = class_weights.map(|weights| Tensor::from_slice(weights, &[num_labels], device)).transpose()?;
    let weights = weights.as_ref();
    without_autocast(device, || {
        let logits = logits.to_dtype(DType::F32)?;
        if !multi_hot.is_empty() {
            let targets = Tensor::from_slice(&multi_hot, &[batch_size, num_labels], device)?;
            let sum = operator!("aten::binary_cross_entropy_with_logits", logits, targets, (), weights, SUM)?.remove(0);
            sum.scale((num_labels as f64).recip())
        } else if num_labels > 1 {
            Ok(operator!("aten::cross_entropy_loss", logits, index_tensor(&classes, device)?, weights, SUM)?.remove(0))
        } else {
            logits.sub(&Tensor::from_slice(&values, &[batch_size, 1], device)?)?.square()?.sum()
        }
    })
}
