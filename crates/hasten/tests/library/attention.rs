//! Packed attention against its plain definition, one example at a time.

use hasten::internal::without_kernels;
use hasten::ops::{AttentionOptions, MaskType, Packing, Rotation};
use hasten::{Device, Init, Loader, Loss, Result, Sgd};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HEADS: usize = 4;
const WIDTH: usize = 3;
const SCALE: f64 = 0.7;
const LONGEST: usize = 70;

fn plain(
    inputs: &[Tensor],
    lengths: &[Vec<usize>; 2],
    mask_type: MaskType,
    options: &AttentionOptions,
) -> Result<Tensor> {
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
            MaskType::BidirectionalWindow(reach) => query.abs_diff(key) <= reach,
            _ => true,
        };
        let mask = (0..rows * columns).map(|at| if sees(at / columns, at % columns) { 0.0 } else { f32::NEG_INFINITY });
        let mask = Tensor::from_slice(&mask.collect::<Vec<_>>(), &[rows, columns], Device::CPU)?;
        let mut scores = queries[index].matmul(&keys[index].transpose(1, 2)?)?.scale(SCALE)?;
        if let Some(cap) = options.softcap {
            scores = scores.scale(1.0 / cap)?.tanh()?.scale(cap)?;
        }
        scores = scores.add(&mask)?;
        if let Some(bias) = &options.bias {
            scores = scores.add(&bias.narrow(1, 0, rows)?.narrow(2, 0, columns)?)?;
        }
        let mut denominators = scores.exp()?.sum_over(&[2], true)?;
        if let Some(sinks) = &options.sinks {
            denominators = denominators.add(&sinks.exp()?.reshape(&[HEADS, 1, 1])?)?;
        }
        outputs.push(scores.exp()?.div(&denominators)?.matmul(&values[index])?.transpose(0, 1)?.flatten(1, 2)?);
    }
    Tensor::cat(&outputs, 0)
}

#[derive(Clone, Copy)]
struct Terms {
    has_bias: bool,
    has_sinks: bool,
    softcap: Option<f64>,
    dropout: f64,
}

fn compare(lengths: &[Vec<usize>; 2], mask_type: MaskType, key_heads: usize, terms: Terms) -> Result<()> {
    let Terms { has_bias, has_sinks, softcap, dropout } = terms;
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
    let sinks = has_sinks.then(|| builder.parameter("sinks", &[HEADS], Init::Normal(1.0)).unwrap().tensor());
    inputs.extend(sinks.clone());
    let options = AttentionOptions::new(SCALE, dropout).with_bias(bias).with_softcap(softcap).with_sinks(sinks);
    let packing = match mask_type {
        MaskType::Bidirectional => Packing::across(&lengths[0], &lengths[1], Device::CPU)?,
        _ => Packing::new(&lengths[0], mask_type, Device::CPU)?,
    };

    let mut run = accelerator().prepare(builder.parameters(), Sgd::new(0.0), Loader::new(vec![()], 1))?;
    let expected = plain(&inputs, lengths, mask_type, &options)?;
    expected.sin()?.sum()?.backward()?;
    let expected_gradients: Vec<_> = inputs.iter().map(take_gradient).collect();
    run.backward(|pass| {
        let output = packing.attend(pass, [&inputs[0], &inputs[1], &inputs[2]], &options)?;
        assert_close(&values(&output), &values(&expected), "output");
        Ok(Loss::new(output.sin()?.sum()?, 1))
    })?;
    for (input, expected) in inputs.iter().zip(expected_gradients) {
        assert_close(&take_gradient(input), &expected, "gradient");
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_lengths_agree_with_the_plain_definition(
        lengths in prop::collection::vec((1..=LONGEST, 1..=LONGEST), 1..7),
        mask_type in prop_oneof![
            Just(MaskType::Bidirectional),
            Just(MaskType::Causal),
            (1..LONGEST).prop_map(MaskType::SlidingWindow),
            (0..LONGEST).prop_map(MaskType::BidirectionalWindow),
        ],
        key_heads in prop::sample::select(&[1, 2, HEADS][..]),
        has_bias: bool,
        has_sinks in prop::bool::weighted(0.3),
        softcap in prop::option::weighted(0.3, 0.5..5.0),
        // A rate that drops nothing still takes the route with dropout.
        dropout in prop::sample::select(&[0.0, 1e-12][..]),
    ) {
        let (queries, keys): (Vec<_>, Vec<_>) = lengths.into_iter().unzip();
        let keys = if mask_type == MaskType::Bidirectional { keys } else { queries.clone() };
        let lengths = [queries, keys];
        let terms = Terms { has_bias, has_sinks, softcap, dropout };
        compare(&lengths, mask_type, key_heads, terms).unwrap();
        without_kernels(|| compare(&lengths, mask_type, key_heads, terms)).unwrap();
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

#[test]
fn a_soft_cap_of_zero_and_sinks_of_another_shape_are_errors() {
    let tokens = Tensor::full(&[4, HEADS, WIDTH], 1.0, hasten::DType::F32, Device::CPU).unwrap();
    let packing = Packing::new(&[4], MaskType::Causal, Device::CPU).unwrap();
    let error = |options: AttentionOptions| {
        accelerator().evaluate(|pass| packing.attend(pass, [&tokens; 3], &options)).unwrap_err().to_string()
    };
    assert!(error(AttentionOptions::new(1.0, 0.0).with_softcap(Some(0.0))).contains("above 0"));
    assert!(error(AttentionOptions::new(1.0, 0.0).with_sinks(Some(tokens.clone()))).contains("a sink for each"));
}

#[test]
fn a_rotation_turns_the_first_features_of_a_wider_head() {
    let angles = Tensor::from_slice(&[0.3_f32, 1.1], &[1, 1, 2], Device::CPU).unwrap();
    let rotation = Rotation::new(&angles.cos().unwrap(), &angles.sin().unwrap()).unwrap();
    let head = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], &[1, 1, 7], Device::CPU).unwrap();
    let [(sin_a, cos_a), (sin_b, cos_b)] = [0.3_f32.sin_cos(), 1.1_f32.sin_cos()];
    let expected =
        [cos_a - 3.0 * sin_a, 2.0 * cos_b - 4.0 * sin_b, 3.0 * cos_a + sin_a, 4.0 * cos_b + 2.0 * sin_b, 5.0, 6.0, 7.0];
    assert_close(&values(&rotation.apply(&head).unwrap()), &expected, "the kernel");
    assert_close(&values(&without_kernels(|| rotation.apply(&head)).unwrap()), &expected, "the plain definition");
    assert!(rotation.apply(&head.narrow(2, 0, 3).unwrap()).is_err());
}
