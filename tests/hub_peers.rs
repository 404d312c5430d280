//! The tests' mock Hub with the real clients: `huggingface_hub`, `hf_xet`, `datasets`, transformers and PEFT.
//!
//! They check that the mock behaves as they expect of the Hub, and that they and hasten read what the other has pushed.
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`.

#[path = "../crates/hasten-hub/tests/hub/mock.rs"]
mod mock;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use hasten_models::Hub;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mock::{ID, Mock, WEIGHTS, WRITE_TOKEN, sha256, weights};

/// Gives what it printed. `home` is its `HF_HOME`.
#[track_caller]
fn run(program: impl AsRef<OsStr>, arguments: &str, mock: &Mock, home: &Path) -> String {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING")) {
        command.env_remove(name);
    }
    command.envs([("HF_ENDPOINT", &*mock.endpoint), ("HF_TOKEN", WRITE_TOKEN), ("no_proxy", "127.0.0.1")]);
    command.envs([("HF_HUB_DISABLE_TELEMETRY", "1"), ("HF_XET_TELEMETRY_ENABLED", "0")]);
    command.env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
    let output = command.env("HF_HOME", home).env("HASTEN_DEVICE", "cpu").output().unwrap();
    assert!(output.status.success(), "{arguments}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn python(arguments: &str, mock: &Mock, home: &Path) -> Value {
    let python = std::env::var_os("PEER_PYTHON").expect("set PEER_PYTHON to a Python that has huggingface_hub");
    serde_json::from_str(&run(python, &format!("tests/python/hub_clients.py {arguments}"), mock, home)).unwrap()
}

fn hub(mock: &Mock, home: &Path, offline: &str) -> Hub {
    Hub::from_vars(|name| match name {
        "HF_ENDPOINT" => Some(mock.endpoint.clone().into()),
        "HF_HOME" => Some(home.into()),
        "HF_TOKEN" => Some(WRITE_TOKEN.into()),
        "HF_HUB_OFFLINE" => Some(offline.into()),
        _ => None,
    })
    .unwrap()
}

fn count(mock: &Mock, method: &str, route: &str) -> usize {
    mock.state().requests.iter().filter(|request| request.method == method && request.path.contains(route)).count()
}

#[test]
fn huggingface_hub_and_datasets_use_the_mock_as_the_hub() {
    let mock = Mock::start();
    let theirs = TempDir::new().unwrap();
    let commit = mock.put_model(ID, "refs/pr/1", &[("config.json", r#"{"pr": 1}"#)]);
    let result = python(&format!("lfs {commit}"), &mock, theirs.path());
    assert_eq!(result["weights"], sha256(&weights()));
    assert!(count(&mock, "POST", "/complete_multipart") > 0 && count(&mock, "POST", "/verify") > 1);
    assert!(mock.state().requests.iter().any(|request| request.query.contains("cursor")));

    // hasten lists what they pushed as they do, from the Hub and offline from their cache.
    for (home, offline) in [(mock.home.path(), "0"), (theirs.path(), "1")] {
        let repo = hub(&mock, home, offline).open_dataset_repo("user/rows", None).unwrap();
        let files = repo.list().unwrap();
        assert_eq!(files.iter().map(|file| (file.path.clone(), file.size)).collect::<Value>(), result["listing"]);
        let paths = repo.download(&files.into_iter().map(|file| file.path).collect::<Vec<_>>()).unwrap();
        let contents = paths.iter().map(|path| std::fs::read(path).unwrap());
        assert!(contents.eq(mock.files("datasets/user/rows").into_values()));
    }
    assert_eq!(python("cached", &mock, mock.home.path()), result["listing"]);
}

#[test]
fn hasten_and_hf_xet_download_what_hf_xet_has_uploaded() {
    let mock = Mock::start();
    let theirs = TempDir::new().unwrap();
    mock.state().xet.add(&weights(), 1499);
    let digests = python("xet", &mock, theirs.path());
    assert_eq!(digests["from the mock"], sha256(&weights()));
    assert!(count(&mock, "POST", "/xorbs/") > 0 && count(&mock, "PUT", "/storage/") == 0);

    let pushed = mock.files("user/xet");
    let blobs = mock.home.path().join("hub/models--user--xet/blobs");
    std::fs::create_dir_all(&blobs).unwrap();
    let resumed = &pushed["edited.safetensors"];
    std::fs::write(blobs.join(format!("{}.cut.incomplete", sha256(resumed))), &resumed[..777_777]).unwrap();
    mock.state().requests.clear();
    let files = hub(&mock, mock.home.path(), "0").open("user/xet").unwrap();
    for name in [WEIGHTS, "edited.safetensors"] {
        assert_eq!(sha256(&std::fs::read(files.require(name).unwrap()).unwrap()), digests[name]);
    }
    assert_eq!((count(&mock, "GET", "/reconstructions/"), count(&mock, "GET", ".safetensors")), (2, 0));
    for scheme in 0..3 {
        assert!(mock.state().xet.schemes(resumed).contains(&scheme), "hf_xet has not used compression {scheme}");
    }
}

#[test]
fn transformers_and_peft_open_what_hasten_has_pushed() {
    let mock = Mock::start();
    let scratch = TempDir::new().unwrap();
    let hasten = |arguments: &str| run(env!("CARGO_BIN_EXE_hasten"), arguments, &mock, mock.home.path());
    let train =
        format!("finetune --data samples/chat.jsonl --max-steps 2 --lr 0.01 --output {}", scratch.path().display());
    hasten(&format!("{train}/full --model tests/fixtures/smollm2 --max-shard-size 10KB --push-to-hub full"));
    assert!(mock.files("user/full").contains_key("model.safetensors.index.json"));
    let commit = mock.state().repo("user/full").refs["main"].clone();
    hasten(&format!("{train}/lora --model user/full --revision {commit} --lora-rank 2 --push-to-hub lora"));
    hasten(&format!("merge-weights {0}/lora {0}/merged", scratch.path().display()));
    // Only the adapter's record of the revision now leads to its base.
    hasten("push --model tests/fixtures/gpt2 --repo full");
    let arguments = format!("pushed {commit} {}", scratch.path().display());
    let result = python(&arguments, &mock, &scratch.path().join("home"));
    assert_eq!(result, json!({"private": [true, true], "main": "gpt2", "base of the card": "user/full"}));
}
