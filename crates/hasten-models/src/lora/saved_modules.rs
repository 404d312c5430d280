//! PEFT's `modules_to_save`: modules that are trained whole beside an adapter, such as the head or the norms.

use std::collections::BTreeSet;

use hasten::{Result, refuse};

use super::Lora;
use super::targets::ends_with_segments;
use crate::architectures::ModelSpec;

/// The module that has a table as its weight.
pub(super) fn module_of(table: &str) -> &str {
    table.trim_end_matches(".weight")
}

/// Whether a parameter, or a layer, lies in a module whose path ends with `module`.
fn is_in_module(path: &str, module: &str) -> bool {
    format!(".{path}.").contains(&format!(".{module}."))
}

/// The parameters that a name may stand for. A classifier's own layers are always trained, and are not among them.
fn parameter_names(spec: &ModelSpec) -> impl Iterator<Item = &str> {
    let mut names: Vec<&str> = spec.parameter_shapes.keys().map(String::as_str).collect();
    names.retain(|name| !spec.classifier_layers.iter().any(|layer| name.starts_with(layer)));
    names.extend(&spec.embedding_names[1..]);
    names.extend(spec.lm_head_name());
    names.into_iter()
}

fn has_module(spec: &ModelSpec, module: &str) -> bool {
    parameter_names(spec).any(|name| name.rsplit_once('.').is_some_and(|(owner, _)| is_in_module(owner, module)))
}

impl Lora {
    /// Whether a parameter, or a layer, is in one of `modules_to_save`.
    pub(crate) fn saves(&self, path: &str) -> bool {
        self.modules_to_save.iter().any(|module| is_in_module(path, module))
    }

    /// Whether the adapter gives a tied model's head or table a copy of its own, as PEFT does by default.
    pub(crate) fn unties(&self, spec: &ModelSpec) -> bool {
        !self.ensure_weight_tying && spec.tables().any(|table| self.saves(table))
    }

    /// The tables in which only the rows of `trained_tokens` are trained.
    pub(crate) fn tables_with_trained_rows(&self, spec: &ModelSpec) -> Vec<&'static str> {
        spec.tables().filter(|table| !self.trained_tokens.is_empty() && !self.saves(table)).collect()
    }

    /// `modules_to_save` for PEFT. These are the names as given, unless PEFT would also find them in a vision tower, or
    /// one within another, which it cannot load. Then they are the outermost modules' whole paths.
    pub(super) fn modules_for_peft(&self, spec: &ModelSpec) -> BTreeSet<String> {
        let mut outermost = BTreeSet::new();
        let mut has_nested = false;
        for name in parameter_names(spec) {
            let owners = name.match_indices('.').map(|(end, _)| &name[..end]);
            let mut named = owners.filter(|path| self.modules_to_save.iter().any(|end| ends_with_segments(path, end)));
            outermost.extend(named.next().map(str::to_owned));
            has_nested |= named.next().is_some();
        }
        if has_nested || spec.layout.has_towers || spec.transformers.is_some() {
            outermost
        } else {
            self.modules_to_save.iter().cloned().collect()
        }
    }

    /// PEFT saves the names that it was given, whether or not the model has them.
    pub(super) fn remove_absent_modules(&mut self, spec: &ModelSpec) {
        self.modules_to_save.retain(|module| has_module(spec, module));
    }

    pub(super) fn check_modules(&self, spec: &ModelSpec) -> Result<()> {
        let Some(module) = self.modules_to_save.iter().find(|module| !has_module(spec, module)) else { return Ok(()) };
        let names: BTreeSet<_> = parameter_names(spec).filter_map(|name| name.rsplit('.').nth(1)).collect();
        refuse!(
            "the model has no module `{module}` to train beside the adapter. Those with weights are {}.",
            Vec::from_iter(names).join(", ")
        )
    }

    /// Adds a table's module to `modules_to_save`.
    pub(crate) fn save_table(&mut self, table: &str) {
        if !self.saves(table) {
            self.modules_to_save.push(module_of(table).to_owned());
        }
    }

    /// Naming one use of a shared table stands for all of them, since hasten has one parameter for it.
    pub(super) fn add_tied_modules(&mut self, spec: &ModelSpec) {
        let mut tied = spec.embedding_names.to_vec();
        if self.ensure_weight_tying {
            tied.extend(spec.tied_head_name());
        }
        if tied.iter().any(|table| self.saves(table)) {
            for table in tied {
                self.save_table(table);
            }
        }
    }

    /// Whether this trains all the modules that `saved` does. It may add others, but no table whose rows `saved` trains.
    pub(super) fn keeps_modules_of(&self, saved: &Self, spec: &ModelSpec) -> bool {
        parameter_names(spec).all(|name| self.saves(name) || !saved.saves(name))
            && !saved.tables_with_trained_rows(spec).iter().any(|table| self.saves(table))
    }
}
