//! BERT, RoBERTa and DistilBERT, with a head on each text's first token.

mod config;

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm, Linear};
use hasten::ops::MaskType;
use hasten::{Pass, Result, Tensor, Unit};

use self::config::Kind;
pub(super) use self::config::{BERT, Config, DISTILBERT, ROBERTA};
use super::parts::{FeedForward, MultiHead, Residual, learned_positions};
use super::{Architecture, Network, Outline};
use crate::example::indices;
use crate::flow::{Flow, Reach};
use crate::scope::Scope;

struct Block {
    unit: Unit,
    attention: (Residual, MultiHead),
    feed_forward: (Residual, FeedForward),
}

impl Block {
    fn new(scope: &Scope, config: &Config, [dropout, of_attention, _]: [f64; 3]) -> Result<Self> {
        let (unit, scope) = scope.start_unit();
        let [queries, keys, values, output, up, down] = config.variant.projections;
        let residual = |at: usize, dropout| {
            scope.layer_norm(config.variant.norms[at], config.width, config.epsilon).map(|norm| Residual {
                norm,
                norms_first: false,
                dropout,
            })
        };
        let attention =
            MultiHead::new(&scope, [queries, keys, values, output], config.width / config.heads, of_attention)?;
        Ok(Self {
            unit,
            attention: (residual(0, if config.variant.kind == Kind::Distilled { 0.0 } else { dropout })?, attention),
            feed_forward: (residual(1, dropout)?, FeedForward::new(&scope, [up, down], config.activation, 0.0)?),
        })
    }

    fn forward(&self, pass: &Pass, state: &Tensor, reach: &Reach) -> Result<Tensor> {
        let state = self.attention.0.around(pass, state, |input| self.attention.1.forward(pass, input, reach))?;
        self.feed_forward.0.around(pass, &state, |input| self.feed_forward.1.forward(pass, input))
    }
}

struct Bert {
    variant: &'static config::Variant,
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Option<Embedding>,
    norm: LayerNorm,
    layers: Vec<Rc<Block>>,
    head: [Linear; 2],
    dropouts: [f64; 3],
    /// If positions are counted from after it.
    padding_token: Option<usize>,
}

impl Architecture for Config {
    fn outline(&self) -> Outline {
        self.describe()
    }

    fn build(&self, root: &Scope, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let Self { variant, width, .. } = *self;
        let (scope, dropouts) =
            (root.child(variant.prefix.trim_end_matches('.')), self.dropouts.map(|own| dropout.unwrap_or(own)));
        let (tables, padding_token) =
            (scope.child("embeddings"), (variant.kind == Kind::Roberta).then_some(self.padding_token));
        let types = || tables.embedding("token_type_embeddings", self.token_types, width);
        let block = |index| Block::new(&scope.child(variant.stack).child(index), self, dropouts).map(Rc::new);
        Ok(Box::new(Bert {
            variant,
            word_embeddings: tables
                .embedding("word_embeddings", self.vocabulary, width)?
                .with_padding(Some(self.padding_token)),
            position_embeddings: tables
                .embedding("position_embeddings", self.positions, width)?
                .with_padding(padding_token),
            token_type_embeddings: (self.token_types > 0).then(types).transpose()?,
            norm: tables.layer_norm("LayerNorm", width, self.epsilon)?,
            layers: (0..self.layers).map(block).collect::<Result<_>>()?,
            head: [
                root.label_layer(variant.label_layers[0], width, Some(width))?,
                root.label_layer(variant.label_layers[1], width, None)?,
            ],
            dropouts,
            padding_token,
        }))
    }
}

impl Network for Bert {
    fn embedding(&self) -> &Embedding {
        &self.word_embeddings
    }

    fn classify(&self, pass: &Pass, flow: &Flow, embedded: &Tensor, second_starts: &[usize]) -> Result<Tensor> {
        let positions =
            self.padding_token.map_or_else(|| flow.positions().collect(), |padding| flow.positions_after(padding));
        let mut state = embedded.add(&learned_positions(&self.position_embeddings, positions, flow)?)?;
        if let Some(table) = &self.token_type_embeddings {
            let last_type = table.weight().shape()[0] - 1;
            let types = flow
                .lengths
                .iter()
                .zip(second_starts)
                .flat_map(|(length, second)| (0..*length).map(|at| usize::from(at >= *second)));
            state = state.add(&table.forward(&indices(types.map(|kind| kind.min(last_type)), flow.device)?)?)?;
        }
        let (mut state, reach) =
            (pass.dropout(&self.norm.forward(&state)?, self.dropouts[0])?, flow.within(MaskType::Bidirectional)?);
        for layer in &self.layers {
            let (block, reach) = (Rc::clone(layer), Rc::clone(&reach));
            state = pass
                .around(&layer.unit, &[state], move |pass, inputs| Ok(vec![block.forward(pass, &inputs[0], &reach)?]))?
                .remove(0);
        }

        // From here on each text is one row.
        let pass = pass.packed(&vec![1; flow.lengths.len()]);
        let first_rate = if self.variant.kind == Kind::Roberta { self.dropouts[2] } else { 0.0 };
        let firsts = pass.dropout(&state.index_select(0, &flow.rows(|_| 0)?)?, first_rate)?;
        let pooled = (self.variant.head_activation)(&self.head[0].forward(&firsts)?)?;
        self.head[1].forward(&pass.dropout(&pooled, self.dropouts[2])?)?.narrow(0, 0, flow.lengths.len())
    }
}
