//! From text to ids.

use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, Token, TruncationParams};

use super::{Tokenizer, guard, unquoted};
use crate::{Error, Result};

/// Of a pair's two texts, the one with more tokens keeps the odd one. They are compared up to this many.
const MOST_COMPARED: usize = 1 << 16;

/// Which half of an encoder-decoder model a text is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What the model reads.
    Source,
    /// What it writes.
    Target,
}

/// One or two texts as a single sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paired {
    /// With the special tokens.
    pub ids: Vec<u32>,
    /// The first position whose token type is 1, or the length of `ids`.
    pub second_start: usize,
    /// Whether any token was cut off.
    pub was_truncated: bool,
}

impl Tokenizer {
    /// The ids of `text`. With `add_special_tokens`, they include what the model expects around a sequence.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let bare = self.bare(&unquoted(text), Side::Source, usize::MAX)?;
        Ok(self.join(bare, None, add_special_tokens)?.get_ids().to_vec())
    }

    /// What the model expects before a sequence, such as `<s>`.
    pub fn start_tokens(&self) -> Result<Vec<u32>> {
        let sequence = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        Ok(self.join(sequence, None, true)?.get_ids().iter().copied().take_while(|id| *id != u32::MAX).collect())
    }

    /// As transformers' `tokenizer(text)` or `tokenizer(text_target=text)`, for the first `most` tokens of a quoted text.
    ///
    /// A tokenizer with [`Self::languages`] needs `language`, and any other ignores it.
    pub fn encode_side(&self, quoted: &str, side: Side, language: Option<&str>, most: usize) -> Result<Vec<u32>> {
        let bare = self.bare(quoted, side, most)?;
        if self.languages().is_empty() {
            Ok(self.join(bare, None, true)?.get_ids().to_vec())
        } else {
            self.mark_language(bare.get_ids(), language)
        }
    }

    /// As transformers' `tokenizer(first, second, truncation=True, max_length=max_length)` for quoted texts: the
    /// longer is cut first, and the special tokens stay.
    pub fn encode_pair(&self, first: &str, second: Option<&str>, max_length: usize) -> Result<Paired> {
        let special = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(second.is_some()));
        let Some(room) = max_length.checked_sub(special) else {
            return Err(Error::Invalid(format!(
                "a length of {max_length} cannot hold this model's {special} special tokens. Allow longer sequences"
            )));
        };
        let most = max_length.saturating_add(MOST_COMPARED);
        let first = self.bare(first, Side::Source, most)?;
        let second = second.map(|text| self.bare(text, Side::Source, most)).transpose()?;
        let was_truncated = first.len() + second.as_ref().map_or(0, Encoding::len) > room;
        let limit = TruncationParams { max_length: room, ..TruncationParams::default() };
        let (mut first, mut second) = guard(|| truncate_encodings(first, second, &limit)).map_err(cannot_encode)?;
        // The library would join every cut part of one text with every cut part of the other.
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        let joined = self.join(first, second, true)?;
        let second_start = joined.get_type_ids().iter().position(|&kind| kind == 1).unwrap_or(joined.len());
        Ok(Paired { ids: joined.get_ids().to_vec(), second_start, was_truncated })
    }

    fn bare(&self, quoted: &str, side: Side, most: usize) -> Result<Encoding> {
        let tokens = self.tokens_of_side(quoted, side, most)?.into_iter();
        Ok(Encoding::from_tokens(tokens.map(|token| Token::new(token.id, String::new(), (0, 0))).collect(), 0))
    }

    fn join(&self, first: Encoding, second: Option<Encoding>, add_special_tokens: bool) -> Result<Encoding> {
        guard(|| self.inner.post_process(first, second, add_special_tokens)).map_err(cannot_encode)
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
pub(super) fn cannot_encode(problem: String) -> Error {
    Error::Malformed(format!("the model's tokenizer.json or vocabulary cannot encode this text: {problem}"))
}
