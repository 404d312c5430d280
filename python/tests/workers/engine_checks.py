"""What libraries use of accelerate's interface, under `--engine hasten` on two processes.

Usage: engine_checks.py FOLDER SHARDING. FOLDER has a state from `accelerates_state.py`.
"""

import contextlib
import copy
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import accelerate
import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate import utils as helpers
from accelerate.state import AcceleratorState, GradientState
from accelerates_state import make_training, train
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

STATE, FOLDER, SHARDING = PartialState(), Path(sys.argv[1]), sys.argv[2]
RANK = STATE.process_index
INPUTS = torch.linspace(-2, 2, 24).reshape(6, 4)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def with_optimizer(accelerator: Accelerator, kind: Any = torch.optim.AdamW) -> tuple[Any, Any]:
    model = make_model()
    return accelerator.prepare(model, kind(model.parameters(), lr=0.1))


def update(accelerator: Accelerator, model: nn.Module, optimizer: Any) -> None:
    with accelerator.accumulate(model):
        accelerator.backward(model(INPUTS.chunk(2)[RANK]).square().mean())
        optimizer.step()
        optimizer.zero_grad()


def reference(updates: int = 1, kind: Any = torch.optim.AdamW) -> nn.Module:
    model = make_model()
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(updates):
        optimizer.zero_grad()
        model(INPUTS).square().mean().backward()
        optimizer.step()
    return model


def check_the_states_describe_the_latest_accelerator() -> None:
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=3)
    state = AcceleratorState()
    assert (state.mixed_precision, state.num_processes, GradientState().num_steps) == ("bf16", 2, 3)
    assert (state.fsdp_plugin is not None) == (state.distributed_type == "FSDP") == (SHARDING != "none")
    ends = [accelerator.gradient_state.end_of_dataloader for _ in accelerator.prepare(DataLoader(range(5)))]
    assert ends == [False, False, True]
    AcceleratorState._reset_state(reset_partial_state=True)
    assert not accelerate.state.is_initialized()
    assert accelerator.reduce(torch.ones(1), "none").item() == 2
    PartialState()


def check_nested_main_process_first() -> None:
    file = FOLDER / "first"
    with STATE.main_process_first(), STATE.local_main_process_first():
        time.sleep(0.2 * (RANK == 0))
        with file.open("a") as opened:
            opened.write(str(RANK))
    STATE.wait_for_everyone()
    assert file.read_text() == "01"


class Rotating(BatchSampler):
    first = 0

    def set_epoch(self, epoch: int) -> None:
        self.first = epoch

    def __iter__(self) -> Any:
        return ([self.first + index] for index in range(len(self)))


def check_a_samplers_own_epoch_is_kept() -> None:
    accelerator, sampler = Accelerator(), Rotating(range(6), 1, False)
    sampler.set_epoch(7)
    loader = accelerator.prepare(DataLoader(range(20), batch_sampler=sampler))
    assert len(loader.batch_sampler) == len(loader) == 3

    def first() -> int:
        return min(batch.item() for batch in loader) - RANK

    assert first() == 7
    for _ in range(2):
        sampler.set_epoch(5)
        assert first() == 5
    assert first() == 6
    loader.set_epoch(2)
    assert (sampler.first, first()) == (2, 2)

    inner = DistributedSampler(range(8), 1, 0)
    loader = accelerator.prepare(DataLoader(range(8), sampler=inner))
    inner.set_epoch(5)
    expected = list(inner)[RANK::2]
    assert [batch.item() for batch in loader] == expected


def check_a_sampler_without_a_generator_shuffles_alike_on_all() -> None:
    accelerator = Accelerator(dataloader_config=helpers.DataLoaderConfiguration(use_seedable_sampler=True))
    loader = accelerator.prepare(DataLoader(range(20), sampler=SubsetRandomSampler(range(20))))
    torch.manual_seed(RANK)
    assert sorted(accelerator.gather(torch.cat(list(loader))).tolist()) == list(range(20))


def check_accelerates_own_loaders_run_on_the_state() -> None:
    accelerator = Accelerator()
    loader = accelerate.data_loader.prepare_data_loader(DataLoader(range(7), batch_size=2))
    assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == list(range(7))
    assert [batch.tolist() for batch in accelerate.skip_first_batches(loader, 1)] == [[[4, 5]], [[6, 0]]][RANK]


def check_plugins_choose_the_sharding() -> None:
    choices = [
        (False, {"fsdp_plugin": helpers.FullyShardedDataParallelPlugin(sharding_strategy="NO_SHARD")}),
        (True, {"fsdp_plugin": helpers.FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=False)}),
        (True, {"fsdp_plugin": helpers.FullyShardedDataParallelPlugin()}),
        (False, {"deepspeed_plugin": helpers.DeepSpeedPlugin(zero_stage=0)}),
        (True, {"deepspeed_plugin": helpers.DeepSpeedPlugin(zero_stage=1)}),
        (True, {"parallelism_config": accelerate.ParallelismConfig(dp_shard_size=2)}),
        (False, {"parallelism_config": accelerate.ParallelismConfig(dp_replicate_size=2)}),
    ]
    # All are made first, so that each must keep its own choice.
    for is_sharded, accelerator in [(is_sharded, Accelerator(**options)) for is_sharded, options in choices]:
        model, optimizer = with_optimizer(accelerator)
        update(accelerator, model, optimizer)
        assert (sum(tensor.numel() for tensor in optimizer.tensors()) < 43) == is_sharded
        assert (accelerator.distributed_type == "FSDP") == is_sharded
        assert_close(model.state_dict(), reference().state_dict())


def check_a_deepspeed_config_is_honoured() -> None:
    schedule = {"warmup_min_lr": 0.05, "warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"}
    config = {
        "zero_optimization": {"stage": 2},
        "gradient_clipping": 0.01,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "SGD", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": schedule},
    }
    accelerator, model = Accelerator(deepspeed_plugin=helpers.DeepSpeedPlugin(config)), make_model()
    optimizer = helpers.DummyOptim(model.parameters(), lr=0.45)
    scheduler = helpers.DummyScheduler(optimizer, warmup_num_steps=4)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    moves = []
    for _ in range(8):
        before = copy.deepcopy(model.state_dict())
        update(accelerator, model, optimizer)
        scheduler.step()
        moves.append(
            helpers.reduce(nn.utils.get_total_norm([it - before[key] for key, it in model.state_dict().items()]))
        )
    assert_close(torch.stack(moves), 0.01 * torch.tensor([0, 0.05, 0, 0.05, 0, 0.15, 0, 0.25]), atol=1e-6, rtol=0)


def check_automatic_clipping_is_1_and_a_stage_alone_clips_nothing() -> None:
    def first_move(plugin: Any) -> float:
        accelerator = Accelerator(deepspeed_plugin=plugin)
        model, optimizer = with_optimizer(accelerator, torch.optim.SGD)
        accelerator.backward(100 * model(INPUTS).square().mean())
        optimizer.step()
        before = make_model().state_dict()
        return nn.utils.get_total_norm([it - before[key] for key, it in model.state_dict().items()]).item()

    automatic = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}
    assert first_move(helpers.DeepSpeedPlugin(automatic)) == pytest.approx(0.1, rel=1e-4)
    assert first_move(helpers.DeepSpeedPlugin(zero_stage=2)) > 1


def check_a_communication_hook_rounds_the_gradients() -> None:
    hook = helpers.DistributedDataParallelKwargs(comm_hook=helpers.DDPCommunicationHookType.BF16)
    accelerator = Accelerator(kwargs_handlers=[hook])
    model, optimizer = with_optimizer(accelerator, torch.optim.SGD)
    update(accelerator, model, optimizer)
    gap = (model.state_dict()["0.weight"] - reference(kind=torch.optim.SGD)[0].weight).abs().max()
    assert 1e-6 < gap < 1e-3


def check_the_loss_scale_follows_its_options() -> None:
    options = helpers.GradScalerKwargs(init_scale=8, growth_factor=3, growth_interval=2)
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[options])
    model, optimizer = with_optimizer(accelerator)
    for _ in range(3):
        update(accelerator, model, optimizer)
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(accelerator.scaler.state_dict())
    assert (theirs.get_scale(), theirs.state_dict()["_growth_tracker"]) == (24, 1)
    accelerator.scaler.load_state_dict(theirs.state_dict() | {"scale": 5.0})
    assert accelerator.scaler.get_scale() == 5


def check_hooks_take_over_a_models_weights() -> None:
    accelerator, folder = Accelerator(), FOLDER / "hooked"
    model = make_model()
    model[0].requires_grad_(False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model[2].parameters()))

    def save(models: list[Any], weights: list[Any], output_dir: str) -> None:
        assert models == [model]
        if accelerator.is_main_process:
            torch.save(weights.pop(), Path(output_dir, "own.pt"))

    def load(models: list[Any], input_dir: str) -> None:
        models.pop().load_state_dict(torch.load(Path(input_dir, "own.pt")))

    accelerator.register_save_state_pre_hook(save)
    handle = accelerator.register_load_state_pre_hook(load)
    update(accelerator, model, optimizer)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    update(accelerator, model, optimizer)
    expected = copy.deepcopy(model.state_dict())
    accelerator.load_state(folder)
    update(accelerator, model, optimizer)
    assert_close(model.state_dict(), expected, atol=0, rtol=0)
    handle.remove()
    with pytest.raises(ValueError, match=r"0\.weight is absent in the checkpoint"):
        accelerator.load_state(folder)
    accelerator.load_state(folder, strict=False)


def check_a_folder_for_each_rank_is_explained() -> None:
    accelerator = Accelerator()
    with_optimizer(accelerator)
    accelerator.save_state(FOLDER / "own-0")
    accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match="rank 1 does not find the state"):
        accelerator.load_state(FOLDER / f"own-{RANK}")


def check_accelerates_state_resumes() -> None:
    accelerator = Accelerator()
    training = make_training(accelerator)
    accelerator.load_state(FOLDER / "theirs")
    assert_close(train(accelerator, *training), torch.load(FOLDER / "theirs/continued.pt"), atol=1e-6, rtol=0)


def check_the_main_process_may_act_alone() -> None:
    accelerator, folder = Accelerator(), FOLDER / "alone"
    model, optimizer = with_optimizer(accelerator)
    for updates, wait in enumerate([accelerator.wait_for_everyone, torch.distributed.barrier, lambda: None], 1):
        update(accelerator, model, optimizer)
        if accelerator.is_main_process:
            assert_close(model.state_dict(), reference(updates).state_dict())
            assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (5, 4)
            expected = reference(updates)
            with torch.no_grad():
                assert_close(model(INPUTS), expected(INPUTS))
            # With gradients on, it could not be told from the next update's forward pass, so the others must wait.
            if updates < 3:
                assert_close(model(INPUTS), expected(INPUTS))
            accelerator.save_state(folder)
        wait()
    update(accelerator, model, optimizer)
    with warnings.catch_warnings(record=True) as caught:
        accelerator.load_state(folder)
    assert ["keeps its random state" in str(it.message) for it in caught] == [True] * RANK
    update(accelerator, model, optimizer)
    assert_close(model.state_dict(), reference(4).state_dict())


def check_what_one_rank_cannot_do_alone_is_refused() -> None:
    accelerator = Accelerator()
    model, _ = with_optimizer(accelerator)
    for rank, action, words in [
        (0, lambda: model[0].weight.zero_(), "rank 0 has changed a fully sharded parameter"),
        (1, lambda: model(INPUTS), "rank 1 reads or runs a sharded model where rank 0 does not"),
    ]:
        with (
            pytest.raises(RuntimeError, match=words) if SHARDING == "full" else contextlib.nullcontext(),
            torch.no_grad(),
        ):
            if rank == RANK:
                action()
            accelerator.wait_for_everyone()


def check_a_backward_pass_on_one_rank_is_named() -> None:
    if SHARDING == "none":
        return
    accelerator = Accelerator()
    model, _ = with_optimizer(accelerator)
    loss = model(INPUTS).sum()
    with pytest.raises(RuntimeError, match="rank 1 begins a backward pass, and rank 0 has gone on to"):
        accelerator.backward(loss) if RANK == 1 else accelerator.wait_for_everyone()
    if SHARDING == "full":
        model, _ = with_optimizer(accelerator)
        if RANK == 0:
            with pytest.raises(RuntimeError, match="rank 0 ran a fully sharded block that other ranks did not"):
                accelerator.backward(model(INPUTS).sum())
        accelerator.wait_for_everyone()


def check_a_second_accelerator_keeps_the_precision() -> None:
    Accelerator(mixed_precision="bf16")
    assert Accelerator().mixed_precision == "bf16"


def check_uneven_inputs_end_with_one_model() -> None:
    accelerator = Accelerator()
    model, optimizer = with_optimizer(accelerator)
    loader = accelerator.prepare(DataLoader(INPUTS[:3]))
    if SHARDING != "none":
        with pytest.raises(ValueError, match="without sharding"), accelerator.join_uneven_inputs([model]):
            pass
        return
    with accelerator.join_uneven_inputs([model], even_batches=False):
        assert len(loader) == 2 - RANK
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
    expected = make_model()
    plain = torch.optim.AdamW(expected.parameters(), lr=0.1)
    for batch in INPUTS[:3].split(2):
        plain.zero_grad()
        (expected(batch).sum() / 2).backward()
        plain.step()
    assert len(loader) == 2
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def check_a_model_is_compiled_in_place() -> None:
    accelerator = Accelerator(dynamo_backend="eager")
    model, optimizer = with_optimizer(accelerator)
    assert model._compiled_call_impl is not None
    update(accelerator, model, optimizer)
    assert_close(model.state_dict(), reference().state_dict())


def check_each_rank_writes_a_profile() -> None:
    options = accelerate.ProfileKwargs(activities=["cpu"], output_trace_dir=str(FOLDER / "traces"))
    with Accelerator(kwargs_handlers=[options]).profile():
        make_model()(INPUTS)
    for rank in (0, 1):
        events = json.loads((FOLDER / f"traces/profile_{rank}.json").read_text())["traceEvents"]
        assert any(event.get("name") == "aten::tanh" for event in events)


def check_accelerates_trackers_are_used() -> None:
    accelerator = Accelerator(log_with=["tensorboard", "jsonl"], project_dir=FOLDER / "logs")
    accelerator.init_trackers("run", {"lr": 0.1}, init_kwargs={"tensorboard": {"filename_suffix": ".own"}})
    accelerator.log({"loss": 1.5}, step=0)
    accelerator.end_training()
    if accelerator.is_main_process:
        assert isinstance(accelerator.get_tracker("tensorboard"), accelerate.tracking.TensorBoardTracker)
        assert any(b"loss" in file.read_bytes() for file in FOLDER.glob("logs/run/events*.own"))
        assert "1.5" in (FOLDER / "logs/run/metrics.jsonl").read_text()
    with pytest.raises(NotImplementedError, match="not installed"):
        Accelerator(log_with="swanlab")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        AcceleratorState._reset_state()
        check()
        STATE.wait_for_everyone()
        STATE.print("passed", name)
