//! GPT-2's keys and tensors.

use hasten::Result;

use super::layout::{Layout, Transform};
use super::tensor_names::add_renamed;
use crate::architectures::ModelSpec;
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;

/// Its linear layers are `Conv1D`s, which store their weights transposed.
const BLOCK: [(&str, &str, Transform); 6] = [
    ("ln_1", "attn_norm", Transform::Keep),
    ("attn.c_attn", "attn_qkv", Transform::Transpose),
    ("attn.c_proj", "attn_output", Transform::Transpose),
    ("ln_2", "ffn_norm", Transform::Keep),
    ("mlp.c_fc", "ffn_up", Transform::Transpose),
    ("mlp.c_proj", "ffn_down", Transform::Transpose),
];

pub(super) fn describe(layout: &mut Layout, config: &JsonConfig, spec: &ModelSpec) -> Result<()> {
    let activation = read_activation(config, "activation_function", "gelu_new")?;
    layout.require(activation == layout.arch.activation(), "activation_function")?;
    for (key, assumed) in [("scale_attn_weights", true), ("scale_attn_by_inverse_layer_idx", false)] {
        layout.require(config.flag(key)?.unwrap_or(assumed) == assumed, key)?;
    }

    let keys = &mut layout.keys;
    keys.set_size("block_count", spec.num_layers);
    keys.set_size("context_length", config.size("n_positions")?.unwrap_or(1024));
    keys.set_size("embedding_length", spec.hidden_size);
    keys.set_size("feed_forward_length", config.size("n_inner")?.unwrap_or(4 * spec.hidden_size));
    keys.set_size("attention.head_count", spec.num_heads);
    keys.set_float("attention.layer_norm_epsilon", config.positive("layer_norm_epsilon")?.unwrap_or(1e-5));

    let mut renames = Vec::new();
    for (ours, theirs) in [("wte", "token_embd"), ("wpe", "position_embd"), ("ln_f", "output_norm")] {
        renames.push((format!("transformer.{ours}"), theirs.to_owned(), Transform::Keep));
    }
    for layer_idx in 0..spec.num_layers {
        for (ours, theirs, transform) in BLOCK {
            renames.push((format!("transformer.h.{layer_idx}.{ours}"), format!("blk.{layer_idx}.{theirs}"), transform));
        }
    }
    add_renamed(layout, spec, &renames)
}
