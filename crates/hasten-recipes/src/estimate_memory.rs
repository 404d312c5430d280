//! `hasten estimate-memory`: what a model needs, from its config alone.

use std::fmt;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use hasten::internal::{Install, format_bytes};
use hasten::{
    Accelerator, AdamW, Device, DeviceKind, Parameter, Precision, Quantization, Result, Settings, Sharding, Unit,
};
use hasten_models::{Blueprint, Hub, LoadOptions, Lora, hub_error};
use serde::Serialize;

use crate::DeviceFlags;
use crate::finetune::flags::whole;
use crate::finetune::memory::{Estimate, MOST_TOKENS, frozen_bytes};
use crate::placing::Workload;

/// Roughly a process with PyTorch, its libraries' buffers and a tokenizer.
const PROCESS_BYTES: u64 = 200_000_000;
const KINDS: [(&str, Precision, Option<Quantization>); 5] = [
    ("fp32", Precision::Fp32, None),
    ("bf16", Precision::Bf16, None),
    ("pure-bf16", Precision::PureBf16, None),
    ("int8", Precision::Bf16, Some(Quantization::Int8)),
    ("nf4", Precision::Bf16, Some(Quantization::Nf4)),
];
const LEVELS: [Sharding; 4] = [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Full];

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct EstimateMemory {
    /// A Hub id or a folder. Only its config is read
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,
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
struct Report {
    parameters: u64,
    device: String,
    batch_size: usize,
    max_length: u32,
    processes: usize,
    #[serde(skip)]
    is_stored_in_halves: bool,
    dtypes: Vec<Needs>,
}

/// In bytes. Quantised weights cannot be trained in full.
#[derive(Serialize)]
struct Needs {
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
        let model = Blueprint::open(&Hub::from_env().map_err(hub_error)?, &self.model)?;
        let elements =
            |each: Parameter| each.shape().iter().fold(1, |count: u64, size| count.saturating_mul(*size as u64));
        let report = Report {
            parameters: model
                .parameters(&accelerator, &LoadOptions::default())?
                .all()
                .map(elements)
                .fold(0, u64::saturating_add),
            device: accelerator.device().kind().to_string(),
            batch_size: self.batch_size,
            max_length: self.max_length,
            processes: self.num_processes,
            is_stored_in_halves: model.footprint(&LoadOptions::default())?.is_stored_in_halves,
            dtypes: KINDS.into_iter().map(|kind| self.needs(&model, &accelerator, kind)).collect::<Result<_>>()?,
        };
        Ok(if self.json { serde_json::to_string(&report).map_err(std::io::Error::from)? } else { report.to_string() })
    }

    fn needs(
        &self,
        model: &Blueprint,
        accelerator: &Accelerator,
        (dtype, precision, quantization): (&'static str, Precision, Option<Quantization>),
    ) -> Result<Needs> {
        let (mut frozen, mut host) = (LoadOptions::default(), Settings::default());
        (frozen.frozen, frozen.quantization) = (true, quantization);
        (host.device, host.precision) = (Some(DeviceKind::Cpu), Some(precision));
        let parameters = model.parameters(&Accelerator::new(host)?, &frozen)?;
        // The root unit's tables are used one by one.
        let layers = |unit: &Unit| {
            let sizes = unit.parameters().into_iter().map(|each| each.bytes());
            if unit.name().is_empty() { sizes.collect() } else { vec![sizes.fold(0, u64::saturating_add)] }
        };
        let layers: Vec<u64> = parameters.units().iter().flat_map(layers).collect();

        let (device, length) = (accelerator.device().device(), self.max_length as usize);
        let process = if device == Device::CPU { PROCESS_BYTES } else { 0 };
        let footprint = model.footprint(&frozen)?;
        let work = Workload {
            tokens: self.batch_size.saturating_mul(length).min(1 << 40),
            longest: length,
            texts: self.batch_size,
            ..Workload::default()
        };
        let room = work.room(&footprint, precision, accelerator.device());
        let inference =
            [frozen_bytes(&footprint, precision), room.activations, room.cache.saturating_mul(footprint.blocks)];

        let mut adapted = frozen;
        adapted.lora = Some(Lora::new(self.lora_rank));
        let (lora, full) = (model.footprint(&adapted)?, model.footprint(&LoadOptions::default())?);
        let training = |footprint, processes: usize, sharding| {
            let tokens = (self.batch_size.div_ceil(processes).saturating_mul(length) as u64)
                .min(MOST_TOKENS[usize::from(device != Device::CPU)]);
            let estimate = Estimate::new(footprint, &AdamW::new(0.0).into(), accelerator, precision, length)?
                .supposing(processes as u64, sharding);
            Ok::<_, hasten::Error>(estimate.total(tokens.max(length as u64), length as u64).saturating_add(process))
        };
        let per_rank = |processes: usize, level: Sharding| {
            let sharding = if processes > 1 { level } else { Sharding::None };
            let full = quantization.is_none().then(|| training(full, processes, sharding)).transpose()?;
            Ok::<_, hasten::Error>(PerRank {
                shard: level.to_string(),
                lora: training(lora, processes, sharding)?,
                full,
            })
        };
        let alone = per_rank(1, Sharding::None)?;
        Ok(Needs {
            dtype,
            weights: layers.iter().copied().fold(0, u64::saturating_add),
            largest_layer: layers.into_iter().max().unwrap_or(0),
            inference: inference.into_iter().fold(process, u64::saturating_add),
            lora: alone.lora,
            full: alone.full,
            per_rank: LEVELS.into_iter().map(|level| per_rank(self.num_processes, level)).collect::<Result<_>>()?,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { parameters, device, batch_size, max_length, processes, .. } = self;
        let row = |out: &mut fmt::Formatter<'_>, name: &str, cells: &mut dyn Iterator<Item = String>| {
            write!(out, "\n{name:<16}")
                .and_then(|()| write!(out, "{}", cells.map(|cell| format!("{cell:>15}")).collect::<Vec<_>>().concat()))
        };
        let size = |bytes: Option<u64>| bytes.map_or_else(|| "-".to_owned(), format_bytes);
        writeln!(
            out,
            "{parameters} parameters, on {device}, with a batch of {batch_size} x {max_length} tokens and AdamW"
        )?;
        row(
            out,
            "",
            &mut ["Weights", "Largest layer", "Inference", "LoRA", "Full training"].map(String::from).into_iter(),
        )?;
        for Needs { dtype, weights, largest_layer, inference, lora, full, .. } in &self.dtypes {
            row(
                out,
                dtype,
                &mut [weights, largest_layer, inference, lora]
                    .map(|bytes| Some(*bytes))
                    .into_iter()
                    .chain([*full])
                    .map(size),
            )?;
        }
        writeln!(out, "\n\nFor each of {processes} processes, by --shard")?;
        row(out, "", &mut LEVELS.iter().map(ToString::to_string))?;
        for needs in self.dtypes.iter().filter(|needs| needs.full.is_some()) {
            row(out, &format!("Full, {}", needs.dtype), &mut needs.per_rank.iter().map(|rank| size(rank.full)))?;
        }
        for needs in &self.dtypes {
            row(out, &format!("LoRA, {}", needs.dtype), &mut needs.per_rank.iter().map(|rank| size(Some(rank.lora))))?;
        }
        let note = "\n\nThe files are in 16 bits, and frozen weights stay so. That makes inference and LoRA smaller in fp32 too.";
        out.write_str(if self.is_stored_in_halves { note } else { "" })
    }
}
