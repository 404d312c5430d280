//! Telling records that ask the same thing, whatever their letter case and spacing, and whatever the tokenizer.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::message::Message;
use super::shape::Content;

/// Digests of a record's text.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Fingerprint {
    /// Of all that comes before the last answer, or of a classifier's texts.
    pub(super) prompt: u64,
    /// Of the prompt and the answer.
    pub(super) whole: u64,
}

impl Fingerprint {
    pub(super) fn of(content: &Content) -> Self {
        let (prompt, answer) = prompt_and_answer(content);
        let prompt = digest(&prompt);
        Self { prompt, whole: prompt ^ digest(&[answer]).rotate_left(1) }
    }
}

/// A pair and a conversation of two turns give the same.
fn prompt_and_answer(content: &Content) -> (Vec<String>, String) {
    match content {
        Content::Pair(source, target) => (vec![source.clone()], target.clone()),
        Content::Text(text) | Content::Prose(text) => (vec![text.clone()], String::new()),
        Content::Labelled(texts, ..) => (texts.clone(), String::new()),
        Content::Chat(conversation) => {
            let messages = &conversation.messages;
            let last_answer = messages.iter().rposition(|message| message.is_trained).unwrap_or(messages.len());
            let (prompt, answer) = messages.split_at(last_answer);
            (prompt.iter().map(text_of).collect(), answer.iter().map(text_of).collect())
        }
        Content::Preference(sides) => {
            let (prompt, chosen) = prompt_and_answer(&sides[0]);
            let (other_prompt, rejected) = prompt_and_answer(&sides[1]);
            match (&prompt[..], &other_prompt[..]) {
                ([first], [second]) if first != second => {
                    (vec![implicit_prompt(first, second).to_owned()], format!("{first}{second}"))
                }
                _ => (prompt, chosen + &rejected),
            }
        }
        Content::Rated(inner, _) | Content::Prompt(inner, _) => prompt_and_answer(inner),
    }
}

/// Two whole texts begin with their prompt. Their answers may begin alike too, so it ends with a line or a sentence.
fn implicit_prompt<'a>(first: &'a str, second: &str) -> &'a str {
    let difference = first.char_indices().zip(second.chars()).find(|((_, ours), theirs)| ours != theirs);
    let common = &first[..difference.map_or(first.len().min(second.len()), |((position, _), _)| position)];
    let end = common.rfind('\n').or_else(|| common.rfind(['.', '?', '!', ':'])).or_else(|| common.rfind(' '));
    end.map_or(first, |end| &common[..end])
}

fn text_of(message: &Message) -> String {
    let calls = message.calls.iter().map(ToString::to_string);
    message.parts.iter().cloned().chain(calls).collect()
}

fn digest(texts: &[String]) -> u64 {
    let mut digest = Sha256::new();
    for text in texts {
        for word in text.to_lowercase().split_whitespace() {
            digest.update(word);
            digest.update(" ");
        }
        digest.update("\n");
    }
    digest.finalize().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}
