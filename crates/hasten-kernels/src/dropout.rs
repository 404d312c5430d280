//! Dropout whose mask is a hash of each element's row and column, so that backward computes it again and nothing stores it.

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// One mask. An element's hash is the wrapping product of its row's key and its column's.
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// One for each row. In attention a row is one head of one query, in the order `[tokens, heads]`.
    pub row_keys: &'a [i32],
    /// One for each column. In attention a column is a key's position in its example.
    pub column_keys: &'a [i32],
    /// An element whose hash is below this is dropped.
    pub threshold: i32,
    /// Multiplies the elements that are kept.
    pub factor: f32,
}

/// The mask of one row.
#[derive(Clone, Copy)]
pub(crate) struct RowMask<'a> {
    row_key: i32,
    /// As floats only to share their loads, which keep the bits and stop at a row's end.
    column_keys: &'a [f32],
    threshold: i32,
    factor: f32,
}

impl<'a> Dropout<'a> {
    /// Multiplies by the mask, which is also what backward does to the gradient.
    pub fn apply(self, threads: Threads, input: Matrix, output: MatrixMut) {
        assert_eq!(input.shape(), [self.row_keys.len(), self.column_keys.len()]);
        for_rows(threads, [input], [output], 0, |Row { index, inputs: [input], outputs: [output], .. }| {
            let mask = self.row(index);
            with_simd!(|simd| for at in vector_starts(simd, input.len()) {
                (Lanes::load(simd, input, at) * mask.lanes(simd, at)).store(output, at);
            });
        });
    }

    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> RowMask<'a> {
        RowMask {
            row_key: self.row_keys[row],
            column_keys: bytemuck::cast_slice(self.column_keys),
            threshold: self.threshold,
            factor: self.factor,
        }
    }
}

impl RowMask<'_> {
    /// The factors of the columns from `at`.
    #[inline(always)]
    pub(crate) fn lanes<S: Isa>(self, simd: S, at: usize) -> Lanes<S> {
        let column_keys = simd.transmute_i32s_f32s(Lanes::load(simd, self.column_keys, at).1);
        let hashes = simd.mul_i32s(column_keys, simd.splat_i32s(self.row_key));
        let is_dropped = simd.less_than_i32s(hashes, simd.splat_i32s(self.threshold));
        Lanes(simd, simd.select_f32s(is_dropped, simd.splat_f32s(0.0), simd.splat_f32s(self.factor)))
    }
}
