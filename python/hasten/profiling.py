"""PyTorch's profiler, with a trace for each process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch import profiler

from ._engine import join
from .options import ProfileKwargs


@contextlib.contextmanager
def profiling(options: ProfileKwargs) -> Iterator[profiler.profile]:
    with profiler.profile(
        activities=None if options.activities is None else [_activity(name) for name in options.activities],
        schedule=profiler.schedule(**options.schedule_option) if options.schedule_option else None,
        on_trace_ready=options.on_trace_ready,
        record_shapes=options.record_shapes,
        profile_memory=options.profile_memory,
        with_stack=options.with_stack,
        with_flops=options.with_flops,
        with_modules=options.with_modules,
    ) as profile:
        yield profile
    if options.output_trace_dir is not None:
        folder = Path(options.output_trace_dir)
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / f"profile_{join().rank}.json"))
        join().barrier("profile")


def _activity(name: str) -> profiler.ProfilerActivity:
    known = profiler.ProfilerActivity.__members__
    if name.upper() not in known:
        raise ValueError(f"there is no profiler activity `{name}`, only {', '.join(known).lower()}")
    return known[name.upper()]
