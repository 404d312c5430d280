//! Moving a new model into a folder that may hold an old one, and files or edits of the user's.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use hasten::internal::set_aside;
use hasten::torch::note;
use hasten_models::is_model_file;

use super::record::{OutputRecord, checksum, is_plain_file};

/// Without weights beside it, a file of this name may be any program's, and an adapter does not read it.
const ANY_CONFIG: &str = "config.json";

/// The names of a model's files in a folder, in order.
pub(super) fn model_files(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = file_names(folder)?;
    names.retain(|name| is_model_file(name));
    Ok(names)
}

fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

pub(super) fn holds_weights(folder: &Path) -> io::Result<bool> {
    Ok(model_files(folder)?.iter().any(|name| is_weights(name)))
}

/// A file of the recorded model that is gone, or weights that have changed. Edits of its other files are the user's right.
pub(super) fn first_damaged(folder: &Path, record: &OutputRecord) -> Option<String> {
    let is_damaged = |name: &str| {
        let path = folder.join(name);
        !path.exists() || (is_weights(name) && !checksum(&path).is_ok_and(|found| record.lists(name, &found)))
    };
    record.files.keys().find(|name| is_model_file(name) && is_damaged(name)).cloned()
}

/// An index of shards counts.
fn is_weights(name: &str) -> bool {
    name.contains(".safetensors") || name.contains(".bin")
}

/// Replaces the model in `folder` with that in `staging`. The caller writes the record once more when this is done.
pub(super) fn move_in(staging: &Path, folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    let mut new = BTreeMap::new();
    // A model may bring files of any name, such as its own Python code.
    for name in file_names(staging)? {
        if folder.join(&name).is_dir() {
            return Err(io::Error::other(format!("{} is a folder", folder.join(name).display())));
        }
        fs_err::File::open(staging.join(&name))?.sync_all()?;
        let checksum = checksum(&staging.join(&name))?;
        new.insert(name, checksum);
    }
    let mut old = file_names(folder)?;
    old.retain(|name| is_model_file(name) || new.contains_key(name));
    let had_weights = old.iter().any(|name| is_weights(name));
    let users_files: Vec<_> = old.iter().filter(|name| is_users_file(folder, name, record, new.get(*name))).collect();
    // The user's edits and additions still suit the model if nothing changes but hasten's own weights.
    let only_weights_change = !users_files.iter().any(|name| is_weights(name))
        && new.iter().all(|(name, checksum)| is_weights(name) || record.lists(name, checksum))
        && record.files.keys().all(|name| !is_model_file(name) || new.contains_key(name));

    for (name, checksum) in &new {
        record.files.entry(name.clone()).or_default().push(checksum.clone());
    }
    record.write(folder)?;
    for name in &users_files {
        let path = folder.join(name);
        if only_weights_change {
            note(format_args!("Notice: {} is not as hasten wrote it, so it stays as it is", path.display()));
        } else if had_weights || new.contains_key(*name) || *name != ANY_CONFIG {
            set_aside(&path)?;
        }
    }
    for name in new.keys() {
        if !(only_weights_change && users_files.contains(&name)) {
            fs_err::rename(staging.join(name), folder.join(name))?;
        }
    }
    // An old adapter's config, or an old index of shards, would be loaded in place of the new model.
    for name in &old {
        if !new.contains_key(name) && !users_files.contains(&name) {
            fs_err::remove_file(folder.join(name))?;
        }
    }
    record.files.retain(|name, _| !is_model_file(name));
    record.files.extend(new.into_iter().map(|(name, checksum)| (name, vec![checksum])));
    fs_err::remove_dir_all(staging)?;
    fs_err::File::open(folder)?.sync_all()
}

/// Whether removing or replacing an old model's file could lose the user's work. `new` is its replacement's checksum.
fn is_users_file(folder: &Path, name: &str, record: &OutputRecord, new: Option<&String>) -> bool {
    let path = folder.join(name);
    if !is_plain_file(&path) {
        return true;
    }
    // With no record of a model, the weights that the new ones take the place of are what the user has asked to replace.
    if is_weights(name) && new.is_some() && !record.files.keys().any(|listed| is_weights(listed)) {
        return false;
    }
    !checksum(&path).is_ok_and(|found| record.lists(name, &found) || Some(&found) == new)
}
