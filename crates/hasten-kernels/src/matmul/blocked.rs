//! One thread's GEMM, in blocks that fit its cache (Goto and van de Geijn, 2008, "Anatomy of High-Performance Matrix
//! Multiplication"). Each block of the right operand is upcast and packed once.

use std::cell::Cell;
use std::slice;

use super::microkernel::{self, Tile};
use super::product::{Bf16Pairs, Fp32, Product};
use super::words::{Pairs, Words};
use super::{Addend, COLUMN_STEP, Matmul};
use crate::format::BLOCK;
use crate::matrix::{LINE, PREFETCH_ROWS, aligned_scratch};
use crate::simd::{Isa, Lanes, SQUARE, prefetch, vector_starts, with_simd};
use crate::{Float, MatrixMut};

/// In words.
const MAX_BLOCK_DEPTH: usize = 384;
/// The rows of the left operand that are converted at once.
const BAND: usize = 16 * microkernel::ROWS;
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
        let (right, tile_step, right_step) = if P::DEPTH == 1 {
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

/// A band of the left operand, with the stride from tile to tile, and those of a tile's rows and columns.
#[inline(always)]
fn pack_left<'a, S: Isa>(
    simd: S,
    band: &'a impl Words,
    copy: &'a mut Vec<f32>,
    row: &mut Vec<f32>,
) -> (&'a [f32], usize, [usize; 2]) {
    let [rows, columns] = band.extent();
    let (values, stride) = match band.in_place() {
        // Stored rows that lie far apart would each take a page, and evict each other.
        Some((values, stride)) if !band.is_transposed() || stride <= 2 * BAND => (values, stride),
        _ if band.is_transposed() => return pack_transposed_left(band, copy, row),
        _ => {
            // A row may spill into the next one's place, which is written after it.
            let stride = columns.next_multiple_of(2 * SQUARE);
            let values = aligned_scratch(copy, rows * stride + BLOCK);
            for index in 0..rows {
                band.prefetch_row(index + PREFETCH_ROWS);
                band.write_row(simd, index, &mut values[index * stride..][..columns.next_multiple_of(BLOCK)], row);
            }
            (&*values, stride)
        }
    };
    let steps = if band.is_transposed() { [1, stride] } else { [stride, 1] };
    (values, microkernel::ROWS * steps[0], steps)
}

/// Gives each tile a panel of `[depth, ROWS]`. Otherwise it would use a few words of each cache line that it reads.
#[inline(always)]
fn pack_transposed_left<'a>(
    band: &impl Words,
    panels: &'a mut Vec<f32>,
    scratch: &mut Vec<f32>,
) -> (&'a [f32], usize, [usize; 2]) {
    const ROWS: usize = microkernel::ROWS;
    let [depth, rows] = band.extent();
    // One more cache line, or the panels that are written in turn would evict each other.
    let panel_length = depth * ROWS + 2 * SQUARE;
    let panels = aligned_scratch(panels, panel_length * rows.div_ceil(ROWS));
    for index in 0..depth {
        band.prefetch_row(index + PREFETCH_ROWS);
        let (whole, rest) = band.row(index, scratch).as_chunks::<ROWS>();
        for (panel, part) in whole.iter().enumerate() {
            panels[panel * panel_length + index * ROWS..][..ROWS].copy_from_slice(part);
        }
        for (offset, word) in rest.iter().enumerate() {
            panels[whole.len() * panel_length + index * ROWS + offset] = *word;
        }
    }
    (panels, panel_length, [1, ROWS])
}

/// The right operand's words, and the strides from tile to tile and from row to row.
#[inline(always)]
fn prepare_right<'a, S: Isa>(
    simd: S,
    right: &'a impl Words,
    output_rows: usize,
    panels: &'a mut Vec<f32>,
    scratch: &mut [Vec<f32>; 2 * SQUARE],
) -> (&'a [f32], usize, usize) {
    let [depth, columns] = shape_of(right);
    let tile_columns = microkernel::columns::<S>();
    // Packing would change nothing in one panel, and cost more than it saves if one or two tiles read each part.
    if let Some((values, stride)) = right.in_place()
        && !right.is_transposed()
        && (stride <= tile_columns || output_rows <= 2 * microkernel::ROWS)
        && columns.is_multiple_of(S::F32_LANES)
    {
        return (values, tile_columns, stride);
    }
    let step = tile_columns.min(columns.next_multiple_of(2 * SQUARE));
    // One more cache line, or the panels that are written in turn would evict each other.
    let panel_length = depth * step + 2 * SQUARE;
    let panels = aligned_scratch(panels, panel_length * columns.div_ceil(step));
    pack_right(simd, right, [step, panel_length], panels, scratch);
    (panels, panel_length, step)
}

#[inline(always)]
fn shape_of(words: &impl Words) -> [usize; 2] {
    let [rows, columns] = words.extent();
    if words.is_transposed() { [columns, rows] } else { [rows, columns] }
}

/// Packs the right operand into panels of `[depth, tile_columns]`. The last is padded with zeros to whole vectors.
#[inline(always)]
fn pack_right<S: Isa>(
    simd: S,
    right: &impl Words,
    [tile_columns, panel_length]: [usize; 2],
    panels: &mut [f32],
    scratch: &mut [Vec<f32>; 2 * SQUARE],
) {
    let [depth, columns] = shape_of(right);
    if !right.is_transposed() {
        for index in 0..depth {
            right.prefetch_row(index + PREFETCH_ROWS);
            let row = right.row(index, &mut scratch[0]);
            for (panel, part) in row.chunks(tile_columns).enumerate() {
                let place = &mut panels[panel * panel_length + index * tile_columns..][..tile_columns];
                for at in vector_starts(simd, part.len()) {
                    Lanes::load(simd, part, at).store(place, at);
                }
            }
        }
        return;
    }
    // Two squares side by side fill whole cache lines.
    let group = tile_columns.min(2 * SQUARE);
    let in_place = right.in_place();
    let lines_per_row = depth.div_ceil(LINE);
    for first in (0..columns).step_by(group) {
        let mut rows = [&ZEROS[..depth]; 2 * SQUARE];
        for ((row, scratch), index) in rows.iter_mut().zip(&mut *scratch).zip(first..columns.min(first + group)) {
            if in_place.is_none() {
                right.prefetch_row(index + group);
            }
            *row = right.row(index, scratch);
        }
        let panel = &mut panels[first / tile_columns * panel_length..][..depth * tile_columns];
        let squared = if group < SQUARE { 0 } else { depth / SQUARE * SQUARE };
        for at in (0..squared).step_by(SQUARE) {
            // Asked for all at once, most of the next group's cache lines would be dropped.
            if let Some((values, stride)) = in_place {
                for line in at..at + SQUARE {
                    let row = first + group + line / lines_per_row;
                    prefetch(values.as_ptr().wrapping_add(row * stride + line % lines_per_row * LINE));
                }
            }
            for (half, rows) in rows[..group].as_chunks::<SQUARE>().0.iter().enumerate() {
                let mut square = [[0.0; SQUARE]; SQUARE];
                for (values, row) in square.iter_mut().zip(rows) {
                    values.copy_from_slice(&row[at..at + SQUARE]);
                }
                for (offset, values) in simd.transpose(square).iter().enumerate() {
                    panel[(at + offset) * tile_columns + first % tile_columns + half * SQUARE..][..SQUARE]
                        .copy_from_slice(values);
                }
            }
        }
        for at in squared..depth {
            for (offset, row) in rows[..group].iter().enumerate() {
                panel[at * tile_columns + first % tile_columns + offset] = row[at];
            }
        }
    }
}

static ZEROS: [f32; MAX_BLOCK_DEPTH] = [0.0; MAX_BLOCK_DEPTH];
