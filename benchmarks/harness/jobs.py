"""The standard jobs, as flags that hasten and its peers both take, and the files that other jobs are made of."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .processes import PROJECT, Json, run, script

FIXTURES = PROJECT / "tests/fixtures"
LEARNING_RATE = 1e-4
# The peers always train so. These flags make hasten do the same.
PEER_SCHEDULE = ["--no-shuffle", "--lr-schedule=constant", "--warmup-steps=0"]
CPU_FP32 = ["--device=cpu", "--precision=fp32"]
# oneDNN's last instruction set without 16-bit matmuls, so that any x86 CPU stands for one that lacks them.
WITHOUT_16_BITS = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}


@dataclass(frozen=True)
class Job:
    # Also the name of the argument that gives the job's data.
    name: str
    model: str
    # The data's columns.
    source: str
    target: str
    batch_size: int
    steps: int
    prefix: str = ""
    lora_rank: int | None = None
    max_length: int | None = None
    file_format: str = "JSON Lines"

    def task_flags(self) -> list[str]:
        """What is trained, on which columns."""
        flags = [f"--model={self.model}", f"--source={self.source}", f"--target={self.target}"]
        if self.prefix:
            flags.append(f"--prefix={self.prefix}")
        if self.lora_rank:
            flags.append(f"--lora-rank={self.lora_rank}")
        return flags

    def flags(self) -> list[str]:
        """The whole job, but for its data."""
        flags = [f"--batch-size={self.batch_size}", f"--max-steps={self.steps}", f"--lr={LEARNING_RATE}"]
        if self.max_length:
            flags.append(f"--max-length={self.max_length}")
        return [*self.task_flags(), *flags]


T5_SMALL = "google-t5/t5-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

TRANSLATE = Job("translate", T5_SMALL, "fr", "en", batch_size=32, steps=7, prefix="translate French to English: ")
CHAT = Job("chat", SMOLLM2, "prompt", "completion", batch_size=4, steps=4, lora_rank=8, max_length=1024)
FULL_CHAT = replace(CHAT, lora_rank=None)
CLASSIFY = Job("classify", MINILM, "text", "label", batch_size=32, steps=9, file_format="a .csv file")


def write_jsonl(path: Path, records: Iterable[Json]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_random_model(folder: Path, config: Json, dtype: str, *, tensor_by_tensor: bool = False) -> int:
    """Writes a model whose tokenizer makes a token of each character, and returns the number of its parameters."""
    command = [*script("harness/random_model.py"), str(folder), json.dumps(config), f"--dtype={dtype}"]
    if tensor_by_tensor:
        command.append("--tensor-by-tensor")
    parameters: int = run(command).json()
    for file in (FIXTURES / "llama3").glob("tokenizer*"):
        shutil.copy(file, folder)
    return parameters
