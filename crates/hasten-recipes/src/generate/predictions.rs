//! A file's records, each with its prediction.
//!
//! The file is read to its end first, into a store on disk. So a bad record is found before any weight is read, a CSV
//! file's header has every record's columns, and the input may be a pipe.

use std::collections::HashSet;

use hasten::torch::note;
use hasten::{Dataset, Error, Result, refuse};
use hasten_data::{Record, counted};
use hasten_models::{Example, Label, Labels};
use indicatif::ProgressBar;
use serde_json::Value;

use super::Job;
use super::answerer::{Answer, AnswerSink, Answerer};
use super::lengths::Lengths;
use super::output_file::{OutputFile, Rows};
use crate::classification::{Classification, label_as_json, number};
use crate::data::prompts::Prompts;
use crate::data::{Items, ItemsWriter};

const PREDICTION: &str = "prediction";
const PROBABILITY: &str = "probability";
/// As many as a spreadsheet has.
const MOST_COLUMNS: usize = 16_384;
/// Records are answered in chunks, and a generating batch runs empty at the end of each.
const BATCHES_PER_CHUNK: usize = 64;
const BYTES_PER_CHUNK: usize = 32 << 20;

pub(super) struct Records<'a> {
    /// Each one's prompt, with the record as JSON for its note.
    items: Items,
    /// How many have no text to answer.
    pub(super) blank: usize,
    /// `None` for a model that writes text.
    labels: Option<&'a Labels>,
    own_columns: Columns,
    prediction_column: String,
    /// `None` unless the model has classes.
    probability_column: Option<String>,
}

/// In the order in which they first come.
#[derive(Default)]
struct Columns {
    names: Vec<String>,
    known: HashSet<String>,
}

impl Columns {
    /// JSON Lines has no header, and needs only the names that could clash with ours.
    fn add(&mut self, record: &Record, is_csv: bool) -> Result<()> {
        for name in record.keys() {
            let matters = is_csv || name.starts_with(PREDICTION) || name.starts_with(PROBABILITY);
            if matters && !self.known.contains(name) {
                self.known.insert(name.clone());
                self.names.push(name.clone());
            }
        }
        if is_csv && self.names.len() > MOST_COLUMNS {
            refuse!("the records have more than {MOST_COLUMNS} different columns. Write them to a .jsonl file.");
        }
        Ok(())
    }

    /// What must follow the `added` names to set them all apart from these: nothing, `_2`, `_3` and so on.
    fn suffix_for(&self, added: &[&str]) -> String {
        let mut suffix = String::new();
        let mut number = 1;
        while added.iter().any(|name| self.known.contains(&format!("{name}{suffix}"))) {
            number += 1;
            suffix = format!("_{number}");
        }
        if let Some(taken) = added.iter().find(|name| self.known.contains(**name)) {
            let names: Vec<_> = added.iter().map(|name| format!("`{name}{suffix}`")).collect();
            note(format_args!("Notice: the input's own `{taken}` is kept, so this run writes {}", names.join(" and ")));
        }
        suffix
    }
}

impl AnswerSink for Vec<Answer> {
    fn finish(&mut self, position: usize, answer: Answer) -> Result<()> {
        self[position] = answer;
        Ok(())
    }
}

impl<'a> Records<'a> {
    pub(super) fn read(
        prompts: Prompts,
        job: &'a Job,
        is_raw: bool,
        output: &OutputFile,
        lengths: &mut Lengths,
    ) -> Result<Self> {
        let mut store = ItemsWriter::new()?;
        let mut own_columns = Columns::default();
        let mut blank = 0;
        let mut first_blank = None;
        prompts.encode_with_records(&job.pretrained, &job.reading, is_raw, |place, prompt, record| {
            if prompt.source.is_empty() {
                blank += 1;
                first_blank.get_or_insert_with(|| place.position());
            }
            own_columns.add(&parse(record)?, output.is_csv)?;
            lengths.add(&prompt);
            store.push(&[prompt], record, &place.to_string())
        })?;
        if let Some(position) = first_blank {
            let records = counted(blank, "record");
            note(format_args!("Warning: no text, and so no prediction, in {records}, the first on {position}"));
        }

        let labels = job.pretrained.labels();
        let has_classes = labels.is_some_and(|labels| *labels != Labels::Value);
        let suffix = own_columns.suffix_for(if has_classes { &[PREDICTION, PROBABILITY] } else { &[PREDICTION] });
        Ok(Self {
            items: store.finish(None)?,
            blank,
            labels,
            own_columns,
            prediction_column: format!("{PREDICTION}{suffix}"),
            probability_column: has_classes.then(|| format!("{PROBABILITY}{suffix}")),
        })
    }

    /// A CSV file's header.
    pub(super) fn columns(&self) -> Vec<String> {
        let own = self.own_columns.names.iter();
        own.chain([&self.prediction_column]).chain(&self.probability_column).cloned().collect()
    }

    pub(super) fn write_predictions(&self, answerer: &mut Answerer, batch_size: usize, mut rows: Rows) -> Result<()> {
        let per_prompt = answerer.answers_per_prompt();
        let progress = ProgressBar::new(self.items.count() as u64);
        let mut start = 0;
        while start < self.items.count() {
            let mut chunk = Vec::new();
            let mut bytes = 0;
            for position in (start..self.items.count()).take(batch_size.saturating_mul(BATCHES_PER_CHUNK)) {
                let item = self.items.example(position)?;
                bytes += item.note.len();
                chunk.push(item);
                if bytes > BYTES_PER_CHUNK {
                    break;
                }
            }
            progress.set_position(start as u64);
            start += chunk.len();

            let prompts: Vec<Example> = chunk.iter().map(|item| item.sequences[0].clone()).collect();
            let mut answers: Vec<_> = std::iter::repeat_with(Answer::default).take(chunk.len() * per_prompt).collect();
            answerer.answer(prompts, &mut answers)?;
            for (item, answers) in chunk.iter().zip(answers.chunks(per_prompt)) {
                let (prediction, probability) = if item.sequences[0].source.is_empty() {
                    (Value::Null, Value::Null)
                } else {
                    self.values(answers, &item.place)?
                };
                let mut record = parse(&item.note)?;
                record.insert(self.prediction_column.clone(), prediction);
                if let Some(column) = &self.probability_column {
                    record.insert(column.clone(), probability);
                }
                rows.write(&record)?;
            }
        }
        progress.finish_and_clear();
        rows.finish()
    }

    /// The prediction and the probability, from the answers to the record at `place`.
    fn values(&self, answers: &[Answer], place: &str) -> Result<(Value, Value)> {
        let Some((labels, classification)) = self.labels.zip(answers[0].classification.as_ref()) else {
            let prediction = match answers {
                [only] => only.text.as_str().into(),
                samples => samples.iter().map(|sample| sample.text.as_str()).collect(),
            };
            return Ok((prediction, Value::Null));
        };
        let Classification { label, probabilities } = classification;
        let prediction = label_as_json(labels, label);
        // JSON would show them as null, like a record that has no text.
        if prediction.is_null() || probabilities.iter().any(|probability| probability.is_nan()) {
            let remedy = "Check its weights, or pass --precision fp32.";
            return Err(Error::Other(format!("the model's outputs for {place} are not numbers. {remedy}").into()));
        }
        let probability = match label {
            Label::Class(class) => number(probabilities[*class as usize]),
            _ => labels.names().iter().cloned().zip(probabilities.iter().copied().map(number)).collect(),
        };
        Ok((prediction, probability))
    }
}

fn parse(record: &str) -> Result<Record> {
    Ok(serde_json::from_str(record).map_err(std::io::Error::other)?)
}
