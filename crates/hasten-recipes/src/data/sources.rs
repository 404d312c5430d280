//! Tokenizing the sources of one flag, each by its own shape and all in one format.

use std::collections::BTreeSet;

use hasten::{Result, refuse};
use hasten_data::{ReadOptions, Record, counted};
use hasten_models::{Labels, Pretrained};

use super::builder::{Builder, Entry, refuse_as_empty};
use super::class_names::{ClassNames, in_datasets_order};
use super::columns::find;
use super::conversation::Context;
use super::encode::Encoder;
use super::label_source::LabelSource;
use super::numeric_columns::ColumnTypes;
use super::record_tokenizer::{Keep, RecordTokenizer};
use super::rows::Overlap;
use super::shape::Shape;
use super::source::{Columns, Source};
use super::token_cache::TokenCache;
use super::{Data, DataFile, Expected, FileFlag, PromptRecord, Reading, RecordKind};
use crate::finetune::announce::say;

/// Sources that are open. There is at least one.
pub(crate) struct Sources(Vec<OpenSource>);

struct OpenSource {
    file: DataFile,
    columns: Columns,
}

/// Sources whose shapes are known.
pub(super) struct Shaped<'a> {
    model: &'a Pretrained,
    sources: Vec<ShapedSource>,
    /// Whether prompts and answers are conversations.
    is_chat: bool,
}

struct ShapedSource {
    file: DataFile,
    /// With this source's columns.
    reading: Reading,
    shape: Shape,
}

/// What the sources turned out to hold.
#[derive(Default)]
pub(super) struct Layout {
    pub(super) names: Vec<String>,
    /// What is trained of each source, in words.
    descriptions: Vec<String>,
    pub(super) is_plain_chat: bool,
    pub(super) is_text: bool,
    /// Those of the first source.
    pub(super) columns: (Vec<String>, Option<String>),
    pub(super) numeric_columns: BTreeSet<String>,
}

impl Layout {
    pub(super) fn description(&self) -> String {
        match &self.descriptions[..] {
            [only] => only.clone(),
            several => format!("from {} sources", several.len()),
        }
    }
}

impl Sources {
    /// `shared` are the columns for sources that name none. Of several sources, one that lacks them goes by its shape.
    pub(crate) fn open(sources: &[Source], shared: &Columns, flag: FileFlag, options: &ReadOptions) -> Result<Self> {
        let mut options = options.clone();
        if options.columns.is_empty() {
            options.columns = shared.names().cloned().collect();
        }
        let mut opened = Vec::new();
        for source in sources {
            let columns = if source.columns.is_empty() { shared } else { &source.columns };
            let mut open = OpenSource { file: DataFile::open(source, flag, &options)?, columns: columns.clone() };
            open.fill_columns_from(shared, sources.len() == 1 && flag == FileFlag::Data);
            opened.push(open);
        }
        // If none has them, they are misspelt, and that is refused when the shapes are chosen.
        let takes_shared: Vec<_> = sources.iter().map(|source| source.columns.is_empty()).collect();
        if opened.iter().zip(&takes_shared).any(|(source, takes)| *takes && source.has_any_column()) {
            for (source, takes) in opened.iter_mut().zip(takes_shared) {
                if takes && !source.has_any_column() {
                    source.columns = Columns::default();
                }
            }
        }
        Ok(Self(opened))
    }

    pub(crate) fn first_record(&self) -> &Record {
        &self.0[0].file.first
    }

    pub(crate) fn first_columns(&self) -> &Columns {
        &self.0[0].columns
    }

    /// Scores on records that are trained on say nothing of new ones, and would choose the wrong best step.
    pub(crate) fn check_is_apart_from(&self, training: &Self) -> Result<()> {
        for (source, trained) in self.0.iter().flat_map(|source| training.0.iter().map(move |other| (source, other))) {
            let name = &source.file.name;
            match source.file.overlap_with(&trained.file) {
                Overlap::None => {}
                Overlap::SameFile => say(format_args!("Warning: {name} is trained on, so its scores are not held out")),
                Overlap::Some => refuse!(
                    "the held-out records of {name} are also trained on. Give the two slices that do not overlap, as in \
                     --split 'train[:90%]' --eval-split 'train[90%:]', or use --eval-fraction."
                ),
            }
        }
        Ok(())
    }

    /// One source after another. `labels` are for a classifier. With `is_scored`, the records' texts are kept too.
    pub(crate) fn read(self, model: &Pretrained, reading: &Reading, labels: Expected, is_scored: bool) -> Result<Data> {
        let mut shaped = self.choose_shapes(model, reading)?;
        let named_classes = shaped.name_classes(&labels)?;
        let mut builder = Builder::new(reading, labels.in_order_of(named_classes.as_ref()), is_scored)?;
        let keep = if is_scored { Keep::Texts } else { Keep::Nothing };
        let layout = shaped.tokenize(keep, |_, entry| builder.add(entry))?;
        builder.finish(&layout)
    }

    pub(super) fn choose_shapes<'a>(self, model: &'a Pretrained, reading: &Reading) -> Result<Shaped<'a>> {
        let mut shaped = Shaped { model, sources: Vec::new(), is_chat: false };
        for OpenSource { file, columns } in self.0 {
            let most = reading.records.most_sources();
            if columns.source.len() > most {
                refuse!(
                    "{} is given {} `source` columns, but this model takes at most {most}",
                    file.name,
                    columns.source.len()
                );
            }
            let reading = reading.with_columns(model, columns);
            let shape = Shape::choose(&file.first, &reading, model).map_err(|problem| file.fault(&problem))?;
            let mut source = ShapedSource { file, reading, shape };
            shaped.is_chat |= source.is_chat(model)?;
            shaped.sources.push(source);
        }
        Ok(shaped)
    }
}

impl OpenSource {
    fn has_column(&self, name: &str) -> bool {
        let has = |name: &str| find(&self.file.first, name).is_some();
        has(name) || has(&format!("translation.{name}"))
    }

    fn has_any_column(&self) -> bool {
        self.columns.names().any(|name| self.has_column(name))
    }

    /// A key replaces only its own flag. Beside other sources, a flag applies only if this one has its column.
    fn fill_columns_from(&mut self, shared: &Columns, is_alone: bool) {
        if self.columns.source.is_empty() && (is_alone || shared.source.iter().all(|name| self.has_column(name))) {
            self.columns.source.clone_from(&shared.source);
        }
        if self.columns.target.is_none() {
            self.columns.target = shared.target.clone().filter(|name| is_alone || self.has_column(name));
        }
    }
}

impl<'a> Expected<'a> {
    /// For a model that is no classifier.
    pub(crate) const NO_LABELS: Self = Self::Any { own: None, as_values: None };

    /// Classes that datasets have named take the place of the model's own.
    pub(super) fn in_order_of(mut self, named: Option<&'a Labels>) -> Self {
        if let Self::Any { own, .. } = &mut self {
            *own = named.or(*own);
        }
        self
    }
}

impl Shaped<'_> {
    /// Has each dataset's class numbers read as their names, and gives the classes if the model lacks any.
    pub(super) fn name_classes(&mut self, labels: &Expected) -> Result<Option<Labels>> {
        for source in &mut self.sources {
            if let Shape::Labelled { label: LabelSource::Column { name, .. }, .. } = &source.shape {
                source.file.named_classes = ClassNames::of(&source.file, name, labels);
            }
        }
        let Expected::Any { own, .. } = labels else { return Ok(None) };
        if let Some(named) = self.sources.iter().find_map(|source| source.file.named_classes.as_ref()) {
            for source in self.sources.iter().filter(|source| source.file.named_classes.is_none()) {
                if let Shape::Labelled { label: LabelSource::Column { name, .. }, .. } = &source.shape {
                    named.check_goes_with(&source.file, name)?;
                }
            }
        }
        Ok(in_datasets_order(self.sources.iter().map(|source| &source.file), *own))
    }

    /// Gives `take` each record with the position of its source. Its inner error is a problem of that record.
    pub(super) fn tokenize(
        self,
        keep: Keep,
        mut take: impl FnMut(usize, Entry) -> Result<Result<(), String>>,
    ) -> Result<Layout> {
        let is_alone = self.sources.len() == 1;
        let has_template = self.model.chat_template().is_some();
        let mut layout = Layout {
            is_plain_chat: self.is_chat && !has_template,
            is_text: self.sources.iter().all(|source| matches!(source.shape, Shape::Text(_))),
            columns: self.sources[0].shape.columns(),
            ..Layout::default()
        };
        let mut column_types = ColumnTypes::default();
        for (position, source) in self.sources.into_iter().enumerate() {
            let name = source.file.name.clone();
            let is_chat = self.is_chat && source.shape.has_answer();
            let description = describe(&source.shape, is_chat, has_template);
            // Rewards may read any column, and name the record when they fail.
            let is_for_rewards = source.reading.records == RecordKind::Prompts;
            let mut records = 0;
            let mut has_examples = false;
            let ShapedSource { file, reading, shape } = source;
            let tokenizer = RecordTokenizer::new(self.model, &reading, &shape, is_chat, keep)?;
            let choices = format!("{:?}", (&shape, is_chat, keep));
            let mut cache = TokenCache::new(self.model, &reading, &choices);
            file.for_each(
                Some(&mut cache),
                |place, record| tokenizer.encode(place, record),
                |place, encoded| {
                    records += 1;
                    has_examples |= !encoded.examples.is_empty();
                    if is_for_rewards && place.is_in_csv() {
                        for note in &encoded.notes {
                            column_types.add(&PromptRecord::parse(note)?.columns);
                        }
                    }
                    let place = match (encoded.examples.is_empty(), is_alone) {
                        (true, true) => place.position().to_string(),
                        (true, false) => format!("{} of {name}", place.position()),
                        (false, _) if is_for_rewards => place.to_string(),
                        (false, _) => String::new(),
                    };
                    take(position, Entry { encoded, place })
                },
            )?;
            cache.announce(&name);
            if !is_alone {
                if !has_examples {
                    return refuse_as_empty(&name, &reading);
                }
                say(format_args!("Source: {name}, {}: {description}", counted(records, "record")));
            }
            layout.names.push(name);
            layout.descriptions.push(description);
        }
        layout.numeric_columns = column_types.numeric();
        Ok(layout)
    }
}

fn describe(shape: &Shape, is_chat: bool, has_template: bool) -> String {
    match (is_chat, has_template) {
        (true, true) => format!("{shape} in the chat template"),
        (true, false) => format!("{shape} as `User:` and `Assistant:` lines, because the model has no chat template"),
        (false, _) => shape.to_string(),
    }
}

impl ShapedSource {
    /// Whether the records are conversations. Without a template, pairs count only if they have a system prompt
    /// or other context.
    fn is_chat(&mut self, model: &Pretrained) -> Result<bool> {
        let Self { file, reading, shape } = self;
        if !shape.has_answer() {
            return Ok(false);
        }
        if shape.has_messages() || reading.usage.system.is_some() || Encoder::new(model, reading)?.pairs_are_chat {
            return Ok(true);
        }
        // Beside columns that the user has named, a model with no template is given just those.
        if reading.usage.names_columns() {
            return Ok(false);
        }
        Ok(file.opening()?.any(|record| Context::of(record, &shape.used()).first_column().is_some()))
    }
}
