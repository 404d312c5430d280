//! The head's loss, with a kernel that turns a chunk's logits into their gradient in place. No logit is ever widened.

use hasten_torch::cuda::Argument::{Integer, Read, Written};
use hasten_torch::operator;

use super::launch::{
    MAX_THREADS, contiguous, float, grid, is_float, launch, read_if_present, size, threads_for_row, type_name,
};
use crate::kernels::aten::max_head_rows;
use crate::kernels::{Form, admit};
use crate::ops::IGNORED;
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::matmul::add_matmul;
use crate::{DType, Result, Tensor};

pub(super) fn head_loss(head: &HeadLoss) -> Result<Option<LossAndGradients>> {
    let &HeadLoss { compute_dtype, targets, .. } = head;
    let device = head.hidden_states.device();
    let [tokens, hidden_size] = head.hidden_states.dims()?;
    let [vocab_size, _] = head.weight.dims()?;
    let fits = tokens > 0
        && vocab_size > 0
        && is_float(compute_dtype)
        && targets.dtype() == DType::I64
        && targets.device() == device
        && head.bias.is_none_or(|bias| bias.numel() == vocab_size && bias.device() == device);
    if !fits || !admit(Form::CrossEntropy, device, compute_dtype)? {
        return Ok(None);
    }

    let rows_per_chunk = head.rows_per_chunk(max_head_rows(head, compute_dtype.size())?);
    let weight = head.weight.to_dtype(compute_dtype)?;
    let hidden_states = head.hidden_states.to_dtype(compute_dtype)?;
    let bias = head.bias.map(|bias| contiguous(&bias.to_dtype(DType::F32)?)).transpose()?;
    let targets = contiguous(targets)?;
    let gradient_scale = if head.wants_gradients() { head.loss_scale.unwrap_or(1.0) } else { 0.0 };

    let losses = Tensor::empty(&[tokens], DType::F32, device)?;
    let mut grad_hidden = None;
    if head.wants_hidden_gradient {
        grad_hidden = Some(Tensor::empty(&[tokens, hidden_size], compute_dtype, device)?);
    }
    let mut grad_weight = None;
    for start in (0..tokens).step_by(rows_per_chunk) {
        let rows = rows_per_chunk.min(tokens - start);
        let chunk = |tensor: &Tensor| tensor.narrow(0, start, rows);
        let hidden_states = chunk(&hidden_states)?;
        let logits = contiguous(&hidden_states.linear(&weight, None)?)?;
        head.add_offsets(&logits, start)?;
        let arguments = [
            Written(&logits),
            read_if_present(bias.as_ref()),
            Read(&chunk(&targets)?),
            Written(&chunk(&losses)?),
            size(rows),
            size(vocab_size),
            Integer(IGNORED),
            float(head.softcap.unwrap_or(0.0)),
            float(gradient_scale),
        ];
        let grid = grid(rows, threads_for_row(vocab_size, MAX_THREADS));
        launch(device, ("cross_entropy", &[type_name(compute_dtype)?]), grid, &arguments)?;

        // From here the logits are their gradient.
        head.keep_offsets_gradient(&logits)?;
        if let Some(gradient) = &grad_hidden {
            operator!("aten::mm.out", logits, weight, chunk(gradient)?)?;
        }
        if head.wants_weight_gradient {
            let weighted = head.weigh_tokens(&hidden_states, start)?;
            grad_weight = Some(add_matmul(grad_weight, &logits.transpose(0, 1)?, &weighted)?);
        }
    }
    let grad_hidden = grad_hidden.map(|gradient| gradient.to_dtype(head.hidden_states.dtype())).transpose()?;
    Ok(Some(LossAndGradients { losses, grad_hidden, grad_weight }))
}
