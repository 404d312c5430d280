//! A few rows times the transpose of a matrix: the GEMV of decoding. Each stored weight is read once and never copied.
//!
//! Several stored rows are multiplied at once, and the processor's [`ReadOrder`] says which. Each result is a single
//! running sum, so it does not depend on the rows beside it.

use std::cell::Cell;

use super::product::{Bf16Pairs, Fp32, Product};
use super::words::{Pairs, Words};
use super::{Addend, Matmul};
use crate::format::{self, BLOCK, Codec, padded, with_codec};
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, ReadOrder, prefetch, read_order, with_simd};
use crate::{Float, Format, Matrix, MatrixMut};

/// The input rows whose sums are in registers together.
const GROUP: usize = 4;
/// The stored rows of each stream that stay in the cache while each group of input rows goes over them.
const PANEL: usize = 16;
/// How many bytes ahead to prefetch each stream, on a processor that needs it.
const PREFETCH_BYTES: usize = 1024;
/// The same for rows that are read in sequence, beyond those under way.
const SEQUENTIAL_PREFETCH_BYTES: usize = 2048;

#[derive(Default)]
struct Scratch {
    inputs: Vec<f32>,
    sums: Vec<f32>,
    row: Vec<f32>,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

pub(super) fn suits(matmul: &Matmul) -> bool {
    let Matmul { left, right, .. } = matmul;
    let is_direct = right.is_transposed && right.leading_columns() == 0 && right.rounding == Float::F32;
    is_direct && !left.is_transposed && left.shape()[0] <= Matmul::FEW_ROWS && left.shape()[1] >= BLOCK
}

pub(super) fn multiply(matmul: &Matmul, output: MatrixMut) {
    if matmul.is_in_pairs() && matmul.right.format == Format::Float(Float::Bf16) {
        return multiply_in_pairs::<Bf16Pairs>(matmul, output);
    }
    with_codec!(matmul.right.format, |codec| multiply_with::<_, Fp32>(codec, &matmul.left, matmul, output));
}

/// A pair of bf16 numbers is read as the one word that it fills.
pub(super) fn multiply_in_pairs<P: Product>(matmul: &Matmul, output: MatrixMut) {
    multiply_with::<_, P>(format::F32, &Pairs::within_rows(matmul.left), matmul, output);
}

fn multiply_with<C: Codec, P: Product>(codec: C, left: &impl Words, matmul: &Matmul, mut output: MatrixMut) {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let [rows, depth] = left.extent();
    let columns = output.shape()[1];
    let padded_depth = depth.next_multiple_of(BLOCK);
    let inputs = aligned_scratch(&mut scratch.inputs, rows * padded_depth);
    for (row, input) in inputs.chunks_exact_mut(padded_depth).enumerate() {
        input[..depth].copy_from_slice(left.row(row, &mut scratch.row));
        input[depth..].fill(0.0);
    }
    let inputs = inputs.as_chunks_mut::<BLOCK>().0;
    let sums = aligned_scratch(&mut scratch.sums, rows * columns);
    let has_spare_registers = with_simd!(|simd| {
        for block in inputs.iter_mut() {
            codec.arrange(block);
        }
        register_count(simd) >= 32
    });
    let work = Work { codec, inputs, blocks: padded_depth / BLOCK, weights: &matmul.right };
    if rows == 1 || has_spare_registers {
        work.in_streams::<P, 4>(read_order(), sums);
    } else {
        work.in_streams::<P, 2>(read_order(), sums);
    }

    for (row, sums) in sums.chunks_exact(columns).enumerate() {
        let values = output.resume_row(row, &mut scratch.row);
        match matmul.addend {
            Addend::Zero => values.fill(0.0),
            Addend::Bias(bias) => values.copy_from_slice(bias),
            Addend::Output => {}
        }
        for (value, sum) in values.iter_mut().zip(sums) {
            *value += matmul.scale * sum;
        }
        output.finish_row(row, &mut scratch.row);
    }
    SCRATCH.set(Some(scratch));
}

fn register_count<S: Isa>(_: S) -> usize {
    S::REGISTER_COUNT
}

#[derive(Clone, Copy)]
struct Work<'a, C> {
    codec: C,
    /// Each row in whole blocks, as the codec has arranged them.
    inputs: &'a [[f32; BLOCK]],
    blocks: usize,
    weights: &'a Matrix<'a>,
}

impl<C: Codec> Work<'_, C> {
    /// Fills `sums`, which is `[input rows, stored rows]`.
    fn in_streams<P: Product, const STREAMS: usize>(self, order: ReadOrder, sums: &mut [f32]) {
        let columns = self.weights.extent()[0];
        let stream_length = columns.div_ceil(STREAMS);
        let strides = if order == ReadOrder::Sequential { [STREAMS, 1] } else { [1, stream_length] };
        let groups = self.inputs.len().div_ceil(GROUP * self.blocks);
        for first in (0..stream_length).step_by(PANEL) {
            let groups_with_sums = self.inputs.chunks(GROUP * self.blocks).zip(sums.chunks_mut(GROUP * columns));
            for (group, (inputs, sums)) in groups_with_sums.enumerate() {
                let ahead = match order {
                    ReadOrder::Sequential => self.sequential_prefetch::<STREAMS>(first, group, groups),
                    ReadOrder::PrefetchedStreams if group == 0 => Prefetch::EachStream(PREFETCH_BYTES),
                    // Later groups find the panel in the cache, so the last of them asks for the next one meanwhile.
                    _ if group > 0 && group + 1 == groups => Prefetch::EachStream(PANEL * self.weights.stride()),
                    _ => Prefetch::None,
                };
                let panel = Panel { first, end: stream_length.min(first + PANEL), strides, ahead };
                let work = Self { inputs, ..self };
                match inputs.len() / self.blocks {
                    1 => with_simd!(|simd| work.dot_products::<_, P, 1, STREAMS>(simd, panel, sums)),
                    2 => with_simd!(|simd| work.dot_products::<_, P, 2, STREAMS>(simd, panel, sums)),
                    3 => with_simd!(|simd| work.dot_products::<_, P, 3, STREAMS>(simd, panel, sums)),
                    _ => with_simd!(|simd| work.dot_products::<_, P, GROUP, STREAMS>(simd, panel, sums)),
                }
            }
        }
    }

    /// A single group asks for the rows just ahead of it. Several share the next panel among them.
    fn sequential_prefetch<const STREAMS: usize>(self, first: usize, group: usize, groups: usize) -> Prefetch {
        let panel_start = self.weights.stored_row(first * STREAMS);
        let stride = self.weights.stride();
        // The rows of a narrower view do not lie end to end.
        if panel_start.len() != stride {
            return Prefetch::None;
        }
        let panel_bytes = PANEL * STREAMS * stride;
        let ahead = match groups {
            1 => STREAMS * stride + SEQUENTIAL_PREFETCH_BYTES,
            _ => panel_bytes + panel_bytes * group / groups,
        };
        Prefetch::InSequence { next: panel_start.as_ptr().wrapping_add(ahead), bytes: STREAMS * C::BYTES / groups }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "these loops are unrolled into registers")]
    fn dot_products<S: Isa, P: Product, const ROWS: usize, const STREAMS: usize>(
        self,
        simd: S,
        Panel { first, end, strides: [step_stride, stream_stride], mut ahead }: Panel,
        results: &mut [f32],
    ) {
        let columns = self.weights.extent()[0];
        let mut inputs = [self.inputs; ROWS];
        for row in 0..ROWS {
            inputs[row] = &self.inputs[row * self.blocks..][..self.blocks];
        }
        for step in first..end {
            // A stream that has ended reads the last row again.
            let mut places = [0; STREAMS];
            let mut stored: [&[u8]; STREAMS] = [&[]; STREAMS];
            for stream in 0..STREAMS {
                places[stream] = (step * step_stride + stream * stream_stride).min(columns - 1);
                stored[stream] = self.weights.stored_row(places[stream]);
            }
            let whole_blocks = stored[0].len() / C::BYTES;
            let mut sums = [[Lanes::splat(simd, 0.0); STREAMS]; ROWS];
            for index in 0..whole_blocks {
                let mut blocks = stored;
                for block in &mut blocks {
                    *block = &block[index * C::BYTES..][..C::BYTES];
                }
                ahead.issue(&blocks);
                self.add_block::<S, P, ROWS, STREAMS>(blocks, inputs, index, BLOCK, &mut sums);
            }
            if whole_blocks < self.blocks {
                let mut rests = stored;
                for rest in &mut rests {
                    *rest = &rest[whole_blocks * C::BYTES..];
                }
                ahead.issue(&rests);
                self.add_rest::<S, P, ROWS, STREAMS>(rests, inputs, &mut sums);
            }
            for row in 0..ROWS {
                for stream in 0..STREAMS {
                    results[row * columns + places[stream]] = sums[row][stream].sum();
                }
            }
        }
    }

    /// Adds the floats after the last whole block. Pairs of vectors are read where they lie, in any arrangement.
    #[inline(always)]
    fn add_rest<S: Isa, P: Product, const ROWS: usize, const STREAMS: usize>(
        self,
        rests: [&[u8]; STREAMS],
        inputs: [&[[f32; BLOCK]]; ROWS],
        sums: &mut [[Lanes<S>; STREAMS]; ROWS],
    ) {
        let index = self.blocks - 1;
        let bytes = rests[0].len();
        if (bytes * BLOCK).is_multiple_of(2 * S::F32_LANES * C::BYTES) {
            self.add_block::<S, P, ROWS, STREAMS>(rests, inputs, index, bytes * BLOCK / C::BYTES, sums);
        } else {
            let rests = rests.map(padded);
            let blocks = rests.each_ref().map(|rest| &rest[..C::BYTES]);
            self.add_block::<S, P, ROWS, STREAMS>(blocks, inputs, index, BLOCK, sums);
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "these loops are unrolled into registers")]
    fn add_block<S: Isa, P: Product, const ROWS: usize, const STREAMS: usize>(
        self,
        blocks: [&[u8]; STREAMS],
        inputs: [&[[f32; BLOCK]]; ROWS],
        index: usize,
        columns: usize,
        sums: &mut [[Lanes<S>; STREAMS]; ROWS],
    ) {
        let simd = sums[0][0].0;
        for vector in 0..columns / S::F32_LANES {
            let at = C::arranged_start::<S>(vector);
            let mut weights = sums[0];
            for stream in 0..STREAMS {
                weights[stream] = self.codec.decode_arranged(simd, blocks[stream], vector);
            }
            for row in 0..ROWS {
                let input = Lanes::load(simd, &inputs[row][index], at);
                for stream in 0..STREAMS {
                    sums[row][stream].1 = P::mul_add(simd, weights[stream].1, input.1, sums[row][stream].1);
                }
            }
        }
    }
}

/// The steps of every stream from `first` to `end`.
#[derive(Clone, Copy)]
struct Panel {
    first: usize,
    end: usize,
    /// The stored rows from one step to the next, and from one stream to the next.
    strides: [usize; 2],
    ahead: Prefetch,
}

/// What to ask for with each block of every stream.
#[derive(Clone, Copy)]
enum Prefetch {
    None,
    /// What lies this many bytes after each block.
    EachStream(usize),
    /// So many more bytes of one stretch.
    InSequence {
        next: *const u8,
        bytes: usize,
    },
}

impl Prefetch {
    #[inline(always)]
    fn issue(&mut self, blocks: &[&[u8]]) {
        match self {
            Self::None => {}
            Self::EachStream(ahead) => {
                for block in blocks {
                    prefetch_bytes(block.as_ptr().wrapping_add(*ahead), block.len());
                }
            }
            Self::InSequence { next, bytes } => {
                prefetch_bytes(*next, *bytes);
                *next = next.wrapping_add(*bytes);
            }
        }
    }
}

#[inline(always)]
fn prefetch_bytes(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch(start.wrapping_add(64 * line));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A processor has one order, so no other test reaches the rest.
    #[test]
    fn every_read_order_gives_the_same_sums() {
        let depth = 2 * BLOCK;
        let numbers =
            |count: usize| -> Vec<f32> { (0..count).map(|index| (index * index % 13) as f32 - 6.0).collect() };
        for rows in [1, 3, 5, 16] {
            for columns in [1, 3, 4, 5, 63, 64, 65, 130] {
                let inputs = numbers(rows * depth);
                let weights = numbers(columns * depth);
                let mut expected = Vec::new();
                for input in inputs.chunks(depth) {
                    for weight in weights.chunks(depth) {
                        expected.push(input.iter().zip(weight).map(|(left, right)| left * right).sum::<f32>());
                    }
                }
                let weights = &Matrix::of(&weights, [columns, depth]);
                let work = Work { codec: format::F32, inputs: inputs.as_chunks().0, blocks: 2, weights };
                for order in [ReadOrder::Streams, ReadOrder::PrefetchedStreams, ReadOrder::Sequential] {
                    for multiply in [Work::in_streams::<Fp32, 2>, Work::in_streams::<Fp32, 4>] {
                        let mut sums = vec![f32::NAN; rows * columns];
                        multiply(work, order, &mut sums);
                        assert_eq!(sums, expected, "{rows} by {columns}, {order:?}");
                    }
                }
            }
        }
    }
}
