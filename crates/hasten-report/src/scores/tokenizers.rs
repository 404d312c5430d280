//! The tokenizers of sacrebleu that BLEU is computed over.

use std::fmt::{self, Display};

use super::ngrams::is_space;

/// In this order, since one replacement can make the next.
const REPLACEMENTS: [(&str, &str); 6] =
    [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];

/// How text is divided into the tokens that BLEU counts. It displays as sacrebleu's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BleuTokenizer {
    /// `13a`, which WMT scores with: words and punctuation.
    V13a,
    /// `zh`: each Chinese character, and other text much as in `13a`.
    Zh,
    /// `char`: each character.
    Char,
}

impl Display for BleuTokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::V13a => "13a",
            Self::Zh => "zh",
            Self::Char => "char",
        })
    }
}

impl BleuTokenizer {
    /// Puts spaces between the tokens.
    pub(super) fn space_out(self, text: &str) -> String {
        match self {
            Self::V13a => {
                let text = text.trim_end_matches(is_space).to_owned();
                let text = REPLACEMENTS.iter().fold(text, |text, (from, to)| text.replace(from, to));
                space_punctuation(&format!(" {text} "))
            }
            Self::Zh => space_punctuation(&space_around(text.trim_matches(is_space), is_zh_token)),
            Self::Char => space_around(text, |_| true),
        }
    }
}

/// What sacrebleu's `zh` sets apart in practice: general punctuation and symbols too, and nothing beyond U+FFFF.
fn is_zh_token(character: char) -> bool {
    matches!(
        u32::from(character),
        0x2001..=0x2a6d | 0x2e80..=0x2fdf | 0x2ff0..=0x303f | 0x3100..=0x312f | 0x31a0..=0x31ef | 0x3200..=0x4db5
        | 0x4e00..=0x9fbb | 0xf900..=0xfa2d | 0xfa30..=0xfa6a | 0xfa70..=0xfad9 | 0xfe10..=0xfe1f | 0xfe30..=0xfe4f
        | 0xff00..=0xffef
    )
}

fn space_around(text: &str, is_token: impl Fn(char) -> bool) -> String {
    let mut spaced = String::new();
    for character in text.chars() {
        if is_token(character) {
            spaced.extend([' ', character, ' ']);
        } else {
            spaced.push(character);
        }
    }
    spaced
}

/// Numbers keep their periods and commas, and words their hyphens and apostrophes.
fn space_punctuation(text: &str) -> String {
    let spaced = space_around(text, |sign| sign.is_ascii_punctuation() && !matches!(sign, '.' | ',' | '-' | '\''));
    let is_stop = |character| matches!(character, '.' | ',');
    let spaced = replace_pairs(&spaced, |a, b| (!a.is_ascii_digit() && is_stop(b)).then_some([a, ' ', b, ' ']));
    let spaced = replace_pairs(&spaced, |a, b| (is_stop(a) && !b.is_ascii_digit()).then_some([' ', a, ' ', b]));
    replace_pairs(&spaced, |a, b| (a.is_ascii_digit() && b == '-').then_some([a, ' ', b, ' ']))
}

/// Replaced pairs do not overlap, as with the original's regular expressions. That shows in text such as `a..1`.
fn replace_pairs(text: &str, replacement: impl Fn(char, char) -> Option<[char; 4]>) -> String {
    let mut replaced = String::new();
    let mut characters = text.chars().peekable();
    while let Some(first) = characters.next() {
        if let Some(pair) = characters.peek().and_then(|&second| replacement(first, second)) {
            replaced.extend(pair);
            characters.next();
        } else {
            replaced.push(first);
        }
    }
    replaced
}
