//! One thread's share of a linear layer's outputs.

use std::ops::Range;

use crate::{Addend, Matmul, Matrix, MatrixMut, Threads};

/// `input Wᵀ + bias`, with any LoRA added.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    /// `W`, of `[out_features, in_features]`.
    pub weight: Matrix<'a>,
    /// One row.
    pub bias: Option<Matrix<'a>>,
    /// LoRA's term.
    pub low_rank: Option<LowRank<'a>>,
}

/// `scale input Aᵀ Bᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct LowRank<'a> {
    /// `[rank, in_features]`.
    pub lora_a: Matrix<'a>,
    /// `[out_features, rank]`.
    pub lora_b: Matrix<'a>,
    /// LoRA's `alpha / rank`.
    pub scale: f32,
}

impl<'a> Linear<'a> {
    pub(super) fn out_features(&self) -> usize {
        self.weight.shape()[0]
    }

    /// Computes these of the layer's outputs, on the calling thread.
    pub(super) fn write(&self, input: Matrix, columns: Range<usize>, mut output: MatrixMut) {
        let for_columns = |weight: Matrix<'a>| weight.part(columns.clone(), 0..weight.shape()[1]).transposed();
        let bias = self.bias.map(|bias| bias.part(0..1, columns.clone()).to_floats());
        let addend = bias.as_deref().map_or(Addend::Zero, Addend::Bias);
        Matmul { addend, ..Matmul::new(input, for_columns(self.weight)) }.write(Threads::ONE, output.reborrow());

        let Some(LowRank { lora_a, lora_b, scale }) = self.low_rank else { return };
        let shape = [input.shape()[0], lora_a.shape()[0]];
        let mut a_output = vec![0.0; shape[0] * shape[1]];
        Matmul::new(input, lora_a.transposed()).write(Threads::ONE, MatrixMut::of(&mut a_output, shape));
        let left = Matrix::of(&a_output, shape);
        Matmul { left, right: for_columns(lora_b), scale, addend: Addend::Output }.write(Threads::ONE, output);
    }
}

/// As [`Linear::write`], for layers of one input whose outputs lie side by side.
pub(super) fn write_columns(input: Matrix, layers: &[Linear], columns: Range<usize>, mut output: MatrixMut) {
    let mut first = 0;
    for layer in layers {
        let end = first + layer.out_features();
        let own = columns.start.clamp(first, end) - first..columns.end.clamp(first, end) - first;
        if !own.is_empty() {
            layer.write(input, own.clone(), output.take_columns(own.len()));
        }
        first = end;
    }
    assert_eq!(output.shape()[1], 0, "the layers have every column");
}
