"""Measures the device memory that the 7B and 8B recipes need, and checks the figure that each states.

Each recipe trains a step on a simulated device, with examples of its full length. The model has the real one's widths
and random weights, at two small depths, and the peaks are extended along a line to the real depth.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf

PROJECT = Path(__file__).parent.parent
DEPTHS, REAL_DEPTH = (2, 4), 32
LLAMA2 = {"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": 32}
LLAMA3 = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
RECIPES = {
    "llama2-7b-full-low-memory": (LLAMA2, "cuda"),
    "llama3-8b-lora": (LLAMA3, "cuda"),
    "llama3-8b-lora-nf4": (LLAMA3, "xpu"),
}


def peak_bytes(hasten: Path, recipe: Path, sizes: dict[str, int], device: str, depth: int) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = hf.LlamaConfig(hidden_size=4096, num_attention_heads=32, num_hidden_layers=depth, **sizes)
        hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
        # It makes a token of each character.
        for file in (PROJECT / "tests/fixtures/llama3").glob("tokenizer*"):
            shutil.copy(file, folder / "model")
        (folder / "data.jsonl").write_text((json.dumps({"text": "long " * 1000}) + "\n") * 2)
        options = ["model=model", "data=data.jsonl", "output=out", "max_steps=1", f"device={device}", "simulate=true"]
        # Without the optimizer in backward, a batch is cut as finely as memory needs.
        options += [] if "optimizer_in_backward: true" in recipe.read_text() else ["micro_batch_size=1"]
        run = subprocess.run([hasten, "finetune", "--config", recipe, *options], cwd=folder, capture_output=True)
        if run.returncode != 0:
            sys.exit(run.stderr.decode())
        return int(json.loads((folder / "out/metrics.jsonl").read_text())["simulated"]["peak_memory"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    parser.add_argument("--only", choices=list(RECIPES))
    options = parser.parse_args()
    for name in [options.only] if options.only else RECIPES:
        recipe = (PROJECT / f"recipes/{name}.yaml").resolve()
        low, high = (peak_bytes(options.hasten.resolve(), recipe, *RECIPES[name], depth) / 1e9 for depth in DEPTHS)
        needed = high + (high - low) / (DEPTHS[1] - DEPTHS[0]) * (REAL_DEPTH - DEPTHS[1])
        print(f"{name}: {low:.2f} and {high:.2f} GB at depths {DEPTHS}, so {needed:.1f} GB at {REAL_DEPTH}", flush=True)
        stated = re.search(r"needs about (\d+) GB", recipe.read_text())
        if not stated or not needed <= int(stated[1]) <= needed * 1.1:
            sys.exit(f"{recipe.name} must state a figure from that to a tenth above it")


if __name__ == "__main__":
    main()
