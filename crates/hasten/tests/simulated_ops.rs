//! Soft caps, sinks, windows and the recurrent operations on simulated devices, against the host's results.

#[path = "../../../tests/simulations/mod.rs"]
mod simulations;

use hasten::internal::{Form, kernel_runs};
use hasten::ops::{
    Activation, AttentionChoice, AttentionOptions, AttentionShape, GatedDelta, HeadOptions, IGNORED, MaskType, Packing,
    causal_conv1d, gated_delta_rule, head_cross_entropy, padded_size,
};
use hasten::torch::{Generator, with_grad};
use hasten::{Accelerator, DType, Device, DeviceKind, Pass, Result, Settings, Tensor};

use self::simulations::on;

const LENGTHS: [usize; 5] = [3, 70, 1, 130, 9];
const TOKENS: usize = 213;

fn host() -> Accelerator {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    Accelerator::new(settings).unwrap()
}

/// The same numbers on any device, which bf16 holds exactly.
fn random(shape: &[usize], seed: u64, device: Device) -> Result<Tensor> {
    let values = Tensor::empty(shape, DType::F32, Device::CPU)?;
    values.normal_(0.0, 1.0, &Generator::new(Device::CPU, seed)?)?;
    values.to_dtype(DType::BF16)?.to_dtype(DType::F32)?.to(device, DType::F32)
}

/// Adds the rows that the device pads its tokens with.
fn padded(tokens: &Tensor) -> Result<Tensor> {
    let mut shape = tokens.shape();
    shape[0] = padded_size(shape[0], tokens.device()) - shape[0];
    Tensor::cat(&[tokens.clone(), Tensor::full(&shape, -1.0, tokens.dtype(), tokens.device())?], 0)
}

/// The output's real rows, and each input's gradient. Once its trials have run, the operation must not wait.
fn outcome<const N: usize>(
    accelerator: &Accelerator,
    shapes: [&[usize]; N],
    operation: impl Fn(&Pass, &[Tensor; N]) -> Result<Tensor>,
) -> Vec<Vec<f32>> {
    let device = accelerator.device().device();
    let waits = || accelerator.device().simulation_counts().map(|counts| counts.waits);
    let leaves: [Tensor; N] = std::array::from_fn(|index| random(shapes[index], index as u64, device).unwrap());
    let run = |pass: &Pass| -> Result<Tensor> {
        for leaf in &leaves {
            leaf.set_requires_grad(true)?;
            leaf.clear_grad()?;
        }
        let output = operation(pass, &leaves)?.to_dtype(DType::F32)?;
        let output = output.narrow(0, 0, output.shape()[0].min(TOKENS))?;
        output.mul(&random(&output.shape(), 99, device)?)?.sum()?.backward()?;
        Ok(output)
    };
    let twice = |pass: &Pass| {
        run(pass)?;
        let waits_before = waits();
        let output = run(pass)?;
        assert_eq!(waits(), waits_before);
        Ok(output)
    };
    let output = accelerator.evaluate(|pass| with_grad(true, || twice(pass))).unwrap();
    let gradients = leaves.iter().map(|leaf| leaf.grad().unwrap().unwrap());
    std::iter::once(output).chain(gradients).map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[track_caller]
fn assert_as_on_host<const N: usize>(
    accelerator: &Accelerator,
    shapes: [&[usize]; N],
    tolerance: f32,
    operation: impl Fn(&Pass, &[Tensor; N]) -> Result<Tensor>,
) {
    let found = outcome(accelerator, shapes, &operation);
    let expected = outcome(&host(), shapes, &operation);
    for (part, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let limit = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            assert!((found - expected).abs() <= limit, "part {part}: {found} is not {expected}");
        }
    }
}

/// Attention in `dtype` on the device, and in 32 bits on the host.
fn check_attention(accelerator: &Accelerator, mask_type: MaskType, softcap: Option<f64>, dtype: DType) {
    let shapes = [&[TOKENS, 4, 12][..], &[TOKENS, 2, 12], &[TOKENS, 2, 12], &[4]];
    let tolerance = if dtype == DType::F32 { 1e-4 } else { 2e-2 };
    assert_as_on_host(accelerator, shapes, tolerance, |pass, [queries, keys, values, sinks]| {
        let dtype = if pass.device() == Device::CPU { DType::F32 } else { dtype };
        let inputs = [&padded(queries)?, &padded(keys)?, &padded(values)?.to_dtype(dtype)?];
        let options = AttentionOptions::new(0.3, 0.0).with_softcap(softcap).with_sinks(Some(sinks.clone()));
        Packing::new(&LENGTHS, mask_type, pass.device())?.attend(pass, inputs, &options)
    });
}

#[test]
fn flash_attention_takes_sinks_and_a_window_on_both_sides_but_no_soft_cap() {
    on(&["cuda"], |accelerator| {
        for mask_type in [MaskType::Causal, MaskType::SlidingWindow(5), MaskType::BidirectionalWindow(5)] {
            let shape = AttentionShape::new(12, mask_type).grouped(true).with_sinks(true);
            let choice = AttentionChoice::of(shape, DType::BF16, accelerator.device()).unwrap();
            assert!(choice.to_string().starts_with("variable-length flash attention"), "{choice}");
            check_attention(&accelerator, mask_type, None, DType::BF16);
        }

        let capped = AttentionShape::new(12, MaskType::Causal).with_softcap(true);
        let choice = AttentionChoice::of(capped, DType::BF16, accelerator.device()).unwrap();
        assert!(
            choice.to_string().ends_with("computes again (PyTorch's flash attention takes no soft cap)"),
            "{choice}"
        );
        assert_eq!(choice.floats_per_score(), 0);
        check_attention(&accelerator, MaskType::Causal, Some(2.0), DType::BF16);
    });
}

#[test]
fn flash_attention_with_sinks_passes_its_trial_with_dropout() {
    on(&["cuda"], |accelerator| {
        let shape = AttentionShape::new(16, MaskType::Causal).with_sinks(true).with_dropout(true);
        let choice = AttentionChoice::of(shape, DType::F16, accelerator.device()).unwrap();
        assert!(choice.to_string().starts_with("variable-length flash attention"), "{choice}");
    });
}

#[test]
fn buckets_take_a_soft_cap_sinks_and_a_window_on_both_sides() {
    on(&["cuda", "mps", "hpu"], |accelerator| {
        check_attention(&accelerator, MaskType::SlidingWindow(5), Some(2.0), DType::F32);
        let shapes = [&[TOKENS, 2, 8][..]];
        assert_as_on_host(&accelerator, shapes, 1e-4, |pass, [states]| {
            let packing = Packing::new(&LENGTHS, MaskType::BidirectionalWindow(5), pass.device())?;
            packing.attend(pass, [&padded(states)?; 3], &AttentionOptions::new(0.3, 0.0))
        });
    });
}

#[test]
fn capped_attention_keeps_no_scores_for_backward() {
    on(&["cuda HASTEN_SIMULATE_MEMORY=12MiB"], |accelerator| {
        let device = accelerator.device().device();
        let states = random(&[512, 1, 8], 0, device).unwrap();
        states.set_requires_grad(true).unwrap();
        // Each layer's scores take 1 MiB.
        let layers = |pass: &Pass| {
            let packing = Packing::new(&[512], MaskType::Causal, device)?;
            let options = AttentionOptions::new(0.3, 0.0).with_softcap(Some(2.0));
            let mut hidden = states.clone();
            for _ in 0..16 {
                hidden = packing.attend(pass, [&hidden; 3], &options)?.unsqueeze(1)?;
            }
            hidden.sum()?.backward()
        };
        accelerator.evaluate(|pass| with_grad(true, || layers(pass))).unwrap();
        assert!(states.grad().unwrap().unwrap().norm().unwrap().item().unwrap() > 0.0);
    });
}

#[test]
fn the_capped_head_loss_gives_the_hosts_results() {
    on(&["cuda", "hpu"], |accelerator| {
        assert_as_on_host(&accelerator, [&[20, 9], &[50, 9]], 1e-4, |pass, [hidden_states, weight]| {
            let targets: Vec<_> = (0..20).map(|row| if row == 3 { IGNORED } else { row * 7 % 50 }).collect();
            let targets = Tensor::from_slice(&targets, &[20], pass.device())?;
            let options = HeadOptions { softcap: Some(2.0), ..HeadOptions::default() };
            let runs = || kernel_runs(Form::HeadLoss) + kernel_runs(Form::CrossEntropy);
            let before = runs();
            let loss = head_cross_entropy(hidden_states, weight, &targets, &options)?;
            assert!(pass.device() == Device::CPU || runs() > before);
            let value = with_grad(false, || head_cross_entropy(hidden_states, weight, &targets, &options))?;
            Tensor::stack(&[loss, value], 0)
        });
    });
}

#[test]
fn the_convolution_and_the_gated_delta_rule_give_the_hosts_results() {
    on(&["cuda", "mps", "xpu", "hpu"], |accelerator| {
        assert_as_on_host(&accelerator, [&[TOKENS, 6], &[6, 4], &[6]], 1e-5, |_, [input, weight, bias]| {
            causal_conv1d(&padded(input)?, weight, Some(bias), &LENGTHS, Some(Activation::Silu))
        });
        for (seq_lens, has_states) in [(&LENGTHS[..], false), (&LENGTHS, true), (&[1, 1, 1], true)] {
            let tokens = seq_lens.iter().sum();
            let shapes = [&[tokens, 1, 8][..], &[tokens, 1, 8], &[tokens, 2, 4], &[tokens, 2], &[tokens, 2]];
            assert_as_on_host(&accelerator, shapes, 1e-4, |pass, [query, key, value, decay_logits, beta_logits]| {
                let inputs = GatedDelta {
                    query: &padded(query)?,
                    key: &padded(key)?,
                    value: &padded(value)?,
                    log_decay: &padded(&decay_logits.exp()?.scale(-0.03)?)?,
                    beta: &padded(&beta_logits.sigmoid()?)?,
                };
                let state = random(&[seq_lens.len(), 2, 8, 4], 7, pass.device())?;
                let (output, final_state) =
                    gated_delta_rule(&inputs, seq_lens, has_states.then_some(&state), has_states)?;
                let mut parts = vec![output.narrow(0, 0, tokens)?.flatten(0, 2)?];
                if let Some(final_state) = final_state {
                    parts.push(final_state.flatten(0, 3)?);
                }
                Tensor::cat(&parts, 0)?.unsqueeze(0)
            });
        }
    });
}
