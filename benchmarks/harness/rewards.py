"""The reward of the timed GRPO job, which both hasten and TRL call."""

from typing import Any


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of tokens that are not repeats."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
