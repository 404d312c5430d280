//! Adding tokens, both to the tokenizer and to the files that it is saved as.

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::quoting::QUOTE;
use super::sources::{ADDED_TOKENS, CONFIG, DEFINITION, Source};
use super::special_tokens::NUMBERED_KEY;
use super::{Tokenizer, guard};
use crate::files::JsonObject;
use crate::{Error, Result};

impl Tokenizer {
    /// One more than the highest id.
    pub fn num_ids(&self) -> usize {
        let highest_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys().max();
        self.inner.get_vocab_size(false).max(highest_added.map_or(0, |id| *id as usize + 1))
    }

    /// The token that has this id, as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Makes each text one token wherever it appears, and gives their ids. A text that is a token already keeps its id.
    ///
    /// As with transformers' `add_tokens`, they are not special, so decoding keeps them.
    pub fn add_tokens(&mut self, texts: &[String]) -> Result<Vec<u32>> {
        if self.spm.is_some() {
            return Err(Error::Invalid(
                "tokens cannot be added to Marian's and M2M100's tokenizers, which have no tokenizer.json. Write them \
                 as plain text, or use another model"
                    .to_owned(),
            ));
        }
        let mut ids = Vec::new();
        for text in texts {
            ids.push(self.add_token(text)?);
        }
        self.write_added_tokens_to_sources()?;
        Ok(ids)
    }

    fn add_token(&mut self, text: &str) -> Result<u32> {
        let cannot_add = |problem: &str| Error::Invalid(format!("the token {text:?} cannot be added: {problem}"));
        if text.is_empty() || text.contains(QUOTE) {
            return Err(cannot_add("it is empty, or holds a character that is no text"));
        }
        if let Some(id) = self.inner.get_added_vocabulary().get_vocab().get(text) {
            return Ok(*id);
        }
        let is_new = self.inner.token_to_id(text).is_none();
        if is_new && self.inner.id_to_token(self.num_ids() as u32).is_some() {
            return Err(cannot_add("the tokenizer's ids have gaps, so it would get the id of another token"));
        }
        // Matched before normalising, which for some tokenizers would put a space before it.
        let token = AddedToken::from(text, false).normalized(false);
        guard(|| self.inner.add_tokens([token])).map_err(|problem| cannot_add(&problem))?;
        self.inner.token_to_id(text).ok_or_else(|| cannot_add("the tokenizer gave it no id"))
    }

    /// Three files may each list the added tokens, and different releases of transformers trust different ones.
    fn write_added_tokens_to_sources(&mut self) -> Result<()> {
        let mut added: Vec<(u32, AddedToken)> = self.inner.get_added_tokens_decoder().into_iter().collect();
        added.sort_by_key(|(id, _)| *id);

        self.edit_source(DEFINITION, |definition| {
            let mut entries = Vec::new();
            for (id, token) in &added {
                let mut entry = json!(token);
                entry["id"] = json!(id);
                entries.push(entry);
            }
            definition.insert("added_tokens".to_owned(), entries.into());
        })?;
        self.edit_source(CONFIG, |config| {
            if let Some(Value::Object(numbered)) = config.get_mut(NUMBERED_KEY) {
                for (id, token) in &added {
                    numbered.entry(id.to_string()).or_insert(json!(token));
                }
            }
        })?;
        self.edit_source(ADDED_TOKENS, |ids| {
            for (id, token) in &added {
                ids.entry(&token.content).or_insert(json!(id));
            }
        })
    }

    /// Does nothing if the tokenizer has no such file.
    fn edit_source(&mut self, name: &'static str, edit: impl FnOnce(&mut JsonObject)) -> Result<()> {
        let Some(source) = self.sources.get(name) else { return Ok(()) };
        let path = source.path.clone();
        let mut content = self.sources.object(name)?;
        edit(&mut content);
        self.sources.insert(name, Source { path, bytes: format!("{:#}\n", Value::Object(content)).into_bytes() });
        Ok(())
    }
}
