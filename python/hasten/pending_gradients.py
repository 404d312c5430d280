"""The gradients in a state that is saved between a backward pass and its update. Each process keeps its own."""

import warnings
from typing import Any

from ._engine import join
from .model import PreparedModel


def pending_gradients(models: list[PreparedModel], is_within_update: bool) -> dict[str, Any] | None:
    """`is_within_update` is what `accumulate` knows. A loop may also accumulate by itself, or leave gradients over."""
    by_model = [model.pending_gradients() for model in models]
    if not any(by_model):
        return None
    return {"by_model": by_model, "sharding": join().sharding, "is_within_update": is_within_update}


def load_pending_gradients(models: list[PreparedModel], saved: dict[str, Any] | None, is_each_own: bool) -> None:
    """`is_each_own` says that every process has a part of the state that it saved itself."""
    if saved is None:
        return
    if is_each_own and saved["sharding"] == join().sharding and len(saved["by_model"]) == len(models):
        for model, gradients in zip(models, saved["by_model"], strict=True):
            if gradients:
                model.load_pending_gradients(gradients)
        return
    rule = "load only on the same processes and with the same sharding, and only if each of them called save_state"
    if saved["is_within_update"]:
        raise ValueError(
            f"the state was saved within an update, and its gradients {rule}. Resume it so, and save again when "
            "accelerator.sync_gradients is true."
        )
    warnings.warn(f"the state has gradients that no step had used. They are left out, since they {rule}.", stacklevel=4)
