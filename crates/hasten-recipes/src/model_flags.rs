//! The flags of the commands that run a model and do not train it.

use std::str::FromStr;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use hasten::internal::Install;
use hasten::{Accelerator, DeviceHandle, Precision, Result, Settings};
use hasten_models::{Generation, Hub, LoadOptions, Model, Pretrained, hub_error};

use crate::data::Reading;
use crate::data::flags::DataFlags;
use crate::device_flags::{DeviceFlags, OrAuto, or_auto};
use crate::finetune::announce::{self, say};
use crate::finetune::flags::whole;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ModelFlags {
    /// A Hub id or a folder, of a model or an adapter
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    model: String,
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
}

/// What matters to an output that is not sampled.
#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct SearchFlags {
    /// The most tokens to generate for a text
    #[arg(long, value_name = "N", default_value = "128", value_parser = whole::<1>, help_heading = "Generating")]
    max_new_tokens: usize,
    /// The fewest [default: the model's]
    #[arg(long, value_name = "N", value_parser = whole::<0>, help_heading = "Generating")]
    min_new_tokens: Option<usize>,
    /// Search with this many beams [default: the model's]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Generating")]
    pub(crate) num_beams: Option<usize>,
}

impl SearchFlags {
    /// These over the model's generation config, unless it is a classifier.
    pub(crate) fn generation(&self, model: &Pretrained, reading: &Reading) -> Result<Option<Generation>> {
        if model.is_classifier() {
            return Ok(None);
        }
        let mut options = model.generation()?;
        options.max_new_tokens = self.max_new_tokens;
        options.min_new_tokens =
            self.min_new_tokens.or(options.min_new_tokens.map(|least| least.min(self.max_new_tokens)));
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
        options.check().map(|()| Some(options))
    }

    /// For scores, which must not depend on chance.
    pub(crate) fn without_sampling(&self, model: &Pretrained, reading: &Reading) -> Result<Option<Generation>> {
        let mut options = self.generation(model, reading)?;
        if let Some(options) = &mut options {
            options.temperature = 0.0;
        }
        Ok(options)
    }
}

impl ModelFlags {
    pub(crate) fn settings(&self) -> Result<Settings> {
        let mut settings = self.device.settings()?;
        settings.precision = self.precision.map_or(settings.precision, |asked| asked.0);
        Ok(settings)
    }

    /// The accelerator has not met the other processes.
    pub(crate) fn open(&self) -> Result<(Accelerator, Pretrained)> {
        let settings = self.settings()?;
        let accelerator = Accelerator::plan(DeviceHandle::open(&settings, Install::IfThereIsNone)?, settings)?;
        announce::device(accelerator.device());
        announce::precision(&accelerator);
        Ok((accelerator, Pretrained::open(&Hub::from_env().map_err(hub_error)?, &self.model)?))
    }
}

pub(crate) fn load_frozen(pretrained: &Pretrained, accelerator: &Accelerator) -> Result<Model> {
    let mut options = LoadOptions::default();
    options.frozen = true;
    accelerator.device().select()?;
    pretrained.load(accelerator, &options)
}
