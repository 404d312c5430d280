//! A model's parameters: making them alike on every rank, and sharding them. `backward.rs` holds its backward pass.

use std::ops::Range;

use hasten_torch::internal::{keep_freed_blocks, unmap_freed_blocks};

use super::Process;
use super::backward::LossWeights;
use super::reduction::HostedReduction;
use crate::distributed::shards::{GatherTarget, ShardAllGather};
use crate::model::parameter::{Location, ParameterSpec};
use crate::model::sharding::{FlatShard, TpPlacement, shard_parameter};
use crate::model::stage::Stage;
use crate::model::storage::{StorageFormat, free_storage};
use crate::parallel::fsdp::Fsdp;
use crate::parallel::replicas::{broadcast_coalesced, parameter_fact};
use crate::parallel_config::ParallelConfig;
use crate::training::local_sgd::average_params;
use crate::training::param_state::{ParamState, all_gather_updated_params};
use crate::{Compression, DType, Device, Parameter, Result, Tensor, Unit, bug, refuse};

/// One of the program's own tensors.
pub struct HostedParameter {
    /// Its name in the model.
    pub name: String,
    /// The tensor itself.
    pub tensor: Tensor,
    /// With full sharding, the number of the only block that uses it. It may then be on any device.
    pub block: Option<usize>,
    /// For a block's parameter, a narrower type than its own in which to all-gather it.
    pub gather_dtype: Option<DType>,
}

/// A model that the program runs. Parameters and blocks go by their positions.
pub struct HostedModel {
    pub(super) parallel: ParallelConfig,
    /// What the forward pass reads.
    pub(super) parameters: Vec<Parameter>,
    /// The program's own tensors, on which it sets `requires_grad`.
    pub(super) program_params: Vec<Tensor>,
    /// For each parameter, the tensor that gets its reduced gradient and that the program's optimizer updates. Without
    /// sharding it is the parameter itself.
    pub(super) optimizer_params: Vec<Tensor>,
    /// With sharding, one for each trained parameter.
    param_states: Vec<ParamState>,
    /// The root, and then the blocks.
    pub(super) units: Vec<Unit>,
    pub(super) fsdp: Fsdp,
    /// Which parameters were trainable when `reduction` was made.
    pub(super) was_trainable: Vec<bool>,
    /// `None` if no gradients travel.
    pub(super) reduction: Option<HostedReduction>,
    pub(super) loss_weights: LossWeights,
    /// Whether an optimizer has stepped since gradients were last reduced.
    pub(super) has_updated: bool,
}

impl HostedModel {
    /// Gives every process rank 0's values. The program may then free the values of the blocks' tensors.
    ///
    /// `compression` replaces the launcher's.
    pub fn new(
        process: &Process,
        given: &[HostedParameter],
        blocks: usize,
        compression: Option<Compression>,
    ) -> Result<Self> {
        const STAGE: &str = "preparing a model";
        let mut parallel = process.parallel().clone();
        if let Some(compression) = compression
            && parallel.mesh.reduce.size() > 1
        {
            parallel.compression = compression;
        }
        parallel.mesh.world.agree(STAGE, check_devices(&parallel, given))?;
        let facts: Vec<_> = given.iter().map(HostedParameter::fact).collect();
        parallel.mesh.world.check_same_facts(STAGE, &facts)?;

        tune_malloc(&parallel, blocks)?;

        let mut units = vec![Unit::root()];
        for block in 0..blocks {
            units.push(units[block].followed_by(block.to_string()));
        }
        let mut parameters = Vec::new();
        let mut optimizer_params = Vec::new();
        let mut param_states = Vec::new();
        for hosted in given {
            let parameter = hosted.broadcast_and_shard(&parallel)?;
            at(&units, hosted.block.map_or(0, |block| block + 1))?.add(parameter.clone());
            let mut optimizer_param = parameter.shard().unwrap_or(&hosted.tensor).clone();
            if parallel.sharding.shards_optimizer() && parameter.is_trainable() {
                let param_state = ParamState::new(parameter.clone(), &parallel, None)?;
                optimizer_param = param_state.value.clone();
                param_states.push(param_state);
            }
            optimizer_params.push(optimizer_param);
            parameters.push(parameter);
        }
        Ok(Self {
            fsdp: Fsdp::new(&parallel),
            was_trainable: parameters.iter().map(Parameter::is_trainable).collect(),
            reduction: HostedReduction::new(&parallel, &parameters, &units)?,
            loss_weights: LossWeights::Unweighted,
            has_updated: false,
            program_params: given.iter().map(|hosted| hosted.tensor.clone()).collect(),
            parallel,
            parameters,
            optimizer_params,
            param_states,
            units,
        })
    }

    /// What the forward pass must read for a parameter. A block's has memory only while the block runs.
    pub fn whole(&self, parameter: usize) -> Result<Tensor> {
        Ok(at(&self.parameters, parameter)?.tensor())
    }

    /// Between runs, gives a block's [whole](Self::whole) tensor memory of no particular content, or takes that back.
    pub fn lend_memory(&self, parameter: usize, lends: bool) -> Result<()> {
        let parameter = at(&self.parameters, parameter)?;
        if parameter.is_resident() {
            return Ok(());
        }
        let whole = parameter.tensor();
        if lends {
            whole.swap_memory(&Tensor::empty(&whole.shape(), whole.dtype(), whole.device())?)
        } else {
            free_storage(&whole)
        }
    }

    /// The flat stretch of a parameter that this process updates or keeps, if it is sharded, and which elements it has.
    pub fn shard(&self, parameter: usize) -> Result<Option<(Tensor, Range<usize>)>> {
        let parameter = at(&self.parameters, parameter)?;
        let param_state = self.param_states.iter().find(|state| state.parameter.name() == parameter.name());
        let shard = param_state.map(|state| &state.value).or(parameter.shard());
        Ok(shard.map(|shard| (shard.clone(), self.parallel.owned_range(parameter.tensor().numel()))))
    }

    /// Copies of blocks' parameters, whole and in their own types. Every process must ask for them.
    pub fn gather(&self, parameters: &[usize]) -> Result<Vec<Tensor>> {
        let mut targets = Vec::new();
        for position in parameters {
            let parameter = at(&self.parameters, *position)?;
            let Some(shard) = parameter.shard() else { bug!("{} is in no block", parameter.name()) };
            let full = Tensor::empty(&parameter.shape(), shard.dtype(), self.parallel.device)?;
            targets.push(GatherTarget { name: parameter.name().to_owned(), shard: shard.clone(), full });
        }
        ShardAllGather::start(&self.parallel.mesh.reduce, targets)?.wait()
    }

    /// Makes a block's weights whole, and prefetches those of the block that will probably run after it.
    pub fn unshard(&self, block: usize, next: Option<usize>) -> Result<()> {
        let next = next.and_then(|next| self.block(next).ok());
        self.fsdp.unshard(self.block(block)?, next)
    }

    /// Frees a block's whole weights, unless another of its runs is under way.
    pub fn reshard(&self, block: usize) -> Result<()> {
        self.fsdp.reshard(self.block(block)?)
    }

    /// Call it before an optimizer steps. With offload, its shards take up what the program has written into the model.
    pub fn begin_update(&self) -> Result<()> {
        for param_state in self.param_states.iter().filter(|state| state.parameter.is_resident()) {
            param_state.copy_from_model()?;
        }
        Ok(())
    }

    /// Gives the model what an optimizer has written into the shards.
    pub fn all_gather_updates(&mut self) -> Result<()> {
        self.loss_weights = LossWeights::Unweighted;
        self.has_updated = true;
        self.fsdp.reshard_all()?;
        all_gather_updated_params(&self.param_states, &self.parallel)
    }

    /// Takes up values that the program has written into the whole parameters and the blocks' shards.
    pub fn reread(&self) -> Result<()> {
        self.fsdp.reshard_all()?;
        for param_state in &self.param_states {
            if param_state.parameter.shard().is_some() {
                param_state.copy_to_model()?;
            } else {
                param_state.copy_from_model()?;
            }
        }
        Ok(())
    }

    /// Gives each trained parameter its mean over the processes, for Local SGD.
    pub fn average(&self) -> Result<()> {
        let mut params = Vec::new();
        for parameter in self.parameters.iter().filter(|parameter| parameter.is_trainable()) {
            params.push(ParamState::new(parameter.clone(), &self.parallel, None)?);
        }
        average_params(&params, &self.parallel.mesh.reduce)
    }

    /// Gives the model's buffers rank 0's values.
    pub fn broadcast_buffers(&self, buffers: &[Tensor]) -> Result<()> {
        broadcast_coalesced(&self.parallel.mesh.reduce, buffers, "the model's buffers")
    }

    pub(super) fn block(&self, block: usize) -> Result<&Unit> {
        at(&self.units[1..], block)
    }
}

impl HostedParameter {
    fn fact(&self) -> String {
        parameter_fact(&self.name, Some(self.tensor.dtype()), &self.tensor.shape(), self.tensor.requires_grad())
    }

    /// The engine's parameter, with rank 0's values. A block's is sharded, and any other is the program's own tensor.
    fn broadcast_and_shard(&self, parallel: &ParallelConfig) -> Result<Parameter> {
        let Self { name, tensor, block, gather_dtype } = self;
        let dp = &parallel.mesh.reduce;
        if block.is_none() {
            if dp.size() > 1 && tensor.numel() > 0 {
                tensor.detach()?.copy_(&dp.broadcast(tensor, 0)?)?;
            }
            return Ok(wrap(parallel, name, tensor.clone(), Location::Resident));
        }
        let full = dp.broadcast(&tensor.detach()?.to(parallel.device, tensor.dtype())?, 0)?;
        let FlatShard { shard, unsharded } = shard_parameter(full, gather_dtype.unwrap_or(tensor.dtype()), parallel)?;
        unsharded.set_requires_grad(tensor.requires_grad())?;
        Ok(wrap(parallel, name, unsharded, Location::Sharded(shard)))
    }
}

pub(super) fn wrap(parallel: &ParallelConfig, name: &str, tensor: Tensor, location: Location) -> Parameter {
    let spec = ParameterSpec {
        shape: tensor.shape(),
        format: StorageFormat::Floats(tensor.dtype()),
        mesh: parallel.mesh.clone(),
        tp_placement: TpPlacement::Replicate,
        stage: Stage::Every,
        is_in_root_unit: matches!(location, Location::Resident),
        location,
    };
    Parameter::new(name.to_owned(), Some(tensor), spec)
}

/// A program's host tensors come from malloc.
fn tune_malloc(parallel: &ParallelConfig, blocks: usize) -> Result<()> {
    if parallel.device != Device::CPU {
        return Ok(());
    }
    if blocks > 0 {
        // Whole weights come and go between activations. In malloc's heap their holes would add up to the whole model.
        unmap_freed_blocks()?;
    } else if parallel.reduces_gradients() && !parallel.sharding.shards_parameters() {
        // Buckets are made in each backward pass, and freed with the gradients.
        keep_freed_blocks()?;
    }
    Ok(())
}

/// Refuses a parameter outside the blocks whose gradient would have to travel from another device than this rank's.
fn check_devices(parallel: &ParallelConfig, given: &[HostedParameter]) -> Result<()> {
    if !HostedReduction::is_needed(parallel) {
        return Ok(());
    }
    for HostedParameter { name, tensor, block, .. } in given {
        if block.is_none() && tensor.device() != parallel.device {
            refuse!(
                "{name} is on {:?}, and this process trains on {:?}. Move the model there, or let prepare place it.",
                tensor.device(),
                parallel.device
            );
        }
    }
    Ok(())
}

fn at<T>(items: &[T], position: usize) -> Result<&T> {
    match items.get(position) {
        Some(item) => Ok(item),
        None => bug!("the model has no part number {position}"),
    }
}
