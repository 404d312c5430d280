//! The loop around kernels that take one row at a time.

use crate::{Matrix, MatrixMut, Threads};

/// About this many elements make a task. The size does not depend on the threads, and so neither do sums.
const ELEMENTS_PER_TASK: usize = 32 << 10;

/// What a kernel gets for one row, in 32 bits.
pub(crate) struct Row<'a, const N: usize, const M: usize> {
    pub(crate) index: usize,
    pub(crate) inputs: [&'a [f32]; N],
    pub(crate) outputs: [&'a mut [f32]; M],
    /// Running sums over the rows, which the kernel adds to.
    pub(crate) sums: &'a mut [f32],
}

struct Scratch<const N: usize, const M: usize>([Vec<f32>; N], [Vec<f32>; M]);

impl<const N: usize, const M: usize> Default for Scratch<N, M> {
    fn default() -> Self {
        Self([const { Vec::new() }; N], [const { Vec::new() }; M])
    }
}

/// Calls `kernel` for each row of operands of one shape, and gives its `sum_count` sums.
pub(crate) fn for_rows<const N: usize, const M: usize>(
    threads: Threads,
    inputs: [Matrix; N],
    mut outputs: [MatrixMut; M],
    sum_count: usize,
    kernel: impl Fn(Row<N, M>) + Sync,
) -> Vec<f32> {
    let [rows, columns] = outputs[0].shape();
    assert!(inputs.iter().all(|input| input.shape() == [rows, columns] && !input.is_transposed));
    assert!(outputs.iter().all(|output| output.shape() == [rows, columns]));
    let task_rows = ELEMENTS_PER_TASK.div_ceil(columns.max(1));
    let mut partial_sums = vec![vec![0.0; sum_count]; rows.div_ceil(task_rows)];
    let threads = Threads { count: threads.count.min(partial_sums.len()), ..threads }.for_cycles(rows * columns);
    let tasks = (partial_sums.iter_mut().enumerate())
        .map(|(task, sums)| (task * task_rows, outputs.each_mut().map(|output| output.take_rows(task_rows)), sums));
    threads.for_each(tasks, |(first, mut outputs, sums), Scratch(read, written): &mut Scratch<N, M>| {
        for row in 0..outputs[0].shape()[0] {
            kernel(Row {
                index: first + row,
                inputs: zip(inputs.each_ref(), read).map(|(input, scratch)| input.row(first + row, scratch)),
                outputs: zip(outputs.each_mut(), written).map(|(output, scratch)| output.begin_row(row, scratch)),
                sums,
            });
            for (output, scratch) in outputs.iter_mut().zip(&mut *written) {
                output.finish_row(row, scratch);
            }
        }
    });
    let mut sums = vec![0.0; sum_count];
    for partial in partial_sums {
        for (sum, term) in sums.iter_mut().zip(partial) {
            *sum += term;
        }
    }
    sums
}

fn zip<T, const N: usize>(operands: [T; N], scratch: &mut [Vec<f32>; N]) -> [(T, &mut Vec<f32>); N] {
    let mut scratch = scratch.iter_mut();
    operands.map(|operand| (operand, scratch.next().expect("both have N")))
}

/// Copies a matrix in any format to one of floats.
pub fn convert(threads: Threads, input: Matrix, output: MatrixMut) {
    for_rows(threads, [input], [output], 0, |Row { inputs: [input], outputs: [output], .. }| {
        output.copy_from_slice(input);
    });
}
