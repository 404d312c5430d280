//! How long the prompts are, which decides the room that a model needs beside its weights.

use std::collections::VecDeque;

use hasten_models::{Example, Generation};

use crate::placing::Workload;

#[derive(Default)]
pub(super) struct Lengths {
    pub(super) count: usize,
    batch_size: usize,
    /// The lengths of the latest batch of prompts. Any neighbours may be read together, once earlier prompts have ended.
    latest: VecDeque<usize>,
    latest_tokens: usize,
    most_tokens: usize,
    longest: usize,
}

impl Lengths {
    pub(super) fn new(batch_size: usize) -> Self {
        Self { batch_size, ..Self::default() }
    }

    pub(super) fn add(&mut self, prompt: &Example) {
        if self.latest.len() == self.batch_size {
            self.latest_tokens -= self.latest.pop_front().unwrap_or(0);
        }
        self.latest.push_back(prompt.tokens());
        self.latest_tokens += prompt.tokens();
        self.count += 1;
        self.most_tokens = self.most_tokens.max(self.latest_tokens);
        self.longest = self.longest.max(prompt.tokens());
    }

    pub(super) fn workload(&self, generation: Option<&Generation>) -> Workload {
        let mut workload = Workload { tokens: self.most_tokens, longest: self.longest, ..Workload::default() };
        if let Some(generation) = generation {
            workload.sequences = generation.rows_per_prompt().saturating_mul(self.batch_size.min(self.count));
            workload.max_new_tokens = generation.max_new_tokens;
            workload.top_k = (generation.temperature > 0.0).then_some(generation.top_k);
        }
        workload
    }
}
