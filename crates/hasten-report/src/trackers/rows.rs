//! Reading `metrics.jsonl` while a run writes it.

use std::io;
use std::os::unix::fs::FileExt;

use serde_json::Value;

use super::Values;

const CHUNK_BYTES: u64 = 1 << 16;

/// The numbers of one step, with those of any evaluation after it.
pub(super) struct Row {
    /// Its position among the run's rows.
    pub(super) index: usize,
    pub(super) step: usize,
    /// The time of all steps up to this one. Unlike a clock, it is the same however late and often the row is sent.
    pub(super) seconds: f64,
    pub(super) values: Values,
}

pub(super) struct RowReader<'a> {
    file: &'a std::fs::File,
    offset: u64,
    is_behind: bool,
    /// The beginning of a line whose end has not been read.
    partial_line: Vec<u8>,
    /// The newest row, to which an evaluation may still be added.
    open_row: Option<Row>,
}

impl<'a> RowReader<'a> {
    pub(super) fn new(file: &'a std::fs::File) -> Self {
        Self { file, offset: 0, is_behind: false, partial_line: Vec::new(), open_row: None }
    }

    /// The rows in the next part of the file. The newest is held back until the run `has_ended`.
    pub(super) fn next_rows(&mut self, has_ended: bool) -> io::Result<Vec<Row>> {
        let length = self.file.metadata()?.len();
        let unread = length.saturating_sub(self.offset);
        let mut chunk = vec![0; unread.min(CHUNK_BYTES) as usize];
        self.file.read_exact_at(&mut chunk, self.offset)?;
        self.offset += chunk.len() as u64;
        self.is_behind = self.offset < length;

        let mut rows = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.partial_line.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.partial_line);
                rows.extend(self.add_line(&line));
            }
        }
        if has_ended && !self.is_behind {
            rows.extend(self.open_row.take());
        }
        Ok(rows)
    }

    /// Whether the file had more than the last call read.
    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Gives the row before, if the line starts another. A line that cannot be read is left out.
    fn add_line(&mut self, line: &[u8]) -> Option<Row> {
        let mut values: Values = serde_json::from_slice(line).ok()?;
        let step = values.shift_remove("step")?.as_u64()? as usize;
        values.retain(|_, value| value.is_number());
        if let Some(row) = &mut self.open_row
            && row.step == step
        {
            row.values.extend(values);
            return None;
        }
        let mut row = Row { index: 0, step, seconds: 0.0, values };
        if let Some(previous) = &self.open_row {
            row.index = previous.index + 1;
            row.seconds = previous.seconds;
        }
        row.seconds += row.values.get("seconds").and_then(Value::as_f64).unwrap_or(0.0);
        self.open_row.replace(row)
    }
}
