//! Configs of torchtune, Axolotl and LLaMA-Factory, all model-written, and the flags that they need.

use super::*;

const TORCHTUNE: &str = "
output_dir: out
model:
  _component_: torchtune.models.llama3.lora_llama3_8b
  lora_attn_modules: ['q_proj', 'output_proj']
  lora_rank: 2
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: llama3
  output_dir: ${output_dir}
dataset:
  _component_: torchtune.datasets.alpaca_dataset
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-3
  fused: True
batch_size: 2
gradient_accumulation_steps: 2
epochs: 1
device: cuda
dtype: fp32
";
const AXOLOTL: &str = "
base_model: owner/absent
datasets:
  - path: owner/absent
    type: alpaca
adapter: lora
lora_r: 4
lora_r: 2
lora_alpha: 2
lora_target_modules: [q_proj, in_proj]
learning_rate: 4e-3
micro_batch_size: 2
gradient_accumulation_steps: 2
warmup_ratio: 0.3
flash_attention: true
";
const LLAMA_FACTORY: &str = "
model_name_or_path: llama3
stage: sft
dataset: absent
per_device_train_batch_size: 2
num_train_epochs: 1.0
";

fn adapter_config(scratch: &Scratch) -> Value {
    serde_json::from_slice(&std::fs::read(scratch.path("out/adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn a_torchtune_config_trains_as_the_same_flags_do() {
    let scratch = Scratch::new();
    scratch.write("job.yaml", TORCHTUNE).finetune("--config job.yaml").refused(&["`dataset._component_`", "'data="]);
    let outcome = scratch.finetune("--config job.yaml --data chat.jsonl device=cpu optimizer.lr=2e-2 ~optimizer.fused");
    outcome.ends(0, &["optimizer.lr: 2e-2 → lr=2e-2", "clip_grad_norm is not set → max_grad_norm=0"]);
    let flags = "--lora-rank 2 --lora-alpha 16 --lora-targets q_proj,o_proj --batch-size 4 --epochs 1 --lr 2e-2 \
        --lr-schedule constant --weight-decay 0.01 --max-grad-norm 0";
    scratch.finetune(&format!("--model llama3 --data chat.jsonl --output same {flags}")).ends(0, &[]);
    assert_close(&scratch.metric("out", "loss"), &scratch.metric("same", "loss"), 1e-6);
}

#[test]
fn an_axolotl_config_trains_another_model_with_its_own_warm_up() {
    let scratch = Scratch::new();
    let outcome =
        scratch.write("job.yml", AXOLOTL).finetune("--config job.yml model=llama3 data=chat.jsonl output=out");
    outcome.ends(0, &["Notice: flash_attention", "this model has no in_proj"]);
    // 0.3 of four steps is one, which Axolotl turns into two. Then comes half a cosine.
    assert_close(&scratch.metric("out", "lr"), &[0.0, 2e-3, 4e-3, 2e-3], 1e-9);
    assert_eq!(adapter_config(&scratch)["r"], 2);
}

#[test]
fn an_override_has_the_tools_meaning_and_a_flag_hastens() {
    let scratch = Scratch::new();
    scratch.write("tune.yaml", TORCHTUNE).write("factory.yaml", LLAMA_FACTORY);
    let steps = |arguments: &str| {
        let outcome = scratch.finetune(&format!("data=chat.jsonl device=cpu --dry-run --json {arguments}"));
        outcome.json()["steps"].clone()
    };
    assert_eq!(steps("--config tune.yaml batch_size=4"), 2);
    assert_eq!(steps("--config tune.yaml --batch-size 4"), 4);
    assert_eq!(steps("--config tune.yaml --epochs 5 epochs=2"), 8);
    assert_eq!(steps("--config tune.yaml epochs=2 max_steps_per_epoch=3"), 6);
    assert_eq!(steps("--config tune.yaml max_steps_per_epoch=100"), 4);
    assert_eq!(steps("--config factory.yaml"), 8);
    assert_eq!(steps("--config factory.yaml gradient_accumulation_steps=2 num_processes=2"), 2);

    let wrong = "--config factory.yaml data=chat.jsonl use_galore=true typo=1 learning_rate=-1";
    scratch.finetune(wrong).refused(&["factory.yaml", "`use_galore`", "`typo`", "`learning_rate`"]);
}

#[test]
fn only_rank_0_says_what_the_keys_became() {
    let scratch = Scratch::new();
    let job = "--config job.yaml data=chat.jsonl output=out num_processes=2 max_steps=1";
    let stderr = scratch.write("job.yaml", LLAMA_FACTORY).finetune(job).ends(0, &["batch_size=4"]).stderr;
    assert_eq!(stderr.matches("Config: job.yaml").count(), 1, "{stderr}");
}

#[test]
fn the_schedule_may_go_by_shares_and_epochs() {
    let scratch = Scratch::new();
    let job =
        format!("{CHAT} --batch-size 4 --epochs 1 --lr 1e-3 --output out --eval-data chat.jsonl --max-new-tokens 1");
    let flags = "--warmup-ratio 0.3 --min-lr-ratio 0.5 --evals-per-epoch 2 --saves-per-epoch 4 --keep-checkpoints 9";
    scratch.finetune(&format!("{job} {flags}")).ends(0, &[]);
    let rows = std::fs::read_to_string(scratch.path("out/metrics.jsonl")).unwrap();
    let rows: Vec<Value> = rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let rates: Vec<_> = rows.iter().filter_map(|row| row["lr"].as_f64()).collect();
    assert_close(&rates, &[0.0, 5e-4, 1e-3, 7.5e-4], 1e-9);
    let scored = rows.iter().filter(|row| row.get("eval_loss").is_some()).map(|row| row["step"].as_u64().unwrap());
    assert_eq!(scored.collect::<Vec<_>>(), [0, 2, 4]);
    assert_eq!(std::fs::read_dir(scratch.path("out/checkpoints")).unwrap().count(), 4);

    scratch
        .finetune(&format!("{job} --warmup-ratio 0.1 --warmup-steps 1"))
        .refused(&["`warmup_steps` and `warmup_ratio`"]);
    scratch.finetune(&format!("{CHAT} --dry-run --evals-per-epoch 2")).refused(&["held-out"]);
}

#[test]
fn full_length_lifts_the_cap_on_the_default() {
    let scratch = Scratch::new();
    scratch.edited("llama3", "config.json", &serde_json::json!({ "max_position_embeddings": 8192 }));
    scratch.write("long.jsonl", serde_json::json!({ "prompt": "a", "completion": "b c ".repeat(1500) }).to_string());
    let length = |flag: &str| {
        let report = scratch.finetune(&format!("--model edited --data long.jsonl --dry-run --json {flag}")).json();
        report["first_record"][0]["ids"].as_array().unwrap().len()
    };
    assert_eq!(length(""), 2048);
    assert!(length("--full-length") > 3000);
}

#[test]
fn a_layer_that_the_model_lacks_is_refused_by_the_tools_key() {
    let scratch = Scratch::new();
    scratch.write("tune.yaml", TORCHTUNE);
    let job = "--config tune.yaml --dry-run model=phi3 data=chat.jsonl device=cpu";
    scratch.finetune(job).refused(&["`model.lora_attn_modules`: LoRA cannot adapt `q_proj`"]);
    scratch.finetune(&format!("{job} lora_targets=q_proj")).refused(&["error: LoRA cannot adapt `q_proj`"]);
}

/// The counts are those of PEFT 0.22 with the arguments that Axolotl gives it.
#[test]
fn an_axolotl_adapter_has_the_parameters_that_peft_would_train() {
    let scratch = Scratch::new();
    let config = "base_model: a/b\nadapter: lora\nlora_r: 2\nlora_alpha: 4\nlora_target_linear: true\nlearning_rate: 0.01\n\
                  micro_batch_size: 2\nmax_steps: 2\nsave_steps: 2\nbf16: false\n";
    scratch.write("job.yaml", config);
    let job = "--config job.yaml data=chat.jsonl device=cpu --overwrite output=out";
    for (model, count) in [("gpt-oss", 640), ("qwen3-moe", 2800), ("qwen3.5-moe", 1460)] {
        scratch.finetune(&format!("{job} model={model}")).ends(0, &[&format!("training {count} of")]);
    }

    // The head stays as it was, and the embedding table that it was tied to does not.
    scratch.finetune(&format!("{job} model=smollm2 lora_modules_to_save=[embed_tokens]")).ends(0, &[]);
    scratch.run("merge-weights out merged").ends(0, &[]);
    scratch.run("merge-weights out/checkpoints from-checkpoint").ends(0, &[]);
    assert_eq!(scratch.weights("from-checkpoint"), scratch.weights("merged"));
    let read = |folder: &str, name| {
        let files = hasten::WeightFiles::open([scratch.path(folder).join("model.safetensors")]).unwrap();
        files.get(name).unwrap().to_vec::<f32>().unwrap()
    };
    let table = read("smollm2", "model.embed_tokens.weight");
    assert_eq!(read("merged", "lm_head.weight"), table);
    assert_ne!(read("merged", "model.embed_tokens.weight"), table);
}
