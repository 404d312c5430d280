//! Putting a part of a file together from its xorbs, which are fetched side by side.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;

use serde::Deserialize;

use super::xorb;
use crate::client::{Client, Credential};
use crate::retry::Failure;

const CONNECTIONS: usize = 8;

#[derive(Deserialize)]
pub(super) struct Reconstruction {
    /// The bytes of the first term that come before the part that was asked for.
    offset_into_first_range: usize,
    terms: Vec<Term>,
    xorbs: HashMap<String, Vec<SignedRanges>>,
}

#[derive(Deserialize)]
struct Term {
    /// The xorb's.
    hash: String,
    range: ChunkRange,
}

#[derive(Deserialize)]
struct SignedRanges {
    url: String,
    ranges: Vec<XorbRange>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash)]
struct XorbRange {
    chunks: ChunkRange,
    bytes: ByteRange,
}

/// It excludes its end.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash)]
struct ChunkRange {
    start: usize,
    end: usize,
}

/// It includes its end, as HTTP's do.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash)]
struct ByteRange {
    start: u64,
    end: u64,
}

/// One request. It may serve several terms.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Fetch<'a> {
    url: &'a str,
    range: XorbRange,
}

type Chunk = Result<Vec<u8>, Failure>;

/// The chunks that a fetch has given so far, and the way to the rest.
struct Arrivals {
    chunks: Vec<Vec<u8>>,
    receiver: Receiver<Chunk>,
}

impl Reconstruction {
    /// Passes each chunk to `write` as soon as those before it have come, so that a cut loses none that could be kept.
    pub(super) fn read(
        &self,
        client: &Client,
        mut write: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let fetches = self.terms.iter().map(|term| self.fetch_for(term)).collect::<Result<Vec<_>, _>>()?;
        let mut jobs = Vec::new();
        let mut arrivals = HashMap::new();
        for &fetch in &fetches {
            arrivals.entry(fetch).or_insert_with(|| {
                let (sender, receiver) = channel();
                jobs.push((fetch, sender));
                Arrivals { chunks: Vec::new(), receiver }
            });
        }
        let workers = jobs.len().min(CONNECTIONS);
        let jobs = &Mutex::new(jobs.into_iter());
        // The receivers move into the scope, so that a failure drops them and thereby stops the workers.
        thread::scope(move |scope| {
            for _ in 0..workers {
                thread::Builder::new()
                    .spawn_scoped(scope, move || work(client, jobs))
                    .map_err(|error| Failure::Permanent(format!("no thread could be started: {error}")))?;
            }
            let mut to_skip = self.offset_into_first_range;
            for (term, fetch) in self.terms.iter().zip(&fetches) {
                let arrivals = arrivals.get_mut(fetch).ok_or_else(no_address)?;
                for index in term.range.start..term.range.end {
                    let chunk = arrivals.wait_for(index - fetch.range.chunks.start)?;
                    let skipped = to_skip.min(chunk.len());
                    to_skip -= skipped;
                    write(&chunk[skipped..])?;
                }
            }
            Ok(())
        })
    }

    fn fetch_for(&self, term: &Term) -> Result<Fetch<'_>, Failure> {
        let covers = |range: &&XorbRange| range.chunks.start <= term.range.start && term.range.end <= range.chunks.end;
        for signed in self.xorbs.get(&term.hash).into_iter().flatten() {
            if let Some(&range) = signed.ranges.iter().find(covers) {
                return Ok(Fetch { url: &signed.url, range });
            }
        }
        Err(no_address())
    }
}

fn no_address() -> Failure {
    Failure::Permanent("it gave no address for a part of the file".into())
}

/// Takes fetches in the order of their first use, until their chunks are no longer wanted.
fn work<'a>(client: &Client, jobs: &Mutex<impl Iterator<Item = (Fetch<'a>, Sender<Chunk>)>>) {
    let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    while let Some((fetch, sender)) = next_job() {
        if let Err(failure) = fetch.run(client, &sender)
            && sender.send(Err(failure)).is_err()
        {
            return;
        }
    }
}

impl Fetch<'_> {
    fn run(self, client: &Client, sender: &Sender<Chunk>) -> Result<(), Failure> {
        let XorbRange { chunks, bytes } = self.range;
        let response = client.get_range(self.url, bytes.start, bytes.end, Credential::Signed)?;
        if response.status() != 206 && bytes.start > 0 {
            return Err(Failure::Permanent("it ignored a range".into()));
        }
        let mut body = response.into_body().into_reader();
        for _ in chunks.start..chunks.end {
            sender.send(Ok(xorb::read_chunk(&mut body)?)).map_err(|_| stopped())?;
        }
        Ok(())
    }
}

impl Arrivals {
    fn wait_for(&mut self, index: usize) -> Result<&[u8], Failure> {
        while self.chunks.len() <= index {
            self.chunks.push(self.receiver.recv().map_err(|_| stopped())??);
        }
        Ok(&self.chunks[index])
    }
}

fn stopped() -> Failure {
    Failure::transient("the download was stopped")
}
