//! What `generate` asks of a model, as token ids.

use hasten::{Error, Result, refuse};
use hasten_models::{Example, Pretrained};

use super::conversation::{Context, Conversation};
use super::encode::{Encoded, Encoder};
use super::prompt_source::PromptSource;
use super::remarks::Tally;
use super::shape::Content;
use super::{DataFile, Reading, RecordKind};
use crate::finetune::announce::say;

pub(crate) enum Prompts<'a> {
    /// One prompt, or for a classifier perhaps a pair of texts.
    Typed(&'a [String]),
    File(Box<DataFile>),
}

impl Prompts<'_> {
    /// An example for each record. A blank record has no tokens, and keeps its place.
    pub(crate) fn encode(self, model: &Pretrained, reading: &Reading, is_raw: bool) -> Result<Vec<Example>> {
        let mut encoder = Encoder::new(model, reading)?;
        encoder.pairs_are_chat |= reading.usage.system.is_some();
        let is_chat = encoder.pairs_are_chat && !is_raw;
        if is_chat {
            encoder.chat().map_err(Error::refused)?;
        }
        let usages = [&reading.usage, model.usage()];
        let columns = usages.iter().flat_map(|usage| usage.source.iter().chain(&usage.target));
        let named: Vec<&str> = columns.map(String::as_str).collect();
        let mut examples = Vec::new();
        let mut truncated = 0;
        let mut remarks = Tally::default();
        let mut take = |mut encoded: Encoded| {
            truncated += usize::from(encoded.was_truncated);
            examples.push(encoded.examples.pop().unwrap_or_else(|| Example::new(Vec::new(), Vec::new())));
            remarks.add(encoded.remarks);
        };
        match self {
            Self::Typed(texts) => {
                let content = match reading.records {
                    RecordKind::Labelled => Content::Labelled(texts.to_vec(), String::new()),
                    _ => Content::Text(texts.concat()),
                };
                take(encoder.prompt(content, is_raw).or_else(|problem| refuse!("the prompt {problem}"))?);
            }
            Self::File(file) => file.for_each(
                None,
                |_, record| match PromptSource::of(record, usages, reading.records)?.content(record)? {
                    Content::Text(text) if text.trim().is_empty() => Ok(Encoded::default()),
                    Content::Text(text) if is_chat => {
                        let context = Context::of(record, &named).without_unreadable();
                        encoder.prompt(Content::Chat(Conversation::of_pair(text, None).with_context(&context)?), false)
                    }
                    content => encoder.prompt(content, is_raw),
                },
                |_, encoded| {
                    take(encoded);
                    Ok(Ok(()))
                },
            )?,
        }
        remarks.announce();
        if truncated > 0 {
            let prompts_were = if truncated == 1 { "prompt was" } else { "prompts were" };
            say(format_args!(
                "Warning: {truncated} {prompts_were} truncated to {} tokens (--max-length)",
                reading.max_length
            ));
        }
        Ok(examples)
    }
}
