//! The flags that say who runs a model, which every command that opens one has.

use clap::{ArgAction, Args, ValueEnum};
use hasten_models::{ModelImpl, OpenOptions};

#[derive(Clone, Copy, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ImplementationFlags {
    /// Who runs the model. auto takes hasten's own implementation where there is one
    #[arg(long, value_name = "IMPL", default_value = "auto")]
    model_impl: Choice,
    /// Let transformers run the Python code in the model's repository
    #[arg(long, action = ArgAction::Set)]
    trust_remote_code: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Choice {
    Auto,
    Native,
    Transformers,
}

impl ImplementationFlags {
    pub(crate) fn open_options(self) -> OpenOptions {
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
