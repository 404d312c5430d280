//! The choices that a family makes about each layer.

use super::{Activations, AttentionConfig, GatedDeltaNetConfig, MlpConfig, MoeConfig, ShortConvConfig};

/// A sublayer that mixes tokens, and then one that works on each token alone.
#[derive(Clone)]
pub(crate) struct LayerConfig {
    pub(crate) mixer: MixerConfig,
    pub(crate) mixer_norms: SublayerNorms,
    pub(crate) feed_forward: FeedForwardConfig,
    pub(crate) feed_forward_norms: SublayerNorms,
}

#[derive(Clone)]
pub(crate) enum MixerConfig {
    Attention(AttentionConfig),
    GatedDeltaNet(GatedDeltaNetConfig),
    ShortConv(ShortConvConfig),
}

#[derive(Clone, Copy)]
pub(crate) enum FeedForwardConfig {
    Mlp(MlpConfig),
    Moe(MoeConfig),
    /// Gemma 4's: both side by side, each with its own norms.
    MlpAndMoe(MlpConfig, MoeConfig),
}

/// The names of the norms in `x + post(sublayer(pre(x)))`. A family has either or both.
#[derive(Clone, Copy)]
pub(crate) struct SublayerNorms {
    pub(crate) pre: Option<&'static str>,
    pub(crate) post: Option<&'static str>,
}

impl SublayerNorms {
    pub(crate) fn pre(name: &'static str) -> Self {
        Self { pre: Some(name), post: None }
    }

    pub(crate) fn post(name: &'static str) -> Self {
        Self { pre: None, post: Some(name) }
    }

    pub(crate) fn both(pre: &'static str, post: &'static str) -> Self {
        Self { pre: Some(pre), post: Some(post) }
    }

    fn activations(self, hidden_size: usize) -> Activations {
        let count = usize::from(self.pre.is_some()) + usize::from(self.post.is_some());
        Activations::new((1 + 2 * count) * hidden_size, (1 + count) * hidden_size)
    }
}

impl LayerConfig {
    /// With Llama's norms, one before each sublayer.
    pub(crate) fn new(mixer: impl Into<MixerConfig>, feed_forward: impl Into<FeedForwardConfig>) -> Self {
        Self {
            mixer: mixer.into(),
            mixer_norms: SublayerNorms::pre("input_layernorm"),
            feed_forward: feed_forward.into(),
            feed_forward_norms: SublayerNorms::pre("post_attention_layernorm"),
        }
    }

    pub(crate) fn with_norms(self, mixer_norms: SublayerNorms, feed_forward_norms: SublayerNorms) -> Self {
        Self { mixer_norms, feed_forward_norms, ..self }
    }

    pub(crate) fn attention(&self) -> Option<&AttentionConfig> {
        if let MixerConfig::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub(super) fn activations(&self, hidden_size: usize) -> Activations {
        let mixer = match &self.mixer {
            MixerConfig::Attention(attention) => attention.activations(),
            MixerConfig::GatedDeltaNet(net) => net.activations(),
            MixerConfig::ShortConv(_) => ShortConvConfig::activations(hidden_size),
        };
        let feed_forward = match &self.feed_forward {
            FeedForwardConfig::Mlp(mlp) => mlp.activations(),
            FeedForwardConfig::Moe(moe) => moe.activations(hidden_size),
            FeedForwardConfig::MlpAndMoe(mlp, moe) => {
                mlp.activations() + moe.activations(hidden_size) + Activations::new(9 * hidden_size, 5 * hidden_size)
            }
        };
        mixer
            + self.mixer_norms.activations(hidden_size)
            + feed_forward
            + self.feed_forward_norms.activations(hidden_size)
    }
}

impl From<AttentionConfig> for MixerConfig {
    fn from(config: AttentionConfig) -> Self {
        Self::Attention(config)
    }
}

impl From<MlpConfig> for FeedForwardConfig {
    fn from(config: MlpConfig) -> Self {
        Self::Mlp(config)
    }
}

impl From<MoeConfig> for FeedForwardConfig {
    fn from(config: MoeConfig) -> Self {
        Self::Moe(config)
    }
}
