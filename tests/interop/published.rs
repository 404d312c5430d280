//! Published models give transformers' logits, loss, gradients and texts.

use hasten::{Loader, Sgd};
use hasten_models::Labels;
use serde_json::{Value, json};

use super::*;

const PAIRS: [[&str; 2]; 3] = [
    ["The tower is 324 metres tall, about the height of an 81-storey building, and its base is square.", "It is tall."],
    ["My train leaves at", "seven in the morning, from the second platform"],
    ["Water boils at a lower temperature in the mountains because the air is thinner.", "The air is thinner."],
];

fn numbers_agree(name: &str) {
    let (pretrained, accelerator, scratch) = (open(name), accelerator(), tempfile::tempdir().unwrap());
    let ids = PAIRS.map(|pair| pair.map(|text| pretrained.tokenizer().encode(text, true).unwrap()));
    let rows = ids.each_ref().map(|[source, target]| json!({ "source": source, "target": target }));
    std::fs::write(scratch.path().join("examples.json"), json!(rows).to_string()).unwrap();
    let examples = ids.map(|[source, target]| example(&pretrained, source, target));

    let mut options = LoadOptions::default();
    (options.dropout, options.labels) = (Some(0.0), Some(Labels::Classes(["a", "b", "c"].map(String::from).into())));
    let model = pretrained.load(&accelerator, &options).unwrap();
    let head = model.parameters().all().filter(|each| each.name().contains("classifier."));
    hasten::save_parameters(scratch.path().join("head.safetensors"), head.map(|each| (each.name().to_owned(), each)))
        .unwrap();
    run(python("run_real.py").args(["numbers", name]).arg(scratch.path()));
    let theirs = WeightFiles::open([scratch.path().join("peer.safetensors")]).unwrap();
    let found = |name: &str| theirs.get(name).unwrap().to_vec::<f32>().unwrap();

    let logits = accelerator.evaluate(|pass| model.logits(pass, &examples)?.to_vec()).unwrap();
    assert!(distance(&logits, &found("logits")) < 1e-4, "{}", distance(&logits, &found("logits")));
    let mut run = accelerator.prepare(model.parameters().clone(), Sgd::new(0.0), Loader::new(vec![()], 1)).unwrap();
    run.backward(|pass| model.loss(pass, &examples)).unwrap();
    let count = examples.iter().map(Example::trained).sum::<usize>() as f64;
    // A bias on the keys moves all of a query's scores alike, so its gradient is only rounding.
    let is_noise = |name: &str| ["k_proj.bias", "key.bias", "k_lin.bias"].iter().any(|ending| name.ends_with(ending));
    for each in model.parameters().trainable().filter(|each| !is_noise(each.name())) {
        let ours = each.tensor().grad().unwrap().unwrap().scale(count.recip()).unwrap().to_vec().unwrap();
        let apart = distance(&ours, &found(&format!("gradient.{}", each.name())));
        assert!(apart < 2e-3, "{}: {apart}", each.name());
    }
    assert!(distance(&[run.update().unwrap().loss as f32], &found("loss")) < 1e-4);
}

/// With `is_scored`, `evaluate` must also give sacrebleu's scores of those texts.
fn texts_agree(name: &str, is_scored: bool) {
    let data = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let rows = PAIRS.map(|[source, target]| json!({ "prompt": source, "completion": target }).to_string());
    std::fs::write(&data, rows.join("\n")).unwrap();
    for beams in ["1", "3"] {
        let json = |command: &mut Command| serde_json::from_str::<Value>(&run(command)).unwrap();
        let theirs =
            json(python("run_real.py").args(["texts", name]).arg(data.path()).args(["prompt", "completion", beams]));
        let options = format!("--model {name} --num-beams {beams} --max-new-tokens 24 --min-new-tokens 2 --json");
        let ours = json(hasten(&format!("generate {options} --temperature 0 --input")).arg(data.path()));
        let texts: Vec<_> = ours["text"].as_array().unwrap().iter().map(|text| text.as_str().unwrap().trim()).collect();
        assert_eq!(json!(texts), theirs["text"], "{beams} beams");
        if is_scored {
            let ours = json(hasten(&format!("evaluate {options} --data")).arg(data.path()));
            for score in ["bleu", "chrf"] {
                assert!(
                    (ours[score].as_f64().unwrap() - theirs[score].as_f64().unwrap()).abs() < 1e-9,
                    "{ours} {theirs}"
                );
            }
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn distilgpt2() {
    numbers_agree("distilbert/distilgpt2");
    texts_agree("distilbert/distilgpt2", false);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn minilm() {
    numbers_agree("sentence-transformers/all-MiniLM-L6-v2");
}

#[test]
#[ignore = "large downloads: .ci/long-checks runs it"]
fn bert_roberta_and_distilbert() {
    for name in ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"] {
        numbers_agree(name);
    }
}

#[test]
#[ignore = "a large download: .ci/long-checks runs it"]
fn bart_large_cnn() {
    numbers_agree("facebook/bart-large-cnn");
    texts_agree("facebook/bart-large-cnn", true);
}

#[test]
#[ignore = "a large download: .ci/long-checks runs it"]
fn granite4() {
    tokens::assert_same_ids("ibm-granite/granite-4.0-350m");
    tokens::assert_same_conversation("ibm-granite/granite-4.0-350m");
    numbers_agree("ibm-granite/granite-4.0-350m");
    texts_agree("ibm-granite/granite-4.0-350m", false);
}

#[test]
#[ignore = "a large download: .ci/long-checks runs it"]
fn modernbert() {
    tokens::assert_same_ids("answerdotai/ModernBERT-base");
    numbers_agree("answerdotai/ModernBERT-base");
}
