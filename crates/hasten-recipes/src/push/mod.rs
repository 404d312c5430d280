//! `hasten push`: a saved model or adapter to the Hub. `finetune --push-to-hub` ends with the same.

mod files;
mod flags;

use std::path::{Path, PathBuf};

use clap::Args;
use hasten::torch::note;
use hasten::{Result, refuse};
use hasten_data::counted;
use hasten_hub::{Commit, Destination, Hub, Visibility};
use hasten_models::hub_error;
use serde_json::json;

use self::files::{CONFIG, ModelFolder, Payload, is_part_of_model};
pub(crate) use self::flags::PushFlags;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Push {
    /// The folder of a model or an adapter
    #[arg(long, value_name = "FOLDER")]
    model: PathBuf,
    /// The repository, which is created if need be. A name without an owner is the token's user's
    #[arg(long, value_name = "OWNER/NAME", value_parser = repo_name)]
    repo: String,
    /// Create a public repository, or push to one that is public [default: private]
    #[arg(long)]
    public: bool,
    /// For an adapter that was trained on a folder, the Hub id of the same model
    #[arg(long, value_name = "OWNER/NAME", value_parser = repo_name)]
    base_model: Option<String>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

struct Pushed {
    repo: String,
    url: String,
    commit: String,
    is_private: bool,
    files: Vec<String>,
}

impl Push {
    /// Gives what to print.
    pub fn run(&self) -> Result<String> {
        let Pushed { repo, url, commit, is_private, files } =
            push(&self.model, &self.repo, self.public, self.base_model.as_deref())?;
        if self.json {
            let result = json!({ "repo": repo, "url": url, "commit": commit, "private": is_private, "files": files });
            return Ok(result.to_string());
        }
        let visibility = if is_private { "private" } else { "public" };
        Ok(format!("Pushed {} to {url} ({visibility}), as commit {commit}", counted(files.len(), "file")))
    }
}

fn repo_name(text: &str) -> Result<String, String> {
    // Other tools' `push_to_hub` is a switch.
    if ["true", "false"].contains(&text.to_ascii_lowercase().as_str()) {
        return Err("give the repository's name, as OWNER/NAME".to_owned());
    }
    Destination::check_name(text).map_err(|error| error.to_string())?;
    Ok(text.to_owned())
}

fn push(folder: &Path, repo: &str, is_public: bool, base_model: Option<&str>) -> Result<Pushed> {
    let model = ModelFolder::read(folder, base_model)?;
    let destination = open_destination(repo, is_public, model.payload())?;
    let is_private = destination.visibility() == Visibility::Private;
    if is_public && is_private {
        note(format_args!(
            "Notice: {} is private, and stays so. Its settings on the Hub change that.",
            destination.id()
        ));
    }
    let files: Vec<_> = model.files.keys().cloned().collect();
    note(format_args!("Pushing to {}: {}", destination.id(), files.join(", ")));
    let commit = Commit { summary: "Upload the model with hasten", files: &model.files, is_stale: is_part_of_model };
    let commit = destination.push(&commit).map_err(hub_error)?;
    Ok(Pushed { repo: destination.id().to_owned(), url: destination.url(), commit, is_private, files })
}

fn open_destination(repo: &str, is_public: bool, payload: Payload) -> Result<Destination> {
    let visibility = if is_public { Visibility::Public } else { Visibility::Private };
    let destination = Hub::from_env().and_then(|hub| hub.open_destination(repo, visibility)).map_err(hub_error)?;
    let id = destination.id();
    if destination.visibility() == Visibility::Public && !is_public {
        refuse!("{id} is public, so anyone could download the model. Choose another name, or pass --public.");
    }
    match payload {
        Payload::Adapter { base: Some(base) } if base.eq_ignore_ascii_case(id) => {
            refuse!("{id} holds the model that the adapter needs, and the push would replace it. Choose another name.")
        }
        Payload::Adapter { base: None } if destination.has_file(CONFIG).map_err(hub_error)? => {
            refuse!("{id} holds a whole model, which may be the one that the adapter needs. Choose another name.")
        }
        _ => Ok(destination),
    }
}
