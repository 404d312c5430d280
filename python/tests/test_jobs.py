"""The command in the package, and its jobs as functions."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import hasten
import pytest

ROOT = Path(__file__).parents[2]
JOB = {"model": ROOT / "tests/fixtures/t5", "data": ROOT / "samples/fr-en.jsonl", "source": "fr", "target": "en"}


def test_a_model_is_trained_on_two_processes_and_run(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    report = hasten.finetune(**JOB, output=tmp_path / "out", max_steps=2, num_processes=2, no_shuffle=True, lr=None)
    assert (report["steps"], report["processes"]) == (2, 2)
    assert "Training: 2 steps" in capsys.readouterr().err
    answer = hasten.generate(model=report["output"], prompt="-- le chat", max_new_tokens=3, min_new_tokens=3)
    assert len(answer["token_ids"]) == 3


def test_transformers_runs_a_model_in_the_packages_own_python(tmp_path: Path) -> None:
    job = {**JOB, "max_steps": 2, "dropout": 0}
    report = hasten.finetune(**job, output=tmp_path / "out", model_impl="transformers")
    assert report["model_impl"] == "transformers"
    assert report["loss"] == pytest.approx(hasten.finetune(**job, output=tmp_path / "native")["loss"], abs=1e-4)


def test_a_refusal_is_a_value_error_with_its_words(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match=r"^there is no option `learning_speed`"):
        hasten.finetune(**JOB, output=tmp_path, learning_speed=1)


def test_ctrl_c_saves_a_checkpoint_and_interrupts(tmp_path: Path) -> None:
    metrics, has_ended = tmp_path / "out/metrics.jsonl", threading.Event()

    def press_after_a_step() -> None:
        while not has_ended.is_set():
            if metrics.exists() and metrics.read_text():
                return os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.02)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_after_a_step).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            hasten.finetune(**JOB, output=tmp_path / "out", max_steps=20_000)
    finally:
        has_ended.set()
        signal.signal(signal.SIGINT, handler)
    last = json.loads(metrics.read_text().splitlines()[-1])["step"]
    assert last < 20_000
    assert (tmp_path / f"out/checkpoints/step-{last}/manifest.json").is_file()


def test_the_command_does_not_import_torch() -> None:
    code = "import sys, hasten.__main__; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
