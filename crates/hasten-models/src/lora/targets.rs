//! Which layers an adapter is on, by PEFT's rules: names, regular expressions, exclusions and layer numbers.
//!
//! A rule is applied once, and leaves a list of whole paths. That list is what is saved, because in PEFT a pattern also
//! meets modules that hasten does not have, such as activations and vision towers.

use std::collections::BTreeSet;

use fancy_regex::Regex;
use hasten::{Error, Result, refuse};
use serde_json::Value;

use super::{LayerShape, Lora};
use crate::architectures::ModelSpec;
use crate::json_config::JsonConfig;

/// A regular expression that must match all of a path, as with Python's `re.fullmatch`.
struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    fn new(text: &str) -> Result<Self> {
        // It is compiled alone first, so that an error's position is one in the user's text.
        match Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$"))) {
            Ok(regex) => Ok(Self { text: text.to_owned(), regex }),
            Err(error) => refuse!("`{text}` is not a regular expression: {error}"),
        }
    }

    fn matches(&self, path: &str) -> Result<bool> {
        let too_slow = |error| Error::refused(format!("`{}` cannot be matched: {error}. Simplify it.", self.text));
        self.regex.is_match(path).map_err(too_slow)
    }
}

/// Whether a target is a regular expression, and not the end of a path.
fn is_pattern(target: &str) -> bool {
    target.contains(['*', '+', '?', '|', '(', ')', '[', ']', '{', '}', '^', '$', '\\'])
}

pub(super) fn ends_with_segments(path: &str, target: &str) -> bool {
    path.strip_suffix(target).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

fn has_layer(spec: &ModelSpec, target: &str) -> bool {
    spec.projections.iter().any(|shape| ends_with_segments(&shape.path, target))
}

/// The last segments of the linear layers' paths.
pub(super) fn layer_names(spec: &ModelSpec) -> Vec<String> {
    let names: BTreeSet<_> = spec.projections.iter().filter_map(|shape| shape.path.rsplit('.').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// The paths of the linear layers that a pattern matches. There must be one.
fn layers_matching(pattern: &str, spec: &ModelSpec) -> Result<Vec<String>> {
    let regex = Pattern::new(pattern)?;
    let mut paths = Vec::new();
    for shape in &spec.projections {
        if regex.matches(&shape.path)? {
            paths.push(shape.path.clone());
        }
    }
    if paths.is_empty() {
        let example = spec.projections.first().map_or("", |shape| &shape.path);
        refuse!("`{pattern}` matches no layer that LoRA can adapt. It must match a whole path, such as {example}.");
    }
    Ok(paths)
}

/// Checks each name against the model, and replaces each pattern with the paths that it matches.
pub(super) fn expand_patterns(targets: &[String], spec: &ModelSpec) -> Result<Vec<String>> {
    let mut expanded = Vec::new();
    for target in targets {
        if is_pattern(target) {
            expanded.extend(layers_matching(target, spec)?);
        } else if has_layer(spec, target) {
            expanded.push(target.clone());
        } else {
            refuse!("LoRA cannot adapt `{target}`. The layers that it can adapt are {}.", layer_names(spec).join(", "));
        }
    }
    Ok(expanded)
}

/// Sets a saved adapter's layers, and their ranks and alphas, from its PEFT config.
pub(super) fn read_layers(config: &JsonConfig, lora: &mut Lora, spec: &ModelSpec) -> Result<()> {
    let in_config = |error: Error| config.error(error);
    lora.targets = match config.get("target_modules").and_then(Value::as_str) {
        Some("all-linear") => Vec::new(),
        Some(pattern) => layers_matching(pattern, spec).map_err(in_config)?,
        None => read_names(config, spec)?,
    };

    let exclusions = Exclusions::read(config)?;
    let mut kept = Vec::new();
    for shape in lora.adapted(spec) {
        let is_named_whole = lora.targets.contains(&shape.path);
        if !exclusions.covers(&shape.path, is_named_whole).map_err(in_config)? {
            kept.push(shape.path.clone());
        }
    }
    if kept.len() < lora.adapted(spec).count() {
        if kept.is_empty() {
            return Err(config.error("exclude_modules and layers_to_transform leave no layer to adapt"));
        }
        lora.targets.clone_from(&kept);
    }

    let ranks = read_patterns(config, "rank_pattern", JsonConfig::size)?;
    let alphas = read_patterns(config, "alpha_pattern", JsonConfig::positive)?;
    for path in kept {
        let rank = first_match(&ranks, &path).map_err(in_config)?;
        let alpha = first_match(&alphas, &path).map_err(in_config)?;
        if rank.is_some() || alpha.is_some() {
            let shape = LayerShape { rank: rank.unwrap_or(lora.rank), alpha: alpha.unwrap_or(lora.alpha) };
            lora.layer_shapes.insert(path, shape);
        }
    }
    Ok(())
}

/// PEFT saves the names that it was given, and needs only one of them to be in the model.
fn read_names(config: &JsonConfig, spec: &ModelSpec) -> Result<Vec<String>> {
    let mut names = config.required("target_modules", JsonConfig::strings)?;
    if names.iter().any(|name| has_layer(spec, name)) {
        names.retain(|name| has_layer(spec, name));
    }
    Ok(names)
}

/// PEFT's `exclude_modules`, `layers_to_transform` and `layers_pattern`.
struct Exclusions {
    names: Vec<String>,
    pattern: Option<Pattern>,
    /// Empty means all.
    layers_to_transform: Vec<usize>,
    /// What comes before a layer's number in its path. Empty means anything.
    layers_patterns: Vec<Pattern>,
}

impl Exclusions {
    fn read(config: &JsonConfig) -> Result<Self> {
        let compile = |text: &str| Pattern::new(text).map_err(|error| config.error(error));
        let (names, pattern) = match config.get("exclude_modules") {
            Some(Value::String(text)) => (Vec::new(), Some(compile(text)?)),
            _ => (config.strings("exclude_modules")?.unwrap_or_default(), None),
        };
        let layers_to_transform = match config.get("layers_to_transform").and_then(Value::as_u64) {
            Some(index) => vec![index as usize],
            None => config.parse("layers_to_transform")?.unwrap_or_default(),
        };
        let stacks = match config.get("layers_pattern") {
            Some(Value::String(text)) => vec![text.clone()],
            _ => config.strings("layers_pattern")?.unwrap_or_default(),
        };
        let mut layers_patterns = Vec::new();
        for stack in stacks.iter().filter(|stack| !stack.is_empty()) {
            layers_patterns.push(compile(&at_end_of_path(stack))?);
        }
        Ok(Self { names, pattern, layers_to_transform, layers_patterns })
    }

    /// PEFT does not hold a target that is a whole path to `layers_to_transform`.
    fn covers(&self, path: &str, is_named_whole: bool) -> Result<bool> {
        if self.names.iter().any(|name| ends_with_segments(path, name)) {
            return Ok(true);
        }
        if let Some(pattern) = &self.pattern
            && pattern.matches(path)?
        {
            return Ok(true);
        }
        if self.layers_to_transform.is_empty() || is_named_whole {
            return Ok(false);
        }
        Ok(!self.layer_index(path)?.is_some_and(|index| self.layers_to_transform.contains(&index)))
    }

    fn layer_index(&self, path: &str) -> Result<Option<usize>> {
        let segments: Vec<&str> = path.split('.').collect();
        for (position, segment) in segments.iter().enumerate() {
            let Ok(index) = segment.parse() else { continue };
            if self.layers_patterns.is_empty() {
                return Ok(Some(index));
            }
            for pattern in &self.layers_patterns {
                if pattern.matches(&segments[..position].join("."))? {
                    return Ok(Some(index));
                }
            }
        }
        Ok(None)
    }
}

fn at_end_of_path(pattern: &str) -> String {
    format!(r"(.*\.)?({pattern})")
}

/// An object whose keys are patterns for the end of a path.
fn read_patterns<T>(
    config: &JsonConfig,
    key: &str,
    read: impl Fn(&JsonConfig, &str) -> Result<Option<T>>,
) -> Result<Vec<(Pattern, T)>> {
    let Some(object) = config.object(key)? else { return Ok(Vec::new()) };
    let mut entries = Vec::new();
    for text in object.map.keys() {
        let pattern = Pattern::new(&at_end_of_path(text)).map_err(|error| object.error(error))?;
        entries.push((pattern, object.required(text, &read)?));
    }
    Ok(entries)
}

fn first_match<T: Copy>(entries: &[(Pattern, T)], path: &str) -> Result<Option<T>> {
    for (pattern, value) in entries {
        if pattern.matches(path)? {
            return Ok(Some(*value));
        }
    }
    Ok(None)
}
