//! Rotary position embeddings (RoPE).

use crate::rows::{Row, for_rows};
use crate::simd::{Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// Rotates feature `i` of each head in a row with feature `i + pairs`. Both tables have `pairs` entries for each row.
///
/// A head's features after those pairs are copied. `direction` is 1, or -1 for the gradient.
pub fn rotate(
    threads: Threads,
    input: Matrix,
    head_dim: usize,
    [cos, sin]: [&[f32]; 2],
    direction: f32,
    output: MatrixMut,
) {
    let [rows, columns] = input.shape();
    let pairs = cos.len() / rows.max(1);
    assert!(cos.len() == rows * pairs && sin.len() == cos.len());
    assert!(2 * pairs <= head_dim && columns.is_multiple_of(head_dim));
    for_rows(threads, [input], [output], 0, |Row { index, inputs: [input], outputs: [output], .. }| {
        let [cos, sin] = [cos, sin].map(|table| &table[index * pairs..][..pairs]);
        with_simd!(|simd| for (head, rotated) in input.chunks_exact(head_dim).zip(output.chunks_exact_mut(head_dim)) {
            if head_dim > 2 * pairs {
                rotated[2 * pairs..].copy_from_slice(&head[2 * pairs..]);
            }
            let (firsts, seconds) = head[..2 * pairs].split_at(pairs);
            let (rotated_firsts, rotated_seconds) = rotated[..2 * pairs].split_at_mut(pairs);
            for at in vector_starts(simd, pairs) {
                let cos = Lanes::load(simd, cos, at);
                let sin = Lanes::load(simd, sin, at) * direction;
                let first = Lanes::load(simd, firsts, at);
                let second = Lanes::load(simd, seconds, at);
                (first * cos - second * sin).store(rotated_firsts, at);
                (second * cos + first * sin).store(rotated_seconds, at);
            }
        });
    });
}
