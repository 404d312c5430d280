//! A record as a conversation: its messages, or a pair with the columns that go with it.

use hasten_data::Record;
use serde_json::{Map, Value};

use super::columns::{as_text, find, is_blank, kind_of, parsed, text, value};
use super::message::{Message, Role, as_function};
use super::remarks::{Remark, Remarks};

const MOST_MESSAGES: usize = 10_000;
const SYSTEM: [&str; 2] = ["system", "system_prompt"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const HISTORY: &str = "history";
const ARGUMENTS: &str = "chat_template_kwargs";
/// The columns that are read beside a record's messages or its pair.
pub(super) const CONTEXT: [&str; 6] = [HISTORY, SYSTEM[0], SYSTEM[1], TOOLS[0], TOOLS[1], ARGUMENTS];

/// The [`CONTEXT`] columns that a record fills, with their values.
#[derive(Default)]
pub(super) struct Context<'a>(Vec<(&'static str, &'a Value)>);

impl<'a> Context<'a> {
    /// A column that is `taken` as a source or a target is not read twice.
    pub(super) fn of(record: &'a Record, taken: &[&str]) -> Self {
        let is_taken = |column: &str| {
            taken.iter().any(|path| path.split('.').next().is_some_and(|name| name.eq_ignore_ascii_case(column)))
        };
        let filled = |column| Some((column, find(record, column).filter(|value| !is_blank(value))?));
        Self(CONTEXT.into_iter().filter(|column| !is_taken(column)).filter_map(filled).collect())
    }

    /// A `history` or `tools` of another form means something else, such as a patient's history.
    pub(super) fn without_unreadable(mut self) -> Self {
        self.0.retain(|column| Conversation::default().with_context(&Self(vec![*column])).is_ok());
        self
    }

    pub(super) fn first_column(&self) -> Option<&'static str> {
        self.0.first().map(|(column, _)| *column)
    }

    pub(super) fn has(&self, column: &str) -> bool {
        self.0.iter().any(|(own, _)| *own == column)
    }
}

#[derive(Clone, Default)]
pub(super) struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Option<Value>,
    /// Variables for the template.
    pub(super) arguments: Map<String, Value>,
    /// What was left out when the conversation was read.
    pub(super) remarks: Remarks,
}

impl Conversation {
    /// The messages of `source` and then of any `target`, in which case only the target's answers are trained.
    pub(super) fn read(record: &Record, source: &str, target: Option<&str>) -> Result<Self, String> {
        let mut conversation = Self::default();
        conversation.messages = conversation.read_column(record, source, Role::User)?;
        if let Some(target) = target {
            let answers = conversation.read_column(record, target, Role::Assistant)?;
            conversation.messages = joined(conversation.messages, answers);
        }
        Ok(conversation)
    }

    /// A user's turn, and any answer to it.
    pub(super) fn of_pair(source: String, target: Option<String>) -> Self {
        let mut messages = vec![Message::new(Role::User, source)];
        messages.extend(target.map(|target| Message::new(Role::Assistant, target)));
        Self { messages, ..Self::default() }
    }

    pub(super) fn with_context(mut self, context: &Context) -> Result<Self, String> {
        for &(column, value) in &context.0 {
            self.add_column(column, value)?;
        }
        let count = self.messages.len();
        if count > MOST_MESSAGES {
            return Err(format!("has {count} messages, and a conversation may have {MOST_MESSAGES}. Split it."));
        }
        Ok(self)
    }

    /// Of two columns that say the same kind of thing, the first counts.
    fn add_column(&mut self, column: &str, value: &Value) -> Result<(), String> {
        let lost = Remark::MeaningfulColumn(column.to_owned());
        if column == HISTORY {
            let earlier = self.read_history(&parsed(value))?;
            let systems = self.messages.iter().take_while(|message| message.role.is_system()).count();
            self.messages.splice(systems..systems, earlier);
        } else if SYSTEM.contains(&column) {
            let system = as_text(value, column)?;
            self.add_system(&system);
            if self.messages[0].text().trim() != system.trim() {
                self.remarks.insert(lost);
            }
        } else if TOOLS.contains(&column) {
            let Value::Array(tools) = parsed(value) else {
                return Err(format!("has {} in `{column}`, where a JSON list of tools is needed.", kind_of(value)));
            };
            let tools: Value = tools.iter().map(parsed).map(as_function).collect();
            if *self.tools.get_or_insert_with(|| tools.clone()) != tools {
                self.remarks.insert(lost);
            }
        } else {
            let Value::Object(arguments) = parsed(value) else {
                return Err(format!("has {} in `{column}`, where an object is needed.", kind_of(value)));
            };
            self.arguments = arguments.into_iter().filter(|(_, value)| !value.is_null()).collect();
        }
        Ok(())
    }

    /// Adds the system prompt, unless the conversation has one already.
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
            Value::String(_) | Value::Number(_) | Value::Bool(_) => {
                Ok(vec![Message::new(speaker, text(record, column)?)])
            }
            Value::Null => Err(format!("has null in `{column}`, where a list of messages is needed.")),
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

    /// Leaves untrained the messages with which both conversations begin, and gives how many those are.
    pub(super) fn untrain_shared_start(&mut self, other: &mut Self) -> usize {
        let is_shared = |(own, others): &(&Message, &Message)| {
            is_same(own, others) && own.calls == others.calls && own.reasoning == others.reasoning
        };
        let shared = self.messages.iter().zip(&other.messages).take_while(is_shared).count();
        for message in self.messages[..shared].iter_mut().chain(&mut other.messages[..shared]) {
            message.is_trained = false;
        }
        shared
    }

    /// Leaves untrained all that comes before the user's last turn.
    pub(super) fn train_last_answer_only(&mut self) {
        let last_question = self.messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        for message in &mut self.messages[..last_question] {
            message.is_trained = false;
        }
    }

    pub(super) fn uses_tools(&self) -> bool {
        self.tools.is_some() || self.messages.iter().any(is_for_tools)
    }

    pub(super) fn without_tools(&self) -> Self {
        let messages = self.messages.iter().filter(|message| !is_for_tools(message)).cloned().collect();
        Self { messages, tools: None, arguments: self.arguments.clone(), remarks: self.remarks.clone() }
    }
}

fn is_same(first: &Message, second: &Message) -> bool {
    first.role == second.role && first.text().trim() == second.text().trim()
}

fn is_for_tools(message: &Message) -> bool {
    message.role == Role::Tool || !message.calls.is_empty()
}

/// A prompt's messages, untrained, and then a target's. Preference data often has the whole conversation as its target.
fn joined(mut prompt: Vec<Message>, mut target: Vec<Message>) -> Vec<Message> {
    let opens_with_question =
        target.iter().find(|message| !message.role.is_system()).is_some_and(|first| first.role == Role::User);
    let question = prompt.last().and_then(|last| target.iter().position(|message| is_same(message, last)));
    let repeated = match question {
        _ if prompt.iter().zip(&target).all(|(first, second)| is_same(first, second)) => prompt.len().min(target.len()),
        Some(at) if opens_with_question => at + 1,
        _ => 0,
    };
    let answers = target.split_off(repeated);
    // The fuller account of what came before is kept, with the prompt's own system message.
    if target.len() > prompt.len() {
        prompt.retain(|message| message.role.is_system() && !target[0].role.is_system());
        prompt.append(&mut target);
    }
    for message in &mut prompt {
        message.is_trained = false;
    }
    prompt.extend(answers);
    prompt
}
