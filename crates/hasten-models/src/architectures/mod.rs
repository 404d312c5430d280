//! What an architecture must provide, and the list of them.

mod bart;
mod bert;
mod gpt2;
mod llama;
mod parts;
mod t5;

use std::rc::Rc;

use hasten::layers::Embedding;
use hasten::ops::AttentionShape;
use hasten::{Pass, Result, Split, Tensor, refuse};

use crate::fields::Fields;
use crate::flow::Flow;
use crate::scope::Scope;

/// The name of an output head's weight, where it is not the embedding table.
pub(crate) const HEAD: &str = "lm_head.weight";
pub(crate) const LOGITS_BIAS: &str = "final_logits_bias";

/// What a config says about a model, in terms that all architectures share.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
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
    /// What the names of the model's own tensors start with. The files of a model with no head lack it.
    pub(crate) prefix: &'static str,
    /// The beginnings of the names of tensors that belong to other tasks' heads.
    pub(crate) other_heads: &'static [&'static str],
    /// For a classifier, the layers that are made for the user's labels. The last has an output for each.
    pub(crate) label_layers: &'static [&'static str],
    /// Whether a buffer is added to the logits.
    pub(crate) has_logits_bias: bool,
    /// Whether its linear layers store `[inputs, outputs]`.
    pub(crate) is_transposed: bool,
    /// What a decoder's text begins with.
    pub(crate) start_token: u32,
    /// What the config asks for in training, and hasten leaves out.
    pub(crate) notice: Option<&'static str>,
    /// Every linear layer but the head.
    pub(crate) projections: Vec<ProjectionShape>,
    pub(crate) blocks: usize,
    /// Roughly the floats that one block keeps for backward, for each token.
    pub(crate) block_activations: usize,
    /// The same with the CPU's kernels, which keep no masks and no scores.
    pub(crate) fused_block_activations: usize,
    pub(crate) heads: usize,
    /// The floats of one token's keys in one block, where that is not the width.
    pub(crate) key_width: Option<usize>,
    /// That of a block's self-attention, or with an encoder the encoder's, leaving out any window.
    pub(crate) attention: AttentionShape,
    /// The shortest that any block has.
    pub(crate) window: Option<usize>,
    pub(crate) splitting: Splitting,
}

impl Outline {
    /// The embedding table's other names, each with its own.
    pub(crate) fn ties(&self, has_tied_head: bool) -> Vec<(&str, &str)> {
        let aliases = self.embedding_names[1..].iter().copied().chain(has_tied_head.then_some(HEAD));
        aliases.map(|alias| (alias, self.embedding_names[0])).collect()
    }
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
            refuse!(remedy: hasten::Remedy::ShardFully, "tensor parallelism is for the Llama family only.");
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

/// The same layers, each a name with its inputs and outputs, in each of a stack's blocks.
fn repeated(stack: &str, blocks: usize, layers: &[(&str, usize, usize)]) -> Vec<ProjectionShape> {
    let shape = |block: usize, &(name, inputs, outputs): &(&str, usize, usize)| ProjectionShape {
        path: format!("{stack}.{block}.{name}"),
        inputs,
        outputs,
    };
    (0..blocks).flat_map(|block| layers.iter().map(move |layer| shape(block, layer))).collect()
}

/// A parsed config.
pub(crate) trait Architecture {
    fn outline(&self) -> Outline;

    /// Makes everything but the head. `dropout` replaces each of the config's rates.
    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>>;
}

/// A model up to its head. States are `[tokens, width]`, with the tokens padded to the size that suits the device.
pub(crate) trait Network {
    fn embedding(&self) -> &Embedding;

    /// Runs the encoder of a model that has one.
    fn encode(&self, _: &Pass, _: &Flow, _embedded: &Tensor) -> Result<Tensor> {
        refuse!("this model has no encoder")
    }

    /// The states that predict the tokens after those in `rows`, or after all. The cache may stand in for `memory`.
    fn decode(
        &self,
        _: &Pass,
        _: &Flow,
        _embedded: &Tensor,
        _memory: Option<&Tensor>,
        _rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        refuse!("this model is a classifier, and predicts no tokens")
    }

    /// The logits of a classifier, for texts whose second parts start at these positions.
    fn classify(&self, _: &Pass, _: &Flow, _embedded: &Tensor, _second_starts: &[usize]) -> Result<Tensor> {
        refuse!("this model is no classifier")
    }
}

fn select(states: &Tensor, rows: Option<&Tensor>) -> Result<Tensor> {
    rows.map_or_else(|| Ok(states.clone()), |rows| states.index_select(0, rows))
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
        "bart" => Rc::new(bart::Config::read(config, bart::Variant::Bart)?),
        "marian" => Rc::new(bart::Config::read(config, bart::Variant::Marian)?),
        "m2m_100" => Rc::new(bart::Config::read(config, bart::Variant::M2m100)?),
        "gpt2" => Rc::new(gpt2::Config::read(config)?),
        "bert" => Rc::new(bert::Config::read(config, &bert::BERT)?),
        "roberta" | "xlm-roberta" => Rc::new(bert::Config::read(config, &bert::ROBERTA)?),
        "distilbert" => Rc::new(bert::Config::read(config, &bert::DISTILBERT)?),
        _ => {
            let known = "bart, bert, distilbert, gpt2, llama, m2m_100, marian, mistral, qwen2, qwen3, roberta, t5 and xlm-roberta";
            return Err(config.unsupported("model_type", known));
        }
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
