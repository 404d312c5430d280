"""Runs one of accelerate's examples as it is. What it would fetch from the Hub is replaced by small stand-ins.

Usage: examples.py RESULT EXAMPLE ARGUMENTS... It saves the trained weights to RESULT.
"""

import os
import random
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import accelerate
import datasets
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "scripts"))
from trainers import SIZES, make_tokenizer, text

result, example = sys.argv[1:3]
models = []


def load_dataset(*_: Any, **__: Any) -> Any:
    draws, splits = random.Random(0), {}
    # That one selects its rows by number.
    sizes = [500, 100, 100] if "autoregressive" in example else [96, 21, 21]
    for split, size in zip(["train", "validation", "test"], sizes, strict=True):
        if "autoregressive" in example or "deepspeed" in example:
            rows = [{"text": text(draws)} for _ in range(size)]
        else:
            rows = [
                {"sentence1": text(draws), "sentence2": text(draws), "label": index % 2, "idx": index}
                for index in range(size)
            ]
        splits[split] = datasets.Dataset.from_list(rows)
    return datasets.DatasetDict(splits)


def tiny(make: Any) -> Any:
    def load(*_: Any, **options: Any) -> Any:
        torch.manual_seed(0)
        models.append(make(options))
        return models[-1]

    return load


class Metric:
    def add_batch(self, predictions: Any, references: Any) -> None:
        assert len(predictions) == len(references)

    def compute(self, **_: Any) -> dict[str, float]:
        return {"accuracy": 0.5, "f1": 0.5}


def image_model(options: Any) -> Any:
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 2))
    model.get_classifier = lambda: model[-1]
    model.default_cfg = {"mean": [0.5] * 3, "std": [0.5] * 3}
    return model


datasets.load_dataset = load_dataset
transformers.AutoTokenizer.from_pretrained = lambda *_, **__: make_tokenizer()
transformers.AutoConfig.from_pretrained = lambda *_, **__: None
transformers.AutoModelForSequenceClassification.from_pretrained = tiny(
    lambda _: transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=43, **SIZES))
)
transformers.AutoModelForCausalLM.from_pretrained = tiny(
    lambda _: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=43, **SIZES))
)
sys.modules["evaluate"] = types.SimpleNamespace(load=lambda *_: Metric())
if "cv_example" in example:
    sys.modules["timm"] = types.SimpleNamespace(create_model=tiny(image_model))

sys.argv = sys.argv[2:]
runpy.run_path(example, run_name="__main__")
state = models[-1].state_dict()
if os.environ["RANK"] == "0":
    torch.save({"weights": state, "engine": accelerate.Accelerator.__module__}, result)
