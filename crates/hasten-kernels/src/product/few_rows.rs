//! A few rows times the transpose of a matrix, as in decoding. Each stored weight is read once and never copied.

use std::cell::Cell;

use super::{Onto, Product};
use crate::format::{BLOCK, Codec, padded, with_codec};
use crate::matrix::room;
use crate::simd::{Isa, Lanes, prefetch, streams_need_hints, with_simd};
use crate::{Float, Matrix, MatrixMut};

/// The stored rows that stay in the cache while each group of input rows goes over them.
const STRETCH: usize = 64;
/// How many bytes ahead to ask the memory for the weights, which are read in one stream.
const AHEAD: usize = 4096;

thread_local! {
    static SCRATCH: Cell<[Vec<f32>; 2]> = const { Cell::new([Vec::new(), Vec::new()]) };
}

pub(super) fn suits(product: &Product) -> bool {
    let Product { left, right, .. } = product;
    let is_direct = right.is_transposed && right.lead() == 0 && right.rounding == Float::F32;
    is_direct && !left.is_transposed && left.shape()[0] <= Product::FEW_ROWS && left.shape()[1] >= BLOCK
}

pub(super) fn multiply(product: &Product, mut output: MatrixMut) {
    let [mut inputs_scratch, mut scratch] = SCRATCH.take();
    let ([rows, depth], columns) = (product.left.shape(), output.shape()[1]);
    let padded_depth = depth.next_multiple_of(BLOCK);
    let inputs = room(&mut inputs_scratch, rows * padded_depth);
    for (row, input) in inputs.chunks_exact_mut(padded_depth).enumerate() {
        input[..depth].copy_from_slice(product.left.row(row, &mut scratch));
        input[depth..].fill(0.0);
    }
    let (inputs, blocks) = (inputs.as_chunks::<BLOCK>().0, padded_depth / BLOCK);
    let mut sums = [[0.0; STRETCH]; 4];
    for first in (0..columns).step_by(STRETCH) {
        let mut stretch = output.take_columns(STRETCH);
        let weights = product.right.part(0..depth, first..first + stretch.shape()[1]);
        for (group, inputs) in inputs.chunks(4 * blocks).enumerate() {
            let count = inputs.len() / blocks;
            with_codec!(weights.format, |codec| match count {
                1 => with_simd!(|simd| dots::<_, _, 1, 4>(simd, codec, inputs, &weights, &mut sums)),
                2 => with_simd!(|simd| dots::<_, _, 2, 4>(simd, codec, inputs, &weights, &mut sums)),
                3 => with_simd!(|simd| dots::<_, _, 3, 2>(simd, codec, inputs, &weights, &mut sums)),
                _ => with_simd!(|simd| dots::<_, _, 4, 2>(simd, codec, inputs, &weights, &mut sums)),
            });
            for (row, sums) in (4 * group..).zip(&sums[..count]) {
                let values = stretch.resume_row(row, &mut scratch);
                match product.onto {
                    Onto::Nothing => values.fill(0.0),
                    Onto::Bias(bias) => values.copy_from_slice(&bias[first..first + values.len()]),
                    Onto::Output => {}
                }
                values.iter_mut().zip(sums).for_each(|(value, sum)| *value += product.scale * sum);
                stretch.finish_row(row, &mut scratch);
            }
        }
    }
    SCRATCH.set([inputs_scratch, scratch]);
}

/// Each input's sums go in `CHAINS` parts, so that one multiplication need not wait for the last.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "these loops are unrolled into registers")]
fn dots<S: Isa, C: Codec, const ROWS: usize, const CHAINS: usize>(
    simd: S,
    codec: C,
    inputs: &[[f32; BLOCK]],
    weights: &Matrix,
    results: &mut [[f32; STRETCH]; 4],
) {
    let (count, hints) = (inputs.len() / ROWS, streams_need_hints());
    for column in 0..weights.extent()[0] {
        let mut sums = [[Lanes::splat(simd, 0.0); CHAINS]; ROWS];
        let blocks = weights.stored_row(column).chunks_exact(C::BYTES);
        if !blocks.remainder().is_empty() {
            add_block(codec, &padded(blocks.remainder()), (&inputs[count - 1..], count), &mut sums);
        }
        for (index, block) in blocks.enumerate() {
            if hints {
                for line in 0..C::BYTES.div_ceil(64) {
                    prefetch(block.as_ptr().wrapping_add(AHEAD + 64 * line));
                }
            }
            add_block(codec, block, (&inputs[index..], count), &mut sums);
        }
        for row in 0..ROWS {
            let mut total = sums[row][0];
            for chain in 1..CHAINS {
                total = total + sums[row][chain];
            }
            results[row][column] = total.sum();
        }
    }
}

#[inline(always)]
fn add_block<S: Isa, const ROWS: usize, const CHAINS: usize>(
    codec: impl Codec,
    block: &[u8],
    (inputs, stride): (&[[f32; BLOCK]], usize),
    sums: &mut [[Lanes<S>; CHAINS]; ROWS],
) {
    let simd = sums[0][0].0;
    for vector in 0..BLOCK / S::F32_LANES {
        let (at, chain) = (vector * S::F32_LANES, vector % CHAINS);
        let weights = codec.decode(simd, block, at);
        for (row, sums) in sums.iter_mut().enumerate() {
            sums[chain] = weights.mul_add(Lanes::load(simd, &inputs[row * stride], at), sums[chain]);
        }
    }
}
