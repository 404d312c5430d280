//! A few rows times the transpose of a matrix: the GEMV of decoding. Each stored weight is read once and never copied.

use std::cell::Cell;

use super::{Addend, Matmul};
use crate::format::{BLOCK, Codec, padded, with_codec};
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, prefetch, streams_need_prefetch, with_simd};
use crate::{Float, Matrix, MatrixMut};

/// The stored rows that stay in the cache while each group of input rows goes over them.
const CACHED_ROWS: usize = 64;
/// How many bytes ahead to prefetch the weights, which are read in one stream.
const PREFETCH_BYTES: usize = 4096;

thread_local! {
    static SCRATCH: Cell<[Vec<f32>; 2]> = const { Cell::new([Vec::new(), Vec::new()]) };
}

pub(super) fn suits(matmul: &Matmul) -> bool {
    let Matmul { left, right, .. } = matmul;
    let is_direct = right.is_transposed && right.leading_columns() == 0 && right.rounding == Float::F32;
    is_direct && !left.is_transposed && left.shape()[0] <= Matmul::FEW_ROWS && left.shape()[1] >= BLOCK
}

pub(super) fn multiply(matmul: &Matmul, mut output: MatrixMut) {
    let [mut inputs_scratch, mut scratch] = SCRATCH.take();
    let [rows, depth] = matmul.left.shape();
    let columns = output.shape()[1];
    let padded_depth = depth.next_multiple_of(BLOCK);
    let inputs = aligned_scratch(&mut inputs_scratch, rows * padded_depth);
    for (row, input) in inputs.chunks_exact_mut(padded_depth).enumerate() {
        input[..depth].copy_from_slice(matmul.left.row(row, &mut scratch));
        input[depth..].fill(0.0);
    }
    let inputs = inputs.as_chunks::<BLOCK>().0;
    let blocks = padded_depth / BLOCK;
    let mut sums = [[0.0; CACHED_ROWS]; 4];
    for first in (0..columns).step_by(CACHED_ROWS) {
        let mut panel = output.take_columns(CACHED_ROWS);
        let weights = matmul.right.part(0..depth, first..first + panel.shape()[1]);
        for (group, inputs) in inputs.chunks(4 * blocks).enumerate() {
            let count = inputs.len() / blocks;
            with_codec!(weights.format, |codec| match count {
                1 => with_simd!(|simd| dot_products::<_, _, 1, 4>(simd, codec, inputs, &weights, &mut sums)),
                2 => with_simd!(|simd| dot_products::<_, _, 2, 4>(simd, codec, inputs, &weights, &mut sums)),
                3 => with_simd!(|simd| dot_products::<_, _, 3, 2>(simd, codec, inputs, &weights, &mut sums)),
                _ => with_simd!(|simd| dot_products::<_, _, 4, 2>(simd, codec, inputs, &weights, &mut sums)),
            });
            for (row, sums) in (4 * group..).zip(&sums[..count]) {
                let values = panel.resume_row(row, &mut scratch);
                match matmul.addend {
                    Addend::Zero => values.fill(0.0),
                    Addend::Bias(bias) => values.copy_from_slice(&bias[first..first + values.len()]),
                    Addend::Output => {}
                }
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value += matmul.scale * sum;
                }
                panel.finish_row(row, &mut scratch);
            }
        }
    }
    SCRATCH.set([inputs_scratch, scratch]);
}

/// Each input's sums go in `CHAINS` parts, so that one multiplication need not wait for the last.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "these loops are unrolled into registers")]
fn dot_products<S: Isa, C: Codec, const ROWS: usize, const CHAINS: usize>(
    simd: S,
    codec: C,
    inputs: &[[f32; BLOCK]],
    weights: &Matrix,
    results: &mut [[f32; CACHED_ROWS]; 4],
) {
    let count = inputs.len() / ROWS;
    let prefetches = streams_need_prefetch();
    for column in 0..weights.extent()[0] {
        let mut sums = [[Lanes::splat(simd, 0.0); CHAINS]; ROWS];
        let blocks = weights.stored_row(column).chunks_exact(C::BYTES);
        if !blocks.remainder().is_empty() {
            add_block(codec, &padded(blocks.remainder()), &inputs[count - 1..], count, &mut sums);
        }
        for (index, block) in blocks.enumerate() {
            if prefetches {
                for line in 0..C::BYTES.div_ceil(64) {
                    prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES + 64 * line));
                }
            }
            add_block(codec, block, &inputs[index..], count, &mut sums);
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
    inputs: &[[f32; BLOCK]],
    stride: usize,
    sums: &mut [[Lanes<S>; CHAINS]; ROWS],
) {
    let simd = sums[0][0].0;
    for vector in 0..BLOCK / S::F32_LANES {
        let at = vector * S::F32_LANES;
        let chain = vector % CHAINS;
        let weights = codec.decode(simd, block, at);
        for (row, sums) in sums.iter_mut().enumerate() {
            sums[chain] = weights.mul_add(Lanes::load(simd, &inputs[row * stride], at), sums[chain]);
        }
    }
}
