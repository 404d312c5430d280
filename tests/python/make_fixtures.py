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
from reference import Example, forward, load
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
ADAPTERS: dict[str, dict[str, Any]] = {
    "smollm2": {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": "all-linear"},
    "t5": {"task_type": "SEQ_2_SEQ_LM", "r": 3, "lora_alpha": 5, "target_modules": ["q", "wo"], "use_rslora": True},
}


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def write_tokenizer(folder: Path, is_encoder_decoder: bool, is_chat: bool) -> None:
    """One token for each character, so that a test can count tokens by eye."""
    tokens = SPECIAL_TOKENS + list(string.ascii_letters + string.digits + string.punctuation + " \nàâçèéêîôùûœ")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if is_encoder_decoder else "<s> $A", special_tokens=[("</s>", 1), ("<s>", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", config | ({"chat_template": CHAT_TEMPLATE} if is_chat else {}))


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """The usual starts would hide faults: biases are zero, norms are one and attention is nearly uniform."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.25)


def write_checkpoint(name: str, checkpoint: Checkpoint) -> None:
    config = hf.AutoConfig.for_model(checkpoint.model_type, vocab_size=VOCABULARY, **checkpoint.config)
    model = (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_config(config)
    if not checkpoint.config.get("tie_word_embeddings", True):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    randomise(model)
    folder = FIXTURES / name
    model.to(checkpoint.dtype).save_pretrained(folder, max_shard_size=checkpoint.shard_size)
    saved = json.loads((folder / "config.json").read_text()) | checkpoint.rewrite
    dropped = {key for key, value in checkpoint.rewrite.items() if value is None}
    write_json(folder / "config.json", {key: value for key, value in saved.items() if key not in dropped}, indent=2)
    write_tokenizer(folder, config.is_encoder_decoder, is_chat=name == "smollm2")


def write_expected(name: str, model: Any, examples: list[Example]) -> None:
    loss, logits = forward(model, examples)
    torch.autograd.backward(loss)
    tensors = {"loss": loss.detach(), "logits": logits.detach()}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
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


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    (FIXTURES / "expected").mkdir(parents=True)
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


if __name__ == "__main__":
    main()
