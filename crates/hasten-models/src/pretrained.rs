//! A model before its weights are read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use hasten::dispatch::DeviceMap;
use hasten::{Degrees, Error, Quantization, Remedy, Result, bug, refuse};
use hasten_hub::{ChatTemplate, Hub, ModelFiles, TemplateSources, Tokenizer};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::architectures::{Architecture, ModelSpec};
use crate::implementation;
use crate::json_config::JsonConfig;
use crate::lora::peft;
use crate::quantized::StoredQuantization;
use crate::saved::CONFIG_FILE;
use crate::transformers::{TransformersArchitecture, converted_tokenizer};
use crate::vocabulary::Vocabulary;
use crate::weights::Weights;
use crate::{Implementation, Labels, Lora, ModelSize, OpenOptions, Qat, Task, Usage, hub_error};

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
    /// Trains nothing of the full model, whose matrices are then kept in their files' type or that of the matmuls.
    pub frozen: bool,
    /// Rounds the weights of the blocks' linear layers, which must be frozen. An adapter starts with its own.
    pub quantization: Option<Quantization>,
    /// Where the frozen weights go, as [`Pretrained::place`] has planned it.
    pub places: Option<DeviceMap>,
    /// Has the linear layers compute with rounded weights and inputs.
    pub qat: Option<Qat>,
    /// Freezes the full model but for these parameters, as [`Pretrained::parameters_named`] gives them.
    pub unfrozen: Option<BTreeSet<String>>,
}

/// A model or a LoRA adapter, with its config and tokenizer. Opening one reads no weights.
pub struct Pretrained {
    pub(crate) base: ModelFiles,
    pub(crate) adapter: Option<SavedAdapter>,
    /// The full model's config, with the size of any resized vocabulary.
    pub(crate) config: JsonConfig,
    /// The same as its file has it.
    stored_config: JsonConfig,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) architecture: Rc<dyn Architecture>,
    implementation: Implementation,
    pub(crate) spec: Rc<ModelSpec>,
    pub(crate) tokenizer: Rc<Tokenizer>,
    pub(crate) usage: Usage,
    stored_quantization: Option<StoredQuantization>,
    /// Whether frozen weights that are stored in NF4 are kept as floats all the same.
    dequantizes: bool,
}

impl Pretrained {
    /// Opens a Hub id or a folder. An adapter also opens the model that it was trained on.
    ///
    /// It must be one of hasten's own architectures, and PyTorch is not loaded.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        Self::open_with(hub, name, OpenOptions::NATIVE)
    }

    /// As [`Self::open`], for any model that the options allow. One that transformers runs starts Python and PyTorch.
    pub fn open_with(hub: &Hub, name: &str, options: OpenOptions) -> Result<Self> {
        let ModelLocation { base, mut adapter, config, stored_quantization } = ModelLocation::find(hub, name)?;
        let (architecture, implementation) = implementation::choose(&base, &config, options)?;
        let tokenizer_files = match &adapter {
            Some(adapter) if has_tokenizer(&adapter.files)? => &adapter.files,
            _ => &base,
        };
        let model_type = config.get("model_type").and_then(Value::as_str);
        let spec = Rc::new(ModelSpec::of(&*architecture)?);
        let tokenizer = Rc::new(match &spec.transformers {
            Some(architecture) => architecture.tokenizer(hub, tokenizer_files, model_type)?,
            None => native_tokenizer(hub, tokenizer_files, model_type, options)?,
        });

        let mut usage = if let Some(adapter) = &mut adapter {
            peft::read_modules(&adapter.peft_config, &mut adapter.config, &spec)?;
            Usage::read(&adapter.files)?
        } else {
            // A full model's config speaks for its head, whoever last trained it.
            Usage { labels: None, quantization: None, ..Usage::read(&base)? }
        };
        let config_labels = Labels::of_config(&config)?;
        usage.labels = if spec.classifier_layers.is_empty() { None } else { usage.labels.or(config_labels) };
        let mut model = Self {
            base,
            adapter,
            stored_config: config.clone(),
            config,
            vocabulary: Vocabulary::of(&spec),
            architecture,
            implementation,
            spec,
            tokenizer,
            usage,
            stored_quantization,
            dequantizes: false,
        };
        model.resize_for_adapter()?;
        Ok(model)
    }

    /// Who runs the model, and why.
    pub fn implementation(&self) -> &Implementation {
        &self.implementation
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// All that the model has which decides the tokens of a text, as a text that changes whenever they could.
    pub fn tokenization_identity(&self) -> String {
        let templates = self.chat_template().map(ChatTemplate::sources);
        let kind = self.task();
        format!(
            "{:?}",
            (self.tokenizer.fingerprint(), templates, &self.config.map, kind, self.end_token(), self.vocab_size())
        )
    }

    /// The chat template of a causal model that has one.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        if self.task() == Task::Causal { self.tokenizer.chat_template() } else { None }
    }

    /// Replaces the chat template, also in what is saved. Messages say that the template came from `origin`.
    pub fn set_chat_template(&mut self, origin: &Path, sources: TemplateSources) -> Result<()> {
        let Some(tokenizer) = Rc::get_mut(&mut self.tokenizer) else {
            bug!("the chat template must be set before the weights are loaded");
        };
        tokenizer.set_chat_template(origin, sources).map_err(hub_error)
    }

    /// The token that ends a text: the tokenizer's, or else the config's.
    pub fn end_token(&self) -> Option<u32> {
        let in_config = || u32::try_from(self.config_with_token_ids().get("eos_token_id")?.as_u64()?).ok();
        self.tokenizer.end_token().or_else(in_config)
    }

    /// Whether the model encodes the source apart from the target.
    pub fn is_encoder_decoder(&self) -> bool {
        self.spec.is_encoder_decoder
    }

    /// Whether the checkpoint wraps its text model with a vision or audio tower.
    pub fn has_towers(&self) -> bool {
        self.spec.layout.has_towers
            || self.spec.transformers.as_ref().is_some_and(TransformersArchitecture::reads_images)
    }

    /// What kind of model it is.
    pub fn task(&self) -> Task {
        self.spec.task()
    }

    /// What the head's outputs stand for, if the model was saved as a classifier.
    pub fn labels(&self) -> Option<&Labels> {
        self.usage.labels.as_ref()
    }

    /// Replaces the [threshold](Usage::threshold) that the model was saved with.
    pub fn set_threshold(&mut self, threshold: f64) {
        self.usage.threshold = serde_json::Number::from_f64(threshold);
    }

    /// How the model was given its texts, if hasten trained it.
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// What the config asks for in training and hasten leaves out, if anything.
    pub fn notice(&self) -> Option<&str> {
        self.spec.notice
    }

    /// The Hub id or the folder of the full model.
    pub fn base_name(&self) -> &str {
        self.base.name()
    }

    /// The number of token ids that the model has a row for.
    pub fn vocab_size(&self) -> usize {
        self.spec.vocab_size
    }

    /// The longest text that the model was made for, in tokens, if its config or tokenizer says.
    pub fn max_length(&self) -> Option<usize> {
        self.spec.max_position_embeddings.or_else(|| self.tokenizer.max_length())
    }

    /// The longest text that hasten can run the model on, in tokens. Most models have no such limit.
    pub fn length_limit(&self) -> Option<usize> {
        self.spec.length_limit
    }

    /// The folder of the full model's weights, unless they are on the Hub.
    pub fn base_folder(&self) -> Option<&Path> {
        self.base.folder()
    }

    /// The saved adapter's shape, if this is one.
    pub fn adapter(&self) -> Option<&Lora> {
        self.adapter.as_ref().map(|adapter| &adapter.config)
    }

    /// The adapter that these options train, once it is known to fit the model.
    ///
    /// Its patterns have become paths, and it trains the rows of any [added tokens](Self::add_tokens).
    pub fn lora(&self, options: &LoadOptions) -> Result<Option<Lora>> {
        let Some(asked) = options.lora.as_ref().or(self.adapter()) else { return Ok(None) };
        let mut lora = asked.clone();
        self.vocabulary.train_added_tokens(&mut lora, &self.spec);
        let lora = lora.resolved(&self.spec)?;
        if let Some(saved) = self.adapter()
            && !lora.can_continue(&saved.resolved(&self.spec)?, &self.spec)
        {
            refuse!(
                "the model is {}, and continuing it cannot change those. Leave out the LoRA options, or start a new \
                 adapter from {}.",
                saved.describe(),
                self.base.name()
            );
        }
        Ok(Some(lora))
    }

    /// Whether `target` is a plain name that none of the layers has that LoRA can adapt.
    #[doc(hidden)]
    pub fn lacks_lora_target(&self, target: &str) -> bool {
        Lora::is_absent(target, &self.spec)
    }

    /// Whether the adapter trains the head apart from the embedding table.
    #[doc(hidden)]
    pub fn is_untied_by(&self, lora: &Lora) -> bool {
        lora.unties(&self.spec)
    }

    /// Keeps frozen weights as floats, though an adapter was trained on quantised ones, or the files are in NF4.
    pub fn forget_quantization(&mut self) {
        self.usage.quantization = None;
        self.dequantizes = true;
    }

    /// How the frozen linear layers are kept: as was asked, or as the adapter was trained, or in the files' own NF4.
    pub fn quantization(&self, options: &LoadOptions) -> Option<Quantization> {
        let is_frozen = options.frozen || options.lora.is_some() || self.adapter.is_some();
        let as_stored = if is_frozen && !self.dequantizes { self.stored_kind() } else { None };
        self.rounding(options).or(as_stored)
    }

    /// The quantisation that was asked for, or else the one that the adapter was trained with.
    pub(crate) fn rounding(&self, options: &LoadOptions) -> Option<Quantization> {
        options.quantization.or(self.usage.quantization)
    }

    /// The files' quantisation, if hasten can keep weights in it.
    pub(crate) fn stored_kind(&self) -> Option<Quantization> {
        (self.stored_quantization == Some(StoredQuantization::Nf4)).then_some(Quantization::Nf4)
    }

    /// What loading with these options does with weights that are stored quantised, in a sentence.
    pub fn stored_quantization_notice(&self, options: &LoadOptions) -> Option<String> {
        let format = self.stored_quantization.as_ref()?;
        let is_trained = !options.frozen && options.lora.is_none() && self.adapter.is_none();
        let outcome = match self.quantization(options) {
            Some(kind) if Some(kind) == self.stored_kind() => "stay in 4 bits".to_owned(),
            Some(kind) => format!("are rounded again to {kind} as they load"),
            None if is_trained => "are dequantised to be trained. The saved model is not quantised".to_owned(),
            None => "are dequantised as they load".to_owned(),
        };
        Some(format!("the weights are stored in {format}, and {outcome}"))
    }

    /// Checks the options against the model, and sizes it from its config.
    pub fn model_size(&self, options: &LoadOptions) -> Result<ModelSize> {
        let lora = self.lora(options)?;
        if options.quantization.is_some() && lora.is_none() && !options.frozen {
            refuse!(remedy: Remedy::TrainAdapter, "quantised weights cannot be trained.");
        }
        let options = LoadOptions { quantization: self.quantization(options), ..options.clone() };
        if options.unfrozen.is_some() && lora.is_some() {
            refuse!("an adapter freezes the whole model. To train some of it too, name the adapter's modules to save.");
        }
        if let Some(qat) = options.qat {
            qat.check(&self.spec, lora.as_ref(), options.quantization.is_some())?;
        }
        Ok(ModelSize::of(&self.spec, &self.config, lora.as_ref(), &options))
    }

    /// The scale of each adapted layer that has a rank or an alpha of its own, by path.
    #[doc(hidden)]
    pub fn lora_layer_scales(&self, options: &LoadOptions) -> Result<BTreeMap<String, f64>> {
        Ok(self.lora(options)?.map(|lora| lora.layer_scales()).unwrap_or_default())
    }

    /// Refuses degrees of parallelism that cannot divide this model.
    pub fn check_degrees(&self, degrees: Degrees) -> Result<()> {
        self.spec.check_degrees(degrees)
    }

    /// The layers that each stage of a pipeline gets.
    pub fn layers_by_stage(&self, stages: usize) -> Result<Vec<Range<usize>>> {
        self.spec.layers_by_stage(stages)
    }

    /// Each stage's part of what [`Self::model_size`] gave.
    pub fn size_by_stage(&self, size: &ModelSize, stages: usize) -> Result<Vec<ModelSize>> {
        size.by_stage(&self.spec, stages)
    }

    /// A digest of the full model's config and weights, which it downloads if need be. Checkpoints store it, so the
    /// rule must never change.
    pub fn fingerprint(&self) -> Result<String> {
        let mut config = Value::Object(self.stored_config.map.clone());
        config.sort_all_objects();
        let mut digest = Sha256::new_with_prefix(config.to_string());
        let (weights, _) = Weights::of_model(&self.base, &self.spec)?;
        for name in weights.names() {
            digest.update(format!("\n{name} {:08x}", weights.checksum(name)?));
        }
        Ok(format!("{:x}", digest.finalize())[..16].to_owned())
    }
}

/// A LoRA adapter's folder or repository.
pub(crate) struct SavedAdapter {
    pub(crate) files: ModelFiles,
    pub(crate) config: Lora,
    peft_config: JsonConfig,
}

/// What a Hub id or a folder leads to.
pub(crate) struct ModelLocation {
    /// The full model's files.
    pub(crate) base: ModelFiles,
    adapter: Option<SavedAdapter>,
    /// The full model's config.
    pub(crate) config: JsonConfig,
    stored_quantization: Option<StoredQuantization>,
}

impl ModelLocation {
    pub(crate) fn find(hub: &Hub, name: &str) -> Result<Self> {
        let files = hub.open(name).map_err(hub_error)?;
        let Some(adapter_config) = read_json(&files, peft::CONFIG_FILE)? else { return Self::new(files, None) };
        let (base_name, config) = peft::read_config(&adapter_config)?;
        let base = hub.open(&base_name).map_err(|error| match hub_error(error) {
            Error::Refused(cause) => adapter_config.error(format_args!("base_model_name_or_path: {cause}")),
            other => other,
        })?;
        Self::new(base, Some(SavedAdapter { files, config, peft_config: adapter_config }))
    }

    fn new(base: ModelFiles, adapter: Option<SavedAdapter>) -> Result<Self> {
        base.require(CONFIG_FILE).map_err(hub_error)?;
        let Some(config) = read_json(&base, CONFIG_FILE)? else { refuse!("{} has no {CONFIG_FILE}", base.name()) };
        let stored_quantization = StoredQuantization::of(&config)?;
        Ok(Self { base, adapter, config, stored_quantization })
    }
}

/// Some of Mistral's models have only a `tekken.json`, which transformers converts unless it was ruled out.
fn native_tokenizer(
    hub: &Hub,
    files: &ModelFiles,
    model_type: Option<&str>,
    options: OpenOptions,
) -> Result<Tokenizer> {
    match Tokenizer::load_for(files, model_type) {
        Err(hasten_hub::Error::NotFound(error))
            if options.model_impl.is_none() && files.contains("tekken.json").map_err(hub_error)? =>
        {
            converted_tokenizer(hub, files, model_type, false, &error)
        }
        outcome => outcome.map_err(hub_error),
    }
}

fn has_tokenizer(files: &ModelFiles) -> Result<bool> {
    for &name in Tokenizer::FILES {
        let holds_vocabulary = name == "tokenizer.json" || name.starts_with("vocab.") || name.contains(".model");
        if holds_vocabulary && files.contains(name).map_err(hub_error)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn read_json(files: &ModelFiles, file: &str) -> Result<Option<JsonConfig>> {
    let Some(map) = files.json(file).map_err(hub_error)? else { return Ok(None) };
    Ok(Some(JsonConfig::new(format!("{file} of {}", files.name()), map)))
}
