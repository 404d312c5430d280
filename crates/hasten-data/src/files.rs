//! From a path, a folder or a glob to data files.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::Error;
use crate::error::listed;
use crate::source::{Notices, extension};

const DATA_EXTENSIONS: &[&str] =
    &["json", "jsonl", "ndjson", "csv", "tsv", "tab", "psv", "parquet", "pq", "txt", "text", "md", "markdown"];
const NOTES: &[&str] = &["readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"];

pub(crate) enum Found {
    One(PathBuf),
    /// A folder, and files anywhere below it in order of name.
    Below(PathBuf, Vec<PathBuf>),
}

pub(crate) fn find(path: &Path, notices: &Notices) -> Result<Found, Error> {
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(Found::Below(path.to_owned(), in_folder(path, notices)?)),
        Ok(_) => Ok(Found::One(path.to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound && is_pattern(path) => matching(path, notices),
        Err(error) => Err(Error::io(path, &error)),
    }
}

fn is_pattern(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.contains(['*', '?', '[']))
}

fn is_note(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    // `datasets` keeps state.json beside its Arrow files.
    name.starts_with("readme")
        || NOTES.contains(&name.split('.').next().unwrap_or_default())
        || (name == "state.json" && path.with_file_name("dataset_info.json").exists())
}

fn in_folder(folder: &Path, notices: &Notices) -> Result<Vec<PathBuf>, Error> {
    let visible =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let (mut data, mut others) = (Vec::new(), Vec::new());
    // The Hub's cache is made of links.
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(visible) {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            Error::io(&path, &io::Error::from(error))
        })?;
        if entry.file_type().is_file() && !is_note(entry.path()) {
            let is_data = DATA_EXTENSIONS.contains(&&*extension(entry.path()));
            if is_data { &mut data } else { &mut others }.push(entry.into_path());
        }
    }
    let names = listed(others.iter().map(|file| file.strip_prefix(folder).unwrap_or(file).display()));
    if data.is_empty() {
        let only = if others.is_empty() { String::new() } else { format!(", only {names}") };
        let problem = format!("holds no JSON, CSV, TSV, Parquet or text files{only}. Name a data file.");
        return Err(Error::refusal(folder, problem));
    }
    if !others.is_empty() {
        notices.add(folder, format!("also holds {names}. Files without a data extension are skipped."));
    }
    Ok(data)
}

fn matching(pattern: &Path, notices: &Notices) -> Result<Found, Error> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&pattern.to_string_lossy(), options)
        .map_err(|error| Error::refusal(pattern, format!("is neither a file nor a valid pattern: {}.", error.msg)))?;
    let mut files = Vec::new();
    for path in matches {
        let path = path.map_err(|error| Error::io(error.path(), error.error()))?;
        if path.is_dir() {
            files.extend(in_folder(&path, notices)?);
        } else if !is_note(&path) {
            files.push(path);
        }
    }
    files.sort();
    files.dedup();
    if files.is_empty() {
        return Err(Error::refusal(pattern, "matches no data file. Check the pattern."));
    }
    // Matches come without a leading `./`.
    let pattern = pattern.strip_prefix(".").unwrap_or(pattern);
    let root = pattern.ancestors().find(|folder| !is_pattern(folder)).unwrap_or(Path::new(""));
    Ok(Found::Below(root.to_owned(), files))
}
