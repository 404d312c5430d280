//! Matrix multiplication (GEMM) that reads its operands as they are stored, so that no weight is upcast whole.

mod blocked;
mod few_rows;
mod microkernel;
mod packing;
mod product;
mod tasks;
mod words;

use std::cmp::Reverse;

pub(crate) use self::packing::panel_length;
pub use self::packing::{pack, packed_bytes};
use self::tasks::Task;
use crate::{Matrix, MatrixMut, Threads, has_bf16_dot};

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
    pub fn write(self, threads: Threads, output: MatrixMut) {
        if threads.for_cycles(self.cycles()).count > 1 {
            return Self::write_each(threads, vec![(self, output)]);
        }
        self.check(&output);
        if !output.shape().contains(&0) {
            self.kernel()(&self, output);
        }
    }

    /// Computes several results, with one call of the threads for all of them.
    pub fn write_each(threads: Threads, matmuls: Vec<(Self, MatrixMut)>) {
        let threads = threads.for_cycles(matmuls.iter().map(|(matmul, _)| matmul.cycles()).sum());
        let mut tasks = Vec::new();
        for (matmul, output) in matmuls {
            matmul.check(&output);
            if output.shape().contains(&0) {
                continue;
            }
            // The choice is made for the whole, so that the threads' shares cannot change a result.
            let kernel = matmul.kernel();
            tasks.extend(Task { matmul, output }.split(threads.count).into_iter().map(|task| (kernel, task)));
        }
        // The largest go first, so that no thread ends with one alone.
        tasks.sort_by_key(|(_, task)| Reverse(task.size()));
        threads.for_each(tasks.into_iter(), |(kernel, task), (): &mut ()| kernel(&task.matmul, task.output));
    }

    fn check(&self, output: &MatrixMut) {
        let [rows, depth] = self.left.shape();
        let [_, columns] = self.right.shape();
        assert!(self.right.shape()[0] == depth && output.shape() == [rows, columns], "the shapes of a matmul");
        assert!(!matches!(self.addend, Addend::Bias(bias) if bias.len() != columns), "the length of a bias");
        assert!(!self.left.is_packed && (!self.right.is_packed || self.is_in_pairs()), "the use of a packed operand");
    }

    fn cycles(&self) -> usize {
        Self::cycles_for(self.left.shape()[0], self.right.shape())
    }

    /// About the cycles that so many rows take with a right operand of this shape.
    pub(crate) fn cycles_for(rows: usize, [depth, columns]: [usize; 2]) -> usize {
        (rows + 4) * depth * columns / 16
    }

    fn kernel(&self) -> fn(&Matmul, MatrixMut) {
        if few_rows::suits(self) { few_rows::multiply } else { blocked::multiply }
    }

    /// Whether the processor is to multiply the operands as bf16, without upcasting them.
    fn is_in_pairs(&self) -> bool {
        [self.left, self.right].iter().all(|operand| operand.allows_bf16_dot && operand.reads_as_bf16())
            && has_bf16_dot()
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

#[cfg(test)]
mod tests {
    use super::product::{EmulatedPairs, Fp32};
    use super::*;
    use crate::{Float, Format};

    /// Small whole numbers, whose products add up exactly in any order.
    fn numbers(count: usize, float: Float) -> Vec<f32> {
        let values: Vec<f32> = (0..count).map(|index| (index * index % 13) as f32 - 6.0).collect();
        let mut words = vec![0.0; count];
        float.downcast(&values, &mut bytemuck::cast_slice_mut(&mut words)[..count * float.bytes()]);
        words
    }

    /// A view that starts `margin` into its matrix along both sides.
    fn operand(
        words: &[f32],
        float: Float,
        [rows, columns]: [usize; 2],
        is_transposed: bool,
        margin: usize,
    ) -> Matrix<'_> {
        let stored = if is_transposed { [columns + margin, rows + margin] } else { [rows + margin, columns + margin] };
        let bytes = &bytemuck::cast_slice(words)[..stored[0] * stored[1] * float.bytes()];
        let matrix = Matrix::new(bytes, float, stored).rounded(Float::Bf16).allowing_bf16_dot(true);
        let matrix = if is_transposed { matrix.transposed() } else { matrix };
        matrix.part(margin..margin + rows, margin..margin + columns)
    }

    /// The last kernel is the processor's own choice, which is its bf16 instruction if it has that.
    #[test]
    fn multiplying_in_pairs_gives_the_sums_of_upcast_operands() {
        let shapes = [
            [1, 1, 1],
            [3, 64, 5],
            [5, 192, 7],
            [16, 130, 67],
            [5, 257, 33],
            [7, 9, 17],
            [100, 770, 70],
            [13, 1537, 16],
        ];
        for [rows, depth, columns] in shapes {
            for case in 0..32 {
                let [left_is_transposed, right_is_transposed, is_left_wide, is_right_wide, has_margin] =
                    std::array::from_fn(|bit| case >> bit & 1 == 1);
                let [left_float, right_float] =
                    [is_left_wide, is_right_wide].map(|is_wide| if is_wide { Float::F32 } else { Float::Bf16 });
                let left_words = numbers((rows + 1) * (depth + 1), left_float);
                let right_words = numbers((depth + 1) * (columns + 1), right_float);
                let left = operand(&left_words, left_float, [rows, depth], left_is_transposed, has_margin.into());
                let right =
                    operand(&right_words, right_float, [depth, columns], right_is_transposed, has_margin.into());
                let matmul = Matmul { left, right, scale: 0.5, addend: Addend::Output };
                let result = |kernel: fn(&Matmul, MatrixMut)| {
                    let mut sums = vec![1.0; rows * columns];
                    kernel(&matmul, MatrixMut::of(&mut sums, [rows, columns]));
                    sums
                };

                let expected = result(blocked::multiply_with::<Fp32>);
                assert_eq!(
                    result(blocked::multiply_with::<EmulatedPairs>),
                    expected,
                    "{rows} {depth} {columns}, {case}"
                );
                if few_rows::suits(&matmul) && right.format == Format::Float(Float::Bf16) {
                    assert_eq!(result(few_rows::multiply_in_pairs::<EmulatedPairs>), expected, "{depth}, {case}");
                }
                assert_eq!(result(matmul.kernel()), expected, "{rows} {depth} {columns}, {case}");
            }
        }
    }

    /// Emulated, so that it runs on any processor. The larger shapes have several blocks along each side.
    #[test]
    fn a_packed_operand_gives_the_same_sums_in_any_task() {
        let shapes = [[1, 1, 1], [7, 9, 17], [3, 130, 200], [20, 769, 64], [100, 1537, 70], [18, 767, 1100]];
        for [rows, depth, columns] in shapes {
            for is_transposed in [false, true] {
                let left_words = numbers(rows * depth, Float::Bf16);
                let right_words = numbers(depth * columns, Float::Bf16);
                let left = operand(&left_words, Float::Bf16, [rows, depth], false, 0);
                let right = operand(&right_words, Float::Bf16, [depth, columns], is_transposed, 0);
                let mut panels = vec![f32::NAN; packed_bytes([depth, columns]) / size_of::<f32>()];
                pack(Threads::ONE, right, &mut panels);
                let packed = Matrix::packed(bytemuck::cast_slice(&panels), [depth, columns]);
                let result = |right, threads| {
                    let mut sums = vec![f32::NAN; rows * columns];
                    let whole =
                        Task { matmul: Matmul::new(left, right), output: MatrixMut::of(&mut sums, [rows, columns]) };
                    for task in whole.split(threads) {
                        blocked::multiply_with::<EmulatedPairs>(&task.matmul, task.output);
                    }
                    sums
                };
                let expected = result(right, 1);
                for threads in [1, 5] {
                    assert_eq!(result(packed, threads), expected, "{rows} {depth} {columns} on {threads}");
                }
            }
        }
    }
}
