//! The flags that say which revision of a model is opened and who runs it, which every command that opens one has.

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args, ValueEnum};
use hasten::{Result, refuse};
use hasten_hub::is_local_path;
use hasten_models::{ModelImpl, OpenOptions};

#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ImplementationFlags {
    #[command(flatten)]
    pub(crate) revision: RevisionFlag,
    /// Who runs the model. auto takes hasten's own implementation where there is one
    #[arg(long, value_name = "IMPL", default_value = "auto")]
    model_impl: Choice,
    /// Let transformers run the Python code in the model's repository
    #[arg(long, action = ArgAction::Set)]
    trust_remote_code: bool,
}

#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct RevisionFlag {
    /// The model's branch, tag or commit on the Hub, or refs/pr/N [default: main]
    #[arg(long, value_name = "REV", value_parser = NonEmptyStringValueParser::new())]
    revision: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Choice {
    Auto,
    Native,
    Transformers,
}

impl RevisionFlag {
    /// Gives the revision to something other than the model.
    pub(crate) fn take(&mut self) -> Option<String> {
        self.revision.take()
    }

    /// Refuses a `--revision` that `model` cannot take.
    pub(crate) fn check(&self, model: &str) -> Result<()> {
        let Some(revision) = &self.revision else { return Ok(()) };
        if is_local_path(model) {
            refuse!(
                "--revision is for a model on the Hub, and {model} is a folder. Leave it out, or for a dataset pass --data-revision."
            );
        }
        if model.split_once('@').is_some_and(|(_, named)| named != revision) {
            refuse!("{model} names a revision, and --revision names another. Give only one.");
        }
        Ok(())
    }

    /// The name that opens `model` at `--revision`. A folder's stays as it is.
    pub(crate) fn name_of(&self, model: &str) -> String {
        match &self.revision {
            Some(revision) if !is_local_path(model) && !model.contains('@') => format!("{model}@{revision}"),
            _ => model.to_owned(),
        }
    }
}

impl ImplementationFlags {
    pub(crate) fn open_options(&self) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.trust_remote_code = self.trust_remote_code;
        options.model_impl = match self.model_impl {
            Choice::Auto => None,
            Choice::Native => Some(ModelImpl::Native),
            Choice::Transformers => Some(ModelImpl::Transformers),
        };
        options
    }
}
