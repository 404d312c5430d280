//! Holding out a share of the training data, and weighing its sources. Both need all the records first, so those wait in a file.

use std::collections::HashMap;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::rc::Rc;

use clap::Args;
use hasten::internal::derive_seed;
use hasten::{Error, Result, refuse};
use hasten_data::counted;
use hasten_models::{Label, Labels, Pretrained};
use tempfile::SpooledTempFile;

use super::builder::{Builder, Entry, refuse_as_empty};
use super::duplicates::Fingerprint;
use super::held_out_share::{self, Candidate, HeldOutShare};
use super::labels::Seen;
use super::record_tokenizer::Keep;
use super::{Data, Expected, Outputs, Reading, RecordKind, Sources, mixture, store};
use crate::finetune::announce::say;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct DivisionFlags {
    /// Each --data's share of an epoch, with commas between. Smaller sources are repeated [default: their sizes]
    #[arg(long, value_name = "WEIGHTS", value_delimiter = ',', value_parser = weight, help_heading = "Data")]
    pub(crate) data_weights: Vec<f64>,
    /// Hold out this share of --data, or this many records. Duplicates stay together, and each class keeps its share
    #[arg(long, value_name = "SHARE", help_heading = "Data")]
    pub(crate) eval_fraction: Option<HeldOutShare>,
}

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text.trim().parse().ok().filter(|weight: &f64| weight.is_normal() && *weight > 0.0);
    weight.ok_or("a weight must be a number above 0. To leave a source out, remove its --data")
}

pub(crate) struct Division {
    pub(crate) training: Data,
    pub(crate) held_out: Option<Data>,
}

/// What is known of a record that waits.
struct Waiting {
    source: usize,
    bytes: Range<u64>,
    fingerprint: Fingerprint,
    /// Its position in [`Spool::labels`]. `None` if it gave no example.
    label: Option<usize>,
}

struct Spool {
    file: BufWriter<SpooledTempFile>,
    records: Vec<Waiting>,
    /// Each label or rating as it is written, with a number. Other records have the empty one.
    labels: HashMap<String, usize>,
}

impl Spool {
    fn push(&mut self, source: usize, entry: &Entry, label: Option<&str>) -> Result<()> {
        let bytes = rmp_serde::to_vec(entry).map_err(std::io::Error::other)?;
        self.file.write_all(&bytes).map_err(|error| store::failure(&error))?;
        let start = self.records.last().map_or(0, |last| last.bytes.end);
        let next_label = self.labels.len();
        self.records.push(Waiting {
            source,
            bytes: start..start + bytes.len() as u64,
            fingerprint: entry.encoded.fingerprint.unwrap_or_default(),
            label: label.map(|label| *self.labels.entry(label.to_owned()).or_insert(next_label)),
        });
        Ok(())
    }

    fn read(&mut self, position: usize) -> Result<Entry> {
        let Range { start, end } = self.records[position].bytes;
        self.file.seek(SeekFrom::Start(start)).map_err(|error| store::failure(&error))?;
        let mut bytes = vec![0; (end - start) as usize];
        self.file.get_mut().read_exact(&mut bytes)?;
        Ok(rmp_serde::from_slice(&bytes).map_err(std::io::Error::other)?)
    }

    /// The stratum of each record. `None` if it has nothing to train on or to score.
    fn strata(&self, outputs: Option<&Outputs>) -> Vec<Option<u64>> {
        let mut of_labels = vec![None; self.labels.len()];
        for (written, &number) in &self.labels {
            of_labels[number] = match outputs {
                Some(outputs) => outputs.label(written).map(|label| stratum_of(&label, outputs)),
                None => Some(crc32fast::hash(written.as_bytes())),
            };
        }
        let stratum = |record: &Waiting| Some(derive_seed(record.source as u64, of_labels[record.label?]?.into()));
        self.records.iter().map(stratum).collect()
    }
}

impl Sources {
    /// Reads training data. `labels` are for a classifier.
    pub(crate) fn read_divided(
        self,
        model: &Pretrained,
        reading: &Reading,
        labels: Expected,
        flags: &DivisionFlags,
        seed: u64,
    ) -> Result<Division> {
        if flags.eval_fraction.is_none() && flags.data_weights.is_empty() {
            return Ok(Division { training: self.read(model, reading, labels, false)?, held_out: None });
        }

        // Every record is tokenized and checked, and the classes are those of all of them.
        let mut sources = self.choose_shapes(model, reading)?;
        let named_classes = sources.name_classes(&labels)?;
        let is_labelled = reading.records == RecordKind::Labelled;
        let mut met = if is_labelled { Some(Seen::new(labels.in_order_of(named_classes.as_ref()))) } else { None };
        let file = BufWriter::new(store::temporary_file());
        let mut spool = Spool { file, records: Vec::new(), labels: HashMap::new() };
        let keep = if flags.eval_fraction.is_some() { Keep::TextsAndFingerprint } else { Keep::Nothing };
        let layout = sources.tokenize(keep, |source, entry| {
            let label = label_of(&entry, reading.records);
            spool.push(source, &entry, label)?;
            Ok(met.as_mut().zip(label).map_or(Ok(()), |(met, label)| met.add(label)))
        })?;
        let outputs = met.map(Seen::settle).transpose()?;
        let classes = outputs.as_ref().map(|outputs| &outputs.labels);

        // Each record goes to one side.
        let strata = spool.strata(outputs.as_ref());
        let (usable, skipped): (Vec<_>, Vec<_>) = (0..strata.len()).partition(|&record| strata[record].is_some());
        if usable.is_empty() {
            return refuse_as_empty(&layout.names.join(" or "), reading);
        }
        let mut is_held_out = vec![false; usable.len()];
        if let Some(share) = flags.eval_fraction {
            let records: Vec<_> =
                spool.records.iter().zip(&strata).filter_map(|(it, stratum)| Some((it, (*stratum)?))).collect();
            is_held_out = hold_out(&records, share, classes.is_some_and(|labels| *labels != Labels::Value), seed)?;
        }
        let mut held_out = Builder::for_part(reading, outputs.as_ref(), true)?;
        let mut by_source = vec![Vec::new(); layout.names.len()];
        for (record, is_held_out) in usable.into_iter().zip(is_held_out) {
            if is_held_out {
                held_out.add(spool.read(record)?)?.map_err(Error::refused)?;
            } else {
                by_source[spool.records[record].source].push(record);
            }
        }

        let mut training = Builder::for_part(reading, outputs.as_ref(), false)?;
        for (record, is_repeat) in epoch(&by_source, &flags.data_weights, &layout.names)? {
            let entry = spool.read(record)?;
            let outcome = if is_repeat { training.add_items(&entry)? } else { training.add(entry)? };
            outcome.map_err(Error::refused)?;
        }
        // They are only counted.
        for record in skipped {
            training.add(spool.read(record)?)?.map_err(Error::refused)?;
        }
        let mut training = training.finish(&layout)?;
        if let Some(own) = training.items.outputs.as_mut().and_then(Rc::get_mut) {
            own.could_be_values = outputs.as_ref().is_some_and(|all| all.could_be_values);
        }
        let held_out = if flags.eval_fraction.is_some() { Some(held_out.finish(&layout)?) } else { None };
        Ok(Division { training, held_out })
    }
}

/// An example with several labels counts for its rarest, whose share is the hardest to keep.
fn stratum_of(label: &Label, outputs: &Outputs) -> u32 {
    match label {
        Label::Class(class) => *class,
        Label::Classes(classes) => {
            classes.iter().copied().min_by_key(|class| outputs.rows[*class as usize]).unwrap_or(u32::MAX)
        }
        _ => 0,
    }
}

/// `None` if the record gave no example.
fn label_of(entry: &Entry, records: RecordKind) -> Option<&str> {
    if entry.encoded.examples.is_empty() {
        return None;
    }
    match entry.encoded.notes.first() {
        Some(note) if matches!(records, RecordKind::Labelled | RecordKind::Rated) => Some(note),
        _ => Some(""),
    }
}

/// Whether each of the records, which come with their strata, is held out.
fn hold_out(records: &[(&Waiting, u64)], share: HeldOutShare, are_classes: bool, seed: u64) -> Result<Vec<bool>> {
    let wanted = share.of(records.len());
    let all = counted(records.len(), "record");
    if wanted >= records.len() {
        refuse!(
            "--eval-fraction asks for {wanted} of {all}, which leaves none to train on. Lower it, or give more data."
        );
    }
    let choose = |key: fn(Fingerprint) -> u64| {
        let candidate = |(record, stratum): &(&Waiting, u64)| Candidate {
            key: key(record.fingerprint),
            stratum: *stratum,
            must_remain: are_classes,
        };
        let is_held_out = held_out_share::choose(&records.iter().map(candidate).collect::<Vec<_>>(), wanted, seed);
        let count = is_held_out.iter().filter(|is_held| **is_held).count();
        (is_held_out, count)
    };

    let mut together = "those with the same prompt";
    let (mut is_held_out, mut count) = choose(|fingerprint| fingerprint.prompt);
    // Data such as poems may have one prompt for all its answers.
    if 2 * count < wanted || count == records.len() {
        together = "too few prompts differ, so only equal records";
        (is_held_out, count) = choose(|fingerprint| fingerprint.whole);
    }
    if count == 0 || count == records.len() {
        refuse!(
            "--eval-fraction cannot divide the {all}, because duplicates stay together and each class keeps a record \
             to train on. Raise it, give more data, or pass --eval-data."
        );
    }
    say(format_args!("Held-out share: {count} of {all}, by --seed {seed} ({together} stay on one side)"));
    Ok(is_held_out)
}

/// The records of an epoch, each with whether it has come before.
fn epoch(by_source: &[Vec<usize>], weights: &[f64], names: &[String]) -> Result<Vec<(usize, bool)>> {
    if weights.is_empty() {
        return Ok(by_source.iter().flatten().map(|record| (*record, false)).collect());
    }
    let sizes: Vec<_> = by_source.iter().map(Vec::len).collect();
    if let Some(empty) = sizes.iter().position(|size| *size == 0) {
        refuse!("no record of {} is left to train on, so it cannot have its weight. Leave it out.", names[empty]);
    }
    let epoch_sizes = mixture::epoch_sizes(&sizes, weights)?;
    let total: usize = epoch_sizes.iter().sum();
    for ((name, size), in_epoch) in names.iter().zip(&sizes).zip(&epoch_sizes) {
        say(format_args!(
            "Mixture: {name} is {:.1}% of an epoch, with each of {} {:.2} times",
            100.0 * *in_epoch as f64 / total as f64,
            counted(*size, "record"),
            *in_epoch as f64 / *size as f64
        ));
    }
    let draws = mixture::interleave(&sizes, &epoch_sizes);
    Ok(draws.map(|draw| (by_source[draw.source][draw.record], draw.is_repeat)).collect())
}
