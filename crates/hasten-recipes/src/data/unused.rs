//! The columns of a record that are not trained on, and whether they change what the record means.

use hasten_data::Record;
use serde_json::Value;

use super::columns::{find, is_blank, shortened};
use super::conversation::{CONTEXT, Context};
use super::remarks::{Remark, Remarks};

/// The columns that say how good a record's answer is.
const RATINGS: [&str; 15] = [
    "label",
    "labels",
    "kto_tag",
    "rating",
    "reward",
    "score",
    "desirable",
    "thumbs_up",
    "thumbs_down",
    "correct",
    "is_correct",
    "correctness",
    "helpfulness",
    "overall_score",
    "reward_score",
];
/// A rating in words.
const VERDICTS: [&str; 12] = [
    "true",
    "false",
    "yes",
    "no",
    "good",
    "bad",
    "desirable",
    "undesirable",
    "correct",
    "incorrect",
    "chosen",
    "rejected",
];
/// Words in the names of other columns that a record cannot be understood without.
const MEANINGFUL: [&str; 30] = [
    "answer",
    "answers",
    "audio",
    "audios",
    "choices",
    "chosen",
    "completion",
    "context",
    "conversations",
    "cot",
    "documents",
    "image",
    "images",
    "input",
    "instruction",
    "label",
    "messages",
    "options",
    "output",
    "prompt",
    "question",
    "rationale",
    "reasoning",
    "rejected",
    "response",
    "system",
    "thinking",
    "video",
    "videos",
    "weight",
];
const IDENTIFIERS: [&str; 5] = ["id", "idx", "index", "uid", "uuid"];

/// The columns that are trained on. Any other column of a record gets a remark.
pub(super) struct Used(Vec<String>);

impl Used {
    pub(super) fn new<'a>(columns: impl IntoIterator<Item = &'a str>) -> Self {
        Self(columns.into_iter().map(str::to_lowercase).collect())
    }

    pub(super) fn remark_on_others(&self, record: &Record, context: &Context, remarks: &mut Remarks) {
        for (name, value) in record {
            if !context.has(&name.trim().to_lowercase()) {
                self.remark_on(name, value, remarks);
            }
        }
    }

    fn remark_on(&self, path: &str, value: &Value, remarks: &mut Remarks) {
        let folded = path.trim().to_lowercase();
        if self.0.contains(&folded) || is_blank(value) || is_identifier(&folded) {
            return;
        }
        if self.0.iter().any(|used| used.strip_prefix(&folded).is_some_and(|rest| rest.starts_with('.'))) {
            for (name, inner) in value.as_object().into_iter().flatten() {
                self.remark_on(&format!("{}.{name}", path.trim()), inner, remarks);
            }
            return;
        }
        let mut words = folded.split(|character: char| !character.is_alphanumeric());
        let is_reference = words.clone().next_back().is_some_and(is_identifier);
        let is_known = CONTEXT.contains(&folded.as_str()) || RATINGS.contains(&folded.as_str());
        let is_meaningful = is_known || words.any(|word| MEANINGFUL.contains(&word) || RATINGS.contains(&word));
        let name = shortened(path);
        remarks.insert(if is_meaningful && !is_reference {
            Remark::MeaningfulColumn(name)
        } else {
            Remark::Column(name)
        });
    }
}

pub(super) fn is_identifier(name: &str) -> bool {
    IDENTIFIERS.contains(&name)
}

/// Refuses an answer that has a rating, since a bad one would be trained like a good one. `flags` name its columns.
pub(super) fn check_is_unrated(record: &Record, flags: &str) -> Result<(), String> {
    let is_rating = |value: &Value| match value {
        Value::Bool(_) | Value::Number(_) => true,
        Value::String(text) => {
            let text = text.trim().to_lowercase();
            text.parse::<f64>().is_ok() || VERDICTS.contains(&text.as_str())
        }
        Value::Array(steps) => steps.first().is_some_and(Value::is_boolean),
        _ => false,
    };
    match RATINGS.into_iter().find(|name| find(record, name).is_some_and(is_rating)) {
        None => Ok(()),
        Some(name) => Err(format!(
            "rates its answer in `{name}`, and finetune would learn the bad answers with the good. Keep only the good \
             rows and remove that column, or to train on every row pass {flags}. To learn from true and false, pass \
             --objective kto --label {name}."
        )),
    }
}
