//! Generating text: a prefill reads all prompts at once, and then a decode loop adds a token to each sequence in turn.

mod beam_search;
mod decoder;
mod logits_processors;
mod options;
mod sampling;
mod sequence;

use hasten::{Pass, Result, refuse};

use self::beam_search::beam_search;
use self::decoder::Decoder;
pub use self::options::Generation;
pub(crate) use self::options::GenerationConfig;
use self::sampling::sample;
use self::sequence::Sequence;
use crate::Model;

impl Model {
    /// The new tokens after each prompt, with any end token. Call it in [`hasten::Accelerator::evaluate`].
    ///
    /// `on_token` gets a prompt's position and each token as it is chosen, but not in a beam search.
    pub fn generate(
        &self,
        pass: &Pass,
        prompts: &[Vec<u32>],
        options: &Generation,
        on_token: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        options.check()?;
        let sequences = self.start_sequences(prompts, options)?;
        let decoder = Decoder::new(self, pass, options)?;
        let scores = decoder.prefill(prompts, &sequences)?;
        let outputs = if options.is_beam_search() {
            beam_search(&decoder, sequences, scores, options)?
        } else {
            sample(&decoder, sequences, scores, options, on_token)?
        };
        decoder.keep_pace_with_other_ranks()?;
        Ok(outputs)
    }

    /// What the decoder begins with, for each prompt: the prompt itself, or the start token if an encoder reads that.
    fn start_sequences(&self, prompts: &[Vec<u32>], options: &Generation) -> Result<Vec<Sequence>> {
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

        let mut sequences = Vec::new();
        for prompt in prompts {
            let tokens = if self.spec.is_encoder_decoder { vec![start_token] } else { prompt.clone() };
            let prompt_len = tokens.len();
            // The last token is never read, so it needs no position.
            let max_new_tokens = options.max_new_tokens.min(limit - prompt_len + 1);
            sequences.push(Sequence { tokens, prompt_len, max_new_tokens });
        }
        Ok(sequences)
    }
}
