//! Finding the columns of preferences and of rated answers. A problem is worded to follow "line N".

use hasten_data::Record;
use serde_json::Value;

use super::Reading;
use super::columns::{describe, find, is_blank, kind_of, missing, shortened, value};
use super::shape::{Shape, holds_messages};
use super::unused::is_identifier;

/// Words in the names of the two answers' columns.
const PREFERRED: [&str; 3] = ["chosen", "preferred", "winner"];
const REJECTED: [&str; 3] = ["rejected", "dispreferred", "loser"];
/// Words in the names of columns that say something about an answer, such as `chosen_model`.
const ABOUT_AN_ANSWER: [&str; 10] =
    ["score", "scores", "rating", "reward", "model", "source", "id", "label", "logps", "length"];
const PROMPTS: [&str; 8] =
    ["prompt", "conversations", "conversation", "messages", "instruction", "question", "query", "input"];
/// LLaMA-Factory's older Alpaca form. Nothing is inferred from it, since such a list may also hold two right answers.
pub(super) const OUTPUTS: [&str; 2] = ["output.0", "output.1"];
/// The columns that say whether an answer is good, as TRL and LLaMA-Factory name them.
const VERDICT_COLUMNS: [&str; 4] = ["label", "kto_tag", "desirable", "thumbs_up"];
const GOOD_WORDS: [&str; 8] = ["true", "1", "1.0", "yes", "good", "desirable", "correct", "chosen"];
const BAD_WORDS: [&str; 8] = ["false", "0", "0.0", "no", "bad", "undesirable", "incorrect", "rejected"];

/// The columns that the user has named for an objective.
#[derive(Clone, Debug, Default)]
pub(crate) struct NamedColumns {
    pub(crate) rejected: Option<String>,
    pub(crate) label: Option<String>,
}

/// The column whose name is one of `words`, or else the first that has one in its name and holds an answer.
fn answer_column(record: &Record, words: [&str; 3]) -> Option<String> {
    if let Some(name) = words.into_iter().find(|name| find(record, name).is_some()) {
        return Some(name.to_owned());
    }
    let is_answer = |name: &str, value: &Value| {
        let name = name.to_lowercase();
        let has_any = |words: &[&str]| name.split(['_', '-', ' ']).any(|word| words.contains(&word));
        has_any(&words) && !has_any(&ABOUT_AN_ANSWER) && (value.is_string() || holds_messages(value))
    };
    record.iter().find(|(name, value)| is_answer(name, value)).map(|(name, _)| name.clone())
}

/// The columns of a chosen and a rejected answer.
pub(crate) fn preference_columns(record: &Record) -> Option<(String, String)> {
    answer_column(record, PREFERRED).zip(answer_column(record, REJECTED))
}

/// The column that says whether the record's answer is good.
pub(crate) fn verdict_column(record: &Record) -> Option<&'static str> {
    VERDICT_COLUMNS.into_iter().find(|name| verdict(record, name).is_ok())
}

/// Whether the record's answer is good.
pub(super) fn verdict(record: &Record, column: &str) -> Result<bool, String> {
    let written = match value(record, column)? {
        Value::String(text) => text.trim().to_lowercase(),
        plain @ (Value::Bool(_) | Value::Number(_)) => plain.to_string(),
        other => return Err(format!("has {} in `{column}`, where true or false is needed.", kind_of(other))),
    };
    if GOOD_WORDS.contains(&written.as_str()) {
        return Ok(true);
    }
    if BAD_WORDS.contains(&written.as_str()) {
        return Ok(false);
    }
    Err(format!("has {:?} in `{column}`, where true or false is needed, or 1 or 0.", shortened(&written)))
}

/// The shapes of the chosen and the rejected answer, each with the prompt.
pub(super) fn preference_shapes(first: &Record, reading: &Reading) -> Result<[Shape; 2], String> {
    let listed = find(first, OUTPUTS[1]).map(|_| OUTPUTS.map(str::to_owned).into());
    let chosen = reading.usage.target.clone().or_else(|| answer_column(first, PREFERRED));
    let rejected = reading.columns.rejected.clone().or_else(|| answer_column(first, REJECTED));
    let Some((chosen, rejected)) = chosen.zip(rejected).or(listed) else {
        return Err(format!(
            "has {}. Name the better answer's with --target COLUMN, and the worse one's with --rejected COLUMN.",
            describe(first)
        ));
    };
    let named_prompt = reading.usage.source.first().map(String::as_str);
    if let Some(name) = named_prompt.into_iter().chain([&*chosen, &*rejected]).find(|name| find(first, name).is_none())
    {
        return Err(format!("{} Name the columns with --source, --target and --rejected.", missing(first, name)));
    }

    let has_messages = |name: &str| find(first, name).is_some_and(holds_messages);
    let is_prompt = |name: &&str| find(first, name).is_some() && *name != chosen && *name != rejected;
    // Beside whole conversations, `messages` is only a copy of the chosen one.
    let is_copy = |name: &&str| find(first, name) == find(first, &chosen);
    let prompt = named_prompt.or(PROMPTS.into_iter().filter(is_prompt).find(|name| !is_copy(name)));
    if prompt.is_none() && !has_messages(&chosen) {
        check_prompt_is_in_answers(first, &chosen, &rejected)?;
    }
    let is_chat = has_messages(&chosen) || has_messages(&rejected) || prompt.is_some_and(has_messages);
    Ok([chosen, rejected].map(|answer| match prompt {
        Some(prompt) if is_chat => Shape::Chat { source: prompt.to_owned(), target: Some(answer) },
        Some("instruction") if named_prompt.is_none() => Shape::Alpaca { target: answer },
        Some(prompt) => Shape::Pair { source: prompt.to_owned(), target: answer },
        None if is_chat => Shape::Chat { source: answer, target: None },
        None => Shape::Text(answer),
    }))
}

/// Two texts with no prompt beside them must begin with it, and no other column may look more like one.
fn check_prompt_is_in_answers(first: &Record, chosen: &str, rejected: &str) -> Result<(), String> {
    let text = |column: &str| find(first, column).and_then(Value::as_str).unwrap_or_default();
    let shared = text(chosen).chars().zip(text(rejected).chars()).take_while(|(left, right)| left == right).count();
    let is_answer = |value: &Value| [chosen, rejected].iter().any(|answer| find(first, answer) == Some(value));
    let could_be_prompt = |name: &str, value: &Value| {
        !is_answer(value) && !is_identifier(name) && value.as_str().is_some_and(|text| text.chars().count() > shared)
    };
    if shared > 0 && !first.iter().any(|(name, value)| could_be_prompt(name, value)) {
        return Ok(());
    }
    Err(format!(
        "has {}, and none is known to be the prompt. Name it with --source COLUMN. If `{chosen}` and `{rejected}` both \
         begin with their prompt, remove the other columns of text.",
        describe(first)
    ))
}

/// In a file whose first record has its prompt in the answers, a later one's own prompt would be lost.
pub(super) fn check_has_no_prompt(record: &Record, chosen: &str) -> Result<(), String> {
    let answer = find(record, chosen).and_then(Value::as_str).unwrap_or_default();
    let is_lost = |prompt: &Value| !is_blank(prompt) && !prompt.as_str().is_some_and(|text| answer.starts_with(text));
    match PROMPTS.into_iter().find(|name| find(record, name).is_some_and(is_lost)) {
        Some(name) => Err(format!("has `{name}`, which the first record lacks. Give every record its prompt there.")),
        None => Ok(()),
    }
}

/// Refuses a better and a worse answer where answers are to be learnt, since any guess could train the wrong one.
pub(super) fn check_is_no_preference(record: &Record) -> Result<(), String> {
    let named = |words: [&str; 3]| {
        let has_word = |name: &str| name.to_lowercase().split(['_', '-', ' ']).any(|word| words.contains(&word));
        record.iter().find(|(name, value)| has_word(name) && !is_blank(value)).map(|(name, _)| shortened(name))
    };
    let Some((chosen, rejected)) = named(PREFERRED).zip(named(REJECTED)) else { return Ok(()) };
    let flags = match PROMPTS.into_iter().find(|name| find(record, name).is_some()) {
        Some(prompt) => format!("--source {prompt} --target {chosen}"),
        None => format!("--source {chosen}"),
    };
    Err(format!(
        "has `{chosen}` and `{rejected}`, so it is preference data, which `finetune --objective dpo` learns from. To \
         take the chosen answers alone, pass {flags}."
    ))
}
