//! A model before its weights are read.

use std::path::Path;
use std::rc::Rc;

use hasten::dispatch::DeviceMap;
use hasten::{Quantization, Result, refuse};
use hasten_hub::{ChatTemplate, Hub, ModelFiles, TemplateSources, Tokenizer};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::architectures::{self, Architecture, Outline};
use crate::fields::Fields;
use crate::lora::peft;
use crate::saved::CONFIG_FILE;
use crate::weights::Weights;
use crate::{Footprint, Labels, Lora, Usage, hub_error};

/// How to load a model for training.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Replaces every dropout rate, the adapter's too. It is not saved with the model.
    pub dropout: Option<f64>,
    /// Freezes the model and trains an adapter. For a saved adapter, only its dropout may differ from the saved shape.
    pub lora: Option<Lora>,
    /// A classifier's outputs. Other ones than [`Pretrained::labels`] get a new head.
    pub labels: Option<Labels>,
    /// Trains nothing of the full model, whose matrices are then kept in their files' type or that of the products.
    pub frozen: bool,
    /// Rounds the weights of the blocks' linear layers, which must be frozen. An adapter starts with its own.
    pub quantization: Option<Quantization>,
    /// Where the frozen weights go, as [`Pretrained::place`] has planned it.
    pub places: Option<DeviceMap>,
}

/// A model or a LoRA adapter, with its config and tokenizer. Opening one reads no weights and does not load PyTorch.
pub struct Pretrained {
    pub(crate) base: ModelFiles,
    pub(crate) adapter: Adapter,
    pub(crate) config: Fields,
    pub(crate) architecture: Rc<dyn Architecture>,
    pub(crate) outline: Rc<Outline>,
    pub(crate) tokenizer: Rc<Tokenizer>,
    pub(crate) usage: Usage,
}

impl Pretrained {
    /// Opens a Hub id or a folder. An adapter also opens the model that it was trained on.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        let (base, adapter, config) = locate(hub, name)?;
        let architecture = architectures::from_config(&config)?;
        let tokenizer_files = match &adapter {
            Some((files, _)) if has_tokenizer(files)? => files,
            _ => &base,
        };
        let model_type = config.get("model_type").and_then(Value::as_str);
        let tokenizer = Rc::new(Tokenizer::load_for(tokenizer_files, model_type).map_err(hub_error)?);
        let outline = Rc::new(architecture.outline());
        let mut usage = Usage::read(adapter.as_ref().map_or(&base, |(files, _)| files))?;
        // A full model's config speaks for its head, whoever last trained it.
        usage.labels = usage
            .labels
            .filter(|_| adapter.is_some())
            .or(Labels::of_config(&config)?)
            .filter(|_| !outline.label_layers.is_empty());
        if adapter.is_none() {
            usage.quantization = None;
        }
        let adapter = adapter.map(|(files, lora)| (files, lora.without_absent_targets(&outline)));
        Ok(Self { base, adapter, config, architecture, outline, tokenizer, usage })
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Its chat template, if it has one and is a causal model.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        if self.is_encoder_decoder() || self.is_classifier() { None } else { self.tokenizer.chat_template() }
    }

    /// Replaces its chat template, also in what is saved. Messages say that the template came from `origin`.
    pub fn set_chat_template(&mut self, origin: &Path, sources: TemplateSources) -> Result<()> {
        let Some(tokenizer) = Rc::get_mut(&mut self.tokenizer) else {
            refuse!("the chat template must be set before the weights are loaded");
        };
        tokenizer.set_chat_template(origin, sources).map_err(hub_error)
    }

    /// The token that ends a text: the tokenizer's, or else the config's.
    pub fn end_token(&self) -> Option<u32> {
        let in_config = || u32::try_from(self.config.get("eos_token_id")?.as_u64()?).ok();
        self.tokenizer.end_token().or_else(in_config)
    }

    /// Whether it encodes the source apart from the target.
    pub fn is_encoder_decoder(&self) -> bool {
        self.outline.is_encoder_decoder
    }

    /// Whether it gives a label to a text, and predicts no tokens.
    pub fn is_classifier(&self) -> bool {
        !self.outline.label_layers.is_empty()
    }

    /// What the outputs of its head stand for, if it was saved as a classifier.
    pub fn labels(&self) -> Option<&Labels> {
        self.usage.labels.as_ref()
    }

    /// How it was given its texts, if hasten trained it.
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// What its config asks for in training and hasten leaves out, if anything.
    pub fn notice(&self) -> Option<&str> {
        self.outline.notice
    }

    /// The Hub id or the folder of the full model.
    pub fn base_name(&self) -> &str {
        self.base.name()
    }

    /// The number of token ids that it has a row for.
    pub fn vocabulary(&self) -> usize {
        self.outline.vocabulary
    }

    /// The longest text that it was made for, in tokens, if its config or tokenizer says.
    pub fn max_length(&self) -> Option<usize> {
        self.outline.positions.or_else(|| self.tokenizer.max_length())
    }

    /// The longest text that hasten can run it on, in tokens. Most models have no such limit.
    pub fn length_limit(&self) -> Option<usize> {
        self.outline.length_limit
    }

    /// The folder of the full model's weights, unless they are on the Hub.
    pub fn base_folder(&self) -> Option<&Path> {
        self.base.folder()
    }

    /// The saved adapter's shape, if this is one.
    pub fn adapter(&self) -> Option<&Lora> {
        self.adapter.as_ref().map(|(_, lora)| lora)
    }

    /// The adapter that these options train, once it is known to fit the model.
    pub(crate) fn lora<'a>(&'a self, options: &'a LoadOptions) -> Result<Option<&'a Lora>> {
        if let Some((saved, asked)) = self.adapter().zip(options.lora.as_ref()) {
            let same_layers = saved
                .adapted(&self.outline)
                .map(|shape| &shape.path)
                .eq(asked.adapted(&self.outline).map(|shape| &shape.path));
            let is_same_shape = saved.rank == asked.rank
                && saved.alpha.to_bits() == asked.alpha.to_bits()
                && saved.rank_stabilised == asked.rank_stabilised;
            if !same_layers || !is_same_shape || !asked.trained_tokens.starts_with(&saved.trained_tokens) {
                refuse!(
                    "the model is an adapter of rank {} and alpha {} on {}, and continuing it cannot change those. \
                     Leave out the LoRA options, or start a new adapter from {}.",
                    saved.rank,
                    saved.alpha,
                    if saved.targets.is_empty() { "every linear layer".to_owned() } else { saved.targets.join(", ") },
                    self.base.name()
                );
            }
        }
        let lora = options.lora.as_ref().or(self.adapter());
        lora.map(|lora| lora.check(&self.outline).map(|()| lora)).transpose()
    }

    /// Has an adapter run on the plain weights, though it was trained on quantised ones.
    pub fn forget_quantization(&mut self) {
        self.usage.quantization = None;
    }

    /// What was asked for, or else what the adapter was trained with.
    pub fn quantization(&self, options: &LoadOptions) -> Option<Quantization> {
        options.quantization.or(self.usage.quantization)
    }

    /// Checks the options against the model, and sizes it from its config.
    pub fn footprint(&self, options: &LoadOptions) -> Result<Footprint> {
        let lora = self.lora(options)?;
        if options.quantization.is_some() && lora.is_none() && !options.frozen {
            refuse!(remedy: hasten::Remedy::TrainAdapter, "quantised weights cannot be trained.");
        }
        let options = LoadOptions { quantization: self.quantization(options), ..options.clone() };
        Ok(Footprint::of(&self.outline, &self.config, lora, &options))
    }

    /// Refuses a number of processes that tensor parallelism cannot split this model among.
    pub fn check_tensor_parallel(&self, parts: usize) -> Result<()> {
        self.outline.splitting.check(parts)
    }

    /// A digest of the full model's config and weights, which it downloads if need be. Checkpoints store it, so the
    /// rule must never change.
    pub fn fingerprint(&self) -> Result<String> {
        let mut config = Value::Object(self.config.map.clone());
        config.sort_all_objects();
        let mut digest = Sha256::new_with_prefix(config.to_string());
        let (weights, _) = Weights::of_model(&self.base, &self.outline)?;
        for name in weights.names() {
            digest.update(format!("\n{name} {:08x}", weights.checksum(name)?));
        }
        Ok(format!("{:x}", digest.finalize())[..16].to_owned())
    }
}

type Adapter = Option<(ModelFiles, Lora)>;

/// The full model's files, any adapter on it, and its config.
pub(crate) fn locate(hub: &Hub, name: &str) -> Result<(ModelFiles, Adapter, Fields)> {
    let named = hub.open(name).map_err(hub_error)?;
    let (base, adapter) = match read_json(&named, peft::CONFIG_FILE)? {
        Some(config) => {
            let (base_name, lora) = peft::read_config(&config)?;
            let base = hub.open(&base_name).map_err(|error| match hub_error(error) {
                hasten::Error::Refused(cause) => config.error(format_args!("base_model_name_or_path: {cause}")),
                other => other,
            })?;
            (base, Some((named, lora)))
        }
        None => (named, None),
    };
    base.require(CONFIG_FILE).map_err(hub_error)?;
    let Some(config) = read_json(&base, CONFIG_FILE)? else { refuse!("{} has no {CONFIG_FILE}", base.name()) };
    Ok((base, adapter, config))
}

fn has_tokenizer(files: &ModelFiles) -> Result<bool> {
    let definitions = Tokenizer::FILES
        .iter()
        .filter(|name| **name == "tokenizer.json" || name.starts_with("vocab.") || name.contains(".model"));
    definitions.into_iter().try_fold(false, |found, name| Ok(found || files.contains(name).map_err(hub_error)?))
}

pub(crate) fn read_json(files: &ModelFiles, file: &str) -> Result<Option<Fields>> {
    Ok(files.json(file).map_err(hub_error)?.map(|map| Fields::new(format!("{file} of {}", files.name()), map)))
}
