//! Estimating a run's memory, and sizing its micro-batches ahead of time.
//!
//! The estimate goes by the memory that the process may use, not by what is free, so that a machine always splits alike.

use hasten::dispatch::Budgets;
use hasten::internal::{KernelMemory, PrepackedWeights, format_bytes};
use hasten::ops::{AttentionChoice, scores_per_token};
use hasten::{Accelerator, DType, Device, Error, Offload, Optimizer, Precision, Result, Sharding, refuse};
use hasten_data::counted;
use hasten_models::ModelSize;

use crate::describe_with_flags;
use crate::objectives::Needs;

/// Matmuls on the host run no faster on more tokens than this.
pub(crate) const MAX_TOKENS_ON_HOST: u64 = 2048;
/// The same for an accelerator.
pub(crate) const MAX_TOKENS_ON_ACCELERATOR: u64 = 16_384;

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct MemoryEstimate {
    model: ModelSize,
    precision: Precision,
    optimizer: Optimizer,
    activation_checkpointing: bool,
    optimizer_in_backward: bool,
    parallelism: Parallelism,
    pub(super) available: Option<u64>,
    /// Whether running out is an error that a step can recover from. A host kills the process without a word.
    is_recoverable: bool,
    /// Whether a device map may leave all but two of the frozen blocks elsewhere.
    has_device_map: bool,
    /// The bytes on one process of the other models that the objective runs.
    frozen_models: u64,
    /// Whether an example is a prompt with a completion that the run samples.
    has_completions: bool,
    device: Device,
    kernels: KernelMemory,
    /// Each part of the model that has attention, and the kernel that it gets.
    pub(super) attention: Vec<(&'static str, AttentionChoice)>,
}

/// How the model lies over the processes.
#[derive(Clone, Copy)]
struct Parallelism {
    dp_size: u64,
    tp_size: u64,
    sharding: Sharding,
    offload: Offload,
}

/// What does not fit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    /// The weights, gradients and optimizer state.
    ModelStates,
    Activations,
}

/// The bytes of the weights that are not trained.
struct FrozenBytes {
    /// The blocks' linear layers, which may be quantised.
    blocks: u64,
    /// The embedding table and the head.
    tables: u64,
}

impl FrozenBytes {
    fn of(model: &ModelSize, precision: Precision, block_parameters: u64, table_parameters: u64) -> Self {
        let float_size = if model.is_stored_in_16_bits { 2 } else { bytes(precision.compute_dtype()) };
        let blocks = match model.quantization {
            Some(kind) => (block_parameters / 64).saturating_mul(kind.block_bytes() as u64),
            None => block_parameters.saturating_mul(float_size),
        };
        Self { blocks, tables: table_parameters.saturating_mul(float_size) }
    }

    fn total(&self) -> u64 {
        self.blocks.saturating_add(self.tables)
    }
}

fn bytes(dtype: DType) -> u64 {
    dtype.size() as u64
}

/// Sizes come from a config, which may state any.
pub(crate) fn saturating_sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The weights of a model that is only run.
pub(crate) fn frozen_bytes(model: &ModelSize, precision: Precision) -> u64 {
    FrozenBytes::of(model, precision, model.parameters - model.table_parameters, model.table_parameters).total()
}

impl Parallelism {
    /// What stays on one device of `whole` bytes, which are sharded and offloaded from the given levels on.
    /// `transient` is the part that comes and goes as the blocks run.
    fn resident_bytes(self, whole: u64, sharded_from: Sharding, offloaded_from: Offload, transient: u64) -> u64 {
        if self.sharding < sharded_from {
            whole
        } else if self.offload >= offloaded_from {
            transient
        } else {
            (whole / self.dp_size).saturating_add(transient)
        }
    }
}

impl MemoryEstimate {
    /// For examples of up to `longest` tokens.
    pub(crate) fn new(
        model: ModelSize,
        optimizer: &Optimizer,
        accelerator: &Accelerator,
        precision: Precision,
        longest: usize,
    ) -> Result<Self> {
        let settings = accelerator.settings();
        let handle = accelerator.device();
        let capabilities = handle.capabilities();
        let mut attention = Vec::new();
        for (part, shape) in model.attention(longest) {
            attention.push((part, AttentionChoice::of(shape, precision.compute_dtype(), handle)?));
        }
        Ok(Self {
            model,
            precision,
            optimizer: *optimizer,
            activation_checkpointing: settings.activation_checkpointing,
            optimizer_in_backward: settings.optimizer_in_backward,
            parallelism: Parallelism {
                dp_size: (settings.ranks.size / settings.tensor_parallel) as u64,
                tp_size: settings.tensor_parallel as u64,
                sharding: accelerator.sharding(),
                offload: accelerator.offload(),
            },
            // Processes on the host share its memory.
            available: capabilities.memory.map(|bytes| {
                if capabilities.reports_out_of_memory { bytes } else { bytes / settings.ranks.local_size as u64 }
            }),
            is_recoverable: capabilities.reports_out_of_memory,
            has_device_map: false,
            frozen_models: 0,
            has_completions: false,
            device: handle.device(),
            kernels: KernelMemory::of(handle.device(), model.vocab_size, precision.compute_dtype())?,
            attention,
        })
    }

    /// Under a device map, whose first budget is that of the device that trains.
    pub(super) fn with_budgets(self, budgets: Option<&Budgets>) -> Self {
        let budget = budgets.and_then(|budgets| budgets.values().next().copied());
        Self { available: budget.or(self.available), has_device_map: budget.is_some(), ..self }
    }

    /// With what an objective adds. The blocks of a model such as a teacher are split and sharded as the trained model's are.
    pub(super) fn with_needs(self, needs: &Needs) -> Self {
        let on_one_process = |model: &ModelSize| {
            let in_blocks = (model.parameters - model.table_parameters) / self.parallelism.tp_size;
            let FrozenBytes { blocks, tables } =
                FrozenBytes::of(model, self.precision, in_blocks, model.table_parameters);
            let unsharded = blocks / model.blocks.max(1) * 2;
            tables.saturating_add(self.parallelism.resident_bytes(blocks, Sharding::Full, Offload::All, unsharded))
        };
        let frozen_models = saturating_sum(needs.frozen_models.iter().map(on_one_process));
        Self { frozen_models, has_completions: needs.completions.is_some(), ..self }
    }

    /// What scoring or generation may take beside the model's states, if the memory is known.
    pub(super) fn spare_for_inference(&self) -> Option<u64> {
        self.available.map(|bytes| bytes.saturating_sub(self.model_state_bytes()) / 2)
    }

    /// For a job that is only imagined.
    pub(crate) fn with_data_parallel(self, dp_size: u64, sharding: Sharding) -> Self {
        Self { parallelism: Parallelism { dp_size, sharding, ..self.parallelism }, ..self }
    }

    fn is_full_finetune(&self) -> bool {
        self.model.trained_parameters == self.model.parameters
    }

    /// The frozen weights on one process, if none is sharded.
    fn frozen_weights(&self) -> FrozenBytes {
        let model = &self.model;
        let in_tables = model.table_parameters - model.trained_table_parameters;
        let mut in_blocks = (model.parameters - model.trained_parameters - in_tables) / self.parallelism.tp_size;
        if self.has_device_map {
            in_blocks = in_blocks.min(in_blocks / model.blocks.max(1) * 2);
        }
        FrozenBytes::of(model, self.precision, in_blocks, in_tables)
    }

    /// The part of [`Self::model_state_bytes`] that a device map places.
    pub(super) fn frozen_weight_bytes(&self) -> u64 {
        self.frozen_weights().total()
    }

    /// What packed copies of the frozen weights would take on one process.
    pub(super) fn prepacked_bytes(&self) -> u64 {
        let model = &self.model;
        let head =
            if model.trained_table_parameters == 0 { model.vocab_size.saturating_mul(model.hidden_size) } else { 0 };
        let parameters = (model.linear_parameters / self.parallelism.tp_size).saturating_add(head);
        parameters.saturating_mul(bytes(DType::BF16) * PrepackedWeights::COPIES)
    }

    /// The bytes of this many trained parameters, or of their gradients.
    fn parameter_bytes(&self, parameters: u64) -> u64 {
        parameters.saturating_mul(bytes(self.precision.param_dtype()))
    }

    fn optimizer_state_bytes(&self, parameters: u64) -> u64 {
        parameters.saturating_mul(self.optimizer.state_bytes(self.precision.param_dtype()) as u64)
    }

    /// The weights, gradients and optimizer state on one process's device: the "model states" of Rajbhandari et al.,
    /// 2020, "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".
    pub(super) fn model_state_bytes(&self) -> u64 {
        let parallelism = self.parallelism;
        let num_blocks = self.model.blocks.max(1);
        let trained_in_tables = self.model.trained_table_parameters;
        let trained_in_blocks = self.model.trained_parameters.saturating_sub(trained_in_tables) / parallelism.tp_size;
        let trained = self.parameter_bytes(trained_in_blocks.saturating_add(trained_in_tables));
        let frozen = self.frozen_weights();
        // Two blocks' worth come and go. A vendor's backend also holds a whole block in a collective.
        let transient_blocks = if self.device != Device::CPU && parallelism.dp_size > 1 { 3 } else { 2 };

        let table_weights = self.parameter_bytes(trained_in_tables).saturating_add(frozen.tables);
        let all_blocks = self.parameter_bytes(trained_in_blocks).saturating_add(frozen.blocks);
        let unsharded_blocks = all_blocks / num_blocks * transient_blocks;
        let block_weights = parallelism.resident_bytes(all_blocks, Sharding::Full, Offload::All, unsharded_blocks);

        let gradients = if self.optimizer_in_backward {
            trained.min(self.parameter_bytes(self.model.largest_matrix))
        } else {
            let unreduced = (trained_in_blocks / num_blocks * transient_blocks).saturating_add(trained_in_tables);
            parallelism.resident_bytes(
                trained,
                Sharding::Gradients,
                Offload::Optimizer,
                self.parameter_bytes(unreduced),
            )
        };

        let optimizer_state = if parallelism.offload == Offload::None {
            let whole = self.optimizer_state_bytes(trained_in_blocks.saturating_add(trained_in_tables));
            parallelism.resident_bytes(whole, Sharding::Optimizer, Offload::Optimizer, 0)
        } else {
            0
        };
        saturating_sum([table_weights, block_weights, gradients, optimizer_state, self.frozen_models])
    }

    /// The size of what a run saves at its end.
    pub(super) fn saved_model_bytes(&self) -> u64 {
        let frozen = self.model.parameters - self.model.trained_parameters;
        let frozen_bytes = if self.model.is_adapter { 0 } else { self.parameter_bytes(frozen) };
        self.parameter_bytes(self.model.trained_parameters).saturating_add(frozen_bytes)
    }

    pub(super) fn checkpoint_bytes(&self) -> u64 {
        let trained = self.model.trained_parameters;
        self.parameter_bytes(trained).saturating_add(self.optimizer_state_bytes(trained))
    }

    /// What backward keeps for each token of an example of this length.
    fn bytes_per_token(&self, length: u64) -> u64 {
        let model = &self.model;
        let activations =
            if self.kernels.has_own_kernels { model.fused_block_activations } else { model.block_activations };
        let floats_per_score = self.attention.iter().map(|(_, choice)| choice.floats_per_score()).max().unwrap_or(0);
        let scores = scores_per_token(length as usize, self.device).saturating_mul(model.num_heads);
        let block = activations.saturating_add(scores.saturating_mul(floats_per_score));
        let kept = if self.activation_checkpointing {
            block.saturating_add(model.blocks * model.hidden_size)
        } else {
            block.saturating_mul(model.blocks)
        };
        // In mixed precision, about half of it is in each type.
        kept.saturating_mul(bytes(self.precision.compute_dtype()).midpoint(bytes(self.precision.param_dtype())))
    }

    /// Copies of weights in another dtype, which matmuls read or accumulate into.
    fn weight_copy_bytes(&self) -> u64 {
        let table = self.model.vocab_size.saturating_mul(self.model.hidden_size);
        let trains_table = self.model.trained_table_parameters > 0;
        let is_mixed = self.precision.compute_dtype() != self.precision.param_dtype();
        let keeps_copies = (self.kernels.keeps_weight_copies || self.precision == Precision::Fp8)
            && !self.activation_checkpointing
            && self.parallelism.sharding < Sharding::Full;
        // The head upcasts a frozen table whole, and the blocks upcast a few rows at a time.
        let upcasts_frozen_table = self.precision == Precision::Fp32
            && self.model.is_stored_in_16_bits
            && !trains_table
            && !self.kernels.has_cpu_kernels;
        let sums_table_grad_in_fp32 = self.precision == Precision::PureBf16 && trains_table;
        let compute_bytes = bytes(self.precision.compute_dtype());
        if is_mixed && keeps_copies {
            self.model.trained_parameters.saturating_mul(compute_bytes)
        } else if is_mixed && trains_table {
            table.saturating_mul(compute_bytes)
        } else if upcasts_frozen_table || sums_table_grad_in_fp32 {
            table.saturating_mul(bytes(DType::F32))
        } else {
            0
        }
    }

    /// What quantisation-aware training keeps of the weights for backward. Sharding does not divide it.
    fn rounded_weight_bytes(&self) -> u64 {
        let model = &self.model;
        let share = if self.activation_checkpointing { model.blocks.max(1) } else { 1 };
        let floats = (model.rounded_weight_floats / share).saturating_add(model.rounded_head_floats);
        floats.saturating_mul(bytes(self.precision.compute_dtype()).midpoint(bytes(DType::F32)))
    }

    /// Everything, for a micro-batch of these tokens whose examples have this length.
    pub(crate) fn total(&self, tokens: u64, length: u64) -> u64 {
        let activations = self.bytes_per_token(length).saturating_mul(tokens);
        let rest = saturating_sum([
            self.model_state_bytes(),
            activations,
            self.weight_copy_bytes(),
            self.rounded_weight_bytes(),
        ]);

        // The head's chunks grow into half of what is left.
        let KernelMemory { least_logits, most_logits, bytes_per_logit, .. } = self.kernels;
        let room = self.available.map_or(u64::MAX, |bytes| bytes.saturating_sub(rest) / 2 / bytes_per_logit);
        let logits = tokens.saturating_mul(self.model.vocab_size).min(room.clamp(least_logits, most_logits));
        rest.saturating_add(logits.saturating_mul(bytes_per_logit))
    }

    /// The tokens that one forward pass may take. Refuses a model that cannot fit, and on the host a longest example.
    pub(super) fn token_budget(&self, longest: u64) -> Result<usize> {
        let most = if self.is_recoverable { MAX_TOKENS_ON_ACCELERATOR } else { MAX_TOKENS_ON_HOST };
        let Some(spare) = self.spare()? else { return Ok(most as usize) };
        if !self.is_recoverable {
            self.check_fits(longest)?;
        }
        let spare = spare.saturating_sub(self.rounded_weight_bytes());
        // Half of what is left is for everything that the estimate leaves out.
        Ok((spare / 2 / self.bytes_per_token(longest)).clamp(1, most) as usize)
    }

    /// What the model leaves of the memory, if that is known.
    fn spare(&self) -> Result<Option<u64>> {
        let Some(memory) = self.available else { return Ok(None) };
        if memory < self.model_state_bytes() {
            refuse!(
                "out of memory: the weights, gradients and optimizer state need {}, and this process may use {}. {}",
                format_bytes(self.model_state_bytes()),
                format_bytes(memory),
                self.advice(Shortage::ModelStates)
            );
        }
        Ok(Some(memory - self.model_state_bytes()))
    }

    /// Refuses an example of that many tokens if it cannot fit beside the model.
    pub(super) fn check_fits(&self, longest: u64) -> Result<()> {
        let Some(spare) = self.spare()? else { return Ok(()) };
        let fits = |length: &u64| self.bytes_per_token(*length).saturating_mul(*length) <= spare;
        if fits(&longest) {
            return Ok(());
        }
        let mut halves = std::iter::successors(Some(longest.next_power_of_two() / 2), |length| Some(length / 2));
        refuse!(
            "the longest example has {} and needs about {}, and the model leaves {}. About {} would fit. {}",
            counted(longest as usize, "token"),
            format_bytes(self.bytes_per_token(longest).saturating_mul(longest)),
            format_bytes(spare),
            counted(halves.find(fits).unwrap_or(0) as usize, "token"),
            self.advice(Shortage::Activations)
        )
    }

    /// A job that runs out of memory before training is refused, as it is if the estimate foresees that.
    pub(super) fn out_of_memory_in_setup(&self, error: Error) -> Error {
        match error {
            Error::OutOfMemory { .. } => Error::refused(self.describe_with_advice(&error)),
            other => other,
        }
    }

    /// Adds the options that would help, if memory ran out.
    pub(super) fn out_of_memory_in_training(&self, error: Error) -> Error {
        match error {
            Error::OutOfMemory { .. } => Error::Other(self.describe_with_advice(&error).into()),
            other => other,
        }
    }

    fn describe_with_advice(&self, out_of_memory: &Error) -> String {
        format!("{}\n{}", describe_with_flags(out_of_memory), self.advice(Shortage::Activations))
    }

    /// The options that would save memory and are not in use.
    fn advice(&self, shortage: Shortage) -> String {
        let for_activations = shortage == Shortage::Activations;
        let is_full = self.is_full_finetune();
        let is_alone =
            self.parallelism.dp_size * self.parallelism.tp_size == 1 && self.parallelism.offload == Offload::None;
        let keeps_adamw_state =
            matches!(self.optimizer, Optimizer::AdamW(_)) && self.parallelism.offload == Offload::None;
        let options = [
            (for_activations && self.optimizer_in_backward, "a lower --batch-size"),
            (for_activations && self.has_completions, "a lower --max-new-tokens"),
            (for_activations, "a lower --max-length"),
            (for_activations && !self.activation_checkpointing, "--activation-checkpointing"),
            (is_full, "LoRA (--lora-rank 8)"),
            (!is_full && self.precision == Precision::Fp32, "--precision bf16"),
            (!is_full && self.model.quantization.is_none(), "--quantize nf4"),
            (!is_full && is_alone && !self.has_device_map, "--device-map auto"),
            (is_full && self.precision != Precision::PureBf16, "--precision pure-bf16"),
            (is_full && keeps_adamw_state, "--optimizer adamw-8bit"),
            (is_full && !self.optimizer_in_backward && is_alone, "--optimizer-in-backward"),
            (self.parallelism.dp_size > 1 && self.parallelism.sharding < Sharding::Full, "--shard full"),
            (
                self.is_recoverable && !self.optimizer_in_backward && self.parallelism.offload < Offload::All,
                "--offload all",
            ),
        ];
        let mut advice = "Try ".to_owned();
        for (helps, option) in options {
            if helps {
                advice.extend([option, ", "]);
            }
        }
        advice + "a smaller model or more memory."
    }
}

#[cfg(test)]
mod tests {
    use hasten::internal::without_kernels;
    use hasten::{AdamW, DeviceKind, Settings};
    use hasten_models::{Hub, LoadOptions, Pretrained};

    use super::*;

    fn budget(name: &str, longest: u64, memory: u64) -> Result<usize> {
        let folder = format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        let model = Pretrained::open(&Hub::from_env().unwrap(), &folder)?.model_size(&LoadOptions::default())?;
        let mut settings = Settings::default();
        settings.device = Some(DeviceKind::Cpu);
        let accelerator = Accelerator::new(settings)?;
        let plain =
            || MemoryEstimate::new(model, &AdamW::new(0.0).into(), &accelerator, Precision::Fp32, longest as usize);
        let estimate = MemoryEstimate { available: Some(memory), ..without_kernels(plain)? };
        estimate.token_budget(longest)
    }

    #[test]
    fn long_examples_cost_more_only_where_attention_keeps_its_weights() {
        const MEMORY: u64 = 50_000_000;
        assert_eq!(budget("llama3", 2000, MEMORY).unwrap(), 2048);
        assert_eq!(budget("t5", 20, MEMORY).unwrap(), 2048);
        assert!(budget("t5", 500, MEMORY).unwrap() < 700);
        assert!(budget("t5", 2000, MEMORY).unwrap_err().to_string().contains("About 512 tokens would fit"));
    }

    #[test]
    fn a_model_that_fits_only_when_frozen_is_pointed_to_lora() {
        assert!(budget("llama3", 1, 100_000).unwrap_err().to_string().contains("--lora-rank"));
    }
}
