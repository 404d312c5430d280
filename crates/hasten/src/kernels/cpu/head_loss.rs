//! The head's loss and gradients, with a kernel that turns a chunk's logits into their gradient in place.

use hasten_kernels::cross_entropy;

use super::matmul::{Base, is_faster, multiply};
use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::head_loss::{HeadLoss, LossAndGradients, classes_of};
use crate::{DType, Device, Result, Tensor};

pub(super) fn head_loss(head: &HeadLoss) -> Result<Option<LossAndGradients>> {
    let &HeadLoss { hidden, weight, bias, targets, compute_dtype, .. } = head;
    let [tokens, hidden_size] = hidden.dims()?;
    let [vocabulary, weight_size] = weight.dims()?;
    let fits = takes([hidden, weight].into_iter().chain(bias))
        && hidden_size == weight_size
        && targets.dtype() == DType::I64
        && bias.is_none_or(|bias| bias.numel() == vocabulary)
        // The kernel would add up the weight's gradient in 32 bits, where fp16 is to overflow as on any other device.
        && !(compute_dtype == DType::F16 && weight.requires_grad());
    if !fits
        || !is_faster(tokens, compute_dtype, weight.dtype())?
        || !admit(Form::HeadLoss, Device::CPU, compute_dtype)?
    {
        return Ok(None);
    }

    let rows_per_chunk = head.rows_per_chunk(head.usual_rows());
    let grad_hidden = head.wants_hidden_gradient.then(|| empty_like(hidden)).transpose()?;
    // One chunk's product is rounded once anyway, and needs no wider table.
    let sum_type = if rows_per_chunk < tokens { DType::F32 } else { weight.dtype() };
    let grad_weight =
        head.wants_weight_gradient.then(|| Tensor::empty(&weight.shape(), sum_type, Device::CPU)).transpose()?;
    let scale = head.wants_gradients().then(|| head.loss_scale.unwrap_or(1.0) as f32);

    let weight = Operand::factor(weight)?.rounded(compute_dtype);
    let bias = Operand::optional(bias)?;
    let mut loss = 0.0;
    for (index, classes) in classes_of(targets, vocabulary)?.chunks(rows_per_chunk).enumerate() {
        let chunk = |tensor: &Tensor| tensor.narrow(0, index * rows_per_chunk, classes.len());
        let hidden = Operand::rows(&chunk(hidden)?.to_dtype(compute_dtype)?)?;
        let buffer = Tensor::empty(&[classes.len(), vocabulary], compute_dtype, Device::CPU)?;
        multiply(&buffer, [&hidden, &weight.clone().transposed()], 1.0, Base::Bias(None))?;
        head.add_offsets(&buffer, index * rows_per_chunk)?;
        let logits = Operand::rows(&buffer)?;
        loss += run([&bias], [&logits], |threads, [bias], [logits]| {
            let bias = bias.to_floats();
            cross_entropy(threads, logits, (Some(&*bias).filter(|bias| !bias.is_empty()), classes), scale)
        })?;
        head.keep_offsets_gradient(&buffer)?;
        if let Some(gradient) = &grad_hidden {
            multiply(&chunk(gradient)?, [&logits, &weight], 1.0, Base::Bias(None))?;
        }
        if let Some(gradient) = &grad_weight {
            let base = if index == 0 { Base::Bias(None) } else { Base::Output };
            multiply(gradient, [&logits.transposed(), &hidden], 1.0, base)?;
        }
    }
    Ok(Some(LossAndGradients { loss: Tensor::full(&[], loss, DType::F32, Device::CPU)?, grad_hidden, grad_weight }))
}
