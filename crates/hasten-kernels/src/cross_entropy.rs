//! Softmax cross-entropy and its gradient, while a row is in the cache.

use crate::matrix::room;
use crate::simd::{Isa, Lanes, steps, with_simd};
use crate::{MatrixMut, Threads};

/// The summed loss of rows of logits, plus any `bias`, with their classes. A row with no class counts for nothing.
///
/// The logits are spoilt. With a `gradient_scale` they become their gradient times that.
pub fn cross_entropy(
    threads: Threads,
    mut logits: MatrixMut,
    (bias, classes): (Option<&[f32]>, &[Option<usize>]),
    gradient_scale: Option<f32>,
) -> f64 {
    let [rows, columns] = logits.shape();
    assert!(classes.len() == rows && bias.is_none_or(|bias| bias.len() == columns));
    let mut losses = vec![0.0; rows];
    let tasks = classes.iter().zip(&mut losses).map(|(class, loss)| (logits.take_rows(1), *class, loss));
    threads.for_cycles(rows * columns).for_each(tasks, |(mut row, class, loss), scratch: &mut Vec<f32>| {
        let Some(class) = class else {
            let zeros = room(scratch, columns);
            zeros.fill(0.0);
            return row.set_row(0, zeros);
        };
        let values = row.resume_row(0, scratch);
        values.iter_mut().zip(bias.unwrap_or_default()).for_each(|(value, term)| *value += term);
        *loss = with_simd!(|simd| of_row(simd, values, class, gradient_scale));
        row.finish_row(0, scratch);
    });
    losses.iter().map(|loss| f64::from(*loss)).sum()
}

#[inline(always)]
fn of_row<S: Isa>(simd: S, values: &mut [f32], class: usize, gradient_scale: Option<f32>) -> f32 {
    /// One running sum over a whole vocabulary would lose digits.
    const STRETCH: usize = 1024;
    let (hit, highest) = (values[class], Lanes::highest(simd, values, f32::MIN));
    let mut total = 0.0;
    for stretch in values.chunks_mut(STRETCH) {
        let mut sum = Lanes::splat(simd, 0.0);
        for at in steps(simd, stretch.len()) {
            let odds = (Lanes::load_or(simd, stretch, at, f32::NEG_INFINITY) - highest).exp();
            odds.store(stretch, at);
            sum = sum + odds;
        }
        total += f64::from(sum.sum());
    }
    if let Some(scale) = gradient_scale {
        let factor = (f64::from(scale) / total) as f32;
        for at in steps(simd, values.len()) {
            (Lanes::load(simd, values, at) * factor).store(values, at);
        }
        values[class] -= scale;
    }
    total.ln() as f32 + (highest - hit)
}
