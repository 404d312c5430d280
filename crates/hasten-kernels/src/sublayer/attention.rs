//! Self-attention of each sequence's newest token, over a KV cache.

use std::ops::Range;

use super::linear::write_columns;
use super::{Linear, Residual, share_columns};
use crate::{Attention, Matrix, MatrixMut, RmsNorm, Span, Threads, Window, rotate};

/// `o_proj(attention(rotate(q_norm(q)), rotate(k_norm(k)), v))`, with one token for each sequence.
#[derive(Clone, Copy, Debug)]
pub struct DecodeAttention<'a> {
    /// The layers whose outputs, side by side, are the queries, the keys and the values.
    pub qkv_proj: &'a [Linear<'a>],
    /// The last layer.
    pub o_proj: Linear<'a>,
    /// The features of a head.
    pub head_dim: usize,
    /// The norms of each head's query and key.
    pub qk_norms: Option<[RmsNorm<'a>; 2]>,
    /// The cosines and sines of [`rotate`].
    pub rotation: Option<[&'a [f32]; 2]>,
    /// As [`Attention::scale`].
    pub scale: f32,
    /// As [`Attention::softcap`].
    pub softcap: Option<f32>,
    /// As [`Attention::sinks`].
    pub sinks: Option<&'a [f32]>,
    /// The cache's row for each token's key and value.
    pub slots: &'a [usize],
    /// The cache's rows that each token sees, its own among them.
    pub spans: &'a [Span],
}

impl DecodeAttention<'_> {
    /// Stores the tokens' keys and values in the cache, and computes the residual stream after attention.
    pub fn forward(&self, threads: Threads, residual: &Residual, mut cache: [MatrixMut; 2], output: MatrixMut) {
        let tokens = residual.tokens();
        let q_dim = self.o_proj.weight.shape()[1];
        let kv_dim = cache[0].shape()[1];
        let shape = [tokens, q_dim + 2 * kv_dim];
        let mut qkv = vec![0.0; shape[0] * shape[1]];
        let matmul_threads = residual.threads_for(threads, self.qkv_proj);
        share_columns(matmul_threads, MatrixMut::of(&mut qkv, shape), self.head_dim, |columns, output| {
            self.write_heads(residual, [q_dim, kv_dim], columns, output);
        });

        assert_eq!(self.slots.len(), tokens);
        for (token, slot) in qkv.chunks_exact(shape[1]).zip(self.slots) {
            for (cached, new) in cache.iter_mut().zip(token[q_dim..].chunks_exact(kv_dim)) {
                cached.set_row(*slot, new);
            }
        }
        let [keys, values] = cache.map(|cached| cached.into_matrix().allowing_bf16_dot(residual.input.allows_bf16_dot));
        let attention = Attention {
            queries: Matrix::of(&qkv, shape).part(0..tokens, 0..q_dim),
            keys,
            values,
            num_heads: q_dim / self.head_dim,
            spans: self.spans,
            window: Window::All,
            scale: self.scale,
            softcap: self.softcap,
            sinks: self.sinks,
            bias: None,
            dropout: None,
        };
        let mut attended = vec![0.0; tokens * q_dim];
        attention.decode(threads, MatrixMut::of(&mut attended, [tokens, q_dim]));
        residual.finish(threads, &attended, &self.o_proj, output);
    }

    /// Computes the whole heads in these columns of the queries, keys and values.
    fn write_heads(
        &self,
        residual: &Residual,
        [q_dim, kv_dim]: [usize; 2],
        columns: Range<usize>,
        mut output: MatrixMut,
    ) {
        let input = residual.normed_input();
        let within = |start: usize, end: usize| columns.start.clamp(start, end)..columns.end.clamp(start, end);
        for (index, columns) in [within(0, q_dim), within(q_dim, q_dim + kv_dim)].into_iter().enumerate() {
            if !columns.is_empty() {
                let output = output.take_columns(columns.len());
                let projected = residual.project(&input, self.qkv_proj, columns);
                self.norm_and_rotate(projected, self.qk_norms.as_ref().map(|norms| &norms[index]), output);
            }
        }
        let values = within(q_dim + kv_dim, q_dim + 2 * kv_dim);
        write_columns(residual.operand(&input), self.qkv_proj, values, output);
    }

    fn norm_and_rotate(&self, mut heads: Vec<f32>, norm: Option<&RmsNorm>, mut output: MatrixMut) {
        if let Some(norm) = norm {
            let shape = [heads.len() / self.head_dim, self.head_dim];
            let unnormed = heads.clone();
            norm.forward(Threads::ONE, Matrix::of(&unnormed, shape), None, MatrixMut::of(&mut heads, shape));
        }
        match self.rotation {
            Some(tables) => {
                rotate(Threads::ONE, Matrix::of(&heads, output.shape()), self.head_dim, tables, 1.0, output);
            }
            None => output.set(&heads),
        }
    }
}
