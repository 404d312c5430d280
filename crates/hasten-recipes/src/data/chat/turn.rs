//! Finding the last answer in a conversation's text.

use std::ops::Range;

use hasten_models::Rendering;
use serde_json::Value;

use super::probe::{ANSWER, ContentForm, Ending};
use super::{Chat, Renderer, form};

/// A conversation that ends with an answer, as text.
pub(super) struct Turn {
    pub(super) text: String,
    /// All that the assistant writes, with its end-of-turn token.
    pub(super) written: Range<usize>,
    /// Whether the answer ends with an end-of-turn token.
    pub(super) is_closed: bool,
    /// All of `written`, or only what the template's `{% generation %}` blocks mark, which may be nothing.
    pub(super) trained: Vec<Range<usize>>,
}

impl Chat<'_> {
    pub(super) fn turn(&self, renderer: &Renderer, messages: &[Value]) -> Result<Turn, String> {
        let Rendering { mut text, generated } = renderer.render(messages, false)?;
        let start = self.start(renderer, messages, &text)?;
        let mut end = text.strip_suffix(&self.profile.tail).unwrap_or(&text).trim_end().len().max(start);
        let closer = match &self.profile.ending {
            Ending::Token(usual) => {
                let mut all = [usual].into_iter().chain(&self.tokens);
                all.find(|token| text[start..end].ends_with(*token)).map(String::len)
            }
            Ending::NextRole { user, tool } => {
                let has_calls = messages.last().is_some_and(|answer| answer.get("tool_calls").is_some());
                let opener = if has_calls { tool } else { user };
                text.replace_range(end.., opener);
                end = text.len();
                Some(opener.len())
            }
            Ending::Missing => None,
        };
        if closer.is_none() {
            text.truncate(end);
        }

        let mut trained = Vec::new();
        if generated.is_empty() {
            trained.push(start..end);
        }
        for block in generated.into_iter().filter(|block| block.end > start && !block.is_empty()) {
            trained.push(text.floor_char_boundary(block.start)..text.floor_char_boundary(block.end));
        }
        if let Some(length) = closer
            && !trained.is_empty()
        {
            trained.push(end - length..end);
        }
        Ok(Turn { text, written: start..end, is_closed: closer.is_some(), trained })
    }

    /// Where the last answer starts in `text`, the rendering of all the messages.
    fn start(&self, renderer: &Renderer, messages: &[Value], text: &str) -> Result<usize, String> {
        let Some((answer, earlier)) = messages.split_last() else { return Ok(0) };
        if !earlier.is_empty()
            && let Ok(prompt) = renderer.render(earlier, true)
            && text.starts_with(&prompt.text)
        {
            return Ok(prompt.text.len());
        }

        // The template writes the prompt otherwise once an answer follows. Any other answer shows where one starts.
        let known = form::content(vec![ANSWER.to_owned()], self.profile.content == ContentForm::Parts);
        let with_answer = |answer: Value| Ok::<_, String>(renderer.render(&[earlier, &[answer]].concat(), false)?.text);
        let other = with_answer(serde_json::json!({ "role": "assistant", "content": known }))?;
        if let Some((before, _)) = other.rsplit_once(ANSWER) {
            let before = before.strip_suffix(&self.profile.lead).unwrap_or(before);
            if text.starts_with(before) {
                return Ok(before.len());
            }
        }

        // The kind of answer changes the prompt too, so the texts part where one of the same kind has other words.
        let mut twin = answer.clone();
        for key in ["content", "reasoning_content", "thinking", "reasoning"] {
            if let Some(words) = twin.get_mut(key).filter(|words| !words.is_null() && **words != "") {
                *words = if key == "content" { known.clone() } else { ANSWER.into() };
            }
        }
        if let Some(name) = twin.pointer_mut("/tool_calls/0/function/name") {
            *name = ANSWER.into();
        }
        Ok(common_prefix(text, &with_answer(twin)?))
    }
}

/// The length in bytes of what both texts start with.
pub(super) fn common_prefix(first: &str, second: &str) -> usize {
    first.floor_char_boundary(first.bytes().zip(second.bytes()).take_while(|(ours, theirs)| ours == theirs).count())
}
