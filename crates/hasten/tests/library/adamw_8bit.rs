//! 8-bit AdamW beside AdamW, on gradients that the tests choose.

use hasten::internal::{Form, with_only, without_kernels};
use hasten::torch::Generator;
use hasten::{AdamW, AdamW8bit, DType, Device, Init, Loader, Loss, Optimizer, Precision};

use super::*;

const LENGTH: usize = 1000;

/// A vector that starts at zero, after a step with each of these gradients.
fn trained(optimizer: impl Into<Optimizer>, precision: Precision, gradients: &[Tensor]) -> Vec<f32> {
    let mut settings = settings();
    settings.precision = Some(precision);
    let accelerator = Accelerator::new(settings).unwrap();
    let builder = accelerator.builder();
    let weight = builder.parameter("weight", &gradients[0].shape(), Init::Constant(0.0)).unwrap().tensor();
    let loader = Loader::new(vec![(); gradients.len()], 1);
    let mut run = accelerator.prepare(builder.parameters(), optimizer, loader).unwrap();
    for gradient in gradients {
        run.step(&[()], |_, _| Ok(Loss::new(weight.mul(gradient)?.sum()?, 1))).unwrap();
    }
    values(&weight)
}

/// Gradients of about this size, each element's with a mean of its own.
fn noisy_gradients(size: f64, length: usize, steps: usize) -> Vec<Tensor> {
    let generator = Generator::new(Device::CPU, 1).unwrap();
    let normal = |deviation: f64| {
        let values = Tensor::empty(&[length], DType::F32, Device::CPU).unwrap();
        values.normal_(0.0, deviation, &generator).unwrap();
        values
    };
    let means = normal(size / 3.0);
    (0..steps).map(|_| normal(size).add(&means).unwrap()).collect()
}

/// Asserts how far apart the two optimizers end, and how their distances from the start differ, as shares of AdamW's.
#[track_caller]
fn assert_follows(adamw: AdamW, precision: Precision, gradients: &[Tensor], [most_apart, most_longer]: [f32; 2]) {
    let expected = trained(adamw, Precision::Fp32, gradients);
    let found = trained(AdamW8bit::from(adamw), precision, gradients);
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let differences: Vec<_> = found.iter().zip(&expected).map(|(found, expected)| found - expected).collect();
    let apart = norm(&differences) / norm(&expected);
    let longer = norm(&found) / norm(&expected) - 1.0;
    assert!(apart < most_apart && longer.abs() < most_longer, "{apart} apart, and {longer} longer");
}

#[test]
fn it_follows_adamw_with_any_betas_and_in_bf16() {
    let gradients = noisy_gradients(1e-3, LENGTH, 100);
    let adamw = AdamW::new(0.01).weight_decay(1.0);
    assert_follows(adamw, Precision::Fp32, &gradients[..1], [1e-6, 1e-6]);
    for (beta1, beta2) in [(0.9, 0.999), (0.9, 0.95), (0.0, 0.0), (0.99, 0.9999)] {
        assert_follows(adamw.betas(beta1, beta2), Precision::Fp32, &gradients, [0.2, 0.04]);
    }
    assert_follows(adamw, Precision::PureBf16, &gradients, [0.2, 0.04]);
}

#[test]
fn it_follows_adamw_on_huge_and_tiny_gradients() {
    for size in [1e-11, 1e-7, 1e3] {
        assert_follows(AdamW::new(0.01).epsilon(0.0), Precision::Fp32, &noisy_gradients(size, LENGTH, 50), [0.4, 0.15]);
    }
}

/// Each step changes `exp_avg_sq` by far less than a code, so rounding to the nearest would leave it where it was.
#[test]
fn its_steps_grow_again_after_the_gradients_have_shrunk() {
    let gradients = [noisy_gradients(1e-2, LENGTH, 100), noisy_gradients(1e-3, LENGTH, 600)].concat();
    assert_follows(AdamW::new(0.01).betas(0.9, 0.99), Precision::Fp32, &gradients, [0.25, 0.1]);
}

#[test]
fn a_row_with_no_gradient_stays_and_one_with_a_single_gradient_comes_to_rest() {
    let zeros = Tensor::full(&[2, LENGTH], 0.0, DType::F32, Device::CPU).unwrap();
    let mut gradients = vec![zeros.clone(); 250];
    gradients[10] = zeros.copy().unwrap();
    gradients[10].narrow(0, 1, 1).unwrap().copy_(&noisy_gradients(1e-3, LENGTH, 1)[0]).unwrap();
    assert_follows(AdamW::new(0.01), Precision::Fp32, &gradients, [0.2, 0.04]);

    // AdamW itself would divide zero by zero.
    let optimizer = AdamW8bit::new(0.01).epsilon(0.0);
    let weights = trained(optimizer, Precision::Fp32, &gradients);
    assert_eq!(weights[..LENGTH], [0.0; LENGTH]);
    assert_eq!(weights, trained(optimizer, Precision::Fp32, &gradients[..200]));
}

#[test]
fn a_gradient_beyond_the_codes_counts_as_the_largest() {
    let after_spike = |size: f64| {
        let mut gradients = noisy_gradients(1.0, LENGTH, 10);
        gradients[3] = Tensor::full(&[LENGTH], size, DType::F32, Device::CPU).unwrap();
        trained(AdamW8bit::new(0.01), Precision::Fp32, &gradients)
    };
    assert_eq!(after_spike(1e15), after_spike(32_768.0));
}

/// The plain definition cuts this weight into two chunks, and the kernel into many tasks.
#[test]
fn the_kernel_and_the_plain_definition_round_alike() {
    let gradients = noisy_gradients(1e-3, (4 << 20) + 20_000, 2);
    // The kernel skips what has never had a gradient.
    for (gradient, start) in gradients.iter().zip([1000, 3000]) {
        gradient.narrow(0, start, 5000).unwrap().scale_(0.0).unwrap();
    }
    for precision in [Precision::Fp32, Precision::PureBf16] {
        let train = || trained(AdamW8bit::new(0.01), precision, &gradients);
        let (found, has_run) = with_only(Form::CodedUpdate, train);
        let expected = without_kernels(train);
        let differing =
            found.iter().zip(&expected).filter(|(found, expected)| (*found - *expected).abs() > 1e-7).count();
        assert!(has_run && differing < 100, "{differing} weights differ in {precision}");
    }
}
