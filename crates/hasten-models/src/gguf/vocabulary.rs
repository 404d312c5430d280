//! The tokenizer's keys, chosen so that llama.cpp gives a prompt the ids that hasten gives it, and stops where it stops.

use hasten::{Error, Result};
use serde::Deserialize;

use super::cannot_export;
use super::file::Metadata;
use super::pieces::{AddedToken, Definition, Pieces, TokenType};
use super::pre_tokenizers::{PrefixSpace, TokenizerKind, recognize};
use crate::{Pretrained, hub_error};

/// The keys for the tokens that end an answer.
const STOP_KEYS: [&str; 3] = ["eos_token_id", "eot_token_id", "eom_token_id"];
/// llama.cpp stops at these whatever the keys say.
const KNOWN_STOPS: [&str; 8] =
    ["</s>", "<end_of_turn>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"];
/// In a model that is named after Phi-3, llama.cpp drops the whitespace after each added token but these.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];
/// Any of these in `general.name` changes how llama.cpp matches added tokens.
const SPECIAL_NAMES: [&str; 3] = ["phi3", "phi-3", "modern-bert"];

/// How a model is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptKind {
    /// Through its own chat template, which writes every special token itself.
    OwnTemplate,
    /// As `User: …` and `Assistant: …`, after the tokenizer's start token.
    PlainChat,
    /// With one text, after the start token.
    Text,
}

/// How a model is asked, with an example.
#[derive(Clone, Copy)]
pub struct GgufPrompt<'a> {
    /// How it is asked.
    pub kind: PromptKind,
    /// A prompt, as hasten writes it.
    pub sample: &'a str,
}

/// A tokenizer as llama.cpp will run it.
#[derive(Default)]
pub struct GgufVocabulary {
    /// Without `tokenizer.ggml.` before each.
    pub(super) keys: Metadata,
    strips_as_phi3: bool,
    /// What llama.cpp gives a chat template as `bos_token`, if the file says.
    pub bos_token: Option<String>,
    /// What it gives as `eos_token`.
    pub eos_token: Option<String>,
    /// Whether it starts every prompt with `bos_token`.
    pub adds_bos: bool,
    /// Whether a template must write the space that the tokenizer adds at a text's start.
    pub needs_leading_space: bool,
    /// The added tokens that end an answer.
    pub stop_texts: Vec<String>,
    /// Where llama.cpp's ids can differ.
    pub notices: Vec<String>,
}

/// What the keys are made from.
struct Sources<'a> {
    model: &'a Pretrained,
    prompt: GgufPrompt<'a>,
    kind: TokenizerKind,
    definition: Definition,
    pieces: Pieces,
}

fn lacks(model: &Pretrained, part: &str) -> Error {
    cannot_export(model.base_name(), &format!("llama.cpp has no equal for its tokenizer's {part}"))
}

impl GgufVocabulary {
    pub(super) fn new(model: &Pretrained, prompt: GgufPrompt) -> Result<Self> {
        let json = model.tokenizer().definition().map_err(hub_error)?;
        let kind = recognize(&json).map_err(|part| lacks(model, &part))?;
        let definition = Definition::deserialize(json).map_err(|error| Error::Other(error.into()))?;
        let pieces = Pieces::new(&definition, kind, model.vocab_size()).map_err(|part| lacks(model, &part))?;
        let sources = Sources { model, prompt, kind, definition, pieces };

        let mut vocabulary = Self::default();
        let pieces = &sources.pieces;
        vocabulary.keys.set("tokens", &pieces.texts);
        vocabulary.keys.set("token_type", &pieces.types.iter().map(|kind| *kind as i32).collect::<Vec<_>>());
        vocabulary.keys.set("merges", &pieces.merge_lines());
        match kind {
            TokenizerKind::ByteLevel { pre, composes } => vocabulary.set_byte_level(pre, composes),
            TokenizerKind::SentencePiece { prefix_space, .. } => {
                vocabulary.set_sentencepiece(&sources)?;
                vocabulary.set_prefix_space(&sources, prefix_space)?;
            }
        }
        vocabulary.check_added_tokens(&sources)?;
        vocabulary.set_special_tokens(&sources)?;
        vocabulary.set_stop_tokens(&sources)?;
        Ok(vocabulary)
    }

    /// The `general.name` for a model that is called `name`.
    pub(super) fn general_name(&self, name: &str) -> String {
        let lowercase = name.to_lowercase();
        if self.strips_as_phi3 {
            format!("{name} (phi3)")
        } else if SPECIAL_NAMES.iter().any(|special| lowercase.contains(special)) {
            "model".to_owned()
        } else {
            name.to_owned()
        }
    }

    fn set_byte_level(&mut self, pre: &str, composes: bool) {
        self.keys.set("model", "gpt2");
        self.keys.set("pre", pre);
        if composes {
            self.notice("llama.cpp does not normalise to NFC, so a letter with a separate accent gets other ids there");
        }
        if ["tekken", "gpt-4o"].contains(&pre) {
            self.notice(
                "llama.cpp splits words by case only in ASCII, and at combining marks, so some words in other scripts \
                 get other ids there",
            );
        }
    }

    fn set_sentencepiece(&mut self, sources: &Sources) -> Result<()> {
        let Sources { model, definition, pieces, .. } = sources;
        self.keys.set("model", "llama");
        self.keys.set("pre", "default");
        self.keys.set("scores", &pieces.scores());
        if !definition.model.byte_fallback || !pieces.has_all_bytes() {
            self.notice("the tokenizer has no byte fallback, so llama.cpp may fail on a character that it lacks");
        }
        let unlike = pieces.made_without_merge();
        if let Some(example) = unlike.first() {
            let count = unlike.len();
            if count * 100 > pieces.texts.len() {
                return Err(lacks(
                    model,
                    &format!("merges: it would make {count} tokens otherwise, such as {example:?}"),
                ));
            }
            self.notice(&format!("llama.cpp may make {count} tokens where the merges do not, such as {example:?}"));
        }
        Ok(())
    }

    /// llama.cpp adds a space to every stretch of text, or to none.
    fn set_prefix_space(&mut self, sources: &Sources, prefix_space: PrefixSpace) -> Result<()> {
        let GgufPrompt { kind, sample } = sources.prompt;
        let tokens = &sources.definition.added_tokens;
        let adds_space = match prefix_space {
            PrefixSpace::Never => false,
            PrefixSpace::Every => true,
            // A conversation has text after its special tokens, which must gain no space.
            PrefixSpace::First if kind != PromptKind::Text => {
                let starts_with_token = tokens.iter().any(|token| sample.starts_with(&token.content));
                self.needs_leading_space = !starts_with_token && !sample.starts_with(' ');
                self.notice("in llama.cpp, start a prompt with a space if it does not go through the chat template");
                false
            }
            PrefixSpace::First => {
                self.notice("llama.cpp adds a space after each added token, and before a text that starts with one");
                true
            }
            PrefixSpace::EveryWithout => {
                let has_space_after = |token: &AddedToken| sample.contains(&format!("{} ", token.content));
                if sample.starts_with(' ') || tokens.iter().any(has_space_after) {
                    return Err(lacks(sources.model, "prepend_scheme, always, and would double a space of the prompt"));
                }
                self.notice("llama.cpp doubles a space that starts a text or follows an added token");
                true
            }
        };
        self.keys.set("add_space_prefix", &adds_space);
        Ok(())
    }

    /// A GGUF file cannot say that a token swallows the whitespace around it. That must not change the prompt's frame.
    fn check_added_tokens(&mut self, sources: &Sources) -> Result<()> {
        let Sources { model, prompt, kind, definition, pieces } = sources;
        let (tokens, beyond): (Vec<_>, Vec<_>) =
            definition.added_tokens.iter().partition(|token| (token.id as usize) < pieces.texts.len());
        if let Some(token) = beyond.first() {
            self.notice(&format!("tokens that the model has no row for are left out, such as {:?}", token.content));
        }

        let has_phi3_tokens = PHI3_UNSTRIPPED.iter().chain(&["</s>"]).all(|text| pieces.id(text).is_some());
        self.strips_as_phi3 = has_phi3_tokens && tokens.iter().any(|token| token.rstrip);
        let prepends = matches!(kind, TokenizerKind::SentencePiece { prefix_space: PrefixSpace::Every, .. });
        let mut unlike = Vec::new();
        for token in tokens {
            let text = token.content.as_str();
            let has_unlike_rstrip = token.rstrip != (self.strips_as_phi3 && !PHI3_UNSTRIPPED.contains(&text));
            for (at, _) in prompt.sample.match_indices(text) {
                let has_space_before = prompt.sample[..at].ends_with(char::is_whitespace);
                let has_space_after = prompt.sample[at + text.len()..].starts_with(char::is_whitespace);
                if (token.lstrip && has_space_before) || (has_unlike_rstrip && has_space_after) {
                    return Err(lacks(model, &format!("lstrip or rstrip of {text:?}, which changes the prompt")));
                }
            }
            if token.lstrip || has_unlike_rstrip || token.single_word || (token.normalized && prepends) {
                unlike.push(text);
            }
        }
        if let Some(example) = unlike.first() {
            self.notice(&format!(
                "llama.cpp treats the spaces around some added tokens otherwise, such as {example:?}"
            ));
        }
        Ok(())
    }

    fn set_special_tokens(&mut self, sources: &Sources) -> Result<()> {
        let Sources { model, prompt, pieces, .. } = sources;
        let id_of = |role| pieces.id(model.tokenizer().special_token(role)?);
        let start_token = match model.tokenizer().start_tokens().map_err(hub_error)?[..] {
            [] => None,
            [id] if (id as usize) < pieces.texts.len() => Some(id),
            _ => return Err(lacks(model, "post_processor, which starts a text with other than one known token")),
        };
        if let Some(id) = start_token.or_else(|| id_of("bos_token")) {
            let text = &pieces.texts[id as usize];
            // llama.cpp takes the token off a template's text when it adds one itself.
            let is_in_prompts = prompt.kind != PromptKind::OwnTemplate || prompt.sample.starts_with(text);
            self.adds_bos = start_token.is_some() && is_in_prompts;
            self.bos_token = Some(text.clone());
            self.keys.set("bos_token_id", &id);
        }
        self.keys.set("add_bos_token", &self.adds_bos);
        self.keys.set("add_eos_token", &false);
        for (role, key) in [("unk_token", "unknown_token_id"), ("pad_token", "padding_token_id")] {
            if let Some(id) = id_of(role) {
                self.keys.set(key, &id);
            }
        }
        Ok(())
    }

    fn set_stop_tokens(&mut self, sources: &Sources) -> Result<()> {
        let Sources { model, pieces, .. } = sources;
        let mut stops = model.generation()?.eos_token_ids;
        stops.extend(&model.usage().end_tokens);
        stops.retain(|id| (*id as usize) < pieces.texts.len());
        let text_of = |id: u32| pieces.texts[id as usize].as_str();
        // The tokenizer's own comes first, and then those that need a key.
        stops.sort_by_key(|&id| (Some(id) != model.end_token(), KNOWN_STOPS.contains(&text_of(id)), id));
        stops.dedup();
        let Some(&first) = stops.first() else {
            return Err(cannot_export(model.base_name(), "it has no eos_token, so llama.cpp would stop at any other"));
        };
        self.eos_token = Some(text_of(first).to_owned());

        for (key, id) in STOP_KEYS.iter().zip(&stops) {
            self.keys.set(key, id);
        }
        if let Some(&id) = stops.iter().skip(STOP_KEYS.len()).find(|id| !KNOWN_STOPS.contains(&text_of(**id))) {
            self.notice(&format!("a GGUF file names three stop tokens, so llama.cpp goes on after {:?}", text_of(id)));
        }
        // Ollama's own engine reads this list.
        self.keys.set("eos_token_ids", &stops.iter().map(|id| *id as i32).collect::<Vec<_>>());
        stops.retain(|id| matches!(pieces.types[*id as usize], TokenType::Control | TokenType::UserDefined));
        self.stop_texts = stops.into_iter().map(|id| text_of(id).to_owned()).collect();
        Ok(())
    }

    fn notice(&mut self, text: &str) {
        self.notices.push(text.to_owned());
    }
}
