"""Measures the device memory that the 7B and 8B recipes need, and checks the figure that each states.

Each recipe trains a step on a simulated device, with examples of its full length. The model has the real one's widths
and random weights, at two small depths, and the peaks are extended along a line to the real depth.
"""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, Target
from harness.jobs import write_jsonl, write_random_model
from harness.processes import PROJECT, Failure
from harness.runner import Part, Runner, run_parts
from harness.training import train

FEW_LAYERS = 2
MORE_LAYERS = 4
REAL_LAYERS = 32
# A recipe states at least what it needs, and at most so many times that.
MOST_OVERSTATEMENT = 1.1
ATTENTION = {"hidden_size": 4096, "num_attention_heads": 32}
LLAMA2 = ATTENTION | {"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": 32}
LLAMA3 = ATTENTION | {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}


@dataclass
class Recipe:
    name: str
    config: dict[str, int]
    device: str
    is_on_preferences: bool = False

    @property
    def path(self) -> Path:
        return PROJECT / f"recipes/{self.name}.yaml"


RECIPES = [
    Recipe("llama2-7b-full-8bit", LLAMA2, "cuda"),
    Recipe("llama2-7b-full-low-memory", LLAMA2, "cuda"),
    Recipe("llama2-7b-dpo-lora-nf4", LLAMA2, "xpu", is_on_preferences=True),
    Recipe("llama2-7b-full-16gb", LLAMA2, "xpu", is_on_preferences=True),
    Recipe("llama3-8b-lora", LLAMA3, "cuda"),
    Recipe("llama3-8b-lora-nf4", LLAMA3, "xpu"),
]


def peak_gb(runner: Runner, recipe: Recipe, layers: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        data = Path(name) / "data.jsonl"
        write_random_model(model, recipe.config | {"num_hidden_layers": layers}, "bfloat16")
        # A short prompt leaves the two answers least to share.
        pair = {"prompt": "Well?", "chosen": "long " * 1000, "rejected": "wide " * 1000}
        write_jsonl(data, [pair] if recipe.is_on_preferences else [{"text": "long " * 1000}] * 2)
        flags = [f"--model={model}", f"--data={data}", "--max-steps=1", f"--device={recipe.device}", "--simulate"]
        if "optimizer_in_backward: true" not in recipe.path.read_text():
            # Without the optimizer in backward, a batch is cut as finely as memory needs.
            flags.append("--micro-batch-size=1")
        step = train(runner.hasten("finetune", f"--config={recipe.path}", *flags)).steps[0]
    return float(step["simulated"]["peak_memory"] / 1e9)


def needed_memory(recipe: Recipe, runner: Runner) -> Iterator[Figure]:
    stated = re.search(r"needs about (\d+) GB", recipe.path.read_text())
    if not stated:
        raise Failure(f"{recipe.path.name} must say that it `needs about N GB`")
    stated_gb = int(stated[1])
    shallow = peak_gb(runner, recipe, FEW_LAYERS)
    deeper = peak_gb(runner, recipe, MORE_LAYERS)
    per_layer = (deeper - shallow) / (MORE_LAYERS - FEW_LAYERS)
    yield Figure(
        f"{recipe.name}, which states {stated_gb} GB: peak memory at {REAL_LAYERS} layers",
        deeper + per_layer * (REAL_LAYERS - MORE_LAYERS),
        Target(least=stated_gb / MOST_OVERSTATEMENT, most=stated_gb),
        detail=f"{shallow:.2f} GB at {FEW_LAYERS} layers, and {deeper:.2f} GB at {MORE_LAYERS}",
        template="{:.1f} GB",
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=[recipe.name for recipe in RECIPES])
    options = parser.parse_args()
    recipes = [recipe for recipe in RECIPES if options.only in (None, recipe.name)]
    run_parts(parser, options, [Part(partial(needed_memory, recipe)) for recipe in recipes])


if __name__ == "__main__":
    main()
