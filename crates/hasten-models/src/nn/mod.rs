//! The parts that today's decoders are made of. A family in `architectures` only chooses among them.
//!
//! Each part is a config, which is plain data, and a module that is built from it. Fields carry the checkpoint's names.

mod attention;
mod attention_config;
mod decoder;
mod decoder_config;
mod decoder_layer;
mod gated_delta_net;
mod layer_config;
mod mlp;
mod moe;
mod norm;
mod per_layer_inputs;
mod rope_scaling;
mod rotary;
mod short_conv;

use std::ops::Add;

pub(crate) use self::attention_config::{AttentionConfig, AttentionNames, KvSource, QkNorm};
pub(crate) use self::decoder_config::{DecoderConfig, TextModelPath};
pub(crate) use self::gated_delta_net::GatedDeltaNetConfig;
pub(crate) use self::layer_config::{FeedForwardConfig, LayerConfig, MixerConfig, SublayerNorms};
pub(crate) use self::mlp::{MlpConfig, MlpInput};
pub(crate) use self::moe::{ExpertsKind, MoeConfig, RouterKind};
pub(crate) use self::norm::NormConfig;
pub(crate) use self::per_layer_inputs::PerLayerInputsConfig;
pub(crate) use self::rope_scaling::{RopeParameters, RopeType};
pub(crate) use self::rotary::{OlderRopeKeys, Positions, RotaryEmbedding};
pub(crate) use self::short_conv::ShortConvConfig;

/// Roughly the floats that a part keeps for backward, for each token.
#[derive(Clone, Copy, Default)]
struct Activations {
    /// With ordinary operators.
    plain: usize,
    /// With hasten's own kernels.
    fused: usize,
}

impl Activations {
    fn new(plain: usize, fused: usize) -> Self {
        Self { plain, fused }
    }
}

impl Add for Activations {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.plain.saturating_add(other.plain), self.fused.saturating_add(other.fused))
    }
}
