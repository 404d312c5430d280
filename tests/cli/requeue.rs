//! `--resume` finishes whatever is left of a run, also when that is only a scoring or nothing.

use super::*;

const JOB: &str = "--model t5 --data fr-en.jsonl --source fr --target en --batch-size 4 --lr 0.01 --max-steps 3";
/// Long enough for a signal to arrive within it.
const SCORING: &str = "--eval-data fr-en.jsonl --min-new-tokens 30 --max-new-tokens 30";

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_finished_run_is_not_trained_again() {
    for more in ["", "--save-every 2 --eval-data fr-en.jsonl --max-new-tokens 2", "--lora-rank 2 --num-processes 2"] {
        let scratch = Scratch::new();
        let job = format!("{JOB} {more} --output out --resume --json");
        let first = scratch.finetune(&job).json();
        let contents =
            || ["metrics.jsonl", "README.md", "report.html"].map(|name| scratch.read(&format!("out/{name}")));
        let before = contents();
        let outcome = scratch.finetune(&job).ends(0, &["has trained to its end"]);
        assert!(!outcome.stderr.contains("Training:") && !outcome.stderr.contains("Sample:"), "{}", outcome.stderr);
        let again = outcome.json();
        assert_eq!(again["resumed_from"], 3);
        assert_eq!(again["after"].is_object(), more.contains("--eval-data"));
        assert_close(&[again["loss"].as_f64().unwrap()], &[first["loss"].as_f64().unwrap()], 1e-12);
        assert_eq!(contents(), before);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn another_job_does_not_pass_for_a_finished_one() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --output out");
    scratch.finetune(&job).ends(0, &[]);
    let before = scratch.files("out");
    for (change, what) in [("max_steps=4", "number of steps"), ("prefix=Q:", "data"), ("lr=0.1", "update rule")] {
        scratch
            .finetune(&format!("{job} --resume {change}"))
            .refused(&[&format!("the {what} has changed"), "--overwrite"]);
    }
    assert!(scratch.files("out") == before);
    scratch.finetune(&format!("{job} --resume --overwrite max_steps=4")).ends(0, &["step 4/4"]);
    std::fs::remove_file(scratch.path("out/.hasten-record.json")).unwrap();
    scratch.finetune(&format!("{job} --resume max_steps=4")).refused(&["no checkpoint or record"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_run_that_is_killed_in_its_last_scoring_scores_the_saved_model() {
    for more in ["", "--lora-rank 2 --save-every 3"] {
        let scratch = Scratch::new();
        let job = format!("{JOB} {SCORING} {more} --json");
        let whole = scratch.finetune(&format!("{job} --output whole")).json();
        let mut process = spawn(&mut scratch.command(&format!("{job} --output out")));
        scratch.wait_for_steps("out", 4, &mut process);
        let record = || std::fs::read_to_string(scratch.path("out/.hasten-record.json")).unwrap_or_default();
        while !record().contains(r#""saved""#) {
            assert!(process.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        process.kill().unwrap();
        process.wait().unwrap();
        assert!(!scratch.path("out/README.md").exists());

        let resumed =
            scratch.finetune(&format!("{job} --output out --resume")).ends(0, &["has trained to its end"]).json();
        assert_eq!([&resumed["before"], &resumed["after"]], [&whole["before"], &whole["after"]]);
        assert_eq!(scratch.metric("out", "eval_loss"), scratch.metric("whole", "eval_loss"));
        assert_eq!(scratch.read("out/README.md"), scratch.read("whole/README.md"));
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn sharded_processes_score_a_saved_model_as_its_own_run_would_have() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --num-processes 2 --shard full --resume --json");
    let scored = format!("{job} --eval-data fr-en.jsonl --max-new-tokens 2");
    let whole = scratch.finetune(&format!("{scored} --output whole")).json();
    scratch.finetune(&format!("{job} --output out")).ends(0, &[]);
    let resumed = scratch.finetune(&format!("{scored} --output out")).ends(0, &["has trained to its end"]).json();
    assert_eq!([&resumed["before"], &resumed["after"]], [&whole["before"], &whole["after"]]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_scores_that_a_signal_cut_short_are_there_after_a_resume() {
    let scratch = Scratch::new();
    let job = format!("{JOB} {SCORING} --eval-every 1");
    scratch.finetune(&format!("{job} --output whole")).ends(0, &[]);
    let mut process = spawn(&mut scratch.command(&format!("{job} --output out")));
    scratch.wait_for_steps("out", 2, &mut process);
    signal(&process, Signal::TERM);
    ended(process).ends(143, &["after step 1"]);
    assert_eq!(scratch.metric("out", "eval_loss").len(), 1);
    scratch.finetune(&format!("{job} --output out --resume")).ends(0, &[]);
    assert_eq!(scratch.metric("out", "eval_loss"), scratch.metric("whole", "eval_loss"));
}

#[test]
fn a_signal_cuts_the_last_scoring_short() {
    let scratch = Scratch::new();
    let job = format!("{JOB} {SCORING} --output out");
    let mut process = spawn(&mut scratch.command(&job));
    scratch.wait_for_steps("out", 4, &mut process);
    signal(&process, Signal::USR1);
    ended(process).ends(128 + Signal::USR1.as_raw(), &["stopped by SIGUSR1 in its last scoring", "--resume"]);
    scratch.finetune(&format!("{job} --resume")).ends(0, &[]);
    assert_eq!(scratch.metric("out", "eval_loss").len(), 2);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_finished_run_is_one_on_any_hardware_but_not_with_a_damaged_model() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --output out --resume");
    scratch.finetune(&job).ends(0, &[]);
    scratch.finetune(&format!("{job} --device cuda --simulate")).ends(0, &["bf16", "has trained to its end"]);
    scratch.write("out/model.safetensors", "cut");
    scratch.finetune(&job).refused(&["model.safetensors is no longer as the finished run saved it"]);

    scratch.finetune(&format!("{job} --overwrite --save-every 3")).ends(0, &["step 3/3"]);
    std::fs::remove_file(scratch.path("out/config.json")).unwrap();
    scratch.finetune(&job).ends(0, &["Resuming after step 3, from"]);
    assert!(scratch.path("out/config.json").exists());
}
