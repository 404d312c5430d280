//! From a path, a folder or a glob to data files.

use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::notice::{NoticeKind, Notices};
use crate::source::extension;
use crate::{Error, ErrorKind};

/// Spreadsheets are left out, because one beside a CSV file usually holds the same rows.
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
        Err(error) if error.kind() == io::ErrorKind::NotFound && is_pattern(path) => matching(path, notices),
        Err(error) => Err(ErrorKind::of_opening(error).at(path)),
    }
}

/// The files that a file's name, a folder or a glob stands for, whichever split they belong to.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    Ok(match find(path, &Notices::default())? {
        Found::One(file) => vec![file],
        Found::Below(_, files) => files,
    })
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
    let mut data = Vec::new();
    let mut others = Vec::new();
    // The Hub's cache is made of links.
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(visible) {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            ErrorKind::of_opening(error.into()).at(&path)
        })?;
        if entry.file_type().is_file() && !is_note(entry.path()) {
            if DATA_EXTENSIONS.contains(&&*extension(entry.path())) {
                data.push(entry.into_path());
            } else {
                others.push(entry.into_path());
            }
        }
    }
    let others = names_below(folder, &others);
    if data.is_empty() {
        return Err(ErrorKind::NoDataFiles { others }.at(folder));
    }
    if !others.is_empty() {
        notices.add(folder, NoticeKind::SkippedFiles { files: others });
    }
    Ok(data)
}

fn matching(pattern: &Path, notices: &Notices) -> Result<Found, Error> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&pattern.to_string_lossy(), options)
        .map_err(|error| ErrorKind::InvalidPattern { reason: error.msg }.at(pattern))?;
    let mut files = Vec::new();
    for path in matches {
        let path = path.map_err(|error| {
            let path = error.path().to_owned();
            ErrorKind::of_opening(error.into()).at(&path)
        })?;
        if path.is_dir() {
            files.extend(in_folder(&path, notices)?);
        } else if !is_note(&path) {
            files.push(path);
        }
    }
    files.sort();
    files.dedup();
    if files.is_empty() {
        return Err(ErrorKind::NoMatch.at(pattern));
    }
    // Matches come without a leading `./`.
    let pattern = pattern.strip_prefix(".").unwrap_or(pattern);
    let root = pattern.ancestors().find(|folder| !is_pattern(folder)).unwrap_or(Path::new(""));
    Ok(Found::Below(root.to_owned(), files))
}

/// The files' paths from `root`, for a message.
pub(crate) fn names_below(root: &Path, files: &[PathBuf]) -> Vec<String> {
    files.iter().map(|file| file.strip_prefix(root).unwrap_or(file).display().to_string()).collect()
}
