//! Finding what a template has left out of a conversation's text.

use serde_json::Value;

use super::form::{THINK, split_reasoning};
use super::turn::Turn;
use crate::data::columns::shortened;
use crate::data::message::{Message, Role};
use crate::data::remarks::{Remark, Remarks, Unshown};

/// A template may trim, escape or split a text, so only its longest run of plain words is looked for.
fn sign(piece: &str) -> &str {
    let runs = piece.split(|character: char| !character.is_alphanumeric() && character != ' ');
    runs.map(str::trim).max_by_key(|run| run.len()).unwrap_or_default()
}

fn shows(text: &str, piece: &str) -> bool {
    text.contains(sign(piece))
}

/// Whether `text` shows the piece more often than the `others` in it account for, which may have the same words.
fn shows_besides(text: &str, piece: &str, others: &[&str]) -> bool {
    let count = |text: &str| text.matches(sign(piece)).count();
    let accounted: usize = others.iter().filter(|other| shows(text, other)).map(|other| count(other)).sum();
    sign(piece).is_empty() || count(text) > accounted
}

fn names(functions: &[Value]) -> impl Iterator<Item = &str> {
    functions.iter().map(|function| function["function"]["name"].as_str().unwrap_or_default())
}

fn check_fields(text: &str, message: &Message, remarks: &mut Remarks) {
    let content = message.text();
    for (key, value) in message.unread_fields() {
        if !value.as_str().is_some_and(|value| shows_besides(text, value, &[&content])) {
            remarks.insert(Remark::Field(shortened(key)));
        }
    }
}

/// `prompt` is the text before an answer, and `messages` are those that it should end with.
pub(super) fn check_prompt(prompt: &str, messages: &[Message], tools: Option<&Value>, remarks: &mut Remarks) {
    for message in messages {
        let what = match message.role {
            Role::System | Role::Developer => Unshown::System,
            Role::User => Unshown::UserText,
            Role::Tool => Unshown::ToolReplies,
            Role::Assistant => continue,
        };
        if !message.parts.iter().all(|part| shows(prompt, part)) {
            remarks.insert(Remark::Unshown(what));
        }
        check_fields(prompt, message, remarks);
    }
    if tools.and_then(Value::as_array).is_some_and(|tools| !names(tools).all(|name| shows(prompt, name))) {
        remarks.insert(Remark::Unshown(Unshown::Tools));
    }
}

/// Returns whether `written` shows enough of the answer to be trained on.
pub(super) fn check_answer(written: &str, answer: &Message, remarks: &mut Remarks) -> bool {
    let text = answer.text();
    let (inline_reasoning, reply) = split_reasoning(&text);
    let reasonings: Vec<&str> = answer.reasoning.as_deref().into_iter().chain(inline_reasoning).collect();
    let has_calls = !answer.calls.is_empty();
    let shows_reply = !has_calls || shows(written, reply);
    let checks = [
        (names(&answer.calls).all(|name| shows_besides(written, name, &[reply])), Unshown::Calls),
        (shows_reply, Unshown::TextBesideCalls),
        (reasonings.iter().all(|reasoning| shows_besides(written, reasoning, &[reply])), Unshown::Reasoning),
        (reply.rsplit(THINK[1]).skip(1).all(|stretch| shows(written, stretch)), Unshown::PartOfAnswer),
    ];
    remarks.extend(checks.into_iter().filter(|(is_shown, _)| !is_shown).map(|(_, what)| Remark::Unshown(what)));
    check_fields(written, answer, remarks);
    if shows_reply && !reply.trim().is_empty() {
        true
    } else if has_calls {
        names(&answer.calls).all(|name| shows(written, name))
    } else {
        reasonings.iter().all(|reasoning| shows(written, reasoning))
    }
}

/// A template's `{% generation %}` blocks decide what is trained, and may leave out what the template shows.
pub(super) fn check_marks(turn: &Turn, answer: &Message, remarks: &mut Remarks) {
    let text = answer.text();
    let (inline_reasoning, reply) = split_reasoning(&text);
    let trained: String = turn.trained.iter().map(|bytes| &turn.text[bytes.clone()]).collect();
    let is_unmarked = |piece: &str| !shows(&trained, piece) && shows(&turn.text[turn.written.clone()], piece);
    if trained.is_empty()
        || answer.reasoning.as_deref().into_iter().chain(inline_reasoning).chain([reply]).any(is_unmarked)
    {
        remarks.insert(Remark::Unshown(Unshown::UnmarkedAnswer));
    }
}
