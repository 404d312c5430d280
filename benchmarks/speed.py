"""Prints the table of speed targets, from hasten and its peers run in turn. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt, and run nothing else meanwhile. In each round the
rows share one run of hasten, so `--rows chat packed` compares the same runs with padded and with packed PyTorch.

On a processor with bf16 instructions, the rows for the matmul rate, for TRL and for samples are also in that type.
"""

import itertools
from collections.abc import Iterator
from functools import cache, partial

from compare import FIRST_LOSS_GAP
from harness.arguments import data_file, make_parser
from harness.figures import NO_TARGET, Figure, Target, memory_ratio, ratio, speedup, step_speedup, step_time_ratio
from harness.jobs import CHAT, CLASSIFY, FULL_CHAT, TRANSLATE, WITHOUT_16_BITS, Job
from harness.processes import Failure, Json, run, script
from harness.runner import Part, Runner, run_parts
from harness.training import TrainingRun, relative_gap, train

HEADLINE_JOBS = [TRANSLATE, CHAT]
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 128
DECODING_FLAGS = [f"--model={CHAT.model}", f"--prompt={PROMPT}", f"--max-new-tokens={NEW_TOKENS}", "--raw"]
SAMPLES = 16
# The least share of the machine's matmul rate in each type: for the headline jobs, and for any other.
RATE_TARGETS = {"fp32": (0.75, 0.65), "bf16": (0.55, 0.45)}
# What rounding to bf16 can do to a loss. Another batch, or other masks, would do more.
SAME_BATCH_GAP = Target(most=0.01)
TRL_LAYOUTS = ["padded", "accumulated", "padding-free"]


@cache
def our_run(runner: Runner, job: Job, precision: str) -> TrainingRun:
    return train(runner.finetune(job, f"--precision={precision}"))


@cache
def machine_limits(_runner: Runner) -> Json:
    """They are measured again in each round, because the machine's speed drifts."""
    limits: Json = run(script("harness/limits.py")).json()
    return limits


def native_precisions(runner: Runner) -> list[str]:
    """The types that this processor has matmul instructions for, the fastest last."""
    return list(machine_limits(runner)["flops"])


def padded(name: str, job: Job, runner: Runner) -> Iterator[Figure]:
    # The limits come next to our run, and before the peer's longer one.
    precisions = native_precisions(runner)
    runs = {precision: our_run(runner, job, precision) for precision in precisions}
    ours = runs["fp32"]
    peer = train(runner.peer(job))
    for key in ["tokens", "trained_tokens"]:
        if ours.column(key) != peer.column(key):
            raise Failure(f"{name}: hasten's {key} are {ours.column(key)}, and the peer's {peer.column(key)}")

    is_headline = job in HEADLINE_JOBS
    speed_target = Target(least=3 if is_headline else 2)
    memory_target = Target(most=0.5) if is_headline else NO_TARGET
    yield step_speedup(f"{name}: steps per second, over the peer's", ours, peer, speed_target)
    yield memory_ratio(f"{name}: peak memory, over the peer's", ours.peak_mb, peer.peak_mb, memory_target)

    useful_gflop = peer.mean("flops") / 1e9
    padded_gflop = peer.mean("padded_flops") / 1e9
    yield ratio(f"{name}: the peer's FLOPs, over the useful", padded_gflop, useful_gflop, "GFLOP a step", digits=0)
    for precision, our in runs.items():
        rate = useful_gflop / our.seconds_per_step
        limit = machine_limits(runner)["flops"][precision] / 1e9
        target = Target(least=RATE_TARGETS[precision][0 if is_headline else 1])
        yield ratio(f"{name}: useful FLOP/s, over the best {precision} rate", rate, limit, "GFLOP/s", target, digits=0)


def trl(runner: Runner) -> Iterator[Figure]:
    precision = native_precisions(runner)[-1]
    ours = our_run(runner, CHAT, precision)
    # Without their instructions, PyTorch's bf16 matmuls are many times slower than fp32's.
    peer_precisions = ["fp32", "bf16", "bf16-weights"] if precision == "bf16" else ["fp32"]
    peers = {}
    for layout, peer_precision in itertools.product(TRL_LAYOUTS, peer_precisions):
        flags = [f"--layout={layout}", f"--precision={peer_precision}"]
        peer = train(runner.peer(CHAT, *flags, program="trl_peer.py"))
        if not SAME_BATCH_GAP.is_met(relative_gap(ours.losses[0], peer.losses[0])):
            raise Failure(f"the first loss is {ours.losses[0]}, and TRL's with {flags} is {peer.losses[0]}")
        peers[f"{layout}, {peer_precision}"] = peer

    settings, fastest = min(peers.items(), key=lambda item: item[1].seconds_per_step)
    target = Target(least=5) if precision == "bf16" else NO_TARGET
    speed = step_speedup(f"chat in {precision}: steps per second, over TRL's at its fastest", ours, fastest, target)
    speed.detail += f"; TRL {settings}"
    yield speed
    yield memory_ratio(f"chat in {precision}: peak memory, over that run of TRL's", ours.peak_mb, fastest.peak_mb)


def packed(runner: Runner) -> Iterator[Figure]:
    ours = our_run(runner, CHAT, "fp32")
    peer = train(runner.peer(CHAT, program="packed_peer.py"))
    if not FIRST_LOSS_GAP.is_met(relative_gap(ours.losses[0], peer.losses[0])):
        raise Failure(f"the first loss is {ours.losses[0]}, and the hand-packed peer's is {peer.losses[0]}")
    yield step_speedup("chat: steps per second, over hand-packed PyTorch's", ours, peer, Target(least=1.35))
    yield memory_ratio("chat: peak memory, over hand-packed PyTorch's", ours.peak_mb, peer.peak_mb)


def bf16(runner: Runner) -> Iterator[Figure]:
    for job in HEADLINE_JOBS:
        in_fp32 = our_run(runner, job, "fp32")
        in_bf16 = train(runner.finetune(job, "--precision=bf16"), WITHOUT_16_BITS)
        name = f"{job.name}, bf16 without its instructions"
        yield step_time_ratio(f"{name}: time, over fp32's", in_bf16, in_fp32, Target(most=1.15))
        yield memory_ratio(f"{name}: peak memory, over fp32's", in_bf16.peak_mb, in_fp32.peak_mb, Target(most=1))


def prepacked(runner: Runner) -> Iterator[Figure]:
    """The same examples, in the chat job's batches and one at a time."""
    for name, flags in [("chat", []), ("chat, one example a step", ["--batch-size=1", "--max-steps=16"])]:
        once, each_time = (
            train(runner.finetune(CHAT, "--precision=bf16", f"--prepack-weights={choice}", *flags))
            for choice in ["true", "false"]
        )
        if once.losses != each_time.losses:
            raise Failure(f"{name}: the losses are {once.losses} with packed weights, and {each_time.losses} without")
        yield step_speedup(f"{name}, weights packed once: steps per second", once, each_time, NO_TARGET)
        yield memory_ratio(f"{name}, weights packed once: peak memory", once.peak_mb, each_time.peak_mb)


def generate(runner: Runner, *flags: str) -> Json:
    answer: Json = run(runner.hasten("generate", *DECODING_FLAGS, "--device=cpu", "--json", *flags)).json()
    return answer


def decoding(runner: Runner) -> Iterator[Figure]:
    limit = run(script("harness/limits.py")).json()["read_bytes"] / 1e9
    ours = generate(runner, "--temperature=0")
    peers = run([*script("decoding_peer.py"), *DECODING_FLAGS, "--dtypes", "bf16", "fp32"]).json()
    if ours["token_ids"] != peers["fp32"]["token_ids"]:
        raise Failure(f"hasten chose {ours['token_ids']}, and transformers in fp32 {peers['fp32']['token_ids']}")

    speed = ours["tokens_per_second"]
    for dtype, peer in peers.items():
        name = f"decoding: tokens per second, over transformers' in {dtype}"
        yield ratio(name, speed, peer["tokens_per_second"], "tokens/s", Target(least=4), digits=1)
    rate = speed * peers["bf16"]["weight_bytes"] / 1e9
    yield ratio("decoding: weights read, over the memory-read limit", rate, limit, "GB/s", Target(least=0.75), digits=1)


def llama_cpp(runner: Runner) -> Iterator[Figure]:
    ours = generate(runner, "--temperature=0")["tokens_per_second"]
    flags = [f"--model={CHAT.model}", f"--max-new-tokens={NEW_TOKENS}", f"--llama-bench={runner.options.llama_bench}"]
    peer = run([*script("llama_cpp_peer.py"), *flags]).json()
    name = "decoding: tokens per second, over llama.cpp's at its fastest"
    figure = ratio(name, ours, peer["tokens_per_second"], "tokens/s", Target(least=1), digits=1)
    figure.detail += f"; llama.cpp {peer['settings']}"
    yield figure
    ours_again = generate(runner, "--temperature=0")["tokens_per_second"]
    name = "decoding: the same, with each side timed once more"
    yield ratio(name, ours_again, peer["timed_again"], "tokens/s", digits=1)


def samples(runner: Runner) -> Iterator[Figure]:
    """Each side takes its fastest precision. No sample may end early."""

    def best_speed(count: int) -> float:
        flags = ["--temperature=1", f"--min-new-tokens={NEW_TOKENS}", f"--num-return-sequences={count}"]
        answers = [generate(runner, *flags, f"--precision={precision}") for precision in native_precisions(runner)]
        return float(max(answer["tokens_per_second"] for answer in answers))

    target = Target(least=6) if "bf16" in native_precisions(runner) else NO_TARGET
    name = f"{SAMPLES} samples at once: tokens per second, over one's"
    yield ratio(name, best_speed(SAMPLES), best_speed(1), "tokens/s", target, digits=1)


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
    "translate": Part(partial(padded, "translate", TRANSLATE), [TRANSLATE], repeats=True),
    "chat": Part(partial(padded, "chat", CHAT), [CHAT], repeats=True),
    "packed": Part(packed, [CHAT], repeats=True),
    "trl": Part(trl, [CHAT], repeats=True),
    "classify": Part(partial(padded, "classify", CLASSIFY), [CLASSIFY], repeats=True),
    "full": Part(partial(padded, "full", FULL_CHAT), [CHAT], repeats=True),
    "bf16": Part(bf16, HEADLINE_JOBS, repeats=True),
    "prepacked": Part(prepacked, [CHAT], repeats=True),
    "decoding": Part(decoding, repeats=True),
    "llama-cpp": Part(llama_cpp, repeats=True),
    "samples": Part(samples, repeats=True),
    "one-step": Part(one_step, [TRANSLATE], repeats=True),
}


def main() -> None:
    parser = make_parser(__doc__, jobs=[TRANSLATE, CHAT, CLASSIFY], runs=3)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), help="by default all that need nothing more")
    parser.add_argument("--llama-bench", type=data_file, metavar="PATH", help="llama.cpp's, built for this processor")
    options = parser.parse_args()
    # hasten refuses to pack weights on a processor that would not read them.
    left_out = ["prepacked"] if options.llama_bench else ["prepacked", "llama-cpp"]
    rows = options.rows or [name for name in ROWS if name not in left_out]
    if "llama-cpp" in rows and not options.llama_bench:
        parser.error("the row llama-cpp needs --llama-bench PATH")
    run_parts(parser, options, [ROWS[name] for name in rows])


if __name__ == "__main__":
    main()
