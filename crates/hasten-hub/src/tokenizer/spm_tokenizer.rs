//! Marian and M2M100, which split text with SentencePiece and then look each piece up in `vocab.json`.
//!
//! A tokenizer.json cannot say that, so the library's tokenizer only holds their ids and special tokens.

use tokenizers::normalizers::Precompiled;
use tokenizers::{Model, ModelWrapper, OffsetReferential, OffsetType, PreTokenizedString};

use super::Side;
use super::sentencepiece::{self, Piece, PieceModel, SPACE};
use super::sources::Source;
use crate::{Error, Result};

/// No piece holds a plain space, so no text can match this one.
const UNKNOWN: &str = " ";

/// transformers' slow tokenizers for these two families.
pub(super) enum SpmTokenizer {
    Marian { source: Box<SpmProcessor>, target: Box<SpmProcessor> },
    M2m100(Box<SpmProcessor>),
}

impl SpmTokenizer {
    pub(super) fn encode(
        &self,
        vocabulary: &tokenizers::Tokenizer,
        unknown: Option<u32>,
        parts: &PreTokenizedString,
        side: Side,
    ) -> tokenizers::Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (part, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            if let Some(added) = added {
                ids.extend(added.iter().map(|token| token.id));
                continue;
            }
            for piece in self.tokenize(part, side)? {
                ids.push(vocabulary.token_to_id(&piece).or(unknown).ok_or("it has no token for unknown text")?);
            }
        }
        Ok(ids)
    }

    fn tokenize(&self, text: &str, side: Side) -> tokenizers::Result<Vec<String>> {
        match self {
            Self::M2m100(processor) => processor.tokenize(text),
            Self::Marian { source, target } => {
                // A leading `>>fra<<` picks the language that a multilingual model writes.
                let code_end = text.starts_with(">>").then(|| text.find("<<")).flatten().map_or(0, |at| at + 2);
                let (code, text) = text.split_at(code_end);
                let processor = match side {
                    Side::Source => source,
                    Side::Target => target,
                };
                let pieces = processor.tokenize(text)?;
                Ok((!code.is_empty()).then(|| code.to_owned()).into_iter().chain(pieces).collect())
            }
        }
    }

    pub(super) fn decode(&self, vocabulary: &tokenizers::Tokenizer, ids: &[u32], skip_special_tokens: bool) -> String {
        let after_special = if matches!(self, Self::Marian { .. }) { " " } else { "" };
        let mut text = String::new();
        let mut starts_run = true;
        for token in ids.iter().filter_map(|&id| vocabulary.id_to_token(id)) {
            if !vocabulary.get_added_vocabulary().is_special_token(&token) {
                let piece = if starts_run { token.trim_start_matches(SPACE) } else { &token };
                starts_run &= piece.is_empty();
                text.push_str(piece);
            } else if !skip_special_tokens {
                text.extend([&token, after_special]);
                starts_run = true;
            }
        }
        text.replace(SPACE, " ").trim().to_owned()
    }
}

/// One SentencePiece model, like that library's `SentencePieceProcessor`.
pub(super) struct SpmProcessor {
    model: ModelWrapper,
    character_map: Option<Precompiled>,
    adds_space: bool,
    removes_extra_spaces: bool,
}

impl SpmProcessor {
    pub(super) fn read(source: &Source) -> Result<Self> {
        let file = PieceModel::read(source)?;
        let matchable = file.pieces.iter().filter(|piece| [Piece::NORMAL, Piece::USER_DEFINED].contains(&piece.kind()));
        let pieces: Vec<_> = [(UNKNOWN, 0.0)].into_iter().chain(matchable.map(|p| (&*p.text, p.score))).collect();
        let model = if file.is_bpe() {
            sentencepiece::bpe(&pieces.iter().map(|&(text, _)| text).collect::<Vec<_>>(), UNKNOWN, false)
        } else {
            sentencepiece::unigram(&pieces, 0)
        };
        let model = super::guard(|| Ok(serde_json::from_str(&model.to_string())?));
        Ok(Self {
            model: model.map_err(|problem| Error::malformed(&source.path, problem))?,
            character_map: file.character_map(),
            adds_space: file.normalizer.adds_space(),
            removes_extra_spaces: file.normalizer.removes_extra_spaces(),
        })
    }

    /// An unknown piece keeps its text, because `vocab.json` may know it from the other language.
    fn tokenize(&self, text: &str) -> tokenizers::Result<Vec<String>> {
        let text = self.character_map.as_ref().map_or_else(|| text.to_owned(), |map| map.normalize_string(text));
        let words: Vec<_> = text.split(' ').filter(|word| !(self.removes_extra_spaces && word.is_empty())).collect();
        let mut text = words.join(SPACE);
        if text.is_empty() {
            return Ok(Vec::new());
        }
        if self.adds_space {
            text.insert_str(0, SPACE);
        }
        Ok(self.model.tokenize(&text)?.iter().map(|token| text[token.offsets.0..token.offsets.1].to_owned()).collect())
    }
}
