"""Measures what each axis of the mesh saves, and holds a dry run's plan to that. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. `traffic` counts the bytes on loopback, so nothing
else may use that meanwhile.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import NO_TARGET, Figure, Target, memory_ratio, ratio
from harness.jobs import write_jsonl, write_random_model
from harness.processes import Json, loopback_bytes, run, run_ranks
from harness.runner import Part, Runner, run_parts

STAGE_MEMORY = Target(most=0.35)
CONTEXT_ACTIVATIONS = Target(most=0.6)
AS_PLANNED = Target(least=0.85, most=1.15)

# The shapes of SmolLM2-135M and Gemma 3 270M, whose tables are tied.
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
}
# With heads that every axis divides.
LLAMA = SMOLLM2 | {
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
MESHES = [
    "--shard=full",
    "--shard-group-size=2",
    "--pipeline-parallel=4",
    "--tensor-parallel=4",
    "--pipeline-parallel=2 --tensor-parallel=2",
    "--context-parallel=2 --shard=full",
]


@dataclass
class Job:
    runner: Runner
    folder: Path

    def command(self, flags: str, *, examples: int, tokens: int) -> list[str]:
        """A step of so many examples, each of about so many tokens."""
        data = self.folder / "data.jsonl"
        write_jsonl(data, [{"text": "word " * (tokens // 5)}] * examples)
        files = [f"--model={self.folder}/model", f"--data={data}", f"--output={self.folder}/out", "--overwrite"]
        sizes = [f"--batch-size={examples}", f"--max-length={2 * tokens}", "--max-steps=2"]
        return self.runner.hasten("finetune", *files, *sizes, "--device=cpu", *flags.split())


@contextmanager
def job_of(runner: Runner, config: Json) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as name:
        write_random_model(Path(name) / "model", config, "float32")
        yield Job(runner, Path(name))


@cache
def idle_mb(runner: Runner) -> float:
    return run_ranks(runner.hasten("setup", "--device=cpu"), 1)[0].peak_mb


def peaks_mb(runner: Runner, command: list[str], processes: int) -> list[float]:
    """Each rank's, net of an idle process."""
    return [rank.peak_mb - idle_mb(runner) for rank in run_ranks(command, processes)]


def plan_of(command: list[str], processes: int) -> list[Json]:
    ranks: list[Json] = run([*command, f"--num-processes={processes}", "--dry-run", "--json"]).json()["ranks"]
    return ranks


def furthest_from_plan(name: str, command: list[str], peaks: list[float]) -> Figure:
    planned = [rank["memory"] / 1e6 for rank in plan_of(command, len(peaks))]
    plan, peak = max(zip(planned, peaks, strict=True), key=lambda pair: abs(pair[0] / pair[1] - 1))
    return memory_ratio(
        f"{name}: planned memory over measured, on the rank that is furthest off", plan, peak, AS_PLANNED
    )


def stages(runner: Runner) -> Iterator[Figure]:
    with job_of(runner, SMOLLM2) as job:
        [whole] = peaks_mb(runner, job.command("", examples=16, tokens=20), 1)
        command = job.command("--pipeline-parallel=4", examples=16, tokens=20)
        peaks = peaks_mb(runner, command, 4)
        for stage, peak in enumerate(peaks):
            yield memory_ratio(f"stage {stage} of 4: peak memory, over one process's", peak, whole, STAGE_MEMORY)
        yield furthest_from_plan("four stages", command, peaks)


def context(runner: Runner) -> Iterator[Figure]:
    with job_of(runner, SMOLLM2) as job:
        activations = {}
        for processes in [1, 2]:
            flags = f"--lora-rank=8 --context-parallel={processes}"
            short = peaks_mb(runner, job.command(flags, examples=1, tokens=10), processes)
            command = job.command(flags, examples=1, tokens=4000)
            long = peaks_mb(runner, command, processes)
            activations[processes] = max(peak - rest for peak, rest in zip(long, short, strict=True))
        name = "context of 2: a long example's activations, over one process's"
        yield memory_ratio(name, activations[2], activations[1], CONTEXT_ACTIVATIONS)
        yield furthest_from_plan("context of 2", command, long)


def tables(runner: Runner) -> Iterator[Figure]:
    with job_of(runner, GEMMA3) as job:
        [whole] = peaks_mb(runner, job.command("", examples=4, tokens=20), 1)
        for flags in ["--shard=full", "--tensor-parallel=4"]:
            command = job.command(flags, examples=4, tokens=20)
            peaks = peaks_mb(runner, command, 4)
            yield memory_ratio(f"Gemma, {flags}: peak memory, over one process's", max(peaks), whole, NO_TARGET)
            yield furthest_from_plan(f"Gemma, {flags}", command, peaks)


def plan(runner: Runner) -> Iterator[Figure]:
    with job_of(runner, LLAMA) as job:
        for flags in MESHES:
            command = job.command(f"{flags} --micro-batch-size=1", examples=8, tokens=200)
            yield furthest_from_plan(flags, command, peaks_mb(runner, command, 4))


def traffic(runner: Runner) -> Iterator[Figure]:
    def bytes_sent(command: list[str]) -> int:
        before = loopback_bytes()
        run_ranks(command, 4)
        return loopback_bytes() - before

    with job_of(runner, LLAMA | {"num_hidden_layers": 4, "vocab_size": 8192}) as job:
        for flags in [*MESHES, "--context-parallel=4", "--gradient-compression=powersgd"]:
            command = job.command(flags, examples=4, tokens=200)
            planned = sum(rank["traffic"] for rank in plan_of(command, 4))
            # The difference leaves out what loading and saving send. PowerSGD's step is smaller than the noise in that.
            steps = 20 if "powersgd" in flags else 1
            longer = bytes_sent([*command, f"max_steps={1 + steps}"])
            step = (longer - bytes_sent([*command, "max_steps=1"])) / steps
            yield ratio(
                f"{flags}: planned traffic over measured", planned / 1e6, step / 1e6, "MB", AS_PLANNED, digits=1
            )


PARTS = {part.__name__: Part(part) for part in [stages, context, tables, plan, traffic]}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("what", choices=list(PARTS), nargs="+")
    options = parser.parse_args()
    run_parts(parser, options, [PARTS[name] for name in options.what])


if __name__ == "__main__":
    main()
