//! Cutting a matmul into tasks for threads. A task must read all of both operands that its rectangle of the output needs.

use super::{COLUMN_STEP, Matmul, blocked, microkernel};
use crate::MatrixMut;

/// Packing a column of the right operand costs as much as this many rows of arithmetic.
const RIGHT_READ_COST: usize = 24;
/// Reading a row of the left operand costs as much as this many columns of arithmetic, where it lies or packed.
const LEFT_READ_COST: usize = 2;
const LEFT_PACKING_COST: usize = 16;
/// How often a thread's share is halved at most.
const MAX_CUTS: usize = 3;
/// A cut may add one part in this many to a share's cost.
const CUT_ALLOWANCE: usize = 40;
/// In multiplications. A smaller task saves less waiting than it costs to begin.
const MIN_TASK_SIZE: usize = 1 << 21;

/// One rectangle of a matmul's output.
pub(super) struct Task<'a, 'b> {
    pub(super) matmul: Matmul<'a>,
    pub(super) output: MatrixMut<'b>,
}

impl Task<'_, '_> {
    /// The multiplications.
    pub(super) fn size(&self) -> usize {
        let [rows, columns] = self.output.shape();
        rows * columns * self.matmul.left.shape()[1]
    }

    /// A share for each thread, cut into ever smaller tasks. Cores differ in speed, so equal shares would end unevenly.
    pub(super) fn split(mut self, threads: usize) -> Vec<Self> {
        if threads == 1 {
            return vec![self];
        }
        let [share_rows, share_columns] = self.share_shape(threads);
        let mut tasks = Vec::new();
        while self.output.shape()[0] > 0 {
            let mut band = self.take_rows(share_rows);
            while band.output.shape()[1] > 0 {
                band.take_columns(share_columns).halve_repeatedly(&mut tasks);
            }
        }
        tasks
    }

    fn share_shape(&self, threads: usize) -> [usize; 2] {
        let [rows, columns] = self.output.shape();
        // A few rows need no whole tiles, and finer shares are more even.
        let column_step =
            if rows <= Matmul::FEW_ROWS && !self.matmul.right.is_packed { COLUMN_STEP / 4 } else { COLUMN_STEP };
        let left_cost = self.left_cost();
        let with_bands = |bands: usize| {
            [
                rows.div_ceil(bands).next_multiple_of(microkernel::ROWS),
                columns.div_ceil(threads / bands).next_multiple_of(column_step),
            ]
        };
        let cost = |share: &[usize; 2]| (share[0].min(rows) + RIGHT_READ_COST) * (share[1].min(columns) + left_cost);
        (1..=threads).map(with_bands).min_by_key(cost).unwrap_or([rows, columns])
    }

    fn halve_repeatedly(mut self, tasks: &mut Vec<Self>) {
        let [share_rows, share_columns] = self.output.shape();
        let allowance = share_rows * share_columns / CUT_ALLOWANCE;
        for _ in 0..MAX_CUTS {
            let [rows, columns] = self.output.shape();
            if rows <= Matmul::FEW_ROWS || self.size() < 2 * MIN_TASK_SIZE {
                break;
            }
            // Both halves read the operand that is not cut.
            let row_cut_cost = RIGHT_READ_COST * columns;
            let column_cut_cost = if columns > COLUMN_STEP { self.left_cost() * rows } else { usize::MAX };
            if row_cut_cost.min(column_cut_cost) > allowance {
                break;
            }
            tasks.push(if column_cut_cost <= row_cut_cost {
                self.take_columns((columns / 2).next_multiple_of(COLUMN_STEP))
            } else {
                self.take_rows((rows / 2).next_multiple_of(microkernel::ROWS))
            });
        }
        tasks.push(self);
    }

    fn left_cost(&self) -> usize {
        if blocked::reads_left_in_place(&self.matmul) { LEFT_READ_COST } else { LEFT_PACKING_COST }
    }

    /// Splits off the first rows, or all that are left.
    fn take_rows(&mut self, count: usize) -> Self {
        let output = self.output.take_rows(count);
        let matmul = self.matmul.part([0, 0], output.shape());
        self.matmul = self.matmul.part([output.shape()[0], 0], self.output.shape());
        Self { matmul, output }
    }

    /// Splits off the first columns, or all that are left.
    fn take_columns(&mut self, count: usize) -> Self {
        let output = self.output.take_columns(count);
        let matmul = self.matmul.part([0, 0], output.shape());
        self.matmul = self.matmul.part([0, output.shape()[1]], self.output.shape());
        Self { matmul, output }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Matrix;

    #[test]
    fn no_thread_gets_much_more_than_its_share() {
        let [rows, depth] = [512, 576];
        for columns in [192, 576, 1536] {
            let left = vec![0.0; rows * depth];
            let right = vec![0.0; depth * columns];
            let mut output = vec![0.0; rows * columns];
            let matmul = Matmul::new(Matrix::of(&left, [rows, depth]), Matrix::of(&right, [depth, columns]));
            for threads in [2, 3, 8, 16, 32] {
                let tasks = Task { matmul, output: MatrixMut::of(&mut output, [rows, columns]) }.split(threads);
                let mut sizes: Vec<_> = tasks.iter().map(Task::size).collect();
                sizes.sort_unstable();
                let mut loads = vec![0; threads];
                for size in sizes.into_iter().rev() {
                    *loads.iter_mut().min().unwrap() += size;
                }
                let whole = rows * depth * columns;
                assert_eq!(loads.iter().sum::<usize>(), whole);
                assert!(loads.iter().all(|load| 3 * load * threads <= 4 * whole), "{columns} columns: {loads:?}");
            }
        }
    }
}
