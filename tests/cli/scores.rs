//! `evaluate`, held-out data in training, and what a run leaves to show for itself.

use super::*;

fn numbers(scores: &Value) -> Vec<f64> {
    scores.as_object().unwrap().values().filter_map(Value::as_f64).collect()
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_example_counts_once_on_any_number_of_processes() {
    let scratch = Scratch::new();
    let jobs = [(TRANSLATE, 48, "chrf"), (CHAT, 16, "perplexity")];
    for (job, examples, own) in jobs {
        let scores = |more: &str| scratch.run(&format!("evaluate {job} --max-new-tokens 8 --json {more}")).json();
        let alone = scores("");
        assert!(alone["examples"] == examples && alone[own].as_f64() > Some(0.0), "{alone}");
        for more in ["--num-processes 3", "--device hpu --simulate --precision fp32"] {
            assert_close(&numbers(&scores(more)), &numbers(&alone), 1e-5);
        }
    }
}

#[test]
fn the_loss_is_that_of_a_step_on_all_the_examples() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{CHAT} --batch-size 16 --dropout 0 --output out")).ends(0, &[]);
    let (scores, loss) = (scratch.run(&format!("evaluate {CHAT} --json")).json(), scratch.metric("out", "loss")[0]);
    assert_close(&["loss", "perplexity"].map(|key| scores[key].as_f64().unwrap()), &[loss, loss.exp()], 1e-5);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn held_out_data_is_scored_alike_when_sharded_and_changes_nothing_in_training() {
    let scratch = Scratch::new();
    let rows = std::fs::read_to_string(scratch.path("fr-en.jsonl")).unwrap();
    scratch.write("held.jsonl", rows.split_inclusive('\n').take(5).collect::<String>());
    let job = format!("{TRANSLATE} model=flan-t5 --prefix go: --max-steps 4 --optimizer sgd --lr 0.5 --json");
    let scored = format!("{job} --eval-data held.jsonl --eval-every 3 --max-new-tokens 6 --num-beams 2");
    scratch.finetune(&format!("{job} --output plain")).ends(0, &[]);
    let words = ["Held out, before training: loss", "after step 3", "after step 4", "Sample:", "  before", "  after"];
    let report = scratch.finetune(&format!("{scored} --output one")).ends(0, &words).json();
    assert_eq!(scratch.weights("one"), scratch.weights("plain"));
    assert_eq!(scratch.metric("one", "eval_examples"), [5.0; 3]);

    // The prefix and the columns were saved with the model.
    let later = scratch.run("evaluate --model one --data held.jsonl --max-new-tokens 6 --num-beams 2 --json").json();
    assert_close(
        &["loss", "chrf"].map(|key| later[key].as_f64().unwrap()),
        &["loss", "chrf"].map(|key| report["after"][key].as_f64().unwrap()),
        1e-6,
    );

    scratch.finetune(&format!("{scored} --dropout 0 --output exact")).ends(0, &[]);
    scratch.finetune(&format!("{scored} --dropout 0 --num-processes 3 --shard full --output many")).ends(0, &[]);
    for key in ["eval_loss", "eval_chrf", "eval_examples"] {
        assert_close(&scratch.metric("many", key), &scratch.metric("exact", key), 1e-4);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_resumed_run_has_each_scoring_once() {
    let scratch = Scratch::new();
    let job =
        format!("{CHAT} --eval-data chat.jsonl --eval-every 2 --save-every 3 --lr-schedule constant --warmup-steps 0");
    scratch.finetune(&format!("{job} --max-steps 6 --output whole")).ends(0, &[]);
    scratch.finetune(&format!("{job} --max-steps 4 --output parts")).ends(0, &[]);
    scratch.finetune(&format!("{job} --max-steps 6 --output parts --resume")).ends(0, &["Resuming after step 3"]);
    assert_eq!(scratch.metric("parts", "eval_loss"), scratch.metric("whole", "eval_loss"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_report_has_plots_and_a_failing_tracker_stops_nothing() {
    let scratch = Scratch::new();
    scratch.write("held.jsonl", r#"{"fr": "<script>a</script>", "en": "b & c"}"#);
    let job = format!("{TRANSLATE} --eval-data held.jsonl --max-new-tokens 3 --tracker tensorboard --overwrite");
    scratch.finetune(&format!("{job} --output out")).ends(0, &[]);
    let read = |name: &str| std::fs::read_to_string(scratch.path("out").join(name)).unwrap();
    let page = read("report.html");
    assert!(page.contains("<svg") && !page.contains("script"));
    assert!(read("README.md").to_lowercase().contains("chrf"));
    assert!(scratch.files("out/tensorboard").keys().any(|name| name.starts_with("events.out.tfevents")));

    std::fs::create_dir(scratch.path("blocked")).unwrap();
    scratch.write("blocked/tensorboard", "a file is in the way");
    scratch.finetune(&format!("{job} --max-steps 3 --output blocked")).ends(0, &["without TensorBoard", "step 3/3"]);
}

#[test]
fn a_signal_does_not_wait_for_scoring_and_the_model_is_saved_before_the_last() {
    let scratch = Scratch::new();
    let job = format!("{TRANSLATE} --eval-data fr-en.jsonl --min-new-tokens 60 --max-new-tokens 60 --eval-every 1");
    let mut run = spawn(&mut scratch.command(&format!("{job} --max-steps 1000 --output cut")));
    scratch.wait_for_steps("cut", 2, &mut run);
    signal(&run, Signal::TERM);
    ended(run).ends(143, &["the checkpoint is in"]);
    let steps = scratch.metric("cut", "step").len();
    assert_eq!(scratch.metric("cut", "eval_loss").len(), steps, "the last step was scored");

    let mut run = spawn(&mut scratch.command(&format!("{job} --max-steps 1 --output whole")));
    scratch.wait_for_steps("whole", 3, &mut run);
    assert!(scratch.path("whole/model.safetensors").exists());
    ended(run).ends(0, &["48 of 48 outputs ran to --max-new-tokens"]);
}

#[test]
fn the_scores_name_bleu_s_tokenizer() {
    let scratch = Scratch::new();
    scratch.write("zh.jsonl", r#"{"fr": "Merci.", "en": "非常感谢。"}"#);
    let job = format!("evaluate {TRANSLATE} --max-new-tokens 2");
    assert_eq!(scratch.run(&format!("{job} --json")).json()["bleu_tokenizer"], "13a");
    let printed = scratch.run(&job.replace("fr-en.jsonl", "zh.jsonl")).ends(0, &[]).stdout;
    assert!(printed.contains("(BLEU tokenizer: zh)"), "{printed}");
}
