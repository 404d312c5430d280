//! The backward pass. It runs a head forward again for the state at each chunk's start, and then takes the state's
//! gradient from the last chunk to the first.

use std::cmp::Reverse;

use super::chunk::{Chunk, Roles, add_product, multiply, scale, write_scaled};
use super::{GatedDelta, SequenceHead};
use crate::buffer::Buffer;
use crate::simd::{Isa, dot, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// Where the gated delta rule's gradients go.
#[derive(Debug)]
pub struct GatedDeltaGradients<'a> {
    /// With as many heads as the values. The caller adds up those that share a query head.
    pub queries: MatrixMut<'a>,
    /// As for the queries.
    pub keys: MatrixMut<'a>,
    /// Shaped as the values.
    pub values: MatrixMut<'a>,
    /// `[tokens, num_v_heads]`.
    pub log_decays: MatrixMut<'a>,
    /// `[tokens, num_v_heads]`.
    pub betas: MatrixMut<'a>,
}

#[derive(Default)]
struct Scratch {
    chunk: Chunk,
    /// A row for each chunk.
    states: Buffer,
    gradients: ChunkGradients,
}

/// The gradients of a [`Chunk`]'s fields of the same names.
#[derive(Default)]
struct ChunkGradients {
    /// At the chunk's end, and once the chunk is done at its start.
    state: Buffer,
    readers: Buffer,
    reads: Buffer,
    scores: Buffer,
    errors: Buffer,
    end_keys: Buffer,
    betas: Vec<f32>,
    /// Of the sums of the decays' logarithms from the chunk's start.
    log_decays: Vec<f32>,
    row: Vec<f32>,
}

impl GatedDelta<'_> {
    /// Writes `gradients`, from the output's. The final states have none.
    pub fn backward(&self, threads: Threads, grad_output: Matrix, gradients: GatedDeltaGradients) {
        assert_eq!(grad_output.shape(), self.values.shape());
        let GatedDeltaGradients { queries, keys, values, log_decays, betas } = gradients;
        let mut parts = [queries, keys, values, log_decays, betas].map(|whole| self.split(whole).into_iter());
        let mut tasks = Vec::new();
        for head in self.heads() {
            let [queries, keys, values, log_decays, betas] =
                parts.each_mut().map(|parts| parts.next().expect("each head has a part"));
            tasks.push((head, GatedDeltaGradients { queries, keys, values, log_decays, betas }));
        }
        tasks.sort_by_key(|(head, _)| Reverse(head.tokens.len()));
        self.threads(threads).for_each(tasks.into_iter(), |(head, gradients), scratch| {
            let columns = head.index * self.v_dim()..(head.index + 1) * self.v_dim();
            head.backward(grad_output.part(head.tokens.clone(), columns), gradients, scratch);
        });
    }
}

impl SequenceHead<'_> {
    fn backward(&self, grad_output: Matrix, mut outputs: GatedDeltaGradients, scratch: &mut Scratch) {
        let Scratch { chunk, states, gradients } = scratch;
        self.recompute_states(chunk, states);
        gradients.state.resize([self.rule.k_dim(), self.rule.v_dim()]).values_mut().fill(0.0);
        for (index, positions) in self.chunks().enumerate().rev() {
            let first = positions.start;
            let state = states.row(index);
            let grad_output = grad_output.part(positions.clone(), 0..self.rule.v_dim());
            for token in 0..positions.len() {
                grad_output.prefetch_row(token);
            }
            with_simd!(|simd| {
                chunk.solve(simd, self, positions, Roles::KeysAndQueries, state);
                gradients.through_errors(simd, chunk, grad_output);
                gradients.write_values(chunk, first, &mut outputs.values);
                gradients.through_scores(simd, chunk);
                gradients.through_states(simd, chunk, state);
                gradients.write_readers(simd, chunk, self.rule.query_scale(), first, &mut outputs);
                gradients.write_gates(first, &mut outputs);
            });
        }
    }

    fn recompute_states(&self, chunk: &mut Chunk, states: &mut Buffer) {
        let num_chunks = self.chunks().len();
        let size = self.rule.state_size();
        self.write_initial_state(states.resize([num_chunks, size]).row_mut(0));
        for (index, positions) in self.chunks().enumerate().take(num_chunks - 1) {
            states.values_mut().copy_within(index * size..(index + 1) * size, (index + 1) * size);
            let state = states.row_mut(index + 1);
            with_simd!(|simd| {
                chunk.solve(simd, self, positions, Roles::Keys, state);
                chunk.advance(state);
            });
        }
    }
}

/// The steps of one chunk, in their order.
impl ChunkGradients {
    /// Finds the gradient of the reads, and the part of the betas' that comes through the next state.
    #[inline(always)]
    fn through_errors<S: Isa>(&mut self, simd: S, chunk: &Chunk, grad_output: Matrix) {
        let length = chunk.len();
        let [_, v_dim] = chunk.errors.shape();
        let queries = length..2 * length;
        self.reads.resize([2 * length, v_dim]);
        for token in 0..length {
            self.reads.row_mut(length + token).copy_from_slice(grad_output.row(token, &mut self.row));
        }

        // Until it is scaled by the betas, this buffer holds the deltas' gradient.
        multiply(chunk.end_keys.matrix(), self.state.matrix(), self.errors.resize([length, v_dim]).matrix_mut());
        self.betas.clear();
        self.log_decays.clear();
        let mut grad_end_log_decay = 0.0;
        for token in 0..length {
            let grad_beta = dot(simd, self.errors.row(token), chunk.errors.row(token));
            self.betas.push(grad_beta);
            self.log_decays.push(0.0);
            grad_end_log_decay += grad_beta * chunk.betas[token];
        }
        self.log_decays[length - 1] = grad_end_log_decay;
        add_product(
            chunk.scores.rows(queries.clone()).transposed(),
            self.reads.rows(queries),
            self.errors.matrix_mut(),
        );
        for token in 0..length {
            // With the sign of a key's read, which an error subtracts.
            scale(self.errors.row_mut(token), -chunk.betas[token]);
        }
        multiply(chunk.solver.matrix().transposed(), self.errors.matrix(), self.reads.rows_mut(0..length));
    }

    /// A value counts in its error as its key's read does, but for the sign.
    #[inline(always)]
    fn write_values(&mut self, chunk: &Chunk, first: usize, grad_values: &mut MatrixMut) {
        self.row.resize(self.reads.shape()[1], 0.0);
        for token in 0..chunk.len() {
            write_scaled(&mut self.row, self.reads.row(token), -1.0);
            grad_values.set_row(first + token, &self.row);
        }
    }

    /// Starts the readers' gradient with what comes through the scores, and completes the betas'.
    #[inline(always)]
    fn through_scores<S: Isa>(&mut self, simd: S, chunk: &Chunk) {
        let length = chunk.len();
        // Each entry is the gradient of a score times its key's beta.
        self.scores.resize([2 * length, length]);
        multiply(self.reads.matrix(), chunk.errors.matrix().transposed(), self.scores.matrix_mut());
        for reader in 0..2 * length {
            let token = reader % length;
            let scores = chunk.scores.row(reader);
            let grad_scores = self.scores.row_mut(reader);
            let betas = &chunk.betas[..length];
            let grad_betas = &mut self.betas[..length];
            for key in 0..length {
                grad_betas[key] += grad_scores[key] * scores[key];
                grad_scores[key] *= betas[key];
            }
            // All that a reader finds is proportional to the decay at its token.
            self.log_decays[token] +=
                dot(simd, grad_scores, scores) + dot(simd, self.reads.row(reader), chunk.reads.row(reader));
            for (grad_score, decay) in grad_scores.iter_mut().zip(chunk.pair_decays.row(token)) {
                *grad_score *= decay;
            }
        }
        for token in 0..length {
            // All that is found of a token's write is proportional to its beta over the decay at it.
            self.log_decays[token] -= chunk.betas[token] * self.betas[token];
            self.scores.row_mut(token)[token] = 0.0;
        }
        multiply(self.scores.matrix(), chunk.keys(), self.readers.resize(chunk.readers.shape()).matrix_mut());
        add_product(self.scores.matrix().transposed(), chunk.readers.matrix(), self.readers.rows_mut(0..length));
    }

    /// Completes the readers' gradient, and takes the state's from the chunk's end to its start.
    #[inline(always)]
    fn through_states<S: Isa>(&mut self, simd: S, chunk: &Chunk, state: &[f32]) {
        let length = chunk.len();
        self.end_keys.resize(chunk.end_keys.shape());
        multiply(chunk.deltas.matrix(), self.state.matrix().transposed(), self.end_keys.matrix_mut());
        for (token, decay) in chunk.end_decays().iter().enumerate() {
            for (grad_key, grad_end_key) in self.readers.row_mut(token).iter_mut().zip(self.end_keys.row(token)) {
                *grad_key += grad_end_key * decay;
            }
        }
        for reader in 0..2 * length {
            scale(self.reads.row_mut(reader), chunk.start_decays[reader % length]);
        }
        add_product(self.reads.matrix(), Matrix::of(state, self.state.shape()).transposed(), self.readers.matrix_mut());

        scale(self.state.values_mut(), chunk.total_decay());
        self.log_decays[length - 1] += dot(simd, self.state.values_mut(), state);
        add_product(chunk.readers.matrix().transposed(), self.reads.matrix(), self.state.matrix_mut());
    }

    /// Takes the readers' gradient back through their scaling to unit length.
    #[inline(always)]
    fn write_readers<S: Isa>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        query_scale: f32,
        first: usize,
        outputs: &mut GatedDeltaGradients,
    ) {
        let length = chunk.len();
        for (first_reader, factor, output) in [(0, 1.0, &mut outputs.keys), (length, query_scale, &mut outputs.queries)]
        {
            for token in 0..length {
                let reader = chunk.readers.row(first_reader + token);
                let gradient = self.readers.row_mut(first_reader + token);
                let projection = dot(simd, gradient, reader) / (factor * factor);
                let stretch = factor * chunk.inverse_norms[first_reader + token];
                for (gradient, feature) in gradient.iter_mut().zip(reader) {
                    *gradient = (*gradient - feature * projection) * stretch;
                }
                output.set_row(first + token, gradient);
            }
        }
    }

    fn write_gates(&self, first: usize, outputs: &mut GatedDeltaGradients) {
        // A token's decay is in the sums of all tokens from it on.
        let mut grad_log_decay = 0.0;
        for token in (0..self.betas.len()).rev() {
            grad_log_decay += self.log_decays[token];
            outputs.log_decays.set_row(first + token, &[grad_log_decay]);
            outputs.betas.set_row(first + token, &[self.betas[token]]);
        }
    }
}
