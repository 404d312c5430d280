"""Trains the README's two real models on simulated cards, and compares their losses with the CPU's."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import PROJECT

JOBS = {
    "translate": ["--model=google-t5/t5-small", "--source=fr", "--target=en", "--prefix=translate French to English: "],
    "chat": ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--lora-rank=8"],
}
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}


def train(command: list[str]) -> tuple[list[float], list[str]]:
    """Gives the losses, and what the run said of its attention."""
    with tempfile.TemporaryDirectory() as output:
        run = subprocess.run([*command, f"--output={output}"], capture_output=True, text=True, check=False)
        if run.returncode != 0:
            sys.exit(f"{command} ended with {run.returncode}:\n{run.stderr}")
        steps = (Path(output) / "metrics.jsonl").read_text().splitlines()
    attention = [line for line in run.stderr.splitlines() if line.startswith("Attention: ")]
    return [json.loads(step)["loss"] for step in steps], attention


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--translate", type=Path, required=True, help="JSON Lines with `fr` and `en`")
    parser.add_argument("--chat", type=Path, required=True, help="JSON Lines with `prompt` and `completion`")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()

    missed = []
    for name, job in JOBS.items():
        command = [str(options.hasten), "finetune", *job, f"--data={getattr(options, name)}"]
        command += ["--dropout=0", f"--max-steps={options.steps}"]
        expected, _ = train([*command, "--device=cpu", "--precision=fp32"])
        for device in ["cuda", "xpu", "hpu"]:
            for precision, tolerance in TOLERANCES.items():
                losses, attention = train([*command, f"--device={device}", "--simulate", f"--precision={precision}"])
                gap = max(abs(found / wanted - 1) for found, wanted in zip(losses, expected, strict=True))
                title = f"{name} on simulated {device} in {precision}"
                print(f"{title}: within {gap:.1e} of the CPU's losses", *attention, sep="\n  ", flush=True)
                if not (gap <= tolerance and attention):
                    missed.append(title)
    if missed:
        sys.exit(f"These missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
