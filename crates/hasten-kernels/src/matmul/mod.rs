//! Matrix multiplication (GEMM) that reads its operands as they are stored, so that no weight is upcast whole.

mod blocked;
mod few_rows;
mod microkernel;

use crate::{Matrix, MatrixMut, Threads};

/// Threads' shares of the columns are multiples of this, which is whole tiles and whole cache lines.
const COLUMN_STEP: usize = 64;

/// What a matmul's result is added to.
#[derive(Clone, Copy, Debug)]
pub enum Addend<'a> {
    /// Zeros.
    Zero,
    /// The same row for each row of the output.
    Bias(&'a [f32]),
    /// What the output holds.
    Output,
}

/// `addend + scale left right`.
#[derive(Clone, Copy, Debug)]
pub struct Matmul<'a> {
    /// `[rows, depth]`.
    pub left: Matrix<'a>,
    /// `[depth, columns]`.
    pub right: Matrix<'a>,
    /// BLAS's `alpha`.
    pub scale: f32,
    /// What the result is added to.
    pub addend: Addend<'a>,
}

impl<'a> Matmul<'a> {
    /// With up to this many rows, a matmul is bound by reading `right`.
    pub const FEW_ROWS: usize = 16;

    /// `left right`.
    pub fn new(left: Matrix<'a>, right: Matrix<'a>) -> Self {
        Self { left, right, scale: 1.0, addend: Addend::Zero }
    }

    /// Computes the result into `output`.
    pub fn write(self, threads: Threads, mut output: MatrixMut) {
        let [rows, depth] = self.left.shape();
        let [_, columns] = self.right.shape();
        assert!(self.right.shape()[0] == depth && output.shape() == [rows, columns], "the shapes of a matmul");
        assert!(!matches!(self.addend, Addend::Bias(bias) if bias.len() != columns), "the length of a bias");
        if rows == 0 || columns == 0 {
            return;
        }
        // The choice is made for the whole, so that the threads' shares cannot change a result.
        let compute = if few_rows::suits(&self) { few_rows::multiply } else { blocked::multiply };
        let threads = threads.for_cycles((rows + 4) * depth * columns / 16);
        if threads.count == 1 {
            return compute(&self, output);
        }
        let [task_rows, task_columns] = task_shape([rows, columns], threads.count);
        let mut tasks = Vec::new();
        for row in (0..rows).step_by(task_rows) {
            let mut band = output.take_rows(task_rows);
            for column in (0..columns).step_by(task_columns) {
                tasks.push(([row, column], band.take_columns(task_columns)));
            }
        }
        threads.for_each(tasks.into_iter(), |(corner, output), (): &mut ()| {
            compute(&self.part(corner, output.shape()), output);
        });
    }

    /// The matmul that gives one rectangle of the output, from its corner and its shape.
    fn part(&self, [row, column]: [usize; 2], [rows, columns]: [usize; 2]) -> Self {
        let depth = self.left.shape()[1];
        let columns = column..column + columns;
        let addend =
            if let Addend::Bias(bias) = self.addend { Addend::Bias(&bias[columns.clone()]) } else { self.addend };
        let left = self.left.part(row..row + rows, 0..depth);
        let right = self.right.part(0..depth, columns);
        Self { left, right, addend, ..*self }
    }
}

/// The rows and columns of each thread's task. A thread must read all of both operands that its task needs.
fn task_shape([rows, columns]: [usize; 2], threads: usize) -> [usize; 2] {
    /// Reading a column of the right operand costs as much as this many rows of arithmetic.
    const RIGHT_READ_COST: usize = 24;
    /// Reading a row of the left operand costs as much as this many columns of arithmetic.
    const LEFT_READ_COST: usize = 8;
    let with_bands = |bands: usize| {
        [
            rows.div_ceil(bands).next_multiple_of(microkernel::ROWS),
            columns.div_ceil(threads / bands).next_multiple_of(COLUMN_STEP),
        ]
    };
    let cost = |task: &[usize; 2]| (task[0].min(rows) + RIGHT_READ_COST) * (task[1].min(columns) + LEFT_READ_COST);
    (1..=threads).map(with_bands).min_by_key(cost).unwrap_or([rows, columns])
}
