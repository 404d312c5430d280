//! Event files for `tensorboard --logdir`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::events::{Content, Event, Scalar, Scalars, SessionLog, highest_step};
use super::{Tracker, Values, grouped_name, sync};

const FILE_PREFIX: &str = "events.out.tfevents.";

/// Writes numbers as scalars: `eval_x` as `eval/x`, and any other `x` as `train/x`.
pub struct TensorBoard {
    file: fs_err::File,
    keeps_names: bool,
}

impl TensorBoard {
    /// Starts a file in `folder`, which hides what older files hold beyond `after_step`, or with 0 all that they hold.
    pub fn open(folder: &Path, after_step: usize) -> io::Result<Self> {
        let mut tracker = Self::create(folder)?;
        // Also in a first run, since one of TensorBoard's readers takes only the second start for a restart.
        let first_new_step = if after_step == 0 { 0 } else { after_step.saturating_add(1) };
        tracker.write(first_new_step, Content::SessionLog(SessionLog::START))?;
        Ok(tracker)
    }

    /// Starts a file that hides nothing. It continues the newest run in `folder` if that ended before `first_step`.
    ///
    /// Otherwise it begins `run-2`, `run-3` and so on below it, since TensorBoard drops the steps that a run repeats.
    pub fn open_beside(folder: &Path, first_step: usize) -> io::Result<Self> {
        let mut newest = folder.to_owned();
        let mut number = 2;
        while folder.join(format!("run-{number}")).is_dir() {
            newest = folder.join(format!("run-{number}"));
            number += 1;
        }
        for file in event_files(&newest)? {
            if highest_step(&file)? >= first_step as i64 {
                return Self::create(&folder.join(format!("run-{number}")));
            }
        }
        Self::create(&newest)
    }

    fn create(folder: &Path) -> io::Result<Self> {
        fs_err::create_dir_all(folder)?;
        let file = fs_err::File::create_new(folder.join(next_file_name(folder)?))?;
        let mut tracker = Self { file, keeps_names: false };
        tracker.write(0, Content::FileVersion("brain.Event:2".into()))?;
        Ok(tracker)
    }

    /// Writes each number under its own name.
    #[must_use]
    pub fn keeping_names(self) -> Self {
        Self { keeps_names: true, ..self }
    }

    fn write(&mut self, step: usize, content: Content) -> io::Result<()> {
        let event = Event { wall_time: now().as_secs_f64(), step: step as i64, content: Some(content) };
        self.file.write_all(&event.to_record())
    }
}

impl Tracker for TensorBoard {
    fn name(&self) -> &'static str {
        "TensorBoard"
    }

    fn log(&mut self, step: usize, values: &Values) -> io::Result<()> {
        let scalars = values.iter().filter_map(|(key, value)| {
            let value = Some(value.as_f64()? as f32);
            let tag = if self.keeps_names { key.clone() } else { grouped_name(key) };
            Some(Scalar { tag, value })
        });
        self.write(step, Content::Scalars(Scalars { values: scalars.collect() }))
    }

    fn flush(&mut self) -> io::Result<()> {
        sync(&self.file)
    }
}

fn event_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let mut files = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(FILE_PREFIX) && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    Ok(files)
}

/// Files are read in the order of their names, so this one must come last even if an earlier clock was ahead.
fn next_file_name(folder: &Path) -> io::Result<String> {
    let seconds_in = |name: &str| name.strip_prefix(FILE_PREFIX)?.split('.').next()?.parse::<u64>().ok();
    let earlier = fs_err::read_dir(folder)?.filter_map(|entry| seconds_in(entry.ok()?.file_name().to_str()?));
    let seconds = earlier.map(|seconds| seconds.saturating_add(1)).fold(now().as_secs(), u64::max);
    Ok(format!("{FILE_PREFIX}{seconds:010}.hasten"))
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}
