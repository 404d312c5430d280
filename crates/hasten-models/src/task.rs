//! What kind of model a checkpoint is.

use std::fmt;

use serde::Serialize;

/// What a model is given and what it gives, as transformers' `AutoModelFor…` classes tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// An encoder reads a text, and a decoder writes another.
    Seq2seq,
    /// A decoder continues a text.
    Causal,
    /// A text, or a pair of them, gets a class or a number.
    Classify,
}

impl Task {
    /// Every task.
    pub const ALL: [Self; 3] = [Self::Seq2seq, Self::Causal, Self::Classify];

    /// Its name in flags and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Seq2seq => "seq2seq",
            Self::Causal => "causal",
            Self::Classify => "classify",
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
