//! The routes that read a repository: its commit, its listing and its files.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::http::{Reply, Request};
use super::{Fault, Files, READ_TOKEN, Repo, State, WRITE_TOKEN, git_oid, is_lfs, sha256};

/// Small, so that nearly every listing has several pages.
const ENTRIES_A_PAGE: usize = 3;

/// An error is a reply too.
pub(super) type Answer = Result<Reply, Reply>;

/// Where a request leads.
pub(super) struct Place<'a> {
    /// `models` or `datasets`.
    kind: &'a str,
    id: String,
    pub(super) revision: &'a str,
    path: String,
}

impl<'a> Place<'a> {
    pub(super) fn new(kind: &'a str, owner: &str, name: &str, revision: &'a str, path: &[&str]) -> Self {
        Self { kind, id: format!("{owner}/{name}"), revision, path: path.join("/") }
    }

    pub(super) fn page(&self) -> String {
        if self.kind == "models" { self.id.clone() } else { format!("{}/{}", self.kind, self.id) }
    }
}

impl State {
    pub(super) fn read(&mut self, segments: &[&str], request: &Request) -> Answer {
        match *segments {
            ["api", "resolve-cache", kind, owner, name, commit, ref path @ ..] => {
                Ok(self.contents(&Place::new(kind, owner, name, commit, path), request))
            }
            ["api", "whoami-v2"] if is_user(request) => Ok(Reply::json(200, &json!({"type": "user", "name": "user"}))),
            ["api", kind, owner, name, "auth-check", "write"] => {
                self.open_to_write(&Place::new(kind, owner, name, "main", &[]), request).map(|_| Reply::new(200))
            }
            ["api", kind, owner, name, "xet-read-token", revision] => {
                self.open(&Place::new(kind, owner, name, revision, &[]), request).map(|_| self.xet_token())
            }
            ["api", kind, owner, name, "xet-write-token", revision] => {
                self.open_to_write(&Place::new(kind, owner, name, revision, &[]), request).map(|_| self.xet_token())
            }
            ["api", kind, owner, name] => self.info(&Place::new(kind, owner, name, "main", &[]), request),
            ["api", kind, owner, name, "revision", revision] => {
                self.info(&Place::new(kind, owner, name, revision, &[]), request)
            }
            ["api", kind, owner, name, "tree", revision, ref path @ ..] => {
                self.tree(&Place::new(kind, owner, name, revision, path), request)
            }
            ["datasets", owner, name, "resolve", revision, ref path @ ..] => {
                self.resolve(&Place::new("datasets", owner, name, revision, path), request)
            }
            [owner, name, "resolve", revision, ref path @ ..] => {
                self.resolve(&Place::new("models", owner, name, revision, path), request)
            }
            _ => Err(self.no_repo()),
        }
    }

    fn no_repo(&self) -> Reply {
        if self.mirror { Reply::new(403) } else { Reply::new(401).with("x-error-code", "RepoNotFound") }
    }

    fn not_found(&self, code: &str) -> Reply {
        if self.mirror { Reply::new(404) } else { Reply::new(404).with("x-error-code", code) }
    }

    pub(super) fn open(&self, place: &Place<'_>, request: &Request) -> Result<(&Repo, &String, &Files), Reply> {
        let repo = self.repos.get(&place.page()).ok_or_else(|| self.no_repo())?;
        if repo.is_private && !is_user(request) {
            return Err(self.no_repo());
        }
        if self.token.is_some_and(|token| !request.bears(token)) {
            let status = if request.authorization.is_some() { 403 } else { 401 };
            return Err(Reply::new(status).with("x-error-code", "GatedRepo"));
        }
        let (commit, files) = repo.at(place.revision).ok_or_else(|| self.not_found("RevisionNotFound"))?;
        Ok((repo, commit, files))
    }

    fn info(&self, place: &Place<'_>, request: &Request) -> Answer {
        let (repo, commit, files) = self.open(place, request)?;
        let siblings: Vec<_> = files.keys().map(|file| json!({"rfilename": file})).collect();
        Ok(Reply::json(200, &json!({"id": place.id, "sha": commit, "private": repo.is_private, "siblings": siblings})))
    }

    fn tree(&self, place: &Place<'_>, request: &Request) -> Answer {
        let (_, _, files) = self.open(place, request)?;
        let recursive = request.parameter("recursive").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let prefix = if place.path.is_empty() { String::new() } else { format!("{}/", place.path) };
        let mut entries = self.entries(files);
        entries.retain(|entry| {
            let below = entry["path"].as_str().unwrap().strip_prefix(&prefix);
            below.is_some_and(|below| recursive || !below.contains('/'))
        });
        if entries.is_empty() && !prefix.is_empty() {
            return Err(self.not_found("EntryNotFound"));
        }
        let start = request.parameter("cursor").map_or(0, |cursor| cursor.parse().unwrap());
        let end = entries.len().min(start + ENTRIES_A_PAGE);
        let reply = Reply::json(200, &json!(entries[start..end]));
        if end == entries.len() {
            return Ok(reply);
        }
        let next = format!("{}{}?recursive={recursive}&cursor={end}", self.pages_at, request.path);
        Ok(reply.with("link", format!("<{next}>; rel=\"next\"")))
    }

    /// Every folder, and then every file.
    fn entries(&self, files: &Files) -> Vec<Value> {
        let folders: BTreeSet<_> =
            files.keys().flat_map(|file| file.match_indices('/').map(|(end, _)| &file[..end])).collect();
        let mut entries = Vec::new();
        for path in folders {
            entries.push(json!({"type": "directory", "path": path, "oid": git_oid(path.as_bytes()), "size": 0}));
        }
        for (path, bytes) in files {
            let mut entry = json!({"type": "file", "path": path, "oid": git_oid(bytes), "size": bytes.len()});
            if is_lfs(path) {
                let size = self.lfs_size.unwrap_or(bytes.len() as u64);
                entry["size"] = size.into();
                entry["lfs"] = json!({"oid": sha256(bytes), "size": size, "pointerSize": 130});
                entry["xetHash"] = json!(self.xet.hash_of(bytes));
            }
            entries.push(entry);
        }
        entries
    }

    fn resolve(&mut self, place: &Place<'_>, request: &Request) -> Answer {
        let (_, commit, files) = self.open(place, request)?;
        let commit = commit.clone();
        let escaped_file = request.path.split_once("/resolve/").unwrap().1.split_once('/').unwrap().1;
        let location = format!("/api/resolve-cache/{}/{}/{commit}/{escaped_file}", place.kind, place.id);
        let reply = match files.get(&place.path) {
            None if self.mirror => return Err(Reply::new(404)),
            None => self.not_found("EntryNotFound"),
            Some(_) if self.mirror => self.contents(place, request),
            Some(bytes) if is_lfs(&place.path) => Reply::new(302)
                .with("location", format!("{}{location}", self.cdn))
                .with("x-linked-etag", format!("\"{}\"", sha256(bytes)))
                .with("x-linked-size", self.lfs_size.unwrap_or(bytes.len() as u64)),
            Some(_) => Reply::new(307).with("location", location),
        };
        let reply = reply.with("x-repo-commit", &commit);
        let (_, _, files) = self.open(place, request)?;
        let Some(hash) = files.get(&place.path).and_then(|bytes| self.xet.hash_of(bytes)) else { return Ok(reply) };
        let token_url = format!("{}/api/{}/{}/xet-read-token/{commit}", self.endpoint, place.kind, place.id);
        Ok(reply.with("x-xet-hash", hash).with("link", format!("<{token_url}>; rel=\"xet-auth\"")))
    }

    fn contents(&mut self, place: &Place<'_>, request: &Request) -> Reply {
        let Some((commit, files)) = self.repos[&place.page()].at(place.revision) else { return Reply::new(404) };
        let bytes = &files[&place.path];
        let fault = if request.is_get() { self.faults.pop_front() } else { None };
        let reply =
            part_of(bytes, request, fault).with("etag", format!("W/\"{}\"", self.etag.unwrap_or(&git_oid(bytes))));
        if request.to_cdn || self.mirror { reply } else { reply.with("x-repo-commit", commit) }
    }
}

pub(super) fn is_user(request: &Request) -> bool {
    request.bears(READ_TOKEN) || request.bears(WRITE_TOKEN)
}

/// The bytes that a request asks for.
pub(super) fn part_of(bytes: &[u8], request: &Request, fault: Option<Fault>) -> Reply {
    let mut reply = match (fault, request.range()) {
        (Some(Fault::Status(status)), _) => return Reply::new(status).with("retry-after", "0"),
        (Some(Fault::IgnoreRange), _) | (_, None) => Reply::ok(bytes.to_vec()),
        (_, Some((first, last))) => {
            let last = last.unwrap_or(usize::MAX).min(bytes.len() - 1);
            let mut reply = Reply::new(206).with("content-range", format!("bytes {first}-{last}/{}", bytes.len()));
            reply.body = bytes[first..=last].to_vec();
            reply
        }
    };
    reply.fault = fault;
    reply
}
