"""Putting hasten in the place of accelerate's stateful core, for scripts and libraries that import accelerate.

Nothing here imports torch until accelerate does.
"""

import functools
import importlib
import importlib.metadata
from types import ModuleType

from .imports import when_imported

#: The releases of accelerate whose insides `core.py` is known to fit.
SERVED_RELEASES = ("1.15", "1.16")
#: The modules of other libraries that need a change, each with its function in `trainers.py`.
_ADAPTERS = {
    "transformers.integrations.deepspeed": "adapt_deepspeed_integration",
    "transformers.training_args": "adapt_arguments",
    "transformers.trainer": "adapt_trainer",
    "transformers.trainer_callback": "adapt_callbacks",
    "trl.models.utils": "adapt_trl",
}
_is_installed = False
_watches_libraries = False


def install() -> None:
    """Makes `accelerate.Accelerator`, its states and its collectives hasten's, in this process.

    Call it before the first `Accelerator`, `PartialState` or `TrainingArguments` is made. A second call does nothing.
    """
    try:
        accelerate = importlib.import_module("accelerate")
    except ImportError as error:
        try:
            _check_release(importlib.metadata.version("accelerate"))
        except importlib.metadata.PackageNotFoundError:
            raise ImportError(
                "hasten.install() needs accelerate, whose helpers stay in use. Install it, or import from hasten."
            ) from error
        raise
    _take_over(accelerate)
    _watch_libraries()


def is_installed() -> bool:
    return _is_installed


def install_on_import() -> None:
    """As `install`, once the program imports accelerate. Until then it may still set variables that torch reads."""
    when_imported("accelerate", _take_over)
    # Not later, because one of those may be what imports accelerate, and is then only half there.
    _watch_libraries()


def _watch_libraries() -> None:
    global _watches_libraries
    if not _watches_libraries:
        _watches_libraries = True
        for name, adapter in _ADAPTERS.items():
            when_imported(name, functools.partial(_adapt, adapter))


def _adapt(adapter: str, module: ModuleType) -> None:
    install()
    from . import trainers

    getattr(trainers, adapter)(module)


def _take_over(accelerate: ModuleType) -> None:
    global _is_installed
    _check_release(accelerate.__version__)
    if _is_installed:
        return
    from . import core

    core.take_over()
    _is_installed = True


def _check_release(release: str) -> None:
    if ".".join(release.split(".")[:2]) not in SERVED_RELEASES:
        raise ImportError(
            f"hasten's engine cannot serve accelerate {release}, only {' and '.join(SERVED_RELEASES)}. Run "
            f"`pip install 'accelerate=={SERVED_RELEASES[-1]}.*'`, or launch without `--engine hasten`."
        )
