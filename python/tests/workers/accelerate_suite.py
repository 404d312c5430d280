"""Runs accelerate's own CPU tests under `hasten.install()`, and writes each one's error, or null, to RESULTS.

Usage: accelerate_suite.py TESTS RESULTS, in an empty folder. TESTS is the `tests` of the installed release's source
package. Each test has a process of its own. Each check that the `main` of a script in `accelerate.test_utils` calls is
also one test, on two ranks.
"""

import ast
import importlib
import inspect
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hasten
import pytest
from _pytest.runner import runtestprotocol

# The others need a hub, a cloud or a card, or test the insides of accelerate's own command.
FILES = "accelerator big_modeling compile cpu data_loader dataclasses grad_sync hooks kwargs_handlers logging "
FILES += "memory_utils modeling_utils offload optimizer scheduler state_checkpointing tracking utils"
# These would contact a hub or a tracking service, or test only accelerate's harness.
LEFT_OUT = "gpt2 t0pp bnb int8 fsdpv2 WandB MLflow Comet ClearML SwanLab DVCLive wandb trackio comet mlflow clearml "
LEFT_OUT += "swanlab dvclive aim_deferred RegionalCompilationTester ExecuteSubprocessAsyncTester"
SCRIPTS = ["test_script", "test_ops", "test_sync", "test_distributed_data_loop"]
SECONDS_FOR_EACH = 120
TWO_RANKS = """
import pytest, hasten, __main__
CHECKS = dict(__main__.script_checks())
@pytest.mark.parametrize("name", CHECKS)
def test(name):
    hasten.debug_launcher(CHECKS[name])
"""


def script_checks() -> Iterator[tuple[str, Callable[[], None]]]:
    """Each function that a script's `main` calls, with each setting of its switches."""
    for script in SCRIPTS:
        module = importlib.import_module(f"accelerate.test_utils.scripts.{script}")
        calls = [it.func for it in ast.walk(ast.parse(inspect.getsource(module.main))) if isinstance(it, ast.Call)]
        for name in sorted({it.id for it in calls if isinstance(it, ast.Name)}):
            if not (name.startswith(("test_", "check_")) or name.endswith("_check")):
                continue
            parameters = inspect.signature(getattr(module, name)).parameters
            switches = [it for it in parameters if it.startswith(("split_", "dispatch_", "sync_", "use_"))]
            for values in itertools.product([False, True], repeat=len(switches)):
                label = f"{script}.{name}" + "".join(f"-{int(it)}" for it in values)
                yield label, make_check(module, name, dict(zip(switches, values, strict=True)))


def make_check(module: Any, name: str, switches: dict[str, bool]) -> Callable[[], None]:
    import datasets
    from torch.utils.data import DataLoader

    makers = {
        "state": hasten.PartialState,
        "accelerator": hasten.Accelerator,
        "datasets_Dataset": lambda: datasets.Dataset,
        "data_loader": lambda: DataLoader(module.DummyDataset(), 4, shuffle=True),
    }

    def check() -> None:
        if module.__name__.endswith("test_script"):
            hasten.Accelerator()
        function = getattr(module, name)
        function(**switches, **{it: makers[it]() for it in inspect.signature(function).parameters if it in makers})

    return check


class EachInItsOwnProcess:
    def __init__(self) -> None:
        self.errors: dict[str, str | None] = {}
        self.reports: list[Any] = []

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [it for it in items if not any(word in it.nodeid for word in LEFT_OUT.split())]

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Subtests are reported only in this way."""
        self.reports.append(report)

    def pytest_runtestloop(self, session: Any) -> bool:
        for item in session.items:
            with tempfile.TemporaryFile("w+") as file:
                child = os.fork()
                if child == 0:
                    self.run_and_exit(item, file)
                deadline = time.monotonic() + SECONDS_FOR_EACH
                while (
                    not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline
                ):
                    time.sleep(0.01)
                # The child leads a group of its own, which holds its ranks and its loaders' workers.
                os.killpg(child, signal.SIGKILL)
                os.waitpid(child, 0)
                file.seek(0)
                self.errors[item.nodeid] = json.loads(file.read() or '"crashed or timed out"')
        return True

    def run_and_exit(self, item: Any, file: Any) -> None:
        try:
            os.setpgid(0, 0)
            reports = runtestprotocol(item, log=False, nextitem=None) + self.reports
            failures = [str(it.longrepr)[-2000:] for it in reports if it.failed]
            skips = ["skipped" for it in reports if it.skipped]
            json.dump(next(iter(failures + skips), None), file)
            file.flush()
        finally:
            os._exit(0)


if __name__ == "__main__":
    hasten.install()
    # Imported once, and not in each test's process.
    for module in ("torch._dynamo", "transformers.optimization"):
        importlib.import_module(module)
    for name in FILES.split():
        shutil.copy(Path(sys.argv[1], f"test_{name}.py"), ".")
    Path("pytest.ini").write_text("[pytest]\n")
    Path("test_two_ranks.py").write_text(TWO_RANKS)
    runner = EachInItsOwnProcess()
    pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", "."], [runner])
    Path(sys.argv[2]).write_text(json.dumps(runner.errors, indent=1))
