//! The routes that create a repository, store large files by Git LFS, and commit.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::http::{Reply, Request};
use super::reading::{Answer, Place, is_user};
use super::{Files, State, WRITE_TOKEN, git_oid, is_lfs, sha256};

/// A larger file is asked for in parts.
const PART_BYTES: u64 = 40_000;

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn no_such_upload() -> Reply {
    Reply::error(404, "No such upload")
}

fn check_may_write(owner: &str, request: &Request) -> Result<(), Reply> {
    if !is_user(request) {
        return Err(Reply::error(401, "Invalid credentials in Authorization header"));
    }
    if !request.bears(WRITE_TOKEN) || !["user", "org"].contains(&owner) {
        return Err(Reply::error(403, &format!("You don't have the rights to write under the namespace {owner}")));
    }
    Ok(())
}

impl State {
    pub(super) fn write(&mut self, segments: &[&str], request: &Request) -> Answer {
        self.puts += usize::from(request.method == "PUT");
        match *segments {
            ["api", "repos", "create"] => self.create(request),
            ["api", "validate-yaml"] => Ok(Reply::json(200, &json!({"errors": [], "warnings": []}))),
            ["api", "complete_multipart", upload] => self.complete(upload, &request.json()),
            ["api", kind, owner, name, "preupload", revision] => {
                self.preupload(&Place::new(kind, owner, name, revision, &[]), request)
            }
            ["api", kind, owner, name, "commit", revision] => {
                self.commit(&Place::new(kind, owner, name, revision, &[]), request)
            }
            [ref page @ .., owner, name, "info", "lfs", "objects", route] => {
                let kind = page.first().unwrap_or(&"models");
                let place = Place::new(kind, owner, name.strip_suffix(".git").unwrap(), "main", &[]);
                self.open_to_write(&place, request)?;
                if route == "batch" { Ok(self.batch(&place, &request.json())) } else { self.verify(&request.json()) }
            }
            // As S3 does, it takes a signed address and a token for two ways to log in.
            ["storage", ..] if request.authorization.is_some() => Err(Reply::new(400)),
            ["storage", oid] => self.store(oid, request.body.clone()),
            ["storage", _, upload, _] => {
                let etag = format!("\"{}\"", git_oid(&request.body));
                self.uploads.get_mut(upload).ok_or_else(no_such_upload)?.insert(etag.clone(), request.body.clone());
                Ok(Reply::new(200).with("etag", etag))
            }
            _ => Err(Reply::new(404)),
        }
    }

    pub(super) fn open_to_write(&self, place: &Place<'_>, request: &Request) -> Result<(&String, &Files), Reply> {
        let (_, commit, files) = self.open(place, request)?;
        check_may_write(place.page().rsplit('/').nth(1).unwrap(), request)?;
        Ok((commit, files))
    }

    fn create(&mut self, request: &Request) -> Answer {
        let body = request.json();
        let owner = body["organization"].as_str().unwrap_or("user");
        check_may_write(owner, request)?;
        let kind = if body["type"] == "dataset" { "datasets" } else { "models" };
        let page = Place::new(kind, owner, text(&body["name"]), "main", &[]).page();
        let url = format!("{}/{page}", self.endpoint);
        if self.repos.contains_key(&page) {
            return Err(Reply::json(409, &json!({"error": "You already created this repo", "url": url})));
        }
        let repo = self.repo(&page);
        repo.is_private = body["visibility"] == "private";
        repo.commit("main", [(".gitattributes".into(), b"*.safetensors filter=lfs\n".into())].into());
        Ok(Reply::json(200, &json!({"url": url})))
    }

    fn preupload(&self, place: &Place<'_>, request: &Request) -> Answer {
        let (_, files) = self.open_to_write(place, request)?;
        let ignored = files.get(".gitignore").map_or("", |rules| str::from_utf8(rules).unwrap());
        let mut modes = Vec::new();
        for file in request.json()["files"].as_array().unwrap() {
            let path = text(&file["path"]);
            let sample = BASE64_STANDARD.decode(text(&file["sample"])).unwrap();
            assert_eq!(sample.len() as u64, file["size"].as_u64().unwrap().min(512));
            modes.push(json!({
                "path": path,
                "uploadMode": if is_lfs(path) { "lfs" } else { "regular" },
                "shouldIgnore": ignored.lines().any(|rule| rule == path),
                "oid": files.get(path).map(|bytes| if is_lfs(path) { sha256(bytes) } else { git_oid(bytes) }),
            }));
        }
        Ok(Reply::json(200, &json!({"files": modes})))
    }

    fn batch(&mut self, place: &Place<'_>, body: &Value) -> Reply {
        let takes_parts = body["transfers"].as_array().unwrap().contains(&json!("multipart"));
        let mut objects = body["objects"].as_array().unwrap().clone();
        for object in &mut objects {
            let oid = text(&object["oid"]).to_owned();
            let size = object["size"].as_u64().unwrap();
            if self.storage.contains_key(&oid) {
                continue;
            }
            if self.quota.is_some_and(|quota| size > quota) {
                object["error"] = json!({"code": 422, "message": "The storage limit is reached"});
                continue;
            }
            let mut upload = json!({"href": format!("{}/storage/{oid}", self.cdn)});
            if takes_parts && size > PART_BYTES {
                self.uploads_begun += 1;
                let id = self.uploads_begun.to_string();
                self.uploads.insert(id.clone(), HashMap::new());
                upload["href"] = format!("{}/api/complete_multipart/{id}", self.endpoint).into();
                upload["header"]["chunk_size"] = PART_BYTES.to_string().into();
                for part in 1..=size.div_ceil(PART_BYTES) {
                    upload["header"][format!("{part:05}")] = format!("{}/storage/{oid}/{id}/{part}", self.cdn).into();
                }
            }
            let verify = format!("{}/{}.git/info/lfs/objects/verify", self.endpoint, place.page());
            object["actions"] = json!({"upload": upload, "verify": {"href": verify}});
        }
        Reply::json(200, &json!({"transfer": "basic", "objects": objects}))
    }

    fn complete(&mut self, upload: &str, body: &Value) -> Answer {
        let parts = self.uploads.remove(upload).ok_or_else(no_such_upload)?;
        let mut bytes = Vec::new();
        for (number, part) in (1..).zip(body["parts"].as_array().unwrap()) {
            assert_eq!(part["partNumber"], number);
            bytes.extend(&parts[text(&part["etag"])]);
        }
        self.store(text(&body["oid"]), bytes)
    }

    fn store(&mut self, oid: &str, bytes: Vec<u8>) -> Answer {
        if sha256(&bytes) != oid {
            return Err(Reply::error(400, "The checksum does not match"));
        }
        self.storage.insert(oid.to_owned(), bytes);
        Ok(Reply::json(200, &json!({})))
    }

    fn stored(&self, object: &Value) -> Result<&Vec<u8>, Reply> {
        let bytes = self.storage.get(text(&object["oid"])).filter(|bytes| object["size"] == bytes.len());
        bytes.ok_or_else(|| Reply::error(400, "An LFS pointer points to a file that does not exist"))
    }

    fn verify(&self, object: &Value) -> Answer {
        self.stored(object).map(|_| Reply::json(200, &json!({})))
    }

    fn commit(&mut self, place: &Place<'_>, request: &Request) -> Answer {
        let (parent, files) = self.open_to_write(place, request)?;
        let mut files = files.clone();
        assert_eq!(request.headers["content-type"], "application/x-ndjson");
        for line in str::from_utf8(&request.body).unwrap().lines() {
            let operation: Value = serde_json::from_str(line).unwrap();
            let value = &operation["value"];
            let path = value["path"].as_str().unwrap_or_default().to_owned();
            match text(&operation["key"]) {
                "header" if value["parentCommit"].as_str().is_some_and(|named| named != parent) => {
                    return Err(Reply::error(412, "A commit has happened since"));
                }
                "header" => assert!(!text(&value["summary"]).is_empty()),
                "file" if !is_lfs(&path) => {
                    files.insert(path, BASE64_STANDARD.decode(text(&value["content"])).unwrap());
                }
                "lfsFile" => {
                    files.insert(path, self.stored(value)?.clone());
                }
                "deletedFile" if files.remove(&path).is_some() => {}
                _ => return Err(Reply::error(400, &format!("Cannot do this to {path}"))),
            }
        }
        let commit = self.repo(&place.page()).commit(place.revision, files);
        let url = format!("{}/{}/commit/{commit}", self.endpoint, place.page());
        Ok(Reply::json(200, &json!({"commitOid": commit, "commitUrl": url})))
    }
}
