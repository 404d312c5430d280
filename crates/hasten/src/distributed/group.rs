//! Collectives on tensors.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::link::{Collective, Link, Transfer};
use crate::{DType, Device, Error, Result, Tensor, refuse};

/// How [`Group::reduce`] combines the processes' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

/// Processes that work together. Each must make the same calls in the same order. A lone process is a group of one.
///
/// If a process does not make a call within [`Settings::timeout`](crate::Settings::timeout), the others fail with
/// [`Error::Collective`], which names it. No result has a gradient.
#[derive(Clone, Default)]
pub struct Group {
    pub(super) rank: usize,
    pub(super) link: Option<Arc<Link>>,
    pub(super) trigger: Arc<AtomicBool>,
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank, self.size())
    }
}

impl Group {
    /// This process's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes it has.
    pub fn size(&self) -> usize {
        self.link.as_ref().map_or(1, |link| link.ranks.len())
    }

    /// Whether this is rank 0, which prints and saves.
    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// The name of what carries the device's tensors. A group of one has none.
    pub fn backend(&self) -> Option<&str> {
        self.link.as_ref().map(|link| link.job.backend.as_str())
    }

    /// Combines a tensor that has one shape on every process, element by element.
    pub fn reduce(&self, tensor: &Tensor, reduction: Reduction) -> Result<Tensor> {
        let rule = match reduction {
            Reduction::Min => "min",
            Reduction::Max => "max",
            // Not every backend has a mean.
            Reduction::Sum | Reduction::Mean => "sum",
        };
        let result =
            self.start(Collective::Reduce(rule), &own_copy(tensor)?, format_args!("reduce ({rule})"))?.wait()?;
        if reduction == Reduction::Mean { result.scale(1.0 / self.size() as f64) } else { Ok(result) }
    }

    /// The tensor of rank `from`. Every process gives one of that shape and type.
    pub fn broadcast(&self, tensor: &Tensor, from: usize) -> Result<Tensor> {
        self.check_rank(from)?;
        self.start(Collective::Broadcast(from), &own_copy(tensor)?, format_args!("broadcast (from rank {from})"))?
            .wait()
    }

    /// Each process's tensor, end to end along the first dimension, in which they may differ. A scalar is one row.
    pub fn gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let tensor = if tensor.shape().is_empty() { tensor.detach()?.reshape(&[1])? } else { tensor.detach()? };
        let layouts = self.exchange("gather", &(tensor.shape(), format!("{:?}", tensor.dtype())))?;
        if let Some(rank) =
            layouts.iter().position(|(shape, dtype)| (&shape[1..], dtype) != (&layouts[0].0[1..], &layouts[0].1))
        {
            let [first, other] =
                [0, rank].map(|rank| format!("rank {rank} has {} {:?}", layouts[rank].1, layouts[rank].0));
            refuse!("gather needs tensors that differ only in their first dimension, but {first} and {other}");
        }
        let mut shape = tensor.shape();
        shape[0] = layouts.iter().map(|(shape, _)| shape[0]).max().unwrap_or(0);
        let padded = Tensor::full(&shape, 0.0, tensor.dtype(), tensor.device())?;
        padded.narrow(0, 0, tensor.shape()[0])?.copy_(&tensor)?;
        let all = if padded.numel() == 0 {
            Tensor::cat(&vec![padded; self.size()], 0)?
        } else {
            self.start(Collective::Gather, &padded, "gather")?.wait()?
        };
        let parts = layouts.iter().enumerate().map(|(rank, (own, _))| all.narrow(0, rank * shape[0], own[0]));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
    }

    /// This process's equal share, along the first dimension, of the sum.
    pub fn sum_and_scatter(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.shape().first().is_none_or(|rows| !rows.is_multiple_of(self.size())) {
            refuse!("a tensor of shape {:?} cannot be shared equally among {} processes", tensor.shape(), self.size());
        }
        self.start(Collective::SumAndScatter(self.rank), &own_copy(tensor)?, "sum_and_scatter")?.wait()
    }

    /// Overwrites `tensor`, or a copy of it on the host.
    pub(crate) fn start_sum(&self, tensor: &Tensor, of: impl Display) -> Result<Transfer> {
        self.start(Collective::Reduce("sum"), tensor, format_args!("the all-reduce of {of}"))
    }

    /// It may spoil `tensor`.
    pub(crate) fn start_sum_and_scatter(&self, tensor: &Tensor, of: impl Display) -> Result<Transfer> {
        self.start(Collective::SumAndScatter(self.rank), tensor, format_args!("the reduce-scatter of {of}"))
    }

    pub(crate) fn start_gather(&self, tensor: &Tensor, of: impl Display) -> Result<Transfer> {
        self.start(Collective::Gather, tensor, format_args!("the all-gather of {of}"))
    }

    /// Gives `tensor` rank 0's values.
    pub(crate) fn follow_main(&self, tensor: &Tensor, of: impl Display) -> Result<()> {
        tensor.copy_(&self.start(Collective::Broadcast(0), tensor, format_args!("the broadcast of {of}"))?.wait()?)
    }

    /// Whether the device's tensors go through its vendor's own backend, or a stand-in for that.
    pub(crate) fn has_vendor_backend(&self) -> bool {
        self.link
            .as_ref()
            .is_some_and(|link| link.job.device != Device::CPU && (link.adopted.is_some() || link.job.is_simulated))
    }

    /// Makes each kind of collective once. A vendor's backend takes its memory only then, and not from PyTorch's cache.
    pub(crate) fn connect(&self) -> Result<()> {
        const OF: &str = "the connection";
        let Some(link) = &self.link else { return Ok(()) };
        if !self.has_vendor_backend() {
            return Ok(());
        }
        let rows = self.start_gather(&Tensor::full(&[1, 256], 0.0, DType::F32, link.job.device)?, OF)?.wait()?;
        let row = self.start_sum_and_scatter(&rows, OF)?.wait()?;
        self.start_sum(&row, OF)?.wait()?;
        link.job.device.synchronize()
    }

    /// Runs `body` with collectives that reach nobody, so that a process may fail in it and leave none waiting.
    pub(crate) fn muted<T>(&self, body: impl FnOnce() -> T) -> T {
        let mute = |is_muted| self.link.iter().for_each(|link| link.job.is_muted.store(is_muted, Ordering::Relaxed));
        mute(true);
        let outcome = body();
        mute(false);
        outcome
    }

    /// The collectives that this process has started, in any group.
    #[doc(hidden)]
    pub fn collectives_started(&self) -> u64 {
        self.link.as_ref().map_or(0, |link| link.job.watch.started())
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.size() {
            refuse!("there is no rank {rank} among {} processes", self.size());
        }
        Ok(())
    }

    fn start(&self, collective: Collective, tensor: &Tensor, operation: impl Display) -> Result<Transfer> {
        let Some(link) = &self.link else { return Ok(Transfer::done(tensor.clone())) };
        let operation = operation.to_string();
        if link.job.compares_shapes {
            let layouts = self.exchange(&operation, &format!("{:?} {:?}", tensor.dtype(), tensor.shape()))?;
            if let Some(other) = layouts.iter().position(|layout| *layout != layouts[0]) {
                let [first, other] = [0, other].map(|at| format!("rank {} has {}", link.ranks[at], layouts[at]));
                return Err(Error::Collective(format!(
                    "{operation} needs one shape and type, but {first} and {other}"
                )));
            }
        }
        link.start(collective, tensor, operation)
    }
}

fn own_copy(tensor: &Tensor) -> Result<Tensor> {
    let copy = Tensor::empty(&tensor.shape(), tensor.dtype(), tensor.device())?;
    copy.copy_(&tensor.detach()?).map(|()| copy)
}
