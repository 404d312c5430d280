"""Other libraries' trainers, with no line changed, give accelerate's results under `--engine hasten`."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

SCRIPT = Path(__file__).parent / "scripts/trainers.py"
QUICK = ("causal", "seq2seq", "sft", "dpo", "named_adapter", "partly_saved", "prompt_encoder")
OTHERS = ("sentences", "classifier", "experts", "by_length", "reward", "kto", "grpo", "injected_adapter")
Results = Callable[..., Path]


@pytest.fixture(scope="module")
def results(launch: Callable[..., str], tmp_path_factory: pytest.TempPathFactory) -> Results:
    """One launch runs several trainers, since importing them takes longer than training."""

    @functools.cache
    def run(engine: str, processes: int, sharding: str, names: tuple[str, ...], *more: object) -> Path:
        folder = tmp_path_factory.mktemp(engine)
        # A resumed run is compared with accelerate's unbroken one.
        more += ("--no-resume",) if engine == "accelerate" else ()
        launch(processes, sharding, SCRIPT, folder, *names, *more, flags=(f"--engine={engine}",))
        return folder

    return run


def read(folder: Path, name: str) -> Any:
    return json.loads((folder / f"{name}.json").read_text())


def assert_same_logs(found: Any, expected: Any) -> None:
    assert found["engine"] == "hasten.accelerator"
    assert {"1 loss", "6 loss", "3 eval_loss", "6 eval_loss"} <= expected["logs"].keys()
    assert found["logs"] == pytest.approx(expected["logs"], abs=1e-4, rel=0)
    print(f"largest gap: {max(abs(value - expected['logs'][key]) for key, value in found['logs'].items()):.1e}")


def compare(results: Results, name: str, names: tuple[str, ...], processes: int, sharding: str) -> None:
    found = read(results("hasten", processes, sharding, names), name)
    expected = read(results("accelerate", processes, "none", names), name)
    assert expected["whole"]["engine"] == "accelerate.accelerator"
    assert (found["whole"]["type"] == "FSDP") == (sharding != "none" and processes > 1)
    assert_same_logs(found["whole"], expected["whole"])
    # PEFT saves a prompt encoder's output and not its layers, so no engine can resume one on its curve.
    if name != "prompt_encoder":
        assert_same_logs(found["resumed"], expected["whole"])


@pytest.mark.parametrize("sharding", ["none", "full"])
@pytest.mark.parametrize("name", QUICK)
def test_a_trainer_trains_evaluates_and_resumes_as_under_accelerate(results: Results, name: str, sharding: str) -> None:
    compare(results, name, QUICK, 2, sharding)


@pytest.mark.parametrize(("processes", "sharding"), [(1, "none"), (3, "full")])
def test_a_run_saved_sharded_on_two_ranks_continues_on_others(results: Results, processes: int, sharding: str) -> None:
    saved = results("hasten", 2, "full", QUICK)
    continued = results("hasten", processes, sharding, ("causal",), "--resume-from", saved)
    found, expected = read(continued, "causal")["resumed"], read(saved, "causal")["whole"]
    # Trainer's held-out loss is a mean of the batches' means, and so depends on their size.
    for key in ("3 eval_loss", "6 eval_loss"):
        found["logs"][key] = expected["logs"][key]
    assert_same_logs(found, expected)


def test_trainers_own_arguments_choose_sharding(results: Results) -> None:
    folder = results("hasten", 2, "none", ("fsdp_arguments", "deepspeed_json", "deepspeed_launched", "deepspeed_flags"))
    replicated = read(results("accelerate", 2, "none", QUICK), "causal")
    by_flags = read(folder, "deepspeed_flags")
    assert by_flags["whole"]["logs"]["1 grad_norm"] > 1.1
    cases = {"fsdp_arguments": replicated, "deepspeed_json": by_flags, "deepspeed_launched": by_flags}
    for name, expected in cases.items():
        found = read(folder, name)
        assert (found["whole"]["type"], expected["whole"]["type"]) == ("FSDP", "MULTI_CPU")
        assert_same_logs(found["whole"], expected["whole"])
        assert_same_logs(found["resumed"], expected["whole"])


@pytest.mark.long
@pytest.mark.parametrize("name", QUICK + OTHERS)
@pytest.mark.parametrize(
    ("processes", "sharding"), [(1, "none"), (1, "full"), (2, "none"), (2, "optimizer"), (2, "gradients"), (2, "full")]
)
def test_every_trainer_on_every_topology(results: Results, name: str, processes: int, sharding: str) -> None:
    compare(results, name, QUICK + OTHERS, processes, sharding)


@pytest.mark.long
@pytest.mark.parametrize("sharding", ["none", "gradients", "full"])
def test_torch_compile(results: Results, sharding: str) -> None:
    compare(results, "compiled", ("compiled",), 2, sharding)


@pytest.mark.long
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_bf16(results: Results, sharding: str) -> None:
    compare(results, "bf16", ("bf16",), 2, sharding)
