//! Model-written configs of each tool. The expected defaults are those in the tools' source.

use std::collections::BTreeMap;
use std::path::Path;

use hasten_configs::{Context, Tool, Translation, source_from_mapping};
use serde_json::{Map, Value, json};

const TORCHTUNE: &str = "
output_dir: runs/${name}
name: first
model:
  _component_: torchtune.models.qwen2.lora_qwen2_7b
  lora_attn_modules: ['q_proj', 'output_proj']
tokenizer: {_component_: torchtune.models.qwen2.qwen2_tokenizer, path: base/vocab.json, max_seq_len: null}
checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: base}
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: owner/pairs
  split: train[:95%]
  column_map: {input: question, output: answer}
optimizer: {_component_: torch.optim.AdamW, lr: 2e-5, fused: True}
loss: {_component_: torchtune.modules.loss.LinearCrossEntropyLoss}
batch_size: 2
gradient_accumulation_steps: 3
epochs: 2
compile: False
device: cuda
dtype: bf16
";
const AXOLOTL: &str = "
base_model: owner/base
datasets:
  - {path: owner/chats, name: en, type: chat_template, field_messages: conversations, revision: v2}
learning_rate: 1e-4
micro_batch_size: 2
gradient_accumulation_steps: 4
wandb_project:
";
const LLAMA_FACTORY: &str = "
model_name_or_path: owner/base
stage: sft
dataset: local, remote
output_dir: saves
";
const LLAMA_FACTORY_V1: &str = "
model: owner/base
train_dataset: list.yaml
peft_config: {name: lora}
";

fn parse(yaml: &str) -> Map<String, Value> {
    serde_saphyr::from_str_with_options(yaml, serde_saphyr::options! { strict_booleans: true }).unwrap()
}

#[expect(clippy::unnecessary_wraps, reason = "`Context` asks for this type")]
fn read_json(path: &Path) -> Result<Option<Value>, String> {
    Ok(match path.to_str().unwrap() {
        "data/dataset_info.json" => Some(json!({
            "local": { "file_name": "rows.json" },
            "remote": { "hf_hub_url": "owner/set", "subset": "en", "columns": { "prompt": "q", "response": "a" } },
            "pictures": { "file_name": "p.json", "formatting": "sharegpt", "columns": { "images": "images" } },
        })),
        "scheduled.json" => Some(json!({ "scheduler": { "type": "WarmupLR" } })),
        _ => None,
    })
}

/// `theirs` are the tool's overrides, and `ours` hasten's options, each with spaces between.
fn translate_on(processes: usize, yaml: &str, theirs: &str, ours: &str) -> Translation {
    let config = parse(yaml);
    let overrides: Vec<_> = theirs.split_whitespace().map(str::to_owned).collect();
    let options = ours.split_whitespace().map(|option| option.split_once('=').unwrap());
    let options: BTreeMap<_, _> = options.map(|(key, value)| (key.to_owned(), vec![value.to_owned()])).collect();
    let context = Context { options: &options, processes, read_json: &read_json };
    Tool::detect(&config).unwrap().translate(config, &overrides, &context)
}

fn translate(yaml: &str, theirs: &str, ours: &str) -> Translation {
    translate_on(1, yaml, theirs, ours)
}

/// Each of `expected` is `option=value`, with `|` between a list's values, or `!option` for one that is not set.
#[track_caller]
fn assert_sets(translation: &Translation, expected: &str) {
    assert_eq!(translation.problems, [""; 0]);
    let set: BTreeMap<_, _> = translation.settings.iter().map(|each| (each.option, each.values.join("|"))).collect();
    for item in expected.split_whitespace() {
        let (option, value) = match item.split_once('=') {
            Some((option, value)) => (option, Some(value)),
            None => (item.strip_prefix('!').unwrap(), None),
        };
        assert_eq!(set.get(option).map(String::as_str), value, "{option} in {set:#?}");
    }
}

#[track_caller]
fn assert_refuses(translation: &Translation, keys: &[&str]) {
    let problems = &translation.problems;
    assert_eq!(problems.len(), keys.len(), "{problems:#?}");
    for key in keys {
        assert!(problems.iter().any(|problem| problem.starts_with(&format!("`{key}`"))), "{key} in {problems:#?}");
    }
}

#[test]
fn a_config_of_hastens_stays_one_with_a_stray_key() {
    for yaml in
        ["model: m\nlr: 1", "model: m\ncutoff_len: 8", "data: d\nbase_model: m", "lr: 1", "model_name_or_path: m"]
    {
        assert_eq!(Tool::detect(&parse(yaml)), None, "{yaml}");
    }
}

#[test]
fn absent_keys_have_each_tools_own_defaults() {
    assert_sets(
        &translate(TORCHTUNE, "", ""),
        "model=base output=runs/first objective=sft lora_rank=8 lora_alpha=16 lora_targets=q_proj|o_proj lr=0.00002 \
         weight_decay=0.01 decay_all=true max_grad_norm=0 lr_schedule=constant warmup_steps=0 epochs=2 batch_size=6 \
         precision=pure-bf16 device=cuda full_length=true !quantize !shard !activation_checkpointing \
         data=owner/pairs,split=train[:95%],source=question,target=answer",
    );
    assert_sets(
        &translate(AXOLOTL, "", ""),
        "model=owner/base output=./model-out max_length=512 epochs=1 lr_schedule=cosine axolotl_warmup=true seed=42 \
         max_grad_norm=1 weight_decay=0 batch_size=8 keep_checkpoints=4 !lora_rank !precision \
         !activation_checkpointing data=owner/chats,config=en,revision=v2,source=conversations",
    );
    assert_sets(
        &translate(LLAMA_FACTORY, "", ""),
        "lora_rank=8 lora_alpha=16 lora_targets=linear-layers lr=5e-5 epochs=3 lr_schedule=linear warmup_steps=0 \
         batch_size=8 max_length=2048 precision=fp32 activation_checkpointing=true max_grad_norm=1 save_every=500 \
         data=data/rows.json|owner/set,config=en,split=train,source=q,target=a",
    );
    assert_sets(
        &translate(LLAMA_FACTORY_V1, "", "data=mine.jsonl"),
        "lora_rank=8 lora_alpha=16 lora_dropout=0.05 lr=1e-4 epochs=3 lr_schedule=constant warmup_steps=0 \
         weight_decay=0.01 batch_size=1 precision=bf16 activation_checkpointing=true",
    );
}

#[test]
fn the_batch_counts_replicas_and_not_processes_that_share_one() {
    assert_sets(&translate_on(4, TORCHTUNE, "", ""), "batch_size=24 shard=full");
    assert_sets(&translate_on(4, TORCHTUNE, "tensor_parallel_dim=2", ""), "batch_size=12 tensor_parallel=2");
    assert_sets(&translate_on(8, AXOLOTL, "context_parallel_size=2", "tensor_parallel=2"), "batch_size=16 !shard");
    assert_sets(&translate_on(2, AXOLOTL, "~gradient_accumulation_steps batch_size=6", ""), "batch_size=12");
    assert_sets(&translate_on(2, LLAMA_FACTORY, "per_device_train_batch_size=3", ""), "batch_size=6");
    assert_sets(&translate_on(2, LLAMA_FACTORY_V1, "global_batch_size=4", "data=d"), "batch_size=4");
    assert_sets(&translate_on(2, AXOLOTL, "", "batch_size=5"), "!batch_size");
}

#[test]
fn degrees_of_parallelism_become_the_mesh() {
    assert_sets(&translate_on(4, TORCHTUNE, "context_parallel_dim=2", ""), "batch_size=12 context_parallel=2");
    let hybrid = "data_parallel_replicate_dim=2 tensor_parallel_dim=2";
    assert_sets(&translate_on(8, TORCHTUNE, hybrid, ""), "shard=full shard_group_size=2 tensor_parallel=2");
    assert_sets(&translate_on(4, TORCHTUNE, "data_parallel_replicate_dim=3", ""), "!shard_group_size");
    assert_sets(&translate_on(2, AXOLOTL, "sequence_parallel_degree=2", ""), "context_parallel=2");
    assert_sets(&translate_on(2, LLAMA_FACTORY, "pipeline_model_parallel_size=2", ""), "pipeline_parallel=2");
    assert_sets(&translate_on(1, LLAMA_FACTORY, "pipeline_model_parallel_size=2", ""), "!pipeline_parallel");
}

#[test]
fn torchtunes_overrides_come_before_its_interpolation() {
    let theirs = "name=1.10 model.lora_rank=4 model.apply_lora_to_mlp=True optimizer=bitsandbytes.optim.PagedAdamW8bit \
        ~optimizer.lr model=torchtune.models.qwen2.qlora_qwen2_7b clip_grad_norm=${epochs} max_steps_per_epoch=5";
    assert_sets(
        &translate(TORCHTUNE, theirs, ""),
        "output=runs/1.10 lora_rank=4 lora_alpha=16 lora_targets=q_proj|o_proj|gate_proj|up_proj|down_proj \
         optimizer=adamw-8bit lr=1e-3 quantize=nf4 max_grad_norm=2 step_limit=10",
    );
    assert_refuses(&translate(TORCHTUNE, "~absent", ""), &["~absent"]);
    assert_refuses(&translate(TORCHTUNE, "epochs.x=1", ""), &["epochs.x=1"]);
    assert_refuses(&translate(TORCHTUNE, "name=${oc.env:HOME}", ""), &["output_dir"]);
    assert!(translate(TORCHTUNE, "name=${output_dir}", "").problems[0].contains("circle"));
    let doubling: Vec<_> = (0..40).map(|level| format!("k{level}=${{k{0}}}${{k{0}}}", level + 1)).collect();
    assert!(translate(TORCHTUNE, &format!("{} k40=x", doubling.join(" ")), "").problems[0].contains("too large"));
}

#[test]
fn schedules_keep_their_meaning() {
    assert_sets(&translate(AXOLOTL, "lr_scheduler=constant warmup_steps=9", ""), "lr_schedule=constant warmup_steps=0");
    assert_sets(&translate(AXOLOTL, "lr_scheduler=constant_with_warmup warmup_steps=1", ""), "warmup_steps=2");
    assert_sets(&translate(AXOLOTL, "warmup_steps=0.1", ""), "warmup_ratio=0.1 !warmup_steps !axolotl_warmup");
    assert_sets(
        &translate(AXOLOTL, "warmup_ratio=0.1 cosine_min_lr_ratio=0.2", ""),
        "warmup_ratio=0.1 min_lr_ratio=0.2",
    );
    assert_sets(
        &translate(&format!("{AXOLOTL}warmup_ratio: 0.1"), "", "warmup_steps=3"),
        "!warmup_ratio !axolotl_warmup",
    );
    assert_sets(&translate(LLAMA_FACTORY, "warmup_ratio=0.1 warmup_steps=7", ""), "warmup_steps=7 !warmup_ratio");
    assert_sets(&translate(LLAMA_FACTORY, "num_train_epochs=2.0 max_steps=-1", ""), "epochs=2 !max_steps");
    assert_sets(&translate(LLAMA_FACTORY, "deepspeed=scheduled.json", ""), "deepspeed=scheduled.json !lr_schedule");
    assert_refuses(&translate(LLAMA_FACTORY, "num_train_epochs=0.5", ""), &["num_train_epochs"]);
}

#[test]
fn objectives_and_adapters_keep_their_meaning() {
    let dpo = "loss=torchtune.rlhf.loss.DPOLoss loss.beta=0.3";
    assert_sets(&translate(TORCHTUNE, dpo, "data=d"), "objective=dpo beta=0.3");
    let teacher = "teacher_checkpointer.checkpoint_dir=big";
    assert_sets(&translate(TORCHTUNE, teacher, ""), "objective=distill teacher=big kd_ratio=0.5");
    let lora = "adapter=lora lora_r=4 lora_alpha=4 lora_dropout=0.1 lora_target_modules=[q_proj,v_proj]";
    assert_sets(&translate(AXOLOTL, lora, ""), "lora_dropout=0.1 lora_targets=q_proj|v_proj !skip_absent_lora_targets");
    assert_sets(&translate(AXOLOTL, &format!("{lora} rl=orpo orpo_alpha=0.2"), "data=d"), "beta=0.2 !lora_dropout");
    let with_adapter = format!("{AXOLOTL}adapter: lora\nlora_r: 4\nlora_target_linear: true");
    assert_sets(&translate(&with_adapter, "adapter=null", ""), "!lora_rank !lora_targets");
    assert_sets(&translate(AXOLOTL, &format!("{lora} lora_model_dir=old"), ""), "model=old !lora_rank");
    assert_refuses(&translate(AXOLOTL, &format!("{lora} lora_target_modules=[lm_head]"), ""), &["lora_target_modules"]);
    assert_sets(&translate(LLAMA_FACTORY, "stage=dpo", "data=d"), "objective=dpo beta=0.1");
    assert_sets(&translate(&format!("{LLAMA_FACTORY}lora_rank: 4"), "finetuning_type=full", ""), "!lora_rank");
    assert_sets(&translate(LLAMA_FACTORY, "lora_rank=4 quantization_bit=8", ""), "lora_alpha=8 quantize=int8");
}

#[test]
fn held_out_data_brings_its_schedule_and_the_best_step() {
    let keys = "evals_per_epoch=4 early_stopping_patience=3";
    let asked = translate(AXOLOTL, &format!("{keys} val_set_size=0.05"), "");
    assert_sets(&asked, "eval_fraction=0.05 evals_per_epoch=4 early_stopping=3 keep_best=true");
    assert_sets(&translate(AXOLOTL, keys, ""), "!eval_fraction !evals_per_epoch !early_stopping !keep_best");
    let keys = "val_size=100 eval_strategy=steps eval_steps=20 load_best_model_at_end=true";
    assert_sets(&translate(LLAMA_FACTORY, keys, ""), "eval_fraction=100 eval_every=20 keep_best=true");
    let in_file = format!("{LLAMA_FACTORY}{}", keys.replace(' ', "\n").replace('=', ": "));
    assert_sets(&translate(&in_file, "", "eval_data=e"), "!eval_fraction eval_every=20");
    let other_metric = translate(LLAMA_FACTORY, &format!("{keys} metric_for_best_model=accuracy"), "");
    assert_refuses(&other_metric, &["metric_for_best_model"]);
}

#[test]
fn data_is_translated_only_where_the_text_stays_the_same() {
    let local = "datasets=[{path: json,data_files: [a.json,b.json],type: completion,field: body}]";
    let config = parse(AXOLOTL);
    let context = Context { options: &BTreeMap::new(), processes: 1, read_json: &read_json };
    assert_sets(
        &Tool::Axolotl.translate(config, &[local.to_owned()], &context),
        "data=a.json,source=body|b.json,source=body",
    );
    let sliced = translate(LLAMA_FACTORY, "dataset=local max_samples=50", "");
    assert_sets(&sliced, "data=data/rows.json,split=train[:50]");
    assert!(sliced.notices.iter().any(|notice| notice.contains("a blank line")));

    for (yaml, theirs, key, remedy) in [
        (AXOLOTL, "datasets.0.type=alpaca", "datasets.0.type", "'data=owner/chats,config=en,revision=v2'"),
        (AXOLOTL, "datasets.0.roles_to_train=[user]", "datasets.0.roles_to_train", "no such setting"),
        (TORCHTUNE, "dataset=torchtune.datasets.alpaca_dataset", "dataset._component_", "'data=owner/pairs,split="),
        (TORCHTUNE, "dataset.train_on_input=True", "dataset.train_on_input", "prompts"),
        (LLAMA_FACTORY, "dataset=pictures", "dataset", "`images: images`"),
        (LLAMA_FACTORY, "dataset_dir=absent", "dataset", "data="),
    ] {
        let translation = translate(yaml, theirs, "");
        assert_refuses(&translation, &[key]);
        assert!(translation.problems[0].contains(remedy), "{:?}", translation.problems);
        assert_sets(&translate(yaml, "", "data=mine.jsonl"), "!data !source !target");
    }
}

#[test]
fn nothing_is_pushed_sent_or_trusted_unless_the_config_asks() {
    const NONE: &str = "!push_to_hub !tracker !trust_remote_code !overwrite";
    assert_sets(&translate(AXOLOTL, "wandb_name=run trust_remote_code=False", ""), NONE);
    assert_sets(&translate(AXOLOTL, "wandb_project=p wandb_mode=disabled", ""), NONE);
    assert_sets(&translate(LLAMA_FACTORY, "hub_model_id=me/m report_to=none", ""), NONE);
    let leave = &format!("{LLAMA_FACTORY}trust_remote_code: true\noverwrite_output_dir: true\nmodel_revision: v1");
    assert_sets(&translate(leave, "", "model=mine output=mine"), &format!("{NONE} !revision !model"));

    assert_sets(&translate(leave, "", ""), "trust_remote_code=true overwrite=true revision=v1");
    let asked = translate(AXOLOTL, "wandb_project=p wandb_name=run use_tensorboard=true hub_model_id=me/m", "");
    assert_sets(&asked, "tracker=wandb|tensorboard tracker_project=p run_name=run push_to_hub=me/m");
    assert_sets(&translate(LLAMA_FACTORY, "push_to_hub=true hub_model_id=me/m", ""), "push_to_hub=me/m");
    assert_refuses(&translate(AXOLOTL, "wandb_project=p wandb_mode=offline", ""), &["wandb_mode"]);
    assert!(!format!("{:?}", translate(LLAMA_FACTORY, "hf_hub_token=hidden", "")).contains("hidden"));
}

#[test]
fn all_that_is_lacking_unknown_or_malformed_is_refused_at_once() {
    let theirs = "neftune_noise_alpha=5 optimizer=lion_8bit lerning_rate=1 micro_batch_size=0 load_in_4bit=maybe \
        model_config.attention_dropout=0 train_on_inputs=false";
    let keys = ["neftune_noise_alpha", "optimizer", "lerning_rate", "micro_batch_size", "load_in_4bit", "model_config"];
    assert_refuses(&translate(AXOLOTL, theirs, ""), &keys);
    let theirs = "quantizer._component_=x model.apply_lora_to_output=True optimizer.amsgrad=True";
    let keys = ["quantizer._component_", "model.apply_lora_to_output", "optimizer.amsgrad"];
    assert_refuses(&translate(TORCHTUNE, theirs, "model=m data=d"), &keys);
    assert_refuses(
        &translate(&format!("{LLAMA_FACTORY}galore_rank: 4"), "use_galore=true stage=rm", "data=d"),
        &["use_galore", "stage"],
    );
    assert_sets(&translate(&format!("{AXOLOTL}optimizer: lion_8bit"), "", "optimizer=sgd"), "!optimizer !adam_beta1");
}

#[test]
fn every_key_is_named_and_one_for_speed_gets_a_notice() {
    for yaml in [TORCHTUNE, AXOLOTL, LLAMA_FACTORY, LLAMA_FACTORY_V1] {
        let translation = translate(yaml, "", "data=d");
        let printed = [translation.lines, translation.notices].concat().join("\n");
        for key in parse(yaml).keys() {
            assert!(printed.contains(key), "{key} in {printed}");
        }
    }
    let translation = translate(AXOLOTL, "flash_attention=true", "");
    assert_eq!(translation.notices, ["flash_attention: left out, as tuning only Axolotl's speed or memory"]);
}

#[test]
fn a_mapping_is_a_source() {
    let source = |yaml| source_from_mapping(&parse(yaml));
    let text = source("{path: a/b, split: 'train[:5]', source: [x, 2], target: y}");
    assert_eq!(text.unwrap(), "a/b,split=train[:5],source=x,source=2,target=y");
    for (yaml, cause) in [
        ("split: train", "`path`"),
        ("{path: a, name: b}", "`name`"),
        ("{path: a, revision: 1.10}", "quotes"),
        ("{path: a, source: 'x,y'}", "comma"),
    ] {
        assert!(source(yaml).unwrap_err().contains(cause), "{yaml}");
    }
}

#[test]
fn each_tools_quantisation_aware_training_gets_its_own_scheme() {
    let quantizer = "quantizer._component_=a.Int8DynActInt4WeightQATQuantizer fake_quant_after_n_steps=5";
    assert_sets(&translate(TORCHTUNE, quantizer, ""), "qat=int8-int4 qat_group_size=256 !qat_after !qat_head");
    let in_full = format!("{quantizer} model._component_=torchtune.models.qwen2.qwen2_7b ~model.lora_attn_modules");
    assert_sets(&translate(TORCHTUNE, &in_full, ""), "qat=int8-int4 qat_after=5");

    let int4 = "qat.activation_dtype=int8 qat.weight_dtype=int4 qat.fake_quant_after_n_steps=5";
    assert_sets(&translate(AXOLOTL, int4, ""), "qat=int8-int4-asym qat_group_size=32 qat_after=5 qat_head=true");
    let fused = format!("{int4} plugins=[a.LigerPlugin] liger_fused_linear_cross_entropy=true");
    assert_sets(&translate(AXOLOTL, &fused, ""), "qat_head=false");
    for dtype in ["nvfp4", "int4", "fp8"] {
        assert_refuses(&translate(AXOLOTL, &format!("qat.weight_dtype={dtype}"), ""), &["qat.weight_dtype"]);
    }
    assert_sets(&translate(&format!("{AXOLOTL}qat: {{weight_dtype: nvfp4}}"), "", "qat=mxfp4"), "!qat_group_size");
}

#[test]
fn frozen_weights_are_chosen_by_each_tools_rule() {
    let patterns = "unfrozen_parameters=[model.layers.1.+proj,^lm_head.weight$]";
    let expected = r"train_only=(?:model\.layers\.1.+proj).*|(?:^lm_head\.weight$).*";
    assert_sets(&translate(AXOLOTL, patterns, ""), expected);
    assert_refuses(&translate(AXOLOTL, "unfrozen_parameters=lm_head[:9]", ""), &["unfrozen_parameters"]);
    let freeze = "finetuning_type=freeze freeze_extra_modules=norm";
    assert_sets(&translate(LLAMA_FACTORY, freeze, ""), "train_layers=2 train_only=.*norm.* !lora_rank");
    let first = "peft_config.name=freeze peft_config.freeze_trainable_layers=-3";
    assert_sets(&translate(LLAMA_FACTORY_V1, first, "data=d"), "train_layers=-3");
}

#[test]
fn only_interleaving_that_drops_no_record_becomes_weights() {
    let over = "mix_strategy=interleave_over";
    assert_sets(&translate(LLAMA_FACTORY, over, ""), "data_weights=1|1");
    assert_sets(&translate(LLAMA_FACTORY, &format!("{over} interleave_probs=0.7,0.3"), ""), "data_weights=0.7|0.3");
    assert_sets(&translate(LLAMA_FACTORY, "interleave_probs=0.7,0.3", ""), "!data_weights");
    assert_refuses(&translate(LLAMA_FACTORY, "mix_strategy=interleave_under", ""), &["mix_strategy"]);
}

#[test]
fn the_best_step_goes_by_the_same_score_in_the_same_direction() {
    let best = "stage=dpo val_size=0.1 load_best_model_at_end=true metric_for_best_model=eval_rewards/accuracies";
    assert_sets(&translate(LLAMA_FACTORY, best, "data=d"), "best_metric=reward_accuracy");
    let reversed = translate(LLAMA_FACTORY, &format!("{best} greater_is_better=false"), "data=d");
    assert_refuses(&reversed, &["greater_is_better"]);
}

#[test]
fn loraplus_dft_and_a_quadratic_warmup_carry_over() {
    let theirs = "loraplus_lr_ratio=16 use_dft_loss=true lora_dropout=0.1";
    assert_sets(&translate(LLAMA_FACTORY, theirs, ""), "loraplus_lr_ratio=16 objective=dft lora_dropout=0.1");
    let quadratic = translate(AXOLOTL, "lr_quadratic_warmup=true cosine_min_lr_ratio=0.1 eta_min=1e-6", "");
    assert_sets(&quadratic, "quadratic_warmup=true !min_lr_ratio");
    assert!(quadratic.notices.iter().any(|notice| notice.starts_with("eta_min:")));
}

#[test]
fn an_override_that_would_do_nothing_is_refused() {
    assert_refuses(&translate(LLAMA_FACTORY, "max_samples=2", "data=d"), &["max_samples"]);
    assert_refuses(&translate(LLAMA_FACTORY, "adapter_name_or_path=a", "model=m"), &["adapter_name_or_path"]);
    assert_refuses(&translate(AXOLOTL, "lora_r=4", ""), &["lora_r"]);
    assert_refuses(&translate(TORCHTUNE, "dataset.train_on_input=True", "data=d"), &["dataset.train_on_input"]);
}

#[test]
fn trust_does_not_pass_to_a_model_that_the_tools_own_key_names() {
    let trusting = format!("{LLAMA_FACTORY}trust_remote_code: true");
    assert_sets(&translate(&trusting, "model_name_or_path=a/b", ""), "!trust_remote_code");
    assert_sets(&translate(&trusting, "model_name_or_path=a/b trust_remote_code=true", ""), "trust_remote_code=true");
}

#[test]
fn keys_have_the_side_effects_and_the_limits_that_they_have_in_the_tool() {
    let tables = "lora_modules_to_save=embed_tokens|lm_head lora_ensure_weight_tying=false";
    assert_sets(&translate(LLAMA_FACTORY, "resize_vocab=true", ""), tables);
    assert_sets(&translate(AXOLOTL, "default_system_message=Hi chat_template=chatml", ""), "system=Hi");
    assert_sets(&translate(AXOLOTL, "default_system_message=Hi chat_template=llama3", ""), "!system");
    assert_refuses(&translate(LLAMA_FACTORY, "stage=dpo pref_loss=orpo", "data=d"), &["pref_loss"]);
}
