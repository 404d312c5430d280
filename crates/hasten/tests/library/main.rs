//! The library as a program with its own model uses it.

mod adamw_8bit;
mod attention;
mod dropout;
mod frozen;
mod head;
mod in_backward;
mod layers;
mod precision;
mod recurrent;
mod schemas;
mod steps;
mod torch_files;
mod units;

use hasten::{Accelerator, DeviceKind, Settings, Tensor};

/// On the CPU, whatever else the machine has.
fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    settings
}

fn accelerator() -> Accelerator {
    Accelerator::new(settings()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// The gradient of a leaf, which is left without one.
fn take_gradient(leaf: &Tensor) -> Vec<f32> {
    let gradient = values(&leaf.grad().unwrap().unwrap());
    leaf.clear_grad().unwrap();
    gradient
}

#[track_caller]
fn assert_close(ours: &[f32], plain: &[f32], what: &str) {
    assert_eq!(ours.len(), plain.len(), "{what}");
    for (ours, plain) in ours.iter().zip(plain) {
        assert!((ours - plain).abs() <= 2e-5 * plain.abs().max(1.0), "{what}: {ours} is not {plain}");
    }
}
