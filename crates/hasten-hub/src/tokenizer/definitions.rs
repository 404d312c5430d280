//! The tokenizer.json that each of transformers' classes builds from its vocabulary files.

use serde_json::{Value, json};

use super::family::Family;
use super::languages::is_nllb_code;
use super::sentencepiece::{self, Piece, PieceModel, SPACE};
use super::sources::Source;
use super::{language_names, special_tokens};
use crate::files::{JsonObject, parse_object};
use crate::{Error, Result};

const T5_EXTRA_IDS: u64 = 100;
const MOST_EXTRA_IDS: u64 = 100_000;
const WMT21_CODES: [&str; 8] = ["en", "ha", "is", "ja", "cs", "ru", "zh", "de"];

/// A definition without a post-processor, and the special tokens that its files imply.
pub(super) struct Definition {
    pub(super) parts: Value,
    pub(super) special: Vec<Value>,
}

/// `files` are those of [`Family::files`], in that order.
pub(super) fn define(family: Family, files: &[&Source], config: &JsonObject) -> Result<Definition> {
    match family {
        Family::T5 => Ok(t5(&PieceModel::read(files[0])?, config)),
        Family::Llama => Ok(llama(&PieceModel::read(files[0])?, config)),
        Family::Nllb => nllb(files[0], config),
        Family::Marian => marian(files[0], config),
        Family::M2m100 => m2m100(files[0], config),
        Family::Bert => word_piece(files[0], config),
        Family::Gpt2 | Family::Roberta => byte_level(files[0], files[1], config),
    }
}

pub(super) fn flag(config: &JsonObject, key: &str, default: bool) -> bool {
    config.get(key).and_then(Value::as_bool).unwrap_or(default)
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": split})
}

/// The pieces that are matched whole, before the text is cut.
fn marked_pieces(model: &PieceModel, kinds: &[i32]) -> Vec<Value> {
    let marked = model.pieces.iter().filter(|piece| kinds.contains(&piece.kind()));
    marked.map(|p| json!({"content": p.text, "special": p.kind() == Piece::CONTROL, "normalized": false})).collect()
}

fn t5(model: &PieceModel, config: &JsonObject) -> Definition {
    let count = config.get("extra_ids").and_then(Value::as_u64).unwrap_or(T5_EXTRA_IDS).min(MOST_EXTRA_IDS);
    let extra: Vec<_> = (0..count).rev().map(|index| format!("<extra_id_{index}>")).collect();
    let scored = model.pieces.iter().map(|piece| (&*piece.text, piece.score));
    let pieces: Vec<_> = scored.chain(extra.iter().map(|text| (&**text, 0.0))).collect();
    let unknown = model.pieces.iter().position(|piece| piece.kind() == Piece::UNKNOWN).unwrap_or_default();
    let mut parts = t5_steps(&json!(model.character_map()));
    parts["model"] = sentencepiece::unigram(&pieces, unknown);
    let special = marked_pieces(model, &[Piece::CONTROL]).into_iter().chain(extra.into_iter().map(Value::from));
    Definition { parts, special: special.collect() }
}

/// The steps around the class's vocabulary.
pub(super) fn t5_steps(character_map: &Value) -> Value {
    json!({
        "normalizer": character_map,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace("always", true)]},
        "decoder": metaspace("always", true)
    })
}

fn llama(model: &PieceModel, config: &JsonObject) -> Definition {
    let mut parts = llama_steps(config);
    parts["model"] = sentencepiece::bpe(&model.texts().collect::<Vec<_>>(), "<unk>", true);
    Definition { parts, special: marked_pieces(model, &[Piece::CONTROL, Piece::USER_DEFINED]) }
}

pub(super) fn llama_steps(config: &JsonObject) -> Value {
    let adds_space = flag(config, "add_prefix_space", true);
    let scheme = match (adds_space, flag(config, "legacy", false)) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    json!({
        "pre_tokenizer": metaspace(scheme, false),
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0}
        ]}
    })
}

fn nllb(file: &Source, config: &JsonObject) -> Result<Definition> {
    /// fairseq's first four ids, which take the place of SentencePiece's first three.
    const FIRST: [&str; 4] = ["<s>", "<pad>", "</s>", "<unk>"];
    let model = PieceModel::read(file)?;
    let mut pieces: Vec<_> = FIRST.into_iter().chain(model.texts().filter(|text| !FIRST.contains(text))).collect();
    if !special_tokens::numbered(config).any(|(_, text)| is_nllb_code(text)) {
        let codes: Vec<_> = special_tokens::extra(config).filter(|text| is_nllb_code(text)).collect();
        if codes.is_empty() {
            return Err(Error::NotFound(format!(
                "no file beside {} lists NLLB's language codes. Put the model's tokenizer.json or \
                 special_tokens_map.json there",
                file.path.display()
            )));
        }
        pieces.extend(codes);
    }
    let single_spaces = json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "});
    let parts = json!({
        "model": sentencepiece::bpe(&pieces, "<unk>", false),
        "normalizer": model.character_map().map(|map| json!({"type": "Sequence", "normalizers": [map, single_spaces]})),
        "pre_tokenizer": metaspace("always", true),
        "decoder": metaspace("always", true)
    });
    Ok(Definition { parts, special: Vec::new() })
}

fn look_up(vocabulary: &JsonObject, special: Vec<Value>) -> Definition {
    Definition { parts: json!({"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}}), special }
}

fn marian(file: &Source, config: &JsonObject) -> Result<Definition> {
    if flag(config, "separate_vocabs", false) {
        return Err(Error::Invalid(format!(
            "{} holds only the source language's ids (separate_vocabs), which hasten cannot use. Choose a Marian \
             model with one vocabulary",
            file.path.display()
        )));
    }
    Ok(look_up(&parse_object(&file.path, &file.bytes)?, Vec::new()))
}

fn m2m100(file: &Source, config: &JsonObject) -> Result<Definition> {
    let mut vocabulary = parse_object(&file.path, &file.bytes)?;
    let is_wmt21 = config.get("language_codes").is_some_and(|set| set == "wmt21");
    let codes = if is_wmt21 { WMT21_CODES.to_vec() } else { language_names::m2m100_codes().collect() };
    let tokens: Vec<_> = codes.iter().map(|code| format!("__{code}__")).collect();
    vocabulary.extend(tokens.iter().cloned().zip((vocabulary.len()..).map(Value::from)));
    Ok(look_up(&vocabulary, tokens.into_iter().map(Value::from).collect()))
}

fn word_piece(file: &Source, config: &JsonObject) -> Result<Definition> {
    let parts = json!({
        "model": {
            "type": "WordPiece", "vocab": sentencepiece::numbered(file.text()?.lines().map(str::trim_end)),
            "unk_token": special_tokens::named(config, "unk_token").unwrap_or("[UNK]"),
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100
        },
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": flag(config, "tokenize_chinese_chars", true),
            "lowercase": flag(config, "do_lower_case", true)
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true}
    });
    Ok(Definition { parts, special: Vec::new() })
}

fn byte_level(vocabulary: &Source, merges: &Source, config: &JsonObject) -> Result<Definition> {
    let merges: Vec<_> =
        merges.text()?.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let mut parts = byte_level_steps(config);
    parts["model"] =
        json!({"type": "BPE", "vocab": parse_object(&vocabulary.path, &vocabulary.bytes)?, "merges": merges});
    Ok(Definition { parts, special: Vec::new() })
}

pub(super) fn byte_level_steps(config: &JsonObject) -> Value {
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": flag(config, "add_prefix_space", false), "trim_offsets": true});
    json!({"pre_tokenizer": bytes, "decoder": bytes})
}

/// `letters` is the inside of a character class.
pub(super) fn qwen_steps(config: &JsonObject, letters: &str) -> Value {
    let pieces = [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        &format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"),
        r"\p{N}",
        &format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*"),
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ];
    let split =
        json!({"type": "Split", "pattern": {"Regex": pieces.join("|")}, "behavior": "Isolated", "invert": false});
    let mut bytes = byte_level_steps(config)["decoder"].take();
    bytes["use_regex"] = false.into();
    json!({
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
    })
}
