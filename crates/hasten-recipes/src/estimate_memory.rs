//! `hasten estimate-memory`: what a model needs, from its config alone.

use std::fmt;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use hasten::internal::{Install, format_bytes};
use hasten::{Accelerator, Device, DeviceKind, Precision, Quantization, Result, Settings, Sharding};
use hasten_data::counted;
use hasten_models::{Blueprint, Hub, LoadOptions, Lora, ModelSize, hub_error};
use serde::Serialize;

use crate::DeviceFlags;
use crate::finetune::flags::whole;
use crate::finetune::memory::{
    Load, MAX_TOKENS_ON_ACCELERATOR, MAX_TOKENS_ON_HOST, MemoryEstimate, frozen_bytes, saturating_sum,
};
use crate::finetune::optimizer_flags::OptimizerName;
use crate::implementation_flags::ImplementationFlags;
use crate::placing::Workload;

/// Roughly a process with PyTorch, its libraries' buffers and a tokenizer.
const PROCESS_BYTES: u64 = 200_000_000;
const FORMATS: [Format; 5] = [
    Format { name: "fp32", precision: Precision::Fp32, quantization: None },
    Format { name: "bf16", precision: Precision::Bf16, quantization: None },
    Format { name: "pure-bf16", precision: Precision::PureBf16, quantization: None },
    Format { name: "int8", precision: Precision::Bf16, quantization: Some(Quantization::Int8) },
    Format { name: "nf4", precision: Precision::Bf16, quantization: Some(Quantization::Nf4) },
];
const SHARDING_LEVELS: [Sharding; 4] = [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Full];

/// How the weights are kept and computed with: one row of the table.
#[derive(Clone, Copy)]
struct Format {
    name: &'static str,
    precision: Precision,
    quantization: Option<Quantization>,
}

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct EstimateMemory {
    /// A Hub id or a folder. Only its config is read
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,
    #[command(flatten)]
    implementation: ImplementationFlags,
    /// Examples per update, over all processes; or texts that are generated together
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>)]
    batch_size: usize,
    /// The tokens of each example, source and target together
    #[arg(long, visible_alias = "length", value_name = "TOKENS", default_value = "512", value_parser = clap::value_parser!(u32).range(1..))]
    max_length: u32,
    /// The rank of the adapter
    #[arg(long, value_name = "N", default_value = "8", value_parser = whole::<1>)]
    lora_rank: usize,
    /// The processes to shard among
    #[arg(long, value_name = "N", default_value = "8", value_parser = whole::<1>)]
    num_processes: usize,
    /// The update rule, whose state is counted
    #[arg(long, default_value = "adamw")]
    optimizer: OptimizerName,
    /// Train with each block run again in backward
    #[arg(long, action = ArgAction::Set)]
    activation_checkpointing: bool,
    /// Print the result as one JSON object
    #[arg(long, action = ArgAction::Set)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct MemoryTable {
    parameters: u64,
    device: String,
    batch_size: usize,
    max_length: u32,
    processes: usize,
    #[serde(skip)]
    optimizer: OptimizerName,
    #[serde(skip)]
    is_stored_in_16_bits: bool,
    dtypes: Vec<FormatMemory>,
}

/// In bytes. Quantised weights cannot be trained in full.
#[derive(Serialize)]
struct FormatMemory {
    dtype: &'static str,
    weights: u64,
    largest_layer: u64,
    inference: u64,
    lora: u64,
    full: Option<u64>,
    per_rank: Vec<PerRank>,
}

#[derive(Serialize)]
struct PerRank {
    shard: String,
    lora: u64,
    full: Option<u64>,
}

impl EstimateMemory {
    /// Gives what to print.
    pub fn run(&self) -> Result<String> {
        let mut settings = self.device.settings()?;
        settings.activation_checkpointing = self.activation_checkpointing;
        let accelerator = Accelerator::plan(settings.open_device(Install::IfThereIsNone)?, settings)?;
        self.implementation.revision.check(&self.model)?;
        let model = Blueprint::open_with(
            &Hub::from_env().map_err(hub_error)?,
            &self.implementation.revision.name_of(&self.model),
            self.implementation.open_options(),
        )?;
        let parameters = model.parameters(&accelerator, &LoadOptions::default())?;
        let mut table = MemoryTable {
            parameters: saturating_sum(parameters.all().map(|parameter| numel(&parameter.shape()))),
            device: accelerator.device().kind().to_string(),
            batch_size: self.batch_size,
            max_length: self.max_length,
            processes: self.num_processes,
            optimizer: self.optimizer,
            is_stored_in_16_bits: model.model_size(&LoadOptions::default())?.is_stored_in_16_bits,
            dtypes: Vec::new(),
        };
        for format in FORMATS {
            table.dtypes.push(self.estimate(&model, &accelerator, format)?);
        }
        Ok(if self.json { serde_json::to_string(&table).map_err(std::io::Error::from)? } else { table.to_string() })
    }

    fn estimate(&self, model: &Blueprint, accelerator: &Accelerator, format: Format) -> Result<FormatMemory> {
        let mut options = LoadOptions::default();
        options.frozen = true;
        options.quantization = format.quantization;
        let layers = layer_bytes(model, &options, format.precision)?;
        let inference = self.inference_bytes(&model.model_size(&options)?, accelerator, format.precision);

        options.lora = Some(Lora::new(self.lora_rank));
        let with_lora = model.model_size(&options)?;
        let in_full = model.model_size(&LoadOptions::default())?;
        let per_rank = |processes: usize, level: Sharding| -> Result<PerRank> {
            let training =
                |model_size| self.training_bytes(model_size, accelerator, format.precision, processes, level);
            let full = if format.quantization.is_none() { Some(training(in_full)?) } else { None };
            Ok(PerRank { shard: level.to_string(), lora: training(with_lora)?, full })
        };
        let alone = per_rank(1, Sharding::None)?;
        Ok(FormatMemory {
            dtype: format.name,
            weights: saturating_sum(layers.iter().copied()),
            largest_layer: layers.into_iter().max().unwrap_or(0),
            inference,
            lora: alone.lora,
            full: alone.full,
            per_rank: SHARDING_LEVELS
                .into_iter()
                .map(|level| per_rank(self.num_processes, level))
                .collect::<Result<_>>()?,
        })
    }

    fn inference_bytes(&self, model: &ModelSize, accelerator: &Accelerator, precision: Precision) -> u64 {
        let length = self.max_length as usize;
        let workload = Workload {
            tokens: self.batch_size.saturating_mul(length).min(1 << 40),
            longest: length,
            sequences: self.batch_size,
            ..Workload::default()
        };
        let room = workload.room(model, precision, accelerator.device());
        let kv_cache = room.cache.saturating_mul(model.blocks);
        saturating_sum([process_bytes(accelerator), frozen_bytes(model, precision), room.activations, kv_cache])
    }

    /// What each of `processes` needs.
    fn training_bytes(
        &self,
        model: ModelSize,
        accelerator: &Accelerator,
        precision: Precision,
        processes: usize,
        sharding: Sharding,
    ) -> Result<u64> {
        let length = self.max_length as usize;
        let is_host = accelerator.device().device() == Device::CPU;
        let max_tokens = if is_host { MAX_TOKENS_ON_HOST } else { MAX_TOKENS_ON_ACCELERATOR };
        let tokens_per_rank = self.batch_size.div_ceil(processes).saturating_mul(length) as u64;
        let micro_batch_tokens = tokens_per_rank.min(max_tokens).max(length as u64);

        let sharding = if processes > 1 { sharding } else { Sharding::None };
        let estimate = MemoryEstimate::new(model, &self.optimizer.with_defaults(), accelerator, precision, length)?
            .with_data_parallel(processes, sharding)?;
        let load = Load { tokens: micro_batch_tokens, longest: length as u64, passes: 1 };
        Ok(estimate.total(load).saturating_add(process_bytes(accelerator)))
    }
}

fn numel(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |count, size| count.saturating_mul(*size as u64))
}

/// What the process itself takes of the device's memory.
fn process_bytes(accelerator: &Accelerator) -> u64 {
    if accelerator.device().device() == Device::CPU { PROCESS_BYTES } else { 0 }
}

/// The size of each part of the model that has to be on a device whole.
fn layer_bytes(model: &Blueprint, options: &LoadOptions, precision: Precision) -> Result<Vec<u64>> {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    settings.precision = Some(precision);
    let parameters = model.parameters(&Accelerator::new(settings)?, options)?;
    let mut layers = Vec::new();
    for unit in parameters.units() {
        let sizes = unit.parameters().into_iter().map(|parameter| parameter.bytes());
        if unit.name().is_empty() {
            // The root unit's tables are used one by one.
            layers.extend(sizes);
        } else {
            layers.push(saturating_sum(sizes));
        }
    }
    Ok(layers)
}

impl fmt::Display for MemoryTable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { parameters, device, batch_size, max_length, processes, .. } = self;
        writeln!(
            out,
            "{parameters} parameters, on {device}, with a batch of {batch_size} x {} and {}",
            counted(*max_length as usize, "token"),
            self.optimizer.title()
        )?;
        write_row(out, "", ["Weights", "Largest layer", "Inference", "LoRA", "Full training"].map(String::from))?;
        for &FormatMemory { dtype, weights, largest_layer, inference, lora, full, .. } in &self.dtypes {
            write_row(out, dtype, [Some(weights), Some(largest_layer), Some(inference), Some(lora), full].map(cell))?;
        }

        writeln!(out, "\n\nFor each of {}, by --shard", counted(*processes, "process"))?;
        write_row(out, "", SHARDING_LEVELS.map(|level| level.to_string()))?;
        for row in self.dtypes.iter().filter(|row| row.full.is_some()) {
            write_row(out, &format!("Full, {}", row.dtype), row.per_rank.iter().map(|rank| cell(rank.full)))?;
        }
        for row in &self.dtypes {
            write_row(out, &format!("LoRA, {}", row.dtype), row.per_rank.iter().map(|rank| format_bytes(rank.lora)))?;
        }
        if self.is_stored_in_16_bits {
            out.write_str(
                "\n\nThe files are in 16 bits, and frozen weights stay so. That makes inference and LoRA smaller in \
                 fp32 too.",
            )?;
        }
        Ok(())
    }
}

fn write_row(out: &mut fmt::Formatter<'_>, name: &str, cells: impl IntoIterator<Item = String>) -> fmt::Result {
    write!(out, "\n{name:<16}")?;
    for cell in cells {
        write!(out, "{cell:>15}")?;
    }
    Ok(())
}

fn cell(bytes: Option<u64>) -> String {
    match bytes {
        Some(bytes) => format_bytes(bytes),
        None => "-".to_owned(),
    }
}
