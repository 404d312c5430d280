//! A matmul's operands as rows of 32-bit words: floats, or pairs of bf16 numbers. Packing moves both alike.

use crate::format::BLOCK;
use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Float, Format, Matrix};

pub(super) trait Words {
    /// The stored rows, and the words in each.
    fn extent(&self) -> [usize; 2];

    fn is_transposed(&self) -> bool;

    /// As [`Matrix::in_place`].
    fn in_place(&self) -> Option<(&[f32], usize)>;

    fn prefetch_row(&self, row: usize);

    /// A stored row, made in `scratch` if need be.
    fn row<'a>(&'a self, row: usize, scratch: &'a mut Vec<f32>) -> &'a [f32];

    /// Writes a stored row at the start of `words`, which has room for whole blocks.
    #[inline(always)]
    fn write_row<S: Isa>(&self, simd: S, row: usize, words: &mut [f32], scratch: &mut Vec<f32>) {
        copy(simd, self.row(row, scratch), words);
    }
}

/// The rows are too short for a call of `memcpy`.
#[inline(always)]
fn copy<S: Isa>(simd: S, row: &[f32], words: &mut [f32]) {
    for at in vector_starts(simd, row.len()) {
        Lanes::load(simd, row, at).store(words, at);
    }
}

impl Words for Matrix<'_> {
    #[inline(always)]
    fn extent(&self) -> [usize; 2] {
        Matrix::extent(self)
    }

    #[inline(always)]
    fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    #[inline(always)]
    fn in_place(&self) -> Option<(&[f32], usize)> {
        Matrix::in_place(self)
    }

    #[inline(always)]
    fn prefetch_row(&self, row: usize) {
        Matrix::prefetch_row(self, row);
    }

    #[inline(always)]
    fn row<'a>(&'a self, row: usize, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        Matrix::row(self, row, scratch)
    }

    #[inline(always)]
    fn write_row<S: Isa>(&self, simd: S, row: usize, words: &mut [f32], scratch: &mut Vec<f32>) {
        if Matrix::in_place(self).is_none() && self.leading_columns() == 0 {
            return self.convert_row(row, words);
        }
        copy(simd, Matrix::row(self, row, scratch), words);
    }
}

/// A matrix that reads as bf16, with neighbours along the inner dimension in one word. An odd last one is beside a zero.
#[derive(Clone, Copy)]
pub(super) struct Pairs<'a> {
    matrix: Matrix<'a>,
    /// Whether the inner dimension runs down the stored rows, and not along each.
    is_across_rows: bool,
}

impl<'a> Pairs<'a> {
    pub(super) fn within_rows(matrix: Matrix<'a>) -> Self {
        Self { matrix, is_across_rows: false }
    }

    pub(super) fn of_left(matrix: Matrix<'a>) -> Self {
        Self { matrix, is_across_rows: matrix.is_transposed }
    }

    pub(super) fn of_right(matrix: Matrix<'a>) -> Self {
        Self { matrix, is_across_rows: !matrix.is_transposed }
    }

    /// A stored row's bf16 numbers. `floats` has room for whole blocks and one more, and `halves` for the row.
    fn halves<'b>(&'b self, row: usize, floats: &mut [f32], halves: &'b mut [f32]) -> &'b [[u8; 2]] {
        if self.matrix.format == Format::Float(Float::Bf16) {
            return self.matrix.stored_row(row).as_chunks().0;
        }
        let bytes = &mut bytemuck::cast_slice_mut(halves)[..2 * self.matrix.extent()[1]];
        self.write_halves(row, floats, bytes);
        bytes.as_chunks().0
    }

    fn write_halves(&self, row: usize, floats: &mut [f32], bytes: &mut [u8]) {
        let columns = self.matrix.extent()[1];
        if let Some((values, stride)) = self.matrix.rounded(Float::F32).in_place() {
            Float::Bf16.downcast(&values[row * stride..][..columns], bytes);
        } else {
            self.matrix.format.upcast(self.matrix.stored_row(row), floats);
            Float::Bf16.downcast(&floats[self.matrix.leading_columns()..][..columns], bytes);
        }
    }
}

impl Words for Pairs<'_> {
    fn extent(&self) -> [usize; 2] {
        let [rows, columns] = self.matrix.extent();
        if self.is_across_rows { [rows.div_ceil(2), columns] } else { [rows, columns.div_ceil(2)] }
    }

    fn is_transposed(&self) -> bool {
        self.matrix.is_transposed
    }

    fn in_place(&self) -> Option<(&[f32], usize)> {
        if self.is_across_rows { None } else { self.matrix.bf16_pairs_in_place() }
    }

    fn prefetch_row(&self, row: usize) {
        if self.is_across_rows {
            self.matrix.prefetch_row(2 * row);
            self.matrix.prefetch_row(2 * row + 1);
        } else {
            self.matrix.prefetch_row(row);
        }
    }

    fn row<'a>(&'a self, row: usize, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        let length = self.extent()[1];
        if let Some((words, stride)) = self.in_place() {
            return &words[row * stride..][..length];
        }
        let [stored_rows, columns] = self.matrix.extent();
        let room = columns.next_multiple_of(BLOCK) + BLOCK;
        let (words, rest) = aligned_scratch(scratch, 4 * room).split_at_mut(room);
        let (floats, rest) = rest.split_at_mut(room);
        let (first_room, second_room) = rest.split_at_mut(room);
        let words = &mut words[..length];
        if !self.is_across_rows {
            let (filled, padding) = bytemuck::cast_slice_mut(words).split_at_mut(2 * columns);
            self.write_halves(row, floats, filled);
            padding.fill(0);
            return words;
        }

        let firsts = self.halves(2 * row, floats, first_room);
        let seconds = if 2 * row + 1 < stored_rows {
            self.halves(2 * row + 1, floats, second_room)
        } else {
            second_room.fill(0.0);
            bytemuck::cast_slice(second_room)
        };
        with_simd!(|_simd| for ((word, first), second) in words.iter_mut().zip(firsts).zip(seconds) {
            *word =
                f32::from_bits(u32::from(u16::from_le_bytes(*first)) | u32::from(u16::from_le_bytes(*second)) << 16);
        });
        words
    }
}
