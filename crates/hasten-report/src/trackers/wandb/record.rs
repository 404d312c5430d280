//! A run's `.wandb` file, which `wandb sync` uploads. Tags are those of W&B's `wandb_internal.proto`.

use std::io;
use std::path::{Path, PathBuf};

use prost::Message;

use super::transaction_log::{self, Writer};
use super::{WandbRun, exit_code};
use crate::trackers::Values;
use crate::trackers::rows::Row;
use crate::trackers::upload::{RunStatus, Service};

/// A resume writes the file again from the metrics, so that no step is in it twice. If `wandb sync` has uploaded it, it
/// stays, and a further file takes the later steps.
pub(super) struct OfflineRecord {
    run: WandbRun,
    root: PathBuf,
    is_offline: bool,
    writer: Option<Writer>,
    records: i64,
    /// The time of the steps so far.
    seconds: f64,
    /// The last step in the files that were uploaded.
    synced_step: Option<usize>,
}

impl OfflineRecord {
    pub(super) fn new(run: WandbRun, root: PathBuf, is_offline: bool) -> Self {
        Self { run, root, is_offline, writer: None, records: 0, seconds: 0.0, synced_step: None }
    }

    /// As W&B's client names it. `wandb sync` leaves out a folder whose name says that its run was online.
    fn folder(&self, part: u64) -> io::Result<PathBuf> {
        let mode = if self.is_offline { "offline-run" } else { "run" };
        let started = jiff::Timestamp::from_second(self.run.tracked.start_time() as i64).map_err(io::Error::other)?;
        let suffix = if part == 0 { String::new() } else { format!("-{part}") };
        Ok(self.root.join(format!("{mode}-{}-{}{suffix}", started.strftime("%Y%m%d_%H%M%S"), self.run.id)))
    }

    fn append(&mut self, content: Content) -> io::Result<()> {
        self.records += 1;
        let record = Record { num: self.records, content: Some(content) };
        let writer = self.writer.as_mut().ok_or_else(|| io::Error::other("the file is not open"))?;
        writer.append(&record.encode_to_vec())
    }

    fn run_record(&self, part: u64) -> RunRecord {
        let run = self.run.clone();
        RunRecord {
            run_id: run.id,
            entity: run.entity.unwrap_or_default(),
            project: run.project,
            config: Some(Update { update: items(&run.tracked.parameters) }),
            run_group: run.group.unwrap_or_default(),
            job_type: run.job_type.unwrap_or_default(),
            display_name: run.display_name,
            notes: run.notes.unwrap_or_default(),
            tags: run.tags,
            // A run's files are uploaded in the order of these times.
            start_time: Some(Timestamp { seconds: (run.tracked.start_time() + part) as i64 }),
        }
    }
}

impl Service for OfflineRecord {
    const NAME: &'static str = "W&B's record";

    fn connect(&mut self) -> io::Result<String> {
        let file_name = format!("run-{}.wandb", self.run.id);
        let mut part = 0;
        let mut folder = self.folder(part)?;
        while folder.join(&file_name).with_added_extension("synced").exists() {
            self.synced_step = self.synced_step.max(last_step(&folder.join(&file_name))?);
            part += 1;
            folder = self.folder(part)?;
        }
        // The client keeps its own files in `files`.
        fs_err::create_dir_all(folder.join("files"))?;
        self.writer = Some(Writer::create(&folder.join(file_name))?);
        self.records = 0;
        self.append(Content::Run(Box::new(self.run_record(part))))?;
        if self.is_offline {
            return Ok(format!("W&B: offline. To upload the run: wandb sync {}", folder.display()));
        }
        Ok(format!("W&B: the run is also recorded in {}", folder.display()))
    }

    fn has(&self, row: &Row) -> bool {
        self.synced_step.is_some_and(|step| row.step <= step)
    }

    fn send(&mut self, rows: &[Row]) -> io::Result<()> {
        // The last value under each name, for the table of runs. `wandb sync` does not work it out from the history.
        let mut summary = Values::new();
        for row in rows {
            let history = self.run.history(row);
            if !self.has(row) {
                let step = Some(HistoryStep { num: row.step as i64 });
                self.append(Content::History(History { item: items(&history), step }))?;
            }
            summary.extend(history);
            self.seconds = row.seconds;
        }
        if summary.is_empty() {
            return Ok(());
        }
        self.append(Content::Summary(Update { update: items(&summary) }))
    }

    fn finish(&mut self, status: RunStatus) -> io::Result<()> {
        self.append(Content::Exit(RunExit {
            code: exit_code(status),
            runtime: self.seconds as i32,
            relative_time_ms: (self.seconds * 1000.0) as i64,
        }))
    }
}

fn last_step(path: &Path) -> io::Result<Option<usize>> {
    let mut last = None;
    transaction_log::read(path, |bytes| {
        if let Ok(Record { content: Some(Content::History(history)), .. }) = Record::decode(bytes) {
            last = history.step.map(|step| step.num as usize);
        }
    })?;
    Ok(last)
}

fn items(values: &Values) -> Vec<Item> {
    values.iter().map(|(key, value)| Item { key: key.clone(), value_json: value.to_string() }).collect()
}

#[derive(Message)]
struct Record {
    #[prost(int64, tag = 1)]
    num: i64,
    #[prost(oneof = "Content", tags = "2, 3, 17, 18")]
    content: Option<Content>,
}

#[derive(prost::Oneof)]
enum Content {
    #[prost(message, tag = 2)]
    History(History),
    #[prost(message, tag = 3)]
    Summary(Update),
    #[prost(message, tag = 17)]
    Run(Box<RunRecord>),
    #[prost(message, tag = 18)]
    Exit(RunExit),
}

#[derive(Message)]
struct RunRecord {
    #[prost(string, tag = 1)]
    run_id: String,
    #[prost(string, tag = 2)]
    entity: String,
    #[prost(string, tag = 3)]
    project: String,
    #[prost(message, optional, tag = 4)]
    config: Option<Update>,
    #[prost(string, tag = 6)]
    run_group: String,
    #[prost(string, tag = 7)]
    job_type: String,
    #[prost(string, tag = 8)]
    display_name: String,
    #[prost(string, tag = 9)]
    notes: String,
    #[prost(string, repeated, tag = 10)]
    tags: Vec<String>,
    #[prost(message, optional, tag = 17)]
    start_time: Option<Timestamp>,
}

#[derive(Message)]
struct Timestamp {
    #[prost(int64, tag = 1)]
    seconds: i64,
}

/// A `ConfigRecord` or a `SummaryRecord`.
#[derive(Message)]
struct Update {
    #[prost(message, repeated, tag = 1)]
    update: Vec<Item>,
}

#[derive(Message)]
struct History {
    #[prost(message, repeated, tag = 1)]
    item: Vec<Item>,
    #[prost(message, optional, tag = 2)]
    step: Option<HistoryStep>,
}

#[derive(Message)]
struct HistoryStep {
    #[prost(int64, tag = 1)]
    num: i64,
}

/// A `ConfigItem`, a `HistoryItem` or a `SummaryItem`.
#[derive(Message)]
struct Item {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 16)]
    value_json: String,
}

#[derive(Message)]
struct RunExit {
    #[prost(int32, tag = 1)]
    code: i32,
    /// In seconds, for clients that do not know the next field.
    #[prost(int32, tag = 2)]
    runtime: i32,
    #[prost(int64, tag = 4)]
    relative_time_ms: i64,
}
