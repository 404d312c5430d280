//! A language model's output layer, from hidden states to logits or straight to the loss.

use hasten::internal::SplitTable;
use hasten::ops::{HeadOptions, frozen_linear, head_cross_entropy, head_log_probs, linear};
use hasten::torch::{grad_enabled, without_autocast};
use hasten::{Builder, DType, Device, Init, Parameter, Result, Tensor};

use crate::architectures::{ModelSpec, Network};
use crate::indices::index_tensor;
use crate::layer_builder::last_stage;
use crate::lora::trainable_tokens::TrainableTokens;
use crate::qat::FakeQuantizer;

/// The name of the head's weight, where that is not the embedding table.
pub(crate) const LM_HEAD_WEIGHT: &str = "lm_head.weight";
pub(crate) const FINAL_LOGITS_BIAS: &str = "final_logits_bias";

pub(crate) struct LmHead {
    pub(crate) weight: Parameter,
    final_logits_bias: Option<Parameter>,
    softcap: Option<f64>,
    /// The rows of `weight` that are trained beside an adapter.
    pub(crate) trainable_tokens: Option<TrainableTokens>,
    pub(crate) fake_quantizer: Option<FakeQuantizer>,
}

impl LmHead {
    /// `None` for a classifier, whose head is part of its network. A bias that the files lack is zero, and left out.
    pub(crate) fn new(
        builder: &Builder,
        spec: &ModelSpec,
        network: &dyn Network,
        is_tied: bool,
        is_bias_stored: bool,
    ) -> Result<Option<Self>> {
        let Some(name) = spec.lm_head_name() else { return Ok(None) };
        let weight = if is_tied {
            network.input_embeddings().weight().clone()
        } else {
            let init = Init::Uniform((spec.hidden_size as f64).sqrt().recip());
            match spec.transformers {
                // transformers' code may read the whole weight.
                Some(_) => builder.parameter(name, &spec.head_shape(), init)?,
                None => builder.on_stage(last_stage(builder)).token_table(name, spec.head_shape(), init)?,
            }
        };
        let final_logits_bias = if spec.has_final_logits_bias && is_bias_stored {
            Some(builder.buffer(FINAL_LOGITS_BIAS, &[1, spec.vocab_size], Init::Constant(0.0))?)
        } else {
            None
        };
        Ok(Some(Self {
            weight,
            final_logits_bias,
            softcap: spec.final_logit_softcapping,
            trainable_tokens: None,
            fake_quantizer: None,
        }))
    }

    pub(crate) fn vocab_size(&self) -> usize {
        self.weight.shape()[0]
    }

    /// From `[tokens, hidden_size]` to `[tokens, vocab_size]`.
    pub(crate) fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        match self.in_pieces() {
            Some(table) if !grad_enabled()? => self.finish_logits(hidden_states, table.logits(hidden_states)?),
            _ => self.logits_with(hidden_states, &self.whole_weight(hidden_states.device())?),
        }
    }

    /// As [`Self::logits`], with the [whole weight](Self::whole_weight) at hand. It makes no collective.
    pub(crate) fn logits_with(&self, hidden_states: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let output_device = hidden_states.device();
        let [hidden_states, weight] = self.operands(hidden_states, weight)?;
        let logits = if weight.requires_grad() {
            linear(&hidden_states, &weight, None)?
        } else {
            frozen_linear(&hidden_states, &weight)?
        };
        let logits = self.finish_logits(&hidden_states, logits)?;
        logits.to(output_device, logits.dtype())
    }

    fn finish_logits(&self, hidden_states: &Tensor, mut logits: Tensor) -> Result<Tensor> {
        if let Some(trainable_tokens) = &self.trainable_tokens {
            trainable_tokens.logit_offsets(hidden_states)?.add_to(&logits, 0)?;
        }
        if let Some(bias) = self.bias_on(logits.device())? {
            logits = without_autocast(logits.device(), || logits.to_dtype(DType::F32)?.add(&bias))?;
        }
        if let Some(softcap) = self.softcap {
            logits = logits.to_dtype(DType::F32)?.scale(softcap.recip())?.tanh()?.scale(softcap)?;
        }
        Ok(logits)
    }

    /// The sum over the tokens, on the head's device. There is a label for each row.
    pub(crate) fn cross_entropy(&self, hidden_states: &Tensor, labels: &[i64]) -> Result<Tensor> {
        match self.in_pieces() {
            Some(_) => self.log_probs(hidden_states, labels, 1.0)?.sum()?.scale(-1.0),
            None => self.fused(hidden_states, labels, 1.0, head_cross_entropy),
        }
    }

    /// Each label's log-probability when the logits are divided by `temperature`, on the head's device.
    pub(crate) fn log_probs(&self, hidden_states: &Tensor, labels: &[i64], temperature: f64) -> Result<Tensor> {
        let Some(table) = self.in_pieces() else {
            return self.fused(hidden_states, labels, temperature, head_log_probs);
        };
        self.with_options(hidden_states, temperature, |hidden_states, options| {
            table.log_probs(hidden_states, labels, options)
        })
    }

    /// Calls one of the operations that fuse the head with a loss, such as [`head_cross_entropy`], with the hidden states,
    /// the whole weight, the labels and the options. The logits are divided by `temperature`.
    ///
    /// The result is on the head's device.
    pub(crate) fn fused<T>(
        &self,
        hidden_states: &Tensor,
        labels: &[i64],
        temperature: f64,
        operation: impl FnOnce(&Tensor, &Tensor, &Tensor, &HeadOptions) -> Result<T>,
    ) -> Result<T> {
        let [hidden_states, weight] = self.operands(hidden_states, &self.whole_weight(hidden_states.device())?)?;
        let labels = index_tensor(labels, hidden_states.device())?;
        self.with_options(&hidden_states, temperature, |hidden_states, options| {
            operation(hidden_states, &weight, &labels, options)
        })
    }

    fn with_options<T>(
        &self,
        hidden_states: &Tensor,
        temperature: f64,
        operation: impl FnOnce(&Tensor, &HeadOptions) -> Result<T>,
    ) -> Result<T> {
        let mut hidden_states = hidden_states.clone();
        let mut bias = self.bias_on(hidden_states.device())?;
        // Dividing all that the logits are made of divides them, since `c tanh(x / c) / t = (c / t) tanh((x / t) / (c / t))`.
        let softcap = self.softcap.map(|cap| cap / temperature);
        if temperature.to_bits() != 1_f64.to_bits() {
            hidden_states = hidden_states.scale(temperature.recip())?;
            bias = bias.map(|bias| bias.scale(temperature.recip())).transpose()?;
        }
        let offsets = self.trainable_tokens.as_ref().map(|tokens| tokens.logit_offsets(&hidden_states)).transpose()?;
        operation(&hidden_states, &HeadOptions { bias: bias.as_ref(), offsets: offsets.as_ref(), softcap })
    }

    /// The weight, if ranks have divided it and need not join it. Rounding for quantisation takes it whole.
    fn in_pieces(&self) -> Option<SplitTable> {
        if self.fake_quantizer.is_some() { None } else { SplitTable::of(&self.weight) }
    }

    /// The weight where it is kept. If ranks have divided it they gather it, to `device`.
    pub(crate) fn whole_weight(&self, device: Device) -> Result<Tensor> {
        match SplitTable::of(&self.weight) {
            Some(table) => table.whole(device),
            None => self.weight.where_kept(true),
        }
    }

    /// A weight that is offloaded comes to the hidden states. If it is on another accelerator, they go to it.
    fn operands(&self, hidden_states: &Tensor, weight: &Tensor) -> Result<[Tensor; 2]> {
        let device = if weight.device() == Device::CPU { hidden_states.device() } else { weight.device() };
        let hidden_states = hidden_states.to(device, hidden_states.dtype())?;
        let weight = weight.to(device, weight.dtype())?;
        match &self.fake_quantizer {
            Some(fake_quantizer) => fake_quantizer.operands(&hidden_states, &weight),
            None => Ok([hidden_states, weight]),
        }
    }

    fn bias_on(&self, device: Device) -> Result<Option<Tensor>> {
        let Some(parameter) = &self.final_logits_bias else { return Ok(None) };
        let kept = parameter.where_kept(true)?;
        kept.to(device, kept.dtype()).map(Some)
    }
}
