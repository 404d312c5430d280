//! What `chat` asks of a model, as token ids. Prompts are made by the code that makes those of training and `generate`.

use hasten::{Error, Result, refuse};
use hasten_models::Pretrained;
use serde_json::json;

use super::Reading;
use super::conversation::Conversation;
use super::encode::Encoder;
use super::message::{Message, Role, as_function};
use super::remarks::{Remark, Remarks, Unshown};
use super::shape::Content;

/// Words that no template has, so that their places in its text can be found.
const PROBE_REASONING: &str = "Zqxreasoning";
const PROBE_ANSWER: &str = "Zqxanswer";

/// A user's message, and all that the model wrote after it.
pub(crate) struct Exchange {
    pub(crate) question: String,
    pub(crate) answer: String,
}

pub(crate) struct DialogueEncoder<'a> {
    encoder: Encoder<'a>,
    reasoning: Option<ReasoningFormat>,
}

pub(crate) struct Prompt {
    pub(crate) ids: Vec<u32>,
    /// Whether the template has left out a system prompt.
    pub(crate) lacks_system: bool,
}

/// What a template writes around an answer's reasoning, such as `<think>` and `</think>`, or gpt-oss's channels.
///
/// Only a template that is given the reasoning as such can drop it from earlier turns, or keep it, as in training.
#[derive(Debug, PartialEq)]
struct ReasoningFormat {
    /// It is empty if the prompt has already opened the reasoning.
    opening: String,
    /// Between the reasoning and the answer.
    closing: String,
    /// Before an answer that has no reasoning.
    plain_opening: String,
}

impl<'a> DialogueEncoder<'a> {
    pub(crate) fn new(model: &'a Pretrained, reading: &'a Reading) -> Result<Self> {
        let encoder = Encoder::new(model, reading)?;
        encoder.chat().map_err(Error::refused)?;
        let reasoning = ReasoningFormat::probe(&encoder);
        Ok(Self { encoder, reasoning })
    }

    /// Whether this special token is part of the marks around reasoning, which an answer's text must keep.
    pub(crate) fn marks_reasoning(&self, token: &str) -> bool {
        self.reasoning.as_ref().is_some_and(|format| format.opening.contains(token) || format.closing.contains(token))
    }

    pub(crate) fn prompt(&self, history: &[Exchange], question: &str) -> Result<Prompt> {
        let mut conversation = Conversation::default();
        for exchange in history {
            conversation.messages.push(Message::new(Role::User, &exchange.question));
            let (reasoning, answer) = match &self.reasoning {
                Some(format) => format.split(&exchange.answer),
                None => (None, exchange.answer.as_str()),
            };
            conversation.messages.push(answer_message(reasoning, answer));
        }
        conversation.messages.push(Message::new(Role::User, question));
        let encoded = self.encoder.prompt(Content::Chat(conversation), false);
        let encoded = encoded.or_else(|problem| refuse!("the conversation {problem}"))?;
        Ok(Prompt {
            lacks_system: encoded.remarks.contains(&Remark::Unshown(Unshown::System)),
            ids: encoded.examples.into_iter().flat_map(|example| example.source).collect(),
        })
    }
}

fn answer_message(reasoning: Option<&str>, answer: &str) -> Message {
    Message { reasoning: reasoning.map(str::to_owned), ..Message::new(Role::Assistant, answer) }
}

/// What training would have the model write of this answer before [`PROBE_ANSWER`].
fn written_before_probe(encoder: &Encoder, answer: Message) -> Option<String> {
    let mut conversation = Conversation::of_pair("Hello".to_owned(), None);
    conversation.messages.push(answer);
    let passage = encoder.chat().ok()?.passages(conversation, &mut Remarks::new()).ok()?.pop()?;
    let (before, _) = passage.text.get(passage.answers.last()?.clone())?.split_once(PROBE_ANSWER)?;
    Some(before.to_owned())
}

impl ReasoningFormat {
    /// `None` if the template shows no reasoning. Any `<think>` tags then stay in the text, where templates look for them.
    fn probe(encoder: &Encoder) -> Option<Self> {
        let format = Self::probe_with_answer(encoder).or_else(|| Self::probe_with_call(encoder))?;
        if format.closing.is_empty() { None } else { Some(format) }
    }

    fn probe_with_answer(encoder: &Encoder) -> Option<Self> {
        let with_reasoning = written_before_probe(encoder, answer_message(Some(PROBE_REASONING), PROBE_ANSWER))?;
        let plain_opening = written_before_probe(encoder, answer_message(None, PROBE_ANSWER))?;
        let (opening, closing) = with_reasoning.split_once(PROBE_REASONING)?;
        Some(Self::new(opening, closing, &plain_opening))
    }

    /// Gemma 4 reasons before any answer, and its template shows that only before a call of a tool.
    fn probe_with_call(encoder: &Encoder) -> Option<Self> {
        let calls = vec![as_function(json!({ "name": PROBE_ANSWER, "arguments": {} }))];
        let call = |reasoning| Message { calls: calls.clone(), ..answer_message(reasoning, "") };
        let with_reasoning = written_before_probe(encoder, call(Some(PROBE_REASONING)))?;
        let call_opening = written_before_probe(encoder, call(None))?;
        let (opening, closing) = with_reasoning.strip_suffix(&call_opening)?.split_once(PROBE_REASONING)?;
        Some(Self::new(opening, closing, ""))
    }

    fn new(opening: &str, closing: &str, plain_opening: &str) -> Self {
        Self {
            opening: opening.trim().to_owned(),
            closing: closing.trim().to_owned(),
            plain_opening: plain_opening.trim().to_owned(),
        }
    }

    /// The reasoning, if there is any, and the answer.
    fn split<'t>(&self, text: &'t str) -> (Option<&'t str>, &'t str) {
        let after_opening = text.trim_start().strip_prefix(&self.opening);
        if let Some((reasoning, answer)) = after_opening.unwrap_or(text).split_once(&self.closing) {
            return (Some(reasoning.trim()), answer.trim_start());
        }
        if !self.plain_opening.is_empty()
            && let Some(answer) = text.trim_start().strip_prefix(&self.plain_opening)
        {
            return (None, answer.trim_start());
        }
        match after_opening {
            // It was stopped before its reasoning ended.
            Some(reasoning) if !self.opening.is_empty() => (Some(reasoning.trim()), ""),
            _ => (None, text),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ReasoningFormat;

    #[test]
    fn an_answer_is_split_where_the_template_closes_its_reasoning() {
        let channels = ReasoningFormat::new("<ch>analysis<m>", "<end><ch>final<m>", "<ch>final<m>");
        assert_eq!(channels.split("<ch>analysis<m>hm<end><ch>final<m>Yes"), (Some("hm"), "Yes"));
        assert_eq!(channels.split("<ch>final<m>Yes"), (None, "Yes"));
        assert_eq!(channels.split("<ch>analysis<m>hm"), (Some("hm"), ""));

        let opened_by_the_prompt = ReasoningFormat::new("", "</think>", "</think>");
        assert_eq!(opened_by_the_prompt.split("hm\n</think>\n\nYes"), (Some("hm"), "Yes"));
        assert_eq!(opened_by_the_prompt.split("Yes"), (None, "Yes"));
    }
}
