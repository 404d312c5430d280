//! Collectives that autograd goes through.

use hasten_torch::{attach_backward, without_autocast};

use crate::ops::graph::with_backward;
use crate::{Group, Result, Tensor};

/// The sum over the ranks, with no gradient. `partial` stays as it is.
pub(super) fn all_reduce(group: &Group, partial: &Tensor, of: &str) -> Result<Tensor> {
    without_autocast(partial.device(), || group.all_reduce_async(&partial.detach()?.contiguous()?.copy()?, of)?.wait())
}

/// The sum over ranks that all go on to compute the same from it. So each has the whole gradient of its own term.
pub(super) fn all_reduce_in_forward(group: &Group, partial: Tensor, of: &str) -> Result<Tensor> {
    let total = all_reduce(group, &partial, of)?;
    Ok(attach_backward(&[partial], &[total], Ok)?.remove(0))
}

/// A tensor that the ranks have alike, and use for different work. Its gradient is the sum of theirs.
pub(super) fn all_reduce_in_backward(group: &Group, input: &Tensor, of: &'static str) -> Result<Tensor> {
    let group = group.clone();
    let mut outputs = attach_backward(std::slice::from_ref(input), &[input.detach()?], move |mut grads| {
        let Some(grad) = grads.remove(0) else { return Ok(vec![None]) };
        Ok(vec![Some(all_reduce(&group, &grad, of)?)])
    })?;
    Ok(outputs.remove(0))
}

/// An all-to-all with the rows that are `sent` to each rank and `received` from each. Gradients go back the same way.
pub(super) fn all_to_all(
    group: &Group,
    input: &Tensor,
    sent: Vec<usize>,
    received: Vec<usize>,
    of: &'static str,
) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(input.clone());
    }
    let exchange = || group.all_to_all_async(&input.detach()?.contiguous()?, &sent, &received, of)?.wait();
    let output = without_autocast(input.device(), exchange)?;
    let group = group.clone();
    with_backward(&[input], output, [], move |[], grad| {
        let work =
            group.all_to_all_async(&grad.contiguous()?, &received, &sent, format_args!("the gradients of {of}"))?;
        Ok(vec![Some(work.wait()?)])
    })
}
