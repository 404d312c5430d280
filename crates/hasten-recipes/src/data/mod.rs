//! From a user's file to examples. Every row is checked before training starts.

mod advice;
mod chat;
pub(crate) mod columns;
mod conversation;
mod encode;
mod encode_preference;
mod file;
pub(crate) mod flags;
mod item;
mod labels;
mod losses;
mod message;
mod numeric_columns;
mod preference;
mod prompt_source;
pub(crate) mod prompts;
mod record_kind;
pub(crate) mod remarks;
mod shape;
mod store;
mod survey;
mod token_cache;
mod unused;

use std::collections::BTreeSet;

use hasten::{Dataset, Error, Result, refuse};
use hasten_data::{Place, Record};
use hasten_models::{Example, Labels, Pretrained};

pub(crate) use self::advice::FileFlag;
pub(crate) use self::chat::plain_template;
pub(crate) use self::columns::shortened;
use self::conversation::Context;
use self::encode::Encoder;
pub(crate) use self::file::DataFile;
pub(crate) use self::flags::Reading;
pub(crate) use self::item::{Item, sequences_of};
pub(crate) use self::labels::Expected;
pub(crate) use self::labels::Outputs;
use self::labels::Seen;
use self::numeric_columns::ColumnTypes;
pub(crate) use self::numeric_columns::with_numbers;
pub(crate) use self::preference::{NamedColumns, preference_columns};
pub(crate) use self::prompt_source::PromptRecord;
pub(crate) use self::record_kind::{GOOD, RecordKind};
use self::shape::{Content, Shape};
pub(crate) use self::store::Items;
pub(crate) use self::survey::{Counts, Survey};
use self::token_cache::TokenCache;
use self::unused::Used;
use crate::finetune::announce::say;

pub(crate) struct Data {
    pub(crate) items: Items,
    pub(crate) records: RecordKind,
    pub(crate) survey: Survey,
    /// What is trained, in words.
    pub(crate) description: String,
    /// Whether conversations were written out with no template.
    pub(crate) is_plain_chat: bool,
    /// Whether each record is one text, with no prompt.
    pub(crate) is_text: bool,
    pub(crate) columns: (Vec<String>, Option<String>),
    /// Of prompts from a CSV file, the columns that hold only numbers.
    pub(crate) numeric_columns: BTreeSet<String>,
}

/// The column that says whether a record's answer is good, if the record has both.
pub(crate) fn rating_column(record: &Record, model: &Pretrained) -> Option<&'static str> {
    let column = preference::verdict_column(record)?;
    Shape::finds_answer(record, model).then_some(column)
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
        let records = reading.records;
        let is_named = reading.usage.names_columns();
        let shape = Shape::choose(&self.first, reading, model).map_err(|problem| self.fault(&problem))?;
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
        let mut seen = if records == RecordKind::Labelled { Some(Seen::new(labels)) } else { None };
        // Rewards may read any column, and name the record when they fail.
        let is_for_rewards = records == RecordKind::Prompts;
        let mut column_types = ColumnTypes::default();
        let encode = |place: &Place, record: &Record| {
            if !is_named {
                shape.check_is_supervised(record)?;
            }
            let context = context_of(record, &shape, is_chat, is_named)?;
            let mut row = match shape.content(record, &context)? {
                Content::Text(text) if place.is_in_markdown() => encoder.encode(Content::Prose(text))?,
                other => encoder.encode(other)?,
            };
            if !is_for_rewards {
                used.remark_on_others(record, &context, &mut row.remarks);
            }
            if !is_scored {
                row.texts = Default::default();
            }
            Ok(row)
        };
        let choices = format!("{:?}", (&shape, is_chat, is_scored));
        let mut cache = TokenCache::new(model, reading, &choices);
        self.for_each(Some(&mut cache), encode, |place, encoded| {
            let kept_place = if is_for_rewards { place.to_string() } else { String::new() };
            let items = encoded.examples.chunks(records.sequences_per_item());
            let count = items.len();
            for (position, sequences) in items.enumerate() {
                let note = encoded.notes.get(position).map_or("", String::as_str);
                if is_for_rewards && place.is_in_csv() {
                    column_types.add(&PromptRecord::parse(note)?.columns);
                }
                let Some(seen) = &mut seen else {
                    writer.push(sequences, note, &kept_place)?;
                    survey.add_item(sequences, note);
                    continue;
                };
                if let Err(problem) = seen.add(note) {
                    return Ok(Err(problem));
                }
                writer.push(sequences, note, &kept_place)?;
            }
            survey.add_record(place, encoded, count, is_scored);
            Ok(Ok(()))
        })?;
        cache.announce(&name);
        let mut items = writer.finish(None)?;
        if let Some(seen) = seen {
            items = keep_labelled(&items, seen.settle()?, &mut survey)?;
        }
        if survey.counts.examples == 0 {
            survey.remarks.announce();
            refuse!(
                "no row of {name} has anything to train on: each is blank, has no {}, or its source fills the {} tokens \
                 that --max-length allows.",
                records.needed(),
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
            items,
            records,
            survey,
            description: format!("{shape}{form}"),
            is_plain_chat,
            is_text,
            columns: shape.columns(),
            numeric_columns: column_types.numeric(),
        })
    }

    /// Whether the records are conversations. Without a template, pairs count only if they have a system prompt
    /// or other context.
    fn is_chat(&mut self, shape: &Shape, encoder: &Encoder, reading: &Reading) -> Result<bool> {
        if !shape.has_answer() {
            return Ok(false);
        }
        if shape.has_messages() || encoder.pairs_are_chat || reading.usage.system.is_some() {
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
fn keep_labelled(all: &Items, outputs: Outputs, survey: &mut Survey) -> Result<Items> {
    let mut writer = store::Writer::new()?;
    for position in 0..all.count() {
        let Item { sequences, note, .. } = all.example(position)?;
        if outputs.label(&note).is_some() {
            writer.push(&sequences, &note, "")?;
            survey.add_item(&sequences, &note);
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
        self.items.outputs.as_ref().map(|outputs| &outputs.labels)
    }

    pub(crate) fn longest(&self) -> Result<Item> {
        self.items.example(self.survey.longest)
    }

    pub(crate) fn first_record(&self) -> Result<Vec<Example>> {
        let items = (0..self.survey.of_first_record).map(|position| self.items.example(position));
        Ok(sequences_of(&items.collect::<Result<Vec<_>>>()?))
    }
}
