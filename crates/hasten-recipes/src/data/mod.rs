//! From a user's file to examples. Every row is checked before training starts.

mod columns;
mod conversation;
mod encode;
pub(crate) mod flags;
mod labels;
pub(crate) mod prompts;
mod shape;
mod store;

use std::collections::BTreeMap;
use std::path::Path;

use hasten::{Dataset, Error, Result, refuse};
use hasten_data::{Place, ReadOptions, Records, Row};
use hasten_models::{Example, Pretrained};
use rayon::prelude::*;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::encode::{Encoded, Encoder};
pub(crate) use self::flags::Reading;
pub(crate) use self::labels::Expected;
use self::labels::{Provisional, Seen};
use self::shape::Shape;
pub(crate) use self::store::Examples;
use crate::finetune::announce::say;

const ROWS_PER_CHUNK: usize = 1024;
const PROBLEMS_SHOWN: usize = 5;

/// Counts over one pass of the file.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) records: usize,
    pub(crate) tokens: usize,
    pub(crate) trained_tokens: usize,
    pub(crate) truncated: usize,
    pub(crate) skipped: usize,
    pub(crate) unknown_tokens: usize,
}

/// What is known of the examples without reading them again.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) counts: Counts,
    /// How many examples have each number of tokens.
    pub(crate) lengths: BTreeMap<usize, usize>,
    /// The position of a longest one.
    pub(crate) longest: usize,
    pub(crate) first_skipped: Option<String>,
    pub(crate) lost_calls: usize,
    /// Each example's input and answer as the file has them, for data that is scored.
    pub(crate) texts: Vec<(String, String)>,
    digest: Sha256,
    examples: usize,
}

pub(crate) struct Data {
    pub(crate) examples: Examples,
    pub(crate) survey: Survey,
    /// What is trained, in words.
    pub(crate) description: String,
    /// Whether conversations were written out with no template.
    pub(crate) is_plain_chat: bool,
    pub(crate) columns: (Vec<String>, Option<String>),
}

/// A file that is open and has a first record.
pub(crate) struct DataFile {
    name: String,
    first: Row,
    rest: Records,
}

fn data_error(error: hasten_data::Error) -> Error {
    if error.is_refusal() { Error::Refused(error.to_string()) } else { Error::Other(error.into()) }
}

fn fault(place: &Place, problem: &str) -> Error {
    Error::Refused(format!("{place} {problem}"))
}

impl DataFile {
    /// Quick, so that a wrong path or format is found before any download. `flag` is what named it.
    pub(crate) fn open(path: &Path, flag: &str, options: &ReadOptions) -> Result<Self> {
        let name = path.display().to_string();
        let mut rest = Records::open(path, options).map_err(|error| match data_error(error) {
            Error::Refused(cause) if flag == "--eval-data" => {
                Error::Refused(format!("{flag}: {}", cause.replace("--split", "--eval-split")))
            }
            Error::Refused(cause) if !path.exists() => Error::Refused(format!("{flag}: {cause}")),
            other => other,
        })?;
        let Some(first) = rest.next().transpose().map_err(data_error)? else { refuse!("{name} holds no records") };
        first.record.as_ref().map_err(|problem| fault(&first.place, problem))?;
        Ok(Self { name, first, rest })
    }

    /// Gives `take` what `encode` makes of each row, in order. It refuses the file if either fails on any.
    fn for_each(
        self,
        encode: impl Fn(&hasten_data::Record) -> Result<Encoded, String> + Sync,
        mut take: impl FnMut(&Place, Encoded) -> Result<Result<(), String>>,
    ) -> Result<()> {
        let Self { first, mut rest, .. } = self;
        let (mut chunk, mut problems) = (vec![first], Vec::new());
        while problems.len() <= PROBLEMS_SHOWN {
            for row in rest.by_ref().take(ROWS_PER_CHUNK) {
                chunk.push(row.map_err(data_error)?);
            }
            rest.take_notices().iter().for_each(|notice| say(format_args!("Notice: {notice}")));
            if chunk.is_empty() {
                break;
            }
            let encode = |Row { place, record }| (place, record.and_then(|record| encode(&record)));
            for (place, outcome) in chunk.par_drain(..).map(encode).collect::<Vec<_>>() {
                let problem = outcome.map_or_else(|problem| Ok(Err(problem)), |row| take(&place, row))?.err();
                problems.extend(problem.map(|problem| format!("{place} {problem}")));
            }
        }
        if !problems.is_empty() {
            let more = if problems.len() > PROBLEMS_SHOWN { "\nMore rows are bad. " } else { "\n" };
            problems.truncate(PROBLEMS_SHOWN);
            refuse!("{}{more}Fix or remove such rows.", problems.join("\n"));
        }
        Ok(())
    }

    /// `labels` are for a classifier. `is_scored` keeps the texts too.
    pub(crate) fn read(self, model: &Pretrained, reading: &Reading, labels: Expected, is_scored: bool) -> Result<Data> {
        let shape = self
            .first
            .record
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|first| Shape::choose(first, &reading.usage, model));
        let (shape, name) = (shape.map_err(|problem| fault(&self.first.place, &problem))?, self.name.clone());
        let encoder = Encoder::new(model, reading)?;
        let (mut survey, mut writer) = (Survey::default(), store::Writer::new()?);
        let mut seen = model.is_classifier().then(|| Seen::new(labels));
        self.for_each(
            |record| encoder.encode(shape.content(record)?),
            |place, encoded| {
                let label = seen.as_mut().filter(|_| encoded.example.is_some()).map(|seen| seen.add(&encoded.texts.1));
                let label = match label.transpose() {
                    Ok(label) => label,
                    Err(problem) => return Ok(Err(problem)),
                };
                encoded.example.iter().try_for_each(|example| writer.push(example, label.unwrap_or_default()))?;
                survey.add(place, encoded, label, is_scored);
                Ok(Ok(()))
            },
        )?;
        if survey.examples == 0 {
            let calls = if survey.lost_calls > 0 {
                " or has only calls of tools, which the chat template cannot show,"
            } else {
                ""
            };
            refuse!(
                "no row of {name} has anything to train on: each is blank,{calls} or its source fills the {} tokens that \
                 --max-length allows.",
                reading.max_length
            );
        }
        let is_plain_chat = matches!(shape, Shape::Chat(_)) && !encoder.has_template();
        let form = match &shape {
            _ if is_plain_chat => " as `User:` and `Assistant:` lines, because the model has no chat template",
            Shape::Text(_) => "",
            _ if encoder.has_template() => " in the chat template",
            _ => "",
        };
        let examples = writer.finish(seen.map(Seen::settle).transpose()?)?;
        Ok(Data { examples, survey, description: format!("{shape}{form}"), is_plain_chat, columns: shape.columns() })
    }
}

impl Survey {
    fn add(&mut self, place: &Place, encoded: Encoded, label: Option<Provisional>, keeps_texts: bool) {
        self.counts.records += 1;
        self.counts.truncated += usize::from(encoded.was_truncated);
        self.lost_calls += usize::from(encoded.has_lost_calls);
        let Some(example) = encoded.example else {
            self.counts.skipped += 1;
            self.first_skipped.get_or_insert_with(|| place.within_file());
            return;
        };
        self.counts.tokens += example.tokens();
        self.counts.trained_tokens += example.trained();
        self.counts.unknown_tokens += encoded.unknown_tokens;
        if example.tokens() >= self.most_tokens(1) {
            self.longest = self.examples;
        }
        *self.lengths.entry(example.tokens()).or_default() += 1;
        self.examples += 1;
        self.digest_example(&example, label.map(|_| encoded.texts.1.as_str()));
        self.texts.extend(keeps_texts.then_some(encoded.texts));
    }

    /// Checkpoints store the digest, so the rule must never change.
    fn digest_example(&mut self, Example { source, target, untrained, .. }: &Example, label: Option<&str>) {
        let sides =
            [source, target].into_iter().flat_map(|side| [side.len() as u32].into_iter().chain(side.iter().copied()));
        let stretches = untrained.iter().flat_map(|stretch| [stretch.start as u32, stretch.end as u32]);
        self.digest.update(sides.chain(stretches).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        self.digest.update(label.unwrap_or_default());
    }

    /// It is of the tokens, so it follows the columns, the prefix, the tokenizer and the cut, and not the file's name or form.
    pub(crate) fn digest(&self) -> String {
        format!("{:x}", self.digest.clone().finalize())[..16].to_owned()
    }

    /// The tokens of that many of the longest examples.
    pub(crate) fn most_tokens(&self, examples: usize) -> usize {
        self.lengths.iter().rev().flat_map(|(length, count)| std::iter::repeat_n(*length, *count)).take(examples).sum()
    }
}

impl Data {
    pub(crate) fn labels(&self) -> Option<&hasten_models::Labels> {
        self.examples.outputs.as_ref().map(|outputs| &outputs.labels)
    }

    pub(crate) fn longest(&self) -> Result<Example> {
        self.examples.example(self.survey.longest)
    }
}
