//! What llama.cpp calls each parameter of the shared decoder.

use hasten::Result;

use super::delta_net;
use super::families::Arch;
use super::layout::{Layout, Source, Transform};
use crate::architectures::ModelSpec;
use crate::nn::{DecoderConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpInput};

/// A module's name in transformers and in llama.cpp, and what is done to its weight and bias.
type Rename = (String, String, Transform);

/// Adds every parameter but the head.
pub(super) fn add_tensors(layout: &mut Layout, decoder: &DecoderConfig, spec: &ModelSpec) -> Result<()> {
    let root = decoder.path.as_str();
    let norm = if decoder.norm.is_zero_centered { Transform::AddOne } else { Transform::Keep };
    let final_norm = if layout.arch == Arch::Lfm2 { "token_embd_norm" } else { "output_norm" };
    let mut renames = vec![(format!("{root}.embed_tokens"), "token_embd".to_owned(), Transform::Keep)];
    for (layer_idx, layer) in decoder.layers.iter().enumerate() {
        if let MixerConfig::GatedDeltaNet(net) = layer.mixer {
            delta_net::add_tensors(layout, spec, net, &format!("{root}.layers.{layer_idx}"), layer_idx)?;
        }
        for (ours, theirs, transform) in layer_renames(layout.arch, layer, norm) {
            renames.push((format!("{root}.layers.{layer_idx}.{ours}"), format!("blk.{layer_idx}.{theirs}"), transform));
        }
    }
    renames.push((format!("{root}.{}", decoder.final_norm), final_norm.to_owned(), norm));
    add_renamed(layout, spec, &renames)
}

/// Adds the parameters of those modules that the model has. One that is left over is refused.
pub(super) fn add_renamed(layout: &mut Layout, spec: &ModelSpec, renames: &[Rename]) -> Result<()> {
    for (ours, theirs, transform) in renames {
        // A stack of experts is a parameter by itself.
        for (suffix, gguf_suffix) in [(".weight", "weight"), ("", "weight"), (".bias", "bias")] {
            let name = format!("{ours}{suffix}");
            if let Some(shape) = spec.parameter_shapes.get(&name) {
                layout.add_parameter(format!("{theirs}.{gguf_suffix}"), &name, shape, &[*transform]);
            }
        }
    }
    let mut left_over = spec.parameter_shapes.clone();
    for tensor in &layout.tensors {
        if let Source::Parameter { name, .. } = &tensor.source {
            left_over.remove(name);
        }
    }
    match left_over.keys().next() {
        Some(name) => Err(layout.lacks(name)),
        None => Ok(()),
    }
}

fn layer_renames(arch: Arch, layer: &LayerConfig, norm: Transform) -> Vec<Rename> {
    use Transform::{Half, Interleave, Keep, Squeeze};

    let mut renames = Vec::new();
    let mut add = |ours: &str, theirs: &str, transform| renames.push((ours.to_owned(), theirs.to_owned(), transform));
    for (ours, theirs) in [
        (layer.mixer_norms.pre, "attn_norm"),
        (layer.mixer_norms.post, "post_attention_norm"),
        (layer.feed_forward_norms.pre, if arch.is_qwen35() { "post_attention_norm" } else { "ffn_norm" }),
        (layer.feed_forward_norms.post, "post_ffw_norm"),
    ] {
        if let Some(ours) = ours {
            add(ours, theirs, norm);
        }
    }

    if let MixerConfig::Attention(attention) = &layer.mixer {
        let rotated = if arch.interleaves_rope() { Interleave { head_dim: attention.head_dim } } else { Keep };
        add("self_attn.qkv_proj", "attn_qkv", Keep);
        add("self_attn.q_proj", "attn_q", rotated);
        add("self_attn.k_proj", "attn_k", rotated);
        add("self_attn.v_proj", "attn_v", Keep);
        add(&format!("self_attn.{}", attention.names.o_proj), "attn_output", Keep);
        add(&format!("self_attn.{}", attention.names.q_norm), "attn_q_norm", norm);
        add(&format!("self_attn.{}", attention.names.k_norm), "attn_k_norm", norm);
    } else if let MixerConfig::ShortConv(_) = layer.mixer {
        add("conv.conv", "shortconv.conv", Squeeze(1));
        add("conv.in_proj", "shortconv.in_proj", Keep);
        add("conv.out_proj", "shortconv.out_proj", Keep);
    }

    if let FeedForwardConfig::Mlp(mlp) = &layer.feed_forward {
        let path = |name| format!("{}.{name}", mlp.name);
        match mlp.input {
            MlpInput::Separate { gate_proj, up_proj } => {
                add(&path(gate_proj), "ffn_gate", Keep);
                add(&path(up_proj), "ffn_up", Keep);
            }
            MlpInput::Fused(both) if arch == Arch::Phi3 => add(&path(both), "ffn_up", Keep),
            MlpInput::Fused(both) => {
                add(&path(both), "ffn_gate", Half(0));
                add(&path(both), "ffn_up", Half(1));
            }
        }
        add(&path(mlp.down_proj), "ffn_down", Keep);
    } else {
        add("mlp.gate", "ffn_gate_inp", Keep);
        add("mlp.experts.gate_up_proj", "ffn_gate_exps", Half(0));
        add("mlp.experts.gate_up_proj", "ffn_up_exps", Half(1));
        add("mlp.experts.down_proj", "ffn_down_exps", Keep);
        add("mlp.shared_expert_gate", "ffn_gate_inp_shexp", Squeeze(0));
        add("mlp.shared_expert.gate_proj", "ffn_gate_shexp", Keep);
        add("mlp.shared_expert.up_proj", "ffn_up_shexp", Keep);
        add("mlp.shared_expert.down_proj", "ffn_down_shexp", Keep);
    }
    renames
}
