//! The trials of the operations that run along each sequence.

use super::Trial;
use crate::ops::{Activation, GatedDelta, causal_conv1d, gated_delta_rule};
use crate::{DType, Result};

impl Trial {
    /// Even the small trial has a sequence of several chunks.
    fn seq_lens(&self) -> &'static [usize] {
        self.by_size(&[70, 1, 4], &[200, 1, 67, 130])
    }

    pub(super) fn causal_conv(&self) -> Result<f64> {
        let channels = self.by_size(24, 600);
        let input = self.leaf(&[self.seq_lens().iter().sum(), channels])?;
        let weight = self.leaf(&[channels, 4])?;
        let bias = self.leaf(&[channels])?;
        self.compare(&[&input, &weight, &bias], || {
            Ok(vec![
                causal_conv1d(&input, &weight, Some(&bias), self.seq_lens(), None)?,
                causal_conv1d(&input, &weight, None, self.seq_lens(), Some(Activation::Silu))?,
            ])
        })
    }

    pub(super) fn gated_delta(&self) -> Result<f64> {
        let seq_lens = self.seq_lens();
        let tokens = seq_lens.iter().sum();
        let [k_dim, v_dim] = self.by_size([24, 16], [128, 128]);
        let leaves @ [query, key, value, decay_logits, beta_logits] = &[
            self.leaf(&[tokens, 1, k_dim])?,
            self.leaf(&[tokens, 1, k_dim])?,
            self.leaf(&[tokens, 2, v_dim])?,
            self.leaf(&[tokens, 2])?,
            self.leaf(&[tokens, 2])?,
        ];
        let initial_state = self.random_in(&[seq_lens.len(), 2, k_dim, v_dim], DType::F32)?;
        let rule = || {
            // A decay so slow that the state still counts a chunk later.
            let log_decay = &decay_logits.exp()?.scale(-0.02)?;
            let inputs = GatedDelta { query, key, value, log_decay, beta: &beta_logits.sigmoid()? };
            gated_delta_rule(&inputs, seq_lens, Some(&initial_state), true)
        };
        let output_distance = self.compare(&leaves.each_ref(), || Ok(vec![rule()?.0]))?;
        let state_distance = self.compare(&[], || Ok(rule()?.1.into_iter().collect()))?;
        Ok(output_distance.max(state_distance))
    }
}
