//! What `generate` asks of a model, as token ids.

use hasten::{Error, Result};
use hasten_models::{Example, Pretrained};

use super::encode::{Encoded, Encoder};
use super::shape::{Content, prompt};
use super::{DataFile, Reading};
use crate::finetune::announce::say;

pub(crate) enum Prompts<'a> {
    /// One prompt, or for a classifier perhaps a pair of texts.
    Typed(&'a [String]),
    File(Box<DataFile>),
}

impl Prompts<'_> {
    /// One for each record. A blank one has no tokens, and keeps its place.
    pub(crate) fn encode(self, model: &Pretrained, reading: &Reading, is_raw: bool) -> Result<Vec<Example>> {
        let encoder = Encoder::new(model, reading)?;
        let (usages, is_classifier) = ([&reading.usage, model.usage()], model.is_classifier());
        let (mut examples, mut truncated) = (Vec::new(), 0);
        let mut take = |encoded: Encoded| {
            truncated += usize::from(encoded.was_truncated);
            examples.push(encoded.example.unwrap_or_else(|| Example::new(Vec::new(), Vec::new())));
        };
        match self {
            Self::Typed(texts) => {
                let content = if is_classifier {
                    Content::Labelled(texts.to_vec(), String::new())
                } else {
                    Content::Text(texts.concat())
                };
                take(
                    encoder
                        .prompt(content, is_raw)
                        .map_err(|problem| Error::Refused(format!("the prompt {problem}")))?,
                );
            }
            Self::File(file) => file.for_each(
                |record| match prompt(record, usages, is_classifier)? {
                    Content::Text(text) if text.trim().is_empty() => Ok(Encoded::default()),
                    content => encoder.prompt(content, is_raw),
                },
                |_, encoded| {
                    take(encoded);
                    Ok(Ok(()))
                },
            )?,
        }
        if truncated > 0 {
            say(format_args!(
                "Warning: {truncated} prompts were truncated to {} tokens (--max-length)",
                reading.max_length
            ));
        }
        Ok(examples)
    }
}
