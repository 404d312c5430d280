//! GRPO's rewards, its failures, and what it keeps.

use serde_json::json;

use super::*;

const JOB: &str =
    "--model smollm2 --data sums.jsonl --no-shuffle --batch-size 4 --group-size 3 --max-new-tokens 8 --lr 0.01";

/// Each fails for the tenth record, which is in the third step, unless there is a file named `mended`.
const REWARDS: &str = r#"
import json, os, time

TENTH = json.loads(open("sums.jsonl").readlines()[9])["prompt"]

def letters(completions, **kwargs):
    return [len(set(text)) for text in completions]

def failing(fault):
    def reward(prompts, completions, **kwargs):
        return fault(completions) if TENTH in prompts and not os.path.exists("mended") else letters(completions)
    return reward

raises = failing(lambda completions: 1 / 0)
hangs = failing(lambda completions: time.sleep(600))
too_few = failing(lambda completions: [1.0])
infinite = failing(lambda completions: [float("inf")] * len(completions))

def nothing(completions, **kwargs):
    return [None] * len(completions)

def of_cells(completions, count, code, trainer_state, **kwargs):
    assert count[0] in (2, None) and code[0] in ("007", "12")
    return [trainer_state.global_step] * len(completions)

def of_messages(prompts, completions, level, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "a"}] and completions[0][0]["role"] == "assistant"
    return level
"#;

fn completions(scratch: &Scratch, output: &str) -> String {
    std::fs::read_to_string(scratch.path(format!("{output}.completions/completions.jsonl"))).unwrap()
}

#[test]
fn the_reward_rises_and_the_samples_stay_out_of_what_is_published() {
    let scratch = Scratch::new();
    let flags = "--reward pattern:e --eval-data sums.jsonl --eval-every 99 --max-steps 20 group_size=8";
    let report = scratch.finetune(&format!("{JOB} {flags} --output out --json")).json();
    assert_eq!(report["objective"], "grpo");
    assert!(
        report["after"]["reward"].as_f64().unwrap() > report["before"]["reward"].as_f64().unwrap() + 0.3,
        "{report}"
    );

    let kept = completions(&scratch, "out");
    assert_eq!(kept.lines().filter(|line| line.contains("What is")).count(), 40);
    for (name, content) in scratch.files("out") {
        assert!(!String::from_utf8_lossy(&content).contains("What is"), "{name}");
    }
    let page = std::fs::read_to_string(scratch.path("out/report.html")).unwrap();
    assert!(page.contains("Mean reward by step") && page.contains("<h3>Completion length</h3>"));
}

#[test]
fn a_reward_that_fails_names_its_record_and_leaves_a_checkpoint_that_resumes_to_the_bit() {
    let scratch = Scratch::new();
    scratch.write("rewards.py", REWARDS);
    let job =
        |function: &str| format!("{JOB} --max-steps 4 --reward rewards.py:{function} --output {function} --resume");
    let faults =
        [("raises", "ZeroDivisionError"), ("hangs", "--reward-timeout"), ("too_few", "1 "), ("infinite", "finite")];
    for (function, cause) in faults {
        let timeout = if function == "hangs" { "--reward-timeout 2" } else { "" };
        scratch
            .finetune(&format!("{} {timeout}", job(function)))
            .ends(1, &[cause, "line 10", "step-2", "add --resume"]);
    }
    let shared = format!("{} output=shared --num-processes 2 --shard full", job("raises"));
    scratch.finetune(&shared).ends(1, &["ZeroDivisionError", "line 10", "step-2"]);

    scratch.write("mended", "").finetune(&job("raises")).ends(0, &["Resuming after step 2"]);
    scratch.finetune(&job("letters")).ends(0, &[]);
    assert!(scratch.weights("raises") == scratch.weights("letters"), "the weights differ");
    assert_eq!(completions(&scratch, "raises"), completions(&scratch, "letters"));
}

#[test]
fn rewards_are_weighted_and_none_is_left_out() {
    let scratch = Scratch::new();
    scratch.write("rewards.py", REWARDS);
    let rewards = "--reward rewards.py:letters --reward rewards.py:nothing --reward length --reward-weights 0.5,7,-2";
    scratch.finetune(&format!("{JOB} {rewards} --max-steps 1 --output out")).ends(0, &[]);
    let [letters, length] = ["rewards~1letters", "rewards~1length"].map(|key| scratch.metric("out", key)[0]);
    assert_close(&scratch.metric("out", "reward"), &[0.5 * letters - 2.0 * length], 1e-9);

    let idle = format!("{JOB} --reward rewards.py:nothing --max-steps 5 --output idle");
    scratch.finetune(&idle).ends(0, &["every reward gave None", "nothing to learn"]);
    assert_eq!(scratch.metric("idle", "grad_norm"), [0.0; 5]);

    let rows = [1, 2].map(|level| json!({ "conversations": [{ "from": "human", "value": "a" }], "level": level }));
    scratch.write("turns.jsonl", format!("{}\n{}", rows[0], rows[1]));
    scratch
        .finetune(&format!("{JOB} data=turns.jsonl --reward rewards.py:of_messages --max-steps 1 --output turns"))
        .ends(0, &[]);
    assert_eq!(scratch.metric("turns", "reward"), [1.5]);
}

#[test]
fn a_reward_that_cannot_work_is_refused_before_training() {
    let scratch = Scratch::new();
    let refused = |flags: &str, words: &[&str]| scratch.finetune(&format!("{JOB} {flags} --output out")).refused(words);
    refused("--objective grpo", &["needs a --reward"]);
    refused("--reward last_number:result", &["line 1", "`result`"]);
    refused("--reward length --reward-weights 1,2", &["2 weights, for 1 reward"]);
    refused("--reward model:smollm2", &["no reward model"]);
    refused("--reward missing.py:f", &["missing.py"]);
    refused("--reward length --num-beams 2", &["--num-beams"]);
    refused("--reward length --max-length 5", &["longer than --max-length"]);
}

#[test]
fn a_reward_model_gives_the_score_that_it_gives_in_generate() {
    let scratch = Scratch::new();
    scratch.write("scored.csv", "text,label\ngood,0.9\nbad,0.1\n");
    scratch.finetune("--model bert --data scored.csv --max-steps 1 --output judge").ends(0, &[]);
    let job = format!("{JOB} --reward judge --max-steps 2");
    scratch.finetune(&format!("{job} --output out")).ends(0, &["reward model"]);
    scratch.finetune(&format!("{job} --output shared --num-processes 2 --shard full")).ends(0, &[]);
    assert_close(&scratch.metric("shared", "reward"), &scratch.metric("out", "reward"), 1e-4);

    let kept = completions(&scratch, "out");
    let best: Value = serde_json::from_str(kept.lines().next().unwrap()).unwrap();
    let text = format!("{}{}", best["prompt"].as_str().unwrap(), best["completion"].as_str().unwrap());
    let printed = Outcome::of(scratch.hasten("generate --model judge --prompt").arg(text)).ends(0, &[]).stdout;
    assert!(
        (printed.trim().parse::<f64>().unwrap() - best["reward"].as_f64().unwrap()).abs() < 1e-4,
        "{printed} {best}"
    );
}

#[test]
fn a_tables_numbers_are_numbers_and_a_scoring_knows_its_step() {
    let scratch = Scratch::new();
    scratch.write("rewards.py", REWARDS).write("cells.csv", "ask,count,code,answer\na,2,007,x\nb,,12,y\n");
    let job = format!("{JOB} data=cells.csv --source ask --max-steps 3");
    scratch.finetune(&format!("{job} --reward rewards.py:of_cells --eval-data cells.csv --output out")).ends(0, &[]);
    assert_eq!(scratch.metric("out", "eval_reward"), [0.0, 1.0, 2.0, 3.0]);
    // The prompt's column alone is not saved, or it would now be scored as a text.
    scratch.run("evaluate --model out --data cells.csv").refused(&["--target"]);

    scratch.finetune(&format!("{job} --reward last_number --dry-run")).refused(&["no number in `answer`"]);
    scratch.finetune(&format!("{job} --reward last_number --target count --dry-run")).ends(0, &[]);
}
