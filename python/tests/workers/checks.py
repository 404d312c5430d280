"""Checks that hold on any number of processes and with any sharding. Every process runs each, in order."""

import contextlib
import copy
import pickle
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from hasten import Accelerator, DataLoaderConfiguration, LocalSGD, PartialState, set_seed
from hasten.tracking import GeneralTracker, on_main_process
from hasten.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

STATE, FOLDER, SHARDING = PartialState(), Path(sys.argv[1]), sys.argv[2]
RANK, SIZE = STATE.process_index, STATE.num_processes


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear, self.gain = nn.LayerNorm(width), nn.Linear(width, width), nn.Parameter(torch.ones(()))

    def forward(self, state: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"state": state + self.gain * self.linear(self.norm(state)).tanh()}


class Net(nn.Module):
    """It has tied, frozen and unused parameters, a block that runs twice, and sizes that nothing divides."""

    def __init__(self, width: int = 7, dropout: float = 0, reentrant: bool | None = None) -> None:
        super().__init__()
        self.table, self.blocks = nn.Embedding(11, width), nn.ModuleList(Block(width) for _ in range(4))
        self.dropout, self.head, self.reentrant = nn.Dropout(dropout), nn.Linear(width, 11, bias=False), reentrant
        self.head.weight = self.table.weight
        self.blocks[1].norm.requires_grad_(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        state = self.table(tokens)
        for number in 0, 1, 2, 0:
            run = lambda state, block=self.blocks[number]: block(state)["state"]  # noqa: E731
            state = run(state) if self.reentrant is None else checkpoint(run, state, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(self.dropout(state)) / state.shape[1], (tokens * 3) % 11)


def tokens_of(step: int, rank: int, length: int = 5) -> torch.Tensor:
    return torch.randint(11, (length,), generator=torch.Generator().manual_seed(step * 100 + rank))


def start(accelerator: Accelerator, rule: Callable[..., Any] = torch.optim.SGD, **options: Any) -> tuple[Any, ...]:
    """A prepared model and optimizer, and a plain copy of each."""
    set_seed(0)
    model = Net(**options)
    plain = copy.deepcopy(model)
    return *accelerator.prepare(model, rule(model.parameters(), 0.05)), plain, rule(plain.parameters(), 0.05)


def follows_one_process(rule: Callable[..., Any] = torch.optim.SGD, order: float = 2, **options: Any) -> None:
    accelerator = Accelerator()
    model, optimizer, plain, plain_optimizer = start(accelerator, rule, **options)
    for step in range(3):
        accelerator.backward(model(tokens_of(step, RANK)))
        plain(torch.cat([tokens_of(step, rank) for rank in range(SIZE)])).backward()
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.2, order)
        assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.2, order), atol=0, rtol=1e-3)
        for each in optimizer, plain_optimizer:
            each.step()
        model.zero_grad()
        plain.zero_grad()
    assert_close(accelerator.get_state_dict(model), plain.state_dict(), atol=1e-5, rtol=1e-4)


def check_training_follows_one_process() -> None:
    follows_one_process()
    follows_one_process(lambda weights, rate: torch.optim.Adagrad(weights, rate, initial_accumulator_value=0.1))
    follows_one_process(lambda weights, rate: torch.optim.Adam(weights, rate, eps=1e-3, fused=True), float("inf"))


def check_gradients_in_several_messages_and_recomputed_blocks() -> None:
    follows_one_process(width=1201, reentrant=True)
    follows_one_process(reentrant=False)


def check_each_process_holds_only_its_share() -> None:
    accelerator = Accelerator()
    model, optimizer, plain, _ = start(accelerator, torch.optim.AdamW, width=60)
    during = []
    model.blocks[2].linear.register_forward_hook(
        lambda *_: during.append([getattr(it.linear.weight, "local", it.linear.weight).numel() for it in model.blocks])
    )
    accelerator.backward(model(tokens_of(0, RANK)))
    optimizer.step()
    used = sum(it.numel() for it in plain.parameters() if it.requires_grad) - sum(
        it.numel() for it in Block(60).parameters()
    )
    held = sum(getattr(state["exp_avg"], "local", state["exp_avg"]).numel() for state in optimizer.state.values())
    assert held == pytest.approx(used if SHARDING == "none" else used / SIZE, rel=0.01)
    share = 3600 // SIZE if SHARDING == "full" else 3600
    assert during[0] == [share, share, 3600, share]


def check_weights_give_the_exact_token_mean() -> None:
    for steps in 3, 1:
        accelerator = Accelerator(gradient_accumulation_steps=steps)
        model, optimizer, plain, plain_optimizer = start(accelerator)
        for update in range(2):
            parts = [
                [tokens_of(update * 3 + at, rank, 1 + 4 * at + 7 * rank) for at in range(3)] for rank in range(SIZE)
            ]
            for part in parts[RANK]:
                with accelerator.accumulate(model):
                    accelerator.backward(model(part), weight=torch.tensor(len(part)))
            plain(torch.cat([part for own in parts for part in own])).backward()
            for each in optimizer, plain_optimizer:
                each.step()
                each.zero_grad()
        assert_close(accelerator.get_state_dict(model), plain.state_dict(), atol=1e-6, rtol=1e-5)
    accelerator.backward(model(tokens_of(0, RANK)), weight=5)
    with pytest.raises(ValueError, match="some have none"):
        accelerator.backward(model(tokens_of(0, RANK)))


def check_mixed_precision_stays_near_fp32() -> None:
    for precision in "bf16", "fp16":
        accelerator = Accelerator(mixed_precision=precision)
        model, optimizer, plain, _ = start(accelerator)
        types = []
        model.head.register_forward_hook(lambda _, __, output, types=types: types.append(output.dtype))
        accelerator.backward(model(tokens_of(0, RANK)))
        plain(torch.cat([tokens_of(0, rank) for rank in range(SIZE)])).backward()
        norms = accelerator.clip_grad_norm_(model.parameters(), 9), nn.utils.clip_grad_norm_(plain.parameters(), 9)
        assert_close(*norms, atol=0, rtol=0.03)
        optimizer.step()
        assert types == [torch.bfloat16 if precision == "bf16" else torch.float16]
        assert not accelerator.optimizer_step_was_skipped


def check_an_overflow_on_one_process_skips_the_step_on_all() -> None:
    accelerator = Accelerator(mixed_precision="fp16")
    model, optimizer, plain, _ = start(accelerator)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.backward(model(tokens_of(0, RANK)) * (1e6 if accelerator.is_last_process else 1))
    optimizer.step()
    scheduler.step()
    assert (accelerator.optimizer_step_was_skipped, scheduler.last_epoch) == (True, 0)
    assert accelerator.scaler.get_scale() == 32768
    assert_close(accelerator.get_state_dict(model), plain.state_dict(), atol=0, rtol=0)


def check_fp16_unscales_each_of_two_optimizers_once() -> None:
    for unscales_all in False, True:
        accelerator = Accelerator(mixed_precision="fp16")
        (first, first_optimizer, *_), (second, optimizer, plain, plain_optimizer) = (
            start(accelerator),
            start(accelerator),
        )
        accelerator.backward(first(tokens_of(0, 0)))
        if unscales_all:
            accelerator.unscale_gradients()
        accelerator.clip_grad_value_(first.parameters(), 0.01)
        first_optimizer.step()
        first_optimizer.zero_grad()
        moves = [(it - plain.state_dict()[name]).abs().max() for name, it in accelerator.get_state_dict(first).items()]
        assert max(moves).item() == pytest.approx(0.05 * 0.01, rel=1e-2)
        accelerator.backward(second(tokens_of(0, 0)), weight=4096)
        plain(tokens_of(0, 0)).backward()
        optimizer.step()
        plain_optimizer.step()
        assert_close(accelerator.get_state_dict(second), plain.state_dict(), atol=1e-4, rtol=1e-3)


def check_a_changed_model_is_taken_up_or_refused() -> None:
    accelerator = Accelerator()
    model, *_ = start(accelerator)
    set_seed(RANK)
    model.head = nn.Linear(7, 11)
    model.register_buffer("noise", torch.randn(3), persistent=False)
    if SHARDING != "none":
        with pytest.raises(ValueError, match="have changed since it was sharded"):
            accelerator.prepare(model)
        model.table.weight.data = model.table.weight.data.clamp(-1, 1)
        with pytest.raises(RuntimeError, match="Change it in place"):
            accelerator.backward(model(tokens_of(0, RANK)))
        return
    accelerator.backward(accelerator.prepare(model)(tokens_of(0, RANK)))
    for tensor in model.head.weight, model.head.weight.grad, model.table.weight.grad, model.noise:
        copies = accelerator.gather(tensor.detach()[None])
        assert (copies == copies[0]).all()
    with pytest.raises(RuntimeError, match="Prepare it again") if SIZE > 1 else contextlib.nullcontext():
        accelerator.backward(model.double()(tokens_of(0, RANK)))


def check_metrics_have_each_row_once() -> None:
    accelerator = Accelerator()

    def gathered(loader: DataLoader, rows_of: Callable[[Any], Any]) -> list[Any]:
        return torch.cat([accelerator.gather_for_metrics(rows_of(it)) for it in accelerator.prepare(loader)]).tolist()

    assert len(gathered(DataLoader(torch.ones(13), 4), lambda batch: batch.mean().repeat(4))) == 13
    assert set(gathered(DataLoader(list(torch.arange(20).view(5, 4)), None), lambda batch: batch)) == set(range(20))
    if SIZE == 1:
        assert gathered(DataLoader(torch.arange(15).view(5, 3), 4), torch.flatten) == list(range(15))


def check_code_runs_on_the_chosen_processes() -> None:
    class Own(GeneralTracker):
        rank = on_main_process(lambda _: RANK)

    assert Own().rank() == (0 if RANK == 0 else None)
    for decorate, chosen in (STATE.on_main_process, 0), (STATE.on_last_process, SIZE - 1):
        assert decorate(lambda: RANK)() == (RANK if chosen == RANK else None)
    assert pickle.loads(pickle.dumps(Accelerator())).process_index == RANK


class Log(list[Any]):
    def state_dict(self) -> dict[str, Any]:
        return {"entries": list(self), "best": numpy.float32(1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self[:] = state["entries"]


def shuffled_run(seed: int, save_after: int | None, resumes: bool, is_stateful: bool) -> tuple[Log, Any]:
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=is_stateful))
    model, optimizer, *_ = start(accelerator, torch.optim.AdamW, dropout=0.3)
    set_seed(seed, device_specific=True)
    loader, log = accelerator.prepare(DataLoader(range(8 * SIZE - 1), 2, shuffle=True)), Log()
    accelerator.register_for_checkpointing(log)
    if resumes:
        accelerator.load_state(FOLDER / "shuffled")
    first_epoch, done = divmod(len(log), 4)
    for epoch in range(first_epoch, 3):
        for batch in accelerator.skip_first_batches(loader, done * (epoch == first_epoch and not is_stateful)):
            accelerator.backward(model(batch % 11))
            optimizer.step()
            optimizer.zero_grad()
            log.append((batch.tolist(), random.random(), numpy.random.rand()))
            if len(log) == save_after:
                accelerator.save_state(FOLDER / "shuffled")
    return log, accelerator.get_state_dict(model)


def check_a_shuffled_run_with_dropout_resumes_to_the_bit() -> None:
    for step, is_stateful in (5, False), (7, True), (4, False):
        log, weights = shuffled_run(1, step, False, is_stateful)
        resumed_log, resumed_weights = shuffled_run(2, None, True, is_stateful)
        assert resumed_log == log
        assert log[0][0] != log[4][0]
        assert_close(resumed_weights, weights, atol=0, rtol=0)


def check_a_state_of_any_topology_goes_on_alike() -> None:
    """Each job leaves a state, and takes up those of the jobs before it."""
    accelerator = Accelerator()
    model, optimizer, plain, plain_optimizer = start(accelerator, lambda *given: torch.optim.AdamW(*given, eps=1e-3))

    def step(model: nn.Module, optimizer: Any, number: int) -> None:
        model(tokens_of(number, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for number in range(4):
        step(plain, plain_optimizer, number)
    step(model, optimizer, 0)
    step(model, optimizer, 1)
    accelerator.save_state(FOLDER.parent / f"left-by-{SIZE}-{SHARDING}")
    for left in sorted(FOLDER.parent.glob("left-by-*")):
        accelerator.load_state(left)
        step(model, optimizer, 2)
        step(model, optimizer, 3)
        assert_close(accelerator.get_state_dict(model), plain.state_dict(), atol=1e-5, rtol=1e-5)


def check_a_damaged_state_is_passed_over_and_old_ones_go() -> None:
    project = ProjectConfiguration(FOLDER, automatic_checkpoint_naming=True, total_limit=2)
    accelerator, log = Accelerator(project_config=project), Log()
    start(accelerator)
    accelerator.register_for_checkpointing(log)
    for number in range(3):
        log.append(number)
        newest = accelerator.save_state()
        accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        assert sorted(path.name for path in newest.parent.iterdir()) == ["checkpoint_1", "checkpoint_2"]
        file = max(newest.rglob("*.safetensors"), key=lambda path: len(path.parts))
        content = bytearray(file.read_bytes())
        content[-9] ^= 1
        file.write_bytes(content)
    accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match="damaged"):
        accelerator.load_state(newest)
    with pytest.warns(match="damaged"):
        accelerator.load_state()
    assert (log, accelerator.save_state().name) == ([0, 1], "checkpoint_3")


def check_the_main_process_may_save_alone_unless_sharded() -> None:
    accelerator = Accelerator()
    model, optimizer, plain, _ = start(accelerator)
    if accelerator.is_main_process or SHARDING != "none":
        accelerator.save_state(FOLDER / "alone")
    accelerator.backward(model(tokens_of(0, RANK)))
    optimizer.step()
    with pytest.warns(match="keeps its random state") if RANK and SHARDING == "none" else contextlib.nullcontext():
        accelerator.load_state(FOLDER / "alone")
    assert_close(accelerator.get_state_dict(model), plain.state_dict(), atol=0, rtol=0)


def check_torch_distributed_is_ready() -> None:
    total = torch.ones(())
    if SIZE > 1:
        torch.distributed.all_reduce(total)
    assert total == SIZE


def check_whole_weights_load_and_save() -> None:
    accelerator = Accelerator()
    model, *_ = start(accelerator)
    other = Net()
    model.load_state_dict(other.state_dict())
    with torch.no_grad():
        assert_close(model(tokens_of(0, RANK)), other(tokens_of(0, RANK)))
    accelerator.save_model(model, FOLDER / "model")
    accelerator.wait_for_everyone()
    expected = {name: tensor for name, tensor in other.state_dict().items() if name != "head.weight"}
    assert_close(load_file(FOLDER / "model/model.safetensors"), expected, atol=0, rtol=0)


def check_the_main_process_goes_first() -> None:
    with STATE.main_process_first():
        assert (FOLDER / "cache").exists() != STATE.is_main_process
        (FOLDER / "cache").touch()


def check_refusals() -> None:
    accelerator, is_sharded = Accelerator(), SHARDING != "none"

    def refused(condition: bool, words: str) -> Any:
        return pytest.raises(Exception, match=words) if condition else contextlib.nullcontext()

    with refused(SIZE > 1, r"rank \d has weight \(float32 \[[23], 2\], trained\), where rank 0 has weight"):
        accelerator.prepare(nn.Linear(2, 1 + RANK))
    model = accelerator.prepare(Net())
    accelerator.backward(model(tokens_of(0, RANK)))
    with refused(is_sharded, "only a prepared optimizer"):
        torch.optim.SGD(model.parameters()).step()
    with refused(is_sharded, "cannot shard Adafactor"):
        accelerator.prepare(torch.optim.Adafactor(model.parameters()))
    with refused(is_sharded, "without sharding"):
        LocalSGD(accelerator, model, 2)
    with refused(SHARDING == "full", "create_graph"):
        torch.autograd.grad(model(tokens_of(0, RANK)), model.table.weight, create_graph=True)
    model.zero_grad()
    with refused(SHARDING == "full", "cannot be copied"):
        copy.deepcopy(model)
    model.blocks[1].norm.requires_grad_(True)
    with refused(is_sharded, "requires_grad of blocks.1.norm.weight has changed"):
        accelerator.backward(model(tokens_of(0, RANK)))
        thawed = accelerator.gather(model.blocks[1].norm.weight.grad[None])
        assert (thawed == thawed[0]).all()


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        STATE.print("passed", name)
