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

    /// The same, plus each layer's term from LoRA if it has one.
    fn adapted_linears(
        &self,
        input: &Tensor,
        layers: &[Projection],
        terms: &[Option<LowRankTerm>],
    ) -> Result<Vec<Tensor>> {
        let add_term = |(output, term): (Tensor, &Option<LowRankTerm>)| match term {
            Some(term) => self.accumulate(Some(output), term.a_output, &floats(&term.lora_b.transpose(0, 1)?)),
            None => Ok(output),
        };
        self.linears(input, layers)?.into_iter().zip(terms).map(add_term).collect()
    }

    /// `sum + left W`, in `sum`'s memory if there is one.
    fn accumulate(&self, sum: Option<Tensor>, left: &Tensor, weight: &FrozenWeight) -> Result<Tensor>;

    /// `leftᵀ right`, for the gradient of a weight of this type.
    fn transposed_matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor>;
}

/// `a_output Bᵀ`, not yet multiplied.
pub(super) struct LowRankTerm<'a> {
    pub(super) a_output: &'a Tensor,
    pub(super) lora_b: &'a Tensor,
}

fn floats(matrix: &Tensor) -> FrozenWeight {
    FrozenWeight { stored: matrix.clone(), codebook: None }
}

/// The layers after their forward pass, with all that backward needs but their input.
pub(super) struct LinearLayers {
    matmuls: &'static dyn Matmuls,
    projections: Vec<Projection>,
    versions: SavedTensors,
    adapters: Option<Adapters>,
}

/// A backward pass through the layers. Its tensors are in the type of the matmuls.
pub(super) struct Backward {
    layers: LinearLayers,
    grad_outputs: Vec<Option<Tensor>>,
    /// The gradient of `input Aᵀ`, if there is any LoRA.
    grad_a_output: Option<Tensor>,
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
    let (layers, outputs) = LinearLayers::forward(matmuls, &cast_input, projections)?;
    if !grad_enabled()? {
        return Ok(outputs);
    }
    let weights: Vec<_> = projections.iter().flat_map(Projection::tensors).cloned().collect();
    let is_trained = weights.iter().any(Tensor::requires_grad);
    let wants_input_gradient = input.requires_grad();
    if !is_trained && !wants_input_gradient {
        return Ok(outputs);
    }
    // Detached, so that the graph before it can be freed as backward goes.
    let kept_input = if is_trained { Some(cast_input.detach()?) } else { None };
    let saved = SavedTensors::new(&kept_input);
    let backward = move |grad_outputs: Vec<Option<Tensor>>| {
        saved.check_unchanged()?;
        without_autocast(device, || {
            let backward = layers.begin_backward(grad_outputs)?;
            let mut gradients = vec![if wants_input_gradient { backward.input_gradient()? } else { None }];
            gradients.extend(backward.weight_gradients(kept_input.as_ref())?);
            Ok(gradients)
        })
    };
    attach_backward(&[std::slice::from_ref(input), &weights].concat(), &outputs, backward)
}

impl LinearLayers {
    /// Also gives each layer's output, outside the graph. The matmuls compute in the input's type.
    pub(super) fn forward(
        matmuls: &'static dyn Matmuls,
        input: &Tensor,
        projections: &[Projection],
    ) -> Result<(Self, Vec<Tensor>)> {
        let (outputs, adapters) =
            with_grad(false, || without_autocast(input.device(), || forward(matmuls, input, projections)))?;
        let versions = SavedTensors::new(projections.iter().flat_map(Projection::tensors));
        Ok((Self { matmuls, projections: projections.to_vec(), versions, adapters }, outputs))
    }

    pub(super) fn begin_backward(self, grad_outputs: Vec<Option<Tensor>>) -> Result<Backward> {
        self.versions.check_unchanged()?;
        let mut backward = Backward { layers: self, grad_outputs, grad_a_output: None };
        if let Some(adapters) = &backward.layers.adapters {
            let (_, grad_outputs) = backward.adapted_layers();
            backward.grad_a_output = Some(adapters.grad_a_output(backward.layers.matmuls, &grad_outputs)?);
        }
        Ok(backward)
    }
}

fn forward(
    matmuls: &dyn Matmuls,
    input: &Tensor,
    projections: &[Projection],
) -> Result<(Vec<Tensor>, Option<Adapters>)> {
    let low_ranks: Vec<_> = projections.iter().filter_map(|projection| projection.low_rank.as_ref()).collect();
    if low_ranks.is_empty() {
        return Ok((matmuls.linears(input, projections)?, None));
    }
    let adapters = Adapters::new(matmuls, input, &low_ranks)?;
    let mut terms = adapters.a_output.iter().zip(&adapters.lora_b);
    let term_of = |projection: &Projection| {
        let (a_output, lora_b) = projection.low_rank.as_ref().and_then(|_| terms.next())?;
        Some(LowRankTerm { a_output, lora_b })
    };
    let terms: Vec<_> = projections.iter().map(term_of).collect();
    Ok((matmuls.adapted_linears(input, projections, &terms)?, Some(adapters)))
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

impl Backward {
    fn pairs(&self) -> impl Iterator<Item = (&Projection, Option<&Tensor>)> {
        self.layers.projections.iter().zip(self.grad_outputs.iter().map(Option::as_ref))
    }

    /// The LoRA of each layer that has one, and the gradients of those layers' outputs.
    fn adapted_layers(&self) -> (Vec<&LowRank>, Vec<Option<&Tensor>>) {
        self.pairs().filter_map(|(projection, grad_output)| Some((projection.low_rank.as_ref()?, grad_output))).unzip()
    }

    /// A new tensor, which the caller may overwrite.
    pub(super) fn input_gradient(&self) -> Result<Option<Tensor>> {
        let LinearLayers { matmuls, adapters, .. } = &self.layers;
        let mut grad_input = None;
        // LoRA's term goes first, for the reason that `AtenMatmuls::adapted_linears` gives.
        if let Some((adapters, grad_a_output)) = adapters.as_ref().zip(self.grad_a_output.as_ref()) {
            grad_input = Some(matmuls.accumulate(None, grad_a_output, &floats(&adapters.lora_a))?);
        }
        for (projection, grad_output) in self.pairs() {
            if let Some(grad_output) = grad_output {
                grad_input = Some(matmuls.accumulate(grad_input, grad_output, &projection.stored_weight())?);
            }
        }
        Ok(grad_input)
    }

    /// The gradients of each layer's [tensors](Projection::tensors). `input` may be `None` if none is trained.
    pub(super) fn weight_gradients(&self, input: Option<&Tensor>) -> Result<Vec<Option<Tensor>>> {
        let mut grad_low_ranks = self.low_rank_gradients(input)?.into_iter();
        let mut gradients = Vec::new();
        for (Projection { weight, bias, low_rank, .. }, grad_output) in self.pairs() {
            if let Some(grad_output) = grad_output
                && let Some(input) = input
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
    fn low_rank_gradients(&self, input: Option<&Tensor>) -> Result<Vec<[Option<Tensor>; 2]>> {
        let (Some(input), Some(adapters), Some(grad_a_output)) = (input, &self.layers.adapters, &self.grad_a_output)
        else {
            return Ok(Vec::new());
        };
        let (low_ranks, grad_outputs) = self.adapted_layers();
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
            self.layers.matmuls.transposed_matmul(grad_output, input, weight.dtype())
        } else {
            self.layers.matmuls.transposed_matmul(input, grad_output, weight.dtype())?.transpose(0, 1)
        }
    }
}
