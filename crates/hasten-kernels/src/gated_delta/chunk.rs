//! One chunk of one head, given the state at its start (Yang et al., 2024, "Parallelizing Linear Transformers with the
//! Delta Rule over Sequence Length").
//!
//! A token's error is its value less what the state holds for its key. Each error depends on the chunk's earlier ones,
//! so together they solve a triangular system:
//!
//! ```text
//! errors = values - key_reads - key_scores (beta errors)
//! output = query_reads + query_scores (beta errors)
//! ```
//!
//! Keys and queries do the same with the state and with earlier keys, so they are stacked as the chunk's readers.

use std::ops::Range;

use super::SequenceHead;
use crate::buffer::Buffer;
use crate::simd::{Isa, Lanes, dot, vector_starts};
use crate::{Addend, Matmul, Matrix, MatrixMut, Threads};

/// Whole tiles of the matmuls, both as rows and as columns.
pub(super) const CHUNK_SIZE: usize = 48;
/// A smaller decay is taken as zero. It changes no sum, and its products could be subnormal, which slows a matmul down.
const MIN_LOG_DECAY: f32 = -30.0;
/// How many rows ahead to prefetch.
const PREFETCH_ROWS: usize = 6;

/// Which rows read the state. The next state needs the keys alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Roles {
    Keys,
    KeysAndQueries,
}

/// Each buffer has a row for each token, or for each reader.
#[derive(Default)]
pub(super) struct Chunk {
    /// The keys and then any queries, at unit length. The queries also have their scale.
    pub(super) readers: Buffer,
    /// The reciprocal of each reader's length before that.
    pub(super) inverse_norms: Vec<f32>,
    pub(super) betas: Vec<f32>,
    /// The decay from the chunk's start to each token.
    pub(super) start_decays: Vec<f32>,
    /// The decay to each token from each token up to it, and zero from later ones.
    pub(super) pair_decays: Buffer,
    /// Each reader's product with each key whose write it sees, decayed. A key does not see its own.
    pub(super) scores: Buffer,
    /// What each reader finds in the first state, decayed.
    pub(super) reads: Buffer,
    /// The inverse of `I + key_scores diag(beta)`.
    pub(super) solver: Buffer,
    pub(super) errors: Buffer,
    /// `beta errors`, which is what each token writes to the state.
    pub(super) deltas: Buffer,
    /// The keys, decayed to the chunk's end.
    pub(super) end_keys: Buffer,
    log_decays: Vec<f32>,
    residuals: Buffer,
    row: Vec<f32>,
}

/// `output = left right`.
pub(super) fn multiply(left: Matrix, right: Matrix, output: MatrixMut) {
    Matmul::new(left, right).write(Threads::ONE, output);
}

/// `output += left right`.
pub(super) fn add_product(left: Matrix, right: Matrix, output: MatrixMut) {
    Matmul { addend: Addend::Output, ..Matmul::new(left, right) }.write(Threads::ONE, output);
}

#[inline(always)]
pub(super) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub(super) fn write_scaled(output: &mut [f32], input: &[f32], factor: f32) {
    for (output, input) in output.iter_mut().zip(input) {
        *output = input * factor;
    }
}

#[inline(always)]
fn decay<S: Isa>(log_decay: Lanes<S>) -> Lanes<S> {
    log_decay.select_below(MIN_LOG_DECAY, Lanes::splat(log_decay.0, 0.0), log_decay.exp())
}

impl Chunk {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.betas.len()
    }

    pub(super) fn keys(&self) -> Matrix<'_> {
        self.readers.rows(0..self.len())
    }

    /// The decay from each token to the chunk's end.
    #[inline(always)]
    pub(super) fn end_decays(&self) -> &[f32] {
        self.pair_decays.row(self.len() - 1)
    }

    /// The decay from the chunk's start to its end.
    #[inline(always)]
    pub(super) fn total_decay(&self) -> f32 {
        self.start_decays[self.len() - 1]
    }

    /// Becomes the chunk at these positions, and finds what its tokens write.
    #[inline(always)]
    pub(super) fn solve<S: Isa>(
        &mut self,
        simd: S,
        head: &SequenceHead,
        positions: Range<usize>,
        roles: Roles,
        state: &[f32],
    ) {
        let length = positions.len();
        let k_dim = head.rule.k_dim();
        let v_dim = head.rule.v_dim();
        self.load_gates(simd, head, positions.clone());
        self.load_readers(simd, head, positions.clone(), roles);
        let [num_readers, _] = self.readers.shape();

        let keys = self.readers.rows(0..length);
        multiply(self.readers.matrix(), keys.transposed(), self.scores.resize([num_readers, length]).matrix_mut());
        self.invert_undecayed_scores();
        multiply(
            self.readers.matrix(),
            Matrix::of(state, [k_dim, v_dim]),
            self.reads.resize([num_readers, v_dim]).matrix_mut(),
        );
        for reader in 0..num_readers {
            let token = reader % length;
            scale(self.reads.row_mut(reader), self.start_decays[token]);
            for (score, decay) in self.scores.row_mut(reader).iter_mut().zip(self.pair_decays.row(token)) {
                *score *= decay;
            }
        }

        self.residuals.resize([length, v_dim]);
        for token in 0..length {
            self.scores.row_mut(token)[token] = 0.0;
            head.values.prefetch_row(positions.start + token + PREFETCH_ROWS);
            let value = head.values.row(positions.start + token, &mut self.row);
            for ((residual, value), read) in
                self.residuals.row_mut(token).iter_mut().zip(value).zip(self.reads.row(token))
            {
                *residual = value - read;
            }
        }
        multiply(self.solver.matrix(), self.residuals.matrix(), self.errors.resize([length, v_dim]).matrix_mut());

        self.deltas.resize([length, v_dim]);
        self.end_keys.resize([length, k_dim]);
        for token in 0..length {
            let end_decay = self.end_decays()[token];
            write_scaled(self.deltas.row_mut(token), self.errors.row(token), self.betas[token]);
            write_scaled(self.end_keys.row_mut(token), self.readers.row(token), end_decay);
        }
    }

    /// Writes the tokens' outputs, which take the place of the queries' reads.
    pub(super) fn write_output(&mut self, mut output: MatrixMut) {
        let queries = self.len()..2 * self.len();
        add_product(self.scores.rows(queries.clone()), self.deltas.matrix(), self.reads.rows_mut(queries.clone()));
        for (token, reader) in queries.enumerate() {
            output.set_row(token, self.reads.row(reader));
        }
    }

    /// Takes the state from the chunk's start to its end.
    #[inline(always)]
    pub(super) fn advance(&self, state: &mut [f32]) {
        scale(state, self.total_decay());
        let shape = [self.end_keys.shape()[1], self.deltas.shape()[1]];
        add_product(self.end_keys.matrix().transposed(), self.deltas.matrix(), MatrixMut::of(state, shape));
    }

    #[inline(always)]
    fn load_gates<S: Isa>(&mut self, simd: S, head: &SequenceHead, positions: Range<usize>) {
        let length = positions.len();
        self.betas.clear();
        self.log_decays.clear();
        let mut log_decay = 0.0;
        for position in positions {
            log_decay += head.gate(head.rule.log_decays, position);
            self.log_decays.push(log_decay);
            self.betas.push(head.gate(head.rule.betas, position));
        }
        self.start_decays.resize(length, 0.0);
        for at in vector_starts(simd, length) {
            decay(Lanes::load(simd, &self.log_decays, at)).store(&mut self.start_decays, at);
        }
        self.pair_decays.resize([length, length]).values_mut().fill(0.0);
        for token in 0..length {
            let decays = &mut self.pair_decays.row_mut(token)[..=token];
            for at in vector_starts(simd, token + 1) {
                let earlier = Lanes::load(simd, &self.log_decays, at);
                decay(Lanes::splat(simd, self.log_decays[token]) - earlier).store(decays, at);
            }
        }
    }

    #[inline(always)]
    fn load_readers<S: Isa>(&mut self, simd: S, head: &SequenceHead, positions: Range<usize>, roles: Roles) {
        let k_dim = head.rule.k_dim();
        let sources = [(head.keys, 1.0), (head.queries, head.rule.query_scale())];
        let sources = if roles == Roles::Keys { &sources[..1] } else { &sources[..] };
        self.readers.resize([sources.len() * positions.len(), k_dim]);
        self.inverse_norms.clear();
        for (source, factor) in sources {
            for position in positions.clone() {
                source.prefetch_row(position + PREFETCH_ROWS);
                let row = source.row(position, &mut self.row);
                let inverse_norm = (dot(simd, row, row) + head.rule.epsilon).sqrt().recip();
                write_scaled(self.readers.row_mut(self.inverse_norms.len()), row, inverse_norm * factor);
                self.inverse_norms.push(inverse_norm);
            }
        }
    }

    /// Makes the solver by forward substitution, from scores that have no decay yet.
    ///
    /// The decays are a similarity transform of the system, so they can go on its inverse afterwards. Before, the
    /// substitution would multiply them down to subnormal numbers.
    #[inline(always)]
    fn invert_undecayed_scores(&mut self) {
        let length = self.len();
        self.solver.resize([length, length]);
        // Rows of a fixed size stay in registers.
        let mut inverse = [[0.0; CHUNK_SIZE]; CHUNK_SIZE];
        for token in 0..length {
            let mut row = [0.0; CHUNK_SIZE];
            for ((score, beta), earlier_row) in self.scores.row(token).iter().zip(&self.betas).zip(&inverse[..token]) {
                let factor = score * beta;
                for column in 0..CHUNK_SIZE {
                    row[column] -= factor * earlier_row[column];
                }
            }
            inverse[token] = row;
            inverse[token][token] = 1.0;
            let decays = self.pair_decays.row(token);
            for ((entry, undecayed), decay) in self.solver.row_mut(token).iter_mut().zip(&inverse[token]).zip(decays) {
                *entry = undecayed * decay;
            }
        }
    }
}
