//! Which parts of a record are trained on: those that were named, or those of a shape that is known.

use std::fmt;

use hasten_data::Record;
use hasten_models::{Pretrained, Usage};
use serde_json::Value;

use super::columns::{describe, find, missing, text, value};
use super::conversation::{Context, Conversation};
use super::label_source::LabelSource;
use super::preference::{
    OUTPUTS, check_has_no_prompt, check_is_no_preference, preference_columns, preference_shapes, verdict,
    verdict_column,
};
use super::prompt_source::{PromptRecord, PromptSource};
use super::unused::check_is_unrated;
use super::{Reading, RecordKind};

pub(super) const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
const LABELS: [&str; 2] = ["label", "labels"];
pub(super) const LABELLED_TEXTS: [&[&str]; 6] = [
    &["sentence1", "sentence2"],
    &["premise", "hypothesis"],
    &["question1", "question2"],
    &["question", "sentence"],
    &["text"],
    &["sentence"],
];

#[derive(Clone, Debug)]
pub(crate) enum Shape {
    /// The target is trained, given the source.
    Pair {
        source: String,
        target: String,
    },
    /// A column whose whole text is trained.
    Text(String),
    /// The target is trained, given `instruction` and `input`.
    Alpaca {
        target: String,
    },
    Squad,
    /// Messages. With a target, only its answers are trained.
    Chat {
        source: String,
        target: Option<String>,
    },
    Labelled {
        texts: Vec<String>,
        label: LabelSource,
    },
    /// A chosen and a rejected answer to one prompt.
    Preference(Box<[Self; 2]>),
    /// An answer, and the column that says whether it is good.
    Rated {
        answer: Box<Self>,
        label: String,
    },
    Prompt(PromptSource),
}

/// What a record says.
pub(super) enum Content {
    Pair(String, String),
    /// A text that may be rendered already, so it keeps its markers.
    Text(String),
    /// A document that was not written for a model, so its `<s>` is HTML.
    Prose(String),
    Chat(Conversation),
    /// One text or two, and the label as it is written, or the list of them.
    Labelled(Vec<String>, String),
    /// The chosen answer and the rejected one.
    Preference(Box<[Self; 2]>),
    /// An answer, and whether it is good.
    Rated(Box<Self>, bool),
    /// What the model is to answer, and what rewards are told of it.
    Prompt(Box<Self>, PromptRecord),
}

impl Shape {
    /// Chooses by the first record.
    pub(super) fn choose(first: &Record, reading: &Reading, model: &Pretrained) -> Result<Self, String> {
        let usage = &reading.usage;
        match reading.records {
            RecordKind::Answers => {
                if !usage.names_columns() {
                    check_is_no_preference(first)?;
                }
                let shape = Self::as_saved_or_found(usage, model, |usage| Self::of_answers(first, usage, model))?;
                if !usage.names_columns() {
                    shape.check_is_supervised(first)?;
                }
                shape.check_direction(usage, model)?;
                Ok(shape)
            }
            RecordKind::Labelled => {
                Self::as_saved_or_found(usage, model, |named| Self::of_labelled(first, named, reading, model))
            }
            RecordKind::Preferences => Self::of_preference(first, reading, model),
            RecordKind::Rated => Self::of_rated(first, reading, model),
            RecordKind::Prompts => PromptSource::of(first, [usage, model.usage()], reading.records).map(Self::Prompt),
        }
    }

    /// If no column is named, the columns that the model was trained on come first.
    fn as_saved_or_found(
        usage: &Usage,
        model: &Pretrained,
        find_with: impl Fn(&Usage) -> Result<Self, String>,
    ) -> Result<Self, String> {
        let saved = model.usage();
        match find_with(saved) {
            Ok(as_saved) if saved.names_columns() && !usage.names_columns() => Ok(as_saved),
            _ => find_with(usage),
        }
    }

    fn of_preference(first: &Record, reading: &Reading, model: &Pretrained) -> Result<Self, String> {
        let sides = preference_shapes(first, reading)?;
        if model.is_encoder_decoder() && matches!(sides[0], Self::Text(_)) {
            return Err(format!("has {}, and no prompt for the encoder. Name one with --source.", describe(first)));
        }
        Ok(Self::Preference(sides.into()))
    }

    fn of_rated(first: &Record, reading: &Reading, model: &Pretrained) -> Result<Self, String> {
        let columns = &reading.columns;
        if columns.label.is_none() && (columns.rejected.is_some() || preference_columns(first).is_some()) {
            return Self::of_preference(first, reading, model);
        }
        let answer = Self::of_answers(first, &reading.usage, model)?;
        if !answer.has_answer() {
            return Err(format!("has {}. Pass both --source COLUMN and --target COLUMN.", describe(first)));
        }
        let Some(label) = columns.label.as_deref().or(verdict_column(first)) else {
            return Err(format!(
                "has {}, and none says true or false of the answer. Name that one with --label COLUMN.",
                describe(first)
            ));
        };
        value(first, label)?;
        Ok(Self::Rated { answer: answer.into(), label: label.to_owned() })
    }

    /// The shape of a preference's chosen answer, or of a rated one, or else this shape itself.
    fn of_one_answer(&self) -> &Self {
        match self {
            Self::Preference(sides) => &sides[0],
            Self::Rated { answer, .. } => answer,
            other => other,
        }
    }

    /// Whether a record has a prompt and an answer to it, or is to get one.
    pub(super) fn has_answer(&self) -> bool {
        !matches!(self.of_one_answer(), Self::Text(_) | Self::Labelled { .. })
    }

    pub(super) fn has_messages(&self) -> bool {
        matches!(self.of_one_answer(), Self::Chat { .. } | Self::Prompt(PromptSource::Messages(_)))
    }

    /// Refuses a record whose answer is not simply one to learn.
    pub(super) fn check_is_supervised(&self, record: &Record) -> Result<(), String> {
        let flags = match self {
            Self::Pair { source, target } | Self::Chat { source, target: Some(target) } => {
                format!("--source {source} --target {target}")
            }
            Self::Chat { source, target: None } => format!("--source {source}"),
            Self::Alpaca { target } => format!("--target {target}"),
            _ => return Ok(()),
        };
        check_is_no_preference(record)?;
        check_is_unrated(record, &flags)
    }

    /// The columns that the shape reads.
    pub(super) fn used(&self) -> Vec<&str> {
        match self {
            Self::Pair { source, target } | Self::Chat { source, target: Some(target) } => vec![source, target],
            Self::Text(only) | Self::Chat { source: only, target: None } => vec![only],
            Self::Alpaca { target } => vec!["instruction", "input", target],
            Self::Squad => vec!["question", "context", "answers"],
            Self::Labelled { texts, label } => texts.iter().chain(label.columns()).map(String::as_str).collect(),
            Self::Preference(sides) => sides.iter().flat_map(Self::used).collect(),
            Self::Rated { answer, label } => [answer.used(), vec![label]].concat(),
            Self::Prompt(source) => source.columns(),
        }
    }

    /// The columns or the codes may be those that the model was saved with, and only the others reversed.
    fn check_direction(&self, usage: &Usage, model: &Pretrained) -> Result<(), String> {
        let (Self::Pair { source, target }, Some(from), Some(to)) = (self, &usage.source_lang, &usage.target_lang)
        else {
            return Ok(());
        };
        let is_named_for = |column: &str, code: &str| {
            model.tokenizer().near_languages(column.rsplit('.').next().unwrap_or(column)).first() == Some(&code)
        };
        if from != to && is_named_for(source, to) && is_named_for(target, from) {
            return Err(format!(
                "would be read from `{source}` as {from} to `{target}` as {to}, which looks reversed. Pass --source, --target, --source-lang and --target-lang so that they agree."
            ));
        }
        Ok(())
    }

    /// The sources and the target, if they are plain columns.
    pub(super) fn columns(&self) -> (Vec<String>, Option<String>) {
        match self.of_one_answer() {
            Self::Pair { source, target } => (vec![source.clone()], Some(target.clone())),
            Self::Text(text) => (vec![text.clone()], None),
            Self::Labelled { texts, label } => (texts.clone(), label.target()),
            _ => Default::default(),
        }
    }

    /// The named sources and target, each of which the record must have.
    fn named_columns(first: &Record, usage: &Usage) -> Result<(Vec<String>, Option<String>), String> {
        let has = |name: &str| find(first, name).is_some();
        // A language's name is enough for a column of a `translation` object.
        let resolve = |name: &String| {
            Some(format!("translation.{name}")).filter(|path| !has(name) && has(path)).unwrap_or(name.clone())
        };
        let sources: Vec<_> = usage.source.iter().map(resolve).collect();
        let target = usage.target.as_ref().map(resolve);
        // A misspelt name should be one message, not one for each row.
        if let Some(name) = sources.iter().chain(&target).find(|name| !has(name)) {
            return Err(format!("{} Name the columns with --source and --target.", missing(first, name)));
        }
        Ok((sources, target))
    }

    /// `usage` has the columns: those of the flags, or those that the model was saved with.
    fn of_labelled(first: &Record, usage: &Usage, reading: &Reading, model: &Pretrained) -> Result<Self, String> {
        let has = |name: &str| find(first, name).is_some();
        let (sources, target) = Self::named_columns(first, usage)?;
        let usual = LABELLED_TEXTS.iter().find(|names| names.iter().all(|name| has(name)));
        let texts = Some(sources)
            .filter(|named| !named.is_empty())
            .or(usual.map(|names| names.iter().map(|&name| name.into()).collect()));

        let Usage { label_columns, label_separator, .. } = &reading.usage;
        let label = match label_columns.iter().find(|name| !has(name)) {
            None if !label_columns.is_empty() => Some(LabelSource::Indicators(label_columns.clone())),
            // The model's own columns need not be in every file.
            Some(name) if *label_columns != model.usage().label_columns => {
                return Err(format!("{} Check --label-columns.", missing(first, name)));
            }
            _ => {
                let name = target.or(LABELS.into_iter().find(|name| has(name)).map(str::to_owned));
                name.map(|name| LabelSource::Column { name, separator: label_separator.clone() })
            }
        };
        match texts.zip(label) {
            Some((texts, label)) => Ok(Self::Labelled { texts, label }),
            None => Err(format!(
                "has {}. Pass --source COLUMN for the text (twice for a pair), and --target COLUMN for the label. \
                 If each label has a column of 0 and 1, name those with --label-columns.",
                describe(first)
            )),
        }
    }

    /// Whether a model would find a prompt and an answer in the record, with no column named.
    pub(super) fn finds_answer(first: &Record, model: &Pretrained) -> bool {
        Self::of_answers(first, &Usage::default(), model).is_ok_and(|shape| shape.has_answer())
    }

    fn of_answers(first: &Record, usage: &Usage, model: &Pretrained) -> Result<Self, String> {
        let has = |name: &str| find(first, name).is_some();
        let has_messages = |name: &str| find(first, name).is_some_and(holds_messages);
        let (sources, target) = Self::named_columns(first, usage)?;
        let alpaca = || Self::Alpaca { target: "output".to_owned() };
        let is_causal = !model.is_encoder_decoder();
        let pair = |source: &str, target: &str| {
            if has_messages(source) || has_messages(target) {
                Self::Chat { source: source.to_owned(), target: Some(target.to_owned()) }
            } else {
                Self::Pair { source: source.to_owned(), target: target.to_owned() }
            }
        };
        Ok(match (sources.first(), target) {
            (Some(source), Some(target)) => pair(source, &target),
            (Some(messages), None) if has_messages(messages) => Self::Chat { source: messages.clone(), target: None },
            (Some(text), None) if is_causal => Self::Text(text.clone()),
            (Some(source), None) if has("completion") => pair(source, "completion"),
            (None, Some(target)) if has("prompt") => pair("prompt", &target),
            (None, None) if has("prompt") && has("completion") => pair("prompt", "completion"),
            (None, None) if let Some(name) = CONVERSATIONS.into_iter().find(|name| has_messages(name)) => {
                Self::Chat { source: name.to_owned(), target: None }
            }
            (None, None) if has("instruction") && has("output") => alpaca(),
            (None, Some(target)) if has("instruction") && target.eq_ignore_ascii_case("output") => alpaca(),
            (None, None) if has("question") && has("context") && has("answers") => Self::Squad,
            (None, None) if has("text") && is_causal => Self::Text("text".to_owned()),
            (None, None) if let Some(Value::Object(sides)) = find(first, "translation") => {
                return translation(sides, usage, model);
            }
            _ => {
                let text = if is_causal { ", or only --source to train on all of one text" } else { "" };
                let hint = match verdict_column(first) {
                    Some(label) => format!(" To learn from the true and false of `{label}`, add --objective kto."),
                    None if has("prompt") => " Prompts alone are for GRPO, which needs a --reward.".to_owned(),
                    None => String::new(),
                };
                let columns = describe(first);
                return Err(format!("has {columns}. Pass both --source COLUMN and --target COLUMN{text}.{hint}"));
            }
        })
    }

    /// Any `context` makes a pair a conversation.
    pub(super) fn content(&self, record: &Record, context: &Context) -> Result<Content, String> {
        let (source, target) = match self {
            Self::Pair { source, target } => (text(record, source)?, text(record, target)?),
            Self::Alpaca { target } => (instruction(record)?, text(record, target)?),
            Self::Squad => {
                // A question with no answer is skipped. `datasets` stores the answers column by column.
                let answer =
                    ["answers.0.text", "answers.text.0"].into_iter().find_map(|path| find(record, path)?.as_str());
                (question(record)?, answer.unwrap_or_default().to_owned())
            }
            Self::Text(column) => return text(record, column).map(Content::Text),
            Self::Chat { source, target } => {
                return Conversation::read(record, source, target.as_deref())?.with_context(context).map(Content::Chat);
            }
            Self::Labelled { texts, label } => {
                let label = label.read(record)?;
                let texts = texts.iter().map(|column| text(record, column)).collect::<Result<_, _>>()?;
                return Ok(Content::Labelled(texts, label));
            }
            Self::Preference(sides) => {
                if sides[1].used().contains(&OUTPUTS[1]) && find(record, "output.2").is_some() {
                    return Err("has more than two answers in `output`, where a chosen and a rejected one are needed."
                        .to_owned());
                }
                if let Self::Text(chosen) = &sides[0] {
                    check_has_no_prompt(record, chosen)?;
                }
                let sides = [sides[0].content(record, context)?, sides[1].content(record, context)?];
                return Ok(Content::Preference(sides.into()));
            }
            Self::Rated { answer, label } => {
                return Ok(Content::Rated(answer.content(record, context)?.into(), verdict(record, label)?));
            }
            Self::Prompt(source) => return source.for_rollouts(record, context),
        };
        if context.first_column().is_some() && !source.trim().is_empty() {
            return Conversation::of_pair(source, Some(target)).with_context(context).map(Content::Chat);
        }
        Ok(Content::Pair(source, target))
    }
}

/// A list of messages, or just one.
pub(super) fn holds_messages(value: &Value) -> bool {
    let is_message = |fields: &Record| ["role", "from"].iter().any(|key| find(fields, key).is_some());
    value.get(0).is_some_and(Value::is_object) || value.as_object().is_some_and(is_message)
}

pub(super) fn instruction(record: &Record) -> Result<String, String> {
    let input = match find(record, "input") {
        None | Some(Value::Null) => String::new(),
        Some(_) => text(record, "input")?,
    };
    let instruction = text(record, "instruction")?;
    Ok(if input.trim().is_empty() { instruction } else { format!("{instruction}\n\n{input}") })
}

pub(super) fn question(record: &Record) -> Result<String, String> {
    Ok(format!("question: {} context: {}", text(record, "question")?, text(record, "context")?))
}

/// Only the user knows the direction of a translation.
fn translation(sides: &Record, usage: &Usage, model: &Pretrained) -> Result<Shape, String> {
    let side = |code: &Option<String>| {
        let code = code.as_deref()?;
        let key =
            sides.keys().find(|key| *key == code || model.tokenizer().near_languages(key).first() == Some(&code))?;
        Some(format!("translation.{key}"))
    };
    if let Some((source, target)) = side(&usage.source_lang).zip(side(&usage.target_lang)) {
        return Ok(Shape::Pair { source, target });
    }
    let names: Vec<&str> = sides.keys().take(20).map(String::as_str).collect();
    let [source, target] = [0, 1].map(|at| names.get(at).copied().unwrap_or("NAME"));
    Err(format!(
        "has translations in {}. Say which way to go, as in --source {source} --target {target}.",
        names.join(", ")
    ))
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pair { source, target } => write!(formatter, "`{target}` given `{source}`"),
            Self::Text(text) => write!(formatter, "all of `{text}`"),
            Self::Alpaca { target } => write!(formatter, "`{target}` given `instruction` and `input`"),
            Self::Squad => formatter.write_str("the first of `answers` given `question` and `context`"),
            Self::Chat { source, target: None } => write!(formatter, "the assistant's turns of `{source}`"),
            Self::Chat { source, target: Some(target) } => {
                write!(formatter, "the assistant's turns of `{target}` given `{source}`")
            }
            Self::Labelled { texts, label } => write!(formatter, "{label} given `{}`", texts.join("` and `")),
            Self::Preference(sides) => {
                let [chosen, rejected] = sides.each_ref().map(Self::used);
                let (chosen, prompt) = chosen.split_last().unwrap_or((&"", &[]));
                let rejected = rejected.last().unwrap_or(&"");
                write!(formatter, "`{chosen}` over `{rejected}` given ")?;
                if prompt.is_empty() {
                    return formatter.write_str("the start that they share");
                }
                write!(formatter, "`{}`", prompt.join("` and `"))
            }
            Self::Rated { answer, label } => write!(formatter, "{answer}, rated by `{label}`"),
            Self::Prompt(source) => write!(formatter, "answers to `{}`", source.columns().join("` and `")),
        }
    }
}
