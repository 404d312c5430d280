//! The layers that BART's and BERT's families share.

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::AttentionOptions;
use hasten::{Pass, Result, Tensor, refuse};

use crate::activation::{self, Activation};
use crate::example::indices;
use crate::fields::Fields;
use crate::flow::{Flow, Reach};
use crate::scope::{Projection, Scope};

pub(super) struct MultiHead {
    /// For queries, keys, values and the output.
    projections: [Projection; 4],
    head_width: usize,
    terms: AttentionOptions,
}

impl MultiHead {
    pub(super) fn new(scope: &Scope, names: [&str; 4], head_width: usize, dropout: f64) -> Result<Self> {
        let [queries, keys, values, output] = names.map(|name| scope.projection(name, true));
        let terms = AttentionOptions::new((head_width as f64).sqrt().recip(), dropout);
        Ok(Self { projections: [queries?, keys?, values?, output?], head_width, terms })
    }

    pub(super) fn forward(&self, pass: &Pass, input: &Tensor, reach: &Reach) -> Result<Tensor> {
        let [query, key, value, output] = &self.projections;
        let heads = Projection::forward_to_heads(pass, input, [query, key, value], self.head_width)?;
        output.forward(pass, &reach.attend(pass, heads, &self.terms)?)
    }

    /// Attends to an encoder's output.
    pub(super) fn forward_across(&self, pass: &Pass, input: &Tensor, memory: &Tensor, reach: &Reach) -> Result<Tensor> {
        let [query, key, value, output] = &self.projections;
        let [queries] = Projection::forward_to_heads(pass, input, [query], self.head_width)?;
        let keys_and_values = |pass: &Pass| Projection::forward_to_heads(pass, memory, [key, value], self.head_width);
        output.forward(pass, &reach.attend_across(pass, &queries, keys_and_values, &self.terms)?)
    }
}

pub(super) struct FeedForward {
    projections: [Projection; 2],
    activation: Activation,
    dropout: f64,
}

impl FeedForward {
    pub(super) fn new(scope: &Scope, [up, down]: [&str; 2], activation: Activation, dropout: f64) -> Result<Self> {
        Ok(Self { projections: [scope.projection(up, true)?, scope.projection(down, true)?], activation, dropout })
    }

    pub(super) fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let inner = self.activation.forward(&self.projections[0].forward(pass, input)?)?;
        self.projections[1].forward(pass, &pass.dropout(&inner, self.dropout)?)
    }
}

/// Adds a layer's output to its input, with a norm before the layer or after the sum.
pub(super) struct Residual {
    pub(super) norm: LayerNorm,
    pub(super) norms_first: bool,
    pub(super) dropout: f64,
}

impl Residual {
    pub(super) fn around(
        &self,
        pass: &Pass,
        state: &Tensor,
        layer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if self.norms_first {
            return state.add(&pass.dropout(&layer(&self.norm.forward(state)?)?, self.dropout)?);
        }
        self.norm.forward(&state.add(&pass.dropout(&layer(state)?, self.dropout)?)?)
    }
}

/// The rows of a learned table of positions.
pub(super) fn learned_positions(table: &Embedding, positions: Vec<usize>, flow: &Flow) -> Result<Tensor> {
    // An accelerator would not check the index, or would end the process.
    if positions.iter().any(|position| *position >= table.weight().shape()[0]) {
        refuse!("a text of {} tokens is longer than this model has positions for", flow.longest());
    }
    table.forward(&indices(positions, flow.device)?)
}

pub(super) fn read_activation(config: &Fields, key: &str, default: &str) -> Result<Activation> {
    activation::by_name(config.text(key)?.as_deref().unwrap_or(default))
        .ok_or_else(|| config.unsupported(key, activation::NAMES))
}

pub(super) fn read_heads(config: &Fields, key: &str, width: usize) -> Result<usize> {
    let heads = config.required(key, Fields::size)?;
    if !width.is_multiple_of(heads) {
        return Err(config.error(format_args!("{key} ({heads}) does not divide the model's width ({width})")));
    }
    Ok(heads)
}

pub(super) fn read_token(config: &Fields, key: &str, vocabulary: usize) -> Result<Option<usize>> {
    match config.integer(key)? {
        Some(id) if !(0..vocabulary as i64).contains(&id) => {
            Err(config.error(format_args!("{key} ({id}) is outside vocab_size ({vocabulary})")))
        }
        id => Ok(id.map(|id| id as usize)),
    }
}
