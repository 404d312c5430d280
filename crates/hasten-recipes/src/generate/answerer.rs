//! Running a loaded model on prompts.

use std::time::{Duration, Instant};

use hasten::{Accelerator, Result, bug};
use hasten_models::{Example, Generation, GenerationEvent, Model, Pretrained, hub_error};

use crate::classification::{Classification, classify, label_as_text};
use crate::model_flags::suggest_offload;

pub(super) struct Answerer<'a> {
    accelerator: &'a Accelerator,
    pretrained: &'a Pretrained,
    model: Model,
    /// `None` for a classifier. Its `first_prompt` counts on, so that calls do not change what is sampled.
    generation: Option<Generation>,
    batch_size: usize,
    clock: DecodingClock,
}

#[derive(Default)]
pub(super) struct Answer {
    pub(super) text: String,
    /// The new tokens. A classifier has none.
    pub(super) token_ids: Vec<u32>,
    pub(super) classification: Option<Classification>,
}

/// Where answers go. They are numbered by prompt and then by sample, and later ones may end first.
pub(super) trait AnswerSink {
    /// Any answer's next token.
    fn stream(&mut self, _token: u32) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, position: usize, answer: Answer) -> Result<()>;
}

/// Times the decode steps. A sequence's first token comes from reading its prompt, so neither it nor its time counts.
#[derive(Default)]
struct DecodingClock {
    decoded_tokens: usize,
    decoding_time: Duration,
    /// Those of the sequences that have ended.
    all_tokens: usize,
    all_time: Duration,
}

impl<'a> Answerer<'a> {
    pub(super) fn new(
        accelerator: &'a Accelerator,
        pretrained: &'a Pretrained,
        model: Model,
        generation: Option<Generation>,
        batch_size: usize,
    ) -> Self {
        Self { accelerator, pretrained, model, generation, batch_size, clock: DecodingClock::default() }
    }

    pub(super) fn answers_per_prompt(&self) -> usize {
        self.generation.as_ref().map_or(1, |generation| generation.num_return_sequences)
    }

    /// A blank prompt gets empty answers.
    pub(super) fn answer(&mut self, prompts: Vec<Example>, sink: &mut dyn AnswerSink) -> Result<()> {
        let per_prompt = self.answers_per_prompt();
        let mut not_blank = Vec::new();
        // Where each answer of those prompts goes among all.
        let mut positions = Vec::new();
        for (index, prompt) in prompts.into_iter().enumerate() {
            let own_positions = index * per_prompt..(index + 1) * per_prompt;
            if prompt.source.is_empty() {
                for position in own_positions {
                    sink.finish(position, Answer::default())?;
                }
            } else {
                not_blank.push(prompt);
                positions.extend(own_positions);
            }
        }
        if not_blank.is_empty() {
            return Ok(());
        }
        let outcome = if self.generation.is_some() {
            self.generate(not_blank, &positions, sink)
        } else {
            self.classify(&not_blank, &positions, sink)
        };
        outcome.map_err(suggest_offload)
    }

    /// A beam search tells no tokens as it goes, and an answer of one token has no decode step. Then all the time
    /// counts. `None` if nothing was generated.
    pub(super) fn tokens_per_second(&self) -> Option<f64> {
        let clock = &self.clock;
        if clock.decoded_tokens > 0 {
            Some(clock.decoded_tokens as f64 / clock.decoding_time.as_secs_f64())
        } else if clock.all_tokens > 0 {
            Some(clock.all_tokens as f64 / clock.all_time.as_secs_f64())
        } else {
            None
        }
    }

    fn generate(&mut self, prompts: Vec<Example>, positions: &[usize], sink: &mut dyn AnswerSink) -> Result<()> {
        let Some(generation) = &mut self.generation else { bug!("a classifier was asked to generate") };
        let prompts: Vec<_> = prompts.into_iter().map(|prompt| prompt.source).collect();
        let clock = &mut self.clock;
        let started = Instant::now();
        let mut last_token = started;
        let mut has_token = vec![false; positions.len()];
        let on_event = |event| match event {
            GenerationEvent::Token { sequence, token } => {
                let now = Instant::now();
                if has_token[sequence] {
                    clock.decoded_tokens += 1;
                    clock.decoding_time += now - last_token;
                }
                has_token[sequence] = true;
                last_token = now;
                sink.stream(token)
            }
            GenerationEvent::Finished { sequence, tokens } => {
                clock.all_tokens += tokens.len();
                let text = self.pretrained.tokenizer().decode(&tokens, true).map_err(hub_error)?;
                sink.finish(positions[sequence], Answer { text, token_ids: tokens, classification: None })
            }
        };
        self.accelerator.evaluate(|pass| self.model.generate_each(pass, &prompts, generation, on_event))?;
        clock.all_time += started.elapsed();
        generation.first_prompt += prompts.len();
        Ok(())
    }

    fn classify(&self, prompts: &[Example], positions: &[usize], sink: &mut dyn AnswerSink) -> Result<()> {
        let Some(labels) = self.pretrained.labels() else { bug!("a classifier was loaded without labels") };
        let threshold = self.pretrained.usage().threshold();
        for (batch, positions) in prompts.chunks(self.batch_size).zip(positions.chunks(self.batch_size)) {
            let results =
                self.accelerator.evaluate(|pass| classify(&self.model.logits(pass, batch)?, labels, threshold))?;
            for (result, position) in results.into_iter().zip(positions) {
                let text = label_as_text(labels, &result.label);
                sink.finish(*position, Answer { text, token_ids: Vec::new(), classification: Some(result) })?;
            }
        }
        Ok(())
    }
}
