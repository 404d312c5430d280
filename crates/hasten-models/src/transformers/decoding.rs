//! The prefill and the decode step of a model that keeps its own cache, in Python.

use hasten::torch::python::{Argument, Object};
use hasten::{Error, Pass, Result, Tensor, bug};
use serde::Serialize;
use serde_json::json;

use super::{Runner, python_module};
use crate::Model;

/// When a model's own cache gives the right logits. Without it, each step reads the whole sequences again.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum CacheUse {
    Never,
    /// For prompts of one length, until they are reordered.
    Unpadded,
    Always,
}

pub(crate) struct Decoding<'a> {
    runner: &'a Runner,
    /// `Decoding`, of `generation.py`, from the latest prefill on.
    python: Option<Object>,
}

impl<'a> Decoding<'a> {
    pub(super) fn new(runner: &'a Runner) -> Self {
        Self { runner, python: None }
    }

    /// The logits after each sequence. `sources` are what the encoder reads, and are empty if there is none.
    pub(crate) fn prefill(
        &mut self,
        model: &Model,
        pass: &Pass,
        sequences: &[&[u32]],
        sources: &[Vec<u32>],
    ) -> Result<Tensor> {
        let cache_use = match self.runner.cache_use.get() {
            Some(known) => known,
            None => self.find_cache_use(model, pass)?,
        };
        self.runner.cache_use.set(Some(cache_use));
        let arguments = [
            Argument::Object(&self.runner.python),
            Argument::Json(json!(cache_use)),
            Argument::Json(json!(sequences)),
            Argument::Json(json!(sources)),
        ];
        let python = python_module("generation")?.call_method("Decoding", &arguments)?;
        let python = self.python.insert(python);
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

    fn find_cache_use(&self, model: &Model, pass: &Pass) -> Result<CacheUse> {
        if self.gives_same_logits(model, pass, CacheUse::Always)? {
            return Ok(CacheUse::Always);
        }
        // A rank that dropped its cache would run the encoder again, and the others would not.
        if !model.spec.is_encoder_decoder && self.gives_same_logits(model, pass, CacheUse::Unpadded)? {
            return Ok(CacheUse::Unpadded);
        }
        Ok(CacheUse::Never)
    }

    fn gives_same_logits(&self, model: &Model, pass: &Pass, cache_use: CacheUse) -> Result<bool> {
        let arguments = [Argument::Object(&self.runner.python), Argument::Json(json!(cache_use))];
        let trial = || python_module("generation")?.call_method("gives_same_logits", &arguments)?.parse();
        match self.runner.answering(model, pass, 1, trial) {
            Err(Error::Torch { .. }) => Ok(false),
            outcome => outcome,
        }
    }

    fn python(&self) -> Result<&Object> {
        let Some(python) = &self.python else { bug!("decoding needs a prefill first") };
        Ok(python)
    }
}
