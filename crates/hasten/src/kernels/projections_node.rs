//! The linear layers of one input, with their LoRA, as one node of the graph.
//!
//! Autograd would give the input a full-size gradient for each weight and each `A`, and then add those up. Here each is
//! added by its own matmul. All the `A`s make one matmul, and no 16-bit copy of a trained weight is kept.

use hasten_torch::{attach_backward, grad_enabled, operator, with_grad, without_autocast};

use crate::ops::frozen::FrozenWeight;
use crate::ops::graph::SavedTensors;
use crate::ops::{LowRank, Projection};
use crate::{DType, Result, Tensor};

/// A device's matmuls, outside the graph. Each computes in the type of its first operand.
pub(super) trait Matmuls {
    /// `input Wᵀ + bias` for each layer.
    fn linears(&self, input: &Tensor, layers: &[Projection]) -> Result<Vec<Tensor>>;

    /// `sum + left W`, in `sum`'s memory if there is one.
    fn accumulate(&self, sum: Option<Tensor>, left: &Tensor, weight: &FrozenWeight) -> Result<Tensor>;

    /// `leftᵀ right`, for the gradient of a weight of this type.
    fn transposed_matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor>;
}

fn floats(matrix: &Tensor) -> FrozenWeight {
    FrozenWeight { stored: matrix.clone(), codebook: None }
}

/// What backward needs. Its tensors are in the type of the matmuls, apart from the projections' own.
struct BackwardContext {
    matmuls: &'static dyn Matmuls,
    projections: Vec<Projection>,
    /// `None` if no weight is trained.
    input: Option<Tensor>,
    wants_input_gradient: bool,
    adapters: Option<Adapters>,
}

/// The LoRA of all the projections that have one, in their order.
struct Adapters {
    /// The `A`s, one below another.
    lora_a: Tensor,
    lora_b: Vec<Tensor>,
    /// `scale input Aᵀ` for each adapter.
    a_output: Vec<Tensor>,
    scale: f64,
}

/// Whether the node can take these layers, whatever their types.
pub(super) fn fits(input: &Tensor, projections: &[Projection]) -> bool {
    let mut scales = projections.iter().filter_map(|projection| Some(projection.low_rank.as_ref()?.scale.to_bits()));
    let first_scale = scales.next();
    input.shape().len() == 2
        && projections.iter().all(|layer| layer.codebook.is_some() || layer.weight.shape().len() == 2)
        && scales.all(|scale| Some(scale) == first_scale)
}

/// The matmuls compute in `dtype`.
pub(super) fn projections(
    matmuls: &'static dyn Matmuls,
    input: &Tensor,
    projections: &[Projection],
    dtype: DType,
) -> Result<Vec<Tensor>> {
    let device = input.device();
    let cast_input = with_grad(false, || input.to_dtype(dtype))?;
    let (outputs, adapters) =
        with_grad(false, || without_autocast(device, || forward(matmuls, &cast_input, projections)))?;
    if !grad_enabled()? {
        return Ok(outputs);
    }
    let weights: Vec<_> = projections.iter().flat_map(tensors_of).cloned().collect();
    let is_trained = weights.iter().any(Tensor::requires_grad);
    if !is_trained && !input.requires_grad() {
        return Ok(outputs);
    }
    let context = BackwardContext {
        matmuls,
        projections: projections.to_vec(),
        // Detached, so that the graph before it can be freed as backward goes.
        input: if is_trained { Some(cast_input.detach()?) } else { None },
        wants_input_gradient: input.requires_grad(),
        adapters,
    };
    let saved = SavedTensors::new(weights.iter().chain(&context.input));
    let inputs = [std::slice::from_ref(input), &weights].concat();
    let backward = move |grad_outputs: Vec<Option<Tensor>>| {
        saved.check_unchanged()?;
        without_autocast(device, || context.backward(&grad_outputs))
    };
    attach_backward(&inputs, &outputs, backward)
}

/// A projection's tensors, in the order in which [`BackwardContext::backward`] gives their gradients.
fn tensors_of(Projection { weight, bias, low_rank, .. }: &Projection) -> impl Iterator<Item = &Tensor> {
    std::iter::once(weight).chain(bias).chain(low_rank.iter().flat_map(|lora| [&lora.lora_a, &lora.lora_b]))
}

fn forward(
    matmuls: &dyn Matmuls,
    input: &Tensor,
    projections: &[Projection],
) -> Result<(Vec<Tensor>, Option<Adapters>)> {
    let mut outputs = matmuls.linears(input, projections)?;
    let low_ranks: Vec<_> = projections.iter().filter_map(|projection| projection.low_rank.as_ref()).collect();
    if low_ranks.is_empty() {
        return Ok((outputs, None));
    }
    let adapters = Adapters::new(matmuls, input, &low_ranks)?;
    let adapted = outputs.iter_mut().zip(projections).filter(|(_, projection)| projection.low_rank.is_some());
    for ((output, _), (a_output, lora_b)) in adapted.zip(adapters.a_output.iter().zip(&adapters.lora_b)) {
        *output = matmuls.accumulate(Some(output.clone()), a_output, &floats(&lora_b.transpose(0, 1)?))?;
    }
    Ok((outputs, Some(adapters)))
}

fn join(mut parts: Vec<Tensor>, dim: i64) -> Result<Tensor> {
    if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, dim) }
}

impl Adapters {
    fn new(matmuls: &dyn Matmuls, input: &Tensor, low_ranks: &[&LowRank]) -> Result<Self> {
        let dtype = input.dtype();
        let scale = low_ranks[0].scale;
        let ranks: Vec<_> = low_ranks.iter().map(|lora| lora.lora_a.shape()[0]).collect();
        let lora_a = join(low_ranks.iter().map(|lora| lora.lora_a.clone()).collect(), 0)?.to_dtype(dtype)?;
        let lora_b = low_ranks.iter().map(|lora| lora.lora_b.to_dtype(dtype)).collect::<Result<_>>()?;
        let a_output =
            matmuls.accumulate(None, input, &floats(&lora_a.transpose(0, 1)?))?.scale(scale)?.split(&ranks, 1)?;
        Ok(Self { lora_a, lora_b, a_output, scale })
    }

    /// The gradient of `input Aᵀ`, from those of the adapted layers' outputs.
    fn grad_a_output(&self, matmuls: &dyn Matmuls, grad_outputs: &[Option<&Tensor>]) -> Result<Tensor> {
        let mut parts = Vec::new();
        for ((grad_output, lora_b), a_output) in grad_outputs.iter().zip(&self.lora_b).zip(&self.a_output) {
            parts.push(match grad_output {
                Some(grad_output) => matmuls.accumulate(None, grad_output, &floats(lora_b))?,
                None => a_output.zeros_like()?,
            });
        }
        join(parts, 1)?.scale(self.scale)
    }
}

impl BackwardContext {
    /// The gradients of the input, and then of each projection's tensors.
    fn backward(&self, grad_outputs: &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> {
        let pairs = || self.projections.iter().zip(grad_outputs.iter().map(Option::as_ref));
        let mut grad_input = None;
        if self.wants_input_gradient {
            for (projection, grad_output) in pairs() {
                if let Some(grad_output) = grad_output {
                    grad_input = Some(self.matmuls.accumulate(grad_input, grad_output, &projection.stored_weight())?);
                }
            }
        }

        let mut grad_low_ranks = Vec::new();
        if let Some(adapters) = &self.adapters {
            let (low_ranks, grad_outputs): (Vec<_>, Vec<_>) = pairs()
                .filter_map(|(projection, grad_output)| Some((projection.low_rank.as_ref()?, grad_output)))
                .unzip();
            let grad_a_output = adapters.grad_a_output(self.matmuls, &grad_outputs)?;
            if self.wants_input_gradient {
                grad_input = Some(self.matmuls.accumulate(grad_input, &grad_a_output, &floats(&adapters.lora_a))?);
            }
            grad_low_ranks = self.low_rank_gradients(adapters, &low_ranks, &grad_outputs, &grad_a_output)?;
        }

        let mut grad_low_ranks = grad_low_ranks.into_iter();
        let mut gradients = vec![grad_input];
        for (Projection { weight, bias, low_rank, .. }, grad_output) in pairs() {
            if let Some(grad_output) = grad_output
                && let Some(input) = &self.input
                && weight.requires_grad()
            {
                gradients.push(Some(self.weight_gradient(weight, grad_output, input)?));
            } else {
                gradients.push(None);
            }
            if let Some(bias) = bias {
                let keepdim = false;
                gradients.push(match grad_output {
                    Some(grad_output) if bias.requires_grad() => {
                        operator!("aten::sum.dim_IntList", grad_output, [0_i64], keepdim, bias.dtype())?.pop()
                    }
                    _ => None,
                });
            }
            if low_rank.is_some() {
                gradients.extend(grad_low_ranks.next().unwrap_or_default());
            }
        }
        Ok(gradients)
    }

    /// The gradients of each adapter's `A` and `B`.
    fn low_rank_gradients(
        &self,
        adapters: &Adapters,
        low_ranks: &[&LowRank],
        grad_outputs: &[Option<&Tensor>],
        grad_a_output: &Tensor,
    ) -> Result<Vec<[Option<Tensor>; 2]>> {
        let Some(input) = &self.input else { return Ok(Vec::new()) };
        let ranks: Vec<_> = low_ranks.iter().map(|lora| lora.lora_a.shape()[0]).collect();
        let grad_a = self.weight_gradient(&low_ranks[0].lora_a, grad_a_output, input)?.split(&ranks, 0)?;
        let mut gradients = Vec::new();
        for (index, grad_a) in grad_a.into_iter().enumerate() {
            gradients.push(match grad_outputs[index] {
                Some(grad_output) => [
                    Some(grad_a),
                    Some(self.weight_gradient(&low_ranks[index].lora_b, grad_output, &adapters.a_output[index])?),
                ],
                None => [None, None],
            });
        }
        Ok(gradients)
    }

    /// `grad_outputᵀ input`, in `weight`'s type and its order in memory.
    fn weight_gradient(&self, weight: &Tensor, grad_output: &Tensor, input: &Tensor) -> Result<Tensor> {
        if weight.is_contiguous() {
            self.matmuls.transposed_matmul(grad_output, input, weight.dtype())
        } else {
            self.matmuls.transposed_matmul(input, grad_output, weight.dtype())?.transpose(0, 1)
        }
    }
}
