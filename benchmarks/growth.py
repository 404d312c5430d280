"""Prints how a step's time and the peak memory grow at 10x the batch, and at 10x the length of each example.

The job is LoRA on made-up texts of one length, with every token trained. Run nothing else meanwhile.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, memory_ratio, step_time_ratio
from harness.jobs import CHAT, CPU_FP32, PEER_SCHEDULE, write_jsonl
from harness.runner import Part, Runner, run_parts
from harness.training import TrainingRun, train

BATCH_SIZE = 2
LENGTH = 200
STEPS = 3


def train_on_texts(runner: Runner, batch_size: int, length: int) -> TrainingRun:
    # Every text is longer than the longest limit, and is cut to it.
    text = " ".join(str(number) for number in range(10 * LENGTH))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "texts.jsonl"
        write_jsonl(data, [{"text": text}] * (10 * BATCH_SIZE * STEPS))
        task = [f"--model={runner.options.model}", f"--data={data}", f"--lora-rank={CHAT.lora_rank}"]
        sizes = [f"--batch-size={batch_size}", f"--max-length={length}", f"--max-steps={STEPS}"]
        return train(runner.hasten("finetune", *PEER_SCHEDULE, *CPU_FP32, *task, *sizes))


def growth(runner: Runner) -> Iterator[Figure]:
    small = train_on_texts(runner, BATCH_SIZE, LENGTH)
    for batch_size, length in [(10 * BATCH_SIZE, LENGTH), (BATCH_SIZE, 10 * LENGTH)]:
        large = train_on_texts(runner, batch_size, length)
        name = f"{batch_size} examples of {length} tokens, over {BATCH_SIZE} of {LENGTH}"
        yield step_time_ratio(f"{name}: time", large, small)
        yield memory_ratio(f"{name}: peak memory", large.peak_mb, small.peak_mb)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=CHAT.model)
    run_parts(parser, parser.parse_args(), [Part(growth)])


if __name__ == "__main__":
    main()
