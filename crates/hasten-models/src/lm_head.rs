//! A language model's output layer, from hidden states to logits or straight to the loss.

use hasten::ops::{HeadOptions, IGNORED, frozen_linear, linear};
use hasten::torch::without_autocast;
use hasten::{Builder, DType, Device, Init, Parameter, Result, Tensor};

use crate::architectures::{ModelSpec, Network};
use crate::indices::{index_tensor, padded_ids};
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

/// The operands of the head's matmul, all on one device.
struct Operands {
    hidden_states: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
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
            builder.parameter(name, &spec.head_shape(), init)?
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

    /// From `[tokens, hidden_size]` to `[tokens, vocab_size]`.
    pub(crate) fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let output_device = hidden_states.device();
        let Operands { hidden_states, weight, bias } = self.operands(hidden_states)?;
        let mut logits = if weight.requires_grad() {
            linear(&hidden_states, &weight, None)?
        } else {
            frozen_linear(&hidden_states, &weight)?
        };
        if let Some(trainable_tokens) = &self.trainable_tokens {
            trainable_tokens.logit_offsets(&hidden_states)?.add_to(&logits, 0)?;
        }
        if let Some(bias) = &bias {
            logits = without_autocast(logits.device(), || logits.to_dtype(DType::F32)?.add(bias))?;
        }
        if let Some(softcap) = self.softcap {
            logits = logits.to_dtype(DType::F32)?.scale(softcap.recip())?.tanh()?.scale(softcap)?;
        }
        logits.to(output_device, logits.dtype())
    }

    /// Calls one of the operations that fuse the head with a loss, such as [`hasten::ops::head_cross_entropy`], with the
    /// hidden states, the weight, the labels and the options. The logits are divided by `temperature`.
    ///
    /// The result is on the head's device.
    pub(crate) fn fused<T>(
        &self,
        hidden_states: &Tensor,
        labels: &[u32],
        temperature: f64,
        operation: impl FnOnce(&Tensor, &Tensor, &Tensor, &HeadOptions) -> Result<T>,
    ) -> Result<T> {
        let Operands { mut hidden_states, weight, mut bias } = self.operands(hidden_states)?;
        // Dividing all that the logits are made of divides them, since `c tanh(x / c) / t = (c / t) tanh((x / t) / (c / t))`.
        let softcap = self.softcap.map(|cap| cap / temperature);
        if temperature.to_bits() != 1_f64.to_bits() {
            hidden_states = hidden_states.scale(temperature.recip())?;
            bias = bias.map(|bias| bias.scale(temperature.recip())).transpose()?;
        }
        let device = hidden_states.device();
        let labels = index_tensor(&padded_ids(labels, IGNORED, device), device)?;
        let offsets = self.trainable_tokens.as_ref().map(|tokens| tokens.logit_offsets(&hidden_states)).transpose()?;
        let options = HeadOptions { bias: bias.as_ref(), offsets: offsets.as_ref(), softcap };
        operation(&hidden_states, &weight, &labels, &options)
    }

    /// A weight that is offloaded comes to the hidden states. If it is on another accelerator, they go to it.
    fn operands(&self, hidden_states: &Tensor) -> Result<Operands> {
        let weight = self.weight.where_kept(true)?;
        let device = if weight.device() == Device::CPU { hidden_states.device() } else { weight.device() };
        let mut bias = None;
        if let Some(parameter) = &self.final_logits_bias {
            let kept = parameter.where_kept(true)?;
            bias = Some(kept.to(device, kept.dtype())?);
        }
        let hidden_states = hidden_states.to(device, hidden_states.dtype())?;
        let weight = weight.to(device, weight.dtype())?;
        let [hidden_states, weight] = match &self.fake_quantizer {
            Some(fake_quantizer) => fake_quantizer.operands(&hidden_states, &weight)?,
            None => [hidden_states, weight],
        };
        Ok(Operands { hidden_states, weight, bias })
    }
}
