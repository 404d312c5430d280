"""Measures training on several processes. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. `traffic` counts the bytes on loopback, so nothing
else may use that meanwhile.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import NO_TARGET, Figure, Target, memory_ratio, step_speedup
from harness.jobs import TRANSLATE, write_jsonl, write_random_model
from harness.processes import BENCHMARKS, TORCHRUN, loopback_bytes, run_ranks
from harness.runner import Part, Runner, run_parts
from harness.training import train

WORLD_SIZE = 4
SHARD_LEVELS = ["none", "optimizer", "gradients", "full"]
FULLY_SHARDED_MEMORY = Target(most=0.35)
DEEP_LLAMA = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_hidden_layers": 48,
    "vocab_size": 128,
}


@contextmanager
def deep_llama(runner: Runner) -> Iterator[tuple[list[str], int]]:
    """The command that trains the model on one example for each rank, and the number of its parameters."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = write_random_model(folder / "model", DEEP_LLAMA, "float32")
        write_jsonl(folder / "data.jsonl", [{"text": "A tiny batch."}] * WORLD_SIZE)
        files = [f"--model={folder}/model", f"--data={folder}/data.jsonl", f"--output={folder}/out", "--overwrite"]
        yield runner.hasten("finetune", *files, "--device=cpu", f"--batch-size={WORLD_SIZE}"), parameters


def largest_rank_mb(command: list[str], world_size: int) -> float:
    return max(rank.peak_mb for rank in run_ranks(command, world_size))


def memory(runner: Runner) -> Iterator[Figure]:
    idle_mb = largest_rank_mb(runner.hasten("setup", "--device=cpu"), 1)
    yield Figure("a process with only libtorch", idle_mb, template="{:.0f} MB")
    with deep_llama(runner) as (command, parameters):
        yield Figure("parameters", parameters / 1e6, template="{:.0f}M")

        def above_idle_mb(*flags: str) -> float:
            return largest_rank_mb([*command, "--max-steps=3", *flags], WORLD_SIZE) - idle_mb

        peaks = {}
        for level in SHARD_LEVELS:
            peaks[level] = above_idle_mb(f"--shard={level}", "--save-every=2")
            target = FULLY_SHARDED_MEMORY if level == "full" else NO_TARGET
            yield memory_ratio(f"--shard={level}: peak memory, over a replica's", peaks[level], peaks["none"], target)
        name = "--shard=full, resumed: peak memory, over a replica's"
        yield memory_ratio(name, above_idle_mb("--shard=full", "--resume"), peaks["none"], FULLY_SHARDED_MEMORY)


def bytes_sent(command: list[str]) -> int:
    before = loopback_bytes()
    run_ranks(command, WORLD_SIZE)
    return loopback_bytes() - before


def traffic(runner: Runner) -> Iterator[Figure]:
    cases = [[f"--shard={level}"] for level in SHARD_LEVELS]
    cases += [["--gradient-compression=bf16"], ["--shard=full", "--precision=bf16"]]
    with deep_llama(runner) as (command, parameters):
        for flags in cases:
            # The difference leaves out what loading and saving send.
            one_step = bytes_sent([*command, *flags, "--max-steps=1"])
            two_steps = bytes_sent([*command, *flags, "--max-steps=2"])
            per_rank = (two_steps - one_step) / WORLD_SIZE
            name = f"{' '.join(flags)}: bytes that a rank sends a step, for each parameter"
            yield Figure(name, per_rank / parameters, detail=f"{per_rank / 1e6:.0f} MB")


def speed(runner: Runner) -> Iterator[Figure]:
    ours = train(runner.finetune(TRANSLATE, "--num-processes=2"))
    torchrun = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    peer = train([*torchrun, str(BENCHMARKS / "peer.py"), *runner.job_flags(TRANSLATE)])
    yield step_speedup("two ranks: steps per second, over the peer's", ours, peer, Target(least=2))


PARTS = {"speed": Part(speed, [TRANSLATE], repeats=True), "memory": Part(memory), "traffic": Part(traffic)}


def main() -> None:
    parser = make_parser(__doc__, jobs=[TRANSLATE], runs=3)
    parser.add_argument("what", choices=list(PARTS), nargs="+")
    options = parser.parse_args()
    run_parts(parser, options, [PARTS[name] for name in options.what])


if __name__ == "__main__":
    main()
