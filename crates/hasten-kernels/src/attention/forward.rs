//! The forward pass, with a softmax that is rescaled as each block of keys comes (Milakov and Gimelshein, 2018, "Online
//! normalizer calculation for softmax").

use super::{Attention, Block, ExampleHead, rows, zeros};
use crate::buffer::Buffer;
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

#[derive(Default)]
struct Scratch {
    scores: Vec<f32>,
    sums: Vec<f32>,
    values: Buffer,
    /// For each query, its maximum score so far, and the sum of `exp(score - maximum)`.
    softmax_stats: Vec<[f32; 2]>,
}

impl Attention<'_> {
    /// Writes the output, which is shaped as the queries. Gives what [`Self::backward`] needs of each softmax.
    pub fn forward(&self, threads: Threads, output: MatrixMut) -> Vec<f32> {
        assert!(output.shape() == self.queries.shape() && self.keys.shape() == self.values.shape());
        let shape = [self.queries.shape()[0], 2 * self.num_heads];
        let mut softmax_stats = vec![0.0; shape[0] * shape[1]];
        let saved_stats =
            self.split_by_example_and_head(MatrixMut::of(&mut softmax_stats, shape), |span| &span.queries);
        let outputs = self.split_by_example_and_head(output, |span| &span.queries);
        let tasks = self.tasks(threads, outputs.into_iter().zip(saved_stats));
        self.threads(threads).for_each(tasks.into_iter(), |task, scratch| {
            for (span, head, (output, saved_stats)) in task {
                self.head(span, head).forward(output, saved_stats, scratch);
            }
        });
        softmax_stats
    }
}

impl ExampleHead<'_> {
    fn forward(&self, mut output: MatrixMut, mut saved_stats: MatrixMut, scratch: &mut Scratch) {
        let [num_queries, head_dim] = output.shape();
        let sums = zeros(&mut scratch.sums, num_queries * head_dim);
        let softmax_stats = &mut scratch.softmax_stats;
        softmax_stats.clear();
        // A sink is a score that each softmax has seen before any key.
        let first_stats = self.attention.sinks.map_or([f32::MIN, 0.0], |sinks| [sinks[self.index], 1.0]);
        softmax_stats.resize(num_queries, first_stats);
        let values = scratch.values.upcast(self.values);
        for block in self.blocks() {
            let scores = aligned_scratch(&mut scratch.scores, block.size());
            self.score(&block, scores);
            with_simd!(|simd| self.online_softmax(simd, &block, scores, softmax_stats, sums));
            self.add_matmul(Matrix::of(scores, block.shape()), rows(values, &block.keys), 1.0, sums, &block.queries);
        }
        for (sums, [_, sum_exp]) in sums.chunks_exact_mut(head_dim).zip(&mut *softmax_stats) {
            // A query that sees no key gets zeros, as in PyTorch.
            *sum_exp = if *sum_exp == 0.0 { 0.0 } else { sum_exp.recip() };
            for sum in sums {
                *sum *= *sum_exp;
            }
        }
        output.set(sums);
        saved_stats.set(softmax_stats.as_flattened());
    }

    /// Turns scores into weights that are not yet divided by their sum.
    #[inline(always)]
    fn online_softmax<S: Isa>(
        &self,
        simd: S,
        block: &Block,
        scores: &mut [f32],
        softmax_stats: &mut [[f32; 2]],
        sums: &mut [f32],
    ) {
        let head_dim = self.attention.head_dim();
        for (query, scores) in block.queries.clone().zip(scores.chunks_exact_mut(block.keys.len())) {
            let (scores, first) = self.mask_and_cap(simd, query, block, scores);
            self.add_bias(simd, query, first, scores);
            let mask = self.dropout_mask(query);
            let [previous_max, mut sum_exp] = softmax_stats[query];
            let row_max = Lanes::max_of(simd, scores, previous_max);
            if row_max > previous_max && sum_exp != 0.0 {
                let correction = (previous_max - row_max).exp();
                sum_exp *= correction;
                for sum in &mut sums[query * head_dim..][..head_dim] {
                    *sum *= correction;
                }
            }
            let mut block_sum = Lanes::splat(simd, 0.0);
            for at in vector_starts(simd, scores.len()) {
                let mut weights = (Lanes::load_or(simd, scores, at, f32::NEG_INFINITY) - row_max).exp();
                block_sum = block_sum + weights;
                if let Some(mask) = mask {
                    weights = weights * mask.lanes(simd, first + at);
                }
                weights.store(scores, at);
            }
            softmax_stats[query] = [row_max, sum_exp + block_sum.sum()];
        }
    }
}
