//! Where a record that may have no target has its prompt. A problem is worded to follow "line N".

use hasten_data::Record;
use hasten_models::Usage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::RecordKind;
use super::columns::{describe, find, text, value};
use super::conversation::{Context, Conversation};
use super::message::{Message, Role};
use super::shape::{CONVERSATIONS, Content, LABELLED_TEXTS, instruction, question};

/// Names that hold a prompt where no known shape does.
const QUESTIONS: [&str; 3] = ["question", "problem", "query"];

#[derive(Clone, Debug)]
pub(crate) enum PromptSource {
    Text(String),
    Messages(String),
    /// One text or two, for a classifier.
    Unlabelled(Vec<String>),
    Instruction,
    Question,
}

/// What rewards are told of a record.
#[derive(Deserialize, Serialize)]
pub(crate) struct PromptRecord {
    /// A text, or a list of messages.
    pub(crate) prompt: Value,
    /// All but a column named `prompt`.
    pub(crate) columns: Record,
}

impl PromptRecord {
    /// From a prompt's [note](super::Item::note).
    pub(crate) fn parse(note: &str) -> hasten::Result<Self> {
        Ok(serde_json::from_str(note).map_err(std::io::Error::other)?)
    }
}

impl PromptSource {
    /// The named columns come first, and then those that the model was saved with.
    pub(super) fn of(record: &Record, [usage, saved]: [&Usage; 2], records: RecordKind) -> Result<Self, String> {
        let has = |name: &str| find(record, name).is_some();
        let resolve =
            |name: &String| if has(name) || !has("translation") { name.clone() } else { format!("translation.{name}") };
        let was_trained_on_pairs = saved.source.len() == 2;
        let saved =
            Some(&saved.source).filter(|names| !names.is_empty() && names.iter().all(|name| has(&resolve(name))));
        let named = Some(&usage.source)
            .filter(|names| !names.is_empty())
            .or(saved)
            .map(|names| names.iter().map(resolve).collect());
        let is_for_labels = records == RecordKind::Labelled;
        let pairs = if is_for_labels { &LABELLED_TEXTS[..] } else { &[] };
        let singles = ["prompt"].iter().chain(&CONVERSATIONS).map(std::slice::from_ref);
        let usual = pairs.iter().copied().chain(singles).find(|names| names.iter().all(|name| has(name)));
        let usual = usual.map(|names| names.iter().map(|&name| name.into()).collect());
        let mut columns: Vec<String> = match named.or(usual) {
            Some(columns) => columns,
            None if has("instruction") => return Ok(Self::Instruction),
            None if has("question") && has("context") => return Ok(Self::Question),
            // Beside an instruction or a question, `text` often holds the answer too.
            None if records == RecordKind::Prompts
                && let Some(name) = QUESTIONS.into_iter().find(|name| has(name)) =>
            {
                vec![name.to_owned()]
            }
            None if has("text") => vec!["text".to_owned()],
            None => return Err(format!("has {}. Name the prompt's with --source.", describe(record))),
        };
        if was_trained_on_pairs && columns.len() == 1 && usage.source.is_empty() {
            return Err(format!("has {}, and the model reads two texts. Name each with --source.", describe(record)));
        }
        Ok(if value(record, &columns[0])?.is_array() {
            Self::Messages(columns.remove(0))
        } else if is_for_labels {
            Self::Unlabelled(columns)
        } else {
            Self::Text(columns.remove(0))
        })
    }

    pub(super) fn columns(&self) -> Vec<&str> {
        match self {
            Self::Text(column) | Self::Messages(column) => vec![column],
            Self::Unlabelled(columns) => columns.iter().map(String::as_str).collect(),
            Self::Instruction => vec!["instruction", "input"],
            Self::Question => vec!["question", "context"],
        }
    }

    /// What the record asks of a model: one text, two for a classifier, or a conversation.
    pub(super) fn content(&self, record: &Record) -> Result<Content, String> {
        match self {
            Self::Text(column) => text(record, column).map(Content::Text),
            Self::Messages(column) => {
                let context = Context::of(record, &[column]);
                Conversation::read(record, column, None)?.with_context(&context).map(Content::Chat)
            }
            Self::Unlabelled(columns) => {
                let texts = columns.iter().map(|column| text(record, column)).collect::<Result<_, _>>()?;
                Ok(Content::Labelled(texts, String::new()))
            }
            Self::Instruction => instruction(record).map(Content::Text),
            Self::Question => question(record).map(Content::Text),
        }
    }

    /// The same with the record for rewards. Any `context` makes a text a conversation, of which rewards get the text.
    pub(super) fn for_rollouts(&self, record: &Record, context: &Context) -> Result<Content, String> {
        let (inner, prompt) = match self.content(record)? {
            Content::Text(text) if context.first_column().is_some() && !text.trim().is_empty() => {
                let conversation = Conversation::of_pair(text.clone(), None).with_context(context)?;
                (Content::Chat(conversation), text.into())
            }
            Content::Text(text) => (Content::Text(text.clone()), text.into()),
            other => (other, messages_as_in_trl(record, self.columns()[0])?),
        };
        let mut columns = record.clone();
        columns.shift_remove("prompt");
        Ok(Content::Prompt(inner.into(), PromptRecord { prompt, columns }))
    }
}

/// The messages before any last answer. Those with a `role` stay as they are, and ShareGPT's get one.
fn messages_as_in_trl(record: &Record, column: &str) -> Result<Value, String> {
    let mut messages = Conversation::read(record, column, None)?.messages;
    while messages.pop_if(|last| last.role == Role::Assistant).is_some() {}
    let entries = value(record, column)?;
    let as_in_trl = |(index, message): (usize, &Message)| match &entries[index] {
        entry if entry.get("role").is_some() => entry.clone(),
        _ => json!({ "role": message.role.name(), "content": message.text() }),
    };
    Ok(messages.iter().enumerate().map(as_in_trl).collect())
}
