//! Each newer family gives one CPU process's curve, however the work is split and on each simulated device.

mod families;
#[path = "../../../tests/jobs/mod.rs"]
mod jobs;
#[path = "../../../tests/ports/mod.rs"]
mod ports;
mod synthetic;

use std::path::Path;

use hasten::{Accelerator, DeviceKind, Loader, Precision, Quantization, Ranks, Settings, Sgd, Sharding};
use hasten_models::{Example, Hub, LoadOptions, Lora, Model, Pretrained};

use self::jobs::in_jobs;

const STEPS: usize = 3;

/// What is trained, and on which examples.
#[derive(Clone, Copy)]
struct Job {
    options: fn(&mut LoadOptions),
    examples: fn(&Model) -> Vec<Example>,
}

const FULL: Job = Job { options: |_| {}, examples: |model| synthetic::examples(model, 5) };
const LORA: Job = Job { options: |options| options.lora = Some(Lora::new(2)), ..FULL };
const QLORA: Job = Job {
    options: |options| {
        options.lora = Some(Lora::new(2));
        options.quantization = Some(Quantization::Nf4);
    },
    ..FULL
};
/// Each rank reads one token, which at most three of at least eight experts get.
const IDLE_EXPERTS: Job =
    Job { examples: |_| vec![Example::new(vec![7], vec![8]), Example::new(vec![90], vec![9])], ..FULL };

/// Each step's loss and gradient norm.
fn curve(accelerator: &Accelerator, fixture: &str, job: Job) -> Vec<f64> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture);
    let pretrained = Pretrained::open(&Hub::from_env().unwrap(), folder.to_str().unwrap()).unwrap();
    let mut options = LoadOptions::default();
    (job.options)(&mut options);
    let model = pretrained.load(accelerator, &options).unwrap();
    let examples = (job.examples)(&model);
    let batch_size = examples.len();
    let loader = Loader::new(examples, batch_size).shuffle(false).max_steps(STEPS);
    let mut run = accelerator.prepare(model.parameters().clone(), Sgd::new(0.01), loader).unwrap();
    let mut curve = Vec::new();
    while let Some(batch) = run.next_batch().unwrap() {
        let step = run.step(&batch, |pass, examples| model.loss(pass, examples)).expect(fixture);
        curve.extend([step.loss, step.grad_norm]);
    }
    curve
}

/// `processes` is as [`in_jobs`] takes it.
fn check(processes: &str, fixtures: &[&str], job: Job, change: fn(&mut Settings)) {
    in_jobs(&[processes], |mut settings| {
        settings.precision = Some(Precision::Fp32);
        let mut alone = settings.clone();
        alone.ranks = Ranks::default();
        alone.device = Some(DeviceKind::Cpu);
        alone.simulation = None;
        change(&mut settings);
        let accelerator = Accelerator::new(settings).unwrap();
        let alone = Accelerator::new(alone).unwrap();
        for fixture in fixtures {
            let found = curve(&accelerator, fixture, job);
            if accelerator.group().is_main() {
                let expected = curve(&alone, fixture, job);
                let is_close = |(found, expected): (&f64, &f64)| (found - expected).abs() <= 1e-4 * expected.max(1.0);
                assert!(found.iter().zip(&expected).all(is_close), "{fixture}: {found:?} is not {expected:?}");
                assert!(found[2 * STEPS - 2] < found[0], "{fixture} learnt nothing: {found:?}");
            }
        }
    });
}

fn shard_fully(settings: &mut Settings) {
    settings.sharding = Sharding::Full;
}

fn shard_and_recompute(settings: &mut Settings) {
    settings.sharding = Sharding::Full;
    settings.activation_checkpointing = true;
}

#[test]
fn fully_sharded() {
    check("2", &families::all(), FULL, shard_fully);
}

#[test]
fn fully_sharded_with_experts_that_get_no_token() {
    check("2", &families::MIXTURES, IDLE_EXPERTS, shard_fully);
}

#[test]
fn qlora_sharded_and_recomputed() {
    check("2", &families::all(), QLORA, shard_and_recompute);
}

#[test]
fn tensor_parallel() {
    check("2", &families::DENSE, FULL, |settings| settings.tensor_parallel = 2);
}

#[test]
fn tensor_parallel_with_one_key_value_head() {
    for job in [FULL, LORA] {
        check("2", &["mistral"], job, |settings| settings.tensor_parallel = 2);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn lora_tensor_parallel_sharded_and_recomputed() {
    check("4", &families::DENSE, LORA, |settings| {
        shard_and_recompute(settings);
        settings.tensor_parallel = 2;
    });
}

#[test]
fn simulated_cuda() {
    check("1 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1", &families::all(), FULL, |_| {});
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn simulated_xpu_with_qlora() {
    check("1 HASTEN_DEVICE=xpu HASTEN_SIMULATE=1", &families::all(), QLORA, |_| {});
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn simulated_mps() {
    check("1 HASTEN_DEVICE=mps HASTEN_SIMULATE=1", &families::all(), LORA, |_| {});
}

#[test]
fn simulated_hpu() {
    check("1 HASTEN_DEVICE=hpu HASTEN_SIMULATE=1", &families::all(), FULL, |_| {});
}
