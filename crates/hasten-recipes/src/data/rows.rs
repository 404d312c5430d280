//! The rows of one source: the slices of its splits end to end, with notices in the command's words.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::path::Path;

use hasten::{Error, Result, refuse};
use hasten_data::{ErrorKind, NoticeKind, ReadOptions, Records, Row, SplitPart};

use super::advice::{FileFlag, explain_notice};
use super::hub_source::HubSource;
use super::source::{Location, Source};
use super::split::{Origin, Split, SplitRows, TRAIN};
use crate::finetune::announce::say;

const WHOLE: Range<usize> = 0..usize::MAX;

pub(super) struct Rows {
    parts: VecDeque<Part>,
    /// The split and the positions of each part, also of those that have been read.
    extents: Vec<(Split, Range<usize>)>,
    flag: FileFlag,
    /// Which row was taken for a table's header. That is said only if the table's columns are of no use.
    pub(super) assumed_header: Option<String>,
    /// For each column of class numbers, the names that its dataset gives them.
    pub(super) class_names: BTreeMap<String, Vec<String>>,
}

/// The records that two sources have in common.
pub(super) enum Overlap {
    None,
    /// Both are all of one local file or split, as the user can see.
    SameFile,
    Some,
}

struct Part {
    rows: SplitRows,
    /// The positions to take.
    range: Range<usize>,
    /// That of the next row.
    position: usize,
}

impl Part {
    fn open(split: &Split, asked: &SplitPart) -> Result<Self> {
        let fixed = asked.slice.map_or(Some(WHOLE), hasten_data::Slice::fixed_range);
        // The first records of a large dataset need only its first files.
        if fixed.as_ref().is_none_or(|range| range.end == usize::MAX) {
            split.download()?;
        }
        let range = match (fixed, asked.slice) {
            (None, Some(slice)) => slice.range(split.count()?),
            (fixed, _) => fixed.unwrap_or_default(),
        };
        Ok(Self { rows: split.rows()?, range, position: 0 })
    }

    fn next(&mut self) -> Result<Option<Row>> {
        while self.position < self.range.end {
            let row = self.rows.next()?;
            self.position += 1;
            if row.is_none() || self.position > self.range.start {
                return Ok(row);
            }
        }
        Ok(None)
    }
}

impl Rows {
    pub(super) fn open(source: &Source, flag: FileFlag, options: &ReadOptions) -> Result<Self> {
        let mut rows = Self {
            parts: VecDeque::new(),
            extents: Vec::new(),
            flag,
            assumed_header: None,
            class_names: BTreeMap::new(),
        };
        match &source.location {
            Location::Path(path) => {
                for asked in local_parts(path, source.split.as_deref(), flag, options)? {
                    rows.add_part(local_split(path, &asked, flag, options), &asked)?;
                }
            }
            Location::Hub(dataset) => {
                let dataset = HubSource::open(dataset, flag)?;
                let text = source.split.as_deref().map_or_else(|| dataset.default_split(flag), Ok)?;
                let mut splits = Vec::new();
                for asked in parse_parts(text, flag)? {
                    let name = if asked.split.is_empty() { dataset.default_split(flag)? } else { &asked.split };
                    splits.push((dataset.split(name, options, flag)?, asked));
                }
                dataset.announce(text);
                for (split, asked) in splits {
                    rows.add_part(split, &asked)?;
                }
                rows.class_names = dataset.class_names();
            }
        }
        Ok(rows)
    }

    fn add_part(&mut self, split: Split, asked: &SplitPart) -> Result<()> {
        let part = Part::open(&split, asked)?;
        self.extents.push((split, part.range.clone()));
        self.parts.push_back(part);
        Ok(())
    }

    pub(super) fn overlap_with(&self, other: &Self) -> Overlap {
        for (split, range) in &self.extents {
            for (_, other_range) in other.extents.iter().filter(|(other_split, _)| split.is_same_as(other_split)) {
                if matches!(split.origin, Origin::Path(_)) && *range == WHOLE && *other_range == WHOLE {
                    return Overlap::SameFile;
                }
                if range.start.max(other_range.start) < range.end.min(other_range.end) {
                    return Overlap::Some;
                }
            }
        }
        Overlap::None
    }

    pub(super) fn next(&mut self) -> Result<Option<Row>> {
        while let Some(part) = self.parts.front_mut() {
            let row = part.next();
            for notice in part.rows.take_notices() {
                let message = explain_notice(&notice, self.flag);
                if let NoticeKind::AssumedHeader { .. } = notice.kind {
                    self.assumed_header.get_or_insert(message);
                } else {
                    say(format_args!("Notice: {message}"));
                }
            }
            if let Some(row) = row? {
                return Ok(Some(row));
            }
            self.parts.pop_front();
        }
        Ok(None)
    }
}

fn parse_parts(text: &str, flag: FileFlag) -> Result<Vec<SplitPart>> {
    SplitPart::parse_all(text).map_err(|error| Error::refused(format!("{}: {error}", flag.split_flag())))
}

pub(crate) fn is_pipe(path: &Path) -> bool {
    path.exists() && !path.is_file() && !path.is_dir()
}

fn with_split(options: &ReadOptions, split: &str) -> ReadOptions {
    let mut options = options.clone();
    options.split = if split.is_empty() { None } else { Some(split.to_owned()) };
    options
}

fn local_parts(path: &Path, text: Option<&str>, flag: FileFlag, options: &ReadOptions) -> Result<Vec<SplitPart>> {
    let text = text.unwrap_or_default();
    let as_one_name = vec![SplitPart { split: text.to_owned(), slice: None }];
    let parts = parse_parts(text, flag)?;
    let is_sliced = parts.iter().any(|part| part.slice.is_some());
    if is_sliced && is_pipe(path) {
        refuse!("a slice cannot be taken of the pipe {}. Save it as a file first.", path.display());
    }
    if is_sliced {
        return Ok(parts);
    }
    // A sheet may be named `Q1+Q2`.
    let is_one_name = parts.len() == 1 || is_pipe(path) || Records::open(path, &with_split(options, text)).is_ok();
    Ok(if is_one_name { as_one_name } else { parts })
}

/// Data that has no splits is all `train`, as in `datasets`. It is not also its own held-out data.
fn local_split(path: &Path, asked: &SplitPart, flag: FileFlag, options: &ReadOptions) -> Split {
    let mut options = with_split(options, &asked.split);
    if asked.split == TRAIN
        && (asked.slice.is_some() || flag != FileFlag::EvalData)
        && !is_pipe(path)
        && Records::open(path, &options).is_err_and(|error| matches!(error.kind, ErrorKind::NoSplits { .. }))
    {
        options.split = None;
    }
    Split { origin: Origin::Path(path.to_owned()), options, flag }
}
