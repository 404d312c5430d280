//! The part of a trained parameter that this rank updates, with its optimizer state. With sharding this is ZeRO 1.

use std::cell::Cell;
use std::ops::Range;

use crate::distributed::shards::{GatherTarget, ShardAllGather};
use crate::model::stage::Stage;
use crate::ops::update_8bit::Positions;
use crate::parallel_config::ParallelConfig;
use crate::{DType, Group, Optimizer, Parameter, Result, Tensor};

pub(crate) struct ParamState {
    pub(crate) parameter: Parameter,
    /// Which of the flat parameter's elements this rank updates.
    pub(super) range: Range<usize>,
    /// Those elements, in the model's own memory.
    in_model: Tensor,
    /// What the optimizer updates: the same tensor, or with offload a copy on the host.
    pub(crate) value: Tensor,
    /// The optimizer's state, such as AdamW's `exp_avg` and `exp_avg_sq`.
    pub(super) state: Vec<Tensor>,
    /// How many updates it has had. A parameter counts only the steps in which it had a gradient.
    pub(super) step: Cell<usize>,
    /// Whether the optimizer's weight decay applies to it.
    pub(super) decays: Cell<bool>,
    /// Its learning rate over the run's.
    pub(super) lr_ratio: Cell<f64>,
}

impl ParamState {
    /// Without an optimizer it has no state.
    pub(crate) fn new(parameter: Parameter, parallel: &ParallelConfig, optimizer: Option<&Optimizer>) -> Result<Self> {
        let range = parameter.sharded_elements().unwrap_or_else(|| parallel.updated_range(parameter.tensor().numel()));
        let in_model = if let Some(shard) = parameter.shard() {
            shard.clone()
        } else if parameter.has_sharded_rows() {
            parameter.tensor().detach()?.flatten(0, -1)?
        } else if parallel.sharding.shards_optimizer() {
            parameter.tensor().detach()?.flatten(0, -1)?.narrow(0, range.start, range.len())?
        } else {
            parameter.tensor().detach()?
        };
        let value = in_model.to(parallel.optimizer_device(), in_model.dtype())?;
        let mut state = Vec::new();
        if let Some(optimizer) = optimizer {
            for dtype in optimizer.rule().state_dtypes(value.dtype()) {
                state.push(Tensor::full(&value.shape(), 0.0, dtype, value.device())?);
            }
        }
        Ok(Self {
            parameter,
            range,
            in_model,
            value,
            state,
            step: Cell::new(0),
            decays: Cell::new(true),
            lr_ratio: Cell::new(1.0),
        })
    }

    /// Where the elements of `value` lie in the whole parameter.
    pub(super) fn positions(&self, tp: &Group) -> Positions {
        let start = self.range.start;
        let shape = self.parameter.shape();
        let Some((dim, indices)) = self.parameter.tp_placement().slice(&shape, tp) else {
            return Positions { start, offset: 0, run: shape.iter().product(), gap: 0 };
        };
        let stride: usize = shape[dim + 1..].iter().product();
        let run = indices.len() * stride;
        Positions { start, offset: indices.start * stride, run, gap: shape[dim] * stride - run }
    }

    /// Of a tensor like `value`, the elements that this rank and no other counts in a norm, if there are any.
    pub(super) fn owned_part(&self, tensor: &Tensor, parallel: &ParallelConfig) -> Result<Option<Tensor>> {
        let is_same_on_tp_ranks = self.parameter.tp_placement().shard_dim().is_none();
        let mesh = &parallel.mesh;
        let is_a_copy = (is_same_on_tp_ranks && mesh.tp.rank() > 0)
            || mesh.replicate.rank() > 0
            || self.parameter.stage().owner() != mesh.stage();
        if is_a_copy {
            return Ok(None);
        }
        let owned =
            self.parameter.sharded_elements().unwrap_or_else(|| parallel.owned_range(self.parameter.tensor().numel()));
        if owned == self.range {
            return Ok(Some(tensor.clone()));
        }
        Ok(Some(tensor.flatten(0, -1)?.narrow(0, owned.start - self.range.start, owned.len())?))
    }

    /// With offload, takes up what the program has written into the model.
    pub(crate) fn copy_from_model(&self) -> Result<()> {
        if self.is_offloaded() { self.value.copy_(&self.in_model) } else { Ok(()) }
    }

    /// With offload, gives the model what the optimizer has written.
    pub(crate) fn copy_to_model(&self) -> Result<()> {
        if self.is_offloaded() { self.in_model.copy_(&self.value) } else { Ok(()) }
    }

    fn is_offloaded(&self) -> bool {
        self.in_model.device() != self.value.device()
    }
}

/// Brings an update to all who use it: from the host to the device, and from each rank's shard to the other ranks.
pub(crate) fn all_gather_updated_params(params: &[ParamState], parallel: &ParallelConfig) -> Result<()> {
    for param in params {
        // Stochastic rounding draws for all of a stage's weights together, so a tied table's copies would drift apart.
        if param.parameter.stage() == Stage::FirstAndLast
            && param.value.dtype() == DType::BF16
            && !param.range.is_empty()
        {
            parallel.mesh.pipeline_ends.broadcast_from_main(&param.value, param.parameter.name())?;
        }
        param.copy_to_model()?;
    }
    if !parallel.sharding.shards_optimizer() || parallel.mesh.shard.size() == 1 {
        return Ok(());
    }
    let mut targets = Vec::new();
    for ParamState { parameter, in_model, .. } in params {
        // A fully sharded parameter is all-gathered when it is used.
        if parameter.shard().is_none() && !parameter.has_sharded_rows() {
            let name = parameter.name().to_owned();
            targets.push(GatherTarget { name, shard: in_model.clone(), full: parameter.tensor().detach()? });
        }
    }
    ShardAllGather::start(&parallel.mesh.shard, targets)?.wait()?;
    Ok(())
}
