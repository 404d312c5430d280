"""Tiny random models of any type that transformers has, made by shrinking the type's default config."""

import dataclasses
from typing import Any

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 20_000_000
VOCAB_SIZE = 128

# A value, and the keys that get it in any config that has them.
SIZES: list[tuple[Any, str]] = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size"),
    (32, "hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size embedding_dim pooler_hidden_size"),
    (32, "word_embed_proj_dim attention_hidden_size out_hidden_size lru_width cross_attention_hidden_size"),
    (
        48,
        "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim dff d_inner",
    ),
    (48, "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_intermediate_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (16, "expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers"),
    (2, "encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"),
    (2, "num_key_value_heads num_kv_heads linear_num_key_heads"),
    (8, "head_dim d_kv d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim global_head_dim"),
    (8, "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input laurel_rank"),
    (4, "linear_num_value_heads rotary_dim"),
    (16, "q_lora_rank kv_lora_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (8, "state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads mamba_head_dim"),
    (8, "chunk_size mamba_chunk_size"),
    (6, "sliding_window attention_chunk_size attention_window_size window_size"),
    (256, "max_position_embeddings n_positions"),
    (0, "pad_token_id decoder_start_token_id num_kv_shared_layers"),
    (1, "eos_token_id"),
    (2, "bos_token_id"),
    (0.0, "router_jitter_noise"),
    (0.1, "initializer_range init_std"),
]
SMALL = {key: value for value, keys in SIZES for key in keys.split()}
# Where another key is `None`, the config derives it from the rest.
NEVER_DERIVED = {"pad_token_id", "vocab_size", "n_routed_experts", "num_experts_per_tok"}

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
# What a type needs besides, for its sizes to fit together or for its unusual layers to be there.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
    },
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "logits_scaling": 2.0},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "plbart": {"decoder_start_token_id": 1},
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen2_vl_text": {"rope_parameters": MROPE},
    "qwen3_vl_text": {"rope_parameters": MROPE},
    "qwen3_vl_moe_text": {"rope_parameters": MROPE},
    "glm4v_text": {"rope_parameters": MROPE},
    "t5gemma": {"decoder_start_token_id": 2},
    "t5gemma2": {"decoder_start_token_id": 2},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 6, "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
CLASSIFIERS = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
ALL_TYPES = sorted({*CAUSAL, *WRAPPERS, *SEQ2SEQ, *CLASSIFIERS})


def small_keys(default: Any) -> dict[str, Any]:
    keys = {}
    for field in dataclasses.fields(default):
        value = vars(default).get(field.name)
        if isinstance(value, hf.PretrainedConfig):
            keys[field.name] = {"model_type": value.model_type, **small_keys(value)}
        elif field.name in SMALL and (isinstance(value, int | float) or field.name in NEVER_DERIVED):
            keys[field.name] = SMALL[field.name]
    if "kv_lora_rank" in keys:
        keys["num_key_value_heads"] = SMALL["num_attention_heads"]
    return {**keys, **SPECIAL.get(default.model_type, {})}


def model_class(model_type: str) -> Any:
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and model_type not in SEQ2SEQ
    mappings = [CLASSIFIERS] if is_encoder or model_type == "xlnet" else [WRAPPERS, SEQ2SEQ, CAUSAL, CLASSIFIERS]
    return getattr(hf, next(mapping[model_type] for mapping in mappings if model_type in mapping))


def make(model_type: str) -> Any:
    """A type such as `bart:classifier` stands for the class with that head."""
    model_type, _, head = model_type.partition(":")
    config_class = hf.CONFIG_MAPPING[model_type]
    config = config_class(**small_keys(config_class()))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        # mBART starts with the end token whatever its config says.
        config.decoder_start_token_id = SMALL["eos_token_id"]
    chosen = getattr(hf, CLASSIFIERS[model_type]) if head else model_class(model_type)
    if chosen.__name__.endswith("ForSequenceClassification"):
        config.num_labels = 3
    with torch.device("meta"):
        if (count := chosen(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = chosen(config)
    # Many parameters start as zero or one, which would hide a mix-up of them.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.02 * torch.randn_like(parameter))
    return model
