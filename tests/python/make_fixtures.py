"""Writes the tiny random checkpoints in tests/fixtures, each with what transformers or PEFT computes from it.

Run it with the packages in .ci/requirements.txt: python tests/python/make_fixtures.py
"""

import json
import shutil
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from reference import Example, forward, generate, load, loader_of
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, processors

FIXTURES = Path(__file__).parent.parent / "fixtures"
VOCABULARY = 128
SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>", "<s>", "<turn>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
# Source and target lengths. The longest passes T5's farthest class of distance, and needs a bucket of its own.
LENGTHS = [(5, 3), (1, 1), (150, 4), (9, 21), (2, 7), (33, 2), (12, 12), (7, 1)]


@dataclass
class Checkpoint:
    """`rewrite` edits the saved config into the form that older versions of transformers wrote; None drops a key."""

    model_type: str
    config: dict[str, Any]
    rewrite: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"


DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 3,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
CHECKPOINTS = {
    "t5": Checkpoint("t5", T5),
    "flan-t5": Checkpoint(
        "t5",
        T5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1, "tie_word_embeddings": False},
        rewrite={"tie_word_embeddings": False, "scale_decoder_outputs": None},
    ),
    "llama2": Checkpoint(
        "llama",
        DECODER | {"num_key_value_heads": 4, "pad_token_id": 0, "attention_bias": True, "mlp_bias": True},
        rewrite={"rope_parameters": None, "head_dim": None, "rope_scaling": {"type": "linear", "factor": 2.0}},
        dtype=torch.float16,
    ),
    "llama3": Checkpoint(
        "llama",
        DECODER | {"head_dim": 16},
        rewrite={"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE},
        shard_size="15KB",
    ),
    "mistral": Checkpoint("mistral", DECODER | {"sliding_window": 6, "num_key_value_heads": 1}),
    "qwen2": Checkpoint("qwen2", DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": Checkpoint("qwen3", DECODER | {"head_dim": 12, "tie_word_embeddings": True, "rope_parameters": YARN_ROPE}),
    "smollm2": Checkpoint("llama", DECODER | {"tie_word_embeddings": True, "pad_token_id": 1}, dtype=torch.bfloat16),
}
BART = {"d_model": 16, "max_position_embeddings": 256, "bos_token_id": 3, "eos_token_id": 1, "pad_token_id": 0}
BART |= {f"{side}_{key}": size for side in ["encoder", "decoder"] for key, size in [("layers", 2), ("ffn_dim", 24)]}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "forced_eos_token_id": None}
BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT |= {"max_position_embeddings": 200, "pad_token_id": 0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 256, "bos_token_id": 3, "eos_token_id": 1}
NLLB = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
# They are drawn after all the others, whose values so stay as they are.
LATER_CHECKPOINTS = {
    "bart": Checkpoint("bart", BART | {"decoder_start_token_id": 1}),
    "marian": Checkpoint("marian", BART | {"decoder_start_token_id": 113, "pad_token_id": 113, "eos_token_id": 0}),
    "nllb": Checkpoint("m2m_100", BART | NLLB | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}),
    "gpt2": Checkpoint("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "bert": Checkpoint("bert", BERT | {"num_labels": 3}),
    "roberta": Checkpoint("roberta", BERT | {"num_labels": 1, "type_vocab_size": 1}),
    "distilbert": Checkpoint("distilbert", BERT | {"num_labels": 2, "hidden_dim": 24}),
}
# Many end tokens, so that a random model's texts end at different times.
ENDS = {"eos_token_id": list(range(5, 128, 9))}
SEARCHES: list[dict[str, Any]] = [
    {},
    ENDS | {"repetition_penalty": 1.5, "min_new_tokens": 3, "bad_words_ids": [[7], [20, 21]], "suppress_tokens": [9]},
    {"num_beams": 3},
    ENDS | {"num_beams": 2, "early_stopping": "never", "length_penalty": 1.5, "renormalize_logits": True},
    ENDS | {"num_beams": 4, "early_stopping": True, "no_repeat_ngram_size": 2, "min_length": 6, "length_penalty": 2.0},
    ENDS | {"num_beams": 3, "no_repeat_ngram_size": 1, "forced_bos_token_id": 8, "forced_eos_token_id": 6},
]
ADAPTERS: dict[str, dict[str, Any]] = {
    "smollm2": {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": "all-linear"},
    "t5": {"task_type": "SEQ_2_SEQ_LM", "r": 3, "lora_alpha": 5, "target_modules": ["q", "wo"], "use_rslora": True},
}


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def write_tokenizer(folder: Path, task: str, is_chat: bool) -> None:
    """One token for each character, so that a test can count tokens by eye."""
    tokens = SPECIAL_TOKENS + list(string.ascii_letters + string.digits + string.punctuation + " \nàâçèéêîôùûœ")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.decoder = decoders.Fuse()
    forms = {"seq2seq": ["$A </s>"], "causal": ["<s> $A"], "classify": ["<s> $A </s>", "<s> $A </s> $B:1 </s>:1"]}
    tokenizer.post_processor = processors.TemplateProcessing(*forms[task], special_tokens=[("</s>", 1), ("<s>", 3)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", config | ({"chat_template": CHAT_TEMPLATE} if is_chat else {}))


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """The usual starts would hide faults: biases are zero, norms are one and attention is nearly uniform."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_scale = name.endswith("weight") and ("norm" in name.lower() or "ln_" in name)
            parameter.normal_(1.0 if is_scale else 0.0, 0.25)
    for name, buffer in model.named_buffers():
        if name == "final_logits_bias":
            buffer.normal_(0.0, 0.25)


def write_checkpoint(name: str, checkpoint: Checkpoint) -> None:
    config = hf.AutoConfig.for_model(checkpoint.model_type, vocab_size=VOCABULARY, **checkpoint.config)
    model = loader_of(config).from_config(config)
    if not checkpoint.config.get("tie_word_embeddings", True):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    randomise(model)
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(checkpoint.dtype).save_pretrained(folder, max_shard_size=checkpoint.shard_size)
    saved = json.loads((folder / "config.json").read_text()) | checkpoint.rewrite
    dropped = {key for key, value in checkpoint.rewrite.items() if value is None}
    write_json(folder / "config.json", {key: value for key, value in saved.items() if key not in dropped}, indent=2)
    if name in ["marian", "nllb"]:
        ignored = shutil.ignore_patterns("tokens.json")
        shutil.copytree(FIXTURES.parent / "formats" / name, folder, dirs_exist_ok=True, ignore=ignored)
        return
    task = "classify" if "bert" in name else "seq2seq" if config.is_encoder_decoder else "causal"
    write_tokenizer(folder, task, is_chat=name == "smollm2")


def write_expected(name: str, model: Any, examples: list[Example]) -> None:
    loss, logits = forward(model, examples)
    torch.autograd.backward(loss)
    tensors = {"loss": loss.detach(), "logits": logits.detach()}
    for key, parameter in model.named_parameters():
        # Marian's table of sines is meant to stay fixed and is never saved, but loading thaws it.
        if parameter.grad is not None and key not in (model._keys_to_ignore_on_save or []):
            tensors["gradient." + key.removeprefix("base_model.model.").replace(".default", "")] = parameter.grad
    save_file(tensors, FIXTURES / "expected" / f"{name}.safetensors")


def write_adapter(base: str, config: dict[str, Any], examples: list[Example]) -> None:
    model = peft.get_peft_model(load(FIXTURES / base, dtype=torch.float32), peft.LoraConfig(**config)).eval()
    randomise(model)
    folder = FIXTURES / f"{base}-lora"
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved |= {"base_model_name_or_path": base, "target_modules": sorted(saved["target_modules"])}
    write_json(folder / "adapter_config.json", saved, indent=2)
    write_expected(folder.name, model, examples)


def write_training(name: str, rule: Callable[[Any], Any], schedule: str, examples: list[Example]) -> None:
    """Twenty steps over batches of three in order, with a warm-up and clipping."""
    model = load(FIXTURES / "smollm2", dtype=torch.float32)
    optimizer = rule(model.parameters())
    scheduler = hf.get_scheduler(schedule, optimizer, num_warmup_steps=3, num_training_steps=20)
    steps = []
    for step in range(20):
        loss, _ = forward(model, examples[step % 3 * 3 :][:3])
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
        steps.append([loss.item(), norm.item(), optimizer.param_groups[0]["lr"]])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    tensors = {key: parameter.detach() for key, parameter in model.named_parameters()}
    save_file(tensors | {"steps": torch.tensor(steps)}, FIXTURES / "expected" / f"{name}.safetensors")


def write_generation(examples: list[Example]) -> None:
    """What each model generates for each source alone, under each search."""
    lines = []
    for name in ["t5", "llama3", "mistral", "qwen3", "bart", "marian", "nllb", "gpt2"]:
        model = load(FIXTURES / name, dtype=torch.float32)
        for search in SEARCHES:
            outputs = [generate(model, example["source"], max_new_tokens=12, **search) for example in examples]
            lines.append(json.dumps({"model": name, "search": search, "outputs": outputs}, separators=(",", ":")))
    (FIXTURES / "expected/generation.jsonl").write_text("\n".join(lines) + "\n")


def main() -> None:
    (FIXTURES / "expected").mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    examples = [
        {"source": torch.randint(VOCABULARY, [source]).tolist(), "target": torch.randint(VOCABULARY, [target]).tolist()}
        for source, target in LENGTHS
    ]
    # The padding and end tokens also appear inside texts.
    examples[0]["source"][1:3] = [0, 1]
    write_json(FIXTURES / "examples.json", examples)

    for name, checkpoint in CHECKPOINTS.items():
        write_checkpoint(name, checkpoint)
        write_expected(name, load(FIXTURES / name, dtype=torch.float32), examples)
    for base, config in ADAPTERS.items():
        write_adapter(base, config, examples)
    write_training("adamw", lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.95), 1e-6, 0.1), "cosine", examples)
    write_training("sgd", lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01), "linear", examples)
    for name, checkpoint in LATER_CHECKPOINTS.items():
        write_checkpoint(name, checkpoint)
        write_expected(name, load(FIXTURES / name, dtype=torch.float32), examples)
    write_adapter("gpt2", {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3, "fan_in_fan_out": True}, examples)
    write_generation(examples)


if __name__ == "__main__":
    main()
