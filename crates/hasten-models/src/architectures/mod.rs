//! What an architecture must provide, and the list of them.

mod bart;
mod bert;
mod config_keys;
mod gpt2;
mod layers;
mod llama;
mod spec;
mod t5;

use std::rc::Rc;

use hasten::layers::Embedding;
use hasten::{Pass, Result, Tensor, bug};

pub(crate) use self::spec::{ModelSpec, ProjectionShape, TensorParallelPlan};
use crate::batch::PackedBatch;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;

/// A parsed config.
pub(crate) trait Architecture {
    /// All of the spec but its shapes, which [`ModelSpec::of`] adds.
    fn spec(&self) -> ModelSpec;

    /// Makes everything but the language model's head. `dropout` replaces each of the config's rates.
    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>>;
}

/// A language model up to its head, like transformers' base model, or a whole classifier.
///
/// Hidden states are `[tokens, hidden_size]`, with the tokens padded to the size that suits the device.
pub(crate) trait Network {
    fn input_embeddings(&self) -> &Embedding;

    /// The encoder's last hidden states.
    fn forward_encoder(&self, _pass: &Pass, _batch: &PackedBatch, _inputs_embeds: &Tensor) -> Result<Tensor> {
        bug!("this model has no encoder")
    }

    /// The decoder's last hidden states, at `rows_to_keep` or else at every token.
    ///
    /// A decode step has no `encoder_hidden_states`, since the KV cache has their keys and values.
    fn forward_decoder(
        &self,
        _pass: &Pass,
        _batch: &PackedBatch,
        _inputs_embeds: &Tensor,
        _encoder_hidden_states: Option<&Tensor>,
        _rows_to_keep: Option<&Tensor>,
    ) -> Result<Tensor> {
        bug!("this model is a classifier, and predicts no tokens")
    }

    /// A classifier's logits. In each sequence, the token type is 1 from its second segment's start on.
    fn classify(
        &self,
        _pass: &Pass,
        _batch: &PackedBatch,
        _inputs_embeds: &Tensor,
        _second_segment_starts: &[usize],
    ) -> Result<Tensor> {
        bug!("this model is no classifier")
    }
}

/// Every `model_type` that [`from_config`] knows, for its message.
const MODEL_TYPES: &str =
    "bart, bert, distilbert, gpt2, llama, m2m_100, marian, mistral, qwen2, qwen3, roberta, t5 and xlm-roberta";

pub(crate) fn from_config(config: &JsonConfig) -> Result<Rc<dyn Architecture>> {
    config.forbid(&["per_layer_config", "pruned_heads"])?;
    if let Some(auto_map) = config.object("auto_map")?
        && auto_map.map.keys().any(|class| class.starts_with("AutoModel"))
    {
        return Err(config.unsupported("auto_map", "models that need no Python code of their own"));
    }
    Ok(match config.required("model_type", JsonConfig::string)?.as_str() {
        "llama" => Rc::new(llama::Config::read(config, llama::Variant::Llama)?),
        "mistral" => Rc::new(llama::Config::read(config, llama::Variant::Mistral)?),
        "qwen2" => Rc::new(llama::Config::read(config, llama::Variant::Qwen2)?),
        "qwen3" => Rc::new(llama::Config::read(config, llama::Variant::Qwen3)?),
        "t5" => Rc::new(t5::Config::read(config)?),
        "bart" => Rc::new(bart::Config::read(config, bart::Variant::Bart)?),
        "marian" => Rc::new(bart::Config::read(config, bart::Variant::Marian)?),
        "m2m_100" => Rc::new(bart::Config::read(config, bart::Variant::M2m100)?),
        "gpt2" => Rc::new(gpt2::Config::read(config)?),
        "bert" => Rc::new(bert::Config::read(config, bert::Variant::Bert)?),
        "roberta" | "xlm-roberta" => Rc::new(bert::Config::read(config, bert::Variant::Roberta)?),
        "distilbert" => Rc::new(bert::Config::read(config, bert::Variant::DistilBert)?),
        _ => return Err(config.unsupported("model_type", MODEL_TYPES)),
    })
}
