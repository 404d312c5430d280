//! Keeping a special token's spelling as plain text.
//!
//! A chat template joins its own markers and the user's words into one string, so the tokenizer cannot tell them
//! apart afterwards. Before the template runs, each spelling in the user's words therefore gets [`QUOTE`] after its
//! first character. It then matches no token, and the tokenizer takes the mark out before it cuts the text.

use std::borrow::Cow;
use std::cell::Cell;

use aho_corasick::AhoCorasick;
use tokenizers::NormalizedString;

use crate::{Error, Result};

/// A noncharacter, which Unicode sets aside for a program's own use. A text's own is written twice.
pub(crate) const QUOTE: char = '\u{fdd0}';
const QUOTED_QUOTE: &str = "\u{fdd0}\u{fdd0}";

/// Quotes some tokens' spellings.
pub struct Quoter(AhoCorasick);

impl Quoter {
    /// A spelling of one character cannot be quoted, and stays a token.
    pub fn new<'a>(spellings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let spellings = spellings.into_iter().filter(|spelling| spelling.chars().nth(1).is_some());
        let matcher = AhoCorasick::new(spellings);
        matcher.map(Self).map_err(|problem| Error::Malformed(format!("the special tokens are unusable: {problem}")))
    }

    /// Whether `text` spells any of the tokens.
    pub fn finds(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    /// A form of `text` in which the tokenizer sees none of the tokens.
    pub fn quote(&self, text: &str) -> String {
        let text = unquoted(text);
        let mut starts: Vec<usize> = self.0.find_overlapping_iter(&*text).map(|found| found.start()).collect();
        starts.sort_unstable();
        starts.dedup();

        let mut quoted = String::with_capacity(text.len());
        let mut copied = 0;
        for start in starts {
            let second = text.ceil_char_boundary(start + 1);
            quoted.push_str(&text[copied..second]);
            quoted.push(QUOTE);
            copied = second;
        }
        quoted + &text[copied..]
    }
}

/// The form of `text` in which nothing is quoted, so that its markers are tokens.
pub fn unquoted(text: &str) -> Cow<'_, str> {
    if text.contains(QUOTE) { text.replace(QUOTE, QUOTED_QUOTE).into() } else { text.into() }
}

/// The text that was quoted.
pub fn without_quotes(quoted: &str) -> String {
    let parts = quoted.split(QUOTED_QUOTE).map(|part| part.replace(QUOTE, ""));
    parts.collect::<Vec<_>>().join(&QUOTE.to_string())
}

/// As [`without_quotes`], keeping each character's place in the original.
pub(super) fn remove_quotes(text: &mut NormalizedString) {
    let follows_removed = Cell::new(false);
    text.filter(|character| {
        let is_removed = character == QUOTE && !follows_removed.get();
        follows_removed.set(is_removed);
        !is_removed
    });
}
