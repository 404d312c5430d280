//! MLflow and W&B for one run: their settings, the run's id and parameters, and how it ended.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use hasten::torch::note;
use hasten::{Error, Result, refuse};
use hasten_report::{Mlflow, RunStatus, TrackedRun, Uploads, Values, Wandb};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::announce::say;
use super::flags::Flags;
use super::output::Output;
use super::plan::TrainingPlan;
use super::tracker_flags::{TrackerFlags, TrackerKind};
use crate::Options;

/// In the output folder.
const IDENTITY_FILE: &str = ".hasten-tracking.json";
/// The longest that a finished run waits for a server that is still taking its rows.
const WAIT_WHEN_FINISHED: Duration = Duration::from_secs(20);
/// A scheduler follows its signal with a kill.
const WAIT_WHEN_STOPPED: Duration = Duration::from_secs(5);
/// The options that are not parameters: texts of the user's, and those that a resume adds or that only say what is shown.
const UNLOGGED_OPTIONS: [&str; 10] = [
    "system",
    "prefix",
    "chat_template_arg",
    "add_tokens",
    "resume",
    "overwrite",
    "json",
    "tracker",
    "run_name",
    "tracker_project",
];

/// It does nothing until it is started, and nothing on any rank but 0.
#[derive(Default)]
pub(super) struct Tracking {
    mlflow: Option<Mlflow>,
    wandb: Option<Wandb>,
    /// The options that the user gave.
    options: Values,
    /// `None` until the metrics are open.
    active: RefCell<Option<ActiveRun>>,
}

struct ActiveRun {
    run: TrackedRun,
    uploads: Uploads,
}

/// What makes a resume the same run, even if it leaves out the names.
#[derive(Deserialize, Serialize)]
struct Identity {
    id: String,
    name: Option<String>,
    project: Option<String>,
}

impl Flags {
    /// Refuses settings that cannot work, and contacts nothing. A job is often planned where its credentials are not, so
    /// a dry run only gets a warning later.
    pub(super) fn check_trackers(&self) -> Result<()> {
        if !self.dry_run && self.engine.settings()?.ranks.rank == 0 {
            Tracking::from_env(&self.trackers).map_err(Error::refused)?;
        }
        Ok(())
    }
}

impl Tracking {
    pub(super) fn new(flags: &Flags, options: &Options) -> Result<Self> {
        if flags.engine.settings()?.ranks.rank != 0 {
            return Ok(Self::default());
        }
        let trackers = &flags.trackers;
        let tracking = match Self::from_env(trackers) {
            Ok(tracking) => tracking,
            Err(problem) if flags.dry_run => {
                say(format_args!("Warning: a real run would be refused for {problem}"));
                return Ok(Self::default());
            }
            Err(problem) => refuse!("{problem}"),
        };
        if trackers.has(TrackerKind::Wandb) && tracking.wandb.is_none() {
            say("Notice: WANDB_MODE is disabled, so nothing is logged to W&B");
        }
        let has_names = trackers.run_name.is_some() || trackers.tracker_project.is_some();
        if has_names && !trackers.has(TrackerKind::Mlflow) && !trackers.has(TrackerKind::Wandb) {
            say("Notice: --run-name and --tracker-project do nothing without --tracker mlflow or --tracker wandb");
        }
        Ok(Self { options: given_options(options), ..tracking })
    }

    fn from_env(flags: &TrackerFlags) -> Result<Self, String> {
        let mut tracking = Self::default();
        if flags.has(TrackerKind::Mlflow) {
            tracking.mlflow = Some(Mlflow::from_env().map_err(|problem| format!("--tracker mlflow: {problem}"))?);
        }
        if flags.has(TrackerKind::Wandb) {
            let wandb = Wandb::from_env(flags.tracker_project.as_deref());
            tracking.wandb = wandb.map_err(|problem| format!("--tracker wandb: {problem}"))?;
        }
        Ok(tracking)
    }

    /// Follows the metrics, which hold the steps up to `step`. A failure is only a warning.
    pub(super) fn start(&self, plan: &TrainingPlan, output: &Output, step: usize) {
        if let Err(error) = self.try_start(plan, output, step) {
            note(format_args!("Warning: {error}. Training goes on without MLflow and W&B."));
        }
    }

    fn try_start(&self, plan: &TrainingPlan, output: &Output, step: usize) -> io::Result<()> {
        let path = output.folder().join(IDENTITY_FILE);
        // Even a run with no tracker does this, or its resume could go on with the curves of the run before it.
        if step == 0 && path.exists() {
            fs_err::remove_file(&path)?;
        }
        if self.mlflow.is_none() && self.wandb.is_none() {
            return Ok(());
        }
        let mut identity = Identity::read(&path)?.unwrap_or_else(Identity::new);
        identity.name = plan.flags.trackers.run_name.clone().or(identity.name);
        identity.project = plan.flags.trackers.tracker_project.clone().or(identity.project);

        let folder = fs_err::canonicalize(output.folder())?;
        let run = TrackedRun {
            id: identity.id,
            name: identity.name,
            default_name: folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            project: identity.project,
            started: plan.started,
            resumed_after: step,
            parameters: self.parameters(plan),
        };
        self.follow(run, output)
    }

    /// Goes on with the same run after its metrics, or their whole folder, were lost and written again.
    pub(super) fn follow_restored(&self, output: &Output, step: usize) -> io::Result<()> {
        let Some(ActiveRun { run, uploads }) = self.active.take() else { return Ok(()) };
        drop(uploads);
        self.follow(TrackedRun { resumed_after: step, ..run }, output)
    }

    fn follow(&self, run: TrackedRun, output: &Output) -> io::Result<()> {
        let identity = Identity { id: run.id.clone(), name: run.name.clone(), project: run.project.clone() };
        identity.write(output.folder())?;
        let mut uploads = Uploads::new(output.read_metrics()?, run.resumed_after);
        if let Some(mlflow) = &self.mlflow {
            mlflow.start(&run, &mut uploads)?;
        }
        if let Some(wandb) = &self.wandb {
            wandb.start(&run, output.folder(), &mut uploads)?;
        }
        self.active.replace(Some(ActiveRun { run, uploads }));
        Ok(())
    }

    /// The options that were given, and what the others came to.
    fn parameters(&self, plan: &TrainingPlan) -> Values {
        let flags = plan.flags;
        let mut chosen = json!(plan.report);
        chosen["optimizer"] = flags.optim.optimizer.title().into();
        chosen["weight_decay"] = flags.optim.weight_decay.into();
        chosen["lr_schedule"] = format!("{:?}", flags.lr_schedule).to_lowercase().into();
        chosen["warmup_steps"] = flags.warmup_steps(plan.hyperparameters.steps).into();
        chosen["max_grad_norm"] = flags.max_grad_norm.into();
        chosen["seed"] = flags.engine.seed.into();
        chosen["hasten_version"] = env!("CARGO_PKG_VERSION").into();
        if let Some(lora) = &plan.load_options.lora {
            chosen["lora_rank"] = lora.rank.into();
            chosen["lora_alpha"] = lora.alpha.into();
            chosen["lora_dropout"] = lora.dropout.into();
        }
        for (name, value) in plan.objective.settings() {
            chosen[name.to_lowercase().replace(' ', "_")] = typed(&value);
        }
        let mut parameters = self.options.clone();
        if let Value::Object(chosen) = chosen {
            parameters.extend(chosen);
        }
        parameters
    }

    pub(super) fn take_messages(&self) -> Vec<String> {
        self.active.borrow().as_ref().map(|active| active.uploads.take_messages()).unwrap_or_default()
    }

    /// Tells the trackers how the run ended, and waits a short while for them.
    pub(super) fn finish<T>(&self, outcome: &Result<T>) {
        match outcome {
            Ok(_) => self.finish_as(RunStatus::Finished, WAIT_WHEN_FINISHED),
            Err(Error::Interrupted { .. }) => self.finish_as(RunStatus::Killed, WAIT_WHEN_STOPPED),
            Err(_) => self.finish_as(RunStatus::Failed, WAIT_WHEN_STOPPED),
        }
    }

    /// Sends what the trackers lack of a run that had ended. That is all the work there is, so it may take its time.
    pub(super) fn catch_up(&self, plan: &TrainingPlan, output: &Output) {
        self.start(plan, output, plan.hyperparameters.steps);
        self.end_with(Uploads::catch_up);
    }

    fn finish_as(&self, status: RunStatus, limit: Duration) {
        self.end_with(|uploads| uploads.finish(status, limit));
    }

    /// `wait` gives the services that have not got all of the run.
    fn end_with(&self, wait: impl FnOnce(&Uploads) -> Vec<&'static str>) {
        let Some(ActiveRun { uploads, .. }) = self.active.take() else { return };
        let behind = wait(&uploads);
        for message in uploads.take_messages() {
            note(message);
        }
        if !behind.is_empty() {
            note(format_args!(
                "Notice: not all of the run has reached {}. metrics.jsonl has it, and the same command with --resume \
                 sends the rest.",
                behind.join(" or ")
            ));
        }
    }
}

impl Identity {
    fn new() -> Self {
        // The system seeds the hasher, so the run's own seed has no part in it.
        Self { id: format!("{:016x}", RandomState::new().hash_one(())), name: None, project: None }
    }

    fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs_err::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        match serde_json::from_slice::<Self>(&bytes) {
            // The id becomes part of a path and of a query.
            Ok(identity) if identity.id.chars().all(|character| character.is_ascii_alphanumeric()) => {
                Ok(Some(identity))
            }
            _ => {
                note(format_args!("Warning: {} is damaged, so the trackers get a new run", path.display()));
                Ok(None)
            }
        }
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        // Unlike a plain temporary file, this one gets the usual permissions.
        let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(folder.join(IDENTITY_FILE))?;
        Ok(())
    }
}

fn given_options(options: &Options) -> Values {
    let mut given = Values::new();
    for (key, values) in &options.values {
        let text = values.iter().map(|value| value.to_string_lossy()).collect::<Vec<_>>().join(",");
        // An address may hold a password or a signature.
        if !UNLOGGED_OPTIONS.contains(&key.as_str()) && !text.is_empty() && !text.contains("://") {
            given.insert(key.clone(), typed(&text));
        }
    }
    given
}

/// A number or a boolean stays one, so that W&B can sort runs by it.
fn typed(text: &str) -> Value {
    match serde_json::from_str(text) {
        Ok(value @ (Value::Number(_) | Value::Bool(_))) => value,
        _ => text.into(),
    }
}
