"""Measures training on several processes. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. `traffic` counts the bytes on loopback, so nothing
else may use that meanwhile.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from compare import AS_THE_PEER, JOBS, PROJECT, measure

LEAST_SPEED, MOST_MEMORY = 2.0, 0.35
LEVELS = ["none", "optimizer", "gradients", "full"]
ENVIRONMENT = os.environ | {"HASTEN_TORCH": sys.executable, "OMP_NUM_THREADS": "1"}
# In a process of its own, because a child's peak memory starts from its parent's.
MAKE_MODEL = """
import sys, transformers as hf
sizes = dict(hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=48, vocab_size=128)
model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
model.save_pretrained(sys.argv[1])
print(model.num_parameters())
"""


@contextmanager
def deep_llama(hasten: Path) -> Iterator[tuple[list[str], int]]:
    """The command that trains it on an example for each of four processes, and its parameters."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = int(subprocess.check_output([sys.executable, "-c", MAKE_MODEL, folder / "model"]))
        for file in (PROJECT / "tests/fixtures/llama3").glob("tokenizer*"):
            shutil.copy(file, folder / "model")
        (folder / "data.jsonl").write_text((json.dumps({"text": "A tiny batch."}) + "\n") * 4)
        files = [f"--model={folder}/model", f"--data={folder}/data.jsonl", f"--output={folder}/out", "--overwrite"]
        yield [str(hasten), "finetune", *files, "--device=cpu", "--batch-size=4"], parameters


def peak_mb(command: list[str], ranks: int) -> float:
    """That of the largest rank, from its start to its end."""
    with socket.socket() as probe, tempfile.TemporaryFile("w+") as log:
        probe.bind(("127.0.0.1", 0))
        job = ENVIRONMENT | {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(probe.getsockname()[1])}
        probe.close()
        processes = [
            subprocess.Popen(command, env=job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, stdout=log, stderr=log)
            for rank in range(ranks)
        ]
        peaks = []
        for process in processes:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            peaks.append(usage.ru_maxrss * 1024 / 1e6)
        if any(process.returncode for process in processes):
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return max(peaks)


def memory(hasten: Path) -> bool:
    idle = peak_mb([str(hasten), "setup", "--device=cpu"], 1)
    with deep_llama(hasten) as (command, parameters):
        print(f"{parameters / 1e6:.0f}M parameters on 4 processes; libtorch alone takes {idle:.0f} MB")
        peaks = {}
        for level in LEVELS:
            peaks[level] = peak_mb([*command, f"--shard={level}", "--max-steps=3", "--save-every=2"], 4) - idle
            print(f"{level}: {peaks[level]:.0f} MB, {peaks[level] / peaks['none']:.2f} of a replica's", flush=True)
        resumed = peak_mb([*command, "--shard=full", "--max-steps=3", "--resume"], 4) - idle
        print(f"full, resumed: {resumed:.0f} MB, {resumed / peaks['none']:.2f} of a replica's")
    return max(peaks["full"], resumed) <= MOST_MEMORY * peaks["none"]


def traffic(hasten: Path) -> bool:
    def on_loopback() -> int:
        rows = map(str.split, Path("/proc/net/dev").read_text().splitlines())
        return next(int(row[1]) for row in rows if row[0] == "lo:")

    def sent(command: list[str]) -> int:
        before = on_loopback()
        peak_mb(command, 4)
        return on_loopback() - before

    with deep_llama(hasten) as (command, parameters):
        for options in [
            *([f"--shard={level}"] for level in LEVELS),
            ["--gradient-compression=bf16"],
            ["--shard=full", "--precision=bf16"],
        ]:
            one, two = (sent([*command, *options, f"--max-steps={steps}"]) for steps in (1, 2))
            each = (two - one) / 4
            print(f"{' '.join(options)}: a rank sends {each / 1e6:.0f} MB a step, {each / parameters:.2f} a parameter")
    return True


def speed(hasten: Path, data: Path, runs: int) -> bool:
    job = [*JOBS["translate"], f"--data={data}", "--lr=1e-4"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ratios = []
    for _ in range(runs):
        ours = measure([str(hasten), "finetune", *AS_THE_PEER, *job, "--num-processes=2"])
        peer = measure([*torchrun, "--nproc-per-node=2", str(PROJECT / "benchmarks/peer.py"), *job])
        ratios.append(peer.seconds_per_step / ours.seconds_per_step)
        print(f"two ranks: {ours.seconds_per_step:.2f} s a step, the peer {peer.seconds_per_step:.2f} s", flush=True)
    print(f"two ranks: {median(ratios):.2f}x the peer's steps per second ({min(ratios):.2f} to {max(ratios):.2f})")
    return median(ratios) >= LEAST_SPEED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "traffic"])
    parser.add_argument("--translate", type=Path, help="for `speed`, JSON Lines with `fr` and `en`")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()
    if options.what == "speed" and not options.translate:
        parser.error("`speed` needs --translate FILE")

    # A compiler that hasten started would count towards its peak memory.
    subprocess.run([options.hasten, "setup"], env=ENVIRONMENT, check=True)
    if options.what == "speed":
        is_met = speed(options.hasten, options.translate, options.runs)
    else:
        is_met = (memory if options.what == "memory" else traffic)(options.hasten)
    if not is_met:
        sys.exit(f"The target for {options.what} was missed")


if __name__ == "__main__":
    main()
