//! SentencePiece's model files.

use std::collections::HashMap;

use prost::Message;
use serde_json::{Map, Value, json};
use tokenizers::normalizers::Precompiled;

use super::sources::Source;
use crate::{Error, Result};

/// Stands for a space in a piece.
pub(super) const SPACE: &str = "▁";
/// SentencePiece's own limit. It keeps the search for merges short.
const LONGEST_PIECE: usize = 512;
const BPE: i32 = 2;
const UNIGRAM: i32 = 1;

/// The fields of `ModelProto` that decide how text is cut.
#[derive(Message)]
pub(super) struct PieceModel {
    #[prost(message, repeated, tag = "1")]
    pub(super) pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    pub(super) normalizer: Normalizer,
}

#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = "1")]
    pub(super) text: String,
    #[prost(float, tag = "2")]
    pub(super) score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    pub(super) kind: Option<i32>,
}

impl Piece {
    pub(super) const NORMAL: i32 = 1;
    pub(super) const UNKNOWN: i32 = 2;
    pub(super) const CONTROL: i32 = 3;
    pub(super) const USER_DEFINED: i32 = 4;
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3", default = "1")]
    algorithm: Option<i32>,
}

#[derive(Message)]
pub(super) struct Normalizer {
    #[prost(bytes, tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub(super) adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub(super) removes_extra_spaces: Option<bool>,
}

impl PieceModel {
    pub(super) fn read(source: &Source) -> Result<Self> {
        let damaged = |problem: &dyn std::fmt::Display| {
            let remedy = if source.bytes.starts_with(b"version https://git-lfs") {
                "It is a Git LFS pointer: run `git lfs pull`"
            } else {
                "Download it again, or put the model's tokenizer.json beside it"
            };
            Error::Malformed(format!("{} is not a SentencePiece model ({problem}). {remedy}", source.path.display()))
        };
        let model = Self::decode(&source.bytes[..]).map_err(|problem| damaged(&problem))?;
        if !model.pieces.iter().any(|piece| piece.kind() == Piece::UNKNOWN) {
            return Err(damaged(&"it has no piece for unknown text"));
        }
        if model.pieces.iter().any(|piece| piece.text.chars().count() > LONGEST_PIECE || !piece.score.is_finite()) {
            return Err(damaged(&"one of its pieces is damaged"));
        }
        if ![UNIGRAM, BPE].contains(&model.trainer.algorithm()) {
            return Err(damaged(&"it is neither Unigram nor BPE"));
        }
        if !model.normalizer.character_map.is_empty() && model.character_map().is_none() {
            return Err(damaged(&"its character map is damaged"));
        }
        Ok(model)
    }

    pub(super) fn is_bpe(&self) -> bool {
        self.trainer.algorithm() == BPE
    }

    pub(super) fn character_map(&self) -> Option<Precompiled> {
        let map = &self.normalizer.character_map;
        // The library reserves as much memory as the map's first word asks for.
        let (trie_length, rest) = map.split_first_chunk()?;
        (u32::from_le_bytes(*trie_length) as usize <= rest.len()).then(|| Precompiled::from(map).ok())?
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().map(|piece| piece.text.as_str())
    }
}

/// The `model` of a tokenizer.json for pieces with scores, in the order of their ids.
pub(super) fn unigram(pieces: &[(&str, f32)], unknown: usize) -> Value {
    json!({"type": "Unigram", "vocab": pieces, "unk_id": unknown})
}

/// The same for BPE. SentencePiece stores no merges: any two pieces may make a third, and an earlier one wins.
pub(super) fn bpe(pieces: &[&str], unknown: &str, byte_fallback: bool) -> Value {
    let ids: HashMap<&str, usize> = pieces.iter().copied().zip(0..).collect();
    let merges: Vec<_> = pieces
        .iter()
        .flat_map(|piece| piece.char_indices().skip(1).map(|(middle, _)| piece.split_at(middle)))
        .filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
        .collect();
    json!({
        "type": "BPE", "vocab": numbered(pieces.iter().copied()), "merges": merges,
        "unk_token": unknown, "fuse_unk": true, "byte_fallback": byte_fallback
    })
}

pub(super) fn numbered<'a>(tokens: impl Iterator<Item = &'a str>) -> Map<String, Value> {
    tokens.enumerate().map(|(id, token)| (token.to_owned(), id.into())).collect()
}
