//! One commit. Large files go to storage first, so that the repository changes all at once or not at all.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use hasten_terminal::note;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{Request, header};

use super::lfs::LfsUpload;
use super::unfinished::Record;
use super::{Destination, RETRIES, Visibility, post_json};
use crate::client::Credential;
use crate::response::read_json;
use crate::retry::{Backoff, Failure};
use crate::tree::Tree;
use crate::{Error, hashes, names};

/// From a file's start, the Hub tells whether it is text.
const SAMPLE_BYTES: u64 = 512;
const FILES_A_REQUEST: usize = 256;

/// What to push to `main`.
pub struct Commit<'a> {
    /// The commit's message.
    pub summary: &'a str,
    /// The files, by their paths in the repository.
    pub files: &'a BTreeMap<String, Contents>,
    /// Whether a file of the repository that is not among `files` is to be removed.
    pub is_stale: fn(&str) -> bool,
}

/// Where a file's bytes come from.
pub enum Contents {
    /// A file on this machine.
    File(PathBuf),
    /// These bytes.
    Bytes(Vec<u8>),
}

pub(super) trait Source: Read + Seek {}
impl<T: Read + Seek> Source for T {}

/// It stays open, so that what is sent is what was hashed even if the path is replaced meanwhile.
struct OpenFile<'a> {
    path: &'a str,
    source: Box<dyn Source + 'a>,
    size: u64,
    /// Its SHA-256, once it is in large-file storage.
    lfs_oid: Option<String>,
}

/// How the Hub wants a file.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct UploadMode {
    path: String,
    #[serde(rename = "uploadMode")]
    mode: String,
    #[serde(default)]
    should_ignore: bool,
}

impl Destination {
    /// Gives the commit that `main` then points to. If the repository holds all this already, no commit is made.
    pub fn push(&self, commit: &Commit<'_>) -> crate::Result<String> {
        let mut files = Vec::new();
        for (path, contents) in commit.files {
            names::check_file(path)?;
            files.push(OpenFile::new(path, contents).map_err(Error::Disk)?);
        }
        self.store_large_files(&mut files).map_err(|failure| self.explain(failure))?;
        // Each attempt looks at the repository afresh, since one whose answer was lost may have succeeded.
        let label = format!("the commit to {}", self.id());
        let attempt = || self.attempt_commit(commit, &mut files);
        Backoff::sending(RETRIES).run(&label, attempt).map_err(|failure| self.explain(failure))
    }

    /// Whether the repository has a file of this path now.
    pub fn has_file(&self, path: &str) -> crate::Result<bool> {
        let list = || Tree::fetch(&self.client, &self.repo, &self.info()?.sha);
        let tree = Backoff::new(RETRIES).run(self.id(), list).map_err(|failure| self.explain(failure))?;
        Ok(tree.files.contains_key(path))
    }

    fn store_large_files(&self, files: &mut [OpenFile<'_>]) -> Result<(), Failure> {
        let mut modes = Vec::new();
        for batch in files.chunks_mut(FILES_A_REQUEST) {
            modes.extend(self.upload_modes(batch)?);
        }
        if let Some(ignored) = modes.iter().find(|mode| mode.should_ignore) {
            let message = format!("the .gitignore of {} excludes {}. Remove that rule", self.id(), ignored.path);
            return Err(Failure::Local(Error::Invalid(message)));
        }
        for file in files {
            let Some(mode) = modes.iter().find(|mode| mode.path == file.path) else {
                return Err(Failure::Permanent(format!("it did not say how to send {}", file.path)));
            };
            // The storage takes no empty file.
            if mode.mode == "lfs" && file.size > 0 {
                let oid = hashes::sha256(&mut file.source).map_err(disk)?;
                let record = Record::new(self.uploads.as_deref(), &self.url(), &oid);
                let upload = LfsUpload {
                    client: &self.client,
                    id: self.id(),
                    path: file.path,
                    oid: &oid,
                    size: file.size,
                    record,
                };
                upload.send(&mut *file.source)?;
                file.lfs_oid = Some(oid);
            }
        }
        Ok(())
    }

    fn upload_modes(&self, files: &mut [OpenFile<'_>]) -> Result<Vec<UploadMode>, Failure> {
        #[derive(Deserialize)]
        struct Answer {
            files: Vec<UploadMode>,
        }
        let mut described = Vec::new();
        for file in files {
            described.push(json!({ "path": file.path, "size": file.size, "sample": file.base64(SAMPLE_BYTES)? }));
        }
        let url = self.api_url("/preupload/main");
        let body = json!({ "files": described });
        let ask = || read_json::<Answer>(&mut post_json(&self.client, &url, &body)?);
        Ok(Backoff::sending(RETRIES).run("the list of files", ask)?.files)
    }

    fn attempt_commit(&self, commit: &Commit<'_>, files: &mut [OpenFile<'_>]) -> Result<String, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Answer {
            commit_oid: String,
        }
        let info = self.info()?;
        if self.visibility == Visibility::Private && !info.private {
            let message = format!("{} has been made public meanwhile, so nothing was committed", self.id());
            return Err(Failure::Local(Error::Invalid(message)));
        }
        let tree = Tree::fetch(&self.client, &self.repo, &info.sha)?;
        let mut operations = Vec::new();
        for file in files {
            if !file.is_in(&tree)? {
                operations.push(file.operation()?);
            }
        }
        let is_stale = |path: &&str| (commit.is_stale)(path) && !commit.files.contains_key(*path);
        let stale: Vec<_> = tree.files.keys().map(String::as_str).filter(is_stale).collect();
        operations.extend(stale.iter().map(|path| json!({ "key": "deletedFile", "value": { "path": path } })));
        if operations.is_empty() {
            note(format_args!("{} holds these files already", self.id()));
            return Ok(info.sha);
        }

        let head = json!({ "summary": commit.summary, "description": "", "parentCommit": info.sha });
        operations.insert(0, json!({ "key": "header", "value": head }));
        let lines: Vec<_> = operations.iter().map(|operation| format!("{operation}\n")).collect();
        let request = Request::post(self.api_url("/commit/main")).header(header::CONTENT_TYPE, "application/x-ndjson");
        let answer: Answer = match self.client.write(request, Credential::User, lines.concat()) {
            // Another commit came first, and may have brought files that are stale.
            Err(Failure::Rejected { status: 409 | 412, reason }) => return Err(Failure::transient(reason)),
            response => read_json(&mut response?)?,
        };
        if !stale.is_empty() {
            note(format_args!("Removed the earlier model's {}. Commit {} still has all.", stale.join(", "), info.sha));
        }
        Ok(answer.commit_oid)
    }
}

impl<'a> OpenFile<'a> {
    fn new(path: &'a str, contents: &'a Contents) -> io::Result<Self> {
        let mut source: Box<dyn Source> = match contents {
            Contents::File(file) => Box::new(fs_err::File::open(file)?),
            Contents::Bytes(bytes) => Box::new(Cursor::new(bytes)),
        };
        Ok(Self { path, size: source.seek(SeekFrom::End(0))?, source, lfs_oid: None })
    }

    /// Its first `count` bytes.
    fn base64(&mut self, count: u64) -> Result<String, Failure> {
        let mut bytes = Vec::new();
        self.source.rewind().map_err(disk)?;
        self.source.by_ref().take(count).read_to_end(&mut bytes).map_err(disk)?;
        Ok(BASE64_STANDARD.encode(bytes))
    }

    fn is_in(&mut self, tree: &Tree) -> Result<bool, Failure> {
        let Some(listed) = tree.files.get(self.path) else { return Ok(false) };
        match &self.lfs_oid {
            Some(oid) => Ok(oid == listed.etag()),
            None => hashes::is_git_hash(listed.etag(), &mut self.source).map_err(disk),
        }
    }

    fn operation(&mut self) -> Result<Value, Failure> {
        if let Some(oid) = &self.lfs_oid {
            let value = json!({ "path": self.path, "algo": "sha256", "oid": oid, "size": self.size });
            return Ok(json!({ "key": "lfsFile", "value": value }));
        }
        let value = json!({ "path": self.path, "encoding": "base64", "content": self.base64(self.size)? });
        Ok(json!({ "key": "file", "value": value }))
    }
}

pub(super) fn disk(error: io::Error) -> Failure {
    Failure::Local(Error::Disk(error))
}
