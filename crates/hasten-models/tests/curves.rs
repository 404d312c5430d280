//! The tiny checkpoints' loss curves on each topology, against those in `tests/curves`.
//!
//! The token ids are fixed and every setting is named here, so neither a tokenizer nor a new default can move a curve.
//! With `WRITE_CURVES=1` the files are written instead.

#[path = "../../../tests/jobs/mod.rs"]
mod jobs;
#[path = "../../../tests/ports/mod.rs"]
mod ports;
mod synthetic;

use std::collections::BTreeMap;
use std::path::Path;

use hasten::{Accelerator, AdamW, Compression, Decay, Loader, Offload, Precision, Schedule, Settings, Sharding};
use hasten_models::{Hub, LoadOptions, Pretrained};

use self::jobs::in_jobs;

const TOLERANCE: f64 = 1e-5;
const STEPS: usize = 8;
const BATCH_SIZE: usize = 6;

const LLAMA_FAMILY: [&str; 7] = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "smollm2", "smollm2-lora"];
/// Models whose one key-value head cannot be split are left out.
const SPLITTABLE: [&str; 6] = ["llama2", "llama3", "qwen2", "qwen3", "smollm2", "smollm2-lora"];
const OTHERS: [&str; 11] =
    ["t5", "flan-t5", "t5-lora", "bart", "marian", "nllb", "gpt2", "gpt2-lora", "bert", "roberta", "distilbert"];

fn all() -> Vec<&'static str> {
    [&LLAMA_FAMILY[..], &OTHERS].concat()
}

fn curve(accelerator: &Accelerator, fixture: &str, micro_batch_size: usize) -> Vec<f64> {
    let pretrained = Pretrained::open(&Hub::from_env().unwrap(), fixture).unwrap();
    let mut options = LoadOptions::default();
    options.dropout = Some(0.0);
    options.lora = None;
    options.quantization = None;
    options.frozen = false;
    let model = pretrained.load(accelerator, &options).unwrap();

    // Two batches, which a run sees four times.
    let loader = Loader::new(synthetic::examples(&model, 2 * BATCH_SIZE), BATCH_SIZE)
        .shuffle(false)
        .max_steps(STEPS)
        .micro_batch_size(micro_batch_size);
    // With the usual epsilon, AdamW would magnify each processor's own rounding of a gradient near zero.
    let optimizer = AdamW::new(3e-3).betas(0.9, 0.999).epsilon(1e-3).weight_decay(0.1);
    let mut run = accelerator.prepare(model.parameters().clone(), optimizer, loader).unwrap();
    run.set_schedule(Schedule::new(Decay::Linear, 2));
    let is_clipped = !accelerator.settings().optimizer_in_backward;
    run.set_max_grad_norm(is_clipped.then_some(1.0)).unwrap();

    let mut losses = Vec::new();
    while let Some(batch) = run.next_batch().unwrap() {
        losses.push(run.step(&batch, |pass, examples| model.loss(pass, examples)).unwrap().loss);
    }
    losses
}

/// `job` is as [`in_jobs`] takes it.
fn check(job: &str, fixtures: &[&str], micro_batch_size: usize, change: fn(&mut Settings)) {
    in_jobs(&[job], |mut settings| {
        settings.precision = Some(Precision::Fp32);
        settings.seed = 1;
        settings.activation_checkpointing = false;
        settings.optimizer_in_backward = false;
        settings.sharding = Sharding::None;
        settings.offload = Offload::None;
        settings.tensor_parallel = 1;
        settings.compression = Compression::None;
        settings.local_sgd = None;
        change(&mut settings);
        let accelerator = Accelerator::new(settings).unwrap();

        // An adapter names its base by a relative path.
        std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")).unwrap();
        let found: BTreeMap<_, _> =
            fixtures.iter().map(|name| (name.to_string(), curve(&accelerator, name, micro_batch_size))).collect();

        let file = format!("../curves/{}.json", std::thread::current().name().unwrap());
        if std::env::var_os("WRITE_CURVES").is_some() {
            if accelerator.group().is_main() {
                let lines: Vec<_> = found.iter().map(|(name, losses)| format!("  {name:?}: {losses:.8?}")).collect();
                std::fs::write(file, format!("{{\n{}\n}}\n", lines.join(",\n"))).unwrap();
            }
            return;
        }
        let expected: BTreeMap<String, Vec<f64>> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        assert!(found.keys().eq(expected.keys()));
        for (name, losses) in &found {
            assert_eq!(losses.len(), expected[name].len());
            let is_close = |(found, expected): (&f64, &f64)| (found - expected).abs() <= TOLERANCE * expected.max(1.0);
            assert!(losses.iter().zip(&expected[name]).all(is_close), "{name}: {losses:?} is not {:?}", expected[name]);
        }
    });
}

#[test]
fn one_process() {
    check("1", &all(), BATCH_SIZE, |_| {});
}

#[test]
fn recomputed_micro_batches() {
    check("1", &all(), 2, |settings| settings.activation_checkpointing = true);
}

#[test]
fn optimizer_in_backward() {
    check("1", &all(), BATCH_SIZE, |settings| settings.optimizer_in_backward = true);
}

#[test]
fn data_parallel() {
    check("2", &all(), BATCH_SIZE, |_| {});
}

#[test]
fn sharded_optimizer() {
    check("2", &all(), BATCH_SIZE, |settings| settings.sharding = Sharding::Optimizer);
}

#[test]
fn sharded_gradients() {
    check("2", &all(), 2, |settings| settings.sharding = Sharding::Gradients);
}

#[test]
fn fully_sharded() {
    check("3", &all(), BATCH_SIZE, |settings| settings.sharding = Sharding::Full);
}

#[test]
fn tensor_parallel() {
    check("2", &SPLITTABLE, BATCH_SIZE, |settings| settings.tensor_parallel = 2);
}

#[test]
fn tensor_parallel_and_fully_sharded() {
    check("4", &SPLITTABLE, BATCH_SIZE, |settings| {
        settings.tensor_parallel = 2;
        settings.sharding = Sharding::Full;
    });
}

#[test]
fn local_sgd() {
    check("2", &all(), BATCH_SIZE, |settings| settings.local_sgd = Some(2));
}

#[test]
fn simulated_cuda() {
    check("1 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1", &all(), BATCH_SIZE, |_| {});
}

#[test]
fn simulated_cuda_fully_sharded() {
    check("2 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1", &all(), BATCH_SIZE, |settings| settings.sharding = Sharding::Full);
}

#[test]
fn simulated_xpu_offloaded() {
    check("1 HASTEN_DEVICE=xpu HASTEN_SIMULATE=1", &all(), BATCH_SIZE, |settings| {
        settings.sharding = Sharding::Full;
        settings.offload = Offload::All;
    });
}

#[test]
fn simulated_hpu() {
    check("1 HASTEN_DEVICE=hpu HASTEN_SIMULATE=1", &all(), BATCH_SIZE, |_| {});
}
