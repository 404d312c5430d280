//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};
use serde_json::{Map, Value as Json};

use crate::tojson::tojson;
use crate::tokenizer::SpecialTokens;
use crate::{Error, Result};

pub(crate) const DEFAULT: &str = "default";
pub(crate) const TOOL_USE: &str = "tool_use";
/// The variable through which filters and functions reach the [`Renderer`].
const RENDERER: &str = "__renderer";
/// Instructions for one conversation. Real templates spend about a hundred on a message.
const FUEL: u64 = 10_000_000;

/// The Jinja source of each of a model's templates, by name. Most models have only `default`.
pub type TemplateSources = BTreeMap<String, String>;

/// Turns a conversation into the text that a model was trained on.
pub struct ChatTemplate {
    path: PathBuf,
    sources: TemplateSources,
    /// A broken template must not stop a job that never renders it, so its problem waits here.
    compiled: std::result::Result<Environment<'static>, String>,
}

/// What transformers' `apply_chat_template` takes.
#[derive(Clone, Copy, Debug)]
pub struct Chat<'a> {
    /// Each with its `role`.
    pub messages: &'a [Json],
    /// The JSON schemas of the tools that the assistant may call.
    pub tools: Option<&'a Json>,
    /// Further variables, such as `enable_thinking`.
    pub arguments: &'a Map<String, Json>,
    /// Whether the text ends with the start of the assistant's turn.
    pub add_generation_prompt: bool,
    /// What `strftime_now` formats.
    pub now: SystemTime,
}

/// A conversation's text. It holds its own special tokens, so encode it without adding any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rendering {
    /// All of it.
    pub text: String,
    /// The bytes that the template's `{% generation %}` blocks wrote.
    pub generated: Vec<Range<usize>>,
}

impl ChatTemplate {
    pub(crate) fn new(
        path: &Path,
        sources: std::result::Result<TemplateSources, &str>,
        special: &SpecialTokens,
    ) -> Self {
        let compiled = match &sources {
            Ok(sources) if sources.contains_key(DEFAULT) => compile(sources, special).map_err(|it| it.to_string()),
            Ok(_) => Err(format!("none of the templates is named {DEFAULT:?}")),
            Err(problem) => Err((*problem).to_owned()),
        };
        Self { path: path.to_owned(), sources: sources.unwrap_or_default(), compiled }
    }

    /// What it was compiled from.
    pub fn sources(&self) -> &TemplateSources {
        &self.sources
    }

    /// All that it can learn of this time, such as the date. `None` if its source does not spell out the formats.
    pub fn clock_readings(&self, now: SystemTime) -> Option<Vec<String>> {
        let now = jiff::Zoned::try_from(now).ok()?;
        let mut readings = Vec::new();
        for after in self.sources.values().flat_map(|source| source.split("strftime_now").skip(1)) {
            if after.starts_with(" is ") {
                continue;
            }
            let (arguments, _) = after.strip_prefix('(')?.split_once(')')?;
            let format = arguments.strip_prefix(['\'', '"'])?.strip_suffix(['\'', '"'])?;
            if format.contains(['\'', '"', '\\']) {
                return None;
            }
            readings.push(jiff::fmt::strtime::format(format, &now).ok()?);
        }
        Some(readings)
    }

    /// The text of `messages`, ending with the start of the assistant's turn if `add_generation_prompt` is set.
    pub fn render(&self, messages: &[Json], add_generation_prompt: bool) -> Result<String> {
        let arguments = &Map::new();
        let chat = Chat { messages, tools: None, arguments, add_generation_prompt, now: SystemTime::now() };
        Ok(self.apply(chat)?.text)
    }

    /// As [`Self::render`], with all that a template can be given.
    pub fn apply(&self, chat: Chat) -> Result<Rendering> {
        let failed = |how: String| Error::Malformed(format!("the chat template in {} {how}", self.path.display()));
        let environment = self.compiled.as_ref().map_err(|problem| failed(format!("cannot be used: {problem}")))?;
        let name = if chat.tools.is_some() && self.sources.contains_key(TOOL_USE) { TOOL_USE } else { DEFAULT };

        let renderer = Arc::new(Renderer { now: chat.now, rendering: Mutex::default() });
        let arguments = chat.arguments.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let context = Value::from_pairs(arguments.chain([
            ("messages", Value::from(Serde(chat.messages))),
            ("tools", Value::from(Serde(chat.tools))),
            ("add_generation_prompt", Value::from(chat.add_generation_prompt)),
            (RENDERER, Value::from_dyn_object(Arc::clone(&renderer))),
        ]));
        match environment.get_template(name).and_then(|template| template.render_captured_to(context, &*renderer)) {
            Ok(_) => Ok(std::mem::take(&mut renderer.rendering())),
            Err(problem) if problem.kind() == ErrorKind::OutOfFuel => Err(Error::EndlessTemplate(format!(
                "the chat template in {} does not end: it was stopped after {FUEL} instructions",
                self.path.display()
            ))),
            Err(problem) => Err(failed(format!("failed on these messages: {problem}"))),
        }
    }
}

/// One rendering in progress.
#[derive(Debug)]
struct Renderer {
    now: SystemTime,
    rendering: Mutex<Rendering>,
}

impl Object for Renderer {}

impl Renderer {
    fn of(state: &State) -> std::result::Result<Arc<Self>, minijinja::Error> {
        let renderer = state.lookup(RENDERER).and_then(|value| value.downcast_object());
        renderer.ok_or_else(|| invalid(format_args!("{RENDERER} is reserved")))
    }

    fn rendering(&self) -> MutexGuard<'_, Rendering> {
        self.rendering.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl io::Write for &Renderer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.rendering().text.push_str(str::from_utf8(bytes).map_err(io::Error::other)?);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn compile(
    sources: &TemplateSources,
    special: &SpecialTokens,
) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_filter("generation", generation);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // In Python, None is not iterable, and strings and mappings are sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_global("documents", ());
    for (role, text) in special {
        environment.add_global(role.clone(), text.clone());
    }
    for name in [DEFAULT, TOOL_USE] {
        if let Some(source) = sources.get(name) {
            // Jinja reads every kind of line ending as a newline.
            let source = source.replace("\r\n", "\n").replace('\r', "\n");
            environment.add_template_owned(name, replace_generation_tags(&source))?;
        }
    }
    Ok(environment)
}

/// Rewrites transformers' own `generation` block as a filter, inside a `with` because its body has its own scope.
fn replace_generation_tags(source: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let pieces =
        source.split("{%").map(|piece| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding)) {
            Some(tag @ "generation") => piece.replacen(tag, "with %}{% filter generation", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endfilter %}{% endwith", 1),
            _ => piece.to_owned(),
        });
    pieces.collect::<Vec<_>>().join("{%")
}

/// Notes where `body` is about to be written.
fn generation(state: &State, body: String) -> std::result::Result<String, minijinja::Error> {
    let renderer = Renderer::of(state)?;
    let mut rendering = renderer.rendering();
    let start = rendering.text.len();
    rendering.generated.push(start..start + body.len());
    Ok(body)
}

fn raise_exception(message: &Value) -> std::result::Result<(), minijinja::Error> {
    Err(invalid(message))
}

fn strftime_now(state: &State, format: &str) -> std::result::Result<String, minijinja::Error> {
    let now = jiff::Zoned::try_from(Renderer::of(state)?.now).map_err(invalid)?;
    jiff::fmt::strtime::format(format, &now).map_err(invalid)
}

fn invalid(problem: impl std::fmt::Display) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, problem.to_string())
}
