//! Softmax cross-entropy and its gradient, while a row is in the cache.

use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{MatrixMut, Threads};

/// One running sum over a whole vocabulary would lose digits.
const LOGITS_PER_SUM: usize = 1024;

/// The loss of each row of logits with its class. A row with no class has none.
///
/// A logit first gets any `bias`, and then becomes `softcap tanh(logit / softcap)` if there is a soft cap.
///
/// The logits are overwritten. With a `gradient_scale` they become their gradient times that scale.
pub fn cross_entropy(
    threads: Threads,
    mut logits: MatrixMut,
    bias: Option<&[f32]>,
    softcap: Option<f32>,
    classes: &[Option<usize>],
    gradient_scale: Option<f32>,
) -> Vec<f32> {
    let [rows, columns] = logits.shape();
    assert!(classes.len() == rows && bias.is_none_or(|bias| bias.len() == columns));
    let mut losses = vec![0.0; rows];
    let tasks = classes.iter().zip(&mut losses).map(|(class, loss)| (logits.take_rows(1), *class, loss));
    threads.for_cycles(rows * columns).for_each(tasks, |(mut row, class, loss), scratch: &mut Vec<f32>| {
        let Some(class) = class else {
            let zeros = aligned_scratch(scratch, columns);
            zeros.fill(0.0);
            return row.set_row(0, zeros);
        };
        let values = row.resume_row(0, scratch);
        for (value, term) in values.iter_mut().zip(bias.unwrap_or_default()) {
            *value += term;
        }
        *loss = match softcap {
            Some(cap) => with_simd!(|simd| capped_row_loss(simd, values, cap, class, gradient_scale)),
            None => with_simd!(|simd| row_loss(simd, values, class, gradient_scale)),
        };
        row.finish_row(0, scratch);
    });
    losses
}

#[inline(always)]
fn row_loss<S: Isa>(simd: S, values: &mut [f32], class: usize, gradient_scale: Option<f32>) -> f32 {
    let target_logit = values[class];
    let max_logit = Lanes::max_of(simd, values, f32::MIN);
    let mut sum_exp = 0.0;
    for chunk in values.chunks_mut(LOGITS_PER_SUM) {
        let mut sum = Lanes::splat(simd, 0.0);
        for at in vector_starts(simd, chunk.len()) {
            let exps = (Lanes::load_or(simd, chunk, at, f32::NEG_INFINITY) - max_logit).exp();
            exps.store(chunk, at);
            sum = sum + exps;
        }
        sum_exp += f64::from(sum.sum());
    }
    if let Some(scale) = gradient_scale {
        let factor = (f64::from(scale) / sum_exp) as f32;
        for at in vector_starts(simd, values.len()) {
            (Lanes::load(simd, values, at) * factor).store(values, at);
        }
        values[class] -= scale;
    }
    sum_exp.ln() as f32 + (max_logit - target_logit)
}

/// The gradient needs the capped logits as well as their exponentials, so this computes the exponentials twice.
#[inline(always)]
fn capped_row_loss<S: Isa>(simd: S, values: &mut [f32], cap: f32, class: usize, gradient_scale: Option<f32>) -> f32 {
    for at in vector_starts(simd, values.len()) {
        Lanes::load(simd, values, at).softcap(cap).store(values, at);
    }
    let target_logit = values[class];
    let max_logit = Lanes::max_of(simd, values, f32::MIN);
    let mut sum_exp = 0.0;
    for chunk in values.chunks(LOGITS_PER_SUM) {
        let mut sum = Lanes::splat(simd, 0.0);
        for at in vector_starts(simd, chunk.len()) {
            sum = sum + (Lanes::load_or(simd, chunk, at, f32::NEG_INFINITY) - max_logit).exp();
        }
        sum_exp += f64::from(sum.sum());
    }
    if let Some(scale) = gradient_scale {
        let factor = (f64::from(scale) / sum_exp) as f32;
        for at in vector_starts(simd, values.len()) {
            let logits = Lanes::load(simd, values, at);
            ((logits - max_logit).exp() * factor * logits.softcap_slope(cap)).store(values, at);
        }
        values[class] -= scale * (1.0 - (target_logit / cap).powi(2));
    }
    sum_exp.ln() as f32 + (max_logit - target_logit)
}
