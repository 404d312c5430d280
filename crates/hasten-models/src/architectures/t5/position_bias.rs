//! T5's only notion of position: a learned score for each head and each class of distance.

use hasten::layers::Embedding;
use hasten::ops::MaskType;
use hasten::{Device, Result, Tensor};

use crate::example::vector;
use crate::fields::Fields;
use crate::scope::Scope;

/// How distances are sorted into classes: near ones exactly, far ones by their logarithm.
#[derive(Clone, Copy)]
pub(super) struct Distances {
    classes: usize,
    farthest: usize,
}

impl Distances {
    pub(super) fn read(config: &Fields) -> Result<Self> {
        let classes = config.size("relative_attention_num_buckets")?.unwrap_or(32);
        let farthest = config.size("relative_attention_max_distance")?.unwrap_or(128);
        if classes < 4 || farthest <= classes / 2 {
            return Err(config.error(format_args!(
                "relative_attention_num_buckets ({classes}) must be at least 4, and relative_attention_max_distance \
                 ({farthest}) more than half of it"
            )));
        }
        Ok(Self { classes, farthest })
    }

    /// The encoder gives half of the classes to each direction. The decoder never looks ahead.
    fn class(self, query: usize, key: usize, mask_type: MaskType) -> usize {
        if mask_type != MaskType::Bidirectional {
            return self.class_among(self.classes, query.saturating_sub(key));
        }
        let half = self.classes / 2;
        self.class_among(half, query.abs_diff(key)) + if key > query { half } else { 0 }
    }

    fn class_among(self, classes: usize, distance: usize) -> usize {
        let exact = classes / 2;
        if distance < exact {
            return distance;
        }
        // In 32 bits, as transformers does it: powers of two fall on the borders between classes.
        let share = (distance as f32 / exact as f32).ln() / (self.farthest as f64 / exact as f64).ln() as f32;
        (exact + (share * (classes - exact) as f32) as usize).min(classes - 1)
    }
}

pub(super) struct PositionBias {
    table: Embedding,
    distances: Distances,
}

impl PositionBias {
    pub(super) fn new(scope: &Scope, distances: Distances, heads: usize) -> Result<Self> {
        Ok(Self { table: scope.embedding("relative_attention_bias", distances.classes, heads)?, distances })
    }

    /// `[heads, 2 * length - 1]`, from the last query's first key to the first query's last.
    pub(super) fn by_distance(&self, length: usize, mask_type: MaskType, device: Device) -> Result<Tensor> {
        let classes = (0..2 * length - 1).map(|key| self.distances.class(length - 1, key, mask_type) as i64);
        self.table.forward(&vector(&classes.collect::<Vec<_>>(), device)?)?.transpose(0, 1)?.contiguous()
    }

    /// `[heads, queries, keys]`.
    pub(super) fn scores(
        &self,
        queries: std::ops::Range<usize>,
        keys: usize,
        mask_type: MaskType,
        device: Device,
    ) -> Result<Tensor> {
        let shape = [queries.len(), keys];
        let classes =
            queries.flat_map(|query| (0..keys).map(move |key| self.distances.class(query, key, mask_type) as i64));
        self.table
            .forward(&vector(&classes.collect::<Vec<_>>(), device)?.reshape(&shape)?)?
            .permute(&[2, 0, 1])?
            .contiguous()
    }
}
