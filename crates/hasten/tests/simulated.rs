//! The library on simulated devices, and how strict they are.

#[path = "../../../tests/simulations/mod.rs"]
mod simulations;

use hasten::layers::{Linear, RmsNorm};
use hasten::ops::{AttentionOptions, MaskType, Packing, linear_cross_entropy, padded_size};
use hasten::torch::{Generator, Operator, attach_backward, installation, operator};
use hasten::{
    Accelerator, AdamW, DType, Device, DeviceHandle, DeviceKind, Error, Init, Loader, Loss, Pass, Precision, Result,
    Settings, Tensor,
};

use self::simulations::on;

const MIB: usize = 1 << 20;

fn ones(shape: &[usize], device: Device) -> Tensor {
    Tensor::full(shape, 1.0, DType::F32, device).unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// PyTorch has had a device-generic interface for memory statistics since 2.9.
fn torch_has_statistics() -> bool {
    !["2.7.", "2.8."].iter().any(|old| installation().unwrap().version.starts_with(old))
}

#[test]
fn mixed_devices_fail_and_fresh_memory_is_not_zero() {
    on(&["cuda", "mps", "xpu", "hpu"], |accelerator| {
        let device = accelerator.device().device();
        let matrix = ones(&[2, 2], device);
        assert_fails(matrix.add(&ones(&[2, 2], Device::CPU)), "same device");
        assert_fails(matrix.embedding(&Tensor::arange(2, Device::CPU).unwrap(), None), "same device");
        assert_eq!(matrix.mul(&ones(&[], Device::CPU)).unwrap().device(), device);
        assert!(Tensor::empty(&[1], DType::F32, device).unwrap().item().unwrap().is_nan());
        let other = if accelerator.device().kind() == DeviceKind::Xpu { DeviceKind::Hpu } else { DeviceKind::Xpu };
        let mut settings = accelerator.settings().clone();
        settings.device = Some(other);
        assert_fails(Accelerator::new(settings), "one accelerator in a process");
    });
}

#[test]
fn an_arc_a_card_has_no_fp64_no_large_tensor_no_free_memory_query_and_no_fused_optimizer() {
    on(&["xpu LOCAL_RANK=1"], |accelerator| {
        let (handle, device) = (accelerator.device(), accelerator.device().device());
        assert_eq!((format!("{device:?}"), handle.count().unwrap()), ("xpu:1".to_owned(), 2));
        assert_fails(ones(&[1], device).to_dtype(DType::F64), "Required aspect fp64");
        assert_fails(operator!("aten::sum", ones(&[2], device), DType::F64), "Required aspect fp64");
        assert_fails(ones(&[2], device).uniform_(0.0, 1.0, &Generator::new(Device::CPU, 0).unwrap()), "generator");
        assert_eq!(ones(&[1], device).to_vec::<f64>().unwrap(), [1.0]);
        assert!(!handle.capabilities().float64 && !accelerator.has_fused_optimizers());

        assert!(matches!(Tensor::empty(&[1 << 30], DType::F32, device), Err(Error::OutOfMemory { .. })));
        assert_fails(
            accelerator.builder().parameter("table", &[1 << 15, 1 << 15], Init::Normal(1.0)),
            "at most 4.3 GB",
        );

        let _held = ones(&[MIB], device);
        assert!(device.capacity().is_err());
        assert_eq!(handle.free_memory().unwrap(), torch_has_statistics().then_some((16 << 30) - 4 * MIB as u64));
    });
}

#[test]
fn an_arc_b_card_has_fp64_and_so_the_fused_optimizers() {
    on(&["xpu HASTEN_SIMULATE_CARD=b580"], |accelerator| {
        ones(&[1], accelerator.device().device()).to_dtype(DType::F64).unwrap();
        assert!(accelerator.has_fused_optimizers());
    });
}

#[test]
fn a_gaudi_is_always_index_0_says_out_of_memory_in_words_and_has_its_own_generator() {
    on(&["hpu LOCAL_RANK=1 HASTEN_SIMULATE_MEMORY=1MB"], |accelerator| {
        let (handle, device) = (accelerator.device(), accelerator.device().device());
        assert_eq!((format!("{device:?}"), handle.count().unwrap()), ("hpu:0".to_owned(), 1));
        let error = Tensor::empty(&[MIB], DType::F32, device).unwrap_err();
        assert!(matches!(&error, Error::OutOfMemory { message, .. } if message.starts_with("PT_DEVMEM")), "{error}");
        assert_eq!((handle.memory_stats().unwrap(), handle.peak_memory().unwrap()), (None, None));
        handle.empty_cache().and_then(|()| handle.synchronize()).unwrap();

        let draw_after = |seeded: &DeviceHandle| {
            seeded.seed(1).unwrap();
            operator!("aten::rand", [4_usize], DType::F32, (), device).unwrap()[0].to_vec::<f32>().unwrap()
        };
        let host = DeviceHandle::choose(Some(DeviceKind::Cpu)).unwrap();
        assert_ne!(draw_after(&host), draw_after(&host));
        assert_eq!(draw_after(handle), draw_after(handle));
    });
}

#[test]
fn a_gaudi_would_run_the_fused_optimizer_on_the_host_so_it_is_not_used() {
    on(&["hpu"], |accelerator| {
        let (handle, device) = (accelerator.device(), accelerator.device().device());
        let waits = || handle.simulation_counts().unwrap().waits;
        let ([value, gradient], before) = ([[ones(&[2], device)], [ones(&[2], device)]], waits());
        operator!("aten::_fused_sgd_", value, gradient, Vec::<Tensor>::new(), 0.0, 0.0, 0.5, 0.0, false, false, false)
            .unwrap();
        assert_eq!(waits(), before + 1);
        assert_eq!(value[0].to_vec::<f32>().unwrap(), [0.5; 2]);
        assert!(!Operator::find("aten::_fused_sgd_").unwrap().has_kernel(device).unwrap());
        assert!(!accelerator.has_fused_optimizers());
    });
}

#[test]
fn a_gaudi_says_that_an_operator_ran_out_of_memory_only_when_it_is_waited_for() {
    on(&["hpu HASTEN_SIMULATE_MEMORY=1MB"], |accelerator| {
        let device = accelerator.device().device();
        let hold = |examples: usize| drop((0..examples).map(|_| ones(&[150_000], device)).collect::<Vec<_>>());
        hold(2);
        assert!(matches!(device.synchronize(), Err(Error::OutOfMemory { .. })));
        device.synchronize().unwrap();

        let builder = accelerator.builder();
        let weight = builder.parameter("weight", &[], Init::Constant(1.0)).unwrap();
        let mut run = accelerator.prepare(builder.parameters(), AdamW::new(0.1), Loader::new(vec![(); 4], 4)).unwrap();
        let loss = |_: &Pass, examples: &[()]| {
            hold(examples.len());
            Ok(Loss::new(weight.tensor().square()?, examples.len()))
        };
        assert!(matches!(run.rehearse(&[(); 4], loss), Err(Error::OutOfMemory { .. })));
        let step = run.step(&[(); 4], loss).unwrap();
        assert_eq!([step.retries, step.micro_batches], [2, 4]);
    });
}

#[test]
fn on_a_gaudi_memory_is_swapped_only_after_the_queued_operators_have_run() {
    on(&["hpu"], |accelerator| {
        let device = accelerator.device().device();
        let weight = ones(&[2], device);
        let doubled = weight.scale(2.0).unwrap();
        weight.swap_memory(&Tensor::empty(&[0], DType::F32, device).unwrap()).unwrap();
        assert_eq!(doubled.to_vec::<f32>().unwrap(), [2.0; 2]);
    });
}

#[test]
fn a_device_with_no_wait_for_a_stream_is_waited_for_by_a_read() {
    on(&["mps", "hpu"], |accelerator| {
        let waits = || accelerator.device().simulation_counts().unwrap().waits;
        let before = waits();
        accelerator.device().synchronize().unwrap();
        assert_eq!(waits(), before + 1);
    });
}

#[test]
fn flash_attention_takes_only_what_the_real_one_does() {
    on(&["cuda"], |accelerator| {
        let device = accelerator.device().device();
        let flash = |head_dim: usize, dtype: DType, cu_seqlens: &Tensor| {
            let heads = Tensor::full(&[3, 2, head_dim], 1.0, dtype, device)?;
            operator!(
                "aten::_flash_attention_forward",
                heads,
                heads,
                heads,
                cu_seqlens,
                cu_seqlens,
                2_i64,
                2_i64,
                0.0,
                true,
                false
            )
        };
        let cu_seqlens = Tensor::from_slice(&[0_i32, 1, 3], &[3], device).unwrap();
        assert_eq!(flash(8, DType::BF16, &cu_seqlens).unwrap()[0].shape(), [3, 2, 8]);
        assert_fails(flash(8, DType::F32, &cu_seqlens), "only support fp16 and bf16");
        assert_fails(flash(12, DType::BF16, &cu_seqlens), "multiple of 8");
        assert_fails(flash(8, DType::BF16, &cu_seqlens.to_dtype(DType::I64).unwrap()), "int32");
        assert_fails(flash(8, DType::BF16, &cu_seqlens.to(Device::CPU, DType::I32).unwrap()), "same device");

        // The kernels are numbered from math to flash, the efficient one and cuDNN's, which hasten has turned off.
        let choice = |kv_heads: usize, dtype: DType, has_mask: bool| {
            let heads = |count: usize| Tensor::empty(&[1, count, 16, 8], dtype, device).unwrap();
            let mask = has_mask.then(|| Tensor::empty(&[1, 1, 16, 16], dtype, device).unwrap());
            let choice = operator!(
                "aten::_fused_sdp_choice",
                heads(2),
                heads(kv_heads),
                heads(kv_heads),
                mask,
                0.0,
                false,
                (),
                true
            );
            choice.unwrap()[0].to_vec::<i64>().unwrap()[0]
        };
        assert_eq!(
            [choice(1, DType::BF16, false), choice(2, DType::BF16, true), choice(2, DType::F32, false)],
            [1, 2, 2]
        );
        assert_eq!([choice(1, DType::BF16, true), choice(1, DType::F32, false)], [0, 0]);
    });
}

#[test]
fn a_gaudi_has_no_avg_reduction() {
    on(&["hpu"], |accelerator| {
        let tensor = ones(&[2], accelerator.device().device());
        assert_fails(operator!("_c10d_functional::all_reduce", tensor, "avg", "any"), "no AVG");
    });
}

#[test]
fn gaudi_1_has_no_fp16_and_no_fp8() {
    on(&["hpu HASTEN_SIMULATE_CARD=gaudi1"], |accelerator| {
        for (precision, dtype) in [(Precision::Fp16, DType::F16), (Precision::Fp8, DType::F8_E4M3)] {
            assert_fails(ones(&[1], accelerator.device().device()).to_dtype(dtype), "does not support");
            let mut settings = accelerator.settings().clone();
            settings.precision = Some(precision);
            assert_fails(Accelerator::new(settings), "Use one of bf16, fp32, pure-bf16.");
        }
    });
}

#[test]
fn fused_attention_trains_a_bias_alone() {
    on(&["cuda"], |accelerator| {
        let gradient = |accelerator: &Accelerator| {
            let (builder, device) = (accelerator.builder(), accelerator.device().device());
            let bias = builder.parameter("bias", &[2, 9, 9], Init::Normal(1.0)).unwrap().tensor();
            let numbers: Vec<_> = (0..12 * 2 * 8_u8).map(|place| f32::from(place).sin()).collect();
            let state = Tensor::from_slice(&numbers, &[12, 2, 8], device).unwrap();
            let mut run = accelerator.prepare(builder.parameters(), AdamW::new(0.0), Loader::new(vec![()], 1)).unwrap();
            let forward = |pass: &Pass| {
                let terms = AttentionOptions::new(0.5, 0.0).with_bias(Some(bias.clone()));
                let output =
                    Packing::new(&[3, 9], MaskType::Bidirectional, device)?.attend(pass, [&state; 3], &terms)?;
                Ok(Loss::new(output.square()?.sum()?, 1))
            };
            run.backward(forward).unwrap();
            bias.grad().unwrap().unwrap().to_vec::<f32>().unwrap()
        };
        let mut settings = Settings::default();
        settings.device = Some(DeviceKind::Cpu);
        let (found, expected) = (gradient(&accelerator), gradient(&Accelerator::new(settings).unwrap()));
        assert!(expected.iter().any(|value| value.abs() > 0.1));
        assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4));
    });
}

#[test]
fn attention_on_rounded_shapes_gives_the_hosts_results_with_or_without_padded_tokens() {
    on(&["hpu"], |accelerator| {
        let lengths = [3, 70, 1, 64, 9];
        let tokens: usize = lengths.iter().sum();
        let outcome = |accelerator: &Accelerator, mask_type, is_padded: bool| {
            let (builder, device) = (accelerator.builder(), accelerator.device().device());
            let leaf = |name, shape: &[usize]| builder.parameter(name, shape, Init::Normal(1.0)).unwrap().tensor();
            let (state, bias) = (leaf("state", &[tokens, 2, 4]), leaf("bias", &[2, 70, 70]));
            let mut run = accelerator.prepare(builder.parameters(), AdamW::new(0.0), Loader::new(vec![()], 1)).unwrap();
            let forward = |pass: &Pass| {
                let extra = if is_padded { padded_size(tokens, device) - tokens } else { 0 };
                let state = Tensor::cat(&[state.clone(), ones(&[extra, 2, 4], device)], 0)?;
                let terms = AttentionOptions::new(0.5, 0.0).with_bias(Some(bias.clone()));
                let output = Packing::new(&lengths, mask_type, device)?.attend(pass, [&state; 3], &terms)?;
                assert_eq!(output.shape(), [tokens + extra, 8]);
                Ok(Loss::new(output.narrow(0, 0, tokens)?.square()?.sum()?, 1))
            };
            run.backward(forward).unwrap();
            [state, bias].map(|leaf| leaf.grad().unwrap().unwrap().to_vec::<f32>().unwrap()).concat()
        };
        let mut settings = Settings::default();
        settings.device = Some(DeviceKind::Cpu);
        let host = Accelerator::new(settings).unwrap();
        for (mask_type, is_padded) in [
            (MaskType::Bidirectional, true),
            (MaskType::Bidirectional, false),
            (MaskType::Causal, true),
            (MaskType::SlidingWindow(5), true),
        ] {
            let (found, expected) = (outcome(&accelerator, mask_type, is_padded), outcome(&host, mask_type, false));
            assert!(
                found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4),
                "{mask_type:?}"
            );
        }
    });
}

#[test]
fn the_head_and_the_norms_keep_their_types_under_gaudis_wider_autocast() {
    on(&["hpu HASTEN_PRECISION=bf16"], |accelerator| {
        let builder = accelerator.builder();
        let (norm, device) = (RmsNorm::new(&builder, 16, 1e-6).unwrap(), accelerator.device().device());
        let check = |_: &Pass| {
            let state = ones(&[1, 16], device);
            assert_eq!([state.mul(&state)?.dtype(), norm.forward(&state)?.dtype()], [DType::BF16, DType::F32]);
            let loss = linear_cross_entropy(&state, &ones(&[1000, 16], device), &Tensor::arange(1, device)?)?.item()?;
            assert!((loss - 1000_f64.ln()).abs() < 1e-5, "{loss}");
            Ok(())
        };
        accelerator.evaluate(check).unwrap();
    });
}

/// Trains a line on eight examples. Each holds `bytes` from forward, or asks for them only in backward.
fn train(accelerator: &Accelerator, bytes: usize, in_backward: bool) -> Result<(Vec<[usize; 2]>, Vec<f32>)> {
    let builder = accelerator.builder();
    let line = Linear::new(&builder, 1, 1, true)?;
    let points: Vec<f32> = (0..8_u8).map(f32::from).collect();
    let mut run = accelerator.prepare(builder.parameters(), AdamW::new(0.1), Loader::new(points, 8).epochs(3))?;
    let mut splits = Vec::new();
    while let Some(batch) = run.next_batch()? {
        let step = run.step(&batch, |pass, points| {
            let (device, room) = (pass.device(), [bytes * points.len()]);
            let held = Tensor::empty(&[if in_backward { 1 } else { room[0] }], DType::U8, device)?;
            let output = line.forward(&Tensor::from_slice(points, &[points.len(), 1], device)?)?;
            let output = attach_backward(std::slice::from_ref(&output), &[output.detach()?], move |gradients| {
                drop(held);
                Tensor::empty(&room, DType::U8, device).map(|_| gradients)
            })?;
            Ok(Loss::new(output[0].square()?.sum()?, points.len()))
        })?;
        splits.push([step.retries, step.micro_batches]);
    }
    Ok((splits, line.weight().tensor().to_vec()?))
}

#[test]
fn a_step_that_runs_out_of_memory_is_halved_and_redone_with_the_same_result() {
    on(&["xpu HASTEN_SIMULATE_MEMORY=1MB", "hpu HASTEN_SIMULATE_MEMORY=1MB"], |accelerator| {
        let (splits, expected) = train(&accelerator, 1, false).unwrap();
        assert_eq!(splits, [[0, 1]; 3]);
        for in_backward in [false, true] {
            let (splits, weight) = train(&accelerator, 400_000, in_backward).unwrap();
            assert_eq!(splits, [[2, 4], [0, 4], [0, 4]]);
            assert!((weight[0] - expected[0]).abs() < 1e-6);
            assert_fails(train(&accelerator, 2_000_000, in_backward), "One example alone does not fit");
        }
    });
}

#[test]
fn a_backward_pass_that_fails_frees_the_branches_that_it_did_not_reach() {
    on(&["xpu HASTEN_SIMULATE_MEMORY=6MiB"], |accelerator| {
        let device = accelerator.device().device();
        let leaf = ones(&[1], device);
        leaf.set_requires_grad(true).unwrap();
        let waiting = leaf.mul(&ones(&[MIB / 2], device)).unwrap().sum().unwrap();
        let failing = attach_backward(&[leaf], &[ones(&[], device)], |_| hasten::refuse!("my failure")).unwrap();
        assert_fails(waiting.add(&failing[0]).unwrap().backward(), "my failure");
        drop(waiting);
        Tensor::empty(&[5 * MIB], DType::U8, device).unwrap();
    });
}

#[test]
fn the_optimizer_in_backward_never_holds_all_the_gradients() {
    on(&["xpu HASTEN_SIMULATE_CARD=b580 HASTEN_SIMULATE_MEMORY=28MiB"], |accelerator| {
        let step = |in_backward| {
            let mut settings = accelerator.settings().clone();
            settings.optimizer_in_backward = in_backward;
            let accelerator = Accelerator::new(settings)?;
            let builder = accelerator.builder();
            // 8 MiB of weights, and 16 of AdamW's state.
            let layers =
                (0..8).map(|at| Linear::new(&builder.child(at), 512, 512, false)).collect::<Result<Vec<_>>>()?;
            let mut run = accelerator.prepare(builder.parameters(), AdamW::new(0.1), Loader::new(vec![()], 1))?;
            run.step(&[()], |pass, _| {
                let output =
                    layers.iter().try_fold(ones(&[1, 512], pass.device()), |state, layer| layer.forward(&state))?;
                Ok(Loss::new(output.sum()?, 1))
            })
        };
        assert!(matches!(step(false), Err(Error::OutOfMemory { .. })));
        assert!(step(true).unwrap().grad_norm > 0.0);
    });
}
