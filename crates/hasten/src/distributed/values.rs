//! Collectives on Rust values. They go through the host, so they never wait for a device.

use std::sync::atomic::Ordering;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::group::Group;
use super::link::{Collective, Link};
use crate::{Device, Error, Result, Tensor};

/// Every exchange begins with this many bytes from each rank, and most need no more. So ranks that are in different
/// exchanges still meet, and can say so.
const FRAME: usize = 384;
const LONGEST_NAME: usize = 120;

#[derive(Deserialize, Serialize)]
struct Header {
    operation: String,
    history: u64,
    length: usize,
}

fn other(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Other(format!("cannot pass a value between processes: {error}").into())
}

impl Group {
    /// Waits until every process has called it.
    pub fn barrier(&self) -> Result<()> {
        self.exchange("barrier", &()).map(drop)
    }

    /// Each process's value, by rank.
    pub fn gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.exchange("gather_values", value)
    }

    /// The value of rank `from`. The others' are not looked at.
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(&self, value: &T, from: usize) -> Result<T> {
        self.check_rank(from)?;
        let own = if self.rank == from { rmp_serde::to_vec_named(value).map_err(other)? } else { Vec::new() };
        rmp_serde::from_slice(&self.exchange_bytes(&format!("broadcast_value (from rank {from})"), own)?[from])
            .map_err(other)
    }

    /// Fails on every process if `outcome` is a failure on any. `what` names the work, for the error after a timeout.
    pub fn agree<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        if let Err(Error::Collective(_)) = outcome {
            return outcome;
        }
        let failure = outcome.as_ref().err().map(|error| (matches!(error, Error::Refused(_)), error.to_string()));
        let failures = self.exchange(what, &failure);
        let value = outcome?;
        match failures?.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?))) {
            None => Ok(value),
            Some((rank, (true, cause))) => Err(Error::Refused(format!("on rank {rank}: {cause}"))),
            Some((rank, (false, cause))) => Err(Error::Other(format!("on rank {rank}: {cause}").into())),
        }
    }

    /// Runs `body` on rank 0, and when that has succeeded on the others. It is for filling a cache once.
    pub fn main_process_first<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        const NAME: &str = "main_process_first";
        let outcome =
            if self.is_main() { Ok(self.agree(NAME, body())?) } else { self.agree(NAME, Ok(())).map(|()| body())? };
        self.agree(NAME, outcome)
    }

    /// Makes the next [`Self::check_trigger`] true on every process. It does not communicate, and any thread may call it.
    pub fn set_trigger(&self) {
        self.trigger.store(true, Ordering::Relaxed);
    }

    /// Whether any process has set the trigger since the last check. It lets all of them leave a loop together.
    pub fn check_trigger(&self) -> Result<bool> {
        Ok(self.exchange("check_trigger", &self.trigger.swap(false, Ordering::Relaxed))?.contains(&true))
    }

    /// [`Self::gather_values`], under a name for errors.
    #[doc(hidden)]
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, operation: &str, value: &T) -> Result<Vec<T>> {
        let all = self.exchange_bytes(operation, rmp_serde::to_vec_named(value).map_err(other)?)?;
        all.iter().map(|bytes| rmp_serde::from_slice(bytes).map_err(other)).collect()
    }

    /// Each process's bytes, by rank.
    #[doc(hidden)]
    pub fn exchange_bytes(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Some(link) = &self.link else { return Ok(vec![bytes]) };
        if link.job.is_muted.load(Ordering::Relaxed) {
            return Ok(vec![bytes; self.size()]);
        }
        let header = Header {
            operation: operation[..operation.floor_char_boundary(LONGEST_NAME)].to_owned(),
            history: link.job.history.load(Ordering::Relaxed),
            length: bytes.len(),
        };
        let mut own = rmp_serde::to_vec(&header).map_err(other)?;
        own.extend(bytes);
        let rest = own.split_off(FRAME.min(own.len()));

        let (mut headers, mut values) = (Vec::<Header>::new(), Vec::new());
        for frame in gather(link, own, FRAME, operation)?.chunks(FRAME) {
            let mut unread = frame;
            headers.push(rmp_serde::from_read(&mut unread).map_err(other)?);
            values.push(unread.to_vec());
        }
        check_alike(link, &headers)?;
        let missing =
            headers.iter().zip(&values).map(|(header, value)| header.length.saturating_sub(value.len())).max();
        if let Some(missing) = missing.filter(|missing| *missing > 0) {
            let rests = gather(link, rest, missing, operation)?;
            values.iter_mut().zip(rests.chunks(missing)).for_each(|(value, rest)| value.extend(rest));
        }
        values.iter_mut().zip(&headers).for_each(|(value, header)| value.truncate(header.length));
        Ok(values)
    }
}

fn gather(link: &Link, mut bytes: Vec<u8>, length: usize, operation: &str) -> Result<Vec<u8>> {
    bytes.resize(length, 0);
    let own = Tensor::from_slice(&bytes, &[length], Device::CPU)?;
    link.start_on_host(Collective::Gather, &own, operation.to_owned())?.wait()?.to_vec()
}

fn check_alike(link: &Link, headers: &[Header]) -> Result<()> {
    let (first, ranks) = (&headers[0], &link.ranks);
    for (header, rank) in headers.iter().zip(ranks) {
        let problem = if header.operation != first.operation {
            format!(
                "rank {rank} did not reach {}, where rank {} is, and is in {}",
                first.operation, ranks[0], header.operation
            )
        } else if header.history != first.history {
            format!(
                "rank {rank} and rank {} made different collectives before {} (--debug shows which)",
                ranks[0], first.operation
            )
        } else {
            continue;
        };
        return Err(Error::Collective(format!("{problem}. Every rank must make the same ones in the same order.")));
    }
    Ok(())
}
