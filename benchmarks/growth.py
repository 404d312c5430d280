"""Prints how a step's time and the peak memory grow at 10x the batch, and at 10x the length of each example.

The job is LoRA on made-up texts of one length, with every token trained. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from compare import AS_THE_PEER, PROJECT, measure
from speed import DECODER, ENVIRONMENT

BATCH, LENGTH, STEPS = 2, 200, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DECODER)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()
    subprocess.run([options.hasten, "setup"], env=ENVIRONMENT, capture_output=True, check=True)
    print("| Examples | Tokens in each | Seconds a step | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        # Every text is longer than the longest limit, and is cut to it.
        data, text = Path(folder) / "texts.jsonl", " ".join(str(number) for number in range(10 * LENGTH))
        data.write_text((json.dumps({"text": text}) + "\n") * (10 * BATCH * STEPS))
        command = [str(options.hasten), "finetune", *AS_THE_PEER, f"--model={options.model}", f"--data={data}"]
        first = None
        for batch, length in [(BATCH, LENGTH), (10 * BATCH, LENGTH), (BATCH, 10 * LENGTH)]:
            sizes = [f"--batch-size={batch}", f"--max-length={length}", f"--max-steps={STEPS}"]
            run = measure([*command, "--lora-rank=8", *sizes])
            first = first or run
            time = f"{run.seconds_per_step:.2f} ({run.seconds_per_step / first.seconds_per_step:.1f}x)"
            print(
                f"| {batch} | {length} | {time} | {run.peak_mb:.0f} ({run.peak_mb / first.peak_mb:.1f}x) |", flush=True
            )


if __name__ == "__main__":
    main()
