//! Checkpoints among machines that share no folder. Rank 0's folder holds them whole, and the ranks that do not see it
//! write and read through rank 0, a tensor at a time.

use std::cell::Cell;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::manifest::{FileEntry, file_name};
use super::read::{Checkpoint, ReadRequest};
use crate::weights::DTYPES;
use crate::weights::write::{Entry, in_order_of_names, write_tensors};
use crate::{DType, Device, Error, Group, Result, Tensor, bug};

const OF: &str = "a checkpoint";

type Reply = Result<Option<Header>, String>;

/// What the receiver must know of a tensor.
#[derive(Deserialize, Serialize)]
struct Header {
    dtype: String,
    shape: Vec<usize>,
}

impl Header {
    fn of(tensor: &Tensor) -> Self {
        Self { dtype: format!("{:?}", tensor.dtype()), shape: tensor.shape() }
    }

    fn dtype(&self) -> Result<DType> {
        let Some(dtype) = DTYPES.into_iter().map(|(_, dtype)| dtype).find(|dtype| format!("{dtype:?}") == self.dtype)
        else {
            bug!("a checkpoint cannot hold a tensor of {}", self.dtype);
        };
        Ok(dtype)
    }

    fn receive(&self, world: &Group, from: usize) -> Result<Tensor> {
        world.receive_into(&Tensor::empty(&self.shape, self.dtype()?, Device::CPU)?, from, OF)
    }
}

/// Sends a tensor after its header, or else why there is none, so that a failure leaves no rank waiting.
fn send_outcome(world: &Group, outcome: Result<Option<Tensor>>, to: usize) -> Result<Option<Error>> {
    let to_host = |tensor: Tensor| tensor.detach()?.to(Device::CPU, tensor.dtype())?.contiguous();
    let outcome = outcome.and_then(|tensor| tensor.map(to_host).transpose());
    let reply: Reply = outcome.as_ref().map(|tensor| tensor.as_ref().map(Header::of)).map_err(ToString::to_string);
    world.send_value(&reply, to, OF)?;
    if let Ok(Some(tensor)) = &outcome {
        world.send_async(tensor, to, OF)?.wait()?;
    }
    Ok(outcome.err())
}

fn receive_outcome(world: &Group, from: usize) -> Result<Option<Tensor>> {
    let header = world.receive_value::<Reply>(from, OF)?.map_err(Error::refused)?;
    header.map(|header| header.receive(world, from)).transpose()
}

/// The ranks that do not see a file which rank 0 makes in `folder`. Another machine may have a folder of the same name.
pub(super) fn ranks_without(folder: &Path, world: &Group) -> Result<Vec<usize>> {
    const STAGE: &str = "looking for the checkpoints' folder";
    if world.size() == 1 {
        return Ok(Vec::new());
    }
    let make_marker = || Ok(Some(tempfile::Builder::new().prefix(".shared-").tempfile_in(folder)?));
    let marker = world.agree(STAGE, if world.is_main() { make_marker() } else { Ok(None) })?;
    let name = marker.as_ref().and_then(|marker| marker.path().file_name()?.to_str()).unwrap_or_default();
    let name = world.broadcast_value(&name.to_owned(), 0)?;
    let sees = world.all_gather_object(STAGE, &folder.join(name).exists())?;
    Ok((0..sees.len()).filter(|rank| !sees[*rank]).collect())
}

/// Has rank 0 write the files of the `distant` ranks in `folder`. Gives this rank's entry, if it is one of them.
pub(super) fn write_through_main(
    folder: &Path,
    world: &Group,
    distant: &[usize],
    own_tensors: &[(String, Tensor)],
) -> Result<Option<FileEntry>> {
    const STAGE: &str = "sending a checkpoint to rank 0";
    let mut own_file = None;
    // All ranks meet after each file, so that none waits longer than one file takes.
    for &rank in distant {
        let mut written = Ok(None);
        if world.rank() == rank {
            written = send_file(world, own_tensors).map(|()| None);
        } else if world.is_main() {
            written = receive_file(folder, world, rank).map(Some);
        }
        let file = world.broadcast_value(&world.agree(STAGE, written)?, 0)?;
        if world.rank() == rank {
            own_file = file;
        }
    }
    Ok(own_file)
}

fn send_file(world: &Group, tensors: &[(String, Tensor)]) -> Result<()> {
    let (entries, tensors) = in_order_of_names(tensors.iter().cloned());
    let headers: Vec<_> = entries.into_iter().map(|entry| entry.name).zip(tensors.iter().map(Header::of)).collect();
    world.send_value(&headers, 0, OF)?;
    for tensor in tensors {
        if let Some(failure) = send_outcome(world, Ok(Some(tensor)), 0)? {
            return Err(failure);
        }
    }
    Ok(())
}

fn receive_file(folder: &Path, world: &Group, rank: usize) -> Result<FileEntry> {
    let headers: Vec<(String, Header)> = world.receive_value(rank, OF)?;
    let mut entries = Vec::new();
    for (name, header) in &headers {
        entries.push(Entry { name: name.clone(), dtype: header.dtype()?, shape: header.shape.clone() });
    }
    let name = file_name(rank);
    let sender_has_failed = Cell::new(false);
    let receive = |_| match receive_outcome(world, rank).inspect_err(|_| sender_has_failed.set(true))? {
        Some(tensor) => Ok(tensor),
        None => bug!("rank {rank} has left out a tensor of its checkpoint"),
    };
    let mut tensors = headers.iter().take_while(|_| !sender_has_failed.get()).map(receive);
    let written = write_tensors(&folder.join(&name), &entries, &mut tensors);
    // After a failure, as on a full disk, the sender still waits to be rid of the rest.
    for tensor in tensors {
        tensor?;
    }
    written?;
    Ok(FileEntry::of(folder, name)?)
}

/// What a rank that does not see a checkpoint wants of it.
#[derive(Deserialize, Serialize)]
pub(super) enum Query {
    /// For [`Checkpoint::read`].
    Part {
        kind: String,
        name: String,
        request: ReadRequest,
    },
    /// For [`Checkpoint::rank_tensor`].
    RankTensor {
        rank: usize,
        key: String,
    },
    Nothing,
}

pub(super) fn ask_main(world: &Group, query: &Query) -> Result<Option<Tensor>> {
    world.send_value(query, 0, OF)?;
    receive_outcome(world, 0)
}

/// On rank 0, answers the others in rounds until none wants more.
///
/// A rank that is done hears from it after each round, so that the whole may take longer than the timeout.
pub(super) fn answer_queries(checkpoint: &Checkpoint, world: &Group) -> Result<()> {
    loop {
        let mut done = Vec::new();
        for rank in 1..world.size() {
            let found = match world.receive_value(rank, OF)? {
                Query::Part { kind, name, request } => checkpoint.read(&kind, &name, &request).map(Some),
                Query::RankTensor { rank, key } => checkpoint.rank_tensor(rank, &key),
                Query::Nothing => {
                    done.push(rank);
                    continue;
                }
            };
            // A failure is the asking rank's to report.
            send_outcome(world, found, rank)?;
        }
        let are_all_done = done.len() + 1 == world.size();
        for rank in done {
            world.send_value(&are_all_done, rank, OF)?;
        }
        if are_all_done {
            return Ok(());
        }
    }
}

/// On another rank that has all that it needs, waits until every rank has.
pub(super) fn wait_for_other_readers(world: &Group) -> Result<()> {
    loop {
        world.send_value(&Query::Nothing, 0, OF)?;
        let are_all_done: bool = world.receive_value(0, OF)?;
        if are_all_done {
            return Ok(());
        }
    }
}
