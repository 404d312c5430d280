//! PowerSGD: replicas sum a matrix's gradient as `P Qᵀ`, which one step of power iteration finds.
//!
//! Vogels et al., 2019, "PowerSGD: Practical Low-Rank Gradient Compression for Distributed Optimization". Each step starts
//! from the last one's `Q`, and what the product leaves out is added to the next gradient.

use hasten_plan::derive_seed;
use hasten_torch::{Generator, operator};

use super::replica_sum::{Narrowing, all_reduce_in_place};
use crate::{DType, Device, Group, Result, Tensor};

/// Keeps a column of zeros from being divided by its norm.
const LEAST_NORM: f64 = 1e-30;

/// A flat gradient that replicas sum.
pub(super) struct FlatGradient<'a> {
    pub(super) name: &'a str,
    pub(super) numel: usize,
    /// The length of its parameter's rows, if that is a matrix. A flat shard of a matrix is folded at the same length.
    pub(super) columns: Option<usize>,
}

pub(super) struct PowerSgd {
    /// For each gradient. `None` for one that travels as it is.
    states: Vec<Option<MatrixState>>,
}

struct MatrixState {
    name: String,
    /// `[rows, columns]`: this replica's part of what has not yet been applied, without fp16's loss scale.
    error: Tensor,
    /// `[columns, rank]`, with columns of unit length. It is the same on every replica.
    q: Tensor,
}

/// The elements that travel for a gradient of `numel` elements in rows of `columns`, if PowerSGD at least halves them.
pub fn compressed_elements(numel: usize, columns: usize, rank: usize) -> Option<usize> {
    let elements = (numel.div_ceil(columns.max(1)) + columns).saturating_mul(rank);
    (elements <= numel / 2).then_some(elements)
}

impl PowerSgd {
    pub(super) fn new(gradients: &[FlatGradient], rank: usize, device: Device) -> Result<Self> {
        let mut states = Vec::new();
        for &FlatGradient { name, numel, columns } in gradients {
            let Some(columns) = columns.filter(|columns| compressed_elements(numel, *columns, rank).is_some()) else {
                states.push(None);
                continue;
            };
            let seed = name.bytes().fold(0, |seed, byte| derive_seed(seed, byte.into()));
            let q = Tensor::empty(&[columns, rank], DType::F32, Device::CPU)?;
            q.normal_(0.0, 1.0, &Generator::new(Device::CPU, seed)?)?;
            states.push(Some(MatrixState {
                name: name.to_owned(),
                error: Tensor::full(&[numel.div_ceil(columns), columns], 0.0, DType::F32, device)?,
                q: with_unit_columns(&q)?.to(device, DType::F32)?,
            }));
        }
        Ok(Self { states })
    }

    /// What a checkpoint needs for a run to go on as it would have, by name.
    pub(super) fn state(&self) -> Vec<(String, Tensor)> {
        let mut tensors = Vec::new();
        for MatrixState { name, error, q } in self.states.iter().flatten() {
            tensors.push((format!("powersgd/error/{name}"), error.clone()));
            tensors.push((format!("powersgd/q/{name}"), q.clone()));
        }
        tensors
    }

    /// Forgets what has not been applied. After a step that overflowed, it holds a part of that step's gradient.
    pub(super) fn clear_errors(&self) -> Result<()> {
        for state in self.states.iter().flatten() {
            operator!("aten::zero_", state.error)?;
        }
        Ok(())
    }

    /// Replaces each flat gradient with the replicas' sum: an approximate one for a matrix, and else the exact one.
    pub(super) fn all_reduce_in_place(&self, group: &Group, grads: &[Tensor], loss_scale: f64) -> Result<()> {
        let mut exact = Vec::new();
        let mut matrices = Vec::new();
        let mut all_p = Vec::new();
        for (grad, state) in grads.iter().zip(&self.states) {
            let Some(state) = state else {
                exact.push(grad.clone());
                continue;
            };
            let error = state.error.flatten(0, 1)?.narrow(0, 0, grad.numel())?;
            operator!("aten::add_.Tensor", error, grad, loss_scale.recip())?;
            all_p.push(state.error.matmul(&state.q)?);
            matrices.push((grad, state));
        }
        all_reduce_in_place(group, &[&exact[..], &all_p].concat(), Narrowing::NONE, "PowerSGD's first factors")?;

        let all_p = all_p.iter().map(orthonormalize).collect::<Result<Vec<_>>>()?;
        let mut all_q = Vec::new();
        for ((_, state), p) in matrices.iter().zip(&all_p) {
            all_q.push(state.error.transpose(0, 1)?.matmul(p)?.contiguous()?);
        }
        all_reduce_in_place(group, &all_q, Narrowing::NONE, "PowerSGD's second factors")?;

        for ((grad, state), (p, q)) in matrices.into_iter().zip(all_p.iter().zip(&all_q)) {
            let sum = p.linear(q, None)?;
            grad.copy_(&sum.flatten(0, 1)?.narrow(0, 0, grad.numel())?)?;
            grad.scale_(loss_scale)?;
            state.advance(&sum, q, group.size())?;
        }
        Ok(())
    }
}

impl MatrixState {
    fn advance(&self, sum: &Tensor, q: &Tensor, replicas: usize) -> Result<()> {
        operator!("aten::add_.Tensor", self.error, sum, -(replicas as f64).recip())?;
        // A column of zeros or NaNs would stay one for ever. LoRA's first gradient of `A` is all zeros, and fp16 overflows.
        let q = operator!("aten::nan_to_num", with_unit_columns(q)?, 0.0, 0.0, 0.0)?.remove(0);
        let is_lost = operator!("aten::lt.Scalar", column_norms(&q)?, 0.5)?.remove(0);
        self.q.copy_(&operator!("aten::where.self", is_lost, self.q, q)?[0])
    }
}

/// Gram-Schmidt, which every device can run. Twice, because a gradient of lower rank leaves only rounding in a column.
fn orthonormalize(matrix: &Tensor) -> Result<Tensor> {
    let [_, rank] = matrix.dims()?;
    let mut basis = with_unit_columns(&matrix.narrow(1, 0, 1)?)?;
    for index in 1..rank {
        let mut column = matrix.narrow(1, index, 1)?;
        for _ in 0..2 {
            let projection = basis.matmul(&basis.transpose(0, 1)?.matmul(&column)?)?;
            column = with_unit_columns(&column.sub(&projection)?)?;
        }
        basis = Tensor::cat(&[basis, column], 1)?;
    }
    Ok(basis)
}

fn column_norms(matrix: &Tensor) -> Result<Tensor> {
    matrix.square()?.sum_over(&[0], true)?.sqrt()
}

fn with_unit_columns(matrix: &Tensor) -> Result<Tensor> {
    matrix.div(&column_norms(matrix)?.add_scalar(LEAST_NORM)?)
}
