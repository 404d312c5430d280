//! The head's loss with all its options, against the whole logits.

use hasten::internal::without_kernels;
use hasten::ops::{HeadOptions, IGNORED, LogitOffsets, head_cross_entropy};
use hasten::torch::{operator, with_grad};
use hasten::{Device, Init, Result};

use super::*;

#[test]
fn the_soft_cap_comes_after_the_bias_and_the_offsets() -> Result<()> {
    const CAP: f64 = 2.0;
    let builder = accelerator().builder();
    let random = |name, shape: &[usize]| builder.parameter(name, shape, Init::Normal(1.0)).unwrap().tensor();
    let leaves @ [hidden_states, weight, changes] =
        &[random("hidden", &[7, 5]), random("weight", &[300, 5]), random("changes", &[7, 2])];
    let bias = random("bias", &[300]).detach()?;
    let classes = Tensor::from_slice(&[299_i64, 3], &[2], Device::CPU)?;
    let targets = Tensor::from_slice(&[0_i64, 299, 3, 3, IGNORED, 1, 2], &[7], Device::CPU)?;
    let capped_loss = |logits: &Tensor| logits.scale(1.0 / CAP)?.tanh()?.scale(CAP)?.cross_entropy_sum(&targets);
    let outcome = |loss: Tensor| {
        loss.backward().unwrap();
        [values(&loss), leaves.iter().flat_map(take_gradient).collect()].concat()
    };

    let logits = hidden_states.linear(weight, Some(&bias))?;
    let expected_value = values(&capped_loss(&logits)?);
    let expected = outcome(capped_loss(&operator!("aten::index_add", logits, 1_i64, classes, changes)?[0])?);
    let offsets = LogitOffsets::new(classes, changes.clone());
    let options = HeadOptions { bias: Some(&bias), offsets: Some(&offsets), softcap: Some(CAP) };
    let loss = || head_cross_entropy(hidden_states, weight, &targets, &options);
    assert_close(&outcome(loss()?), &expected, "the kernel");
    assert_close(&outcome(without_kernels(loss)?), &expected, "the plain definition");
    assert_close(&values(&with_grad(false, loss)?), &expected[..1], "the value with offsets");

    let options = HeadOptions { offsets: None, ..options };
    let value = with_grad(false, || head_cross_entropy(hidden_states, weight, &targets, &options))?;
    assert_close(&values(&value), &expected_value, "the value alone");
    Ok(())
}
