//! Estimating a run's memory, and sizing its micro-batches ahead of time.
//!
//! The estimate goes by the memory that the process may use, not by what is free, so that a machine always splits alike.

mod rank;

use hasten::dispatch::Budgets;
use hasten::internal::{KernelMemory, format_bytes};
use hasten::ops::AttentionChoice;
use hasten::{Accelerator, Axis, Degrees, Error, MeshShape, Offload, Optimizer, Precision, Result, Sharding, refuse};
use hasten_data::counted;
use hasten_models::{ModelSize, Pretrained};

use self::rank::{Conditions, RankMemory, size};
pub(crate) use self::rank::{Layout, Load, Parts, bytes, saturating_sum};
use crate::describe_with_flags;
use crate::objectives::Needs;

/// Matmuls on the host run no faster on more tokens than this.
pub(crate) const MAX_TOKENS_ON_HOST: u64 = 2048;
/// The same for an accelerator.
pub(crate) const MAX_TOKENS_ON_ACCELERATOR: u64 = 16_384;

/// For a job. Each figure is that of the stage that needs the most.
#[derive(Clone)]
pub(crate) struct MemoryEstimate {
    model: ModelSize,
    /// Each stage's part of the model.
    stages: Vec<ModelSize>,
    layout: Layout,
    conditions: Conditions,
    pub(super) available: Option<u64>,
    /// Whether running out is an error that a step can recover from. A host kills the process without a word.
    is_recoverable: bool,
    /// Whether an example is a prompt with a completion that the run samples.
    has_completions: bool,
    /// Each part of the model that has attention, and the kernel that it gets.
    pub(super) attention: Vec<(&'static str, AttentionChoice)>,
}

/// What does not fit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    /// The weights, gradients and optimizer state.
    ModelStates,
    Activations,
}

/// The weights of a model that is only run.
pub(crate) fn frozen_bytes(model: &ModelSize, precision: Precision) -> u64 {
    Parts::whole(model, MeshShape::default()).frozen_bytes(model, precision).total()
}

impl MemoryEstimate {
    /// For one process, and examples of up to `longest` tokens.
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
        let conditions = Conditions {
            precision,
            optimizer: *optimizer,
            optimizer_in_backward: settings.optimizer_in_backward,
            offload: accelerator.offload(),
            compression: settings.compression,
            has_device_map: false,
            frozen_models: Vec::new(),
            device: handle.device(),
            kernels: KernelMemory::of(handle.device(), model.vocab_size, precision.compute_dtype())?,
            floats_per_score: attention.iter().map(|(_, choice)| choice.floats_per_score()).max().unwrap_or(0),
        };
        Ok(Self {
            model,
            stages: vec![model],
            layout: Layout { mesh: MeshShape::default(), ..Layout::of(accelerator) },
            conditions,
            // Processes on the host share its memory.
            available: capabilities.memory.map(|bytes| {
                if capabilities.reports_out_of_memory { bytes } else { bytes / settings.ranks.local_size as u64 }
            }),
            is_recoverable: capabilities.reports_out_of_memory,
            has_completions: false,
            attention,
        })
    }

    /// The same job, spread in this way. `pretrained` is the model that it is for.
    pub(super) fn with_layout(&self, layout: Layout, pretrained: &Pretrained) -> Result<Self> {
        let stages = pretrained.size_by_stage(&self.model, layout.mesh.size(Axis::Pipeline))?;
        Ok(Self { stages, layout, ..self.clone() })
    }

    /// For a job that is only imagined.
    pub(crate) fn with_data_parallel(self, processes: usize, sharding: Sharding) -> Result<Self> {
        let mesh = MeshShape::new(processes, Degrees::default()).map_err(Error::refused)?;
        Ok(Self { layout: Layout { mesh, sharding, ..self.layout }, ..self })
    }

    /// Under a device map, whose first budget is that of the device that trains.
    pub(super) fn with_budgets(mut self, budgets: Option<&Budgets>) -> Self {
        let budget = budgets.and_then(|budgets| budgets.values().next().copied());
        self.available = budget.or(self.available);
        self.conditions.has_device_map = budget.is_some();
        self
    }

    /// With what an objective adds.
    pub(super) fn with_needs(mut self, needs: &Needs) -> Self {
        self.conditions.frozen_models.clone_from(&needs.frozen_models);
        self.has_completions = needs.completions.is_some();
        self
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub(super) fn stages(&self) -> &[ModelSize] {
        &self.stages
    }

    /// A rank of each stage.
    fn ranks(&self) -> impl Iterator<Item = RankMemory<'_>> {
        let stages = self.stages.iter().enumerate();
        stages.map(|(stage, model)| RankMemory { model, stage, layout: self.layout, conditions: &self.conditions })
    }

    fn most(&self, bytes: impl Fn(RankMemory) -> u64) -> u64 {
        self.ranks().map(bytes).max().unwrap_or(0)
    }

    /// What scoring or generation may take beside the model's states, if the memory is known.
    pub(super) fn spare_for_inference(&self) -> Option<u64> {
        self.available.map(|bytes| bytes.saturating_sub(self.model_state_bytes()) / 2)
    }

    /// The weights, gradients and optimizer state on one process's device.
    pub(super) fn model_state_bytes(&self) -> u64 {
        self.most(|rank| rank.model_state_bytes())
    }

    /// The part of [`Self::model_state_bytes`] that a device map places.
    pub(super) fn frozen_weight_bytes(&self) -> u64 {
        self.most(|rank| rank.frozen_weights().total())
    }

    /// What packed copies of the frozen weights would take on one process.
    pub(super) fn prepacked_bytes(&self) -> u64 {
        self.most(|rank| rank.prepacked_bytes())
    }

    /// The size of what a run saves at its end.
    pub(super) fn saved_model_bytes(&self) -> u64 {
        let model = &self.model;
        self.conditions.parameter_bytes(if model.is_adapter { model.trained_parameters } else { model.parameters })
    }

    pub(super) fn checkpoint_bytes(&self) -> u64 {
        let trained = self.model.trained_parameters;
        self.conditions.parameter_bytes(trained).saturating_add(self.conditions.optimizer_state_bytes(trained))
    }

    /// Everything.
    pub(crate) fn total(&self, load: Load) -> u64 {
        self.most(|rank| rank.total(load, self.available))
    }

    pub(super) fn total_by_stage(&self, load: Load) -> Vec<u64> {
        self.ranks().map(|rank| rank.total(load, self.available)).collect()
    }

    /// The tokens that one forward pass may take. Refuses a model that cannot fit, and on the host a longest example.
    pub(super) fn token_budget(&self, longest: u64) -> Result<usize> {
        let most_per_rank = if self.is_recoverable { MAX_TOKENS_ON_ACCELERATOR } else { MAX_TOKENS_ON_HOST };
        let mut budget = most_per_rank * size(self.layout.mesh, Axis::Context);
        let Some(memory) = self.available else { return Ok(budget as usize) };
        self.check_model_states_fit(memory)?;
        if !self.is_recoverable {
            self.check_fits(longest)?;
        }
        for rank in self.ranks() {
            let spare = (memory - rank.model_state_bytes()).saturating_sub(rank.rounded_weight_bytes());
            // Half of what is left is for everything that the estimate leaves out.
            budget = budget.min(spare / 2 / rank.bytes_per_token(longest, u64::MAX).max(1));
        }
        Ok(budget.max(1) as usize)
    }

    fn check_model_states_fit(&self, memory: u64) -> Result<()> {
        if memory < self.model_state_bytes() {
            refuse!(
                "out of memory: the weights, gradients and optimizer state need {}, and this process may use {}. {}",
                format_bytes(self.model_state_bytes()),
                format_bytes(memory),
                self.advice(Shortage::ModelStates)
            );
        }
        Ok(())
    }

    /// Refuses an example of that many tokens if it cannot fit beside the model.
    pub(super) fn check_fits(&self, longest: u64) -> Result<()> {
        let Some(memory) = self.available else { return Ok(()) };
        self.check_model_states_fit(memory)?;
        let spare = |rank: &RankMemory| memory - rank.model_state_bytes();
        let needed = |rank: &RankMemory, length: u64| rank.bytes_per_token(length, u64::MAX).saturating_mul(length);
        let first_short_of = |length: u64| self.ranks().find(|rank| needed(rank, length) > spare(rank));
        let Some(rank) = first_short_of(longest) else { return Ok(()) };
        let mut halves = std::iter::successors(Some(longest.next_power_of_two() / 2), |length| Some(length / 2));
        refuse!(
            "the longest example has {} and needs about {}, and the model leaves {}. About {} would fit. {}",
            counted(longest as usize, "token"),
            format_bytes(needed(&rank, longest)),
            format_bytes(spare(&rank)),
            counted(halves.find(|length| first_short_of(*length).is_none()).unwrap_or(0) as usize, "token"),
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
        let Conditions { precision, optimizer, optimizer_in_backward, offload, has_device_map, .. } = self.conditions;
        let Layout { mesh, sharding, activation_checkpointing } = self.layout;
        let is_full = self.model.trained_parameters == self.model.parameters;
        let is_alone = mesh.processes() == 1 && offload == Offload::None;
        let keeps_adamw_state = matches!(optimizer, Optimizer::AdamW(_)) && offload == Offload::None;
        let options = [
            (for_activations && optimizer_in_backward, "a lower --batch-size"),
            (for_activations && self.has_completions, "a lower --max-new-tokens"),
            (for_activations, "a lower --max-length"),
            (for_activations && !activation_checkpointing, "--activation-checkpointing"),
            (is_full, "LoRA (--lora-rank 8)"),
            (!is_full && precision == Precision::Fp32, "--precision bf16"),
            (!is_full && self.model.quantization.is_none(), "--quantize nf4"),
            (!is_full && is_alone && !has_device_map, "--device-map auto"),
            (is_full && precision != Precision::PureBf16, "--precision pure-bf16"),
            (is_full && keeps_adamw_state, "--optimizer adamw-8bit"),
            (is_full && !optimizer_in_backward && is_alone, "--optimizer-in-backward"),
            (mesh.size(Axis::Reduce) > 1 && sharding < Sharding::Full, "--shard full"),
            (mesh.size(Axis::Replicate) > 1, "a larger --shard-group-size"),
            (self.is_recoverable && !optimizer_in_backward && offload < Offload::All, "--offload all"),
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
