//! What an architecture must provide, and the list of them.

mod bart;
mod bert;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod layer_types;
mod layers;
mod lfm2;
mod llama;
mod mesh_plan;
mod mistral;
mod modernbert;
mod multimodal;
mod olmo3;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;
mod spec;
mod t5;

use std::rc::Rc;

use hasten::layers::Embedding;
use hasten::{Pass, Result, Tensor, bug};

pub(crate) use self::mesh_plan::MeshPlan;
pub(crate) use self::spec::{ModelSpec, ProjectionKind, ProjectionShape, SlidingAttention};
use crate::batch::PackedBatch;
use crate::config_keys::require_class;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::nn::DecoderConfig;
use crate::transformers;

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

    /// The layers, if it is transformers that runs them, in place of the methods below.
    fn for_transformers(&self) -> Option<Rc<transformers::Layers>> {
        None
    }

    /// Whether a decode step depends on its batch only through the batch's tensors, or through what it sends to the
    /// device. It can then be captured as a graph, if it sends nothing.
    fn decodes_from_step_inputs(&self) -> bool {
        false
    }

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

    /// One stage's part of [`Self::forward_decoder`]. Only the first has embeddings, and only the last gives hidden states.
    fn forward_stage(
        &self,
        _pass: &Pass,
        _batch: &PackedBatch,
        _inputs_embeds: Option<&Tensor>,
        _rows_to_keep: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        bug!("this model has no stages")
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

type ReadDecoder = fn(&JsonConfig) -> Result<DecoderConfig>;

/// The families of the shared decoder, by `model_type`.
const DECODERS: &[(&str, ReadDecoder)] = &[
    ("gemma", gemma::read_gemma),
    ("gemma2", gemma::read_gemma2),
    ("gemma3", multimodal::read_gemma3),
    ("gemma3_text", gemma::read_gemma3),
    ("gemma4", multimodal::read_gemma4),
    ("gemma4_text", gemma4::read),
    ("gpt_oss", gpt_oss::read),
    ("granite", granite::read),
    ("granitemoehybrid", granite::read_granite4),
    ("lfm2", lfm2::read),
    ("llama", llama::read),
    ("ministral", mistral::read),
    ("ministral3", mistral::read_ministral3),
    ("mistral", mistral::read),
    ("mistral3", multimodal::read_mistral3),
    ("mixtral", mistral::read_mixtral),
    ("olmo3", olmo3::read),
    ("phi3", phi3::read),
    ("qwen2", qwen::read_qwen2),
    ("qwen3", qwen::read_qwen3),
    ("qwen3_5", multimodal::read_qwen3_5),
    ("qwen3_5_moe", multimodal::read_qwen3_5_moe),
    ("qwen3_5_moe_text", qwen3_5::read_moe),
    ("qwen3_5_text", qwen3_5::read),
    ("qwen3_moe", qwen::read_qwen3_moe),
    ("smollm3", smollm3::read),
];

/// The other types that [`from_config`] knows, for its message.
const OTHER_TYPES: &str = "bart, bert, distilbert, gpt2, m2m_100, marian, modernbert, roberta, t5 and xlm-roberta";

pub(crate) fn decoder_reader(model_type: &str) -> Option<ReadDecoder> {
    DECODERS.iter().find(|(name, _)| *name == model_type).map(|(_, read)| *read)
}

/// As in transformers, a type that is built in never runs the code that a config's `auto_map` names.
pub(crate) fn from_config(config: &JsonConfig) -> Result<Rc<dyn Architecture>> {
    let model_type = config.required("model_type", JsonConfig::string)?;
    config.forbid(&["pruned_heads"])?;
    if model_type != "gemma4_text" {
        config.forbid(&["per_layer_config"])?;
    }
    if let Some(read) = decoder_reader(&model_type) {
        require_class(config, &["ForCausalLM", "ForConditionalGeneration"])?;
        return Ok(Rc::new(read(config)?));
    }
    Ok(match model_type.as_str() {
        "t5" => Rc::new(t5::Config::read(config)?),
        "bart" => Rc::new(bart::Config::read(config, bart::Variant::Bart)?),
        "marian" => Rc::new(bart::Config::read(config, bart::Variant::Marian)?),
        "m2m_100" => Rc::new(bart::Config::read(config, bart::Variant::M2m100)?),
        "gpt2" => Rc::new(gpt2::Config::read(config)?),
        "bert" => Rc::new(bert::Config::read(config, bert::Variant::Bert)?),
        "roberta" | "xlm-roberta" => Rc::new(bert::Config::read(config, bert::Variant::Roberta)?),
        "distilbert" => Rc::new(bert::Config::read(config, bert::Variant::DistilBert)?),
        "modernbert" => Rc::new(modernbert::Config::read(config)?),
        _ => {
            let decoders: Vec<_> = DECODERS.iter().map(|(name, _)| *name).collect();
            return Err(config.unsupported("model_type", &format!("{}, {OTHER_TYPES}", decoders.join(", "))));
        }
    })
}
