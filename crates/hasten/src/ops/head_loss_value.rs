//! The output head's loss where no gradient is wanted.
//!
//! It works in chunks of the vocabulary, so that it reads the weight once and holds few logits.

use hasten_torch::{operator, without_autocast};

use super::head_loss::{classes_of, softcap_};
use super::{IGNORED, frozen_linear};
use crate::{DType, Device, Result, Tensor};

/// The most logits that exist at once.
pub(crate) fn max_logits_per_chunk(device: Device) -> usize {
    if device == Device::CPU { 1 << 19 } else { 16 << 20 }
}

/// The value of [`biased_linear_cross_entropy`](super::biased_linear_cross_entropy), with the recording of graphs off.
pub fn linear_cross_entropy_value(
    hidden_states: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    capped_cross_entropy_value(hidden_states, weight, bias, None, targets)
}

pub(super) fn capped_cross_entropy_value(
    hidden_states: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    softcap: Option<f64>,
    targets: &Tensor,
) -> Result<Tensor> {
    let [tokens, _] = hidden_states.dims()?;
    let [vocab_size, _] = weight.dims()?;
    let device = hidden_states.device();
    // No chunk would claim a target beyond the vocabulary. Only the host can look without a wait.
    if targets.device() == Device::CPU {
        classes_of(targets, vocab_size)?;
    }
    let chunk_size = (max_logits_per_chunk(device) / tokens.max(1)).max(256);
    let mut chunk_logsumexps = Vec::new();
    let target_logits = Tensor::full(&[tokens, 1], 0.0, DType::F32, device)?;
    for start in (0..vocab_size).step_by(chunk_size) {
        let length = chunk_size.min(vocab_size - start);
        let logits = frozen_linear(hidden_states, &weight.narrow(0, start, length)?)?;
        without_autocast(device, || {
            let logits = logits.to_dtype(DType::F32)?;
            if let Some(bias) = bias {
                logits.add_(&bias.narrow(-1, start, length)?)?;
            }
            if let Some(cap) = softcap {
                softcap_(&logits, cap)?;
            }
            chunk_logsumexps.push(operator!("aten::logsumexp", logits, [1_i64], true)?.remove(0));
            let offsets = operator!("aten::sub.Scalar", targets.unsqueeze(1)?, start)?.remove(0);
            let clamped = operator!("aten::clamp", offsets, 0_i64, length - 1)?.remove(0);
            let is_elsewhere = operator!("aten::ne.Tensor", clamped, offsets)?.remove(0);
            target_logits.add_(&logits.gather(1, &clamped)?.masked_fill(&is_elsewhere, 0.0)?)
        })?;
    }
    without_autocast(device, || {
        let losses = operator!("aten::logsumexp", Tensor::cat(&chunk_logsumexps, 1)?, [1_i64])?
            .remove(0)
            .sub(&target_logits.flatten(0, 1)?)?;
        losses.masked_fill(&operator!("aten::eq.Scalar", targets, IGNORED)?.remove(0), 0.0)?.sum()
    })
}
