//! Scoring the held-out data between steps, and keeping track of the best step across resumes.

use hasten::{Checkpoints, Result, Run, refuse};
use hasten_models::Model;
use serde_json::json;

use super::announce::say;
use super::best_step::ScoreHistory;
use super::held_out::{Evaluation, HeldOut};
use super::plan::TrainingPlan;
use crate::data::Items;
use crate::scoring::{Scorer, Scores};

/// The name of a checkpoint's note.
const HISTORY: &str = "held-out scores";

pub(super) struct PeriodicScoring<'a> {
    pub(super) scorer: Scorer<'a>,
    /// The scores before training.
    pub(super) baseline: &'a Scores,
    pub(super) history: ScoreHistory,
}

impl<'a> PeriodicScoring<'a> {
    pub(super) fn new(
        plan: &TrainingPlan,
        model: &'a Model,
        held_out: &HeldOut<'a>,
        baseline: &'a Evaluation,
    ) -> Result<Self> {
        let baseline = &baseline.scores;
        let history = ScoreHistory::new(held_out.digest(), plan.flags.best.metric(baseline)?, baseline);
        Ok(Self { scorer: held_out.scorer(model, 0), baseline, history })
    }

    /// Takes up the history of the checkpoint that the run has resumed, and keeps its best step from being pruned.
    pub(super) fn resume(
        &mut self,
        plan: &TrainingPlan,
        run: &mut Run<Items>,
        checkpoints: &mut Checkpoints,
    ) -> Result<()> {
        let Some(mut saved) = saved_history(run) else { return Ok(()) };
        if !saved.is_comparable(&self.history) {
            if plan.flags.best.are_in_use() {
                say("Notice: the held-out data or --best-metric has changed, so the best step is chosen from here on");
            }
            return Ok(());
        }
        if !plan.flags.best.keeps_best() {
            saved.kept = None;
        }
        if let Some(kept) = saved.kept
            && kept.step != run.steps_done()
            && !checkpoints.is_whole(kept.step, plan.accelerator.group())?
        {
            say(format_args!(
                "Warning: the checkpoint of the best step, {}, is gone or damaged. The best from here on is kept.",
                kept.step
            ));
            saved.kept = None;
        }
        self.history = saved;
        self.record(run, checkpoints);
        Ok(())
    }

    /// Has the checkpoints from now on hold the history, and spare the best step.
    pub(super) fn record(&self, run: &mut Run<Items>, checkpoints: &mut Checkpoints) {
        run.annotate(HISTORY, json!(self.history));
        checkpoints.pin(self.history.kept.map(|kept| kept.step));
    }
}

fn saved_history(run: &Run<Items>) -> Option<ScoreHistory> {
    serde_json::from_str(run.resumed_note(HISTORY)?).ok()
}

/// Going on without `--keep-best` would prune the best step, so that must be asked for.
pub(super) fn check_best_is_not_forgotten(plan: &TrainingPlan, run: &Run<Items>) -> Result<()> {
    if plan.flags.best.are_silent()
        && let Some(kept) = saved_history(run).and_then(|history| history.kept)
    {
        refuse!(
            "this run has kept its best step, {}. Pass --keep-best again, or --keep-best=false to give that step up.",
            kept.step
        );
    }
    Ok(())
}
