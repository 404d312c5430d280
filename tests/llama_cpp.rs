//! What `hasten export` writes, run by llama.cpp, transformers and Ollama.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`, and `LLAMA_CPP` the folder that holds
//! `llama-server`. One slow test also needs `OLLAMA`, which names that program.

use std::process::Command;

/// Runs one of the script's checks in a scratch folder.
#[track_caller]
fn check(name: &str) {
    let python = std::env::var_os("PEER_PYTHON").expect("set PEER_PYTHON to a Python that has transformers and gguf");
    assert!(std::env::var_os("LLAMA_CPP").is_some(), "set LLAMA_CPP to the folder that holds llama-server");
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(python);
    command.args(["tests/python/exported.py", env!("CARGO_BIN_EXE_hasten")]).arg(scratch.path()).arg(name);
    command.envs([("HASTEN_DEVICE", "cpu"), ("OMP_NUM_THREADS", "1"), ("HF_HUB_DISABLE_PROGRESS_BARS", "1")]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_family_gives_the_same_probabilities_text_and_stop() {
    check("families");
}

#[test]
fn every_kind_of_tokenizer_gives_the_same_ids() {
    check("tokenizers");
}

#[test]
fn a_tuned_model_is_asked_as_it_was_trained() {
    check("usage");
}

#[test]
fn published_templates_write_the_prompts_of_training() {
    check("templates");
}

#[test]
fn a_repetition_penalty_covers_all_of_the_text() {
    check("penalty");
}

#[test]
fn each_type_is_what_the_gguf_package_makes() {
    check("dtypes");
}

#[test]
#[ignore = "it downloads and tunes a real model"]
fn a_tuned_smollm2_gives_the_same_text_and_stop() {
    check("smollm2");
}

#[test]
#[ignore = "it needs Ollama, and downloads and tunes a real model"]
fn ollama_gives_the_same_prompts_and_text() {
    check("ollama");
}
