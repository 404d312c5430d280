//! The one error type of hasten, so that `?` works alike on operators, layers and steps.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Remedy;

/// Why something failed. Each message is complete: it holds the cause, and the remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option, a file's content or a device was not accepted.
    #[error("{0}")]
    Refused(Problem),
    /// A call broke its function's contract, as with tensors of the wrong shape. The fault is in the calling code, and
    /// no input or option causes or cures it.
    #[error("{0}")]
    Bug(String),
    /// PyTorch could not be found, installed, compiled against or loaded.
    #[error("{0}")]
    Setup(String),
    /// PyTorch rejected a call.
    #[error("{operation}: {message}")]
    #[non_exhaustive]
    Torch {
        /// The operator or bridge function.
        operation: String,
        /// PyTorch's words.
        message: String,
    },
    /// The device could not allocate a tensor.
    #[error("{}", self.describe(Remedy::to_string))]
    #[non_exhaustive]
    OutOfMemory {
        /// The operator or bridge function.
        operation: String,
        /// PyTorch's words.
        message: String,
        /// What would need less memory, if the code that ran out knows.
        remedy: Option<Remedy>,
    },
    /// Training diverged.
    #[error("the {quantity} is not finite ({value}) at step {step}; try a lower learning rate, and check the weights")]
    NotFinite {
        /// What is not finite, such as the loss.
        quantity: &'static str,
        /// Its value.
        value: f64,
        /// The step, from 1.
        step: usize,
    },
    /// A collective could not be completed, because another process is late, gone or doing something else.
    #[error("{0}")]
    Collective(Problem),
    /// A signal stopped the run. The message says what was saved.
    #[error("{message}")]
    Interrupted {
        /// The signal's number.
        signal: i32,
        /// What happened.
        message: String,
    },
    /// A file could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Any other failure, such as one in a user's own code.
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// [`Self::Refused`], from a message or a [`Problem`].
    pub fn refused(problem: impl Into<Problem>) -> Self {
        Self::Refused(problem.into())
    }

    /// The message, with any [`Remedy`] in the caller's own words. A command line names its flags there.
    pub fn describe(&self, word_remedy: impl Fn(&Remedy) -> String) -> String {
        match self {
            Self::Refused(problem) | Self::Collective(problem) => problem.describe(word_remedy),
            Self::OutOfMemory { operation, message, remedy: Some(remedy) } => {
                format!("out of memory in {operation}: {message}\n{}", word_remedy(remedy))
            }
            Self::OutOfMemory { operation, message, remedy: None } => {
                format!("out of memory in {operation}: {message}")
            }
            other => other.to_string(),
        }
    }

    /// Gives [`Self::OutOfMemory`] a remedy, and leaves any other error as it is.
    #[must_use]
    pub fn if_out_of_memory_suggest(self, remedy: Remedy) -> Self {
        match self {
            Self::OutOfMemory { operation, message, .. } => {
                Self::OutOfMemory { operation, message, remedy: Some(remedy) }
            }
            other => other,
        }
    }
}

/// What is wrong, and the change of settings that would mend it.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// What is wrong. Where no setting would help, it also says what to do.
    pub cause: String,
    /// The setting to change.
    pub remedy: Option<Remedy>,
}

impl Problem {
    /// `cause` ends in a full stop, since the remedy follows as a sentence of its own.
    pub fn new(cause: impl Into<String>, remedy: Remedy) -> Self {
        Self { cause: cause.into(), remedy: Some(remedy) }
    }

    /// The same problem, with where it arose before its cause.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        Self { cause: format!("{place}: {}", self.cause), ..self }
    }

    fn describe(&self, word_remedy: impl Fn(&Remedy) -> String) -> String {
        match &self.remedy {
            Some(remedy) => format!("{} {}", self.cause, word_remedy(remedy)),
            None => self.cause.clone(),
        }
    }
}

impl From<String> for Problem {
    fn from(cause: String) -> Self {
        Self { cause, remedy: None }
    }
}

impl From<&str> for Problem {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.describe(Remedy::to_string))
    }
}

/// A value, or an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::Refused`] with a formatted message. `refuse!(remedy: Remedy::UseBf16, "...")` adds a [`Remedy`].
#[macro_export]
macro_rules! refuse {
    (remedy: $remedy:expr, $($message:tt)*) => {
        return Err($crate::Error::Refused($crate::Problem::new(format!($($message)*), $remedy)))
    };
    ($($message:tt)*) => {
        return Err($crate::Error::refused(format!($($message)*)))
    };
}

/// Returns [`Error::Bug`] with a formatted message.
#[macro_export]
macro_rules! bug {
    ($($message:tt)*) => {
        return Err($crate::Error::Bug(format!($($message)*)))
    };
}
