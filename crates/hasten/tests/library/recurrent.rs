//! The causal convolution and the gated delta rule, against formulas that take one sequence or token at a time.

use hasten::internal::without_kernels;
use hasten::ops::{Activation, GatedDelta, causal_conv1d, gated_delta_rule};
use hasten::torch::{Generator, operator, with_autocast};
use hasten::{DType, Device, Result};

use super::*;

const K_HEADS: usize = 2;
const V_HEADS: usize = 4;
const K_DIM: usize = 5;
const V_DIM: usize = 3;

fn random(shape: &[usize], seed: u64) -> Tensor {
    let tensor = Tensor::empty(shape, DType::F32, Device::CPU).unwrap();
    tensor.normal_(0.0, 1.0, &Generator::new(Device::CPU, seed).unwrap()).unwrap();
    tensor
}

fn leaf(tensor: Tensor) -> Tensor {
    tensor.set_requires_grad(true).unwrap();
    tensor
}

/// Adds rows that must not be read.
fn with_nan_rows(tensor: &Tensor, count: usize) -> Tensor {
    with_rows(tensor, count, f64::NAN)
}

fn with_rows(tensor: &Tensor, count: usize, value: f64) -> Tensor {
    let mut shape = tensor.shape();
    shape[0] = count;
    Tensor::cat(&[tensor.clone(), Tensor::full(&shape, value, DType::F32, Device::CPU).unwrap()], 0).unwrap()
}

/// The output, and each leaf's gradient under a random one for the output.
fn outcome(leaves: &[Tensor], output: &Tensor) -> Vec<f32> {
    output.mul(&random(&output.shape(), 99)).unwrap().sum().unwrap().backward().unwrap();
    [values(output), leaves.iter().flat_map(take_gradient).collect()].concat()
}

#[test]
fn the_convolution_is_pytorchs_on_each_sequence() -> Result<()> {
    const CHANNELS: usize = 6;
    let seq_lens = [9, 1, 2, 20];
    for (kernel_size, has_bias, activation, padding) in [
        (4, false, Some(Activation::Silu), 0),
        (3, true, None, 0),
        (1, true, None, 2),
        (4, true, Some(Activation::Silu), 5),
    ] {
        let mut leaves = vec![leaf(random(&[32, CHANNELS], 1)), leaf(random(&[CHANNELS, kernel_size], 2))];
        leaves.extend(has_bias.then(|| leaf(random(&[CHANNELS], 3))));
        let mut outputs = Vec::new();
        for sequence in leaves[0].split(&seq_lens, 0)? {
            let signal = sequence.transpose(0, 1)?;
            let filters = leaves[1].unsqueeze(1)?;
            let full = operator!(
                "aten::conv1d",
                signal,
                filters,
                leaves.get(2),
                [1_i64],
                [kernel_size - 1],
                [1_i64],
                CHANNELS
            )?;
            let output = full[0].narrow(1, 0, sequence.shape()[0])?.transpose(0, 1)?;
            outputs.push(if activation.is_some() { output.silu()? } else { output });
        }
        let expected = outcome(&leaves, &with_rows(&Tensor::cat(&outputs, 0)?, padding, 0.0));
        let run = || {
            let input = with_nan_rows(&leaves[0], padding);
            outcome(&leaves, &causal_conv1d(&input, &leaves[1], leaves.get(2), &seq_lens, activation).unwrap())
        };
        assert_close(&run(), &expected, "the kernel");
        assert_close(&without_kernels(run), &expected, "the plain definition");
    }
    Ok(())
}

/// The query, the key, the value, the decay's logarithm and beta.
fn delta_inputs(tokens: usize) -> Result<[Tensor; 5]> {
    Ok([
        random(&[tokens, K_HEADS, K_DIM], 1),
        random(&[tokens, K_HEADS, K_DIM], 2),
        random(&[tokens, V_HEADS, V_DIM], 3),
        random(&[tokens, V_HEADS], 4).exp()?.scale(-0.03)?,
        random(&[tokens, V_HEADS], 5).sigmoid()?,
    ]
    .map(leaf))
}

fn as_inputs([query, key, value, log_decay, beta]: &[Tensor; 5]) -> GatedDelta<'_> {
    GatedDelta { query, key, value, log_decay, beta }
}

/// The paper's recurrence. Gives the output and the final states.
fn token_by_token(inputs: &GatedDelta, seq_lens: &[usize], initial_state: &Tensor) -> Result<(Tensor, Tensor)> {
    let unit = |heads: &Tensor| {
        let lengths = heads.square()?.sum_over(&[2], true)?.add_scalar(1e-6)?.sqrt()?;
        heads.div(&lengths)?.repeat_interleave(V_HEADS / K_HEADS, 1)?.unsqueeze(3)
    };
    let queries = unit(inputs.query)?.scale((K_DIM as f64).powf(-0.5))?;
    let keys = unit(inputs.key)?;
    let values = inputs.value.unsqueeze(2)?;
    let decays = inputs.log_decay.exp()?.unsqueeze(2)?.unsqueeze(3)?;
    let betas = inputs.beta.unsqueeze(2)?.unsqueeze(3)?;
    let mut outputs = Vec::new();
    let mut final_states = Vec::new();
    for (sequence, &length) in seq_lens.iter().enumerate() {
        let mut state = initial_state.narrow(0, sequence, 1)?;
        for _ in 0..length {
            let [query, key, value, decay, beta] =
                [&queries, &keys, &values, &decays, &betas].map(|all| all.narrow(0, outputs.len(), 1).unwrap());
            state = state.mul(&decay)?;
            let recalled = state.mul(&key)?.sum_over(&[2], true)?;
            state = state.add(&key.mul(&value.sub(&recalled)?.mul(&beta)?)?)?;
            outputs.push(state.mul(&query)?.sum_over(&[2], false)?);
        }
        final_states.push(state);
    }
    Ok((Tensor::cat(&outputs, 0)?, Tensor::cat(&final_states, 0)?))
}

#[test]
fn the_gated_delta_rule_follows_its_recurrence() -> Result<()> {
    for (seq_lens, padding) in [(&[3, 130, 64, 1, 65][..], 0), (&[2], 0), (&[7, 20], 3), (&[1, 1, 1], 0), (&[1, 1], 2)]
    {
        for has_states in [false, true] {
            let leaves = delta_inputs(seq_lens.iter().sum())?;
            let state = random(&[seq_lens.len(), V_HEADS, K_DIM, V_DIM], 6).scale(f64::from(u8::from(has_states)))?;
            let (output, final_state) = token_by_token(&as_inputs(&leaves), seq_lens, &state)?;
            let expected = outcome(&leaves, &with_rows(&output, padding, 0.0));
            let check = |what: &str| {
                let padded = leaves.each_ref().map(|leaf| with_nan_rows(leaf, padding));
                let rule = || gated_delta_rule(&as_inputs(&padded), seq_lens, has_states.then_some(&state), has_states);
                let (output, found_state) = with_autocast(Device::CPU, Some(DType::BF16), rule).unwrap();
                assert_close(&outcome(&leaves, &output), &expected, what);
                assert_eq!(found_state.is_some(), has_states);
                if let Some(found_state) = found_state {
                    assert_close(&values(&found_state), &values(&final_state), what);
                }
            };
            check("the kernel");
            without_kernels(|| check("the plain definition"));
        }
    }
    Ok(())
}

#[test]
fn lengths_or_states_that_do_not_fit_the_tokens_are_a_bug_of_the_caller() -> Result<()> {
    let leaves = delta_inputs(4)?;
    let rule =
        |seq_lens: &[usize], state: Option<&Tensor>| gated_delta_rule(&as_inputs(&leaves), seq_lens, state, false);
    assert!(rule(&[3, 2], None).is_err() && rule(&[4, 0], None).is_err());
    assert!(rule(&[2, 2], Some(&random(&[1, V_HEADS, K_DIM, V_DIM], 1))).is_err());
    assert!(causal_conv1d(&random(&[4, 2], 1), &random(&[2, 3], 2), None, &[3, 2], None).is_err());
    assert!(causal_conv1d(&random(&[4, 2], 1), &random(&[3, 2], 2), None, &[4], None).is_err());
    Ok(())
}
