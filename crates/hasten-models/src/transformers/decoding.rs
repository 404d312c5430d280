//! The prefill and the decode step of a model that keeps its own cache, in Python.

use std::cell::OnceCell;

use hasten::torch::python::{Argument, Object};
use hasten::{Pass, Result, Tensor, bug};
use serde_json::json;

use super::{Runner, python_module};
use crate::Model;

pub(crate) struct Decoding<'a> {
    runner: &'a Runner,
    /// `Decoding`, of `generation.py`, from the prefill on.
    python: OnceCell<Object>,
}

impl<'a> Decoding<'a> {
    pub(super) fn new(runner: &'a Runner) -> Self {
        Self { runner, python: OnceCell::new() }
    }

    /// The logits after each sequence. `sources` are what the encoder reads, and are empty if there is none.
    pub(crate) fn prefill(
        &self,
        model: &Model,
        pass: &Pass,
        sequences: &[&[u32]],
        sources: &[Vec<u32>],
    ) -> Result<Tensor> {
        let module = python_module("generation")?;
        let runner = Argument::Object(&self.runner.python);
        let cache_use = if let Some(known) = self.runner.cache_use.get() {
            known
        } else {
            let trial = || module.call_method("find_cache_use", std::slice::from_ref(&runner));
            let found = self.runner.answering(model, pass, 1, trial)?;
            self.runner.cache_use.get_or_init(|| found)
        };
        let arguments =
            [runner, Argument::Object(cache_use), Argument::Json(json!(sequences)), Argument::Json(json!(sources))];
        let python = module.call_method("Decoding", &arguments)?;
        let python = self.python.get_or_init(|| python);
        self.runner.answering(model, pass, sequences.len(), || python.call_method("prefill", &[])?.tensor())
    }

    /// The logits after each of `tokens`, which follows the sequence that was in its row.
    pub(crate) fn decode(&self, model: &Model, pass: &Pass, rows: &[usize], tokens: &[u32]) -> Result<Tensor> {
        let arguments = [json!(rows), json!(tokens)].map(Argument::Json);
        self.runner.answering(model, pass, rows.len(), || self.python()?.call_method("decode", &arguments)?.tensor())
    }

    /// Forgets all but each sequence's first token.
    pub(crate) fn crop_to_first_token(&self) -> Result<()> {
        self.python()?.call_method("crop_to_first_token", &[]).map(drop)
    }

    fn python(&self) -> Result<&Object> {
        let Some(python) = self.python.get() else { bug!("decoding needs a prefill first") };
        Ok(python)
    }
}
