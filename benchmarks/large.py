"""Measures models that are offloaded or quantised, and the estimates. docs/large-models.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. `huge` writes a model of 8 GB.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, Target
from harness.jobs import CHAT, TRANSLATE, write_random_model
from harness.processes import Failure, run, script
from harness.runner import Part, Runner, run_parts
from harness.training import train

PROMPT = "Tell me about rivers."
NEW_TOKENS = 48
BUDGET_BYTES = 120_000_000
HUGE_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 19}


def decoding_flags(model: str = CHAT.model, tokens: int = NEW_TOKENS) -> list[str]:
    return [f"--model={model}", f"--prompt={PROMPT}", f"--max-new-tokens={tokens}", f"--min-new-tokens={tokens}"]


def generate(runner: Runner, *flags: str) -> list[str]:
    return runner.hasten("generate", "--device=cpu", "--temperature=0", "--json", *flags)


def memory(runner: Runner) -> Iterator[Figure]:
    command = generate(runner, *decoding_flags())
    # A plan that is refused has loaded libtorch and the tokenizer, and no weight.
    idle = run([*command, "--max-memory=cpu=1kB"], expected_status=2)
    whole = run(command)
    offloaded = run([*command, f"--max-memory=cpu={BUDGET_BYTES}"])
    yield Figure(
        "offloaded: peak memory above idle, over the budget",
        (offloaded.peak_mb - idle.peak_mb) * 1e6 / BUDGET_BYTES,
        Target(most=1.25),
        detail=f"{offloaded.peak_mb:.0f} MB offloaded, {whole.peak_mb:.0f} whole and {idle.peak_mb:.0f} idle",
    )
    if whole.json()["token_ids"] != offloaded.json()["token_ids"]:
        raise Failure("the offloaded model chose other tokens than the whole one")


def huge(runner: Runner) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), HUGE_LLAMA, "bfloat16", tensor_by_tensor=True)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        process = run(generate(runner, *decoding_flags(folder, tokens=4), "--max-memory=cpu=1.8GB"))
    yield Figure("a huge Llama: its files", size / 1e9, Target(least=8), template="{:.1f} GB")
    detail = f"{process.json()['tokens_per_second']:.2f} tokens/s"
    yield Figure("a huge Llama: peak memory", process.peak_mb, Target(most=2000), detail, "{:.0f} MB")


def speed(runner: Runner) -> Iterator[Figure]:
    ours = run(generate(runner, *decoding_flags(), f"--max-memory=cpu={BUDGET_BYTES}")).json()["tokens_per_second"]
    peer_command = [*script("decoding_peer.py"), *decoding_flags(), f"--max-cpu-memory={BUDGET_BYTES}"]
    peers = {}
    for dtype in ["bf16", "fp32"]:
        peers[dtype] = run([*peer_command, "--dtypes", dtype]).json()[dtype]["tokens_per_second"]
    yield Figure(
        "offloaded: tokens per second, over the peer's better",
        ours / max(peers.values()),
        Target(least=2),
        detail=f"{ours:.1f} tokens/s, and {peers['bf16']:.1f} in bf16 and {peers['fp32']:.1f} in fp32",
    )


def perplexity(runner: Runner) -> Iterator[Figure]:
    estimates = run(runner.hasten("estimate-memory", CHAT.model, "--json")).json()["dtypes"]
    weight_bytes = {row["dtype"]: row["weights"] for row in estimates}
    evaluate = runner.hasten("evaluate", f"--model={CHAT.model}", f"--data={runner.data(CHAT)}", "--device=cpu")
    for dtype, flags in {"bf16": [], "int8": ["--quantize=int8"], "nf4": ["--quantize=nf4"]}.items():
        scores = run([*evaluate, "--json", *flags]).json()
        detail = f"{weight_bytes[dtype] / 1e6:.0f} MB of weights"
        yield Figure(f"{dtype}: perplexity", scores["perplexity"], detail=detail, template="{:.3f}")


def estimate(runner: Runner) -> Iterator[Figure]:
    for job in [TRANSLATE, CHAT]:
        measured = train(runner.finetune(job))
        length = max(round(step["tokens"] / step["examples"]) for step in measured.steps)
        sizes = [f"--batch-size={job.batch_size}", f"--max-length={length}"]
        estimates = run(runner.hasten("estimate-memory", job.model, *sizes, "--device=cpu", "--json")).json()
        estimated_mb = estimates["dtypes"][0]["lora" if job.lora_rank else "full"] / 1e6
        yield Figure(
            f"{job.name}, as {job.batch_size} x {length} tokens: the estimate's error",
            estimated_mb / measured.peak_mb - 1,
            Target(least=-0.15, most=0.15),
            detail=f"{estimated_mb:.0f} MB for {measured.peak_mb:.0f} measured",
            template="{:+.1%}",
        )


PARTS = {
    "memory": Part(memory),
    "huge": Part(huge),
    "speed": Part(speed, repeats=True),
    "perplexity": Part(perplexity, [CHAT]),
    "estimate": Part(estimate, [TRANSLATE, CHAT]),
}


def main() -> None:
    parser = make_parser(__doc__, jobs=[TRANSLATE, CHAT], runs=3)
    parser.add_argument("what", choices=list(PARTS), nargs="+")
    options = parser.parse_args()
    run_parts(parser, options, [PARTS[name] for name in options.what])


if __name__ == "__main__":
    main()
