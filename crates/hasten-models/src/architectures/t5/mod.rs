//! T5 and Flan-T5. Fields carry the checkpoint's names.

mod config;
mod position_bias;

use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::{AttentionOptions, MaskType, Packing};
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::Config;
use self::position_bias::PositionBias;
use super::{Architecture, Network, Outline, select};
use crate::activation::Activation;
use crate::flow::{Flow, Reach};
use crate::scope::{Projection, Scope};

struct AttentionLayer {
    layer_norm: RmsNorm,
    q: Projection,
    k: Projection,
    v: Projection,
    o: Projection,
    head_width: usize,
    dropout: f64,
}

impl AttentionLayer {
    fn new(scope: &Scope, name: &str, config: &Config, dropout: f64) -> Result<Self> {
        let projection = |letter| scope.child(name).projection(letter, false);
        Ok(Self {
            layer_norm: scope.rms_norm("layer_norm", config.width, config.epsilon)?,
            q: projection("q")?,
            k: projection("k")?,
            v: projection("v")?,
            o: projection("o")?,
            head_width: config.head_width,
            dropout,
        })
    }

    fn forward(&self, pass: &Pass, state: &Tensor, reach: &Reach, bias: &Tensor) -> Result<Tensor> {
        let normed = self.layer_norm.forward(state)?;
        let heads = Projection::forward_to_heads(pass, &normed, [&self.q, &self.k, &self.v], self.head_width)?;
        self.add_output(pass, state, &reach.attend(pass, heads, &self.terms().with_bias(Some(bias.clone())))?)
    }

    /// Attends to the encoder's output, for which the cache may stand in.
    fn forward_across(&self, pass: &Pass, state: &Tensor, memory: Option<&Tensor>, reach: &Reach) -> Result<Tensor> {
        let normed = self.layer_norm.forward(state)?;
        let [queries] = Projection::forward_to_heads(pass, &normed, [&self.q], self.head_width)?;
        let keys_and_values = |pass: &Pass| {
            Projection::forward_to_heads(pass, memory.unwrap_or(&normed), [&self.k, &self.v], self.head_width)
        };
        self.add_output(pass, state, &reach.attend_across(pass, &queries, keys_and_values, &self.terms())?)
    }

    fn terms(&self) -> AttentionOptions {
        // T5 folds the usual scale into its initial weights.
        AttentionOptions::new(1.0, self.dropout)
    }

    fn add_output(&self, pass: &Pass, state: &Tensor, attended: &Tensor) -> Result<Tensor> {
        state.add(&pass.dropout(&self.o.forward(pass, attended)?, self.dropout)?)
    }
}

struct FeedForwardLayer {
    layer_norm: RmsNorm,
    /// `wi`, or in a gated layer `wi_0`.
    activated: Projection,
    wi_1: Option<Projection>,
    wo: Projection,
    activation: Activation,
    dropout: f64,
}

impl FeedForwardLayer {
    fn new(scope: &Scope, config: &Config, dropout: f64) -> Result<Self> {
        let projection = |name| scope.child("DenseReluDense").projection(name, false);
        Ok(Self {
            layer_norm: scope.rms_norm("layer_norm", config.width, config.epsilon)?,
            activated: projection(if config.is_gated { "wi_0" } else { "wi" })?,
            wi_1: config.is_gated.then(|| projection("wi_1")).transpose()?,
            wo: projection("wo")?,
            activation: config.activation,
            dropout,
        })
    }

    fn forward(&self, pass: &Pass, state: &Tensor) -> Result<Tensor> {
        let normed = self.layer_norm.forward(state)?;
        let inner = match &self.wi_1 {
            Some(wi_1) => {
                let [gate, value] = Projection::forward_together(pass, &normed, [&self.activated, wi_1])?;
                self.activation.gate(&gate, &value)?
            }
            None => self.activation.forward(&self.activated.forward(pass, &normed)?)?,
        };
        // T5 was trained in bf16, and this layer's outputs are beyond fp16.
        let output = pass.in_full_range(&pass.dropout(&inner, self.dropout)?, |inner| self.wo.forward(pass, inner))?;
        state.add(&pass.dropout(&output, self.dropout)?)
    }
}

/// Where a stack's examples lie, among themselves and, for the decoder, in the encoder's output.
struct Layout {
    within: Rc<Reach>,
    across: Option<Rc<Reach>>,
}

struct Block {
    unit: Unit,
    self_attention: AttentionLayer,
    cross_attention: Option<AttentionLayer>,
    feed_forward: FeedForwardLayer,
}

impl Block {
    fn new(scope: &Scope, config: &Config, is_decoder: bool, dropout: f64) -> Result<Self> {
        let (unit, scope) = scope.start_unit();
        let layer = |index: usize| scope.child("layer").child(index);
        Ok(Self {
            unit,
            self_attention: AttentionLayer::new(&layer(0), "SelfAttention", config, dropout)?,
            cross_attention: is_decoder
                .then(|| AttentionLayer::new(&layer(1), "EncDecAttention", config, dropout))
                .transpose()?,
            feed_forward: FeedForwardLayer::new(&layer(1 + usize::from(is_decoder)), config, dropout)?,
        })
    }

    /// `inputs` are the state, the position bias and, for the decoder, the encoder's output.
    fn forward(&self, pass: &Pass, inputs: &[Tensor], layout: &Layout) -> Result<Tensor> {
        let mut state = self.self_attention.forward(pass, &inputs[0], &layout.within, &inputs[1])?;
        if let Some((layer, reach)) = self.cross_attention.as_ref().zip(layout.across.as_ref()) {
            state = layer.forward_across(pass, &state, inputs.get(2), reach)?;
        }
        self.feed_forward.forward(pass, &state)
    }
}

struct Stack {
    position_bias: PositionBias,
    block: Vec<Rc<Block>>,
    final_layer_norm: RmsNorm,
    mask_type: MaskType,
    dropout: f64,
}

impl Stack {
    fn new(scope: &Scope, config: &Config, is_decoder: bool, dropout: f64) -> Result<Self> {
        let (blocks, mask_type) = if is_decoder {
            (config.decoder_layers, MaskType::Causal)
        } else {
            (config.encoder_layers, MaskType::Bidirectional)
        };
        let block = |index| Block::new(&scope.child("block").child(index), config, is_decoder, dropout).map(Rc::new);
        Ok(Self {
            // It is stored in the first block, but all blocks use it, so it belongs to the root unit.
            position_bias: PositionBias::new(
                &scope.child("block.0.layer.0.SelfAttention"),
                config.distances,
                config.heads,
            )?,
            block: (0..blocks).map(block).collect::<Result<_>>()?,
            final_layer_norm: scope.rms_norm("final_layer_norm", config.width, config.epsilon)?,
            mask_type,
            dropout,
        })
    }

    fn forward(&self, pass: &Pass, flow: &Flow, embedded: &Tensor, memory: Option<&Tensor>) -> Result<Tensor> {
        let layout = Rc::new(Layout { within: flow.within(self.mask_type)?, across: flow.across()? });
        // In generation, every text's new token is at the same position.
        let keys = layout.within.keys();
        let bias = if flow.continues() {
            self.position_bias.scores(flow.longest() - 1..flow.longest(), keys, self.mask_type, flow.device)?
        } else if Packing::prefers_bias_by_distance(flow.device) {
            self.position_bias.by_distance(keys, self.mask_type, flow.device)?
        } else {
            self.position_bias.scores(0..keys, keys, self.mask_type, flow.device)?
        };

        let mut inputs = vec![pass.dropout(embedded, self.dropout)?, bias];
        inputs.extend(memory.cloned());
        for current in &self.block {
            let (block, layout) = (Rc::clone(current), Rc::clone(&layout));
            let body = move |pass: &Pass, inputs: &[Tensor]| Ok(vec![block.forward(pass, inputs, &layout)?]);
            inputs[0] = pass.around(&current.unit, &inputs, body)?.remove(0);
        }
        pass.dropout(&self.final_layer_norm.forward(&inputs[0])?, self.dropout)
    }
}

struct T5 {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    output_scale: f64,
}

impl Architecture for Config {
    fn outline(&self) -> Outline {
        self.describe()
    }

    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let dropout = dropout.unwrap_or(self.dropout);
        Ok(Box::new(T5 {
            shared: root.embedding("shared", self.vocabulary, self.width)?,
            encoder: Stack::new(&root.child("encoder"), self, false, dropout)?,
            decoder: Stack::new(&root.child("decoder"), self, true, dropout)?,
            output_scale: if self.scales_output { (self.width as f64).sqrt().recip() } else { 1.0 },
        }))
    }
}

impl Network for T5 {
    fn embedding(&self) -> &Embedding {
        &self.shared
    }

    fn encode(&self, pass: &Pass, flow: &Flow, embedded: &Tensor) -> Result<Tensor> {
        self.encoder.forward(pass, flow, embedded, None)
    }

    fn decode(
        &self,
        pass: &Pass,
        flow: &Flow,
        embedded: &Tensor,
        memory: Option<&Tensor>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        select(&self.decoder.forward(pass, flow, embedded, memory)?, rows)?.scale(self.output_scale)
    }
}
