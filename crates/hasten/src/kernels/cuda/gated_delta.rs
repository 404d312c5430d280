//! The gated delta rule as scans, where the plain definition's chunks spend their time on temporary tensors.

use hasten_torch::cuda::Argument::{self, Read, Written};
use hasten_torch::{backward, with_grad, without_autocast};

use super::launch::{THREADS, WARP_SIZE, empty_like, grid, launch, read_if_present, size, takes, written_if_present};
use crate::kernels::{Form, admit};
use crate::ops::GatedDelta;
use crate::ops::gated_delta::NORM_EPSILON;
use crate::ops::graph::with_backward;
use crate::ops::norm::{NormArgs, add_rms_norm};
use crate::{DType, Result, Tensor};

/// `kLength`: a line of the state must fit in a thread's registers.
const MAX_HEAD_DIM: usize = 128;

pub(super) fn gated_delta_rule(
    inputs: &GatedDelta,
    seq_lens: &[usize],
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
) -> Result<Option<(Tensor, Option<Tensor>)>> {
    let device = inputs.value.device();
    let [rows, num_v_heads, v_dim] = inputs.value.dims()?;
    let [_, _, k_dim] = inputs.key.dims()?;
    let fits = takes(device, inputs.tensors().into_iter().chain(initial_state))
        && seq_lens.iter().sum::<usize>() == rows
        && k_dim.max(v_dim) <= MAX_HEAD_DIM;
    // The plain definition of a decode step uploads nothing, so it can be captured in a graph.
    let is_decode_step = seq_lens.len() == rows;
    if !fits || is_decode_step || !admit(Form::GatedDelta, device, inputs.value.dtype())? {
        return Ok(None);
    }
    let mut starts = vec![0];
    for length in seq_lens {
        starts.push(starts[starts.len() - 1] + *length as i64);
    }
    let scans = Scans {
        log_decays: in_fp32(inputs.log_decay)?,
        betas: in_fp32(inputs.beta)?,
        starts: Tensor::from_slice(&starts, &[starts.len()], device)?,
        initial_states: initial_state.map(in_fp32).transpose()?,
        sequences: seq_lens.len(),
        num_v_heads,
        k_dim,
        v_dim,
    };
    let mut final_state = None;
    if wants_final_state {
        final_state = Some(Tensor::empty(&[seq_lens.len(), num_v_heads, k_dim, v_dim], DType::F32, device)?);
    }
    let forward = || scans.forward(inputs, final_state.as_ref());
    let (output, residuals) = with_grad(false, || without_autocast(device, forward))?;

    let backward = move |saved: [Tensor; 5], grad_output: Tensor| {
        without_autocast(device, || scans.backward(&GatedDelta::from_tensors(&saved), &residuals, &grad_output))
    };
    let output = with_backward(&inputs.tensors(), output, inputs.tensors(), backward)?;
    Ok(Some((output, final_state)))
}

fn in_fp32(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach()?.to_dtype(DType::F32)?.contiguous()
}

/// The dot product of each head's features.
fn dot(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    first.mul(second)?.sum_over(&[2], false)
}

/// What all the scans of one call share.
struct Scans {
    log_decays: Tensor,
    betas: Tensor,
    starts: Tensor,
    initial_states: Option<Tensor>,
    sequences: usize,
    num_v_heads: usize,
    k_dim: usize,
    v_dim: usize,
}

impl Scans {
    /// The output, and the residuals that backward needs.
    fn forward(&self, inputs: &GatedDelta, final_states: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let [queries, keys] = self.normalize([inputs.query, inputs.key])?;
        let values = in_fp32(inputs.value)?;
        let outputs = empty_like(&values)?;
        let residuals = empty_like(&values)?;
        let tensors = [
            Read(&queries),
            Read(&keys),
            Read(&values),
            read_if_present(self.initial_states.as_ref()),
            Written(&outputs),
            Written(&residuals),
            written_if_present(final_states),
        ];
        self.scan("gated_delta_forward", self.v_dim, &tensors)?;
        Ok((outputs.to_dtype(inputs.value.dtype())?, residuals))
    }

    /// The gradient of each input.
    fn backward(&self, inputs: &GatedDelta, residuals: &Tensor, grad_output: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let leaves = [inputs.query.detach()?, inputs.key.detach()?];
        for leaf in &leaves {
            leaf.set_requires_grad(true)?;
        }
        let normalized = with_grad(true, || self.normalize(leaves.each_ref()))?;
        let [queries, keys] = &normalized;
        let grad_outputs = &in_fp32(grad_output)?;
        let grad_updates = &empty_like(residuals)?;
        let grad_queries = empty_like(queries)?;
        let grad_keys = empty_like(keys)?;

        let tensors = [Read(queries), Read(keys), Read(grad_outputs), Written(grad_updates)];
        self.scan("gated_delta_grad_updates", self.v_dim, &tensors)?;
        let tensors =
            [Read(queries), Read(keys), Read(residuals), Read(grad_outputs), Read(grad_updates), Written(&grad_keys)];
        self.scan("gated_delta_grad_writes", self.k_dim, &tensors)?;
        let tensors = [
            Read(keys),
            Read(residuals),
            Read(grad_outputs),
            Read(grad_updates),
            read_if_present(self.initial_states.as_ref()),
            Written(&grad_queries),
            Written(&grad_keys),
        ];
        self.scan("gated_delta_grad_reads", self.k_dim, &tensors)?;

        let grad_beta = dot(grad_updates, residuals)?;
        let grad_value = grad_updates.mul(&self.betas.unsqueeze(2)?)?;
        // A token's decay shrinks all that later queries read, as if those shrank and the later values grew to match.
        let terms = dot(queries, &grad_queries)?.sub(&dot(&grad_value, inputs.value)?)?;
        let grad_log_decay = self.grad_log_decays(&terms)?;
        backward(&normalized, &[grad_queries, grad_keys])?;
        Ok(vec![leaves[0].grad()?, leaves[1].grad()?, Some(grad_value), Some(grad_log_decay), Some(grad_beta)])
    }

    /// The queries and the keys as the scans read them. Unit length is an RMS norm with a constant weight.
    fn normalize(&self, [query, key]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
        let k_dim = self.k_dim as f64;
        let to_length = |heads: &Tensor, length: f64| {
            let weight = Tensor::full(&[self.k_dim], length / k_dim.sqrt(), DType::F32, heads.device())?;
            let args =
                NormArgs { weight, epsilon: NORM_EPSILON / k_dim, is_zero_centered: false, output_dtype: DType::F32 };
            let scaled = add_rms_norm(heads, None, &args)?.output;
            match self.num_v_heads / heads.shape()[1] {
                1 => scaled.contiguous(),
                repeats => scaled.repeat_interleave(repeats, 1)?.contiguous(),
            }
        };
        Ok([to_length(query, k_dim.sqrt().recip())?, to_length(key, 1.0)?])
    }

    /// Launches a scan with a thread for each of so many lines of the state.
    fn scan(&self, name: &str, lines: usize, tensors: &[Argument]) -> Result<()> {
        let shared = [
            Read(&self.log_decays),
            Read(&self.betas),
            Read(&self.starts),
            size(self.sequences),
            size(self.num_v_heads),
            size(self.k_dim),
            size(self.v_dim),
        ];
        let grid = grid(self.sequences * self.num_v_heads, lines.next_multiple_of(WARP_SIZE));
        launch(self.starts.device(), (name, &[&MAX_HEAD_DIM.to_string()]), grid, &[tensors, &shared].concat())
    }

    fn grad_log_decays(&self, terms: &Tensor) -> Result<Tensor> {
        let sums = empty_like(terms)?;
        let arguments = [
            Read(&terms.contiguous()?),
            Read(&self.log_decays),
            Written(&sums),
            Read(&self.starts),
            size(self.sequences),
            size(self.num_v_heads),
        ];
        let grid = grid((self.sequences * self.num_v_heads).div_ceil(THREADS), THREADS);
        launch(terms.device(), ("gated_delta_grad_decays", &["float"]), grid, &arguments)?;
        Ok(sums)
    }
}
