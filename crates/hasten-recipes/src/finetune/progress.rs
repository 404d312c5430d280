//! Showing a run's progress on stderr: a bar on a terminal, plain lines elsewhere.

use std::time::{Duration, Instant};

use hasten::Step;
use hasten::torch::note;
use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};

/// A longer run prints a line only this often, which keeps a week's log readable.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const SHORT_RUN: usize = 100;
/// Where a run has these, they say more than its loss.
const SHOWN_METRICS: [&str; 2] = ["reward", "reward_accuracy"];

pub(super) struct ProgressDisplay {
    bar: ProgressBar,
    total_steps: usize,
    /// The steps from before a resume.
    earlier_steps: usize,
    tokens: usize,
    started: Instant,
    last_line: Instant,
}

impl ProgressDisplay {
    pub(super) fn start(earlier_steps: usize, total_steps: usize) -> Self {
        let style =
            ProgressStyle::with_template("{bar:20} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total_steps as u64).with_style(style).with_position(earlier_steps as u64);
        bar.set_message(format!("step {earlier_steps}/{total_steps}"));
        bar.tick();
        Self { bar, total_steps, earlier_steps, tokens: 0, started: Instant::now(), last_line: Instant::now() }
    }

    /// Prints a line above the bar.
    pub(super) fn note(&self, message: impl std::fmt::Display) {
        self.bar.suspend(|| note(message));
    }

    pub(super) fn advance(&mut self, step: &Step) {
        self.tokens += step.tokens;
        let steps_since_start = step.number - self.earlier_steps;
        let seconds = self.started.elapsed().as_secs_f64();
        let steps_left = self.total_steps - step.number;
        let left = Duration::try_from_secs_f64(seconds / steps_since_start as f64 * steps_left as f64)
            .unwrap_or(Duration::MAX);
        let shown = SHOWN_METRICS.iter().filter_map(|name| Some(format!("  {name} {:.3}", step.metrics.get(*name)?)));
        let line = format!(
            "step {}/{}  loss {:.4}{}  {:.0} tokens/s  {} left",
            step.number,
            self.total_steps,
            step.loss,
            shown.collect::<String>(),
            self.tokens as f64 / seconds,
            FormattedDuration(left)
        );
        if step.skipped
            && let Some(scale) = step.loss_scale
        {
            self.note(format_args!("Step {} overflowed at a loss scale of {scale}, and was skipped", step.number));
        }
        if !self.bar.is_hidden() {
            self.bar.set_position(step.number as u64);
            self.bar.set_message(line);
        } else if self.total_steps <= SHORT_RUN
            || steps_since_start == 1
            || steps_left == 0
            || self.last_line.elapsed() >= LINE_INTERVAL
        {
            note(line);
            self.last_line = Instant::now();
        }
    }
}

impl Drop for ProgressDisplay {
    /// Leaves the last state on screen, above the result or the error.
    fn drop(&mut self) {
        let was_shown = !self.bar.is_hidden();
        self.bar.finish_and_clear();
        if was_shown {
            note(self.bar.message());
        }
    }
}
