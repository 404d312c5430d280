//! Linear layers whose three matmuls run in [8-bit floats](crate::precision::fp8).

use hasten_torch::{attach_backward, grad_enabled, with_grad};

use crate::precision::fp8::{Fp8, Fp8Format, Fp8Matrix};
use crate::{DType, Result, Tensor, bug, kernels};

/// Which forms of a matrix are wanted. The matmul takes each operand with its inner dimension last.
#[derive(Clone, Copy)]
pub(crate) struct Layouts {
    pub(crate) as_it_is: bool,
    pub(crate) transposed: bool,
}

/// A matrix in the layouts that were wanted.
pub(crate) struct Quantized {
    pub(crate) as_it_is: Option<Fp8Matrix>,
    pub(crate) transposed: Option<Fp8Matrix>,
}

pub(crate) fn quantize(matrix: &Tensor, format: Fp8Format, layouts: Layouts) -> Result<Quantized> {
    if let Some(quantized) = kernels::of(matrix.device()).quantize_fp8(matrix, format, layouts)? {
        return Ok(quantized);
    }
    let quantized = Fp8Matrix::new(matrix, format)?;
    let transposed = if layouts.transposed { Some(quantized.transposed()?) } else { None };
    Ok(Quantized { as_it_is: layouts.as_it_is.then_some(quantized), transposed })
}

/// The input of one or more layers, which is quantised once for all of them. Autocast must be off.
pub(crate) struct Fp8Input {
    fp8: Fp8,
    /// `[rows, in_features]`.
    matrix: Tensor,
    /// The input's shape, but for its last dimension.
    leading_shape: Vec<usize>,
    quantized: Quantized,
}

impl Fp8Input {
    /// A weight's gradient needs the input transposed, which is all that backward keeps of it.
    pub(crate) fn new(fp8: Fp8, input: &Tensor, has_trained_weights: bool) -> Result<Self> {
        let mut leading_shape = input.shape();
        let Some(in_features) = leading_shape.pop() else { bug!("a linear layer got a tensor with no dimensions") };
        let matrix = input.reshape(&[leading_shape.iter().product(), in_features])?;
        let layouts = Layouts { as_it_is: true, transposed: has_trained_weights && grad_enabled()? };
        let quantized = with_grad(false, || quantize(&matrix, fp8.values, layouts))?;
        Ok(Self { fp8, matrix, leading_shape, quantized })
    }

    /// `input @ weightᵀ + bias`, in bf16.
    pub(crate) fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let fp8 = self.fp8;
        let [rows, in_features] = self.matrix.dims()?;
        let [out_features, weight_in_features] = weight.dims()?;
        if in_features != weight_in_features {
            bug!("a linear layer of {weight_in_features} inputs got {in_features}");
        }
        let output = with_grad(false, || {
            let weight = quantize(weight, fp8.values, Layouts { as_it_is: true, transposed: false })?;
            matmul(fp8, [&self.quantized.as_it_is, &weight.as_it_is], DType::BF16, [rows, out_features])
        })?;

        // The weight is quantised again in backward, so that no second copy of the model is kept.
        let saved_weight = weight.detach()?;
        let transposed_input = if weight.requires_grad() { self.quantized.transposed.clone() } else { None };
        let needs_input_gradient = self.matrix.requires_grad();
        let backward = move |grad_outputs: Vec<Option<Tensor>>| {
            let Some(Some(grad_output)) = grad_outputs.first() else { return Ok(vec![None, None]) };
            let layouts = Layouts { as_it_is: needs_input_gradient, transposed: transposed_input.is_some() };
            let grad_output = quantize(grad_output, fp8.gradients, layouts)?;
            let mut gradients = vec![None, None];
            if needs_input_gradient {
                let weight = quantize(&saved_weight, fp8.values, Layouts { as_it_is: false, transposed: true })?;
                let operands = [&grad_output.as_it_is, &weight.transposed];
                gradients[0] = Some(matmul(fp8, operands, DType::BF16, [rows, in_features])?);
            }
            if transposed_input.is_some() {
                let operands = [&grad_output.transposed, &transposed_input];
                gradients[1] = Some(matmul(fp8, operands, DType::F32, [out_features, in_features])?);
            }
            Ok(gradients)
        };
        let mut output = attach_backward(&[self.matrix.clone(), weight.clone()], &[output], backward)?.remove(0);
        if let Some(bias) = bias {
            output = output.add(&bias.to_dtype(DType::BF16)?)?;
        }
        if self.leading_shape.len() == 1 {
            return Ok(output);
        }
        output.reshape(&[&self.leading_shape[..], &[out_features]].concat())
    }
}

/// `left @ rightᵀ`, cut to `shape`.
fn matmul(fp8: Fp8, operands: [&Option<Fp8Matrix>; 2], dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
    let [Some(left), Some(right)] = operands else { bug!("an fp8 matmul lacks a layout of its operands") };
    fp8.scaled_mm(left, right, dtype, shape)
}
