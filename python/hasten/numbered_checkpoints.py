"""The folders `checkpoints/checkpoint_N` of `automatic_checkpoint_naming`."""

import re
import shutil
import warnings
from pathlib import Path

from ._engine import join
from .accelerate_states import AcceleratesState, open_state
from .checkpointing import STATE_FOLDER, OpenedState
from .operations import from_one
from .options import ProjectConfiguration


def next_folder(project: ProjectConfiguration) -> Path:
    folder = _folder(project, project.iteration)
    if join().rank == 0 and any(folder.glob(f"{STATE_FOLDER}/step-*")):
        raise ValueError(f"{folder} already has a checkpoint. Resume with load_state, or set another iteration.")
    return folder


def remove_old(project: ProjectConfiguration) -> None:
    """Call it once the new one is whole."""
    if project.total_limit is not None and join().rank == 0:
        earlier = [number for number in _numbers(project) if number <= project.iteration]
        for number in earlier[: -max(project.total_limit, 1)]:
            shutil.rmtree(_folder(project, number))


def open_newest(project: ProjectConfiguration) -> OpenedState | AcceleratesState:
    """The newest that is whole."""
    numbers = from_one("listing the checkpoints", _numbers(project))
    for number in reversed(numbers):
        try:
            return open_state(_folder(project, number))
        except ValueError as fault:
            if number == numbers[0]:
                raise
            warnings.warn(f"{fault} The checkpoint before it is taken.", stacklevel=3)
    raise FileNotFoundError(f"there is no checkpoint in {_folder(project, 0).parent}")


def follow_all(project: ProjectConfiguration) -> None:
    """After a resume, the next save follows every one that is there."""
    if project.automatic_checkpoint_naming:
        numbers = from_one("listing the checkpoints", _numbers(project))
        project.iteration = max([project.iteration, *(number + 1 for number in numbers)])


def _folder(project: ProjectConfiguration, number: int) -> Path:
    if project.project_dir is None:
        raise ValueError("automatic_checkpoint_naming needs a project_dir")
    return Path(project.project_dir, "checkpoints", f"checkpoint_{number}")


def _numbers(project: ProjectConfiguration) -> list[int]:
    names = (path.name for path in _folder(project, 0).parent.glob("checkpoint_*"))
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"checkpoint_(0|[1-9]\d*)", name)))
