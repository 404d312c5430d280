//! The architectures on the tiny checkpoints that `tests/python/make_fixtures.py` writes.

mod families;
mod generation;
mod log_probs;
mod parity;
mod quantized;
mod refusals;
mod saving;
mod training;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hasten::{Accelerator, DeviceKind, Loader, Result, Settings, Sgd, Tensor, WeightFiles};
use hasten_models::{Example, Hub, Label, LoadOptions, Model, Pretrained};
use serde_json::{Value, json};
use tempfile::TempDir;

const CHECKPOINTS: [&str; 18] = [
    "t5",
    "flan-t5",
    "llama2",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm2",
    "smollm2-lora",
    "t5-lora",
    "bart",
    "marian",
    "nllb",
    "gpt2",
    "gpt2-lora",
    "bert",
    "roberta",
    "distilbert",
];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

fn examples() -> Vec<Example> {
    let rows: Vec<BTreeMap<String, Vec<u32>>> =
        serde_json::from_slice(&std::fs::read(fixtures().join("examples.json")).unwrap()).unwrap();
    rows.iter().map(|row| Example::new(row["source"].clone(), row["target"].clone())).collect()
}

/// For a classifier they are pairs of texts, labelled as `tests/python/reference.py` does it.
fn examples_for(model: &Model) -> Vec<Example> {
    let last = model.parameters().all().filter(|parameter| parameter.name().starts_with("classifier")).last();
    let Some(outputs) = last.map(|bias| bias.shape()[0]) else { return examples() };
    let labelled = |example: Example| {
        let class = (example.source.len() % outputs.max(2)) as u32;
        Example::labelled(
            example.source,
            example.target,
            if outputs > 1 { Label::Class(class) } else { Label::Value(class as f32) },
        )
    };
    examples().into_iter().map(labelled).collect()
}

fn expected(name: &str) -> WeightFiles {
    WeightFiles::open([fixtures().join(format!("expected/{name}.safetensors"))]).unwrap()
}

/// On the CPU, whatever else the machine has.
fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    settings
}

fn accelerator() -> Accelerator {
    Accelerator::new(settings()).unwrap()
}

/// A copy of a fixture that a test may change.
struct Folder(TempDir);

impl Folder {
    fn of(name: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for entry in std::fs::read_dir(fixtures().join(name)).unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), folder.file(entry.file_name())).unwrap();
        }
        match name.strip_suffix("-lora") {
            Some(base) => {
                folder.edit("adapter_config.json", &json!({ "base_model_name_or_path": fixtures().join(base) }))
            }
            None => folder,
        }
    }

    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.file(file)).unwrap()).unwrap()
    }

    fn edit(self, file: &str, changes: &Value) -> Self {
        let mut content = self.json(file);
        content.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        std::fs::write(self.file(file), content.to_string()).unwrap();
        self
    }

    fn edit_weights(self, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Self {
        let files = WeightFiles::open([self.file("model.safetensors")]).unwrap();
        let mut tensors = files.names().map(|name| (name.to_owned(), files.get(name).unwrap())).collect();
        change(&mut tensors);
        hasten::save_tensors(self.file("model.safetensors"), tensors).unwrap();
        self
    }

    fn open(&self) -> Pretrained {
        Pretrained::open(&Hub::from_env().unwrap(), self.0.path().to_str().unwrap()).unwrap()
    }

    fn load_with(&self, options: &LoadOptions) -> Result<Model> {
        Pretrained::open(&Hub::from_env().unwrap(), self.0.path().to_str().unwrap())?.load(&accelerator(), options)
    }

    fn load(&self) -> Result<Model> {
        self.load_with(&with_dropout(0.0))
    }
}

fn with_dropout(rate: f64) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.dropout = Some(rate);
    options
}

fn logits(model: &Model) -> Vec<f32> {
    values(&accelerator().evaluate(|pass| model.logits(pass, &examples_for(model))).unwrap())
}

/// The mean loss of the examples and its gradients, added up over micro-batches of `size`.
fn gradients(accelerator: &Accelerator, model: &Model, size: usize) -> (f64, BTreeMap<String, Vec<f32>>) {
    let examples = examples_for(model);
    let mut run = accelerator.prepare(model.parameters().clone(), Sgd::new(0.0), Loader::new(vec![()], 1)).unwrap();
    for part in examples.chunks(size) {
        run.backward(|pass| model.loss(pass, part)).unwrap();
    }
    let count: usize = examples.iter().map(Example::trained).sum();
    let gradients = model.parameters().trainable().map(|parameter| {
        let sum = parameter.tensor().grad().unwrap().unwrap();
        (parameter.name().to_owned(), values(&sum.scale(1.0 / count as f64).unwrap()))
    });
    let gradients = gradients.collect();
    (run.update().unwrap().loss, gradients)
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// The tolerance is absolute, and shrinks with a tensor whose elements are all below one.
#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32], tolerance: f32, what: &str) {
    assert_eq!(ours.len(), theirs.len(), "{what}");
    let largest = theirs.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    // A bias on the keys moves all of a query's scores alike, so its gradient is only rounding.
    if ["k_proj.bias", "key.bias", "k_lin.bias"].iter().any(|name| what.contains(name)) && largest < 1e-6 {
        return assert!(ours.iter().all(|value| value.abs() < 1e-6), "{what}: {ours:?}");
    }
    assert!(largest > 0.0, "{what} is all zeros, which shows nothing");
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours - theirs).abs() <= tolerance * largest.min(1.0), "{what}: {ours} is not {theirs}");
    }
}
