//! The keys and tensors of Qwen3.5's Gated DeltaNet, which llama.cpp names as it does a state-space model's.

use hasten::{Result, bug};

use super::layout::{Layout, Transform};
use crate::architectures::ModelSpec;
use crate::nn::{DecoderConfig, GatedDeltaNetConfig, MixerConfig};

pub(super) fn describe(layout: &mut Layout, decoder: &DecoderConfig) -> Result<()> {
    let Some(MixerConfig::GatedDeltaNet(net)) = decoder.layers.first().map(|layer| &layer.mixer) else {
        return Err(layout.lacks("layer_types"));
    };
    let interval = 1 + decoder.layers.iter().take_while(|layer| layer.attention().is_none()).count();
    let mut numbered = (1..).zip(&decoder.layers);
    let is_periodic = numbered.all(|(number, layer)| layer.attention().is_some() == (number % interval == 0));
    layout.require(is_periodic, "layer_types")?;
    layout.require(net.head_v_dim == net.head_k_dim, "linear_value_head_dim")?;

    let keys = &mut layout.keys;
    keys.set_size("full_attention_interval", interval);
    keys.set_size("ssm.conv_kernel", net.conv_kernel_size);
    keys.set_size("ssm.state_size", net.head_k_dim);
    keys.set_size("ssm.group_count", net.num_k_heads);
    keys.set_size("ssm.time_step_rank", net.num_v_heads);
    keys.set_size("ssm.inner_size", net.num_v_heads * net.head_v_dim);
    Ok(())
}

pub(super) fn add_tensors(
    layout: &mut Layout,
    spec: &ModelSpec,
    net: GatedDeltaNetConfig,
    layer_path: &str,
    layer_idx: usize,
) -> Result<()> {
    let tile = |dim, start, head_dim| Transform::TileHeads { dim, start, num_groups: net.num_k_heads, head_dim };
    let after_keys = tile(0, 2 * net.num_k_heads * net.head_k_dim, net.head_v_dim);
    let one_for_each_head = tile(0, 0, 1);
    let tensors: [(&str, &str, &[Transform]); 9] = [
        ("in_proj_qkv.weight", "attn_qkv.weight", &[after_keys]),
        ("in_proj_z.weight", "attn_gate.weight", &[tile(0, 0, net.head_v_dim)]),
        ("in_proj_a.weight", "ssm_alpha.weight", &[one_for_each_head]),
        ("in_proj_b.weight", "ssm_beta.weight", &[one_for_each_head]),
        ("conv1d.weight", "ssm_conv1d.weight", &[Transform::Squeeze(1), after_keys]),
        ("dt_bias", "ssm_dt.bias", &[one_for_each_head]),
        ("A_log", "ssm_a", &[Transform::NegativeExp, one_for_each_head]),
        ("norm.weight", "ssm_norm.weight", &[]),
        ("out_proj.weight", "ssm_out.weight", &[tile(1, 0, net.head_v_dim)]),
    ];
    for (ours, theirs, transforms) in tensors {
        let name = format!("{layer_path}.linear_attn.{ours}");
        let Some(shape) = spec.parameter_shapes.get(&name) else { bug!("the model has no {name}") };
        layout.add_parameter(format!("blk.{layer_idx}.{theirs}"), &name, shape, transforms);
    }
    Ok(())
}
