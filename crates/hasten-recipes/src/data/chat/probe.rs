//! Learning how a chat template behaves, by rendering a few made-up conversations.

use serde_json::{Value, json};

use super::Renderer;

/// Texts that no template holds, and that no change of case alters.
pub(super) const QUESTION: &str = "81570001";
pub(super) const ANSWER: &str = "81570002";
const NEXT_QUESTION: &str = "81570003";
const OTHER: &str = "81570004";

/// What the probes found.
#[derive(Debug)]
pub(super) struct Profile {
    pub(super) content: ContentForm,
    pub(super) shows_developer: bool,
    /// The forms in which the template shows a call, the most usual first.
    pub(super) call_forms: Vec<CallForm>,
    /// What the assistant writes before its text, such as a space or an empty `<think></think>`.
    pub(super) lead: String,
    pub(super) ending: Ending,
    /// What follows the last turn's end and is not the assistant's to write, such as a newline.
    pub(super) tail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContentForm {
    String,
    Parts,
    Either,
}

/// How the assistant ends a turn.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The turn ends with this token, unless it is a tool call with an end token of its own.
    Token(String),
    /// The turn ends with the token that opens the next turn.
    NextRole { user: String, tool: String },
    /// The template has no token that ends a turn.
    Missing,
}

/// How a message with calls and no text is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CallForm {
    /// Whether a message with a call has an empty `content`, or none.
    pub(super) has_content: bool,
    pub(super) has_text_arguments: bool,
}

struct Prober<'a> {
    renderer: &'a Renderer<'a>,
    /// The spellings of the tokenizer's added tokens.
    tokens: &'a [String],
    has_parts: bool,
    /// Some templates refuse a conversation without a system prompt.
    has_system: bool,
}

/// The template's profile, and the text of a plain conversation, whose tokens are the template's markers.
pub(super) fn probe(renderer: &Renderer, tokens: &[String]) -> Result<(Profile, String), String> {
    let mut first_problem = None;
    for (has_system, has_parts) in [(false, false), (false, true), (true, false), (true, true)] {
        let prober = Prober { renderer, tokens, has_parts, has_system };
        match prober.render(&prober.exchange(), false) {
            Ok(text) if text.contains(ANSWER) => return Ok(prober.profile(&text)),
            Ok(_) => {}
            Err(endless @ hasten_hub::Error::EndlessTemplate(_)) => return Err(endless.to_string()),
            Err(problem) => first_problem = first_problem.or(Some(problem.to_string())),
        }
    }
    Err(first_problem.unwrap_or_else(|| "the chat template does not show the assistant's answer".to_owned()))
}

impl Prober<'_> {
    fn message(&self, role: &str, text: &str) -> Value {
        json!({ "role": role, "content": super::form::content(vec![text.to_owned()], self.has_parts) })
    }

    fn exchange(&self) -> [Value; 2] {
        [self.message("user", QUESTION), self.message("assistant", ANSWER)]
    }

    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String, hasten_hub::Error> {
        let mut all = Vec::new();
        if self.has_system {
            all.push(self.message("system", ""));
        }
        all.extend_from_slice(messages);
        Ok(self.renderer.apply(&all, add_generation_prompt)?.text)
    }

    fn text(&self, messages: &[Value]) -> String {
        self.render(messages, false).unwrap_or_default()
    }

    fn profile(&self, exchange: &str) -> (Profile, String) {
        let [question, answer] = self.exchange();
        let prompt = self.render(std::slice::from_ref(&question), true).unwrap_or_default();
        let longer =
            self.text(&[question, answer, self.message("user", NEXT_QUESTION), self.message("assistant", OTHER)]);
        let (before, last) = exchange.split_once(ANSWER).unwrap_or_default();
        let middle = longer.split_once(ANSWER).and_then(|(_, rest)| rest.split_once(NEXT_QUESTION));
        let call_forms = self.call_forms();
        let (ending, tail) = self.ending(last, middle.unwrap_or_default().0, call_forms.first());

        let with_role = |role| self.text(&[&[self.message(role, OTHER)], &self.exchange()[..]].concat());
        let profile = Profile {
            content: self.content_form(exchange),
            shows_developer: with_role("developer").contains(OTHER),
            call_forms,
            lead: lead(&prompt, before).to_owned(),
            ending,
            tail: tail.to_owned(),
        };
        (profile, [exchange, &prompt, &longer, &with_role("system")].concat())
    }

    fn content_form(&self, exchange: &str) -> ContentForm {
        let with_parts = Self { has_parts: true, ..*self };
        if self.has_parts {
            ContentForm::Parts
        } else if with_parts.text(&with_parts.exchange()) == exchange {
            ContentForm::Either
        } else {
            ContentForm::String
        }
    }

    /// `last` follows an answer that ends the conversation, and `middle` one that a question follows.
    fn ending<'t>(&self, last: &'t str, middle: &str, call_form: Option<&CallForm>) -> (Ending, &'t str) {
        let in_last = self.tokens_in(last);
        let (Some(first), Some(mut closer)) = (in_last.first(), in_last.last()) else {
            if !last.trim().is_empty() {
                return (Ending::Missing, "");
            }
            let Some(user) = self.opener(middle) else {
                return (Ending::Missing, "");
            };
            let tool = call_form.and_then(|form| self.tool_opener(*form)).unwrap_or_else(|| user.clone());
            return (Ending::NextRole { user, tool }, "");
        };
        // What comes only at the very end, after a token that every answer has, ends the text and not the turn.
        if !middle.starts_with(&last[..closer.end]) && middle.starts_with(&last[..first.end]) {
            closer = first;
        }
        (Ending::Token(last[closer.clone()].to_owned()), &last[closer.end..])
    }

    /// The start of `text` up to the end of a token, if only whitespace comes before that.
    fn opener(&self, text: &str) -> Option<String> {
        let first = self.tokens_in(text).into_iter().next()?;
        if text[..first.start].trim().is_empty() { Some(text[..first.end].to_owned()) } else { None }
    }

    fn tool_opener(&self, form: CallForm) -> Option<String> {
        let mut messages = self.call(form);
        let called = self.text(&messages);
        messages.push(self.message("tool", ANSWER));
        self.opener(self.text(&messages).strip_prefix(called.trim_end())?)
    }

    /// The bytes of each added token in `text`, in order.
    fn tokens_in(&self, text: &str) -> Vec<std::ops::Range<usize>> {
        let mut found = Vec::new();
        let mut at = 0;
        while at < text.len() {
            match self.tokens.iter().filter(|token| text[at..].starts_with(*token)).map(String::len).max() {
                Some(length) => {
                    found.push(at..at + length);
                    at += length;
                }
                None => at = text.ceil_char_boundary(at + 1),
            }
        }
        found
    }

    fn call(&self, form: CallForm) -> Vec<Value> {
        let mut arguments = json!({ "key": ANSWER });
        if form.has_text_arguments {
            arguments = format!(r#"{{"key": "{ANSWER}"}}"#).into();
        }
        let call =
            json!({ "id": "815700005", "type": "function", "function": { "name": OTHER, "arguments": arguments } });
        let mut message = self.message("assistant", "");
        message["tool_calls"] = json!([call]);
        form.apply(&mut message);
        vec![self.message("user", QUESTION), message]
    }

    /// Arguments as text count only if they are shown as the object is, and not quoted once more.
    fn call_forms(&self) -> Vec<CallForm> {
        let mut forms = Vec::new();
        for has_content in [true, false] {
            let [as_object, as_text] =
                [false, true].map(|has_text_arguments| CallForm { has_content, has_text_arguments });
            let [of_object, of_text] = [as_object, as_text].map(|form| self.text(&self.call(form)));
            if of_object.contains(OTHER) {
                forms.push(as_object);
            }
            if of_text.contains(OTHER) && (of_text == of_object || !of_object.contains(OTHER)) {
                forms.push(as_text);
            }
        }
        forms
    }
}

impl CallForm {
    /// For a message whose content is empty.
    pub(super) fn apply(self, message: &mut Value) {
        if !self.has_content
            && let Some(fields) = message.as_object_mut()
        {
            fields.shift_remove("content");
        }
    }
}

/// `before` is the text up to an answer. Where the generation prompt opens a reasoning block that the finished turn
/// writes otherwise, the turn starts with that block.
fn lead<'t>(prompt: &str, before: &'t str) -> &'t str {
    if let Some(lead) = before.strip_prefix(prompt).filter(|lead| !lead.contains(QUESTION)) {
        return lead;
    }
    let mut shared = &before[..super::turn::common_prefix(prompt, before)];
    if !shared.contains(QUESTION) {
        return "";
    }
    if let Some(open) = shared.rfind('<').filter(|open| !shared[*open..].contains('>')) {
        shared = &shared[..open];
    }
    let shared = shared.trim_end().strip_suffix("<think>").unwrap_or(shared);
    Some(&before[shared.len()..]).filter(|lead| !lead.contains(QUESTION)).unwrap_or_default()
}
