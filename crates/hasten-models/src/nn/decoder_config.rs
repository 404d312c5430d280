//! A whole decoder as plain data, which is all that a family has to give.

use hasten::Result;
use hasten::ops::MaskType;

use super::decoder::Decoder;
use super::{
    Activations, AttentionConfig, FeedForwardConfig, KvSource, LayerConfig, MixerConfig, NormConfig,
    PerLayerInputsConfig,
};
use crate::architectures::{Architecture, MeshPlan, ModelSpec, Network, SlidingAttention};
use crate::checkpoint_layout::CheckpointLayout;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;

#[derive(Clone)]
pub(crate) struct DecoderConfig {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) max_position_embeddings: usize,
    pub(crate) pad_token_id: Option<usize>,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) norm: NormConfig,
    /// The name of the norm after the last layer.
    pub(crate) final_norm: &'static str,
    pub(crate) embedding_multiplier: Option<f64>,
    /// Multiplies each sublayer's output.
    pub(crate) residual_multiplier: Option<f64>,
    /// The dropout rate of each sublayer's output, in a family that has such dropout.
    pub(crate) residual_dropout: Option<f64>,
    /// Divides the logits.
    pub(crate) logits_scaling: Option<f64>,
    pub(crate) final_logit_softcapping: Option<f64>,
    pub(crate) per_layer_inputs: Option<PerLayerInputsConfig>,
    /// Whether each layer's output is multiplied by a stored number.
    pub(crate) has_layer_scalars: bool,
    pub(crate) path: TextModelPath,
    pub(crate) layout: CheckpointLayout,
    /// What the config asks for in training, and hasten leaves out.
    pub(crate) notice: Option<&'static str>,
}

/// Where the decoder is among a model's modules.
#[derive(Clone, Copy)]
pub(crate) enum TextModelPath {
    Alone,
    /// Beside a vision or audio tower.
    Wrapped,
}

impl TextModelPath {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Alone => "model",
            Self::Wrapped => "model.language_model",
        }
    }

    fn embedding_names(self) -> &'static [&'static str] {
        match self {
            Self::Alone => &["model.embed_tokens.weight"],
            Self::Wrapped => &["model.language_model.embed_tokens.weight"],
        }
    }
}

impl DecoderConfig {
    /// These layers in Llama's frame, from the keys that all families have.
    pub(crate) fn read(config: &JsonConfig, layers: Vec<LayerConfig>) -> Result<Self> {
        config.forbid(&["rope_interleaved", "is_encoder_decoder"])?;
        if config.flag("is_causal")? == Some(false) {
            return Err(config.unsupported("is_causal", "causal attention"));
        }
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        Ok(Self {
            vocab_size,
            hidden_size: config.required("hidden_size", JsonConfig::size)?,
            max_position_embeddings: config.required("max_position_embeddings", JsonConfig::size)?,
            pad_token_id: read_pad_token_id(config, vocab_size)?,
            tie_word_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
            layers,
            norm: NormConfig { eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6), is_zero_centered: false },
            final_norm: "norm",
            embedding_multiplier: None,
            residual_multiplier: None,
            residual_dropout: None,
            logits_scaling: None,
            final_logit_softcapping: None,
            per_layer_inputs: None,
            has_layer_scalars: false,
            path: TextModelPath::Alone,
            layout: CheckpointLayout::default(),
            notice: read_router_notice(config)?,
        })
    }

    /// Whether a later layer uses this one's keys and values.
    pub(super) fn is_kv_source(&self, layer_idx: usize) -> bool {
        self.attentions().any(|attention| attention.kv_source == KvSource::Layer(layer_idx))
    }

    pub(crate) fn attentions(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.layers.iter().filter_map(LayerConfig::attention)
    }

    fn mesh_plan(&self) -> MeshPlan {
        let recurrent_layer = self.layers.iter().enumerate().find_map(|(layer_idx, layer)| {
            let (name, kind) = match layer.mixer {
                MixerConfig::Attention(_) => return None,
                MixerConfig::GatedDeltaNet(_) => ("linear_attn", "a gated delta rule"),
                MixerConfig::ShortConv(_) => ("conv", "a convolution"),
            };
            Some((format!("{}.layers.{layer_idx}.{name}", self.path.as_str()), kind))
        });
        MeshPlan {
            divided_sizes: self.divided_sizes(),
            is_decoder: true,
            recurrent_layer,
            fewest_heads: self.attentions().map(|attention| attention.num_heads).min().unwrap_or(0),
        }
    }

    /// The layers before `layer_idx` whose keys and values it or a later one uses, in order.
    pub(super) fn kv_sources_before(&self, layer_idx: usize) -> Vec<(usize, &AttentionConfig)> {
        let users = || self.layers[layer_idx..].iter().filter_map(LayerConfig::attention);
        let earlier = self.layers[..layer_idx].iter().enumerate();
        let sources = earlier.filter(|(source, _)| users().any(|user| user.kv_source == KvSource::Layer(*source)));
        sources.filter_map(|(source, layer)| Some((source, layer.attention()?))).collect()
    }

    /// Under tensor parallelism each rank has some of the heads and a slice of each MLP. Experts and recurrent layers are not split.
    fn divided_sizes(&self) -> Vec<(usize, &'static str)> {
        let mut divided_sizes = Vec::new();
        for layer in &self.layers {
            let (MixerConfig::Attention(attention), FeedForwardConfig::Mlp(mlp)) = (&layer.mixer, &layer.feed_forward)
            else {
                return Vec::new();
            };
            let mut sizes = vec![(attention.num_heads, "attention heads")];
            if !attention.replicates_kv() {
                sizes.push((attention.num_kv_heads, "key-value heads"));
            }
            sizes.push((mlp.intermediate_size, "MLP units"));
            for size in sizes {
                if !divided_sizes.contains(&size) {
                    divided_sizes.push(size);
                }
            }
        }
        divided_sizes
    }

    /// The floats that generation keeps for a sequence, whatever its length.
    fn recurrent_state_size(&self) -> usize {
        let sizes = self.layers.iter().map(|layer| match &layer.mixer {
            MixerConfig::Attention(_) => 0,
            MixerConfig::GatedDeltaNet(net) => net.state_size(),
            MixerConfig::ShortConv(conv) => conv.kernel_size * self.hidden_size,
        });
        sizes.fold(0, usize::saturating_add)
    }
}

impl Architecture for DecoderConfig {
    fn spec(&self) -> ModelSpec {
        let num_layers = self.layers.len();
        let activations =
            self.layers.iter().fold(Activations::default(), |sum, layer| sum + layer.activations(self.hidden_size));
        let with_own_kv = self.attentions().filter(|attention| !matches!(attention.kv_source, KvSource::Layer(_)));
        let widest = self.attentions().max_by_key(|attention| attention.head_dim);
        let windows = self
            .attentions()
            .filter_map(|attention| Some(SlidingAttention { window: attention.window()?, shape: attention.shape() }));
        let ropes = || self.attentions().filter_map(|attention| attention.rope.as_ref());
        ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            num_layers,
            num_heads: widest.map_or(0, |attention| attention.num_heads),
            kv_dim: Some(with_own_kv.map(AttentionConfig::kv_dim).sum::<usize>().div_ceil(num_layers)),
            recurrent_state_size: self.recurrent_state_size(),
            max_position_embeddings: Some(self.max_position_embeddings),
            length_limit: ropes().filter_map(|rope| rope.length_limit).min(),
            rope_switch_length: ropes().find_map(|rope| rope.switch_length()),
            notice: self.notice,
            tie_word_embeddings: self.tie_word_embeddings,
            final_logit_softcapping: self.final_logit_softcapping,
            embedding_names: self.path.embedding_names(),
            unused_suffixes: &["rotary_emb.inv_freq"],
            layout: self.layout.clone(),
            has_buffers: self.has_layer_scalars,
            mesh_plan: self.mesh_plan(),
            layer_activations: activations.plain / num_layers,
            fused_layer_activations: activations.fused / num_layers,
            attention: widest.map(|attention| attention.shape().with_mask_type(MaskType::Causal)).unwrap_or_default(),
            sliding_attention: windows.min_by_key(|sliding| sliding.window),
            ..ModelSpec::default()
        }
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        Ok(Box::new(Decoder::new(root, self, dropout)?))
    }
}

/// As in PyTorch, a negative id counts from the end.
fn read_pad_token_id(config: &JsonConfig, vocab_size: usize) -> Result<Option<usize>> {
    let Some(id) = config.integer("pad_token_id")? else { return Ok(None) };
    let rows = vocab_size as i64;
    if !(-rows..rows).contains(&id) {
        return Err(config.error(format_args!("pad_token_id ({id}) is outside vocab_size ({vocab_size})")));
    }
    Ok(Some(id.rem_euclid(rows) as usize))
}

fn read_router_notice(config: &JsonConfig) -> Result<Option<&'static str>> {
    let has_balance_loss = config.flag("output_router_logits")? == Some(true);
    let has_jitter = config.rate("router_jitter_noise")?.is_some_and(|noise| noise > 0.0);
    Ok((has_balance_loss || has_jitter).then_some(
        "the routers train with no balance loss and no jitter, though the config asks for that: either would make the \
         result depend on how a batch is split",
    ))
}
