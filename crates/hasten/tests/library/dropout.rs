//! Dropout's masks: what they depend on, and what they do not.

use hasten::internal::without_kernels;
use hasten::{DType, Device, Init, Loader, Loss, Parameter, Pass, Result, Run, Sgd};

use super::*;

/// An example is its length, and these are one batch.
const LENGTHS: [usize; 5] = [3, 1, 7, 7, 2];
const WIDTH: usize = 33;

fn start(seed: u64, loader: Loader<Vec<usize>>) -> (Parameter, Run<Vec<usize>>) {
    let mut settings = settings();
    settings.seed = seed;
    let accelerator = Accelerator::new(settings).unwrap();
    let builder = accelerator.builder();
    let weight = builder.parameter("weight", &[], Init::Constant(0.0)).unwrap();
    (weight, accelerator.prepare(builder.parameters(), Sgd::new(0.1), loader.shuffle(false)).unwrap())
}

fn factors(pass: &Pass, shape: &[usize], rate: f64) -> Result<Vec<f32>> {
    pass.dropout(&Tensor::full(shape, 1.0, DType::F32, Device::CPU)?, rate)?.to_vec()
}

/// Each example's factors at three sites: on packed tokens, on one row, and on tokens padded to the longest example.
fn masks_of(pass: &Pass, lengths: &[usize]) -> Result<Vec<Vec<f32>>> {
    let longest = *lengths.iter().max().unwrap();
    let mut packed = factors(&pass.packed(lengths), &[lengths.iter().sum(), WIDTH], 0.5)?;
    let pooled = factors(pass, &[lengths.len(), WIDTH], 0.5)?;
    let padded = factors(pass, &[lengths.len(), longest, WIDTH], 0.5)?;
    let mut masks = Vec::new();
    for (example, length) in lengths.iter().enumerate() {
        let mut mask: Vec<_> = packed.drain(..length * WIDTH).collect();
        mask.extend(&pooled[example * WIDTH..][..WIDTH]);
        mask.extend(&padded[example * longest * WIDTH..][..length * WIDTH]);
        masks.push(mask);
    }
    Ok(masks)
}

/// Memory runs out at the end of any micro-batch of more than `most` examples.
fn masks_of_a_step(micro_batch_size: usize, most: usize) -> Vec<Vec<f32>> {
    let (weight, mut run) = start(1, Loader::new(LENGTHS.to_vec(), 5).micro_batch_size(micro_batch_size));
    let batch = run.next_batch().unwrap().unwrap();
    let mut masks = Vec::new();
    let loss = |pass: &Pass, lengths: &[usize]| {
        masks.extend(masks_of(pass, lengths)?);
        if lengths.len() > most {
            masks.clear();
            Tensor::empty(&[1 << 60], DType::U8, Device::CPU)?;
        }
        Ok(Loss::new(weight.tensor().square()?, 1))
    };
    assert_eq!(run.step(&batch, loss).unwrap().retries > 0, micro_batch_size > most);
    masks
}

#[test]
fn an_example_has_the_same_masks_in_any_micro_batch_and_after_a_retry() {
    let whole = masks_of_a_step(5, 5);
    assert_ne!(whole[2], whole[3]);
    for (micro_batch_size, most) in [(1, 5), (2, 5), (4, 5), (5, 2)] {
        assert_eq!(masks_of_a_step(micro_batch_size, most), whole);
    }
    assert_eq!(without_kernels(|| masks_of_a_step(3, 5)), whole);
}

#[test]
fn a_loop_of_ones_own_has_the_masks_of_a_step() {
    let (weight, mut run) = start(1, Loader::new(LENGTHS.to_vec(), 5));
    let mut masks = Vec::new();
    for lengths in run.next_batch().unwrap().unwrap().chunks(2) {
        let loss = |pass: &Pass| {
            masks.extend(masks_of(pass, lengths)?);
            Ok(Loss::new(weight.tensor().square()?, 1))
        };
        run.backward(loss).unwrap();
    }
    assert_eq!(masks, masks_of_a_step(5, 5));
}

#[test]
fn masks_have_their_rate_and_are_unrelated_across_seeds_steps_examples_sites_and_places() {
    const SIDE: usize = 1000;
    const RATE: f64 = 0.25;
    // For each of two steps, each of two examples and each of two sites.
    let masks = |seed: u64, is_packed: bool| {
        let (weight, mut run) = start(seed, Loader::new(vec![SIDE; 2], 2).max_steps(2).micro_batch_size(1));
        let mut masks = Vec::new();
        while let Some(batch) = run.next_batch().unwrap() {
            let loss = |pass: &Pass, lengths: &[usize]| {
                let pass = if is_packed { pass.packed(lengths) } else { pass.clone() };
                masks.push(factors(&pass, &[SIDE, SIDE], RATE)?);
                masks.push(factors(&pass, &[SIDE, SIDE], RATE)?);
                Ok(Loss::new(weight.tensor().square()?, 1))
            };
            run.step(&batch, loss).unwrap();
        }
        masks
    };
    let share_dropped_in_both = |first: &[f32], second: &[f32]| {
        let both = first.iter().zip(second).filter(|(first, second)| **first == 0.0 && **second == 0.0);
        both.count() as f64 / second.len() as f64
    };
    for is_packed in [true, false] {
        let (own, of_other_seed) = (masks(1, is_packed), masks(2, is_packed));
        let mask = &own[0];
        assert!((share_dropped_in_both(mask, mask) - RATE).abs() < 2e-3);
        for (what, other) in [
            ("seed", &of_other_seed[0][..]),
            ("site", &own[1]),
            ("example", &own[2]),
            ("step", &own[4]),
            ("position", &mask[SIDE..]),
            ("feature", &mask[1..]),
            ("vector", &mask[16..]),
        ] {
            let share = share_dropped_in_both(mask, other);
            assert!((share - RATE * RATE).abs() < 1e-3, "{share} is dropped in the next {what} too");
        }

        // Rows and columns vary as much as they would with independent draws.
        let mut by_row = vec![0.0; SIDE];
        let mut by_column = vec![0.0; SIDE];
        for (at, _) in mask.iter().enumerate().filter(|(_, factor)| **factor == 0.0) {
            by_row[at / SIDE] += 1.0;
            by_column[at % SIDE] += 1.0;
        }
        let mean = SIDE as f64 * RATE;
        for counts in [by_row, by_column] {
            let variance = counts.iter().map(|count: &f64| (count - mean).powi(2)).sum::<f64>() / SIDE as f64;
            assert!((variance / (mean * (1.0 - RATE)) - 1.0).abs() < 0.2, "{variance}");
        }
    }
}

#[test]
fn any_shape_is_taken_but_not_other_tokens_than_the_pass_was_told_of() {
    let (weight, mut run) = start(1, Loader::new(vec![1], 1));
    let loss = |pass: &Pass, _: &[usize]| {
        for (shape, count) in [(&[][..], 1), (&[0], 0), (&[0, 3], 0), (&[3, 0], 0), (&[2, 3, 4, 5], 120)] {
            let factors = factors(pass, shape, 0.5)?;
            assert!(factors.len() == count && factors.iter().all(|factor| [0.0, 2.0].contains(factor)), "{shape:?}");
        }
        let error = factors(&pass.packed(&[2, 3]), &[6, 4], 0.5).unwrap_err();
        assert!(error.to_string().contains("got 6 tokens, but the examples' lengths add up to 5"), "{error}");
        Ok(Loss::new(weight.tensor().square()?, 1))
    };
    run.step(&[1], loss).unwrap();
}
