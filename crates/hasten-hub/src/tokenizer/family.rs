//! Which of transformers' tokenizer classes a model uses, where that decides how its files are read.

use crate::files::JsonObject;
use crate::{ModelFiles, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    T5,
    Llama,
    Nllb,
    M2m100,
    Marian,
    Bert,
    Gpt2,
    Roberta,
}

/// Each class, with the `model_type` that implies it.
const CLASSES: [(&str, &str, Family); 10] = [
    ("T5Tokenizer", "t5", Family::T5),
    ("LlamaTokenizer", "llama", Family::Llama),
    ("NllbTokenizer", "nllb-moe", Family::Nllb),
    ("M2M100Tokenizer", "m2m_100", Family::M2m100),
    ("MarianTokenizer", "marian", Family::Marian),
    ("BertTokenizer", "bert", Family::Bert),
    ("DistilBertTokenizer", "distilbert", Family::Bert),
    ("GPT2Tokenizer", "gpt2", Family::Gpt2),
    ("RobertaTokenizer", "roberta", Family::Roberta),
    ("BartTokenizer", "bart", Family::Roberta),
];

impl Family {
    /// The files that define it in place of a tokenizer.json.
    pub(super) fn files(self) -> &'static [&'static str] {
        match self {
            Self::T5 => &["spiece.model"],
            Self::Llama => &["tokenizer.model"],
            Self::Nllb => &["sentencepiece.bpe.model"],
            Self::M2m100 => &["vocab.json", "sentencepiece.bpe.model"],
            Self::Marian => &["vocab.json", "source.spm", "target.spm"],
            Self::Bert => &["vocab.txt"],
            Self::Gpt2 | Self::Roberta => &["vocab.json", "merges.txt"],
        }
    }

    /// Whether transformers reads only [`Self::files`], even beside a tokenizer.json.
    pub(super) fn has_no_definition(self) -> bool {
        matches!(self, Self::Marian | Self::M2m100)
    }

    /// The class's defaults, by role.
    pub(super) fn special_tokens(self) -> &'static [(&'static str, &'static str)] {
        const START: (&str, &str) = ("bos_token", "<s>");
        const END: (&str, &str) = ("eos_token", "</s>");
        const UNKNOWN: (&str, &str) = ("unk_token", "<unk>");
        const PADDING: (&str, &str) = ("pad_token", "<pad>");
        const SEPARATOR: (&str, &str) = ("sep_token", "</s>");
        const TEXT_END: &str = "<|endoftext|>";
        match self {
            Self::T5 | Self::Marian => &[END, UNKNOWN, PADDING],
            Self::Llama => &[START, END, UNKNOWN],
            Self::M2m100 => &[START, END, UNKNOWN, PADDING, SEPARATOR],
            Self::Nllb | Self::Roberta => {
                &[START, END, UNKNOWN, PADDING, SEPARATOR, ("cls_token", "<s>"), ("mask_token", "<mask>")]
            }
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Gpt2 => &[("bos_token", TEXT_END), ("eos_token", TEXT_END), ("unk_token", TEXT_END)],
        }
    }

    /// By `tokenizer_class`, in the tokenizer's config or the model's, else by `model_type`.
    pub(super) fn of(
        files: &ModelFiles,
        config: &JsonObject,
        model_type: Option<&str>,
    ) -> Result<Option<(&'static str, Self)>> {
        let named = |object: &JsonObject| Some(object.get("tokenizer_class")?.as_str()?.to_owned());
        let class = match named(config) {
            None => named(&files.json("config.json")?.unwrap_or_default()),
            class => class,
        };
        let found = CLASSES.iter().find(|(known_class, known_type, _)| match &class {
            Some(class) => class.trim_end_matches("Fast") == *known_class,
            None => model_type == Some(known_type),
        });
        Ok(found.map(|&(class, _, family)| (class, family)))
    }
}
