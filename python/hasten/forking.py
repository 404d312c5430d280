"""Keeping a fork, as for a data loader's workers, from following a collective too closely.

Gloo's thread frees a collective's tensors just after the wait for it ends, and enters Python to do so. Before Python
3.12, a child that is forked at that moment inherits the lock on the list of threads, and never starts.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

_GLOO_THREAD = "(pt_gloo_runloop)"
_POLL_SECONDS = 0.0005
#: A thread that stays busy has another collective to work on, and frees nothing meanwhile.
_MOST_POLLS = 1000


def guard_forks() -> None:
    if sys.platform == "linux" and sys.version_info < (3, 12):
        os.register_at_fork(before=_wait_until_gloo_is_idle)


def _wait_until_gloo_is_idle() -> None:
    for _ in range(_MOST_POLLS):
        # A thread that waits for the interpreter's lock would look idle too, so it gets that first.
        time.sleep(_POLL_SECONDS)
        if not _is_gloo_busy():
            return


def _is_gloo_busy() -> bool:
    for status in Path("/proc/self/task").glob("*/stat"):
        # The thread may have ended.
        with contextlib.suppress(OSError):
            _, name, state, *_ = status.read_text(errors="replace").split()
            if name == _GLOO_THREAD and state != "S":
                return True
    return False
