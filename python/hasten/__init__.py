"""Launch, train and run PyTorch models on a Rust engine, with accelerate's names. docs/python.md is the manual."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ._native import VERSION
from .compat import install as install
from .jobs import finetune as finetune
from .jobs import generate as generate

if TYPE_CHECKING:
    from ._exports import *  # noqa: F403

__version__ = VERSION


def __getattr__(name: str) -> Any:
    """The rest imports torch, which takes seconds and which the command does not need."""
    if name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
        return importlib.import_module(f".{name}", __name__)
    if not name.startswith("_") or name == "__all__":
        exports = importlib.import_module("._exports", __name__)
        if name == "__all__":
            return [*exports.__all__, "finetune", "generate", "install"]
        if name in exports.__all__:
            return getattr(exports, name)
    raise AttributeError(f"module 'hasten' has no attribute '{name}'")
