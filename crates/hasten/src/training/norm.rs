//! The Euclidean norm of many tensors together.

use hasten_torch::operator;

use crate::{DType, Result, Tensor};

/// The norm of each row, in 32 bits. One running sum over millions of elements would lose digits and use one thread.
pub(super) fn row_norms(tensor: &Tensor) -> Result<Tensor> {
    const ROW: usize = 1 << 13;
    if let [length] = tensor.shape()[..]
        && length > ROW
    {
        let parts = tensor.split(&[length / ROW * ROW, length % ROW], 0)?;
        return Tensor::cat(&[row_norms(&parts[0].reshape(&[length / ROW, ROW])?)?, row_norms(&parts[1])?], 0);
    }
    let keeps_dimension = false;
    operator!("aten::linalg_vector_norm", tensor, 2_i64, [-1_i64], keeps_dimension, DType::F32)?
        .remove(0)
        .flatten(0, -1)
}

pub(super) fn total_norm(row_norms: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(row_norms, 0)?.square()?.sum()?.sqrt()
}
