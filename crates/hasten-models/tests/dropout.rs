//! With dropout on, every way to split the work gives the losses of one unsplit process on the CPU.

#[path = "../../../tests/jobs/mod.rs"]
mod jobs;
#[path = "../../../tests/ports/mod.rs"]
mod ports;
mod synthetic;

use std::path::Path;

use hasten::{Accelerator, Loader, Settings, Sgd, Sharding};
use hasten_models::{Example, Hub, LoadOptions, Lora, Pretrained};

use self::jobs::in_jobs;

const TOLERANCE: f64 = 1e-5;
const BATCH_SIZE: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Dropout {
    /// The config's rates.
    Own,
    /// One rate at every site, in a new adapter too.
    Everywhere,
}

/// Between them they have every site. Mistral has grouped heads and a window.
const MODELS: [(&str, Dropout); 10] = [
    ("t5", Dropout::Own),
    ("bert", Dropout::Own),
    ("gpt2", Dropout::Own),
    ("roberta", Dropout::Own),
    ("distilbert", Dropout::Own),
    ("nllb", Dropout::Own),
    ("flan-t5", Dropout::Everywhere),
    ("bart", Dropout::Everywhere),
    ("llama2", Dropout::Everywhere),
    ("mistral", Dropout::Everywhere),
];

/// Each step's loss and gradient norm. The norm shows the masks of backward, and of an adapter that is still zero.
fn curve(accelerator: &Accelerator, fixture: &str, options: &LoadOptions, micro_batch_size: usize) -> Vec<[f64; 2]> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture);
    let pretrained = Pretrained::open(&Hub::from_env().unwrap(), folder.to_str().unwrap()).unwrap();
    let model = pretrained.load(accelerator, options).unwrap();
    // Two batches and one more example, which leaves a process with none.
    let loader = Loader::new(synthetic::examples(&model, 2 * BATCH_SIZE + 1), BATCH_SIZE)
        .max_steps(4)
        .balance(Example::tokens)
        .micro_batch_size(micro_batch_size);
    let mut run = accelerator.prepare(model.parameters().clone(), Sgd::new(0.02), loader).unwrap();
    run.set_max_grad_norm(Some(1.0)).unwrap();
    let mut curve = Vec::new();
    while let Some(batch) = run.next_batch().unwrap() {
        let step = run.step(&batch, |pass, examples| model.loss(pass, examples)).unwrap();
        curve.push([step.loss, step.grad_norm]);
    }
    curve
}

/// The largest relative distance in the losses, and in the norms.
fn distances(found: &[[f64; 2]], expected: &[[f64; 2]]) -> [f64; 2] {
    assert_eq!(found.len(), expected.len());
    [0, 1].map(|part| {
        let distance =
            |(found, expected): (&[f64; 2], &[f64; 2])| (found[part] - expected[part]).abs() / expected[part].max(1.0);
        found.iter().zip(expected).map(distance).fold(0.0, f64::max)
    })
}

/// `job` is as [`in_jobs`] takes it.
fn check(job: &str, models: &[(&str, Dropout)], micro_batch_sizes: &[usize], change: fn(&mut Settings)) {
    in_jobs(&["1 IS_REFERENCE=1", job], |mut settings| {
        let is_reference = std::env::var_os("IS_REFERENCE").is_some();
        if !is_reference {
            change(&mut settings);
        }
        let accelerator = Accelerator::new(settings).unwrap();
        for &(fixture, dropout) in models {
            let mut options = LoadOptions::default();
            if let Dropout::Everywhere = dropout {
                options.dropout = Some(0.2);
                options.lora = Some(Lora::new(4));
            }
            let file = Path::new(&std::env::var_os("SCRATCH").unwrap()).join(fixture);
            if is_reference {
                let expected = curve(&accelerator, fixture, &options, BATCH_SIZE);
                options.dropout = Some(0.0);
                let [_, of_norms] = distances(&curve(&accelerator, fixture, &options, BATCH_SIZE), &expected);
                assert!(of_norms > 1e-2, "dropout does nothing to {fixture}");
                std::fs::write(file, serde_json::to_vec(&expected).unwrap()).unwrap();
                continue;
            }
            let expected: Vec<[f64; 2]> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
            for &size in micro_batch_sizes {
                let found = curve(&accelerator, fixture, &options, size);
                let [of_losses, of_norms] = distances(&found, &expected);
                assert!(
                    of_losses <= TOLERANCE && of_norms <= 10.0 * TOLERANCE,
                    "{fixture} in micro-batches of {size}: {found:?} is not {expected:?}"
                );
            }
        }
    });
}

#[test]
fn any_micro_batch_size() {
    check("1", &MODELS, &[1, 2, 3, 4, 5], |_| {});
}

#[test]
fn recomputed_blocks() {
    check("1", &MODELS, &[4], |settings| settings.activation_checkpointing = true);
}

#[test]
fn no_fast_forms() {
    check("1 HASTEN_FAST_KERNELS=0", &MODELS, &[4], |_| {});
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_sharded_processes() {
    check("2", &MODELS, &[2, BATCH_SIZE], |settings| settings.sharding = Sharding::Full);
}

#[test]
fn three_replicas() {
    check("3", &MODELS[..3], &[1], |_| {});
}

#[test]
fn split_layers_in_a_grid() {
    check("4", &[("llama2", Dropout::Everywhere), ("qwen3", Dropout::Everywhere)], &[2], |settings| {
        settings.tensor_parallel = 2;
        settings.sharding = Sharding::Full;
        settings.activation_checkpointing = true;
    });
}

#[test]
fn split_layers_on_simulated_cards() {
    let job = "2 HASTEN_DEVICE=xpu HASTEN_SIMULATE=1";
    check(job, &[("llama2", Dropout::Everywhere)], &[4], |settings| settings.tensor_parallel = 2);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn simulated_devices_that_pad() {
    for device in ["hpu", "xpu"] {
        check(&format!("1 HASTEN_DEVICE={device} HASTEN_SIMULATE=1"), &MODELS, &[4], |_| {});
    }
}

/// Its fused attention draws its own masks, so only a model with no dropout in attention can have the fast forms.
#[test]
fn a_simulated_card_with_fused_attention() {
    check("1 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1", &[("bart", Dropout::Own)], &[4], |_| {});
}

#[test]
fn that_card_with_no_fast_forms() {
    check("1 HASTEN_DEVICE=cuda HASTEN_SIMULATE=1 HASTEN_FAST_KERNELS=0", &MODELS[..3], &[4], |_| {});
}
