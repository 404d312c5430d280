"""One process: the interface, trackers, refusals and saves that fail."""

import copy
import gc
import inspect
import json
import resource
import signal
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate.local_sgd
import hasten
import pytest
import torch
from hasten import Accelerator
from hasten.tracking import GeneralTracker
from hasten.utils import ProjectConfiguration
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader


def prepared(accelerator: Accelerator, width: int = 3) -> tuple[Any, Any]:
    model = nn.Linear(width, width)
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def test_functions_and_methods_take_accelerates_arguments() -> None:
    owners = [(hasten, accelerate), (hasten.utils, accelerate.utils), (hasten.LocalSGD, accelerate.local_sgd.LocalSGD)]
    owners += [(Accelerator, accelerate.Accelerator), (hasten.PartialState, accelerate.PartialState)]
    compared = 0
    for ours, theirs in owners:
        for name in getattr(ours, "__all__", None) or ["__init__", *(it for it in dir(ours) if it[0] != "_")]:
            pair = getattr(ours, name), getattr(theirs, name, None)
            if all(map(inspect.isfunction, pair)):
                own, known = (inspect.signature(each).parameters.values() for each in pair)
                known = [each.name for each in known if each.kind == each.POSITIONAL_OR_KEYWORD]
                assert [each.name for each in own][: len(known)] == known, name
                compared += 1
    assert compared > 70


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("fsdp_plugin", lambda: Accelerator(fsdp_plugin=object())),
        ("ignored_modules", lambda: hasten.FullyShardedDataParallelPlugin(ignored_modules="head")),
        ("tp_size=2", lambda: Accelerator(parallelism_config=hasten.ParallelismConfig(tp_size=2))),
        ("which is 1", lambda: Accelerator(parallelism_config=hasten.ParallelismConfig(dp_shard_size=2))),
        ("zero3_init_flag", lambda: hasten.DeepSpeedPlugin(zero3_init_flag=True)),
        ("has an `optimizer`", lambda: Accelerator().prepare(hasten.utils.DummyOptim([]))),
        ("save_on_each_node", lambda: Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))),
        ("rng_types", lambda: Accelerator(rng_types=["torch"])),
        ("wandb", lambda: Accelerator(log_with="wandb", project_dir=".")),
        ("project_dir", lambda: Accelerator(log_with="tensorboard")),
        (
            "power_sgd",
            lambda: Accelerator(kwargs_handlers=[accelerate.DistributedDataParallelKwargs(comm_hook="power_sgd")]),
        ),
        (
            "growth_factor above 1",
            lambda: Accelerator(mixed_precision="fp16", kwargs_handlers=[hasten.GradScalerKwargs(growth_factor=1)]),
        ),
        ("mixed_precision is fp8", lambda: Accelerator(mixed_precision="fp8")),
        ("mixed_precision is `half`", lambda: Accelerator(mixed_precision="half")),
        ("gradient_accumulation_steps is 0", lambda: Accelerator(gradient_accumulation_steps=0)),
        ("bucket_cap_mb", lambda: hasten.DistributedDataParallelKwargs(bucket_cap_mb=5)),
        ("backend", lambda: hasten.PartialState(backend="mpi")),
        ("reduction is `median`", lambda: Accelerator().reduce(torch.ones(1), "median")),
        ("not str", lambda: Accelerator().reduce(["text"])),
        ("exclude_frozen", lambda: Accelerator().save_state("unused", exclude_frozen=True)),
        ("load_state_dict", lambda: Accelerator().register_for_checkpointing(3)),
        ("holds no state", lambda: Accelerator().load_state("/no/such/folder")),
    ],
)
def test_what_cannot_be_done_is_named(words: str, call: Callable[[], Any]) -> None:
    with pytest.raises((NotImplementedError, ValueError, TypeError), match=words):
        call()


def test_trackers_write_what_their_readers_read(tmp_path: Path) -> None:
    class Own(GeneralTracker, list[Any]):
        name, __hash__ = "own", object.__hash__

        def log(self, values: Any, step: int | None = None, **kwargs: Any) -> None:
            self.append((step, kwargs))

    accelerator = Accelerator(log_with=["all", own := Own()], project_dir=tmp_path)
    accelerator.init_trackers("run", {"rate": 0.1})
    for step in 0, 5:
        accelerator.log({"loss": torch.tensor(step / 2), "scores": {"f1": 1}}, step, {"own": {"commit": True}})
    accelerator.end_training()
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(0, 0), (5, 2.5)]
    last = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"step": 5, "loss": 2.5, "scores/f1": 1}
    assert json.loads((tmp_path / "run/hparams.json").read_text()) == {"rate": 0.1}
    assert own == [(0, {"commit": True}), (5, {"commit": True})]


def test_tensorboard_shows_every_run_of_a_project(tmp_path: Path) -> None:
    for loss, steps in enumerate([(0, 1, 2), (3, 4), (1, 2), (3,), (0,)]):
        accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
        accelerator.init_trackers("project")
        for step in steps:
            accelerator.log({"loss": loss}, step)
        accelerator.end_training()

    def shown(run: str) -> list[tuple[int, float]]:
        events = EventAccumulator(str(tmp_path / "project" / run)).Reload()
        return [(event.step, event.value) for event in events.Scalars("loss")]

    assert shown(".") == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]
    assert shown("run-2") == [(1, 2), (2, 2), (3, 3)]
    assert shown("run-3") == [(0, 4)]


def test_a_save_that_fails_leaves_the_earlier_state_and_the_users_files(tmp_path: Path) -> None:
    accelerator = Accelerator()
    model, _ = prepared(accelerator, 300)
    (tmp_path / "notes.txt").touch()
    for _ in range(2):
        saved = nn.init.normal_(model.weight).clone()
        accelerator.save_state(tmp_path)
    nn.init.zeros_(model.weight)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            accelerator.save_state(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    accelerator.load_state(tmp_path)
    assert_close(model.weight, saved, atol=0, rtol=0)
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == [
        "manifest.json",
        "notes.txt",
        "rank-00000.safetensors",
    ]


def test_a_state_must_fit_and_run_no_code(tmp_path: Path) -> None:
    class Opaque:
        def state_dict(self) -> dict[str, Any]:
            return {"call": Path}

        load_state_dict = print

    accelerator, other = Accelerator(), Accelerator()
    prepared(accelerator)
    prepared(other, 4)
    accelerator.save_state(tmp_path)
    with pytest.raises(ValueError, match=r"weight is of shape \[3, 3\] in the checkpoint, and of shape \[4, 4\]"):
        other.load_state(tmp_path)
    accelerator.register_for_checkpointing(Opaque())
    with pytest.raises(ValueError, match="has 0 registered objects, and there are 1"):
        accelerator.load_state(tmp_path)
    with pytest.raises(TypeError, match=r"without running code.*Path"):
        accelerator.save_state(tmp_path)


def test_mixed_precision_gives_fp32_outputs_and_comes_off() -> None:
    accelerator, inputs = Accelerator(mixed_precision="bf16"), torch.randn(4, 3)
    model, _ = prepared(accelerator)
    with accelerator.autocast():
        narrow = nn.functional.linear(inputs, model.weight, model.bias)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert narrow.dtype == torch.bfloat16
    assert_close(model(inputs), narrow.float(), atol=0, rtol=0)
    assert_close(accelerator.unwrap_model(twin, keep_fp32_wrapper=False)(inputs), twin.bias.expand(4, 3))


def test_a_lazy_device_is_marked_after_backward_and_the_update() -> None:
    accelerator, marks = Accelerator(), []
    model, optimizer = prepared(accelerator)
    accelerator.state._step_marker = lambda: marks.append((model.weight.grad is not None, bool(optimizer.state)))
    accelerator.backward(model(torch.ones(3)).sum())
    optimizer.step()
    assert marks == [(True, False), (True, True)]


def test_the_batch_size_shrinks_until_it_fits_and_failed_models_are_freed() -> None:
    accelerator, tried = Accelerator(), {}

    @hasten.find_executable_batch_size(starting_batch_size=10)
    def train(size: int, limit: int) -> int:
        accelerator.free_memory()
        tried[size] = weakref.ref(prepared(accelerator)[0].weight)
        return len(torch.empty(1 << 60 if size > limit else size))

    assert train(8) == 8
    gc.collect()
    assert {size: weight() is not None for size, weight in tried.items()} == {10: False, 9: False, 8: True}
    with pytest.raises(RuntimeError, match="No executable batch size"):
        train(0)


def test_skipping_loads_no_batch_that_it_skips() -> None:
    loaded = []
    loader = DataLoader(torch.arange(10), None, sampler=BatchSampler(range(10), 3, False), collate_fn=loaded.append)
    rest = hasten.skip_first_batches(loader, 2)
    assert (len(rest), len(list(rest)), isinstance(rest, DataLoader)) == (2, 2, True)
    assert [batch.tolist() for batch in loaded] == [[6, 7, 8], [9]]


def test_a_state_loads_into_a_script_that_prepares_less_or_a_further_loader(tmp_path: Path) -> None:
    trainer, scorer = Accelerator(gradient_accumulation_steps=2), Accelerator()
    (model, _), other = prepared(trainer), scorer.prepare(nn.Linear(3, 3))
    trainer.prepare(DataLoader(range(4)))
    with trainer.accumulate(model):
        trainer.backward(model(torch.ones(3)).sum())
        trainer.save_state(tmp_path)
    trainer.prepare(DataLoader(range(2)))
    trainer.load_state(tmp_path)
    scorer.load_state(tmp_path)
    assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_assignments_reach_the_optimizer_and_weights_need_a_prepared_model() -> None:
    accelerator, outside = Accelerator(), nn.Parameter(torch.ones(()))
    model, optimizer = prepared(accelerator)
    optimizer.param_groups = [{**optimizer.param_groups[0], "lr": 0.5}]
    assert optimizer.optimizer.param_groups[0]["lr"] == 0.5
    optimizer.add_param_group({"params": [outside]})
    with pytest.raises(ValueError, match="in no prepared model"):
        accelerator.backward(model(torch.ones(3)).sum() * outside, weight=3)


def test_a_packed_sequence_keeps_its_lengths_on_the_host() -> None:
    (sent,) = hasten.utils.send_to_device([nn.utils.rnn.pack_sequence([torch.ones(2, 1)])], "meta")
    assert (sent.data.is_meta, sent.batch_sizes.tolist()) == (True, [1, 1])
