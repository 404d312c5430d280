//! A Hub and its CDN on two loopback ports, with faults to order.
//!
//! It follows the source of `huggingface_hub` and of `hf_xet`, and `tests/hub_peers.rs` checks it with them as clients.
//! It uses nothing of hasten's, and other test programs include it with `#[path]`.
#![allow(dead_code, reason = "each test program uses a part")]

// With these attributes, the files are found from whichever program includes this one.
#[path = "mock/http.rs"]
mod http;
#[path = "mock/reading.rs"]
mod reading;
#[path = "mock/writing.rs"]
mod writing;
#[path = "mock/xet.rs"]
mod xet;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use http::{Reply, Request};

/// The model that every mock starts with.
pub(crate) const ID: &str = "org/model";
pub(crate) const COMMIT: &str = "1111111111111111111111111111111111111111";
pub(crate) const WEIGHTS: &str = "model.safetensors";
/// The tokens of `user`, who is a member of `org`.
pub(crate) const WRITE_TOKEN: &str = "hf_write";
pub(crate) const READ_TOKEN: &str = "hf_read";

pub(crate) fn weights() -> Vec<u8> {
    (0..100_000_u32).map(|index| (index % 251) as u8).collect()
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// The name that git gives to a file's contents.
fn git_oid(bytes: &[u8]) -> String {
    let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    let hash = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &object);
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()
}

/// Whether the Hub's usual `.gitattributes` makes it a large file.
fn is_lfs(file: &str) -> bool {
    let kinds = ["safetensors", "bin", "model", "parquet", "arrow", "gz", "zip", "zst"];
    Path::new(file).extension().is_some_and(|extension| kinds.iter().any(|kind| extension == *kind))
}

/// What happens to one request for a file's contents.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Status(u16),
    CutAfter(usize),
    StallAfter(usize),
    /// Ten pieces, each after this pause.
    Trickle(Duration),
    Corrupt,
    IgnoreRange,
}

/// How a request of any kind is cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cut {
    /// Half of it arrives.
    InRequest,
    /// It takes effect, and the answer is lost.
    BeforeAnswer,
    /// It takes effect, and the server waits until the client is gone.
    Hang,
}

pub(crate) type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub(crate) struct Repo {
    /// The commit of each branch, tag and pull request.
    pub(crate) refs: HashMap<String, String>,
    pub(crate) commits: HashMap<String, Files>,
    pub(crate) is_private: bool,
}

impl Repo {
    /// The commit that a revision stands for, and its files.
    pub(crate) fn at(&self, revision: &str) -> Option<(&String, &Files)> {
        self.commits.get_key_value(self.refs.get(revision).map_or(revision, String::as_str))
    }

    fn commit(&mut self, revision: &str, files: Files) -> String {
        let commit = sha256(self.commits.len().to_string().as_bytes())[..40].to_owned();
        self.commits.insert(commit.clone(), files);
        self.refs.insert(revision.to_owned(), commit.clone());
        commit
    }
}

#[derive(Default)]
pub(crate) struct State {
    /// By the path of their page: `owner/name` for a model, and `datasets/owner/name`.
    pub(crate) repos: HashMap<String, Repo>,
    /// Makes every repository gated.
    pub(crate) token: Option<&'static str>,
    /// Answer as a plain mirror does: no redirects and no error codes.
    pub(crate) mirror: bool,
    pub(crate) etag: Option<&'static str>,
    /// The size that is announced for every large file.
    pub(crate) lfs_size: Option<u64>,
    /// Statuses for the next requests of any kind.
    pub(crate) outages: VecDeque<u16>,
    /// `RateLimit` headers of HTTP 429 for the next requests.
    pub(crate) rate_limits: VecDeque<&'static str>,
    /// The answer to one refresh token. Without it they are refused.
    pub(crate) grant: Option<&'static str>,
    pub(crate) faults: VecDeque<Fault>,
    /// The next request but this many is cut.
    pub(crate) cut: Option<(usize, Cut)>,
    /// Whether the cut is followed by outages.
    pub(crate) stays_down: bool,
    /// Large files by their SHA-256, whether or not a commit has them.
    pub(crate) storage: HashMap<String, Vec<u8>>,
    /// The parts of each unfinished upload, by its id and their etags.
    pub(crate) uploads: HashMap<String, HashMap<String, Vec<u8>>>,
    uploads_begun: usize,
    /// The files and parts that have arrived.
    pub(crate) puts: usize,
    /// The largest file that the storage takes.
    pub(crate) quota: Option<u64>,
    pub(crate) xet: xet::Store,
    pub(crate) requests: Vec<Request>,
    /// Where a listing says that its next page is.
    pub(crate) pages_at: String,
    pub(crate) cdn: String,
    endpoint: String,
}

impl State {
    pub(crate) fn repo(&mut self, page: &str) -> &mut Repo {
        self.repos.entry(page.to_owned()).or_default()
    }

    fn next_cut(&mut self) -> Option<Cut> {
        let (count, cut) = self.cut.take()?;
        if count > 0 {
            self.cut = Some((count - 1, cut));
            return None;
        }
        Some(cut)
    }

    fn answer(&mut self, request: &Request) -> Reply {
        self.requests.push(request.clone());
        if let Some(status) = self.outages.pop_front() {
            return Reply::new(status).with("retry-after", "0");
        }
        if let Some(header) = self.rate_limits.pop_front() {
            return Reply::new(429).with("ratelimit", header);
        }
        let segments = request.segments();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        match segments[..] {
            ["oauth", "token"] => self.grant.take().map_or(Reply::new(400), |grant| Reply::ok(grant.into())),
            ["old-name", ..] => Reply::new(307).with("location", request.path.replacen("old-name", ID, 1)),
            ["cas", ref rest @ ..] => self.cas(rest, request),
            _ if matches!(&*request.method, "POST" | "PUT") => {
                self.write(&segments, request).unwrap_or_else(|refusal| refusal)
            }
            _ => self.read(&segments, request).unwrap_or_else(|refusal| refusal),
        }
    }
}

pub(crate) struct Mock {
    pub(crate) endpoint: String,
    pub(crate) home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub(crate) fn start() -> Self {
        let state = Arc::default();
        let mock = Self { endpoint: http::listen(&state, false), home: TempDir::new().unwrap(), state };
        mock.state().cdn = http::listen(&mock.state, true);
        mock.state().pages_at.clone_from(&mock.endpoint);
        mock.state().endpoint.clone_from(&mock.endpoint);
        mock.put(COMMIT, "config.json", "{}");
        mock.put(COMMIT, WEIGHTS, weights());
        mock.point(ID, "main", COMMIT);
        mock
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The variables that lead a client here, and to a cache of its own.
    pub(crate) fn variables(&self) -> [(&str, &str); 2] {
        [("HF_ENDPOINT", &self.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())]
    }

    /// Adds a file to a commit of the model [`ID`].
    pub(crate) fn put(&self, commit: &str, file: &str, contents: impl Into<Vec<u8>>) {
        self.state().repo(ID).commits.entry(commit.to_owned()).or_default().insert(file.to_owned(), contents.into());
    }

    pub(crate) fn point(&self, page: &str, revision: &str, commit: &str) {
        self.state().repo(page).refs.insert(revision.to_owned(), commit.to_owned());
    }

    /// Points a branch or tag of a model at a new commit that holds only `files`, and returns that commit.
    pub(crate) fn put_model(&self, id: &str, revision: &str, files: &[(&str, impl AsRef<[u8]>)]) -> String {
        let files = files.iter().map(|(file, contents)| ((*file).to_owned(), contents.as_ref().to_vec()));
        self.state().repo(id).commit(revision, files.collect())
    }

    /// Like [`Self::put_model`], for a dataset.
    pub(crate) fn put_dataset(&self, id: &str, revision: &str, files: &[(&str, impl AsRef<[u8]>)]) -> String {
        self.put_model(&format!("datasets/{id}"), revision, files)
    }

    /// The files on `main`.
    pub(crate) fn files(&self, page: &str) -> Files {
        self.state().repos[page].at("main").unwrap().1.clone()
    }

    /// A path in the cache's folder for the model [`ID`].
    pub(crate) fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--model").join(path)
    }

    /// Where each download from the CDN was asked to start.
    pub(crate) fn offsets(&self) -> Vec<usize> {
        let state = self.state();
        state.requests.iter().filter(|request| request.to_cdn && request.is_get()).map(Request::offset).collect()
    }
}
