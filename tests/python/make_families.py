"""Writes a tiny random checkpoint of each newer family into tests/fixtures, with what transformers computes from it.

Each turns on its family's unusual options, and has a seed of its own.
Run it with the packages in .ci/requirements.txt: python tests/python/make_families.py [NAME ...]
"""

import json
import shutil
import sys
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf
from make_fixtures import DECODER, FIXTURES, VOCABULARY, randomise, write_json, write_tokenizer
from reference import Example, forward_apart, generate, is_classifier, load, loader_of
from safetensors.torch import load_file, save_file

SGD_STEPS = 3
SGD_RATE = 0.02
# Every window is shorter than this.
NEW_TOKENS = 14


@dataclass
class Family:
    """`published` replaces keys of the saved text config with those that the vendor's own files have. None drops one.

    `spare` names tensors that the published files hold, and transformers does not load.
    """

    model_type: str
    text: dict[str, Any]
    wrapper: dict[str, Any] | None = None
    published: dict[str, Any] = field(default_factory=dict)
    spare: list[str] = field(default_factory=list)


TEXT = DECODER | {"vocab_size": VOCABULARY, "pad_token_id": 0}
TIED = TEXT | {"tie_word_embeddings": True}
FULL = "full_attention"
SLIDING = "sliding_attention"
WINDOWS = {"sliding_window": 6, "layer_types": [SLIDING, FULL]}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}

GEMMA3 = TIED | {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 6}
GEMMA4 = TIED | WINDOWS | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}
GRANITE = TIED | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
MINISTRAL3 = TEXT | {
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
}
QWEN3_5 = TEXT | {
    "head_dim": 16,
    "layer_types": ["linear_attention", FULL],
    # The first token's output can be near zero, and with the usual epsilon its norm would magnify rounding.
    "rms_norm_eps": 1e-2,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN3_5_MOE = QWEN3_5 | {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
QWEN3_5_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 16,
    "num_position_embeddings": 4,
}
MODERNBERT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 200,
    "local_attention": 6,
    "num_labels": 3,
} | {"pad_token_id": 0, "bos_token_id": 3, "cls_token_id": 3, "eos_token_id": 1, "sep_token_id": 1}

FAMILIES = {
    "gemma": Family("gemma", TIED | {"head_dim": 8}, published={"hidden_act": "gelu"}),
    "gemma2": Family(
        "gemma2",
        GEMMA3 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
        published={"layer_types": None},
    ),
    "gemma3-text": Family(
        "gemma3_text",
        GEMMA3 | {"final_logit_softcapping": 3.0},
        published={
            "layer_types": None,
            "sliding_window_pattern": 2,
            "rope_parameters": None,
            "rope_theta": 500.0,
            "rope_local_base_freq": 20.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "gemma3": Family(
        "gemma3",
        GEMMA3 | WINDOWS,
        wrapper={"vision_config": TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4-text": Family(
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 8},
    ),
    "gemma4": Family(
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        wrapper={
            "vision_config": TOWER
            | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
        },
        published={"per_layer_config": None, "global_head_dim": 16},
        spare=["model.language_model.layers.3.self_attn.k_norm.weight"],
    ),
    "phi3": Family(
        "phi3",
        TEXT | {"hidden_size": 32, "sliding_window": 9, "original_max_position_embeddings": 16},
        published={
            "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
            "rope_parameters": None,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 5.0]},
        },
    ),
    "granite": Family("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite4": Family(
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 24}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4},
        published={"layer_types": ["attention"] * 2},
    ),
    "smollm3": Family(
        "smollm3",
        TIED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
        published={"no_rope_layers": None, "layer_types": None},
    ),
    "olmo3": Family(
        "olmo3",
        TEXT | WINDOWS | {"hidden_size": 32, "max_position_embeddings": 64},
        published={"rope_parameters": None, "rope_theta": 500_000.0, "rope_scaling": YARN | {"attention_factor": 1.2}},
    ),
    "ministral": Family("ministral", TEXT | WINDOWS | {"head_dim": 8}, published={"model_type": "mistral"}),
    "ministral3": Family("ministral3", MINISTRAL3 | {"sliding_window": 9}),
    "mistral3": Family(
        "mistral3",
        MINISTRAL3 | {"model_type": "ministral3"},
        wrapper={
            "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4, "patch_size": 2},
            "tie_word_embeddings": False,
        },
    ),
    "mixtral": Family("mixtral", TEXT | {"intermediate_size": 8, "num_local_experts": 8, "sliding_window": 6}),
    "qwen3-moe": Family(
        "qwen3_moe",
        TEXT | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        TEXT
        | {"intermediate_size": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | {"head_dim": 8, "sliding_window": 6, "max_position_embeddings": 64}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3.5-text": Family("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5": Family("qwen3_5", QWEN3_5, wrapper={"vision_config": QWEN3_5_TOWER}, spare=["mtp.norm.weight"]),
    "qwen3.5-moe-text": Family("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3.5-moe": Family("qwen3_5_moe", QWEN3_5_MOE, wrapper={"vision_config": QWEN3_5_TOWER}),
    "lfm2": Family(
        "lfm2",
        TIED | {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
        published={"layer_types": None, "intermediate_size": None, "block_ff_dim": 24},
    ),
    "modernbert": Family(
        "modernbert",
        MODERNBERT | {"classifier_pooling": "mean"},
        published={"layer_types": None, "global_attn_every_n_layers": 2}
        | {"rope_parameters": None, "global_rope_theta": 500.0, "local_rope_theta": 20.0},
    ),
    "modernbert-biased": Family(
        "modernbert",
        MODERNBERT | {"norm_bias": True, "mlp_bias": True, "attention_bias": True, "classifier_bias": True},
    ),
}


@torch.no_grad()
def randomise_gently(model: Any) -> None:
    """With `randomise` alone, attention is so sharp that transformers' own losses move with the weights' last bit."""
    zero_centred = [value for key, value in model.named_parameters() if key.endswith("norm.weight") and not value.any()]
    randomise(model)
    for parameter in zero_centred:
        parameter.sub_(1.0)
    for key, parameter in model.named_parameters():
        if key.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter.mul_(0.3)
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def write_checkpoint(name: str, family: Family) -> None:
    keys = family.text if family.wrapper is None else family.wrapper | {"text_config": family.text}
    config = hf.AutoConfig.for_model(family.model_type, **keys)
    model = loader_of(config).from_config(config)
    randomise_gently(model)
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)

    saved = json.loads((folder / "config.json").read_text())
    text_config = saved.get("text_config", saved)
    for key, value in family.published.items():
        text_config[key] = value
        if value is None:
            del text_config[key]
    write_json(folder / "config.json", saved, indent=2)
    tensors = load_file(folder / "model.safetensors") | {key: torch.randn(16) for key in family.spare}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if family.wrapper is not None:
        write_json(folder / "preprocessor_config.json", {"do_resize": False})
    write_tokenizer(folder, "classify" if is_classifier(config) else "causal", is_chat=False)


def write_expected(name: str, examples: list[Example]) -> None:
    # Only eager attention applies soft caps and sinks on a CPU.
    model = load(FIXTURES / name, dtype=torch.float32, attn_implementation="eager")
    tensors = {}
    if not is_classifier(model.config):
        model.generation_config.eos_token_id = None
        for key, search in [("greedy", {}), ("beams", {"num_beams": 2})]:
            outputs = [generate(model, example["source"], max_new_tokens=NEW_TOKENS, **search) for example in examples]
            tensors[key] = torch.tensor(outputs)

    optimizer = torch.optim.SGD(model.parameters(), SGD_RATE)
    losses = []
    for step in range(SGD_STEPS + 1):
        loss, logits = forward_apart(model, examples)
        torch.autograd.backward(loss)
        if step == 0:
            tensors |= {"loss": loss.detach(), "logits": logits.detach()}
            used = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.grad is not None}
            tensors |= {f"gradient.{key}": gradient.clone() for key, gradient in used.items()}
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    save_file(tensors | {"sgd_losses": torch.tensor(losses)}, FIXTURES / "expected" / f"{name}.safetensors")


def main() -> None:
    examples = json.loads((FIXTURES / "examples.json").read_text())
    for name in sys.argv[1:] or FAMILIES:
        torch.manual_seed(zlib.crc32(name.encode()))
        write_checkpoint(name, FAMILIES[name])
        write_expected(name, examples)


if __name__ == "__main__":
    main()
