//! Generating text. A prefill reads prompts, and each decode step adds a token to every sequence of the batch.
//!
//! The logits stay on the model's device. The host sees only the tokens that are chosen.

mod beam_search;
mod decoder;
mod logits_processors;
mod options;
mod replay;
mod sampling;
mod sequence;
mod token_choice;

use hasten::{Pass, Result, refuse};

use self::beam_search::beam_search;
use self::decoder::Decoder;
pub use self::options::Generation;
pub(crate) use self::options::GenerationConfig;
use self::sampling::sample;
use self::sequence::{Request, Sequence};
use crate::Model;

/// What [`Model::generate_each`] tells as it goes. Sequences are numbered by prompt, and then by sample.
#[derive(Debug)]
pub enum GenerationEvent {
    /// A sequence has a new token. A beam search knows none for certain until it ends, and so tells none.
    Token {
        /// The sequence's number.
        sequence: usize,
        /// The token.
        token: u32,
    },
    /// A sequence has ended. Later ones may end first.
    Finished {
        /// The sequence's number.
        sequence: usize,
        /// All its new tokens, with any end token.
        tokens: Vec<u32>,
    },
}

type OnEvent<'a> = dyn FnMut(GenerationEvent) -> Result<()> + 'a;

impl Model {
    /// The new tokens of each sequence, with any end token. Call it in [`hasten::Accelerator::evaluate`].
    ///
    /// Each prompt's [samples](Generation::num_return_sequences) follow each other. `on_token` gets a sequence's position
    /// in the result and each token as it is chosen, but not in a beam search.
    pub fn generate(
        &self,
        pass: &Pass,
        prompts: &[Vec<u32>],
        options: &Generation,
        mut on_token: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        options.check()?;
        let mut outputs = vec![Vec::new(); prompts.len() * options.num_return_sequences];
        self.generate_each(pass, prompts, options, |event| match event {
            GenerationEvent::Token { sequence, token } => on_token(sequence, token),
            GenerationEvent::Finished { sequence, tokens } => {
                outputs[sequence] = tokens;
                Ok(())
            }
        })?;
        Ok(outputs)
    }

    /// As [`Self::generate`], but tells of each sequence as soon as it has ended.
    pub fn generate_each(
        &self,
        pass: &Pass,
        prompts: &[Vec<u32>],
        options: &Generation,
        mut on_event: impl FnMut(GenerationEvent) -> Result<()>,
    ) -> Result<()> {
        options.check()?;
        let requests = self.requests(prompts, options)?;
        let mut decoder = Decoder::new(self, pass, &requests, options)?;
        if options.is_beam_search() {
            beam_search(&mut decoder, &requests, options, &mut on_event)?;
        } else {
            sample(&mut decoder, &requests, options, &mut on_event)?;
        }
        decoder.keep_pace_with_other_ranks()
    }

    fn requests<'a>(&self, prompts: &'a [Vec<u32>], options: &Generation) -> Result<Vec<Request<'a>>> {
        let vocab_size = self.spec.vocab_size;
        let start_token = options.decoder_start_token_id.unwrap_or(self.spec.decoder_start_token_id);
        if prompts.is_empty() || prompts.iter().any(Vec::is_empty) {
            refuse!("generation needs a prompt, and each prompt a token");
        }
        if let Some(id) = prompts.iter().flatten().chain([&start_token]).find(|id| **id as usize >= vocab_size) {
            refuse!(
                "the token id {id} is beyond the model's {vocab_size} rows. Check that the tokenizer belongs to it."
            );
        }
        let limit = self.spec.length_limit.unwrap_or(usize::MAX);
        if let Some(length) = prompts.iter().map(Vec::len).find(|length| *length > limit) {
            refuse!("a prompt has {length} tokens, and this model has positions for {limit}. Shorten it.");
        }

        let mut requests = Vec::new();
        for (position, prompt) in prompts.iter().enumerate() {
            let source = self.spec.is_encoder_decoder.then_some(&prompt[..]);
            let tokens = if source.is_some() { vec![start_token] } else { prompt.clone() };
            let prompt_len = tokens.len();
            // The last token is never read, so it needs no position.
            let max_new_tokens = options.max_new_tokens.min(limit - prompt_len + 1);
            requests.push(Request { position, source, start: Sequence { tokens, prompt_len, max_new_tokens } });
        }
        Ok(requests)
    }
}
