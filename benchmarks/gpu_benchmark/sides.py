"""The commands of the two sides."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from harness.jobs import LEARNING_RATE, PEER_SCHEDULE
from harness.processes import ONE_THREAD, Json, Process, Variables, environment_with, free_port
from harness.supervisor import PeerServer, Supervisor
from harness.training import TrainingRun, read_metrics

from .jobs import DECODERS, Job, Workspace, to_text

# The lines of hasten's stderr that say how it computed.
RECORDED_LINES = ("Attention: ", "Notice: ", "Warning: ", "Optimizer: ", "Out of memory")


def make_supervisor(log: Path, simulate: bool) -> Supervisor:
    environment = environment_with({"HF_HUB_OFFLINE": "1"})
    # Only the parts that need these variables may set them.
    environment.pop("HASTEN_FAST_KERNELS", None)
    environment.pop("HASTEN_PROFILE", None)
    if simulate:
        # Tiny operators gain nothing from threads, which stall each other on a busy machine.
        environment |= ONE_THREAD
    return Supervisor(log, environment)


def make_peer(workspace: Workspace, supervisor: Supervisor) -> PeerServer:
    """Its calls go to the methods of `peer.Peer`."""
    command = [sys.executable, "-m", "gpu_benchmark.peer", str(workspace.folder)]
    if workspace.simulate:
        command.append("--simulate")
    return PeerServer(command, supervisor)


def run_on_one_card(supervisor: Supervisor, command: list[str], ranks: int, variables: Variables) -> list[Process]:
    """NCCL lets ranks have the same card only on different machines, so each poses as one, on loopback."""
    job = variables | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with ExitStack() as running:
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"}
            processes.append(running.enter_context(supervisor.running(command, job | own)))
    return processes


class Hasten:
    def __init__(self, binary: Path, workspace: Workspace, supervisor: Supervisor) -> None:
        self.binary = binary
        self.workspace = workspace
        self.supervisor = supervisor

    def setting_up(self) -> AbstractContextManager[Process]:
        return self.supervisor.running([str(self.binary), "setup"])

    def run(
        self, arguments: list[str], variables: Variables | None = None, is_done: Callable[[], bool] | None = None
    ) -> Process:
        return self.supervisor.run(self.command(arguments), variables, is_done)

    def command(self, arguments: list[str]) -> list[str]:
        return [str(self.binary), *arguments, "--device=cuda", f"--simulate={str(self.workspace.simulate).lower()}"]

    def run_ranks(self, arguments: list[str], ranks: int) -> list[Process]:
        return run_on_one_card(self.supervisor, self.command(arguments), ranks, ONE_THREAD)

    def run_on_cpu(self, arguments: list[str], variables: Variables | None = None) -> Process:
        return self.supervisor.run([str(self.binary), *arguments, "--device=cpu"], variables)

    def train(self, job: Job, steps: int, *, dropout: bool, variables: Variables | None = None) -> Json:
        output = Path(tempfile.mkdtemp(dir=self.workspace.folder))
        arguments = [
            "finetune",
            f"--model={self.workspace.adapter if job.lora else self.workspace.model(job.model)}",
            f"--data={self.workspace.data(job.model)}",
            f"--output={output}",
            "--source=source",
            f"--batch-size={self.workspace.batch(job.model)[0]}",
            f"--max-steps={steps}",
            f"--precision={job.precision}",
            f"--lr={LEARNING_RATE}",
            *PEER_SCHEDULE,
            "--weight-decay=0",
            "--max-grad-norm=1",
        ]
        if job.model not in DECODERS:
            arguments.append("--target=target")
        if job.quantize:
            arguments.append(f"--quantize={job.quantize}")
        if not dropout:
            arguments.append("--dropout=0")

        # Saving a whole Llama would take longer than training it.
        skips_save = job.model in DECODERS and not job.lora
        try:
            process = self.run(arguments, variables, lambda: skips_save and len(read_metrics(output)) == steps)
            process.check()
            run = TrainingRun(process, read_metrics(output))
        finally:
            shutil.rmtree(output, ignore_errors=True)
        return {
            "losses": run.losses,
            "grad_norms": run.column("grad_norm"),
            "trained_tokens": run.column("trained_tokens"),
            "step_seconds": run.column("seconds"),
            "seconds": run.seconds_per_step,
            "peak_memory": run.steps[-1]["peak_memory"],
            "micro_batches": max(run.column("micro_batches")),
            "notes": process.stderr_lines(*RECORDED_LINES),
        }

    def decode(self) -> Json:
        arguments = [
            "generate",
            f"--model={self.workspace.model('llama')}",
            f"--prompt={to_text(self.workspace.prompt())}",
            f"--max-new-tokens={self.workspace.new_tokens}",
            f"--min-new-tokens={self.workspace.new_tokens}",
            "--temperature=0",
            "--precision=bf16",
            "--raw",
            "--json",
        ]
        process = self.run(arguments)
        process.check()
        answer = process.json()
        return {
            "token_ids": answer["token_ids"],
            "seconds": 1 / answer["tokens_per_second"],
            "notes": process.stderr_lines(*RECORDED_LINES),
        }
