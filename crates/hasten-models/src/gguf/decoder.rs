//! The keys of the shared decoder's families. An option that llama.cpp has no key for must have the value that it assumes.

use hasten::Result;

use super::families::Arch;
use super::layout::Layout;
use super::{delta_net, is_close, rope};
use crate::nn::{AttentionConfig, DecoderConfig, ExpertsKind, FeedForwardConfig, MixerConfig};

/// A window that llama.cpp lacks becomes the context length, within which it hides nothing. One below this leaves no
/// model worth having.
const SHORTEST_CONTEXT: usize = 1024;
/// llama.cpp's SmolLM3 has no positions in the last of every so many layers.
const NO_ROPE_PERIOD: usize = 4;

pub(super) fn describe(layout: &mut Layout, decoder: &DecoderConfig) -> Result<()> {
    // The layers of one model differ only in their windows and positions.
    let Some(attention) = decoder.attentions().next() else { return Err(layout.lacks("layer_types")) };
    let keys = &mut layout.keys;
    keys.set_size("vocab_size", decoder.vocab_size);
    keys.set_size("block_count", decoder.layers.len());
    keys.set_size("embedding_length", decoder.hidden_size);
    keys.set_float("attention.layer_norm_rms_epsilon", decoder.norm.eps);

    describe_attention(layout, decoder, attention)?;
    if layout.arch.is_qwen35() {
        delta_net::describe(layout, decoder)?;
    }
    describe_windows(layout, decoder)?;
    describe_positions(layout, decoder)?;
    describe_feed_forward(layout, decoder)?;
    describe_scales(layout, decoder, attention)
}

fn describe_attention(layout: &mut Layout, decoder: &DecoderConfig, attention: &AttentionConfig) -> Result<()> {
    let arch = layout.arch;
    layout.require(!attention.o_bias || arch.has_biases(), "attention_bias")?;
    let fills_hidden_size = attention.num_heads * attention.head_dim == decoder.hidden_size;
    layout.require(fills_hidden_size || !arch.derives_head_dim(), "head_dim")?;
    layout.keys.set_size("attention.head_count", attention.num_heads);
    layout.keys.set_size("attention.key_length", attention.head_dim);
    layout.keys.set_size("attention.value_length", attention.head_dim);
    if arch != Arch::Lfm2 {
        layout.keys.set_size("attention.head_count_kv", attention.num_kv_heads);
        return Ok(());
    }

    // A layer with no key-value heads is a convolution.
    let mut num_kv_heads = Vec::new();
    let mut kernel_size = 3;
    for layer in &decoder.layers {
        num_kv_heads.push(layer.attention().map_or(0, |attention| attention.num_kv_heads as i32));
        if let MixerConfig::ShortConv(conv) = &layer.mixer {
            layout.require(!conv.bias, "conv_bias")?;
            layout.require(conv.kernel_size > 1, "conv_L_cache")?;
            kernel_size = conv.kernel_size;
        }
    }
    layout.keys.set("attention.head_count_kv", &num_kv_heads);
    layout.keys.set_size("shortconv.l_cache", kernel_size);
    Ok(())
}

fn describe_windows(layout: &mut Layout, decoder: &DecoderConfig) -> Result<()> {
    let mut context = decoder.max_position_embeddings;
    let window = decoder.attentions().find_map(AttentionConfig::window);
    if let Some(usual_period) = layout.arch.window_period() {
        let is_sliding: Vec<bool> = decoder.attentions().map(|attention| attention.window().is_some()).collect();
        let period = is_sliding.iter().take_while(|is_sliding| **is_sliding).count() + 1;
        let is_periodic = (1..).zip(&is_sliding).all(|(number, is_sliding)| *is_sliding == (number % period != 0));
        // llama.cpp aborts unless there are layers of both kinds.
        layout.require(is_periodic && is_sliding.contains(&true) && is_sliding.contains(&false), "layer_types")?;
        layout.keys.set_size("attention.sliding_window", window.unwrap_or(context));
        if period != usual_period {
            layout.keys.set_size("attention.sliding_window_pattern", period);
        }
    } else if let Some(window) = window
        && window < context
    {
        layout.require(window >= SHORTEST_CONTEXT, "sliding_window")?;
        layout.notices.push(format!(
            "llama.cpp's {} has no sliding_window, so the file's context length is the window's {window} tokens, and \
             not {context}",
            layout.arch.name()
        ));
        context = window;
    }
    layout.keys.set_size("context_length", context);
    Ok(())
}

fn describe_positions(layout: &mut Layout, decoder: &DecoderConfig) -> Result<()> {
    if layout.arch == Arch::SmolLm3 {
        let mut numbered = (1..).zip(decoder.attentions());
        let is_usual = numbered.all(|(number, attention)| attention.rope.is_some() == (number % NO_ROPE_PERIOD != 0));
        layout.require(is_usual, "no_rope_layers")?;
    }
    let rope_where = |has_window: bool| {
        let mut attentions = decoder.attentions().filter(|attention| attention.window().is_some() == has_window);
        attentions.find_map(|attention| attention.rope.as_deref())
    };
    let sliding = rope_where(true);
    let Some(full) = rope_where(false).or(sliding) else {
        // Granite's switch for RoPE as a whole.
        layout.keys.set("rope.scaling.finetuned", &false);
        return Ok(());
    };
    rope::describe(layout, full)?;
    if let Some(sliding) = sliding
        && matches!(layout.arch, Arch::Gemma3 | Arch::Olmo2)
    {
        rope::describe_sliding(layout, sliding, full)?;
    }
    Ok(())
}

fn describe_feed_forward(layout: &mut Layout, decoder: &DecoderConfig) -> Result<()> {
    let arch = layout.arch;
    if arch == Arch::Qwen3Moe {
        let is_all_sparse = decoder.layers.iter().all(|layer| matches!(layer.feed_forward, FeedForwardConfig::Moe(_)));
        layout.require(is_all_sparse, "mlp_only_layers or decoder_sparse_step")?;
    }
    match decoder.layers[0].feed_forward {
        FeedForwardConfig::Mlp(mlp) => {
            layout.require(mlp.act_fn == arch.activation(), "hidden_act")?;
            layout.require(!mlp.bias || arch.has_biases(), "mlp_bias")?;
            layout.keys.set_size("feed_forward_length", mlp.intermediate_size);
        }
        FeedForwardConfig::Moe(moe) => {
            let is_usual = matches!(moe.experts, ExpertsKind::Gated(act_fn) if act_fn == arch.activation());
            layout.require(is_usual, "hidden_act")?;
            layout.require(moe.norm_topk_prob, "norm_topk_prob")?;
            layout.keys.set_size("feed_forward_length", moe.intermediate_size);
            layout.keys.set_size("expert_feed_forward_length", moe.intermediate_size);
            layout.keys.set_size("expert_count", moe.num_experts);
            layout.keys.set_size("expert_used_count", moe.top_k);
            if let Some(shared) = moe.shared_expert {
                layout.keys.set_size("expert_shared_feed_forward_length", shared.intermediate_size);
            }
        }
        FeedForwardConfig::MlpAndMoe(..) => return Err(layout.lacks("enable_moe_block")),
    }
    Ok(())
}

fn describe_scales(layout: &mut Layout, decoder: &DecoderConfig, attention: &AttentionConfig) -> Result<()> {
    let arch = layout.arch;
    if arch == Arch::Granite {
        layout.keys.set_float("attention.scale", attention.scaling);
        layout.keys.set_float("embedding_scale", decoder.embedding_multiplier.unwrap_or(1.0));
        layout.keys.set_float("residual_scale", decoder.residual_multiplier.unwrap_or(1.0));
        layout.keys.set_float("logit_scale", decoder.logits_scaling.unwrap_or(1.0));
        return Ok(());
    }

    // llama.cpp knows the 27B Gemmas by their depth, and has no key for the scale.
    let is_27b = matches!((arch, decoder.layers.len()), (Arch::Gemma2, 46) | (Arch::Gemma3, 62));
    let assumed = if is_27b { decoder.hidden_size / attention.num_heads } else { attention.head_dim };
    layout.require(is_close(attention.scaling, (assumed as f64).sqrt().recip()), "query_pre_attn_scalar")?;

    // Its Gemma 2 always caps both.
    for (cap, key) in
        [(attention.softcap, "attn_logit_softcapping"), (decoder.final_logit_softcapping, "final_logit_softcapping")]
    {
        match cap {
            Some(cap) => layout.keys.set_float(key, cap),
            None => layout.require(arch != Arch::Gemma2, key)?,
        }
    }
    Ok(())
}
