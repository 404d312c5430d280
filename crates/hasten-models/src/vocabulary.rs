//! Adding tokens to a model, and finding how many an adapter's model had.

use std::ops::Range;
use std::rc::Rc;

use hasten::{Result, bug, refuse};
use serde_json::{Map, Value};

use crate::architectures::{self, ModelSpec};
use crate::lora::peft;
use crate::weights::Weights;
use crate::{Lora, Pretrained, hub_error};

/// How a model's vocabulary differs from the one that its files were saved with.
#[derive(Clone)]
pub(crate) struct Vocabulary {
    /// The rows of the base model's tables.
    pub(crate) base_size: usize,
    /// The rows that no token has had until now, whether they were spare or the tables have grown.
    pub(crate) new_rows: Range<usize>,
    /// The tokens that were added, of which some may have had a row already.
    added: Vec<u32>,
}

impl Vocabulary {
    pub(crate) fn of(spec: &ModelSpec) -> Self {
        Self { base_size: spec.vocab_size, new_rows: 0..0, added: Vec::new() }
    }

    /// Has an adapter train the added tokens' rows. It is saved without the frozen tables, so it would otherwise lose them.
    pub(crate) fn train_added_tokens(&self, lora: &mut Lora, spec: &ModelSpec) {
        let new_rows = self.new_rows.clone().map(|row| row as u32);
        for token in self.added.iter().copied().chain(new_rows) {
            // Single rows can be trained only in a table that one stack reads.
            if spec.is_encoder_decoder {
                for table in spec.tables() {
                    lora.save_table(table);
                }
            } else if !lora.trained_tokens.contains(&token) {
                lora.trained_tokens.push(token);
            }
        }
    }
}

impl Pretrained {
    /// Adds tokens to the tokenizer, also in what is saved, and gives their ids. One that it has already keeps its row.
    ///
    /// A new token takes a spare row of the embedding table and the head, or else they grow. Its rows start at the mean
    /// of the others, and are trained, also beside an adapter.
    pub fn add_tokens(&mut self, tokens: &[String]) -> Result<Vec<u32>> {
        let Some(tokenizer) = Rc::get_mut(&mut self.tokenizer) else {
            bug!("tokens must be added before the weights are loaded");
        };
        let old_length = tokenizer.num_ids();
        let ids = tokenizer.add_tokens(tokens).map_err(hub_error)?;
        let new_length = tokenizer.num_ids();

        let end = ids.iter().map(|id| *id as usize + 1).max().unwrap_or(0);
        if new_length > old_length || end > self.spec.vocab_size {
            // A tokenizer may have more tokens than the table has rows.
            let start = old_length.min(self.spec.vocab_size);
            let earlier = &self.vocabulary.new_rows;
            self.vocabulary.new_rows = if earlier.is_empty() { start..end } else { earlier.start..end };
            self.set_vocab_size(self.spec.vocab_size.max(end))?;
        }
        self.vocabulary.added.extend(&ids);
        Ok(ids)
    }

    /// Gives the tables the size that they had when a saved adapter was trained, which its config does not state.
    pub(crate) fn resize_for_adapter(&mut self) -> Result<()> {
        let Some(adapter) = &self.adapter else { return Ok(()) };
        let lora = &adapter.config;
        let spec = &self.spec;
        let mut vocab_size = spec.vocab_size;
        while lora.trained_tokens.contains(&(vocab_size as u32)) {
            vocab_size += 1;
        }

        // Opening a model reads no weights, unless the adapter may hold a table of another size.
        let may_hold_table = !lora.trained_tokens.is_empty()
            || spec.tables().any(|table| lora.saves(table))
            || self.tokenizer.num_ids() != spec.vocab_size;
        let has = |file| adapter.files.contains(file).map_err(hub_error);
        if may_hold_table && (has(peft::WEIGHTS_FILE)? || has(peft::PICKLED_FILE)?) {
            let weights = Weights::of_adapter(&adapter.files, &self.spec)?;
            if let Some(&[rows, _]) = spec.tables().find_map(|table| weights.shape(table)) {
                vocab_size = rows;
            }
        }
        self.set_vocab_size(vocab_size)
    }

    fn set_vocab_size(&mut self, vocab_size: usize) -> Result<()> {
        if vocab_size == self.spec.vocab_size {
            return Ok(());
        }
        let text_config = self.config.object("text_config")?.unwrap_or_else(|| self.config.clone());
        if text_config.get("hidden_size_per_layer_input").is_some_and(|size| size != 0) {
            refuse!(
                "the tables of {} cannot be resized, because its layers have embeddings of their own. Use tokens that \
                 its tokenizer already has, such as its unused ones.",
                self.base.name()
            );
        }
        state_vocab_size(&mut self.config.map, vocab_size);
        self.architecture = match &self.spec.transformers {
            Some(architecture) => Rc::new(architecture.with_vocab_size(vocab_size)?),
            None => architectures::from_config(&self.config)?,
        };
        self.spec = Rc::new(ModelSpec::of(&*self.architecture)?);
        Ok(())
    }
}

fn state_vocab_size(config: &mut Map<String, Value>, vocab_size: usize) {
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        state_vocab_size(text_config, vocab_size);
        if !config.contains_key("vocab_size") {
            return;
        }
    }
    config.insert("vocab_size".to_owned(), vocab_size.into());
    if let Some(decoder_vocab_size) = config.get_mut("decoder_vocab_size") {
        *decoder_vocab_size = vocab_size.into();
    }
}
