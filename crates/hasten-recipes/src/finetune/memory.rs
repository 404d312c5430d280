//! Estimating a run's memory, and sizing its micro-batches ahead of time.
//!
//! It goes by the memory that the process may use, not by what is free, so that a machine always splits alike.

use hasten::dispatch::Budgets;
use hasten::internal::{KernelMemory, format_bytes};
use hasten::ops::{AttentionChoice, scores_per_token};
use hasten::{Accelerator, DType, Device, Offload, Optimizer, Precision, Result, Sharding, refuse};
use hasten_models::Footprint;

/// Products run no faster on more tokens than this, on the host and on an accelerator.
pub(crate) const MOST_TOKENS: [u64; 2] = [2048, 16_384];

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct Estimate {
    model: Footprint,
    precision: Precision,
    state_copies: u64,
    recomputes: bool,
    updates_in_backward: bool,
    spread: Spread,
    pub(super) available: Option<u64>,
    /// Whether running out is an error that a step can recover from. A host kills the process without a word.
    is_recoverable: bool,
    /// Whether a device map may leave all but two of the frozen blocks elsewhere.
    is_mapped: bool,
    device: Device,
    kernels: KernelMemory,
    /// With the part of the model that runs each.
    pub(super) attention: Vec<(&'static str, AttentionChoice)>,
}

/// How the model lies over the processes.
#[derive(Clone, Copy)]
struct Spread {
    replicas: u64,
    tensor_parts: u64,
    sharding: Sharding,
    offload: Offload,
}

fn bytes(dtype: DType) -> u64 {
    dtype.size() as u64
}

/// The bytes of this many frozen weights, of the blocks' linear layers and of the tables.
fn frozen_sizes(model: &Footprint, precision: Precision, [layers, tables]: [u64; 2]) -> [u64; 2] {
    let floats =
        |count: u64| count.saturating_mul(if model.is_stored_in_halves { 2 } else { bytes(precision.compute_dtype()) });
    [
        model.quantization.map_or(floats(layers), |kind| (layers / 64).saturating_mul(kind.block_bytes() as u64)),
        floats(tables),
    ]
}

/// The weights of a model that is only run.
pub(crate) fn frozen_bytes(model: &Footprint, precision: Precision) -> u64 {
    let [layers, tables] =
        frozen_sizes(model, precision, [model.parameters - model.table_parameters, model.table_parameters]);
    layers.saturating_add(tables)
}

impl Estimate {
    /// For examples of up to `longest` tokens.
    pub(crate) fn new(
        model: Footprint,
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
            state_copies: optimizer.state_copies() as u64,
            recomputes: settings.activation_checkpointing,
            updates_in_backward: settings.optimizer_in_backward,
            spread: Spread {
                replicas: (settings.ranks.size / settings.tensor_parallel) as u64,
                tensor_parts: settings.tensor_parallel as u64,
                sharding: accelerator.sharding(),
                offload: accelerator.offload(),
            },
            // Processes on the host share its memory.
            available: capabilities.memory.map(|bytes| {
                if capabilities.reports_out_of_memory { bytes } else { bytes / settings.ranks.local_size as u64 }
            }),
            is_recoverable: capabilities.reports_out_of_memory,
            is_mapped: false,
            device: handle.device(),
            kernels: KernelMemory::of(handle.device(), model.vocabulary, precision.compute_dtype())?,
            attention,
        })
    }

    /// Under a device map, whose first budget is that of the device that trains.
    pub(super) fn within(self, budgets: Option<&Budgets>) -> Self {
        let budget = budgets.and_then(|budgets| budgets.values().next().copied());
        Self { available: budget.or(self.available), is_mapped: budget.is_some(), ..self }
    }

    /// For a job that is only imagined.
    pub(crate) fn supposing(self, replicas: u64, sharding: Sharding) -> Self {
        Self { spread: Spread { replicas, sharding, ..self.spread }, ..self }
    }

    /// The frozen weights of the blocks on one process, if none is sharded, and those of the tables.
    fn frozen_parts(&self) -> [u64; 2] {
        let Footprint { parameters, trained_parameters, table_parameters, blocks, .. } = self.model;
        let tables = if trained_parameters == parameters { 0 } else { table_parameters };
        let layers = (parameters - trained_parameters - tables) / self.spread.tensor_parts;
        frozen_sizes(
            &self.model,
            self.precision,
            [if self.is_mapped { layers.min(layers / blocks.max(1) * 2) } else { layers }, tables],
        )
    }

    /// The part of [`Self::fixed`] that a device map places.
    pub(super) fn frozen(&self) -> u64 {
        self.frozen_parts().into_iter().sum()
    }

    /// The weights, gradients and optimizer state on one process's device.
    pub(super) fn fixed(&self) -> u64 {
        let Footprint { parameters, trained_parameters, table_parameters: tables, largest_matrix, blocks, .. } =
            self.model;
        let Spread { replicas, tensor_parts, sharding, offload } = self.spread;
        let trained_tables = if trained_parameters == parameters { tables } else { 0 };
        let trained_blocks = trained_parameters.saturating_sub(trained_tables) / tensor_parts;
        let [frozen_blocks, frozen_tables] = self.frozen_parts();
        let weights = |trained: u64, frozen: u64| {
            trained.saturating_mul(bytes(self.precision.param_dtype())).saturating_add(frozen)
        };
        // Two blocks' worth come and go. A vendor's backend also has a whole block in a message.
        let passing_blocks = if self.device != Device::CPU && replicas > 1 { 3 } else { 2 };
        // What stays on the device of something that these levels divide and offload.
        let kept = |whole: u64, divided_at: Sharding, offloaded_at: Offload, passing: u64| match whole {
            _ if sharding < divided_at => whole,
            _ if offload >= offloaded_at => passing,
            _ => (whole / replicas).saturating_add(passing),
        };
        let trained = weights(trained_blocks.saturating_add(trained_tables), 0);
        let block_weights = weights(trained_blocks, frozen_blocks);
        let passing_gradients =
            weights((trained_blocks / blocks.max(1) * passing_blocks).saturating_add(trained_tables), 0);
        let state = if offload == Offload::None { trained.saturating_mul(self.state_copies) } else { 0 };
        [
            weights(trained_tables, frozen_tables),
            kept(block_weights, Sharding::Full, Offload::All, block_weights / blocks.max(1) * passing_blocks),
            if self.updates_in_backward {
                trained.min(weights(largest_matrix, 0))
            } else {
                kept(trained, Sharding::Gradients, Offload::Optimizer, passing_gradients)
            },
            kept(state, Sharding::Optimizer, Offload::Optimizer, 0),
        ]
        .into_iter()
        .fold(0, u64::saturating_add)
    }

    /// The bytes of what a run saves at its end.
    pub(super) fn saved(&self) -> u64 {
        self.model.trained_parameters.saturating_mul(bytes(self.precision.param_dtype()))
    }

    /// The bytes of one checkpoint.
    pub(super) fn checkpoint(&self) -> u64 {
        self.saved().saturating_mul(1 + self.state_copies)
    }

    /// What backward keeps for each token of an example of this length.
    fn bytes_per_token(&self, length: u64) -> u64 {
        let model = &self.model;
        let activations =
            if self.kernels.has_cpu_kernels { model.fused_block_activations } else { model.block_activations };
        let floats_per_score = self.attention.iter().map(|(_, choice)| choice.floats_per_score()).max().unwrap_or(0);
        let scores = scores_per_token(length as usize, self.device).saturating_mul(model.heads);
        let block = activations.saturating_add(scores.saturating_mul(floats_per_score));
        let kept = if self.recomputes {
            block.saturating_add(model.blocks * model.width)
        } else {
            block.saturating_mul(model.blocks)
        };
        // In mixed precision, about half of it is in each type.
        kept.saturating_mul(bytes(self.precision.compute_dtype()).midpoint(bytes(self.precision.param_dtype())))
    }

    /// Everything, for a micro-batch of these tokens whose examples have this length.
    pub(crate) fn total(&self, tokens: u64, length: u64) -> u64 {
        let table = self.model.vocabulary.saturating_mul(self.model.width);
        let is_full = self.model.trained_parameters == self.model.parameters;
        let is_mixed = self.precision.compute_dtype() != self.precision.param_dtype();
        let keeps_copies = (self.kernels.keeps_weight_copies || self.precision == Precision::Fp8)
            && !self.recomputes
            && self.spread.sharding < Sharding::Full;
        // What the products read in another type than it is kept in, or sum in one.
        let copies = match self.precision {
            _ if is_mixed && keeps_copies => self.model.trained_parameters.saturating_mul(2),
            _ if is_mixed && is_full => table.saturating_mul(2),
            Precision::PureBf16 if is_full => table.saturating_mul(4),
            // The head widens a frozen table whole, and the blocks widen a few rows at a time.
            Precision::Fp32 if self.model.is_stored_in_halves && !is_full && !self.kernels.has_cpu_kernels => {
                table.saturating_mul(4)
            }
            _ => 0,
        };
        let rest = [self.fixed(), self.bytes_per_token(length).saturating_mul(tokens), copies]
            .into_iter()
            .fold(0, u64::saturating_add);

        // The head's chunks grow into half of what is left.
        let KernelMemory { least_logits, most_logits, bytes_per_logit, .. } = self.kernels;
        let room = self.available.map_or(u64::MAX, |bytes| bytes.saturating_sub(rest) / 2 / bytes_per_logit);
        let logits = tokens.saturating_mul(self.model.vocabulary).min(room.clamp(least_logits, most_logits));
        rest.saturating_add(logits.saturating_mul(bytes_per_logit))
    }

    /// The tokens that one forward pass may take. Refuses a model that cannot fit, and on the host a longest example.
    pub(super) fn token_budget(&self, longest: u64) -> Result<usize> {
        let most = MOST_TOKENS[usize::from(self.is_recoverable)];
        let Some(spare) = self.spare()? else { return Ok(most as usize) };
        if !self.is_recoverable {
            self.check_fits(longest)?;
        }
        // Half of what is left is for everything that the estimate leaves out.
        Ok((spare / 2 / self.bytes_per_token(longest)).clamp(1, most) as usize)
    }

    /// What the model leaves of the memory, if that is known.
    fn spare(&self) -> Result<Option<u64>> {
        let Some(memory) = self.available else { return Ok(None) };
        if memory < self.fixed() {
            refuse!(
                "out of memory: the weights, gradients and optimizer state need {}, and this process may use {}. {}",
                format_bytes(self.fixed()),
                format_bytes(memory),
                self.remedies(false)
            );
        }
        Ok(Some(memory - self.fixed()))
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
            "the longest example has {longest} tokens and needs about {}, and the model leaves {}. About {} tokens \
             would fit. {}",
            format_bytes(self.bytes_per_token(longest).saturating_mul(longest)),
            format_bytes(spare),
            halves.find(fits).unwrap_or(0),
            self.remedies(true)
        )
    }

    /// The options that would save memory and are not in use.
    pub(super) fn remedies(&self, for_activations: bool) -> String {
        let is_full = self.model.trained_parameters == self.model.parameters;
        let is_alone = self.spread.replicas * self.spread.tensor_parts == 1 && self.spread.offload == Offload::None;
        let options = [
            (for_activations && self.updates_in_backward, "a lower --batch-size"),
            (for_activations, "a lower --max-length"),
            (for_activations && !self.recomputes, "--activation-checkpointing"),
            (is_full, "LoRA (--lora-rank 8)"),
            (!is_full && self.precision == Precision::Fp32, "--precision bf16"),
            (!is_full && self.model.quantization.is_none(), "--quantize nf4"),
            (!is_full && is_alone && !self.is_mapped, "--device-map auto"),
            (is_full && self.precision != Precision::PureBf16, "--precision pure-bf16"),
            (is_full && !self.updates_in_backward && is_alone, "--optimizer-in-backward"),
            (self.spread.replicas > 1 && self.spread.sharding < Sharding::Full, "--shard full"),
            (self.is_recoverable && !self.updates_in_backward && self.spread.offload < Offload::All, "--offload all"),
        ];
        let helpful = options.into_iter().filter(|(helps, _)| *helps).flat_map(|(_, option)| [option, ", "]);
        format!("Try {}a smaller model or more memory.", helpful.collect::<String>())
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
        let model = Pretrained::open(&Hub::from_env().unwrap(), &folder)?.footprint(&LoadOptions::default())?;
        let mut settings = Settings::default();
        settings.device = Some(DeviceKind::Cpu);
        let accelerator = Accelerator::new(settings)?;
        let plain = || Estimate::new(model, &AdamW::new(0.0).into(), &accelerator, Precision::Fp32, longest as usize);
        let estimate = Estimate { available: Some(memory), ..without_kernels(plain)? };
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
