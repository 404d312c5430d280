//! The tokens of a text of any size, each with its place.
//!
//! The library needs over a hundred bytes for each byte of text, so a long text is given to it in windows.

use std::ops::Range;

use tokenizers::{Model, ModelWrapper, OffsetType, PreTokenizer};

use super::encoding::cannot_encode;
use super::quoting::{QUOTE, remove_quotes};
use super::{Side, Tokenizer, guard};
use crate::Result;

const WINDOW_BYTES: usize = 32 << 10;
/// A window's last tokens may be cut otherwise once the text goes on, so this many are left to the next window. That
/// also starts this many tokens early, because a text's first tokens may gain a space.
const OVERLAP_TOKENS: usize = 64;

/// One token of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// Its row in the model.
    pub id: u32,
    /// The text that it stands for. Tokens that share a character each have all of it.
    pub bytes: Range<usize>,
}

impl Tokenizer {
    /// The first `most` tokens of a quoted text, with nothing around them. The rest of the text is not read.
    pub fn tokens(&self, quoted: &str, most: usize) -> Result<Vec<Token>> {
        self.tokens_of_side(quoted, Side::Source, most)
    }

    /// The ids of all of a quoted text, with nothing around them.
    pub fn ids(&self, quoted: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.for_each_window(quoted, Side::Source, |tokens| {
            ids.extend(tokens.iter().map(|token| token.id));
            true
        })?;
        Ok(ids)
    }

    pub(super) fn tokens_of_side(&self, quoted: &str, side: Side, most: usize) -> Result<Vec<Token>> {
        let mut all = Vec::new();
        self.for_each_window(quoted, side, |tokens| {
            all.extend_from_slice(tokens);
            all.len() < most
        })?;
        all.truncate(most);
        Ok(all)
    }

    /// Gives `take` the tokens in order, for as long as it returns true.
    fn for_each_window(&self, text: &str, side: Side, mut take: impl FnMut(&[Token]) -> bool) -> Result<()> {
        // Where the window starts, and where the text that has no tokens yet does.
        let mut start = 0;
        let mut done = 0;
        loop {
            let end = text.floor_char_boundary(done + WINDOW_BYTES);
            let mut tokens = self.window(text, start..end, side)?;
            if tokens.iter().any(|token| token.bytes.start < done && token.bytes.end > done) {
                tokens = self.window(text, done..end, side)?;
            }
            let tokens = &tokens[tokens.partition_point(|token| token.bytes.start < done)..];
            if end == text.len() {
                take(tokens);
                return Ok(());
            }

            let is_seam = |at: &usize| tokens[at - 1].bytes.end <= tokens[*at].bytes.start;
            let seam = (OVERLAP_TOKENS..tokens.len().saturating_sub(OVERLAP_TOKENS)).rev().find(is_seam);
            (start, done) = match seam {
                Some(seam) => (tokens[seam - OVERLAP_TOKENS].bytes.start, tokens[seam].bytes.start),
                None => (end, end),
            };
            if !take(&tokens[..seam.unwrap_or(tokens.len())]) {
                return Ok(());
            }
        }
    }

    fn window(&self, text: &str, bytes: Range<usize>, side: Side) -> Result<Vec<Token>> {
        let mut tokens = guard(|| self.cut(&text[bytes.clone()], side)).map_err(cannot_encode)?;
        for token in &mut tokens {
            token.bytes = bytes.start + token.bytes.start..bytes.start + token.bytes.end;
        }
        Ok(tokens)
    }

    /// The library's own steps, with the quotes removed once the special tokens have been found.
    fn cut(&self, quoted: &str, side: Side) -> tokenizers::Result<Vec<Token>> {
        let mut parts = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), quoted);
        let has_quotes = quoted.contains(QUOTE);
        if has_quotes {
            parts.normalize(|part| {
                remove_quotes(part);
                Ok(())
            })?;
        }
        if let Some(spm) = &self.spm {
            let ids = spm.encode(&self.inner, self.unknown_token, &parts, side)?;
            return Ok(ids.into_iter().map(|id| Token { id, bytes: 0..quoted.len() }).collect());
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        // Normalising can also make a token's spelling, as of full-width letters.
        let may_spell_tokens = has_quotes || matches!(self.inner.get_model(), ModelWrapper::Unigram(_));
        parts.tokenize(|part| {
            if may_spell_tokens { self.cut_as_text(part.get()) } else { self.inner.get_model().tokenize(part.get()) }
        })?;
        let encoding = parts.into_encoding(None, 0, OffsetType::Byte)?;
        let places = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(places.map(|(&id, &(start, end))| Token { id, bytes: start..end }).collect())
    }

    /// A SentencePiece model has special tokens among its pieces, and would put a quoted one together again.
    fn cut_as_text(&self, word: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let model = self.inner.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let text = word.get(start..end).unwrap_or_default();
            if text.chars().nth(1).is_none() || !self.inner.get_added_vocabulary().is_special_token(text) {
                tokens.push(token);
                continue;
            }
            let second = word.ceil_char_boundary(start + 1);
            for half in [start..second, second..end] {
                for mut token in model.tokenize(&word[half.clone()])? {
                    token.offsets = (half.start + token.offsets.0, half.start + token.offsets.1);
                    tokens.push(token);
                }
            }
        }
        Ok(tokens)
    }
}
