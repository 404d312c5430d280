//! Xet's content-addressed store, on the CDN's port. It takes what `hf_xet` uploads, and checks no hashes.

use std::collections::{BTreeSet, HashMap};
use std::io::{Read, Write};
use std::ops::Range;
use std::time::UNIX_EPOCH;

use lz4_flex::frame::{FrameDecoder, FrameEncoder};
use serde_json::{Value, json};

use super::http::{Reply, Request};
use super::reading::part_of;
use super::{Fault, State, sha256};

const CAS_TOKEN: &str = "cas-token";
const HEADER_BYTES: usize = 8;
/// A shard is a sequence of records of this size.
const RECORD_BYTES: usize = 48;

#[derive(Default)]
pub(crate) struct Store {
    /// By their SHA-256.
    files: HashMap<String, File>,
    xorbs: HashMap<String, Xorb>,
    /// For the next requests of a xorb.
    pub(crate) faults: Vec<Fault>,
    /// Answer as a firewall does.
    pub(crate) is_blocked: bool,
}

struct File {
    hash: String,
    /// A xorb's hash and a range of its chunks.
    terms: Vec<(String, Range<usize>)>,
}

struct Xorb {
    bytes: Vec<u8>,
    chunks: Vec<Chunk>,
}

struct Chunk {
    /// Its place in the xorb, header included.
    stored: Range<usize>,
    length: usize,
    scheme: u8,
}

/// A little-endian number of up to eight bytes.
fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

/// Xet writes a hash as four little-endian numbers.
fn hash_text(bytes: &[u8]) -> String {
    bytes[..32].chunks(8).map(|word| format!("{:016x}", number(word))).collect::<Vec<_>>().concat()
}

/// Where each byte of a grouped chunk belongs.
fn grouped_order(length: usize) -> impl Iterator<Item = usize> {
    (0..4).flat_map(move |place| (place..length).step_by(4))
}

fn encode(chunk: &[u8], scheme: u8) -> Vec<u8> {
    let mut stored = chunk.to_vec();
    if scheme == 2 {
        stored = grouped_order(chunk.len()).map(|index| chunk[index]).collect();
    }
    if scheme > 0 {
        let mut encoder = FrameEncoder::new(Vec::new());
        encoder.write_all(&stored).unwrap();
        stored = encoder.finish().unwrap();
    }
    [&[0], &stored.len().to_le_bytes()[..3], &[scheme], &chunk.len().to_le_bytes()[..3], &stored].concat()
}

impl Xorb {
    fn new(bytes: Vec<u8>) -> Self {
        let mut chunks = Vec::new();
        let mut start = 0;
        // A footer may follow the chunks, and does not start with their version.
        while bytes.get(start) == Some(&0) {
            let header = &bytes[start..start + HEADER_BYTES];
            let end = start + HEADER_BYTES + number(&header[1..4]);
            chunks.push(Chunk { stored: start..end, length: number(&header[5..]), scheme: header[4] });
            start = end;
        }
        Self { bytes, chunks }
    }

    fn decode(&self, chunk: &Chunk) -> Vec<u8> {
        let stored = &self.bytes[chunk.stored.clone()][HEADER_BYTES..];
        if chunk.scheme == 0 {
            return stored.to_vec();
        }
        let mut plain = Vec::new();
        FrameDecoder::new(stored).read_to_end(&mut plain).unwrap();
        if chunk.scheme == 2 {
            for (byte, index) in plain.clone().into_iter().zip(grouped_order(chunk.length)) {
                plain[index] = byte;
            }
        }
        plain
    }
}

impl Store {
    /// Stores a file in chunks of every compression, five to a xorb. Equal xorbs are stored once.
    pub(crate) fn add(&mut self, contents: &[u8], chunk_bytes: usize) {
        let mut terms = Vec::new();
        for piece in contents.chunks(5 * chunk_bytes) {
            let chunks = piece.chunks(chunk_bytes).zip([0, 1, 2, 1, 2]);
            let xorb = Xorb::new(chunks.flat_map(|(chunk, scheme)| encode(chunk, scheme)).collect());
            terms.push((sha256(piece), 0..xorb.chunks.len()));
            self.xorbs.insert(sha256(piece), xorb);
        }
        self.files.insert(sha256(contents), File { hash: sha256(sha256(contents).as_bytes()), terms });
    }

    pub(crate) fn hash_of(&self, contents: &[u8]) -> Option<String> {
        if self.files.is_empty() { None } else { Some(self.files.get(&sha256(contents))?.hash.clone()) }
    }

    /// The compression of each of a file's chunks.
    pub(crate) fn schemes(&self, contents: &[u8]) -> Vec<u8> {
        let terms = self.files[&sha256(contents)].terms.iter();
        terms.flat_map(|(hash, range)| &self.xorbs[hash].chunks[range.clone()]).map(|chunk| chunk.scheme).collect()
    }
}

impl State {
    pub(super) fn xet_token(&self) -> Reply {
        let url = format!("{}/cas", self.cdn);
        let expiry = UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600;
        Reply::json(200, &json!({"casUrl": url, "accessToken": CAS_TOKEN, "exp": expiry}))
            .with("x-xet-cas-url", url)
            .with("x-xet-access-token", CAS_TOKEN)
            .with("x-xet-token-expiration", expiry)
    }

    pub(super) fn cas(&mut self, segments: &[&str], request: &Request) -> Reply {
        match *segments {
            _ if self.xet.is_blocked => Reply::new(403),
            ["signed", _] if request.authorization.is_some() => Reply::new(400),
            ["signed", hash] => part_of(&self.xet.xorbs[hash].bytes, request, self.xet.faults.pop()),
            _ if !request.bears(CAS_TOKEN) => Reply::new(401),
            ["v2", "reconstructions", hash] => self.reconstruction(hash, request),
            ["v1", "xorbs", _, hash] => {
                self.xet.xorbs.insert(hash.to_owned(), Xorb::new(request.body.clone()));
                Reply::json(200, &json!({"was_inserted": true}))
            }
            ["v1", "shards"] => {
                self.add_shard(&request.body);
                Reply::json(200, &json!({"result": 1}))
            }
            _ => Reply::new(404),
        }
    }

    /// After its header, a shard has each file: a head, its terms, and by the head's flags their hashes and its SHA-256.
    fn add_shard(&mut self, shard: &[u8]) {
        let mut records = shard.chunks(RECORD_BYTES).skip(1);
        while let Some(head) = records.next().filter(|head| head[..32] != [0xff; 32]) {
            let flags = number(&head[32..36]);
            let count = number(&head[36..40]);
            let term = |record: &[u8]| (hash_text(record), number(&record[40..44])..number(&record[44..]));
            let terms: Vec<_> = records.by_ref().take(count).map(term).collect();
            records.by_ref().take(count * (flags >> 31) + (flags >> 30 & 1)).for_each(drop);

            let mut contents = Vec::new();
            for (hash, range) in &terms {
                let xorb = &self.xet.xorbs[hash];
                for chunk in &xorb.chunks[range.clone()] {
                    contents.extend(xorb.decode(chunk));
                }
            }
            let oid = sha256(&contents);
            self.xet.files.insert(oid.clone(), File { hash: hash_text(head), terms });
            self.storage.insert(oid, contents);
        }
    }

    fn reconstruction(&self, hash: &str, request: &Request) -> Reply {
        let Some(file) = self.xet.files.values().find(|file| file.hash == hash) else { return Reply::new(404) };
        let (first, last) = request.range().unwrap_or((0, None));
        let mut position = 0;
        let mut offset = None;
        let mut terms = Vec::new();
        let mut used: HashMap<&String, BTreeSet<usize>> = HashMap::new();
        for (hash, range) in &file.terms {
            let chunks = &self.xet.xorbs[hash].chunks;
            let mut wanted = Vec::new();
            for index in range.clone() {
                if first < position + chunks[index].length && last.is_none_or(|last| position <= last) {
                    offset.get_or_insert_with(|| first - position);
                    wanted.push(index);
                }
                position += chunks[index].length;
            }
            let (Some(&start), Some(&end)) = (wanted.first(), wanted.last()) else { continue };
            let length: usize = chunks[start..=end].iter().map(|chunk| chunk.length).sum();
            terms.push(json!({"hash": hash, "unpacked_length": length, "range": {"start": start, "end": end + 1}}));
            used.entry(hash).or_default().extend(wanted);
        }
        let Some(offset) = offset else { return Reply::new(416) };
        let xorbs: Value = used.into_iter().map(|(hash, indices)| (hash, self.signed_ranges(hash, indices))).collect();
        Reply::json(200, &json!({"offset_into_first_range": offset, "terms": terms, "xorbs": xorbs}))
    }

    /// One range for each run of chunks, whichever terms use them. `hf_xet` relies on their not overlapping.
    fn signed_ranges(&self, hash: &str, indices: BTreeSet<usize>) -> Value {
        let chunks = &self.xet.xorbs[hash].chunks;
        let mut ranges = Vec::new();
        for run in Vec::from_iter(indices).chunk_by(|index, next| index + 1 == *next) {
            let first = run[0];
            let last = run[run.len() - 1];
            let bytes = json!({"start": chunks[first].stored.start, "end": chunks[last].stored.end - 1});
            ranges.push(json!({"chunks": {"start": first, "end": last + 1}, "bytes": bytes}));
        }
        json!([{"url": format!("{}/cas/signed/{hash}", self.cdn), "ranges": ranges}])
    }
}
