//! From a user's file to examples. Every row is checked before training starts.

mod advice;
mod chat;
pub(crate) mod columns;
mod conversation;
mod encode;
mod file;
pub(crate) mod flags;
mod labels;
mod losses;
mod message;
pub(crate) mod prompts;
pub(crate) mod remarks;
mod shape;
mod store;
mod survey;
mod token_cache;
mod unused;

use hasten::{Dataset, Error, Result, refuse};
use hasten_data::{Place, Record};
use hasten_models::{Example, Labels, Pretrained};

pub(crate) use self::advice::FileFlag;
pub(crate) use self::columns::shortened;
use self::conversation::Context;
use self::encode::Encoder;
pub(crate) use self::file::DataFile;
pub(crate) use self::flags::Reading;
pub(crate) use self::labels::Expected;
pub(crate) use self::labels::Outputs;
use self::labels::Seen;
use self::shape::{Content, Shape};
pub(crate) use self::store::Examples;
pub(crate) use self::survey::{Counts, Survey};
use self::token_cache::TokenCache;
use self::unused::Used;
use crate::finetune::announce::say;

pub(crate) struct Data {
    pub(crate) examples: Examples,
    pub(crate) survey: Survey,
    /// What is trained, in words.
    pub(crate) description: String,
    /// Whether conversations were written out with no template.
    pub(crate) is_plain_chat: bool,
    /// Whether each record is one text, with no prompt.
    pub(crate) is_text: bool,
    pub(crate) columns: (Vec<String>, Option<String>),
}

impl DataFile {
    /// `labels` are for a classifier. With `is_scored`, the records' texts are kept too.
    pub(crate) fn read(
        mut self,
        model: &Pretrained,
        reading: &Reading,
        labels: Expected,
        is_scored: bool,
    ) -> Result<Data> {
        let is_named = reading.usage.names_columns();
        let shape = Shape::choose(&self.first, &reading.usage, model).map_err(|problem| self.fault(&problem))?;
        let mut encoder = Encoder::new(model, reading)?;
        let is_chat = self.is_chat(&shape, &encoder, reading)?;
        if is_chat {
            encoder.pairs_are_chat = true;
            if !encoder.chat().map_err(Error::refused)?.ends_turns() && encoder.has_template() {
                say("Notice: the chat template ends no turn with a special token, so each answer gets the end token");
            }
        } else if reading.usage.system.is_some() && matches!(shape, Shape::Text(_)) {
            say("Warning: the system prompt is not used, because these records are plain texts");
        }
        let used = Used::new(shape.used());

        let name = self.name.clone();
        let mut survey = Survey::default();
        let mut writer = store::Writer::new()?;
        let mut seen = if model.is_classifier() { Some(Seen::new(labels)) } else { None };
        let keeps_texts = is_scored || model.is_classifier();
        let encode = |place: &Place, record: &Record| {
            if !is_named {
                shape.check_is_supervised(record)?;
            }
            let context = context_of(record, &shape, is_chat, is_named)?;
            let mut row = match shape.content(record, &context)? {
                Content::Text(text) if place.is_in_markdown() => encoder.encode(Content::Prose(text))?,
                other => encoder.encode(other)?,
            };
            used.remark_on_others(record, &context, &mut row.remarks);
            if !keeps_texts {
                row.texts = Default::default();
            }
            Ok(row)
        };
        let choices = format!("{:?}", (&shape, is_chat, keeps_texts));
        let mut cache = TokenCache::new(model, reading, &choices);
        self.for_each(Some(&mut cache), encode, |place, encoded| {
            for example in &encoded.examples {
                let Some(seen) = &mut seen else {
                    writer.push(example, "")?;
                    survey.add_example(example, "");
                    continue;
                };
                if let Err(problem) = seen.add(&encoded.texts.1) {
                    return Ok(Err(problem));
                }
                writer.push(example, &encoded.texts.1)?;
            }
            survey.add_record(place, encoded, is_scored);
            Ok(Ok(()))
        })?;
        cache.announce(&name);
        let mut examples = writer.finish(None)?;
        if let Some(seen) = seen {
            examples = keep_labelled(&examples, seen.settle()?, &mut survey)?;
        }
        if survey.counts.examples == 0 {
            survey.remarks.announce();
            refuse!(
                "no row of {name} has anything to train on: each is blank, has no {}, or its source fills the {} tokens \
                 that --max-length allows.",
                if model.is_classifier() { "label" } else { "answer that the model can be shown" },
                reading.max_length
            );
        }

        let is_plain_chat = is_chat && !encoder.has_template();
        let form = if is_plain_chat {
            " as `User:` and `Assistant:` lines, because the model has no chat template"
        } else if is_chat {
            " in the chat template"
        } else {
            ""
        };
        let is_text = matches!(shape, Shape::Text(_));
        Ok(Data {
            examples,
            survey,
            description: format!("{shape}{form}"),
            is_plain_chat,
            is_text,
            columns: shape.columns(),
        })
    }

    /// Whether the records are conversations. Without a template, pairs count only if they have a system prompt
    /// or other context.
    fn is_chat(&mut self, shape: &Shape, encoder: &Encoder, reading: &Reading) -> Result<bool> {
        if !shape.has_answer() {
            return Ok(false);
        }
        if matches!(shape, Shape::Chat { .. }) || encoder.pairs_are_chat || reading.usage.system.is_some() {
            return Ok(true);
        }
        // Beside columns that the user has named, a model with no template is given just those.
        if reading.usage.names_columns() {
            return Ok(false);
        }
        Ok(self.opening()?.any(|record| Context::of(record, &shape.used()).first_column().is_some()))
    }
}

/// What is read beside the shape's own columns. All of a file is trained in one format, so bare pairs have nothing.
fn context_of<'a>(record: &'a Record, shape: &Shape, is_chat: bool, is_named: bool) -> Result<Context<'a>, String> {
    if !shape.has_answer() || (is_named && !is_chat) {
        return Ok(Context::default());
    }
    let context = Context::of(record, &shape.used());
    match context.first_column() {
        Some(column) if !is_chat => Err(format!(
            "has a `{column}`, which the first rows lack, so they would be trained in another format. Move one such row \
             to the top, or to leave that column out pass --source and --target."
        )),
        _ if is_named => Ok(context.without_unreadable()),
        _ => Ok(context),
    }
}

/// A second pass, because only all the labels together tell which of them stand for none.
fn keep_labelled(all: &Examples, outputs: Outputs, survey: &mut Survey) -> Result<Examples> {
    let mut writer = store::Writer::new()?;
    for position in 0..all.count() {
        let (mut example, written) = all.with_written_label(position)?;
        example.label = outputs.label(&written);
        if example.label.is_some() {
            writer.push(&example, &written)?;
            survey.add_example(&example, &written);
        } else if position == 0 {
            survey.of_first_record = 0;
        }
    }
    survey.counts.skipped += all.count() - survey.counts.examples;
    survey.texts.retain(|(_, written)| outputs.label(written).is_some());
    writer.finish(Some(outputs))
}

impl Data {
    pub(crate) fn labels(&self) -> Option<&Labels> {
        self.examples.outputs.as_ref().map(|outputs| &outputs.labels)
    }

    pub(crate) fn longest(&self) -> Result<Example> {
        self.examples.example(self.survey.longest)
    }

    pub(crate) fn first_record(&self) -> Result<Vec<Example>> {
        (0..self.survey.of_first_record).map(|position| self.examples.example(position)).collect()
    }
}
