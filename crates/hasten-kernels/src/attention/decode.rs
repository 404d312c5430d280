//! Attention of one query for each example, as in decoding. It is bound by reading the keys and values, so the heads
//! that share them go together, and read them once.

use super::{Attention, ExampleHead, Span, zeros};
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, dot, vector_starts, with_simd};
use crate::{MatrixMut, Threads};

/// How many keys ahead to prefetch.
const PREFETCH_KEYS: usize = 8;

#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    scores: Vec<f32>,
    sums: Vec<f32>,
    row: Vec<f32>,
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
        let first_head = kv_head * width / head_dim;
        let shared = self.head(span, first_head);
        let visible = shared.visible_keys(0);
        let queries = self.queries.part(span.queries.clone(), kv_head * width..(kv_head + 1) * width);
        let queries = queries.row(0, &mut scratch.queries);
        let scores = aligned_scratch(&mut scratch.scores, visible.len() * width / head_dim);
        let sums = zeros(&mut scratch.sums, width);

        with_simd!(|simd| if !visible.is_empty() {
            for (index, key) in visible.clone().enumerate() {
                shared.keys.prefetch_row(key + PREFETCH_KEYS);
                shared.values.prefetch_row(key);
                let key = shared.keys.row(key, &mut scratch.row);
                for (head, query) in queries.chunks_exact(head_dim).enumerate() {
                    scores[head * visible.len() + index] = self.scale * dot(simd, query, key);
                }
            }
            for (head, scores) in scores.chunks_exact_mut(visible.len()).enumerate() {
                self.head(span, first_head + head).softmax(simd, visible.start, scores);
            }
            for (index, key) in visible.clone().enumerate() {
                let value = shared.values.row(key, &mut scratch.row);
                for (head, sums) in sums.chunks_exact_mut(head_dim).enumerate() {
                    let weight = Lanes::splat(simd, scores[head * visible.len() + index]);
                    for at in vector_starts(simd, head_dim) {
                        Lanes::load(simd, value, at).mul_add(weight, Lanes::load(simd, sums, at)).store(sums, at);
                    }
                }
            }
        });
        output.set(sums);
    }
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
