//! What hasten cannot compute exactly is an error that names it.

use hasten::{DType, Device, Error};
use hasten_models::Lora;

use super::*;

#[track_caller]
pub(crate) fn assert_refused(outcome: Result<Model>, words: &[&str]) {
    let Err(Error::Refused(problem)) = outcome else { panic!("expected a refusal with {words:?}") };
    let message = problem.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[test]
fn a_config_option_that_is_not_implemented_is_named() {
    for (name, changes, word) in [
        ("llama2", json!({ "model_type": "no_such_type" }), "no_such_type"),
        ("llama2", json!({ "architectures": ["LlamaForSequenceClassification"] }), "architectures"),
        ("llama2", json!({ "rope_scaling": { "rope_type": "longrope", "factor": 2 } }), "longrope"),
        ("llama2", json!({ "rope_scaling": { "factor": 2 } }), "rope_type"),
        ("llama2", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("llama2", json!({ "hidden_act": "mish" }), "mish"),
        ("llama2", json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        ("granite4", json!({ "layer_types": ["attention", "mamba"] }), "layer_types"),
        ("gemma3-text", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("gemma4-text", json!({ "num_kv_shared_layers": 1 }), "no earlier layer"),
        ("mixtral", json!({ "num_experts_per_tok": 9 }), "num_experts_per_tok (9)"),
        ("llama2", json!({ "num_key_value_heads": 3 }), "num_key_value_heads (3)"),
        ("llama2", json!({ "num_attention_heads": 0 }), "num_attention_heads"),
        ("llama2", json!({ "hidden_size": "16" }), "hidden_size"),
        ("llama2", json!({ "vocab_size": null }), "vocab_size is missing"),
        ("qwen2", json!({ "layer_types": ["full_attention", "linear_attention"] }), "layer_types"),
        ("t5", json!({ "feed_forward_proj": "gated-mish" }), "feed_forward_proj"),
        ("t5", json!({ "relative_attention_num_buckets": 1 }), "relative_attention_num_buckets"),
    ] {
        assert_refused(Folder::of(name).edit("config.json", &changes).load(), &["config.json", word]);
    }
}

#[test]
fn a_tensor_that_is_missing_misshapen_quantised_or_left_over_is_named() {
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    let with = |name: &str, shape: &[usize], dtype| {
        let tensor = Tensor::full(shape, 1.0, dtype, Device::CPU).unwrap();
        Folder::of("mistral").edit_weights(|tensors| drop(tensors.insert(name.to_owned(), tensor))).load()
    };
    let without = |name| Folder::of("mistral").edit_weights(|tensors| drop(tensors.remove(name))).load();
    assert_refused(without(NAME), &[NAME, "missing"]);
    assert_refused(without("lm_head.weight"), &["lm_head.weight", "missing"]);
    assert_refused(with(NAME, &[16, 24], DType::F32), &[NAME, "[16, 24]", "[24, 16]"]);
    assert_refused(with(NAME, &[24, 16], DType::U8), &[NAME, "quantised"]);
    assert_refused(with("model.layers.1.mlp.up_proj.bias", &[24], DType::F32), &["up_proj.bias", "no place"]);
    let single_expert = "model.layers.1.mlp.experts.0.up_proj.lora_A.weight";
    assert_refused(with(single_expert, &[2, 16], DType::F32), &[single_expert, "load it in PEFT"]);
}

#[test]
fn a_weight_file_that_is_absent_cut_or_a_pointer_is_named() {
    const SHARD: &str = "model-00002-of-00004.safetensors";
    let folder = Folder::of("llama3");
    let whole = std::fs::read(folder.file(SHARD)).unwrap();
    std::fs::write(folder.file(SHARD), &whole[..whole.len() - 1]).unwrap();
    assert_refused(folder.load(), &[SHARD, "not a whole"]);
    std::fs::write(folder.file(SHARD), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(folder.load(), &[SHARD, "git lfs pull"]);
    std::fs::remove_file(folder.file(SHARD)).unwrap();
    assert_refused(folder.load(), &[SHARD]);
}

#[test]
fn an_adapter_that_cannot_be_made_or_continued_is_refused() {
    let mut lora = Lora::new(4);
    let mut options = LoadOptions::default();
    options.lora = Some(lora.clone());
    assert_refused(Folder::of("smollm2-lora").load_with(&options), &["rank 2", "cannot change"]);
    lora.dropout = 0.1;
    options.lora = Some(lora.clone());
    assert_refused(Folder::of("mixtral").load_with(&options), &["dropout", "experts", "q_proj"]);
    lora.dropout = 0.0;
    lora.targets = vec!["w1".to_owned()];
    options.lora = Some(lora.clone());
    assert_refused(Folder::of("mixtral").load_with(&options), &["experts.w1 without", "w3"]);
    lora.targets = vec!["query".to_owned()];
    options.lora = Some(lora);
    assert_refused(Folder::of("smollm2").load_with(&options), &["`query`", "q_proj"]);
    let dora = Folder::of("smollm2-lora").edit("adapter_config.json", &json!({ "use_dora": true }));
    assert_refused(dora.load(), &["lora_magnitude_vector is missing"]);
}

#[test]
fn an_empty_example_or_an_id_outside_the_vocabulary_is_an_error() {
    for name in ["t5", "mistral"] {
        let model = Folder::of(name).load().unwrap();
        for (source, target) in [(vec![], vec![1]), (vec![1], vec![]), (vec![128], vec![1]), (vec![1], vec![128])] {
            let examples = [Example::new(source, target)];
            assert!(accelerator().evaluate(|pass| model.loss(pass, &examples)).is_err(), "{name}: {examples:?}");
        }
    }
}
