//! What held-out scores do to the loop: when they are taken, which step is kept, and when the run stops.

use hasten::{Result, Run};
use hasten_data::counted;

use super::Trainer;
use crate::data::Items;
use crate::describe_with_flags;
use crate::finetune::best_step::StepScore;
use crate::finetune::held_out::{Scored, check_finite, score_until_signal};
use crate::finetune::output::CHECKPOINTS;
use crate::objectives::StopRun;

impl Trainer<'_> {
    /// A signal does not wait for a scoring, so the step that a run resumes after may lack its scores.
    pub(super) fn score_resumed_step(&mut self, run: &mut Run<Items>) -> Result<Option<i32>> {
        let step = run.steps_done();
        if step == 0 {
            return Ok(None);
        }
        let is_logged = self.logger.as_ref().is_some_and(|logger| logger.scored_step == Some(step));
        let is_in_history = self.scoring.as_ref().is_some_and(|scoring| scoring.history.has_scored(step));
        if self.plan.accelerator.group().broadcast_value(&is_logged, 0)? && is_in_history {
            return Ok(None);
        }
        self.score_if_due(run)
    }

    /// Gives the signal that cut the scoring short, if one did.
    pub(super) fn score_if_due(&mut self, run: &mut Run<Items>) -> Result<Option<i32>> {
        let Some(scoring) = &mut self.scoring else { return Ok(None) };
        let step = run.steps_done();
        // The last step's weights are saved before they are scored, unless another step's may be saved instead.
        let is_due = if step == run.total_steps() {
            self.plan.flags.best.keeps_best()
        } else {
            step.is_multiple_of(self.plan.hyperparameters.eval_every)
        };
        if !is_due {
            return Ok(None);
        }
        scoring.scorer.progress = self.plan.hyperparameters.progress_after(step);
        let scores = match score_until_signal(&scoring.scorer, &self.signals) {
            Ok(Scored::Whole(scores)) => scores,
            Ok(Scored::CutShortBy(signal)) => return Ok(Some(signal)),
            // With no other rank to keep in step with, a failure costs only the scores.
            Err(error) if self.plan.accelerator.group().size() == 1 && !StopRun::is(&error) => {
                self.note(format_args!("Warning: scoring failed: {}. Training goes on.", describe_with_flags(&error)));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        if let Err(error) = check_finite(&scores) {
            self.note(format_args!("Warning: after step {step}, {error} Training goes on."));
            return Ok(None);
        }
        scoring.history.add(step, &scores);
        // The ranks must all stop or save at the same step, whatever their rounding.
        scoring.history = self.plan.accelerator.group().broadcast_value(&scoring.history, 0)?;
        scoring.record(run, &mut self.checkpoints);
        if let Some(logger) = &mut self.logger
            && logger.scored_step != Some(step)
        {
            logger.log_scores(step, &scores);
            if scoring.history.scores_since_best() == 1
                && let Some(setback) = scoring.history.setback()
            {
                logger.progress.note(format_args!("Notice: {setback}"));
            }
        }
        Ok(None)
    }

    pub(super) fn stops_early(&self, run: &Run<Items>) -> bool {
        let Some((scoring, patience)) = self.scoring.as_ref().zip(self.plan.flags.best.early_stopping) else {
            return false;
        };
        let misses = scoring.history.scores_since_best();
        if misses < patience || run.steps_done() == run.total_steps() {
            return false;
        }
        self.note(format_args!(
            "Stopping early, after step {} of {}: the last {} brought no gain (--early-stopping)",
            run.steps_done(),
            run.total_steps(),
            counted(misses, "held-out score")
        ));
        true
    }

    /// The best step is an ordinary checkpoint, so no resume starts from before it. Gives whether this step became it.
    pub(super) fn save_if_best(&mut self, run: &mut Run<Items>) -> Result<bool> {
        let step = run.steps_done();
        let score = self.scoring.as_ref().and_then(|scoring| scoring.history.to_keep(step));
        if !self.plan.flags.best.keeps_best() || score.is_none() {
            return Ok(false);
        }
        self.finish_pending_save()?;
        self.follow_output_folder()?;
        let earlier = self.set_kept(run, score);
        let saved = self.with_checkpoints(step, |checkpoints| checkpoints.save(run));
        let is_saved = saved.is_ok();
        if !is_saved {
            self.set_kept(run, earlier);
        }
        self.report_checkpoint(step, saved)?;
        Ok(is_saved)
    }

    /// Gives the step that was kept before.
    fn set_kept(&mut self, run: &mut Run<Items>, score: Option<StepScore>) -> Option<StepScore> {
        let scoring = self.scoring.as_mut()?;
        let earlier = std::mem::replace(&mut scoring.history.kept, score);
        scoring.record(run, &mut self.checkpoints);
        earlier
    }

    /// For a run that has diverged.
    pub(super) fn point_to_best(&self) {
        if let Some(scoring) = &self.scoring
            && let Some(kept) = scoring.history.kept
        {
            let folder = self.output.folder().join(CHECKPOINTS).join(format!("step-{}", kept.step));
            self.note(format_args!(
                "Notice: the best was {}. `hasten merge-weights` makes a model of its checkpoint, {}.",
                scoring.history.describe(kept),
                folder.display()
            ));
        }
    }

    /// With `--keep-best`, gives the model the weights of the best step, and gives that step.
    pub(super) fn go_back_to_best(&self, run: &mut Run<Items>) -> Result<Option<usize>> {
        if !self.plan.flags.best.keeps_best() {
            return Ok(None);
        }
        if let Some(scoring) = &self.scoring
            && let Some(kept) = scoring.history.kept
            && self.checkpoints.load_weights(kept.step, run)?
        {
            let history = &scoring.history;
            match history.lost_best() {
                Some(best) => self.note(format_args!(
                    "Warning: the best was {}, but it has no checkpoint. The model to be saved is {}.",
                    history.describe(best),
                    history.describe(kept)
                )),
                None => self.note(format_args!("Best: {}. That is the model to be saved.", history.describe(kept))),
            }
            return Ok(Some(kept.step));
        }
        self.note("Warning: the best step has no whole checkpoint, so the last step is saved in its place");
        Ok(None)
    }
}
