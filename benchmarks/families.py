"""Trains a Gemma 3, a mixture and a hybrid beside transformers, and the route through transformers beside Trainer.

Run it with a Python that has the packages in .ci/requirements.txt, and run nothing else meanwhile. It needs 23 GB of
memory. docs/performance.md gives the method.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from compare import FIRST_LOSS_GAP
from harness.arguments import make_parser
from harness.figures import Figure, Target, memory_ratio, step_speedup
from harness.jobs import CHAT, SMOLLM2, TRANSLATE, Job
from harness.processes import Failure, Json, run, script
from harness.runner import Part, Runner, run_parts
from harness.training import TrainingRun, relative_gap, train

# The published models' sizes. The weights are random, which changes no arithmetic but which experts are chosen.
CONFIGS: dict[str, Json] = {
    # Gemma 3 1B.
    "gemma3": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    # Qwen3-30B-A3B, with as many of its 48 layers as the peer has memory for.
    "mixture": {"model_type": "qwen3_moe", "head_dim": 128, "num_hidden_layers": 2, "norm_topk_prob": True},
    # Qwen3.5-0.8B.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}
# With the chat job's own limit, the peer runs out of memory.
MAX_LENGTH = 256
PEER_FLAGS = {"fp32": [], "bf16": ["--bf16-weights"]}


@cache
def random_model(folder: Path, name: str) -> str:
    model = str(folder / name)
    run(
        [
            *script("harness/random_model.py"),
            model,
            json.dumps(CONFIGS[name]),
            "--dtype=bfloat16",
            f"--tokenizer={SMOLLM2}",
        ]
    )
    return model


def check_same_loss(name: str, ours: TrainingRun, peer: TrainingRun) -> None:
    if not FIRST_LOSS_GAP.is_met(relative_gap(ours.losses[0], peer.losses[0])):
        raise Failure(f"{name}: the first loss is {ours.losses[0]}, and the peer's is {peer.losses[0]}")


def native(folder: Path, name: str, runner: Runner) -> Iterator[Figure]:
    job = replace(CHAT, model=random_model(folder, name), max_length=MAX_LENGTH)
    precision = runner.options.precision
    ours = train(runner.finetune(job, "--model-impl=native", f"--precision={precision}"))
    peer = train(runner.peer(job, *PEER_FLAGS[precision]))
    check_same_loss(name, ours, peer)
    yield step_speedup(f"{name}: steps per second, over the peer's", ours, peer, Target(least=2))
    yield memory_ratio(f"{name}: peak memory, over the peer's", ours.peak_mb, peer.peak_mb, Target(most=0.5))


def through_transformers(job: Job, runner: Runner) -> Iterator[Figure]:
    ours = train(runner.finetune(job, "--model-impl=transformers", "--dropout=0"))
    trainer = train(runner.peer(job, "--dropout=0", program="trainer_steps.py"))
    name = f"{job.name} through transformers"
    check_same_loss(name, ours, trainer)
    yield step_speedup(f"{name}: steps per second, over Trainer's", ours, trainer, Target(least=1))
    yield memory_ratio(f"{name}: peak memory, over Trainer's", ours.peak_mb, trainer.peak_mb)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: Part(partial(native, Path(folder), name), [CHAT], repeats=True) for name in CONFIGS}
        for job in [CHAT, TRANSLATE]:
            rows[f"trainer-{job.name}"] = Part(partial(through_transformers, job), [job], repeats=True)
        parser = make_parser(__doc__, jobs=[TRANSLATE, CHAT], runs=3)
        parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows))
        parser.add_argument(
            "--precision",
            choices=list(PEER_FLAGS),
            default="fp32",
            help="of the native rows. On a CPU with bf16 instructions, the peer is at its best in bf16",
        )
        options = parser.parse_args()
        run_parts(parser, options, [rows[name] for name in options.rows])


if __name__ == "__main__":
    main()
