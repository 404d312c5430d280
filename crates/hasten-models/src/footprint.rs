//! Sizing a model from its config, without PyTorch.

use hasten::Quantization;
use hasten::ops::{AttentionShape, MaskType};

use crate::architectures::Outline;
use crate::fields::Fields;
use crate::{LoadOptions, Lora};

/// Roughly how large a model is in training.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// The elements of its matrices, the adapter's too.
    pub parameters: u64,
    /// Those that training changes.
    pub trained_parameters: u64,
    /// Those in the embedding table and the head, which are never sharded or split.
    pub table_parameters: u64,
    /// The blocks that a token goes through.
    pub blocks: u64,
    /// The floats that one block keeps for backward, for each token.
    pub block_activations: u64,
    /// The same with the CPU's kernels, which keep no masks and no scores.
    pub fused_block_activations: u64,
    /// The floats that pass from block to block, for each token.
    pub width: u64,
    /// The elements of its largest matrix.
    pub largest_matrix: u64,
    /// The logits for each trained token.
    pub vocabulary: u64,
    /// The attention heads of a block.
    pub heads: u64,
    /// The floats that one block caches in generation, for each token.
    pub cached: u64,
    /// Whether its config says that its files are in 16 bits.
    pub is_stored_in_halves: bool,
    /// That of its frozen linear layers.
    pub quantization: Option<Quantization>,
    attention: AttentionShape,
    window: Option<usize>,
    is_encoder_decoder: bool,
}

impl Footprint {
    pub(crate) fn of(outline: &Outline, config: &Fields, lora: Option<&Lora>, options: &LoadOptions) -> Self {
        let is_classifier = !outline.label_layers.is_empty();
        let total = |sizes: &mut dyn Iterator<Item = [usize; 2]>| {
            sizes.fold(0_u64, |total, [rows, columns]| {
                total.saturating_add((rows as u64).saturating_mul(columns as u64))
            })
        };
        let tables = std::iter::repeat_n(
            [outline.vocabulary, outline.width],
            if outline.may_tie_head || is_classifier { 1 } else { 2 },
        );
        let base =
            total(&mut outline.projections.iter().map(|shape| [shape.inputs, shape.outputs]).chain(tables.clone()));
        let adapter =
            lora.map(|lora| total(&mut lora.adapted(outline).map(|shape| [lora.rank, shape.inputs + shape.outputs])));
        Self {
            parameters: base.saturating_add(adapter.unwrap_or(0)),
            trained_parameters: adapter.unwrap_or(base),
            table_parameters: total(&mut tables.clone()),
            blocks: outline.blocks as u64,
            block_activations: outline.block_activations as u64,
            fused_block_activations: outline.fused_block_activations as u64,
            width: outline.width as u64,
            largest_matrix: (outline.projections.iter().map(|shape| [shape.inputs, shape.outputs]))
                .chain([[outline.vocabulary, outline.width]])
                .map(|[rows, columns]| (rows as u64).saturating_mul(columns as u64))
                .fold(0, u64::max),
            vocabulary: if is_classifier { 0 } else { outline.vocabulary as u64 },
            heads: outline.heads as u64,
            cached: if is_classifier { 0 } else { 2 * outline.key_width.unwrap_or(outline.width) as u64 },
            is_stored_in_halves: ["dtype", "torch_dtype"]
                .into_iter()
                .any(|key| config.get(key).is_some_and(|name| name == "bfloat16" || name == "float16")),
            quantization: options.quantization,
            attention: options.dropout.map_or(outline.attention, |rate| outline.attention.with_dropout(rate > 0.0)),
            window: outline.window,
            is_encoder_decoder: outline.is_encoder_decoder,
        }
    }

    /// Each kind of attention that training runs on examples of up to `longest` tokens, with where it is.
    #[doc(hidden)]
    pub fn attention(&self, longest: usize) -> Vec<(&'static str, AttentionShape)> {
        if self.is_encoder_decoder {
            return vec![
                ("the encoder", self.attention),
                ("the decoder", self.attention.with_mask_type(MaskType::Causal)),
                ("cross-attention", self.attention.with_bias(false)),
            ];
        }
        match self.window {
            Some(window) if window < longest => {
                vec![("each block", self.attention.with_mask_type(MaskType::SlidingWindow(window)))]
            }
            _ => vec![("each block", self.attention)],
        }
    }
}
