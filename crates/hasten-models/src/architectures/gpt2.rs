//! GPT-2. Fields carry the checkpoint's names.

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::{AttentionOptions, AttentionShape, MaskType};
use hasten::{Pass, Result, Tensor, Unit};

use super::parts::{FeedForward, Residual, learned_positions, read_activation, read_heads};
use super::{Architecture, Network, Outline, repeated, require_class, select};
use crate::activation::Activation;
use crate::fields::Fields;
use crate::flow::{Flow, Reach};
use crate::scope::{Projection, Scope};

pub(super) struct Config {
    vocabulary: usize,
    width: usize,
    mlp_width: usize,
    heads: usize,
    layers: usize,
    positions: usize,
    activation: Activation,
    epsilon: f64,
    /// For the embeddings, attention's weights and each layer's output.
    dropouts: [f64; 3],
    scales_by_width: bool,
    scales_by_depth: bool,
    may_tie_head: bool,
}

impl Config {
    pub(super) fn read(config: &Fields) -> Result<Self> {
        require_class(config, &["LMHeadModel", "GPT2Model"])?;
        config.forbid(&["add_cross_attention"])?;
        let width = config.required("n_embd", Fields::size)?;
        let rate = |key| config.rate(key).map(|rate| rate.unwrap_or(0.1));
        Ok(Self {
            vocabulary: config.required("vocab_size", Fields::size)?,
            width,
            mlp_width: config.size("n_inner")?.unwrap_or(4 * width),
            heads: read_heads(config, "n_head", width)?,
            layers: config.required("n_layer", Fields::layers)?,
            positions: config.size("n_positions")?.unwrap_or(1024),
            activation: read_activation(config, "activation_function", "gelu_new")?,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
            dropouts: [rate("embd_pdrop")?, rate("attn_pdrop")?, rate("resid_pdrop")?],
            scales_by_width: config.flag("scale_attn_weights")?.unwrap_or(true),
            scales_by_depth: config.flag("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
            may_tie_head: config.flag("tie_word_embeddings")?.unwrap_or(true),
        })
    }
}

struct Block {
    unit: Unit,
    ln_1: Residual,
    c_attn: Projection,
    c_proj: Projection,
    ln_2: Residual,
    mlp: FeedForward,
    heads: usize,
    terms: AttentionOptions,
}

impl Block {
    fn new(scope: &Scope, config: &Config, depth: usize, [_, of_attention, dropout]: [f64; 3]) -> Result<Self> {
        let (unit, scope) = scope.start_unit();
        let residual = |name| {
            scope.layer_norm(name, config.width, config.epsilon).map(|norm| Residual {
                norm,
                norms_first: true,
                dropout,
            })
        };
        let by_width = if config.scales_by_width { ((config.width / config.heads) as f64).sqrt() } else { 1.0 };
        let by_depth = if config.scales_by_depth { depth as f64 + 1.0 } else { 1.0 };
        Ok(Self {
            unit,
            ln_1: residual("ln_1")?,
            c_attn: scope.projection("attn.c_attn", true)?,
            c_proj: scope.projection("attn.c_proj", true)?,
            ln_2: residual("ln_2")?,
            mlp: FeedForward::new(&scope, ["mlp.c_fc", "mlp.c_proj"], config.activation, 0.0)?,
            heads: config.heads,
            terms: AttentionOptions::new((by_width * by_depth).recip(), of_attention),
        })
    }

    fn forward(&self, pass: &Pass, state: &Tensor, reach: &Reach) -> Result<Tensor> {
        let state = self.ln_1.around(pass, state, |normed| {
            let [_, width] = normed.dims()?;
            let [joined] = Projection::forward_to_heads(pass, normed, [&self.c_attn], width / self.heads)?;
            let parts = joined.split(&[self.heads; 3], 1)?;
            self.c_proj.forward(pass, &reach.attend(pass, [0, 1, 2].map(|part| parts[part].clone()), &self.terms)?)
        })?;
        self.ln_2.around(pass, &state, |normed| self.mlp.forward(pass, normed))
    }
}

struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Rc<Block>>,
    ln_f: LayerNorm,
    dropout: f64,
}

impl Architecture for Config {
    fn outline(&self) -> Outline {
        let Self { width, mlp_width, .. } = *self;
        let layers = [
            ("attn.c_attn", width, 3 * width),
            ("attn.c_proj", width, width),
            ("mlp.c_fc", width, mlp_width),
            ("mlp.c_proj", mlp_width, width),
        ];
        Outline {
            vocabulary: self.vocabulary,
            width,
            positions: Some(self.positions),
            length_limit: Some(self.positions),
            may_tie_head: self.may_tie_head,
            embedding_names: &["transformer.wte.weight"],
            unused_tensors: &[".attn.bias", ".attn.masked_bias"],
            prefix: "transformer.",
            is_transposed: true,
            projections: repeated("transformer.h", self.layers, &layers),
            blocks: self.layers,
            block_activations: 14 * width + 2 * mlp_width,
            fused_block_activations: 8 * width + 2 * mlp_width,
            heads: self.heads,
            attention: AttentionShape::new(width / self.heads, MaskType::Causal).with_dropout(self.dropouts[1] > 0.0),
            ..Outline::default()
        }
    }

    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let (scope, dropouts) = (root.child("transformer"), self.dropouts.map(|own| dropout.unwrap_or(own)));
        let block = |depth| Block::new(&scope.child("h").child(depth), self, depth, dropouts).map(Rc::new);
        Ok(Box::new(Gpt2 {
            wte: scope.embedding("wte", self.vocabulary, self.width)?,
            wpe: scope.embedding("wpe", self.positions, self.width)?,
            h: (0..self.layers).map(block).collect::<Result<_>>()?,
            ln_f: scope.layer_norm("ln_f", self.width, self.epsilon)?,
            dropout: dropouts[0],
        }))
    }
}

impl Network for Gpt2 {
    fn embedding(&self) -> &Embedding {
        &self.wte
    }

    fn decode(
        &self,
        pass: &Pass,
        flow: &Flow,
        embedded: &Tensor,
        _: Option<&Tensor>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        let placed = embedded.add(&learned_positions(&self.wpe, flow.positions().collect(), flow)?)?;
        let (mut state, reach) = (pass.dropout(&placed, self.dropout)?, flow.within(MaskType::Causal)?);
        for layer in &self.h {
            let (block, reach) = (Rc::clone(layer), Rc::clone(&reach));
            state = pass
                .around(&layer.unit, &[state], move |pass, inputs| Ok(vec![block.forward(pass, &inputs[0], &reach)?]))?
                .remove(0);
        }
        self.ln_f.forward(&select(&state, rows)?)
    }
}
