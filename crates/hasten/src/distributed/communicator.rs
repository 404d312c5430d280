//! Starting one collective on a group's backend, and waiting for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hasten_torch::internal::ProcessGroup;
use hasten_torch::operator;

use super::watchdog::Watchdog;
use crate::{Device, Error, Problem, Remedy, Result, Tensor};

/// What all the groups of a process share.
pub(super) struct JobState {
    pub(super) watchdog: Watchdog,
    pub(super) device: Device,
    pub(super) backend: String,
    /// Whether Gloo takes the device's tensors as they are, as it does a simulated one's.
    pub(super) is_simulated: bool,
    pub(super) compares_shapes: bool,
    /// This rank's stage of the pipeline.
    pub(super) stage: usize,
    /// A digest of the names of the collectives that every rank of a stage must make alike.
    pub(super) history: AtomicU64,
    /// Whether collectives only pretend, with results of the right shape.
    pub(super) fakes_collectives: AtomicBool,
    /// Why the first failed collective failed. Every later one fails with the same words.
    pub(super) failure: OnceLock<Problem>,
}

/// The c10d groups behind one [`Group`](super::group::Group) of several processes.
pub(super) struct Communicator {
    pub(super) job: Arc<JobState>,
    /// The group's number in the job.
    pub(super) id: usize,
    /// The members' ranks in the job.
    pub(super) ranks: Vec<usize>,
    /// Gloo, for host tensors and for values.
    pub(super) host_group: ProcessGroup,
    /// The vendor's backend, for the device's tensors.
    pub(super) device_group: Option<ProcessGroup>,
}

#[derive(Clone, Copy)]
pub(super) enum Collective<'a> {
    /// With c10d's name of the reduction.
    AllReduce(&'static str),
    /// From this rank of the group.
    Broadcast(usize),
    AllGather,
    /// To this rank of the group, which is the caller's.
    ReduceScatter(usize),
    /// With the rows that go to each rank, and those that come from each.
    AllToAll {
        sent: &'a [usize],
        received: &'a [usize],
    },
    /// To this rank of the group.
    Send(usize),
    /// From this rank of the group.
    Receive(usize),
}

/// How a tensor reaches the other ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// From where it lies.
    Direct,
    /// As a copy in host memory, over Gloo.
    ThroughHost,
}

/// A collective under way, as c10d's `Work`. One that is dropped is waited for, unless it is a send.
pub(crate) struct Work {
    result: Tensor,
    pending: Option<Pending>,
}

struct Pending {
    job: Arc<JobState>,
    operation: String,
    began: Instant,
    /// Where the result is wanted.
    device: Device,
    /// For a reduce-scatter that ran as an all-reduce: this rank and the group's size, which pick the rows to keep.
    scatter: Option<(usize, usize)>,
    /// For a send, the receiver's rank in the job.
    receiver: Option<usize>,
}

impl JobState {
    pub(super) fn add_to_history(&self, operation: &str) {
        if self.fakes_collectives.load(Ordering::Relaxed) {
            return;
        }
        let mut hasher = DefaultHasher::new();
        (self.history.load(Ordering::Relaxed), operation).hash(&mut hasher);
        self.history.store(hasher.finish(), Ordering::Relaxed);
    }

    /// Turns a backend's error into one that names the rank at fault.
    fn diagnose(&self, operation: &str, error: Error) -> Error {
        let Error::Torch { message, .. } = error else { return error };
        let backend_says = message.lines().next().unwrap_or_default();
        let problem = self.failure.get_or_init(|| self.find_cause(operation, backend_says));
        Error::Collective(problem.clone())
    }

    fn find_cause(&self, operation: &str, backend_says: &str) -> Problem {
        let Some(mut verdict) = self.watchdog.explain(operation) else {
            let cause = format!(
                "{operation} failed, though every rank has started it: {backend_says}\nThe ranks may be making \
                 different collectives."
            );
            return Problem::new(cause, Remedy::DebugCollectives);
        };
        // A verdict with a remedy is about the timeout, of which the backend has nothing to add.
        if verdict.remedy.is_none() && !backend_says.contains("Timed out") {
            verdict.cause = format!("{}\nThe backend says: {backend_says}", verdict.cause);
        }
        verdict
    }
}

impl Communicator {
    /// Starts a collective on a contiguous tensor, which a reduction or a broadcast overwrites.
    pub(super) fn start(&self, collective: Collective, tensor: &Tensor, operation: String) -> Result<Work> {
        let job = &self.job;
        if job.fakes_collectives.load(Ordering::Relaxed) {
            return Ok(Work::done(self.fake_result(collective, tensor)?));
        }
        if tensor.device() == job.device {
            if let Some(device_group) = &self.device_group {
                return self.start_on(device_group, Route::Direct, collective, tensor, operation);
            }
            // The simulator stands in for operators, and a message is none.
            if job.is_simulated && !matches!(collective, Collective::Send(_) | Collective::Receive(_)) {
                return self.start_on(&self.host_group, Route::Direct, collective, tensor, operation);
            }
        }
        self.start_on_host(collective, tensor, operation)
    }

    pub(super) fn start_on_host(&self, collective: Collective, tensor: &Tensor, operation: String) -> Result<Work> {
        self.start_on(&self.host_group, Route::ThroughHost, collective, tensor, operation)
    }

    fn fake_result(&self, collective: Collective, tensor: &Tensor) -> Result<Tensor> {
        let size = self.ranks.len();
        match collective {
            Collective::AllGather => Tensor::cat(&vec![tensor.clone(); size], 0),
            Collective::ReduceScatter(_) => tensor.narrow(0, 0, tensor.shape()[0] / size)?.copy(),
            Collective::AllToAll { received, .. } => {
                let mut shape = tensor.shape();
                shape[0] = received.iter().sum();
                Tensor::full(&shape, 0.0, tensor.dtype(), tensor.device())
            }
            Collective::Receive(_) => tensor.zeros_like(),
            Collective::AllReduce(_) | Collective::Broadcast(_) | Collective::Send(_) => Ok(tensor.clone()),
        }
    }

    fn start_on(
        &self,
        process_group: &ProcessGroup,
        route: Route,
        collective: Collective,
        tensor: &Tensor,
        operation: String,
    ) -> Result<Work> {
        if let Some(failure) = self.job.failure.get() {
            return Err(Error::Collective(failure.clone()));
        }
        let device = tensor.device();
        let size = self.ranks.len();
        let group = process_group.name();
        let tensor = if route == Route::ThroughHost { &tensor.to(Device::CPU, tensor.dtype())? } else { tensor };
        self.record(collective, &operation);
        let began = Instant::now();
        let mut scatter = None;
        let mut receiver = None;
        let started = match collective {
            Collective::AllReduce(op) => operator!("_c10d_functional::all_reduce_", tensor, op, group),
            Collective::Broadcast(from) => operator!("_c10d_functional::broadcast_", tensor, from, group),
            // A Gloo group of Python's has two workers, which race to store an operation's name. This one's is too
            // short for the heap.
            Collective::AllGather if route == Route::Direct && device == Device::CPU => {
                let mut shape = tensor.shape();
                shape[0] *= size;
                let gathered = Tensor::empty(&shape, tensor.dtype(), device)?;
                operator!("_c10d_functional::all_gather_into_tensor_out", tensor, size, group, gathered)
            }
            Collective::AllGather => operator!("_c10d_functional::all_gather_into_tensor", tensor, size, group),
            // Gloo's own reduce-scatter does the same on a copy.
            Collective::ReduceScatter(rank) if route == Route::ThroughHost => {
                scatter = Some((rank, size));
                operator!("_c10d_functional::all_reduce_", tensor, "sum", group)
            }
            Collective::ReduceScatter(_) => {
                operator!("_c10d_functional::reduce_scatter_tensor", tensor, "sum", size, group)
            }
            Collective::AllToAll { sent, received } => {
                operator!("_c10d_functional::all_to_all_single", tensor, received, sent, group)
            }
            Collective::Send(to) => {
                receiver = Some(self.ranks[to]);
                process_group.start_send(tensor, to).map(|()| vec![tensor.clone()])
            }
            Collective::Receive(from) => process_group.start_receive(tensor, from).map(|()| vec![tensor.clone()]),
        };
        let result = started.map_err(|error| self.job.diagnose(&operation, error))?.remove(0);
        let pending = Pending { job: Arc::clone(&self.job), operation, began, device, scatter, receiver };
        Ok(Work { result, pending: Some(pending) })
    }

    fn record(&self, collective: Collective, operation: &str) {
        let watchdog = &self.job.watchdog;
        match collective {
            Collective::Send(to) => watchdog.record_message(self.ranks[to], operation, |link| link.sends_started += 1),
            Collective::Receive(from) => {
                watchdog.record_message(self.ranks[from], operation, |link| link.receives_started += 1);
            }
            _ => watchdog.record(self.id, operation),
        }
    }
}

impl Drop for Communicator {
    /// The others notice the first connection that closes, and may ask before the last has.
    fn drop(&mut self) {
        self.job.watchdog.record_leaving();
    }
}

impl Work {
    /// A collective that needed no communication.
    pub(super) fn done(result: Tensor) -> Self {
        Self { result, pending: None }
    }

    pub(crate) fn wait(mut self) -> Result<Tensor> {
        let Some(Pending { job, operation, began, device, scatter, receiver }) = self.pending.take() else {
            return Ok(self.result.clone());
        };
        if let Some(receiver) = receiver {
            job.watchdog.record_message(receiver, &operation, |link| link.sends_awaited += 1);
        }
        operator!("_c10d_functional::wait_tensor", self.result).map_err(|error| job.diagnose(&operation, error))?;
        // On a card the wait is only queued, and shows nothing.
        if self.result.device() == Device::CPU {
            job.watchdog.record_success(began);
        }
        if receiver.is_some() {
            return Ok(self.result.clone());
        }
        let result = match scatter {
            Some((rank, size)) => {
                let rows = self.result.shape()[0] / size;
                &self.result.narrow(0, rank * rows, rows)?.copy()?
            }
            None => &self.result,
        };
        result.to(device, result.dtype())
    }
}

impl Drop for Work {
    /// c10d keeps a result until it has been waited for. A send is dropped only after an error, when nobody may receive it.
    fn drop(&mut self) {
        if self.pending.as_ref().is_some_and(|pending| pending.receiver.is_none()) {
            drop(operator!("_c10d_functional::wait_tensor", self.result));
        }
    }
}
