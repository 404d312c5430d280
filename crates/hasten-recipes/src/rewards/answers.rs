//! A record's right answers. A problem is worded to follow "line N".

use hasten_data::Record;
use serde_json::Value;

use super::numbers::last_number;
use crate::data::columns;

/// Where the answer is looked for, in this order, unless the reward names a column.
const USUAL_COLUMNS: [&str; 7] = ["answer", "solution", "ground_truth", "completion", "target", "output", "label"];

/// The column that a reward takes its answers from.
pub(super) struct AnswerColumn {
    reward: &'static str,
    named: Option<String>,
}

impl AnswerColumn {
    pub(super) fn new(reward: &'static str, named: Option<&str>) -> Self {
        let named = named.map(str::trim).filter(|name| !name.is_empty());
        Self { reward, named: named.map(str::to_owned) }
    }

    /// Each answer that counts as right, trimmed. There are none if the cell is blank.
    pub(super) fn texts(&self, record: &Record) -> Result<Vec<String>, String> {
        let (column, cells) = self.cells(record)?;
        let mut texts = Vec::new();
        for cell in cells {
            texts.push(columns::as_text(cell, column)?.trim().to_owned());
        }
        Ok(texts)
    }

    /// The last number of each answer that counts as right.
    pub(super) fn numbers(&self, record: &Record) -> Result<Vec<String>, String> {
        let (column, cells) = self.cells(record)?;
        let mut numbers = Vec::new();
        for cell in cells {
            let text = match cell.as_f64() {
                // JSON would write a small or a large one with an exponent.
                Some(float) if cell.is_f64() => float.to_string(),
                _ => columns::as_text(cell, column)?,
            };
            let Some(number) = last_number(&text) else {
                return Err(format!(
                    "has no number in `{column}`, which is {:?}. Name another column with `--reward {}:COLUMN`, or \
                     compare texts with `--reward exact_answer`.",
                    columns::shortened(&text),
                    self.reward
                ));
            };
            numbers.push(number);
        }
        Ok(numbers)
    }

    /// The column's name, and its value or the items of its list, without the blank ones.
    fn cells<'a>(&'a self, record: &'a Record) -> Result<(&'a str, Vec<&'a Value>), String> {
        let (column, value) = self.find(record)?;
        let cells = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let is_blank = |cell: &Value| cell.is_null() || cell.as_str().is_some_and(|text| text.trim().is_empty());
        Ok((column, cells.iter().filter(|cell| !is_blank(cell)).collect()))
    }

    fn find<'a>(&'a self, record: &'a Record) -> Result<(&'a str, &'a Value), String> {
        let found = match &self.named {
            Some(column) => columns::find(record, column).map(|value| (column.as_str(), value)),
            None => usual_column(record),
        };
        found.ok_or_else(|| {
            let missing = columns::missing(record, self.named.as_deref().unwrap_or(USUAL_COLUMNS[0]));
            format!("{missing} Name the column of the right answers with `--reward {}:COLUMN`.", self.reward)
        })
    }
}

/// The first that has a value, since files that were merged have each other's columns, blank.
fn usual_column(record: &Record) -> Option<(&'static str, &Value)> {
    let present = USUAL_COLUMNS.into_iter().filter_map(|column| Some((column, columns::find(record, column)?)));
    present.min_by_key(|(_, value)| columns::is_blank(value))
}
