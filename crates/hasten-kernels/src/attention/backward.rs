//! The backward pass.

use super::{Attention, Block, ExampleHead, rows, zero_outside, zeros};
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, dot, vector_starts, with_simd};
use crate::{Matmul, Matrix, MatrixMut, Threads};

/// Where attention's gradients go.
#[derive(Debug)]
pub struct AttentionGradients<'a> {
    /// Shaped as the queries.
    pub queries: MatrixMut<'a>,
    /// With as many heads as the queries. The caller adds up those that share a key head.
    pub keys: MatrixMut<'a>,
    /// As for the keys.
    pub values: MatrixMut<'a>,
    /// Shaped as the bias, and added to.
    pub bias: Option<&'a mut [f32]>,
    /// `[examples, num_heads]`, which is written only if there are sinks. The caller adds up the examples.
    pub sinks: &'a mut [f32],
}

#[derive(Default)]
struct Scratch {
    weights: Vec<f32>,
    grad_scores: Vec<f32>,
    sums: [Vec<f32>; 3],
    rows: [Vec<f32>; 2],
    /// The soft cap's derivative at each of one query's scores.
    slopes: Vec<f32>,
    /// For each query: its maximum score, the reciprocal of its softmax's denominator, and `output · grad_output`.
    query_stats: Vec<[f32; 3]>,
}

impl Attention<'_> {
    /// Writes `gradients`, from the output, the output's gradient, and what [`Self::forward`] returned.
    pub fn backward(
        &self,
        threads: Threads,
        output: Matrix,
        grad_output: Matrix,
        softmax_stats: &[f32],
        gradients: AttentionGradients,
    ) {
        let queries = self.split_by_example_and_head(gradients.queries, |span| &span.queries);
        let [keys, values] =
            [gradients.keys, gradients.values].map(|whole| self.split_by_example_and_head(whole, |span| &span.keys));
        let parts = queries.into_iter().zip(keys).zip(values).map(|((queries, keys), values)| [queries, keys, values]);
        assert_eq!(gradients.sinks.len(), self.spans.len() * self.num_heads);
        let parts = parts.zip(gradients.sinks);
        // A part is one head of one example. A task is some parts, and their head's gradient of the bias.
        let parts =
            parts.enumerate().map(|(part, sums)| (&self.spans[part / self.num_heads], part % self.num_heads, sums));
        let mut tasks: Vec<(Vec<_>, _)> = Vec::new();
        if let Some(bias) = gradients.bias {
            // One thread takes all the examples of a head, so that they add to its bias in order.
            tasks.extend(bias.chunks_mut(bias.len() / self.num_heads).map(|bias| (Vec::new(), Some(bias))));
            for (span, head, sums) in parts {
                tasks[head].0.push((span, head, sums));
            }
        } else {
            tasks.extend(parts.map(|part| (vec![part], None)));
            tasks.sort_by_key(|(parts, _)| std::cmp::Reverse(parts[0].0.keys.len()));
        }
        self.threads(threads).for_each(tasks.into_iter(), |(parts, mut grad_bias), scratch: &mut Scratch| {
            for (span, index, (sums, grad_sink)) in parts {
                let [output, grad_output] =
                    [output, grad_output].map(|all| all.part(span.queries.clone(), self.columns(index)));
                scratch.query_stats.clear();
                for (query, token) in span.queries.clone().enumerate() {
                    let [first, second] = &mut scratch.rows;
                    let output = output.row(query, first);
                    let grad_output = grad_output.row(query, second);
                    let softmax = &softmax_stats[2 * (token * self.num_heads + index)..];
                    scratch.query_stats.push([
                        softmax[0],
                        softmax[1],
                        with_simd!(|simd| dot(simd, output, grad_output)),
                    ]);
                }
                if let Some(sinks) = self.sinks {
                    *grad_sink = sink_gradient(sinks[index], &scratch.query_stats);
                }
                self.head(span, index).backward(grad_output, sums, grad_bias.as_deref_mut(), scratch);
            }
        });
    }
}

/// As a score's gradient, for a key whose value is zero.
fn sink_gradient(sink: f32, query_stats: &[[f32; 3]]) -> f32 {
    query_stats.iter().map(|[row_max, inverse_sum, delta]| -(sink - row_max).exp() * inverse_sum * delta).sum()
}

impl ExampleHead<'_> {
    fn backward(
        &self,
        grad_output: Matrix,
        gradients: [MatrixMut; 3],
        mut grad_bias: Option<&mut [f32]>,
        scratch: &mut Scratch,
    ) {
        let head_dim = self.attention.head_dim();
        let scale = self.attention.scale;
        let [grad_queries, grad_keys, grad_values] = &mut scratch.sums;
        let grad_queries = zeros(grad_queries, self.span.queries.len() * head_dim);
        let [grad_keys, grad_values] =
            [grad_keys, grad_values].map(|sums| zeros(sums, self.span.keys.len() * head_dim));
        for block in self.blocks() {
            let weights = aligned_scratch(&mut scratch.weights, block.size());
            let grad_scores = aligned_scratch(&mut scratch.grad_scores, block.size());
            let slopes = aligned_scratch(&mut scratch.slopes, block.keys.len());
            let grad_output = rows(grad_output, &block.queries);
            self.score(&block, weights);
            Matmul::new(grad_output, rows(self.values, &block.keys).transposed())
                .write(Threads::ONE, MatrixMut::of(grad_scores, block.shape()));
            with_simd!(|simd| self.softmax_backward(
                simd,
                &block,
                [weights, grad_scores, slopes],
                &scratch.query_stats,
                grad_bias.as_deref_mut()
            ));

            let weights = Matrix::of(weights, block.shape());
            let grad_scores = Matrix::of(grad_scores, block.shape());
            self.add_matmul(weights.transposed(), grad_output, 1.0, grad_values, &block.keys);
            self.add_matmul(
                grad_scores.transposed(),
                rows(self.queries, &block.queries),
                scale,
                grad_keys,
                &block.keys,
            );
            self.add_matmul(grad_scores, rows(self.keys, &block.keys), scale, grad_queries, &block.queries);
        }
        for (mut gradient, sums) in gradients.into_iter().zip([grad_queries, grad_keys, grad_values]) {
            gradient.set(sums);
        }
    }

    /// Turns scores into weights, and the weights' gradients into the scores'.
    #[inline(always)]
    fn softmax_backward<S: Isa>(
        &self,
        simd: S,
        block: &Block,
        [scores, grad_scores, slopes]: [&mut [f32]; 3],
        query_stats: &[[f32; 3]],
        mut grad_bias: Option<&mut [f32]>,
    ) {
        let rows = scores.chunks_exact_mut(block.keys.len()).zip(grad_scores.chunks_exact_mut(block.keys.len()));
        for (query, (scores, grad_scores)) in block.queries.clone().zip(rows) {
            let (scores, first) = self.mask_and_cap(simd, query, block, scores);
            if let Some(cap) = self.attention.softcap {
                for at in vector_starts(simd, scores.len()) {
                    Lanes::load(simd, scores, at).softcap_slope(cap).store(slopes, at);
                }
            }
            self.add_bias(simd, query, first, scores);
            let mask = self.dropout_mask(query);
            let grad_scores =
                zero_outside(grad_scores, first - block.keys.start..first - block.keys.start + scores.len());
            let [row_max, inverse_sum, delta] = query_stats[query];
            for at in vector_starts(simd, scores.len()) {
                let weights = (Lanes::load_or(simd, scores, at, f32::NEG_INFINITY) - row_max).exp() * inverse_sum;
                let kept = if let Some(mask) = mask { weights * mask.lanes(simd, first + at) } else { weights };
                (kept * Lanes::load(simd, grad_scores, at) - weights * delta).store(grad_scores, at);
                kept.store(scores, at);
            }
            if let Some(grad_bias) = grad_bias.as_deref_mut()
                && let Some((_, layout)) = self.bias
            {
                let grad_bias = &mut grad_bias[layout.row(query)][first..][..grad_scores.len()];
                for at in vector_starts(simd, grad_scores.len()) {
                    (Lanes::load(simd, grad_bias, at) + Lanes::load(simd, grad_scores, at)).store(grad_bias, at);
                }
            }
            if self.attention.softcap.is_some() {
                for at in vector_starts(simd, grad_scores.len()) {
                    (Lanes::load(simd, grad_scores, at) * Lanes::load(simd, slopes, at)).store(grad_scores, at);
                }
            }
        }
    }
}
