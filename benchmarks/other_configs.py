"""Counts how many of torchtune's, Axolotl's and LLaMA-Factory's example configs plan in a dry run.

Give it the folders of examples from your own checkouts. Each config gets `model=` a tiny checkpoint of its family,
`data=` a sample of its kind, `output=` and `device=cpu`, and a `teacher=` if it has one. Nothing else is changed, and
nothing is downloaded. For quantisation-aware training the checkpoint's config is widened, since a group of 256 weights
must divide each row. It needs PyYAML.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

PROJECT = Path(__file__).resolve().parent.parent
FIXTURES = PROJECT / "tests/fixtures"
Config = dict[str, Any]

# A pattern for a model's name, and its tiny checkpoint. The first match wins, and any other model gets Llama 3's.
FAMILIES = [
    (r"qwen3[._]5.*(moe|a\d+b)", "qwen3.5-moe"),
    (r"qwen3[._]5", "qwen3.5"),
    (r"qwen3.*(moe|a\d+b)", "qwen3-moe"),
    ("qwen3", "qwen3"),
    ("qwen", "qwen2"),
    ("gemma-?4", "gemma4"),
    ("gemma-?3", "gemma3"),
    ("gemma-?2(?!b)", "gemma2"),
    ("gemma", "gemma"),
    ("gpt-oss", "gpt-oss"),
    ("granite-4", "granite4"),
    ("lfm2", "lfm2"),
    ("mixtral", "mixtral"),
    ("mistral-medium|mistral-small-4", "mistral3"),
    ("ministral", "ministral"),
    ("mistral|magistral|devstral", "mistral"),
    ("olmo", "olmo3"),
    ("phi", "phi3"),
    ("llama-?2", "llama2"),
]


def why_left_out(path: Path, config: Config) -> str | None:
    if "archived" in path.parts:
        return "archived by their own project"
    trains = "base_model" in config or "train_dataset" in config or config.get("do_train")
    if not trains and "optimizer" not in config and "training" not in config:
        return "not training"
    data = " ".join(str(config.get(key, "")) for key in ["dataset", "datasets", "train_dataset"])
    if config.get("processor_type") or re.search("multimodal|mllm|rlhf_v|video_demo|llava|audio", data):
        return "not text"
    if "llama3_2_vision" in str(config.get("model")):
        return "not text"  # They freeze the decoder, and train the vision encoder.
    return None


def model_for(config: Config) -> Path:
    name = str(config.get("base_model") or config.get("model_name_or_path") or config.get("model")).lower()
    return FIXTURES / next((family for pattern, family in FAMILIES if re.search(pattern, name)), "llama3")


def widened(model: Path, folder: Path) -> Path:
    """A copy whose layers have 256 inputs or a multiple. It has no weights, of which a dry run reads none."""
    copy = shutil.copytree(model, folder / "wide", ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((copy / "config.json").read_text())
    config.get("text_config", config).update(hidden_size=256, intermediate_size=256, head_dim=256)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def data_for(config: Config) -> Path:
    hints = [config.get("rl"), config.get("stage"), config.get("loss"), config.get("train_dataset")]
    is_preferences = re.search("dpo|orpo|kto", str(hints).lower())
    return PROJECT / "samples" / ("preferences.jsonl" if is_preferences else "chat.jsonl")


def refusal(binary: Path, path: Path, config: Config) -> str | None:
    """The keys that were refused, or else the error, or None if the run was planned."""
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(config)
        if config.get("quantizer") or config.get("qat"):
            model = widened(model, Path(folder))
        overrides = [f"model={model}", f"data={data_for(config)}", "output=out", "device=cpu"]
        if "teacher_model" in config:
            overrides.append(f"teacher={model}")
        run = subprocess.run(
            [binary, "finetune", "--config", path, "--dry-run", *overrides],
            cwd=folder,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
    if run.returncode == 0:
        return None
    error = run.stderr.partition("error: ")[2] or run.stderr
    keys = re.findall(r"^\s*(?:error: )?`([^`]+)`(?::|,| is )", error, re.MULTILINE)
    return ", ".join(keys) or error.strip()[:120]


def count(binary: Path, folder: Path, verbose: bool) -> tuple[int, int]:
    left_out: dict[str, int] = defaultdict(int)
    refused: dict[str, list[Path]] = defaultdict(list)
    planned = 0
    for path in sorted(folder.rglob("*.y*ml")):
        config: Config = yaml.safe_load(path.read_text())
        if reason := why_left_out(path.relative_to(folder), config):
            left_out[reason] += 1
        elif cause := refusal(binary, path, config):
            refused[cause].append(path.relative_to(folder))
        else:
            planned += 1
    total = planned + sum(len(paths) for paths in refused.values())
    print(f"{folder}: {planned} of {total} plan. Left out: {dict(left_out)}")
    for cause, paths in sorted(refused.items(), key=lambda item: -len(item[1])):
        print(f"  {len(paths):3} {cause}" + (f"  [{' '.join(map(str, paths))}]" if verbose else ""))
    return planned, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="such as torchtune/recipes/configs or axolotl/examples")
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    parser.add_argument("--verbose", action="store_true", help="name each refused config")
    arguments = parser.parse_args()
    counts = [count(arguments.hasten.resolve(), folder.resolve(), arguments.verbose) for folder in arguments.folders]
    planned = sum(planned for planned, _ in counts)
    total = sum(total for _, total in counts)
    print(f"In all: {planned} of {total}, or {planned / max(total, 1):.1%}")


if __name__ == "__main__":
    main()
