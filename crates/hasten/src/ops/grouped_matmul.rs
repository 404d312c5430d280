//! The grouped matmul of a mixture of experts: each expert's slots times that expert's own matrix.

use std::ops::Range;

use hasten_torch::{autocast_dtype, operator, with_grad, without_autocast};

use super::Routing;
use super::frozen::FrozenWeight;
use super::graph::with_backward;
use crate::precision::quantization::Codebook;
use crate::{DType, Result, Tensor, kernels};

/// What the rows of a grouped matmul's input stand for.
#[derive(Clone, Copy)]
pub enum ExpertInput<'a> {
    /// A row for each token. It is copied to the token's slots, and backward does not keep those copies.
    Tokens(&'a Tensor),
    /// A row for each slot.
    Slots(&'a Tensor),
}

/// The matrices of all experts: `[num_experts, out_features, in_features]`, or the quantised rows of that.
#[derive(Clone)]
pub(crate) struct ExpertWeights {
    pub(crate) stored: Tensor,
    pub(crate) codebook: Option<Codebook>,
}

/// The three products of a grouped matmul. All their operands have a row for each slot.
#[derive(Clone, Copy)]
pub(crate) enum GroupedProduct<'a> {
    /// `input Wᵀ`.
    Output { input: &'a Tensor },
    /// `grad_output W`.
    InputGradient { grad_output: &'a Tensor },
    /// `grad_outputᵀ input` for each expert, laid out in memory as the weights are.
    WeightGradient { grad_output: &'a Tensor, input: &'a Tensor },
}

impl<'a> GroupedProduct<'a> {
    pub(crate) fn slot_rows(self) -> &'a Tensor {
        match self {
            Self::Output { input } => input,
            Self::InputGradient { grad_output } | Self::WeightGradient { grad_output, .. } => grad_output,
        }
    }
}

/// `input Wᵀ` with each slot's own expert, for a `weight` of `[num_experts, out_features, in_features]`.
///
/// It gives `[slots, out_features]`. An expert with no slot gets a gradient of zeros, so all ranks reduce alike.
pub fn grouped_linear(input: ExpertInput, weight: &Tensor, routing: &Routing) -> Result<Tensor> {
    ExpertWeights { stored: weight.clone(), codebook: None }.linear(input, routing)
}

impl ExpertWeights {
    pub(crate) fn linear(self, input: ExpertInput, routing: &Routing) -> Result<Tensor> {
        let is_by_token = matches!(input, ExpertInput::Tokens(_));
        let (ExpertInput::Tokens(input) | ExpertInput::Slots(input)) = input;
        let device = input.device();
        let input = &input.to_dtype(autocast_dtype(device)?.unwrap_or(input.dtype()))?;
        let by_slot = move |routing: &Routing, input: &Tensor| {
            if is_by_token { routing.dispatch(input) } else { Ok(input.clone()) }
        };
        let output =
            with_grad(false, || self.multiply(GroupedProduct::Output { input: &by_slot(routing, input)? }, routing))?;

        let Self { stored, codebook } = self;
        let needs_grad_input = input.requires_grad();
        let needs_grad_weight = stored.requires_grad();
        let routing = routing.clone();
        let backward = move |[stored, input]: [Tensor; 2], grad_output: Tensor| {
            let weights = Self { stored, codebook };
            let grad_output = &grad_output.contiguous()?;
            let mut gradients = vec![None, None];
            if needs_grad_input {
                let grad_slots = weights.multiply(GroupedProduct::InputGradient { grad_output }, &routing)?;
                gradients[0] = Some(if is_by_token { routing.sum_by_token(&grad_slots)? } else { grad_slots });
            }
            if needs_grad_weight {
                let input = &by_slot(&routing, &input)?;
                gradients[1] = Some(weights.multiply(GroupedProduct::WeightGradient { grad_output, input }, &routing)?);
            }
            Ok(gradients)
        };
        // Only the weight's gradient needs the input, so a frozen weight is saved in its place.
        let saved = [&stored, if needs_grad_weight { input } else { &stored }];
        with_backward(&[input, &stored], output, saved, backward)
    }

    fn multiply(&self, product: GroupedProduct, routing: &Routing) -> Result<Tensor> {
        let device = product.slot_rows().device();
        without_autocast(device, || {
            if let Some(output) = kernels::of(device).grouped_matmul(self, product, routing)? {
                return Ok(output);
            }
            match product {
                GroupedProduct::Output { input } => self.output(input, routing),
                GroupedProduct::InputGradient { grad_output } => self.input_gradient(grad_output, routing),
                GroupedProduct::WeightGradient { grad_output, input } => {
                    self.weight_gradient(grad_output, input, routing)
                }
            }
        })
    }

    /// All the weights as floats of this type.
    pub(crate) fn upcast(&self, dtype: DType) -> Result<Tensor> {
        if self.codebook.is_none() {
            return self.stored.to_dtype(dtype);
        }
        let all_rows = FrozenWeight { stored: self.stored.flatten(0, 1)?, codebook: self.codebook.clone() };
        let shape = [self.num_experts(), self.out_features(), self.in_features()];
        let floats = Tensor::empty(&shape, dtype, self.stored.device())?;
        for chunk in all_rows.row_chunks() {
            rows(&floats.flatten(0, 1)?, &chunk)?.copy_(&all_rows.upcast_rows(&chunk, dtype)?)?;
        }
        Ok(floats)
    }

    pub(crate) fn num_experts(&self) -> usize {
        self.stored.shape()[0]
    }

    pub(crate) fn out_features(&self) -> usize {
        self.stored.shape()[1]
    }

    pub(crate) fn in_features(&self) -> usize {
        self.codebook.as_ref().map_or_else(|| self.stored.shape()[2], |codebook| codebook.in_features)
    }

    fn of_expert(&self, expert: usize) -> Result<FrozenWeight> {
        Ok(FrozenWeight { stored: select(&self.stored, expert)?, codebook: self.codebook.clone() })
    }

    /// Whether ordinary matmuls can read the weights as they are.
    pub(crate) fn is_like(&self, rows: &Tensor) -> bool {
        self.codebook.is_none() && self.stored.dtype() == rows.dtype()
    }

    fn output(&self, input: &Tensor, routing: &Routing) -> Result<Tensor> {
        for_each_expert(input, self.out_features(), routing, |expert, input, output| {
            let weight = self.of_expert(expert)?;
            if self.is_like(input) {
                return matmul_into(output, input, &weight.stored.transpose(0, 1)?);
            }
            output.copy_(&weight.matmul(input)?)
        })
    }

    fn input_gradient(&self, grad_output: &Tensor, routing: &Routing) -> Result<Tensor> {
        for_each_expert(grad_output, self.in_features(), routing, |expert, grad_output, grad_input| {
            let weight = self.of_expert(expert)?;
            if self.is_like(grad_output) {
                return matmul_into(grad_input, grad_output, &weight.stored);
            }
            match weight.matmul_backward(grad_output)? {
                Some(product) => grad_input.copy_(&product),
                None => zero(grad_input),
            }
        })
    }

    fn weight_gradient(&self, grad_output: &Tensor, input: &Tensor, routing: &Routing) -> Result<Tensor> {
        let gradient = operator!("aten::empty_like", self.stored)?.remove(0);
        for (expert, slots) in routing.groups()?.into_iter().enumerate() {
            let of_expert = select(&gradient, expert)?;
            if slots.is_empty() {
                zero(&of_expert)?;
                continue;
            }
            let left = rows(grad_output, &slots)?.transpose(0, 1)?;
            let right = rows(input, &slots)?;
            if self.is_like(input) {
                matmul_into(&of_expert, &left, &right)?;
            } else {
                of_expert.copy_(&left.matmul(&right)?)?;
            }
        }
        Ok(gradient)
    }
}

/// Gives `write` each expert that has slots, with those rows of `input` and of the result.
fn for_each_expert(
    input: &Tensor,
    features: usize,
    routing: &Routing,
    write: impl Fn(usize, &Tensor, &Tensor) -> Result<()>,
) -> Result<Tensor> {
    let [num_slots, _] = input.dims()?;
    let groups = routing.groups()?;
    let has_padding_at_end = groups.last().is_some_and(|last| last.end < num_slots);
    let output = Tensor::empty(&[num_slots, features], input.dtype(), input.device())?;
    if has_padding_at_end {
        zero(&output)?;
    }
    for (expert, slots) in groups.iter().enumerate() {
        if !slots.is_empty() {
            write(expert, &rows(input, slots)?, &rows(&output, slots)?)?;
        }
    }
    Ok(output)
}

fn matmul_into(output: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
    // With a beta of 0, what the output held is not read.
    operator!("aten::addmm_", output, left, right, 0_i64)?;
    Ok(())
}

fn zero(tensor: &Tensor) -> Result<()> {
    operator!("aten::zero_", tensor)?;
    Ok(())
}

fn select(tensor: &Tensor, index: usize) -> Result<Tensor> {
    Ok(operator!("aten::select.int", tensor, 0_i64, index)?.remove(0))
}

fn rows(tensor: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(0, range.start, range.len())
}
