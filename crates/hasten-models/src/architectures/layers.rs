//! The layers of the original Transformer, which BART, BERT and GPT-2 share under different names.

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::{Activation, AttentionOptions};
use hasten::{Pass, Result, Tensor, refuse};

use crate::batch::{AttentionMetadata, PackedBatch};
use crate::indices::padded_index_tensor;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

pub(super) struct MultiHeadAttention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    out_proj: Projection,
    layer_idx: usize,
    head_dim: usize,
    options: AttentionOptions,
}

impl MultiHeadAttention {
    /// The names are the checkpoint's for the four projections.
    pub(super) fn new(
        builder: &LayerBuilder,
        [q_proj, k_proj, v_proj, out_proj]: [&str; 4],
        layer_idx: usize,
        hidden_size: usize,
        head_dim: usize,
        dropout: f64,
    ) -> Result<Self> {
        Ok(Self {
            q_proj: builder.projection(q_proj, hidden_size, hidden_size, true)?,
            k_proj: builder.projection(k_proj, hidden_size, hidden_size, true)?,
            v_proj: builder.projection(v_proj, hidden_size, hidden_size, true)?,
            out_proj: builder.projection(out_proj, hidden_size, hidden_size, true)?,
            layer_idx,
            head_dim,
            options: AttentionOptions::new((head_dim as f64).sqrt().recip(), dropout),
        })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor, metadata: &AttentionMetadata) -> Result<Tensor> {
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let qkv = Projection::forward_to_heads(pass, hidden_states, projections, self.head_dim)?;
        let attn_output = metadata.attend(pass, self.layer_idx, qkv, &self.options)?;
        self.out_proj.forward(pass, &attn_output)
    }

    pub(super) fn forward_cross(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
        metadata: &AttentionMetadata,
    ) -> Result<Tensor> {
        let [query] = Projection::forward_to_heads(pass, hidden_states, [&self.q_proj], self.head_dim)?;
        let project_kv = |pass: &Pass, input: &Tensor| {
            Projection::forward_to_heads(pass, input, [&self.k_proj, &self.v_proj], self.head_dim)
        };
        let attn_output = metadata.attend_to_encoder(
            pass,
            self.layer_idx,
            query,
            encoder_hidden_states,
            project_kv,
            &self.options,
        )?;
        self.out_proj.forward(pass, &attn_output)
    }
}

pub(super) struct FeedForward {
    fc1: Projection,
    fc2: Projection,
    act_fn: Activation,
    activation_dropout: f64,
}

impl FeedForward {
    /// The names are the checkpoint's for the two projections.
    pub(super) fn new(
        builder: &LayerBuilder,
        [fc1, fc2]: [&str; 2],
        hidden_size: usize,
        intermediate_size: usize,
        act_fn: Activation,
        activation_dropout: f64,
    ) -> Result<Self> {
        Ok(Self {
            fc1: builder.projection(fc1, hidden_size, intermediate_size, true)?,
            fc2: builder.projection(fc2, intermediate_size, hidden_size, true)?,
            act_fn,
            activation_dropout,
        })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor) -> Result<Tensor> {
        let intermediate = self.act_fn.forward(&self.fc1.forward(pass, hidden_states)?)?;
        self.fc2.forward(pass, &pass.dropout(&intermediate, self.activation_dropout)?)
    }
}

#[derive(Clone, Copy)]
pub(super) enum NormPosition {
    /// `x + sublayer(norm(x))`
    Pre,
    /// `norm(x + sublayer(x))`
    Post,
}

/// A residual connection around a sublayer, with its norm and the dropout of the sublayer's output.
pub(super) struct Residual {
    pub(super) norm: LayerNorm,
    pub(super) norm_position: NormPosition,
    pub(super) dropout: f64,
}

impl Residual {
    pub(super) fn around(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        sublayer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        match self.norm_position {
            NormPosition::Pre => {
                let output = sublayer(&self.norm.forward(hidden_states)?)?;
                hidden_states.add(&pass.dropout(&output, self.dropout)?)
            }
            NormPosition::Post => {
                let output = sublayer(hidden_states)?;
                self.norm.forward(&hidden_states.add(&pass.dropout(&output, self.dropout)?)?)
            }
        }
    }
}

/// Looks positions up in a learned table.
pub(super) fn embed_positions(table: &Embedding, position_ids: Vec<usize>, batch: &PackedBatch) -> Result<Tensor> {
    // An accelerator would not check the index, or would end the process.
    if position_ids.iter().any(|position| *position >= table.weight().shape()[0]) {
        refuse!("a text of {} tokens is longer than this model has positions for", batch.max_seq_len());
    }
    table.forward(&padded_index_tensor(position_ids, batch.device)?)
}
