//! The memory of one rank, which is the same for all the ranks of a stage.

use hasten::internal::{KernelMemory, PrepackedWeights, most_in_flight, piece_elements};
use hasten::ops::scores_per_token;
use hasten::{Accelerator, Axis, Compression, DType, Device, MeshShape, Offload, Optimizer, Precision, Sharding};
use hasten_models::ModelSize;

/// How a job is spread, in all that decides its memory and its traffic.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    pub(crate) mesh: MeshShape,
    pub(crate) sharding: Sharding,
    pub(crate) activation_checkpointing: bool,
}

/// What is the same for every rank and every layout.
#[derive(Clone)]
pub(super) struct Conditions {
    pub(super) precision: Precision,
    pub(super) optimizer: Optimizer,
    pub(super) optimizer_in_backward: bool,
    pub(super) offload: Offload,
    pub(super) compression: Compression,
    /// Whether a device map may leave all but two of the frozen blocks elsewhere.
    pub(super) has_device_map: bool,
    /// The other models that the objective runs.
    pub(super) frozen_models: Vec<ModelSize>,
    pub(super) device: Device,
    pub(super) kernels: KernelMemory,
    /// What attention keeps for each score.
    pub(super) floats_per_score: u64,
}

/// The largest micro-batch of a step.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) tokens: u64,
    /// The tokens of its longest example.
    pub(crate) longest: u64,
    /// How many micro-batches a replica has in a step.
    pub(crate) passes: u64,
}

#[derive(Clone, Copy)]
pub(super) struct RankMemory<'a> {
    /// Its stage's part of the model.
    pub(super) model: &'a ModelSize,
    pub(super) stage: usize,
    pub(super) layout: Layout,
    pub(super) conditions: &'a Conditions,
}

/// A count of parameters or of bytes, by where they are.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    pub(crate) blocks: u64,
    /// The embedding table and the head.
    pub(crate) tables: u64,
}

impl Parts {
    pub(crate) fn total(self) -> u64 {
        self.blocks.saturating_add(self.tables)
    }

    /// The parameters that training changes, on one tensor-parallel rank.
    pub(crate) fn trained(model: &ModelSize, mesh: MeshShape) -> Self {
        let tables = model.trained_table_parameters;
        Self { blocks: model.trained_parameters.saturating_sub(tables), tables }.sliced(mesh)
    }

    /// The same for the others.
    pub(crate) fn frozen(model: &ModelSize, mesh: MeshShape) -> Self {
        let tables = model.table_parameters - model.trained_table_parameters;
        Self { blocks: (model.parameters - model.trained_parameters).saturating_sub(tables), tables }.sliced(mesh)
    }

    /// All the parameters of a model that is only run.
    pub(super) fn whole(model: &ModelSize, mesh: MeshShape) -> Self {
        Self { blocks: model.parameters - model.table_parameters, tables: model.table_parameters }.sliced(mesh)
    }

    fn sliced(self, mesh: MeshShape) -> Self {
        let ranks = size(mesh, Axis::Tensor);
        Self { blocks: self.blocks / ranks, tables: self.tables / ranks }
    }

    pub(crate) fn times(self, factor: u64) -> Self {
        Self { blocks: self.blocks.saturating_mul(factor), tables: self.tables.saturating_mul(factor) }
    }

    /// The bytes of these parameters if they are frozen. The blocks' may be quantised.
    pub(crate) fn frozen_bytes(self, model: &ModelSize, precision: Precision) -> Self {
        let floats = self.times(if model.is_stored_in_16_bits { 2 } else { bytes(precision.compute_dtype()) });
        match model.quantization {
            Some(kind) => Self { blocks: (self.blocks / 64).saturating_mul(kind.block_bytes() as u64), ..floats },
            None => floats,
        }
    }
}

pub(crate) fn bytes(dtype: DType) -> u64 {
    dtype.size() as u64
}

pub(crate) fn size(mesh: MeshShape, axis: Axis) -> u64 {
    mesh.size(axis) as u64
}

/// Sizes come from a config, which may state any.
pub(crate) fn saturating_sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

impl Conditions {
    /// The bytes of this many trained parameters, or of their gradients.
    pub(super) fn parameter_bytes(&self, parameters: u64) -> u64 {
        parameters.saturating_mul(bytes(self.precision.param_dtype()))
    }

    pub(super) fn optimizer_state_bytes(&self, parameters: u64) -> u64 {
        parameters.saturating_mul(self.optimizer.state_bytes(self.precision.param_dtype()) as u64)
    }
}

impl Layout {
    pub(crate) fn of(accelerator: &Accelerator) -> Self {
        let activation_checkpointing = accelerator.settings().activation_checkpointing;
        Self { mesh: accelerator.mesh(), sharding: accelerator.sharding(), activation_checkpointing }
    }

    /// Whether a shard group divides the rows of this model's tables.
    pub(crate) fn shards_tables(self, model: &ModelSize) -> bool {
        model.has_divisible_tables && self.sharding.shards_parameters() && self.mesh.size(Axis::Shard) > 1
    }
}

impl RankMemory<'_> {
    fn size(&self, axis: Axis) -> u64 {
        size(self.layout.mesh, axis)
    }

    /// What stays on one device of `whole` bytes, which are sharded and offloaded from the given levels on.
    /// `transient` is the part that comes and goes as the blocks run.
    fn resident_bytes(&self, whole: u64, sharded_from: Sharding, offloaded_from: Offload, transient: u64) -> u64 {
        if self.layout.sharding < sharded_from {
            whole
        } else if self.conditions.offload >= offloaded_from {
            transient
        } else {
            (whole / self.size(Axis::Shard)).saturating_add(transient)
        }
    }

    /// What stays of a model's weights, of which so many blocks are whole at once.
    fn resident_weights(&self, model: &ModelSize, weights: Parts, whole_blocks: u64) -> u64 {
        let unsharded = (weights.blocks / model.blocks.max(1)).saturating_mul(whole_blocks);
        let tables = if self.layout.shards_tables(model) {
            self.resident_bytes(weights.tables, Sharding::Full, Offload::All, 0)
        } else {
            weights.tables
        };
        self.resident_bytes(weights.blocks, Sharding::Full, Offload::All, unsharded).saturating_add(tables)
    }

    /// The frozen weights, if none is sharded.
    pub(super) fn frozen_weights(&self) -> Parts {
        let mut frozen = Parts::frozen(self.model, self.layout.mesh);
        if self.conditions.has_device_map {
            frozen.blocks = frozen.blocks.min(frozen.blocks / self.model.blocks.max(1) * 2);
        }
        frozen.frozen_bytes(self.model, self.conditions.precision)
    }

    /// A model such as a teacher is split and sharded as the trained model is. This takes its stages to be equal.
    fn frozen_model_bytes(&self, model: &ModelSize) -> u64 {
        let mut weights = Parts::whole(model, self.layout.mesh).frozen_bytes(model, self.conditions.precision);
        let stages = self.size(Axis::Pipeline);
        weights.blocks /= stages;
        weights.tables /= stages.min(2);
        self.resident_weights(model, weights, 2 * stages)
    }

    /// What packed copies of the frozen weights would take.
    pub(super) fn prepacked_bytes(&self) -> u64 {
        let model = self.model;
        let reads_whole_head = model.trained_table_parameters == 0 && self.size(Axis::Tensor) == 1;
        let head = if reads_whole_head { model.vocab_size.saturating_mul(model.hidden_size) } else { 0 };
        let parameters = (model.linear_parameters / self.size(Axis::Tensor)).saturating_add(head);
        parameters.saturating_mul(bytes(DType::BF16) * PrepackedWeights::COPIES)
    }

    /// The weights, gradients and optimizer state on the device: the "model states" of Rajbhandari et al., 2020, "ZeRO:
    /// Memory Optimizations Toward Training Trillion Parameter Models".
    pub(super) fn model_state_bytes(&self) -> u64 {
        let conditions = self.conditions;
        let parameters = Parts::trained(self.model, self.layout.mesh);
        let trained = parameters.times(conditions.parameter_bytes(1));
        let frozen = self.frozen_weights();
        // Two blocks' worth come and go. A vendor's backend also holds a whole block in a collective.
        let transient_blocks = if conditions.device != Device::CPU && self.size(Axis::Shard) > 1 { 3 } else { 2 };

        let all = Parts {
            blocks: trained.blocks.saturating_add(frozen.blocks),
            tables: trained.tables.saturating_add(frozen.tables),
        };
        let weights = self.resident_weights(self.model, all, transient_blocks);

        let gradients = if conditions.optimizer_in_backward {
            trained.total().min(conditions.parameter_bytes(self.model.largest_matrix))
        } else {
            let of_blocks = trained.blocks / self.model.blocks.max(1) * transient_blocks;
            let table_shards = if self.layout.shards_tables(self.model) { self.size(Axis::Shard) } else { 1 };
            let unreduced = of_blocks.saturating_add(trained.tables / table_shards);
            self.resident_bytes(trained.total(), Sharding::Gradients, Offload::Optimizer, unreduced)
        };

        let mut optimizer_state = conditions.optimizer_state_bytes(parameters.total());
        if conditions.compression == Compression::PowerSgd {
            optimizer_state = optimizer_state.saturating_add(parameters.total().saturating_mul(bytes(DType::F32)));
        }
        optimizer_state = match conditions.offload {
            Offload::None => self.resident_bytes(optimizer_state, Sharding::Optimizer, Offload::Optimizer, 0),
            _ => 0,
        };
        let frozen_models = saturating_sum(conditions.frozen_models.iter().map(|model| self.frozen_model_bytes(model)));
        saturating_sum([weights, gradients, optimizer_state, frozen_models])
    }

    /// What backward keeps on this rank for each token of a micro-batch whose examples have this length.
    ///
    /// In a pipeline that counts the other micro-batches that are in flight, of the step's `passes`.
    pub(super) fn bytes_per_token(&self, length: u64, passes: u64) -> u64 {
        let model = self.model;
        let conditions = self.conditions;
        let activations =
            if conditions.kernels.has_own_kernels { model.fused_block_activations } else { model.block_activations };
        let scores = scores_per_token(length as usize, conditions.device).saturating_mul(model.num_heads);
        let whole = activations.saturating_add(scores.saturating_mul(conditions.floats_per_score));
        // Each tensor-parallel rank has all of what goes into the block's two norms and comes out of them.
        let unsliced = whole.min(model.hidden_size.saturating_mul(4));
        let mut block = unsliced + (whole - unsliced) / self.size(Axis::Tensor);
        if self.size(Axis::Context) > 1 {
            // Attention's output is kept by heads, and again by tokens.
            block = block.saturating_add(model.query_size / self.size(Axis::Tensor));
        }

        let in_flight = (most_in_flight(self.stage, self.layout.mesh.size(Axis::Pipeline)) as u64).min(passes.max(1));
        let blocks = model.blocks.saturating_mul(in_flight);
        let kept = if self.layout.activation_checkpointing {
            block.saturating_add(blocks.saturating_mul(model.hidden_size))
        } else {
            block.saturating_mul(blocks)
        };
        // In mixed precision, about half of it is in each type.
        let precision = conditions.precision;
        let float_size = bytes(precision.compute_dtype()).midpoint(bytes(precision.param_dtype()));
        kept.saturating_mul(float_size).div_ceil(self.size(Axis::Context))
    }

    fn takes_head_in_pieces(&self) -> bool {
        self.layout.shards_tables(self.model) || self.size(Axis::Tensor) > 1
    }

    /// Copies of weights in another dtype, which matmuls read or accumulate into.
    fn weight_copy_bytes(&self) -> u64 {
        let model = self.model;
        let Conditions { precision, kernels, .. } = self.conditions;
        let table = if self.takes_head_in_pieces() { 0 } else { model.vocab_size.saturating_mul(model.hidden_size) };
        let trains_table = model.trained_table_parameters > 0;
        let is_mixed = precision.compute_dtype() != precision.param_dtype();
        let keeps_copies = (kernels.keeps_weight_copies || *precision == Precision::Fp8)
            && !self.layout.activation_checkpointing
            && self.layout.sharding < Sharding::Full;
        // The head upcasts a frozen table whole, and the blocks upcast a few rows at a time.
        let upcasts_frozen_table =
            *precision == Precision::Fp32 && model.is_stored_in_16_bits && !trains_table && !kernels.has_cpu_kernels;
        let sums_table_grad_in_fp32 = *precision == Precision::PureBf16 && trains_table;
        let compute_bytes = bytes(precision.compute_dtype());
        if is_mixed && keeps_copies {
            Parts::trained(model, self.layout.mesh).total().saturating_mul(compute_bytes)
        } else if is_mixed && trains_table {
            table.saturating_mul(compute_bytes)
        } else if upcasts_frozen_table || sums_table_grad_in_fp32 {
            table.saturating_mul(bytes(DType::F32))
        } else {
            0
        }
    }

    /// A micro-batch makes a whole table's gradient by itself, before that is added to the earlier ones'.
    fn table_gradient_bytes(&self, passes: u64) -> u64 {
        let model = self.model;
        if passes <= 1 || self.takes_head_in_pieces() || self.layout.sharding.shards_gradients() {
            return 0;
        }
        self.conditions.parameter_bytes(model.trained_table_parameters.min(model.largest_matrix))
    }

    /// What quantisation-aware training keeps of the weights for backward. Sharding does not divide it.
    pub(super) fn rounded_weight_bytes(&self) -> u64 {
        let model = self.model;
        let share = if self.layout.activation_checkpointing { model.blocks.max(1) } else { 1 };
        let floats = (model.rounded_weight_floats / share).saturating_add(model.rounded_head_floats);
        floats.saturating_mul(bytes(self.conditions.precision.compute_dtype()).midpoint(bytes(DType::F32)))
    }

    /// Everything, on a device that has `available` bytes.
    pub(super) fn total(&self, load: Load, available: Option<u64>) -> u64 {
        let activations = self.bytes_per_token(load.longest, load.passes).saturating_mul(load.tokens);
        let rest = saturating_sum([
            self.model_state_bytes(),
            activations,
            self.table_gradient_bytes(load.passes),
            self.weight_copy_bytes(),
            self.rounded_weight_bytes(),
        ]);
        rest.saturating_add(self.head_bytes(load.tokens, available.map(|bytes| bytes.saturating_sub(rest))))
    }

    /// What the head works in, if `spare` bytes are left for it.
    fn head_bytes(&self, tokens: u64, spare: Option<u64>) -> u64 {
        let logits = (tokens / self.size(Axis::Context)).saturating_mul(self.model.vocab_size);
        if self.takes_head_in_pieces() {
            // Two pieces and their gradients, and the logits with theirs.
            let piece = piece_elements(self.conditions.device) as u64;
            let table = self.model.vocab_size.saturating_mul(self.model.hidden_size);
            return (4 * piece.min(table) + 3 * piece.min(logits)) * bytes(DType::F32);
        }
        // The head's chunks grow into half of what is left.
        let KernelMemory { least_logits, most_logits, bytes_per_logit, .. } = self.conditions.kernels;
        let room = spare.map_or(u64::MAX, |bytes| bytes / 2 / bytes_per_logit);
        logits.min(room.clamp(least_logits, most_logits)).saturating_mul(bytes_per_logit)
    }
}
