//! One thread's GEMM, in blocks that fit its cache (Goto and van de Geijn, 2008, "Anatomy of High-Performance Matrix
//! Multiplication"). Each block of the right operand is upcast and packed once.

use std::cell::Cell;
use std::slice;

use super::microkernel::{self, Tile};
use super::packing::{pack_left, prepare_right};
use super::product::{Bf16Pairs, Fp32, Product};
use super::words::Pairs;
use super::{Addend, COLUMN_STEP, Matmul};
use crate::format::BLOCK;
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, SQUARE, with_simd};
use crate::{Float, MatrixMut};

/// In words.
pub(super) const MAX_BLOCK_DEPTH: usize = 384;
/// The rows of the left operand that are converted at once.
pub(super) const BAND: usize = 16 * microkernel::ROWS;
/// The rows of a 16-bit output whose sums are kept in 32 bits at once.
const HALF_PRECISION_BAND: usize = 12 * BAND;

#[derive(Default)]
struct Scratch {
    left: Vec<f32>,
    right: Vec<f32>,
    sums: Vec<f32>,
    rows: [Vec<f32>; 2 * SQUARE],
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// The nearest multiple of `step` that cuts `length` into the fewest equal pieces of at most `limit`.
fn block_length(length: usize, limit: usize, step: usize) -> usize {
    length.div_ceil(length.div_ceil(limit).max(1)).next_multiple_of(step).max(step)
}

pub(super) fn multiply(matmul: &Matmul, output: MatrixMut) {
    if matmul.is_in_pairs() {
        multiply_with::<Bf16Pairs>(matmul, output);
    } else {
        multiply_with::<Fp32>(matmul, output);
    }
}

/// Whether the microkernel reads the left operand where it lies.
pub(super) fn reads_left_in_place(matmul: &Matmul) -> bool {
    let left = matmul.left;
    let in_place = if matmul.is_in_pairs() { left.bf16_pairs_in_place() } else { left.in_place() };
    in_place.is_some() && !left.is_transposed
}

pub(super) fn multiply_with<P: Product>(matmul: &Matmul, mut output: MatrixMut) {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let [rows, columns] = output.shape();
    let depth = matmul.left.shape()[1];
    let block_depth = block_length(depth, MAX_BLOCK_DEPTH * P::DEPTH, 64);
    // Half of the second-level cache of the processors that have such vectors.
    let cached_floats = with_simd!(|simd| if lanes(simd) >= 16 { 128 << 10 } else { 64 << 10 });
    let max_columns = (cached_floats * P::DEPTH / block_depth).min(1024) / COLUMN_STEP * COLUMN_STEP;
    let block_columns = block_length(columns, max_columns, COLUMN_STEP);
    let keeps_sums = output.float != Float::F32 && depth > block_depth;
    let block_rows = if keeps_sums { block_length(rows, HALF_PRECISION_BAND, microkernel::ROWS) } else { rows };
    for row in (0..rows).step_by(block_rows) {
        let mut band = output.take_rows(block_rows);
        for column in (0..columns).step_by(block_columns) {
            let output = band.take_columns(block_columns);
            let block = matmul.part([row, column], output.shape());
            with_simd!(|simd| multiply_block::<_, P>(simd, &block, block_depth, output, &mut scratch));
        }
    }
    SCRATCH.set(Some(scratch));
}

fn lanes<S: Isa>(_: S) -> usize {
    S::F32_LANES
}

/// Adds up one block of the output, `block_depth` of the inner dimension at a time.
///
/// A 16-bit output is summed in fp32 scratch, and each strip of tiles is rounded once, while it is in the cache.
#[inline(always)]
fn multiply_block<S: Isa, P: Product>(
    simd: S,
    matmul: &Matmul,
    block_depth: usize,
    mut output: MatrixMut,
    scratch: &mut Scratch,
) {
    let [rows, columns] = output.shape();
    let whole_depth = matmul.left.shape()[1];
    let tile_columns = microkernel::columns::<S>();
    let is_rounded = output.float != Float::F32;
    // If one pass finishes a strip, all the strips use the same scratch.
    let kept_rows = if is_rounded && whole_depth <= block_depth { microkernel::ROWS } else { rows };
    let (sums, stride) = if is_rounded {
        // A row is upcast in whole blocks.
        let stride = columns.next_multiple_of(BLOCK);
        (aligned_scratch(&mut scratch.sums, kept_rows * stride).as_mut_ptr(), stride)
    } else {
        output.floats()
    };
    for start in (0..whole_depth.max(1)).step_by(block_depth) {
        let inner = start..whole_depth.min(start + block_depth);
        let depth = inner.len().div_ceil(P::DEPTH);
        let right = matmul.right.part(inner.clone(), 0..columns);
        let right_pairs = Pairs::of_right(right);
        let (right, tile_step, right_step) = if right.is_packed {
            let (panels, panel_length) = right.panels(tile_columns);
            (panels, panel_length, tile_columns)
        } else if P::DEPTH == 1 {
            prepare_right(simd, &right, rows, &mut scratch.right, &mut scratch.rows)
        } else {
            prepare_right(simd, &right_pairs, rows, &mut scratch.right, &mut scratch.rows)
        };
        let is_last = inner.end == whole_depth;
        for first in (0..rows).step_by(BAND) {
            let band = matmul.left.part(first..rows.min(first + BAND), inner.clone());
            let band_pairs = Pairs::of_left(band);
            let (left, left_tile_step, left_steps) = if P::DEPTH == 1 {
                pack_left(simd, &band, &mut scratch.left, &mut scratch.rows[0])
            } else {
                pack_left(simd, &band_pairs, &mut scratch.left, &mut scratch.rows[0])
            };
            for row in (first..rows.min(first + BAND)).step_by(microkernel::ROWS) {
                let strip = row..rows.min(row + microkernel::ROWS);
                let strip_sums = sums.wrapping_add(row % kept_rows * stride);
                let addend = match matmul.addend {
                    Addend::Zero if start == 0 => None,
                    Addend::Bias(bias) if start == 0 => Some((bias.as_ptr(), 0)),
                    _ => Some((strip_sums.cast_const(), stride)),
                };
                if is_rounded && start == 0 && matches!(matmul.addend, Addend::Output) {
                    // SAFETY: the scratch has these rows, and nothing else refers to it meanwhile.
                    let values = unsafe { slice::from_raw_parts_mut(strip_sums, strip.len() * stride) };
                    for (row, values) in strip.clone().zip(values.chunks_exact_mut(stride)) {
                        output.prefetch_row(row + microkernel::ROWS);
                        output.get_row(row, values);
                    }
                }
                for column in (0..columns).step_by(tile_columns) {
                    let tile = Tile {
                        shape: [strip.len(), tile_columns.min(columns - column)],
                        depth,
                        left: (
                            left.as_ptr().wrapping_add((row - first) / microkernel::ROWS * left_tile_step),
                            left_steps,
                        ),
                        right: (right.as_ptr().wrapping_add(column / tile_columns * tile_step), right_step),
                        scale: matmul.scale,
                        addend: addend.map(|(addend, step)| (addend.wrapping_add(column), step)),
                        output: (strip_sums.wrapping_add(column), stride),
                    };
                    // SAFETY: `Matmul::write` checked the shapes, and the right operand's rows are whole vectors.
                    unsafe { tile.compute::<S, P>(simd) };
                }
                if is_rounded && is_last {
                    // SAFETY: as above.
                    let values = unsafe { slice::from_raw_parts(strip_sums, strip.len() * stride) };
                    for (row, values) in strip.zip(values.chunks_exact(stride)) {
                        output.prefetch_row(row + microkernel::ROWS);
                        output.set_row(row, &values[..columns]);
                    }
                }
            }
        }
    }
}
