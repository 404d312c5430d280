//! Texts and conversations get transformers' ids.

use serde_json::{Value, json};

use super::*;

const TEXTS: [&str; 10] = [
    "a ------- b",
    "a -- b --- c ---- d ----- e ------- f",
    "------------------------",
    "====== ...... ______ !!!!!!",
    "The end.  ",
    "A line\n",
    "  rooms   12 and    3,\t\t4",
    "x = [  1,   22,    333]\n\n    4",
    "La \u{fb01}n\u{a0}: \u{732b} \u{1f642}",
    " ",
];

fn ids(kind: &str, model: &str, input: &Value) -> Value {
    serde_json::from_str(&run(python("token_ids.py").args([kind, model, &input.to_string()]))).unwrap()
}

pub(crate) fn assert_same_conversation(model: &str) {
    let messages = json!([
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "Where is the train?" },
        { "role": "assistant", "content": "Paris, on track   2" },
        { "role": "user", "content": " And then?" },
        { "role": "assistant", "content": "The sea." },
    ]);
    let data = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    std::fs::write(&data, json!({ "messages": messages }).to_string()).unwrap();
    let plan =
        run(hasten(&format!("finetune --model {model} --max-length 200 --dry-run --json --data")).arg(data.path()));
    let plan: Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["first_record"][0]["ids"], ids("chat", model, &messages), "{model}");
}

pub(crate) fn assert_same_ids(name: &str) {
    let model = open(name);
    let theirs = ids("texts", name, &json!(TEXTS));
    for (at, text) in TEXTS.into_iter().enumerate() {
        assert_eq!(json!(model.tokenizer().encode(text, true).unwrap()), theirs[at], "{name}: {text:?}");
    }
}

#[test]
fn published_tokenizers_that_transformers_rebuilds() {
    let models =
        ["google-t5/t5-small", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"];
    for name in models {
        assert_same_ids(name);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_family_follows_or_overrules_the_tokenizers_class() {
    let scratch = tempfile::tempdir().unwrap();
    let texts = [&TEXTS[..], &["It'S 1234.\n\n \u{939}\u{93f}\u{902}, e\u{301}<s>Hi"]].concat();
    let theirs = ids("families", scratch.path().to_str().unwrap(), &json!(texts));
    let theirs = theirs.as_object().unwrap();
    assert!(theirs.len() > 100);
    let differs = |name: &&String| {
        let files = Hub::from_env().unwrap().open(scratch.path().join(name).to_str().unwrap()).unwrap();
        let tokenizer = hasten_models::Tokenizer::load(&files).unwrap();
        let ours: Vec<_> = texts.iter().map(|text| tokenizer.encode(text, false).unwrap()).collect();
        json!(ours) != theirs[*name]
    };
    assert_eq!(theirs.keys().filter(differs).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[test]
fn a_conversation_for_smollm2() {
    assert_same_conversation("HuggingFaceTB/SmolLM2-135M-Instruct");
}

#[test]
fn a_conversation_for_a_sentencepiece_model_in_either_form() {
    let scratch = tempfile::tempdir().unwrap();
    let model = scratch.path().to_str().unwrap();
    run(python("token_ids.py").args(["old-llama", model]));
    assert_same_conversation(model);
    std::fs::remove_file(scratch.path().join("tokenizer.json")).unwrap();
    assert_same_conversation(model);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_chat_template_that_trl_ships() {
    let counts = run(python("chat_templates.py").arg(env!("CARGO_BIN_EXE_hasten")).env("HASTEN_DEVICE", "cpu"));
    let counts: Value = serde_json::from_str(&counts).unwrap();
    assert!(counts["right"].as_u64().unwrap() > 1300 && counts["wrong"] == 0, "{counts}");
}
