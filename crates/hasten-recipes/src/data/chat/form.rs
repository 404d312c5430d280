//! From a message to the JSON that a template is given: quoted, and in a form that the template shows.

use serde_json::{Value, json};

use super::Chat;
use super::probe::{CallForm, ContentForm};
use crate::data::columns::parsed;
use crate::data::message::{Message, Role};
use crate::data::remarks::{Remark, Remarks};

pub(super) const THINK: [&str; 2] = ["<think>", "</think>"];

pub(super) fn content(parts: Vec<String>, as_parts: bool) -> Value {
    if as_parts {
        parts.into_iter().map(|text| json!({ "type": "text", "text": text })).collect()
    } else {
        parts.concat().into()
    }
}

/// The reasoning that an answer opens with, and the rest of it.
pub(super) fn split_reasoning(answer: &str) -> (Option<&str>, &str) {
    match answer.split_once(THINK[1]) {
        Some((reasoning, rest)) => (Some(reasoning.trim_start().trim_start_matches(THINK[0])), rest),
        None => (None, answer),
    }
}

impl Chat<'_> {
    /// `prefix` goes before its text as it is, so that it may hold special tokens.
    pub(super) fn message(&self, message: &Message, prefix: &str, remarks: &mut Remarks) -> Value {
        let is_renamed = message.role == Role::Developer && !self.profile.shows_developer;
        let role = if is_renamed { Role::System } else { message.role };
        let mut json = json!({ "role": role.name(), "content": self.content(message, prefix, remarks) });
        for (key, value) in &message.others {
            json[key] = self.quote_json(value, remarks);
        }
        if let Some(reasoning) = &message.reasoning {
            json["reasoning_content"] = self.quote(reasoning, remarks).into();
            if json.get("thinking").is_none() {
                json["thinking"] = json["reasoning_content"].clone();
            }
        }
        if !message.calls.is_empty() {
            self.add_calls(message, &mut json, remarks);
        }
        json
    }

    /// Parts stay apart for a template that takes them, unless a token's spelling could run from one into the next.
    fn content(&self, message: &Message, prefix: &str, remarks: &mut Remarks) -> Value {
        let text = message.text();
        let stay_apart = message.parts.len() > 1 && self.profile.content != ContentForm::String;
        let mut parts: Vec<String> = if stay_apart && !self.quoter.finds(&text) {
            message.parts.iter().map(|part| self.quote(part, remarks)).collect()
        } else if message.role == Role::Assistant {
            vec![self.quote_answer(&text, remarks)]
        } else {
            vec![self.quote(&text, remarks)]
        };
        parts[0].insert_str(0, prefix);
        let as_parts = parts.len() > 1 || self.profile.content == ContentForm::Parts;
        content(parts, as_parts)
    }

    /// The record's own form is kept if the template shows it.
    fn add_calls(&self, message: &Message, json: &mut Value, remarks: &mut Remarks) {
        let own = CallForm {
            has_content: !message.parts.is_empty(),
            has_text_arguments: message.calls[0]["function"]["arguments"].is_string(),
        };
        let forms = &self.profile.call_forms;
        let form = (forms.iter().find(|form| **form == own))
            .or(forms.iter().find(|form| form.has_content == own.has_content))
            .or(forms.first())
            .unwrap_or(&CallForm { has_content: true, has_text_arguments: false });

        let mut calls = message.calls.clone();
        for arguments in calls.iter_mut().filter_map(|call| call["function"].get_mut("arguments")) {
            if !form.has_text_arguments {
                *arguments = parsed(arguments);
            } else if !arguments.is_string() {
                *arguments = hasten_models::python_json(arguments).into();
            }
        }
        json["tool_calls"] = self.quote_json(&calls.into(), remarks);
        if message.parts.iter().all(String::is_empty) {
            form.apply(json);
        }
    }

    fn quote(&self, text: &str, remarks: &mut Remarks) -> String {
        if self.quoter.finds(text) {
            remarks.insert(Remark::Quoted);
        }
        self.quoter.quote(text)
    }

    /// The tags around an answer's reasoning are markup, which templates look for.
    fn quote_answer(&self, answer: &str, remarks: &mut Remarks) -> String {
        let opening = answer.trim_start().strip_prefix(THINK[0]).map_or(0, |rest| answer.len() - rest.len());
        let (opening, rest) = answer.split_at(opening);
        let stretches: Vec<_> = rest.splitn(2, THINK[1]).map(|stretch| self.quote(stretch, remarks)).collect();
        format!("{opening}{}", stretches.join(THINK[1]))
    }

    pub(super) fn quote_json(&self, value: &Value, remarks: &mut Remarks) -> Value {
        match value {
            Value::String(text) => self.quote(text, remarks).into(),
            Value::Array(items) => items.iter().map(|item| self.quote_json(item, remarks)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| (self.quote(key, remarks), self.quote_json(item, remarks))).collect()
            }
            other => other.clone(),
        }
    }
}
