//! Sending one large file by Git LFS's batch API, whole or in the parts that the Hub asks for.

use std::collections::HashMap;
use std::io::{self, Read, SeekFrom};

use hasten_terminal::note;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{Request, Response, header};
use ureq::{Body, SendBody};

use super::RETRIES;
use super::commit::{Source, disk};
use super::unfinished::{Multipart, Record};
use crate::client::{Client, Credential};
use crate::progress::{Direction, Progress};
use crate::response::{read_json, text};
use crate::retry::{Backoff, Failure};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";

pub(super) struct LfsUpload<'a> {
    pub(super) client: &'a Client,
    /// The repository's.
    pub(super) id: &'a str,
    pub(super) path: &'a str,
    pub(super) oid: &'a str,
    pub(super) size: u64,
    pub(super) record: Record,
}

#[derive(Deserialize)]
struct Batch {
    objects: [Object; 1],
}

#[derive(Deserialize)]
struct Object {
    /// None if the Hub has the file.
    actions: Option<Actions>,
    error: Option<ObjectError>,
}

#[derive(Deserialize)]
struct ObjectError {
    code: u16,
    message: String,
}

#[derive(Deserialize)]
struct Actions {
    upload: Action,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    /// For an upload in parts: `chunk_size`, and each part's address under its number.
    #[serde(default)]
    header: HashMap<String, Value>,
}

impl LfsUpload<'_> {
    /// Sends nothing if the Hub has the file, as it has after an earlier push that was cut later on.
    pub(super) fn send(&self, source: &mut dyn Source) -> Result<(), Failure> {
        // Signed addresses expire, so each file asks for its own when its turn comes.
        if let Some(actions) = self.retry(|| self.actions())? {
            if actions.upload.header.contains_key("chunk_size") {
                self.send_in_parts(&actions.upload, source).map_err(from_storage)?;
            } else {
                let mut progress = Progress::start(Direction::Upload, self.path, Some(self.size), 0);
                let url = self.resolve(&actions.upload.href)?;
                self.put(&url, source, 0, self.size, &mut progress).map_err(from_storage)?;
            }
            if let Some(verify) = &actions.verify {
                let url = self.resolve(&verify.href)?;
                let body = json!({ "oid": self.oid, "size": self.size });
                self.retry(|| self.post(&url, Credential::User, &body))?;
            }
        }
        self.record.remove();
        Ok(())
    }

    fn actions(&self) -> Result<Option<Actions>, Failure> {
        let body = json!({
            "operation": "upload",
            "transfers": ["basic", "multipart"],
            "objects": [{ "oid": self.oid, "size": self.size }],
            "hash_algo": "sha256",
            "ref": { "name": "main" },
        });
        let Batch { objects: [object] } = read_json(&mut self.post(&self.batch_url(), Credential::User, &body)?)?;
        match object.error {
            Some(ObjectError { code, message }) => {
                Err(Failure::Rejected { status: code, reason: format!("{}: {message}", self.path) })
            }
            None => Ok(object.actions),
        }
    }

    /// Goes on with an earlier process's upload if the storage still has it, and otherwise begins `action`.
    fn send_in_parts(&self, action: &Action, source: &mut dyn Source) -> Result<(), Failure> {
        if let Some(earlier) = self.record.read()
            && self.is_made_of(&earlier)
        {
            if earlier.etags.len() >= earlier.urls.len() {
                // Parts that cannot be joined at a second try must not stand in the way of a third.
                self.record.remove();
            }
            match self.finish(earlier, source) {
                Err(Failure::Rejected { reason, .. }) => {
                    note(format_args!("An earlier upload of {} has expired ({reason}); starting again", self.path));
                    self.record.remove();
                }
                outcome => return outcome,
            }
        }
        let part_size = match &action.header["chunk_size"] {
            Value::String(digits) => digits.parse().ok(),
            other => other.as_u64(),
        };
        let urls = action.header.iter().filter_map(|(key, url)| Some((key.parse().ok()?, url.as_str()?.to_owned())));
        let upload = Multipart {
            part_size: part_size.unwrap_or(0),
            urls: urls.collect(),
            completion_url: action.href.clone(),
            etags: Vec::new(),
        };
        if !self.is_made_of(&upload) {
            return Err(Failure::Permanent(format!("the parts that it asked for do not make up {}", self.path)));
        }
        self.finish(upload, source)
    }

    fn is_made_of(&self, upload: &Multipart) -> bool {
        upload.part_size > 0 && upload.urls.len() as u64 == self.size.div_ceil(upload.part_size)
    }

    /// Sends the parts that have not arrived, and has them joined. A cut costs only the part that it falls in.
    fn finish(&self, mut upload: Multipart, source: &mut dyn Source) -> Result<(), Failure> {
        let arrived = upload.etags.len();
        let done = upload.part_size.saturating_mul(arrived as u64).min(self.size);
        let mut progress = Progress::start(Direction::Upload, self.path, Some(self.size), done);
        for (index, url) in upload.urls.values().enumerate().skip(arrived) {
            let start = index as u64 * upload.part_size;
            let length = upload.part_size.min(self.size - start);
            let response = self.put(&self.resolve(url)?, source, start, length, &mut progress)?;
            let etag =
                text(&response, "etag").ok_or_else(|| Failure::Permanent("it sent no etag for a part".into()))?;
            upload.etags.push(etag.to_owned());
            self.record.write(&upload);
        }
        let parts = (1..).zip(&upload.etags).map(|(number, etag)| json!({ "partNumber": number, "etag": etag }));
        let body = json!({ "oid": self.oid, "parts": parts.collect::<Value>() });
        let url = self.resolve(&upload.completion_url)?;
        match self.retry(|| self.post(&url, Credential::Signed, &body)) {
            // The storage joins the parts only once, and the answer to that may have been lost.
            Err(Failure::Rejected { .. }) if matches!(self.actions(), Ok(None)) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    fn put(
        &self,
        url: &str,
        source: &mut dyn Source,
        start: u64,
        length: u64,
        progress: &mut Progress,
    ) -> Result<Response<Body>, Failure> {
        let mut backoff = Backoff::sending(RETRIES);
        loop {
            source.seek(SeekFrom::Start(start)).map_err(disk)?;
            let mut part = Part { source, position: start, end: start + length, progress };
            let request = Request::put(url).header(header::CONTENT_LENGTH, length);
            match self.client.write(request, Credential::Signed, SendBody::from_reader(&mut part)) {
                Ok(response) => return Ok(response),
                Err(failure) => backoff.wait(failure, self.path, |line| progress.note(line))?,
            }
        }
    }

    fn post(&self, url: &str, credential: Credential<'_>, body: &Value) -> Result<Response<Body>, Failure> {
        let request = Request::post(url).header(header::ACCEPT, MEDIA_TYPE).header(header::CONTENT_TYPE, MEDIA_TYPE);
        self.client.write(request, credential, body.to_string())
    }

    fn retry<T>(&self, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        Backoff::sending(RETRIES).run(self.path, attempt)
    }

    fn batch_url(&self) -> String {
        self.client.url(&format!("{}.git/info/lfs/objects/batch", self.id))
    }

    fn resolve(&self, href: &str) -> Result<String, Failure> {
        self.client.resolve(&self.batch_url(), href)
    }
}

/// The storage never sees the token, so its refusal is not the user's fault.
fn from_storage(failure: Failure) -> Failure {
    match failure {
        Failure::Rejected { reason, .. } => Failure::Permanent(format!("{reason} from its storage")),
        other => other,
    }
}

/// A stretch of a file, which reports how far it has been read.
struct Part<'a> {
    source: &'a mut dyn Source,
    position: u64,
    end: u64,
    progress: &'a mut Progress,
}

impl Read for Part<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.end - self.position).min(buffer.len() as u64) as usize;
        // A file that has shrunk is an error here, where the server would otherwise wait for the rest.
        self.source.read_exact(&mut buffer[..wanted])?;
        self.position += wanted as u64;
        self.progress.update(self.position);
        Ok(wanted)
    }
}
