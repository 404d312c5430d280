"""Rewards written for TRL, which both TRL and hasten call."""

import json
import os
from pathlib import Path
from typing import Any


def vowels(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It also writes the rollouts down, if it is told where."""
    if path := os.environ.get("ROLLOUTS"):
        with Path(path).open("a") as rollouts:
            print(json.dumps(completion_ids), file=rollouts)
    return [float(sum(letter in "aeiou" for letter in completion) > 1) for completion in completions]


def sometimes(completions: list[str], answer: list[str], **_: Any) -> list[float | None]:
    return [len(text) / 10 if int(number) % 2 else None for text, number in zip(completions, answer, strict=True)]
