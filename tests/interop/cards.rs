//! The code in each kind of model card runs, and prints what `hasten generate` does.

use super::*;

const CHAT: &str = "--data samples/chat.jsonl";
const PAIRS: &str = "--data samples/fr-en.jsonl --source fr --target en";
const INTENTS: &str = "--data samples/intents.csv";
const MESSAGES: &str =
    r#"{"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "a dog"}]}"#;
const TURNS: &str = "{{ mood }} {% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

/// Trains a whole model and an adapter, and gives each one's card and what its code and hasten printed.
fn outputs(model: &str, options: &str) -> Vec<[String; 3]> {
    let scratch = tempfile::tempdir().unwrap();
    let folders = ["full", "adapter"].map(|name| scratch.path().join(name));
    for (folder, lora) in folders.iter().zip(["", "--lora-rank 2"]) {
        let job =
            format!("finetune --model tests/fixtures/{model} {options} {lora} --batch-size 4 --max-steps 4 --lr 0.01");
        run(hasten(&job).arg("--output").arg(folder));
    }
    let theirs: Vec<String> = serde_json::from_str(&run(python("run_cards.py").args(&folders))).unwrap();
    assert_eq!(theirs.len(), folders.len());
    let compare = |(folder, theirs): (&std::path::PathBuf, String)| {
        let ours = run(hasten("generate --max-new-tokens 128 --prompt").arg("Your text").arg("--model").arg(folder));
        [std::fs::read_to_string(folder.join("README.md")).unwrap(), theirs.trim().to_owned(), ours.trim().to_owned()]
    };
    folders.iter().zip(theirs).map(compare).collect()
}

fn assert_same_text(model: &str, options: &str) {
    for [card, theirs, ours] in outputs(model, options) {
        assert_eq!(theirs, ours, "{card}");
    }
}

#[test]
fn a_chat_models() {
    assert_same_text("smollm2", CHAT);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_models_with_a_tower() {
    assert_same_text("mistral3", CHAT);
    assert_same_text(
        "gemma3",
        &format!("{CHAT} --add-tokens {}", (0..20).map(|id| format!("<t{id}>")).collect::<Vec<_>>().join(",")),
    );
}

/// The adapter has rows for the end-of-turn token, which a tied head shares with the table and a separate one does not.
#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_base_models_that_has_learnt_to_end_its_turn() {
    let scratch = tempfile::tempdir().unwrap();
    let [data, template] = ["rows.jsonl", "turns.jinja"].map(|name| scratch.path().join(name));
    std::fs::write(&data, r#"{"prompt": "Your text", "completion": "Cod"}"#).unwrap();
    std::fs::write(&template, TURNS).unwrap();
    let files = format!("--data {} --chat-template {}", data.display(), template.display());
    for model in ["smollm2", "llama3"] {
        let options = format!("{files} --system Brief --chat-template-arg mood=calm max_steps=80 lr=0.03");
        for [card, theirs, ours] in outputs(model, &options) {
            assert_eq!(theirs, ours, "{card}");
            // A random head that is frozen cannot write every letter.
            assert!(theirs.starts_with("Co") && theirs.len() <= 3, "{theirs}");
            assert!(card.contains("Brief") && card.contains("calm"), "{card}");
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_causal_models_without_a_template() {
    assert_same_text("gpt2", &format!("{CHAT} --prefix Q:"));
    let scratch = tempfile::tempdir().unwrap();
    let data = scratch.path().join("messages.jsonl");
    std::fs::write(&data, MESSAGES).unwrap();
    assert_same_text("gpt2", &format!("--data {} --system Brief", data.display()));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_encoder_decoders() {
    assert_same_text("t5", &format!("{PAIRS} --prefix translate:"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_translators_with_language_codes() {
    assert_same_text("nllb", &format!("{PAIRS} --source-lang fra_Latn --target-lang eng_Latn"));
}

#[test]
fn a_classifiers() {
    for model in ["bert", "roberta", "distilbert"] {
        assert_same_text(model, INTENTS);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_regression_models() {
    let scratch = tempfile::tempdir().unwrap();
    let data = scratch.path().join("ratings.csv");
    std::fs::write(&data, "text,label\ngood,4.5\nbad,1.5\n").unwrap();
    for [card, theirs, ours] in outputs("bert", &format!("--data {}", data.display())) {
        let [theirs, ours] = [theirs, ours].map(|number| number.parse::<f64>().unwrap());
        assert!((theirs - ours).abs() < 1e-3, "{theirs} is not {ours}:\n{card}");
    }
}
