"""A logger that speaks on the main process only, unless it is told otherwise."""

import logging
import os
from typing import Any

from ._engine import join


class _OnMainProcess(logging.LoggerAdapter):  # type: ignore[type-arg]
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """`main_process_only=False` lets every process speak, and `in_order=True` makes them take turns."""
        is_for_main, takes_turns = kwargs.pop("main_process_only", True), kwargs.pop("in_order", False)
        kwargs.setdefault("stacklevel", 2)
        process = join()
        for speaker in range(process.size) if takes_turns else [0 if is_for_main else process.rank]:
            if speaker == process.rank:
                self.logger.log(level, msg, *args, **kwargs)
            if takes_turns:
                process.barrier("logging in order")


def get_logger(name: str, log_level: str | None = None) -> _OnMainProcess:
    logger = logging.getLogger(name)
    if level := log_level or os.environ.get("ACCELERATE_LOG_LEVEL"):
        logger.setLevel(level.upper())
        logger.root.setLevel(level.upper())
    return _OnMainProcess(logger, {})
