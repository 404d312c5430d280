//! Tensor parallelism: layers whose weights are split among the processes of one replica.

use hasten_torch::{attach_backward, without_autocast};

use crate::{Group, Pass, Result, Tensor};

/// How a layer inside [`Pass::in_parallel`] is split. See [`Builder::split`](crate::Builder::split).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Each process computes some of the outputs: it holds some rows of a matrix, and that part of a bias.
    Outputs,
    /// Each process takes some of the inputs: it holds some columns of a matrix, and its outputs are terms of a sum.
    Inputs,
    /// Each process holds all of it, and applies it to its own part of the work.
    Shared,
}

/// What the processes of a replica hold of one parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// All of it, and each computes its whole gradient.
    Same,
    /// An equal part along this dimension.
    Cut(usize),
    /// All of it, and each computes a term of its gradient.
    Partial,
}

impl Role {
    pub(crate) fn of(split: Option<Split>, dimensions: usize) -> Self {
        match (split, dimensions) {
            (None, _) => Self::Same,
            (Some(Split::Outputs), 1..) => Self::Cut(0),
            (Some(Split::Inputs), 2..) => Self::Cut(1),
            (Some(_), _) => Self::Partial,
        }
    }

    pub(crate) fn dimension(self) -> Option<usize> {
        if let Self::Cut(dimension) = self { Some(dimension) } else { None }
    }
}

impl Pass {
    /// Runs layers that are [`Split`], from an input that each process has whole, and adds up the processes' outputs.
    ///
    /// Without tensor parallelism it only calls `body`.
    pub fn in_parallel(&self, input: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        if self.peers.size() == 1 {
            return body(input);
        }
        let peers = self.peers.clone();
        let shared = attach_backward(std::slice::from_ref(input), &[input.detach()?], move |gradients| {
            let sum = |gradient: Tensor| sum(&peers, &gradient, "a split layer's gradients");
            gradients.into_iter().map(|gradient| gradient.map(sum).transpose()).collect()
        })?;
        self.masks.set_head_shard(self.peers.rank());
        let term = body(&shared[0]);
        self.masks.set_head_shard(0);
        let term = term?;
        let total = sum(&self.peers, &term, "a split layer's outputs")?;
        Ok(attach_backward(&[term], &[total], Ok)?.remove(0))
    }
}

fn sum(peers: &Group, term: &Tensor, of: &str) -> Result<Tensor> {
    without_autocast(term.device(), || peers.start_sum(&term.detach()?.contiguous()?.copy()?, of)?.wait())
}
