//! Each GPU kernel against its plain definition, at sizes around each vector, warp and block.
//!
//! The simulated card runs the kernels' own text. `tests/full_torch.rs` compiles that with the real NVRTC.

mod comparing;
#[path = "../../../tests/simulations/mod.rs"]
mod simulations;

use std::process::Command;

use hasten::internal::{Form, without_kernels};
use hasten::layers::{Linear, RmsNorm};
use hasten::ops::{self, Activation, GatedDelta, GatedInput, HeadOptions, IGNORED, LowRank, Rotation};
use hasten::torch::{with_autocast, with_grad};
use hasten::{
    Accelerator, AdamW, AdamW8bit, DType, Device, Init, Loader, Loss, Optimizer, Precision, Quantization, Tensor,
};

use self::comparing::{
    assert_alike, compare_at, compare_convolutions, compare_gated_delta_rule, compare_residual_norms, in_training_on,
    leaves_on, outcome, with_kernel,
};
use self::simulations::on;

const TYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// The sizes that a run goes through.
#[derive(Clone, Copy)]
struct Sizes {
    /// A thread takes 8 numbers, a warp 256, and a block 2048 or in the cross-entropy 4096.
    widths: &'static [usize],
    /// More rows than a backward pass of the norm has blocks.
    many_rows: Option<usize>,
    types: &'static [DType],
}

const ALL: Sizes = Sizes {
    widths: &[1, 7, 8, 9, 63, 64, 65, 127, 128, 129, 255, 256, 257, 2047, 2048, 2049, 4095, 4096, 4097],
    many_rows: Some(8200),
    types: &TYPES,
};

/// A sanitizer gives a block all its threads, which is slow. The types share their code but for a vector's size.
const UNDER_SANITIZERS: Sizes =
    Sizes { widths: &[1, 9, 64, 257, 2048, 4097], many_rows: None, types: &[DType::F32, DType::BF16] };

impl Sizes {
    fn each(self, check: impl Fn(usize, DType)) {
        for &dtype in self.types {
            for &width in self.widths {
                check(width, dtype);
            }
        }
    }
}

fn check_every_kernel(accelerator: &Accelerator, sizes: Sizes) {
    let device = accelerator.device().device();
    sizes.each(|width, dtype| {
        norms(accelerator, [3, width], dtype);
        gates_and_rotations(device, width, dtype);
        gated_projections(accelerator, width, dtype);
        compare_convolutions(device, &[5, 1, 2], width, dtype);
        dropout(accelerator, width, dtype);
        cross_entropy(device, width, dtype);
    });
    if let Some(rows) = sizes.many_rows {
        norms(accelerator, [rows, 9], DType::F32);
    }
    for &width in sizes.widths {
        dequantizing(accelerator, width);
        fp8_layers(accelerator, width.min(300));
    }
    // More rows than a thread sums a tap's gradient over.
    compare_convolutions(device, &[127, 3, 130], 9, DType::F32);
    // Lengths around those that are staged at once, and heads that fill a thread, a warp or neither.
    compare_gated_delta_rule(device, &[17, 1, 16], [2, 9, 33], 0.05, DType::F32);
    for heads in [[1, 128, 1], [1, 32, 128]] {
        compare_gated_delta_rule(device, &[3], heads, 0.05, DType::F32);
    }
    let lengths = [sizes.widths, &[(16 << 10) - 1, 16 << 10, (16 << 10) + 1]].concat();
    rounded_updates(accelerator, &lengths);
    let optimizer = AdamW::new(0.01).weight_decay(0.1).into();
    compare_updates(&in_precision(accelerator, Precision::Fp32), Form::AdamWUpdate, optimizer, &lengths);
    for precision in [Precision::Fp32, Precision::PureBf16] {
        let optimizer = AdamW8bit::new(0.01).weight_decay(0.1).into();
        compare_updates(&in_precision(accelerator, precision), Form::CodedUpdate, optimizer, &lengths);
    }
}

fn norms(accelerator: &Accelerator, shape: [usize; 2], dtype: DType) {
    let inputs = leaves_on(accelerator.device().device(), [&shape, &shape[1..]], dtype);
    compare_at(Form::RmsNorm, &inputs, dtype, |[input, weight]| ops::rms_norm(input, weight, 0.1));
    compare_residual_norms(accelerator, shape, dtype);
}

/// The inputs are parts of a wider matrix, so their rows lie apart and need not be aligned.
fn gates_and_rotations(device: Device, width: usize, dtype: DType) {
    let fused = leaves_on(device, [&[3, 2 * width]], dtype);
    for activation in [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
        compare_at(Form::Gate, &fused, dtype, |[fused]| {
            let halves = fused.scale(3.0)?.split(&[width; 2], 1)?;
            activation.gate(&halves[0], &halves[1])
        });
    }
    let [angles] = leaves_on(device, [&[2, 1, width]], DType::F32);
    let rotation = Rotation::new(&angles.cos().unwrap(), &angles.sin().unwrap()).unwrap();
    for head_dim in [2 * width, 5 * width + 1] {
        let heads = leaves_on(device, [&[2, 3, head_dim]], dtype);
        compare_at(Form::Rotary, &heads, dtype, |[heads]| rotation.apply(&heads.narrow(1, 1, 2)?));
    }
}

/// An fp32 layer with LoRA, under autocast if the type is narrower.
fn gated_projections(accelerator: &Accelerator, width: usize, dtype: DType) {
    let device = accelerator.device().device();
    let layer = Linear::new(&accelerator.builder(), width, 5, true).unwrap();
    let [fused] = leaves_on(device, [&[3, 2 * width]], dtype);
    let [lora_a, lora_b] = leaves_on(device, [&[2, width], &[5, 2]], DType::F32);
    let inputs = [fused, lora_a, lora_b, layer.weight().tensor(), layer.bias().unwrap().tensor()];
    compare_at(Form::GatedProjection, &inputs, dtype, |[fused, lora_a, lora_b, ..]| {
        let halves = fused.split(&[width; 2], 1)?;
        let input = GatedInput { activation: Activation::Silu, gate: &halves[0], value: &halves[1] };
        let low_rank = LowRank::new(lora_a.clone(), lora_b.clone(), 0.5);
        with_autocast(device, Some(dtype).filter(|dtype| *dtype != DType::F32), || {
            layer.forward_gated(input, Some(low_rank))
        })
    });
}

fn dropout(accelerator: &Accelerator, width: usize, dtype: DType) {
    let inputs = leaves_on(accelerator.device().device(), [&[3, 2, width]], dtype);
    let run = || {
        let mut found = Vec::new();
        in_training_on(accelerator, |pass| {
            found = outcome(&inputs, &pass.packed(&[1, 2]).dropout(&inputs[0], 0.25).unwrap());
        });
        found
    };
    assert_alike(&with_kernel(Form::KeyedDropout, "dropout", run), &without_kernels(run), dtype, "dropout");
}

fn cross_entropy(device: Device, classes: usize, dtype: DType) {
    let targets = [0, IGNORED, classes as i64 / 2, classes as i64 - 1];
    let targets = Tensor::from_slice(&targets, &[4], device).unwrap();
    let bias = leaves_on(device, [&[classes]], DType::F32)[0].detach().unwrap();
    let inputs = leaves_on(device, [&[4, 9], &[classes, 9]], dtype);
    for options in [HeadOptions::default(), HeadOptions { bias: Some(&bias), offsets: None, softcap: Some(3.0) }] {
        compare_at(Form::CrossEntropy, &inputs, dtype, |[hidden, weight]| {
            ops::head_cross_entropy(hidden, weight, &targets, &options)
        });
    }
}

fn in_precision(accelerator: &Accelerator, precision: Precision) -> Accelerator {
    let mut settings = accelerator.settings().clone();
    settings.precision = Some(precision);
    Accelerator::new(settings).unwrap()
}

/// This and fp8 round as their plain definitions do, so they must agree to the bit.
fn dequantizing(accelerator: &Accelerator, width: usize) {
    for kind in [Quantization::Int8, Quantization::Nf4] {
        // Only the weights of a block are quantised.
        let (_, builder) = accelerator.builder().trainable(false).compact(Some(kind)).child("block").start_unit();
        let layer = Linear::new(&builder, width, 3, false).unwrap();
        let weights = || layer.weight_as_floats().unwrap().to_vec::<f32>().unwrap();
        assert_eq!(with_kernel(Form::Dequantize, "a weight", weights), without_kernels(weights), "{kind}, {width}");
    }
}

fn fp8_layers(accelerator: &Accelerator, width: usize) {
    let layer = Linear::new(&in_precision(accelerator, Precision::Fp8).builder(), width, 17, false).unwrap();
    let [input] = leaves_on(accelerator.device().device(), [&[width.min(130), width]], DType::BF16);
    let inputs = [input, layer.weight().tensor()];
    let run = || outcome(&inputs, &layer.forward(&inputs[0]).unwrap());
    assert!(with_kernel(Form::Fp8Scaling, "a layer", run) == without_kernels(run), "fp8 at a width of {width}");
}

fn rounded_updates(accelerator: &Accelerator, lengths: &[usize]) {
    let optimizer = AdamW::new(0.01).weight_decay(0.1).into();
    compare_updates(&in_precision(accelerator, Precision::PureBf16), Form::RoundedUpdate, optimizer, lengths);
}

fn compare_updates(accelerator: &Accelerator, form: Form, optimizer: Optimizer, lengths: &[usize]) {
    let train = || {
        let builder = accelerator.builder();
        let weight =
            |(index, length): (usize, &usize)| builder.parameter(&index.to_string(), &[*length], Init::Normal(1.0));
        let weights: Vec<_> = lengths.iter().enumerate().map(|each| weight(each).unwrap().tensor()).collect();
        let mut run = accelerator.prepare(builder.parameters(), optimizer, Loader::new(vec![(); 3], 1)).unwrap();
        for _ in 0..3 {
            run.step(&[()], |_, _| Ok(Loss::new(Tensor::cat(&weights, 0)?.sin()?.sum()?, 2))).unwrap();
        }
        Tensor::cat(&weights, 0).unwrap().to_vec::<f32>().unwrap()
    };
    let found = with_kernel(form, "an update", train);
    let expected = without_kernels(train);
    // The last bit of a 32-bit result may differ, and once in some thousands that decides the rounding.
    let differing = found.iter().zip(&expected).filter(|(found, expected)| (*found - *expected).abs() > 1e-6).count();
    assert!(differing * 1000 <= found.len(), "{differing} of {} weights differ", found.len());
    assert_alike(&[found], &[expected], DType::BF16, "the updated weights");
}

#[test]
fn every_kernel_agrees_with_its_plain_definition() {
    on(&["cuda"], |accelerator| check_every_kernel(&accelerator, ALL));
}

#[test]
fn a_norm_that_works_from_its_output_gives_tiny_and_zero_weights_their_gradients() {
    on(&["cuda"], |accelerator| {
        let device = accelerator.device().device();
        let builder = accelerator.builder();
        let norm = RmsNorm::new(&builder, 6, 1e-6).unwrap();
        let weight = builder.parameters().all().next().unwrap().tensor();
        let values = Tensor::from_slice(&[0.0_f32, -0.0, 1e-30, -1e-12, 1e-4, 2.0], &[6], device).unwrap();
        with_grad(false, || weight.copy_(&values)).unwrap();
        let [stream] = leaves_on(device, [&[5, 6]], DType::F32);
        let forward =
            |stream: &Tensor| with_autocast(device, Some(DType::BF16), || norm.forward_for_matmuls(stream, None));
        compare_at(Form::RmsNorm, &[stream.clone(), weight], DType::BF16, |[stream, _]| Ok(forward(stream)?.output));

        let output = forward(&stream).unwrap().output;
        output.scale_(2.0).unwrap();
        let error = output.sum().unwrap().backward().unwrap_err();
        assert!(error.to_string().contains("changed in place"), "{error}");
    });
}

fn a_head_that_forgets_at_once_gets_no_noise_for_its_decay(device: Device) {
    let [query, key, value] = &leaves_on(device, [&[500, 1, 8]; 3], DType::F32);
    let [log_decay, beta] = &[-20.0, 0.5].map(|value| Tensor::full(&[500, 1], value, DType::F32, device).unwrap());
    log_decay.set_requires_grad(true).unwrap();
    with_kernel(Form::GatedDelta, "a strong decay", || {
        let (output, _) =
            ops::gated_delta_rule(&GatedDelta { query, key, value, log_decay, beta }, &[500], None, false).unwrap();
        output.sum().unwrap().backward().unwrap();
    });
    assert!(log_decay.grad().unwrap().unwrap().to_vec::<f32>().unwrap().iter().all(|gradient| gradient.abs() < 1e-8));
}

/// The decay's gradient is a sum of terms that nearly cancel, along the whole sequence.
#[test]
fn the_gated_delta_rule_stays_exact_on_long_sequences_at_any_decay() {
    on(&["cuda"], |accelerator| {
        for decay_rate in [0.0, 0.05, 5.0] {
            compare_gated_delta_rule(accelerator.device().device(), &[2000, 3], [1, 8, 8], decay_rate, DType::F32);
        }
        a_head_that_forgets_at_once_gets_no_noise_for_its_decay(accelerator.device().device());
        for dtype in [DType::BF16, DType::F16] {
            compare_gated_delta_rule(accelerator.device().device(), &[50, 3], [1, 16, 8], 0.05, dtype);
        }
    });
}

#[test]
fn a_weight_longer_than_the_noise_is_rounded_as_its_chunks_are() {
    on(&["cuda"], |accelerator| rounded_updates(&accelerator, &[(4 << 20) + 20_000]));
}

#[test]
fn numbers_beyond_a_format_become_what_pytorch_makes_of_them() {
    on(&["cuda"], |accelerator| {
        let device = accelerator.device().device();
        let tiny = 2_f32.powi(-24);
        let values = [0.0, tiny / 2.0, 1.5 * tiny, 6.1e-5, 65_504.0, 65_519.0, 65_520.0, 1e9, f32::INFINITY, f32::NAN];
        let values: Vec<f32> = values.into_iter().flat_map(|value| [value, -value]).collect();
        let values = Tensor::from_slice(&values, &[values.len(), 1, 1], device).unwrap();
        // With no sine, a head of ones turns into the cosine.
        let rotation = Rotation::new(&values, &values.zeros_like().unwrap()).unwrap();
        for dtype in [DType::F16, DType::BF16] {
            let heads = Tensor::full(&[values.numel(), 1, 2], 1.0, dtype, device).unwrap();
            let turned =
                with_kernel(Form::Rotary, "extremes", || rotation.apply(&heads).unwrap().narrow(2, 0, 1).unwrap());
            let text = |tensor: &Tensor| format!("{:?}", tensor.add_scalar(0.0).unwrap().to_vec::<f32>().unwrap());
            assert_eq!(text(&turned), text(&values.to_dtype(dtype).unwrap()));
        }

        let inputs = leaves_on(device, [&[1, 9], &[4, 9]], DType::F32);
        let beyond = Tensor::from_slice(&[4_i64], &[1], device).unwrap();
        let loss =
            with_kernel(Form::CrossEntropy, "a target", || ops::linear_cross_entropy(&inputs[0], &inputs[1], &beyond));
        assert!(loss.unwrap().item().unwrap().is_nan());
    });
}

/// The variables that run the kernels under sanitizers, whose library must be the first that the process loads.
fn sanitized(sanitizers: &str, library: &str) -> String {
    let path = |library: &str| {
        let found = Command::new("c++").arg(format!("-print-file-name={library}")).output().unwrap();
        String::from_utf8(found.stdout).unwrap().trim().to_owned()
    };
    // Its wrapper of `throw` needs the real one at the start. PyTorch never frees what it registers.
    let libraries = [library, "libstdc++.so"].map(path).join(":");
    // The sanitizers guess a thread-local block's size from the bytes before it, and now and then crash on their guess.
    let common = "intercept_tls_get_addr=0";
    let options = format!(
        "ASAN_OPTIONS={common}:detect_leaks=0 TSAN_OPTIONS={common}:halt_on_error=1:ignore_noninstrumented_modules=1"
    );
    format!("cuda HASTEN_SIMULATE_SANITIZE={sanitizers} LD_PRELOAD={libraries} {options}")
}

#[test]
#[cfg(target_os = "linux")]
fn no_kernel_reaches_beyond_its_tensors_or_misaligns_a_vector() {
    on(&["cuda", &sanitized("address,undefined", "libasan.so")], |accelerator| check_sanitized(&accelerator));
}

#[test]
#[cfg(target_os = "linux")]
fn no_kernel_lacks_a_barrier() {
    on(&["cuda", &sanitized("thread", "libtsan.so")], |accelerator| check_sanitized(&accelerator));
}

/// The first child, which has no sanitizer, only compiles the simulator for the second.
#[cfg(target_os = "linux")]
fn check_sanitized(accelerator: &Accelerator) {
    if std::env::var_os("HASTEN_SIMULATE_SANITIZE").is_some() {
        check_every_kernel(accelerator, UNDER_SANITIZERS);
    }
}
