//! Collectives on Rust values, as PyTorch's `all_gather_object`. They go through the host, so they never wait for a device.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::communicator::{Collective, Communicator};
use super::group::Group;
use crate::{Device, Error, Problem, Remedy, Result, Tensor};

/// Every all-gather of values begins with this many bytes from each rank, and most need no more. So ranks that are in
/// different ones still meet, and can say so.
const FRAME: usize = 384;
const LONGEST_NAME: usize = 120;

#[derive(Deserialize, Serialize)]
struct Header {
    operation: String,
    stage: usize,
    history: u64,
    length: usize,
}

/// An error on its way to the other ranks, with as much of its kind as decides the exit status.
#[derive(Deserialize, Serialize)]
enum SharedError {
    Refused(Problem),
    Other(String),
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(coding_error)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(coding_error)
}

fn coding_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Other(format!("cannot pass a value between processes: {error}").into())
}

impl Group {
    /// Waits until every process has called it.
    pub fn barrier(&self) -> Result<()> {
        self.all_gather_object("barrier", &())?;
        Ok(())
    }

    /// Each process's value, by rank.
    pub fn gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.all_gather_object("gather_values", value)
    }

    /// The value of rank `from`. The others' are not looked at.
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(&self, value: &T, from: usize) -> Result<T> {
        self.check_rank(from)?;
        let own = if self.rank == from { encode(value)? } else { Vec::new() };
        let by_rank = self.all_gather_bytes(&format!("broadcast_value (from rank {from})"), own)?;
        decode(&by_rank[from])
    }

    /// Fails on every process if `outcome` is a failure on any. `what` names the work, for the error after a timeout.
    pub fn agree<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        let own_error = match &outcome {
            Ok(_) => None,
            Err(Error::Collective(_)) => return outcome,
            Err(Error::Refused(problem)) => Some(SharedError::Refused(problem.clone())),
            Err(error) => Some(SharedError::Other(error.to_string())),
        };
        let errors = self.all_gather_object(what, &own_error);
        // This rank's own error says more than a failure to share it.
        let value = outcome?;
        for (rank, error) in errors?.into_iter().enumerate() {
            match error {
                None => {}
                Some(SharedError::Refused(problem)) => {
                    return Err(Error::Refused(problem.context(format_args!("on rank {rank}"))));
                }
                Some(SharedError::Other(cause)) => return Err(Error::Other(format!("on rank {rank}: {cause}").into())),
            }
        }
        Ok(value)
    }

    /// Runs `body` on rank 0 alone, and fails on every process if it fails.
    pub(crate) fn run_on_main(&self, what: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = if self.is_main() { body() } else { Ok(()) };
        self.agree(what, outcome)
    }

    /// Runs `body` on rank 0, and when that has succeeded on the others. It is for filling a cache once.
    pub fn main_process_first<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        const NAME: &str = "main_process_first";
        if self.is_main() {
            let value = self.agree(NAME, body())?;
            self.agree(NAME, Ok(value))
        } else {
            self.agree(NAME, Ok(()))?;
            self.agree(NAME, body())
        }
    }

    /// Makes the next [`Self::check_trigger`] true on every process. It does not communicate, and any thread may call it.
    pub fn set_trigger(&self) {
        self.trigger.store(true, Ordering::Relaxed);
    }

    /// Whether any process has set the trigger since the last check. It lets all of them leave a loop together.
    pub fn check_trigger(&self) -> Result<bool> {
        let is_set = self.trigger.swap(false, Ordering::Relaxed);
        Ok(self.all_gather_object("check_trigger", &is_set)?.contains(&true))
    }

    /// [`Self::gather_values`], under a name for errors.
    #[doc(hidden)]
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, operation: &str, value: &T) -> Result<Vec<T>> {
        let by_rank = self.all_gather_bytes(operation, encode(value)?)?;
        by_rank.iter().map(|bytes| decode(bytes)).collect()
    }

    /// Each process's bytes, by rank.
    #[doc(hidden)]
    pub fn all_gather_bytes(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Some(communicator) = &self.communicator else { return Ok(vec![bytes]) };
        if communicator.job.fakes_collectives.load(Ordering::Relaxed) {
            return Ok(vec![bytes; self.size()]);
        }
        let header = Header {
            operation: operation[..operation.floor_char_boundary(LONGEST_NAME)].to_owned(),
            stage: communicator.job.stage,
            history: communicator.job.history.load(Ordering::Relaxed),
            length: bytes.len(),
        };
        let mut own_frame = rmp_serde::to_vec(&header).map_err(coding_error)?;
        own_frame.extend(bytes);
        let own_overflow = own_frame.split_off(FRAME.min(own_frame.len()));

        let mut headers = Vec::new();
        let mut values = Vec::new();
        let mut longest_overflow = 0;
        for frame in all_gather_padded(communicator, own_frame, FRAME, operation)?.chunks(FRAME) {
            let mut unread = frame;
            let header: Header = rmp_serde::from_read(&mut unread).map_err(coding_error)?;
            longest_overflow = longest_overflow.max(header.length.saturating_sub(unread.len()));
            headers.push(header);
            values.push(unread.to_vec());
        }
        check_same_collectives(&communicator.ranks, &headers)?;

        if longest_overflow > 0 {
            let overflows = all_gather_padded(communicator, own_overflow, longest_overflow, operation)?;
            for (value, overflow) in values.iter_mut().zip(overflows.chunks(longest_overflow)) {
                value.extend(overflow);
            }
        }
        for (value, header) in values.iter_mut().zip(&headers) {
            value.truncate(header.length);
        }
        Ok(values)
    }
}

fn all_gather_padded(communicator: &Communicator, mut bytes: Vec<u8>, length: usize, name: &str) -> Result<Vec<u8>> {
    bytes.resize(length, 0);
    let own = Tensor::from_slice(&bytes, &[length], Device::CPU)?;
    communicator.start_on_host(Collective::AllGather, &own, name.to_owned())?.wait()?.to_vec()
}

fn check_same_collectives(ranks: &[usize], headers: &[Header]) -> Result<()> {
    const RULE: &str = "Every rank must make the same ones in the same order.";
    let first = &headers[0];
    let mut first_of_stage = BTreeMap::new();
    for (header, rank) in headers.iter().zip(ranks) {
        if header.operation != first.operation {
            let cause = format!(
                "rank {rank} did not reach {}, where rank {} is, and is in {}. {RULE}",
                first.operation, ranks[0], header.operation
            );
            return Err(Error::Collective(cause.into()));
        }
        let (first_rank, history) = *first_of_stage.entry(header.stage).or_insert((rank, header.history));
        if header.history != history {
            let cause = format!(
                "rank {rank} and rank {first_rank} made different collectives before {}. {RULE}",
                first.operation
            );
            return Err(Error::Collective(Problem::new(cause, Remedy::DebugCollectives)));
        }
    }
    Ok(())
}
