//! Models that transformers runs under hasten's loop, beside transformers and PEFT by themselves.
//!
//! `HASTEN_TORCH` names a Python that has the packages in `.ci/requirements.txt`. It is both hasten's and the peer.

mod architectures;
mod commands;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use sha2::{Digest, Sha256};

/// The last line that it printed, as JSON.
#[track_caller]
fn json_of(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_str(String::from_utf8(output.stdout).unwrap().lines().last().unwrap()).unwrap()
}

fn peer(action: &str) -> Command {
    let python = std::env::var_os("HASTEN_TORCH").expect("set HASTEN_TORCH to a Python that has transformers and PEFT");
    let mut command = Command::new(python);
    command.args(["-B", "tests/python/through_transformers.py", action]).env("USE_HUB_KERNELS", "0");
    command
}

/// For each type, the folder of a tiny model, or why transformers itself cannot make or train one.
///
/// They are kept between runs, for as long as the scripts and the packages' versions stay the same.
fn tiny_models(model_types: &[&str]) -> BTreeMap<String, Result<PathBuf, String>> {
    static MAKING: Mutex<()> = Mutex::new(());
    let _one_maker = MAKING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut digest = Sha256::new();
    for file in ["tests/python/tiny_models.py", "tests/python/through_transformers.py", ".ci/requirements.txt"] {
        digest.update(std::fs::read(file).unwrap());
    }
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&format!("tiny-{:x}", digest.finalize())[..21]);
    let is_made = |name: &str| root.join(name).join("expected.json").exists();
    let missing: Vec<_> = model_types.iter().filter(|name| !is_made(name)).collect();
    let failures = if missing.is_empty() { Value::Null } else { json_of(peer("make").arg(&root).args(missing)) };
    let outcome = |name: &str| if is_made(name) { Ok(root.join(name)) } else { Err(failures[name].to_string()) };
    model_types.iter().map(|&name| (name.to_owned(), outcome(name))).collect()
}

fn tiny_model(model_type: &str) -> PathBuf {
    // One start of Python makes all that the quick tests need.
    tiny_models(&[architectures::UNLIKE, &[model_type]].concat()).remove(model_type).unwrap().unwrap()
}
