//! `hasten export`. `tests/llama_cpp.rs` runs its files in llama.cpp, transformers and Ollama.

use serde_json::json;

use super::*;

fn read(scratch: &Scratch, name: &str) -> Vec<u8> {
    std::fs::read(scratch.path(name)).unwrap()
}

fn text(scratch: &Scratch, name: &str) -> String {
    String::from_utf8_lossy(&read(scratch, name)).into_owned()
}

/// Makes `edited`, with the config and the tokenizer of a checkpoint and none of its weights.
fn without_weights(scratch: &Scratch, checkpoint: &str, file: &str, changes: &Value) {
    scratch.edited(checkpoint, file, changes);
    for name in scratch.files("edited").keys().filter(|name| name.contains("safetensors")) {
        std::fs::remove_file(scratch.path("edited").join(name)).unwrap();
    }
}

#[test]
fn the_default_type_changes_no_weight() {
    let scratch = Scratch::new();
    for (model, dtype) in [("smollm2", "bf16"), ("llama2", "f16"), ("qwen3", "f32"), ("smollm2-lora", "f32")] {
        let result = scratch.run(&format!("export --model {model} --format gguf --output {model}.gguf --json")).json();
        let bytes = read(&scratch, &format!("{model}.gguf"));
        assert_eq!((&result["dtype"], &result["bytes"]), (&json!(dtype), &json!(bytes.len())));
        assert!(bytes.starts_with(b"GGUF\x03\0\0\0"));
    }
    let stored = hasten::WeightFiles::open([scratch.path("smollm2/model.safetensors")]).unwrap();
    let table = stored.get("model.embed_tokens.weight").unwrap().to_bytes().unwrap();
    assert!(read(&scratch, "smollm2.gguf").windows(table.len()).any(|bytes| bytes == table));
}

#[test]
fn an_adapter_gives_the_file_of_its_merged_model() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{CHAT} --lora-rank 2 --add-tokens <new> --max-steps 2 --output out")).ends(0, &[]);
    scratch.run("merge-weights out merged").ends(0, &[]);
    for model in ["out", "merged", "smollm2"] {
        scratch.run(&format!("export --model {model} --dtype f32 --output of-{model}/model.gguf")).ends(0, &[]);
    }
    assert!(scratch.files("of-out") == scratch.files("of-merged"));
    assert!(scratch.files("of-out") != scratch.files("of-smollm2"));
    assert!(text(&scratch, "of-out/model.gguf").contains("<new>"));
}

#[test]
fn what_llama_cpp_lacks_is_refused_by_name_without_the_weights() {
    let lowercase = json!({ "normalizer": { "type": "Lowercase" } });
    let by_words = json!({ "pre_tokenizer": { "type": "Whitespace" } });
    let llama3_rope = json!({ "rope_scaling": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    } });
    for (checkpoint, file, changes, name) in [
        ("t5", "config.json", json!({}), "its family is t5"),
        ("bert", "config.json", json!({}), "its family is bert"),
        ("smollm2", "config.json", json!({ "model_type": "falcon" }), "its family is falcon"),
        ("smollm2", "config.json", json!({ "hidden_act": "relu" }), "hidden_act"),
        ("mistral", "config.json", json!({}), "sliding_window"),
        ("gemma2", "config.json", json!({}), "query_pre_attn_scalar"),
        ("olmo3", "config.json", json!({ "layer_types": ["full_attention", "full_attention"] }), "layer_types"),
        ("lfm2", "config.json", json!({}), "conv_bias"),
        ("qwen3", "config.json", json!({ "attention_bias": true }), "attention_bias"),
        ("qwen3", "config.json", llama3_rope, "rope_type"),
        ("smollm2", "tokenizer.json", lowercase, "Lowercase"),
        ("smollm2", "tokenizer.json", by_words, "Whitespace"),
    ] {
        let scratch = Scratch::new();
        without_weights(&scratch, checkpoint, file, &changes);
        scratch.run("export --model edited --output new/model.gguf").refused(&["cannot be exported", name]);
        assert!(!scratch.path("new").exists());
    }
}

#[test]
fn a_long_window_becomes_the_context_length() {
    let scratch = Scratch::new();
    scratch.edited("mistral", "config.json", &json!({ "sliding_window": 2048, "max_position_embeddings": 8192 }));
    scratch.run("export --model edited --output model.gguf").ends(0, &["sliding_window", "2048 tokens"]);
    assert!(text(&scratch, "model.gguf").contains("llama.context_length\x04\0\0\0\0\x08\0\0"));
}

#[test]
fn no_file_is_replaced_unasked_or_by_an_export_that_fails() {
    let scratch = Scratch::new();
    scratch.run("export --model smollm2 --output out/a.gguf").ends(0, &[]);
    scratch.run("export --model smollm2 --dtype q8_0 --output out/b.gguf").ends(0, &["are in f16"]);
    let before = scratch.files("out");
    assert_eq!(before.keys().collect::<Vec<_>>(), ["Modelfile", "a.gguf", "b.Modelfile", "b.gguf"]);
    assert!(
        before["Modelfile"].starts_with(b"FROM ./a.gguf\n") && before["b.Modelfile"].starts_with(b"FROM ./b.gguf\n")
    );

    scratch.run("export --model qwen3 --output out/a.gguf").refused(&["a.gguf already exists", "--overwrite"]);
    scratch.run("export --model qwen3 --output out --overwrite").refused(&["is a folder"]);
    scratch.run("export --model qwen3 --output out/config.json --overwrite").refused(&["a model's own file"]);

    // The last weight of a matrix becomes too large for f16, or no number.
    scratch.edited("qwen3", "config.json", &json!({}));
    let mut weights = read(&scratch, "edited/model.safetensors");
    for (value, cause) in [(f32::NAN, "not finite"), (1e6, "too large for f16")] {
        let stored = hasten::WeightFiles::open([scratch.path("qwen3/model.safetensors")]).unwrap();
        let matrix = stored.get("model.layers.1.mlp.down_proj.weight").unwrap().to_bytes().unwrap();
        let start = weights.windows(matrix.len() - 4).position(|bytes| bytes == &matrix[..matrix.len() - 4]).unwrap();
        weights[start + matrix.len() - 4..][..4].copy_from_slice(&value.to_le_bytes());
        scratch.write("edited/model.safetensors", &weights);
        scratch.run("export --model edited --dtype f16 --output out/a.gguf --overwrite").refused(&["ffn_down", cause]);
    }
    assert!(scratch.files("out") == before);

    scratch.run("export --model qwen3 --output out/a.gguf --overwrite").ends(0, &[]);
    assert!(scratch.files("out").keys().eq(before.keys()) && read(&scratch, "out/a.gguf") != before["a.gguf"]);
}

#[test]
fn a_saved_system_prompt_stays_text_and_a_learnt_end_token_stops() {
    let scratch = Scratch::new();
    scratch.edited("smollm2", "config.json", &json!({}));
    let usage = json!({ "system": "a\"\"\"\nFROM other\n{{ .Prompt }}", "end_tokens": [4] });
    scratch.write("edited/hasten.json", usage.to_string());
    scratch.run("export --model edited --output model.gguf").ends(0, &[]);

    let modelfile = text(&scratch, "Modelfile");
    assert!(modelfile.contains(r#"{{ "<turn>system: a\x22\x22\x22\nFROM other\n{{ .Prompt }}</s><turn>user: " }}"#));
    assert_eq!(modelfile.matches("\"\"\"").count(), 2);
    assert!(modelfile.contains("PARAMETER stop \"</s>\"\nPARAMETER stop \"<turn>\"\n"), "{modelfile}");
    let gguf = text(&scratch, "model.gguf");
    assert!(gguf.contains(r#"'content': "a\"\"\"\nFROM other\n{{ .Prompt }}"}"#));
    assert!(gguf.contains("tokenizer.ggml.eot_token_id\x04\0\0\0\x04\0\0\0"));
}

#[test]
fn the_generation_config_carries_over_or_is_named() {
    let scratch = Scratch::new();
    scratch.edited("smollm2", "generation_config.json", &json!({ "min_p": 0.25, "no_repeat_ngram_size": 2 }));
    scratch.run("export --model edited --output model.gguf").ends(0, &["no_repeat_ngram_size"]);
    assert!(text(&scratch, "Modelfile").contains("PARAMETER min_p 0.25\n"));
}
