//! Telling splits by name, so that test data is never merged into training data.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::error::{ErrorKind, Result};
use crate::notice::{NoticeKind, Notices};
use crate::source::is_markdown;

const NAMES: &[&str] =
    &["train", "training", "validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation", "holdout"];

/// The split that a name such as `train-00000-of-00002` or `fr-en.test` starts or ends with.
pub(crate) fn named_in(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic()).filter(|word| !["", "of"].contains(word));
    let known = |word: &str| NAMES.iter().copied().find(|&name| name == word || word.strip_suffix("set") == Some(name));
    words.next().and_then(known).or_else(|| words.next_back().and_then(known))
}

/// The index of the list or the sheet that `wanted` names, in any letter case. A dotted name may be given by its end.
pub(crate) fn find_name(names: &[String], wanted: &str) -> Option<usize> {
    if let Some(exact) = names.iter().position(|name| name == wanted) {
        return Some(exact);
    }
    let wanted = wanted.to_lowercase();
    let is_alike = |name: String| name == wanted || name.ends_with(&format!(".{wanted}"));
    let alike: Vec<_> = (0..names.len()).filter(|&index| is_alike(names[index].to_lowercase())).collect();
    if let [only] = alike[..] { Some(only) } else { None }
}

fn split_of(root: &Path, file: &Path) -> Option<&'static str> {
    let file = file.strip_prefix(root).unwrap_or(file);
    let file = if file.extension().is_some_and(|last| last == "gz") { file.with_extension("") } else { file.into() };
    let names: Vec<_> = file.with_extension("").iter().map(|name| name.to_string_lossy().into_owned()).collect();
    // A folder named exactly for a split outranks the names of its files.
    let exact = names.iter().find(|name| NAMES.contains(&&*name.to_lowercase()));
    exact.into_iter().chain(names.iter().rev()).find_map(|name| named_in(name))
}

/// The files to read, and whether `wanted` chose them.
pub(crate) fn choose_files(
    root: &Path,
    mut files: Vec<PathBuf>,
    wanted: Option<&str>,
    notices: &Notices,
) -> Result<(Vec<PathBuf>, bool)> {
    let splits: BTreeSet<_> = files.iter().filter_map(|file| split_of(root, file)).collect();
    let outside = files.iter().find(|file| split_of(root, file).is_none());
    let names = splits.iter().map(|&split| split.to_owned()).collect();
    // Among other documents, `testing.md` and `dev-setup.md` are named for their topics.
    let is_topic = |file: &PathBuf| {
        let mut folders = file.strip_prefix(root).unwrap_or(file).iter().rev().skip(1);
        is_markdown(file) && !folders.any(|name| NAMES.contains(&&*name.to_string_lossy().to_lowercase()))
    };
    let are_documents = files.iter().filter(|file| split_of(root, file).is_some()).all(is_topic);
    match (wanted, outside) {
        _ if splits.is_empty() => Ok((files, false)),
        (None, None) if splits.len() == 1 => Ok((files, false)),
        (None, None) => Err(ErrorKind::SeveralSplits { names }),
        (None, Some(_)) if are_documents => {
            notices.add(root, NoticeKind::DocumentsAreNotSplits { names });
            Ok((files, false))
        }
        (None, Some(file)) => Err(ErrorKind::FileOutsideSplits { names, file: file.clone() }),
        (Some(wanted), _) => {
            files.retain(|file| split_of(root, file).is_some_and(|split| split.eq_ignore_ascii_case(wanted)));
            if files.is_empty() {
                return Err(ErrorKind::NoSuchSplit { wanted: wanted.to_owned(), names });
            }
            Ok((files, true))
        }
    }
}
