"""Tiny random models with the options and the kinds of tokenizer that published ones have, for exported.py."""

import json
from pathlib import Path

import torch
import transformers as hf
from make_families import FULL, QWEN3_5_TOWER, SLIDING, TOWER, randomise_gently
from reference import loader_of
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

ROOT = Path(__file__).parents[2]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<turn>", "<done>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if mood %}({{ mood.name }}){% endif %}{% endif %}"
)
HARD_TEXTS = [
    "Hello world, it's DON'T and we'll pay $1234567.89 in 2024!",
    "tabs\t\tand   runs    of spaces  12 \n\n\n lines \r\n end  ",
    "été naïve Straße Привет мир 你好世界 こんにちは 🦙🙂 ½²",
    "def f(x):\n    return x**2  # camelCase/path/HTTPServer\n",
    "a<turn>b<done>\nc <tool> d<tool>",
]

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TIED = {"tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 5.0]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6}
GEMMA3_ROPE = {
    FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    SLIDING: {"rope_type": "default", "rope_theta": 20.0},
}
GEMMA3 = GEMMA | {"layer_types": [SLIDING, FULL], "rope_parameters": GEMMA3_ROPE}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3, "logits_scaling": 2.0}
GRANITE4 = GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 64, "mamba_n_heads": 4}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0}
SCALED_QUERIES = {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = {"head_dim": 16, "rope_parameters": YARN | SCALED_QUERIES | {"llama_4_scaling_beta": 0.3}}
OLMO3_ROPE = {FULL: YARN | {"attention_factor": 1.3}, SLIDING: {"rope_type": "default", "rope_theta": 100.0}}
QWEN3_5 = {"head_dim": 64, "num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN3_5_MOE = QWEN3_5 | {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64}
TOWERS = {
    "qwen3_5": {"vision_config": QWEN3_5_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN3_5_TOWER},
    "gemma3": {"vision_config": TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4, "patch_size": 2}},
}

# Each one's model type, kind of tokenizer and options. transformers' GGUF loader assumes the sizes that are left out.
FAMILIES = {
    "llama": ("llama", "smollm", TIED),
    "llama3": (
        "llama",
        "llama-bpe",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}
        | {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    ),
    "mistral": ("mistral", "first", {"sliding_window": None}),
    "ministral": ("ministral", "tekken", {"sliding_window": 512, "head_dim": 16}),
    "ministral3": ("ministral3", "tekken", MINISTRAL3),
    "mistral3": ("mistral3", "tekken", MINISTRAL3 | {"model_type": "ministral3"}),
    "mixtral": ("mixtral", "first", {"num_local_experts": 4}),
    "qwen2": ("qwen2", "qwen2", TIED),
    "qwen3": ("qwen3", "qwen2", {}),
    "qwen3-yarn": ("qwen3", "qwen2", {"rope_parameters": YARN}),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen2",
        {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True},
    ),
    "qwen3_5": ("qwen3_5", "qwen35", QWEN3_5),
    "qwen3_5_text": ("qwen3_5_text", "qwen35", QWEN3_5 | TIED | {"layer_types": ["linear_attention", FULL] * 2}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen35", QWEN3_5_MOE),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", "qwen35", QWEN3_5_MOE | {"moe_intermediate_size": 32}),
    "gemma": ("gemma", "never", {"head_dim": 16}),
    "gemma2": ("gemma2", "never", {"sliding_window": 6}),
    "gemma2-capped": ("gemma2", "never", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", "never", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", "never", {"sliding_window": 6, "num_hidden_layers": 6}),
    "phi3": ("phi3", "phi3", {}),
    "phi3-longrope": (
        "phi3",
        "gpt-4o",
        {"original_max_position_embeddings": 256, "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}},
    ),
    "granite": ("granite", "smollm", TIED | GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", "dbrx", GRANITE4 | {"position_embedding_type": "rope"}),
    "granite4-nope": ("granitemoehybrid", "dbrx", GRANITE4 | {"position_embedding_type": "nope"}),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 4}),
    "olmo3": (
        "olmo3",
        "dbrx",
        TIED | {"sliding_window": 6, "layer_types": [SLIDING, FULL], "rope_parameters": OLMO3_ROPE},
    ),
    "lfm2": ("lfm2", "llama-bpe", {"full_attn_idxs": [1], "block_multiple_of": 32}),
    "gpt2": ("gpt2", "gpt-2", {"max_position_embeddings": 1024}),
}
BYTE_LEVEL = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"]
SENTENCEPIECE = ["never", "first", "always", "prepend", "phi3"]


def byte_level(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ["llama-bpe", "tekken"]))
    pattern = GGUF_PRE_TOKENIZER_SPLITS.get(kind)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)]
    if kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif kind == "dbrx":
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "removed", invert=True))
    elif pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    # It learns with no splits, so that a wrong split shows in the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(HARD_TEXTS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(kind):
    tokenizer = hf.AutoTokenizer.from_pretrained(ROOT / "tests/formats/llama").backend_tokenizer
    escape = normalizers.Replace(" ", "▁")
    if kind in ["first", "always"]:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    elif kind == "never":
        tokenizer.normalizer = escape
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
        tokenizer.pre_tokenizer = None
    strips = [kind == "phi3" and text not in ["<unk>", "<s>", "<|endoftext|>"] for text in SPECIAL]
    tokenizer.add_special_tokens(
        [AddedToken(text, rstrip=rstrip, normalized=False) for text, rstrip in zip(SPECIAL, strips, strict=True)]
    )
    return tokenizer


def write_tokenizer(folder, kind, template):
    tokenizer = byte_level(kind) if kind in BYTE_LEVEL else sentencepiece(kind)
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False, rstrip=kind == "phi3")])
    has_bos = kind not in ["gpt-2", "smollm", "qwen2", "dbrx"]
    if has_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "unk_token": "<unk>"}
    config |= {"pad_token": "<unk>", "chat_template": template, "bos_token": "<s>" if has_bos else None}
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def write_model(folder, model_type, kind, options, template=TEMPLATE, dtype=torch.float32):
    """Its table has spare rows."""
    tokenizer = write_tokenizer(folder, kind, template)
    keys = SIZES | {"vocab_size": tokenizer.get_vocab_size() + 5} | options
    if model_type in TOWERS:
        keys = TOWERS[model_type] | {"text_config": keys}
    config = hf.AutoConfig.for_model(model_type, **keys)
    torch.manual_seed(0)
    model = loader_of(config).from_config(config, attn_implementation="eager").eval()
    randomise_gently(model)
    # llama.cpp's server fails on an answer that is not UTF-8, so no part of a character may be the likeliest token.
    parts = [token for token in range(tokenizer.get_vocab_size()) if "\ufffd" in tokenizer.decode([token])]
    model.lm_head.weight.data[parts] *= 0.1
    model.to(dtype).save_pretrained(folder)
    return model
