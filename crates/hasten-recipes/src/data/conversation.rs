//! A record as a conversation: its messages, or a pair with the columns that go with it.

use hasten_data::Record;
use serde_json::{Map, Value};

use super::columns::{find, is_blank, kind_of, parsed, text, value};
use super::message::{Message, Role, as_function};
use super::remarks::{Remark, Remarks};

const MOST_MESSAGES: usize = 10_000;
const SYSTEM: [&str; 2] = ["system", "system_prompt"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const HISTORY: &str = "history";
const ARGUMENTS: &str = "chat_template_kwargs";
/// The columns that are read beside a record's messages or its pair.
pub(super) const CONTEXT: [&str; 6] = [SYSTEM[0], SYSTEM[1], TOOLS[0], TOOLS[1], HISTORY, ARGUMENTS];

#[derive(Clone, Default)]
pub(super) struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Option<Value>,
    /// Variables for the template.
    pub(super) arguments: Map<String, Value>,
    /// What was left out in reading it.
    pub(super) remarks: Remarks,
}

impl Conversation {
    /// The messages of `source` and then of any `target`, in which case only the target's answers are trained.
    pub(super) fn read(record: &Record, source: &str, target: Option<&str>) -> Result<Self, String> {
        let mut conversation = Self::default();
        conversation.messages = conversation.read_column(record, source, Role::User)?;
        if let Some(target) = target {
            let answers = conversation.read_column(record, target, Role::Assistant)?;
            let given = &mut conversation.messages;
            for message in &mut *given {
                message.is_trained = false;
            }
            // Preference data often repeats the prompt at the start of each answer.
            let is_same =
                |(first, second): (&Message, &Message)| first.role == second.role && first.parts == second.parts;
            let repeated = if given.iter().zip(&answers).all(is_same) { given.len() } else { 0 };
            given.extend(answers.into_iter().skip(repeated));
        }
        conversation.with_context(record)
    }

    /// A user's turn, and any answer to it.
    pub(super) fn of_pair(source: String, target: Option<String>) -> Self {
        let mut messages = vec![Message::new(Role::User, source)];
        messages.extend(target.map(|target| Message::new(Role::Assistant, target)));
        Self { messages, ..Self::default() }
    }

    /// Whether the record has anything in the [`CONTEXT`] columns.
    pub(super) fn has_context(record: &Record) -> bool {
        first_filled(record, &CONTEXT).is_some()
    }

    /// Adds what the [`CONTEXT`] columns hold.
    pub(super) fn with_context(mut self, record: &Record) -> Result<Self, String> {
        if let Some((_, history)) = first_filled(record, &[HISTORY]) {
            let earlier = self.read_history(&parsed(history))?;
            let systems = self.messages.iter().take_while(|message| message.role.is_system()).count();
            self.messages.splice(systems..systems, earlier);
        }
        if let Some((column, _)) = first_filled(record, &SYSTEM) {
            let system = text(record, column)?;
            self.add_system(&system);
            if self.messages[0].text().trim() != system.trim() {
                self.remarks.insert(Remark::MeaningfulColumn(column.to_owned()));
            }
        }
        if let Some((column, tools)) = first_filled(record, &TOOLS) {
            let Value::Array(tools) = parsed(tools) else {
                return Err(format!("has {} in `{column}`, where a JSON list of tools is needed.", kind_of(tools)));
            };
            self.tools = Some(tools.iter().map(parsed).map(as_function).collect());
        }
        if let Some((_, arguments)) = first_filled(record, &[ARGUMENTS]) {
            let Value::Object(arguments) = parsed(arguments) else {
                return Err(format!("has {} in `{ARGUMENTS}`, where an object is needed.", kind_of(arguments)));
            };
            self.arguments = arguments.into_iter().filter(|(_, value)| !value.is_null()).collect();
        }
        let count = self.messages.len();
        if count > MOST_MESSAGES {
            return Err(format!("has {count} messages, and a conversation may have {MOST_MESSAGES}. Split it."));
        }
        Ok(self)
    }

    /// Unless it has a system prompt already.
    pub(super) fn add_system(&mut self, text: &str) {
        if self.messages.first().is_none_or(|first| !first.role.is_system()) {
            self.messages.insert(0, Message::new(Role::System, text));
        }
    }

    /// A column that holds a plain text is one message from `speaker`.
    fn read_column(&mut self, record: &Record, column: &str, speaker: Role) -> Result<Vec<Message>, String> {
        match value(record, column)? {
            Value::Array(entries) => entries.iter().map(|entry| Message::read(entry, &mut self.remarks)).collect(),
            entry @ Value::Object(_) => Ok(vec![Message::read(entry, &mut self.remarks)?]),
            Value::String(text) => Ok(vec![Message::new(speaker, text)]),
            other => Err(format!("has {} in `{column}`, where a list of messages is needed.", kind_of(other))),
        }
    }

    /// Alpaca's pairs of a question and its answer, or messages.
    fn read_history(&mut self, history: &Value) -> Result<Vec<Message>, String> {
        let problem = || format!("has a `{HISTORY}` that is neither a list of [question, answer] nor one of messages.");
        let mut messages = Vec::new();
        for entry in history.as_array().ok_or_else(problem)? {
            match entry.as_array().map(Vec::as_slice) {
                Some([Value::String(question), Value::String(answer)]) => {
                    messages.push(Message::new(Role::User, question));
                    messages.push(Message::new(Role::Assistant, answer));
                }
                None if entry.is_object() => messages.push(Message::read(entry, &mut self.remarks)?),
                _ => return Err(problem()),
            }
        }
        Ok(messages)
    }

    pub(super) fn uses_tools(&self) -> bool {
        self.tools.is_some() || self.messages.iter().any(is_for_tools)
    }

    pub(super) fn without_tools(&self) -> Self {
        let messages = self.messages.iter().filter(|message| !is_for_tools(message)).cloned().collect();
        Self { messages, tools: None, arguments: self.arguments.clone(), remarks: self.remarks.clone() }
    }
}

fn is_for_tools(message: &Message) -> bool {
    message.role == Role::Tool || !message.calls.is_empty()
}

fn first_filled<'a>(record: &'a Record, columns: &[&'static str]) -> Option<(&'static str, &'a Value)> {
    columns.iter().find_map(|column| Some((*column, find(record, column).filter(|value| !is_blank(value))?)))
}
