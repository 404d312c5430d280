//! A Hub and its CDN on two loopback ports, with faults to order.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use hasten_hub::{Hub, ModelFiles};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{text, try_hub};

pub(crate) const ID: &str = "org/model";
pub(crate) const COMMIT: &str = "1111111111111111111111111111111111111111";
pub(crate) const WEIGHTS: &str = "model.safetensors";

pub(crate) fn weights() -> Vec<u8> {
    (0..100_000_u32).map(|index| (index % 251) as u8).collect()
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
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

#[derive(Default)]
pub(crate) struct State {
    pub(crate) main: String,
    /// Contents by `commit/file`.
    pub(crate) files: HashMap<String, Vec<u8>>,
    /// Makes the model gated.
    pub(crate) token: Option<&'static str>,
    /// Answer as a plain mirror does: no redirects and no error codes.
    pub(crate) mirror: bool,
    pub(crate) etag: Option<&'static str>,
    /// Statuses for the next requests of any kind.
    pub(crate) outages: VecDeque<u16>,
    /// `RateLimit` headers of HTTP 429 for the next requests.
    pub(crate) rate_limits: VecDeque<&'static str>,
    /// The answer to one refresh token. Without it they are refused.
    pub(crate) grant: Option<&'static str>,
    pub(crate) faults: VecDeque<Fault>,
    pub(crate) requests: Vec<Request>,
    cdn: String,
}

#[derive(Clone, Default)]
pub(crate) struct Request {
    pub(crate) to_cdn: bool,
    pub(crate) is_get: bool,
    pub(crate) path: String,
    pub(crate) authorization: Option<String>,
    pub(crate) offset: usize,
    pub(crate) body: String,
}

pub(crate) struct Mock {
    pub(crate) endpoint: String,
    pub(crate) home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub(crate) fn start() -> Self {
        let state = Arc::new(Mutex::new(State { main: COMMIT.into(), ..State::default() }));
        let mock = Self { endpoint: listen(&state, false), home: TempDir::new().unwrap(), state };
        mock.state().cdn = listen(&mock.state, true);
        mock.put(COMMIT, "config.json", "{}");
        mock.put(COMMIT, WEIGHTS, weights());
        mock
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn put(&self, commit: &str, file: &str, contents: impl Into<Vec<u8>>) {
        self.state().files.insert(format!("{commit}/{file}"), contents.into());
    }

    pub(crate) fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        try_hub(&[&[("HF_ENDPOINT", &*self.endpoint), ("HF_HOME", text(self.home.path()))], variables].concat())
            .unwrap()
    }

    pub(crate) fn open(&self) -> ModelFiles {
        self.hub(&[]).open(ID).unwrap()
    }

    pub(crate) fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--model").join(path)
    }

    /// Where each download from the CDN was asked to start.
    pub(crate) fn offsets(&self) -> Vec<usize> {
        self.state().requests.iter().filter(|r| r.to_cdn && r.is_get).map(|r| r.offset).collect()
    }
}

fn listen(state: &Arc<Mutex<State>>, to_cdn: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let state = Arc::clone(state);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = Arc::clone(&state);
            thread::spawn(move || {
                let request = read_request(&stream, to_cdn);
                let reply = state.lock().unwrap().answer(&request);
                // A client may hang up whenever it likes.
                let _ = reply.send(stream, request.is_get || !request.body.is_empty());
            });
        }
    });
    address
}

fn read_request(mut stream: &TcpStream, to_cdn: bool) -> Request {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    // The mock doubles as a proxy that tunnels to itself.
    if lines[0].starts_with("CONNECT") {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        return read_request(stream, to_cdn);
    }
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let length = header("content-length: ").map_or(0, |length| length.parse().unwrap());
    Request {
        to_cdn,
        body: std::io::read_to_string(reader.take(length)).unwrap(),
        is_get: lines[0].starts_with("GET"),
        path: lines[0].split(' ').nth(1).unwrap().replace("%20", " "),
        authorization: header("authorization: ").map(str::to_owned),
        offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> Reply {
        self.requests.push(request.clone());
        if let Some(status) = self.outages.pop_front() {
            return Reply::new(status).with("retry-after", "0");
        }
        if let Some(header) = self.rate_limits.pop_front() {
            return Reply::new(429).with("ratelimit", header);
        }
        if request.path == "/oauth/token" {
            return self.grant.take().map_or(Reply::new(400), |grant| Reply { body: grant.into(), ..Reply::new(200) });
        }
        if let Some(key) = request.path.strip_prefix("/contents/") {
            return self.contents(key, request);
        }
        if let Some(rest) = request.path.strip_prefix("/old-name/") {
            return Reply::new(307).with("location", format!("/{ID}/{rest}"));
        }
        let Some(rest) = request.path.strip_prefix(&format!("/{ID}/resolve/")) else {
            return if self.mirror { Reply::new(403) } else { Reply::new(401).with("x-error-code", "RepoNotFound") };
        };
        if self.token.is_some_and(|token| request.authorization != Some(format!("Bearer {token}"))) {
            let status = if request.authorization.is_some() { 403 } else { 401 };
            return Reply::new(status).with("x-error-code", "GatedRepo");
        }
        let (revision, file) = rest.split_once('/').unwrap();
        let commit = if revision == "main" { self.main.clone() } else { revision.to_owned() };
        let key = format!("{commit}/{file}");
        let reply = match self.files.get(&key) {
            None if self.mirror => return Reply::new(404),
            None => Reply::new(404).with("x-error-code", "EntryNotFound"),
            Some(_) if self.mirror => self.contents(&key, request),
            Some(bytes) if file == WEIGHTS => Reply::new(302)
                .with("location", format!("{}/contents/{key}", self.cdn))
                .with("x-linked-etag", format!("\"{}\"", sha256(bytes)))
                .with("x-linked-size", bytes.len()),
            Some(_) => Reply::new(307).with("location", format!("/contents/{}", key.replace(' ', "%20"))),
        };
        reply.with("x-repo-commit", commit)
    }

    fn contents(&mut self, key: &str, request: &Request) -> Reply {
        let bytes = &self.files[key];
        let fault = if request.is_get { self.faults.pop_front() } else { None };
        let mut reply = match fault {
            Some(Fault::Status(status)) => return Reply::new(status).with("retry-after", "0"),
            _ if request.offset == 0 || matches!(fault, Some(Fault::IgnoreRange)) => {
                Reply { body: bytes.clone(), ..Reply::new(200) }
            }
            _ => Reply { body: bytes[request.offset..].to_vec(), ..Reply::new(206) }
                .with("content-range", format!("bytes {}-{}/{}", request.offset, bytes.len() - 1, bytes.len())),
        };
        reply.fault = fault;
        reply.with("etag", format!("W/\"{}\"", self.etag.unwrap_or(&sha256(bytes)[..40])))
    }
}

struct Reply {
    head: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Reply {
    fn new(status: u16) -> Self {
        Self { head: vec![format!("HTTP/1.1 {status} Mock")], body: b"not the file".to_vec(), fault: None }
    }

    fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.head.push(format!("{name}: {value}"));
        self
    }

    fn send(self, mut stream: TcpStream, with_body: bool) -> std::io::Result<()> {
        let Self { head, body, fault } = self;
        let head = format!("{}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", head.join("\r\n"), body.len());
        stream.write_all(head.as_bytes())?;
        match fault {
            _ if !with_body => Ok(()),
            Some(Fault::CutAfter(count)) => stream.write_all(&body[..count]),
            Some(Fault::StallAfter(count)) => {
                stream.write_all(&body[..count])?;
                stream.read_exact(&mut [0])
            }
            Some(Fault::Trickle(pause)) => body.chunks(body.len() / 10).try_for_each(|piece| {
                thread::sleep(pause);
                stream.write_all(piece)
            }),
            Some(Fault::Corrupt) => stream.write_all(&vec![0; body.len()]),
            _ => stream.write_all(&body),
        }
    }
}
