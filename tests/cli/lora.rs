//! DoRA, modules that are trained whole, and added tokens, in a run. The interoperability tests compare them with PEFT.

use serde_json::json;

use super::*;

const JOB: &str = "--data chat.jsonl --optimizer sgd --lr 0.3 --lr-schedule constant --batch-size 4 --overwrite";
/// The tiny models have 16 spare rows.
const MANY_TOKENS: &str = "--add-tokens <a>,<b>,<c>,<d>,<e>,<f>,<g>,<h>,<i>,<j>,<k>,<l>,<m>,<n>,<o>,<p>,the,of";

fn curve(scratch: &Scratch, options: &str) -> Vec<f64> {
    scratch.finetune(&format!("{JOB} --max-steps 3 --output out {options}")).ends(0, &[]);
    scratch.curve("out")
}

#[test]
fn dora_starts_as_the_model_and_learns_the_same_when_split_and_sharded() {
    let scratch = Scratch::new();
    let dora = "--model llama2 --lora-rank 2 --lora-dora --lora-dropout 0.3";
    let alone = curve(&scratch, dora);
    let lora = curve(&scratch, &format!("{dora} --lora-dora=false"));
    assert_close(&alone[..1], &lora[..1], 1e-6);
    assert!((alone[2] - lora[2]).abs() > 1e-3, "the magnitudes were not trained");

    let grid = "--num-processes 4 --tensor-parallel 2 --shard full --activation-checkpointing";
    assert_close(&curve(&scratch, &format!("{dora} {grid}")), &alone, 1e-4);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn dora_with_whole_modules_and_new_tokens_gives_one_curve_everywhere() {
    let scratch = Scratch::new();
    let job =
        format!("--model llama2 --lora-rank 2 --lora-dora --lora-modules-to-save lm_head,k_proj,norm {MANY_TOKENS}");
    let alone = curve(&scratch, &job);
    for (options, tolerance) in [
        // Dropout takes another path, which must agree as the rate goes to zero.
        ("--lora-dropout 1e-9", 1e-4),
        ("--num-processes 2 --tensor-parallel 2", 1e-4),
        ("--num-processes 2 --shard full --offload all --device cuda --simulate --precision fp32", 1e-4),
        ("--device-map =disk", 1e-4),
        ("--device hpu --simulate --precision fp32 --max-memory 0=1GB,cpu=1GB", 1e-4),
        ("--device cuda --simulate --precision bf16", 0.05),
        ("--device mps --simulate --precision fp16", 0.05),
        ("--precision pure-bf16", 0.05),
        ("--precision fp8", 0.2),
    ] {
        assert_close(&curve(&scratch, &format!("{job} {options}")), &alone, tolerance);
    }
}

#[test]
fn dora_over_quantised_weights_resumes_and_merges() {
    let scratch = Scratch::new();
    let job =
        format!("--model llama2 --lora-rank 2 --lora-dora --quantize nf4 --lora-modules-to-save k_proj {MANY_TOKENS}");
    let whole = curve(&scratch, &job);
    let in_parts = format!("{JOB} {job} --overwrite=false --output parts --save-every 2 --resume");
    scratch.finetune(&format!("{in_parts} --max-steps 2")).ends(0, &[]);
    scratch.run("merge-weights parts merged").ends(0, &[]);
    scratch.finetune(&format!("{in_parts} --max-steps 3 --add-tokens <z>")).refused(&["list of added tokens"]);
    scratch.finetune(&format!("{in_parts} --max-steps 3")).ends(0, &["Resuming after step 2"]);
    assert_eq!(scratch.curve("parts"), whole);

    scratch.run("merge-weights parts merged --overwrite").ends(0, &[]);
    let loss =
        |model: &str| scratch.run(&format!("evaluate --model {model} --data chat.jsonl --max-new-tokens 1 --json"));
    assert_close(
        &[loss("merged").json()["loss"].as_f64().unwrap()],
        &[loss("parts").json()["loss"].as_f64().unwrap()],
        1e-5,
    );
}

#[test]
fn a_new_token_takes_a_spare_row_that_starts_at_the_mean() {
    const OLD_TOKENS: usize = 112;
    let scratch = Scratch::new();
    let job = format!("{JOB} --model llama3 --max-steps 1 --add-tokens <a>,</s> --output out lr=0");
    scratch.finetune(&job).ends(0, &["\"</s>\" is already token 1", "1 token added, within the 128 rows"]);

    let saved = hasten::WeightFiles::open([scratch.path("out/model.safetensors")]).unwrap();
    for table in ["model.embed_tokens.weight", "lm_head.weight"] {
        let table = saved.get(table).unwrap();
        let mean =
            table.narrow(0, 0, OLD_TOKENS).unwrap().sum_over(&[0], false).unwrap().scale(1.0 / OLD_TOKENS as f64);
        let mean = mean.unwrap().to_vec::<f64>().unwrap();
        let is_mean = |row| distance(&table.narrow(0, row, 1).unwrap().to_vec::<f64>().unwrap(), &mean) < 1e-6;
        assert_eq!((0..128).filter(|row| is_mean(*row)).collect::<Vec<_>>(), [OLD_TOKENS]);
    }
}

#[test]
fn an_adapter_learns_to_write_a_token_for_which_the_tables_grew() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", "{\"prompt\": \"go\", \"completion\": \"of\"}\n".repeat(4));
    let job =
        format!("--model smollm2 --data rows.jsonl --lora-rank 2 --lr 0.05 --max-steps 30 --output out {MANY_TOKENS}");
    scratch.finetune(&job).ends(0, &["18 tokens added, so the embedding table grows from 128 to 130 rows"]);
    let answer = scratch.run("generate --model out --prompt go --json").json();
    assert_eq!((&answer["token_ids"][0], &answer["text"]), (&129.into(), &"of".into()));
}

#[test]
fn rows_that_peft_would_tie_by_mistake_are_refused() {
    let scratch = Scratch::new();
    scratch.edited("mistral3", "config.json", &json!({ "tie_word_embeddings": true }));
    let job = format!("{JOB} --model edited --lora-rank 2 --add-tokens <a> --max-steps 1 --output out");
    scratch.finetune(&job).refused(&["a head of its own", "--lora-modules-to-save lm_head"]);
    scratch.finetune(&format!("{job} --lora-modules-to-save lm_head")).ends(0, &[]);
    let config: Value = serde_json::from_slice(&scratch.files("out")["adapter_config.json"]).unwrap();
    assert_eq!(config["modules_to_save"], json!(["lm_head", "model.language_model.embed_tokens"]));
    assert!(config["trainable_token_indices"].is_null() && config["ensure_weight_tying"].is_null());
}

#[test]
fn a_router_that_is_a_linear_layer_is_adapted_only_if_named() {
    let scratch = Scratch::new();
    let adapts_router = |targets: &str| {
        curve(&scratch, &format!("--model gemma4-text --lora-rank 2 {targets}"));
        let saved = hasten::WeightFiles::open([scratch.path("out/adapter_model.safetensors")]).unwrap();
        saved.names().any(|name| name.contains("router"))
    };
    assert!(!adapts_router(""));
    assert!(adapts_router("--lora-targets router.proj"));
}

#[test]
fn options_that_do_not_fit_the_model_are_refused_before_its_weights_are_read() {
    let scratch = Scratch::new();
    let refused = |options: &str, words: &[&str]| {
        scratch.finetune(&format!("{JOB} --dry-run --model qwen3 {options}")).refused(words);
    };
    refused("--lora-dora", &["without --lora-rank"]);
    refused("--lora-rank 2 --lora-targets q_proj|v_proj", &["matches no layer", "model.layers.0.self_attn.q_proj"]);
    refused("--lora-rank 2 --lora-targets *.q_proj", &["not a regular expression"]);
    refused("--lora-rank 2 --lora-modules-to-save head", &["no module `head`", "embed_tokens, ", "lm_head"]);
    refused("--lora-rank 2 --lora-modules-to-save layers", &["every layer that LoRA would adapt"]);
    refused("--add-tokens a,,b", &["must not be empty"]);
    refused("model=marian --add-tokens <a>", &["cannot be added to Marian's"]);
    refused("model=smollm2-lora --lora-dora", &["an adapter of rank 2", "cannot change"]);
    refused("use_dora=true", &["--lora-dora"]);
}
