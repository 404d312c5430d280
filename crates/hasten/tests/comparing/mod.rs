//! Comparing a kernel with its plain definition, element by element and with gradients.

use hasten::internal::{Form, kernel_runs, with_only, without_kernels};
use hasten::layers::RmsNorm;
use hasten::ops::{self, Activation, GatedDelta};
use hasten::torch::{Generator, with_autocast, with_grad};
use hasten::{Accelerator, DType, Device, Init, Loader, Loss, Pass, Result, Sgd, Tensor};

pub(crate) fn leaves_on<const N: usize>(device: Device, shapes: [&[usize]; N], dtype: DType) -> [Tensor; N] {
    let generator = Generator::new(Device::CPU, 7).unwrap();
    shapes.map(|shape| {
        let leaf = Tensor::empty(shape, dtype, Device::CPU).unwrap();
        leaf.normal_(0.0, 1.0, &generator).unwrap();
        let leaf = leaf.to(device, dtype).unwrap();
        leaf.set_requires_grad(true).unwrap();
        leaf
    })
}

/// The output, and each leaf's gradient under a random one for the output.
pub(crate) fn outcome(inputs: &[Tensor], output: &Tensor) -> Vec<Vec<f32>> {
    let upstream = Tensor::empty(&output.shape(), DType::F32, Device::CPU).unwrap();
    upstream.normal_(0.0, 1.0, &Generator::new(Device::CPU, 8).unwrap()).unwrap();
    let upstream = upstream.to(output.device(), DType::F32).unwrap();
    output.mul(&upstream).unwrap().sum().unwrap().backward().unwrap();
    let gradients: Vec<_> = inputs.iter().map(|leaf| leaf.grad().unwrap().unwrap()).collect();
    inputs.iter().try_for_each(Tensor::clear_grad).unwrap();
    std::iter::once(output).chain(&gradients).map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[track_caller]
pub(crate) fn assert_alike(found: &[Vec<f32>], expected: &[Vec<f32>], dtype: DType, what: &str) {
    let tolerance = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 4e-3,
        _ => 3e-2,
    };
    for (part, (found, expected)) in found.iter().zip(expected).enumerate() {
        let limit = tolerance * expected.iter().fold(1.0, |most, value| value.abs().max(most));
        assert_eq!(found.len(), expected.len());
        for (ours, plain) in found.iter().zip(expected) {
            assert!((ours - plain).abs() <= limit, "{what} in {dtype:?}, part {part}: {ours} is not {plain}");
        }
    }
}

/// Runs `body` with the kernel, which must take its arguments.
#[track_caller]
pub(crate) fn with_kernel<T>(form: Form, what: &str, body: impl FnOnce() -> T) -> T {
    let (outcome, has_run) = with_only(form, body);
    assert!(has_run, "the kernel for {form} declined {what}");
    outcome
}

/// `dtype` is the narrowest type in the operation.
#[track_caller]
pub(crate) fn compare_at<const N: usize>(
    form: Form,
    inputs: &[Tensor; N],
    dtype: DType,
    operation: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) {
    let run = || outcome(inputs, &operation(inputs).unwrap());
    let what = format!("{inputs:?}");
    let found = with_kernel(form, &what, run);
    let runs = kernel_runs(form);
    let expected = without_kernels(run);
    assert_eq!(kernel_runs(form), runs, "the plain definition ran the kernel");
    assert_alike(&found, &expected, dtype, &what);
}

/// As mixed precision has it: an fp32 stream and weight, with a branch and an output in `dtype`.
pub(crate) fn compare_residual_norms(accelerator: &Accelerator, shape: [usize; 2], dtype: DType) {
    let device = accelerator.device().device();
    let builder = accelerator.builder();
    let norm = RmsNorm::zero_centered(&builder, shape[1], 0.1).unwrap();
    let weight = builder.parameters().all().next().unwrap().tensor();
    let [stream, weights] = leaves_on(device, [&shape, &shape[1..]], DType::F32);
    with_grad(false, || weight.copy_(&weights)).unwrap();
    let [_, branch] = leaves_on(device, [&shape; 2], dtype);
    compare_at(Form::RmsNorm, &[stream, branch, weight], dtype, |[stream, branch, _]| {
        let autocast = Some(dtype).filter(|dtype| *dtype != DType::F32);
        let normed = with_autocast(device, autocast, || norm.forward_for_matmuls(stream, Some(branch)))?;
        assert_eq!([normed.residual.dtype(), normed.output.dtype()], [DType::F32, dtype]);
        Tensor::cat(&[normed.residual, normed.output.to_dtype(DType::F32)?], 0)
    });
}

pub(crate) fn compare_convolutions(device: Device, seq_lens: &[usize], channels: usize, dtype: DType) {
    let shape = [seq_lens.iter().sum(), channels];
    let inputs = leaves_on(device, [&shape, &[channels, 4]], dtype);
    compare_at(Form::CausalConv, &inputs, dtype, |[input, weight]| {
        ops::causal_conv1d(input, weight, None, seq_lens, Some(Activation::Silu))
    });
    let inputs = leaves_on(device, [&shape, &[channels, 3], &[channels]], dtype);
    compare_at(Form::CausalConv, &inputs, dtype, |[input, weight, bias]| {
        ops::causal_conv1d(input, weight, Some(bias), seq_lens, None)
    });
}

/// With two value heads.
pub(crate) fn compare_gated_delta_rule(
    device: Device,
    seq_lens: &[usize],
    [num_k_heads, k_dim, v_dim]: [usize; 3],
    decay_rate: f64,
    dtype: DType,
) {
    let tokens = seq_lens.iter().sum();
    let keys = [tokens, num_k_heads, k_dim];
    let inputs = leaves_on(device, [&keys[..], &keys, &[tokens, 2, v_dim], &[tokens, 2], &[tokens, 2]], dtype);
    let [state] = leaves_on(device, [&[seq_lens.len(), 2, k_dim, v_dim]], DType::F32);
    compare_at(Form::GatedDelta, &inputs, dtype, |[query, key, value, decay_logits, beta_logits]| {
        let log_decay = &decay_logits.sigmoid()?.scale(-decay_rate)?;
        let inputs = GatedDelta { query, key, value, log_decay, beta: &beta_logits.sigmoid()? };
        let (output, final_state) = ops::gated_delta_rule(&inputs, seq_lens, Some(&state), true)?;
        Tensor::cat(&[output.flatten(0, 2)?, final_state.unwrap().flatten(0, 3)?], 0)
    });
}

pub(crate) fn in_training_on(accelerator: &Accelerator, body: impl FnOnce(&Pass)) {
    let builder = accelerator.builder();
    let unused = builder.parameter("unused", &[], Init::Constant(0.0)).unwrap();
    let mut run = accelerator.prepare(builder.parameters(), Sgd::new(0.0), Loader::new(vec![()], 1)).unwrap();
    let loss = |pass: &Pass| {
        body(pass);
        Ok(Loss::new(unused.tensor().square()?, 1))
    };
    run.backward(loss).unwrap();
}
