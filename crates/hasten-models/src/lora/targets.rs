//! Which layers an adapter is on, by PEFT's rules: names, regular expressions, exclusions and layer numbers.
//!
//! A rule is applied once, and leaves a list of whole paths. That list is what is saved, because in PEFT a pattern also
//! meets modules that hasten does not have, such as activations and vision towers.

use std::collections::BTreeSet;

use fancy_regex::Regex;
use hasten::{Error, Result, refuse};
use serde_json::Value;

use super::experts::paths_in_files;
use super::{LayerShape, Lora};
use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};
use crate::json_config::JsonConfig;

/// A regular expression that must match all of a path, as with Python's `re.fullmatch`.
pub(crate) struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    pub(crate) fn new(text: &str) -> Result<Self> {
        // It is compiled alone first, so that an error's position is one in the user's text.
        match Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$"))) {
            Ok(regex) => Ok(Self { text: text.to_owned(), regex }),
            Err(error) => refuse!("`{text}` is not a regular expression: {error}"),
        }
    }

    pub(crate) fn matches(&self, path: &str) -> Result<bool> {
        let too_slow = |error| Error::refused(format!("`{}` cannot be matched: {error}. Simplify it.", self.text));
        self.regex.is_match(path).map_err(too_slow)
    }
}

/// Whether a target is a regular expression, and not the end of a path.
pub(crate) fn is_pattern(target: &str) -> bool {
    target.contains(['*', '+', '?', '|', '(', ')', '[', ']', '{', '}', '^', '$', '\\'])
}

pub(super) fn ends_with_segments(path: &str, target: &str) -> bool {
    path.strip_suffix(target).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

fn has_layer(spec: &ModelSpec, target: &str) -> bool {
    spec.projections.iter().any(|shape| ends_with_segments(&shape.path, target))
}

/// The last segments of the linear layers' paths.
fn layer_names(spec: &ModelSpec) -> Vec<String> {
    let names: BTreeSet<_> = spec.projections.iter().filter_map(|shape| shape.path.rsplit('.').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// One entry of an adapter's targets.
pub(super) enum Target<'a> {
    Name(&'a str),
    Pattern(Pattern),
}

impl<'a> Target<'a> {
    pub(super) fn new(text: &'a str) -> Result<Self> {
        Ok(if is_pattern(text) { Self::Pattern(Pattern::new(text)?) } else { Self::Name(text) })
    }

    fn matches(&self, path: &str) -> Result<bool> {
        match self {
            Self::Name(name) => Ok(ends_with_segments(path, name)),
            Self::Pattern(pattern) => pattern.matches(path),
        }
    }

    fn matches_nothing(&self, spec: &ModelSpec) -> Error {
        Error::refused(match self {
            Self::Name(name) => format!(
                "LoRA cannot adapt `{name}`. The layers that it can adapt are {}.",
                layer_names(spec).join(", ")
            ),
            Self::Pattern(Pattern { text, .. }) => {
                let example = spec.projections.first().map_or("", |shape| &shape.path);
                format!("`{text}` matches no layer that LoRA can adapt. It must match a whole path, such as {example}.")
            }
        })
    }

    /// The paths of those of `layers` that it matches.
    pub(super) fn paths_among<'b>(&self, layers: impl IntoIterator<Item = &'b ProjectionShape>) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for shape in layers {
            if self.matches(&shape.path)? {
                paths.push(shape.path.clone());
            }
        }
        Ok(paths)
    }
}

impl Lora {
    /// Whether `target` is a plain name that none of the model's layers has, in memory or in its files.
    pub(crate) fn is_absent(target: &str, spec: &ModelSpec) -> bool {
        let mut in_files = spec.projections.iter().flat_map(|shape| paths_in_files(shape, spec));
        !is_pattern(target) && !has_layer(spec, target) && !in_files.any(|path| ends_with_segments(&path, target))
    }

    /// Checks each target against the model. A pattern, and a name that experts have only in files, is replaced with
    /// the paths that it matches.
    pub(super) fn expand_targets(&mut self, spec: &ModelSpec) -> Result<()> {
        let adapts_everything = self.targets.is_empty();
        let mut expanded = Vec::new();
        let mut matched_in_files = BTreeSet::new();
        for text in &self.targets {
            let target = Target::new(text)?;
            let paths = target.paths_among(&spec.projections)?;
            let mut has_match = !paths.is_empty();
            for path in spec.projections.iter().flat_map(|shape| paths_in_files(shape, spec)) {
                if target.matches(&path)? {
                    has_match = true;
                    matched_in_files.insert(path);
                }
            }
            match target {
                _ if !has_match => return Err(target.matches_nothing(spec)),
                Target::Name(name) if !paths.is_empty() => expanded.push(name.to_owned()),
                _ => expanded.extend(paths),
            }
        }

        for shape in &spec.projections {
            let layers = paths_in_files(shape, spec);
            let (matched, others): (Vec<_>, Vec<_>) = layers.iter().partition(|path| matched_in_files.contains(*path));
            if let (Some(matched), Some(other)) = (matched.first(), others.first()) {
                refuse!(
                    "LoRA cannot adapt {matched} without {other}, since the two are one matrix. Name both, or neither."
                );
            }
            if !matched.is_empty() && !expanded.iter().any(|target| ends_with_segments(&shape.path, target)) {
                expanded.push(shape.path.clone());
            }
            if (adapts_everything || !matched.is_empty()) && !self.saves(&shape.path) {
                self.widen(&shape.path, layers.len());
            }
        }
        self.targets = expanded;
        Ok(())
    }
}

/// Sets a saved adapter's layers, and their ranks and alphas, from its PEFT config.
pub(super) fn read_layers(config: &JsonConfig, lora: &mut Lora, spec: &ModelSpec) -> Result<()> {
    let in_config = |error: Error| config.error(error);
    lora.targets = read_targets(config, spec)?;

    let exclusions = Exclusions::read(config)?;
    let mut kept = Vec::new();
    for shape in lora.adapted(spec) {
        let is_named_whole = lora.targets.contains(&shape.path);
        // PEFT holds only modules to these rules.
        if shape.kind != ProjectionKind::Linear || !exclusions.covers(&shape.path, is_named_whole).map_err(in_config)? {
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
    for shape in spec.projections.iter().filter(|shape| kept.contains(&shape.path)) {
        let path = if shape.kind == ProjectionKind::Linear { shape.path.clone() } else { shape.weight_name() };
        let rank = first_match(&ranks, &path).map_err(in_config)?;
        let alpha = first_match(&alphas, &path).map_err(in_config)?;
        if rank.is_some() || alpha.is_some() {
            let own = LayerShape { rank: rank.unwrap_or(lora.rank), alpha: alpha.unwrap_or(lora.alpha) };
            lora.layer_shapes.insert(shape.path.clone(), own);
        }
    }
    Ok(())
}

/// `target_modules` is for linear layers, and `target_parameters` for routers and experts.
fn read_targets(config: &JsonConfig, spec: &ModelSpec) -> Result<Vec<String>> {
    let (linear, bare): (Vec<_>, Vec<_>) =
        spec.projections.iter().partition(|shape| shape.kind == ProjectionKind::Linear);
    let parameter_names = config.strings("target_parameters")?.unwrap_or_default();
    let is_named =
        |shape: &&ProjectionShape| parameter_names.iter().any(|name| ends_with_segments(&shape.weight_name(), name));
    if linear.iter().any(is_named) {
        return Err(config.unsupported("target_parameters", "a mixture's experts and router"));
    }
    let mut targets: Vec<String> = bare.iter().copied().filter(is_named).map(|shape| shape.path.clone()).collect();

    let modules = match config.get("target_modules").and_then(Value::as_str) {
        Some("all-linear") if bare.is_empty() => return Ok(Vec::new()),
        Some("all-linear") => linear.iter().map(|shape| shape.path.clone()).collect(),
        Some(text) => {
            let target = Target::Pattern(Pattern::new(text).map_err(|error| config.error(error))?);
            let paths = target.paths_among(linear).map_err(|error| config.error(error))?;
            if paths.is_empty() && targets.is_empty() {
                return Err(config.error(target.matches_nothing(spec)));
            }
            paths
        }
        None if bare.is_empty() => read_names(config, spec)?,
        None => {
            let names = config.strings("target_modules")?.unwrap_or_default();
            let is_named = |shape: &&ProjectionShape| names.iter().any(|name| ends_with_segments(&shape.path, name));
            linear.into_iter().filter(is_named).map(|shape| shape.path.clone()).collect()
        }
    };
    targets.extend(modules);
    if targets.is_empty() {
        return Err(config.error("target_modules and target_parameters name no layer that LoRA can adapt"));
    }
    Ok(targets)
}

/// What PEFT's config should call the adapted layers: `target_modules`, and `target_parameters`.
pub(super) fn target_names(lora: &Lora, spec: &ModelSpec) -> (Vec<String>, Vec<String>) {
    if let Some(architecture) = &spec.transformers
        && lora.adapted(spec).any(|shape| architecture.has_ambiguous_name(&shape.path))
    {
        let (modules, parameters): (Vec<_>, Vec<_>) =
            lora.adapted(spec).partition(|shape| shape.kind == ProjectionKind::Linear);
        let whole_paths = |shapes: Vec<&ProjectionShape>| shapes.iter().map(|shape| shape.path.clone()).collect();
        return (whole_paths(modules), whole_paths(parameters));
    }
    if spec.projections.iter().all(|shape| shape.kind == ProjectionKind::Linear) {
        let names = if lora.targets.is_empty() { layer_names(spec) } else { lora.targets.clone() };
        return (names.iter().map(|name| in_text_model(name).to_owned()).collect(), Vec::new());
    }
    let mut modules = BTreeSet::new();
    let mut parameters = BTreeSet::new();
    for shape in lora.adapted(spec) {
        // In a mixture, PEFT takes a name of one segment, such as `up_proj`, to mean the experts too.
        let short = shape.path.rmatch_indices('.').nth(1).map_or(&shape.path[..], |(dot, _)| &shape.path[dot + 1..]);
        let is_exact =
            spec.projections.iter().all(|other| !ends_with_segments(&other.path, short) || lora.adapts(other));
        let name = if is_exact { short } else { in_text_model(&shape.path) };
        match shape.kind {
            ProjectionKind::Linear => modules.insert(name.to_owned()),
            ProjectionKind::Router => parameters.insert(format!("{name}.weight")),
            ProjectionKind::Experts { .. } => parameters.insert(name.to_owned()),
        };
    }
    (Vec::from_iter(modules), Vec::from_iter(parameters))
}

/// The part of a path that is the same whether transformers loads a text model alone or beside its tower.
pub(super) fn in_text_model(path: &str) -> &str {
    path.strip_prefix("model.language_model.").unwrap_or(path)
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
