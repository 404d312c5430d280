//! The position embeddings of BART's family.

use hasten::layers::Embedding;
use hasten::ops::padded_size;
use hasten::{Result, Tensor};

use super::{Config, Variant};
use crate::architectures::layers::embed_positions;
use crate::batch::PackedBatch;
use crate::indices::padded_index_tensor;
use crate::layer_builder::LayerBuilder;

/// BART's table starts with this many rows that nothing uses.
const LEARNED_OFFSET: usize = 2;

pub(super) enum PositionEmbedding {
    Learned(Embedding),
    Sinusoidal,
    /// Positions start after `padding_idx`, whose own row is zero.
    FairseqSinusoidal {
        padding_idx: usize,
    },
}

impl PositionEmbedding {
    pub(super) fn new(builder: &LayerBuilder, config: &Config) -> Result<Self> {
        Ok(match config.variant {
            Variant::Bart => {
                let rows = config.max_position_embeddings + LEARNED_OFFSET;
                Self::Learned(builder.embedding("embed_positions", rows, config.d_model)?)
            }
            Variant::Marian => Self::Sinusoidal,
            Variant::M2m100 => Self::FairseqSinusoidal { padding_idx: config.pad_token_id },
        })
    }

    /// What to add to `inputs_embeds`.
    pub(super) fn forward(&self, batch: &PackedBatch, inputs_embeds: &Tensor) -> Result<Tensor> {
        let [_, d_model] = inputs_embeds.dims()?;
        let sinusoids = match *self {
            Self::Learned(ref table) => {
                let position_ids = batch.position_ids().map(|position| position + LEARNED_OFFSET).collect();
                return embed_positions(table, position_ids, batch);
            }
            Self::Sinusoidal => sinusoids(batch, d_model, None)?,
            Self::FairseqSinusoidal { padding_idx } => sinusoids(batch, d_model, Some(padding_idx))?,
        };
        sinusoids.to_dtype(inputs_embeds.dtype())
    }
}

/// The sines of each token's angles, and then their cosines.
///
/// The host makes a table for only the positions in the batch, and the device looks the tokens up in it.
fn sinusoids(batch: &PackedBatch, d_model: usize, fairseq_padding_idx: Option<usize>) -> Result<Tensor> {
    let half_dim = d_model / 2;
    let position_ids = match fairseq_padding_idx {
        Some(padding_idx) => batch.fairseq_position_ids(padding_idx),
        None => batch.position_ids().collect(),
    };
    // fairseq's last frequency is exactly 1 / 10000.
    let steps = if fairseq_padding_idx.is_some() { half_dim - 1 } else { half_dim };
    let log_step = 10_000_f64.ln() / steps as f64;
    let inv_freq: Vec<f64> = (0..half_dim).map(|pair| (-log_step * pair as f64).exp()).collect();

    let first = position_ids.iter().copied().min().unwrap_or(0);
    let last = position_ids.iter().copied().max().unwrap_or(0);
    let rows = padded_size(last - first + 1, batch.device);
    let mut table = vec![0.0_f32; rows * d_model];
    for (position, row) in (first..).zip(table.chunks_mut(d_model)) {
        if Some(position) == fairseq_padding_idx {
            continue;
        }
        for (pair, frequency) in inv_freq.iter().enumerate() {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            row[pair] = sin as f32;
            row[half_dim + pair] = cos as f32;
        }
    }
    let token_rows = padded_index_tensor(position_ids.into_iter().map(|position| position - first), batch.device)?;
    Tensor::from_slice(&table, &[rows, d_model], batch.device)?.index_select(0, &token_rows)
}
