//! The backward pass.

use super::{Attention, Block, ExampleHead, rows, zero_outside, zeros};
use crate::buffer::Buffer;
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
    /// The queries, the keys, the output and its gradient, for the matmuls that are in 32 bits.
    upcast: [Buffer; 4],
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
        // A task is some heads of examples, and their head's gradient of the bias.
        let mut tasks: Vec<(Vec<_>, _)> = Vec::new();
        if let Some(bias) = gradients.bias {
            // One thread takes all the examples of a head, so that they add to its bias in order.
            tasks.extend(bias.chunks_mut(bias.len() / self.num_heads).map(|bias| (Vec::new(), Some(bias))));
            for (span, head, sums) in self.with_heads(parts) {
                tasks[head].0.push((span, head, sums));
            }
        } else {
            tasks.extend(self.tasks(threads, parts).into_iter().map(|parts| (parts, None)));
        }
        self.threads(threads).for_each(tasks.into_iter(), |(parts, mut grad_bias), scratch: &mut Scratch| {
            for (span, index, (sums, grad_sink)) in parts {
                let [output, grad_output] =
                    [output, grad_output].map(|all| all.part(span.queries.clone(), self.columns(index)));
                let head = self.head(span, index);
                head.backward([output, grad_output], softmax_stats, sums, grad_bias.as_deref_mut(), scratch);
                if let Some(sinks) = self.sinks {
                    *grad_sink = sink_gradient(sinks[index], &scratch.query_stats);
                }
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
        [output, grad_output]: [Matrix; 2],
        softmax_stats: &[f32],
        gradients: [MatrixMut; 3],
        mut grad_bias: Option<&mut [f32]>,
        scratch: &mut Scratch,
    ) {
        let head_dim = self.attention.head_dim();
        let scale = self.attention.scale;
        let [queries, keys, fp32_output, fp32_grad_output] = &mut scratch.upcast;
        let queries = queries.upcast(self.queries);
        let keys = keys.upcast(self.keys);
        let fp32_grad_output = fp32_grad_output.upcast(grad_output);
        self.query_stats([fp32_output.upcast(output), fp32_grad_output], softmax_stats, &mut scratch.query_stats);

        let [grad_queries, grad_keys, grad_values] = &mut scratch.sums;
        let grad_queries = zeros(grad_queries, self.span.queries.len() * head_dim);
        let [grad_keys, grad_values] =
            [grad_keys, grad_values].map(|sums| zeros(sums, self.span.keys.len() * head_dim));
        for block in self.blocks() {
            let weights = aligned_scratch(&mut scratch.weights, block.size());
            let grad_scores = aligned_scratch(&mut scratch.grad_scores, block.size());
            let slopes = aligned_scratch(&mut scratch.slopes, block.keys.len());
            self.score(&block, weights);
            Matmul::new(rows(grad_output, &block.queries), rows(self.values, &block.keys).transposed())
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
            let grad_output = rows(fp32_grad_output, &block.queries);
            self.add_matmul(weights.transposed(), grad_output, 1.0, grad_values, &block.keys);
            self.add_matmul(grad_scores.transposed(), rows(queries, &block.queries), scale, grad_keys, &block.keys);
            self.add_matmul(grad_scores, rows(keys, &block.keys), scale, grad_queries, &block.queries);
        }
        for (mut gradient, sums) in gradients.into_iter().zip([grad_queries, grad_keys, grad_values]) {
            gradient.set(sums);
        }
    }

    /// Fills [`Scratch::query_stats`]. Both matrices are in 32 bits.
    fn query_stats(&self, [output, grad_output]: [Matrix; 2], softmax_stats: &[f32], stats: &mut Vec<[f32; 3]>) {
        stats.clear();
        with_simd!(|simd| for (query, token) in self.span.queries.clone().enumerate() {
            let softmax = &softmax_stats[2 * (token * self.attention.num_heads + self.index)..];
            let delta = dot(simd, output.row(query, &mut Vec::new()), grad_output.row(query, &mut Vec::new()));
            stats.push([softmax[0], softmax[1], delta]);
        });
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
