//! From a record's texts to token ids.

use hasten::refuse;
use hasten_models::{ChatTemplate, Example, Pretrained, Tokenizer};
use serde_json::json;

use super::Reading;
use super::columns::{self, Columns};
use super::json_lines::Record;

pub(super) struct Encoded {
    /// `None` if the row has nothing to train on.
    pub(super) example: Option<Example>,
    pub(super) was_truncated: bool,
    pub(super) unknown_tokens: usize,
}

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    template: Option<&'a ChatTemplate>,
    columns: &'a Columns,
    reading: &'a Reading<'a>,
    is_encoder_decoder: bool,
    vocabulary: usize,
    end_token: u32,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(model: &'a Pretrained, columns: &'a Columns, reading: &'a Reading<'a>) -> hasten::Result<Self> {
        let Some(end_token) = model.end_token() else {
            refuse!(
                "the model has no end token, so it could not learn to stop. Set eos_token in its tokenizer_config.json."
            );
        };
        let (tokenizer, is_encoder_decoder) = (model.tokenizer(), model.is_encoder_decoder());
        let template =
            tokenizer.chat_template().filter(|_| !is_encoder_decoder && matches!(columns, Columns::Pair { .. }));
        Ok(Self {
            tokenizer,
            template,
            columns,
            reading,
            is_encoder_decoder,
            vocabulary: model.vocabulary(),
            end_token,
        })
    }

    pub(super) fn uses_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// A problem is worded to follow "line N".
    pub(super) fn encode(&self, record: &Record) -> Result<Encoded, String> {
        let (source, target) = match self.columns {
            Columns::Pair { source, target } => (columns::text(record, source)?, Some(columns::text(record, target)?)),
            Columns::Text(text) => (columns::text(record, text)?, None),
        };
        if source.trim().is_empty() || target.is_some_and(|target| target.trim().is_empty()) {
            return Ok(Encoded { example: None, was_truncated: false, unknown_tokens: 0 });
        }
        let mut example = self.tokenize(&format!("{}{source}", self.reading.prefix), target)?;
        let whole = example.tokens();
        self.truncate(&mut example);

        let ids = || example.source.iter().chain(&example.target).copied();
        if let Some(id) = ids().find(|&id| id as usize >= self.vocabulary) {
            return Err(format!(
                "has the token id {id}, but the model has only {} rows. Check that the tokenizer belongs to it.",
                self.vocabulary
            ));
        }
        let unknown = self.tokenizer.unknown_token().filter(|&id| id != self.end_token);
        Ok(Encoded {
            was_truncated: example.tokens() < whole,
            unknown_tokens: ids().filter(|&id| Some(id) == unknown).count(),
            example: (!example.source.is_empty() && !example.target.is_empty()).then_some(example),
        })
    }

    fn tokenize(&self, source: &str, target: Option<&str>) -> Result<Example, String> {
        let Some(target) = target else {
            let mut text = self.ended(self.ids(source, true)?);
            let rest = text.split_off(1);
            return Ok(Example::new(text, rest));
        };
        if self.is_encoder_decoder {
            return Ok(Example::new(self.ids(source, true)?, self.ended(self.ids(target, true)?)));
        }
        let Some(template) = self.template else { return self.continuation(source, target) };
        let turn = template.render(&[json!({ "role": "user", "content": source })], true);
        // The template writes the special tokens itself.
        let prompt = self.ids(&turn.map_err(|error| format!("cannot be rendered: {error}"))?, false)?;
        Ok(Example::new(prompt, self.ended(self.ids(target, false)?)))
    }

    /// Some tokenizers put a space before every text, so the target's ids are taken from the joined text if they can be.
    fn continuation(&self, source: &str, target: &str) -> Result<Example, String> {
        let mut prompt = self.ids(source, true)?;
        // Some tokenizers end every text, but here the target follows.
        prompt.pop_if(|last| *last == self.end_token);
        let target = match self.ids(&format!("{source}{target}"), true)?.strip_prefix(&prompt[..]) {
            Some(rest) => rest.to_vec(),
            None => self.ids(target, false)?,
        };
        Ok(Example::new(prompt, self.ended(target)))
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        self.tokenizer.encode(text, add_special_tokens).map_err(|error| format!("cannot be tokenized: {error}"))
    }

    fn ended(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if ids.last() != Some(&self.end_token) {
            ids.push(self.end_token);
        }
        ids
    }

    /// An encoder-decoder's sides each keep their end token, as in transformers. A causal text that is cut loses it,
    /// or the model would learn to stop there.
    fn truncate(&self, Example { source, target, .. }: &mut Example) {
        let limit = self.reading.max_length;
        if self.is_encoder_decoder {
            for side in [&mut *source, &mut *target].into_iter().filter(|side| side.len() > limit) {
                let end = side.pop_if(|last| *last == self.end_token);
                side.truncate(limit - usize::from(end.is_some()));
                side.extend(end);
            }
        } else {
            source.truncate(limit);
            target.truncate(limit - source.len());
        }
        source.shrink_to_fit();
        target.shrink_to_fit();
    }
}
