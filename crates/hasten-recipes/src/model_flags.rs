//! The flags of the commands that run a model and do not train it.

use std::str::FromStr;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use hasten::dispatch::{Place, Plan};
use hasten::internal::{Install, format_bytes};
use hasten::{Accelerator, DeviceHandle, DeviceKind, Error, Precision, Remedy, Result, Settings, refuse};
use hasten_models::{Generation, LoadOptions, Model, Pretrained, hub_error};
use serde_json::{Map, Value, json};

use crate::classification::check_threshold;
use crate::data::flags::DataFlags;
use crate::data::{Data, Reading};
use crate::device_flags::{DeviceFlags, OrAuto, or_auto};
use crate::finetune::announce::{self, say};
use crate::finetune::flags::whole;
use crate::finetune::memory::frozen_bytes;
use crate::implementation_flags::ImplementationFlags;
use crate::placing::{PlaceFlags, Workload};

const DEFAULT_MAX_NEW_TOKENS: usize = 128;
/// One stray answer of a megabyte must not let every output run that long.
const LONGEST_ANSWER: usize = 2048;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ModelFlags {
    /// A Hub id or a folder, of a model or an adapter
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    model: String,
    #[command(flatten)]
    implementation: ImplementationFlags,
    /// Print the result as one JSON object
    #[arg(long, action = ArgAction::Set)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) search: SearchFlags,
    #[command(flatten)]
    pub(crate) data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// auto, fp32, bf16, pure-bf16, fp16 or fp8 [default: auto]
    #[arg(long, value_parser = |text: &str| or_auto(text, Precision::from_str), help_heading = "Device")]
    precision: Option<OrAuto<Precision>>,
    #[command(flatten)]
    pub(crate) places: PlaceFlags,
}

/// What matters to an output that is not sampled.
#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct SearchFlags {
    /// The most tokens to generate for a text [default: 128; for scores, twice the longest answer if that is more; for GRPO 256]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Generating")]
    pub(crate) max_new_tokens: Option<usize>,
    /// The fewest [default: the model's]
    #[arg(long, value_name = "N", value_parser = whole::<0>, help_heading = "Generating")]
    pub(crate) min_new_tokens: Option<usize>,
    /// Search with this many beams [default: the model's]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Generating")]
    pub(crate) num_beams: Option<usize>,
}

impl SearchFlags {
    /// These flags over the model's generation config. `None` for a classifier.
    pub(crate) fn generation(&self, model: &Pretrained, reading: &Reading) -> Result<Option<Generation>> {
        self.with_limit(model, reading, self.max_new_tokens.unwrap_or(DEFAULT_MAX_NEW_TOKENS))
    }

    pub(crate) fn with_limit(
        &self,
        model: &Pretrained,
        reading: &Reading,
        max_new_tokens: usize,
    ) -> Result<Option<Generation>> {
        if !reading.records.is_answered_in_text() {
            return Ok(None);
        }
        let mut options = model.generation()?;
        options.max_new_tokens = max_new_tokens;
        options.min_new_tokens = self.min_new_tokens.or(options.min_new_tokens.map(|least| least.min(max_new_tokens)));
        options.num_beams = self.num_beams.unwrap_or(options.num_beams);
        if let Some(code) = &reading.usage.target_lang {
            options.first_token = Some(model.tokenizer().language_token(code).map_err(hub_error)?);
        }
        if !options.ignored.is_empty() {
            say(format_args!(
                "Warning: hasten does not apply {} of the model's generation config",
                options.ignored.join(" or ")
            ));
        }
        options.check()?;
        Ok(Some(options))
    }

    /// How to generate for the scores on `data`, which must depend neither on chance nor on outputs that were cut short.
    pub(crate) fn for_scores(&self, model: &Pretrained, reading: &Reading, data: &Data) -> Result<Option<Generation>> {
        let mut longest = 0;
        for (_, answer) in data.survey.texts.iter().filter(|(_, answer)| 2 * answer.len() > DEFAULT_MAX_NEW_TOKENS) {
            longest = longest.max(model.tokenizer().tokens(answer, LONGEST_ANSWER).map_err(hub_error)?.len());
        }
        let enough = (2 * longest).min(model.length_limit().unwrap_or(usize::MAX)).max(DEFAULT_MAX_NEW_TOKENS);
        let mut options = self.with_limit(model, reading, self.max_new_tokens.unwrap_or(enough))?;
        if let Some(options) = &mut options {
            options.temperature = 0.0;
        }
        Ok(options)
    }
}

/// A frozen model on its devices.
pub(crate) struct LoadedModel {
    pub(crate) model: Model,
    /// Where each part lies, if a device map was asked for.
    pub(crate) placement: Option<Plan>,
}

impl ModelFlags {
    pub(crate) fn settings(&self) -> Result<Settings> {
        let mut settings = self.device.settings()?;
        if let Some(OrAuto(precision)) = self.precision {
            settings.precision = precision;
        }
        Ok(settings)
    }

    /// The accelerator has not met the other processes.
    pub(crate) fn open(&self) -> Result<(Accelerator, Pretrained)> {
        let settings = self.settings()?;
        let accelerator = Accelerator::plan(settings.open_device(Install::IfThereIsNone)?, settings)?;
        announce::device(accelerator.device());
        announce::precision(&accelerator);
        let mut pretrained = self.data.open_model(&self.model, &self.implementation)?;
        check_threshold(self.data.labels.threshold, pretrained.labels())?;
        self.places.settle_quantization(&mut pretrained);
        Ok((accelerator, pretrained))
    }

    /// Loads the model frozen, with room for this work.
    pub(crate) fn load(
        &self,
        pretrained: &Pretrained,
        accelerator: &Accelerator,
        work: Workload,
    ) -> Result<LoadedModel> {
        let device = accelerator.device();
        let mut options = self.load_options(pretrained);
        announce::stored_quantization(pretrained, &options);
        let model_size = pretrained.model_size(&options)?;
        let placement = if let Some(budgets) = self.places.budgets(accelerator)? {
            let room = work.room(&model_size, accelerator.precision(), device);
            let placement = pretrained.place(accelerator, &options, &budgets, room, &self.places.strategy())?;
            announce::device_map(&placement, &options);
            options.places = Some(placement.map.clone());
            Some(placement)
        } else {
            check_weights_fit(frozen_bytes(&model_size, accelerator.precision()), device)?;
            None
        };
        device.select()?;
        let model = pretrained.load(accelerator, &options).map_err(suggest_offload)?;
        Ok(LoadedModel { model, placement })
    }

    pub(crate) fn load_options(&self, model: &Pretrained) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.frozen = true;
        options.quantization = self.places.quantization(model);
        options
    }
}

fn check_weights_fit(weights: u64, device: &DeviceHandle) -> Result<()> {
    if let Some(memory) = device.capabilities().memory
        && weights > memory
    {
        refuse!(
            remedy: Remedy::OffloadWeights,
            "the weights need {}, and the device has {}.",
            format_bytes(weights),
            format_bytes(memory)
        );
    }
    Ok(())
}

pub(crate) fn suggest_offload(error: Error) -> Error {
    error.if_out_of_memory_suggest(Remedy::OffloadWeights)
}

/// Adds the device map to a command's JSON, and the most that each of its devices has held.
pub(crate) fn add_placement(result: &mut Value, placement: &Plan, accelerator: &Accelerator) -> Result<()> {
    let mut device_map = Map::new();
    for (name, place) in &placement.map.0 {
        let place = match place {
            Place::Device(number) => json!(number),
            other => json!(other.to_string()),
        };
        device_map.insert(name.clone(), place);
    }

    let mut peak_memory = Map::new();
    for (number, device) in accelerator.device().all()?.into_iter().enumerate() {
        if placement.loads.contains_key(&Place::Device(number)) {
            peak_memory.insert(number.to_string(), json!(device.memory_stats()?.map(|stats| stats.peak_allocated)));
        }
    }
    let host = DeviceHandle::choose(Some(DeviceKind::Cpu))?;
    peak_memory.insert(Place::Cpu.to_string(), json!(host.peak_memory()?));

    result["device_map"] = device_map.into();
    result["peak_memory"] = peak_memory.into();
    Ok(())
}
