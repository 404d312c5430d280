//! Frozen matrices in 8 or 4 bits.
//!
//! A matrix becomes bytes of shape `[out_features, blocks, bytes]`. A block is 64 columns, the last padded with zeros.
//! It starts with its scale as an `f32`. Then int8 has a signed code for each column. NF4 has column `j` in the low
//! half of byte `j`, and column `j + 32` in the high half.

use std::fmt;
use std::str::FromStr;

use hasten_torch::operator;

use crate::{DType, Device, Result, Tensor};

/// The columns that share a scale.
pub const BLOCK: usize = 64;
const SCALE_BYTES: usize = size_of::<f32>();
const ELEMENTS_PER_CHUNK: usize = 1 << 18;
/// NF4's quantiles of the normal distribution (Dettmers et al., 2023, "QLoRA: Efficient Finetuning of Quantized LLMs").
#[expect(clippy::unreadable_literal, reason = "they are a published table")]
pub const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// How a frozen linear layer's weight is rounded. Each run of 64 inputs has its own scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// To 255 even levels, in 8.5 bits.
    Int8,
    /// To 16 levels that suit normally distributed weights, in 4.5 bits.
    Nf4,
}

impl Quantization {
    /// The bytes of 64 weights.
    pub fn block_bytes(self) -> usize {
        SCALE_BYTES + if self == Self::Int8 { BLOCK } else { BLOCK / 2 }
    }

    /// A host matrix of `[out_features, in_features]` in 32 bits, after being quantised and dequantised.
    pub fn round(self, matrix: &Tensor) -> Result<Tensor> {
        let [_, in_features] = matrix.dims()?;
        Codebook::new(self, in_features, Device::CPU)?.decode(&self.encode(matrix)?)
    }

    pub(crate) fn stored_shape(self, [out_features, in_features]: [usize; 2]) -> Vec<usize> {
        vec![out_features, in_features.div_ceil(BLOCK), self.block_bytes()]
    }

    /// Quantises a host matrix of `[out_features, in_features]`.
    pub(crate) fn encode(self, matrix: &Tensor) -> Result<Tensor> {
        let [out_features, in_features] = matrix.dims()?;
        let stored = Tensor::empty(&self.stored_shape([out_features, in_features]), DType::U8, Device::CPU)?;
        let midpoints: Vec<f32> = NF4_LEVELS.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect();
        let midpoints = Tensor::from_slice(&midpoints, &[15], Device::CPU)?;
        let max_rows = (ELEMENTS_PER_CHUNK / in_features.max(1)).max(1);
        for start in (0..out_features).step_by(max_rows) {
            let chunk = |tensor: &Tensor| tensor.narrow(0, start, max_rows.min(out_features - start));
            let padding = [0, in_features.next_multiple_of(BLOCK) - in_features];
            let rows = operator!("aten::constant_pad_nd", chunk(matrix)?.to_dtype(DType::F32)?.contiguous()?, padding)?
                .remove(0);
            let blocks = rows.unflatten(1, &[in_features.div_ceil(BLOCK), BLOCK])?;
            let absmax = operator!("aten::amax", blocks.abs()?, [2_i64], true)?.remove(0);
            let scales = if self == Self::Int8 { absmax.scale(1.0 / 127.0)? } else { absmax };
            let normalized =
                blocks.div(&operator!("aten::clamp_min", scales, f64::from(f32::MIN_POSITIVE))?.remove(0))?;
            let codes = match self {
                Self::Int8 => {
                    operator!("aten::round", normalized)?.remove(0).to_dtype(DType::I8)?.reinterpret(DType::U8)?
                }
                Self::Nf4 => {
                    let levels = operator!("aten::bucketize.Tensor", normalized, midpoints, true)?.remove(0);
                    pack_nibbles(&levels.to_dtype(DType::U8)?)?
                }
            };
            chunk(&stored)?.copy_(&Tensor::cat(&[scales.reinterpret(DType::U8)?, codes], 2)?)?;
        }
        Ok(stored)
    }
}

/// Stores a matrix whose NF4 codes and scales are known.
///
/// `codes` are bytes of `[out_features, blocks, columns]`, with at most 64 columns. `scales` are `[out_features, blocks, 1]`.
pub fn pack_nf4(codes: &Tensor, scales: &Tensor) -> Result<Tensor> {
    const CODE_OF_ZERO: i64 = 7;
    let [_, _, columns] = codes.dims()?;
    let padded = operator!("aten::constant_pad_nd", codes, [0, BLOCK - columns], CODE_OF_ZERO)?.remove(0);
    Tensor::cat(&[scales.contiguous()?.reinterpret(DType::U8)?, pack_nibbles(&padded)?], 2)
}

/// From a byte for each of a block's codes to a byte for two.
fn pack_nibbles(codes: &Tensor) -> Result<Tensor> {
    let halves = codes.split(&[BLOCK / 2; 2], 2)?;
    Ok(operator!("aten::add.Tensor", halves[0], halves[1], 16_i64)?.remove(0))
}

/// What turns stored bytes back into weights, on one device.
#[derive(Clone, Debug)]
pub(crate) struct Codebook {
    pub(crate) kind: Quantization,
    pub(crate) in_features: usize,
    /// For NF4, the two levels in each byte.
    pub(crate) pairs: Option<Tensor>,
}

impl Codebook {
    pub(crate) fn new(kind: Quantization, in_features: usize, device: Device) -> Result<Self> {
        let pairs = match kind {
            Quantization::Int8 => None,
            Quantization::Nf4 => {
                let levels: Vec<f32> =
                    (0..256).flat_map(|byte| [NF4_LEVELS[byte % 16], NF4_LEVELS[byte / 16]]).collect();
                Some(Tensor::from_slice(&levels, &[256, 2], device)?)
            }
        };
        Ok(Self { kind, in_features, pairs })
    }

    /// Dequantises stored rows to `[rows, in_features]` in 32 bits.
    pub(crate) fn decode(&self, rows: &Tensor) -> Result<Tensor> {
        let parts = rows.split(&[SCALE_BYTES, self.kind.block_bytes() - SCALE_BYTES], 2)?;
        let values = match &self.pairs {
            None => parts[1].reinterpret(DType::I8)?.to_dtype(DType::F32)?,
            Some(pairs) => pairs.embedding(&parts[1].to_dtype(DType::I32)?, None)?.transpose(2, 3)?.flatten(2, 3)?,
        };
        values.mul_(&parts[0].reinterpret(DType::F32)?)?;
        values.flatten(1, 2)?.narrow(1, 0, self.in_features)
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Int8 { "int8" } else { "nf4" })
    }
}

impl FromStr for Quantization {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = [Self::Int8, Self::Nf4].into_iter().find(|kind| kind.to_string() == name);
        found.ok_or_else(|| "it must be int8 or nf4".to_owned())
    }
}
