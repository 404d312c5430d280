//! Finding what a template has left out of a conversation's text.

use serde_json::Value;

use super::form::split_reasoning;
use super::turn::Turn;
use crate::data::message::{Message, Role};
use crate::data::remarks::{Remark, Remarks, Unshown};

/// A template may trim, escape or split a text, so only its longest run of plain words is looked for.
fn shows(text: &str, piece: &str) -> bool {
    let runs = piece.split(|character: char| !character.is_alphanumeric() && character != ' ');
    text.contains(runs.map(str::trim).max_by_key(|run| run.len()).unwrap_or_default())
}

fn shows_names(text: &str, functions: &[Value]) -> bool {
    functions.iter().all(|function| shows(text, function["function"]["name"].as_str().unwrap_or_default()))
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
    }
    if tools.and_then(Value::as_array).is_some_and(|tools| !shows_names(prompt, tools)) {
        remarks.insert(Remark::Unshown(Unshown::Tools));
    }
}

/// Returns whether `written` shows enough of the answer to be trained on.
pub(super) fn check_answer(written: &str, answer: &Message, remarks: &mut Remarks) -> bool {
    let text = answer.text();
    let (inline_reasoning, reply) = split_reasoning(&text);
    let has_calls = !answer.calls.is_empty();
    let shows_calls = shows_names(written, &answer.calls);
    let shows_reply = !has_calls || shows(written, reply);
    let shows_reasoning =
        answer.reasoning.as_deref().into_iter().chain(inline_reasoning).all(|reasoning| shows(written, reasoning));

    let checks =
        [(shows_calls, Unshown::Calls), (shows_reply, Unshown::TextBesideCalls), (shows_reasoning, Unshown::Reasoning)];
    remarks.extend(checks.into_iter().filter(|(is_shown, _)| !is_shown).map(|(_, what)| Remark::Unshown(what)));
    if shows_reply && !reply.trim().is_empty() {
        return true;
    }
    if has_calls { shows_calls } else { shows_reasoning }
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
