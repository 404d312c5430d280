"""PEFT's side of tests/interop/adapters.rs.

peft_adapters.py make FOLDER    saves a random adapter of each kind in FOLDER, with its logits and gradients
peft_adapters.py open FOLDER... opens what hasten saved, and writes its logits and its tokenizer's ids beside it
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from make_fixtures import FIXTURES, randomise
from open_saved import open_model
from reference import Example, forward, forward_apart, load
from safetensors.torch import save_file

GROWN = {"vocab_size": 131}
# Each kind's base model and options. `vocab_size` resizes the model first.
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "pattern": ("qwen3", {"target_modules": r"(?!.*\.0\.mlp).*\.(q|v|up)_proj"}),
    "dora": ("llama2", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
    "dora-transposed": ("gpt2", {"target_modules": "all-linear", "use_dora": True, "fan_in_fan_out": True}),
    "by-layer": (
        "qwen3",
        {
            "target_modules": ["q_proj", "v_proj", "up_proj", "model.layers.0.mlp.down_proj"],
            "exclude_modules": ["self_attn.v_proj"],
            "layers_to_transform": [1],
            "layers_pattern": "layers",
            "rank_pattern": {"q_proj": 3},
            "alpha_pattern": {r"mlp\.(up|down)_proj": 7},
        },
    ),
    "modules": (
        "llama3",
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm", "up_proj", "absent"]},
    ),
    "untied-table": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "untied-grown-head": ("qwen3", {"modules_to_save": ["lm_head"]} | GROWN),
    "tied-tables": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "shrunk-tables": ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 120}),
    "experts-and-router": ("qwen3-moe", {"target_modules": "all-linear", "use_rslora": True}),
    "experts-by-older-names": ("mixtral", {"target_modules": ["q_proj", "w1", "w3"]}),
    "transposed-experts": (
        "gpt-oss",
        {"target_modules": [], "target_parameters": ["0.mlp.experts.gate_up_proj", "experts.down_proj"]},
    ),
    "beside-a-tower": ("gemma3", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    "grown-tied-rows": ("qwen3", {"trainable_token_indices": [128, 130]} | GROWN),
}


def examples_for(model: Any) -> list[Example]:
    """They also have the model's last three tokens, which are new if it has grown."""
    vocab_size = model.config.get_text_config().vocab_size
    examples: list[Example] = json.loads((FIXTURES / "examples.json").read_text())
    last = list(range(vocab_size - 3, vocab_size))
    within = [{side: [token % vocab_size for token in ids] for side, ids in example.items()} for example in examples]
    return [*within, {"source": last, "target": last}]


def make(folder: Path, base: str, options: dict[str, Any]) -> None:
    model = load(FIXTURES.resolve() / base, dtype=torch.float32)
    if "vocab_size" in options:
        model.resize_token_embeddings(options.pop("vocab_size"), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **options)).eval()
    randomise(model)
    model.save_pretrained(str(folder))

    loss, logits = forward(model, examples_for(model))
    torch.autograd.backward(loss)
    tensors = {"logits": logits.detach()}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            name = name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")
            tensors["gradient." + name.replace("magnitude_vector.weight", "magnitude_vector")] = parameter.grad
    save_file(tensors, folder / "peer.safetensors")


@torch.no_grad()
def open_saved(folder: Path) -> None:
    config = folder / "adapter_config.json"
    vocab_size = json.loads((folder / "request.json").read_text())["vocab_size"]
    if config.exists() and folder.name.endswith("continued"):
        # Its user resized the model, and not by its tokenizer, which is what PEFT's own loader goes by.
        base = load(json.loads(config.read_text())["base_model_name_or_path"], dtype=torch.float32)
        base.resize_token_embeddings(vocab_size)
        model = peft.PeftModel.from_pretrained(base, str(folder)).eval()
    else:
        model = open_model(folder)
    # Only eager attention applies a soft cap on a CPU.
    model.set_attn_implementation("eager")
    _, logits = forward_apart(model, examples_for(model))
    text = json.loads((folder / "request.json").read_text())["text"]
    ids = hf.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    save_file({"logits": logits, "ids": torch.tensor(ids)}, folder / "peer.safetensors")


def main() -> None:
    command, *folders = sys.argv[1:]
    torch.manual_seed(0)
    if command == "make":
        for name, (base, options) in KINDS.items():
            make(Path(folders[0]) / name, base, dict(options))
    else:
        for folder in folders:
            print(folder, file=sys.stderr)
            open_saved(Path(folder))


if __name__ == "__main__":
    main()
