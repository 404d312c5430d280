//! Which of llama.cpp's tokenizers does what a tokenizer.json's steps do. llama.cpp runs no steps from the file: it has
//! a fixed list, by name.

use serde_json::Value;

/// What SentencePiece writes for a space.
pub(super) const SPACE: &str = "▁";

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WHITESPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy)]
pub(super) enum TokenizerKind {
    /// GPT-2's BPE on bytes.
    ByteLevel {
        /// llama.cpp's name for the way in which words are split.
        pre: &'static str,
        /// Whether it composes characters (NFC) first, which llama.cpp cannot.
        composes: bool,
    },
    /// BPE on the characters of a whole text.
    SentencePiece {
        prefix_space: PrefixSpace,
        /// Whether the vocabulary has [`SPACE`] in place of each space.
        escapes_spaces: bool,
    },
}

/// Which of the stretches between a text's added tokens gain a space at their start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PrefixSpace {
    Never,
    /// llama.cpp's only way to add one.
    Every,
    /// Each that does not start with one.
    EveryWithout,
    /// The one that starts the text, unless it has one.
    First,
}

/// The error names the part that llama.cpp has no equal for.
pub(super) fn recognize(definition: &Value) -> Result<TokenizerKind, String> {
    let model = &definition["model"];
    if model["type"] != "BPE" {
        return Err(format!("model, {}", model["type"]));
    }
    for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
        if model[key].as_str().is_some_and(|affix| !affix.is_empty()) {
            return Err(key.to_owned());
        }
    }
    let normalizers = steps(&definition["normalizer"], "normalizers");
    let pre_tokenizers = steps(&definition["pre_tokenizer"], "pretokenizers");
    let ignore_merges = model["ignore_merges"] == true;
    if pre_tokenizers.iter().any(|step| step["type"] == "ByteLevel") {
        return byte_level(&normalizers, &pre_tokenizers, ignore_merges);
    }
    if ignore_merges {
        return Err("ignore_merges".to_owned());
    }
    sentencepiece(&normalizers, &pre_tokenizers)
}

/// The steps of a normalizer or a pre-tokenizer, with its sequences flattened.
fn steps<'a>(step: &'a Value, list_key: &str) -> Vec<&'a Value> {
    match step[list_key].as_array() {
        Some(list) => list.iter().flat_map(|step| steps(step, list_key)).collect(),
        None if step.is_null() => Vec::new(),
        None => vec![step],
    }
}

fn named(part: &str, steps: &[&Value]) -> String {
    let steps: Vec<String> = steps.iter().map(ToString::to_string).collect();
    format!("{part}, {}", steps.join(" and "))
}

fn byte_level(normalizers: &[&Value], pre_tokenizers: &[&Value], ignore_merges: bool) -> Result<TokenizerKind, String> {
    let composes = match normalizers {
        [] => false,
        [only] if only["type"] == "NFC" => true,
        _ => return Err(named("normalizer", normalizers)),
    };
    let is_bytes = |step: &Value, use_regex: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] == false && step["use_regex"] == use_regex
    };
    let splits_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
    let pre = match pre_tokenizers {
        [bytes] if is_bytes(bytes, true) && !ignore_merges => Some("gpt-2"),
        [digits, bytes] if splits_digits(digits) && is_bytes(bytes, true) && !ignore_merges => Some("smollm"),
        [split, bytes] if is_bytes(bytes, false) => name_of_split(split, ignore_merges),
        _ => None,
    };
    match pre {
        Some(pre) => Ok(TokenizerKind::ByteLevel { pre, composes }),
        None => Err(format!("{}, with ignore_merges {ignore_merges}", named("pre_tokenizer", pre_tokenizers))),
    }
}

/// The name also decides whether a word that is in the vocabulary skips the merges.
fn name_of_split(split: &Value, ignore_merges: bool) -> Option<&'static str> {
    // Each of these patterns matches all of a text, so keeping only the matches is the same as isolating them.
    let keeps_matches = split["behavior"] == "Isolated" || (split["behavior"] == "Removed" && split["invert"] == true);
    if split["type"] != "Split" || !keeps_matches {
        return None;
    }
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let by_letters = |letters: &str, word: &str, digits: &str| {
        format!(r"{CONTRACTIONS}|{lead}{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{WHITESPACE}")
    };
    let by_case = |ending: &str, digits: &str| {
        let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let words = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
        format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}")
    };
    let known = [
        ("llama-bpe", true, by_letters(r"\p{L}", r"\p{L}", r"\p{N}{1,3}")),
        ("dbrx", false, by_letters(r"\p{L}", r"\p{L}", r"\p{N}{1,3}")),
        ("qwen2", false, by_letters(r"\p{L}", r"\p{L}", r"\p{N}")),
        ("qwen35", false, by_letters(r"\p{L}\p{M}", r"[\p{L}\p{M}]", r"\p{N}")),
        ("tekken", true, by_case("", r"\p{N}")),
        ("gpt-4o", false, by_case(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}")),
    ];
    // hasten writes Qwen2's letters as a class of one.
    let regex = split["pattern"]["Regex"].as_str()?.replace(r"?[\p{L}]+", r"?\p{L}+");
    let found = known.into_iter().find(|(_, ignores, pattern)| *ignores == ignore_merges && *pattern == regex);
    found.map(|(name, ..)| name)
}

fn sentencepiece(normalizers: &[&Value], pre_tokenizers: &[&Value]) -> Result<TokenizerKind, String> {
    let escapes = |step: &Value| step["pattern"]["String"] == " " && step["content"] == SPACE;
    let (prefix_space, escapes_spaces) = match normalizers {
        [] => (PrefixSpace::Never, false),
        [replace] if escapes(replace) => (PrefixSpace::Never, true),
        [prepend, replace] if prepend["prepend"] == SPACE && escapes(replace) => (PrefixSpace::Every, true),
        _ => return Err(named("normalizer", normalizers)),
    };
    match pre_tokenizers {
        [] => Ok(TokenizerKind::SentencePiece { prefix_space, escapes_spaces }),
        // Gemma's splits at spaces, of which the normalizer has left none.
        [split] if escapes_spaces && split["pattern"]["String"] == " " && split["invert"] == false => {
            Ok(TokenizerKind::SentencePiece { prefix_space, escapes_spaces })
        }
        [metaspace] if normalizers.is_empty() && metaspace["replacement"] == SPACE && metaspace["split"] == false => {
            let prefix_space = match metaspace["prepend_scheme"].as_str() {
                Some("always") => PrefixSpace::EveryWithout,
                Some("first") => PrefixSpace::First,
                _ => PrefixSpace::Never,
            };
            Ok(TokenizerKind::SentencePiece { prefix_space, escapes_spaces: true })
        }
        _ => Err(named("pre_tokenizer", pre_tokenizers)),
    }
}
