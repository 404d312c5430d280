//! A tokenizer's tokens and merges, as a GGUF file lists them.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use super::pre_tokenizers::{SPACE, TokenizerKind};

/// The parts of a tokenizer.json that list tokens.
#[derive(Deserialize)]
pub(super) struct Definition {
    pub(super) added_tokens: Vec<AddedToken>,
    pub(super) model: Bpe,
}

#[derive(Deserialize)]
pub(super) struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<(String, String)>,
    pub(super) byte_fallback: bool,
}

#[derive(Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are the file's own fields")]
pub(super) struct AddedToken {
    pub(super) id: u32,
    pub(super) content: String,
    special: bool,
    pub(super) lstrip: bool,
    pub(super) rstrip: bool,
    pub(super) single_word: bool,
    pub(super) normalized: bool,
}

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenType {
    Normal = 1,
    /// Matched whole, and left out of an answer's text.
    Control = 3,
    /// Matched whole.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// A token for each row of the embedding table.
pub(super) struct Pieces {
    pub(super) texts: Vec<String>,
    pub(super) types: Vec<TokenType>,
    merges: Vec<(String, String)>,
}

impl Pieces {
    /// The error names what a GGUF file cannot hold.
    pub(super) fn new(definition: &Definition, kind: TokenizerKind, num_rows: usize) -> Result<Self, String> {
        let Definition { added_tokens, model } = definition;
        let is_sentencepiece = matches!(kind, TokenizerKind::SentencePiece { .. });
        // llama.cpp always escapes spaces, so a vocabulary that has them bare is spelled anew.
        let has_bare_spaces = matches!(kind, TokenizerKind::SentencePiece { escapes_spaces: false, .. });
        let spelled = |text: &str| if has_bare_spaces { text.replace(' ', SPACE) } else { text.to_owned() };

        let mut texts: Vec<String> = (0..num_rows).map(|id| format!("[PAD{id}]")).collect();
        let mut types = vec![TokenType::Unused; num_rows];
        for (text, &id) in &model.vocab {
            if id as usize >= num_rows {
                return Err(format!("token {text:?}, which is beyond the model's {num_rows} rows"));
            }
            texts[id as usize] = spelled(text);
            types[id as usize] = if is_sentencepiece && is_byte(text) { TokenType::Byte } else { TokenType::Normal };
        }
        for token in added_tokens.iter().filter(|token| (token.id as usize) < num_rows) {
            let id = token.id as usize;
            // Gemma lists its runs of spaces as added tokens, but only merges make them from a text's spaces.
            let is_merged = is_sentencepiece && types[id] == TokenType::Normal && token.content.contains(SPACE);
            if token.special || !is_merged {
                texts[id].clone_from(&token.content);
                types[id] = if token.special { TokenType::Control } else { TokenType::UserDefined };
            }
        }

        let mut seen = HashSet::new();
        if let Some(text) = texts.iter().find(|text| text.contains('\0') || !seen.insert(*text)) {
            return Err(format!("token {text:?}, which it could not tell from another"));
        }
        let merges = model.merges.iter().map(|(left, right)| (spelled(left), spelled(right))).collect();
        Ok(Self { texts, types, merges })
    }

    pub(super) fn id(&self, text: &str) -> Option<u32> {
        self.texts.iter().position(|known| known == text).map(|id| id as u32)
    }

    pub(super) fn merge_lines(&self) -> Vec<String> {
        self.merges.iter().map(|(left, right)| format!("{left} {right}")).collect()
    }

    pub(super) fn has_all_bytes(&self) -> bool {
        self.types.iter().filter(|kind| **kind == TokenType::Byte).count() == 256
    }

    /// llama.cpp's SentencePiece joins the two neighbours that make the token with the highest score. So a token scores
    /// by the rank of its first merge.
    pub(super) fn scores(&self) -> Vec<f32> {
        let mut ranks = HashMap::new();
        for (rank, (left, right)) in self.merges.iter().enumerate() {
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }
        self.texts.iter().map(|text| -1.0 - *ranks.get(text).unwrap_or(&self.merges.len()) as f32).collect()
    }

    /// The tokens that it would also make from two others which no merge joins. A tokenizer that was converted from
    /// SentencePiece has a merge for every such pair.
    pub(super) fn made_without_merge(&self) -> Vec<&str> {
        let normal = self.texts.iter().zip(&self.types).filter(|(_, kind)| **kind == TokenType::Normal);
        let normal: Vec<&str> = normal.map(|(text, _)| text.as_str()).collect();
        let known: HashSet<&str> = normal.iter().copied().collect();
        let merges: HashSet<(&str, &str)> = self.merges.iter().map(|(left, right)| (&**left, &**right)).collect();
        let lacks_merge = |text: &&str| {
            let mut pairs = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            pairs.any(|(left, right)| known.contains(left) && known.contains(right) && !merges.contains(&(left, right)))
        };
        normal.into_iter().filter(lacks_merge).collect()
    }
}

/// As in `<0x0A>`.
fn is_byte(text: &str) -> bool {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
