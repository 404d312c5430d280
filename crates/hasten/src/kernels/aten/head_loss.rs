//! The head's loss in chunks that are large enough for an accelerator.
//!
//! With few rows each matmul is bound by reading the weight, and a trained weight's gradient is added to as often.

use hasten_torch::operator;

use super::{is_float, quirks};
use crate::kernels::{Form, admit};
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::matmul::add_matmul;
use crate::{Result, Tensor};

/// More rows would make the matmuls no faster.
pub(crate) const ROWS_PER_CHUNK: usize = 2048;
/// The logits in 16 bits and in 32, and their log-softmax.
pub(crate) const BYTES_PER_LOGIT: usize = 10;

pub(super) fn head_loss(head: &HeadLoss) -> Result<Option<LossAndGradients>> {
    let &HeadLoss { compute_dtype, .. } = head;
    let tokens = head.targets.numel();
    if tokens == 0 || !is_float(compute_dtype) || !admit(Form::HeadLoss, head.hidden_states.device(), compute_dtype)? {
        return Ok(None);
    }
    let rows_per_chunk = head.rows_per_chunk(max_head_rows(head, BYTES_PER_LOGIT)?);
    let weight = head.weight.to_dtype(compute_dtype)?;
    let (is_counted, targets) = head.mask_and_targets()?;
    let hidden_states = head.hidden_states.to_dtype(compute_dtype)?.mul(&is_counted)?;

    let mut target_log_prob_chunks = Vec::new();
    let mut grad_hidden_chunks = Vec::new();
    let mut grad_weight = None;
    for start in (0..tokens).step_by(rows_per_chunk) {
        let chunk = |tensor: &Tensor| tensor.narrow(0, start, rows_per_chunk.min(tokens - start));
        let hidden_states = chunk(&hidden_states)?;
        let targets = chunk(&targets)?;
        let logits = hidden_states.linear(&weight, None)?;
        head.add_offsets(&logits, start)?;
        let (log_probs, capped) = head.log_probabilities(&logits)?;
        let target_log_probs = log_probs.gather(1, &targets)?;
        target_log_prob_chunks.push(target_log_probs.clone());
        if !head.wants_gradients() {
            continue;
        }
        // The logits' gradient is the probabilities, less one at each target. It takes the logits' place.
        let mut grad_at_targets = operator!("aten::expm1", target_log_probs)?.remove(0);
        if let Some(scale) = head.loss_scale {
            operator!("aten::add_.Scalar", log_probs, scale.ln())?;
            grad_at_targets = grad_at_targets.scale(scale)?;
        }
        if let Some(capped) = capped {
            log_probs.exp_()?;
            operator!("aten::scatter_.src", log_probs, 1_i64, targets, grad_at_targets)?;
            capped.backward_(&log_probs)?;
            logits.copy_(&log_probs)?;
        } else {
            exp_into(&log_probs, &logits)?;
            operator!("aten::scatter_.src", logits, 1_i64, targets, grad_at_targets.to_dtype(compute_dtype)?)?;
        }
        drop(log_probs);
        head.keep_offsets_gradient(&logits)?;
        if head.wants_hidden_gradient {
            grad_hidden_chunks.push(logits.matmul(&weight)?);
        }
        if head.wants_weight_gradient {
            let weighted = head.weigh_tokens(&hidden_states, start)?;
            grad_weight = Some(add_matmul(grad_weight, &logits.transpose(0, 1)?, &weighted)?);
        }
    }
    let losses = Tensor::cat(&target_log_prob_chunks, 0)?.mul(&is_counted)?.scale(-1.0)?;
    let grad_hidden = if head.wants_hidden_gradient {
        Some(Tensor::cat(&grad_hidden_chunks, 0)?.mul(&is_counted)?.to_dtype(head.hidden_states.dtype())?)
    } else {
        None
    };
    Ok(Some(LossAndGradients { losses, grad_hidden, grad_weight }))
}

/// Writes `exp(input)`, in one pass where the device can downcast a result as it writes it.
fn exp_into(input: &Tensor, result: &Tensor) -> Result<()> {
    if quirks(input.device()).is_some_and(|quirks| quirks.narrows_results) {
        operator!("aten::exp.out", input, result)?;
        return Ok(());
    }
    input.exp_()?;
    result.copy_(input)
}

/// The rows that fit in half of the free memory. They go by halves, so that small changes in it change nothing.
pub(in crate::kernels) fn max_head_rows(head: &HeadLoss, bytes_per_logit: usize) -> Result<usize> {
    let min_rows = head.default_rows();
    if head.targets.numel() <= min_rows {
        return Ok(min_rows);
    }
    // The weight's 16-bit copy and its gradient come out of the same memory.
    let weight_bytes = if head.wants_weight_gradient { 6 * head.weight.numel() } else { 0 };
    let budget = (head.hidden_states.device().spare_memory()? as usize).saturating_sub(weight_bytes) / 2;
    let mut rows = ROWS_PER_CHUNK;
    while rows > min_rows && rows * head.weight.shape()[0] * bytes_per_logit > budget {
        rows /= 2;
    }
    Ok(rows.max(min_rows))
}
