"""Holds the card to the CPU's results, on the tests' tiny model of each family and with each option of training."""

import json
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.figures import markdown_table
from harness.processes import ONE_THREAD, PROJECT, Failure, Process
from harness.training import read_metrics, relative_gap

from .report import Result
from .sides import Hasten

FIXTURES = PROJECT / "tests/fixtures"
SAMPLES = PROJECT / "samples"
STEPS = 4
NEW_TOKENS = 12
# Each process has its own context on the card.
MOST_PROCESSES = 16

# By the card's precision: how far a loss, and the first gradient's norm, may be from the CPU's in fp32.
TOLERANCES = {
    "fp32": (1e-4, 1e-3),
    "fp16": (0.005, 0.02),
    "bf16": (0.02, 0.1),
    "pure-bf16": (0.02, 0.1),
    "fp8": (0.05, 0.2),
}

CHAT = [f"--data={SAMPLES / 'chat.jsonl'}"]
PAIRS = [f"--data={SAMPLES / 'preferences.jsonl'}"]
CLASSES = [f"--data={SAMPLES / 'intents.csv'}", "--regression=false"]
TRANSLATIONS = [f"--data={SAMPLES / 'fr-en.jsonl'}", "--source=fr", "--target=en"]
LANGUAGES = ["--source-lang=fra_Latn", "--target-lang=eng_Latn"]
LORA = ["--lora-rank=8"]


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    arguments: list[str]
    # The card's. The CPU computes in fp32.
    precision: str = "fp32"
    # Arguments that the CPU's run does not get.
    on_card: tuple[str, ...] = ()
    # The processes that share the card. The CPU's run has one.
    ranks: int = 1


def families() -> dict[str, list[str]]:
    """Each fixture's name, with the arguments for data that suits it."""
    found = {}
    for config in sorted(FIXTURES.glob("*/config.json")):
        name = config.parent.name
        architecture = json.loads(config.read_text())["architectures"][0]
        if architecture.endswith("ForSequenceClassification"):
            found[name] = CLASSES
        elif architecture.startswith("M2M100"):
            found[name] = TRANSLATIONS + LANGUAGES
        elif architecture.startswith(("T5", "Bart", "Marian")):
            found[name] = TRANSLATIONS
        else:
            found[name] = CHAT
    return found


def family_cases() -> list[Case]:
    cases = []
    for name, data in families().items():
        cases.append(Case(name, name, data))
        cases.append(Case(f"{name} with LoRA", name, data + LORA, "bf16"))
    return cases


def option_cases() -> list[Case]:
    def llama(flags: list[str], precision: str = "bf16", data: list[str] = CHAT) -> Case:
        name = " ".join(flags).replace(f"{FIXTURES}{os.sep}", "")
        return Case(name or "llama3", "llama3", data + flags, precision)

    return [
        llama([]),
        llama([], "fp16"),
        llama([], "pure-bf16"),
        llama([], "fp8"),
        llama(["--micro-batch-size=2", "--activation-checkpointing"]),
        llama(["--offload=optimizer"]),
        llama(["--offload=all"]),
        llama(["--optimizer-in-backward", "--max-grad-norm=0"]),
        llama(["--optimizer=adamw-8bit"]),
        llama(["--optimizer=adamw-8bit"], "pure-bf16"),
        llama(["--optimizer=sgd", "--momentum=0.9"], "fp32"),
        llama(["--qat=int4", "--qat-group-size=8"], "fp32"),
        llama([*LORA, "--quantize=nf4"]),
        llama([*LORA, "--quantize=int8"]),
        llama([*LORA, "--lora-dora"]),
        llama([*LORA, "--lora-dropout=0.1"], "fp32"),
        Case("--device-map", "llama3", CHAT + LORA, "bf16", on_card=("--device-map=model.layers.0=cpu,=0",)),
        llama(["--objective=dpo"], "fp32", PAIRS),
        llama([*LORA, "--objective=dpo"], "bf16", PAIRS),
        llama(["--objective=kto"], "fp32", PAIRS),
        llama(["--objective=orpo"], "fp32", PAIRS),
        llama(["--objective=dft"], "fp32"),
        llama([f"--teacher={FIXTURES / 'qwen2'}"]),
        llama(["--reward=length:6", "--group-size=4", "--max-new-tokens=8", "--beta=0.1"], "fp32"),
        llama(["--model-impl=transformers"], "fp32"),
        llama([*LORA, "--model-impl=transformers"]),
        Case("experts in full", "qwen3-moe", CHAT, "bf16"),
        Case("T5 in full", "t5", TRANSLATIONS, "bf16"),
        Case("BERT in full", "bert", CLASSES, "bf16"),
    ]


def rank_cases() -> list[Case]:
    def split(flags: str, precision: str = "fp32", model: str = "llama3", arguments: list[str] = CHAT) -> Case:
        name = " ".join([model, *arguments[1:], flags])
        return Case(name, model, arguments, precision, on_card=tuple(flags.split()), ranks=2)

    return [
        split("--shard=full"),
        split("--shard=none"),
        split("--shard=optimizer"),
        split("--shard=gradients"),
        split("--tensor-parallel=2"),
        split("--pipeline-parallel=2"),
        split("--context-parallel=2 --shard=full", "bf16"),
        split("--shard-group-size=1"),
        split("--shard=full --activation-checkpointing --micro-batch-size=1", "bf16"),
        split("--shard=full --offload=all", "bf16"),
        split("--shard=none --gradient-compression=bf16", "bf16"),
        split("--shard=full", "bf16", arguments=[*CHAT, *LORA, "--quantize=nf4"]),
        split("--shard=full", "bf16", arguments=[*PAIRS, *LORA, "--objective=dpo"]),
        split("--shard=full", "bf16", model="qwen3-moe"),
        split("--shard=full", "fp16", model="t5", arguments=TRANSLATIONS),
    ]


def generation_cases() -> list[Case]:
    cases = []
    for name, data in families().items():
        if data != CLASSES:
            cases.append(Case(name, name, [flag.replace("--data=", "--input=") for flag in data]))
    prompts = [f"--input={SAMPLES / 'chat.jsonl'}"]
    for flags in ["--num-beams=3", "--batch-size=3", "--quantize=nf4", "--model-impl=transformers"]:
        cases.append(Case(flags, "llama3", [*prompts, flags]))
    return cases


class Agreement:
    def __init__(self, hasten: Hasten) -> None:
        self.hasten = hasten

    def training(self, result: Result, cases: list[Case]) -> None:
        self.run_all(result, cases, self.compare_training)

    def generation(self, result: Result, cases: list[Case]) -> None:
        self.run_all(result, cases, self.compare_generation)

    def run_all(self, result: Result, cases: list[Case], compare: Callable[[Case], str]) -> None:
        if self.hasten.workspace.simulate:
            # The tests already hold a simulated card to the CPU.
            cases = cases[:1]
        processes = min(os.cpu_count() or 1, MOST_PROCESSES)
        # NCCL's kernels spin while they wait, and so take the card's time from other jobs.
        jobs_at_once = max(processes // max(case.ranks for case in cases) ** 2, 1)
        with ThreadPoolExecutor(jobs_at_once) as pool:
            futures = [pool.submit(compare, case) for case in cases]
        rows = []
        failures = []
        for case, future in zip(cases, futures, strict=True):
            try:
                rows.append([f"`{case.name}`", case.precision, future.result()])
            except Failure as failure:
                failures.append(f"{case.name} in {case.precision}: {failure}")
        result.data["cases"] = rows
        result.lines += markdown_table(["Case", "Precision", "Beside the CPU"], rows)
        if failures:
            raise Failure("\n".join(failures))

    def compare_training(self, case: Case) -> str:
        expected = self.train(case, on_card=False)
        found = self.train(case, on_card=True)
        loss_gap = max(gap(ours["loss"], theirs["loss"]) for ours, theirs in zip(found, expected, strict=True))
        norm_gap = gap(found[0]["grad_norm"], expected[0]["grad_norm"])
        verdict = f"losses {loss_gap:.1e} apart, and the first gradient's norm {norm_gap:.1e}"
        loss_tolerance, norm_tolerance = TOLERANCES[case.precision]
        if loss_gap > loss_tolerance or norm_gap > norm_tolerance:
            raise Failure(verdict)
        return verdict

    def compare_generation(self, case: Case) -> str:
        expected = self.generate(case, on_card=False)
        found = self.generate(case, on_card=True)
        differing = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
        if differing:
            raise Failure(f"{differing} of {len(expected)} texts differ")
        return f"the same {len(expected)} texts"

    def train(self, case: Case, *, on_card: bool) -> list[dict[str, float]]:
        # Fused attention draws other masks for its dropout than the CPU does.
        options = [f"--max-steps={STEPS}", "--batch-size=6", "--lr=1e-3", "--dropout=0"]
        with tempfile.TemporaryDirectory() as output:
            self.run(case, ["finetune", *options, f"--output={output}"], on_card=on_card)
            return read_metrics(Path(output))

    def generate(self, case: Case, *, on_card: bool) -> list[str]:
        options = ["--temperature=0", f"--min-new-tokens={NEW_TOKENS}", f"--max-new-tokens={NEW_TOKENS}"]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "predictions.jsonl"
            self.run(case, ["generate", *options, f"--output={output}"], on_card=on_card)
            return [json.loads(line)["prediction"] for line in output.read_text().split("\n")[:-1]]

    def run(self, case: Case, command: list[str], *, on_card: bool) -> None:
        arguments = [*command, f"--model={FIXTURES / case.model}", *case.arguments]
        if not on_card:
            self.hasten.run_on_cpu([*arguments, "--precision=fp32"], ONE_THREAD).check()
            return
        arguments += [*case.on_card, f"--precision={case.precision}"]
        for process in self.hasten.run_ranks(arguments, case.ranks):
            process.check()
            check_fallbacks(process)


def gap(found: float, expected: float) -> float:
    """Relative, unless the expected value is near zero, as GRPO's loss is."""
    shift = 0 if abs(expected) > 0.01 else 1
    return relative_gap(found + shift, expected + shift)


def check_fallbacks(process: Process) -> None:
    """A slower kernel or backend would give the right result, and hide the fault."""
    lines = process.stderr_lines("Notice: ", "Warning: ")
    if fallbacks := [line for line in lines if "failed its trial" in line or "through host memory" in line]:
        raise Failure("\n".join(fallbacks))
