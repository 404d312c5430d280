//! Mistakes in options and configs get the right remedy, and failures the right exit status.

use super::*;

const JOB: &str = "--model smollm2 --data chat.jsonl --batch-size 4 --max-steps 2 --lr 0.01";

#[test]
fn accumulation_steps_multiply_the_micro_batch_size() {
    Scratch::new()
        .finetune(&format!("{CHAT} --dry-run --micro-batch-size 2 --gradient-accumulation-steps 2"))
        .refused(&["pass --batch-size 4."]);
}

#[test]
fn another_tools_option_gets_hastens_name_for_it() {
    let scratch = Scratch::new();
    for (key, words) in [
        ("num_train_epochs", "`epochs`"),
        ("gradient_checkpointing", "`activation_checkpointing`"),
        ("cutoff_len", "`max_length`"),
        ("learning_rate", "`lr`"),
        ("logging_steps", "Leave it out"),
        ("num_cycles", "--help"),
    ] {
        scratch.write("job.yaml", format!("{key}:\n  - nested: 1\n"));
        for form in ["--config job.yaml".to_owned(), format!("{key}=1"), format!("--{key} 1"), format!("--{key}=1")] {
            let stderr = scratch.finetune(&format!("{JOB} --dry-run {form}")).ends(2, &[key, words]).stderr;
            assert!(!stderr.contains("did you mean") && !stderr.contains("similar"), "{stderr}");
        }
    }
    scratch.finetune(&format!("{JOB} --dry-run --max-step 1")).refused(&["did you mean `max_steps`"]);
}

#[test]
fn a_config_that_cannot_be_parsed_gets_only_its_own_message() {
    let scratch = Scratch::new();
    for (text, words) in [
        ("model: t5\ndata: a\n  lr: 1\n", &["not valid YAML", "line 3"][..]),
        ("model: [t5\n", &["not valid YAML"]),
        ("lr: 1\nmodel: t5\nlr: 2\n", &["`lr` is given twice", "line 3"]),
        ("max_steps: 1\nmax-steps: 2\n", &["`max_steps` is given twice"]),
    ] {
        let stderr = scratch.write("job.yaml", text).finetune("--config job.yaml").ends(2, words).stderr;
        assert!(stderr.starts_with("error: job.yaml: ") && stderr.lines().count() == 1, "{stderr}");
        assert!(!stderr.contains("Policy"), "{stderr}");
    }
}

#[test]
fn a_repeated_input_is_refused_and_any_other_repeat_is_announced() {
    let scratch = Scratch::new();
    for (arguments, words) in [
        (format!("finetune {JOB} --model t5"), &["--model was given more than once", "smollm2"][..]),
        (format!("finetune {JOB} split=a split=b"), &["split= was given"]),
        ("finetune --config a.yaml --config b.yaml".to_owned(), &["--config was given"]),
        ("generate --model t5 --model gpt2 --prompt a".to_owned(), &["--model was given"]),
    ] {
        scratch.run(&arguments).refused(words);
    }
    scratch.write("job.yaml", "data: absent.jsonl\nmodel: absent\n");
    let outcome = scratch.finetune(&format!("--config job.yaml {JOB} --model smollm2 --max-steps 7 --dry-run --json"));
    assert_eq!(outcome.ends(0, &["Notice: --max-steps was given more than once"]).json()["steps"], 7);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_dry_run_that_does_not_fit_is_refused_as_the_run_is() {
    let scratch = Scratch::new();
    for mode in ["--dry-run", "--output out"] {
        scratch
            .finetune(&format!("{JOB} --device cuda --simulate --simulate-memory 20kB {mode}"))
            .refused(&["out of memory"]);
        // The weights fit, and the longest example does not.
        scratch
            .finetune(&format!("{CHAT} --device cuda --simulate --simulate-memory 200kB {mode}"))
            .refused(&["example", "--max-length"]);
    }
}

#[test]
fn a_score_that_is_not_finite_is_an_error() {
    let scratch = Scratch::new();
    scratch.copy("smollm2", "broken");
    let mut weights = std::fs::read(scratch.path("broken/model.safetensors")).unwrap();
    let end = weights.len();
    weights[end - 64..].fill(0xff);
    scratch.write("broken/model.safetensors", weights);
    scratch.run("evaluate --model broken --data chat.jsonl --json").ends(1, &["the loss score is not finite"]);

    scratch.write("rows.csv", "text,label\na,0.5\nb,1.5\n").write("flat.csv", "text,label\na,0.5\nb,0.5\n");
    let stderr = scratch
        .finetune(&format!("{JOB} model=bert data=rows.csv --eval-data flat.csv --output out --json"))
        .ends(1, &["the pearson score is not finite", "labels that differ"])
        .stderr;
    assert!(!stderr.contains("Training:"), "{stderr}");

    // The weights stay finite, and the perplexity does not.
    let diverging = format!("{JOB} lr=100 max_steps=1 --eval-data chat.jsonl --output out");
    scratch.finetune(&diverging).ends(1, &["the model is saved in out", "is not finite"]);
    assert!(!scratch.read("out/metrics.jsonl").contains("null"));
}
