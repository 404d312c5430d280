//! The gated delta rule (Yang et al., 2024, "Gated Delta Networks: Improving Mamba2 with Delta Rule"), in matmuls on a
//! chunk of tokens at a time. A task is one value head of one sequence. Backward recomputes that head's states, so the
//! forward pass keeps none.

mod backward;
mod chunk;

use std::cmp::Reverse;
use std::ops::Range;

pub use self::backward::GatedDeltaGradients;
use self::chunk::{CHUNK_SIZE, Chunk, Roles};
use crate::matrix::aligned_scratch;
use crate::simd::with_simd;
use crate::{Matrix, MatrixMut, Threads};

/// For each token, with queries and keys scaled to unit length:
///
/// ```text
/// state = exp(log_decay) state
/// state = state + key (beta (value - keyᵀ state))ᵀ
/// output = queryᵀ state / sqrt(k_dim)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct GatedDelta<'a> {
    /// `[tokens, num_k_heads * k_dim]`. Each head serves a run of value heads.
    pub queries: Matrix<'a>,
    /// Shaped as the queries.
    pub keys: Matrix<'a>,
    /// `[tokens, num_v_heads * v_dim]`.
    pub values: Matrix<'a>,
    /// `[tokens, num_v_heads]`, row by row.
    pub log_decays: &'a [f32],
    /// As the decays.
    pub betas: &'a [f32],
    /// The number of query heads, and of key heads.
    pub num_k_heads: usize,
    /// The number of value heads.
    pub num_v_heads: usize,
    /// The sequences' lengths, which add up to the tokens.
    pub seq_lens: &'a [usize],
    /// `[sequences, num_v_heads, k_dim, v_dim]`. Without them, each sequence starts from zeros.
    pub initial_states: Option<&'a [f32]>,
    /// Added to the squared length of a query or a key.
    pub epsilon: f32,
}

/// One value head of one sequence.
struct SequenceHead<'a> {
    rule: &'a GatedDelta<'a>,
    tokens: Range<usize>,
    index: usize,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    initial_state: Option<&'a [f32]>,
}

#[derive(Default)]
struct Scratch {
    chunk: Chunk,
    state: Vec<f32>,
}

impl GatedDelta<'_> {
    /// Writes the output, which is shaped as the values, and any final states, which are laid out as the initial ones.
    pub fn forward(&self, threads: Threads, output: MatrixMut, final_states: Option<MatrixMut>) {
        assert_eq!(output.shape(), self.values.shape());
        let heads = self.heads();
        let final_states = final_states.map(MatrixMut::into_floats);
        assert!(final_states.as_ref().is_none_or(|states| states.len() == heads.len() * self.state_size()));
        let mut final_states = final_states.unwrap_or_default().chunks_exact_mut(self.state_size());
        let outputs = self.split(output);
        let mut tasks: Vec<_> =
            heads.iter().zip(outputs).map(|(head, output)| (head, output, final_states.next())).collect();
        // The longest go first, so that no thread ends with one alone.
        tasks.sort_by_key(|(head, ..)| Reverse(head.tokens.len()));
        self.threads(threads).for_each(tasks.into_iter(), |(head, output, final_state), scratch: &mut Scratch| {
            let state = match final_state {
                Some(state) => state,
                None => aligned_scratch(&mut scratch.state, self.state_size()),
            };
            head.forward(output, state, &mut scratch.chunk);
        });
    }

    fn k_dim(&self) -> usize {
        self.keys.shape()[1] / self.num_k_heads
    }

    fn v_dim(&self) -> usize {
        self.values.shape()[1] / self.num_v_heads
    }

    fn query_scale(&self) -> f32 {
        (self.k_dim() as f32).sqrt().recip()
    }

    fn state_size(&self) -> usize {
        self.k_dim() * self.v_dim()
    }

    fn threads(&self, threads: Threads) -> Threads {
        threads.for_cycles((self.values.shape()[0] + self.seq_lens.len()) * self.num_v_heads * self.state_size() / 4)
    }

    /// For each sequence, each of its heads.
    fn heads(&self) -> Vec<SequenceHead<'_>> {
        let [num_tokens, _] = self.values.shape();
        assert!(self.queries.shape() == self.keys.shape() && self.keys.shape()[0] == num_tokens);
        assert!(self.log_decays.len() == num_tokens * self.num_v_heads && self.betas.len() == self.log_decays.len());
        let mut heads = Vec::new();
        let mut start = 0;
        for length in self.seq_lens {
            let tokens = start..start + length;
            for index in 0..self.num_v_heads {
                let k_head = index / (self.num_v_heads / self.num_k_heads);
                let k_columns = k_head * self.k_dim()..(k_head + 1) * self.k_dim();
                let state = heads.len() * self.state_size()..(heads.len() + 1) * self.state_size();
                heads.push(SequenceHead {
                    rule: self,
                    tokens: tokens.clone(),
                    index,
                    queries: self.queries.part(tokens.clone(), k_columns.clone()),
                    keys: self.keys.part(tokens.clone(), k_columns),
                    values: self.values.part(tokens.clone(), index * self.v_dim()..(index + 1) * self.v_dim()),
                    initial_state: self.initial_states.map(|states| &states[state]),
                });
            }
            start += length;
        }
        heads
    }

    /// A part for each of [`Self::heads`].
    fn split<'a>(&self, matrix: MatrixMut<'a>) -> Vec<MatrixMut<'a>> {
        matrix.into_grid(self.seq_lens.iter().copied(), self.num_v_heads)
    }
}

impl SequenceHead<'_> {
    /// The chunks' positions in the sequence.
    fn chunks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator + use<> {
        let length = self.tokens.len();
        (0..length).step_by(CHUNK_SIZE).map(move |first| first..length.min(first + CHUNK_SIZE))
    }

    /// This head's entry for a position, in the decays or the betas.
    #[inline(always)]
    fn gate(&self, gates: &[f32], position: usize) -> f32 {
        gates[(self.tokens.start + position) * self.rule.num_v_heads + self.index]
    }

    fn write_initial_state(&self, state: &mut [f32]) {
        match self.initial_state {
            Some(initial_state) => state.copy_from_slice(initial_state),
            None => state.fill(0.0),
        }
    }

    fn forward(&self, mut output: MatrixMut, state: &mut [f32], chunk: &mut Chunk) {
        self.write_initial_state(state);
        for positions in self.chunks() {
            let output = output.take_rows(positions.len());
            with_simd!(|simd| {
                chunk.solve(simd, self, positions, Roles::KeysAndQueries, state);
                chunk.write_output(output);
                chunk.advance(state);
            });
        }
    }
}
