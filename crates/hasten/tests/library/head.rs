//! The head's losses and log-probabilities with all its options, against the whole logits.

use hasten::internal::without_kernels;
use hasten::ops::{Distillation, HeadOptions, IGNORED, LogitOffsets, head_cross_entropy, head_log_probs};
use hasten::torch::{operator, with_grad};
use hasten::{Device, Init, Result};

use super::*;

const CAP: f64 = 2.0;

#[test]
fn the_soft_cap_comes_after_the_bias_and_the_offsets() -> Result<()> {
    let head = Head::new()?;
    let [hidden_states, weight, _] = &head.leaves;
    let expected = head.outcome(&head.logits()?.cross_entropy_sum(&head.targets)?)?;
    let loss = || head.fused(head_cross_entropy);
    assert_close(&head.outcome(&loss()?)?, &expected, "the kernel");
    assert_close(&head.outcome(&without_kernels(loss)?)?, &expected, "the plain definition");
    assert_close(&values(&with_grad(false, loss)?), &expected[..1], "the value with offsets");

    let without_offsets = capped(&hidden_states.linear(weight, Some(&head.bias))?)?.cross_entropy_sum(&head.targets)?;
    let options = HeadOptions { bias: Some(&head.bias), offsets: None, softcap: Some(CAP) };
    let value = with_grad(false, || head_cross_entropy(hidden_states, weight, &head.targets, &options))?;
    assert_close(&values(&value), &values(&without_offsets), "the value alone");
    Ok(())
}

fn capped(logits: &Tensor) -> Result<Tensor> {
    logits.scale(1.0 / CAP)?.tanh()?.scale(CAP)
}

/// The leaves of a head of 300 classes with a bias, two trained rows and a soft cap.
struct Head {
    leaves: [Tensor; 3],
    bias: Tensor,
    classes: Tensor,
    targets: Tensor,
}

impl Head {
    fn new() -> Result<Self> {
        let leaves = [random("hidden", &[7, 5]), random("weight", &[300, 5]), random("changes", &[7, 2])];
        let classes = Tensor::from_slice(&[299_i64, 3], &[2], Device::CPU)?;
        let targets = Tensor::from_slice(&[0_i64, 299, 3, 3, 5, 1, IGNORED], &[7], Device::CPU)?;
        Ok(Self { leaves, bias: random("bias", &[300]).detach()?, classes, targets })
    }

    fn logits(&self) -> Result<Tensor> {
        let [hidden_states, weight, changes] = &self.leaves;
        let logits = hidden_states.linear(weight, Some(&self.bias))?;
        capped(&operator!("aten::index_add", logits, 1_i64, self.classes, changes)?[0])
    }

    fn fused<T>(&self, operation: impl Fn(&Tensor, &Tensor, &Tensor, &HeadOptions) -> Result<T>) -> Result<T> {
        let [hidden_states, weight, changes] = &self.leaves;
        let offsets = LogitOffsets::new(self.classes.clone(), changes.clone());
        let options = HeadOptions { bias: Some(&self.bias), offsets: Some(&offsets), softcap: Some(CAP) };
        operation(hidden_states, weight, &self.targets, &options)
    }

    /// The values, and then the gradients of a sum in which each has a weight of its own.
    fn outcome(&self, outputs: &Tensor) -> Result<Vec<f32>> {
        outputs.mul(&random("upstream", &outputs.shape()).detach()?)?.sum()?.backward()?;
        Ok([values(outputs), self.leaves.iter().flat_map(take_gradient).collect()].concat())
    }
}

fn random(name: &str, shape: &[usize]) -> Tensor {
    accelerator().builder().parameter(name, shape, Init::Normal(1.0)).unwrap().tensor()
}

#[test]
fn each_tokens_log_probability_takes_a_weight_of_its_own_in_backward() -> Result<()> {
    let head = Head::new()?;
    let losses = operator!("aten::cross_entropy_loss", head.logits()?, head.targets, (), 0_i64)?.remove(0);
    let expected = head.outcome(&losses.scale(-1.0)?)?;
    let found = || head.outcome(&head.fused(head_log_probs)?);
    assert_close(&found()?, &expected, "the kernel");
    assert_close(&without_kernels(found)?, &expected, "the plain definition");
    assert_close(&values(&with_grad(false, || head.fused(head_log_probs))?), &expected[..7], "the values alone");
    Ok(())
}

#[test]
fn distillation_in_chunks_has_autograds_gradients_whatever_the_teachers_padding() -> Result<()> {
    let head = Head::new()?;
    for (teacher_classes, temperature, kd_ratio) in [(300, 1.0, 1.0), (290, 1.0, 0.4), (320, 2.5, 0.7)] {
        let teacher = random("teacher", &[7, teacher_classes]).detach()?;
        let distillation = Distillation { temperature, kd_ratio };
        let counted = |tensor: &Tensor| tensor.narrow(0, 0, 6);
        let whole = distillation.of_logits(&counted(&head.logits()?)?, counted(&teacher)?, &counted(&head.targets)?)?;
        let chunked = head.fused(|hidden_states, weight, targets, options| {
            distillation.of_head(hidden_states, weight, targets, options, |start, rows| teacher.narrow(0, start, rows))
        })?;
        assert_close(&head.outcome(&chunked.loss)?, &head.outcome(&whole.loss)?, "the loss and its gradients");
        assert_close(&values(&chunked.divergence), &values(&whole.divergence), "the divergence");
    }
    Ok(())
}
