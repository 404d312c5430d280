//! Frozen weights that are kept small give the matmuls of their rounded values.

use std::rc::Rc;

use hasten::internal::{Form, with_only, without_kernels};
use hasten::layers::Linear;
use hasten::ops::{IGNORED, linear_cross_entropy_value};
use hasten::{DType, Device, Init, Quantization, Result, Tensor, WeightSource};

use super::*;

struct One(Tensor);

impl WeightSource for One {
    fn load(&self, _: &str, _: &[usize]) -> Result<Tensor> {
        Ok(self.0.clone())
    }

    fn stored_type(&self, _: &str, _: &[usize]) -> Result<Option<DType>> {
        Ok(Some(self.0.dtype()))
    }
}

fn random(name: &str, shape: &[usize]) -> Tensor {
    accelerator().builder().parameter(name, shape, Init::Normal(1.0)).unwrap().tensor()
}

/// Each weight goes to the nearest level, in units of the largest of its 64.
fn rounded(row: &[f32], kind: Option<Quantization>) -> Vec<f32> {
    let nf4 = [
        -1.0, -0.696_193, -0.525_073, -0.394_917, -0.284_441, -0.184_773, -0.091_05, 0.0, 0.079_58, 0.160_93,
        0.246_112, 0.337_915, 0.440_71, 0.562_617, 0.722_957, 1.0_f32,
    ];
    let round = |value: f32, largest: f32| match kind {
        None => value,
        Some(Quantization::Int8) => (value / (largest * (1.0 / 127.0))).round_ties_even() * largest / 127.0,
        Some(_) => nf4
            .map(|level| level * largest)
            .into_iter()
            .min_by(|one, other| (one - value).abs().total_cmp(&(other - value).abs()))
            .unwrap(),
    };
    let block = |block: &[f32]| {
        let largest = block.iter().fold(f32::MIN_POSITIVE * 127.0, |largest, value| largest.max(value.abs()));
        block.iter().map(|value| round(*value, largest)).collect::<Vec<_>>()
    };
    row.chunks(64).flat_map(block).collect()
}

#[track_caller]
fn assert_near(ours: &Tensor, plain: &Tensor) {
    let apart = ours.sub(plain).unwrap().norm().unwrap().item().unwrap() / plain.norm().unwrap().item().unwrap();
    assert!(apart < 1e-4, "{apart}");
}

#[test]
fn products_and_gradients_are_those_of_the_rounded_weights() {
    // The last is upcast in two chunks of rows.
    for [outputs, inputs] in [[3, 2], [5, 63], [17, 64], [4, 65], [1100, 1000]] {
        for kind in [None, Some(Quantization::Int8), Some(Quantization::Nf4)].into_iter().take(if outputs > 100 {
            2
        } else {
            3
        }) {
            let weight = random("weight", &[outputs, inputs]).detach().unwrap().to_dtype(DType::BF16).unwrap();
            weight.narrow(0, 1, 1).unwrap().scale_(0.0).unwrap();
            let values: Vec<_> =
                weight.to_vec::<f32>().unwrap().chunks(inputs).flat_map(|row| rounded(row, kind)).collect();
            let plain = Tensor::from_slice(&values, &[outputs, inputs], Device::CPU).unwrap();
            let builder =
                accelerator().builder().with_source(Some(Rc::new(One(weight)))).trainable(false).compact(kind);
            let layer = Linear::new(&builder.child("block").start_unit().1, inputs, outputs, false).unwrap();
            let bytes = kind.map_or(2 * inputs, |kind| inputs.div_ceil(64) * kind.block_bytes());
            assert_eq!(layer.weight().bytes(), (outputs * bytes) as u64);
            for rows in [1, 9, 20] {
                let (input, factors) = (random("input", &[rows, inputs]), random("factors", &[rows, outputs]));
                let outcome = |output: Tensor| {
                    output.mul(&factors).unwrap().sum().unwrap().backward().unwrap();
                    let gradient = input.grad().unwrap().unwrap();
                    input.clear_grad().map(|()| [output, gradient]).unwrap()
                };
                let (run, theirs) =
                    (|| outcome(layer.forward(&input).unwrap()), outcome(input.linear(&plain, None).unwrap()));
                let (with_kernel, has_run) = with_only(Form::FrozenMatmul, run);
                assert!(has_run);
                for ours in [run(), with_kernel, without_kernels(run)] {
                    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_near(ours, theirs));
                }
            }
        }
    }
}

#[test]
fn a_head_s_loss_in_stretches_of_the_vocabulary_is_the_plain_one() {
    let (hidden, weight, bias) =
        (random("hidden", &[600, 4]), random("weight", &[2000, 4]), random("bias", &[1, 2000]));
    let targets: Vec<i64> = (0..600).map(|token| if token == 7 { IGNORED } else { token * 1999 / 599 }).collect();
    let targets = Tensor::from_slice(&targets, &[600], Device::CPU).unwrap();
    let ours = accelerator().evaluate(|_| linear_cross_entropy_value(&hidden, &weight, Some(&bias), &targets)).unwrap();
    assert_near(&ours, &hidden.linear(&weight, None).unwrap().add(&bias).unwrap().cross_entropy_sum(&targets).unwrap());
}
