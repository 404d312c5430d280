//! The head's loss and gradients, with a kernel that turns a chunk's logits into their gradient in place.

use hasten_kernels::cross_entropy;

use super::matmul::{Base, gemm, is_faster};
use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::head_loss::{HeadLoss, LossAndGradients, classes_of};
use crate::{DType, Device, Result, Tensor};

pub(super) fn head_loss(head: &HeadLoss) -> Result<Option<LossAndGradients>> {
    let &HeadLoss { hidden_states, weight, bias, targets, compute_dtype, .. } = head;
    let [tokens, hidden_size] = hidden_states.dims()?;
    let [vocab_size, weight_size] = weight.dims()?;
    let fits = takes([hidden_states, weight].into_iter().chain(bias))
        && hidden_size == weight_size
        && targets.dtype() == DType::I64
        && bias.is_none_or(|bias| bias.numel() == vocab_size)
        // The kernel would add up the weight's gradient in 32 bits, where fp16 is to overflow as on any other device.
        && !(compute_dtype == DType::F16 && weight.requires_grad());
    if !fits
        || !is_faster(tokens, compute_dtype, weight.dtype())?
        || !admit(Form::HeadLoss, Device::CPU, compute_dtype)?
    {
        return Ok(None);
    }

    let rows_per_chunk = head.rows_per_chunk(head.default_rows());
    let grad_hidden = if head.wants_hidden_gradient { Some(empty_like(hidden_states)?) } else { None };
    // A single chunk's matmul is rounded once anyway, and needs no fp32 sum.
    let sum_dtype = if rows_per_chunk < tokens { DType::F32 } else { weight.dtype() };
    let grad_weight =
        if head.wants_weight_gradient { Some(Tensor::empty(&weight.shape(), sum_dtype, Device::CPU)?) } else { None };
    let scale = head.wants_gradients().then(|| head.loss_scale.unwrap_or(1.0) as f32);
    let softcap = head.softcap.map(|cap| cap as f32);

    let weight = Operand::for_matmul(weight)?.rounded(compute_dtype);
    let bias = Operand::optional(bias)?;
    let mut losses = Vec::new();
    for (index, classes) in classes_of(targets, vocab_size)?.chunks(rows_per_chunk).enumerate() {
        let chunk = |tensor: &Tensor| tensor.narrow(0, index * rows_per_chunk, classes.len());
        let hidden_states = chunk(hidden_states)?.to_dtype(compute_dtype)?;
        let buffer = Tensor::empty(&[classes.len(), vocab_size], compute_dtype, Device::CPU)?;
        gemm(&buffer, &Operand::rows(&hidden_states)?, &weight.clone().transposed(), 1.0, Base::Zero)?;
        head.add_offsets(&buffer, index * rows_per_chunk)?;
        let logits = Operand::rows(&buffer)?;
        losses.extend(run([&bias], [&logits], |threads, [bias], [logits]| {
            let bias = bias.to_floats();
            let bias = if bias.is_empty() { None } else { Some(&*bias) };
            cross_entropy(threads, logits, bias, softcap, classes, scale)
        })?);
        // From here the buffer holds the logits' gradient.
        head.keep_offsets_gradient(&buffer)?;
        if let Some(gradient) = &grad_hidden {
            gemm(&chunk(gradient)?, &logits, &weight, 1.0, Base::Zero)?;
        }
        if let Some(gradient) = &grad_weight {
            let base = if index == 0 { Base::Zero } else { Base::Output };
            let weighted = Operand::rows(&head.weigh_tokens(&hidden_states, index * rows_per_chunk)?)?;
            gemm(gradient, &logits.transposed(), &weighted, 1.0, base)?;
        }
    }
    let losses = Tensor::from_slice(&losses, &[tokens], Device::CPU)?;
    Ok(Some(LossAndGradients { losses, grad_hidden, grad_weight }))
}
