//! The model's part in generation: prefills and decode steps, over one KV cache with a row for each running sequence.

use std::rc::Rc;

use hasten::{DType, Pass, Result, Tensor, refuse};

use super::replay::ReplayedSteps;
use super::{Generation, Request};
use crate::Model;
use crate::batch::PackedBatch;
use crate::kv_cache::{CacheSize, KvCache};
use crate::lm_head::LmHead;
use crate::transformers::Decoding;

/// The cache has room for this many new tokens from the start. A higher limit is seldom reached, so it grows beyond.
const RESERVED_NEW_TOKENS: usize = 2048;

pub(super) struct Decoder<'a> {
    model: &'a Model,
    lm_head: &'a LmHead,
    pass: &'a Pass,
    /// The most prompts that run together.
    max_prompts: usize,
    state: State<'a>,
    has_run: bool,
}

enum State<'a> {
    Native(NativeState),
    /// The model keeps its own cache, in Python. It is told the rows that go on with each step's tokens.
    Own {
        decoding: Decoding<'a>,
        rows: Vec<usize>,
    },
}

struct NativeState {
    kv_cache: Rc<KvCache>,
    /// Each row's tokens, for a model whose cache has to be made again at some length.
    history: Option<Vec<Vec<u32>>>,
    /// `None` where steps cannot be captured as graphs.
    replayed: Option<ReplayedSteps>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(model: &'a Model, pass: &'a Pass, requests: &[Request], options: &Generation) -> Result<Self> {
        let Some(lm_head) = &model.lm_head else { refuse!("a classifier gives labels, and generates no text") };
        let own_decoding = model.runner.own_decoding();
        // One rank's prefill would meet another's decode step, and an encoder has units that a decode step lacks.
        let has_unlike_passes = model.spec.is_encoder_decoder || own_decoding.is_some();
        let max_prompts = match options.batch_size {
            Some(batch_size) if !(has_unlike_passes && pass.has_sharded_weights()) => batch_size.min(requests.len()),
            _ => requests.len(),
        };

        let state = if let Some(decoding) = own_decoding {
            State::Own { decoding, rows: Vec::new() }
        } else {
            let size = cache_size(requests, max_prompts * options.rows_per_prompt());
            State::Native(NativeState {
                kv_cache: Rc::new(KvCache::new(size)),
                history: model.spec.rope_switch_length.map(|_| Vec::new()),
                replayed: ReplayedSteps::new(model, pass)?,
            })
        };
        Ok(Self { model, lm_head, pass, max_prompts, state, has_run: false })
    }

    pub(super) fn max_prompts(&self) -> usize {
        self.max_prompts
    }

    /// Whether a prefill can add rows while others are running.
    pub(super) fn takes_prompts_midway(&self) -> bool {
        matches!(self.state, State::Native(_))
    }

    /// Reads the prompts as one packed batch, into new rows after the running ones. Gives the logits after each.
    pub(super) fn prefill(&mut self, requests: &[Request]) -> Result<Tensor> {
        self.begin_pass()?;
        let sequences: Vec<&[u32]> = requests.iter().map(|request| &request.start.tokens[..]).collect();
        let sources: Vec<Vec<u32>> = requests.iter().filter_map(|request| Some(request.source?.to_vec())).collect();
        match &mut self.state {
            State::Own { decoding, rows } => {
                *rows = (0..requests.len()).collect();
                decoding.prefill(self.model, self.pass, &sequences, &sources)?.to_dtype(DType::F32)
            }
            State::Native(state) => {
                if let Some(history) = &mut state.history {
                    history.extend(sequences.iter().map(|tokens| tokens.to_vec()));
                }
                let kv_cache = Rc::clone(&state.kv_cache);
                self.read_whole(&kv_cache, &sequences, &sources)
            }
        }
    }

    /// Keeps only these rows, in this order. A row may be taken twice, and one that keeps its place costs nothing.
    pub(super) fn keep_rows(&mut self, kept: &[usize]) -> Result<()> {
        match &mut self.state {
            State::Own { rows, .. } => *rows = kept.iter().map(|&row| rows[row]).collect(),
            State::Native(state) => {
                if let Some(history) = &mut state.history {
                    *history = kept.iter().map(|&row| history[row].clone()).collect();
                }
                state.kv_cache.reorder(kept, self.pass.device())?;
            }
        }
        Ok(())
    }

    /// Reads one more token for each row, and gives the logits after it. The next step may overwrite them.
    pub(super) fn decode(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.begin_pass()?;
        if let Some(switch_length) = self.model.spec.rope_switch_length
            && let State::Native(NativeState { kv_cache, history: Some(history), .. }) = &mut self.state
        {
            for (earlier, token) in history.iter_mut().zip(tokens) {
                earlier.push(*token);
            }
            // All of that sequence now gets other angles, so its cached keys no longer hold.
            if history.iter().any(|earlier| earlier.len() == switch_length + 1) {
                let kv_cache = Rc::clone(kv_cache);
                let history = history.clone();
                kv_cache.reorder(&[], self.pass.device())?;
                return self.read_whole(&kv_cache, &history.iter().map(Vec::as_slice).collect::<Vec<_>>(), &[]);
            }
        }
        self.decode_step(tokens)
    }

    /// With sharded weights every rank must run every step, as with transformers' `synced_gpus`. So a rank that has
    /// finished decodes a dummy token until all have.
    pub(super) fn keep_pace_with_other_ranks(&mut self) -> Result<()> {
        while self.pass.must_go_on(false)? {
            match &mut self.state {
                State::Own { decoding, rows } => {
                    decoding.crop_to_first_token()?;
                    *rows = vec![0];
                }
                State::Native(state) => state.kv_cache.crop_to_first_token(),
            }
            self.decode_step(&[0])?;
        }
        Ok(())
    }

    /// Ranks that have finished must learn that this one still needs their shards. All make the first pass.
    fn begin_pass(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_run, true) {
            self.pass.must_go_on(true)?;
        }
        Ok(())
    }

    fn read_whole(&self, kv_cache: &Rc<KvCache>, sequences: &[&[u32]], sources: &[Vec<u32>]) -> Result<Tensor> {
        let encoder_batch = self.model.encoder_batch(sources, self.pass);
        let batch = PackedBatch::new(sequences.iter().copied(), self.pass.device());
        let batch = batch.with_encoder(encoder_batch.as_ref()).prefill(kv_cache)?;
        let last_rows = batch.last_token_rows()?;
        let hidden_states = self.model.forward(self.pass, encoder_batch.as_ref(), &batch, Some(&last_rows))?;
        logits_of(self.pass, self.lm_head, hidden_states, &batch)
    }

    fn decode_step(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let &mut Self { model, lm_head, pass, .. } = self;
        let state = match &mut self.state {
            State::Native(state) => state,
            State::Own { decoding, rows } => {
                let rows = std::mem::replace(rows, (0..tokens.len()).collect());
                return decoding.decode(model, pass, &rows, tokens)?.to_dtype(DType::F32);
            }
        };
        let forward = |batch: &PackedBatch| logits_of(pass, lm_head, model.forward(pass, None, batch, None)?, batch);
        let batch = PackedBatch::decode(tokens, &state.kv_cache, pass.device())?;
        match &mut state.replayed {
            Some(replayed) => replayed.run(pass, batch, state.kv_cache.size(), forward),
            None => forward(&batch),
        }
    }
}

fn cache_size(requests: &[Request], rows: usize) -> CacheSize {
    let mut size = CacheSize { rows, tokens: 0, max_tokens: 0, encoder_tokens: 0 };
    for Request { source, start, .. } in requests {
        size.tokens = size.tokens.max(start.prompt_len + start.max_new_tokens.min(RESERVED_NEW_TOKENS));
        size.max_tokens = size.max_tokens.max(start.prompt_len.saturating_add(start.max_new_tokens));
        size.encoder_tokens = size.encoder_tokens.max(source.map_or(0, <[u32]>::len));
    }
    size
}

/// `[sequences, vocab_size]` in 32 bits, on every stage. Rows of `hidden_states` beyond the sequences are padding.
fn logits_of(pass: &Pass, lm_head: &LmHead, hidden_states: Option<Tensor>, batch: &PackedBatch) -> Result<Tensor> {
    let sequences = batch.num_sequences();
    let logits = match hidden_states {
        Some(hidden_states) => lm_head.logits(&hidden_states.narrow(0, 0, sequences)?)?.to_dtype(DType::F32)?,
        None => Tensor::empty(&[sequences, lm_head.vocab_size()], DType::F32, pass.device())?,
    };
    pass.broadcast_from_last_stage(&logits)
}
