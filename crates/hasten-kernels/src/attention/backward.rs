//! The backward pass.

use super::{Attention, Block, Head, only, rows, zeros};
use crate::matrix::room;
use crate::simd::{Isa, Lanes, steps, with_simd};
use crate::{Matrix, MatrixMut, Product, Threads};

/// Where attention's gradients go.
#[derive(Debug)]
pub struct Gradients<'a> {
    /// Shaped as the queries.
    pub queries: MatrixMut<'a>,
    /// With as many heads as the queries. The caller adds up those that share a key head.
    pub keys: MatrixMut<'a>,
    /// As for the keys.
    pub values: MatrixMut<'a>,
    /// Shaped as the bias, and added to.
    pub bias: Option<&'a mut [f32]>,
}

#[derive(Default)]
struct Scratch {
    weights: Vec<f32>,
    slopes: Vec<f32>,
    sums: [Vec<f32>; 3],
    rows: [Vec<f32>; 2],
    /// For each query, its highest score, the reciprocal of its total, and its output's product with that one's gradient.
    queries: Vec<[f32; 3]>,
}

impl Attention<'_> {
    /// From the output, the output's gradient, and what [`Self::forward`] returned.
    pub fn backward(&self, threads: Threads, [output, upstream]: [Matrix; 2], softmaxes: &[f32], gradients: Gradients) {
        let queries = self.cut(gradients.queries, |span| &span.queries);
        let [keys, values] = [gradients.keys, gradients.values].map(|whole| self.cut(whole, |span| &span.keys));
        let parts = queries.into_iter().zip(keys).zip(values).map(|((queries, keys), values)| [queries, keys, values]);
        let parts = parts.enumerate().map(|(part, sums)| (&self.spans[part / self.heads], part % self.heads, sums));
        let mut tasks: Vec<(Vec<_>, _)> = Vec::new();
        if let Some(bias) = gradients.bias {
            // One thread takes all the examples of a head, so that they add to its bias in order.
            tasks.extend(bias.chunks_mut(bias.len() / self.heads).map(|bias| (Vec::new(), Some(bias))));
            parts.for_each(|part| tasks[part.1].0.push(part));
        } else {
            tasks.extend(parts.map(|part| (vec![part], None)));
            tasks.sort_by_key(|(parts, _)| std::cmp::Reverse(parts[0].0.keys.len()));
        }
        self.threads(threads).for_each(tasks.into_iter(), |(parts, mut bias), scratch: &mut Scratch| {
            for (span, index, sums) in parts {
                let [output, upstream] =
                    [output, upstream].map(|all| all.part(span.queries.clone(), self.columns(index)));
                scratch.queries.clear();
                for (query, token) in span.queries.clone().enumerate() {
                    let [first, second] = &mut scratch.rows;
                    let (output, upstream) = (output.row(query, first), upstream.row(query, second));
                    let softmax = &softmaxes[2 * (token * self.heads + index)..];
                    scratch.queries.push([softmax[0], softmax[1], with_simd!(|simd| dot(simd, output, upstream))]);
                }
                self.head(span, index).backward(upstream, sums, bias.as_deref_mut(), scratch);
            }
        });
    }
}

#[inline(always)]
fn dot<S: Isa>(simd: S, first: &[f32], second: &[f32]) -> f32 {
    let mut sum = Lanes::splat(simd, 0.0);
    for at in steps(simd, first.len()) {
        sum = Lanes::load(simd, first, at).mul_add(Lanes::load(simd, second, at), sum);
    }
    sum.sum()
}

impl Head<'_> {
    fn backward(
        &self,
        upstream: Matrix,
        gradients: [MatrixMut; 3],
        mut bias: Option<&mut [f32]>,
        scratch: &mut Scratch,
    ) {
        let (width, scale, [of_queries, of_keys, of_values]) =
            (self.terms.width(), self.terms.scale, &mut scratch.sums);
        let of_queries = zeros(of_queries, self.span.queries.len() * width);
        let [of_keys, of_values] = [of_keys, of_values].map(|sums| zeros(sums, self.span.keys.len() * width));
        for block in self.blocks() {
            let [weights, slopes] = [&mut scratch.weights, &mut scratch.slopes].map(|each| room(each, block.size()));
            let upstream = rows(upstream, &block.queries);
            self.score(&block, weights);
            Product::new(upstream, rows(self.values, &block.keys).transposed())
                .write(Threads::ONE, MatrixMut::of(slopes, block.shape()));
            with_simd!(|simd| self.through_softmax(
                simd,
                &block,
                [weights, slopes],
                &scratch.queries,
                bias.as_deref_mut()
            ));

            let [weights, slopes] = [weights, slopes].map(|each| Matrix::of(each, block.shape()));
            self.add([weights.transposed(), upstream], 1.0, of_values, &block.keys);
            self.add([slopes.transposed(), rows(self.queries, &block.queries)], scale, of_keys, &block.keys);
            self.add([slopes, rows(self.keys, &block.keys)], scale, of_queries, &block.queries);
        }
        gradients.into_iter().zip([of_queries, of_keys, of_values]).for_each(|(mut output, sums)| output.set(sums));
    }

    /// Turns scores into weights, and the weights' gradients into the scores'.
    #[inline(always)]
    fn through_softmax<S: Isa>(
        &self,
        simd: S,
        block: &Block,
        [scores, slopes]: [&mut [f32]; 2],
        queries: &[[f32; 3]],
        mut bias: Option<&mut [f32]>,
    ) {
        let rows = scores.chunks_exact_mut(block.keys.len()).zip(slopes.chunks_exact_mut(block.keys.len()));
        for (query, (scores, slopes)) in block.queries.clone().zip(rows) {
            let ((scores, first), mask) = (self.narrow(simd, query, block, scores), self.mask(query));
            let slopes = only(slopes, first - block.keys.start..first - block.keys.start + scores.len());
            let [highest, share, mean_slope] = queries[query];
            for at in steps(simd, scores.len()) {
                let weights = (Lanes::load_or(simd, scores, at, f32::NEG_INFINITY) - highest).exp() * share;
                let kept = if let Some(mask) = mask { weights * mask.lanes(simd, first + at) } else { weights };
                (kept * Lanes::load(simd, slopes, at) - weights * mean_slope).store(slopes, at);
                kept.store(scores, at);
            }
            if let Some((bias, (_, layout))) = bias.as_deref_mut().zip(self.bias) {
                let bias = &mut bias[layout.row(query)][first..][..slopes.len()];
                for at in steps(simd, slopes.len()) {
                    (Lanes::load(simd, bias, at) + Lanes::load(simd, slopes, at)).store(bias, at);
                }
            }
        }
    }
}
