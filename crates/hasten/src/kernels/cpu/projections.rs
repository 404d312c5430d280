//! The [linear layers of one input](crate::kernels::projections_node), on the CPU's own matmul.

use hasten_kernels::{Addend, Matmul};
use hasten_torch::autocast_dtype;

use super::frozen::weight_operand;
use super::matmul::{Base, gemm, is_faster};
use super::operand::{Operand, run, takes};
use super::prepacked::packed_copy;
use crate::kernels::aten::AtenMatmuls;
use crate::kernels::projections_node::{self, Matmuls};
use crate::kernels::{Form, admit};
use crate::ops::Projection;
use crate::ops::frozen::FrozenWeight;
use crate::ops::matmul::cast_bias;
use crate::{DType, Device, Result, Tensor};

/// The most layers whose matmuls share one call of the threads.
const JOINED: usize = 3;
/// An output of up to this many columns fills at most one of AVX-512's vectors.
const NARROW: usize = 16;

pub(super) fn projections(input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
    if !takes([input]) || !projections_node::fits(input, projections) {
        return Ok(None);
    }
    let autocast = autocast_dtype(Device::CPU)?;
    let dtype = autocast.unwrap_or(input.dtype());
    let [rows, in_features] = input.dims()?;
    let mut is_own = true;
    for layer in projections {
        let has_usual_type =
            autocast.is_some() || layer.codebook.is_some() || [DType::F32, layer.weight.dtype()].contains(&dtype);
        if !has_usual_type || !has_usual_shapes(layer, in_features) {
            return Ok(None);
        }
        is_own &= is_faster(rows, dtype, layer.weight.dtype())?;
    }
    // PyTorch's matmul would need a whole copy of a weight that is stored in fewer bits.
    let is_compact = |layer: &Projection| layer.codebook.is_some() || layer.weight.dtype().size() < dtype.size();
    if (!is_own && projections.iter().any(is_compact)) || !admit(Form::Projections, Device::CPU, dtype)? {
        return Ok(None);
    }
    let matmuls: &dyn Matmuls = if is_own { &OwnMatmuls } else { &AtenMatmuls };
    projections_node::projections(matmuls, input, projections, dtype).map(Some)
}

/// Any others go to the plain definition, for its errors.
pub(super) fn has_usual_shapes(layer: &Projection, in_features: usize) -> bool {
    let is_readable =
        if layer.codebook.is_some() { layer.weight.device() == Device::CPU } else { takes([&layer.weight]) };
    let [out_features, weight_in_features] = layer.shape();
    is_readable
        && weight_in_features == in_features
        && layer.bias.as_ref().is_none_or(|bias| takes([bias]) && bias.shape() == [out_features])
        && layer.low_rank.as_ref().is_none_or(|lora| {
            let rank = lora.lora_a.numel() / in_features;
            takes([&lora.lora_a, &lora.lora_b])
                && lora.lora_a.shape() == [rank, in_features]
                && lora.lora_b.shape() == [out_features, rank]
        })
}

struct OwnMatmuls;

impl Matmuls for OwnMatmuls {
    fn linears(&self, input: &Tensor, layers: &[Projection]) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        for joined in layers.chunks(JOINED) {
            outputs.extend(joined_linears(input, joined)?);
        }
        Ok(outputs)
    }

    fn accumulate(&self, sum: Option<Tensor>, left: &Tensor, weight: &FrozenWeight) -> Result<Tensor> {
        let [rows, _] = left.dims()?;
        let right = weight_operand(weight, left)?;
        let (output, base) = match sum {
            Some(sum) => (sum, Base::Output),
            None => (Tensor::empty(&[rows, right.shape()[1]], left.dtype(), Device::CPU)?, Base::Zero),
        };
        gemm(&output, &Operand::for_matmul(left)?, &right, 1.0, base)?;
        Ok(output)
    }

    fn transposed_matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
        // In fp16 a gradient overflows where any other device's would, so that the loss scale takes the same course.
        let dtype = if left.dtype() == DType::F16 { DType::F16 } else { dtype };
        // A narrow output, as LoRA's `B` has, would leave most of the microkernel's tile empty.
        if right.shape()[1] <= NARROW && left.shape()[1] > 4 * NARROW {
            return self.transposed_matmul(right, left, dtype)?.transpose(0, 1)?.contiguous();
        }
        let output = Tensor::empty(&[left.shape()[1], right.shape()[1]], dtype, Device::CPU)?;
        gemm(&output, &Operand::for_matmul(left)?.transposed(), &Operand::for_matmul(right)?, 1.0, Base::Zero)?;
        Ok(output)
    }
}

/// The threads share the work of all the layers, so a narrow one does not leave any of them idle.
fn joined_linears(input: &Tensor, layers: &[Projection]) -> Result<Vec<Tensor>> {
    let [rows, _] = input.dims()?;
    let left = Operand::for_matmul(input)?;
    let mut outputs = Vec::new();
    let mut weights = [const { Operand::ABSENT }; JOINED];
    let mut biases = [const { Operand::ABSENT }; JOINED];
    let mut written = [const { Operand::ABSENT }; JOINED];
    for (index, layer) in layers.iter().enumerate() {
        let weight = weight_operand(&layer.stored_weight(), input)?.transposed();
        weights[index] = packed_copy(&left, &weight)?.unwrap_or(weight);
        biases[index] = Operand::optional(cast_bias(layer.bias.as_ref(), input.dtype())?.as_ref())?;
        outputs.push(Tensor::empty(&[rows, weights[index].shape()[1]], input.dtype(), Device::CPU)?);
        written[index] = Operand::rows(&outputs[index])?;
    }
    let count = layers.len();
    let read = [&left, &weights[0], &weights[1], &weights[2], &biases[0], &biases[1], &biases[2]];
    run(read, written.each_ref(), |threads, [left, operands @ ..], outputs| {
        let (weights, biases) = operands.split_at(JOINED);
        let biases: Vec<_> = biases.iter().map(hasten_kernels::Matrix::to_floats).collect();
        let mut products = Vec::new();
        for ((&right, bias), output) in weights.iter().zip(&biases).zip(outputs).take(count) {
            let addend = if bias.is_empty() { Addend::Zero } else { Addend::Bias(bias) };
            products.push((Matmul { left, right, scale: 1.0, addend }, output));
        }
        Matmul::write_each(threads, products);
    })?;
    Ok(outputs)
}
