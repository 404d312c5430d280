//! The output head's loss where no gradient is wanted. It reads the table once, and holds few logits.

use hasten_torch::{operator, without_autocast};

use super::head_loss::classes_of;
use super::{IGNORED, frozen_linear};
use crate::{DType, Device, Result, Tensor};

/// On the host and on an accelerator.
pub(crate) const LOGITS_AT_ONCE: [usize; 2] = [1 << 19, 16 << 20];

/// The value of [`biased_linear_cross_entropy`](super::biased_linear_cross_entropy), with the recording of graphs off.
pub fn linear_cross_entropy_value(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    let ([tokens, _], [vocabulary, _], device) = (hidden.dims()?, weight.dims()?, hidden.device());
    // No stretch would claim a target beyond the vocabulary. Only the host can look without a wait.
    if targets.device() == Device::CPU {
        classes_of(targets, vocabulary)?;
    }
    let most = (LOGITS_AT_ONCE[usize::from(device != Device::CPU)] / tokens.max(1)).max(256);
    let (mut totals, hits) = (Vec::new(), Tensor::full(&[tokens, 1], 0.0, DType::F32, device)?);
    for start in (0..vocabulary).step_by(most) {
        let length = most.min(vocabulary - start);
        let logits = frozen_linear(hidden, &weight.narrow(0, start, length)?)?;
        without_autocast(device, || {
            let logits = logits.to_dtype(DType::F32)?;
            bias.iter().try_for_each(|bias| logits.add_(&bias.narrow(-1, start, length)?))?;
            totals.push(operator!("aten::logsumexp", logits, [1_i64], true)?.remove(0));
            let offsets = operator!("aten::sub.Scalar", targets.unsqueeze(1)?, start)?.remove(0);
            let within = operator!("aten::clamp", offsets, 0_i64, length - 1)?.remove(0);
            let is_elsewhere = operator!("aten::ne.Tensor", within, offsets)?.remove(0);
            hits.add_(&logits.gather(1, &within)?.masked_fill(&is_elsewhere, 0.0)?)
        })?;
    }
    without_autocast(device, || {
        let losses =
            operator!("aten::logsumexp", Tensor::cat(&totals, 1)?, [1_i64])?.remove(0).sub(&hits.flatten(0, 1)?)?;
        losses.masked_fill(&operator!("aten::eq.Scalar", targets, IGNORED)?.remove(0), 0.0)?.sum()
    })
}
