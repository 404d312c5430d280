//! A record of an upload in parts, from which a later process goes on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::atomic;

/// The Hub does not tell which parts it has, and each request to it begins a new upload.
#[derive(Deserialize, Serialize)]
pub(super) struct Multipart {
    pub(super) part_size: u64,
    /// The signed address of each part, by its number.
    pub(super) urls: BTreeMap<u64, String>,
    /// Where the parts are joined.
    pub(super) completion_url: String,
    /// Those of the parts that have arrived, in order.
    pub(super) etags: Vec<String>,
}

/// Where one upload is recorded. The record only saves time, so a disk that cannot take it is no error.
pub(super) struct Record(Option<PathBuf>);

impl Record {
    /// `repo_url` tells repositories and endpoints apart, and `oid` files.
    pub(super) fn new(folder: Option<&Path>, repo_url: &str, oid: &str) -> Self {
        let name = format!("{:x}.json", Sha256::digest(format!("{repo_url} {oid}")));
        Self(folder.map(|folder| folder.join(name)))
    }

    pub(super) fn read(&self) -> Option<Multipart> {
        serde_json::from_slice(&fs_err::read(self.0.as_ref()?).ok()?).ok()
    }

    pub(super) fn write(&self, upload: &Multipart) {
        if let Some(path) = &self.0
            && let Ok(json) = serde_json::to_vec(upload)
        {
            // Whoever has the addresses can write to the upload.
            let _ = atomic::write_private(path, &json);
        }
    }

    pub(super) fn remove(&self) {
        if let Some(path) = &self.0 {
            let _ = fs_err::remove_file(path);
        }
    }
}
