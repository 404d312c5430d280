//! Matmuls: linear layers, LoRA, and the accumulation of a weight's gradient.

use hasten_torch::autocast_dtype;

use super::GatedInput;
use super::frozen::FrozenWeight;
use crate::precision::quantization::Codebook;
use crate::{DType, Result, Tensor, kernels};

/// LoRA's term for one layer: `scale input Aᵀ Bᵀ` (Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language
/// Models").
#[derive(Clone, Debug)]
pub struct LowRank {
    pub(crate) lora_a: Tensor,
    pub(crate) lora_b: Tensor,
    pub(crate) scale: f64,
}

impl LowRank {
    /// From `A` of `[rank, in_features]` and `B` of `[out_features, rank]`.
    pub fn new(lora_a: Tensor, lora_b: Tensor, scale: f64) -> Self {
        Self { lora_a, lora_b, scale }
    }

    /// As [`add_low_rank`].
    pub(crate) fn add_to(&self, output: Tensor, input: &Tensor) -> Result<Tensor> {
        if let Some(sum) = kernels::of(input.device()).add_low_rank(&output, input, self)? {
            return Ok(sum);
        }
        let a_output = input.linear(&self.lora_a, None)?;
        output.addmm_(&a_output, &self.lora_b.to_dtype(output.dtype())?.transpose(0, 1)?, self.scale)?;
        Ok(output)
    }
}

/// A linear layer's tensors.
#[derive(Clone)]
pub struct Projection {
    pub(crate) weight: Tensor,
    /// For a quantised weight.
    pub(crate) codebook: Option<Codebook>,
    pub(crate) bias: Option<Tensor>,
    pub(crate) low_rank: Option<LowRank>,
}

impl Projection {
    /// `[out_features, in_features]`.
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.stored_weight().shape()
    }

    /// The weight, any bias, and any LoRA's `A` and `B`.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let low_rank = self.low_rank.iter().flat_map(|lora| [&lora.lora_a, &lora.lora_b]);
        std::iter::once(&self.weight).chain(&self.bias).chain(low_rank)
    }

    /// The weight as it is stored, outside the graph.
    pub(crate) fn stored_weight(&self) -> FrozenWeight {
        FrozenWeight { stored: self.weight.clone(), codebook: self.codebook.clone() }
    }

    /// `input Wᵀ + bias`.
    fn base_output(&self, input: &Tensor) -> Result<Tensor> {
        let needs_upcast = input.dtype() == DType::F32
            && self.weight.dtype() != DType::F32
            && autocast_dtype(input.device())?.is_none();
        // A frozen weight that is quantised, or in fewer bits than the input, is upcast a part at a time.
        let is_compact = self.codebook.is_some() || (needs_upcast && !self.weight.requires_grad());
        if !is_compact {
            return linear(input, &self.weight, self.bias.as_ref());
        }
        let output = self.stored_weight().linear(input)?;
        match &self.bias {
            Some(bias) => output.add(&bias.to_dtype(output.dtype())?),
            None => Ok(output),
        }
    }

    /// Adds LoRA's term to the layer's own output, if it has one.
    pub(crate) fn add_low_rank(&self, output: Tensor, input: &Tensor) -> Result<Tensor> {
        match &self.low_rank {
            Some(low_rank) => low_rank.add_to(output, input),
            None => Ok(output),
        }
    }
}

/// `input Wᵀ + bias`, as [`Tensor::linear`]. With a 32-bit input, `weight` and `bias` may be in 16 bits.
pub fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if let Some(output) = kernels::of(input.device()).linear(input, weight, bias)? {
        return Ok(output);
    }
    if input.dtype() == DType::F32 && weight.dtype() != DType::F32 && autocast_dtype(input.device())?.is_none() {
        let bias = cast_bias(bias, DType::F32)?;
        return input.linear(&weight.to_dtype(DType::F32)?, bias.as_ref());
    }
    input.linear(weight, bias)
}

/// A layer's bias in this type, if the layer has one.
pub(crate) fn cast_bias(bias: Option<&Tensor>, dtype: DType) -> Result<Option<Tensor>> {
    bias.map(|bias| bias.to_dtype(dtype)).transpose()
}

/// `output + scale input Aᵀ Bᵀ`, for LoRA's thin `[A, B]`. It adds in place, which saves a pass and a tensor.
///
/// So nothing else may use `output`, in the forward pass or in backward.
pub fn add_low_rank(output: Tensor, input: &Tensor, [lora_a, lora_b]: [&Tensor; 2], scale: f64) -> Result<Tensor> {
    LowRank::new(lora_a.clone(), lora_b.clone(), scale).add_to(output, input)
}

/// The outputs of several layers for one input.
pub(crate) fn projections(input: &Tensor, projections: &[Projection]) -> Result<Vec<Tensor>> {
    if let Some(outputs) = kernels::of(input.device()).projections(input, projections)? {
        return Ok(outputs);
    }
    projections.iter().map(|projection| projection.add_low_rank(projection.base_output(input)?, input)).collect()
}

/// A layer's output for a gated input, which a fast form does not keep for backward.
pub(crate) fn gated_projection(input: GatedInput, projection: &Projection) -> Result<Tensor> {
    if let Some(output) = kernels::of(input.gate.device()).gated_projection(input, projection)? {
        return Ok(output);
    }
    Ok(projections(&cast_for_matmuls(&input.compute()?)?, std::slice::from_ref(projection))?.remove(0))
}

/// Under autocast each matmul would otherwise make, and keep, a cast of its own.
pub(crate) fn cast_for_matmuls(input: &Tensor) -> Result<Tensor> {
    input.to_dtype(autocast_dtype(input.device())?.unwrap_or(input.dtype()))
}

/// `sum + left right` in 32 bits, in `sum`'s memory. For gradients only: the result joins no graph.
pub(crate) fn add_matmul(sum: Option<Tensor>, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if let Some(sum) = kernels::of(left.device()).add_matmul(sum.as_ref(), left, right)? {
        return Ok(sum);
    }
    let Some(sum) = sum else { return left.matmul(right)?.to_dtype(DType::F32) };
    if left.dtype() == DType::F32 {
        sum.addmm_(left, right, 1.0)?;
    } else {
        sum.add_(&left.matmul(right)?)?;
    }
    Ok(sum)
}
