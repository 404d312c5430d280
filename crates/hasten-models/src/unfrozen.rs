//! Choosing the parameters to train, where the rest of a full model is frozen.

use std::collections::BTreeSet;

use hasten::{Result, refuse};

use crate::Pretrained;
use crate::lora::targets::{Pattern, is_pattern};

impl Pretrained {
    /// The parameters of the last `count` blocks, or if that is negative of the first ones.
    pub fn parameters_of_blocks(&self, count: isize) -> Result<BTreeSet<String>> {
        let names = self.spec.parameter_shapes.keys();
        let Some(last) = names.clone().filter_map(|name| block_of(name)).max() else {
            refuse!("this model has no numbered blocks. Name the parameters to train.");
        };
        if self.spec.is_encoder_decoder {
            refuse!("an encoder-decoder has two stacks of blocks. Name the parameters to train.");
        }
        let is_chosen = |block: usize| (if count < 0 { block } else { last - block }) < count.unsigned_abs();
        Ok(names.filter(|name| block_of(name).is_some_and(is_chosen)).cloned().collect())
    }

    /// The parameters of the modules called `target`, or those whose whole names it matches as a regular expression.
    pub fn parameters_named(&self, target: &str) -> Result<BTreeSet<String>> {
        let spec = &self.spec;
        let own_head = if spec.tie_word_embeddings { None } else { spec.lm_head_name() };
        let pattern = if is_pattern(target) { Some(Pattern::new(target)?) } else { None };
        let mut names = BTreeSet::new();
        for name in spec.parameter_shapes.keys().map(String::as_str).chain(own_head) {
            let matches = match &pattern {
                Some(pattern) => pattern.matches(name)?,
                None => format!(".{name}.").contains(&format!(".{target}.")),
            };
            if matches {
                names.insert(name.to_owned());
            }
        }
        if names.is_empty() {
            let table = spec.embedding_name();
            let tie = if spec.tied_head_name().is_some() { ", which is also the head" } else { "" };
            refuse!("`{target}` matches no parameter. Name a module, or match whole names such as {table}{tie}.");
        }
        Ok(names)
    }
}

/// The first number in a parameter's dotted name.
fn block_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|segment| segment.parse().ok())
}
