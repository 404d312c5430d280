//! The rewards that need no Python. Each is from 0 to 1.

use fancy_regex::Regex;
use hasten::torch::printable;
use hasten_data::Record;
use serde::de::IgnoredAny;

use super::answers::AnswerColumn;
use super::numbers::last_number;
use super::{Completion, Group, Progress, Reward, Scored};

/// The tokens at which `length` without a target gives a half.
const BREVITY_SCALE: f64 = 100.0;

pub(super) enum Builtin {
    ExactAnswer(AnswerColumn),
    LastNumber(AnswerColumn),
    Pattern(Regex),
    Length { target: usize },
    Brevity,
    ValidJson,
}

impl Builtin {
    /// `name` is in lower case, with underscores. Gives `None` if no built-in reward has it.
    pub(super) fn parse(name: &str, argument: Option<&str>, target: Option<&str>) -> Result<Option<Self>, String> {
        let builtin = match (name, argument) {
            ("exact_answer" | "exact", column) => {
                Self::ExactAnswer(AnswerColumn::new("exact_answer", column.or(target)))
            }
            ("last_number", column) => Self::LastNumber(AnswerColumn::new("last_number", column.or(target))),
            ("pattern" | "regex", None | Some("")) => {
                return Err("it needs a regular expression, as in `pattern:<answer>.+</answer>`.".to_owned());
            }
            ("pattern" | "regex", Some(pattern)) => match Regex::new(pattern) {
                Ok(regex) => Self::Pattern(regex),
                Err(error) => {
                    return Err(format!(
                        "that is not a regular expression ({error}). Put a backslash before a character such as ( or \
                         [ that stands for itself."
                    ));
                }
            },
            ("length", None) => Self::Brevity,
            ("length", Some(tokens)) => match tokens.trim().parse() {
                Ok(target) if target > 0 => Self::Length { target },
                _ => {
                    return Err("the length must be a whole number of tokens above 0, as in `length:200`. `length` \
                                alone rewards short completions."
                        .to_owned());
                }
            },
            ("valid_json" | "json", None) => Self::ValidJson,
            ("valid_json" | "json", Some(_)) => return Err("`valid_json` takes no argument.".to_owned()),
            _ => return Ok(None),
        };
        Ok(Some(builtin))
    }

    /// A problem is worded to follow "line N".
    fn score_group(&self, group: &Group) -> Result<Vec<Option<f64>>, String> {
        let answers = self.answers(group.columns)?;
        group.completions.iter().map(|completion| self.score_completion(completion, &answers)).collect()
    }

    /// What the completions are compared with, if anything.
    fn answers(&self, columns: &Record) -> Result<Vec<String>, String> {
        match self {
            Self::ExactAnswer(column) => column.texts(columns),
            Self::LastNumber(column) => column.numbers(columns),
            Self::Pattern(_) | Self::Length { .. } | Self::Brevity | Self::ValidJson => Ok(Vec::new()),
        }
    }

    fn score_completion(&self, completion: &Completion, answers: &[String]) -> Result<Option<f64>, String> {
        let text = completion.text.as_str();
        let tokens = completion.ids.len();
        let reward = match self {
            Self::ExactAnswer(_) | Self::LastNumber(_) if answers.is_empty() => return Ok(None),
            Self::ExactAnswer(_) => f64::from(answers.iter().any(|answer| answer == text.trim())),
            Self::LastNumber(_) => f64::from(last_number(text).is_some_and(|number| answers.contains(&number))),
            Self::Pattern(regex) => f64::from(regex.is_match(text).map_err(|error| {
                format!(
                    "has a completion that the pattern is too slow for ({error}). Write it without look-arounds and \
                     back-references, or with fewer repetitions inside one another."
                )
            })?),
            Self::Length { target } => tokens.min(*target) as f64 / tokens.max(*target) as f64,
            Self::Brevity => BREVITY_SCALE / (BREVITY_SCALE + tokens as f64),
            Self::ValidJson => f64::from(is_json_object_or_array(text.trim())),
        };
        Ok(Some(reward))
    }
}

impl Reward for Builtin {
    fn name(&self) -> &str {
        match self {
            Self::ExactAnswer(_) => "exact_answer",
            Self::LastNumber(_) => "last_number",
            Self::Pattern(_) => "pattern",
            Self::Length { .. } | Self::Brevity => "length",
            Self::ValidJson => "valid_json",
        }
    }

    fn check(&self, columns: &Record) -> Result<(), String> {
        self.answers(columns).map(drop).map_err(|problem| printable(&problem))
    }

    fn score(&self, groups: &[Group], _progress: Progress) -> Result<Scored, String> {
        let mut rewards = Vec::new();
        for group in groups {
            let explain =
                |problem| printable(&format!("the reward `{}` failed: {} {problem}", self.name(), group.place));
            rewards.push(self.score_group(group).map_err(explain)?);
        }
        Ok(Scored { rewards, metrics: Vec::new() })
    }
}

/// A code fence does not pass, since a program that parses the model's output would fail on it.
fn is_json_object_or_array(text: &str) -> bool {
    text.starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok()
}
