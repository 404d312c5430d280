//! One thread's product, in blocks that fit its cache. Each block of the right operand is converted and laid out once.

use std::cell::Cell;

use super::tile::{self, Tile};
use super::{COLUMN_STEP, Onto, Product};
use crate::format::BLOCK;
use crate::matrix::room;
use crate::simd::{Isa, Lanes, SQUARE, steps, with_simd};
use crate::{Float, Matrix, MatrixMut};

const MOST_DEPTH: usize = 384;
/// The rows of the left operand that are converted at once.
const BAND: usize = 16 * tile::ROWS;
/// The rows of a 16-bit output whose sums are kept in 32 bits at once.
const NARROW_BAND: usize = 12 * BAND;
/// How many stored rows ahead to ask the memory for.
const AHEAD: usize = 8;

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

/// The nearest multiple of `step` that cuts `length` into the fewest equal pieces of at most `most`.
fn piece(length: usize, most: usize, step: usize) -> usize {
    length.div_ceil(length.div_ceil(most).max(1)).next_multiple_of(step).max(step)
}

pub(super) fn multiply(product: &Product, mut output: MatrixMut) {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let ([rows, columns], depth) = (output.shape(), product.left.shape()[1]);
    let block_depth = piece(depth, MOST_DEPTH, 64);
    // Half of the second-level cache of the processors that have such vectors.
    let floats = with_simd!(|simd| if lanes(simd) >= 16 { 128 << 10 } else { 64 << 10 });
    let most_columns = (floats / block_depth).min(1024) / COLUMN_STEP * COLUMN_STEP;
    let block_columns = piece(columns, most_columns, COLUMN_STEP);
    let block_rows = match output.float {
        Float::F32 => rows,
        // So thin an operand is laid out again for less than it costs the sums to leave the cache.
        _ if depth <= 32 => BAND / 2,
        _ => piece(rows, NARROW_BAND, tile::ROWS),
    };
    for row in (0..rows).step_by(block_rows) {
        let mut band = output.take_rows(block_rows);
        for column in (0..columns).step_by(block_columns) {
            let output = band.take_columns(block_columns);
            in_32_bits(product.part([row, column], output.shape()), block_depth, output, &mut scratch);
        }
    }
    SCRATCH.set(Some(scratch));
}

fn lanes<S: Isa>(_: S) -> usize {
    S::F32_LANES
}

fn in_32_bits(product: Product, block_depth: usize, mut output: MatrixMut, scratch: &mut Scratch) {
    if output.float == Float::F32 {
        return with_simd!(|simd| through_depth(simd, &product, block_depth, output, scratch));
    }
    let (shape @ [rows, columns], mut kept) = (output.shape(), std::mem::take(&mut scratch.sums));
    let sums = room(&mut kept, rows * columns);
    if matches!(product.onto, Onto::Output) {
        for (row, sums) in sums.chunks_exact_mut(columns).enumerate() {
            sums.copy_from_slice(output.resume_row(row, &mut scratch.rows[0]));
        }
    }
    in_32_bits(product, block_depth, MatrixMut::of(sums, shape), scratch);
    output.set(sums);
    scratch.sums = kept;
}

#[inline(always)]
fn through_depth<S: Isa>(simd: S, product: &Product, block_depth: usize, mut output: MatrixMut, scratch: &mut Scratch) {
    let ([rows, columns], whole_depth, width) = (output.shape(), product.left.shape()[1], tile::columns::<S>());
    let (sums, stride) = output.floats();
    for start in (0..whole_depth.max(1)).step_by(block_depth) {
        let depth = block_depth.min(whole_depth - start);
        let right = product.right.part(start..start + depth, 0..columns);
        // Its floats, and the steps to the next tile's and to the next row's.
        let (right, tile_step, right_step) = match right.in_place() {
            // Laying it out would cost more than the one or two tiles that read each part.
            Some((values, stride))
                if !right.is_transposed && rows <= 2 * tile::ROWS && columns.is_multiple_of(S::F32_LANES) =>
            {
                (values, width, stride)
            }
            _ => {
                let step = width.min(columns.next_multiple_of(2 * SQUARE));
                let panels = room(&mut scratch.right, depth * columns.next_multiple_of(step));
                lay_out(simd, &right, step, panels, &mut scratch.rows);
                (&*panels, depth * step, step)
            }
        };
        let onto = match product.onto {
            Onto::Nothing if start == 0 => None,
            Onto::Bias(bias) if start == 0 => Some((bias.as_ptr(), 0)),
            _ => Some((sums.cast_const(), stride)),
        };
        for first in (0..rows).step_by(BAND) {
            let band = product.left.part(first..rows.min(first + BAND), start..start + depth);
            let (left, left_steps) = floats_of(simd, &band, &mut scratch.left, &mut scratch.rows[0]);
            for row in (first..rows.min(first + BAND)).step_by(tile::ROWS) {
                for column in (0..columns).step_by(width) {
                    let tile = Tile {
                        shape: [tile::ROWS.min(rows - row), width.min(columns - column)],
                        depth,
                        left: (left.as_ptr().wrapping_add((row - first) * left_steps[0]), left_steps),
                        right: (right.as_ptr().wrapping_add(column / width * tile_step), right_step),
                        scale: product.scale,
                        onto: onto.map(|(onto, step)| (onto.wrapping_add(row * step + column), step)),
                        output: (sums.wrapping_add(row * stride + column), stride),
                    };
                    // SAFETY: `Product::write` checked the shapes, and the right operand's rows are whole vectors.
                    unsafe { tile.compute(simd) };
                }
            }
        }
    }
}

/// A band of the left operand in 32 bits, with the strides of its rows and columns.
#[inline(always)]
fn floats_of<'a, S: Isa>(
    simd: S,
    band: &Matrix<'a>,
    copy: &'a mut Vec<f32>,
    row: &mut Vec<f32>,
) -> (&'a [f32], [usize; 2]) {
    let [rows, columns] = band.extent();
    let (values, stride) = match band.in_place() {
        // Stored rows that lie far apart would each take a page, and evict each other.
        Some((values, stride)) if !band.is_transposed || stride <= 2 * BAND => (values, stride),
        None if band.lead() == 0 => {
            let stride = columns.next_multiple_of(BLOCK).max(BLOCK);
            let values = room(copy, rows * stride);
            for (index, values) in values.chunks_exact_mut(stride).enumerate() {
                band.prefetch_row(index + AHEAD);
                band.convert_row(index, values);
            }
            (&*values, stride)
        }
        _ => {
            let values = room(copy, rows * columns);
            for (index, values) in values.chunks_exact_mut(columns.max(1)).enumerate() {
                band.prefetch_row(index + AHEAD);
                let row = band.row(index, row);
                for at in steps(simd, columns) {
                    Lanes::load(simd, row, at).store(values, at);
                }
            }
            (&*values, columns)
        }
    };
    (values, if band.is_transposed { [1, stride] } else { [stride, 1] })
}

/// Writes the right operand as panels of `[depth, width]`, the last of which is padded with zeros to whole vectors.
#[inline(always)]
fn lay_out<S: Isa>(simd: S, right: &Matrix, width: usize, panels: &mut [f32], scratch: &mut [Vec<f32>; 2 * SQUARE]) {
    let [depth, columns] = right.shape();
    if !right.is_transposed {
        for index in 0..depth {
            right.prefetch_row(index + AHEAD);
            let row = right.row(index, &mut scratch[0]);
            for (panel, part) in row.chunks(width).enumerate() {
                let place = &mut panels[(panel * depth + index) * width..][..width];
                for at in steps(simd, part.len()) {
                    Lanes::load(simd, part, at).store(place, at);
                }
            }
        }
        return;
    }
    // Two squares side by side fill whole cache lines.
    let group = width.min(2 * SQUARE);
    for first in (0..columns).step_by(group) {
        let mut rows = [&ZEROS[..depth]; 2 * SQUARE];
        for ((row, scratch), index) in rows.iter_mut().zip(&mut *scratch).zip(first..columns.min(first + group)) {
            right.prefetch_row(index + group);
            *row = right.row(index, scratch);
        }
        let panel = &mut panels[first / width * depth * width..][..depth * width];
        let squared = if group < SQUARE { 0 } else { depth / SQUARE * SQUARE };
        for at in (0..squared).step_by(SQUARE) {
            for (half, rows) in rows[..group].as_chunks::<SQUARE>().0.iter().enumerate() {
                let mut square = [[0.0; SQUARE]; SQUARE];
                for (values, row) in square.iter_mut().zip(rows) {
                    values.copy_from_slice(&row[at..at + SQUARE]);
                }
                for (offset, values) in simd.transpose(square).iter().enumerate() {
                    panel[(at + offset) * width + first % width + half * SQUARE..][..SQUARE].copy_from_slice(values);
                }
            }
        }
        for at in squared..depth {
            for (offset, row) in rows[..group].iter().enumerate() {
                panel[at * width + first % width + offset] = row[at];
            }
        }
    }
}

static ZEROS: [f32; MOST_DEPTH] = [0.0; MOST_DEPTH];
