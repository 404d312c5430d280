//! Chat templates, rendered as transformers renders them.

use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};

use crate::tojson::tojson;
use crate::tokenizer::SpecialTokens;
use crate::{Error, Result};

const NAME: &str = "template";
/// Instructions for one conversation. Real templates spend about a hundred on a message.
const FUEL: u64 = 10_000_000;

/// Turns a conversation into the text that a model was trained on.
pub struct ChatTemplate {
    path: PathBuf,
    /// A broken template must not stop a job that never renders it, so its problem waits here.
    compiled: std::result::Result<Environment<'static>, String>,
}

impl ChatTemplate {
    pub(crate) fn new(path: &Path, source: std::result::Result<&str, &str>, special: SpecialTokens) -> Self {
        let compiled =
            source.map_err(str::to_owned).and_then(|source| compile(source, special).map_err(|e| e.to_string()));
        Self { path: path.to_owned(), compiled }
    }

    /// The text of `messages`, ending with the start of the assistant's turn if `add_generation_prompt` is set.
    ///
    /// The text holds its own special tokens, so encode it without adding any.
    pub fn render(&self, messages: &[serde_json::Value], add_generation_prompt: bool) -> Result<String> {
        self.render_with_tools(messages, None, add_generation_prompt)
    }

    /// As [`Self::render`], with the JSON schemas of the tools that the assistant may call.
    pub fn render_with_tools(
        &self,
        messages: &[serde_json::Value],
        tools: Option<&serde_json::Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let failed = |how: String| Error::Malformed(format!("the chat template in {} {how}", self.path.display()));
        let environment = self.compiled.as_ref().map_err(|problem| failed(format!("cannot be used: {problem}")))?;
        let context = Value::from_pairs([
            ("messages", Value::from(Serde(messages))),
            ("tools", Value::from(Serde(tools))),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ]);
        environment
            .get_template(NAME)
            .and_then(|template| template.render(context))
            .map_err(|problem| failed(format!("failed on these messages: {problem}")))
    }
}

fn compile(source: &str, special: SpecialTokens) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // In Python, None is not iterable, and strings and mappings are sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_global("documents", ());
    for (role, text) in special {
        environment.add_global(role, text);
    }
    // Jinja reads every kind of line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, replace_generation_tags(&source))?;
    Ok(environment)
}

/// Rewrites transformers' own `generation` block as `with`, which also renders its body in a new scope.
fn replace_generation_tags(source: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let pieces = source.split("{%").map(|piece| match piece.split_once("%}") {
        Some((tag, _)) if matches!(tag.trim_matches(is_padding), "generation" | "endgeneration") => {
            piece.replacen("generation", "with", 1)
        }
        _ => piece.to_owned(),
    });
    pieces.collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: &Value) -> std::result::Result<(), minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string()))
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|problem| minijinja::Error::new(ErrorKind::InvalidOperation, problem.to_string()))
}
