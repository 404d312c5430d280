//! The kinds of record that objectives learn from.

/// What a record holds, and so what [items](super::Item) are made of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordKind {
    /// A text, or answers to learn. A long one may give several items.
    Answers,
    /// One text or two, with a class or a number. The item's note is that label.
    Labelled,
    /// A prompt with a chosen and a rejected answer, which are the item's two sequences.
    Preferences,
    /// An answer that is good or bad, or a preference, which gives one of each. The note is [`GOOD`] or [`BAD`].
    Rated,
    /// A prompt, with any columns that rewards read. The note is a [`PromptRecord`](super::PromptRecord).
    Prompts,
}

pub(crate) const GOOD: &str = "good";
pub(crate) const BAD: &str = "bad";

impl RecordKind {
    /// What an item is called.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Preferences => "pair",
            Self::Prompts => "prompt",
            Self::Answers | Self::Labelled | Self::Rated => "example",
        }
    }

    pub(crate) fn sequences_per_item(self) -> usize {
        if self == Self::Preferences { 2 } else { 1 }
    }

    /// How many texts a model is given at most.
    pub(crate) fn most_sources(self) -> usize {
        if self == Self::Labelled { 2 } else { 1 }
    }

    /// Whether the model answers in text, and so has turns, whitespace to keep and an end token.
    pub(crate) fn is_answered_in_text(self) -> bool {
        self != Self::Labelled
    }

    /// What a record lacks that gives no item.
    pub(super) fn needed(self) -> &'static str {
        match self {
            Self::Answers | Self::Rated => "answer that the model can be shown",
            Self::Labelled => "label",
            Self::Preferences => "two different answers that the model can be shown",
            Self::Prompts => "prompt",
        }
    }
}
