//! The crate through its public API, against folders and a mock Hub on a loopback port.

mod caching;
mod chat;
mod datasets;
mod downloads;
mod folders;
mod formats;
mod languages;
mod mock;
mod pushing;
mod revisions;
mod tokenizers;
mod tokens;
mod xet;

use std::path::Path;

use hasten_hub::{Hub, ModelFiles, Result};
use tempfile::TempDir;

use crate::mock::{ID, Mock};

/// A hub that sees only `variables`. A later entry wins.
fn try_hub(variables: &[(&str, &str)]) -> Result<Hub> {
    Hub::from_vars(|name| variables.iter().rfind(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

impl Mock {
    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        try_hub(&[&self.variables()[..], variables].concat()).unwrap()
    }

    fn open(&self) -> ModelFiles {
        self.hub(&[]).open(ID).unwrap()
    }
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs_err::create_dir_all(path.parent().unwrap()).unwrap();
    fs_err::write(path, contents).unwrap();
}

fn folder_with(files: &[(&str, &str)]) -> (TempDir, ModelFiles) {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        write(&folder.path().join(name), contents);
    }
    let files = try_hub(&[]).unwrap().open(text(folder.path())).unwrap();
    (folder, files)
}

#[track_caller]
fn assert_error<T>(result: Result<T>, is_refusal: bool, parts: &[&str]) -> String {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    let message = error.to_string();
    assert_eq!(error.is_refusal(), is_refusal, "{message}");
    assert!(std::error::Error::source(&error).is_none(), "{message}");
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
    message
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) -> String {
    assert_error(result, true, parts)
}

#[track_caller]
fn assert_failed<T>(result: Result<T>, parts: &[&str]) -> String {
    assert_error(result, false, parts)
}
