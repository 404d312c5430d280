//! `metrics.jsonl`: a line for each step and each evaluation.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use serde_json::Value;

use super::{Tracker, Values, sync};

/// Writes `{"step": N, ...}` on a line for each call.
pub struct JsonLines {
    file: fs_err::File,
    /// The last number under each name, with its step.
    latest: HashMap<String, (usize, f64)>,
}

impl JsonLines {
    /// Keeps the whole lines up to `after_step`, so that the file reads as one unbroken run. With 0 it starts empty.
    pub fn open(path: &Path, after_step: usize) -> io::Result<Self> {
        let file = fs_err::OpenOptions::new().read(true).append(true).create(true).open(path)?;
        // A device or a pipe has no length, and reading it might never end.
        let length = file.metadata()?.len();
        let mut kept = 0;
        let mut latest = HashMap::new();
        let mut line = Vec::new();
        let mut reader = BufReader::new(&file);
        while after_step > 0 && kept < length && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let is_earlier = |entry: &Values| {
                entry.get("step").and_then(Value::as_u64).is_some_and(|step| step <= after_step as u64)
            };
            let Some(entry) = serde_json::from_slice(&line).ok().filter(is_earlier) else { break };
            latest.extend(numbers(entry));
            kept += line.len() as u64;
            line.clear();
        }
        if length > kept {
            file.set_len(kept)?;
        }
        Ok(Self { file, latest })
    }

    /// The last finite value of `key` in the lines that were kept or have been logged since.
    pub fn last(&self, key: &str) -> Option<f64> {
        self.latest.get(key).map(|(_, value)| *value)
    }

    /// The step that [`Self::last`] is of.
    pub fn last_step(&self, key: &str) -> Option<usize> {
        self.latest.get(key).map(|(step, _)| *step)
    }
}

impl Tracker for JsonLines {
    fn name(&self) -> &'static str {
        "metrics"
    }

    fn log(&mut self, step: usize, values: &Values) -> io::Result<()> {
        let mut entry = values.clone();
        entry.shift_insert(0, "step".into(), step.into());
        let mut line = serde_json::to_vec(&entry)?;
        line.push(b'\n');
        self.latest.extend(numbers(entry));
        // One write, so that a reader never sees half a line.
        self.file.write_all(&line)
    }

    fn flush(&mut self) -> io::Result<()> {
        sync(&self.file)
    }
}

/// All are finite, since JSON has null in place of the others.
fn numbers(entry: Values) -> impl Iterator<Item = (String, (usize, f64))> {
    let step = entry.get("step").and_then(Value::as_u64).unwrap_or_default() as usize;
    entry.into_iter().filter_map(move |(key, value)| Some((key, (step, value.as_f64()?))))
}
