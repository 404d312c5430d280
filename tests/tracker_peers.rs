//! A real MLflow server, and W&B's own client. Nothing leaves loopback.
//!
//! `TRACKERS_PYTHON` names a Python that has the packages in `.ci/tracker-requirements.txt`.

#[expect(dead_code, reason = "the quick tests use the rest")]
mod tracker_server;

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};
use tracker_server::{Server, isolate, logged_curve};

/// W&B's client takes no shorter key.
const KEY: &str = "0123456789012345678901234567890123456789";

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Gives what it printed.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("cannot log"), "{command:?}:\n{log}");
    String::from_utf8(output.stdout).unwrap()
}

fn python(folder: &Path) -> Command {
    let python = std::env::var_os("TRACKERS_PYTHON").expect("set TRACKERS_PYTHON to a Python with MLflow and W&B");
    let mut command = Command::new(std::path::absolute(python).unwrap());
    isolate(&mut command, folder).current_dir(folder).env("HOME", folder);
    // Or a server that has failed to start would be tried for minutes.
    command.env("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0");
    command.envs([("MLFLOW_DISABLE_TELEMETRY", "true"), ("DO_NOT_TRACK", "true"), ("WANDB_ERROR_REPORTING", "false")]);
    command
}

/// The steps are the same however many follow them.
fn finetune(folder: &Path, arguments: &str) -> Command {
    let held_out = folder.join("held.jsonl");
    std::fs::write(&held_out, r#"{"prompt": "hi", "completion": "yo"}"#).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hasten"));
    isolate(&mut command, folder).current_dir(folder).envs([("HASTEN_DEVICE", "cpu"), ("OMP_NUM_THREADS", "1")]);
    command.arg("finetune").arg("--model").arg(project("tests/fixtures/smollm2"));
    command.arg("--data").arg(project("samples/chat.jsonl")).arg("--eval-data").arg(held_out);
    let job = "--output out --batch-size 1 --lr-schedule constant --warmup-steps 0 --max-new-tokens 2 --eval-every 40 \
               --save-every 40 --run-name trial --tracker-project tests";
    command.args(job.split_whitespace()).args(arguments.split_whitespace());
    command
}

/// As if the run had been killed after its last step, and before that step's checkpoint.
fn go_back_to_step_80(folder: &Path) {
    std::fs::remove_dir_all(folder.join("out/checkpoints/step-120")).unwrap();
}

struct MlflowServer(Child);

impl Drop for MlflowServer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn an_mlflow_server_shows_the_curves_of_a_resumed_run() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let script = project("tests/python/mlflow_peer.py");
    // Requests wait in the socket until the server has started.
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let _server = MlflowServer(python(folder).arg(&script).arg("serve").stdin(OwnedFd::from(socket)).spawn().unwrap());
    let shown = || {
        let runs = run(python(folder).arg(&script).arg("show").env("MLFLOW_TRACKING_URI", &url));
        serde_json::from_str::<Vec<Value>>(&runs).unwrap()
    };
    assert!(shown().is_empty());

    run(finetune(folder, "--tracker mlflow --max-steps 120").env("MLFLOW_TRACKING_URI", &url));
    go_back_to_step_80(folder);
    run(finetune(folder, "--tracker mlflow --max-steps 160 --resume").env("MLFLOW_TRACKING_URI", &url));

    let [shown] = &shown()[..] else { panic!("the resume is not the same run") };
    assert_eq!([&shown["experiment"], &shown["name"], &shown["status"]], ["tests", "trial", "FINISHED"]);
    assert_eq!([&shown["params"]["steps"], &shown["tags"]["resumed.steps"]], ["120", "160"]);
    for key in ["loss", "grad_norm", "lr", "eval_loss"] {
        assert_eq!(shown["curves"][key], json!(logged_curve(&folder.join("out"), key)), "{key}");
    }
}

fn sync(folder: &Path, server: &Server) {
    let mut client = python(folder);
    run(client
        .args(["-m", "wandb", "sync", "out/wandb"])
        .envs([("WANDB_BASE_URL", &*server.url), ("WANDB_API_KEY", KEY)]));
}

#[test]
fn wandb_s_client_uploads_from_the_offline_record_what_hasten_sends_live() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let [synced, live] = [Server::start(), Server::start()];
    let train = |arguments: &str, mode: &str| {
        let mut command = finetune(folder, &format!("--tracker wandb {arguments}"));
        command.envs([("WANDB_MODE", mode), ("WANDB_BASE_URL", &live.url), ("WANDB_API_KEY", KEY)]);
        run(command.envs([("WANDB_TAGS", "a,b"), ("WANDB_RUN_GROUP", "sweep"), ("WANDB_JOB_TYPE", "sft")]));
    };
    // One resume comes before an upload, and one after. The first file is longer than a block of its format.
    train("--max-steps 120", "offline");
    go_back_to_step_80(folder);
    train("--max-steps 160 --resume", "offline");
    sync(folder, &synced);
    train("--max-steps 200 --resume", "offline");
    sync(folder, &synced);
    assert!(live.state().requests.is_empty());
    train("--max-steps 200 --resume", "online");

    let [synced, live] = [synced.state(), live.state()];
    assert!(synced.wandb_runs.len() == 1 && synced.wandb_runs.keys().eq(live.wandb_runs.keys()));
    let [theirs, ours] = [&synced, &live].map(|state| state.wandb_runs.values().next().unwrap());
    assert_eq!(theirs.curve("train/loss"), logged_curve(&folder.join("out"), "loss"));
    assert_eq!(theirs.curve("eval/loss"), logged_curve(&folder.join("out"), "eval_loss"));
    assert_eq!([theirs.exit_code, ours.exit_code], [Some(0); 2]);

    assert_eq!(theirs.history.len(), ours.history.len());
    let their_rows = theirs.history.iter().chain([&theirs.summary]);
    for (their_row, our_row) in their_rows.zip(ours.history.iter().chain([&ours.summary])) {
        for (key, value) in our_row.as_object().unwrap().iter().filter(|(key, _)| *key != "_wandb") {
            // The client keeps only the milliseconds of that one.
            let tolerance = if key == "_runtime" { 0.002 } else { 0.0 };
            assert!(
                (their_row[key].as_f64().unwrap() - value.as_f64().unwrap()).abs() <= tolerance,
                "{key} in {their_row}"
            );
        }
    }
    for key in ["project", "displayName", "tags", "groupName", "jobType"] {
        assert!(theirs.settings[key] == ours.settings[key] && !ours.settings[key].is_null(), "{key}");
    }
    let config = |settings: &Value| serde_json::from_str::<Value>(settings["config"].as_str().unwrap()).unwrap();
    let mut their_config = config(&theirs.settings);
    their_config.as_object_mut().unwrap().remove("_wandb");
    assert_eq!(their_config["steps"]["value"], 200);
    for (key, value) in config(&ours.settings).as_object().unwrap() {
        let [theirs, ours] = [&their_config[key]["value"], &value["value"]];
        assert!(theirs == ours || (ours.is_number() && theirs.as_f64() == ours.as_f64()), "{key}");
    }
}
