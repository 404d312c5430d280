//! A batch of sequences packed end to end with no padding between them, and the keys that its queries attend to.
//!
//! Training and generation share each architecture's forward pass. The pass asks its [`PackedBatch`] for
//! [`AttentionMetadata`], and only that knows whether keys and values go to or come from a [`KvCache`].

use std::cell::RefCell;
use std::rc::Rc;

use hasten::internal::TokenShare;
use hasten::ops::sublayer::{AttentionStep, suits_fusing};
use hasten::ops::{AttentionOptions, MaskType, Packing, Rotation, padded_size};
use hasten::{DType, Device, Pass, Result, Tensor, bug};

use crate::indices::{index_tensor, padded_index_tensor};
use crate::kv_cache::{AttentionKind, CacheSlots, KvCache, PassLengths};
use crate::recurrence::Recurrence;
use crate::shared_prefixes::{SharedPrefixes, on_whole_sequences};

/// The tokens of one forward pass through an encoder or a decoder.
pub(crate) struct PackedBatch {
    pub(crate) input_ids: Vec<u32>,
    /// The tokens of each sequence in `input_ids`, counting any that it shares.
    pub(crate) seq_lens: Vec<usize>,
    /// `None` if each sequence has rows of its own for all its tokens.
    shared: Option<Rc<SharedPrefixes>>,
    /// Under context parallelism, the rows that this rank runs.
    pub(crate) token_share: Option<TokenShare>,
    /// The tokens of each sequence that were in the KV cache before this pass.
    past_lens: Vec<usize>,
    /// The lengths of the sequences that the encoder reads, or has read. Empty if there is no encoder.
    encoder_seq_lens: Vec<usize>,
    phase: Phase,
    /// For a decode step that may be replayed.
    step_inputs: Option<Rc<StepInputs>>,
    pub(crate) device: Device,
}

#[derive(Clone)]
pub(crate) enum Phase {
    /// Whole sequences, with no KV cache. Evaluation and every encoder run like this too.
    Training,
    /// Whole prompts, whose keys and values fill the cache's rows from `first_row` on.
    Prefill { kv_cache: Rc<KvCache>, first_row: usize },
    /// One new token for each sequence in the cache.
    Decode(Rc<KvCache>),
}

/// All that differs between the decode steps that one graph replays, on the device and in memory that stays.
pub(crate) struct StepInputs {
    /// `[2, sequences]`.
    tokens_and_positions: Tensor,
    /// The keys that attention looks at, which are enough for the longest sequence.
    pub(crate) key_len: usize,
    /// What the first step sent to the device for all of them.
    constants: RefCell<Vec<(Vec<f32>, Tensor)>>,
}

impl StepInputs {
    pub(crate) fn new(sequences: usize, key_len: usize, device: Device) -> Result<Self> {
        let tokens_and_positions = Tensor::empty(&[2, sequences], DType::I64, device)?;
        Ok(Self { tokens_and_positions, key_len, constants: RefCell::default() })
    }

    fn tokens(&self) -> Result<Tensor> {
        self.tokens_and_positions.narrow(0, 0, 1)?.flatten(0, 1)
    }

    pub(crate) fn positions(&self) -> Result<Tensor> {
        self.tokens_and_positions.narrow(0, 1, 1)?.flatten(0, 1)
    }
}

impl PackedBatch {
    /// Whole sequences, with no KV cache.
    pub(crate) fn new<'a, S: IntoIterator<Item = &'a u32>>(
        sequences: impl IntoIterator<Item = S>,
        device: Device,
    ) -> Self {
        let mut input_ids = Vec::new();
        let mut seq_lens = Vec::new();
        for sequence in sequences {
            let start = input_ids.len();
            input_ids.extend(sequence);
            seq_lens.push(input_ids.len() - start);
        }
        let past_lens = vec![0; seq_lens.len()];
        let phase = Phase::Training;
        let encoder_seq_lens = Vec::new();
        Self {
            input_ids,
            seq_lens,
            shared: None,
            token_share: None,
            past_lens,
            encoder_seq_lens,
            phase,
            step_inputs: None,
            device,
        }
    }

    /// Packs the first `shared_lens` tokens of each sequence once. They must begin the sequence before it too.
    pub(crate) fn share_prefixes(mut self, shared_lens: &[usize]) -> Result<Self> {
        if shared_lens.iter().any(|shared_len| *shared_len > 0) {
            let shared = SharedPrefixes::new(&self.seq_lens, shared_lens, self.device)?;
            self.input_ids = shared.token_of_row.iter().map(|token| self.input_ids[*token]).collect();
            self.shared = Some(Rc::new(shared));
        }
        Ok(self)
    }

    /// Under context parallelism, leaves this rank with its share of the packed rows.
    pub(crate) fn share_tokens(self, pass: &Pass) -> Self {
        Self { token_share: TokenShare::of(pass, self.input_ids.len()), ..self }
    }

    /// The pass in which dropout knows this batch's rows.
    pub(crate) fn packed_pass(&self, pass: &Pass) -> Pass {
        let packed = pass.packed(&self.seq_lens);
        match &self.token_share {
            Some(share) => share.narrow(&packed),
            None => packed,
        }
    }

    /// The rows of the hidden states on this rank, with any padding.
    pub(crate) fn rows(&self) -> usize {
        match &self.token_share {
            Some(share) => share.rows().len(),
            None => padded_size(self.input_ids.len(), self.device),
        }
    }

    /// Of a value for each packed row, those of this rank's [rows](Self::rows). Padding has 0.
    fn by_row(&self, values: impl Iterator<Item = usize>) -> Vec<i64> {
        let first = self.token_share.as_ref().map_or(0, |share| share.rows().start);
        values.chain(std::iter::repeat(0)).skip(first).take(self.rows()).map(|value| value as i64).collect()
    }

    /// As [`Self::by_row`], on the device.
    pub(crate) fn tensor_by_row(&self, values: impl Iterator<Item = usize>) -> Result<Tensor> {
        index_tensor(&self.by_row(values), self.device)
    }

    pub(crate) fn ids_by_row(&self) -> Vec<i64> {
        self.by_row(self.input_ids.iter().map(|id| *id as usize))
    }

    /// The packed row of a token, which is counted through the whole sequences.
    pub(crate) fn row_of(&self, token: usize) -> usize {
        self.shared.as_ref().map_or(token, |shared| shared.row_of_token[token])
    }

    /// Has each sequence cross-attend to its counterpart in the encoder's batch, if there is one.
    pub(crate) fn with_encoder(mut self, encoder_batch: Option<&Self>) -> Self {
        if let Some(encoder_batch) = encoder_batch {
            self.encoder_seq_lens.clone_from(&encoder_batch.seq_lens);
        }
        self
    }

    /// Makes this batch of prompts fill new rows of the cache.
    pub(crate) fn prefill(self, kv_cache: &Rc<KvCache>) -> Result<Self> {
        let first_row = kv_cache.begin_prefill(&self.seq_lens, &self.encoder_seq_lens, self.device)?;
        Ok(Self { phase: Phase::Prefill { kv_cache: Rc::clone(kv_cache), first_row }, ..self })
    }

    /// One new token for each sequence in the cache.
    pub(crate) fn decode(tokens: &[u32], kv_cache: &Rc<KvCache>, device: Device) -> Result<Self> {
        Ok(Self {
            past_lens: kv_cache.begin_decode(device)?,
            encoder_seq_lens: kv_cache.encoder_seq_lens(),
            phase: Phase::Decode(Rc::clone(kv_cache)),
            ..Self::new(tokens.chunks(1), device)
        })
    }

    /// Sends a decode step to these inputs. Sequences of one token pad it to their size, in rows of the cache that are free.
    pub(crate) fn through(mut self, inputs: &Rc<StepInputs>) -> Result<Self> {
        let shape @ [_, sequences] = inputs.tokens_and_positions.dims()?;
        self.input_ids.resize(sequences, 0);
        self.seq_lens.resize(sequences, 1);
        self.past_lens.resize(sequences, 0);
        let tokens = self.input_ids.iter().map(|&id| i64::from(id));
        let values: Vec<i64> = tokens.chain(self.position_ids().map(|position| position as i64)).collect();
        inputs.tokens_and_positions.copy_(&Tensor::from_slice(&values, &shape, self.device)?)?;
        Ok(Self { step_inputs: Some(Rc::clone(inputs)), ..self })
    }

    /// Whether a replay may follow, so that nothing may be decided from the lengths on the host.
    pub(crate) fn may_be_replayed(&self) -> bool {
        self.step_inputs.is_some()
    }

    /// The tokens on the device, padded to the size that suits it.
    pub(crate) fn input_tensor(&self) -> Result<Tensor> {
        match &self.step_inputs {
            Some(inputs) => inputs.tokens(),
            None => index_tensor(&self.ids_by_row(), self.device),
        }
    }

    /// As [`Self::input_tensor`], for [`Self::position_ids`].
    pub(crate) fn position_tensor(&self) -> Result<Tensor> {
        match &self.step_inputs {
            Some(inputs) => inputs.positions(),
            None => self.tensor_by_row(self.position_ids()),
        }
    }

    /// Numbers that are the same for every batch, on the device.
    pub(crate) fn constant(&self, values: &[f32]) -> Result<Tensor> {
        let upload = || Tensor::from_slice(values, &[values.len()], self.device);
        let Some(inputs) = &self.step_inputs else { return upload() };
        let mut constants = inputs.constants.borrow_mut();
        if let Some((_, tensor)) = constants.iter().find(|(known, _)| known == values) {
            return Ok(tensor.clone());
        }
        let tensor = upload()?;
        constants.push((values.to_vec(), tensor.clone()));
        Ok(tensor)
    }

    pub(crate) fn is_decoding(&self) -> bool {
        matches!(self.phase, Phase::Decode(_))
    }

    /// The KV cache, if this is a decode step that fused sublayers suit.
    pub(crate) fn cache_for_fusing(&self, pass: &Pass) -> Result<Option<&KvCache>> {
        Ok(match &self.phase {
            Phase::Decode(kv_cache) if pass.uses_adapters() && suits_fusing(pass, self.num_sequences())? => {
                Some(kv_cache)
            }
            _ => None,
        })
    }

    pub(crate) fn num_sequences(&self) -> usize {
        self.seq_lens.len()
    }

    /// The length of the longest sequence, with its cached tokens.
    pub(crate) fn max_seq_len(&self) -> usize {
        self.past_lens.iter().zip(&self.seq_lens).map(|(past_len, seq_len)| past_len + seq_len).max().unwrap_or(0)
    }

    /// Each row's position in its sequence.
    pub(crate) fn position_ids(&self) -> impl Iterator<Item = usize> {
        let lengths = self.past_lens.iter().zip(&self.seq_lens);
        let mut positions: Vec<_> = lengths.flat_map(|(past_len, seq_len)| *past_len..past_len + seq_len).collect();
        if let Some(shared) = &self.shared {
            positions = shared.token_of_row.iter().map(|token| positions[*token]).collect();
        }
        positions.into_iter()
    }

    /// For each token, the length of its sequence, with its cached tokens.
    pub(crate) fn lengths_by_token(&self) -> impl Iterator<Item = usize> {
        let lengths = self.past_lens.iter().zip(&self.seq_lens);
        lengths.flat_map(|(past_len, seq_len)| std::iter::repeat_n(past_len + seq_len, *seq_len))
    }

    /// Positions as fairseq numbers them: they start at `padding_idx + 1`, and a padding token is at `padding_idx`.
    pub(crate) fn fairseq_position_ids(&self, padding_idx: usize) -> Vec<usize> {
        let mut input_ids = self.input_ids.iter();
        let mut position_ids = Vec::new();
        for (past_len, seq_len) in self.past_lens.iter().zip(&self.seq_lens) {
            let mut position = padding_idx + past_len;
            for &id in input_ids.by_ref().take(*seq_len) {
                if id as usize == padding_idx {
                    position_ids.push(padding_idx);
                } else {
                    position += 1;
                    position_ids.push(position);
                }
            }
        }
        position_ids
    }

    /// The rows of the packed batch at which each sequence starts, and after the last the total.
    pub(crate) fn cu_seqlens(&self) -> Vec<usize> {
        let mut end = 0;
        let mut cu_seqlens = vec![0];
        for seq_len in &self.seq_lens {
            end += seq_len;
            cu_seqlens.push(end);
        }
        cu_seqlens
    }

    /// The row of each sequence's first token.
    pub(crate) fn first_token_rows(&self) -> Result<Tensor> {
        padded_index_tensor(self.cu_seqlens().into_iter().take(self.num_sequences()), self.device)
    }

    /// The row of each sequence's last token.
    pub(crate) fn last_token_rows(&self) -> Result<Tensor> {
        padded_index_tensor(self.cu_seqlens().into_iter().skip(1).map(|end| end - 1), self.device)
    }

    pub(crate) fn self_attention(&self, mask_type: MaskType) -> Result<Rc<AttentionMetadata>> {
        self.attention(AttentionKind::SelfAttention(mask_type))
    }

    /// `None` unless the batch is for a decoder that has an encoder.
    pub(crate) fn cross_attention(&self) -> Result<Option<Rc<AttentionMetadata>>> {
        if self.encoder_seq_lens.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.attention(AttentionKind::CrossAttention)?))
    }

    /// For the layers that convolve or recur.
    pub(crate) fn recurrence(&self) -> Rc<Recurrence> {
        Rc::new(Recurrence { seq_lens: self.seq_lens.clone(), shared: self.shared.clone(), phase: self.phase.clone() })
    }

    fn attention(&self, kind: AttentionKind) -> Result<Rc<AttentionMetadata>> {
        let mode = match &self.phase {
            Phase::Training => AttentionMode::Training { packing: self.packing(kind)? },
            Phase::Prefill { kv_cache, first_row } => AttentionMode::Prefill {
                packing: self.packing(kind)?,
                slots: self.cache_slots(kv_cache, kind, *first_row)?,
                kv_cache: Rc::clone(kv_cache),
            },
            Phase::Decode(kv_cache) => {
                let slots = self.cache_slots(kv_cache, kind, 0)?;
                let mask = match &self.step_inputs {
                    Some(inputs) => Some(slots.step_mask(inputs)?),
                    None => slots.decode_mask(self.device)?,
                };
                AttentionMode::Decode { mask, slots, kv_cache: Rc::clone(kv_cache) }
            }
        };
        Ok(Rc::new(AttentionMetadata {
            mode,
            shared: self.shared.clone(),
            token_share: self.token_share.clone(),
            encoder_seq_lens: self.encoder_seq_lens.clone(),
        }))
    }

    fn cache_slots(&self, kv_cache: &KvCache, kind: AttentionKind, first_row: usize) -> Result<CacheSlots> {
        let none = vec![0; self.num_sequences()];
        let (past_lens, new_lens) = match kind {
            AttentionKind::SelfAttention(_) => (&self.past_lens, &self.seq_lens),
            AttentionKind::CrossAttention if self.is_decoding() => (&self.encoder_seq_lens, &none),
            AttentionKind::CrossAttention => (&none, &self.encoder_seq_lens),
        };
        kv_cache.slots(kind, PassLengths { first_row, past_lens, new_lens }, self.step_inputs.as_deref(), self.device)
    }

    fn packing(&self, kind: AttentionKind) -> Result<Packing> {
        match kind {
            AttentionKind::SelfAttention(mask_type) => Packing::new(&self.seq_lens, mask_type, self.device),
            AttentionKind::CrossAttention => Packing::across(&self.seq_lens, &self.encoder_seq_lens, self.device),
        }
    }
}

/// These rows of a packed batch's hidden states, or with `None` all of them.
pub(crate) fn keep_rows(hidden_states: &Tensor, rows: Option<&Tensor>) -> Result<Tensor> {
    match rows {
        Some(rows) => hidden_states.index_select(0, rows),
        None => Ok(hidden_states.clone()),
    }
}

/// Which keys each query sees. A forward pass makes it once, and uses it in every layer.
pub(crate) struct AttentionMetadata {
    mode: AttentionMode,
    shared: Option<Rc<SharedPrefixes>>,
    token_share: Option<TokenShare>,
    encoder_seq_lens: Vec<usize>,
}

/// Where the keys and values are. Self-attention and cross-attention each go through all three modes.
enum AttentionMode {
    /// Queries attend to this pass's keys, and nothing is stored.
    Training { packing: Packing },
    /// Queries attend to this pass's keys, which are also stored.
    Prefill { packing: Packing, kv_cache: Rc<KvCache>, slots: CacheSlots },
    /// Each sequence's one query attends to its stored keys. There is no mask if every query sees them all.
    Decode { kv_cache: Rc<KvCache>, slots: CacheSlots, mask: Option<Tensor> },
}

impl AttentionMetadata {
    /// The number of keys that a position bias must cover.
    pub(crate) fn key_len(&self) -> usize {
        match &self.mode {
            AttentionMode::Training { packing } | AttentionMode::Prefill { packing, .. } => packing.longest(),
            AttentionMode::Decode { slots, .. } => slots.key_len,
        }
    }

    /// From `[tokens, heads, head_dim]` each, to `[tokens, num_heads * head_dim]`.
    pub(crate) fn attend(
        &self,
        pass: &Pass,
        layer_idx: usize,
        qkv: [Tensor; 3],
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        self.store(layer_idx, &qkv[1], &qkv[2])?;
        self.attend_to_shared(pass, layer_idx, qkv, options)
    }

    /// Adds a layer's new keys and values to the KV cache, if there is one.
    pub(crate) fn store(&self, layer_idx: usize, keys: &Tensor, values: &Tensor) -> Result<()> {
        match &self.mode {
            AttentionMode::Training { .. } => Ok(()),
            AttentionMode::Prefill { kv_cache, slots, .. } | AttentionMode::Decode { kv_cache, slots, .. } => {
                kv_cache.store(slots, layer_idx, keys, values)
            }
        }
    }

    /// What a layer's fused attention needs to know of a decode step.
    pub(crate) fn fused_step<'a>(
        &'a self,
        layer_idx: usize,
        rotation: Option<&'a Rotation>,
    ) -> Result<AttentionStep<'a>> {
        let AttentionMode::Decode { kv_cache, slots, .. } = &self.mode else { bug!("only a decode step is fused") };
        Ok(slots.fused_step(kv_cache.layer(slots.kind, layer_idx)?, rotation))
    }

    /// As [`Self::attend`], for keys and values that the layer `source_idx` has already stored.
    pub(crate) fn attend_to_shared(
        &self,
        pass: &Pass,
        source_idx: usize,
        [query, key, value]: [Tensor; 3],
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        match &self.mode {
            AttentionMode::Training { packing } | AttentionMode::Prefill { packing, .. } => {
                let attend = |qkv: [&Tensor; 3], options: &AttentionOptions| {
                    on_whole_sequences(self.shared.as_deref(), qkv, |qkv| packing.attend(pass, qkv, options))
                };
                match &self.token_share {
                    Some(share) => share.attend(pass, [&query, &key, &value], options, attend),
                    None => attend([&query, &key, &value], options),
                }
            }
            AttentionMode::Decode { kv_cache, slots, mask } => {
                slots.attend(&query, &kv_cache.layer(slots.kind, source_idx)?, mask.as_ref(), options)
            }
        }
    }

    /// Cross-attention. `project` makes keys and values of the encoder's output, unless the KV cache has them.
    pub(crate) fn attend_to_encoder(
        &self,
        pass: &Pass,
        layer_idx: usize,
        query: Tensor,
        encoder_hidden_states: Option<&Tensor>,
        project: impl FnOnce(&Pass, &Tensor) -> Result<[Tensor; 2]>,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        if let AttentionMode::Decode { kv_cache, slots, mask } = &self.mode {
            return slots.attend(&query, &kv_cache.layer(slots.kind, layer_idx)?, mask.as_ref(), options);
        }
        let Some(encoder_hidden_states) = encoder_hidden_states else {
            bug!("cross-attention needs the encoder's output, except in decoding");
        };
        // An adapter's dropout must know that these rows are the encoder's tokens.
        let [key, value] = project(&pass.packed(&self.encoder_seq_lens), encoder_hidden_states)?;
        self.attend(pass, layer_idx, [query, key, value], options)
    }
}
