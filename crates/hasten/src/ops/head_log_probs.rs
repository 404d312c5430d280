//! Each token's log-probability under the output head, without ever holding all the logits.
//!
//! An objective such as DPO weighs a token only once it has seen whole sequences, so the weights arrive in backward. A
//! token's gradient of the hidden states is one row, which forward computes and backward scales. Only the weight's
//! gradient mixes the tokens, so only a head that is trained computes its logits again.

use hasten_torch::{attach_backward, grad_enabled};

use super::head_loss::{HeadLoss, HeadOptions};
use crate::{DType, Result, Tensor};

/// `log_softmax(hidden_states @ weightᵀ)` at each token's target, as `[tokens]` in 32 bits. An
/// [ignored](super::IGNORED) target gives 0.
///
/// It runs on the fast forms of [`head_cross_entropy`](super::head_cross_entropy), and takes the same arguments.
pub fn head_log_probs(
    hidden_states: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &HeadOptions,
) -> Result<Tensor> {
    chunked_log_probs(hidden_states, weight, targets, options, None)
}

pub(crate) fn chunked_log_probs(
    hidden_states: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &HeadOptions,
    max_rows: Option<usize>,
) -> Result<Tensor> {
    let mut head = HeadLoss::new(hidden_states, weight, targets, options)?;
    head.max_rows = max_rows;
    let trains_weight = std::mem::take(&mut head.wants_weight_gradient);
    let computed = head.compute()?;
    let log_probs = computed.losses.reshape(&[targets.numel()])?.scale(-1.0)?;
    if !grad_enabled()? {
        return Ok(log_probs);
    }

    let mut gradients = head.gradients(computed)?;
    let loss_scale = head.loss_scale;
    let saved = if trains_weight { Some(SavedHead::of(&head, options)?) } else { None };
    let mut outputs = attach_backward(&head.inputs(), &[log_probs], move |grad_outputs| {
        let Some(Some(grad_log_probs)) = grad_outputs.first() else { return Ok(vec![None; gradients.len()]) };
        // The gradients are those of the losses, and already have the loss scale.
        let token_weights = grad_log_probs.scale(-loss_scale.map_or(1.0, f64::recip))?.unsqueeze(1)?;
        for gradient in gradients.iter().flatten() {
            gradient.mul_(&token_weights)?;
        }
        if let Some(saved) = saved {
            gradients[1] = saved.weight_gradient(&token_weights)?;
        }
        Ok(gradients)
    })?;
    Ok(outputs.remove(0))
}

/// What backward needs to compute the logits again.
struct SavedHead {
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Option<Tensor>,
    offsets: Option<super::LogitOffsets>,
    softcap: Option<f64>,
    compute_dtype: DType,
    loss_scale: Option<f64>,
    max_rows: Option<usize>,
}

impl SavedHead {
    fn of(head: &HeadLoss, options: &HeadOptions) -> Result<Self> {
        Ok(Self {
            hidden_states: head.hidden_states.detach()?,
            weight: head.weight.clone(),
            targets: head.targets.clone(),
            bias: options.bias.cloned(),
            offsets: options.offsets.cloned(),
            softcap: options.softcap,
            compute_dtype: head.compute_dtype,
            loss_scale: head.loss_scale,
            max_rows: head.max_rows,
        })
    }

    fn weight_gradient(&self, token_weights: &Tensor) -> Result<Option<Tensor>> {
        let options = HeadOptions { bias: self.bias.as_ref(), offsets: self.offsets.as_ref(), softcap: self.softcap };
        let mut head = HeadLoss::new(&self.hidden_states, &self.weight, &self.targets, &options)?;
        head.compute_dtype = self.compute_dtype;
        head.loss_scale = self.loss_scale;
        head.max_rows = self.max_rows;
        head.wants_weight_gradient = true;
        head.token_weights = Some(token_weights);
        Ok(head.gradients(head.compute()?)?.swap_remove(1))
    }
}
