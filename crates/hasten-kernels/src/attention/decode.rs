//! Attention of one query for each example, as in decoding. It is bound by reading the keys and values, so the heads
//! that share them go together, and read them once.

use std::ops::Range;

use super::{Attention, ExampleHead, Span, rows, zeros};
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Addend, Matmul, Matrix, MatrixMut, Threads};

/// The keys that are prefetched together. A head's part of each is too short for the processor to foresee the next.
const BLOCK_KEYS: usize = 128;

#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    scores: Vec<f32>,
    sums: Vec<f32>,
}

impl Attention<'_> {
    /// As [`Self::forward`] without dropout, for examples of one query each. Row `i` of a bias is for example `i`.
    pub fn decode(&self, threads: Threads, output: MatrixMut) {
        assert!(output.shape() == self.queries.shape() && self.keys.shape() == self.values.shape());
        assert!(self.dropout.is_none() && self.spans.iter().zip(0..).all(|(span, row)| span.queries == (row..row + 1)));
        let num_kv_heads = self.keys.shape()[1] / self.head_dim();
        let tasks = output.into_grid(self.spans.iter().map(|_| 1), num_kv_heads).into_iter().enumerate();
        self.threads(threads).for_each(tasks, |(task, output), scratch| {
            self.decode_group(&self.spans[task / num_kv_heads], task % num_kv_heads, output, scratch);
        });
    }

    fn decode_group(&self, span: &Span, kv_head: usize, mut output: MatrixMut, scratch: &mut Scratch) {
        let head_dim = self.head_dim();
        let width = output.shape()[1];
        let group_size = width / head_dim;
        let first_head = kv_head * group_size;
        let shared = self.head(span, first_head);
        let visible = shared.visible_keys(0);
        let keys = rows(shared.keys, &visible);
        let values = rows(shared.values, &visible);
        let blocks = (0..visible.len()).step_by(BLOCK_KEYS).map(|first| first..visible.len().min(first + BLOCK_KEYS));
        let queries = self.queries.part(span.queries.clone(), kv_head * width..(kv_head + 1) * width);
        let queries = Matrix::of(queries.row(0, &mut scratch.queries), [group_size, head_dim]);

        let shape = [group_size, visible.len()];
        let scores = aligned_scratch(&mut scratch.scores, shape[0] * shape[1]);
        let mut unwritten = MatrixMut::of(scores, shape);
        for block in blocks.clone() {
            let matmul = Matmul::new(queries, prefetched(keys, &block).transposed());
            Matmul { scale: self.scale, ..matmul }.write(Threads::ONE, unwritten.take_columns(block.len()));
        }
        for (head, scores) in scores.chunks_exact_mut(shape[1].max(1)).enumerate() {
            with_simd!(|simd| self.head(span, first_head + head).softmax(simd, visible.start, scores));
        }

        let sums = zeros(&mut scratch.sums, width);
        for block in blocks {
            let weights = Matrix::of(scores, shape).part(0..group_size, block.clone());
            let matmul = Matmul { addend: Addend::Output, ..Matmul::new(weights, prefetched(values, &block)) };
            matmul.write(Threads::ONE, MatrixMut::of(sums, [group_size, head_dim]));
        }
        output.set(sums);
    }
}

fn prefetched<'a>(matrix: Matrix<'a>, block: &Range<usize>) -> Matrix<'a> {
    let part = rows(matrix, block);
    for row in 0..block.len() {
        part.prefetch_row(row);
    }
    part
}

impl ExampleHead<'_> {
    /// Turns the query's scores for the keys from `first` on into their weights.
    #[inline(always)]
    fn softmax<S: Isa>(&self, simd: S, first: usize, scores: &mut [f32]) {
        self.cap(simd, scores);
        self.add_bias(simd, self.span.queries.start, first, scores);
        let sink = self.attention.sinks.map(|sinks| sinks[self.index]);
        let max_score = Lanes::max_of(simd, scores, sink.unwrap_or(f32::MIN));
        let mut sums = Lanes::splat(simd, 0.0);
        for at in vector_starts(simd, scores.len()) {
            let weights = (Lanes::load_or(simd, scores, at, f32::NEG_INFINITY) - max_score).exp();
            weights.store(scores, at);
            sums = sums + weights;
        }
        let factor = (sums.sum() + sink.map_or(0.0, |sink| (sink - max_score).exp())).recip();
        for at in vector_starts(simd, scores.len()) {
            (Lanes::load(simd, scores, at) * factor).store(scores, at);
        }
    }
}
