//! Variable-length flash attention (Dao et al., 2022, "FlashAttention: Fast and Memory-Efficient Exact Attention with
//! IO-Awareness"): a block of scores at a time, within each example of a packed batch. Backward recomputes the scores.

mod backward;
mod decode;
mod forward;

use std::cmp::Reverse;
use std::ops::Range;

pub use self::backward::AttentionGradients;
use crate::dropout::RowMask;
use crate::simd::{Isa, Lanes, vector_starts};
use crate::{Addend, Dropout, Matmul, Matrix, MatrixMut, Threads};

const MAX_BLOCK_KEYS: usize = 512;
/// The most scores in a head of a short example.
const MAX_SHORT_SCORES: usize = 32 * 32;

/// The rows of one example, as two steps of `cu_seqlens`. Its last query is at the position of its last key.
#[derive(Clone, Debug)]
pub struct Span {
    /// The query rows, which follow those of the example before.
    pub queries: Range<usize>,
    /// The key rows. For a backward pass they too follow those of the example before.
    pub keys: Range<usize>,
}

/// Which keys of its example a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// All of them, later ones too.
    All,
    /// At most this many, ending at the query's position.
    Causal(usize),
    /// Those at most this far from the query's position, on either side.
    Around(usize),
}

/// How each head's part of a bias lies, by place in the example.
#[derive(Clone, Copy, Debug)]
pub enum BiasLayout {
    /// `[queries, keys]`.
    Pairs([usize; 2]),
    /// For examples of up to this length: one score for each `key - query`, from the lowest.
    Distances(usize),
}

impl BiasLayout {
    /// The most queries and keys that an example may have.
    pub fn reach(self) -> [usize; 2] {
        match self {
            Self::Pairs(shape) => shape,
            Self::Distances(length) => [length; 2],
        }
    }

    /// A query's scores in its head's part.
    #[inline(always)]
    fn row(self, query: usize) -> Range<usize> {
        match self {
            Self::Pairs([_, keys]) => query * keys..(query + 1) * keys,
            Self::Distances(length) => length - 1 - query..2 * length - 1 - query,
        }
    }
}

/// `dropout(softmax(softcap(scale q kᵀ) + bias)) v` for each example and head.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// `[tokens, num_heads * head_dim]`.
    pub queries: Matrix<'a>,
    /// `[tokens, num_kv_heads * head_dim]`. Each KV head serves a run of query heads.
    pub keys: Matrix<'a>,
    /// Shaped as the keys.
    pub values: Matrix<'a>,
    /// The number of query heads.
    pub num_heads: usize,
    /// The examples.
    pub spans: &'a [Span],
    /// The keys that a query sees.
    pub window: Window,
    /// Multiplies the scores.
    pub scale: f32,
    /// Turns each scaled score into `softcap tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// For each head, one more logit in its softmax, which has no value.
    pub sinks: Option<&'a [f32]>,
    /// What is added to the scores, with the heads' parts end to end.
    pub bias: Option<(&'a [f32], BiasLayout)>,
    /// The dropout of the attention weights.
    pub dropout: Option<Dropout<'a>>,
}

/// One head of one example.
struct ExampleHead<'a> {
    attention: &'a Attention<'a>,
    span: &'a Span,
    index: usize,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    bias: Option<(&'a [f32], BiasLayout)>,
}

/// Some queries and some keys, by place in their example.
#[derive(Clone)]
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Attention<'_> {
    fn head_dim(&self) -> usize {
        self.queries.shape()[1] / self.num_heads
    }

    /// The columns of a head in a matrix that has them all.
    fn columns(&self, head: usize) -> Range<usize> {
        head * self.head_dim()..(head + 1) * self.head_dim()
    }

    fn head<'a>(&'a self, span: &'a Span, index: usize) -> ExampleHead<'a> {
        let kv_columns = self.columns(index / (self.queries.shape()[1] / self.keys.shape()[1]));
        ExampleHead {
            attention: self,
            span,
            index,
            queries: self.queries.part(span.queries.clone(), self.columns(index)),
            keys: self.keys.part(span.keys.clone(), kv_columns.clone()),
            values: self.values.part(span.keys.clone(), kv_columns),
            bias: self.bias.map(|(all, layout)| (&all[all.len() / self.num_heads * index..], layout)),
        }
    }

    fn threads(&self, threads: Threads) -> Threads {
        let scores: usize = self.spans.iter().map(|span| (span.queries.len() + 4) * span.keys.len()).sum();
        threads.for_cycles(scores * self.queries.shape()[1] / 8)
    }

    /// Cuts a matrix with a row for each query, or each key, into a part for each example and then each head.
    fn split_by_example_and_head<'a>(
        &self,
        matrix: MatrixMut<'a>,
        rows_of: fn(&Span) -> &Range<usize>,
    ) -> Vec<MatrixMut<'a>> {
        let mut end = 0;
        for rows in self.spans.iter().map(rows_of) {
            assert_eq!(rows.start, end, "the examples follow each other");
            end = rows.end;
        }
        matrix.into_grid(self.spans.iter().map(|span| rows_of(span).len()), self.num_heads)
    }

    /// Gives each part of such a split its example and its head.
    fn with_heads<T>(&self, parts: impl Iterator<Item = T>) -> impl Iterator<Item = (&Span, usize, T)> {
        parts.enumerate().map(|(index, part)| (&self.spans[index / self.num_heads], index % self.num_heads, part))
    }

    /// A task is one head, or all the heads of a short example, whose cache lines would else pass between threads.
    fn tasks<T>(&self, threads: Threads, parts: impl Iterator<Item = T>) -> Vec<Vec<(&Span, usize, T)>> {
        let has_examples_to_spare = self.spans.len() >= 2 * threads.count;
        let mut tasks: Vec<Vec<_>> = Vec::new();
        for (span, head, part) in self.with_heads(parts) {
            let is_short = span.queries.len() * span.keys.len() <= MAX_SHORT_SCORES;
            match tasks.last_mut() {
                Some(task) if has_examples_to_spare && is_short && head > 0 => task.push((span, head, part)),
                _ => tasks.push(vec![(span, head, part)]),
            }
        }
        // The longest go first, so that no thread ends with one alone.
        tasks.sort_by_key(|task| Reverse(task[0].0.keys.len() * task[0].0.queries.len() * task.len()));
        tasks
    }
}

impl ExampleHead<'_> {
    /// The keys that a query sees.
    #[inline(always)]
    fn visible_keys(&self, query: usize) -> Range<usize> {
        let num_keys = self.span.keys.len();
        // One past the query's own position.
        let end = (query + 1 + num_keys).saturating_sub(self.span.queries.len());
        match self.attention.window {
            Window::All => 0..num_keys,
            Window::Causal(size) => end.saturating_sub(size)..end,
            Window::Around(reach) => {
                end.saturating_sub(1).saturating_sub(reach)..end.saturating_add(reach).min(num_keys)
            }
        }
    }

    /// Blocks that cover what the queries see.
    fn blocks(&self) -> impl Iterator<Item = Block> {
        let num_queries = self.span.queries.len();
        // More queries at once share the cost of packing the keys, but compute more scores that they do not see.
        let max_queries = match self.attention.window {
            Window::All => 192,
            Window::Causal(_) => (num_queries / 4).next_multiple_of(48).clamp(48, 192),
            Window::Around(reach) => (reach / 2).next_multiple_of(48).clamp(48, 192),
        };
        (0..num_queries).step_by(max_queries).flat_map(move |first| {
            let queries = first..num_queries.min(first + max_queries);
            let start = self.visible_keys(first).start;
            let end = self.visible_keys(queries.end - 1).end;
            (start..end)
                .step_by(MAX_BLOCK_KEYS)
                .map(move |key| Block { queries: queries.clone(), keys: key..end.min(key + MAX_BLOCK_KEYS) })
        })
    }

    fn score(&self, block: &Block, scores: &mut [f32]) {
        let matmul = Matmul::new(rows(self.queries, &block.queries), rows(self.keys, &block.keys).transposed());
        Matmul { scale: self.attention.scale, ..matmul }.write(Threads::ONE, MatrixMut::of(scores, block.shape()));
    }

    /// Zeroes a query's scores for the keys that it does not see. Gives the other scores, capped, and their first key.
    #[inline(always)]
    fn mask_and_cap<'a, S: Isa>(
        &self,
        simd: S,
        query: usize,
        block: &Block,
        scores: &'a mut [f32],
    ) -> (&'a mut [f32], usize) {
        let visible_keys = self.visible_keys(query);
        let keys = &block.keys;
        let first = visible_keys.start.clamp(keys.start, keys.end);
        let end = visible_keys.end.clamp(keys.start, keys.end);
        let scores = zero_outside(scores, first - keys.start..end - keys.start);
        self.cap(simd, scores);
        (scores, first)
    }

    #[inline(always)]
    fn cap<S: Isa>(&self, simd: S, scores: &mut [f32]) {
        if let Some(cap) = self.attention.softcap {
            for at in vector_starts(simd, scores.len()) {
                Lanes::load(simd, scores, at).softcap(cap).store(scores, at);
            }
        }
    }

    /// Adds any bias to a query's scores for the keys from `first` on.
    #[inline(always)]
    fn add_bias<S: Isa>(&self, simd: S, query: usize, first: usize, scores: &mut [f32]) {
        if let Some((bias, layout)) = self.bias {
            let bias = &bias[layout.row(query)][first..first + scores.len()];
            for at in vector_starts(simd, scores.len()) {
                (Lanes::load(simd, scores, at) + Lanes::load(simd, bias, at)).store(scores, at);
            }
        }
    }

    #[inline(always)]
    fn dropout_mask(&self, query: usize) -> Option<RowMask<'_>> {
        Some(self.attention.dropout?.row((self.span.queries.start + query) * self.attention.num_heads + self.index))
    }

    /// Adds `scale left right` to these rows of `sums`, which is as wide as a head.
    fn add_matmul(&self, left: Matrix, right: Matrix, scale: f32, sums: &mut [f32], rows: &Range<usize>) {
        let head_dim = self.attention.head_dim();
        let sums = MatrixMut::of(&mut sums[rows.start * head_dim..rows.end * head_dim], [rows.len(), head_dim]);
        Matmul { left, right, scale, addend: Addend::Output }.write(Threads::ONE, sums);
    }
}

impl Block {
    fn shape(&self) -> [usize; 2] {
        [self.queries.len(), self.keys.len()]
    }

    fn size(&self) -> usize {
        self.queries.len() * self.keys.len()
    }
}

fn rows<'a>(matrix: Matrix<'a>, rows: &Range<usize>) -> Matrix<'a> {
    matrix.part(rows.clone(), 0..matrix.shape()[1])
}

fn zeros(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    let values = crate::matrix::aligned_scratch(scratch, length);
    values.fill(0.0);
    values
}

/// Zeroes the values outside `range`, and gives those inside.
#[inline(always)]
fn zero_outside(values: &mut [f32], range: Range<usize>) -> &mut [f32] {
    let (before, values) = values.split_at_mut(range.start);
    let (values, after) = values.split_at_mut(range.len());
    for others in [before, after] {
        if !others.is_empty() {
            others.fill(0.0);
        }
    }
    values
}
