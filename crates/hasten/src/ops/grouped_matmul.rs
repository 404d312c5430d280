//! The grouped matmul of a mixture of experts: each expert's slots times that expert's own matrix.

use std::ops::Range;

use hasten_torch::{autocast_dtype, operator, with_grad, without_autocast};

use super::Routing;
use super::frozen::FrozenWeight;
use super::graph::with_backward;
use crate::precision::quantization::Codebook;
use crate::{Result, Tensor};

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
        let output = with_grad(false, || without_autocast(device, || self.matmul(&by_slot(routing, input)?, routing)))?;

        let Self { stored, codebook } = self;
        let needs_grad_input = input.requires_grad();
        let needs_grad_weight = stored.requires_grad();
        let routing = routing.clone();
        let backward = move |[stored, input]: [Tensor; 2], grad_output: Tensor| {
            let weights = Self { stored, codebook };
            let grad_output = grad_output.contiguous()?;
            let mut gradients = vec![None, None];
            without_autocast(device, || {
                if needs_grad_input {
                    let grad_slots = weights.matmul_backward(&grad_output, &routing)?;
                    gradients[0] = Some(if is_by_token { routing.sum_by_token(&grad_slots)? } else { grad_slots });
                }
                if needs_grad_weight {
                    gradients[1] = Some(weights.gradient(&grad_output, &by_slot(&routing, &input)?, &routing)?);
                }
                Ok(gradients)
            })
        };
        // Only the weight's gradient needs the input, so a frozen weight is saved in its place.
        let saved = [&stored, if needs_grad_weight { input } else { &stored }];
        with_backward(&[input, &stored], output, saved, backward)
    }

    fn out_features(&self) -> usize {
        self.stored.shape()[1]
    }

    fn in_features(&self) -> usize {
        self.codebook.as_ref().map_or_else(|| self.stored.shape()[2], |codebook| codebook.in_features)
    }

    fn of_expert(&self, expert: usize) -> Result<FrozenWeight> {
        Ok(FrozenWeight { stored: select(&self.stored, expert)?, codebook: self.codebook.clone() })
    }

    /// Whether ordinary matmuls can read the weights as they are.
    fn is_like(&self, rows: &Tensor) -> bool {
        self.codebook.is_none() && self.stored.dtype() == rows.dtype()
    }

    /// `input Wᵀ`.
    pub(crate) fn matmul(&self, input: &Tensor, routing: &Routing) -> Result<Tensor> {
        for_each_expert(input, self.out_features(), routing, |expert, input, output| {
            let weight = self.of_expert(expert)?;
            if self.is_like(input) {
                return matmul_into(output, input, &weight.stored.transpose(0, 1)?);
            }
            output.copy_(&weight.matmul(input)?)
        })
    }

    /// `grad_output W`.
    pub(crate) fn matmul_backward(&self, grad_output: &Tensor, routing: &Routing) -> Result<Tensor> {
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

    /// `grad_outputᵀ input` for each expert, laid out in memory as the weights are.
    pub(crate) fn gradient(&self, grad_output: &Tensor, input: &Tensor, routing: &Routing) -> Result<Tensor> {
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
