"""Writes a causal model with random weights, and prints the number of its parameters."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file


def write_whole(folder: Path, config: Any) -> int:
    model = hf.AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def write_tensor_by_tensor(folder: Path, config: Any) -> int:
    """Every tensor is a window on the same noise, so the model need not fit in memory."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    largest = max(shape.numel() for shape in shapes.values())
    noise = (torch.randn(largest + len(shapes)) * 0.02).to(config.dtype)
    weight_map = {}
    for index, (name, shape) in enumerate(shapes.items()):
        tensor = noise[index : index + shape.numel()].view(shape)
        if len(shape) == 1:
            # A norm's weights lie around one.
            tensor = tensor + 1
        weight_map[name] = f"model-{index}.safetensors"
        save_file({name: tensor}, folder / weight_map[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sum(shape.numel() for shape in shapes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("config", type=json.loads, help="the config's keys, as JSON; without a model_type, a Llama's")
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--tensor-by-tensor", action="store_true")
    parser.add_argument("--tokenizer", help="the model whose tokenizer is saved beside the weights")
    options = parser.parse_args()
    config = hf.AutoConfig.for_model(**{"model_type": "llama"} | options.config, dtype=getattr(torch, options.dtype))
    torch.manual_seed(0)
    if options.tokenizer:
        hf.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
    write = write_tensor_by_tensor if options.tensor_by_tensor else write_whole
    print(write(options.folder, config))


if __name__ == "__main__":
    main()
