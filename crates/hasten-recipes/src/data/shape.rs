//! Which parts of a record are trained on: those that were named, or those of a shape that is known.

use std::fmt;

use hasten_data::Record;
use hasten_models::{Pretrained, Usage};
use serde_json::Value;

use super::columns::{describe, find, kind_of, missing, text, value};
use super::conversation::{Context, Conversation};
use super::unused::{check_is_no_preference, check_is_unrated};

const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
const LABELS: [&str; 2] = ["label", "labels"];
const LABELLED_TEXTS: [&[&str]; 6] = [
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
    Alpaca,
    Squad,
    /// Messages. With a target, only its answers are trained.
    Chat {
        source: String,
        target: Option<String>,
    },
    Labelled {
        texts: Vec<String>,
        label: String,
    },
}

/// What a record says.
pub(super) enum Content {
    Pair(String, String),
    /// A text that may be rendered already, so it keeps its markers.
    Text(String),
    /// A document that was not written for a model, so its `<s>` is HTML.
    Prose(String),
    Chat(Conversation),
    /// One text or two, and the label as it is written.
    Labelled(Vec<String>, String),
}

impl Shape {
    /// Chooses by the first record. If no column is named, the columns that the model was trained on come first.
    pub(super) fn choose(first: &Record, usage: &Usage, model: &Pretrained) -> Result<Self, String> {
        let is_named = usage.names_columns();
        if !is_named && !model.is_classifier() {
            check_is_no_preference(first)?;
        }
        let saved = model.usage();
        let shape = match Self::of(first, saved, model) {
            Ok(as_saved) if saved.names_columns() && !is_named => as_saved,
            _ => Self::of(first, usage, model)?,
        };
        if !is_named {
            shape.check_is_supervised(first)?;
        }
        shape.check_direction(usage, model)?;
        Ok(shape)
    }

    /// Whether a record has a prompt and an answer to it.
    pub(super) fn has_answer(&self) -> bool {
        !matches!(self, Self::Text(_) | Self::Labelled { .. })
    }

    /// Refuses a record whose answer is not simply one to learn.
    pub(super) fn check_is_supervised(&self, record: &Record) -> Result<(), String> {
        let flags = match self {
            Self::Pair { source, target } | Self::Chat { source, target: Some(target) } => {
                format!("--source {source} --target {target}")
            }
            Self::Chat { source, target: None } => format!("--source {source}"),
            Self::Alpaca => "--target output".to_owned(),
            Self::Text(_) | Self::Squad | Self::Labelled { .. } => return Ok(()),
        };
        check_is_no_preference(record)?;
        check_is_unrated(record, &flags)
    }

    /// The columns that the shape reads.
    pub(super) fn used(&self) -> Vec<&str> {
        match self {
            Self::Pair { source, target } | Self::Chat { source, target: Some(target) } => vec![source, target],
            Self::Text(only) | Self::Chat { source: only, target: None } => vec![only],
            Self::Alpaca => vec!["instruction", "input", "output"],
            Self::Squad => vec!["question", "context", "answers"],
            Self::Labelled { texts, label } => texts.iter().chain([label]).map(String::as_str).collect(),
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
        match self {
            Self::Pair { source, target } => (vec![source.clone()], Some(target.clone())),
            Self::Text(text) => (vec![text.clone()], None),
            Self::Labelled { texts, label } => (texts.clone(), Some(label.clone())),
            _ => Default::default(),
        }
    }

    fn of(first: &Record, usage: &Usage, model: &Pretrained) -> Result<Self, String> {
        let has = |name: &str| find(first, name).is_some();
        let has_messages = |name: &str| find(first, name).is_some_and(holds_messages);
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
        if model.is_classifier() {
            let usual = LABELLED_TEXTS.iter().find(|names| names.iter().all(|name| has(name)));
            let texts = Some(sources)
                .filter(|named| !named.is_empty())
                .or(usual.map(|names| names.iter().map(|&name| name.into()).collect()));
            return match texts.zip(target.or(LABELS.into_iter().find(|name| has(name)).map(str::to_owned))) {
                Some((texts, label)) => Ok(Self::Labelled { texts, label }),
                None => Err(format!(
                    "has {}. Pass --source COLUMN for the text (twice for a pair), and --target COLUMN for the label.",
                    describe(first)
                )),
            };
        }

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
            (None, None) if has("instruction") && has("output") => Self::Alpaca,
            (None, Some(target)) if has("instruction") && target.eq_ignore_ascii_case("output") => Self::Alpaca,
            (None, None) if has("question") && has("context") && has("answers") => Self::Squad,
            (None, None) if has("text") && is_causal => Self::Text("text".to_owned()),
            (None, None) if let Some(Value::Object(sides)) = find(first, "translation") => {
                return translation(sides, usage, model);
            }
            _ => {
                let text = if is_causal { ", or only --source to train on all of one text" } else { "" };
                return Err(format!("has {}. Pass both --source COLUMN and --target COLUMN{text}.", describe(first)));
            }
        })
    }

    /// Any `context` makes a pair a conversation.
    pub(super) fn content(&self, record: &Record, context: &Context) -> Result<Content, String> {
        let (source, target) = match self {
            Self::Pair { source, target } => (text(record, source)?, text(record, target)?),
            Self::Alpaca => (instruction(record)?, text(record, "output")?),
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
                let label = match find(record, label) {
                    None | Some(Value::Null) => String::new(),
                    Some(Value::String(name)) => name.trim().to_owned(),
                    Some(plain @ (Value::Number(_) | Value::Bool(_))) => plain.to_string(),
                    Some(other) => {
                        return Err(format!("has {} in `{label}`, where one label is needed.", kind_of(other)));
                    }
                };
                let texts = texts.iter().map(|column| text(record, column)).collect::<Result<_, _>>()?;
                return Ok(Content::Labelled(texts, label));
            }
        };
        if context.first_column().is_some() && !source.trim().is_empty() {
            return Conversation::of_pair(source, Some(target)).with_context(context).map(Content::Chat);
        }
        Ok(Content::Pair(source, target))
    }
}

/// A list of messages, or just one.
fn holds_messages(value: &Value) -> bool {
    let is_message = |fields: &Record| ["role", "from"].iter().any(|key| find(fields, key).is_some());
    value.get(0).is_some_and(Value::is_object) || value.as_object().is_some_and(is_message)
}

/// What a record that may have no target asks of a model: one text, two for a classifier, or a conversation.
pub(super) fn prompt(record: &Record, [usage, saved]: [&Usage; 2], is_classifier: bool) -> Result<Content, String> {
    let has = |name: &str| find(record, name).is_some();
    let resolve =
        |name: &String| if has(name) || !has("translation") { name.clone() } else { format!("translation.{name}") };
    let saved = Some(&saved.source).filter(|names| !names.is_empty() && names.iter().all(|name| has(&resolve(name))));
    let named = Some(&usage.source)
        .filter(|names| !names.is_empty())
        .or(saved)
        .map(|names| names.iter().map(resolve).collect());
    let pairs = if is_classifier { &LABELLED_TEXTS[..] } else { &[] };
    let singles = ["prompt"].iter().chain(&CONVERSATIONS).map(std::slice::from_ref);
    let usual = pairs.iter().copied().chain(singles).find(|names| names.iter().all(|name| has(name)));
    let columns: Vec<String> = match named.or(usual.map(|names| names.iter().map(|&name| name.into()).collect())) {
        Some(columns) => columns,
        None if has("instruction") => return instruction(record).map(Content::Text),
        None if has("question") && has("context") => return question(record).map(Content::Text),
        // Beside an instruction, `text` often holds the answer too.
        None if has("text") => vec!["text".to_owned()],
        None => return Err(format!("has {}. Name the prompt's with --source.", describe(record))),
    };
    if value(record, &columns[0])?.is_array() {
        let context = Context::of(record, &[&columns[0]]);
        return Conversation::read(record, &columns[0], None)?.with_context(&context).map(Content::Chat);
    }
    let mut texts = columns.iter().map(|column| text(record, column)).collect::<Result<Vec<_>, _>>()?;
    Ok(if is_classifier { Content::Labelled(texts, String::new()) } else { Content::Text(texts.remove(0)) })
}

fn instruction(record: &Record) -> Result<String, String> {
    let input = match find(record, "input") {
        None | Some(Value::Null) => String::new(),
        Some(_) => text(record, "input")?,
    };
    let instruction = text(record, "instruction")?;
    Ok(if input.trim().is_empty() { instruction } else { format!("{instruction}\n\n{input}") })
}

fn question(record: &Record) -> Result<String, String> {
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
            Self::Alpaca => formatter.write_str("`output` given `instruction` and `input`"),
            Self::Squad => formatter.write_str("the first of `answers` given `question` and `context`"),
            Self::Chat { source, target: None } => write!(formatter, "the assistant's turns of `{source}`"),
            Self::Chat { source, target: Some(target) } => {
                write!(formatter, "the assistant's turns of `{target}` given `{source}`")
            }
            Self::Labelled { texts, label } => write!(formatter, "`{label}` given `{}`", texts.join("` and `")),
        }
    }
}
