//! `--revision`, `--push-to-hub` and `hasten push`, against a mock Hub on a loopback port.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mock::{Cut, Fault, Mock, READ_TOKEN, WRITE_TOKEN};
use crate::{Outcome, Scratch, ended, signal, spawn};

const TRAIN: &str = "finetune --data chat.jsonl --max-steps 1 --batch-size 2";
const BASE: &str = "org/tiny";
const REPO: &str = "user/tuned";

/// A working folder, and a Hub that has the tiny SmolLM2 as `org/tiny` at the tag `v1`, and another model on `main`.
struct WithHub {
    scratch: Scratch,
    mock: Mock,
    tagged: String,
}

impl WithHub {
    fn new() -> Self {
        let mut this = Self { scratch: Scratch::new(), mock: Mock::start(), tagged: String::new() };
        this.publish("gpt2", "main");
        this.tagged = this.publish("smollm2", "v1");
        this
    }

    fn publish(&self, folder: &str, revision: &str) -> String {
        let files = self.scratch.files(folder);
        self.mock.put_model(
            BASE,
            revision,
            &files.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect::<Vec<_>>(),
        )
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.scratch.hasten(arguments);
        command.envs(self.mock.variables()).envs([("HF_TOKEN", WRITE_TOKEN), ("no_proxy", "127.0.0.1")]);
        command.envs([("HF_HUB_OFFLINE", "0"), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", "")]);
        command
    }

    fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    fn names(&self, repo: &str) -> Vec<String> {
        self.mock.files(repo).into_keys().collect()
    }

    fn pushed_json(&self, file: &str) -> Value {
        serde_json::from_slice(&self.mock.files(REPO)[file]).unwrap()
    }

    /// Asserts that no pushed file holds a path of this machine or the name of the data.
    fn assert_nothing_local(&self) {
        let places = [self.scratch.0.path().to_str().unwrap(), env!("CARGO_MANIFEST_DIR"), "chat.jsonl"];
        for (name, bytes) in self.mock.files(REPO) {
            let text = String::from_utf8_lossy(&bytes);
            assert!(places.iter().all(|place| !text.contains(place)), "{name}: {text}");
        }
    }
}

#[test]
fn an_adapter_and_its_checkpoints_keep_to_the_revision_that_was_trained() {
    let hub = WithHub::new();
    hub.run(&format!("{TRAIN} --model {BASE} --revision v1 --lora-rank 2 --save-every 1 --output out")).ends(0, &[]);
    let config: Value =
        serde_json::from_slice(&std::fs::read(hub.scratch.path("out/adapter_config.json")).unwrap()).unwrap();
    assert_eq!((&config["base_model_name_or_path"], &config["revision"]), (&json!(BASE), &json!(hub.tagged)));
    hub.run("merge-weights out/checkpoints from-checkpoint").ends(0, &[]);

    hub.publish("gpt2", "v1");
    hub.run("merge-weights out merged").ends(0, &[]);
    assert_eq!(hub.scratch.weights("merged"), hub.scratch.weights("from-checkpoint"));
    Outcome::of(hub.command("generate --model out --prompt Hello --max-new-tokens 1").env("HF_HUB_OFFLINE", "1"))
        .ends(0, &[]);
}

#[test]
fn every_command_that_opens_a_model_takes_a_revision_and_refuses_one_for_a_folder() {
    let hub = WithHub::new();
    let parameters = |model: &str| hub.run(&format!("estimate-memory --json {model}")).json()["parameters"].clone();
    assert_eq!(parameters("org/tiny --revision v1"), parameters("smollm2"));
    assert_eq!(parameters("org/tiny@v1"), parameters("smollm2"));
    for command in [
        "finetune --data chat.jsonl --dry-run --model",
        "evaluate --data chat.jsonl --model",
        "generate --prompt Hello --model",
        "estimate-memory",
        "merge-weights --output merged",
        "export --output model.gguf --model",
    ] {
        hub.run(&format!("{command} {BASE} --revision v9")).refused(&["org/tiny has no revision v9"]);
        hub.run(&format!("{command} smollm2-lora --revision v1")).refused(&["--revision", "is a folder"]);
    }
    hub.run("estimate-memory org/tiny@v1 --revision v2").refused(&["Give only one"]);
}

#[test]
fn a_run_pushes_the_model_alone_to_a_private_repository_from_rank_0() {
    let hub = WithHub::new();
    std::fs::create_dir(hub.scratch.path("out")).unwrap();
    hub.scratch
        .write("out/README.md", "---\ntitle: My notes\n---\n")
        .write("out/rows.json", "[]")
        .write("out/train.py", "");
    let options = "--eval-data chat.jsonl --save-every 1 --system Hi --tracker tensorboard --num-processes 2 --json";
    let result = hub.run(&format!("{TRAIN} --model smollm2 --output out --push-to-hub tuned {options}")).json();
    assert_eq!(result["pushed_to"], format!("{}/{REPO}", hub.mock.endpoint));
    assert!(hub.mock.state().repo(REPO).is_private);
    assert_eq!(hub.mock.state().requests.iter().filter(|request| request.path.contains("/preupload/")).count(), 1);

    let mut expected: Vec<_> = hub.scratch.files("smollm2").into_keys().collect();
    expected.extend([".gitattributes", "README.md", "hasten.json"].map(String::from));
    expected.sort();
    assert_eq!(hub.names(REPO), expected);
    let pushed = hub.mock.files(REPO);
    assert!(pushed["README.md"] == std::fs::read(hub.scratch.path("out/README.hasten.md")).unwrap());
    assert!(pushed["model.safetensors"] == std::fs::read(hub.scratch.path("out/model.safetensors")).unwrap());
    hub.assert_nothing_local();
    hub.run(&format!("generate --model {REPO} --prompt Hello --max-new-tokens 1")).ends(0, &[]);
    let adapter = format!("{TRAIN} --model out --lora-rank 2 --output adapter --push-to-hub {REPO}");
    hub.run(&adapter).refused(&["holds a whole model"]);
}

#[test]
fn a_push_that_could_not_succeed_or_would_leak_is_refused_before_training() {
    let hub = WithHub::new();
    let train = |options: &str| hub.command(&format!("{TRAIN} --model {BASE}@v1 --output out {options}"));
    let push = format!("--push-to-hub {REPO}");
    Outcome::of(train(&push).env("HF_TOKEN", "").env("HUGGING_FACE_HUB_TOKEN", "")).refused(&["needs a token"]);
    Outcome::of(train(&push).env("HF_TOKEN", READ_TOKEN)).refused(&["does not let the token write"]);
    Outcome::of(&mut train("--push-to-hub org/model")).refused(&["org/model is public", "--public"]);
    Outcome::of(&mut train("--push-to-hub org/tiny --public --lora-rank 2")).refused(&["that the adapter needs"]);
    Outcome::of(&mut train("--public")).refused(&["--public needs --push-to-hub"]);
    Outcome::of(&mut train("push_to_hub=true")).refused(&["OWNER/NAME"]);
    assert!(!hub.scratch.path("out").exists());

    hub.mock.state().requests.clear();
    Outcome::of(train(&push).arg("--dry-run")).ends(0, &[]);
    assert!(hub.mock.state().requests.iter().all(|request| request.method != "POST"));
}

#[test]
fn a_failed_push_leaves_the_model_and_names_the_command_that_completes_it() {
    let hub = WithHub::new();
    hub.mock.state().quota = Some(1);
    let failed = hub.run(&format!("{TRAIN} --model smollm2 --lora-rank 2 --output out --push-to-hub {REPO} --public"));
    let failed = failed.ends(1, &["the model is saved in out", "storage limit"]);
    assert_eq!(hub.names(REPO), [".gitattributes"]);

    hub.mock.state().quota = None;
    let retry = failed.stderr.rsplit_once("To try again: hasten ").unwrap().1;
    hub.run(retry).ends(0, &["names no base model"]);
    assert!(!hub.mock.state().repo(REPO).is_private);
    assert_eq!(hub.pushed_json("adapter_config.json")["base_model_name_or_path"], Value::Null);
    hub.assert_nothing_local();

    hub.publish("smollm2", "main");
    hub.run(&format!("{retry} --base-model {BASE}")).ends(0, &[]);
    hub.run(&format!("generate --model {REPO} --prompt Hello --max-new-tokens 1")).ends(0, &[]);
}

#[test]
fn push_replaces_an_earlier_model_whole_and_takes_paths_out_of_configs() {
    let hub = WithHub::new();
    let shard = "model-00001-of-00002.safetensors";
    let old = ["LICENSE", "adapter_config.json", "adapter_model.safetensors", shard, "model.safetensors.index.json"];
    hub.mock.put_model(REPO, "main", &old.map(|name| (name, "{}")));
    let place = hub.scratch.path("smollm2");
    hub.scratch.edited("smollm2", "tokenizer_config.json", &json!({"name_or_path": place, "vocab_file": place}));
    hub.run(&format!("push --model edited --repo {REPO}")).refused(&["is public"]);
    let result = hub.run(&format!("push --model edited --repo {REPO} --public --json")).json();
    assert_eq!(result["commit"], hub.mock.state().repo(REPO).refs["main"]);
    let expected = ["LICENSE".to_owned()].into_iter().chain(hub.scratch.files("smollm2").into_keys());
    assert_eq!(hub.names(REPO), expected.collect::<Vec<_>>());
    hub.assert_nothing_local();

    hub.run("push --model absent --repo other").refused(&["no folder absent"]);
    hub.run("push --model . --repo other").refused(&["holds no model"]);
    hub.scratch.write("edited/model.safetensors.index.json", json!({"weight_map": {"a": shard}}).to_string());
    hub.run("push --model edited --repo other").refused(&["lacks the shard"]);
    assert!(!hub.mock.state().repos.contains_key("user/other"));
}

#[test]
fn a_models_own_code_is_pushed_and_no_other() {
    let hub = WithHub::new();
    hub.scratch.edited("smollm2", "config.json", &json!({"auto_map": {"AutoModel": "modeling.Model"}}));
    hub.scratch.write("edited/modeling.py", "from .layers import Block").write("edited/layers.py", "");
    hub.scratch.write("edited/reward.py", "");
    hub.run(&format!("push --model edited --repo {REPO}")).ends(0, &[]);
    let code: Vec<_> = hub.names(REPO).into_iter().filter(|name| name.contains(".py")).collect();
    assert_eq!(code, ["layers.py", "modeling.py"]);
}

#[test]
fn a_push_that_is_killed_at_any_request_is_completed_by_the_next() {
    let push = format!("push --model smollm2 --repo {REPO}");
    let whole = WithHub::new();
    whole.run(&push).ends(0, &[]);
    let requests = whole.mock.state().requests.len();
    for index in 0..requests {
        let hub = WithHub::new();
        hub.mock.state().cut = Some((index, Cut::Hang));
        let mut process = spawn(&mut hub.command(&push));
        while hub.mock.state().requests.len() <= index {
            assert!(process.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        signal(&process, Signal::KILL);
        ended(process);
        assert_eq!(hub.names(REPO).len() > 1, index + 1 == requests);
        hub.run(&push).ends(0, &[]);
        assert!(hub.mock.files(REPO) == whole.mock.files(REPO));
        assert_eq!(hub.mock.state().repo(REPO).commits.len(), 2);
    }
}

#[test]
fn a_download_that_is_killed_goes_on_where_it_was() {
    let hub = WithHub::new();
    let blobs = hub.mock.home.path().join("hub/models--org--tiny/blobs");
    let generate = format!("generate --model {BASE}@v1 --prompt Hello --max-new-tokens 4");
    // A fault is for the next file of any kind, so the small ones are fetched first.
    hub.run(&generate).ends(0, &[]);
    let weights = hub.scratch.files("smollm2").remove("model.safetensors").unwrap();
    std::fs::remove_file(blobs.join(crate::mock::sha256(&weights))).unwrap();
    for arrived in [1000, 2000] {
        hub.mock.state().faults.push_back(Fault::StallAfter(1000));
        let mut process = spawn(&mut hub.command(&generate));
        let is_partial = |blob: std::fs::DirEntry| {
            blob.path().extension().is_some() && blob.metadata().is_ok_and(|found| found.len() == arrived)
        };
        while !std::fs::read_dir(&blobs).unwrap().flatten().any(is_partial) {
            assert!(process.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        signal(&process, Signal::KILL);
        ended(process);
    }
    let local = hub.run("generate --model smollm2 --prompt Hello --max-new-tokens 4").ends(0, &[]);
    assert_eq!(hub.run(&generate).ends(0, &[]).stdout, local.stdout);
    assert_eq!(hub.mock.offsets(), [0, 0, 1000, 2000]);
}
