//! Weights & Biases: a record on disk that `wandb sync` uploads, and unless it is offline the same rows live.

mod live;
mod record;
mod settings;
mod transaction_log;

use std::io;
use std::path::{Path, PathBuf};

use self::live::LiveRun;
use self::record::OfflineRecord;
use self::settings::Settings;
use super::http::{Client, variable};
use super::rows::Row;
use super::upload::{RunStatus, TrackedRun, Uploads};
use super::{Values, grouped_name};

const DEFAULT_PROJECT: &str = "hasten";
const LONGEST_NAME: usize = 128;

/// W&B as the environment sets it up. Nothing has been contacted.
#[derive(Clone)]
pub struct Wandb {
    /// `None` if it is offline.
    client: Option<Client>,
    entity: Option<String>,
    project: Option<String>,
}

/// A run in W&B's terms.
#[derive(Clone)]
struct WandbRun {
    tracked: TrackedRun,
    id: String,
    /// The team or the user. `None` is the key's default.
    entity: Option<String>,
    project: String,
    display_name: String,
    group: Option<String>,
    job_type: Option<String>,
    notes: Option<String>,
    tags: Vec<String>,
}

impl Wandb {
    /// From the `WANDB_` variables, and from what `wandb login` and `wandb offline` have stored. `None` if W&B is disabled
    /// there. An error says what to set.
    pub fn from_env(project: Option<&str>) -> Result<Option<Self>, String> {
        let settings = Settings::read();
        let client = match settings.get("mode").as_deref() {
            None | Some("online" | "run") => Some(settings.client()?),
            Some("offline" | "dryrun") => None,
            Some("disabled") => return Ok(None),
            Some(other) => return Err(format!("WANDB_MODE is {other:?}. Set it to online, offline or disabled.")),
        };
        let wandb = Self { client, entity: settings.get("entity"), project: settings.get("project") };
        check_name("a W&B project's name", project.or(wandb.project.as_deref()), "/\\#?%:")?;
        check_name("WANDB_RUN_ID", variable("WANDB_RUN_ID").as_deref(), ":;,#?/'")?;
        Ok(Some(wandb))
    }

    /// Starts the threads that log the run. Its record goes in `wandb`, below `WANDB_DIR` or else below `folder`.
    pub fn start(&self, run: &TrackedRun, folder: &Path, uploads: &mut Uploads) -> io::Result<()> {
        let tags = variable("WANDB_TAGS").unwrap_or_default();
        let run = WandbRun {
            tracked: run.clone(),
            id: variable("WANDB_RUN_ID").unwrap_or_else(|| run.id.clone()),
            entity: self.entity.clone(),
            project: run.project.as_deref().or(self.project.as_deref()).unwrap_or(DEFAULT_PROJECT).to_owned(),
            display_name: run.name.clone().or_else(|| variable("WANDB_NAME")).unwrap_or(run.default_name.clone()),
            group: variable("WANDB_RUN_GROUP"),
            job_type: variable("WANDB_JOB_TYPE"),
            notes: variable("WANDB_NOTES"),
            tags: tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).map(str::to_owned).collect(),
        };
        let root = variable("WANDB_DIR").map_or_else(|| folder.to_owned(), PathBuf::from);
        uploads.add(OfflineRecord::new(run.clone(), root.join("wandb"), self.client.is_none()))?;
        if let Some(client) = &self.client {
            uploads.add(LiveRun::new(client.clone(), run))?;
        }
        Ok(())
    }
}

/// The rules are those of W&B's client.
fn check_name(what: &str, name: Option<&str>, reserved: &str) -> Result<(), String> {
    if let Some(name) = name
        && (name.chars().count() > LONGEST_NAME || name.chars().any(|character| reserved.contains(character)))
    {
        return Err(format!(
            "{what} may have {LONGEST_NAME} characters and none of {reserved} among them, and is {name:?}. Choose another."
        ));
    }
    Ok(())
}

impl WandbRun {
    /// A row of W&B's history, whose step is the run's own.
    fn history(&self, row: &Row) -> Values {
        let mut history = Values::new();
        history.insert("_step".to_owned(), row.step.into());
        history.insert("_runtime".to_owned(), row.seconds.into());
        history.insert("_timestamp".to_owned(), self.tracked.timestamp(row).into());
        for (name, value) in &row.values {
            history.insert(grouped_name(name), value.clone());
        }
        history
    }
}

/// W&B's client gives 255 after Ctrl-C.
fn exit_code(status: RunStatus) -> i32 {
    match status {
        RunStatus::Finished => 0,
        RunStatus::Killed => 255,
        RunStatus::Failed => 1,
    }
}
