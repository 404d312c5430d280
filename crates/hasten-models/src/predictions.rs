//! What a language model makes of examples' trained tokens: a loss, log-probabilities or logits.

use hasten::internal::TokenShare;
use hasten::ops::{Distillation, DistillationLoss, IGNORED, padded_size};
use hasten::torch::{operator, with_grad, without_autocast};
use hasten::{DType, Pass, Result, Tensor, bug, refuse};

use crate::batch::PackedBatch;
use crate::indices::{index_tensor, padded_ids, padded_index_tensor};
use crate::lm_head::LmHead;
use crate::trainable_model::Prediction;
use crate::{Example, Model};

/// A forward pass up to the head, with a row for each trained token of its examples, in their order.
///
/// Only [`Self::logits`] ever holds all the logits, unless the model's own code has made them.
pub struct Predictions<'a> {
    lm_head: &'a LmHead,
    /// Its rows are padded to the size that suits the device.
    prediction: Prediction,
    /// For each of those rows.
    labels: Vec<i64>,
    count: usize,
    pass: Pass,
    own_tokens: Option<OwnTokens>,
}

/// Under context parallelism a rank has rows for only some of the trained tokens. The ranks join their results.
struct OwnTokens {
    share: TokenShare,
    /// For each row, which of the trained tokens it is.
    positions: Vec<usize>,
}

impl OwnTokens {
    /// From values for this rank's rows to values for all `count` tokens, and zeros after those.
    fn gather(&self, values: &Tensor, count: usize) -> Result<Tensor> {
        let with_zero = Tensor::cat(&[values.clone(), values.detach()?.narrow(0, 0, 1)?.zeros_like()?], 0)?;
        let mut rows = vec![values.shape()[0] as i64; padded_size(count, values.device())];
        for (row, position) in self.positions.iter().enumerate() {
            rows[*position] = row as i64;
        }
        self.share.sum(with_zero.index_select(0, &index_tensor(&rows, values.device())?)?)
    }
}

impl Model {
    /// Runs a language model on the examples.
    pub fn predict(&self, pass: &Pass, examples: &[Example]) -> Result<Predictions<'_>> {
        self.predict_with(pass, examples, &vec![0; examples.len()])
    }

    /// As [`Self::predict`], but a source with which the example before also begins is computed once.
    ///
    /// That needs a causal model of hasten's own, and no dropout. Otherwise each example is computed whole.
    pub fn predict_sharing_prompts(&self, pass: &Pass, examples: &[Example]) -> Result<Predictions<'_>> {
        let spec = &self.spec;
        // LongRoPE gives a prompt other angles in a longer sequence.
        let can_share = !spec.is_encoder_decoder && spec.transformers.is_none() && spec.rope_switch_length.is_none();
        let mut shared_lens = vec![0; examples.len()];
        if can_share && !(pass.is_training() && self.may_drop_out) {
            for (shared_len, pair) in shared_lens.iter_mut().skip(1).zip(examples.windows(2)) {
                let source = &pair[1].source;
                let earlier_inputs = pair[0].source.iter().chain(pair[0].target_inputs());
                if earlier_inputs.take(source.len()).eq(source) {
                    *shared_len = source.len();
                }
            }
        }
        self.predict_with(pass, examples, &shared_lens)
    }

    /// transformers computes logits everywhere, shifts the labels and ignores those of -100. Picking the rows first
    /// gives the same loss, and spares the head the rest.
    fn predict_with(&self, pass: &Pass, examples: &[Example], shared_lens: &[usize]) -> Result<Predictions<'_>> {
        let Some(lm_head) = &self.lm_head else { refuse!("a classifier gives labels, and predicts no tokens") };
        let is_unusable =
            |example: &Example| example.source.is_empty() || example.label.is_some() || example.trained() == 0;
        if examples.is_empty() || examples.iter().any(is_unusable) {
            refuse!("a batch needs at least one example, and each example a source token and a target token");
        }
        let device = pass.device();
        let encoder_batch = self.encoder_batch(examples.iter().map(|example| &example.source), pass);
        let input_ids = examples.iter().map(|example| self.decoder_input_ids(&example.source, example.target_inputs()));
        let batch = PackedBatch::new(input_ids, device).with_encoder(encoder_batch.as_ref());
        let batch = batch.share_prefixes(shared_lens)?.share_tokens(pass);

        // A sequence's last row predicts its last target token.
        let mut rows = Vec::new();
        for (example, end) in examples.iter().zip(&batch.cu_seqlens()[1..]) {
            let first_token = end - example.target.len();
            rows.extend(example.trained_positions().map(|position| batch.row_of(first_token + position)));
        }
        let mut labels: Vec<_> = examples.iter().flat_map(Example::trained_tokens).collect();
        let count = labels.len();
        let mut own_tokens = None;
        if let Some(share) = batch.token_share.clone() {
            let positions: Vec<_> = (0..count).filter(|position| share.rows().contains(&rows[*position])).collect();
            labels = positions.iter().map(|position| labels[*position]).collect();
            rows = positions.iter().map(|position| rows[*position] - share.rows().start).collect();
            own_tokens = Some(OwnTokens { share, positions });
        }
        // A rank with no trained token has a row all the same, since the others need its part of backward.
        rows.resize(rows.len().max(1), 0);
        let mut labels = padded_ids(&labels, IGNORED, device);
        labels.resize(padded_size(rows.len(), device), IGNORED);

        let keeps_all = own_tokens.is_none() && rows.iter().copied().eq(0..batch.input_ids.len());
        let rows_to_keep = if keeps_all { None } else { Some(padded_index_tensor(rows, device)?) };
        let prediction = self.runner.predict(self, pass, encoder_batch.as_ref(), &batch, rows_to_keep.as_ref())?;
        Ok(Predictions { lm_head, prediction, labels, count, pass: pass.clone(), own_tokens })
    }

    /// The decoder's input. With an encoder to read the source, it is the target after transformers' `shift_right`.
    fn decoder_input_ids<'a>(&'a self, source: &'a [u32], target: &'a [u32]) -> impl Iterator<Item = &'a u32> {
        let start =
            if self.spec.is_encoder_decoder { std::slice::from_ref(&self.spec.decoder_start_token_id) } else { source };
        start.iter().chain(target)
    }
}

impl Predictions<'_> {
    /// The trained tokens.
    pub fn count(&self) -> usize {
        self.count
    }

    /// `[count, vocab_size]`.
    pub fn logits(&self) -> Result<Tensor> {
        let logits = match (&self.prediction, &self.own_tokens) {
            (Prediction::HiddenStates(hidden_states), None) => {
                self.lm_head.logits(&hidden_states.narrow(0, 0, self.count)?)?
            }
            (Prediction::HiddenStates(hidden_states), Some(own_tokens)) => {
                own_tokens.gather(&self.lm_head.logits(hidden_states)?, self.count)?.narrow(0, 0, self.count)?
            }
            (Prediction::Logits(logits), _) => logits.narrow(0, 0, self.count)?,
            (Prediction::OnLastStage, _) => self.stand_in(&[self.count, self.lm_head.vocab_size()])?,
        };
        // A pipeline's stages must agree on the type.
        let logits = if self.pass.has_stages() { logits.to_dtype(DType::F32)? } else { logits };
        self.pass.result_of_last_stage(&logits)
    }

    /// The sum over the tokens, in 32 bits.
    pub fn cross_entropy(&self) -> Result<Tensor> {
        let loss = match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                let loss = self.lm_head.cross_entropy(hidden_states, &self.labels)?;
                self.sum_over_ranks(loss.to(hidden_states.device(), loss.dtype())?)?
            }
            Prediction::Logits(logits) => {
                let labels = index_tensor(&self.labels, logits.device())?;
                without_autocast(logits.device(), || logits.to_dtype(DType::F32)?.cross_entropy_sum(&labels))?
            }
            Prediction::OnLastStage => self.stand_in(&[])?,
        };
        self.pass.result_of_last_stage(&loss)
    }

    /// Each token's log-probability when the logits are divided by `temperature`, in 32 bits. Zeros follow, up to the
    /// [size that suits the device](hasten::ops::padded_size).
    pub fn log_probs(&self, temperature: f64) -> Result<Tensor> {
        let log_probs = match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                let log_probs = self.lm_head.log_probs(hidden_states, &self.labels, temperature)?;
                let log_probs = log_probs.to(hidden_states.device(), DType::F32)?;
                match &self.own_tokens {
                    Some(own_tokens) => own_tokens.gather(&log_probs, self.count)?,
                    None => log_probs,
                }
            }
            Prediction::Logits(logits) => without_autocast(logits.device(), || {
                let logits = logits.to_dtype(DType::F32)?.scale(temperature.recip())?;
                let labels = index_tensor(&self.labels, logits.device())?;
                let no_reduction = 0_i64;
                operator!("aten::cross_entropy_loss", logits, labels, (), no_reduction)?[0].scale(-1.0)
            })?,
            Prediction::OnLastStage => self.stand_in(&[padded_size(self.count, self.pass.device())])?,
        };
        self.pass.result_of_last_stage(&log_probs)
    }

    /// The loss against a teacher's predictions for the same examples.
    pub fn distill(&self, teacher: &Predictions, distillation: Distillation) -> Result<DistillationLoss> {
        let sums = match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                let teacher_logits = teacher.logits_by_rows()?;
                let sums = self.lm_head.fused(
                    hidden_states,
                    &self.labels,
                    1.0,
                    |hidden_states, weight, labels, options| {
                        distillation.of_head(hidden_states, weight, labels, options, teacher_logits)
                    },
                )?;
                map_sums(sums, |sum| self.sum_over_ranks(sum))?
            }
            Prediction::Logits(logits) => {
                let labels = index_tensor(&self.labels[..self.count], logits.device())?;
                distillation.of_logits(&self.logits()?, with_grad(false, || teacher.logits())?, &labels)?
            }
            Prediction::OnLastStage => DistillationLoss {
                loss: self.stand_in(&[])?,
                divergence: self.stand_in(&[])?,
                cross_entropy: self.stand_in(&[])?,
            },
        };
        map_sums(sums, |sum| self.pass.result_of_last_stage(&sum))
    }

    /// Gives the logits of so many rows from a start. It makes no collective, so ranks may call it unequally often.
    fn logits_by_rows(&self) -> Result<impl Fn(usize, usize) -> Result<Tensor>> {
        let (by_row, weight) = match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                (hidden_states, Some(self.lm_head.whole_weight(hidden_states.device())?))
            }
            Prediction::Logits(logits) => (logits, None),
            Prediction::OnLastStage => bug!("a teacher's logits are on the last stage"),
        };
        Ok(move |start, rows| match &weight {
            Some(weight) => self.lm_head.logits_with(&by_row.narrow(0, start, rows)?, weight),
            None => by_row.narrow(0, start, rows),
        })
    }

    fn sum_over_ranks(&self, term: Tensor) -> Result<Tensor> {
        match &self.own_tokens {
            Some(own_tokens) => own_tokens.share.sum(term),
            None => Ok(term),
        }
    }

    /// What an earlier stage has in a result's place, so that the same objective can run on every stage.
    fn stand_in(&self, shape: &[usize]) -> Result<Tensor> {
        Tensor::full(shape, 0.0, DType::F32, self.pass.device())
    }
}

fn map_sums(sums: DistillationLoss, map: impl Fn(Tensor) -> Result<Tensor>) -> Result<DistillationLoss> {
    Ok(DistillationLoss {
        loss: map(sums.loss)?,
        divergence: map(sums.divergence)?,
        cross_entropy: map(sums.cross_entropy)?,
    })
}
