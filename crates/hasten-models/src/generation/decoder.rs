//! The model's part in generation: the prefill and the decode step, over one KV cache.

use std::cell::RefCell;
use std::rc::Rc;

use hasten::{DType, Error, Pass, Result, Tensor, refuse};

use super::{Generation, Sequence};
use crate::Model;
use crate::batch::PackedBatch;
use crate::kv_cache::KvCache;
use crate::lm_head::LmHead;
use crate::transformers::Decoding;

/// A sequence that goes on into the next decode step.
pub(super) struct NextToken {
    /// The row of the last step, in its scores and in the KV cache, that the token follows.
    pub(super) row: usize,
    pub(super) token: u32,
}

/// `[sequences, vocab_size]` on the host: logits, or in a beam search log-probabilities.
pub(super) struct NextTokenScores {
    values: Vec<f32>,
    vocab_size: usize,
}

impl NextTokenScores {
    pub(super) fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.vocab_size)
    }
}

pub(super) struct Decoder<'a> {
    model: &'a Model,
    lm_head: &'a LmHead,
    pass: &'a Pass,
    kv_cache: Rc<KvCache>,
    /// Takes the place of the KV cache, for a model that keeps its own.
    own_decoding: Option<Decoding<'a>>,
    /// Each row's tokens, for a model whose cache has to be made again at some length.
    history: RefCell<Vec<Vec<u32>>>,
    gives_log_probs: bool,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(model: &'a Model, pass: &'a Pass, options: &Generation) -> Result<Self> {
        let Some(lm_head) = &model.lm_head else { refuse!("a classifier gives labels, and generates no text") };
        Ok(Self {
            model,
            lm_head,
            pass,
            kv_cache: Rc::default(),
            own_decoding: model.runner.own_decoding(),
            history: RefCell::default(),
            gives_log_probs: options.is_beam_search(),
        })
    }

    /// Reads the sequences as one packed batch, after any encoder has read the prompts.
    pub(super) fn prefill(&self, prompts: &[Vec<u32>], sequences: &[Sequence]) -> Result<NextTokenScores> {
        if let Some(decoding) = &self.own_decoding {
            let tokens: Vec<&[u32]> = sequences.iter().map(|sequence| &sequence.tokens[..]).collect();
            let sources = if self.model.spec.is_encoder_decoder { prompts } else { &[] };
            return self.scores_of_logits(&decoding.prefill(self.model, self.pass, &tokens, sources)?);
        }
        let encoder_batch = self.model.encoder_batch(prompts, self.pass);
        let tokens: Vec<Vec<u32>> = sequences.iter().map(|sequence| sequence.tokens.clone()).collect();
        let scores = self.read_whole(&tokens, encoder_batch.as_ref());
        self.history.replace(tokens);
        scores
    }

    fn read_whole(&self, sequences: &[Vec<u32>], encoder_batch: Option<&PackedBatch>) -> Result<NextTokenScores> {
        let batch = PackedBatch::new(sequences, self.pass.device()).with_encoder(encoder_batch).prefill(&self.kv_cache);
        let last_rows = batch.last_token_rows()?;
        let hidden_states = self.model.forward(self.pass, encoder_batch, &batch, Some(&last_rows))?;
        self.scores(&hidden_states, batch.num_sequences())
    }

    /// Reads one more token of each sequence that goes on. The rows of the others leave the KV cache.
    pub(super) fn decode(&self, next_tokens: &[NextToken]) -> Result<NextTokenScores> {
        // Ranks that have finished must learn that this one still needs their shards.
        self.pass.must_go_on(true)?;
        if let Some(switch_length) = self.model.spec.rope_switch_length {
            let mut history = self.history.borrow_mut();
            *history = next_tokens.iter().map(|next| [&history[next.row][..], &[next.token]].concat()).collect();
            // All of that sequence now gets other angles, so its cached keys no longer hold.
            if history.iter().any(|tokens| tokens.len() == switch_length + 1) {
                return self.read_whole(&history, None);
            }
        }
        self.decode_step(next_tokens)
    }

    /// With sharded weights every rank must run every step, as with transformers' `synced_gpus`. So a rank that has
    /// finished decodes a dummy token until all have.
    pub(super) fn keep_pace_with_other_ranks(&self) -> Result<()> {
        while self.pass.must_go_on(false)? {
            match &self.own_decoding {
                Some(decoding) => decoding.crop_to_first_token()?,
                None => self.kv_cache.crop_to_first_token(),
            }
            self.decode_step(&[NextToken { row: 0, token: 0 }])?;
        }
        Ok(())
    }

    fn decode_step(&self, next_tokens: &[NextToken]) -> Result<NextTokenScores> {
        let rows: Vec<usize> = next_tokens.iter().map(|next| next.row).collect();
        let tokens: Vec<u32> = next_tokens.iter().map(|next| next.token).collect();
        if let Some(decoding) = &self.own_decoding {
            return self.scores_of_logits(&decoding.decode(self.model, self.pass, &rows, &tokens)?);
        }
        self.kv_cache.reorder(&rows, self.pass.device())?;
        let batch = PackedBatch::decode(&tokens, &self.kv_cache, self.pass.device());
        let hidden_states = self.model.forward(self.pass, None, &batch, None)?;
        self.scores(&hidden_states, batch.num_sequences())
    }

    /// Rows of `hidden_states` beyond the sequences are padding.
    fn scores(&self, hidden_states: &Tensor, num_sequences: usize) -> Result<NextTokenScores> {
        let hidden_states = hidden_states.narrow(0, 0, num_sequences)?;
        self.scores_of_logits(&self.lm_head.logits(&hidden_states)?)
    }

    fn scores_of_logits(&self, logits: &Tensor) -> Result<NextTokenScores> {
        let [_, vocab_size] = logits.dims()?;
        let mut scores = logits.to_dtype(DType::F32)?;
        if self.gives_log_probs {
            scores = scores.log_softmax(1)?;
        }
        let values: Vec<f32> = scores.to_vec()?;
        if values.iter().any(|score| score.is_nan()) {
            return Err(Error::Other(
                "the model's logits are not numbers. Check its weights, or use a wider precision.".into(),
            ));
        }
        Ok(NextTokenScores { values, vocab_size })
    }
}
