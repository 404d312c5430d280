//! The one error type of hasten, so that `?` works alike on operators, layers and steps.

/// Why something failed. Each message is complete: it holds the cause, and the remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option, a file's content or a device was not accepted.
    #[error("{0}")]
    Refused(String),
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
    #[error("out of memory in {operation}: {message}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The operator or bridge function.
        operation: String,
        /// PyTorch's words.
        message: String,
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
    Collective(String),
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

/// A value, or an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::Refused`] with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Refused(format!($($message)*)))
    };
}
