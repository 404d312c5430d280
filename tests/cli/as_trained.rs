//! What was trained is what runs.

use serde_json::json;

use super::conversations::TURNS;
use super::*;

const JOB: &str = "--data rows.jsonl --chat-template t.jinja --batch-size 2 --lr 0.03 --max-steps 80 --save-every 80";

fn with_two_answers() -> Scratch {
    let scratch = Scratch::new();
    let rows = [("tree", "Oak"), ("fish", "Cod")]
        .map(|(asked, told)| json!({ "prompt": asked, "completion": told }).to_string());
    scratch.write("rows.jsonl", rows.join("\n")).write("t.jinja", TURNS);
    scratch
}

impl Scratch {
    fn json(&self, path: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(path)).unwrap()).unwrap()
    }

    #[track_caller]
    fn answer_and_stop(&self, model: &str) -> Value {
        let answer = self.run(&format!("generate --model {model} --prompt fish --max-new-tokens 9 --json")).json();
        assert_eq!(answer["token_ids"].as_array().unwrap().last().unwrap(), 4, "{model}: {answer}");
        assert_eq!(self.json(&format!("{model}/generation_config.json"))["eos_token_id"], json!([1, 4]), "{model}");
        answer["text"].clone()
    }

    fn loss(&self, arguments: &str) -> f64 {
        self.run(&format!("evaluate {arguments} --max-new-tokens 1 --json")).json()["loss"].as_f64().unwrap()
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_model_stops_at_the_end_of_the_turn() {
    let scratch = with_two_answers();
    scratch.finetune(&format!("--model smollm2 {JOB} --output out")).ends(0, &["answers end with \"<turn>\""]);
    scratch.run("merge-weights out/checkpoints merged").ends(0, &[]);
    assert_eq!(scratch.answer_and_stop("out"), "Cod");
    assert_eq!(scratch.answer_and_stop("merged"), "Cod");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_adapter_trains_the_rows_of_a_new_end_token() {
    let tables = json!({ "model.embed_tokens": [4], "lm_head": [4] });
    for (model, indices) in [("smollm2", json!([4])), ("llama3", tables)] {
        let scratch = with_two_answers();
        let job = format!("--model {model} {JOB} --lora-rank 8");
        scratch.finetune(&format!("{job} --output out")).ends(0, &["has not learnt to write \"<turn>\""]);
        assert_eq!(scratch.json("out/adapter_config.json")["trainable_token_indices"], indices);
        scratch.run("merge-weights out merged").ends(0, &[]);
        scratch.run("merge-weights out/checkpoints from-checkpoint").ends(0, &[]);
        scratch.finetune("--model out --data rows.jsonl --max-steps 1 --lr 0 --output again").ends(0, &[]);
        let loss = scratch.loss("--model out --data rows.jsonl");
        // A random head that is frozen cannot write every letter, so the answer may be misspelt.
        let answer = scratch.answer_and_stop("out");
        for model in ["merged", "from-checkpoint", "again"] {
            assert_eq!(scratch.answer_and_stop(model), answer);
            assert_close(&[scratch.loss(&format!("--model {model} --data rows.jsonl"))], &[loss], 1e-3);
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn trained_rows_give_the_same_losses_however_the_work_is_split() {
    let scratch = with_two_answers();
    let job = "--model llama3 --data rows.jsonl --chat-template t.jinja --lora-rank 2 --batch-size 2 --lr 0.01";
    scratch.finetune(&format!("{job} --max-steps 4 --output one")).ends(0, &[]);
    let splits = ["--num-processes 2 --shard full --activation-checkpointing", "--num-processes 2 --tensor-parallel 2"];
    for flags in splits {
        scratch.finetune(&format!("{job} --max-steps 4 {flags} --output other --overwrite")).ends(0, &[]);
        assert_close(&scratch.curve("other"), &scratch.curve("one"), 1e-4);
    }
    let mut on_a_card = scratch.command(&format!("{job} --max-steps 4 --precision fp32 --output card"));
    Outcome::of(on_a_card.envs([("HASTEN_DEVICE", "hpu"), ("HASTEN_SIMULATE", "1")])).ends(0, &[]);
    assert_close(&scratch.curve("card"), &scratch.curve("one"), 1e-4);
}

#[test]
fn a_row_that_was_never_trained_is_found_though_the_model_stops_at_it() {
    let scratch = with_two_answers();
    scratch.edited("smollm2", "generation_config.json", &json!({ "eos_token_id": [1, 4] }));
    let job =
        "--model edited --data rows.jsonl --chat-template t.jinja --lora-rank 2 --max-steps 1 --overwrite --output out";
    scratch.finetune(job).ends(0, &[]);
    assert_eq!(scratch.json("out/adapter_config.json").get("trainable_token_indices"), None);

    let mut bytes = std::fs::read(scratch.path("edited/model.safetensors")).unwrap();
    let header_end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..header_end]).unwrap();
    let [start, end]: [usize; 2] =
        serde_json::from_value(header["model.embed_tokens.weight"]["data_offsets"].clone()).unwrap();
    let row = (end - start) / 128;
    bytes[header_end + start + 4 * row..][..row].fill(0);
    scratch.write("edited/model.safetensors", bytes).finetune(job).ends(0, &["has not learnt to write"]);
    assert_eq!(scratch.json("out/adapter_config.json")["trainable_token_indices"], json!([4]));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_adapter_s_quantisation_is_used_wherever_it_runs() {
    for (model, kind, data) in [
        ("smollm2", "nf4", "--data rows.jsonl"),
        ("gpt2", "int8", "--data rows.jsonl"),
        ("t5", "nf4", "--data rows.jsonl"),
        ("bert", "nf4", "--data rows.jsonl --source prompt --target completion"),
    ] {
        let scratch = with_two_answers();
        let job =
            format!("--model {model} {data} --lora-rank 4 --quantize {kind} --lr 0.01 --max-steps 5 --save-every 5");
        scratch.finetune(&format!("{job} --output out")).ends(0, &[]);
        let trained = scratch.loss(&format!("--model out {data} --quantize {kind}"));
        scratch.run("generate --model out --prompt a --max-new-tokens 1").ends(0, &[&format!("Quantisation: {kind}")]);
        scratch.run("merge-weights out merged").ends(0, &[]);
        scratch.run("merge-weights out/checkpoints from-checkpoint").ends(0, &[]);
        scratch.finetune(&format!("--model out {data} --max-steps 1 --lr 0 --output again")).ends(0, &[]);
        for folder in ["out", "merged", "from-checkpoint", "again"] {
            assert_close(&[scratch.loss(&format!("--model {folder} {data}"))], &[trained], 1e-5);
        }
        let plain = scratch.loss(&format!("--model out {data} --quantize none"));
        assert!((plain - trained).abs() > 1e-5 * trained, "{model}: {plain} and {trained}");
    }
}

#[test]
fn a_cut_generation_config_is_refused_before_training() {
    let scratch = Scratch::new();
    scratch.edited("smollm2", "generation_config.json", &json!({}));
    scratch.write("edited/generation_config.json", r#"{"eos_token_id": [1,"#);
    scratch.finetune("--model edited --data chat.jsonl --output out").refused(&["generation_config.json"]);
}
