"""LoRA as PEFT computes and saves it, on every linear layer but the head."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from .jobs import LORA_RANK

ALPHA = 2 * LORA_RANK
WEIGHTS_FILE = "adapter_model.safetensors"


class LoraLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, base_layer: Any, lora_a: Any, lora_b: Any) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_a = torch.nn.Parameter(lora_a)
        self.lora_b = torch.nn.Parameter(lora_b)

    def forward(self, inputs: Any) -> Any:
        # PEFT first widens the inputs to the adapter's fp32, which autocast then undoes. The peer is spared that.
        return self.base_layer(inputs) + F.linear(F.linear(inputs, self.lora_a), self.lora_b) * (ALPHA / LORA_RANK)


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: it for name, it in model.named_modules() if isinstance(it, torch.nn.Linear) and name != "lm_head"}


def weight_name(layer: str, matrix: str) -> str:
    return f"base_model.model.{layer}.lora_{matrix}.weight"


def save_random_adapter(model: Any, base: Path, folder: Path) -> None:
    """Both sides continue this adapter, so they start alike. B is not zero, so that A has a gradient at once."""
    weights = {}
    for name, layer in adapted_layers(model).items():
        bound = layer.in_features**-0.5
        weights[weight_name(name, "A")] = torch.empty(LORA_RANK, layer.in_features).uniform_(-bound, bound)
        weights[weight_name(name, "B")] = 0.01 * torch.randn(layer.out_features, LORA_RANK)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(base),
        "r": LORA_RANK,
        "lora_alpha": ALPHA,
        "target_modules": "all-linear",
    }
    folder.mkdir()
    save_file(weights, folder / WEIGHTS_FILE)
    (folder / "adapter_config.json").write_text(json.dumps(config))


def attach_adapter(model: Any, folder: Path) -> None:
    weights = load_file(folder / WEIGHTS_FILE)
    model.requires_grad_(False)
    for name, layer in adapted_layers(model).items():
        parent, _, child = name.rpartition(".")
        adapted = LoraLinear(layer, weights[weight_name(name, "A")], weights[weight_name(name, "B")])
        setattr(model.get_submodule(parent), child, adapted)
