//! `finetune --push-to-hub`: a check before the first step, and the push after the last.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{ArgAction, Args};
use hasten::torch::note;
use hasten::{Error, Result, refuse};
use hasten_hub::is_local_path;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::files::Payload;
use super::{open_destination, push, repo_name};
use crate::describe_with_flags;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct PushFlags {
    /// Push the trained model to this repository on the Hub, which is created as private
    #[arg(long, value_name = "OWNER/NAME", value_parser = repo_name)]
    push_to_hub: Option<String>,
    /// With --push-to-hub, create a public repository, or push to one that is public
    #[arg(long, action = ArgAction::Set)]
    public: bool,
}

impl PushFlags {
    pub(crate) fn check(&self) -> Result<()> {
        if self.public && self.push_to_hub.is_none() {
            refuse!("--public needs --push-to-hub.");
        }
        Ok(())
    }

    /// Creates the repository, since nothing else shows for certain that the token may. `base_model` is an adapter's.
    pub(crate) fn check_access(&self, base_model: Option<&str>) -> Result<()> {
        if let Some(repo) = &self.push_to_hub {
            let payload = match base_model {
                Some(name) => Payload::Adapter { base: Some(name).filter(|name| !is_local_path(name)) },
                None => Payload::Model,
            };
            let destination = open_destination(repo, self.public, payload)?;
            note(format_args!("Hub: the trained model will be pushed to {}", destination.url()));
        }
        Ok(())
    }

    /// Gives the repository's address, if a push is asked for.
    pub(crate) fn push(&self, folder: &Path, catches_signals: bool) -> Result<Option<String>> {
        let Some(repo) = &self.push_to_hub else { return Ok(None) };
        let path = folder.to_string_lossy();
        let path = shlex::try_quote(&path).unwrap_or_else(|_| path.clone());
        let public = if self.public { " --public" } else { "" };
        let command = format!("hasten push --model {path} --repo {repo}{public}");
        note(format_args!("The model is saved. If the push is cut, finish it with: {command}"));
        if catches_signals {
            // Training put these off until a checkpoint was saved. Nothing is left to save.
            for signal in [SIGINT, SIGTERM] {
                signal_hook::flag::register_conditional_default(signal, Arc::new(AtomicBool::new(true)))?;
            }
        }
        match push(folder, repo, self.public, None) {
            Ok(pushed) => Ok(Some(pushed.url)),
            Err(error) => {
                let cause = describe_with_flags(&error);
                let saved = folder.display();
                let message =
                    format!("the model is saved in {saved}, and pushing it failed: {cause}\nTo try again: {command}");
                Err(Error::Other(message.into()))
            }
        }
    }
}
