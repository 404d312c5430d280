"""DPO and GRPO beside TRL, and what each objective learns with its defaults. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt, and run nothing else meanwhile.
"""

import itertools
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, Target, memory_ratio, step_speedup
from harness.jobs import CHAT, LEARNING_RATE, PEER_SCHEDULE, SMOLLM2, write_jsonl
from harness.processes import PROJECT, Failure, Json, run, script
from harness.runner import Part, Runner, run_parts
from harness.training import relative_gap, train
from speed import native_precisions

TIMED_JOB = [f"--model={SMOLLM2}", "--lora-rank=8", "--max-steps=4", "--max-length=1024", f"--lr={LEARNING_RATE}"]
# No completion may end early, and the reward differs within each group, so both sides do all the work.
TIMED_FLAGS = {
    "dpo": ["--batch-size=4"],
    "grpo": ["--batch-size=2", "--group-size=8", "--max-new-tokens=64", "--min-new-tokens=64"],
}
TIMED_REWARD = f"{PROJECT}/benchmarks/harness/rewards.py:variety"
TRL_LAYOUTS = ["padded", "accumulated"]
# TRL also trains the line break that the template puts after an answer.
SAME_TOKENS_GAP = 0.01
TRAINING_RECORDS = 320
HELD_OUT_RECORDS = 64


def chat_records(runner: Runner) -> list[Json]:
    return [json.loads(line) for line in runner.data(CHAT).read_text(encoding="utf-8").splitlines()]


def as_messages(role: str, text: str) -> list[Json]:
    return [{"role": role, "content": text}]


def timed_records(runner: Runner, objective: str) -> Iterator[Json]:
    """A pair's rejected answer is the next record's."""
    for record, following in itertools.pairwise(chat_records(runner)[:17]):
        prompt = {"prompt": as_messages("user", record["prompt"])}
        answers = {"chosen": record["completion"], "rejected": following["completion"]}
        pair = {side: as_messages("assistant", text) for side, text in answers.items()}
        yield prompt | pair if objective == "dpo" else prompt


def beside_trl(objective: str, runner: Runner) -> Iterator[Figure]:
    precision = native_precisions(runner)[-1]
    # Without their instructions, PyTorch's bf16 matmuls are many times slower than fp32's.
    peer_precisions = ["fp32", "bf16", "bf16-weights"] if precision == "bf16" else ["fp32"]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.jsonl"
        write_jsonl(data, timed_records(runner, objective))
        job = [*TIMED_JOB, *TIMED_FLAGS[objective], f"--objective={objective}", f"--data={data}"]
        own_flags = [*PEER_SCHEDULE, "--device=cpu", f"--precision={precision}"]
        reward = [f"--reward={TIMED_REWARD}"] if objective == "grpo" else []
        ours = train(runner.hasten("finetune", *job, *own_flags, *reward))
        peers = {}
        for layout, peer_precision in itertools.product(TRL_LAYOUTS, peer_precisions):
            flags = [f"--layout={layout}", f"--precision={peer_precision}"]
            peers[f"{layout}, {peer_precision}"] = train([*script("trl_objective_peer.py"), *job, *flags])

    settings, fastest = min(peers.items(), key=lambda item: item[1].seconds_per_step)
    our_tokens = sum(ours.column("tokens"))
    if relative_gap(our_tokens, fastest.steps[-1]["tokens_so_far"]) > SAME_TOKENS_GAP:
        raise Failure(f"hasten has trained on {our_tokens} tokens, and TRL on {fastest.steps[-1]['tokens_so_far']}")
    name = f"{objective} in {precision}"
    speed = step_speedup(f"{name}: steps per second, over TRL's at its fastest", ours, fastest, Target(least=3))
    speed.detail += f"; TRL {settings}"
    yield speed
    yield memory_ratio(f"{name}: peak memory, over that run of TRL's", ours.peak_mb, fastest.peak_mb, Target(most=0.5))
    settings, smallest = min(peers.items(), key=lambda item: item[1].peak_mb)
    memory = memory_ratio(f"{name}: peak memory, over TRL's least", ours.peak_mb, smallest.peak_mb)
    memory.detail += f"; TRL {settings}"
    yield memory


def shuffled_word_pairs(runner: Runner) -> list[Json]:
    """The rejected answer is the chosen one with two neighbouring words exchanged."""
    generator = random.Random(0)
    pairs = []
    for record in chat_records(runner):
        words = record["completion"].split(" ")
        if 4 <= len(words) <= 40 and len(record["prompt"]) < 400:
            at = generator.randrange(len(words) - 1)
            words[at : at + 2] = words[at + 1], words[at]
            pairs.append({"prompt": record["prompt"], "chosen": record["completion"], "rejected": " ".join(words)})
    return pairs


def sums() -> list[Json]:
    terms = list(itertools.product(range(2, 30), repeat=2))
    random.Random(0).shuffle(terms)
    return [{"prompt": f"What is {left} + {right}?", "answer": str(left + right)} for left, right in terms]


def learns(objective: str, score: str, change: float, runner: Runner) -> Iterator[Figure]:
    """`change` is the least by which the score must rise, or if it is negative fall."""
    records = sums() if objective == "grpo" else shuffled_word_pairs(runner)
    flags = [f"--model={SMOLLM2}", f"--objective={objective}", f"--precision={native_precisions(runner)[-1]}"]
    flags += ["--device=cpu", "--max-steps=30", "--eval-every=30", "--json"]
    if objective == "grpo":
        flags += ["--reward=last_number", "--max-new-tokens=24"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_jsonl(folder / "test.jsonl", records[:HELD_OUT_RECORDS])
        write_jsonl(folder / "train.jsonl", records[HELD_OUT_RECORDS:][:TRAINING_RECORDS])
        flags += [f"--data={folder}/train.jsonl", f"--eval-data={folder}/test.jsonl"]
        for method, lora in [("LoRA", ["--lora-rank=8"]), ("full", [])]:
            report = run(runner.hasten("finetune", *flags, *lora, f"--output={folder}/{method}")).json()
            before = report["before"][score]
            target = Target(least=before + change) if change > 0 else Target(most=before + change)
            yield Figure(
                f"{objective}, {method}: held-out {score}", report["after"][score], target, f"{before:.2f} before"
            )


ROWS = {
    "dpo": Part(partial(beside_trl, "dpo"), [CHAT], repeats=True),
    "grpo": Part(partial(beside_trl, "grpo"), [CHAT], repeats=True),
    "dpo-learns": Part(partial(learns, "dpo", "reward_accuracy", 0.1), [CHAT]),
    "orpo-learns": Part(partial(learns, "orpo", "loss", -0.1), [CHAT]),
    "kto-learns": Part(partial(learns, "kto", "reward_accuracy", 0.05), [CHAT]),
    "grpo-learns": Part(partial(learns, "grpo", "reward", 0.1)),
}


def main() -> None:
    parser = make_parser(__doc__, jobs=[CHAT], runs=3)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    options = parser.parse_args()
    run_parts(parser, options, [ROWS[name] for name in options.rows])


if __name__ == "__main__":
    main()
