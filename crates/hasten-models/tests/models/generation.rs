//! A ragged batch generates what transformers does for each prompt alone.

use hasten::Quantization;
use hasten::internal::{Form, kernel_runs, without_kernels};
use hasten_models::{Generation, Lora};

use super::*;

fn open(name: &str, search: &Value) -> (Model, Generation) {
    let folder = Folder::of(name).edit("generation_config.json", search);
    let pretrained = Pretrained::open(&Hub::from_env().unwrap(), folder.0.path().to_str().unwrap()).unwrap();
    (folder.load().unwrap(), pretrained.generation().unwrap())
}

fn generate(model: &Model, prompts: &[Vec<u32>], options: &Generation) -> Vec<Vec<u32>> {
    accelerator().evaluate(|pass| model.generate(pass, prompts, options, |_, _| Ok(()))).unwrap()
}

#[test]
fn greedy_and_beam_searches_give_transformers_tokens() {
    let cases = std::fs::read_to_string(fixtures().join("expected/generation.jsonl")).unwrap();
    let prompts: Vec<_> = examples().into_iter().map(|example| example.source).collect();
    assert_eq!(cases.lines().count(), 48);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (model, mut options) = open(case["model"].as_str().unwrap(), &case["search"]);
        options.max_new_tokens = 12;
        assert_eq!(
            json!(generate(&model, &prompts, &options)),
            case["outputs"],
            "{} {}",
            case["model"],
            case["search"]
        );
    }
}

/// Gives how many sublayers one generation fuses. Its tokens must be those of the plain definitions.
fn fused_sublayers(name: &str, load_options: &LoadOptions) -> u64 {
    let folder = Folder::of(name);
    let model = folder.load_with(load_options).unwrap();
    let mut options = folder.open().generation().unwrap();
    options.max_new_tokens = 20;
    options.temperature = 1.0;
    let prompts: Vec<_> = examples().into_iter().map(|example| example.source).collect();
    // The first generation also runs the trial.
    let found = generate(&model, &prompts, &options);
    assert_eq!(found, without_kernels(|| generate(&model, &prompts, &options)), "{name}");
    let before = kernel_runs(Form::Sublayer);
    generate(&model, &prompts, &options);
    kernel_runs(Form::Sublayer) - before
}

#[test]
fn each_sublayer_that_can_be_is_fused_once_in_a_generation() {
    // Gemma 4's checkpoint has four layers, and the others two.
    let both = ["llama3", "qwen2", "qwen3", "gemma2", "gemma3-text", "phi3", "granite", "smollm3", "smollm2-lora"];
    let attention_only = [("mixtral", 2), ("gpt-oss", 2)];
    let mlp_only = [("qwen3.5", 2), ("ministral3", 2), ("gemma4", 4)];
    let others = [("lfm2", 3), ("olmo3", 0)];
    for (name, count) in both.map(|name| (name, 4)).into_iter().chain(attention_only).chain(mlp_only).chain(others) {
        assert_eq!(fused_sublayers(name, &LoadOptions::default()), count, "{name}");
    }
    for quantization in [Quantization::Int8, Quantization::Nf4] {
        let mut options = LoadOptions::default();
        options.quantization = Some(quantization);
        options.lora = Some(Lora::new(2));
        assert_eq!(fused_sublayers("llama3", &options), 4);
    }
}

#[test]
fn a_wrapped_text_models_end_token_stands_in_for_a_generation_config() {
    let folder = Folder::of("qwen3.5");
    let mut text_config = folder.json("config.json")["text_config"].take();
    text_config["eos_token_id"] = 4.into();
    let folder = folder.edit("config.json", &json!({ "text_config": text_config }));
    std::fs::remove_file(folder.file("generation_config.json")).unwrap();
    assert_eq!(folder.open().stop_tokens().unwrap(), [4]);
}

#[test]
fn a_text_stops_at_the_last_position() {
    let (model, mut options) = open("gpt2", &json!({ "repetition_penalty": 3.0 }));
    options.max_new_tokens = 300;
    options.min_new_tokens = Some(300);
    let prompt = vec![3, 40, 41];
    let output = generate(&model, &[vec![3, 40, 41]], &options).remove(0);
    assert_eq!(prompt.len() + output.len(), 256 + 1);
    // Read at once, the first 200 tokens must lead to the same rest.
    assert_eq!(generate(&model, &[[&prompt, &output[..200]].concat()], &options)[0], output[200..]);
}

#[test]
fn sampling_follows_the_narrowed_distribution_whatever_the_batch() {
    let (model, mut options) =
        open("llama3", &json!({ "do_sample": true, "temperature": 0.5, "top_k": 6, "top_p": 0.7 }));
    options.max_new_tokens = 1;
    let logits = accelerator().evaluate(|pass| model.logits(pass, &[Example::new(vec![3, 9], vec![0])])).unwrap();
    let mut weights: Vec<(u32, f32)> =
        (0..).zip(values(&logits).into_iter().map(|logit| (logit / 0.5).exp())).collect();
    weights.sort_by(|first, second| second.1.total_cmp(&first.1));
    let mass = |count: usize| weights[..count].iter().map(|(_, weight)| weight).sum::<f32>();
    let kept = (1..6).find(|count| mass(*count) >= 0.7 * mass(6)).unwrap();

    let drawn = generate(&model, &vec![vec![3, 9]; 2000], &options);
    let share = |token: u32| drawn.iter().filter(|output| output[0] == token).count() as f32 / 2000.0;
    assert!(kept > 1 && weights[kept..].iter().all(|(token, _)| share(*token) == 0.0));
    assert!(weights[..kept].iter().all(|(token, weight)| (share(*token) - weight / mass(kept)).abs() < 0.04));
    options.first_prompt = 100;
    assert_eq!(generate(&model, &vec![vec![3, 9]; 20], &options), drawn[100..120]);
}

#[test]
fn sampling_from_the_whole_vocabulary_follows_the_softmax() {
    let (model, mut options) = open("llama3", &json!({ "do_sample": true, "temperature": 0.3, "top_k": 0 }));
    options.max_new_tokens = 1;
    options.num_return_sequences = 4000;
    let logits = accelerator().evaluate(|pass| model.logits(pass, &[Example::new(vec![3, 9], vec![0])])).unwrap();
    let drawn = generate(&model, &[vec![3, 9]], &options);
    for (token, probability) in (0..).zip(values(&logits.scale(1.0 / 0.3).unwrap().softmax(1).unwrap())) {
        let share = drawn.iter().filter(|output| output[0] == token).count() as f32 / 4000.0;
        assert!((share - probability).abs() < 0.025, "token {token}: {share} for {probability}");
    }
}

#[test]
fn samples_need_a_temperature() {
    let (_, mut options) = open("llama3", &json!({}));
    options.num_return_sequences = 2;
    assert!(options.check().unwrap_err().to_string().contains("temperature above 0"));
}
