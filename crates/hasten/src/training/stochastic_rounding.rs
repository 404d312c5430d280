//! Stochastic rounding to bf16. Rounding to the nearest would drop every update below 1/256 of its weight.
//!
//! See Zamirai et al., 2020, "Revisiting BFloat16 Training".

use hasten_torch::{Generator, operator};

use crate::ops::update::copy_each;
use crate::{DType, Device, Result, Tensor};

/// A bf16 number is the upper half of an fp32 one.
const LOWER_HALF: i64 = 1 << 16;

/// One step's random bits. Tensors share them: an element needs new bits in each step, not other bits than its peers.
pub(super) struct Noise(Tensor);

impl Noise {
    pub(super) fn draw(length: usize, device: Device, seed: u64) -> Result<Self> {
        let bits = Tensor::empty(&[length], DType::I32, device)?;
        operator!("aten::random_.from", bits, 0_i64, LOWER_HALF, Generator::new(device, seed)?)?;
        Ok(Self(bits))
    }

    /// The bits for vectors that lie end to end. Each gets those that it would get alone.
    pub(super) fn for_parts(&self, parts: &[Tensor]) -> Result<Self> {
        let mut bits = parts.iter().map(|part| self.0.narrow(0, 0, part.numel())).collect::<Result<Vec<_>>>()?;
        Ok(Self(if bits.len() == 1 { bits.remove(0) } else { Tensor::cat(&bits, 0)? }))
    }

    /// Rounds each element of the vector `wide` up or down so that its mean is unchanged. This spoils `wide`.
    pub(super) fn round_into(&self, parts: &[Tensor], wide: &Tensor) -> Result<()> {
        let bits = wide.reinterpret(DType::I32)?;
        bits.add_(&self.0)?;
        operator!("aten::bitwise_and_.Scalar", bits, -LOWER_HALF)?;
        copy_each(parts, &wide.split(&parts.iter().map(Tensor::numel).collect::<Vec<_>>(), 0)?)
    }
}
