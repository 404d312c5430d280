"""Putting hasten in the place of accelerate's stateful core, for scripts and libraries that import accelerate.

Nothing here imports torch until accelerate does.
"""

import importlib
import importlib.metadata
from types import ModuleType

from .imports import when_imported

#: The releases of accelerate whose insides `core.py` is known to fit.
SERVED_RELEASES = ("1.15", "1.16")
_is_installed = False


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


def is_installed() -> bool:
    return _is_installed


def install_on_import() -> None:
    """As `install`, once the program imports accelerate. Until then it may still set variables that torch reads."""
    when_imported("accelerate", _take_over)


def _take_over(accelerate: ModuleType) -> None:
    global _is_installed
    _check_release(accelerate.__version__)
    if _is_installed:
        return
    from . import core, trainers

    core.take_over()
    trainers.adapt()
    _is_installed = True


def _check_release(release: str) -> None:
    if ".".join(release.split(".")[:2]) not in SERVED_RELEASES:
        raise ImportError(
            f"hasten's engine cannot serve accelerate {release}, only {' and '.join(SERVED_RELEASES)}. Run "
            f"`pip install 'accelerate=={SERVED_RELEASES[-1]}.*'`, or launch without `--engine hasten`."
        )
