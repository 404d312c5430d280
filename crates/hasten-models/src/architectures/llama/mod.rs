//! The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3. Fields carry the checkpoint's names.

mod config;
mod parallel;
mod rotary;

use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::{AttentionOptions, MaskType, Rotation};
use hasten::torch::without_autocast;
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::{Config, Variant};
use self::rotary::Frequencies;
use super::{Architecture, Network, Outline, select};
use crate::activation::Activation;
use crate::flow::{Flow, Reach};
use crate::scope::{Projection, Scope};

struct SelfAttention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    head_width: usize,
    terms: AttentionOptions,
}

impl SelfAttention {
    fn new(scope: &Scope, config: &Config, dropout: f64) -> Result<Self> {
        let Config { head_width, biases, .. } = config;
        let norm =
            |name| config.norms_queries_and_keys.then(|| scope.rms_norm(name, *head_width, config.epsilon)).transpose();
        Ok(Self {
            q_proj: scope.projection("q_proj", biases.query_key_value)?,
            k_proj: scope.projection("k_proj", biases.query_key_value)?,
            v_proj: scope.projection("v_proj", biases.query_key_value)?,
            o_proj: scope.projection("o_proj", biases.output)?,
            q_norm: norm("q_norm")?,
            k_norm: norm("k_norm")?,
            head_width: *head_width,
            terms: AttentionOptions::new((*head_width as f64).sqrt().recip(), dropout),
        })
    }

    fn forward(&self, pass: &Pass, input: &Tensor, reach: &Reach, rotation: &Rotation) -> Result<Tensor> {
        let [queries, keys, values] =
            Projection::forward_to_heads(pass, input, [&self.q_proj, &self.k_proj, &self.v_proj], self.head_width)?;
        let rotated = |heads: Tensor, norm: &Option<RmsNorm>| match norm {
            Some(norm) => rotation.apply(&norm.forward(&heads)?),
            None => rotation.apply(&heads),
        };
        let queries = rotated(queries, &self.q_norm)?;
        let keys = rotated(keys, &self.k_norm)?;
        self.o_proj.forward(pass, &reach.attend(pass, [queries, keys, values], &self.terms)?)
    }
}

struct Mlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
    activation: Activation,
}

impl Mlp {
    fn new(scope: &Scope, config: &Config) -> Result<Self> {
        Ok(Self {
            gate_proj: scope.projection("gate_proj", config.biases.mlp)?,
            up_proj: scope.projection("up_proj", config.biases.mlp)?,
            down_proj: scope.projection("down_proj", config.biases.mlp)?,
            activation: config.activation,
        })
    }

    fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let [gate, value] = Projection::forward_together(pass, input, [&self.gate_proj, &self.up_proj])?;
        self.down_proj.forward(pass, &self.activation.gate(&gate, &value)?)
    }
}

struct Block {
    unit: Unit,
    mask_type: MaskType,
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl Block {
    fn new(scope: &Scope, config: &Config, mask_type: MaskType, dropout: f64) -> Result<Self> {
        let (unit, scope) = scope.start_unit();
        Ok(Self {
            unit,
            mask_type,
            input_layernorm: scope.rms_norm("input_layernorm", config.width, config.epsilon)?,
            self_attn: SelfAttention::new(&scope.child("self_attn"), config, dropout)?,
            post_attention_layernorm: scope.rms_norm("post_attention_layernorm", config.width, config.epsilon)?,
            mlp: Mlp::new(&scope.child("mlp"), config)?,
        })
    }

    fn forward(&self, pass: &Pass, state: &Tensor, reach: &Reach, rotation: &Rotation) -> Result<Tensor> {
        let attend = |normed: &Tensor| self.self_attn.forward(pass, normed, reach, rotation);
        let state = state.add(&pass.in_parallel(&self.input_layernorm.forward(state)?, attend)?)?;
        let transform = |normed: &Tensor| self.mlp.forward(pass, normed);
        state.add(&pass.in_parallel(&self.post_attention_layernorm.forward(&state)?, transform)?)
    }
}

struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Rc<Block>>,
    norm: RmsNorm,
    frequencies: Frequencies,
}

impl Architecture for Config {
    fn outline(&self) -> Outline {
        self.describe()
    }

    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let scope = root.child("model");
        let dropout = dropout.unwrap_or(self.attention_dropout);
        let block = |(layer, &mask_type)| {
            Block::new(&scope.child("layers").child(layer), self, mask_type, dropout).map(Rc::new)
        };
        Ok(Box::new(Llama {
            embed_tokens: scope
                .embedding("embed_tokens", self.vocabulary, self.width)?
                .with_padding(self.padding_token),
            layers: self.sights.iter().enumerate().map(block).collect::<Result<_>>()?,
            norm: scope.rms_norm("norm", self.width, self.epsilon)?,
            frequencies: self.frequencies.clone(),
        }))
    }
}

impl Network for Llama {
    fn embedding(&self) -> &Embedding {
        &self.embed_tokens
    }

    fn decode(
        &self,
        pass: &Pass,
        flow: &Flow,
        embedded: &Tensor,
        _: Option<&Tensor>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        // In 16 bits, positions beyond 256 would be rounded.
        let rotation = Rc::new(without_autocast(flow.device, || self.frequencies.rotation(flow))?);
        let mut state = embedded.clone();
        for alike in self.layers.chunk_by(|first, second| first.mask_type == second.mask_type) {
            let reach = flow.within(alike[0].mask_type)?;
            for layer in alike {
                let (block, reach, rotation) = (Rc::clone(layer), Rc::clone(&reach), Rc::clone(&rotation));
                let body =
                    move |pass: &Pass, inputs: &[Tensor]| Ok(vec![block.forward(pass, &inputs[0], &reach, &rotation)?]);
                state = pass.around(&layer.unit, &[state], body)?.remove(0);
            }
        }
        self.norm.forward(&select(&state, rows)?)
    }
}
