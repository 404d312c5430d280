//! Starting one collective on a group's backend, and waiting for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hasten_torch::internal::ProcessGroup;
use hasten_torch::operator;

use super::watch::Watch;
use crate::{Device, Error, Result, Tensor};

/// What all the groups of a process share.
pub(super) struct Job {
    pub(super) watch: Watch,
    pub(super) device: Device,
    pub(super) backend: String,
    /// Whether Gloo takes the device's tensors as they are, as it does a simulated one's.
    pub(super) is_simulated: bool,
    pub(super) compares_shapes: bool,
    /// A digest of the names of the collectives that every rank of the job must make alike.
    pub(super) history: AtomicU64,
    /// Whether collectives only pretend, with results of the right shape.
    pub(super) is_muted: AtomicBool,
    pub(super) failure: OnceLock<String>,
}

/// One group of several processes.
pub(super) struct Link {
    pub(super) job: Arc<Job>,
    /// The group's number in the job.
    pub(super) id: usize,
    /// Its members' ranks in the job.
    pub(super) ranks: Vec<usize>,
    pub(super) host: ProcessGroup,
    /// For the device's tensors.
    pub(super) adopted: Option<ProcessGroup>,
    /// Whether its collectives follow one replica's own examples, and so differ from other replicas'.
    pub(super) is_private: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Collective {
    Reduce(&'static str),
    Broadcast(usize),
    Gather,
    SumAndScatter(usize),
}

/// A collective under way. One that is dropped is waited for.
pub(crate) struct Transfer {
    result: Tensor,
    waiting: Option<Waiting>,
}

struct Waiting {
    job: Arc<Job>,
    operation: String,
    began: Instant,
    device: Device,
    /// The part to keep, and the number of parts.
    share: Option<(usize, usize)>,
}

impl Job {
    fn fail(&self, operation: &str, error: Error) -> Error {
        let Error::Torch { message, .. } = error else { return error };
        let words = message.lines().next().unwrap_or_default();
        let describe = || match self.watch.explain(operation) {
            Some(verdict) if words.contains("Timed out") => verdict,
            Some(verdict) => format!("{verdict}\nThe backend says: {words}"),
            None => format!(
                "{operation} failed, though every rank has started it: {words}\nThe ranks may be making different \
                 collectives, which --debug would show."
            ),
        };
        Error::Collective(self.failure.get_or_init(describe).clone())
    }
}

impl Link {
    /// Starts a collective on a contiguous tensor, which a reduction or a broadcast overwrites.
    pub(super) fn start(&self, collective: Collective, tensor: &Tensor, operation: String) -> Result<Transfer> {
        if self.job.is_muted.load(Ordering::Relaxed) {
            let size = self.ranks.len();
            return Ok(Transfer::done(match collective {
                Collective::Gather => Tensor::cat(&vec![tensor.clone(); size], 0)?,
                Collective::SumAndScatter(_) => tensor.narrow(0, 0, tensor.shape()[0] / size)?.copy()?,
                Collective::Reduce(_) | Collective::Broadcast(_) => tensor.clone(),
            }));
        }
        if !self.is_private {
            let mut hasher = DefaultHasher::new();
            (self.job.history.load(Ordering::Relaxed), &operation).hash(&mut hasher);
            self.job.history.store(hasher.finish(), Ordering::Relaxed);
        }
        let (job, device) = (&self.job, tensor.device());
        match &self.adopted {
            Some(group) if device == job.device => self.start_on(group, false, collective, tensor, operation),
            _ if device == job.device && job.is_simulated => {
                self.start_on(&self.host, false, collective, tensor, operation)
            }
            _ => self.start_on_host(collective, tensor, operation),
        }
    }

    pub(super) fn start_on_host(&self, collective: Collective, tensor: &Tensor, operation: String) -> Result<Transfer> {
        self.start_on(&self.host, true, collective, tensor, operation)
    }

    fn start_on(
        &self,
        group: &ProcessGroup,
        is_host: bool,
        collective: Collective,
        tensor: &Tensor,
        operation: String,
    ) -> Result<Transfer> {
        if let Some(failure) = self.job.failure.get() {
            return Err(Error::Collective(failure.clone()));
        }
        let (device, size, group) = (tensor.device(), self.ranks.len(), group.name());
        let tensor = if is_host { &tensor.to(Device::CPU, tensor.dtype())? } else { tensor };
        self.job.watch.record(self.id, &operation);
        let began = Instant::now();
        let mut share = None;
        let started = match collective {
            Collective::Reduce(rule) => operator!("_c10d_functional::all_reduce_", tensor, rule, group),
            Collective::Broadcast(from) => operator!("_c10d_functional::broadcast_", tensor, from, group),
            // A Gloo group of Python's has two workers, which race to store an operation's name. This one's is too
            // short for the heap.
            Collective::Gather if !is_host && device == Device::CPU => {
                let mut lengths = tensor.shape();
                lengths[0] *= size;
                let all = Tensor::empty(&lengths, tensor.dtype(), device)?;
                operator!("_c10d_functional::all_gather_into_tensor_out", tensor, size, group, all)
            }
            Collective::Gather => operator!("_c10d_functional::all_gather_into_tensor", tensor, size, group),
            // Gloo's own does the same on a copy.
            Collective::SumAndScatter(part) if is_host => {
                share = Some((part, size));
                operator!("_c10d_functional::all_reduce_", tensor, "sum", group)
            }
            Collective::SumAndScatter(_) => {
                operator!("_c10d_functional::reduce_scatter_tensor", tensor, "sum", size, group)
            }
        };
        let result = started.map_err(|error| self.job.fail(&operation, error))?.remove(0);
        Ok(Transfer { result, waiting: Some(Waiting { job: Arc::clone(&self.job), operation, began, device, share }) })
    }
}

impl Transfer {
    /// That of a group of one.
    pub(super) fn done(result: Tensor) -> Self {
        Self { result, waiting: None }
    }

    pub(crate) fn wait(mut self) -> Result<Tensor> {
        let Some(Waiting { job, operation, began, device, share }) = self.waiting.take() else {
            return Ok(self.result.clone());
        };
        operator!("_c10d_functional::wait_tensor", self.result).map_err(|error| job.fail(&operation, error))?;
        // On a card the wait is only queued, and shows nothing.
        if self.result.device() == Device::CPU {
            job.watch.record_success(began);
        }
        let result = match share {
            Some((part, parts)) => {
                let rows = self.result.shape()[0] / parts;
                &self.result.narrow(0, part * rows, rows)?.copy()?
            }
            None => &self.result,
        };
        result.to(device, result.dtype())
    }
}

impl Drop for Transfer {
    /// c10d keeps a result until it has been waited for.
    fn drop(&mut self) {
        if self.waiting.is_some() {
            drop(operator!("_c10d_functional::wait_tensor", self.result));
        }
    }
}
