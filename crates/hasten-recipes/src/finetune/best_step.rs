//! Which step has had the best held-out score, for `--keep-best` and `--early-stopping`.

use clap::{ArgAction, Args};
use hasten::{Result, refuse};
use serde::{Deserialize, Serialize};

use super::flags::whole;
use crate::scoring::{Scores, format_score};

/// Besides those whose names end in "loss".
const BETTER_WHEN_LOWER: [&str; 6] = ["perplexity", "kl", "nll", "cross_entropy", "cut_short", "idle_groups"];
const WITHOUT_DIRECTION: [&str; 2] = ["completion_length", "reward_rejected"];

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct BestStepFlags {
    /// Save the step with the best held-out score, and not the last one [default: with --early-stopping]
    #[arg(long, action = ArgAction::Set, help_heading = "Optimising")]
    keep_best: Option<bool>,
    /// Stop after this many held-out scores in a row that are no better than the best
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Optimising")]
    pub(super) early_stopping: Option<usize>,
    /// The held-out score that tells the best step, such as accuracy or bleu [default: loss; reward for GRPO]
    #[arg(long, value_name = "NAME", help_heading = "Optimising")]
    best_metric: Option<String>,
}

impl BestStepFlags {
    pub(super) fn keeps_best(&self) -> bool {
        self.keep_best.unwrap_or(self.early_stopping.is_some())
    }

    /// Whether the flags leave open which step is saved.
    pub(super) fn are_silent(&self) -> bool {
        self.keep_best.is_none() && self.early_stopping.is_none()
    }

    /// Whether held-out scores decide anything.
    pub(super) fn are_in_use(&self) -> bool {
        self.keeps_best() || self.early_stopping.is_some()
    }

    /// The first of these flags that was given.
    pub(super) fn first_given(&self) -> Option<&'static str> {
        let given = [
            ("--keep-best", self.keep_best == Some(true)),
            ("--early-stopping", self.early_stopping.is_some()),
            ("--best-metric", self.best_metric.is_some()),
        ];
        given.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// What a checkpoint states of them. `None` if they decide nothing.
    pub(super) fn describe(&self) -> Option<String> {
        if !self.are_in_use() {
            return None;
        }
        let metric = self.best_metric.as_deref().unwrap_or("the main score");
        let kept = if self.keeps_best() { "best" } else { "last" };
        let patience =
            self.early_stopping.map(|count| format!(", stopping after {count} no better")).unwrap_or_default();
        Some(format!("{kept} by {metric}{patience}"))
    }

    /// The score to go by, which `baseline` must have.
    pub(super) fn metric(&self, baseline: &Scores) -> Result<String> {
        let names: Vec<_> = baseline.values.iter().map(|(name, _)| name.as_str()).collect();
        let Some(asked) = &self.best_metric else { return Ok(names.first().copied().unwrap_or_default().to_owned()) };
        // The metrics file has this prefix.
        let name = asked.strip_prefix("eval_").unwrap_or(asked);
        if !names.contains(&name) {
            refuse!("--best-metric: this run has no score `{asked}`, only {}. Choose one of those.", names.join(", "));
        }
        if WITHOUT_DIRECTION.contains(&name) {
            refuse!("--best-metric: a model is no better for a higher `{name}`, or for a lower. Choose another score.");
        }
        Ok(name.to_owned())
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct StepScore {
    pub(super) step: usize,
    value: f64,
}

/// A run's held-out scores, as far as they decide anything. Each checkpoint holds it as a note.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct ScoreHistory {
    /// The digest of the held-out data.
    held_out: String,
    metric: String,
    before_training: Option<f64>,
    /// Of equal scores, the earliest.
    best: Option<StepScore>,
    latest: Option<StepScore>,
    scores_since_best: usize,
    /// The best step that has a checkpoint.
    pub(super) kept: Option<StepScore>,
}

impl ScoreHistory {
    pub(super) fn new(held_out: String, metric: String, baseline: &Scores) -> Self {
        let before_training = baseline.get(&metric);
        Self { held_out, metric, before_training, best: None, latest: None, scores_since_best: 0, kept: None }
    }

    /// Whether the two have scored the same data in the same way.
    pub(super) fn is_comparable(&self, other: &Self) -> bool {
        self.held_out == other.held_out && self.metric == other.metric
    }

    pub(super) fn has_scored(&self, step: usize) -> bool {
        self.latest.is_some_and(|latest| latest.step == step)
    }

    pub(super) fn scores_since_best(&self) -> usize {
        self.scores_since_best
    }

    fn is_lower_better(&self) -> bool {
        self.metric.ends_with("loss") || BETTER_WHEN_LOWER.contains(&self.metric.as_str())
    }

    fn is_better(&self, value: f64, other: f64) -> bool {
        if self.is_lower_better() { value < other } else { value > other }
    }

    fn beats(&self, score: StepScore, other: Option<StepScore>) -> bool {
        other.is_none_or(|other| self.is_better(score.value, other.value))
    }

    pub(super) fn add(&mut self, step: usize, scores: &Scores) {
        let Some(value) = scores.get(&self.metric) else { return };
        if self.has_scored(step) {
            return;
        }
        let score = StepScore { step, value };
        self.latest = Some(score);
        self.scores_since_best += 1;
        if self.beats(score, self.best) {
            self.best = Some(score);
            self.scores_since_best = 0;
        }
    }

    /// The score of `step`, if that is the latest and is better than the step that is kept.
    pub(super) fn to_keep(&self, step: usize) -> Option<StepScore> {
        self.latest.filter(|latest| latest.step == step && self.beats(*latest, self.kept))
    }

    /// The best step of all, if that is not the one that is kept.
    pub(super) fn lost_best(&self) -> Option<StepScore> {
        self.best.filter(|best| self.beats(*best, self.kept))
    }

    fn show(&self, value: f64) -> String {
        format_score(&self.metric, value)
    }

    pub(super) fn describe(&self, score: StepScore) -> String {
        format!("step {}, with a held-out {} of {}", score.step, self.metric, self.show(score.value))
    }

    /// In words, if the latest score is worse than the best by enough to show.
    pub(super) fn setback(&self) -> Option<String> {
        let (best, latest) = self.best.zip(self.latest)?;
        let from = self.show(best.value);
        let to = self.show(latest.value);
        if from == to {
            return None;
        }
        let moved = if self.is_lower_better() { "rose" } else { "fell" };
        Some(format!(
            "the held-out {} {moved} again, from {from} after step {} to {to} after step {}",
            self.metric, best.step, latest.step
        ))
    }

    /// In words, if training has made the score worse at every step that was scored.
    pub(super) fn lack_of_gain(&self) -> Option<String> {
        let before = self.before_training?;
        if !self.is_better(before, self.best?.value) {
            return None;
        }
        Some(format!(
            "no scored step has as good a held-out {} as the model had before ({})",
            self.metric,
            self.show(before)
        ))
    }
}
