//! Tensor parallelism: the all-reduces around layers whose weights are split among the ranks of one replica.
//!
//! They are the operators `f` and `g` of Shoeybi et al., 2019, "Megatron-LM".

use hasten_torch::{attach_backward, without_autocast};

use super::differentiable::{all_reduce, all_reduce_in_backward, all_reduce_in_forward};
use crate::{Group, Pass, Result, Tensor};

impl Pass {
    /// Inside [`Self::in_parallel`], adds up the ranks' terms of a sum. The result has no gradient.
    pub fn sum_over_tensor_ranks(&self, term: &Tensor) -> Result<Tensor> {
        if self.mesh.tp.size() == 1 {
            return term.detach();
        }
        all_reduce(&self.mesh.tp, term, "a sum over a split layer's inputs")
    }

    /// Runs layers that are [`Split`](crate::Split), from an input that each process has whole, and adds up the
    /// processes' outputs.
    ///
    /// Without tensor parallelism it only calls `body`.
    pub fn in_parallel(&self, input: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        if self.mesh.tp.size() == 1 {
            return body(input);
        }
        let input = all_reduce_in_backward(&self.mesh.tp, input, "a split layer's gradients")?;
        self.masks.set_head_shard(self.mesh.tp.rank());
        let partial_output = body(&input);
        self.masks.set_head_shard(0);
        all_reduce_in_forward(&self.mesh.tp, partial_output?, "a split layer's outputs")
    }

    /// Inside [`Self::in_parallel`], joins the ranks' outputs of a layer that is split by its outputs: from
    /// `[tokens, features / ranks]` to `[tokens, features]`. Follow it with [`Self::own_outputs`].
    ///
    /// It is for what an even split does not suit, such as a fused projection, or a norm over all heads.
    pub fn all_gather_outputs(&self, part: &Tensor) -> Result<Tensor> {
        let group = self.mesh.tp.clone();
        if group.size() == 1 {
            return Ok(part.clone());
        }
        let [tokens, features] = part.dims()?;
        let whole = without_autocast(part.device(), || {
            let stacked = group.all_gather_async(&part.detach()?.contiguous()?, "a split layer's outputs")?.wait()?;
            Tensor::cat(&stacked.split(&vec![tokens; group.size()], 0)?, 1)
        })?;
        let mut outputs = attach_backward(std::slice::from_ref(part), &[whole], move |mut grads| {
            let Some(grad) = grads.remove(0) else { return Ok(vec![None]) };
            let total = all_reduce(&group, &grad, "a split layer's gradients")?;
            Ok(vec![Some(total.narrow(1, group.rank() * features, features)?)])
        })?;
        Ok(outputs.remove(0))
    }

    /// This rank's share of the features of `[tokens, features]`.
    pub fn own_outputs(&self, whole: &Tensor) -> Result<Tensor> {
        if self.mesh.tp.size() == 1 {
            return Ok(whole.clone());
        }
        let [_, features] = whole.dims()?;
        let share = features / self.mesh.tp.size();
        whole.narrow(1, self.mesh.tp.rank() * share, share)
    }
}

/// Replaces each rank's terms of the [`Partial`](crate::model::sharding::TpPlacement::Partial) parameters' gradients
/// with their sums, in one all-reduce.
pub(crate) fn all_reduce_partial_grads(group: &Group, grads: Vec<&mut Tensor>) -> Result<()> {
    if grads.is_empty() {
        return Ok(());
    }
    let flat = grads.iter().map(|grad| grad.flatten(0, -1)).collect::<Result<Vec<_>>>()?;
    let sizes: Vec<_> = flat.iter().map(Tensor::numel).collect();
    let sums = group.all_reduce_async(&Tensor::cat(&flat, 0)?, "the shared layers' gradients")?.wait()?;
    for (grad, sum) in grads.into_iter().zip(sums.split(&sizes, 0)?) {
        *grad = sum.reshape(&grad.shape())?;
    }
    Ok(())
}
