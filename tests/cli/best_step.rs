//! `--keep-best` and `--early-stopping`.

use super::*;

/// It soon knows its twelve records by heart, and the held-out loss rises.
const JOB: &str = "--model smollm2 --data chat.jsonl --eval-fraction 0.25 --batch-size 4 --lr 0.03 --lr-schedule constant \
                   --warmup-steps 0 --eval-every 2 --json";

/// The step with the least held-out loss in the metrics, and that loss.
fn lowest(scratch: &Scratch, folder: &str) -> (usize, f64) {
    let losses = scratch.metric(folder, "eval_loss").into_iter().enumerate().skip(1);
    let (position, loss) = losses.min_by(|first, second| first.1.total_cmp(&second.1)).unwrap();
    (2 * position, loss)
}

fn saved_best_step(scratch: &Scratch, folder: &str) -> Value {
    let usage = std::fs::read(scratch.path(folder).join("hasten.json")).unwrap_or(b"{}".into());
    serde_json::from_slice::<Value>(&usage).unwrap()["best_step"].clone()
}

#[test]
fn the_best_step_is_saved_as_a_run_that_ended_there_would_save_it() {
    let scratch = Scratch::new();
    for method in ["", "--lora-rank 4"] {
        let job = format!("{JOB} {method} --overwrite");
        let report = scratch.finetune(&format!("{job} --max-steps 40 --keep-best --save-every 3 --output best")).json();
        let (step, loss) = lowest(&scratch, "best");
        assert!(step < 34, "the best step is among the newest checkpoints: {step}");
        assert_eq!(report["best_step"], step);
        assert_eq!(report["after"]["loss"], loss);
        assert_eq!(saved_best_step(&scratch, "best"), step);
        assert_eq!(scratch.metric("best", "eval_loss").len(), 21);

        scratch.finetune(&format!("{job} --max-steps {step} --output short")).json();
        assert_eq!(scratch.weights("best"), scratch.weights("short"));
    }
    // The step was the first run's, and says nothing of a model that has been trained further.
    scratch.finetune("--model best --data chat.jsonl --max-steps 1 --output further").ends(0, &[]);
    assert!(saved_best_step(&scratch, "further").is_null());
}

#[test]
fn a_run_says_when_its_held_out_loss_rose_again() {
    let scratch = Scratch::new();
    let outcome = scratch.finetune(&format!("{JOB} --max-steps 40 --output out"));
    let (step, loss) = lowest(&scratch, "out");
    let from = format!("the held-out loss rose again, from {loss:.4} after step {step} to");
    let report = outcome.ends(0, &[&from, "after step 40, which is the step that is saved. A new run"]).json();
    assert!(report["best_step"].is_null());

    let falling = scratch.finetune(&format!("{JOB} --max-steps 4 --lr 0.001 --output falling")).ends(0, &[]);
    assert!(!falling.stderr.contains("again"), "{}", falling.stderr);
}

#[test]
fn early_stopping_ends_at_the_same_step_wherever_the_run_was_resumed() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --early-stopping 3 --save-every 1");
    let whole = scratch.finetune(&format!("{job} --max-steps 200 --output whole")).ends(0, &["Stopping early"]).json();
    let (best, _) = lowest(&scratch, "whole");
    assert_eq!(whole["best_step"], best);
    assert_eq!(whole["steps"], best + 6);
    assert_eq!(whole["stopped_early"], true);

    // A checkpoint from before the best step, the best one itself, one between two scores, and the last.
    scratch.finetune(&format!("{job} --max-steps 200 --keep-checkpoints 200 --output all")).json();
    for step in [best - 1, best, best + 3, best + 6] {
        let folder = format!("from-{step}");
        std::fs::create_dir_all(scratch.path(&folder).join("checkpoints")).unwrap();
        std::fs::copy(scratch.path("all/metrics.jsonl"), scratch.path(&folder).join("metrics.jsonl")).unwrap();
        for earlier in 1..=step {
            let name = format!("checkpoints/step-{earlier}");
            std::os::unix::fs::symlink(scratch.path("all").join(&name), scratch.path(&folder).join(&name)).unwrap();
        }
        let report = scratch.finetune(&format!("{job} --max-steps 200 --resume --output {folder}")).json();
        assert_eq!(report["resumed_from"], step);
        for key in ["best_step", "steps", "after"] {
            assert_eq!(report[key], whole[key], "{key} after step {step}");
        }
        assert_eq!(scratch.weights(&folder), scratch.weights("whole"));
        assert_eq!(scratch.metric(&folder, "eval_loss"), scratch.metric("whole", "eval_loss"));
    }

    // A job that is requeued after it has stopped trains no more.
    let again = scratch.finetune(&format!("{job} --max-steps 200 --resume --output whole"));
    let again = again.ends(0, &["has trained to its end"]).json();
    assert_eq!([&again["best_step"], &again["steps"]], [&whole["best_step"], &whole["steps"]]);
}

#[test]
fn the_best_step_outlasts_a_signal_and_a_change_of_processes() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --keep-best --keep-checkpoints 1 --optimizer sgd --lr 1");
    let mut first = spawn(&mut scratch.command(&format!("{job} --max-steps 100000 --output out")));
    scratch.wait_for_steps("out", 90, &mut first);
    signal(&first, Signal::TERM);
    ended(first).ends(143, &[]);

    let steps = scratch.metric("out", "step").len() + 3;
    let (best, _) = lowest(&scratch, "out");
    let rest = format!("{job} --max-steps {steps} --resume --output out --num-processes 2 --shard full");
    assert_eq!(scratch.finetune(&rest).json()["best_step"], best);
    scratch.finetune(&format!("{job} --keep-best=false --max-steps {best} --output short")).json();
    assert_eq!(scratch.weights("out"), scratch.weights("short"));
}

#[test]
fn a_best_step_that_was_removed_is_said_to_be_gone() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --keep-best --save-every 10 --output out");
    let best = scratch.finetune(&format!("{job} --max-steps 40")).json()["best_step"].clone();
    std::fs::remove_dir_all(scratch.path(format!("out/checkpoints/step-{best}"))).unwrap();
    let report = scratch.finetune(&format!("{job} --max-steps 44 --resume")).ends(0, &["is gone or damaged"]).json();
    assert!(report["best_step"].as_u64().unwrap() >= 40);
}

#[test]
fn a_higher_accuracy_is_the_better_one() {
    let scratch = Scratch::new();
    let job = "--model bert --data intents.csv --eval-data intents.csv --lr 0.02 --max-steps 60 --output out --json";
    scratch.finetune(&format!("{job} --keep-best --best-metric bleu")).refused(&["no score `bleu`", "accuracy"]);
    let report = scratch.finetune(&format!("{job} --keep-best --best-metric accuracy --eval-every 5")).json();
    let scores = scratch.metric("out", "eval_accuracy");
    let highest = scores[1..].iter().copied().fold(0.0, f64::max);
    assert!(scores[1] < highest);
    assert_eq!(report["after"]["accuracy"], highest);
    assert_eq!(report["best_step"], 5 + 5 * scores[1..].iter().position(|score| *score >= highest).unwrap());
}

#[test]
fn the_best_step_needs_held_out_data() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{CHAT} --output out --keep-best")).refused(&["--keep-best needs", "--eval-fraction"]);
    scratch.finetune(&format!("{CHAT} --output out --early-stopping 2")).refused(&["--early-stopping needs"]);
}

#[test]
fn a_resume_neither_gives_up_the_best_step_unasked_nor_claims_one_that_was_not_kept() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --save-every 20 --resume");
    scratch.finetune(&format!("{job} --max-steps 20 --keep-best --output kept")).json();
    let weights = scratch.weights("kept");
    scratch.finetune(&format!("{job} --max-steps 22 --output kept")).refused(&["--keep-best=false"]);
    assert_eq!(scratch.weights("kept"), weights);

    scratch.finetune(&format!("{job} --max-steps 40 --output plain")).json();
    let best = format!("the best was step {}", lowest(&scratch, "plain").0);
    scratch.finetune(&format!("{job} --max-steps 42 --keep-best --output plain")).ends(0, &[&best]);
}

#[test]
fn a_likelihood_is_better_when_lower() {
    let scratch = Scratch::new();
    let job = "--model smollm2 --data preferences.jsonl --objective orpo --eval-fraction 0.25 --lr 0.003 --max-steps 4 \
               --eval-every 2 --keep-best --output out --json --best-metric";
    scratch.finetune(&format!("{job} reward_rejected")).refused(&["no better"]);
    let report = scratch.finetune(&format!("{job} nll")).json();
    let scores = scratch.metric("out", "eval_nll");
    assert!(scores[2] < scores[1], "{scores:?}");
    assert_eq!(report["best_step"], 4);
}

#[test]
fn there_are_enough_scores_to_stop_early_or_a_warning() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --eval-fraction 0.25 --batch-size 2 --epochs 3 --early-stopping 3 --dry-run");
    scratch.finetune(&job).ends(0, &["Scoring: every 2 steps"]);
    scratch.finetune(&format!("{job} --eval-every 6")).ends(0, &["too few scores"]);
}
