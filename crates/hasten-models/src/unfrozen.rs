//! Choosing the parameters to train, where the rest of a full model is frozen, and saving that rest.

use std::collections::BTreeSet;
use std::rc::Rc;

use hasten::internal::Entry;
use hasten::{Accelerator, DType, Parameters, Result, Tensor, WeightSource, refuse};

use crate::Pretrained;
use crate::lora::targets::{Pattern, is_pattern};
use crate::stored_weights::StoredWeights;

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

/// Mixed precision keeps frozen matrices in 16 bits. They are saved from their files instead, and so are not rounded.
pub(crate) struct FrozenSource {
    files: Rc<StoredWeights>,
    /// That of the trained parameters.
    dtype: DType,
}

impl FrozenSource {
    pub(crate) fn new(files: Rc<StoredWeights>, accelerator: &Accelerator) -> Self {
        Self { files, dtype: accelerator.precision().param_dtype() }
    }

    /// Gives what to save in place of the model's own entries and tensors.
    pub(crate) fn restore<'a>(
        &'a self,
        parameters: &Parameters,
        entries: &'a [Entry],
        tensors: &'a mut dyn Iterator<Item = Result<Tensor>>,
    ) -> (Vec<Entry>, impl Iterator<Item = Result<Tensor>> + 'a) {
        let frozen = parameters.all().filter(|parameter| !parameter.is_trainable());
        let mut names: BTreeSet<String> = frozen.map(|parameter| parameter.name().to_owned()).collect();
        names.retain(|name| self.files.shape(name).is_some());

        let mut restored_entries = entries.to_vec();
        for entry in restored_entries.iter_mut().filter(|entry| names.contains(&entry.name)) {
            entry.dtype = self.dtype;
        }
        let restored = entries.iter().zip(tensors).map(move |(entry, tensor)| {
            let tensor = tensor?;
            if !names.contains(&entry.name) {
                return Ok(tensor);
            }
            self.files.load(&entry.name, &entry.shape)?.to_dtype(self.dtype)
        });
        (restored_entries, restored)
    }
}
