//! Translates a config of torchtune, Axolotl or LLaMA-Factory into the options of `hasten finetune`.
//!
//! Each tool has a module that goes through its keys, with that tool's defaults for the absent ones. A key that no line
//! there claims is refused, so nothing is dropped by oversight. This crate opens no file itself.

mod axolotl;
mod axolotl_data;
mod interpolation;
mod keys;
mod llama_factory;
mod llama_factory_data;
mod llama_factory_v1;
mod overrides;
mod parallel;
mod qat;
mod source;
mod torchtune;
mod torchtune_data;
mod trainer;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use crate::keys::Keys;
pub use crate::source::source_from_mapping;

/// Pairs of hasten's options that say one thing in two ways, so that a run takes only one of each pair.
pub const ALTERNATIVES: [[&str; 2]; 3] =
    [["warmup_steps", "warmup_ratio"], ["eval_every", "evals_per_epoch"], ["save_every", "saves_per_epoch"]];

/// A tool whose configs can be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    /// The configs of `tune run`.
    Torchtune,
    /// The configs of `axolotl train`.
    Axolotl,
    /// The configs of `llamafactory-cli train`.
    LlamaFactory,
    /// Those of its second trainer, which has other keys and defaults.
    LlamaFactoryV1,
}

/// What a translation depends on, besides the config.
pub struct Context<'a> {
    /// hasten's options that the user gave. They replace the keys that would have set them.
    pub options: &'a BTreeMap<String, Vec<String>>,
    /// The size of the job.
    pub processes: usize,
    /// Reads a JSON file that the config names. It gives `None` if there is no such file.
    pub read_json: &'a dyn Fn(&Path) -> Result<Option<Value>, String>,
}

/// One of hasten's options, and where it came from.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The tool's key.
    pub key: String,
    /// hasten's key.
    pub option: &'static str,
    /// As they would be typed after the flag.
    pub values: Vec<String>,
}

/// What a config comes to.
#[derive(Clone, Debug, Default)]
pub struct Translation {
    /// None is an option that the user gave.
    pub settings: Vec<Setting>,
    /// What each key became.
    pub lines: Vec<String>,
    /// Where the run differs from the tool's, as in speed or in a prompt's format.
    pub notices: Vec<String>,
    /// The keys that cannot be translated. The config must be refused if there are any.
    pub problems: Vec<String>,
}

impl Tool {
    /// The tool that a config was written for, or `None` for one of hasten's own.
    pub fn detect(config: &Map<String, Value>) -> Option<Self> {
        let has_any = |keys: &[&str]| keys.iter().any(|key| config.contains_key(*key));
        // One key by itself is more likely a slip than a whole config of that tool's.
        let has_two = |keys: &str| keys.split(' ').filter(|key| config.contains_key(*key)).count() >= 2;
        // None of the tools has these keys, so a stray key beside them is a mistake in a config of hasten's.
        if has_any(&["data", "output"]) {
            None
        } else if config.values().any(|value| value.get("_component_").is_some()) {
            Some(Self::Torchtune)
        } else if has_any(&["model"]) {
            has_any(&["train_dataset"]).then_some(Self::LlamaFactoryV1)
        } else if has_two("base_model datasets sequence_len num_epochs adapter") {
            Some(Self::Axolotl)
        } else if has_two("model_name_or_path dataset stage finetuning_type cutoff_len template") {
            Some(Self::LlamaFactory)
        } else {
            None
        }
    }

    /// Whether the override `key=value` has this tool's meaning, though hasten has an option of that name too.
    pub fn claims_override(self, key: &str, value: &str) -> bool {
        match self {
            Self::Torchtune => torchtune::claims_override(key, value),
            Self::Axolotl => axolotl::claims_override(key, value),
            Self::LlamaFactory => llama_factory::claims_override(key, value),
            Self::LlamaFactoryV1 => matches!(key, "micro_batch_size" | "max_steps"),
        }
    }

    /// Translates `config` with the tool's own `overrides` on top: `key=value` with a dotted key, or `~key`.
    pub fn translate(self, config: Map<String, Value>, overrides: &[String], context: &Context) -> Translation {
        let mut keys = match self.read_keys(Value::Object(config), overrides, context) {
            Ok(keys) => keys,
            Err(problem) => return Translation { problems: vec![problem], ..Translation::default() },
        };
        match self {
            Self::Torchtune => torchtune::translate(&mut keys),
            Self::Axolotl => axolotl::translate(&mut keys),
            Self::LlamaFactory => llama_factory::translate(&mut keys),
            Self::LlamaFactoryV1 => llama_factory_v1::translate(&mut keys),
        }
        keys.finish()
    }

    fn read_keys<'a>(self, mut config: Value, overrides: &[String], context: &'a Context) -> Result<Keys<'a>, String> {
        for assignment in overrides {
            overrides::apply(&mut config, assignment)?;
        }
        let (config, variables) =
            if self == Self::Torchtune { interpolation::resolve(&config)? } else { (config, BTreeSet::new()) };
        let mut keys = Keys::new(self, &config, context)?;
        keys.variables = variables;
        keys.typed = overrides.iter().filter_map(|assignment| overrides::assigned_key(assignment)).collect();
        Ok(keys)
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Torchtune => "torchtune",
            Self::Axolotl => "Axolotl",
            Self::LlamaFactory | Self::LlamaFactoryV1 => "LLaMA-Factory",
        })
    }
}
