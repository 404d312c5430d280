//! The list of a commit's files: from the Hub page by page, or from the cache.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::client::{Blob, Client};
use crate::repo_id::RepoId;
use crate::retry::{Backoff, Failure};
use crate::{atomic, names};

const RETRIES: u32 = 3;
/// The version of `trees/COMMIT.json`, which `huggingface_hub` reads and writes too.
const FORMAT_VERSION: u32 = 1;
/// The Hub lists 1,000 entries a page, and asks for fewer than 100,000 files in a repository.
const MOST_PAGES: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub(crate) struct Tree {
    format_version: u32,
    pub(crate) files: BTreeMap<String, TreeFile>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TreeFile {
    pub(crate) size: u64,
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

/// A file or a folder, as the Hub lists it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Tree {
    /// `None` if the file is absent or cannot be used, for the Hub can list the commit again.
    pub(crate) fn read(path: &Path) -> Option<Self> {
        let tree: Self = serde_json::from_slice(&fs_err::read(path).ok()?).ok()?;
        let is_usable =
            tree.format_version == FORMAT_VERSION && tree.files.keys().all(|file| names::is_safe_path(file));
        is_usable.then_some(tree)
    }

    pub(crate) fn fetch(client: &Client, repo: &RepoId, commit: &str) -> Result<Self, Failure> {
        let label = format!("the list of the files of {repo}");
        let mut files = BTreeMap::new();
        let mut seen = HashSet::new();
        let mut next = Some(client.url(&format!("{}/tree/{commit}?recursive=true", repo.api())));
        while let Some(url) = next {
            if !seen.insert(url.clone()) || seen.len() > MOST_PAGES {
                return Err(Failure::Permanent("its pages do not end".into()));
            }
            let page = Backoff::new(RETRIES).run(&label, || client.get_json::<Vec<Entry>>(&url))?;
            for entry in page.value.into_iter().filter(|entry| entry.r#type == "file") {
                if !names::is_safe_path(&entry.path) {
                    return Err(Failure::Permanent(format!("it lists {:?}, which is not a safe path", entry.path)));
                }
                let file = TreeFile {
                    size: entry.size,
                    blob_id: entry.oid,
                    lfs_size: entry.lfs.as_ref().map(|lfs| lfs.size),
                    lfs_sha256: entry.lfs.map(|lfs| lfs.oid),
                    xet_hash: entry.xet_hash,
                };
                files.insert(entry.path, file);
            }
            next = page.next;
        }
        Ok(Self { format_version: FORMAT_VERSION, files })
    }

    pub(crate) fn store(&self, path: &Path) {
        // The Hub masks the hashes of a gated repository, and such a listing would mislead its other readers.
        let is_masked = self.files.values().any(|file| !names::is_etag(file.etag()));
        if !is_masked && let Ok(json) = serde_json::to_vec(self) {
            // A read-only cache can do without it.
            let _ = atomic::write(path, &json);
        }
    }
}

impl TreeFile {
    /// `None` if the listing does not tell its name in the cache.
    pub(crate) fn blob(&self) -> Option<Blob> {
        names::is_etag(self.etag()).then(|| Blob { etag: self.etag().to_owned(), size: Some(self.size), xet: None })
    }

    /// The SHA-256 of a large file, and git's hash of any other.
    pub(crate) fn etag(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}
