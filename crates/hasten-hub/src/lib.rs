//! Model files from the Hugging Face Hub or a folder, with their tokenizers and chat templates.
//!
//! ```no_run
//! use hasten_hub::{Hub, Tokenizer};
//!
//! let files = Hub::from_env()?.open("google-t5/t5-small")?;
//! let weights = files.require("model.safetensors")?;
//! let ids = Tokenizer::load(&files)?.encode("Hello", true)?;
//! # Ok::<(), hasten_hub::Error>(())
//! ```

mod atomic;
mod cache;
mod chat;
mod client;
mod dataset;
mod dataset_repo;
mod download;
mod error;
mod files;
mod hashes;
mod hub;
mod names;
mod progress;
mod proxy;
mod push;
mod repo;
mod repo_id;
mod response;
mod retry;
mod settings;
mod stored_tokens;
mod tojson;
mod token;
mod tokenizer;
mod tree;
mod xet;

pub use chat::{Chat, ChatTemplate, Rendering, TemplateSources};
pub use dataset::{Dataset, DatasetConfig};
pub use dataset_repo::{DatasetRepo, RepoFile};
pub use error::{Error, Result};
pub use files::ModelFiles;
pub use hub::Hub;
pub use names::is_local_path;
pub use proxy::proxy_from;
pub use push::{Commit, Contents, Destination, Visibility};
pub use tojson::python_json;
pub use tokenizer::{AddedToken, Paired, Quoter, Side, Token, Tokenizer, unquoted, without_quotes};
