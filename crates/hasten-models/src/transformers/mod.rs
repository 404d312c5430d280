//! Any model that transformers has, as one more [`Architecture`].
//!
//! Python builds the model without weights, and describes it. hasten makes each parameter from that description, so
//! precision, sharding, quantisation and checkpoints work as for any other. In a forward pass transformers' code does the
//! arithmetic between the layers, and calls back for each lookup, projection, dropout and block, and for the head.
//!
//! The Python side is in `python/hasten_transformers`.

mod conversion;
mod decoding;
mod description;
mod layers;
mod rectangle;
pub(crate) mod remote_code;
mod runner;
mod tokenizer;

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hasten::ops::{AttentionShape, MaskType};
use hasten::torch::python::{Argument, Object, load_package};
use hasten::{Remedy, Result, refuse};
use hasten_hub::ModelFiles;
use serde_json::json;

pub(crate) use self::conversion::{Conversion, ConvertedTensor};
pub(crate) use self::decoding::Decoding;
use self::description::Description;
pub(crate) use self::layers::Layers;
pub(crate) use self::runner::Runner;
pub(crate) use self::tokenizer::converted_tokenizer;
use crate::architectures::{Architecture, ModelSpec, Network};
use crate::hub_error;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::saved::CONFIG_FILE;

macro_rules! sources {
    ($($module:literal),*) => {
        &[$(($module, include_str!(concat!("../../python/hasten_transformers/", $module, ".py")))),*]
    };
}

/// Each module imports only those before it.
const SOURCES: &[(&str, &str)] = sources!(
    "architecture",
    "layout",
    "description",
    "checkpoint",
    "blocks",
    "dropout",
    "binding",
    "runner",
    "generation",
    "tokenizer"
);

/// A config, and the class of transformers that runs it.
#[derive(Clone)]
pub(crate) struct TransformersArchitecture {
    /// `Architecture`, of `architecture.py`.
    python: Object,
    description: Rc<Description>,
    /// The name of the head's weight. `None` if the model has no layer that is its head.
    pub(crate) head_name: Option<&'static str>,
    pub(crate) runs_own_code: bool,
    /// The files of that code, but for any that is in another repository.
    pub(crate) code_files: Vec<PathBuf>,
}

impl TransformersArchitecture {
    /// Starts Python and loads PyTorch. It reads no weights.
    pub(crate) fn open(files: &ModelFiles, config: &JsonConfig, runs_own_code: bool) -> Result<Self> {
        let model_type = config.required("model_type", JsonConfig::string)?;
        let module = python_module("architecture")?;
        let is_built_in: bool = module.call_method("is_built_in", &[Argument::Json(json!(model_type))])?.parse()?;
        if !is_built_in && !runs_own_code {
            let version = module.attribute("transformers")?.attribute("__version__")?.text()?;
            if Self::has_own_code(config)? {
                refuse!(
                    remedy: Remedy::TrustRemoteCode,
                    "transformers {version} has no model type {model_type}, and {} has Python code of its own for it.",
                    files.name()
                );
            }
            refuse!(
                "transformers {version} has no model type {model_type}. Check the config, or use a later transformers."
            );
        }
        let code_files = if runs_own_code { remote_code::fetch(files, config)? } else { Vec::new() };

        let config_file = files.require(CONFIG_FILE).map_err(hub_error)?;
        let folder = config_file.parent().unwrap_or(Path::new(".")).to_string_lossy();
        let python = module.call_method("Architecture", &[json!(folder), json!(runs_own_code)].map(Argument::Json))?;
        Self::describe(python, runs_own_code, code_files)
    }

    fn describe(python: Object, runs_own_code: bool, code_files: Vec<PathBuf>) -> Result<Self> {
        let description: Description =
            python_module("description")?.call_method("describe", &[Argument::Object(&python)])?.parse()?;
        let head_name = description.head.as_ref().map(|head| &*head.name.clone().leak());
        Ok(Self { python, description: Rc::new(description), head_name, runs_own_code, code_files })
    }

    /// The same architecture with tables of another size.
    pub(crate) fn with_vocab_size(&self, vocab_size: usize) -> Result<Self> {
        let python = self.python.call_method("with_vocab_size", &[Argument::Json(json!(vocab_size))])?;
        let resized = Self::describe(python, self.runs_own_code, self.code_files.clone())?;
        let has_followed = resized.description.vocab_size == vocab_size
            && resized.head_shape().is_none_or(|[rows, _]| rows == vocab_size);
        if !has_followed {
            refuse!(
                "the tables of {} do not follow its config's vocab_size, so they cannot be resized. Use tokens that its \
                 tokenizer already has.",
                self.class_name()
            );
        }
        Ok(resized)
    }

    pub(crate) fn has_own_code(config: &JsonConfig) -> Result<bool> {
        let classes = config.object("auto_map")?.unwrap_or_default();
        Ok(classes.map.keys().any(|class| class.starts_with("AutoModel")))
    }

    pub(crate) fn class_name(&self) -> &str {
        &self.description.class_name
    }

    pub(crate) fn reads_images(&self) -> bool {
        self.description.reads_images
    }

    pub(crate) fn head_shape(&self) -> Option<[usize; 2]> {
        self.description.head.as_ref().map(|head| head.shape)
    }

    /// Whether PEFT would take the end of a projection's path for more than projections: another module, or experts.
    pub(crate) fn has_ambiguous_name(&self, path: &str) -> bool {
        let name = path.rsplit('.').next().unwrap_or(path);
        self.description.has_stacked_experts || self.description.other_module_names.contains(name)
    }

    /// The elements of the parameters that are neither a projection's nor the table or the head.
    pub(crate) fn other_parameters(&self) -> impl Iterator<Item = u64> {
        self.description.parameters.iter().map(|parameter| parameter.shape.iter().flatten().product::<usize>() as u64)
    }
}

impl fmt::Display for TransformersArchitecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "transformers {}, {}", self.description.version, self.description.class_name)
    }
}

impl Architecture for TransformersArchitecture {
    fn spec(&self) -> ModelSpec {
        let description = &*self.description;
        let head_dim = description.hidden_size / description.num_heads;
        ModelSpec {
            is_encoder_decoder: description.is_encoder_decoder,
            vocab_size: description.vocab_size,
            hidden_size: description.hidden_size,
            num_layers: description.blocks.len().max(1),
            num_heads: description.num_heads,
            max_position_embeddings: description.max_positions,
            length_limit: description.length_limit,
            decoder_start_token_id: description.decoder_start_token_id,
            notice: description.has_layerdrop.then_some("the config asks for LayerDrop, which hasten does not apply"),
            tie_word_embeddings: description.is_head_tied,
            embedding_names: leak(&description.table_names),
            base_model_prefix: format!("{}.", description.base_model_prefix).leak(),
            classifier_layers: leak(&description.classifier_layers),
            fan_in_fan_out: description.fan_in_fan_out,
            layer_activations: description.block_activations,
            fused_layer_activations: description.block_activations,
            attention: AttentionShape::new(head_dim, MaskType::Causal),
            transformers: Some(self.clone()),
            ..ModelSpec::default()
        }
    }

    fn build(&self, root: &LayerBuilder, _: Option<f64>) -> Result<Box<dyn Network>> {
        Ok(Box::new(Rc::new(Layers::new(root, &self.description)?)))
    }
}

fn python_module(name: &str) -> Result<Object> {
    // With the package `kernels`, transformers would download kernels from the Hub and run them, whatever it is told.
    load_package("hasten_transformers", SOURCES, &["kernels"])?.attribute(name)
}

/// A spec's names are constants in every other architecture. These are a few bytes for each model that is opened.
fn leak(names: &[String]) -> &'static [&'static str] {
    names.iter().map(|name| &*name.clone().leak()).collect::<Vec<_>>().leak()
}
