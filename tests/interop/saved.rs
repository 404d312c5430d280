//! transformers and PEFT open what `hasten finetune` saves, and compute our logits from it.

use super::*;

fn our_logits(model: &Pretrained) -> Vec<f32> {
    let rows: Vec<BTreeMap<String, Vec<u32>>> = serde_json::from_slice(&std::fs::read(EXAMPLES).unwrap()).unwrap();
    let examples: Vec<_> =
        rows.iter().map(|row| example(model, row["source"].clone(), row["target"].clone())).collect();
    let accelerator = accelerator();
    let model = model.load(&accelerator, &LoadOptions::default()).unwrap();
    accelerator.evaluate(|pass| model.logits(pass, &examples)?.to_vec()).unwrap()
}

fn round_trip(model: &str, options: &str, is_tied: bool) {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().to_str().unwrap();
    let job = "finetune --data samples/chat.jsonl --batch-size 2 --max-steps 2 --lr 1e-3";
    run(hasten(&format!("{job} --model {model} {options}")).args(["--output", folder]));
    run(python("open_saved.py").args([folder, EXAMPLES]));

    let findings = WeightFiles::open([scratch.path().join("peer.safetensors")]).unwrap();
    let found = |name| findings.get(name).unwrap().to_vec::<f32>().unwrap();
    let (saved, theirs) = (open(folder), found("logits"));
    let apart = distance(&our_logits(&saved), &theirs);
    assert!(apart < 1e-4, "the logits are {apart} apart");
    // A classifier's last layer is new.
    assert!(
        saved.task() == hasten_models::Task::Classify || distance(&our_logits(&open(model)), &theirs) > 1e-3,
        "the peer shows no sign of the training"
    );
    assert_eq!(found("is_tied"), [f32::from(is_tied)]);
    assert_eq!(found("end_token"), [saved.tokenizer().end_token().map_or(-1.0, |token| token as f32)]);
}

#[test]
fn a_merged_adapter_gives_pefts_logits_in_transformers() {
    for model in ["qwen3", "gpt2", "distilbert data=samples/intents.csv"] {
        let scratch = tempfile::tempdir().unwrap();
        let [adapter, merged] = ["adapter", "merged"].map(|name| scratch.path().join(name));
        let job = "finetune --data samples/chat.jsonl --lora-rank 2 --lr 0.1 --max-steps 3";
        run(hasten(&format!("{job} --model tests/fixtures/{model} --output")).arg(&adapter));
        run(hasten("merge-weights").args([&adapter, &merged]));
        let [by_peft, by_transformers] = [adapter, merged].map(|folder| {
            run(python("open_saved.py").arg(&folder).arg(EXAMPLES));
            WeightFiles::open([folder.join("peer.safetensors")])
                .unwrap()
                .get("logits")
                .unwrap()
                .to_vec::<f32>()
                .unwrap()
        });
        assert!(distance(&by_transformers, &by_peft) < 1e-4, "{model}");
    }
}

#[test]
fn peft_loads_an_adapters_trained_rows() {
    let template = tempfile::Builder::new().suffix(".jinja").tempfile().unwrap();
    std::fs::write(&template, "{% for m in messages %}{{ m.content }}<turn>{% endfor %}").unwrap();
    let options = format!("--lora-rank 2 --chat-template {} lr=0.1", template.path().display());
    round_trip("tests/fixtures/smollm2", &options, true);
    round_trip("tests/fixtures/llama3", &options, false);
}

#[test]
fn transformers_translates_with_what_an_m2m100_learned_from_a_json_file() {
    let scratch = tempfile::tempdir().unwrap();
    let [data, lines, out] = ["pairs.json", "pairs.jsonl", "out"].map(|name| scratch.path().join(name));
    let rows = [["le chat", "the cat is on the bed"], ["un chien", "a dog is in the sun"]]
        .map(|[fr, en]| serde_json::json!({ "fr": fr, "en": en }));
    std::fs::write(&data, serde_json::json!(rows).to_string()).unwrap();
    std::fs::write(&lines, format!("{}\n{}", rows[0], rows[1])).unwrap();
    let job = "finetune --model tests/fixtures/nllb --source fr --target en --source-lang fra_Latn --target-lang eng_Latn \
        --max-steps 200 --lr 0.02 --dropout 0 --data";
    run(hasten(job).arg(&data).arg("--output").arg(&out));
    let theirs = run(python("run_real.py").arg("texts").args([&out, &lines]).args(["fr", "en", "2"]));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&theirs).unwrap()["text"],
        serde_json::json!([rows[0]["en"], rows[1]["en"]])
    );
}

macro_rules! round_trips {
    ($($(#[$attribute:meta])* $test:ident: $model:literal, $options:literal, tied $is_tied:literal;)*) => {
        $(#[test]
        $(#[$attribute])*
        fn $test() {
            round_trip($model, $options, $is_tied);
        })*
    };
}

round_trips! {
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_t5: "tests/fixtures/t5", "", tied true;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_flan_t5: "tests/fixtures/flan-t5", "", tied false;
    tiny_flan_t5_adapter: "tests/fixtures/flan-t5", "--lora-rank 4", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_llama2: "tests/fixtures/llama2", "", tied false;
    tiny_llama3_in_shards: "tests/fixtures/llama3", "--max-shard-size 10kB", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_mistral: "tests/fixtures/mistral", "", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_qwen2: "tests/fixtures/qwen2", "", tied false;
    tiny_qwen2_adapter: "tests/fixtures/qwen2", "--lora-rank 4 --lora-alpha 7.5 --lora-targets v_proj,up_proj", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_qwen3: "tests/fixtures/qwen3", "", tied true;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_qwen3_from_a_simulated_device: "tests/fixtures/qwen3", "device=hpu simulate=true precision=bf16", tied true;
    tiny_qwen3_from_a_grid: "tests/fixtures/qwen3", "--num-processes 4 --tensor-parallel 2 --shard full", tied true;
    tiny_mistral_in_pure_bf16: "tests/fixtures/mistral", "--precision pure-bf16", tied false;
    tiny_bart: "tests/fixtures/bart", "", tied true;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_marian: "tests/fixtures/marian", "", tied true;
    tiny_bert: "tests/fixtures/bert", "data=samples/intents.csv", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    tiny_roberta_adapter: "tests/fixtures/roberta", "data=samples/intents.csv --lora-rank 2", tied false;
    real_t5: "google-t5/t5-small", "", tied true;
    #[ignore = "slow: .ci/long-checks runs it"]
    real_flan_t5: "google/flan-t5-small", "", tied false;
    #[ignore = "slow: .ci/long-checks runs it"]
    real_smollm2: "HuggingFaceTB/SmolLM2-135M-Instruct", "", tied true;
    #[ignore = "slow: .ci/long-checks runs it"]
    real_smollm2_adapter: "HuggingFaceTB/SmolLM2-135M-Instruct", "--lora-rank 8", tied true;
}
