//! Matrix products that read their operands as they are stored.

mod blocks;
mod few_rows;
mod tile;

use crate::{Matrix, MatrixMut, Threads};

/// Threads' shares of the columns are multiples of this, which is whole tiles and whole cache lines.
const COLUMN_STEP: usize = 64;

/// What a product is added to.
#[derive(Clone, Copy, Debug)]
pub enum Onto<'a> {
    /// Zeros.
    Nothing,
    /// The same row for each of its rows.
    Bias(&'a [f32]),
    /// What the output holds.
    Output,
}

/// `onto + scale left right`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// `[rows, depth]`.
    pub left: Matrix<'a>,
    /// `[depth, columns]`.
    pub right: Matrix<'a>,
    /// Multiplies the product.
    pub scale: f32,
    /// What it is added to.
    pub onto: Onto<'a>,
}

impl<'a> Product<'a> {
    /// With up to this many rows, a product is bound by reading `right`.
    pub const FEW_ROWS: usize = 16;

    /// `left right`.
    pub fn new(left: Matrix<'a>, right: Matrix<'a>) -> Self {
        Self { left, right, scale: 1.0, onto: Onto::Nothing }
    }

    /// Computes it.
    pub fn write(self, threads: Threads, mut output: MatrixMut) {
        let ([rows, depth], [_, columns]) = (self.left.shape(), self.right.shape());
        assert!(self.right.shape()[0] == depth && output.shape() == [rows, columns], "the shapes of a product");
        assert!(!matches!(self.onto, Onto::Bias(bias) if bias.len() != columns), "the length of a bias");
        if rows == 0 || columns == 0 {
            return;
        }
        // The choice is made for the whole, so that the threads' shares cannot change a result.
        let compute = if few_rows::suits(&self) { few_rows::multiply } else { blocks::multiply };
        let threads = threads.for_cycles((rows + 4) * depth * columns / 16);
        if threads.count == 1 {
            return compute(&self, output);
        }
        let [task_rows, task_columns] = share([rows, columns], threads.count);
        let mut tasks = Vec::new();
        for row in (0..rows).step_by(task_rows) {
            let mut band = output.take_rows(task_rows);
            tasks.extend(
                (0..columns).step_by(task_columns).map(|column| ([row, column], band.take_columns(task_columns))),
            );
        }
        threads.for_each(tasks.into_iter(), |(corner, output), (): &mut ()| {
            compute(&self.part(corner, output.shape()), output);
        });
    }

    fn part(&self, [row, column]: [usize; 2], [rows, columns]: [usize; 2]) -> Self {
        let (depth, columns) = (self.left.shape()[1], column..column + columns);
        let onto = if let Onto::Bias(bias) = self.onto { Onto::Bias(&bias[columns.clone()]) } else { self.onto };
        let (left, right) = (self.left.part(row..row + rows, 0..depth), self.right.part(0..depth, columns));
        Self { left, right, onto, ..*self }
    }
}

/// The rows and columns of each thread's share of the output. Each must read all of both operands that its share needs.
fn share([rows, columns]: [usize; 2], threads: usize) -> [usize; 2] {
    /// Reading a column of the right operand costs as much as this many rows of arithmetic, and so for the left.
    const READING: [usize; 2] = [24, 8];
    let with_bands = |bands: usize| {
        [
            rows.div_ceil(bands).next_multiple_of(tile::ROWS),
            columns.div_ceil(threads / bands).next_multiple_of(COLUMN_STEP),
        ]
    };
    let cost = |share: &[usize; 2]| (share[0].min(rows) + READING[0]) * (share[1].min(columns) + READING[1]);
    (1..=threads).map(with_bands).min_by_key(cost).unwrap_or([rows, columns])
}
