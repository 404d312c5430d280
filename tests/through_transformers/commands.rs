//! The commands, on models that hasten does not implement.

use serde_json::json;
use tempfile::tempdir;

use super::*;

const DATA: &str = "--data samples/fr-en.jsonl --source fr --target en";

const OWN_CODE: &str = r#"
import os
from pathlib import Path

from transformers import GPTJConfig, GPTJForCausalLM

from .helper import MODEL_TYPE

Path(os.environ["MARKER"]).touch()


class OwnConfig(GPTJConfig):
    model_type = MODEL_TYPE


class OwnForCausalLM(GPTJForCausalLM):
    config_class = OwnConfig
"#;

fn hasten(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hasten"));
    command.env("HASTEN_DEVICE", "cpu").env("OMP_NUM_THREADS", "1").args(arguments.split_whitespace());
    command
}

fn finetune(model: &Path, output: &Path, more: &str) -> Command {
    let mut command = hasten(&format!("finetune {DATA} --json --max-steps 4 --batch-size 6 --lr 0.01 {more}"));
    command.arg("--model").arg(model).arg("--output").arg(output);
    command
}

/// What it said on stderr.
#[track_caller]
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{said}");
    said
}

fn losses(output: &Path) -> Vec<f64> {
    let metrics = std::fs::read_to_string(output.join("metrics.jsonl")).unwrap();
    metrics.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64()).collect()
}

#[track_caller]
fn assert_close(ours: &[f64], theirs: &[f64]) {
    assert!(!ours.is_empty() && ours.len() == theirs.len(), "{ours:?} and {theirs:?}");
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-4), "{ours:?} is not {theirs:?}");
}

/// A copy of a model in `folder`, with these keys in its config.
fn edited(model: &Path, folder: &Path, keys: Value) -> PathBuf {
    std::fs::create_dir(folder).unwrap();
    for entry in std::fs::read_dir(model).unwrap().flatten() {
        std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap();
    let Value::Object(keys) = keys else { panic!("{keys} is no object") };
    config.as_object_mut().unwrap().extend(keys);
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    folder.to_owned()
}

fn with_own_code(folder: &Path) -> PathBuf {
    let auto_map = json!({ "AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM" });
    let model =
        edited(&tiny_model("gptj"), &folder.join("model"), json!({ "model_type": "own", "auto_map": auto_map }));
    std::fs::write(model.join("own.py"), OWN_CODE).unwrap();
    std::fs::write(model.join("helper.py"), "MODEL_TYPE = 'own'\n").unwrap();
    let config_file = model.join("tokenizer_config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&config_file).unwrap()).unwrap();
    config["auto_map"] = json!({ "AutoTokenizer": [null, "own_tokenizer.PreTrainedTokenizerFast"] });
    std::fs::write(config_file, config.to_string()).unwrap();
    std::fs::write(model.join("own_tokenizer.py"), "from transformers import PreTrainedTokenizerFast\n").unwrap();
    model
}

/// Two sharded ranks, which have different numbers of micro-batches, against one process.
fn assert_sharding_changes_nothing(model_type: &str, more: &str) {
    let folder = tempdir().unwrap();
    let model = tiny_model(model_type);
    let [alone, sharded] = ["alone", "sharded"].map(|name| folder.path().join(name));
    let more = format!("--optimizer sgd --batch-size 5 {more}");
    let report = json_of(&mut finetune(&model, &alone, &more));
    assert_eq!(report["model_impl"], "transformers");
    let sharding = "--num-processes 2 --shard full --micro-batch-size 2 --activation-checkpointing";
    let sharded_report = json_of(&mut finetune(&model, &sharded, &format!("{more} {sharding}")));
    assert_close(&losses(&sharded), &losses(&alone));
    for (name, score) in report["after"].as_object().into_iter().flatten() {
        let difference = sharded_report["after"][name].as_f64().unwrap() / score.as_f64().unwrap() - 1.0;
        assert!(sharded_report["after"][name] == *score || difference.abs() < 1e-3, "{sharded_report} and {report}");
    }
}

#[test]
fn two_sharded_ranks_give_the_curve_of_one_process() {
    assert_sharding_changes_nothing("deepseek_v3", "");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn sharded_ranks_also_score_and_generate_with_dropout_and_adapters() {
    let scored = "--eval-data samples/fr-en.jsonl --max-new-tokens 6";
    assert_sharding_changes_nothing("mt5", &format!("{scored} --dropout 0.1"));
    assert_sharding_changes_nothing("mamba", &format!("{scored} --lora-rank 2 --lora-dropout 0.1"));
    assert_sharding_changes_nothing("gemma3n_text", scored);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_tokenizer_splits_as_transformers_does_for_the_models_type() {
    let folder = tempdir().unwrap();
    let data = folder.path().join("data.jsonl");
    std::fs::write(&data, r#"{"text": "le chat"}"#).unwrap();
    // transformers passes over the class for this type. GPT-2's own steps would make the space an unknown byte.
    let ids_with = |class: &str| {
        let model = edited(&tiny_model("olmo2"), &folder.path().join(class), json!({}));
        let config = json!({ "tokenizer_class": class, "eos_token": "</s>" });
        std::fs::write(model.join("tokenizer_config.json"), config.to_string()).unwrap();
        let plan = json_of(hasten("finetune --dry-run --json --model").arg(model).arg("--data").arg(&data));
        plan["first_record"][0]["ids"].as_array().unwrap().clone()
    };
    assert_eq!(ids_with("GPT2Tokenizer"), ids_with("PreTrainedTokenizerFast"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_native_model_with_only_a_tekken_file_has_that_converted() {
    let folder = tempdir().unwrap();
    let model = edited(Path::new("tests/fixtures/mistral3"), &folder.path().join("model"), json!({}));
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::remove_file(model.join(file)).unwrap();
    }
    // The first 100 bytes, in base64.
    let digit = |index: usize| char::from(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"[index]);
    let token =
        |byte: usize| json!({ "rank": byte, "token_bytes": format!("{}{}==", digit(byte / 4), digit(byte % 4 * 16)) });
    let config =
        json!({ "pattern": ".", "default_vocab_size": 128, "default_num_special_tokens": 28, "version": "v11" });
    let vocab: Vec<_> = (0..100).map(token).collect();
    let special = |(rank, text)| json!({ "rank": rank, "token_str": text });
    let special_tokens: Vec<_> = ["<unk>", "<s>", "</s>"].into_iter().enumerate().map(special).collect();
    let tekken = json!({ "config": config, "vocab": vocab, "special_tokens": special_tokens });
    std::fs::write(model.join("tekken.json"), tekken.to_string()).unwrap();
    let data = folder.path().join("data.jsonl");
    std::fs::write(&data, r#"{"text": "abc"}"#).unwrap();

    let plan = json_of(hasten("finetune --dry-run --json --model").arg(&model).arg("--data").arg(&data));
    assert_eq!(plan["model_impl"], "native");
    assert_eq!(plan["first_record"][0]["ids"], json!([1, 125, 126, 127, 2]));
    let said = refusal(&mut finetune(&model, &folder.path().join("out"), "--model-impl native"));
    assert!(said.contains("has tekken.json but no tokenizer.json"), "{said}");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_model_whose_tower_is_timms_is_built_without_timm() {
    let folder = tempdir().unwrap();
    let model = edited(&tiny_model("gemma3n_text"), &folder.path().join("model"), json!({}));
    std::fs::write(model.join("config.json"), r#"{"model_type": "gemma3n"}"#).unwrap();
    let plan = json_of(&mut finetune(&model, &folder.path().join("out"), "--dry-run --lora-rank 2 --quantize nf4"));
    assert_eq!(plan["model_impl"], "transformers");
}

#[test]
fn a_models_own_code_does_not_run_unless_it_is_trusted() {
    let folder = tempdir().unwrap();
    let marker = folder.path().join("marker");
    let said = refusal(finetune(&with_own_code(folder.path()), &folder.path().join("out"), "").env("MARKER", &marker));
    assert!(said.contains("has Python code of its own") && said.contains("pass --trust-remote-code"), "{said}");
    assert!(!marker.exists());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn trusted_code_trains_and_is_saved_with_the_model() {
    let folder = tempdir().unwrap();
    let [marker, output, built_in] = ["marker", "out", "built-in"].map(|name| folder.path().join(name));
    let trusting = |command: &mut Command| {
        json_of(command.arg("--trust-remote-code").env("MARKER", &marker).env("HF_MODULES_CACHE", folder.path()))
    };
    let model = with_own_code(folder.path());
    trusting(&mut finetune(&model, &output, ""));
    assert!(marker.exists() && output.join("own_tokenizer.py").exists());
    json_of(&mut finetune(&tiny_model("gptj"), &built_in, ""));
    assert_eq!(losses(&output), losses(&built_in));

    std::fs::remove_dir_all(model).unwrap();
    let generated = trusting(hasten("generate --json --max-new-tokens 3 --prompt le --model").arg(&output));
    assert_eq!(generated["token_ids"].as_array().unwrap().len(), 3);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn auto_takes_transformers_for_an_option_that_hasten_lacks_and_says_why() {
    let folder = tempdir().unwrap();
    let model =
        edited(Path::new("tests/fixtures/smollm2"), &folder.path().join("model"), json!({ "hidden_act": "mish" }));
    let output = finetune(&model, &folder.path().join("out"), "--dry-run").output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("LlamaForCausalLM (") && said.contains(r#"hidden_act is "mish""#), "{said}");
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["model_impl"], "transformers");

    let unknown = edited(&model, &folder.path().join("unknown"), json!({ "model_type": "nonsense" }));
    assert!(refusal(&mut finetune(&unknown, &folder.path().join("out"), "")).contains("has no model type nonsense"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_native_model_gives_the_same_curve_through_transformers() {
    let folder = tempdir().unwrap();
    let model = Path::new("tests/fixtures/smollm2");
    let curve = |implementation: &str| {
        let output = folder.path().join(implementation);
        let report = json_of(&mut finetune(model, &output, &format!("--lora-rank 2 --model-impl {implementation}")));
        assert_eq!(report["model_impl"], implementation);
        losses(&output)
    };
    assert_close(&curve("transformers"), &curve("native"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_run_resumes_exactly_and_every_command_takes_what_it_saved() {
    let folder = tempdir().unwrap();
    let model = tiny_model("deepseek_v3");
    let [whole, resumed, merged] = ["whole", "resumed", "merged"].map(|name| folder.path().join(name));
    let flags = "--dropout 0.1 --lr-schedule constant --warmup-steps 0 --save-every 2";
    json_of(&mut finetune(&model, &whole, flags));
    json_of(&mut finetune(&model, &resumed, &format!("{flags} --max-steps 2")));
    assert_eq!(json_of(&mut finetune(&model, &resumed, &format!("{flags} --resume")))["resumed_from"], 2);
    let weights = |folder: &Path| std::fs::read(folder.join("model.safetensors")).unwrap();
    assert!(weights(&resumed) == weights(&whole));

    json_of(hasten("merge-weights --json").arg(whole.join("checkpoints/step-4")).arg(&merged));
    let score = |model: &Path| json_of(hasten(&format!("evaluate {DATA} --json --model")).arg(model));
    assert_eq!(score(&merged), score(&whole));

    let estimate = json_of(hasten("estimate-memory --json").arg(&whole));
    let stored_floats = weights(&whole).len() as f64 / 4.0;
    assert!((0.9..1.0).contains(&(estimate["parameters"].as_f64().unwrap() / stored_floats)), "{estimate}");
}

#[test]
fn each_objective_gives_the_native_models_curve() {
    let folder = tempdir().unwrap();
    let preferences = "--data samples/preferences.jsonl --objective";
    let jobs = [
        format!("{preferences} dpo --lora-rank 2"),
        format!("{preferences} orpo"),
        "--data samples/sums.jsonl --reward pattern:[ae] --group-size 3 --max-new-tokens 6 --temperature 0.8"
            .to_owned(),
        "--data samples/chat.jsonl --teacher tests/fixtures/llama3 --temperature 2".to_owned(),
    ];
    // Gemma 2's soft cap makes transformers give whole logits, where Llama's head is fused with the loss.
    for (job, model) in jobs.iter().zip(["llama3", "gemma2", "gemma2", "gemma2"]) {
        let [native, through_transformers] = ["native", "transformers"].map(|model_impl| {
            let flags =
                format!("--model tests/fixtures/{model} --model-impl {model_impl} --max-steps 3 --batch-size 4");
            let output = folder.path().join(model_impl);
            json_of(hasten(&format!("finetune {job} {flags} --lr 0.003 --json --overwrite --output")).arg(&output));
            losses(&output)
        });
        assert_close(&through_transformers, &native);
    }
}
