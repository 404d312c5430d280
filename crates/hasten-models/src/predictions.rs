//! What a language model makes of examples' trained tokens: a loss, log-probabilities or logits.

use hasten::ops::{Distillation, DistillationLoss, IGNORED, head_cross_entropy, head_log_probs};
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Pass, Result, Tensor, refuse};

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
    labels: Vec<u32>,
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
        let batch = batch.share_prefixes(shared_lens)?;

        // A sequence's last row predicts its last target token.
        let mut rows = Vec::new();
        for (example, end) in examples.iter().zip(&batch.cu_seqlens()[1..]) {
            let first_token = end - example.target.len();
            rows.extend(example.trained_positions().map(|position| batch.row_of(first_token + position)));
        }
        let keeps_all = rows.iter().copied().eq(0..batch.input_ids.len());
        let rows_to_keep = if keeps_all { None } else { Some(padded_index_tensor(rows, device)?) };
        let prediction = self.runner.predict(self, pass, encoder_batch.as_ref(), &batch, rows_to_keep.as_ref())?;
        Ok(Predictions { lm_head, prediction, labels: examples.iter().flat_map(Example::trained_tokens).collect() })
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
        self.labels.len()
    }

    /// `[count, vocab_size]`.
    pub fn logits(&self) -> Result<Tensor> {
        self.logits_of_rows(0, self.count())
    }

    /// The sum over the tokens, in 32 bits.
    pub fn cross_entropy(&self) -> Result<Tensor> {
        match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                let loss = self.lm_head.fused(hidden_states, &self.labels, 1.0, head_cross_entropy)?;
                loss.to(hidden_states.device(), loss.dtype())
            }
            Prediction::Logits(logits) => {
                let labels = self.padded_labels(logits)?;
                without_autocast(logits.device(), || logits.to_dtype(DType::F32)?.cross_entropy_sum(&labels))
            }
        }
    }

    /// Each token's log-probability when the logits are divided by `temperature`, in 32 bits. Zeros follow, up to the
    /// [size that suits the device](hasten::ops::padded_size).
    pub fn log_probs(&self, temperature: f64) -> Result<Tensor> {
        match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                let log_probs = self.lm_head.fused(hidden_states, &self.labels, temperature, head_log_probs)?;
                log_probs.to(hidden_states.device(), DType::F32)
            }
            Prediction::Logits(logits) => without_autocast(logits.device(), || {
                let logits = logits.to_dtype(DType::F32)?.scale(temperature.recip())?;
                let no_reduction = 0_i64;
                operator!("aten::cross_entropy_loss", logits, self.padded_labels(&logits)?, (), no_reduction)?[0]
                    .scale(-1.0)
            }),
        }
    }

    /// The loss against a teacher's predictions for the same examples.
    pub fn distill(&self, teacher: &Predictions, distillation: Distillation) -> Result<DistillationLoss> {
        match &self.prediction {
            Prediction::HiddenStates(hidden_states) => {
                self.lm_head.fused(hidden_states, &self.labels, 1.0, |hidden_states, weight, labels, options| {
                    let teacher_logits = |start, rows| teacher.logits_of_rows(start, rows);
                    distillation.of_head(hidden_states, weight, labels, options, teacher_logits)
                })
            }
            Prediction::Logits(logits) => {
                let labels = self.padded_labels(logits)?.narrow(0, 0, self.count())?;
                distillation.of_logits(&self.logits()?, teacher.logits()?, &labels)
            }
        }
    }

    fn logits_of_rows(&self, start: usize, rows: usize) -> Result<Tensor> {
        match &self.prediction {
            Prediction::HiddenStates(hidden_states) => self.lm_head.logits(&hidden_states.narrow(0, start, rows)?),
            Prediction::Logits(logits) => logits.narrow(0, start, rows),
        }
    }

    fn padded_labels(&self, logits: &Tensor) -> Result<Tensor> {
        index_tensor(&padded_ids(&self.labels, IGNORED, logits.device()), logits.device())
    }
}
