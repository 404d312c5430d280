//! From a conversation to the texts that train its answers.
//!
//! Each answer is trained in the text that the template gives for the conversation cut after it. Where that text
//! goes on from the one before, as it does with most templates, the answers share one example. Where the template
//! rewrites an earlier turn, as by dropping its reasoning, a new example starts.

mod form;
mod probe;
mod shown;
mod turn;

use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use hasten::{Error, Result};
use hasten_models::{ChatTemplate, Pretrained, Quoter, Rendering, Tokenizer, hub_error, unquoted};
use serde_json::{Map, Value};

use self::probe::{Ending, Profile, QUESTION};
use self::turn::{Turn, common_prefix};
use super::Reading;
use super::conversation::Conversation;
use super::encode::is_sentinel;
use super::message::{Message, Role};
use super::remarks::{Remark, Remarks, Unshown};

/// For a model that has no template. `END` stands for its end token.
const PLAIN_TEMPLATE: &str = "\
    {% for message in messages %}\
    {{ 'System' if message.role == 'developer' else message.role | capitalize }}: {{ message.content }}\
    {{ END if message.role == 'assistant' else '' }}{{ '\\n' }}\
    {% endfor %}\
    {{ 'Assistant:' if add_generation_prompt else '' }}";

/// Up to this many messages, each answer is found by rendering all that comes before it.
const SHORT: usize = 16;
/// Few texts have more bytes for each token, so shorter ones are not worth tokenizing to see whether they are cut.
const BYTES_PER_TOKEN: usize = 8;

pub(super) struct Chat<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    reading: &'a Reading,
    profile: Profile,
    /// The spellings of the tokenizer's added tokens.
    tokens: Vec<String>,
    quoter: Quoter,
}

/// The text of one example.
#[derive(Default)]
pub(super) struct Passage {
    /// The rendered text, in which the messages' spellings of special tokens are quoted.
    pub(super) text: String,
    pub(super) trained: Vec<Range<usize>>,
    /// Each answer, with any end-of-turn token.
    pub(super) answers: Vec<Range<usize>>,
    /// Whether the last answer has that token.
    pub(super) is_closed: bool,
}

/// A template with all that it is given but the messages.
struct Renderer<'a> {
    template: &'a ChatTemplate,
    tools: Option<Value>,
    arguments: Map<String, Value>,
    now: SystemTime,
}

impl Renderer<'_> {
    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<Rendering, String> {
        self.apply(messages, add_generation_prompt).map_err(|error| error.to_string())
    }

    fn apply(&self, messages: &[Value], add_generation_prompt: bool) -> Result<Rendering, hasten_hub::Error> {
        let Self { template, tools, arguments, now } = self;
        let chat = hasten_models::Chat { messages, tools: tools.as_ref(), arguments, add_generation_prompt, now: *now };
        template.apply(chat)
    }
}

/// Turns as `User: …` and `Assistant: …`. An encoder-decoder's source has no end tokens within it.
pub(crate) fn plain_template(model: &Pretrained) -> ChatTemplate {
    let end = model.tokenizer().added_tokens().into_iter().find(|token| Some(token.id) == model.end_token());
    let end = match end {
        Some(token) if !model.is_encoder_decoder() => token.text,
        _ => String::new(),
    };
    let source = PLAIN_TEMPLATE.replace("END", &Value::from(end).to_string());
    model.tokenizer().compile_template(Path::new("hasten"), [("default".to_owned(), source)].into())
}

impl<'a> Chat<'a> {
    pub(super) fn new(template: &'a ChatTemplate, tokenizer: &'a Tokenizer, reading: &'a Reading) -> Result<Self> {
        let mut added = tokenizer.added_tokens();
        added.retain(|token| !token.text.trim().is_empty());
        let tokens: Vec<String> = added.iter().map(|token| token.text.clone()).collect();
        let arguments = reading.usage.chat_template_args.clone();
        let renderer = Renderer { template, tools: None, arguments, now: reading.started };
        let (profile, sample) = probe::probe(&renderer, &tokens)
            .map_err(|problem| Error::refused(format!("{problem}. Mend it, or pass another as --chat-template.")))?;

        // Some tokenizers do not call the tokens that open and close their turns special.
        let is_marker = |text: &str| sample.contains(text) && !form::THINK.contains(&text);
        let reserved = added.iter().filter(|token| token.is_special || is_marker(&token.text));
        let reserved = reserved.filter(|token| !is_sentinel(&token.text));
        let quoter = Quoter::new(reserved.map(|token| token.text.as_str())).map_err(hub_error)?;
        Ok(Self { template, tokenizer, reading, profile, tokens, quoter })
    }

    /// Whether the template has a token that ends the assistant's turn.
    pub(super) fn ends_turns(&self) -> bool {
        self.profile.ending != Ending::Missing
    }

    /// The quoted text up to where the assistant's last turn would begin.
    pub(super) fn prompt(&self, mut conversation: Conversation, remarks: &mut Remarks) -> Result<String, String> {
        while conversation.messages.pop_if(|last| last.role == Role::Assistant).is_some() {}
        self.prompt_after(conversation, remarks)
    }

    fn prompt_after(&self, mut conversation: Conversation, remarks: &mut Remarks) -> Result<String, String> {
        self.add_system(&mut conversation);
        remarks.append(&mut conversation.remarks);
        let (renderer, messages) = self.prepare(&conversation, remarks);
        let text = renderer.render(&messages, true).map_err(unrenderable)?.text;
        let systems = conversation.messages.iter().take_while(|message| message.role.is_system()).count();
        shown::check_prompt(&text, &conversation.messages[..systems], conversation.tools.as_ref(), remarks);
        Ok(text)
    }

    /// The quoted prompt of the last answer that has a text, and that text.
    pub(super) fn split_last_answer(
        &self,
        mut conversation: Conversation,
        remarks: &mut Remarks,
    ) -> Result<Option<(String, String)>, String> {
        if conversation.messages.iter().any(|message| !message.calls.is_empty()) {
            remarks.insert(Remark::Unshown(Unshown::Calls));
        }
        if conversation.messages.iter().any(|message| message.reasoning.is_some()) {
            remarks.insert(Remark::Unshown(Unshown::Reasoning));
        }
        if conversation.messages.last().is_some_and(|last| last.role != Role::Assistant) {
            remarks.insert(Remark::Unanswered);
        }
        conversation.messages.retain(|message| message.role != Role::Assistant || !message.text().trim().is_empty());
        let Some(last) = conversation.messages.iter().rposition(|message| message.is_trained) else { return Ok(None) };
        let answer = conversation.messages[last].text();
        conversation.messages.truncate(last);
        Ok(Some((self.prompt_after(conversation, remarks)?, answer)))
    }

    /// A conversation that the template refuses for its tools is trained without them.
    pub(super) fn passages(
        &self,
        mut conversation: Conversation,
        remarks: &mut Remarks,
    ) -> Result<Vec<Passage>, String> {
        self.add_system(&mut conversation);
        remarks.append(&mut conversation.remarks);
        if conversation.messages.last().is_some_and(|last| last.role != Role::Assistant) {
            remarks.insert(Remark::Unanswered);
        }
        match self.find_answers(&conversation, remarks) {
            Err(problem) if conversation.uses_tools() => {
                remarks.insert(Remark::Unshown(Unshown::Calls));
                self.find_answers(&conversation.without_tools(), remarks).map_err(|_| unrenderable(problem))
            }
            outcome => outcome.map_err(unrenderable),
        }
    }

    fn add_system(&self, conversation: &mut Conversation) {
        if let Some(system) = &self.reading.usage.system {
            conversation.add_system(system);
        }
    }

    /// The record's arguments win over the run's. The prefix goes before the user's first turn.
    fn prepare(&self, conversation: &Conversation, remarks: &mut Remarks) -> (Renderer<'a>, Vec<Value>) {
        let mut arguments = self.reading.usage.chat_template_args.clone();
        for (name, value) in &conversation.arguments {
            arguments.insert(name.clone(), self.quote_json(value, remarks));
        }
        let tools = conversation.tools.as_ref().map(|tools| self.quote_json(tools, remarks));
        let mut prefix = self.reading.usage.prefix.as_deref().map(unquoted);
        let mut messages = Vec::new();
        for message in &conversation.messages {
            let prefix = prefix.take_if(|_| message.role == Role::User).unwrap_or_default();
            messages.push(self.message(message, &prefix, remarks));
        }
        (Renderer { template: self.template, tools, arguments, now: self.reading.started }, messages)
    }

    fn find_answers(&self, conversation: &Conversation, remarks: &mut Remarks) -> Result<Vec<Passage>, String> {
        let (renderer, messages) = self.prepare(conversation, remarks);
        let mut answers = Vec::new();
        for (at, message) in conversation.messages.iter().enumerate().filter(|(_, message)| message.is_trained) {
            if message.is_blank() {
                remarks.insert(Remark::BlankAnswer);
            } else {
                answers.push(at);
            }
        }
        let whole = match answers.last() {
            Some(&last) if last >= SHORT => renderer.render(&messages[..=last], false).unwrap_or_default().text,
            _ => String::new(),
        };

        let mut passages: Vec<Passage> = Vec::new();
        // The last passage's last answer, and whether `whole` starts with that passage.
        let mut previous = None;
        let mut is_in_whole = false;
        for (number, &at) in answers.iter().enumerate() {
            let joint = passages.last().map_or(0, Passage::end);
            let shortcut = match previous {
                Some(previous) if is_in_whole && at >= SHORT => {
                    self.turn_after(&renderer, &messages, previous, at, &whole[joint..])
                }
                _ => None,
            };
            let is_shortcut = shortcut.is_some();
            let turn = match shortcut {
                Some(turn) => turn,
                None => self.turn(&renderer, &messages[..=at])?,
            };

            let unchecked = number.checked_sub(1).map_or(0, |before| answers[before]);
            let tools = if number == 0 { conversation.tools.as_ref() } else { None };
            shown::check_prompt(
                &turn.text[..turn.written.start],
                &conversation.messages[unchecked..at],
                tools,
                remarks,
            );
            if !shown::check_answer(&turn.text[turn.written.clone()], &conversation.messages[at], remarks) {
                continue;
            }
            shown::check_marks(&turn, &conversation.messages[at], remarks);
            if turn.trained.is_empty() {
                continue;
            }

            is_in_whole = turn.is_closed && (is_shortcut || whole.starts_with(&turn.text[..turn.written.end]));
            previous = Some(at);
            match passages.last_mut() {
                Some(passage) if is_shortcut => passage.replace_from(joint, turn),
                Some(passage) if passage.goes_on_in(&turn) => passage.replace_from(0, turn),
                _ => passages.push(Passage::of(turn)),
            }
            if (number + 1).is_power_of_two() && passages.last().is_some_and(|passage| self.is_full(passage)) {
                break;
            }
        }
        Ok(passages)
    }

    /// The text from the end of the answer at `previous` to the end of the answer at `at`, if `rest` starts with it.
    ///
    /// Rendering all that comes before each answer would take time in the square of their number. This renders only
    /// the messages between the two, and the caller's `rest` of the whole conversation's text confirms the result.
    fn turn_after(&self, renderer: &Renderer, all: &[Value], previous: usize, at: usize, rest: &str) -> Option<Turn> {
        let stand_in = |role| self.message(&Message::new(role, QUESTION), "", &mut Remarks::new());
        let mut window = Vec::new();
        if all[0]["role"] == "system" {
            window.push(stand_in(Role::System));
        }
        window.extend([stand_in(Role::User), all[previous].clone()]);
        let before = Passage::of(self.turn(renderer, &window).ok()?);
        window.extend_from_slice(&all[previous + 1..=at]);
        let mut turn = self.turn(renderer, &window).ok().filter(|turn| before.goes_on_in(turn))?;

        let joint = before.end();
        turn.text.drain(..joint);
        for bytes in turn.trained.iter_mut().chain([&mut turn.written]) {
            *bytes = bytes.start.saturating_sub(joint)..bytes.end.saturating_sub(joint);
        }
        if rest.starts_with(&turn.text[..turn.written.end]) { Some(turn) } else { None }
    }

    /// Whether the passage's last answer starts beyond the length limit, as any later one then will.
    fn is_full(&self, passage: &Passage) -> bool {
        let limit = self.reading.max_length;
        let prompt = &passage.text[..passage.answers.last().map_or(0, |answer| answer.start)];
        prompt.len() / BYTES_PER_TOKEN > limit
            && self.tokenizer.tokens(prompt, limit).is_ok_and(|tokens| tokens.len() == limit)
    }
}

impl Passage {
    fn of(turn: Turn) -> Self {
        let mut passage = Self::default();
        passage.replace_from(0, turn);
        passage
    }

    pub(super) fn end(&self) -> usize {
        self.answers.last().map_or(0, |answer| answer.end)
    }

    fn goes_on_in(&self, turn: &Turn) -> bool {
        self.is_closed && turn.written.start >= self.end() && turn.text.starts_with(&self.text[..self.end()])
    }

    /// Adds an answer, whose text replaces the passage's text from `offset` on.
    fn replace_from(&mut self, offset: usize, turn: Turn) {
        // A `generation` block may reach beyond the turn's end. Of that, only whitespace is still there afterwards.
        let shared = &self.text[self.end()..offset + common_prefix(&self.text[offset..], &turn.text)];
        let kept = self.end() + shared.len() - shared.trim_start().len();
        let last_answer = self.answers.last().map_or(0, |answer| answer.start);
        for bytes in self.trained.iter_mut().rev().take_while(|bytes| bytes.end > last_answer) {
            *bytes = bytes.start.min(kept)..bytes.end.min(kept);
        }
        let shifted = |bytes: Range<usize>| offset + bytes.start..offset + bytes.end;
        self.text.replace_range(offset.., &turn.text);
        self.trained.extend(turn.trained.into_iter().map(shifted));
        self.answers.push(shifted(turn.written));
        self.is_closed = turn.is_closed;
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn unrenderable(problem: String) -> String {
    format!("cannot be rendered: {problem}")
}
