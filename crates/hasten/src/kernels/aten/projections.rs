//! The linear layers of one input, with their LoRA, as one node of the graph.
//!
//! Autograd would give the input a full-size gradient for each weight and each `A`, and then add those up. Here each is
//! added by its own product. All the `A`s make one product, and no 16-bit copy of a trained weight is kept.

use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, operator, with_grad, without_autocast};

use super::is_float;
use crate::kernels::{Form, admit};
use crate::ops::graph::Saved;
use crate::ops::matmul::add_matmul;
use crate::ops::{LowRank, Projection};
use crate::{DType, Result, Tensor};

/// What backward needs. Its tensors are in the type of the products, apart from the projections' own.
struct Node {
    projections: Vec<Projection>,
    /// `None` if no weight is trained.
    input: Option<Tensor>,
    wants_input_gradient: bool,
    adapters: Option<Adapters>,
    dtype: DType,
}

/// The LoRA of all the projections that have one, in their order.
struct Adapters {
    /// The `A`s, one below another.
    a: Tensor,
    b: Vec<Tensor>,
    /// `scale input Aᵀ` for each.
    thin: Vec<Tensor>,
    scale: f64,
}

pub(super) fn projections(input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
    let device = input.device();
    let autocast = autocast_dtype(device)?;
    let dtype = autocast.unwrap_or(input.dtype());
    let low_ranks: Vec<_> = projections.iter().filter_map(|each| each.low_rank.as_ref()).collect();
    let is_usual =
        |each: &Projection| each.weight.shape().len() == 2 && (autocast.is_some() || each.weight.dtype() == dtype);
    let fits = input.shape().len() == 2
        && is_float(dtype)
        && projections.iter().all(is_usual)
        && low_ranks.iter().all(|each| each.scale.to_bits() == low_ranks[0].scale.to_bits());
    if !fits || !admit(Form::Projections, device, dtype)? {
        return Ok(None);
    }

    let narrow_input = with_grad(false, || input.to_dtype(dtype))?;
    let (outputs, adapters) =
        with_grad(false, || without_autocast(device, || forward(&narrow_input, projections, &low_ranks)))?;
    let weights: Vec<_> = projections.iter().flat_map(tensors_of).cloned().collect();
    let is_trained = weights.iter().any(Tensor::requires_grad);
    if !grad_enabled()? || !(is_trained || input.requires_grad()) {
        return Ok(Some(outputs));
    }
    let node = Node {
        projections: projections.to_vec(),
        // Detached, so that the graph before it can be freed as backward goes.
        input: is_trained.then(|| narrow_input.detach()).transpose()?,
        wants_input_gradient: input.requires_grad(),
        adapters,
        dtype,
    };
    let saved = Saved::new(weights.iter().chain(&node.input));
    let inputs = [std::slice::from_ref(input), &weights].concat();
    let backward = move |upstream: Vec<Option<Tensor>>| {
        saved.check_unchanged()?;
        without_autocast(device, || node.backward(&upstream))
    };
    attach_backward(&inputs, &outputs, backward).map(Some)
}

/// In the order in which [`Node::backward`] gives their gradients.
fn tensors_of(Projection { weight, bias, low_rank }: &Projection) -> impl Iterator<Item = &Tensor> {
    std::iter::once(weight).chain(bias).chain(low_rank.iter().flat_map(|each| [&each.a, &each.b]))
}

fn forward(
    input: &Tensor,
    projections: &[Projection],
    low_ranks: &[&LowRank],
) -> Result<(Vec<Tensor>, Option<Adapters>)> {
    let dtype = input.dtype();
    let adapters = if low_ranks.is_empty() { None } else { Some(Adapters::new(input, low_ranks)?) };
    let mut terms = adapters.iter().flat_map(|adapters| adapters.thin.iter().zip(&adapters.b));
    let mut outputs = Vec::new();
    for Projection { weight, bias, low_rank } in projections {
        let bias = bias.as_ref().map(|bias| bias.to_dtype(dtype)).transpose()?;
        let output = input.linear(&weight.to_dtype(dtype)?, bias.as_ref())?;
        if low_rank.is_some()
            && let Some((thin, b)) = terms.next()
        {
            output.addmm_(thin, &b.transpose(0, 1)?, 1.0)?;
        }
        outputs.push(output);
    }
    drop(terms);
    Ok((outputs, adapters))
}

fn join(mut parts: Vec<Tensor>, dim: i64) -> Result<Tensor> {
    if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, dim) }
}

impl Adapters {
    fn new(input: &Tensor, low_ranks: &[&LowRank]) -> Result<Self> {
        let dtype = input.dtype();
        let scale = low_ranks[0].scale;
        let ranks: Vec<_> = low_ranks.iter().map(|each| each.a.shape()[0]).collect();
        let a = join(low_ranks.iter().map(|each| each.a.clone()).collect(), 0)?.to_dtype(dtype)?;
        let b = low_ranks.iter().map(|each| each.b.to_dtype(dtype)).collect::<Result<_>>()?;
        let thin = input.linear(&a, None)?.scale(scale)?.split(&ranks, 1)?;
        Ok(Self { a, b, thin, scale })
    }

    /// The gradient of `input Aᵀ`, from those of the adapted layers' outputs.
    fn thin_gradient(&self, upstream: &[Option<&Tensor>]) -> Result<Tensor> {
        let mut parts = Vec::new();
        for ((upstream, b), thin) in upstream.iter().zip(&self.b).zip(&self.thin) {
            parts.push(match upstream {
                Some(upstream) => upstream.matmul(b)?,
                None => thin.zeros_like()?,
            });
        }
        join(parts, 1)?.scale(self.scale)
    }
}

impl Node {
    /// For the input, and then for each projection's tensors.
    fn backward(&self, upstream: &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> {
        let pairs = || self.projections.iter().zip(upstream.iter().map(Option::as_ref));
        let mut grad_input = None;
        if self.wants_input_gradient {
            for (projection, upstream) in pairs() {
                if let Some(upstream) = upstream {
                    grad_input = Some(accumulate(grad_input, upstream, &projection.weight.to_dtype(self.dtype)?)?);
                }
            }
        }

        let mut grad_low_ranks = Vec::new();
        if let Some(adapters) = &self.adapters {
            let (low_ranks, upstream): (Vec<_>, Vec<_>) =
                pairs().filter_map(|(each, upstream)| Some((each.low_rank.as_ref()?, upstream))).unzip();
            let grad_thin = adapters.thin_gradient(&upstream)?;
            if self.wants_input_gradient {
                grad_input = Some(accumulate(grad_input, &grad_thin, &adapters.a)?);
            }
            grad_low_ranks = self.low_rank_gradients(adapters, &low_ranks, &upstream, &grad_thin)?;
        }

        let mut grad_low_ranks = grad_low_ranks.into_iter();
        let mut gradients = vec![grad_input];
        for (Projection { weight, bias, low_rank }, upstream) in pairs() {
            gradients.push(match (upstream, &self.input) {
                (Some(upstream), Some(input)) if weight.requires_grad() => Some(gradient_of(weight, upstream, input)?),
                _ => None,
            });
            if let Some(bias) = bias {
                let keeps_dimension = false;
                gradients.push(match upstream {
                    Some(upstream) if bias.requires_grad() => {
                        operator!("aten::sum.dim_IntList", upstream, [0_i64], keeps_dimension, bias.dtype())?.pop()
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

    /// For each adapter's `A` and `B`.
    fn low_rank_gradients(
        &self,
        adapters: &Adapters,
        low_ranks: &[&LowRank],
        upstream: &[Option<&Tensor>],
        grad_thin: &Tensor,
    ) -> Result<Vec<[Option<Tensor>; 2]>> {
        let Some(input) = &self.input else { return Ok(Vec::new()) };
        let ranks: Vec<_> = low_ranks.iter().map(|each| each.a.shape()[0]).collect();
        let grad_a = gradient_of(&low_ranks[0].a, grad_thin, input)?.split(&ranks, 0)?;
        let mut gradients = Vec::new();
        for (index, grad_a) in grad_a.into_iter().enumerate() {
            gradients.push(match upstream[index] {
                Some(upstream) => {
                    [Some(grad_a), Some(gradient_of(&low_ranks[index].b, upstream, &adapters.thin[index])?)]
                }
                None => [None, None],
            });
        }
        Ok(gradients)
    }
}

/// `sum + left right`, in the type of the products.
fn accumulate(sum: Option<Tensor>, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let Some(sum) = sum else { return left.matmul(right) };
    sum.addmm_(left, right, 1.0)?;
    Ok(sum)
}

/// `upstreamᵀ input`, in `weight`'s type and its order in memory.
fn gradient_of(weight: &Tensor, upstream: &Tensor, input: &Tensor) -> Result<Tensor> {
    let product = |left: &Tensor, right: &Tensor| {
        let left = left.transpose(0, 1)?;
        if weight.dtype() == DType::F32 { add_matmul(None, &left, right) } else { left.matmul(right) }
    };
    if weight.is_contiguous() { product(upstream, input) } else { product(input, upstream)?.transpose(0, 1) }
}
