//! A process group, and its collectives on tensors: all_reduce, broadcast, all_gather, reduce_scatter and all_to_all.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::communicator::{Collective, Communicator, Work};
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
    /// A group of one has none.
    pub(super) communicator: Option<Arc<Communicator>>,
    /// Whether its collectives follow one replica's own examples, and so differ from other replicas'.
    pub(super) is_per_replica: bool,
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
        self.communicator.as_ref().map_or(1, |communicator| communicator.ranks.len())
    }

    /// Whether this is rank 0, which prints and saves.
    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// The name of the backend that carries the device's tensors. A group of one has none.
    pub fn backend(&self) -> Option<&str> {
        self.communicator.as_ref().map(|communicator| communicator.job.backend.as_str())
    }

    /// PyTorch's `all_reduce`: combines a tensor that has one shape on every process, element by element.
    pub fn reduce(&self, tensor: &Tensor, reduction: Reduction) -> Result<Tensor> {
        let op = match reduction {
            Reduction::Min => "min",
            Reduction::Max => "max",
            // Not every backend has a mean.
            Reduction::Sum | Reduction::Mean => "sum",
        };
        let work = self.start(Collective::AllReduce(op), &contiguous_copy(tensor)?, format_args!("reduce ({op})"))?;
        let result = work.wait()?;
        if reduction == Reduction::Mean { result.scale(1.0 / self.size() as f64) } else { Ok(result) }
    }

    /// The tensor of rank `from`. Every process gives one of that shape and type.
    pub fn broadcast(&self, tensor: &Tensor, from: usize) -> Result<Tensor> {
        self.check_rank(from)?;
        let buffer = contiguous_copy(tensor)?;
        self.start(Collective::Broadcast(from), &buffer, format_args!("broadcast (from rank {from})"))?.wait()
    }

    /// PyTorch's `all_gather`: each process's tensor, end to end along the first dimension, in which they may differ.
    /// A scalar is one row.
    pub fn gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let tensor = if tensor.shape().is_empty() { tensor.detach()?.reshape(&[1])? } else { tensor.detach()? };
        let rows_by_rank = self.all_gather_row_counts(&tensor)?;
        let most_rows = rows_by_rank.iter().copied().max().unwrap_or(0);

        let mut padded_shape = tensor.shape();
        padded_shape[0] = most_rows;
        let padded = Tensor::full(&padded_shape, 0.0, tensor.dtype(), tensor.device())?;
        padded.narrow(0, 0, rows_by_rank[self.rank])?.copy_(&tensor)?;
        let gathered = if padded.numel() == 0 {
            Tensor::cat(&vec![padded; self.size()], 0)?
        } else {
            self.start(Collective::AllGather, &padded, "gather")?.wait()?
        };

        let mut parts = Vec::new();
        for (rank, rows) in rows_by_rank.into_iter().enumerate() {
            parts.push(gathered.narrow(0, rank * most_rows, rows)?);
        }
        Tensor::cat(&parts, 0)
    }

    /// Each rank's first dimension. It refuses tensors that differ in anything else.
    fn all_gather_row_counts(&self, tensor: &Tensor) -> Result<Vec<usize>> {
        let by_rank = self.all_gather_object("gather", &(tensor.shape(), format!("{:?}", tensor.dtype())))?;
        let (main_shape, main_dtype) = &by_rank[0];
        for (rank, (shape, dtype)) in by_rank.iter().enumerate() {
            if shape[1..] != main_shape[1..] || dtype != main_dtype {
                refuse!(
                    "gather needs tensors that differ only in their first dimension, but rank 0 has {main_dtype} \
                     {main_shape:?} and rank {rank} has {dtype} {shape:?}"
                );
            }
        }
        Ok(by_rank.iter().map(|(shape, _)| shape[0]).collect())
    }

    /// PyTorch's `reduce_scatter`: this process's equal share, along the first dimension, of the sum.
    pub fn sum_and_scatter(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.shape().first().is_none_or(|rows| !rows.is_multiple_of(self.size())) {
            refuse!("a tensor of shape {:?} cannot be shared equally among {} processes", tensor.shape(), self.size());
        }
        self.start(Collective::ReduceScatter(self.rank), &contiguous_copy(tensor)?, "sum_and_scatter")?.wait()
    }

    /// PyTorch's `all_to_all_single`. The rows of `tensor` go to the ranks in order, `rows_to_each[rank]` to each. Gives
    /// the rows that came from each rank, end to end.
    pub fn all_to_all(&self, tensor: &Tensor, rows_to_each: &[usize]) -> Result<Tensor> {
        const NAME: &str = "all_to_all";
        let shape = tensor.shape();
        let by_rank = self.all_gather_object(NAME, &(shape.clone(), rows_to_each.to_vec()))?;
        let mut rows_from_each = Vec::new();
        for (rank, (other_shape, rows)) in by_rank.iter().enumerate() {
            let total = rows.iter().copied().fold(0, usize::saturating_add);
            if rows.len() != self.size()
                || other_shape.first() != Some(&total)
                || other_shape.get(1..) != shape.get(1..)
            {
                refuse!(
                    "all_to_all needs a count of rows for each of the {} ranks, and tensors that differ only in their \
                     first dimension, but rank {rank} sends {rows:?} of a tensor of shape {other_shape:?}",
                    self.size()
                );
            }
            rows_from_each.push(rows[self.rank]);
        }
        self.all_to_all_async(&contiguous_copy(tensor)?, rows_to_each, &rows_from_each, "a tensor")?.wait()
    }

    /// Starts a sum, which overwrites `tensor` or a copy of it on the host. `of` names the content in errors.
    pub(crate) fn all_reduce_async(&self, tensor: &Tensor, of: impl Display) -> Result<Work> {
        self.start(Collective::AllReduce("sum"), tensor, format_args!("the all-reduce of {of}"))
    }

    /// Starts a sum of which this rank gets its equal share of the rows. It may overwrite `tensor`.
    pub(crate) fn reduce_scatter_async(&self, tensor: &Tensor, of: impl Display) -> Result<Work> {
        self.start(Collective::ReduceScatter(self.rank), tensor, format_args!("the reduce-scatter of {of}"))
    }

    /// Starts joining the ranks' tensors, which have one shape, along the first dimension.
    pub(crate) fn all_gather_async(&self, tensor: &Tensor, of: impl Display) -> Result<Work> {
        self.start(Collective::AllGather, tensor, format_args!("the all-gather of {of}"))
    }

    /// Starts an exchange in which each rank knows how many rows it has `sent` to each, and is to have `received`.
    pub(crate) fn all_to_all_async(
        &self,
        tensor: &Tensor,
        sent: &[usize],
        received: &[usize],
        of: impl Display,
    ) -> Result<Work> {
        self.start(Collective::AllToAll { sent, received }, tensor, format_args!("the all-to-all of {of}"))
    }

    /// Starts a broadcast, which overwrites `tensor` or a copy of it on the host.
    pub(crate) fn broadcast_async(&self, tensor: &Tensor, from: usize, of: impl Display) -> Result<Work> {
        self.start(Collective::Broadcast(from), tensor, format_args!("the broadcast of {of}"))
    }

    /// Gives `tensor` rank 0's values, in place.
    pub(crate) fn broadcast_from_main(&self, tensor: &Tensor, of: impl Display) -> Result<()> {
        tensor.copy_(&self.broadcast_async(tensor, 0, of)?.wait()?)
    }

    /// Whether the device's tensors go through its vendor's own backend, or a stand-in for that.
    pub(crate) fn has_vendor_backend(&self) -> bool {
        let Some(communicator) = &self.communicator else { return false };
        let job = &communicator.job;
        job.device != Device::CPU && (communicator.device_group.is_some() || job.is_simulated)
    }

    /// On a vendor's backend, makes each kind of collective once.
    pub(super) fn warm_up(&self) -> Result<()> {
        const OF: &str = "the connection";
        let Some(communicator) = &self.communicator else { return Ok(()) };
        if !self.has_vendor_backend() {
            return Ok(());
        }
        let device = communicator.job.device;
        let rows = self.all_gather_async(&Tensor::full(&[1, 256], 0.0, DType::F32, device)?, OF)?.wait()?;
        let row = self.reduce_scatter_async(&rows, OF)?.wait()?;
        self.all_reduce_async(&row, OF)?.wait()?;
        let one_each = vec![1; self.size()];
        self.all_to_all_async(&rows, &one_each, &one_each, OF)?.wait()?;
        device.synchronize()
    }

    /// Runs `body` with collectives that reach nobody, so that a process may fail in it and leave none waiting.
    pub(crate) fn with_fake_collectives<T>(&self, body: impl FnOnce() -> T) -> T {
        let Some(communicator) = &self.communicator else { return body() };
        communicator.job.fakes_collectives.store(true, Ordering::Relaxed);
        let outcome = body();
        communicator.job.fakes_collectives.store(false, Ordering::Relaxed);
        outcome
    }

    /// The collectives that this process has started, in any group.
    #[doc(hidden)]
    pub fn collectives_started(&self) -> u64 {
        self.communicator.as_ref().map_or(0, |communicator| communicator.job.watchdog.collectives_started())
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.size() {
            refuse!("there is no rank {rank} among {} processes", self.size());
        }
        Ok(())
    }

    fn start(&self, collective: Collective, tensor: &Tensor, operation: impl Display) -> Result<Work> {
        let Some(communicator) = &self.communicator else { return Ok(Work::done(tensor.clone())) };
        let operation = operation.to_string();
        if communicator.job.compares_shapes && !matches!(collective, Collective::AllToAll { .. }) {
            self.check_same_shape(communicator, tensor, &operation)?;
        }
        if !self.is_per_replica {
            communicator.job.add_to_history(&operation);
        }
        communicator.start(collective, tensor, operation)
    }

    fn check_same_shape(&self, communicator: &Communicator, tensor: &Tensor, operation: &str) -> Result<()> {
        let shapes = self.all_gather_object(operation, &format!("{:?} {:?}", tensor.dtype(), tensor.shape()))?;
        let Some(other) = shapes.iter().position(|shape| *shape != shapes[0]) else { return Ok(()) };
        let ranks = &communicator.ranks;
        let cause = format!(
            "{operation} needs one shape and type, but rank {} has {} and rank {} has {}",
            ranks[0], shapes[0], ranks[other], shapes[other]
        );
        Err(Error::Collective(cause.into()))
    }
}

pub(super) fn contiguous_copy(tensor: &Tensor) -> Result<Tensor> {
    let copy = Tensor::empty(&tensor.shape(), tensor.dtype(), tensor.device())?;
    copy.copy_(&tensor.detach()?)?;
    Ok(copy)
}
