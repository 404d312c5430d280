"""The parts that run the Python package on the card. With `--simulate` they run on the CPU."""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from harness.figures import markdown_table
from harness.processes import BENCHMARKS, PROJECT, Failure, Json, Process, Variables, last_lines
from harness.supervisor import Supervisor
from harness.training import relative_gap

from .jobs import Workspace
from .parts import FIRST_LOSS_TOLERANCE, FIRST_NORM_TOLERANCE, LATER_LOSS_TOLERANCE, Part
from .report import Result
from .sides import run_on_one_card

CHECKS = PROJECT / "python/tests/workers/sharding.py"
FULL_SHARDING = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
OFFLOAD = {"FSDP_OFFLOAD_PARAMS": "true"}
# A sharded step takes seconds, since all the weights and gradients cross loopback.
SHARDED_STEPS = 4


class PythonPackage:
    def __init__(self, python: str, workspace: Workspace, supervisor: Supervisor) -> None:
        self.python = python
        self.workspace = workspace
        self.supervisor = supervisor

    def parts(self) -> list[Part]:
        parts = [
            Part("python-trainer", self.trainer, 150),
            Part("python-trainer-sharded", self.sharded_trainer, 200),
            Part("python-sharding-checks", partial(self.checks, variables=FULL_SHARDING), 120),
        ]
        # On the CPU there is nothing to offload from.
        if not self.workspace.simulate:
            parts.append(Part("python-offload-checks", partial(self.checks, variables=FULL_SHARDING | OFFLOAD), 120))
        return parts

    def trainer(self, result: Result) -> None:
        """One unchanged script, in one process, under each library."""
        steps = 4 if self.workspace.simulate else 20
        runs = {engine: self.train(engine, steps)[0] for engine in ("hasten", "accelerate")}
        self.compare(result, runs)
        if not self.workspace.simulate:
            speed = median(runs["accelerate"]["step_seconds"]) / median(runs["hasten"]["step_seconds"])
            result.lines += [f"hasten's speed, over accelerate's: **{speed:.2f}**", ""]

    def sharded_trainer(self, result: Result) -> None:
        """The same global batches, on two fully sharded ranks and in one process of accelerate's."""
        ranks = self.train("hasten", SHARDED_STEPS, FULL_SHARDING)
        runs = {f"hasten, rank {rank} of 2": run for rank, run in enumerate(ranks)}
        self.compare(result, runs | {"accelerate": self.train("accelerate", SHARDED_STEPS)[0]})

    def checks(self, result: Result, *, variables: Variables) -> None:
        """The package's own tests of sharding, which compare it with DDP on the CPU."""
        # A check leaves a state beside its folder, for the jobs after it.
        folder = Path(tempfile.mkdtemp(dir=self.workspace.folder), "checks")
        folder.mkdir()
        output = self.run_two_ranks([self.python, str(CHECKS), str(folder), "full"], variables)[0].stdout
        passed = [line for line in output.splitlines() if line.startswith("passed check_")]
        result.lines += [*(f"- {line}" for line in passed), ""]
        if len(passed) != CHECKS.read_text().count("\ndef check_"):
            raise Failure("not every check ran")

    def train(self, engine: str, steps: int, sharding: Variables | None = None) -> list[Json]:
        """Each rank's figures."""
        folder = Path(tempfile.mkdtemp(dir=self.workspace.folder))
        # This is what `hasten launch --engine hasten` starts.
        python = [self.python, "-m", "hasten.compat"] if engine == "hasten" else [self.python]
        command = [*python, str(BENCHMARKS / "trainer_job.py"), str(folder), f"--steps={steps}", "--bf16"]
        if self.workspace.simulate:
            command += ["--cpu", "--shape=tiny", "--batch-size=4", "--length=16"]
        else:
            command += ["--shape=smollm2-360m", "--batch-size=8", "--length=512"]
        if sharding:
            self.run_two_ranks(command, sharding)
        else:
            self.supervisor.run(command, self.device_variables()).check()

        ranks = [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]
        device = self.device_variables()["HASTEN_DEVICE"]
        if ranks[0]["accelerator"] != engine or not ranks[0]["device"].startswith(device):
            raise Failure(f"Trainer ran under {ranks[0]['accelerator']} on {ranks[0]['device']}")
        return ranks

    def device_variables(self) -> Variables:
        return {"HASTEN_DEVICE": "cpu" if self.workspace.simulate else "cuda"}

    def run_two_ranks(self, command: list[str], variables: Variables) -> list[Process]:
        job = self.device_variables() | variables | {"HASTEN_TIMEOUT": "90"}
        ranks = run_on_one_card(self.supervisor, command, 2, job)
        if any(rank.status != 0 for rank in ranks):
            # Either may be the one that knows the cause.
            endings = [
                f"Rank {rank} ended with {it.status}:\n{last_lines(it.stderr, 30)}" for rank, it in enumerate(ranks)
            ]
            raise Failure("\n".join(endings))
        return ranks

    def compare(self, result: Result, runs: dict[str, Json]) -> None:
        """Holds the first run to the last."""
        result.data["runs"] = runs
        rows = []
        for name, run in runs.items():
            memory = "" if run["device_mb"] is None else f"{run['device_mb']:.0f} MB"
            step = f"{1000 * median(run['step_seconds']):.1f} ms"
            losses = f"{run['losses'][0]:.4f} to {run['losses'][-1]:.4f}"
            rows.append([name, losses, f"{run['grad_norms'][0]:.4f}", step, memory])
        result.lines += markdown_table(["", "Losses", "First gradient's norm", "Step", "Peak memory"], rows)

        ours, *_, peer = runs.values()
        gaps = [relative_gap(our, their) for our, their in zip(ours["losses"], peer["losses"], strict=True)]
        norm_gap = relative_gap(ours["grad_norms"][0], peer["grad_norms"][0])
        result.lines += [f"The losses are at most {max(gaps):.1e} apart, and the first norms {norm_gap:.1e}.", ""]
        losses_agree = gaps[0] <= FIRST_LOSS_TOLERANCE and all(gap <= LATER_LOSS_TOLERANCE for gap in gaps)
        if not (losses_agree and norm_gap <= FIRST_NORM_TOLERANCE):
            raise Failure("hasten's losses or first norm are too far from accelerate's")
