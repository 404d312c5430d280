//! The `hasten` binary, driven in scratch folders.

mod adamw_8bit;
mod as_trained;
mod best_step;
mod chat;
mod checkpoints;
mod classify;
mod conversations;
mod data;
mod defaults;
mod devices;
mod export;
mod generate;
mod grpo;
mod hub;
mod hub_data;
mod imported;
mod kernels;
mod large;
mod lora;
#[path = "../machines/mod.rs"]
mod machines;
mod meaning;
mod merge;
mod mesh;
mod messages;
#[path = "../../crates/hasten-hub/tests/hub/mock.rs"]
mod mock;
mod multi_label;
mod objectives;
mod options;
mod other_tools;
mod output;
#[path = "../ports/mod.rs"]
mod ports;
mod predictions;
mod preferences;
mod processes;
mod profile;
mod qat;
mod quantized;
mod recipes;
mod requeue;
mod scores;
mod self_check;
mod setup;
mod shapes;
mod signals;
mod simulated;
mod sockets;
mod sources;
mod token_cache;
#[path = "../tracker_server/mod.rs"]
mod tracker_server;
mod trackers;
mod training;
mod users_files;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// On the CPU, whatever else the machine has, and on one thread, because the tests run side by side.
fn hasten() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hasten"));
    command.envs([("HASTEN_DEVICE", "cpu"), ("OMP_NUM_THREADS", "1")]);
    command
}

/// What `hasten setup` says of the PyTorch and the bridge that the tests use.
fn working(key: &str) -> &'static str {
    static SETUP: LazyLock<Value> = LazyLock::new(|| Outcome::of(hasten().args(["setup", "--json"])).json());
    SETUP[key].as_str().unwrap()
}

#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Asserts the exit status, and that stderr has each of the words.
    #[track_caller]
    fn ends(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} are not all in:\n{}", self.stderr);
        assert!(status == 0 || self.stdout.is_empty(), "a failure printed a result: {}", self.stdout);
        self
    }

    #[track_caller]
    fn refused(self, words: &[&str]) {
        let stderr = self.ends(2, words).stderr;
        assert!(!stderr.contains("Training:"), "refused only after training began:\n{stderr}");
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.ends(0, &[]).stdout).unwrap()
    }
}

/// A working folder in which each tiny checkpoint and each sample is at hand by its name.
struct Scratch(TempDir);

const TRANSLATE: &str = "--model t5 --data fr-en.jsonl --source fr --target en";
const CHAT: &str = "--model smollm2 --data chat.jsonl";
const LANGUAGES: &str = "--source-lang fra_Latn --target-lang eng_Latn";

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for folder in ["tests/fixtures", "samples"] {
            for entry in std::fs::read_dir(project(folder)).unwrap().map(Result::unwrap) {
                std::os::unix::fs::symlink(entry.path(), scratch.path(entry.file_name())).unwrap();
            }
        }
        scratch
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    /// Makes `edited`, a copy of a checkpoint with some keys of one file replaced.
    fn edited(&self, checkpoint: &str, file: &str, changes: &Value) {
        let mut files = self.files(checkpoint);
        let mut content: Value = serde_json::from_slice(&files[file]).unwrap();
        content.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        files.insert(file.to_owned(), content.to_string().into_bytes());
        std::fs::create_dir(self.path("edited")).unwrap();
        for (name, content) in files {
            self.write(&format!("edited/{name}"), content);
        }
    }

    /// Makes `deep`, a random Llama in which each block is a small part of the whole.
    fn deep(&self, blocks: usize) -> &Self {
        let changes = serde_json::json!({ "num_hidden_layers": blocks });
        self.edited("mistral", "config.json", &changes);
        std::fs::rename(self.path("edited"), self.path("deep")).unwrap();
        let config = serde_json::from_slice(&self.files("deep")["config.json"]).unwrap();
        let mut settings = hasten::Settings::default();
        settings.device = Some(hasten::DeviceKind::Cpu);
        let (accelerator, options) =
            (hasten::Accelerator::new(settings).unwrap(), hasten_models::LoadOptions::default());
        let model = hasten_models::Model::random(&accelerator, &config, &options).unwrap();
        model.parameters().save(self.path("deep/model.safetensors")).unwrap();
        self
    }

    fn hasten(&self, arguments: &str) -> Command {
        let mut command = hasten();
        // Asking Python for its PyTorch is an eighth of a short run, and `setup.rs` tests that.
        if std::env::var_os("HASTEN_TORCH").is_none() {
            command.env("HASTEN_TORCH", working("torch"));
        }
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.hasten(arguments))
    }

    fn command(&self, arguments: &str) -> Command {
        self.hasten(&format!("finetune {arguments}"))
    }

    fn finetune(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Each rank of a job with no launcher, so that a test can signal it.
    fn start_ranks(&self, arguments: &str, size: usize) -> Vec<Child> {
        let port = ports::free_port();
        let start = |rank: usize| {
            let mut command = self.command(arguments);
            command.envs(
                [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", size)].map(|(name, it)| (name, it.to_string())),
            );
            spawn(command.env("MASTER_PORT", &port))
        };
        (0..size).map(start).collect()
    }

    /// Returns when the run in `folder` has logged that many steps.
    #[track_caller]
    fn wait_for_steps(&self, folder: &str, steps: usize, process: &mut Child) {
        let logged =
            || std::fs::read_to_string(self.path(folder).join("metrics.jsonl")).unwrap_or_default().lines().count();
        while logged() < steps {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{:?}",
                std::io::read_to_string(process.stderr.take().unwrap())
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Every element of every tensor in a folder's weights, by name.
    fn weights(&self, folder: &str) -> Vec<f64> {
        let paths = std::fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path());
        let files =
            hasten::WeightFiles::open(paths.filter(|path| path.extension().is_some_and(|it| it == "safetensors")))
                .unwrap();
        files.names().flat_map(|name| files.get(name).unwrap().to_vec::<f64>().unwrap()).collect()
    }

    /// Each step's loss, and then each one's gradient norm.
    fn curve(&self, folder: &str) -> Vec<f64> {
        [self.metric(folder, "loss"), self.metric(folder, "grad_norm")].concat()
    }

    /// Every file of a folder, by name.
    fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = std::fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())).collect()
    }

    /// One key, or `outer/inner`, of each of a run's lines of metrics for a step, or if it starts with `eval_` for a scoring.
    fn metric(&self, folder: &str, key: &str) -> Vec<f64> {
        let lines = std::fs::read_to_string(self.path(folder).join("metrics.jsonl")).unwrap();
        let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let lines = lines.filter(|line| line.get("eval_examples").is_some() == key.starts_with("eval_"));
        lines.map(|line| line.pointer(&format!("/{key}")).unwrap().as_f64().unwrap()).collect()
    }
}

fn spawn(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn signal(process: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(process), signal).unwrap();
}

fn ended(process: Child) -> Outcome {
    process.wait_with_output().unwrap().into()
}

/// The Euclidean distance.
fn distance(first: &[f64], second: &[f64]) -> f64 {
    assert_eq!(first.len(), second.len());
    first.iter().zip(second).map(|(first, second)| (first - second).powi(2)).sum::<f64>().sqrt()
}

#[track_caller]
fn assert_close(ours: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(ours, expected): (&f64, &f64)| (ours - expected).abs() <= tolerance * expected.abs();
    assert!(ours.len() == expected.len() && ours.iter().zip(expected).all(is_close), "{ours:?} is not {expected:?}");
}
