//! What can go wrong, and whose fault it is.

use std::io;
use std::path::Path;

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure whose `Display` is the complete message: the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable, a model name or a file name cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// There is no such folder, model or file, or the Hub denies access to it.
    #[error("{0}")]
    NotFound(String),
    /// A file, tokenizer or chat template is malformed, or rejects its input.
    #[error("{0}")]
    Malformed(String),
    /// A chat template was stopped because it ran for too long.
    #[error("{0}")]
    EndlessTemplate(String),
    /// The Hub could not be reached, or its answer could not be used.
    #[error("{0}")]
    Network(String),
    /// Reading or writing a local file failed. The message names the path.
    #[error("{0}")]
    Disk(io::Error),
}

impl Error {
    /// Whether the user's input is at fault, as opposed to the network or the disk.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Invalid(_) | Self::NotFound(_) | Self::Malformed(_) | Self::EndlessTemplate(_) => true,
            Self::Network(_) | Self::Disk(_) => false,
        }
    }

    /// For the few operations that `fs_err` does not wrap.
    pub(crate) fn disk(action: &str, path: &Path, cause: &io::Error) -> Self {
        Self::Disk(io::Error::new(cause.kind(), format!("failed to {action} `{}`: {cause}", path.display())))
    }

    pub(crate) fn malformed(path: &Path, problem: impl std::fmt::Display) -> Self {
        Self::Malformed(format!("{} is malformed: {problem}", path.display()))
    }
}
