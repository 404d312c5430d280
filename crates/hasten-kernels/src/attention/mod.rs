//! Attention within each example of a packed batch, a block of scores at a time. Backward computes the scores again.

mod backward;
mod forward;

use std::ops::Range;

pub use self::backward::Gradients;
use crate::dropout::RowMask;
use crate::simd::{Isa, Lanes, steps};
use crate::{Dropout, Matrix, MatrixMut, Onto, Product, Threads};

const MOST_KEYS: usize = 512;

/// The rows of one example. Its last query is at the position of its last key.
#[derive(Clone, Debug)]
pub struct Span {
    /// Each example's follow the last one's.
    pub queries: Range<usize>,
    /// For a backward pass, each example's follow the last one's.
    pub keys: Range<usize>,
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

/// `dropout(softmax(scale q kᵀ + bias)) v` for each example and head.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// `[tokens, heads * width]`.
    pub queries: Matrix<'a>,
    /// They may have fewer heads, each of which serves a run of query heads.
    pub keys: Matrix<'a>,
    /// Shaped as the keys.
    pub values: Matrix<'a>,
    /// Those of the queries.
    pub heads: usize,
    /// The examples.
    pub spans: &'a [Span],
    /// How many keys a query sees, ending at its own position. `None` is all of its example's, later ones too.
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// The heads' parts, end to end.
    pub bias: Option<(&'a [f32], BiasLayout)>,
    /// Of the weights.
    pub dropout: Option<Dropout<'a>>,
}

/// One head of one example.
struct Head<'a> {
    terms: &'a Attention<'a>,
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
    fn width(&self) -> usize {
        self.queries.shape()[1] / self.heads
    }

    /// The columns of a head in a matrix that has them all.
    fn columns(&self, head: usize) -> Range<usize> {
        head * self.width()..(head + 1) * self.width()
    }

    fn head<'a>(&'a self, span: &'a Span, index: usize) -> Head<'a> {
        let shared = self.columns(index / (self.queries.shape()[1] / self.keys.shape()[1]));
        Head {
            terms: self,
            span,
            index,
            queries: self.queries.part(span.queries.clone(), self.columns(index)),
            keys: self.keys.part(span.keys.clone(), shared.clone()),
            values: self.values.part(span.keys.clone(), shared),
            bias: self.bias.map(|(all, layout)| (&all[all.len() / self.heads * index..], layout)),
        }
    }

    fn threads(&self, threads: Threads) -> Threads {
        let scores: usize = self.spans.iter().map(|span| (span.queries.len() + 4) * span.keys.len()).sum();
        threads.for_cycles(scores * self.queries.shape()[1] / 8)
    }

    /// Cuts a matrix with a row for each query, or each key, into a part for each example and then each head.
    fn cut<'a>(&self, mut matrix: MatrixMut<'a>, rows_of: fn(&Span) -> &Range<usize>) -> Vec<MatrixMut<'a>> {
        let (width, mut end, mut parts) = (matrix.shape()[1] / self.heads, 0, Vec::new());
        for rows in self.spans.iter().map(rows_of) {
            assert!(rows.start == end && rows.len() <= matrix.shape()[0], "the examples follow each other");
            let mut example = matrix.take_rows(rows.len());
            parts.extend((0..self.heads).map(|_| example.take_columns(width)));
            end = rows.end;
        }
        assert_eq!(matrix.shape()[0], 0, "the examples have every row");
        parts
    }
}

impl Head<'_> {
    /// The keys that a query sees.
    #[inline(always)]
    fn seen(&self, query: usize) -> Range<usize> {
        let Some(window) = self.terms.window else { return 0..self.span.keys.len() };
        let end = (query + 1 + self.span.keys.len()).saturating_sub(self.span.queries.len());
        end.saturating_sub(window)..end
    }

    /// Blocks that cover what the queries see.
    fn blocks(&self) -> impl Iterator<Item = Block> {
        let count = self.span.queries.len();
        // More queries at once share the cost of laying out the keys, but compute more scores that they do not see.
        let most = if self.terms.window.is_some() { (count / 4).next_multiple_of(48).clamp(48, 192) } else { 192 };
        (0..count).step_by(most).flat_map(move |first| {
            let queries = first..count.min(first + most);
            let (start, end) = (self.seen(first).start, self.seen(queries.end - 1).end);
            (start..end)
                .step_by(MOST_KEYS)
                .map(move |key| Block { queries: queries.clone(), keys: key..end.min(key + MOST_KEYS) })
        })
    }

    fn score(&self, block: &Block, scores: &mut [f32]) {
        let product = Product::new(rows(self.queries, &block.queries), rows(self.keys, &block.keys).transposed());
        Product { scale: self.terms.scale, ..product }.write(Threads::ONE, MatrixMut::of(scores, block.shape()));
    }

    /// Of a query's scores in a block, zeroes those that it does not see. Gives the others, biased, and their first key.
    #[inline(always)]
    fn narrow<'a, S: Isa>(
        &self,
        simd: S,
        query: usize,
        block: &Block,
        scores: &'a mut [f32],
    ) -> (&'a mut [f32], usize) {
        let (seen, keys) = (self.seen(query), &block.keys);
        let (first, end) = (seen.start.clamp(keys.start, keys.end), seen.end.clamp(keys.start, keys.end));
        let scores = only(scores, first - keys.start..end - keys.start);
        if let Some((bias, layout)) = self.bias {
            let bias = &bias[layout.row(query)][first..end];
            for at in steps(simd, scores.len()) {
                (Lanes::load(simd, scores, at) + Lanes::load(simd, bias, at)).store(scores, at);
            }
        }
        (scores, first)
    }

    #[inline(always)]
    fn mask(&self, query: usize) -> Option<RowMask<'_>> {
        Some(self.terms.dropout?.row((self.span.queries.start + query) * self.terms.heads + self.index))
    }

    /// Adds `scale left right` to these rows of `sums`, which is as wide as a head.
    fn add(&self, [left, right]: [Matrix; 2], scale: f32, sums: &mut [f32], rows: &Range<usize>) {
        let width = self.terms.width();
        let sums = MatrixMut::of(&mut sums[rows.start * width..rows.end * width], [rows.len(), width]);
        Product { left, right, scale, onto: Onto::Output }.write(Threads::ONE, sums);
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
    let values = crate::matrix::room(scratch, length);
    values.fill(0.0);
    values
}

/// Zeroes the others.
#[inline(always)]
fn only(values: &mut [f32], range: Range<usize>) -> &mut [f32] {
    let (before, values) = values.split_at_mut(range.start);
    let (values, after) = values.split_at_mut(range.len());
    for others in [before, after] {
        if !others.is_empty() {
            others.fill(0.0);
        }
    }
    values
}
