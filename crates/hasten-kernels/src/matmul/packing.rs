//! Copying a matmul's operands into the order in which the microkernel reads them.
//!
//! A matmul packs a block at a time. A right operand that stays the same, as a frozen weight does, can be packed once.

use super::blocked::{BAND, MAX_BLOCK_DEPTH};
use super::words::{Pairs, Words};
use super::{COLUMN_STEP, microkernel};
use crate::format::BLOCK;
use crate::matrix::{LINE, PREFETCH_ROWS, aligned_scratch};
use crate::simd::{Isa, Lanes, SQUARE, prefetch, vector_starts, with_simd};
use crate::{Matrix, Threads};

/// The columns that a thread packs at once, of an operand that is packed whole.
const TASK_COLUMNS: usize = 4 * COLUMN_STEP;

/// The bytes that [`pack`] makes of a matrix of `[depth, columns]`.
pub fn packed_bytes([depth, columns]: [usize; 2]) -> usize {
    columns.div_ceil(panel_columns()) * panel_length(depth) * size_of::<f32>()
}

/// Packs all of a right operand that reads as bf16, for [`Matrix::packed`]. A matmul gives the same bits from either.
pub fn pack(threads: Threads, right: Matrix, words: &mut [f32]) {
    let [depth, columns] = right.shape();
    assert!(right.reads_as_bf16() && !right.is_packed && size_of_val(words) == packed_bytes(right.shape()));
    let sizes = [panel_columns(), panel_length(depth)];
    let tasks = (0..columns).step_by(TASK_COLUMNS).zip(words.chunks_mut(TASK_COLUMNS / sizes[0] * sizes[1]));
    threads.for_cycles(depth * columns).for_each(tasks, |(first, panels), scratch| {
        for start in (0..depth).step_by(2 * MAX_BLOCK_DEPTH) {
            let block =
                right.part(start..depth.min(start + 2 * MAX_BLOCK_DEPTH), first..columns.min(first + TASK_COLUMNS));
            let panels = &mut panels[start / 2 * sizes[0]..];
            with_simd!(|simd| pack_right(simd, &Pairs::of_right(block), sizes, panels, scratch));
        }
    });
}

fn panel_columns() -> usize {
    fn tile_columns<S: Isa>(_: S) -> usize {
        microkernel::columns::<S>()
    }
    with_simd!(|simd| tile_columns(simd))
}

/// The words from one panel of a whole operand to the next. They end in a spare cache line, as a block's do.
pub(crate) fn panel_length(depth: usize) -> usize {
    depth.div_ceil(2) * panel_columns() + LINE
}

/// A band of the left operand, with the stride from tile to tile, and those of a tile's rows and columns.
#[inline(always)]
pub(super) fn pack_left<'a, S: Isa>(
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
pub(super) fn prepare_right<'a, S: Isa>(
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
