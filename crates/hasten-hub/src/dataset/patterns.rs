//! Which of a repository's files make each split, by the rules of `datasets`.

use std::collections::{BTreeSet, HashSet};

use glob::{MatchOptions, Pattern};

/// Each split's name and its globs.
pub(super) type SplitPatterns = Vec<(String, Vec<String>)>;

/// The words in a path that put a file in a split.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const SEPARATOR: &str = "[-._ 0-9]";
const SHARD: &str = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";
/// These are data only if a pattern spells them out.
const NOT_DATA: [&str; 6] =
    ["README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip", "dataset_dict.json"];
/// The extensions of each format. Of equally many files, the earlier format is taken. Arrow and zip files are found so
/// that the reader can refuse them by name.
const FORMATS: [&[&str]; 7] =
    [&["parquet"], &["arrow"], &["jsonl", "json", "ndjson"], &["csv"], &["tsv"], &["txt"], &["zip"]];
const GLOB: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// The position in [`FORMATS`]. A file may be compressed, as in `train.json.gz`.
pub(super) fn format_of(path: &str) -> Option<usize> {
    let extensions: Vec<_> = file_name(path).split('.').skip(1).collect();
    FORMATS.iter().position(|format| extensions.iter().any(|extension| format.contains(extension)))
}

/// The format that most of the files have.
pub(super) fn main_format<'a>(files: impl IntoIterator<Item = &'a String>) -> Option<usize> {
    let mut counts = [0_usize; FORMATS.len()];
    for format in files.into_iter().filter_map(|file| format_of(file)) {
        counts[format] += 1;
    }
    let most = counts.into_iter().max().filter(|most| *most > 0)?;
    counts.iter().position(|count| *count == most)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn count_special_folders(path: &str) -> usize {
    path.rsplit('/').skip(1).filter(|folder| folder.starts_with("__")).count()
}

/// The files that match, in the order of the patterns. `files` are sorted.
pub(super) fn matching<'a>(files: &[&'a str], patterns: &[String]) -> Result<Vec<&'a str>, String> {
    let mut matches = Vec::new();
    let mut seen = HashSet::new();
    for pattern in patterns {
        let pattern = pattern.trim_start_matches("./");
        let glob = Pattern::new(pattern).map_err(|error| format!("`{pattern}` is no valid pattern: {}", error.msg))?;
        for &file in files {
            let is_wanted = (!NOT_DATA.contains(&file_name(file)) || file_name(file) == file_name(pattern))
                && count_special_folders(file) == count_special_folders(pattern);
            if is_wanted && glob.matches_with(file, GLOB) && seen.insert(file) {
                matches.push(file);
            }
        }
    }
    Ok(matches)
}

/// The splits of a repository that declares none: by shards' names, by folders' names, by files' names, or all `train`.
pub(super) fn infer(files: &[&str]) -> Result<SplitPatterns, String> {
    let shards = matching(files, &[format!("data/*{SHARD}")])?;
    let names: BTreeSet<_> = shards.iter().filter_map(|file| file_name(file).split('-').next()).collect();
    if !names.is_empty() {
        let patterns_of = |name: &str| vec![format!("data/{}{SHARD}", Pattern::escape(name))];
        return Ok(names.into_iter().map(|name| (name.to_owned(), patterns_of(name))).collect());
    }

    for patterns_of in [in_folder_names, in_file_names] {
        let mut splits = Vec::new();
        for (split, keywords) in KEYWORDS {
            let patterns: Vec<_> = keywords.iter().copied().flat_map(patterns_of).collect();
            if !matching(files, &patterns)?.is_empty() {
                splits.push((split.to_owned(), patterns));
            }
        }
        if !splits.is_empty() {
            return Ok(splits);
        }
    }
    Ok(vec![("train".to_owned(), vec!["**/*".to_owned()])])
}

fn in_folder_names(keyword: &str) -> Vec<String> {
    let before = format!("*{SEPARATOR}");
    let after = format!("{SEPARATOR}*");
    let around = [("", ""), ("", &*after), (&*before, ""), (&*before, &*after)];
    around.map(|(before, after)| format!("**/{before}{keyword}{after}/**/*")).into()
}

fn in_file_names(keyword: &str) -> Vec<String> {
    vec![format!("**/{keyword}{SEPARATOR}*"), format!("**/*{SEPARATOR}{keyword}{SEPARATOR}*")]
}
