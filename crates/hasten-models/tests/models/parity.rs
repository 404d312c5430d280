//! A packed batch gives what transformers and PEFT give for the same examples padded.

use super::*;

pub(super) fn agrees_with_transformers(name: &str) {
    let model = Folder::of(name).load().unwrap();
    let expected = expected(name);
    let theirs = |name: &str| values(&expected.get(name).unwrap());
    assert_close(&logits(&model), &theirs("logits"), 1e-4, "logits");

    let (loss, gradients) = gradients(&accelerator(), &model, 8);
    assert_close(&[loss as f32], &theirs("loss"), 1e-4, "loss");
    let their_names: Vec<_> = expected.names().filter_map(|name| name.strip_prefix("gradient.")).collect();
    assert_eq!(gradients.keys().collect::<Vec<_>>(), their_names);
    for (name, gradient) in &gradients {
        assert_close(gradient, &theirs(&format!("gradient.{name}")), 1e-4, name);
    }
}

macro_rules! architectures {
    ($($test:ident: $fixture:literal,)*) => {
        $(#[test]
        fn $test() {
            agrees_with_transformers($fixture);
        })*
    };
}

architectures! {
    t5: "t5",
    flan_t5_with_its_own_head: "flan-t5",
    llama2_with_biases_and_linear_scaling: "llama2",
    llama3_with_its_scaling_from_shards: "llama3",
    mistral_with_a_window: "mistral",
    qwen2_with_a_window_in_one_layer: "qwen2",
    qwen3_with_yarn: "qwen3",
    smollm2_tied_from_bf16: "smollm2",
    bart: "bart",
    marian: "marian",
    m2m100: "nllb",
    gpt2: "gpt2",
    lora_on_gpt2s_transposed_layers: "gpt2-lora",
    bert_on_pairs: "bert",
    roberta_for_regression: "roberta",
    distilbert: "distilbert",
    lora_on_every_layer: "smollm2-lora",
    rank_stabilised_lora_on_some_layers: "t5-lora",
}

#[test]
fn dynamic_scaling_changes_nothing_within_the_trained_length_and_is_refused_beyond() {
    let scaled = |positions: usize| {
        let rope = json!({ "rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0 });
        let changes = json!({ "rope_parameters": rope, "max_position_embeddings": positions });
        Folder::of("mistral").edit("config.json", &changes).load().unwrap()
    };
    assert_close(&logits(&scaled(256)), &values(&expected("mistral").get("logits").unwrap()), 1e-4, "logits");
    let short = scaled(100);
    let error = accelerator().evaluate(|pass| short.logits(pass, &examples())).unwrap_err();
    assert!(error.to_string().contains("at most 100"), "{error}");
}

#[test]
fn settings_that_transformers_and_peft_pass_over_change_nothing() {
    let targets = json!({ "target_modules": ["q", "wo", "wi_0"] });
    for (name, file, changes) in
        [("qwen3", "config.json", json!({ "rope_scaling": {} })), ("t5-lora", "adapter_config.json", targets)]
    {
        let model = Folder::of(name).edit(file, &changes).load().unwrap();
        assert_close(&logits(&model), &values(&expected(name).get("logits").unwrap()), 1e-4, name);
    }
}

#[test]
fn the_names_of_older_files_and_of_models_without_a_head_are_understood() {
    let older = |name: &str| {
        name.trim_start_matches("bert.")
            .trim_start_matches("transformer.")
            .replace("LayerNorm.weight", "LayerNorm.gamma")
    };
    for (name, spare) in [("bert", "cls.predictions.bias"), ("gpt2", "h.0.attn.bias")] {
        let folder = Folder::of(name).edit_weights(|tensors| {
            *tensors = tensors.iter().map(|(name, tensor)| (older(name), tensor.clone())).collect();
            tensors.insert(spare.to_owned(), tensors.values().next().unwrap().clone());
        });
        assert_close(&logits(&folder.load().unwrap()), &values(&expected(name).get("logits").unwrap()), 1e-4, name);
    }
}

#[test]
fn untrained_stretches_are_read_and_left_out_of_the_loss() {
    for name in ["qwen3", "bart"] {
        let model = Folder::of(name).load().unwrap();
        let mut example = examples().remove(3);
        let logits = |example: &Example| {
            accelerator().evaluate(|pass| model.logits(pass, std::slice::from_ref(example))).unwrap()
        };
        let all = values(&logits(&example));
        example.untrained = vec![2..5, 9..20];
        let rows: Vec<_> = all.chunks(128).collect();
        assert_close(&values(&logits(&example)), &[&rows[..2], &rows[5..9], &rows[20..]].concat().concat(), 1e-5, name);
        let targets: Vec<i64> = example.trained_positions().map(|at| example.target[at].into()).collect();
        let plain = logits(&example)
            .cross_entropy_sum(&Tensor::from_slice(&targets, &[7], hasten::Device::CPU).unwrap())
            .unwrap();
        let loss = accelerator().evaluate(|pass| model.loss(pass, &[example])).unwrap();
        assert!(loss.count == 7 && (loss.sum.item().unwrap() / plain.item().unwrap() - 1.0).abs() < 1e-5);
    }
}
