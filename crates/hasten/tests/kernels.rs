//! Each CPU kernel against its plain definition, gradients included, at widths around each vector boundary.
//!
//! These have a process of their own, because they widen its 16-bit products for good.

mod comparing;

use std::process::Command;

use hasten::internal::{Form, without_kernels};
use hasten::ops::{
    self, Activation, AttentionOptions, HeadOptions, IGNORED, MaskType, Packing, Rotation, attend_cached,
};
use hasten::torch::{with_autocast, with_grad};
use hasten::{Accelerator, DType, Device, DeviceKind, Pass, Result, Settings, Tensor};

use self::comparing::{
    assert_alike, compare_at, compare_convolutions, compare_gated_delta_rule, compare_residual_norms, in_training_on,
    leaves_on, outcome, with_kernel,
};

const WIDTHS: [usize; 17] = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129, 400];
const TYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn leaves<const N: usize>(shapes: [&[usize]; N], dtype: DType) -> [Tensor; N] {
    leaves_on(Device::CPU, shapes, dtype)
}

#[track_caller]
fn compare<const N: usize>(
    form: Form,
    shapes: [&[usize]; N],
    dtype: DType,
    operation: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) {
    compare_at(form, &leaves(shapes, dtype), dtype, operation);
}

fn each_width_and_type(check: impl Fn(usize, DType)) {
    for dtype in TYPES {
        if dtype != DType::F32 {
            Device::CPU.upcast_matmuls(dtype).unwrap();
        }
        for width in WIDTHS {
            check(width, dtype);
        }
    }
}

fn accelerator() -> Accelerator {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    Accelerator::new(settings).unwrap()
}

fn in_training(body: impl FnOnce(&Pass)) {
    in_training_on(&accelerator(), body);
}

#[test]
fn a_norm_on_the_residual_stream_agrees() {
    each_width_and_type(|width, dtype| compare_residual_norms(&accelerator(), [70, width], dtype));
}

#[test]
fn norms_gates_and_rotations_agree() {
    each_width_and_type(|width, dtype| {
        compare(Form::RmsNorm, [&[3, 70, width], &[width]], dtype, |[input, weight]| ops::rms_norm(input, weight, 0.1));
        for activation in [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            compare(Form::Gate, [&[5, width], &[5, width]], dtype, |[gate, value]| {
                activation.gate(&gate.scale(3.0)?, value)
            });
        }
        let [angles] = leaves([&[5, 1, width]], DType::F32);
        let rotation = Rotation::new(&angles.cos().unwrap(), &angles.sin().unwrap()).unwrap();
        compare(Form::Rotary, [&[5, 3, 2 * width]], dtype, |[heads]| rotation.apply(heads));
        compare(Form::Rotary, [&[5, 3, 3 * width + 1]], dtype, |[heads]| rotation.apply(heads));
    });
}

#[test]
fn products_agree() {
    each_width_and_type(|width, dtype| {
        for (rows, outputs) in [(1, 65), (7, 16), (50, width)] {
            let shapes = [&[rows, width][..], &[outputs, width], &[outputs]];
            compare(Form::Matmul, shapes, dtype, |[input, weight, bias]| ops::linear(input, weight, Some(bias)));
            let inputs @ [input, weight, bias] = &leaves(shapes, DType::F32);
            let mixed = || {
                let autocast = Some(dtype).filter(|dtype| *dtype != DType::F32);
                let output = with_autocast(Device::CPU, autocast, || ops::linear(input, weight, Some(bias))).unwrap();
                assert_eq!(output.dtype(), dtype);
                outcome(inputs, &output)
            };
            assert_alike(&with_kernel(Form::Matmul, "autocast", mixed), &without_kernels(mixed), dtype, "autocast");
            compare(Form::Matmul, [&[2, rows, width], &[width, outputs]], dtype, |[input, weight]| {
                ops::linear(input, &weight.transpose(0, 1)?, None)
            });
            compare(
                Form::LowRank,
                [&[rows, outputs], &[rows, width], &[8, width], &[outputs, 8]],
                dtype,
                |[base, input, first, second]| ops::add_low_rank(base.copy()?, input, [first, second], 0.5),
            );
        }
    });
}

#[test]
fn the_head_loss_agrees() {
    each_width_and_type(|classes, dtype| {
        let targets: Vec<_> = (0..20).map(|row| if row == 3 { IGNORED } else { (row * 7 % classes) as i64 }).collect();
        let targets = Tensor::from_slice(&targets, &[20], Device::CPU).unwrap();
        let bias = leaves([&[classes]], DType::F32)[0].detach().unwrap();
        // The kernel leaves a trained fp16 table to the plain definition.
        if dtype != DType::F16 {
            compare(Form::HeadLoss, [&[20, 9], &[classes, 9]], dtype, |[hidden, weight]| {
                ops::biased_linear_cross_entropy(hidden, weight, Some(&bias), &targets)
            });
        }
        let frozen = leaves([&[classes, 9]], dtype)[0].detach().unwrap();
        compare(Form::HeadLoss, [&[20, 9]], dtype, |[hidden]| ops::linear_cross_entropy(hidden, &frozen, &targets));
        let capped = HeadOptions { bias: Some(&bias), offsets: None, softcap: Some(3.0) };
        compare(Form::HeadLoss, [&[20, 9]], dtype, |[hidden]| {
            ops::head_cross_entropy(hidden, &frozen, &targets, &capped)
        });
    });
    let [hidden, weight] = leaves([&[1, 9], &[4, 9]], DType::F32);
    let loss = |hidden: &Tensor, class: i64| {
        ops::linear_cross_entropy(hidden, &weight, &Tensor::from_slice(&[class], &[1], Device::CPU)?)
    };
    assert!(loss(&hidden, 4).is_err() && loss(&hidden, -1).is_err());
    assert!(loss(&hidden.scale(f64::NAN).unwrap(), 0).unwrap().item().unwrap().is_nan());
}

#[test]
fn attention_agrees() {
    in_training(|pass| {
        let check = |lengths: &[usize], mask_type, width, dtype| {
            let packing = Packing::new(lengths, mask_type, Device::CPU).unwrap();
            let tokens = lengths.iter().sum();
            let longest = lengths[0];
            for bias in [&[4, longest, longest][..], &[4, 2 * longest - 1]] {
                let shapes = [&[tokens, 4, width][..], &[tokens, 2, width], &[tokens, 2, width], bias];
                compare(Form::VarlenAttention, shapes, dtype, |[queries, keys, values, bias]| {
                    let terms = AttentionOptions::new((width as f64).sqrt().recip(), 0.0).with_bias(Some(bias.clone()));
                    packing.attend(pass, [queries, keys, values], &terms)
                });
            }
        };
        each_width_and_type(|width, dtype| check(&[33, 1, 16], MaskType::Causal, width, dtype));
        // More than one block of queries, and of keys.
        for mask_type in
            [MaskType::Bidirectional, MaskType::Causal, MaskType::SlidingWindow(530), MaskType::SlidingWindow(20)]
        {
            check(&[600, 49], mask_type, 8, DType::F32);
        }
    });
}

#[test]
fn attention_with_a_soft_cap_and_sinks_agrees() {
    in_training(|pass| {
        let check = |lengths: &[usize], mask_type, width, dtype| {
            let packing = Packing::new(lengths, mask_type, Device::CPU).unwrap();
            let tokens = lengths.iter().sum();
            let shapes = [&[tokens, 4, width][..], &[tokens, 2, width], &[tokens, 2, width], &[4]];
            compare(Form::VarlenAttention, shapes, dtype, |[queries, keys, values, sinks]| {
                let options = AttentionOptions::new((width as f64).sqrt().recip(), 0.0);
                let options = options.with_softcap(Some(2.0)).with_sinks(Some(sinks.clone()));
                packing.attend(pass, [queries, keys, values], &options)
            });
        };
        each_width_and_type(|width, dtype| check(&[33, 1, 16], MaskType::BidirectionalWindow(8), width, dtype));
        for head_dim in [256, 512] {
            check(&[70, 3], MaskType::SlidingWindow(20), head_dim, DType::F32);
        }
        // More than one block of queries, and of keys.
        for mask_type in [MaskType::Causal, MaskType::BidirectionalWindow(0), MaskType::BidirectionalWindow(270)] {
            check(&[600, 49], mask_type, 8, DType::F32);
        }
    });
}

#[test]
fn attention_over_a_cache_agrees() {
    each_width_and_type(|width, dtype| {
        let lengths = [19, 1];
        let terms = AttentionOptions::new((width as f64).sqrt().recip(), 0.0);
        let [queries, keys, values] = leaves([&[2, 4, width], &[2, 20, 2, width], &[2, 20, 2, width]], dtype);
        let found = with_grad(false, || {
            attend_cached([&queries, &keys, &values], (&lengths, MaskType::SlidingWindow(17)), &terms)
        });
        let plain = |text: usize| {
            let seen = |all: &Tensor| {
                all.narrow(0, text, 1)?
                    .narrow(1, lengths[text].saturating_sub(17), lengths[text].min(17))?
                    .transpose(1, 2)
            };
            let query = queries.narrow(0, text, 1)?.unsqueeze(2)?;
            query.attention(&seen(&keys)?, &seen(&values)?, None, false, terms.scale)?.to_vec()
        };
        let expected = [plain(0).unwrap(), plain(1).unwrap()].concat();
        assert_alike(&[found.unwrap().unwrap().to_vec().unwrap()], &[expected], dtype, "cached attention");
    });
}

#[test]
fn the_causal_convolution_agrees() {
    each_width_and_type(|channels, dtype| compare_convolutions(Device::CPU, &[9, 1, 2, 5], channels, dtype));
}

#[test]
fn the_gated_delta_rule_agrees() {
    let check = |seq_lens: &[usize], heads, decay_rate, dtype| {
        compare_gated_delta_rule(Device::CPU, seq_lens, heads, decay_rate, dtype);
    };
    each_width_and_type(|width, dtype| {
        check(&[50, 1], [1, width + 2, 9], 0.05, dtype);
        check(&[50, 1], [2, 9, width], 0.05, dtype);
    });
    // Lengths around a chunk's, with no decay, and with one that leaves nothing after a few tokens.
    for decay_rate in [0.0, 0.05, 5.0] {
        check(&[47, 48, 49, 200, 2, 96], [1, 16, 16], decay_rate, DType::F32);
    }
    check(&[1, 1, 1], [1, 128, 128], 1.0, DType::F32);
}

#[test]
fn dropout_has_the_plain_definitions_mask_in_forward_and_backward() {
    // Each run is the first pass of its seed, and so has the same sites.
    fn compare_in_training(form: Form, inputs: &[Tensor], operation: impl Fn(&Pass) -> Result<Tensor>) {
        let run = || {
            let mut found = Vec::new();
            in_training(|pass| found = outcome(inputs, &operation(pass).unwrap()));
            found
        };
        let what = format!("dropout on {:?}", inputs[0].shape());
        assert_alike(&with_kernel(form, &what, run), &without_kernels(run), inputs[0].dtype(), &what);
    }

    for lengths in [&[17][..], &[64, 1, 33], &[5, 530]] {
        for mask_type in [MaskType::Bidirectional, MaskType::Causal, MaskType::SlidingWindow(20)] {
            let tokens = lengths.iter().sum();
            let inputs = leaves([&[tokens, 4, 8], &[tokens, 2, 8], &[tokens, 2, 8]], DType::F32);
            let packing = Packing::new(lengths, mask_type, Device::CPU).unwrap();
            let attend = |pass: &Pass| packing.attend(pass, inputs.each_ref(), &AttentionOptions::new(0.3, 0.25));
            compare_in_training(Form::VarlenAttention, &inputs, attend);
        }
    }
    each_width_and_type(|width, dtype| {
        let inputs = leaves([&[9, 2, width]], dtype);
        compare_in_training(Form::Dropout, &inputs, |pass| pass.packed(&[4, 5]).dropout(&inputs[0], 0.25));
    });
}

#[test]
fn changing_what_backward_needs_is_an_error() {
    let [leaf, weight] = leaves([&[2, 4], &[4]], DType::F32);
    let input = leaf.copy().unwrap();
    let output = ops::rms_norm(&input, &weight, 0.1).unwrap();
    input.scale_(2.0).unwrap();
    assert!(output.sum().unwrap().backward().is_err());

    in_training(|pass| {
        let [heads] = leaves([&[3, 1, 4]], DType::F32);
        let packing = Packing::new(&[3], MaskType::Bidirectional, Device::CPU).unwrap();
        let output = packing.attend(pass, [&heads; 3], &AttentionOptions::new(1.0, 0.0)).unwrap();
        output.scale_(2.0).unwrap();
        assert!(output.sum().unwrap().backward().unwrap_err().to_string().contains("changed in place"));
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_same_holds_with_older_instructions() {
    let mut others = Command::new(std::env::current_exe().unwrap());
    let output = others.args(["--skip", "older_instructions"]).env("ATEN_CPU_CAPABILITY", "avx2").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
