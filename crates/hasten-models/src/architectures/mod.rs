//! What an architecture must provide, and the list of them.

mod llama;
mod t5;

use std::rc::Rc;

use hasten::{Parameter, Pass, Result, Split, Tensor, refuse};

use crate::Example;
use crate::fields::Fields;
use crate::scope::Scope;

/// The name of an output head's weight, where it is not the embedding table.
pub(crate) const HEAD: &str = "lm_head.weight";

/// What a config says about a model, in terms that all architectures share.
pub(crate) struct Outline {
    pub(crate) is_encoder_decoder: bool,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    /// The longest text that it was made for, if it says.
    pub(crate) positions: Option<usize>,
    /// The longest text that hasten can run it on, if there is one.
    pub(crate) length_limit: Option<usize>,
    /// Whether the config lets the head be the embedding table.
    pub(crate) may_tie_head: bool,
    /// The embedding table's name, and then others that files store it under.
    pub(crate) embedding_names: &'static [&'static str],
    /// The endings of the names of tensors that files hold and the model does not use.
    pub(crate) unused_tensors: &'static [&'static str],
    /// Every linear layer but the head.
    pub(crate) projections: Vec<ProjectionShape>,
    pub(crate) blocks: usize,
    /// Roughly the floats that one block keeps for backward, for each token.
    pub(crate) block_activations: usize,
    pub(crate) heads: usize,
    /// Whether attention keeps its weights for backward, as it must with dropout or a learned bias.
    pub(crate) keeps_attention_weights: bool,
    pub(crate) splitting: Splitting,
}

/// How tensor parallelism splits a model. The default is that it cannot.
#[derive(Default)]
pub(crate) struct Splitting {
    /// By the last part of each layer's name.
    pub(crate) layers: &'static [(&'static str, Split)],
    /// The counts that are divided among the processes, each with what it counts.
    pub(crate) sizes: Vec<(usize, &'static str)>,
}

impl Splitting {
    pub(crate) fn check(&self, parts: usize) -> Result<()> {
        if parts > 1 && self.layers.is_empty() {
            refuse!("tensor parallelism is for the Llama family only. For this model, pass --shard full instead.");
        }
        let divides = |parts: &usize| self.sizes.iter().all(|(size, _)| size.is_multiple_of(*parts));
        if !divides(&parts) {
            let sizes: Vec<_> = self.sizes.iter().map(|(size, what)| format!("{size} {what}")).collect();
            let possible: Vec<_> = (1..=256).filter(divides).map(|parts| parts.to_string()).collect();
            refuse!(
                "tensor parallelism of {parts} needs sizes that {parts} divides, and the model has {}. It can be {}.",
                sizes.join(", "),
                possible.join(" or ")
            );
        }
        Ok(())
    }
}

pub(crate) struct ProjectionShape {
    pub(crate) path: String,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
}

/// A parsed config.
pub(crate) trait Architecture {
    fn outline(&self) -> Outline;

    /// Makes everything but the head. `dropout` replaces each of the config's rates.
    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>>;
}

/// A model up to its head.
pub(crate) trait Network {
    /// The state that predicts each target token: `[target tokens, width]`, in the examples' order, and
    /// padded to the size that suits the device.
    fn target_states(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor>;

    fn embedding_table(&self) -> &Parameter;
}

pub(crate) fn from_config(config: &Fields) -> Result<Rc<dyn Architecture>> {
    config.forbid(&["quantization_config", "per_layer_config", "pruned_heads"])?;
    if config.object("auto_map")?.is_some_and(|classes| classes.map.keys().any(|class| class.starts_with("AutoModel")))
    {
        return Err(config.unsupported("auto_map", "models that need no Python code of their own"));
    }
    Ok(match config.required("model_type", Fields::text)?.as_str() {
        "llama" => Rc::new(llama::Config::read(config, llama::Variant::Llama)?),
        "mistral" => Rc::new(llama::Config::read(config, llama::Variant::Mistral)?),
        "qwen2" => Rc::new(llama::Config::read(config, llama::Variant::Qwen2)?),
        "qwen3" => Rc::new(llama::Config::read(config, llama::Variant::Qwen3)?),
        "t5" => Rc::new(t5::Config::read(config)?),
        _ => return Err(config.unsupported("model_type", "llama, mistral, qwen2, qwen3 and t5")),
    })
}

/// Refuses a config that was saved with another head, such as a classifier's.
fn require_class(config: &Fields, endings: &[&str]) -> Result<()> {
    let classes = config.texts("architectures")?.unwrap_or_default();
    if classes.is_empty() || classes.iter().any(|class| endings.iter().any(|ending| class.ends_with(ending))) {
        return Ok(());
    }
    Err(config.unsupported("architectures", &format!("the classes of this model type that end in {}", endings[0])))
}
