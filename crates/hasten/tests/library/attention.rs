//! Packed attention against its plain definition, one example at a time.

use hasten::internal::without_kernels;
use hasten::ops::{AttentionOptions, MaskType, Packing};
use hasten::{Device, Init, Loader, Loss, Result, Sgd};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HEADS: usize = 4;
const WIDTH: usize = 3;
const SCALE: f64 = 0.7;
const LONGEST: usize = 70;

fn plain(inputs: &[Tensor], lengths: &[Vec<usize>; 2], mask_type: MaskType, bias: Option<&Tensor>) -> Result<Tensor> {
    let examples = |tensor: &Tensor, lengths| {
        tensor.repeat_interleave(HEADS / tensor.shape()[1], 1)?.transpose(0, 1)?.split(lengths, 1)
    };
    let queries = examples(&inputs[0], &lengths[0])?;
    let (keys, values) = (examples(&inputs[1], &lengths[1])?, examples(&inputs[2], &lengths[1])?);
    let mut outputs = Vec::new();
    for (index, (&rows, &columns)) in lengths[0].iter().zip(&lengths[1]).enumerate() {
        let sees = |query: usize, key: usize| match mask_type {
            MaskType::Causal => key <= query,
            MaskType::SlidingWindow(window) => key <= query && query - key < window,
            _ => true,
        };
        let mask = (0..rows * columns).map(|at| if sees(at / columns, at % columns) { 0.0 } else { f32::NEG_INFINITY });
        let mask = Tensor::from_slice(&mask.collect::<Vec<_>>(), &[rows, columns], Device::CPU)?;
        let mut scores = queries[index].matmul(&keys[index].transpose(1, 2)?)?.scale(SCALE)?.add(&mask)?;
        if let Some(bias) = bias {
            scores = scores.add(&bias.narrow(1, 0, rows)?.narrow(2, 0, columns)?)?;
        }
        outputs.push(scores.softmax(2)?.matmul(&values[index])?.transpose(0, 1)?.flatten(1, 2)?);
    }
    Tensor::cat(&outputs, 0)
}

fn compare(
    lengths: &[Vec<usize>; 2],
    mask_type: MaskType,
    key_heads: usize,
    has_bias: bool,
    dropout: f64,
) -> Result<()> {
    let builder = accelerator().builder();
    let random = |name, shape: [usize; 3]| builder.parameter(name, &shape, Init::Normal(1.0)).unwrap().tensor();
    let [queries, keys] = lengths.each_ref().map(|lengths| lengths.iter().sum());
    let mut inputs = vec![
        random("queries", [queries, HEADS, WIDTH]),
        random("keys", [keys, key_heads, WIDTH]),
        random("values", [keys, key_heads, WIDTH]),
    ];
    let bias = has_bias.then(|| random("bias", [HEADS, LONGEST, LONGEST]));
    inputs.extend(bias.clone());
    let packing = match mask_type {
        MaskType::Bidirectional => Packing::across(&lengths[0], &lengths[1], Device::CPU)?,
        _ => Packing::new(&lengths[0], mask_type, Device::CPU)?,
    };

    let mut run = accelerator().prepare(builder.parameters(), Sgd::new(0.0), Loader::new(vec![()], 1))?;
    let expected = plain(&inputs, lengths, mask_type, bias.as_ref())?;
    expected.sin()?.sum()?.backward()?;
    let expected_gradients: Vec<_> = inputs.iter().map(take_gradient).collect();
    run.backward(|pass| {
        let terms = AttentionOptions::new(SCALE, dropout).with_bias(bias.clone());
        let output = packing.attend(pass, [&inputs[0], &inputs[1], &inputs[2]], &terms)?;
        assert_close(&values(&output), &values(&expected), "output");
        Ok(Loss::new(output.sin()?.sum()?, 1))
    })?;
    for (input, expected) in inputs.iter().zip(expected_gradients) {
        assert_close(&take_gradient(input), &expected, "gradient");
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_lengths_agree_with_the_plain_definition(
        lengths in prop::collection::vec((1..=LONGEST, 1..=LONGEST), 1..7),
        mask_type in prop_oneof![Just(MaskType::Bidirectional), Just(MaskType::Causal), (1..LONGEST).prop_map(MaskType::SlidingWindow)],
        key_heads in prop::sample::select(&[1, 2, HEADS][..]),
        has_bias: bool,
        // A rate that drops nothing still takes the route with dropout.
        dropout in prop::sample::select(&[0.0, 1e-12][..]),
    ) {
        let (queries, keys): (Vec<_>, Vec<_>) = lengths.into_iter().unzip();
        let keys = if mask_type == MaskType::Bidirectional { keys } else { queries.clone() };
        let lengths = [queries, keys];
        compare(&lengths, mask_type, key_heads, has_bias, dropout).unwrap();
        without_kernels(|| compare(&lengths, mask_type, key_heads, has_bias, dropout)).unwrap();
    }
}

#[test]
fn lengths_that_do_not_describe_the_tokens_are_a_bug_of_the_caller() {
    assert!(Packing::new(&[3, 0], MaskType::Causal, Device::CPU).is_err());
    assert!(Packing::across(&[3, 2], &[3], Device::CPU).is_err());
    let tokens = Tensor::full(&[4, HEADS, WIDTH], 1.0, hasten::DType::F32, Device::CPU).unwrap();
    let packing = Packing::new(&[3, 2], MaskType::Causal, Device::CPU).unwrap();
    let error = accelerator().evaluate(|pass| packing.attend(pass, [&tokens; 3], &AttentionOptions::new(1.0, 0.0)));
    assert!(matches!(error, Err(hasten::Error::Bug(message)) if message.contains("4 tokens")));
}
