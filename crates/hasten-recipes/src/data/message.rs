//! One message of a conversation, from any of the forms that data sets have.

use serde_json::{Map, Value, json};

use super::columns::{find, is_blank, kind_of, parsed, shortened};
use super::remarks::{Remark, Remarks};
use super::unused::is_identifier;

/// The names of a message's reasoning, which transformers takes for one field.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// A message is not trained if one of these fields is 0 or false.
const WEIGHTS: [&str; 6] = ["weight", "loss_weight", "train", "training", "loss", "label"];
const MASKED: &str = "masked";
const READ_HERE: [&str; 6] = ["role", "from", "content", "value", "function_call", "tool_calls"];
const MEDIA: [&str; 6] = ["image", "images", "audio", "audios", "video", "videos"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub(super) struct Message {
    pub(super) role: Role,
    /// The texts of the content. A string is one text, and a message without content has none.
    pub(super) parts: Vec<String>,
    pub(super) reasoning: Option<String>,
    /// The tool calls, in OpenAI's form.
    pub(super) calls: Vec<Value>,
    /// Whether the message is an answer to train on.
    pub(super) is_trained: bool,
    /// Further fields, such as `name` and `tool_call_id`, for the template.
    pub(super) others: Map<String, Value>,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub(super) fn is_system(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }

    fn of(name: &str) -> Result<Self, String> {
        Ok(match name {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" | "human" => Self::User,
            "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | "function_call" => Self::Assistant,
            "tool" | "function" | "observation" | "ipython" => Self::Tool,
            _ => {
                return Err(format!(
                    "has a message with the role {:?}. The roles are system, user or human, assistant or gpt, and tool.",
                    shortened(name)
                ));
            }
        })
    }
}

impl Message {
    pub(super) fn new(role: Role, text: impl Into<String>) -> Self {
        let is_trained = role == Role::Assistant;
        Self { role, parts: vec![text.into()], reasoning: None, calls: Vec::new(), is_trained, others: Map::new() }
    }

    pub(super) fn read(entry: &Value, remarks: &mut Remarks) -> Result<Self, String> {
        let Some(fields) = entry.as_object() else {
            return Err(format!("has {} for a message, where an object is needed.", kind_of(entry)));
        };
        let first = |names: &[&str]| names.iter().find_map(|name| find(fields, name).filter(|value| !value.is_null()));
        let role_name = first(&["role", "from"]).and_then(Value::as_str).unwrap_or_default().trim().to_lowercase();
        let mut message = Self { parts: Vec::new(), ..Self::new(Role::of(&role_name)?, "") };

        message.is_trained &= !WEIGHTS.iter().any(|name| weight(&entry[name]) == Some(0.0));
        message.is_trained &= weight(&entry[MASKED]) != Some(1.0);
        let reasonings: Vec<&str> = REASONING.iter().filter_map(|name| find(fields, name)?.as_str()).collect();
        let reasoning = reasonings.iter().find(|text| !text.trim().is_empty()).or(reasonings.first());
        message.reasoning = reasoning.map(|text| (*text).to_owned());
        if let Some(calls) = first(&["tool_calls", "function_call"]) {
            message.add_calls(calls)?;
        }
        match first(&["content", "value"]) {
            None => {}
            // ShareGPT writes a call as the text of a message.
            Some(call) if role_name == "function_call" => message.add_calls(call)?,
            Some(Value::Array(parts)) if message.role != Role::Tool || parts.iter().all(is_typed) => {
                for part in parts {
                    message.add_part(part, remarks)?;
                }
            }
            Some(Value::String(text)) => message.parts.push(text.clone()),
            Some(Value::Object(_)) if message.role != Role::Tool => {
                return Err("has an object for a message's content, where a string is needed.".to_owned());
            }
            Some(other) => message.parts.push(other.to_string()),
        }

        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            if MEDIA.contains(&key.as_str()) {
                remarks.insert(Remark::Part(key.clone()));
            } else if !READ_HERE.contains(&key.to_lowercase().as_str()) {
                message.others.insert(key.clone(), value.clone());
            }
        }
        Ok(message)
    }

    fn add_part(&mut self, part: &Value, remarks: &mut Remarks) -> Result<(), String> {
        if self.is_trained {
            let weighted = WEIGHTS.iter().filter(|name| !matches!(weight(&part[name]), None | Some(1.0)));
            remarks.extend(weighted.map(|name| Remark::Field(format!("content.{name}"))));
        }
        let kind = part["type"].as_str().unwrap_or("text");
        let text =
            part.as_str().or_else(|| [kind, "text", "value", "content"].iter().find_map(|key| part[key].as_str()));
        match (kind, text) {
            ("text" | "input_text" | "output_text", Some(text)) => self.parts.push(text.to_owned()),
            ("thinking" | "reasoning", Some(text)) => self.reasoning.get_or_insert_default().push_str(text),
            ("tool_call", _) if let Some(call) = part.get("tool_call").or(part.get("value")) => self.add_calls(call)?,
            ("text", None) => return Err("has a message with a part that has neither a text nor a type.".to_owned()),
            _ => {
                remarks.insert(Remark::Part(shortened(kind)));
            }
        }
        Ok(())
    }

    /// One call or a list of them, perhaps as JSON in a string.
    fn add_calls(&mut self, calls: &Value) -> Result<(), String> {
        let calls = match parsed(calls) {
            Value::Array(calls) => calls,
            Value::String(blank) if blank.trim().is_empty() => Vec::new(),
            call => vec![call],
        };
        for call in calls {
            let call = as_function(parsed(&call));
            if !call["function"]["name"].is_string() {
                return Err("has a call of a tool that is not a JSON object with a `name`.".to_owned());
            }
            self.calls.push(call);
        }
        Ok(())
    }

    /// The fields that count only if the template shows them.
    pub(super) fn unread_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.others.iter().filter(|(key, value)| {
            let key = key.to_lowercase();
            let is_switch =
                (WEIGHTS.contains(&key.as_str()) || key == MASKED) && matches!(weight(value), Some(0.0 | 1.0));
            let is_reasoning = REASONING.contains(&key.as_str()) && value.is_string();
            let names_call = self.role == Role::Tool && matches!(key.as_str(), "name" | "tool_call_id");
            !(is_switch || is_reasoning || names_call || is_identifier(&key) || is_blank(value))
        })
    }

    pub(super) fn text(&self) -> String {
        self.parts.concat()
    }

    pub(super) fn is_blank(&self) -> bool {
        self.calls.is_empty() && self.parts.iter().chain(&self.reasoning).all(|text| text.trim().is_empty())
    }
}

/// A boolean is 0 or 1, and nothing weighs less than 0.
fn weight(value: &Value) -> Option<f64> {
    let value = match value.as_str() {
        Some(text) => &parsed(&text.to_lowercase().into()),
        None => value,
    };
    value.as_bool().map(f64::from).or(value.as_f64()).map(|weight| weight.max(0.0))
}

fn is_typed(part: &Value) -> bool {
    part["type"].is_string()
}

/// A call or a tool's definition, in OpenAI's form.
pub(super) fn as_function(value: Value) -> Value {
    if value.get("function").is_some() { value } else { json!({ "type": "function", "function": value }) }
}
