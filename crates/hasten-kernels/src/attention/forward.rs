//! The forward pass, with a softmax that is rescaled as each block of keys comes.

use super::{Attention, Block, Head, rows, zeros};
use crate::matrix::room;
use crate::simd::{Isa, Lanes, steps, with_simd};
use crate::{Matrix, MatrixMut, Threads};

#[derive(Default)]
struct Scratch {
    scores: Vec<f32>,
    sums: Vec<f32>,
    /// For each query, its highest score and the sum of the exponentials of its scores less that.
    softmaxes: Vec<[f32; 2]>,
}

impl Attention<'_> {
    /// Writes the output, which is shaped as the queries. Gives what [`Self::backward`] needs of each softmax.
    pub fn forward(&self, threads: Threads, output: MatrixMut) -> Vec<f32> {
        assert!(output.shape() == self.queries.shape() && self.keys.shape() == self.values.shape());
        let shape = [self.queries.shape()[0], 2 * self.heads];
        let mut softmaxes = vec![0.0; shape[0] * shape[1]];
        let kept = self.cut(MatrixMut::of(&mut softmaxes, shape), |span| &span.queries);
        let mut tasks: Vec<_> = self.cut(output, |span| &span.queries).into_iter().zip(kept).enumerate().collect();
        // The longest go first, so that no thread ends with one alone.
        tasks.sort_by_key(|(task, _)| std::cmp::Reverse(self.spans[task / self.heads].keys.len()));
        self.threads(threads).for_each(tasks.into_iter(), |(task, (output, kept)), scratch| {
            self.head(&self.spans[task / self.heads], task % self.heads).forward(output, kept, scratch);
        });
        softmaxes
    }
}

impl Head<'_> {
    fn forward(&self, mut output: MatrixMut, mut kept: MatrixMut, scratch: &mut Scratch) {
        let [count, width] = output.shape();
        let (sums, softmaxes) = (zeros(&mut scratch.sums, count * width), &mut scratch.softmaxes);
        softmaxes.clear();
        softmaxes.resize(count, [f32::MIN, 0.0]);
        for block in self.blocks() {
            let scores = room(&mut scratch.scores, block.size());
            self.score(&block, scores);
            with_simd!(|simd| self.weigh(simd, &block, scores, softmaxes, sums));
            self.add([Matrix::of(scores, block.shape()), rows(self.values, &block.keys)], 1.0, sums, &block.queries);
        }
        for (sums, [_, total]) in sums.chunks_exact_mut(width).zip(&mut *softmaxes) {
            // A query that sees no key gets zeros, as in PyTorch.
            *total = if *total == 0.0 { 0.0 } else { total.recip() };
            for sum in sums {
                *sum *= *total;
            }
        }
        output.set(sums);
        kept.set(softmaxes.as_flattened());
    }

    /// Turns scores into weights that are not yet divided by their total.
    #[inline(always)]
    fn weigh<S: Isa>(&self, simd: S, block: &Block, scores: &mut [f32], softmaxes: &mut [[f32; 2]], sums: &mut [f32]) {
        let width = self.terms.width();
        for (query, scores) in block.queries.clone().zip(scores.chunks_exact_mut(block.keys.len())) {
            let ((scores, first), mask) = (self.narrow(simd, query, block, scores), self.mask(query));
            let [earlier, mut total] = softmaxes[query];
            let highest = Lanes::highest(simd, scores, earlier);
            if highest > earlier && total != 0.0 {
                let factor = (earlier - highest).exp();
                total *= factor;
                for sum in &mut sums[query * width..][..width] {
                    *sum *= factor;
                }
            }
            let mut added = Lanes::splat(simd, 0.0);
            for at in steps(simd, scores.len()) {
                let mut weights = (Lanes::load_or(simd, scores, at, f32::NEG_INFINITY) - highest).exp();
                added = added + weights;
                if let Some(mask) = mask {
                    weights = weights * mask.lanes(simd, first + at);
                }
                weights.store(scores, at);
            }
            softmaxes[query] = [highest, total + added.sum()];
        }
    }
}
