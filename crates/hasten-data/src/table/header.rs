//! Telling a header from a row of data, and naming the columns.

use std::collections::HashMap;
use std::io;

use super::layout::SampleRow;
use crate::error::{bad_data, listed};
use crate::source::Source;

const USUAL_WORDS: &str = "text label labels id idx index prompt completion instruction input output response \
    question answer context source target src tgt sentence premise hypothesis category intent class score title \
    summary content review sentiment english french german spanish translation";
const LANGUAGES: &str = "ar cs de en es fi fr hi it ja ko nl pl pt ro ru sv tr uk vi zh";

pub(super) struct Column {
    pub(super) name: String,
    /// It has no name in the header, as after a separator that ends the line. Its empty cells are left out.
    pub(super) is_spare: bool,
}

fn same_name(left: &str, right: &str) -> bool {
    left.trim().to_lowercase() == right.trim().to_lowercase()
}

fn is_number(cell: &str) -> bool {
    cell.contains(|sign: char| sign.is_ascii_digit()) && cell.replace(',', ".").parse::<f64>().is_ok()
}

fn are_positions(hints: &[String]) -> bool {
    !hints.is_empty() && hints.iter().all(|hint| hint.parse::<usize>().is_ok())
}

fn reads_like_a_sentence(cell: &str) -> bool {
    cell.split_whitespace().count() > 5
        || (cell.contains(' ') && cell.ends_with(['.', '!', '?']))
        || cell.ends_with('。')
}

fn column(rows: &[SampleRow], index: usize) -> impl Iterator<Item = &String> {
    rows.iter().filter_map(move |row| row.cells.get(index)).filter(|cell| !cell.is_empty())
}

fn holds_numbers(rows: &[SampleRow], index: usize) -> bool {
    column(rows, index).next().is_some() && column(rows, index).all(|cell| is_number(cell))
}

/// Whether the row holds every hinted name.
pub(super) fn has_all(row: &SampleRow, hints: &[String]) -> bool {
    let is_there = |hint: &String| row.cells.iter().any(|cell| same_name(cell, hint));
    !hints.is_empty() && !are_positions(hints) && hints.iter().all(is_there)
}

fn count_among(words: &str, cells: &[String]) -> usize {
    let names = cells.iter().map(|cell| cell.trim_end_matches(|sign: char| sign.is_ascii_digit()));
    names.filter(|name| words.split(' ').any(|word| word.eq_ignore_ascii_case(name))).count()
}

pub(super) fn has_usual_names(cells: &[String]) -> bool {
    (count_among(USUAL_WORDS, cells) > 0 || count_among(LANGUAGES, cells) > 1)
        && !cells.iter().any(|cell| reads_like_a_sentence(cell) || is_number(cell))
}

pub(super) fn is_data(row: &SampleRow, below: &[SampleRow]) -> bool {
    row.cells.iter().enumerate().any(|(index, cell)| {
        reads_like_a_sentence(cell)
            || (is_number(cell) && holds_numbers(below, index))
            || (!cell.is_empty()
                && below.iter().any(|other| other.cells.get(index) == Some(cell) && other.cells != row.cells))
    })
}

pub(super) fn is_evident(row: &SampleRow, below: &[SampleRow]) -> bool {
    let names_numbers = |(index, cell): (usize, &String)| !cell.is_empty() && holds_numbers(below, index);
    // pandas numbers unnamed columns from 0.
    let is_numbered = row.cells.len() > 1
        && row.cells.iter().enumerate().all(|(index, cell)| *cell == index.to_string())
        && !holds_numbers(below, 0);
    // One usual word proves little: `question` may be a label.
    let has_names = has_usual_names(&row.cells);
    is_numbered
        || (has_names && count_among(USUAL_WORDS, &row.cells) > 1)
        || (!is_data(row, below) && (has_names || row.cells.iter().enumerate().any(names_numbers)))
}

/// Whether the row is a header, when the user named neither it nor its columns.
pub(super) fn guess(row: &SampleRow, below: &[SampleRow], source: &Source) -> bool {
    let is_evident = is_evident(row, below);
    let is_header = is_evident || !(are_positions(&source.options.columns) || is_data(row, below));
    if !is_header {
        source
            .notice("is read without a header, so its columns are numbered from 1. If it has one, pass --header=true.");
    } else if !is_evident || are_positions(&source.options.columns) {
        let names = listed(&row.cells);
        source.notice(format!("is read with the header {names:.200}. If that row is data, pass --header=false."));
    }
    is_header
}

pub(super) fn columns(header: &SampleRow, source: &Source) -> io::Result<Vec<Column>> {
    let hints = &source.options.columns;
    // A user who gives positions gets positions, unless the header's names are those very numbers.
    let by_position = are_positions(hints) && !hints.iter().all(|hint| header.cells.contains(hint));
    let (mut columns, mut uses, mut renamed) = (Vec::new(), HashMap::new(), Vec::new());
    for (number, cell) in (1_usize..).zip(&header.cells) {
        let given = if by_position || cell.is_empty() { number.to_string() } else { cell.clone() };
        let mut name = given.clone();
        while let Some(count) = uses.get_mut(&name) {
            *count += 1;
            name = format!("{name}_{count}");
        }
        uses.insert(name.clone(), 1_usize);
        if name != given {
            if hints.iter().any(|hint| same_name(hint, &given)) {
                return Err(bad_data(format!("has several columns named `{given}`. Give each a name of its own.")));
            }
            renamed.push(name.clone());
        }
        columns.push(Column { name, is_spare: cell.is_empty() });
    }
    if !renamed.is_empty() {
        source.notice(format!("repeats names in its header. The later columns are {}.", listed(renamed)));
    }
    Ok(columns)
}
