//! Just enough HTTP, written out so that a connection can be cut at any byte.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use super::{Cut, Fault, State};

#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) to_cdn: bool,
    pub(crate) method: String,
    /// Still escaped, and without the query.
    pub(crate) path: String,
    pub(crate) query: String,
    pub(crate) authorization: Option<String>,
    /// By their names in lower case.
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: Vec<u8>,
}

impl Request {
    pub(crate) fn is_get(&self) -> bool {
        self.method == "GET"
    }

    pub(crate) fn bears(&self, token: &str) -> bool {
        self.authorization == Some(format!("Bearer {token}"))
    }

    pub(super) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub(super) fn segments(&self) -> Vec<String> {
        self.path.split('/').skip(1).map(unescape).collect()
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// The first and the last byte that are asked for.
    pub(super) fn range(&self) -> Option<(usize, Option<usize>)> {
        let (first, last) = self.headers.get("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().unwrap(), last.parse().ok()))
    }

    pub(super) fn offset(&self) -> usize {
        self.range().map_or(0, |(first, _)| first)
    }
}

fn unescape(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).unwrap());
        bytes.extend(piece[2..].bytes());
    }
    String::from_utf8(bytes).unwrap()
}

/// Serves on a new port until the process ends, and returns its address.
pub(super) fn listen(state: &Arc<Mutex<State>>, to_cdn: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let state = Arc::clone(state);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = Arc::clone(&state);
            // A client may hang up whenever it likes.
            thread::spawn(move || serve(&stream, &state, to_cdn).ok());
        }
    });
    address
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, to_cdn: bool) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let mut request = read_head(&mut reader, to_cdn)?;
    // The mock doubles as a proxy that tunnels to itself.
    if request.method == "CONNECT" {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        request = read_head(&mut reader, to_cdn)?;
    }
    let cut = state.lock().unwrap().next_cut();
    let length = request.headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    request.body = vec![0; if cut == Some(Cut::InRequest) { length / 2 } else { length }];
    reader.read_exact(&mut request.body)?;
    let mut state = state.lock().unwrap();
    let Some(cut) = cut else {
        let reply = state.answer(&request);
        drop(state);
        return reply.send(stream, request.method != "HEAD");
    };
    if cut != Cut::InRequest {
        state.answer(&request);
    }
    if state.stays_down {
        state.outages.extend([503; 100]);
    }
    drop(state);
    if cut == Cut::Hang { reader.read_exact(&mut [0]) } else { Ok(()) }
}

fn read_head(reader: &mut impl BufRead, to_cdn: bool) -> io::Result<Request> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next().unwrap_or_default();
    let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut headers = HashMap::new();
    for line in lines {
        let (name, value) = line.split_once(':').ok_or(io::ErrorKind::UnexpectedEof)?;
        headers.insert(name.to_ascii_lowercase(), value.trim().to_owned());
    }
    Ok(Request {
        to_cdn,
        method: method.into(),
        path: path.into(),
        query: query.into(),
        authorization: headers.get("authorization").cloned(),
        headers,
        body: Vec::new(),
    })
}

pub(super) struct Reply {
    head: Vec<String>,
    pub(super) body: Vec<u8>,
    pub(super) fault: Option<Fault>,
}

impl Reply {
    pub(super) fn new(status: u16) -> Self {
        Self { head: vec![format!("HTTP/1.1 {status} Mock")], body: b"not the file".to_vec(), fault: None }
    }

    pub(super) fn ok(body: Vec<u8>) -> Self {
        Self { body, ..Self::new(200) }
    }

    pub(super) fn json(status: u16, value: &Value) -> Self {
        Self { body: value.to_string().into_bytes(), ..Self::new(status) }.with("content-type", "application/json")
    }

    pub(super) fn error(status: u16, reason: &str) -> Self {
        Self::json(status, &json!({"error": reason}))
    }

    pub(super) fn with(mut self, name: &str, value: impl Display) -> Self {
        self.head.push(format!("{name}: {value}"));
        self
    }

    fn send(self, mut stream: &TcpStream, with_body: bool) -> io::Result<()> {
        let Self { head, body, fault } = self;
        let head = format!("{}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", head.join("\r\n"), body.len());
        stream.write_all(head.as_bytes())?;
        match fault {
            _ if !with_body => Ok(()),
            Some(Fault::CutAfter(count)) => stream.write_all(&body[..count.min(body.len())]),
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
