//! hasten beside transformers, PEFT, TRL and sacrebleu.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`.

mod adapters;
mod cards;
mod classifiers;
mod datasets;
#[path = "../../crates/hasten-hub/tests/hub/mock.rs"]
mod mock;
mod objectives;
mod published;
mod saved;
mod tokens;

use std::collections::BTreeMap;
use std::process::Command;

use hasten::{Accelerator, DeviceKind, Settings, WeightFiles};
use hasten_models::{Example, Hub, Label, LoadOptions, Pretrained, Task};

const EXAMPLES: &str = "tests/fixtures/examples.json";

/// Gives what it printed.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn hasten(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hasten"));
    command.env("HASTEN_DEVICE", "cpu").args(arguments.split_whitespace());
    command
}

fn python(script: &str) -> Command {
    let mut command = Command::new(
        std::env::var_os("PEER_PYTHON").expect("set PEER_PYTHON to a Python that has transformers and PEFT"),
    );
    command.env("HF_HUB_DISABLE_PROGRESS_BARS", "1").arg(format!("tests/python/{script}"));
    command
}

fn open(name: &str) -> Pretrained {
    Pretrained::open(&Hub::from_env().unwrap(), name).unwrap()
}

fn accelerator() -> Accelerator {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    Accelerator::new(settings).unwrap()
}

/// A classifier has three classes, and its label is as `tests/python/reference.py` gives it.
fn example(model: &Pretrained, source: Vec<u32>, target: Vec<u32>) -> Example {
    let label = Label::Class(source.len() as u32 % 3);
    if model.task() == Task::Classify { Example::labelled(source, target, label) } else { Example::new(source, target) }
}

/// The largest difference, as a share of the largest element.
fn distance(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    largest(&mut ours.iter().zip(theirs).map(|(ours, theirs)| ours - theirs)) / largest(&mut theirs.iter().copied())
}
