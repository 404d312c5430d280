//! BART, Marian, and M2M100 with NLLB. Fields carry the checkpoint's names.

mod config;

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::{MaskType, padded_size};
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::{Config, Variant};
use super::parts::{FeedForward, MultiHead, Residual, learned_positions};
use super::{Architecture, Network, Outline, select};
use crate::flow::{Flow, Reach};
use crate::scope::Scope;

const PROJECTIONS: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];
const EPSILON: f64 = 1e-5;
/// BART's table of positions starts with this many rows that nothing uses.
const SPARE_POSITIONS: usize = 2;

struct Block {
    unit: Unit,
    self_attn: (Residual, MultiHead),
    encoder_attn: Option<(Residual, MultiHead)>,
    feed_forward: (Residual, FeedForward),
}

impl Block {
    fn new(
        scope: &Scope,
        config: &Config,
        side: usize,
        [dropout, of_attention, of_activation]: [f64; 3],
    ) -> Result<Self> {
        let (unit, scope) = scope.start_unit();
        let norms_first = config.variant == Variant::M2m100;
        let residual = |name: &str| {
            scope.layer_norm(name, config.width, EPSILON).map(|norm| Residual { norm, norms_first, dropout })
        };
        let attention = |name: &str| -> Result<_> {
            let layer = MultiHead::new(
                &scope.child(name),
                PROJECTIONS,
                config.width / config.stacks[side].heads,
                of_attention,
            )?;
            Ok((residual(&format!("{name}_layer_norm"))?, layer))
        };
        Ok(Self {
            unit,
            self_attn: attention("self_attn")?,
            encoder_attn: (side == 1).then(|| attention("encoder_attn")).transpose()?,
            feed_forward: (
                residual("final_layer_norm")?,
                FeedForward::new(&scope, ["fc1", "fc2"], config.activation, of_activation)?,
            ),
        })
    }

    /// `inputs` are the state and, unless the cache has its keys, the encoder's output.
    fn forward(&self, pass: &Pass, inputs: &[Tensor], within: &Reach, across: Option<&Reach>) -> Result<Tensor> {
        let (residual, layer) = &self.self_attn;
        let mut state = residual.around(pass, &inputs[0], |input| layer.forward(pass, input, within))?;
        if let Some(((residual, layer), across)) = self.encoder_attn.as_ref().zip(across) {
            state = residual.around(pass, &state, |input| {
                layer.forward_across(pass, input, inputs.get(1).unwrap_or(input), across)
            })?;
        }
        let (residual, layer) = &self.feed_forward;
        residual.around(pass, &state, |input| layer.forward(pass, input))
    }
}

struct Stack {
    embed_positions: Option<Embedding>,
    layernorm_embedding: Option<LayerNorm>,
    layers: Vec<Rc<Block>>,
    layer_norm: Option<LayerNorm>,
}

impl Stack {
    fn new(model: &Scope, config: &Config, side: usize, dropouts: [f64; 3]) -> Result<Self> {
        let (scope, is_bart) = (model.child(config.stacks[side].name), config.variant == Variant::Bart);
        let norm = |name, exists: bool| exists.then(|| scope.layer_norm(name, config.width, EPSILON)).transpose();
        let positions = || scope.embedding("embed_positions", config.positions + SPARE_POSITIONS, config.width);
        let block = |index| Block::new(&scope.child("layers").child(index), config, side, dropouts).map(Rc::new);
        Ok(Self {
            embed_positions: is_bart.then(positions).transpose()?,
            layernorm_embedding: norm("layernorm_embedding", is_bart)?,
            layers: (0..config.stacks[side].layers).map(block).collect::<Result<_>>()?,
            layer_norm: norm("layer_norm", config.variant == Variant::M2m100)?,
        })
    }
}

struct Bart {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    variant: Variant,
    padding_token: usize,
    embedding_scale: f64,
    dropout: f64,
}

impl Bart {
    fn run(
        &self,
        pass: &Pass,
        stack: &Stack,
        flow: &Flow,
        mut inputs: Vec<Tensor>,
        mask_type: MaskType,
    ) -> Result<Tensor> {
        let positions = match &stack.embed_positions {
            Some(table) => {
                learned_positions(table, flow.positions().map(|position| position + SPARE_POSITIONS).collect(), flow)?
            }
            None => self.sines(flow, inputs[0].dims::<2>()?[1])?.to_dtype(inputs[0].dtype())?,
        };
        let placed = inputs[0].scale(self.embedding_scale)?.add(&positions)?;
        inputs[0] = pass.dropout(&normed(stack.layernorm_embedding.as_ref(), placed)?, self.dropout)?;
        let reaches = (flow.within(mask_type)?, flow.across()?);
        for layer in &stack.layers {
            let (block, (within, across)) = (Rc::clone(layer), reaches.clone());
            let body = move |pass: &Pass, inputs: &[Tensor]| {
                Ok(vec![block.forward(pass, inputs, &within, across.as_deref())?])
            };
            inputs[0] = pass.around(&layer.unit, &inputs, body)?.remove(0);
        }
        normed(stack.layer_norm.as_ref(), inputs.remove(0))
    }

    /// The sines of each token's angles, and then their cosines. A table of them is looked up on the device.
    fn sines(&self, flow: &Flow, width: usize) -> Result<Tensor> {
        let (pairs, is_fairseq) = (width / 2, self.variant == Variant::M2m100);
        let positions = if is_fairseq { flow.positions_after(self.padding_token) } else { flow.positions().collect() };
        let first = positions.iter().copied().min().unwrap_or(0);
        let rows = padded_size(positions.iter().max().map_or(1, |last| last - first + 1), flow.device);
        let rate = 10_000_f64.ln() / if is_fairseq { pairs - 1 } else { pairs } as f64;
        let frequencies: Vec<f64> = (0..pairs).map(|pair| (-rate * pair as f64).exp()).collect();
        let mut table = vec![0.0_f32; rows * width];
        for (position, row) in
            (first..).zip(table.chunks_mut(width)).filter(|(at, _)| !is_fairseq || *at != self.padding_token)
        {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sine, cosine) = (position as f64 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (sine as f32, cosine as f32);
            }
        }
        let wanted = crate::example::indices(positions.into_iter().map(|position| position - first), flow.device)?;
        Tensor::from_slice(&table, &[rows, width], flow.device)?.index_select(0, &wanted)
    }
}

fn normed(norm: Option<&LayerNorm>, state: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&state),
        None => Ok(state),
    }
}

impl Architecture for Config {
    fn outline(&self) -> Outline {
        self.describe()
    }

    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let (scope, dropouts) = (root.child("model"), self.dropouts.map(|own| dropout.unwrap_or(own)));
        Ok(Box::new(Bart {
            shared: scope.embedding("shared", self.vocabulary, self.width)?.with_padding(Some(self.padding_token)),
            encoder: Stack::new(&scope, self, 0, dropouts)?,
            decoder: Stack::new(&scope, self, 1, dropouts)?,
            variant: self.variant,
            padding_token: self.padding_token,
            embedding_scale: if self.scales_embeddings { (self.width as f64).sqrt() } else { 1.0 },
            dropout: dropouts[0],
        }))
    }
}

impl Network for Bart {
    fn embedding(&self) -> &Embedding {
        &self.shared
    }

    fn encode(&self, pass: &Pass, flow: &Flow, embedded: &Tensor) -> Result<Tensor> {
        self.run(pass, &self.encoder, flow, vec![embedded.clone()], MaskType::Bidirectional)
    }

    fn decode(
        &self,
        pass: &Pass,
        flow: &Flow,
        embedded: &Tensor,
        memory: Option<&Tensor>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        let inputs = [embedded].into_iter().chain(memory).cloned().collect();
        select(&self.run(pass, &self.decoder, flow, inputs, MaskType::Causal)?, rows)
    }
}
