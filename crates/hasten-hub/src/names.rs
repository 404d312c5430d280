//! Checks on every name that becomes part of a path, whether a user or a server chose it.

use std::path::Path;

use crate::{Error, Result};

/// Whether `name` has the form `name` or `owner/name`.
pub(crate) fn is_repo_id(name: &str) -> bool {
    // `--` stands for the slash in the cache, so allowing it would let two repositories share a folder.
    name.split('/').count() <= 2 && name.split('/').all(is_word) && !name.contains("--") && !name.contains("..")
}

/// Whether `name` can only have been meant as a path.
pub(crate) fn looks_like_path(name: &str) -> bool {
    name.starts_with(['.', '/', '~']) || name.ends_with('/') || name.matches('/').count() > 1
}

/// Whether the name of a model stands for a path on this machine, and not for a repository on the Hub.
pub fn is_local_path(name: &str) -> bool {
    let (id, _) = split_revision(name);
    Path::new(name).is_dir() || looks_like_path(id)
}

/// The two parts of `owner/name@revision`.
pub(crate) fn split_revision(name: &str) -> (&str, Option<&str>) {
    name.split_once('@').map_or((name, None), |(id, revision)| (id, Some(revision)))
}

/// Whether `text` can name a branch, a tag or a commit, by git's rules.
pub(crate) fn is_revision(text: &str) -> bool {
    let is_forbidden = |character: char| character.is_control() || " ~^:?*[\\".contains(character);
    text.len() <= 255
        && !text.contains(is_forbidden)
        && !text.contains("..")
        && text.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

/// A repository hashes with SHA-1 or with SHA-256.
pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40) || is_sha256(text)
}

pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

/// Whether `text` is safe as the name of a blob.
pub(crate) fn is_etag(text: &str) -> bool {
    is_word(text)
}

/// Refuses a file name that could lead out of the repository's folder.
pub(crate) fn check_file(file: &str) -> Result<()> {
    if !is_safe_path(file) {
        return Err(Error::Invalid(format!(
            "{file:?} cannot be a file of a model or a dataset: the name must be a relative path without `.` or `..`"
        )));
    }
    Ok(())
}

pub(crate) fn is_safe_path(file: &str) -> bool {
    !file.contains(['\\', '\0']) && !file.split('/').any(|part| matches!(part, "" | "." | ".."))
}

fn is_word(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
