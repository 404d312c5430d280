//! Reward functions written in Python, as for TRL. `python/reward_worker.py` calls them, in a child process.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hasten::torch::{Setup, printable};
use hasten_data::Record;
use serde::Deserialize;
use serde_json::{Value, json};

use super::worker::{Failure, Worker};
use super::{Group, KINDS, Progress, Reward, Scored};
use crate::data::{columns, with_numbers};

const WORKER_SOURCE: &str = include_str!("../../python/reward_worker.py");
/// The keywords that a function gets besides the record's columns.
const KEYWORDS: [&str; 6] = ["prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"];
/// Importing torch alone can take longer than a limit that suits the calls.
const SHORTEST_IMPORT_TIMEOUT: Duration = Duration::from_mins(1);

/// `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
pub(super) struct Target {
    source: String,
    /// Empty for a file alone, which is imported only to list its functions.
    function: String,
}

impl Target {
    pub(super) fn parse(spec: &str) -> Option<Self> {
        let (source, function) = if is_python_file(spec) { (spec, "") } else { spec.rsplit_once(':')? };
        let is_module = source.split('.').all(|part| {
            !part.is_empty() && part.chars().all(|character| character.is_alphanumeric() || character == '_')
        });
        (is_python_file(source) || is_module).then(|| Self { source: source.to_owned(), function: function.to_owned() })
    }
}

fn is_python_file(source: &str) -> bool {
    Path::new(source).extension().is_some_and(|extension| extension == "py")
}

/// The worker's first message.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Loaded {
    /// With the function's parameters that have no default.
    Ready(Vec<String>),
    NoModule,
    /// With the functions that there are.
    NoFunction(Vec<String>),
    Raised(String),
}

/// The worker's message for one group.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Scored(GroupScores),
    Raised(String),
    /// What the function returned, and why that will not do.
    Returned(String),
}

#[derive(Deserialize)]
struct GroupScores {
    rewards: Vec<Option<f64>>,
    metrics: Vec<(String, f64)>,
}

pub(super) struct PythonReward {
    python: PathBuf,
    target: Target,
    timeout: Duration,
    /// The function's parameters that only a column can fill.
    required_columns: Vec<String>,
    /// Empty after a failure, until the next `score` starts another.
    worker: Cell<Option<Worker>>,
}

impl PythonReward {
    /// Imports the function. A problem is worded to follow the flag.
    pub(super) fn open(target: Target, timeout: Duration) -> Result<Self, String> {
        if is_python_file(&target.source) && !Path::new(&target.source).is_file() {
            return Err(format!("there is no file {}. A relative path starts at the working folder.", target.source));
        }
        let python =
            Setup::from_env().and_then(|setup| setup.python_executable()).map_err(|error| error.to_string())?;
        let Some(python) = python else {
            return Err(
                "it needs Python, and none was found. Put `python3` on PATH, or activate an environment.".into()
            );
        };
        let (worker, mut required_columns) = start(&python, &target, timeout)?;
        required_columns.retain(|name| !KEYWORDS.contains(&name.as_str()));
        Ok(Self { python, target, timeout, required_columns, worker: Cell::new(Some(worker)) })
    }

    /// A problem comes with the index of its group.
    fn call(&self, groups: &[Group], progress: Progress) -> Result<Scored, (usize, String)> {
        // Any early return drops the worker, so that no later request can read the replies to this one.
        let mut worker = match self.worker.take() {
            Some(worker) => worker,
            None => start(&self.python, &self.target, self.timeout).map_err(|problem| (0, problem))?.0,
        };
        worker.send(&request(groups, progress), self.timeout).map_err(|failure| (0, self.describe(&failure)))?;
        let mut rewards = Vec::new();
        let mut logged = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let scores = self.receive_scores(&mut worker, group).map_err(|problem| (index, problem))?;
            rewards.push(scores.rewards);
            logged.extend(scores.metrics);
        }
        self.worker.set(Some(worker));
        Ok(Scored { rewards, metrics: mean_by_name(logged) })
    }

    fn receive_scores(&self, worker: &mut Worker, group: &Group) -> Result<GroupScores, String> {
        match worker.receive(self.timeout).map_err(|failure| self.describe(&failure))? {
            Reply::Scored(scores) => Ok(scores),
            Reply::Returned(what) => Err(format!(
                "it returned {what}. Return a list with a finite number for each completion, or None where the reward \
                 does not apply."
            )),
            Reply::Raised(traceback) => {
                self.check(group.columns).map_err(|problem| format!("the record {problem}"))?;
                Err(format!(
                    "it raised an exception.\n{traceback}\nCorrect the function, or have it return None for what it \
                     cannot score. Besides its prompt, the record has {}.",
                    columns::describe(group.columns)
                ))
            }
        }
    }

    fn describe(&self, failure: &Failure) -> String {
        describe_failure(failure, "it", self.timeout)
    }
}

impl Reward for PythonReward {
    fn name(&self) -> &str {
        &self.target.function
    }

    fn check(&self, columns: &Record) -> Result<(), String> {
        let Some(missing) = self.required_columns.iter().find(|name| !columns.contains_key(*name)) else {
            return Ok(());
        };
        Err(printable(&format!(
            "has no `{missing}`, which the reward `{}` takes; besides its prompt, it has {}. A function gets each \
             column by its exact name, and also {}. Rename the parameter, or give it a default.",
            self.name(),
            columns::describe(columns),
            KEYWORDS.join(", ")
        )))
    }

    fn score(&self, groups: &[Group], progress: Progress) -> Result<Scored, String> {
        if groups.is_empty() {
            return Ok(Scored { rewards: Vec::new(), metrics: Vec::new() });
        }
        self.call(groups, progress).map_err(|(index, problem)| {
            printable(&format!("the reward `{}` failed on {}: {problem}", self.name(), groups[index].place))
        })
    }
}

impl Drop for PythonReward {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.finish();
        }
    }
}

/// Starts a worker, and waits until it has imported the function. Also gives the parameters that have no default.
fn start(python: &Path, target: &Target, timeout: Duration) -> Result<(Worker, Vec<String>), String> {
    let Target { source, function } = target;
    let kind = if is_python_file(source) { "file" } else { "module" };
    let mut command = Command::new(python);
    // Unbuffered, so that what the function printed before a crash is seen.
    command.args(["-u", "-c", WORKER_SOURCE, kind, source, function]);
    // Otherwise the order of a set of strings would differ between ranks, and after resuming.
    if std::env::var_os("PYTHONHASHSEED").is_none() {
        command.env("PYTHONHASHSEED", "0");
    }
    let python = python.display();
    let mut worker = Worker::spawn(command).map_err(|error| format!("{python} cannot be started: {error}."))?;
    let timeout = timeout.max(SHORTEST_IMPORT_TIMEOUT);
    match worker.receive(timeout) {
        Ok(Loaded::Ready(required)) => Ok((worker, required)),
        Ok(Loaded::NoModule) => {
            Err(format!("`{source}` is neither a built-in reward nor a module that {python} has. {KINDS}"))
        }
        Ok(Loaded::NoFunction(names)) => Err(describe_missing_function(target, &names)),
        Ok(Loaded::Raised(traceback)) => Err(format!(
            "{source} cannot be imported.\n{traceback}\nCorrect it, or install what it needs for {python}."
        )),
        Err(failure) => Err(describe_failure(&failure, &format!("importing {source}"), timeout)),
    }
}

fn describe_missing_function(target: &Target, names: &[String]) -> String {
    let Target { source, function } = target;
    let Some(first) = names.first() else {
        return format!("{source} has no functions. Define one, as in `def reward(completions, **kwargs):`.");
    };
    let names = names.join(", ");
    if function.is_empty() {
        format!("name a function too, as in `--reward {source}:{first}`. It has {names}.")
    } else {
        format!("{source} has no function `{function}`. It has {names}.")
    }
}

fn describe_failure(failure: &Failure, subject: &str, timeout: Duration) -> String {
    match failure {
        Failure::TimedOut => format!(
            "{subject} took longer than {} s, and was stopped. If it needs longer, raise --reward-timeout.",
            timeout.as_secs_f64()
        ),
        Failure::Ended(status) => format!(
            "{subject} ended its Python process ({status}). Look for a call of `os._exit`, a crash in a library or a \
             lack of memory, and run such code in a subprocess."
        ),
        Failure::Io(error) => format!(
            "{subject} broke the connection to its Python process ({error}). It must leave alone the file descriptors \
             that it did not open."
        ),
    }
}

fn request(groups: &[Group], progress: Progress) -> Value {
    let group_to_json = |group: &Group| {
        let texts: Vec<_> = group.completions.iter().map(|completion| &completion.text).collect();
        let ids: Vec<_> = group.completions.iter().map(|completion| &completion.ids).collect();
        let columns = with_numbers(group.columns, group.numeric_columns);
        json!({"prompt": group.prompt, "columns": columns, "completions": texts, "completion_ids": ids})
    };
    json!({
        "trainer_state": {"global_step": progress.step, "max_steps": progress.total_steps, "epoch": progress.epoch},
        "groups": groups.iter().map(group_to_json).collect::<Vec<_>>(),
    })
}

fn mean_by_name(mut logged: Vec<(String, f64)>) -> Vec<(String, f64)> {
    logged.sort_by(|left, right| left.0.cmp(&right.0));
    let mut means = Vec::new();
    for entries in logged.chunk_by(|left, right| left.0 == right.0) {
        let sum: f64 = entries.iter().map(|(_, value)| value).sum();
        means.push((printable(&entries[0].0), sum / entries.len() as f64));
    }
    means
}
