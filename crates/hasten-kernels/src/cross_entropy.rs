//! Softmax cross-entropy and its gradient, while a row is in the cache.

use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{MatrixMut, Threads};

/// The summed loss of rows of logits, plus any `bias`, with their classes. A row with no class counts for nothing.
///
/// The logits are overwritten. With a `gradient_scale` they become their gradient times that scale.
pub fn cross_entropy(
    threads: Threads,
    mut logits: MatrixMut,
    bias: Option<&[f32]>,
    classes: &[Option<usize>],
    gradient_scale: Option<f32>,
) -> f64 {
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
        *loss = with_simd!(|simd| row_loss(simd, values, class, gradient_scale));
        row.finish_row(0, scratch);
    });
    losses.iter().map(|loss| f64::from(*loss)).sum()
}

#[inline(always)]
fn row_loss<S: Isa>(simd: S, values: &mut [f32], class: usize, gradient_scale: Option<f32>) -> f32 {
    /// One running sum over a whole vocabulary would lose digits.
    const CHUNK: usize = 1024;
    let target_logit = values[class];
    let max_logit = Lanes::max_of(simd, values, f32::MIN);
    let mut sum_exp = 0.0;
    for chunk in values.chunks_mut(CHUNK) {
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
