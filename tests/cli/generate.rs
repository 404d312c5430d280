//! `generate`. The tests of `hasten-models` compare its tokens with transformers'.

use super::*;

fn answer(scratch: &Scratch, arguments: &str) -> Value {
    scratch.run(&format!("generate --max-new-tokens 10 --min-new-tokens 10 --json {arguments}")).json()
}

#[test]
fn a_trained_model_and_an_adapter_say_what_they_learned() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", r#"{"prompt": "hi", "completion": "yo"}"#);
    for model in ["t5 --prefix go:", "smollm2", "qwen3 --lora-rank 8"] {
        let job =
            format!("--model {model} --data rows.jsonl --max-steps 60 --lr 0.03 --dropout 0 --output out --overwrite");
        scratch.finetune(&job).ends(0, &[]);
        assert_eq!(scratch.run("generate --model out --prompt hi").ends(0, &["tokens/s"]).stdout, "yo\n", "{model}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_file_s_prompts_get_what_each_gets_alone_on_any_device() {
    let scratch = Scratch::new();
    scratch.write("prompts.txt", "a longer one\n\nb\n");
    for job in ["--model gpt2", "--model bart --num-beams 3"] {
        let all = answer(&scratch, &format!("{job} --input prompts.txt"));
        let alone = answer(&scratch, &format!("{job} --prompt b"));
        assert_eq!([&all["text"][1], &all["token_ids"][2]], [&Value::from(""), &alone["token_ids"]]);
        assert!(alone["token_ids"].as_array().unwrap().len() == 10 && alone["tokens_per_second"].as_f64() > Some(0.0));
        for device in ["xpu", "hpu"] {
            let there =
                answer(&scratch, &format!("{job} --input prompts.txt --device {device} --simulate --precision fp32"));
            assert_eq!(there["token_ids"], all["token_ids"], "{job} on {device}");
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn sampling_follows_its_seed_and_temperature_0_is_greedy() {
    let scratch = Scratch::new();
    let tokens =
        |options: &str| answer(&scratch, &format!("--model smollm2 --prompt hi {options}"))["token_ids"].clone();
    let (greedy, sampled) = (tokens("--temperature 0"), tokens("--temperature 2"));
    assert!(sampled == tokens("--temperature 2") && sampled != tokens("--temperature 2 --seed 1") && sampled != greedy);
    assert!(greedy == tokens("--top-k 1") && greedy != tokens("--raw"));
}

#[test]
fn what_cannot_be_generated_is_refused() {
    let scratch = Scratch::new();
    let refused =
        |options: &str, words: &[&str]| scratch.run(&format!("generate --model gpt2 {options}")).refused(words);
    refused("--prompt a --num-beams 2 --temperature 1", &["does not sample"]);
    refused("--prompt a --num-return-sequences 2 --temperature 0", &["temperature above 0"]);
    refused("--prompt a --top-p 2", &["top"]);
    refused("--prompt a --prompt b", &["--input"]);
    refused(&format!("--prompt {}", "a".repeat(300)), &["positions for 256"]);
    refused("--input fr-en.jsonl", &["`fr`, `en`", "--source"]);
}

#[test]
fn each_prompt_gets_its_samples_in_order_however_many_run_together() {
    let scratch = Scratch::new();
    scratch.write("prompts.txt", "a longer one\n\nb\nc d\n");
    let job = "generate --model smollm2 --input prompts.txt --max-new-tokens 40 --num-return-sequences 2";
    let together = scratch.run(&format!("{job} --json")).json();
    let texts: Vec<_> = together["text"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    assert!(texts.len() == 8 && texts[0] != texts[1] && texts[2..4] == ["", ""], "{texts:?}");
    assert_eq!(scratch.run(&format!("{job} --json --batch-size 2")).json()["token_ids"], together["token_ids"]);
    assert_eq!(scratch.run(&format!("{job} --batch-size 2")).ends(0, &["sampling"]).stdout.lines().count(), 8);
}
