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
    /// By `tokenizer_class`, in the tokenizer's config or the model's, else by `model_type`.
    pub(super) fn of(files: &ModelFiles, config: &JsonObject) -> Result<Option<(&'static str, Self)>> {
        let text = |object: &JsonObject, key| Some(object.get(key)?.as_str()?.to_owned());
        let (class, model_type) = if let Some(class) = text(config, "tokenizer_class") {
            (Some(class), None)
        } else {
            let model = files.json("config.json")?.unwrap_or_default();
            (text(&model, "tokenizer_class"), text(&model, "model_type"))
        };
        let found = CLASSES.iter().find(|(known_class, known_type, _)| match &class {
            Some(class) => class.trim_end_matches("Fast") == *known_class,
            None => model_type.as_deref() == Some(known_type),
        });
        Ok(found.map(|&(class, _, family)| (class, family)))
    }
}
