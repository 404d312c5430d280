//! One prompt's beam search, which keeps and ends beams as transformers does.

use super::Generation;
use super::options::EarlyStopping;
use super::rules::{Text, best, log_softmax};

pub(super) struct Beams {
    /// Each with the sum of its log-probabilities.
    pub(super) running: Vec<(Text, f32)>,
    /// Best first, each with that sum over a power of its length.
    finished: Vec<(Text, f32)>,
}

impl Beams {
    pub(super) fn new(text: Text) -> Self {
        Self { running: vec![(text, 0.0)], finished: Vec::new() }
    }

    /// Takes each running beam's log-probabilities. Gives the beam that each one that runs on has come from.
    pub(super) fn advance(&mut self, options: &Generation, scores: &mut [&mut [f32]]) -> Vec<usize> {
        let width = options.num_beams;
        // Enough go on even if each end token is among the best.
        let considered = width * (1 + options.end_tokens.len().max(1));
        let mut candidates = Vec::new();
        for (parent, ((text, total), scores)) in self.running.iter().zip(scores).enumerate() {
            options.constrain(text, scores);
            if options.renormalizes {
                log_softmax(scores);
            }
            candidates
                .extend(best(scores, considered).into_iter().map(|(token, score)| (parent, token, total + score)));
        }
        candidates.sort_by(|first, second| second.2.total_cmp(&first.2));
        candidates.retain(|(_, _, total)| total.is_finite());

        let per_length = |total: f32, length: usize| total / (length as f64).powf(options.length_penalty) as f32;
        let (mut running, mut parents) = (Vec::new(), Vec::new());
        for (place, (parent, token, total)) in candidates.into_iter().take(considered).enumerate() {
            let mut text = self.running[parent].0.clone();
            text.tokens.push(token);
            if !options.has_ended(&text) && running.len() < width {
                running.push((text, total));
                parents.push(parent);
            } else if options.has_ended(&text) && place < width {
                let score = per_length(total, text.new_tokens().len());
                self.finished.push((text, score));
            }
        }
        self.finished.sort_by(|first, second| second.1.total_cmp(&first.1));
        self.finished.truncate(width);

        let may_improve = running.first().is_some_and(|(text, total)| {
            let may_grow = options.early_stopping == EarlyStopping::Never && options.length_penalty > 0.0;
            let hope = per_length(*total, if may_grow { text.most } else { text.new_tokens().len() });
            self.finished
                .get(width - 1)
                .is_none_or(|(_, worst)| options.early_stopping != EarlyStopping::AtOnce && hope > *worst)
        });
        if !may_improve && self.finished.is_empty() {
            // The rules have banned every token.
            self.finished.push(self.running.swap_remove(0));
        }
        self.running = if may_improve { running } else { Vec::new() };
        parents.truncate(self.running.len());
        parents
    }

    pub(super) fn into_best(self) -> Vec<u32> {
        self.finished.first().map(|(text, _)| text.new_tokens().to_vec()).unwrap_or_default()
    }
}
