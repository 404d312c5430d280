//! Conversations in OpenAI's and ShareGPT's forms, and finding the assistant's turns in their rendered text.

use std::ops::Range;

use hasten_data::Record;
use hasten_models::ChatTemplate;
use serde_json::{Value, json};

use super::columns::{find, kind_of, value};

/// Each turn is rendered with all before it, so the work grows with the square of this.
const MOST_MESSAGES: usize = 1000;

/// In the form that transformers gives to a template.
pub(super) struct Conversation {
    messages: Vec<Value>,
    tools: Option<Value>,
}

/// A conversation's text, with the stretches that are trained.
pub(super) struct Rendered {
    pub(super) text: String,
    pub(super) turns: Vec<Range<usize>>,
    pub(super) has_lost_calls: bool,
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

fn is_trained(message: &Value) -> bool {
    message["role"] == "assistant"
        && message["weight"] != 0
        && !(content(message).trim().is_empty() && calls(message).is_empty())
}

/// Such values are often JSON inside a string.
fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

fn function(definition: &Value) -> Value {
    let mut whole = if definition.get("function").is_some() {
        definition.clone()
    } else {
        json!({ "type": "function", "function": definition })
    };
    if let Some(arguments) = whole["function"].get_mut("arguments") {
        *arguments = parsed(arguments);
    }
    whole
}

fn message(entry: &Value) -> Result<Value, String> {
    let Some(fields) = entry.as_object() else {
        return Err(format!("has {} for a message, where an object is needed.", kind_of(entry)));
    };
    let first = |names: [&str; 2]| names.into_iter().find_map(|name| find(fields, name)).unwrap_or(&Value::Null);
    let name = first(["role", "from"]).as_str().unwrap_or_default().to_lowercase();
    let role = match name.as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "function_call" => "assistant",
        "system" | "developer" => "system",
        "tool" | "function" | "observation" => "tool",
        _ => {
            return Err(format!(
                "has a message with the role {name:?}. The roles are system, user or human, assistant or gpt, and tool."
            ));
        }
    };
    let part = |part: &Value| {
        part.as_str().or(part["text"].as_str()).map(str::to_owned).ok_or("has a message with a part that is not text.")
    };
    let text = match first(["content", "value"]) {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(part).collect::<Result<_, _>>()?,
        other => return Err(format!("has {} for a message's content, where a string is needed.", kind_of(other))),
    };
    let mut message: Value = fields
        .iter()
        .filter(|(key, value)| {
            !value.is_null() && !["from", "value", "function_call", "tool_calls"].contains(&key.as_str())
        })
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let mut made: Vec<Value> =
        calls(entry).iter().chain(entry.get("function_call").filter(|call| !call.is_null())).map(function).collect();
    made.extend((name == "function_call").then(|| function(&parsed(&json!(text)))));
    (message["role"], message["content"]) = (role.into(), if name == "function_call" { "" } else { &text }.into());
    if !made.is_empty() {
        message["tool_calls"] = made.into();
    }
    Ok(message)
}

impl Conversation {
    pub(super) fn read(record: &Record, columns: &[String]) -> Result<Self, String> {
        let mut messages = Vec::new();
        for column in columns {
            let list = value(record, column)?;
            let entries = list
                .as_array()
                .ok_or_else(|| format!("has {} in `{column}`, where a list of messages is needed.", kind_of(list)))?;
            messages.extend(entries.iter().map(message).collect::<Result<Vec<_>, _>>()?);
        }
        if messages.len() > MOST_MESSAGES {
            return Err(format!(
                "has {} messages, and a conversation may have {MOST_MESSAGES}. Split it.",
                messages.len()
            ));
        }
        let system = find(record, "system").and_then(Value::as_str).filter(|text| !text.is_empty());
        if let Some(text) = system.filter(|_| messages.first().is_some_and(|first| first["role"] != "system")) {
            messages.insert(0, json!({ "role": "system", "content": text }));
        }
        let tools = ["tools", "functions"]
            .into_iter()
            .filter_map(|name| find(record, name))
            .map(parsed)
            .find(|tools| tools.get(0).is_some());
        Ok(Self { messages, tools: tools.and_then(|tools| Some(tools.as_array()?.iter().map(function).collect())) })
    }

    pub(super) fn of_prompt(text: &str) -> Self {
        Self { messages: vec![json!({ "role": "user", "content": text })], tools: None }
    }

    /// It goes before the user's first turn.
    pub(super) fn with_prefix(mut self, prefix: &str) -> Self {
        if let Some(first) = self.messages.iter_mut().find(|message| message["role"] == "user") {
            first["content"] = format!("{prefix}{}", content(first)).into();
        }
        self
    }

    fn text(&self, template: Option<&ChatTemplate>, messages: &[Value], opens_a_turn: bool) -> Result<String, String> {
        let Some(template) = template else {
            let speaker = |message: &Value| match message["role"].as_str() {
                Some("assistant") => "Assistant",
                Some("system") => "System",
                Some("tool") => "Tool",
                _ => "User",
            };
            let lines = messages.iter().map(|message| format!("{}: {}\n", speaker(message), content(message)));
            return Ok(lines.chain(opens_a_turn.then(|| "Assistant:".to_owned())).collect());
        };
        template
            .render_with_tools(messages, self.tools.as_ref(), opens_a_turn)
            .map_err(|error| format!("cannot be rendered: {error}"))
    }

    /// The text up to where the assistant's last turn would begin.
    pub(super) fn prompt(&self, template: Option<&ChatTemplate>) -> Result<String, String> {
        let end = self.messages.iter().rposition(|message| message["role"] != "assistant").map_or(0, |last| last + 1);
        self.text(template, &self.messages[..end], true)
    }

    /// Calls of tools are dropped if the template cannot show them. `end` is the end token's text.
    pub(super) fn render(mut self, template: Option<&ChatTemplate>, end: &str) -> Result<Rendered, String> {
        let has_calls = self.messages.iter().any(|message| !calls(message).is_empty());
        if has_calls && let Ok(Some(rendered)) = self.locate_turns(template, end) {
            return Ok(rendered);
        }
        self.messages
            .iter_mut()
            .filter_map(Value::as_object_mut)
            .for_each(|message| drop(message.remove("tool_calls")));
        self.messages.retain(|message| message["role"] != "assistant" || !content(message).trim().is_empty());
        let rendered =
            self.locate_turns(template, end)?.ok_or("has a turn that the model's chat template does not show.")?;
        Ok(Rendered { has_lost_calls: has_calls, ..rendered })
    }

    /// `None` if the text does not show a turn.
    fn locate_turns(&self, template: Option<&ChatTemplate>, end: &str) -> Result<Option<Rendered>, String> {
        let last = self.messages.iter().rposition(is_trained).map_or(0, |last| last + 1);
        let mut rendered = Rendered { text: String::new(), turns: Vec::new(), has_lost_calls: false };
        if last > 0 {
            rendered.text = self.text(template, &self.messages[..last], false)?;
        }
        // A conversation that the assistant opens has nothing to predict its first turn from.
        for (at, message) in self.messages[..last].iter().enumerate().skip(1).filter(|(_, message)| is_trained(message))
        {
            let (text, from) = (&rendered.text, rendered.turns.last().map_or(0, |turn| turn.end));
            let (before, through) =
                (self.text(template, &self.messages[..at], true)?, self.text(template, &self.messages[..=at], false)?);
            // Some templates write a turn otherwise once more follow it, or open one with more than they later keep.
            let shared = before
                .char_indices()
                .zip(text.chars())
                .find(|((_, ours), theirs)| ours != theirs)
                .map(|((at, _), _)| at);
            let start = match shared {
                None => before.len().min(text.len()).max(from),
                Some(shared) => match text[shared.max(from)..].find(content(message).trim()) {
                    Some(offset) => shared.max(from) + offset,
                    None => return Ok(None),
                },
            };
            let at_end_token =
                || text[start..].find(end).filter(|_| !end.is_empty()).map(|offset| start + offset + end.len());
            let stop = if text.starts_with(&through) { Some(through.trim_end().len()) } else { at_end_token() };
            let shows = |turn: &Range<usize>| {
                calls(message)
                    .iter()
                    .all(|call| text[turn.clone()].contains(call["function"]["name"].as_str().unwrap_or_default()))
            };
            let Some(turn) = stop.map(|stop| start..stop).filter(|turn| !turn.is_empty() && shows(turn)) else {
                return Ok(None);
            };
            rendered.turns.push(turn);
        }
        Ok(Some(rendered))
    }
}
