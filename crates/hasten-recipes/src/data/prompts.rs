//! What `generate` asks of a model, as token ids.

use hasten::{Error, Result, bug, refuse};
use hasten_data::{Place, Record};
use hasten_models::{Example, Pretrained, Usage};

use super::columns::{find, is_blank};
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

struct Prompter<'a> {
    encoder: Encoder<'a>,
    records: RecordKind,
    /// That of the flags, and that which the model was saved with.
    usages: [&'a Usage; 2],
    /// The columns that those name.
    named: Vec<&'a str>,
    is_raw: bool,
    is_chat: bool,
}

/// What is said once all the prompts have been read.
#[derive(Default)]
struct Findings {
    truncated: usize,
    remarks: Tally,
}

impl Prompts<'_> {
    /// An example for each record. A blank record has no tokens, and keeps its place.
    pub(crate) fn encode(self, model: &Pretrained, reading: &Reading, is_raw: bool) -> Result<Vec<Example>> {
        let prompter = Prompter::new(model, reading, is_raw)?;
        let mut findings = Findings::default();
        let mut examples = Vec::new();
        match self {
            Self::Typed(texts) => {
                let encoded = prompter.typed(texts).or_else(|problem| refuse!("the prompt {problem}"))?;
                examples.push(findings.take_prompt(encoded));
            }
            Self::File(file) => file.for_each(
                None,
                |_, record| prompter.record(record),
                |_, encoded| {
                    examples.push(findings.take_prompt(encoded));
                    Ok(Ok(()))
                },
            )?,
        }
        findings.announce(reading);
        Ok(examples)
    }

    /// Gives `take` each record's example, and the record as JSON. One whose text is blank, null or absent has no tokens.
    pub(crate) fn encode_with_records(
        self,
        model: &Pretrained,
        reading: &Reading,
        is_raw: bool,
        mut take: impl FnMut(&Place, Example, &str) -> Result<()>,
    ) -> Result<()> {
        let Self::File(mut file) = self else { bug!("a typed prompt has no record") };
        let prompter = Prompter::new(model, reading, is_raw)?;
        let first_source = file.opening()?.find_map(|record| prompter.source(record).ok());
        let usual_source = first_source.map_or_else(|| prompter.source(&file.first), Ok);
        let usual_source = usual_source.map_err(|problem| file.fault(&problem))?;
        let length_limit = model.length_limit().unwrap_or(usize::MAX);
        let encode = |_: &Place, record: &Record| {
            let own_source = prompter.source(record);
            let columns = own_source.as_ref().unwrap_or(&usual_source).columns();
            let has_no_text = columns.iter().all(|column| find(record, column).is_none_or(is_blank_text));
            let is_half_a_pair = prompter.records == RecordKind::Labelled
                && columns.iter().any(|column| find(record, column).is_none_or(serde_json::Value::is_null));
            let mut encoded =
                if has_no_text || is_half_a_pair { Encoded::default() } else { prompter.record(record)? };
            // Generating would refuse it too, but only when its turn came.
            if let Some(length) = encoded.examples.iter().map(Example::tokens).find(|length| *length > length_limit) {
                return Err(format!("has {length} tokens, and this model has positions for {length_limit}."));
            }
            encoded.notes = vec![serde_json::to_string(record).map_err(|error| format!("cannot be kept: {error}"))?];
            Ok(encoded)
        };
        let mut findings = Findings::default();
        file.for_each(None, encode, |place, mut encoded| {
            let record = encoded.notes.pop().unwrap_or_default();
            take(place, findings.take_prompt(encoded), &record).map(Ok)
        })?;
        findings.announce(reading);
        Ok(())
    }
}

/// A prompt may well be `[]`.
fn is_blank_text(value: &serde_json::Value) -> bool {
    value.as_str().map_or_else(|| is_blank(value), |text| text.trim().is_empty())
}

impl<'a> Prompter<'a> {
    fn new(model: &'a Pretrained, reading: &'a Reading, is_raw: bool) -> Result<Self> {
        let mut encoder = Encoder::new(model, reading)?;
        encoder.pairs_are_chat |= reading.usage.system.is_some();
        let is_chat = encoder.pairs_are_chat && !is_raw;
        if is_chat {
            encoder.chat().map_err(Error::refused)?;
        }
        let usages = [&reading.usage, model.usage()];
        let columns = usages.iter().flat_map(|usage| usage.source.iter().chain(&usage.target));
        let named = columns.map(String::as_str).collect();
        Ok(Self { encoder, records: reading.records, usages, named, is_raw, is_chat })
    }

    fn typed(&self, texts: &[String]) -> Result<Encoded, String> {
        let content = match self.records {
            RecordKind::Labelled => Content::Labelled(texts.to_vec(), String::new()),
            _ => Content::Text(texts.concat()),
        };
        self.encoder.prompt(content, self.is_raw)
    }

    fn source(&self, record: &Record) -> Result<PromptSource, String> {
        PromptSource::of(record, self.usages, self.records)
    }

    fn record(&self, record: &Record) -> Result<Encoded, String> {
        match self.source(record)?.content(record)? {
            Content::Text(text) if text.trim().is_empty() => Ok(Encoded::default()),
            Content::Text(text) if self.is_chat => {
                let context = Context::of(record, &self.named).without_unreadable();
                self.encoder.prompt(Content::Chat(Conversation::of_pair(text, None).with_context(&context)?), false)
            }
            content => self.encoder.prompt(content, self.is_raw),
        }
    }
}

impl Findings {
    fn take_prompt(&mut self, mut encoded: Encoded) -> Example {
        self.truncated += usize::from(encoded.was_truncated);
        self.remarks.add(encoded.remarks);
        encoded.examples.pop().unwrap_or_else(|| Example::new(Vec::new(), Vec::new()))
    }

    fn announce(&self, reading: &Reading) {
        self.remarks.announce();
        let truncated = self.truncated;
        if truncated > 0 {
            let prompts_were = if truncated == 1 { "prompt was" } else { "prompts were" };
            say(format_args!(
                "Warning: {truncated} {prompts_were} truncated to {} tokens (--max-length)",
                reading.max_length
            ));
        }
    }
}
