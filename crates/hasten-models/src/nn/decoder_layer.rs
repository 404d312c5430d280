//! One layer of a decoder: a mixer and a feed-forward network, each in a residual connection with its norms.

use std::cell::OnceCell;
use std::rc::Rc;

use hasten::layers::RmsNorm;
use hasten::ops::Normed;
use hasten::ops::sublayer::ResidualArgs;
use hasten::{Init, Parameter, Pass, Result, Tensor, Unit, bug};

use super::attention::{Attention, AttentionInputs, KeysAndValues};
use super::gated_delta_net::GatedDeltaNet;
use super::mlp::Mlp;
use super::moe::Moe;
use super::norm::apply_if_present;
use super::per_layer_inputs::PerLayerGate;
use super::short_conv::ShortConv;
use super::{AttentionConfig, DecoderConfig, FeedForwardConfig, MixerConfig, Positions, SublayerNorms};
use crate::batch::AttentionMetadata;
use crate::kv_cache::FusedSublayers;
use crate::layer_builder::LayerBuilder;
use crate::recurrence::Recurrence;

/// What a layer's mixer needs to know of the batch.
#[derive(Clone)]
pub(super) enum MixerInputs {
    Attention { metadata: Rc<AttentionMetadata>, positions: Option<Rc<Positions>> },
    Recurrent(Rc<Recurrence>),
}

/// The tensors that a layer reads. Any of them may need a gradient.
pub(super) struct LayerInputs {
    pub(super) hidden_states: Tensor,
    pub(super) per_layer_input: Option<Tensor>,
    pub(super) shared_kv: Option<KeysAndValues>,
}

pub(super) struct LayerOutputs {
    pub(super) hidden_states: Tensor,
    /// From a layer whose keys and values later ones use.
    pub(super) kv: Option<KeysAndValues>,
}

enum Mixer {
    Attention(Attention),
    GatedDeltaNet(GatedDeltaNet),
    ShortConv(ShortConv),
}

impl Mixer {
    fn new(builder: &LayerBuilder, decoder: &DecoderConfig, layer_idx: usize, dropout: Option<f64>) -> Result<Self> {
        let &DecoderConfig { hidden_size, norm, .. } = decoder;
        Ok(match &decoder.layers[layer_idx].mixer {
            MixerConfig::Attention(config) => {
                let config = AttentionConfig { dropout: dropout.unwrap_or(config.dropout), ..config.clone() };
                Self::Attention(Attention::new(&builder.child("self_attn"), config, layer_idx, hidden_size, norm)?)
            }
            MixerConfig::GatedDeltaNet(config) => Self::GatedDeltaNet(GatedDeltaNet::new(
                &builder.child("linear_attn"),
                *config,
                layer_idx,
                hidden_size,
                norm.eps,
            )?),
            MixerConfig::ShortConv(config) => {
                Self::ShortConv(ShortConv::new(&builder.child("conv"), *config, layer_idx, hidden_size)?)
            }
        })
    }

    /// The output, and attention's keys and values.
    fn forward(
        &self,
        pass: &Pass,
        input: &Tensor,
        inputs: &MixerInputs,
        shared_kv: Option<&KeysAndValues>,
    ) -> Result<(Tensor, Option<KeysAndValues>)> {
        let mut used_kv = None;
        let output = match (self, inputs) {
            (Self::Attention(attention), MixerInputs::Attention { metadata, positions }) => {
                let inputs = AttentionInputs { metadata, positions: positions.as_deref(), shared_kv };
                pass.in_parallel(input, |input| {
                    let (output, kv) = attention.forward(pass, input, inputs)?;
                    used_kv = Some(kv);
                    Ok(output)
                })?
            }
            (Self::GatedDeltaNet(net), MixerInputs::Recurrent(recurrence)) => net.forward(pass, input, recurrence)?,
            (Self::ShortConv(conv), MixerInputs::Recurrent(recurrence)) => conv.forward(pass, input, recurrence)?,
            _ => bug!("a layer got the inputs of another kind of layer"),
        };
        Ok((output, used_kv))
    }
}

#[expect(clippy::large_enum_variant, reason = "a model has few layers")]
enum FeedForward {
    Mlp(Mlp),
    Moe(Moe),
    MlpAndMoe { mlp: Mlp, post_mlp_norm: RmsNorm, pre_moe_norm: RmsNorm, moe: Moe, post_moe_norm: RmsNorm },
}

impl FeedForward {
    fn new(builder: &LayerBuilder, decoder: &DecoderConfig, config: &FeedForwardConfig) -> Result<Self> {
        let &DecoderConfig { hidden_size, norm, .. } = decoder;
        Ok(match config {
            FeedForwardConfig::Mlp(mlp) => Self::Mlp(Mlp::new(builder, mlp, hidden_size)?),
            FeedForwardConfig::Moe(moe) => Self::Moe(Moe::new(&builder.child("mlp"), moe, hidden_size)?),
            FeedForwardConfig::MlpAndMoe(mlp, moe) => Self::MlpAndMoe {
                mlp: Mlp::new(builder, mlp, hidden_size)?,
                post_mlp_norm: norm.build(builder, "post_feedforward_layernorm_1", hidden_size)?,
                pre_moe_norm: norm.build(builder, "pre_feedforward_layernorm_2", hidden_size)?,
                moe: Moe::new(builder, moe, hidden_size)?,
                post_moe_norm: norm.build(builder, "post_feedforward_layernorm_2", hidden_size)?,
            },
        })
    }

    /// `residual` is the input before its norm.
    fn forward(&self, pass: &Pass, input: &Tensor, residual: &Tensor) -> Result<Tensor> {
        match self {
            Self::Mlp(mlp) => pass.in_parallel(input, |input| mlp.forward(pass, input)),
            Self::Moe(moe) => moe.forward(pass, input, input),
            Self::MlpAndMoe { mlp, post_mlp_norm, pre_moe_norm, moe, post_moe_norm } => {
                let from_mlp = post_mlp_norm.forward(&mlp.forward(pass, input)?)?;
                let from_moe = moe.forward(pass, residual, &pre_moe_norm.forward(residual)?)?;
                from_mlp.add(&post_moe_norm.forward(&from_moe)?)
            }
        }
    }
}

/// `x + multiplier * dropout(post_norm(sublayer(pre_norm(x))))`
struct Residual {
    pre_norm: Option<RmsNorm>,
    post_norm: Option<RmsNorm>,
    multiplier: Option<f64>,
    dropout: f64,
}

impl Residual {
    fn new(
        builder: &LayerBuilder,
        decoder: &DecoderConfig,
        norms: SublayerNorms,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let build = |name| decoder.norm.build(builder, name, decoder.hidden_size);
        Ok(Self {
            pre_norm: norms.pre.map(build).transpose()?,
            post_norm: norms.post.map(build).transpose()?,
            multiplier: decoder.residual_multiplier,
            dropout: decoder.residual_dropout.map_or(0.0, |rate| dropout.unwrap_or(rate)),
        })
    }

    /// Adds the branch of the sublayer before this one, if any, and gives the stream and this sublayer's input.
    fn enter(&self, residual: &Tensor, branch: Option<&Tensor>, is_for_matmuls: bool) -> Result<Normed> {
        match &self.pre_norm {
            Some(norm) if is_for_matmuls => norm.forward_for_matmuls(residual, branch),
            Some(norm) => norm.forward_residual(residual, branch),
            None => {
                let residual = match branch {
                    Some(branch) => residual.add(branch)?,
                    None => residual.clone(),
                };
                Ok(Normed { output: residual.clone(), residual })
            }
        }
    }

    /// All of the connection, for a device that may fuse it with its sublayer.
    fn for_sublayer(&self) -> Result<Option<ResidualArgs>> {
        let Some(pre_norm) = &self.pre_norm else { return Ok(None) };
        Ok(Some(ResidualArgs {
            pre_norm: pre_norm.for_sublayer()?,
            post_norm: self.post_norm.as_ref().map(RmsNorm::for_sublayer).transpose()?,
            multiplier: self.multiplier.unwrap_or(1.0),
        }))
    }

    /// What the sublayer adds to the stream.
    fn branch(&self, pass: &Pass, sublayer_output: &Tensor) -> Result<Tensor> {
        let output = pass.dropout(&apply_if_present(self.post_norm.as_ref(), sublayer_output)?, self.dropout)?;
        match self.multiplier {
            Some(multiplier) => output.scale(multiplier),
            None => Ok(output),
        }
    }
}

pub(super) struct DecoderLayer {
    unit: Unit,
    layer_idx: usize,
    mixer_residual: Residual,
    mixer: Mixer,
    feed_forward_residual: Residual,
    feed_forward: FeedForward,
    per_layer_gate: Option<PerLayerGate>,
    layer_scalar: Option<Parameter>,
    shares_its_kv: bool,
}

impl DecoderLayer {
    pub(super) fn new(
        builder: &LayerBuilder,
        decoder: &DecoderConfig,
        layer_idx: usize,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let config = &decoder.layers[layer_idx];
        let (unit, builder) = builder.start_unit();
        Ok(Self {
            unit,
            layer_idx,
            mixer_residual: Residual::new(&builder, decoder, config.mixer_norms, dropout)?,
            mixer: Mixer::new(&builder, decoder, layer_idx, dropout)?,
            feed_forward_residual: Residual::new(&builder, decoder, config.feed_forward_norms, dropout)?,
            feed_forward: FeedForward::new(&builder, decoder, &config.feed_forward)?,
            per_layer_gate: decoder
                .per_layer_inputs
                .map(|inputs| PerLayerGate::new(&builder, inputs, decoder))
                .transpose()?,
            layer_scalar: if decoder.has_layer_scalars {
                Some(builder.buffer("layer_scalar", &[1], Init::Constant(1.0))?)
            } else {
                None
            },
            shares_its_kv: decoder.is_kv_source(layer_idx),
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        inputs: &LayerInputs,
        mixer_inputs: &MixerInputs,
        fused: &FusedSublayers,
    ) -> Result<LayerOutputs> {
        let (mut hidden_states, kv) = if let Some(attention) = &fused.attention
            && let MixerInputs::Attention { metadata, positions } = mixer_inputs
        {
            let step = metadata.fused_step(self.layer_idx, positions.as_deref().map(Positions::rotation))?;
            (self.add_feed_forward(pass, &attention(&inputs.hidden_states, &step)?, None, fused)?, None)
        } else {
            let Normed { residual, output: normed } = self.mixer_residual.enter(&inputs.hidden_states, None, true)?;
            let (mixed, kv) = self.mixer.forward(pass, &normed, mixer_inputs, inputs.shared_kv.as_ref())?;
            let branch = self.mixer_residual.branch(pass, &mixed)?;
            (self.add_feed_forward(pass, &residual, Some(&branch), fused)?, kv)
        };

        if let Some(gate) = &self.per_layer_gate
            && let Some(per_layer_input) = &inputs.per_layer_input
        {
            hidden_states = gate.forward(pass, &hidden_states, per_layer_input)?;
        }
        if let Some(layer_scalar) = &self.layer_scalar {
            hidden_states = hidden_states.mul(&layer_scalar.fetch()?.to_dtype(hidden_states.dtype())?)?;
        }
        Ok(LayerOutputs { hidden_states, kv: if self.shares_its_kv { kv } else { None } })
    }

    /// Adds any branch of the mixer's to the stream, and then the feed-forward network's.
    fn add_feed_forward(
        &self,
        pass: &Pass,
        residual: &Tensor,
        branch: Option<&Tensor>,
        fused: &FusedSublayers,
    ) -> Result<Tensor> {
        if let Some(mlp) = &fused.mlp {
            return match branch {
                Some(branch) => mlp(&residual.add(branch)?),
                None => mlp(residual),
            };
        }
        // A router may choose its experts in 32 bits.
        let is_dense = matches!(self.feed_forward, FeedForward::Mlp(_));
        let Normed { residual, output: normed } = self.feed_forward_residual.enter(residual, branch, is_dense)?;
        let output = self.feed_forward.forward(pass, &normed, &residual)?;
        residual.add(&self.feed_forward_residual.branch(pass, &output)?)
    }

    /// The sublayers that the device can run whole. The first decode step makes them, and the rest find them in `kept`.
    fn fused_sublayers<'a>(&self, kept: &'a OnceCell<FusedSublayers>) -> Result<&'a FusedSublayers> {
        if let Some(fused) = kept.get() {
            return Ok(fused);
        }
        let mut fused = FusedSublayers::default();
        if let Mixer::Attention(attention) = &self.mixer
            && let Some(residual) = self.mixer_residual.for_sublayer()?
            && !self.shares_its_kv
        {
            fused.attention = attention.fuse(&residual)?;
        }
        if let FeedForward::Mlp(mlp) = &self.feed_forward
            && let Some(residual) = self.feed_forward_residual.for_sublayer()?
        {
            fused.mlp = mlp.fuse(&residual)?;
        }
        Ok(kept.get_or_init(|| fused))
    }

    /// `forward` with the engine's hooks around it, like a module's `__call__`: sharding, offloading and activation
    /// checkpointing. Backward may run it again, so the closure owns what it uses, and tensors cross it as lists.
    ///
    /// `fused` is given in a decode step that fused sublayers suit.
    pub(super) fn call(
        self: &Rc<Self>,
        pass: &Pass,
        inputs: LayerInputs,
        mixer_inputs: MixerInputs,
        fused: Option<Rc<OnceCell<FusedSublayers>>>,
    ) -> Result<LayerOutputs> {
        let has_per_layer_input = inputs.per_layer_input.is_some();
        let mut tensors = vec![inputs.hidden_states];
        tensors.extend(inputs.per_layer_input);
        tensors.extend(inputs.shared_kv.into_iter().flatten());

        let layer = Rc::clone(self);
        let outputs = pass.around(&self.unit, &tensors, move |pass, tensors| {
            let inputs = LayerInputs {
                hidden_states: tensors[0].clone(),
                per_layer_input: has_per_layer_input.then(|| tensors[1].clone()),
                shared_kv: tensors[1 + usize::from(has_per_layer_input)..].first_chunk().cloned(),
            };
            let fused = match &fused {
                Some(kept) => layer.fused_sublayers(kept)?,
                None => &FusedSublayers::default(),
            };
            let outputs = layer.forward(pass, &inputs, &mixer_inputs, fused)?;
            let mut tensors = vec![outputs.hidden_states];
            tensors.extend(outputs.kv.into_iter().flatten());
            Ok(tensors)
        })?;
        Ok(LayerOutputs { hidden_states: outputs[0].clone(), kv: outputs[1..].first_chunk().cloned() })
    }
}
