"""Measures models that are offloaded or quantised, and the estimates. docs/large-models.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. `huge` writes a model of 8 GB.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from compare import AS_THE_PEER, JOBS, PROJECT

MODEL, PROMPT, NEW_TOKENS, BUDGET = "HuggingFaceTB/SmolLM2-135M-Instruct", "Tell me about rivers.", 48, 120_000_000
LEAST_SPEED, MOST_OVER_BUDGET, ESTIMATE_TOLERANCE = 2.0, 1.25, 0.15
GENERATE = ["generate", "--device=cpu", "--temperature=0", "--json", f"--prompt={PROMPT}"]
# These run in processes of their own, because a child's peak memory starts from its parent's.
PEER = """
import json, sys, tempfile, time, torch, transformers as hf
name, prompt, count, budget, dtype = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    placing = dict(device_map="auto", max_memory={"cpu": budget}, offload_folder=folder)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), **placing)
    turn, times = [{"role": "user", "content": prompt}], []
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    clock = lambda ids, scores: times.append(time.perf_counter()) or scores
    model.generate(**inputs, do_sample=False, max_new_tokens=count, min_new_tokens=count, logits_processor=[clock])
print(json.dumps({"tokens_per_second": (count - 1) / (times[-1] - times[0])}))
"""
MAKE_HUGE = """
import json, pathlib, sys, torch, transformers as hf
from safetensors.torch import save_file
folder, names = pathlib.Path(sys.argv[1]), {}
config = hf.LlamaConfig(hidden_size=4096, intermediate_size=11008, num_hidden_layers=19, dtype="bfloat16")
config.save_pretrained(folder)
with torch.device("meta"):
    shapes = {name: each.shape for name, each in hf.LlamaForCausalLM(config).named_parameters()}
noise = (torch.randn(32000 * 4096 + len(shapes)) * 0.02).bfloat16()
for number, (name, shape) in enumerate(shapes.items()):
    names[name] = f"model-{number}.safetensors"
    save_file({name: noise[number:][: shape.numel()].view(shape) + (len(shape) == 1)}, folder / names[name])
(folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
"""


def run(command: list[Any], status: int = 0) -> tuple[Any, float]:
    """What it printed as JSON, and its peak resident megabytes."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=os.environ | {"HASTEN_TORCH": sys.executable}, stdout=out, stderr=log)
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
        out.seek(0)
        log.seek(0)
        if process.returncode != status:
            sys.exit(f"{command} ended with {process.returncode}:\n{log.read()}")
        return json.loads(out.read() or "null"), usage.ru_maxrss * 1024 / 1e6


def generation(options: argparse.Namespace, model: str | Path = MODEL, tokens: int = NEW_TOKENS) -> list[Any]:
    return [options.hasten, *GENERATE, f"--model={model}", f"--max-new-tokens={tokens}", f"--min-new-tokens={tokens}"]


def memory(options: argparse.Namespace) -> bool:
    # A plan that is refused has loaded libtorch and the tokenizer, and no weight.
    _, idle = run([*generation(options), "--max-memory=cpu=1kB"], status=2)
    whole, whole_peak = run(generation(options))
    mapped, peak = run([*generation(options), f"--max-memory=cpu={BUDGET}"])
    is_same, share = whole["token_ids"] == mapped["token_ids"], (peak - idle) * 1e6 / BUDGET
    print(f"Idle {idle:.0f} MB, whole {whole_peak:.0f} MB, mapped {peak:.0f} MB: {share:.2f} of the budget above idle")
    print(f"The tokens are {'the same' if is_same else 'different'}")
    return is_same and share <= MOST_OVER_BUDGET


def huge(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", MAKE_HUGE, folder], check=True)
        for file in (PROJECT / "tests/fixtures/llama3").glob("tokenizer*"):
            shutil.copy(file, folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        report, peak = run([*generation(options, folder, 4), "--max-memory=cpu=1.8GB"])
    print(f"A Llama of {size / 1e9:.1f} GB: {peak:.0f} MB in all, {report['tokens_per_second']:.2f} tokens/s")
    return size >= 8e9 and peak <= 2000


def speed(options: argparse.Namespace) -> bool:
    ratios = []
    for _ in range(options.runs):
        ours = run([*generation(options), f"--max-memory=cpu={BUDGET}"])[0]["tokens_per_second"]
        jobs = {dtype: json.dumps([MODEL, PROMPT, NEW_TOKENS, BUDGET, dtype]) for dtype in ["bfloat16", "float32"]}
        peers = {dtype: run([sys.executable, "-c", PEER, job])[0]["tokens_per_second"] for dtype, job in jobs.items()}
        ratios.append(ours / max(peers.values()))
        print(
            f"{ours:.1f} tokens/s; the peer", *(f"{rate:.1f} in {dtype}" for dtype, rate in peers.items()), flush=True
        )
    print(f"Offloaded: {median(ratios):.2f}x the peer's better speed ({min(ratios):.2f} to {max(ratios):.2f})")
    return bool(median(ratios) >= LEAST_SPEED)


def perplexity(options: argparse.Namespace) -> bool:
    rows = run([options.hasten, "estimate-memory", MODEL, "--json"])[0]["dtypes"]
    for kind, flags in {"bf16": [], "int8": ["--quantize=int8"], "nf4": ["--quantize=nf4"]}.items():
        job = ["evaluate", f"--model={MODEL}", f"--data={options.chat}", "--device=cpu", "--json", *flags]
        weights = next(row["weights"] for row in rows if row["dtype"] == kind)
        print(
            f"{kind}: {weights / 1e6:.0f} MB, perplexity {run([options.hasten, *job])[0]['perplexity']:.3f}", flush=True
        )
    return True


def estimate(options: argparse.Namespace) -> bool:
    errors = []
    for name, column in {"translate": "full", "chat": "lora"}.items():
        flags = dict(flag.split("=", 1) for flag in JOBS[name])
        with tempfile.TemporaryDirectory() as output:
            job = [*JOBS[name], *AS_THE_PEER, f"--data={getattr(options, name)}", f"--output={output}", "--json"]
            _, peak = run([options.hasten, "finetune", *job])
            steps = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
        length = max(round(step["tokens"] / step["examples"]) for step in steps)
        sizes = [f"--batch-size={flags['--batch-size']}", f"--max-length={length}", "--device=cpu", "--json"]
        guess = run([options.hasten, "estimate-memory", flags["--model"], *sizes])[0]["dtypes"][0][column] / 1e6
        errors.append(guess / peak - 1)
        print(f"{name}, {flags['--batch-size']} x {length}: {guess:.0f} MB for {peak:.0f} measured, {errors[-1]:+.1%}")
    return all(abs(error) <= ESTIMATE_TOLERANCE for error in errors)


def main() -> None:
    parts = {part.__name__: part for part in [memory, huge, speed, perplexity, estimate]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(parts), nargs="+")
    parser.add_argument("--translate", type=Path, help="for `estimate`, JSON Lines with `fr` and `en`")
    parser.add_argument(
        "--chat", type=Path, help="for that and `perplexity`, JSON Lines with `prompt` and `completion`"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()
    # A compiler that hasten started would count towards its peak memory.
    run([options.hasten, "setup", "--json"])
    if missed := [name for name in options.what if not parts[name](options)]:
        sys.exit(f"The target was missed for: {', '.join(missed)}")


if __name__ == "__main__":
    main()
