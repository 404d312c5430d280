//! Ollama's `TEMPLATE`, which is in Go's template language. It is learnt from what the Jinja template writes around
//! made-up messages, and checked on conversations of other lengths.

use std::fmt::Write;

use hasten_models::ChatTemplate;
use serde_json::{Value, json};

/// Stands for the system prompt. Like [`placeholder`]s, no template holds it, and no change of case alters it.
const SYSTEM: &str = "81579999";
/// The length in questions up to which a frame is checked.
const MOST_QUESTIONS: usize = 4;

/// Finds the first and the last question. `$role` is that of the last message.
const FIND_QUESTIONS: &str = r#"{{- $first := -1 }}{{ $last := -1 }}{{ $role := "" }}
{{- range $i, $_ := .Messages }}{{ $role = .Role }}
{{- if eq .Role "user" }}{{ $last = $i }}{{ if lt $first 0 }}{{ $first = $i }}{{ end }}{{ end }}
{{- end }}
"#;

/// What a template writes around the messages of a conversation that ends with a question.
#[derive(Clone, PartialEq)]
struct Frame {
    before_only_question: String,
    after_last_question: String,
    /// `None` if what it writes for earlier turns follows no rule that a Go template can state.
    history: Option<History>,
}

#[derive(Clone, PartialEq)]
struct History {
    first_question: String,
    answer: String,
    middle_question: String,
    last_question: String,
}

/// Renders made-up conversations.
struct Prober<'a> {
    template: &'a ChatTemplate,
    has_system: bool,
    /// What Ollama puts before a prompt by itself.
    added_start: &'a str,
}

pub(super) struct GoTemplate {
    pub(super) source: String,
    /// Whether earlier turns are in the prompt.
    pub(super) has_history: bool,
    /// Whether a conversation's own system prompt is.
    pub(super) has_system: bool,
}

fn placeholder(turn: usize) -> String {
    format!("8157000{turn}")
}

impl GoTemplate {
    /// `None` if the template does not show even one question as it is.
    pub(super) fn learn(template: &ChatTemplate, added_start: &str) -> Option<Self> {
        let plain = Prober { template, has_system: false, added_start }.frame()?;
        let with_system = Prober { template, has_system: true, added_start }.frame();
        let with_system = with_system.filter(|frame| frame.render(1).is_some_and(|text| text.contains(SYSTEM)));
        let has_system = with_system.is_some();
        let with_system = with_system.unwrap_or_else(|| plain.clone());

        let only = either(&with_system.before_only_question, &plain.before_only_question);
        let mut lines = vec!["{{- range $i, $_ := .Messages }}".to_owned()];
        let histories = with_system.history.as_ref().zip(plain.history.as_ref());
        if let Some((with_system, plain)) = histories {
            let first = either(&with_system.first_question, &plain.first_question);
            let middle = either(&with_system.middle_question, &plain.middle_question);
            let last = either(&with_system.last_question, &plain.last_question);
            let answer = either(&with_system.answer, &plain.answer);
            lines.push(format!("{{{{- if eq $i $first }}}}{}{{{{ .Content }}}}", choose("eq $i $last", only, &first)));
            let later = choose("eq $i $last", last, &middle);
            lines.push(format!(r#"{{{{- else if eq .Role "user" }}}}{later}{{{{ .Content }}}}"#));
            lines.push(format!(r#"{{{{- else if eq .Role "assistant" }}}}{answer}{{{{ .Content }}}}"#));
        } else {
            lines.push(format!("{{{{- if eq $i $last }}}}{only}{{{{ .Content }}}}"));
        }
        lines.push("{{- end }}\n{{- end }}".to_owned());
        // A last message from the assistant is the start of its answer.
        let end = either(&with_system.after_last_question, &plain.after_last_question);
        lines.push(format!(r#"{{{{- if ne $role "assistant" }}}}{end}{{{{ end }}}}"#));
        Some(Self {
            source: FIND_QUESTIONS.to_owned() + &lines.join("\n"),
            has_history: histories.is_some(),
            has_system,
        })
    }
}

impl Prober<'_> {
    fn render(&self, num_questions: usize) -> Option<String> {
        let mut messages: Vec<Value> = Vec::new();
        if self.has_system {
            messages.push(json!({ "role": "system", "content": SYSTEM }));
        }
        for turn in 0..2 * num_questions - 1 {
            let role = if turn % 2 == 0 { "user" } else { "assistant" };
            messages.push(json!({ "role": role, "content": placeholder(turn) }));
        }
        let text = self.template.render(&messages, true).ok()?;
        Some(text.strip_prefix(self.added_start).unwrap_or(&text).to_owned())
    }

    /// The text before each message, and then that after the last.
    fn stretches(&self, num_questions: usize) -> Option<Vec<String>> {
        let text = self.render(num_questions)?;
        let mut rest = text.as_str();
        let mut stretches = Vec::new();
        for turn in 0..2 * num_questions - 1 {
            let (before, after) = rest.split_once(&placeholder(turn))?;
            if after.contains(&placeholder(turn)) {
                return None;
            }
            stretches.push(before.to_owned());
            rest = after;
        }
        stretches.push(rest.to_owned());
        Some(stretches)
    }

    fn frame(&self) -> Option<Frame> {
        let [before_only_question, after_last_question] = self.stretches(1)?.try_into().ok()?;
        let mut frame = Frame { before_only_question, after_last_question, history: self.history() };
        if (2..=MOST_QUESTIONS).any(|length| frame.render(length) != self.render(length)) {
            frame.history = None;
        }
        Some(frame)
    }

    fn history(&self) -> Option<History> {
        let [first_question, answer, middle_question, _, last_question, _] = self.stretches(3)?.try_into().ok()?;
        Some(History { first_question, answer, middle_question, last_question })
    }
}

impl Frame {
    /// What the Go template will write for a made-up conversation.
    fn render(&self, num_questions: usize) -> Option<String> {
        let last_turn = 2 * num_questions - 2;
        let mut text = String::new();
        for turn in 0..=last_turn {
            text += if num_questions == 1 {
                &self.before_only_question
            } else if turn == 0 {
                &self.history.as_ref()?.first_question
            } else if turn == last_turn {
                &self.history.as_ref()?.last_question
            } else if turn % 2 == 0 {
                &self.history.as_ref()?.middle_question
            } else {
                &self.history.as_ref()?.answer
            };
            text += &placeholder(turn);
        }
        Some(text + &self.after_last_question)
    }
}

/// Writes one text for a conversation with a system prompt of its own, and another for one without.
fn either(with_system: &str, plain: &str) -> String {
    choose("$.System", actions(with_system), &actions(plain))
}

fn choose(condition: &str, then: String, otherwise: &str) -> String {
    if then == otherwise {
        then
    } else {
        format!("{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}")
    }
}

/// Writes this text, with the system prompt in place of [`SYSTEM`].
fn actions(text: &str) -> String {
    text.split(SYSTEM).map(string_action).collect::<Vec<_>>().join("{{ $.System }}")
}

/// Text goes into a string literal, in which nothing is an action. A Modelfile has no escapes of its own, and drops what
/// Go finds unprintable, so the literal holds no quotes and nothing unusual.
fn string_action(text: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    let mut literal = String::new();
    for character in text.chars() {
        let code = u32::from(character);
        let _ = match character {
            '\n' => write!(literal, r"\n"),
            '\\' => write!(literal, r"\\"),
            '"' => write!(literal, r"\x22"),
            ' '..='~' => write!(literal, "{character}"),
            '\0'..='\u{ffff}' => write!(literal, r"\u{code:04x}"),
            _ => write!(literal, r"\U{code:08x}"),
        };
    }
    format!("{{{{ \"{literal}\" }}}}")
}
