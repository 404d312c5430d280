//! A decoder's self-attention, with grouped keys and values.
//!
//! Under tensor parallelism each rank has some of the heads: Shoeybi et al., 2019, "Megatron-LM".

use hasten::layers::RmsNorm;
use hasten::ops::AttentionOptions;
use hasten::ops::sublayer::{AttentionArgs, FusedAttention, ResidualArgs, fuse_attention};
use hasten::{Init, Parameter, Pass, Result, Split, Tensor, bug};

use super::norm::unweighted_rms_norm;
use super::{AttentionConfig, KvSource, NormConfig, Positions, QkNorm};
use crate::batch::AttentionMetadata;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

/// Keys and values as attention takes them, each `[tokens, num_kv_heads, head_dim]`.
pub(super) type KeysAndValues = [Tensor; 2];

enum QkvProjections {
    Separate { q_proj: Projection, k_proj: Projection, v_proj: Projection },
    Fused { qkv_proj: Projection },
    KeysAsValues { q_proj: Projection, k_proj: Projection },
    QueriesOnly { q_proj: Projection },
}

impl QkvProjections {
    fn new(builder: &LayerBuilder, config: &AttentionConfig, hidden_size: usize) -> Result<Self> {
        let colwise = builder.split(Split::Outputs);
        let projection = |name, out_features| colwise.projection(name, hidden_size, out_features, config.qkv_bias);
        let q_dim = if config.has_output_gate { 2 * config.q_dim() } else { config.q_dim() };
        let kv_dim = config.kv_dim();
        let kv_builder = builder.split(if config.replicates_kv() { Split::Shared } else { Split::Outputs });
        let kv_projection = |name| kv_builder.projection(name, hidden_size, kv_dim, config.qkv_bias);
        Ok(match config.kv_source {
            KvSource::Separate => Self::Separate {
                q_proj: projection("q_proj", q_dim)?,
                k_proj: kv_projection("k_proj")?,
                v_proj: kv_projection("v_proj")?,
            },
            KvSource::Fused => Self::Fused { qkv_proj: projection("qkv_proj", q_dim + 2 * kv_dim)? },
            KvSource::KeysAsValues => {
                Self::KeysAsValues { q_proj: projection("q_proj", q_dim)?, k_proj: kv_projection("k_proj")? }
            }
            KvSource::Layer(_) => Self::QueriesOnly { q_proj: projection("q_proj", q_dim)? },
        })
    }

    /// The queries, and the keys and values of a layer that has its own, each `[tokens, features]`.
    fn forward(&self, pass: &Pass, input: &Tensor, config: &AttentionConfig) -> Result<(Tensor, Option<[Tensor; 2]>)> {
        let [query, key, value] = match self {
            Self::Separate { q_proj, k_proj, v_proj } => {
                Projection::forward_together(pass, input, [q_proj, k_proj, v_proj])?
            }
            Self::Fused { qkv_proj } => {
                qkv_proj.forward_fused(pass, input, [config.q_dim(), config.kv_dim(), config.kv_dim()])?
            }
            Self::KeysAsValues { q_proj, k_proj } => {
                let [query, key] = Projection::forward_together(pass, input, [q_proj, k_proj])?;
                [query, key.clone(), key]
            }
            Self::QueriesOnly { q_proj } => return Ok((q_proj.forward(pass, input)?, None)),
        };
        Ok((query, Some([key, value])))
    }
}

pub(super) struct Attention {
    config: AttentionConfig,
    layer_idx: usize,
    qkv: QkvProjections,
    o_proj: Projection,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    sinks: Option<Parameter>,
    norm_eps: f64,
}

/// What a forward pass makes once, for all the layers that are alike.
#[derive(Clone, Copy)]
pub(super) struct AttentionInputs<'a> {
    pub(super) metadata: &'a AttentionMetadata,
    pub(super) positions: Option<&'a Positions>,
    /// For a layer with no keys and values of its own.
    pub(super) shared_kv: Option<&'a KeysAndValues>,
}

impl Attention {
    pub(super) fn new(
        builder: &LayerBuilder,
        config: AttentionConfig,
        layer_idx: usize,
        hidden_size: usize,
        norm: NormConfig,
    ) -> Result<Self> {
        let names = config.names;
        let qkv = QkvProjections::new(builder, &config, hidden_size)?;
        let o_proj =
            builder.split(Split::Inputs).projection(names.o_proj, config.q_dim(), hidden_size, config.o_bias)?;

        let shared = builder.split(Split::Shared);
        let build_norm = |name, all_heads| match config.qk_norm {
            Some(QkNorm::EachHead) => norm.build(&shared, name, config.head_dim).map(Some),
            Some(QkNorm::AllHeads) => norm.build(&shared, name, all_heads).map(Some),
            None => Ok(None),
        };
        let q_norm = build_norm(names.q_norm, config.q_dim())?;
        let has_own_keys = !matches!(config.kv_source, KvSource::Layer(_));
        let k_norm = if has_own_keys { build_norm(names.k_norm, config.kv_dim())? } else { None };
        let sinks = if config.has_sinks {
            Some(builder.split(Split::Outputs).parameter("sinks", &[config.num_heads], Init::Constant(0.0))?)
        } else {
            None
        };
        Ok(Self { config, layer_idx, qkv, o_proj, q_norm, k_norm, sinks, norm_eps: norm.eps })
    }

    /// The output, and the keys and values that were attended to.
    pub(super) fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        inputs: AttentionInputs,
    ) -> Result<(Tensor, KeysAndValues)> {
        let (mut query, own_kv) = self.qkv.forward(pass, hidden_states, &self.config)?;
        let mut gate = None;
        if self.config.has_output_gate {
            let (queries, gates) = self.split_gate(&query)?;
            query = queries;
            gate = Some(gates);
        }
        query = self.to_normed_heads(pass, &query, self.q_norm.as_ref())?;
        if let Some(positions) = inputs.positions {
            query = positions.apply_to_query(&query)?;
        }

        let options = self.options()?;
        let (mut attn_output, kv) = match (own_kv, self.config.kv_source, inputs.shared_kv) {
            (Some(projected), _, _) => {
                let kv = self.keys_and_values(pass, &projected, inputs.positions)?;
                let [key, value] = kv.clone();
                (inputs.metadata.attend(pass, self.layer_idx, [query, key, value], &options)?, kv)
            }
            (None, KvSource::Layer(source), Some(kv)) => {
                let [key, value] = kv.clone();
                (inputs.metadata.attend_to_shared(pass, source, [query, key, value], &options)?, kv.clone())
            }
            (None, _, _) => bug!("layer {} has no keys and values, and was given none", self.layer_idx),
        };
        if let Some(gate) = gate {
            attn_output = attn_output.mul(&gate.sigmoid()?)?;
        }
        Ok((self.o_proj.forward(pass, &attn_output)?, kv))
    }

    /// Attention in its residual connection as one operation, if the device has that.
    pub(super) fn fuse(&self, residual: &ResidualArgs) -> Result<Option<FusedAttention>> {
        let AttentionConfig { head_dim, has_output_gate, has_v_norm, qk_norm, .. } = self.config;
        let scales_queries = self.config.rope.as_ref().is_some_and(|rope| rope.scales_queries());
        if has_output_gate || has_v_norm || scales_queries || qk_norm == Some(QkNorm::AllHeads) {
            return Ok(None);
        }
        let layers: &[&Projection] = match &self.qkv {
            QkvProjections::Separate { q_proj, k_proj, v_proj } => &[q_proj, k_proj, v_proj],
            QkvProjections::Fused { qkv_proj } => &[qkv_proj],
            QkvProjections::KeysAsValues { .. } | QkvProjections::QueriesOnly { .. } => return Ok(None),
        };
        let Some(qkv_proj) = Projection::all_for_sublayer(layers)? else { return Ok(None) };
        let Some(o_proj) = self.o_proj.for_sublayer()? else { return Ok(None) };
        let qk_norms = match (&self.q_norm, &self.k_norm) {
            (Some(q_norm), Some(k_norm)) => Some([q_norm.for_sublayer()?, k_norm.for_sublayer()?]),
            _ => None,
        };
        fuse_attention(residual, &AttentionArgs { qkv_proj, head_dim, qk_norms, options: self.options()?, o_proj })
    }

    /// Each head's query is followed by its gate.
    fn split_gate(&self, projected: &Tensor) -> Result<(Tensor, Tensor)> {
        let head_dim = self.config.head_dim;
        let halves = to_heads(projected, 2 * head_dim)?.split(&[head_dim, head_dim], 2)?;
        Ok((halves[0].flatten(1, 2)?, halves[1].flatten(1, 2)?))
    }

    fn keys_and_values(
        &self,
        pass: &Pass,
        [key, value]: &[Tensor; 2],
        positions: Option<&Positions>,
    ) -> Result<KeysAndValues> {
        let mut key = self.to_normed_heads(pass, key, self.k_norm.as_ref())?;
        if let Some(positions) = positions {
            key = positions.apply_to_key(&key)?;
        }
        let mut value = to_heads(value, self.config.head_dim)?;
        if self.config.has_v_norm {
            value = unweighted_rms_norm(&value, self.norm_eps)?;
        }
        Ok([key, value])
    }

    fn to_normed_heads(&self, pass: &Pass, features: &Tensor, norm: Option<&RmsNorm>) -> Result<Tensor> {
        let head_dim = self.config.head_dim;
        match norm {
            None => to_heads(features, head_dim),
            Some(norm) if self.config.qk_norm == Some(QkNorm::AllHeads) => {
                let normed = norm.forward_for_matmuls(&pass.all_gather_outputs(features)?, None)?.output;
                to_heads(&pass.own_outputs(&normed)?, head_dim)
            }
            Some(norm) => Ok(norm.forward_for_matmuls(&to_heads(features, head_dim)?, None)?.output),
        }
    }

    fn options(&self) -> Result<AttentionOptions> {
        let sinks = self.sinks.as_ref().map(Parameter::fetch).transpose()?;
        let AttentionConfig { scaling, dropout, softcap, .. } = self.config;
        Ok(AttentionOptions::new(scaling, dropout).with_softcap(softcap).with_sinks(sinks))
    }
}

/// From `[tokens, heads * head_dim]` to `[tokens, heads, head_dim]`.
pub(super) fn to_heads(features: &Tensor, head_dim: usize) -> Result<Tensor> {
    let [_, width] = features.dims()?;
    features.unflatten(1, &[width / head_dim, head_dim])
}
