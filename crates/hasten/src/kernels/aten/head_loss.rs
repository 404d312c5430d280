//! The head's loss in chunks that are large enough for an accelerator.
//!
//! With few rows each product is bound by reading the table, and a trained table gets a sum of its own size for each.

use hasten_torch::operator;

use super::{is_float, quirks};
use crate::kernels::{Form, admit};
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::matmul::add_matmul;
use crate::{Result, Tensor};

/// More would make the products no faster.
pub(crate) const ROWS_PER_CHUNK: usize = 2048;
/// The logits in 16 bits and in 32, and their logarithmic softmax.
pub(crate) const BYTES_PER_LOGIT: usize = 10;

pub(super) fn head_loss(head: &HeadLoss) -> Result<Option<LossAndGradients>> {
    let &HeadLoss { compute_dtype, .. } = head;
    let tokens = head.targets.numel();
    if tokens == 0 || !is_float(compute_dtype) || !admit(Form::HeadLoss, head.hidden.device(), compute_dtype)? {
        return Ok(None);
    }
    let rows_per_chunk = head.rows_per_chunk(most_rows(head)?);
    let weight = head.weight.to_dtype(compute_dtype)?;
    let (counts, targets) = head.counts_and_targets()?;
    let hidden = head.hidden.to_dtype(compute_dtype)?.mul(&counts)?;

    let (mut hits, mut grad_hidden, mut grad_weight) = (Vec::new(), Vec::new(), None);
    for start in (0..tokens).step_by(rows_per_chunk) {
        let chunk = |tensor: &Tensor| tensor.narrow(0, start, rows_per_chunk.min(tokens - start));
        let (hidden, targets) = (chunk(&hidden)?, chunk(&targets)?);
        let logits = hidden.linear(&weight, None)?;
        head.add_offsets(&logits, start)?;
        let log_probabilities = head.log_probabilities(&logits)?;
        let hit = log_probabilities.gather(1, &targets)?;
        hits.push(hit.clone());
        if !head.wants_gradients() {
            continue;
        }
        // The logits' gradient is the probabilities, less one at each target. It takes the logits' place.
        let mut at_targets = operator!("aten::expm1", hit)?.remove(0);
        if let Some(scale) = head.loss_scale {
            operator!("aten::add_.Scalar", log_probabilities, scale.ln())?;
            at_targets = at_targets.scale(scale)?;
        }
        exp_into(&log_probabilities, &logits)?;
        drop(log_probabilities);
        operator!("aten::scatter_.src", logits, 1_i64, targets, at_targets.to_dtype(compute_dtype)?)?;
        head.keep_offsets_gradient(&logits)?;
        if head.wants_hidden_gradient {
            grad_hidden.push(logits.matmul(&weight)?);
        }
        if head.wants_weight_gradient {
            grad_weight = Some(add_matmul(grad_weight, &logits.transpose(0, 1)?, &hidden)?);
        }
    }
    let loss = Tensor::cat(&hits, 0)?.mul(&counts)?.sum()?.scale(-1.0)?;
    let join = || Tensor::cat(&grad_hidden, 0)?.mul(&counts)?.to_dtype(head.hidden.dtype());
    Ok(Some(LossAndGradients { loss, grad_hidden: head.wants_hidden_gradient.then(join).transpose()?, grad_weight }))
}

/// In one pass, where the device can narrow a result as it writes it.
fn exp_into(input: &Tensor, result: &Tensor) -> Result<()> {
    if quirks(input.device()).is_some_and(|quirks| quirks.narrows_results) {
        operator!("aten::exp.out", input, result)?;
        return Ok(());
    }
    input.exp_()?;
    result.copy_(input)
}

/// As many as fit in half of the free memory. It goes by halves, so that small changes in what is free change nothing.
fn most_rows(head: &HeadLoss) -> Result<usize> {
    let least = head.usual_rows();
    if head.targets.numel() <= least {
        return Ok(least);
    }
    // The table's narrow copy and its gradient come out of the same memory.
    let table_bytes = if head.wants_weight_gradient { 6 * head.weight.numel() } else { 0 };
    let budget = (head.hidden.device().spare_memory()? as usize).saturating_sub(table_bytes) / 2;
    let mut rows = ROWS_PER_CHUNK;
    while rows > least && rows * head.weight.shape()[0] * BYTES_PER_LOGIT > budget {
        rows /= 2;
    }
    Ok(rows.max(least))
}
