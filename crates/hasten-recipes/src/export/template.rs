//! The chat template of an exported model: its own, after a few lines that apply what it was trained with.
//!
//! Other programs know nothing of `hasten.json`, so the system prompt, the prefix and the template's arguments go into
//! the template itself. These lines use only what llama.cpp's Jinja, transformers' and hasten's all have.

use std::path::Path;
use std::time::SystemTime;

use hasten::{Error, Result};
use hasten_hub::Chat;
use hasten_models::{ChatTemplate, GgufVocabulary, Pretrained, PromptKind, TemplateSources, Usage, hub_error};
use serde_json::{Map, Value, json};

use crate::data::plain_template;

/// For a model that was trained on single texts. Without a template, llama.cpp would ask it in ChatML.
const TEXT_TEMPLATE: &str = "PREFIX{{ messages[-1]['content'] }}";

const ADD_SYSTEM: &str = "\
{%- if messages[0]['role'] != 'system' and messages[0]['role'] != 'developer' %}
    {%- set messages = [{'role': 'system', 'content': TEXT}] + messages %}
{%- endif %}
";

const ADD_PREFIX: &str = "\
{%- set prefixed = namespace(messages=[], is_done=false) %}
{%- for message in messages %}
    {%- if message['role'] == 'user' and not prefixed.is_done %}
        {%- set prefixed.messages = prefixed.messages + [{'role': 'user', 'content': TEXT + message['content']}] %}
        {%- set prefixed.is_done = true %}
    {%- else %}
        {%- set prefixed.messages = prefixed.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = prefixed.messages %}
";

/// The block's tag swallows the line break.
const ADD_SPACE: &str = "{%- if true %}{{ ' ' }}{% endif %}\n";

/// transformers gives `none` for no tools, and llama.cpp nothing.
const DEFINE_TOOLS: &str = "{%- if tools is not defined %}{%- set tools = none %}{%- endif %}\n";

/// transformers gives a template all of these, and llama.cpp only the first two.
const TOKEN_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) struct Template<'a> {
    model: &'a Pretrained,
    pub(super) kind: PromptKind,
    pub(super) sources: TemplateSources,
}

impl<'a> Template<'a> {
    /// The template that writes a prompt as `hasten generate` does.
    pub(super) fn new(model: &'a Pretrained) -> Result<Self> {
        let usage = model.usage();
        let (kind, mut sources) = if let Some(template) = model.chat_template() {
            // One that cannot be read has no sources, and says why only when it is used.
            if !template.sources().contains_key("default") {
                template.render(&[], false).map_err(hub_error)?;
            }
            (PromptKind::OwnTemplate, template.sources().clone())
        } else if usage.plain_chat || usage.system.is_some() {
            (PromptKind::PlainChat, plain_template(model).sources().clone())
        } else {
            let prefix = usage.prefix.as_ref().map(|prefix| format!("{{{{ {} }}}}", string_literal(prefix)));
            let source = TEXT_TEMPLATE.replace("PREFIX", &prefix.unwrap_or_default());
            return Ok(Self { model, kind: PromptKind::Text, sources: [("default".to_owned(), source)].into() });
        };
        for source in sources.values_mut() {
            source.insert_str(0, &usage_lines(usage));
        }
        Ok(Self { model, kind, sources })
    }

    /// Makes up for what llama.cpp does otherwise than transformers, in its tokenizer and in the template's variables.
    pub(super) fn fit_to(&mut self, vocabulary: &GgufVocabulary) {
        // llama.cpp sets these unasked, where training left them undefined.
        let unasked = [("enable_thinking", json!(true)), ("date_string", json!("1 Jan 2000"))];
        let to_hide: Vec<_> = unasked.into_iter().filter(|(name, value)| self.is_changed_by(name, value)).collect();
        for source in self.sources.values_mut() {
            if source.contains("tools") {
                source.insert_str(0, DEFINE_TOOLS);
            }
            for (name, _) in &to_hide {
                source.insert_str(0, &format!("{{%- set {name} = left_undefined %}}\n"));
            }
            for role in TOKEN_ROLES {
                let ours = self.model.tokenizer().special_token(role);
                let is_given = match role {
                    "bos_token" => ours.is_some() && ours == vocabulary.bos_token.as_deref(),
                    "eos_token" => ours == vocabulary.eos_token.as_deref(),
                    _ => ours.is_none(),
                };
                if !is_given && source.contains(role) {
                    source.insert_str(0, &set_line(role, &ours.unwrap_or_default().into()));
                }
            }
            if vocabulary.needs_leading_space {
                source.insert_str(0, ADD_SPACE);
            }
        }
    }

    /// Whether a prompt comes out otherwise with this variable than without it.
    fn is_changed_by(&self, name: &str, value: &Value) -> bool {
        let template = self.compile();
        let messages = &[json!({ "role": "user", "content": "Text" })];
        let now = SystemTime::now();
        let prompt = |arguments: &Map<String, Value>| {
            template.apply(Chat { messages, tools: None, arguments, add_generation_prompt: true, now }).ok()
        };
        prompt(&Map::new()) != prompt(&Map::from_iter([(name.to_owned(), value.clone())]))
    }

    pub(super) fn compile(&self) -> ChatTemplate {
        self.model.tokenizer().compile_template(Path::new(self.model.base_name()), self.sources.clone())
    }

    /// A prompt with as many kinds of turn as the template takes.
    pub(super) fn sample(&self) -> Result<String> {
        let template = self.compile();
        let turns = ["user", "assistant", "user"].map(|role| json!({ "role": role, "content": "Text" }));
        let sample = template.render(&turns, true).or_else(|_| template.render(&turns[..1], true));
        sample
            .map_err(|error| Error::refused(format!("{error}. Mend it, since the exported model is asked through it.")))
    }
}

fn usage_lines(usage: &Usage) -> String {
    let mut lines = String::new();
    for (name, value) in &usage.chat_template_args {
        // No template can read a variable with any other name.
        let is_identifier = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|first: char| !first.is_ascii_digit());
        // hasten's own values win over arguments of these names.
        if is_identifier && !["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) {
            lines += &set_line(name, value);
        }
    }
    for (text, statement) in [(&usage.system, ADD_SYSTEM), (&usage.prefix, ADD_PREFIX)] {
        if let Some(text) = text {
            lines += &statement.replace("TEXT", &string_literal(text));
        }
    }
    lines
}

fn set_line(name: &str, value: &Value) -> String {
    format!("{{%- set {name} = {} %}}\n", literal(value))
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::String(text) => string_literal(text),
        Value::Array(items) => format!("[{}]", items.iter().map(literal).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| format!("{}: {}", string_literal(key), literal(value));
            format!("{{ {} }}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
    }
}

/// llama.cpp has no `\u` escapes, so other characters stay as they are.
fn string_literal(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r");
    if escaped.contains("{%") {
        // Some programs search a template's source for tags before they parse it.
        format!("(\"{}\")", escaped.replace("{%", "{\" + \"%"))
    } else {
        format!("\"{escaped}\"")
    }
}
