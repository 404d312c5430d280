//! Choosing who runs a model: one of hasten's own architectures, or transformers.

use std::fmt;
use std::rc::Rc;

use hasten::{Error, Problem, Remedy, Result};
use hasten_hub::ModelFiles;
use serde::{Deserialize, Serialize};

use crate::architectures::{self, Architecture};
use crate::json_config::JsonConfig;
use crate::transformers::TransformersArchitecture;

/// Who runs a model's forward pass.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ModelImpl {
    /// hasten's own architecture, on packed tokens.
    Native,
    /// transformers' class, in a Python interpreter within this process.
    Transformers,
}

/// How to open a model. By default it is native if it can be, and no code of its own may run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// `None` takes hasten's own architecture, unless that lacks the model's type or one of its options.
    pub model_impl: Option<ModelImpl>,
    /// Whether transformers may run the Python code that a model's `auto_map` names.
    pub trust_remote_code: bool,
}

impl OpenOptions {
    /// Only hasten's own architectures, which need neither Python nor PyTorch to be opened.
    pub const NATIVE: Self = Self { model_impl: Some(ModelImpl::Native), trust_remote_code: false };
}

/// Who runs a model. It displays as that, with the reason.
#[derive(Clone, Debug)]
pub struct Implementation {
    model_impl: ModelImpl,
    description: String,
}

impl Implementation {
    /// Who runs the model.
    pub fn model_impl(&self) -> ModelImpl {
        self.model_impl
    }
}

impl fmt::Display for Implementation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.description)
    }
}

pub(crate) fn choose(
    files: &ModelFiles,
    config: &JsonConfig,
    options: OpenOptions,
) -> Result<(Rc<dyn Architecture>, Implementation)> {
    let runs_own_code = options.trust_remote_code && TransformersArchitecture::has_own_code(config)?;
    let reason = match options.model_impl {
        Some(ModelImpl::Native) => return native(config, "as asked"),
        Some(ModelImpl::Transformers) => "as asked".to_owned(),
        None if runs_own_code => "the model has code of its own, which is trusted".to_owned(),
        None => match native(config, "hasten implements this model") {
            Err(Error::Refused(Problem { cause, remedy: Some(Remedy::UseTransformers), .. })) => first_sentence(&cause),
            outcome => return outcome,
        },
    };
    let opened = TransformersArchitecture::open(files, config, runs_own_code).map_err(|error| match error {
        // Python's exceptions here come from the config.
        Error::Torch { message, .. } => Error::refused(format!("building {} fails with {message}", files.name())),
        other => other,
    });
    let architecture = match opened {
        Ok(architecture) => architecture,
        Err(Error::Refused(problem)) if options.model_impl.is_none() && !runs_own_code => {
            return Err(Error::Refused(problem.context(format_args!("{reason}. Nor can transformers run it"))));
        }
        Err(error) => return Err(error),
    };
    let description = format!("{architecture} ({reason})");
    Ok((Rc::new(architecture), Implementation { model_impl: ModelImpl::Transformers, description }))
}

fn native(config: &JsonConfig, reason: &str) -> Result<(Rc<dyn Architecture>, Implementation)> {
    let implementation = Implementation { model_impl: ModelImpl::Native, description: format!("native ({reason})") };
    Ok((architectures::from_config(config)?, implementation))
}

/// What [`JsonConfig::unsupported`] says, without its list of what hasten supports.
fn first_sentence(cause: &str) -> String {
    cause.rsplit_once(". It supports ").map_or(cause, |(first, _)| first).to_owned()
}
