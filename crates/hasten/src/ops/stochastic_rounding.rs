//! The update of bf16 weights, with stochastic rounding. Rounding to the nearest would drop every update below 1/256 of its weight.
//!
//! See Zamirai et al., 2020, "Revisiting BFloat16 Training".

use hasten_torch::{Generator, operator};

use super::update::{CHUNK_ELEMENTS, chunk_groups, copy_each, update};
use crate::optim::rule::{ParamTensors, TensorLists, UpdateArgs};
use crate::{DType, Device, Optimizer, Result, Tensor, kernels};

/// A bf16 number is the upper half of an fp32 one.
pub(super) const BF16_NOISE_BITS: i64 = 16;
const LOWER_HALF: i64 = 1 << BF16_NOISE_BITS;

/// Updates bf16 parameters and their state in 32 bits, and rounds the results back.
pub(crate) fn update_bf16(
    optimizer: &Optimizer,
    tensors: &[ParamTensors],
    args: &UpdateArgs,
    noise: &Noise,
) -> Result<()> {
    if kernels::of(args.grad_scale.device()).update_bf16(optimizer, tensors, args, noise)? {
        return Ok(());
    }
    for chunks in chunk_groups(tensors)? {
        let stored = TensorLists::of(&chunks);
        let state = stored.state.iter().map(|parts| cat_as_fp32(parts)).collect::<Result<_>>()?;
        let fp32 = ParamTensors { param: cat_as_fp32(&stored.params)?, grad: cat_as_fp32(&stored.grads)?, state };
        update(optimizer, std::slice::from_ref(&fp32), args)?;

        let noise = noise.for_parts(&stored.params)?;
        noise.round_into(&stored.params, &fp32.param)?;
        // The state too: an `exp_avg_sq` that keeps 0.999 of itself would otherwise never fall.
        for (parts, updated) in stored.state.iter().zip(&fp32.state) {
            noise.round_into(parts, updated)?;
        }
    }
    Ok(())
}

fn cat_as_fp32(parts: &[Tensor]) -> Result<Tensor> {
    match parts {
        [only] => only.to_dtype(DType::F32),
        _ => Tensor::cat(parts, 0)?.to_dtype(DType::F32),
    }
}

/// Rounds fp32 values in place to ones that bf16 holds, up or down by 16 random bits each.
pub(super) fn round_to_bf16(values: &Tensor, noise: &Tensor) -> Result<()> {
    let bits = values.reinterpret(DType::I32)?;
    bits.add_(noise)?;
    operator!("aten::bitwise_and_.Scalar", bits, -LOWER_HALF)?;
    Ok(())
}

/// One step's random bits. Tensors share them: an element needs new bits in each step, not other bits than its peers.
pub(crate) struct Noise(Tensor);

impl Noise {
    /// For tensors of up to `largest` elements. Each chunk of one starts from the first bits again.
    pub(crate) fn draw(largest: usize, device: Device, seed: u64) -> Result<Self> {
        let bits = Tensor::empty(&[largest.min(CHUNK_ELEMENTS)], DType::I32, device)?;
        operator!("aten::random_.from", bits, 0_i64, LOWER_HALF, Generator::new(device, seed)?)?;
        Ok(Self(bits))
    }

    pub(crate) fn bits(&self) -> &Tensor {
        &self.0
    }

    /// The bits for vectors that lie end to end. Each gets those that it would get alone.
    fn for_parts(&self, parts: &[Tensor]) -> Result<Self> {
        let mut bits = parts.iter().map(|part| self.0.narrow(0, 0, part.numel())).collect::<Result<Vec<_>>>()?;
        Ok(Self(if bits.len() == 1 { bits.remove(0) } else { Tensor::cat(&bits, 0)? }))
    }

    /// Rounds each element of the vector `wide` up or down so that its mean is unchanged. This spoils `wide`.
    fn round_into(&self, parts: &[Tensor], wide: &Tensor) -> Result<()> {
        round_to_bf16(wide, &self.0)?;
        copy_each(parts, &wide.split(&parts.iter().map(Tensor::numel).collect::<Vec<_>>(), 0)?)
    }
}
