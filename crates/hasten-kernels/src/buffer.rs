//! A kernel's own matrix, for results in between.

use std::ops::Range;

use crate::format::BLOCK;
use crate::matrix::{PREFETCH_ROWS, aligned_scratch};
use crate::{Matrix, MatrixMut};

/// Rows of 32-bit floats that lie end to end from the start of a cache line. It keeps its memory when it is resized.
#[derive(Default)]
pub(crate) struct Buffer {
    memory: Vec<f32>,
    start: usize,
    shape: [usize; 2],
}

impl Buffer {
    /// The values are arbitrary afterwards.
    pub(crate) fn resize(&mut self, shape: [usize; 2]) -> &mut Self {
        let address = aligned_scratch(&mut self.memory, shape[0] * shape[1]).as_ptr().addr();
        self.start = (address - self.memory.as_ptr().addr()) / size_of::<f32>();
        self.shape = shape;
        self
    }

    /// The matrix in 32 bits: itself if it is, or else a copy in this buffer.
    pub(crate) fn upcast<'a>(&'a mut self, matrix: Matrix<'a>) -> Matrix<'a> {
        if matrix.in_place().is_some() {
            return matrix;
        }
        assert!(matrix.leading_columns() == 0 && !matrix.is_transposed);
        let [rows, columns] = matrix.shape();
        // A row may spill into the next one's place, which is written after it.
        let room = columns.next_multiple_of(BLOCK);
        let values = self.resize([rows + room.div_ceil(columns.max(1)), columns]).values_mut();
        for row in 0..rows {
            matrix.prefetch_row(row + PREFETCH_ROWS);
            matrix.convert_row(row, &mut values[row * columns..][..room]);
        }
        self.rows(0..rows)
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    fn span(&self, rows: Range<usize>) -> Range<usize> {
        assert!(rows.end <= self.shape[0]);
        self.start + rows.start * self.shape[1]..self.start + rows.end * self.shape[1]
    }

    #[inline(always)]
    pub(crate) fn values_mut(&mut self) -> &mut [f32] {
        let span = self.span(0..self.shape[0]);
        &mut self.memory[span]
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.memory[self.span(row..row + 1)]
    }

    #[inline(always)]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let span = self.span(row..row + 1);
        &mut self.memory[span]
    }

    pub(crate) fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        let shape = [rows.len(), self.shape[1]];
        Matrix::of(&self.memory[self.span(rows)], shape)
    }

    pub(crate) fn rows_mut(&mut self, rows: Range<usize>) -> MatrixMut<'_> {
        let shape = [rows.len(), self.shape[1]];
        let span = self.span(rows);
        MatrixMut::of(&mut self.memory[span], shape)
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        self.rows(0..self.shape[0])
    }

    pub(crate) fn matrix_mut(&mut self) -> MatrixMut<'_> {
        self.rows_mut(0..self.shape[0])
    }
}
