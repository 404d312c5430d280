//! Sizing a model from its config, without PyTorch.

use hasten::ops::{AttentionShape, MaskType};
use hasten::{Quantization, Result};

use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape, SlidingAttention};
use crate::json_config::JsonConfig;
use crate::qat::rounded_layers;
use crate::quantized::StoredQuantization;
use crate::transformers::TransformersArchitecture;
use crate::{LoadOptions, Lora};

/// Roughly how large a model is in training.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct ModelSize {
    /// The elements of the model's matrices, the adapter's too.
    pub parameters: u64,
    /// The parameters that training changes.
    pub trained_parameters: u64,
    /// The parameters in the embedding table and the head.
    pub table_parameters: u64,
    /// The part of `table_parameters` that training changes.
    pub trained_table_parameters: u64,
    /// Whether the head is the embedding table.
    pub is_tied: bool,
    /// Whether ranks can divide the rows of those, which they cannot if transformers runs the model.
    pub has_divisible_tables: bool,
    /// The parameters in the blocks' linear layers, without any experts and the adapter.
    pub linear_parameters: u64,
    /// The floats that quantisation-aware training keeps for backward, of all blocks' weights.
    pub rounded_weight_floats: u64,
    /// The same for the head.
    pub rounded_head_floats: u64,
    /// Whether a run saves an adapter, and not the whole model.
    pub is_adapter: bool,
    /// The blocks that a token goes through.
    pub blocks: u64,
    /// The floats that one block keeps for backward, for each token.
    pub block_activations: u64,
    /// `block_activations` with hasten's own kernels, which keep no masks and fewer results.
    pub fused_block_activations: u64,
    /// The floats that pass from block to block, for each token.
    pub hidden_size: u64,
    /// The elements of the largest matrix.
    pub largest_matrix: u64,
    /// The logits for each trained token.
    pub vocab_size: u64,
    /// The attention heads of a block.
    pub num_heads: u64,
    /// The floats of a token's queries in a block, over all heads.
    pub query_size: u64,
    /// The floats that one block keeps in the KV cache, for each token.
    pub kv_cache_per_token: u64,
    /// The floats that generation keeps for a sequence in all recurrent layers, whatever its length.
    pub recurrent_state: u64,
    /// Whether the config says that the files are in 16 bits.
    pub is_stored_in_16_bits: bool,
    /// The quantisation of the frozen linear layers.
    pub quantization: Option<Quantization>,
    attention: AttentionShape,
    sliding_attention: Option<SlidingAttention>,
    is_encoder_decoder: bool,
}

impl ModelSize {
    pub(crate) fn of(spec: &ModelSpec, config: &JsonConfig, lora: Option<&Lora>, options: &LoadOptions) -> Self {
        let predicts_tokens = spec.lm_head_name().is_some();
        let table = elements(spec.vocab_size, spec.hidden_size);
        let is_tied = spec.tie_word_embeddings && !lora.is_some_and(|lora| lora.unties(spec));
        let table_parameters = if is_tied { table } else { table.saturating_mul(spec.tables().count() as u64) };
        let table_parameters = table_parameters.saturating_add(spec.other_table_parameters);
        let mut base_parameters = table_parameters;
        let mut largest_matrix = table.max(spec.other_table_parameters);
        let mut linear_parameters = 0_u64;
        for shape in &spec.projections {
            let matrix = weights_of(shape);
            if shape.kind == ProjectionKind::Linear {
                linear_parameters = linear_parameters.saturating_add(matrix);
            }
            base_parameters = base_parameters.saturating_add(matrix);
            largest_matrix = largest_matrix.max(matrix);
        }
        for elements in spec.transformers.iter().flat_map(TransformersArchitecture::other_parameters) {
            base_parameters = base_parameters.saturating_add(elements);
            largest_matrix = largest_matrix.max(elements);
        }
        let mut parameters = base_parameters;
        let mut trained_parameters = base_parameters;
        let mut trained_table_parameters = table_parameters;
        if let Some(lora) = lora {
            let lora_parameters = count_lora_parameters(lora, spec);
            let num_saved_tables = spec.tables().filter(|table| lora.saves(table)).count() as u64;
            trained_table_parameters =
                table.saturating_mul(if is_tied { num_saved_tables.min(1) } else { num_saved_tables });
            parameters = parameters.saturating_add(lora_parameters);
            trained_parameters = lora_parameters
                .saturating_add(trained_table_parameters)
                .saturating_add(count_saved_projections(lora, spec));
        }
        if let Some(names) = &options.unfrozen {
            let is_trained = |table: &&str| names.contains(*table);
            trained_table_parameters = table.saturating_mul(spec.tables().filter(is_trained).count() as u64);
            let layers = spec.projections.iter().filter(|shape| names.contains(&shape.weight_name()));
            trained_parameters = layers.map(weights_of).fold(trained_table_parameters, u64::saturating_add);
        }
        let mut rounded_weight_floats = 0;
        let mut rounded_head_floats = 0;
        let mut rounded_input_floats = 0;
        if let Some(qat) = options.qat {
            let floats = qat.floats_per_weight(lora.is_none());
            let layers = rounded_layers(spec, lora);
            let weights = layers.iter().copied().map(weights_of).fold(0, u64::saturating_add);
            rounded_weight_floats = weights.saturating_mul(floats);
            if qat.rounds_head(is_tied, lora.is_some()) {
                rounded_head_floats = table.saturating_mul(floats);
            }
            // Each layer keeps its input twice: rounded, and as it went into the clamp.
            let inputs = layers.iter().map(|shape| elements(2, shape.in_features)).fold(0, u64::saturating_add);
            rounded_input_floats = inputs / spec.num_layers.max(1) as u64;
        }
        let adapter_floats = lora.map_or(0, |lora| count_adapter_activations(lora, spec));
        let more_floats = rounded_input_floats.saturating_add(adapter_floats);
        let kv_dim = spec.kv_dim.unwrap_or(spec.hidden_size);
        let with_dropout = |shape: AttentionShape| options.dropout.map_or(shape, |rate| shape.with_dropout(rate > 0.0));
        Self {
            parameters,
            trained_parameters,
            table_parameters,
            trained_table_parameters,
            is_tied,
            has_divisible_tables: spec.transformers.is_none(),
            linear_parameters,
            rounded_weight_floats,
            rounded_head_floats,
            is_adapter: lora.is_some(),
            blocks: spec.num_layers as u64,
            block_activations: (spec.layer_activations as u64).saturating_add(more_floats),
            fused_block_activations: (spec.fused_layer_activations as u64).saturating_add(more_floats),
            hidden_size: spec.hidden_size as u64,
            largest_matrix,
            vocab_size: if predicts_tokens { spec.vocab_size as u64 } else { 0 },
            num_heads: spec.num_heads as u64,
            query_size: elements(spec.num_heads, spec.attention.head_dim()),
            kv_cache_per_token: if predicts_tokens { 2 * kv_dim as u64 } else { 0 },
            recurrent_state: spec.recurrent_state_size as u64,
            is_stored_in_16_bits: is_stored_in_16_bits(config, options),
            quantization: options.quantization,
            attention: with_dropout(spec.attention),
            sliding_attention: spec
                .sliding_attention
                .map(|sliding| SlidingAttention { shape: with_dropout(sliding.shape), ..sliding }),
            is_encoder_decoder: spec.is_encoder_decoder,
        }
    }

    /// The part that each stage of a pipeline has. Trained parameters are taken to be spread evenly over the blocks.
    pub(crate) fn by_stage(&self, spec: &ModelSpec, stages: usize) -> Result<Vec<Self>> {
        if stages == 1 {
            return Ok(vec![*self]);
        }
        let all_blocks = spec.parameters_of_blocks(0..spec.num_layers).max(1);
        let table = elements(spec.vocab_size, spec.hidden_size);
        let mut sizes = Vec::new();
        for (stage, layers) in spec.layers_by_stage(stages)?.into_iter().enumerate() {
            let fraction = spec.parameters_of_blocks(layers.clone()) as f64 / all_blocks as f64;
            let share = |whole: u64| (whole as f64 * fraction) as u64;
            let has_head = stage + 1 == stages;
            let table_parameters = match stage {
                0 => table.saturating_add(spec.other_table_parameters),
                _ if has_head => table,
                _ => 0,
            };
            let trained_table_parameters = table_parameters.min(self.trained_table_parameters);
            let in_blocks = share(self.parameters - self.table_parameters);
            let trained_in_blocks = share(self.trained_parameters.saturating_sub(self.trained_table_parameters));
            sizes.push(Self {
                parameters: in_blocks.saturating_add(table_parameters),
                trained_parameters: trained_in_blocks.min(in_blocks).saturating_add(trained_table_parameters),
                table_parameters,
                trained_table_parameters,
                linear_parameters: share(self.linear_parameters),
                rounded_weight_floats: share(self.rounded_weight_floats),
                rounded_head_floats: if has_head { self.rounded_head_floats } else { 0 },
                blocks: layers.len() as u64,
                vocab_size: if has_head { self.vocab_size } else { 0 },
                ..*self
            });
        }
        Ok(sizes)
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
        if self.num_heads == 0 {
            return Vec::new();
        }
        let Some(sliding) = self.sliding_attention.filter(|sliding| sliding.window < longest) else {
            return vec![("each block", self.attention)];
        };
        let has_one_size =
            sliding.shape.with_mask_type(MaskType::Causal) == self.attention.with_mask_type(MaskType::Causal);
        if has_one_size {
            return vec![("each block", sliding.shape)];
        }
        vec![("the blocks with a window", sliding.shape), ("the other blocks", self.attention)]
    }
}

fn is_stored_in_16_bits(config: &JsonConfig, options: &LoadOptions) -> bool {
    // Of the formats that weights are stored quantised in, only MXFP4 comes out in 16 bits.
    let dequantizes_to_fp32 = options.quantization.is_none()
        && matches!(StoredQuantization::of(config), Ok(Some(format)) if format != StoredQuantization::Mxfp4);
    // A wrapper's config may leave the type to its text model's.
    let text_config = config.get("text_config");
    let stated = ["dtype", "torch_dtype"].into_iter().find_map(|key| config.get(key).or_else(|| text_config?.get(key)));
    !dequantizes_to_fp32 && stated.is_some_and(|name| name == "bfloat16" || name == "float16")
}

fn elements(rows: usize, columns: usize) -> u64 {
    (rows as u64).saturating_mul(columns as u64)
}

fn weights_of(shape: &ProjectionShape) -> u64 {
    elements(shape.in_features, shape.out_features).saturating_mul(shape.num_matrices() as u64)
}

fn count_lora_parameters(lora: &Lora, spec: &ModelSpec) -> u64 {
    let mut count = 0_u64;
    for shape in lora.adapted(spec) {
        let matrices =
            elements(shape.num_matrices() * lora.rank_of(&shape.path), shape.in_features + shape.out_features);
        let magnitudes = if lora.dora { shape.out_features as u64 } else { 0 };
        count = count.saturating_add(matrices).saturating_add(magnitudes);
    }
    count
}

/// The floats that a block's adapters keep for each token: a dropped input each, and for DoRA an output.
fn count_adapter_activations(lora: &Lora, spec: &ModelSpec) -> u64 {
    let mut count = 0_u64;
    for shape in lora.adapted(spec).filter(|shape| shape.kind == ProjectionKind::Linear) {
        let input = if lora.dropout > 0.0 { shape.in_features as u64 } else { 0 };
        let output = if lora.dora { shape.out_features as u64 } else { 0 };
        count = count.saturating_add(input).saturating_add(output);
    }
    count / spec.num_layers.max(1) as u64
}

fn count_saved_projections(lora: &Lora, spec: &ModelSpec) -> u64 {
    let mut count = 0_u64;
    for shape in spec.projections.iter().filter(|shape| lora.saves(&shape.path)) {
        count = count.saturating_add(weights_of(shape));
    }
    count
}
