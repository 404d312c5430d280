//! The flags of `finetune` that choose an objective and its settings. Each objective lists those that it takes.

use std::time::Duration;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use hasten::internal::parse_seconds;

use super::Kind;
use crate::data::NamedColumns;
use crate::finetune::flags::{not_negative, positive, whole};

#[derive(Debug, Default, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ObjectiveFlags {
    /// What to learn from: answers, preferences, ratings, rewards or a teacher [default: by the columns and the flags]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Kind::names()), help_heading = "Objective")]
    pub(super) objective: Option<String>,
    /// How strongly the model is held to where it began; for ORPO, the preference's weight [default: 0.1; for GRPO 0]
    #[arg(long, value_name = "BETA", value_parser = not_negative, help_heading = "Objective")]
    pub(super) beta: Option<f64>,
    /// The column of the worse answer. --target names the better one's [default: `rejected`]
    #[arg(long, value_name = "COLUMN", help_heading = "Objective")]
    pub(super) rejected: Option<String>,
    /// For KTO, the column that says whether an answer is good [default: `label` or `kto_tag`]
    #[arg(long, value_name = "COLUMN", help_heading = "Objective")]
    pub(super) label: Option<String>,
    /// KTO's factor on a good answer's loss [default: 1]
    #[arg(long, value_name = "WEIGHT", value_parser = not_negative, help_heading = "Objective")]
    pub(super) desirable_weight: Option<f64>,
    /// KTO's factor on a bad answer's loss [default: 1]
    #[arg(long, value_name = "WEIGHT", value_parser = not_negative, help_heading = "Objective")]
    pub(super) undesirable_weight: Option<f64>,
    /// A reward for GRPO: `exact_answer`, `last_number`, `pattern:REGEX`, `length:N`, `valid_json`, `FILE.py:FUNCTION`
    /// or `model:MODEL`. It may be repeated
    #[arg(long, value_name = "REWARD", value_parser = NonEmptyStringValueParser::new(), help_heading = "Objective")]
    pub(super) reward: Vec<String>,
    /// A factor for each --reward, with commas between [default: 1 for each]
    #[arg(long, value_name = "WEIGHTS", value_delimiter = ',', value_parser = finite, allow_hyphen_values = true, help_heading = "Objective")]
    pub(super) reward_weights: Vec<f64>,
    /// How long a Python reward may take for one prompt's completions [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "Objective")]
    pub(super) reward_timeout: Option<Duration>,
    /// The completions that GRPO samples for each prompt [default: 8]
    #[arg(long, value_name = "N", value_parser = whole::<2>, help_heading = "Objective")]
    pub(super) group_size: Option<usize>,
    /// What GRPO samples at, or what softens both models in distillation [default: 1]
    #[arg(long, value_name = "T", value_parser = positive, help_heading = "Objective")]
    pub(super) temperature: Option<f64>,
    /// A model to distil, with the same vocabulary: a Hub id or a folder
    #[arg(long, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new(), help_heading = "Objective")]
    pub(super) teacher: Option<String>,
    /// The teacher's share of the loss. The rest is the cross-entropy with the data [default: 1]
    #[arg(long, value_name = "SHARE", value_parser = share, help_heading = "Objective")]
    pub(super) kd_ratio: Option<f64>,
    /// How much each of a classifier's classes counts in the loss: `balanced`, or NAME=WEIGHT with commas between
    /// [default: 1 for each]
    #[arg(long, value_name = "WEIGHTS", value_delimiter = ',', help_heading = "Objective")]
    pub(super) class_weights: Vec<String>,
}

impl ObjectiveFlags {
    /// The keys of the settings that were given.
    pub(super) fn given(&self) -> Vec<&'static str> {
        let settings = [
            ("beta", self.beta.is_some()),
            ("rejected", self.rejected.is_some()),
            ("label", self.label.is_some()),
            ("desirable_weight", self.desirable_weight.is_some()),
            ("undesirable_weight", self.undesirable_weight.is_some()),
            ("reward", !self.reward.is_empty()),
            ("reward_weights", !self.reward_weights.is_empty()),
            ("reward_timeout", self.reward_timeout.is_some()),
            ("group_size", self.group_size.is_some()),
            ("temperature", self.temperature.is_some()),
            ("teacher", self.teacher.is_some()),
            ("kd_ratio", self.kd_ratio.is_some()),
            ("class_weights", !self.class_weights.is_empty()),
        ];
        settings.into_iter().filter(|(_, is_given)| *is_given).map(|(key, _)| key).collect()
    }

    pub(crate) fn columns(&self) -> NamedColumns {
        NamedColumns { rejected: self.rejected.clone(), label: self.label.clone() }
    }
}

fn finite(text: &str) -> Result<f64, String> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| "it must be a number".to_owned())
}

fn share(text: &str) -> Result<f64, String> {
    positive(text).ok().filter(|number| *number <= 1.0).ok_or_else(|| "it must be above 0 and at most 1".to_owned())
}
