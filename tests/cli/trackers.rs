//! MLflow and W&B, against a stand-in. `tests/tracker_peers.rs` has the real server and the real client.

use super::tracker_server::{Health, Server, isolate, logged_curve};
use super::*;

const JOB: &str =
    "--model smollm2 --data chat.jsonl --output out --batch-size 1 --lr-schedule constant --warmup-steps 0";
const BOTH: &str = "--tracker mlflow,wandb";
const SECRET: &str = "hunter2";

fn command(scratch: &Scratch, server: &Server, arguments: &str) -> Command {
    let mut command = scratch.command(&format!("{JOB} {arguments}"));
    isolate(&mut command, &scratch.path(""));
    command.envs([("MLFLOW_TRACKING_URI", &server.url), ("WANDB_BASE_URL", &server.url)]);
    command.envs([("MLFLOW_TRACKING_TOKEN", SECRET), ("WANDB_API_KEY", SECRET)]);
    command
}

fn finetune(scratch: &Scratch, server: &Server, arguments: &str) -> Outcome {
    Outcome::of(&mut command(scratch, server, arguments))
}

/// Each tracker has one run, with each step of `out` once.
#[track_caller]
fn assert_has_the_run(scratch: &Scratch, server: &Server, status: &str, exit_code: i64) {
    let state = server.state();
    assert_eq!((state.mlflow_runs.len(), state.wandb_runs.len()), (1, 1));
    let mlflow = &state.mlflow_runs[0];
    let wandb = state.wandb_runs.values().next().unwrap();
    let losses = logged_curve(&scratch.path("out"), "loss");
    assert_eq!(mlflow.curve("loss"), losses);
    assert_eq!(wandb.curve("train/loss"), losses);
    assert_eq!(wandb.summary["train/loss"], losses[losses.len() - 1].1);
    assert_eq!((mlflow.status.as_str(), wandb.exit_code), (status, Some(exit_code)));
}

fn wait_until(process: &mut Child, condition: impl Fn() -> bool) {
    while !condition() {
        assert!(process.try_wait().unwrap().is_none(), "the run has ended");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_resume_is_the_same_run_with_no_step_twice_and_overwrite_is_another() {
    let scratch = Scratch::new();
    let server = Server::start();
    scratch.write("held.jsonl", r#"{"prompt": "private question", "completion": "private answer"}"#);
    let job =
        format!("{BOTH} --save-every 2 --eval-data held.jsonl --eval-every 2 --max-new-tokens 2 --system private");
    let first = finetune(&scratch, &server, &format!("{job} --max-steps 4 --run-name first --tracker-project tests"));
    assert!(!first.ends(0, &["MLflow: http://", "W&B: the run team/tests/"]).stderr.contains(SECRET));

    std::fs::remove_dir_all(scratch.path("out/checkpoints/step-4")).unwrap();
    finetune(&scratch, &server, &format!("{job} --max-steps 6 --resume")).ends(0, &["already has steps after step 2"]);
    assert_has_the_run(&scratch, &server, "FINISHED", 0);
    {
        let state = server.state();
        let mlflow = &state.mlflow_runs[0];
        let wandb = state.wandb_runs.values().next().unwrap();
        let scores = logged_curve(&scratch.path("out"), "eval_loss");
        assert_eq!([mlflow.curve("eval_loss"), wandb.curve("eval/loss")], [scores.clone(), scores]);
        assert_eq!([&mlflow.created["run_name"], &wandb.settings["displayName"]], ["first"; 2]);
        assert_eq!([mlflow.experiment.as_str(), wandb.settings["project"].as_str().unwrap()], ["tests"; 2]);
        assert!(mlflow.params.contains(&serde_json::json!({ "key": "model", "value": "smollm2" })));
        for request in &state.requests {
            let (head, body) = request.split_once("\r\n\r\n").unwrap();
            assert!(head.contains("Bearer hunter2") || head.contains("Basic YXBpOmh1bnRlcjI="), "{head}");
            assert!(!body.contains("private") && !body.contains(SECRET), "{body}");
        }
    }

    finetune(&scratch, &server, &format!("{BOTH} --max-steps 1 --overwrite")).ends(0, &[]);
    let state = server.state();
    assert_eq!((state.mlflow_runs.len(), state.wandb_runs.len()), (2, 2));
    assert_eq!(state.mlflow_runs[1].created["run_name"], "out");
}

#[test]
fn an_outage_gets_one_warning_and_is_made_up_and_a_signal_is_a_kill() {
    let scratch = Scratch::new();
    let server = Server::start();
    server.state().health = Health::Answers("503 Unavailable".to_owned());
    let mut process = spawn(&mut command(&scratch, &server, &format!("{BOTH} --max-steps 1000000")));
    scratch.wait_for_steps("out", 3, &mut process);
    wait_until(&mut process, || server.state().requests.len() >= 2);
    server.state().health = Health::Up;
    wait_until(&mut process, || server.state().mlflow_runs.first().is_some_and(|run| !run.metrics.is_empty()));
    signal(&process, Signal::TERM);

    let stderr = ended(process).ends(143, &["cannot log to MLflow", "cannot log to W&B", "503"]).stderr;
    assert_eq!(stderr.matches("cannot log to").count(), 2, "{stderr}");
    assert_has_the_run(&scratch, &server, "KILLED", 255);
}

#[test]
fn a_server_that_hangs_holds_up_no_step_and_a_resume_sends_the_run() {
    let scratch = Scratch::new();
    let server = Server::start();
    server.state().health = Health::Hangs;
    let job = format!("{BOTH} --max-steps 10 --save-every 1");
    finetune(&scratch, &server, &job).ends(0, &["Warning: MLflow is slow", "has reached MLflow or W&B", "--resume"]);
    assert!(server.state().requests.len() < 10);

    server.state().health = Health::Up;
    finetune(&scratch, &server, &format!("{job} --resume")).ends(0, &["has trained to its end"]);
    assert_has_the_run(&scratch, &server, "FINISHED", 0);
}

#[test]
fn lost_answers_repeat_nothing_and_an_error_is_a_failure() {
    let scratch = Scratch::new();
    let server = Server::start();
    server.state().health = Health::LosesAnswers;
    finetune(&scratch, &server, "--tracker mlflow --max-steps 50 --lr 1e30").ends(1, &["cannot log to MLflow"]);
    let state = server.state();
    let [run] = &state.mlflow_runs[..] else { panic!("there are {} runs", state.mlflow_runs.len()) };
    assert_eq!(run.curve("loss"), logged_curve(&scratch.path("out"), "loss"));
    assert_eq!(run.status, "FAILED");
}

#[test]
fn credentials_follow_no_redirect_and_are_not_shown() {
    let scratch = Scratch::new();
    let [server, elsewhere] = [Server::start(), Server::start()];
    server.state().health = Health::Answers(format!("307 Moved\r\nlocation: {}", elsewhere.url));
    let host = server.url.trim_start_matches("http://");
    scratch.write("netrc", format!("machine other\n password wrong\nmachine {host}\n login user\n password {SECRET}"));
    let mut job = command(&scratch, &server, &format!("{BOTH} --max-steps 1"));
    job.env_remove("MLFLOW_TRACKING_TOKEN").env_remove("WANDB_API_KEY");
    job.env("MLFLOW_TRACKING_URI", format!("http://api:{SECRET}@{host}"));

    assert!(!Outcome::of(&mut job).ends(0, &["redirects (307)"]).stderr.contains(SECRET));
    assert!(server.state().requests.iter().all(|request| request.contains("Basic YXBpOmh1bnRlcjI=")));
    assert!(elsewhere.state().requests.is_empty());
}

#[test]
fn unusable_settings_are_refused_and_nothing_is_contacted_unasked() {
    let scratch = Scratch::new();
    let server = Server::start();
    let cases = [
        ("MLFLOW_TRACKING_URI", "", "mlflow server"),
        ("MLFLOW_TRACKING_URI", "file:./mlruns", "no http or https address"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:hunter2@localhost/runs", "no http or https address"),
        ("MLFLOW_TRACKING_SERVER_CERT_PATH", "chat.jsonl", "holds no certificate"),
        ("WANDB_API_KEY", "", "WANDB_MODE=offline"),
        ("WANDB_MODE", "sometimes", "online, offline or disabled"),
        ("WANDB_PROJECT", "a/b", "project's name"),
    ];
    for (name, value, words) in cases {
        let outcome = Outcome::of(command(&scratch, &server, BOTH).env(name, value));
        assert!(!outcome.stderr.contains(SECRET));
        outcome.refused(&[words]);
    }
    finetune(&scratch, &server, &format!("{BOTH} --dry-run")).ends(0, &[]);
    let mut dry_run = command(&scratch, &server, &format!("{BOTH} --dry-run"));
    Outcome::of(dry_run.env_remove("WANDB_API_KEY")).ends(0, &["a real run would be refused"]);

    // This is what `wandb offline` writes.
    std::fs::create_dir(scratch.path("wandb")).unwrap();
    scratch.write("wandb/settings", "[default]\nmode = offline\n");
    finetune(&scratch, &server, "--tracker wandb --max-steps 1").ends(0, &["wandb sync out/wandb/offline-run-"]);
    assert!(server.state().requests.is_empty());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn only_rank_0_logs() {
    let scratch = Scratch::new();
    let server = Server::start();
    finetune(&scratch, &server, &format!("{BOTH} --max-steps 3 --num-processes 2 batch_size=2")).ends(0, &[]);
    assert_has_the_run(&scratch, &server, "FINISHED", 0);
}
