//! Collecting tokenized records into [`Data`].

use hasten::{Dataset, Result, refuse};
use serde::{Deserialize, Serialize};

use super::encode::Encoded;
use super::labels::Seen;
use super::sources::Layout;
use super::{Data, Expected, Item, Items, Outputs, Reading, RecordKind, Survey, store};

/// A record that has been tokenized.
#[derive(Deserialize, Serialize)]
pub(super) struct Entry {
    pub(super) encoded: Encoded,
    /// Where the record is, if it is skipped or if rewards may have to name it.
    pub(super) place: String,
}

pub(super) struct Builder<'a> {
    reading: &'a Reading,
    /// Whether the records' texts are kept.
    is_scored: bool,
    writer: store::Writer,
    survey: Survey,
    /// A classifier's labels.
    seen: Option<Seen<'a>>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(reading: &'a Reading, labels: Expected<'a>, is_scored: bool) -> Result<Self> {
        let seen = if reading.records == RecordKind::Labelled { Some(Seen::new(labels)) } else { None };
        Ok(Self { reading, is_scored, writer: store::Writer::new()?, survey: Survey::default(), seen })
    }

    /// For a part of data whose labels have been settled as a whole.
    pub(super) fn for_part(reading: &'a Reading, whole: Option<&'a Outputs>, is_scored: bool) -> Result<Self> {
        let builder = Self::new(reading, Expected::NO_LABELS, is_scored)?;
        Ok(Self { seen: whole.map(Seen::in_part_of), ..builder })
    }

    /// The inner error is a problem of the record.
    pub(super) fn add(&mut self, entry: Entry) -> Result<Result<(), String>> {
        let outcome = self.add_items(&entry)?;
        let items = entry.encoded.examples.len() / self.reading.records.sequences_per_item();
        self.survey.add_record(&entry.place, entry.encoded, items, self.is_scored);
        Ok(outcome)
    }

    /// Alone, this is for a record that has been counted already.
    pub(super) fn add_items(&mut self, Entry { encoded, place }: &Entry) -> Result<Result<(), String>> {
        for (position, sequences) in encoded.examples.chunks(self.reading.records.sequences_per_item()).enumerate() {
            let note = encoded.notes.get(position).map_or("", String::as_str);
            if let Some(seen) = &mut self.seen {
                if let Err(problem) = seen.add(note) {
                    return Ok(Err(problem));
                }
            } else {
                self.survey.add_item(sequences, note);
            }
            self.writer.push(sequences, note, place)?;
        }
        Ok(Ok(()))
    }

    pub(super) fn finish(mut self, layout: &Layout) -> Result<Data> {
        let mut items = self.writer.finish(None)?;
        if let Some(seen) = self.seen {
            items = keep_labelled(&items, seen.settle()?, &mut self.survey)?;
        }
        if self.survey.counts.examples == 0 {
            self.survey.remarks.announce();
            return refuse_as_empty(&layout.names.join(" or "), self.reading);
        }
        Ok(Data {
            items,
            records: self.reading.records,
            survey: self.survey,
            description: layout.description(),
            is_plain_chat: layout.is_plain_chat,
            is_text: layout.is_text,
            columns: layout.columns.clone(),
            numeric_columns: layout.numeric_columns.clone(),
        })
    }
}

pub(super) fn refuse_as_empty<T>(name: &str, reading: &Reading) -> Result<T> {
    refuse!(
        "no row of {name} has anything to train on: each is blank, has no {}, or its source fills the {} tokens that \
         --max-length allows.",
        reading.records.needed(),
        reading.max_length
    )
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
