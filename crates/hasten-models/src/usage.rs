//! How a model was given its texts in training, which is saved with it so that it is asked the same way later.

use hasten::{Quantization, Result, refuse};
use hasten_hub::ModelFiles;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};

use crate::hub_error;
use crate::json_config::JsonConfig;

pub(crate) const USAGE_FILE: &str = "hasten.json";
const MULTI_LABEL: &str = "multi_label_classification";

/// The content of `hasten.json`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// What stood before each source.
    pub prefix: Option<String>,
    /// The tokenizer's code for the sources' language.
    pub source_lang: Option<String>,
    /// The tokenizer's code for the targets' language.
    pub target_lang: Option<String>,
    /// The columns that the model was given, if they were named.
    pub source: Vec<String>,
    /// The column that the model learnt, if that was named.
    pub target: Option<String>,
    /// Whether conversations were written as `User: …` and `Assistant: …`, for want of a chat template.
    pub plain_chat: bool,
    /// A classifier's outputs.
    pub labels: Option<Labels>,
    /// What stood between the labels in one cell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_separator: Option<String>,
    /// The columns that each said whether an example has the label of their name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub label_columns: Vec<String>,
    /// See [`Self::threshold`]. An `f64` would not be `Eq`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) threshold: Option<Number>,
    /// The system prompt of each conversation that had none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// The variables that the chat template was given.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub chat_template_args: Map<String, Value>,
    /// The tokens that the model learnt to end an answer with, where its base model did not stop at them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub end_tokens: Vec<u32>,
    /// How the frozen weights under an adapter were rounded. The adapter has learnt to make up for just that rounding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    /// The step whose weights these are, if it was chosen for its held-out score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<usize>,
}

/// What a classifier's outputs stand for.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Labels {
    /// These classes, in order.
    Classes(Vec<String>),
    /// One number.
    Value,
    /// These classes, in order, of which an example has any number.
    #[serde(rename = "multi_label")]
    MultiLabel(Vec<String>),
}

impl Usage {
    /// Whether a source or a target column is named.
    pub fn names_columns(&self) -> bool {
        !self.source.is_empty() || self.target.is_some()
    }

    /// The probability from which a multi-label classifier gives a label.
    pub fn threshold(&self) -> f64 {
        self.threshold.as_ref().and_then(Number::as_f64).unwrap_or(0.5)
    }

    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        let Some(keys) = files.json(USAGE_FILE).map_err(hub_error)? else { return Ok(Self::default()) };
        serde_json::from_value(keys.into())
            .or_else(|error| refuse!("{USAGE_FILE} of {}: {error}. Mend it, or remove it.", files.name()))
    }
}

impl Labels {
    /// The classes' names, in order. A number has none.
    pub fn names(&self) -> &[String] {
        match self {
            Self::Classes(names) | Self::MultiLabel(names) => names,
            Self::Value => &[],
        }
    }

    /// Whether an example has any number of the classes, and not just one.
    pub fn is_multi_label(&self) -> bool {
        matches!(self, Self::MultiLabel(_))
    }

    pub(crate) fn num_labels(&self) -> usize {
        match self {
            Self::Classes(names) | Self::MultiLabel(names) => names.len(),
            Self::Value => 1,
        }
    }

    /// The labels of a config that was saved with a head for sequence classification.
    pub(crate) fn of_config(config: &JsonConfig) -> Result<Option<Self>> {
        let classes = config.strings("architectures")?.unwrap_or_default();
        if !classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
            return Ok(None);
        }
        let names = match config.object("id2label")? {
            Some(names) => (0..names.map.len())
                .map(|id| names.required(&id.to_string(), JsonConfig::string))
                .collect::<Result<_>>()?,
            None => vec!["LABEL_0".to_owned(), "LABEL_1".to_owned()],
        };
        let is_multi_label = config.string("problem_type")?.is_some_and(|kind| kind == MULTI_LABEL);
        Ok(match names.len() {
            0 => None,
            _ if is_multi_label => Some(Self::MultiLabel(names)),
            1 => Some(Self::Value),
            _ => Some(Self::Classes(names)),
        })
    }

    /// Makes a config that of a classifier with these labels.
    pub(crate) fn write_to(&self, config: &mut Map<String, Value>) {
        let (names, problem_type) = match self {
            Self::Classes(names) => (names.clone(), "single_label_classification"),
            Self::MultiLabel(names) => (names.clone(), MULTI_LABEL),
            Self::Value => (vec!["LABEL_0".to_owned()], "regression"),
        };
        let family = match config.get("model_type").and_then(Value::as_str) {
            Some("roberta") => "Roberta",
            Some("xlm-roberta") => "XLMRoberta",
            Some("modernbert") => "ModernBert",
            Some("distilbert") => "DistilBert",
            _ => "Bert",
        };
        config.retain(|key, _| !["num_labels", "_num_labels"].contains(&key.as_str()));
        let numbered = || names.iter().cloned().enumerate();
        config.insert("architectures".to_owned(), [format!("{family}ForSequenceClassification")].into());
        config.insert("id2label".to_owned(), numbered().map(|(id, name)| (id.to_string(), name)).collect());
        config.insert("label2id".to_owned(), numbered().map(|(id, name)| (name, id)).collect());
        config.insert("problem_type".to_owned(), problem_type.into());
    }
}
