//! T5's only notion of position: a learned attention score for each head and each bucket of relative positions.
//!
//! Raffel et al., 2020, "Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer".

use hasten::layers::Embedding;
use hasten::ops::{MaskType, Packing};
use hasten::{Device, Result, Tensor};

use crate::batch::PackedBatch;
use crate::indices::index_tensor;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;

/// How distances are sorted into buckets: near ones exactly, far ones by their logarithm.
#[derive(Clone, Copy)]
pub(super) struct RelativeBuckets {
    num_buckets: usize,
    max_distance: usize,
}

impl RelativeBuckets {
    pub(super) fn read(config: &JsonConfig) -> Result<Self> {
        let num_buckets = config.size("relative_attention_num_buckets")?.unwrap_or(32);
        let max_distance = config.size("relative_attention_max_distance")?.unwrap_or(128);
        if num_buckets < 4 || max_distance <= num_buckets / 2 {
            return Err(config.error(format_args!(
                "relative_attention_num_buckets ({num_buckets}) must be at least 4, and \
                 relative_attention_max_distance ({max_distance}) more than half of it"
            )));
        }
        Ok(Self { num_buckets, max_distance })
    }

    /// The encoder gives half of the buckets to each direction. The decoder never looks ahead.
    fn relative_position_bucket(self, query: usize, key: usize, mask_type: MaskType) -> usize {
        if mask_type != MaskType::Bidirectional {
            return self.bucket_of_distance(query.saturating_sub(key), self.num_buckets);
        }
        let half = self.num_buckets / 2;
        let first_bucket = if key > query { half } else { 0 };
        first_bucket + self.bucket_of_distance(query.abs_diff(key), half)
    }

    fn bucket_of_distance(self, distance: usize, num_buckets: usize) -> usize {
        let max_exact = num_buckets / 2;
        if distance < max_exact {
            return distance;
        }
        // In 32 bits, as transformers does it: powers of two fall on the borders between buckets.
        let log_range = (self.max_distance as f64 / max_exact as f64).ln() as f32;
        let fraction = (distance as f32 / max_exact as f32).ln() / log_range;
        (max_exact + (fraction * (num_buckets - max_exact) as f32) as usize).min(num_buckets - 1)
    }
}

pub(super) struct PositionBias {
    relative_attention_bias: Embedding,
    buckets: RelativeBuckets,
    mask_type: MaskType,
}

impl PositionBias {
    pub(super) fn new(
        builder: &LayerBuilder,
        buckets: RelativeBuckets,
        num_heads: usize,
        mask_type: MaskType,
    ) -> Result<Self> {
        let relative_attention_bias = builder.embedding("relative_attention_bias", buckets.num_buckets, num_heads)?;
        Ok(Self { relative_attention_bias, buckets, mask_type })
    }

    /// The bias over `key_len` keys, in the form that this batch's attention takes best.
    pub(super) fn compute_bias(&self, batch: &PackedBatch, key_len: usize) -> Result<Tensor> {
        if batch.is_decoding() {
            self.by_query_and_key(batch.position_ids(), key_len, batch.device)
        } else if Packing::prefers_bias_by_distance(batch.device) {
            self.by_distance(key_len, batch.device)
        } else {
            self.by_query_and_key(0..key_len, key_len, batch.device)
        }
    }

    /// `[num_heads, 2 * length - 1]`, from the last query's first key to the first query's last.
    fn by_distance(&self, length: usize, device: Device) -> Result<Tensor> {
        let buckets: Vec<i64> = (0..2 * length - 1).map(|key| self.bucket(length - 1, key)).collect();
        self.relative_attention_bias.forward(&index_tensor(&buckets, device)?)?.transpose(0, 1)?.contiguous()
    }

    /// `[num_heads, queries, key_len]`, for queries at these positions. In decoding each is of another sequence.
    fn by_query_and_key(&self, queries: impl Iterator<Item = usize>, key_len: usize, device: Device) -> Result<Tensor> {
        let mut buckets = Vec::new();
        for query in queries {
            buckets.extend((0..key_len).map(|key| self.bucket(query, key)));
        }
        let buckets = index_tensor(&buckets, device)?.reshape(&[buckets.len() / key_len, key_len])?;
        self.relative_attention_bias.forward(&buckets)?.permute(&[2, 0, 1])?.contiguous()
    }

    fn bucket(&self, query: usize, key: usize) -> i64 {
        self.buckets.relative_position_bucket(query, key, self.mask_type) as i64
    }
}
