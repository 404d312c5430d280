//! The Euclidean norm of many tensors together.

use hasten_torch::operator;

use crate::{DType, Result, Tensor, kernels};

/// A vector whose norm is that of all the tensors together. There must be at least one tensor.
pub(crate) fn partial_norms(tensors: &[Tensor]) -> Result<Tensor> {
    if let Some(norms) = kernels::of(tensors[0].device()).partial_norms(tensors)? {
        return Ok(norms);
    }
    Tensor::cat(&tensors.iter().map(row_norms).collect::<Result<Vec<_>>>()?, 0)
}

/// The norm of each row, in 32 bits. One running sum over millions of elements would lose digits and use one thread.
fn row_norms(tensor: &Tensor) -> Result<Tensor> {
    const ROW_LENGTH: usize = 1 << 13;
    if let [length] = tensor.shape()[..]
        && length > ROW_LENGTH
    {
        let parts = tensor.split(&[length / ROW_LENGTH * ROW_LENGTH, length % ROW_LENGTH], 0)?;
        return Tensor::cat(
            &[row_norms(&parts[0].reshape(&[length / ROW_LENGTH, ROW_LENGTH])?)?, row_norms(&parts[1])?],
            0,
        );
    }
    let keepdim = false;
    operator!("aten::linalg_vector_norm", tensor, 2_i64, [-1_i64], keepdim, DType::F32)?.remove(0).flatten(0, -1)
}

pub(crate) fn total_norm(partial_norms: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(partial_norms, 0)?.square()?.sum()?.sqrt()
}
