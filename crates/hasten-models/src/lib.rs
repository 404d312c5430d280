//! Hugging Face models, run on packed batches and saved so that transformers and PEFT load them.
//!
//! [`Pretrained::open`] reads a model's config and tokenizer. [`Pretrained::load`] reads its weights into a [`Model`],
//! whose [`loss`](Model::loss) is what [`hasten::Run::step`] takes.

mod architectures;
mod batch;
mod blueprint;
mod checkpoint_layout;
mod config_keys;
mod example;
mod generation;
mod gguf;
mod implementation;
mod indices;
mod json_config;
mod kv_cache;
mod label_loss;
mod layer_builder;
mod lm_head;
mod load;
mod lora;
mod merge;
mod model;
mod model_size;
mod nn;
mod predictions;
mod pretrained;
mod projection;
mod published;
mod qat;
mod quantized;
mod random;
mod recurrence;
mod saved;
mod shared_prefixes;
mod stored_weights;
mod task;
mod trainable_model;
mod transformers;
mod unfrozen;
mod usage;
mod vocabulary;
mod weights;

pub use blueprint::Blueprint;
pub use example::{Example, Label};
pub use generation::{Generation, GenerationEvent};
#[doc(hidden)]
pub use gguf::{Gguf, GgufDType, GgufModel, GgufPrompt, GgufVocabulary, PromptKind};
pub use hasten_hub::{
    Chat, ChatTemplate, Hub, Quoter, Rendering, Side, TemplateSources, Token, Tokenizer, python_json, unquoted,
    without_quotes,
};
pub use implementation::{Implementation, ModelImpl, OpenOptions};
#[doc(hidden)]
pub use label_loss::{label_loss, weighted_label_loss};
pub use lora::Lora;
#[doc(hidden)]
pub use merge::{SaveFormat, Trained, TrainedAdapter, write_checkpoint_weights};
pub use model::Model;
pub use model_size::ModelSize;
pub use predictions::Predictions;
pub use pretrained::{LoadOptions, Pretrained};
pub use qat::{Qat, QatScheme};
pub use saved::is_model_file;
pub use task::Task;
#[doc(hidden)]
pub use transformers::remote_code::code_files;
pub use usage::{Labels, Usage};

/// Turns a failure of the Hub, a tokenizer or a template into hasten's error, keeping whose fault it was.
pub fn hub_error(error: hasten_hub::Error) -> hasten::Error {
    if error.is_refusal() { hasten::Error::refused(error.to_string()) } else { hasten::Error::Other(error.into()) }
}
