"""Prints the table of speed targets, from hasten and its peers run in turn. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt, and run nothing else meanwhile. In each round the
rows share one run of hasten, so `--rows chat packed` compares the same runs with padded and with packed PyTorch.
"""

from collections.abc import Iterator
from functools import cache, partial

from compare import FIRST_LOSS_GAP
from harness.arguments import make_parser
from harness.figures import NO_TARGET, Figure, Target, memory_ratio, ratio, speedup, step_speedup, step_time_ratio
from harness.jobs import CHAT, CLASSIFY, TRANSLATE, WITHOUT_16_BITS, Job
from harness.processes import Failure, Json, run, script
from harness.runner import Part, Runner, run_parts
from harness.training import TrainingRun, relative_gap, train

HEADLINE_JOBS = [TRANSLATE, CHAT]
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 128


@cache
def our_run(runner: Runner, job: Job) -> TrainingRun:
    return train(runner.finetune(job))


@cache
def machine_limits(_runner: Runner) -> Json:
    """They are measured again in each round, because the machine's speed drifts."""
    limits: Json = run(script("harness/limits.py")).json()
    return limits


def padded(job: Job, runner: Runner) -> Iterator[Figure]:
    ours = our_run(runner, job)
    peer = train(runner.peer(job))
    for key in ["tokens", "trained_tokens"]:
        if ours.column(key) != peer.column(key):
            raise Failure(f"{job.name}: hasten's {key} are {ours.column(key)}, and the peer's {peer.column(key)}")

    is_headline = job in HEADLINE_JOBS
    speed_target = Target(least=3 if is_headline else 2)
    memory_target = Target(most=0.5) if is_headline else NO_TARGET
    rate_target = Target(least=0.65) if is_headline else NO_TARGET
    yield step_speedup(f"{job.name}: steps per second, over the peer's", ours, peer, speed_target)
    yield memory_ratio(f"{job.name}: peak memory, over the peer's", ours.peak_mb, peer.peak_mb, memory_target)

    useful_gflop = peer.mean("flops") / 1e9
    padded_gflop = peer.mean("padded_flops") / 1e9
    yield ratio(f"{job.name}: the peer's FLOPs, over the useful", padded_gflop, useful_gflop, "GFLOP a step", digits=0)
    rate = useful_gflop / ours.seconds_per_step
    for key, name in {"flops": "PyTorch's matmul rate", "best_flops": "the better of that and oneDNN's"}.items():
        limit = machine_limits(runner)[key] / 1e9
        yield ratio(f"{job.name}: useful FLOP/s, over {name}", rate, limit, "GFLOP/s", rate_target, digits=0)


def packed(runner: Runner) -> Iterator[Figure]:
    ours = our_run(runner, CHAT)
    peer = train(runner.peer(CHAT, program="packed_peer.py"))
    if not FIRST_LOSS_GAP.is_met(relative_gap(ours.losses[0], peer.losses[0])):
        raise Failure(f"the first loss is {ours.losses[0]}, and the hand-packed peer's is {peer.losses[0]}")
    yield step_speedup("chat: steps per second, over hand-packed PyTorch's", ours, peer, Target(least=1.35))
    yield memory_ratio("chat: peak memory, over hand-packed PyTorch's", ours.peak_mb, peer.peak_mb)


def bf16(runner: Runner) -> Iterator[Figure]:
    for job in HEADLINE_JOBS:
        in_fp32 = our_run(runner, job)
        in_bf16 = train(runner.finetune(job, "--precision=bf16"), WITHOUT_16_BITS)
        name = f"{job.name}, bf16 without its instructions"
        yield step_time_ratio(f"{name}: time, over fp32's", in_bf16, in_fp32, Target(most=1.15))
        yield memory_ratio(f"{name}: peak memory, over fp32's", in_bf16.peak_mb, in_fp32.peak_mb, Target(most=1))


def decoding(runner: Runner) -> Iterator[Figure]:
    flags = [f"--model={CHAT.model}", f"--prompt={PROMPT}", f"--max-new-tokens={NEW_TOKENS}", "--raw"]
    ours = run(runner.hasten("generate", *flags, "--temperature=0", "--device=cpu", "--json")).json()
    peers = run([*script("decoding_peer.py"), *flags, "--dtypes", "bf16", "fp32"]).json()
    if ours["token_ids"] != peers["fp32"]["token_ids"]:
        raise Failure(f"hasten chose {ours['token_ids']}, and transformers in fp32 {peers['fp32']['token_ids']}")

    speed = ours["tokens_per_second"]
    for dtype, peer in peers.items():
        name = f"decoding: tokens per second, over transformers' in {dtype}"
        yield ratio(name, speed, peer["tokens_per_second"], "tokens/s", Target(least=4), digits=1)
    rate = speed * peers["bf16"]["weight_bytes"] / 1e9
    limit = machine_limits(runner)["read_bytes"] / 1e9
    yield ratio("decoding: weights read, over the memory-read limit", rate, limit, "GB/s", Target(least=0.6), digits=1)


def one_step(runner: Runner) -> Iterator[Figure]:
    def warm_seconds(command: list[str]) -> float:
        # The first run warms the caches.
        train(command)
        return train(command).process.wall_seconds

    flags = ["--batch-size=1", "--max-steps=1"]
    ours = warm_seconds(runner.finetune(TRANSLATE, *flags))
    peer = warm_seconds(runner.peer(TRANSLATE, *flags, "--save"))
    yield speedup("one step from start to exit: the peer's time, over ours", ours, peer, "s", Target(least=6))


ROWS = {
    "translate": Part(partial(padded, TRANSLATE), [TRANSLATE], repeats=True),
    "chat": Part(partial(padded, CHAT), [CHAT], repeats=True),
    "packed": Part(packed, [CHAT], repeats=True),
    "classify": Part(partial(padded, CLASSIFY), [CLASSIFY], repeats=True),
    "bf16": Part(bf16, HEADLINE_JOBS, repeats=True),
    "decoding": Part(decoding, repeats=True),
    "one-step": Part(one_step, [TRANSLATE], repeats=True),
}


def main() -> None:
    parser = make_parser(__doc__, jobs=[TRANSLATE, CHAT, CLASSIFY], runs=3)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    options = parser.parse_args()
    run_parts(parser, options, [ROWS[name] for name in options.rows])


if __name__ == "__main__":
    main()
