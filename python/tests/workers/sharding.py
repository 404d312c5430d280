"""Programs that touch parameters, gradients and optimizers directly. Each also runs under PyTorch's own DDP.

Usage: sharding.py FOLDER SHARDING [CHECK...]. hasten's side is on the process's device, and DDP's always on the CPU.
"""

import contextlib
import copy
import io
import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from hasten import Accelerator, DistributedDataParallelKwargs, PartialState
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

STATE, FOLDER, SHARDING = PartialState(), Path(sys.argv[1]), sys.argv[2]
RANK, DEVICE, IS_SHARDED = STATE.process_index, STATE.device, SHARDING != "none"
# On a GPU, the default group takes no tensors from the host.
HOST_GROUP = torch.distributed.new_group(backend="gloo")


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear, self.gain = nn.LayerNorm(width), nn.Linear(width, width), nn.Parameter(torch.ones(()))

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return state + self.gain * self.linear(self.norm(state)).tanh()


class Net(nn.Module):
    """Two processes divide none of its sizes, and one of them has nothing of `gain`."""

    def __init__(self, width: int = 7, reentrant: bool | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(5, width), nn.ModuleList(Block(width) for _ in range(3))
        self.head, self.reentrant = nn.Linear(width, 3), reentrant

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        state = self.first(inputs.to(self.device)).float()
        for block in self.blocks:
            state = block(state) if self.reentrant is None else checkpoint(block, state, use_reentrant=self.reentrant)
        return self.head(state).float().square().mean()


def batch(step: int) -> torch.Tensor:
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step * 10 + RANK))


@dataclass
class Side:
    """The library that a program runs under: hasten, or without an accelerator PyTorch's DDP."""

    accelerator: Accelerator | None

    def prepare(self, thing: Any) -> Any:
        if self.accelerator:
            return self.accelerator.prepare(thing)
        return DistributedDataParallel(thing, process_group=HOST_GROUP) if isinstance(thing, nn.Module) else thing

    def start(self, net: Net, rule: Callable[..., Any] = torch.optim.SGD, **options: Any) -> tuple[Any, Any]:
        optimizer = rule(net.parameters(), 0.05, **options)
        return self.prepare(net), self.prepare(optimizer)


def plain(value: Any) -> Any:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def agrees_with_ddp(program: Callable[[Side, Net], Any]) -> None:
    """In the final weights, and in whatever the program returns."""
    results = []
    for side in Side(Accelerator()), Side(None):
        net = Net()
        results.append((program(side, net), net.state_dict()))
    assert_close(*results, atol=1e-5, rtol=1e-4, check_device=False)


def agrees_with_this_before_each_step(change: Callable[[Net, Any], Any]) -> None:
    def program(side: Side, net: Net) -> list[Any]:
        model, optimizer = side.start(net, momentum=0.9)
        results = []
        for step in range(3):
            model(batch(step)).backward()
            results.append(change(net, optimizer))
            optimizer.step()
            optimizer.zero_grad()
        return results

    agrees_with_ddp(program)


def train(model: nn.Module, *optimizers: Any, steps: range = range(3)) -> None:
    for step in steps:
        model(batch(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def refused(condition: bool, words: str) -> Any:
    return pytest.raises(Exception, match=words) if condition else contextlib.nullcontext()


def check_torchs_own_clipping() -> None:
    clip = nn.utils.clip_grad_norm_
    agrees_with_this_before_each_step(lambda net, _: clip(net.parameters(), 0.1))
    agrees_with_this_before_each_step(lambda net, _: clip(net.parameters(), 0.01, float("inf"), foreach=False))
    agrees_with_this_before_each_step(lambda _, optimizer: clip(optimizer.param_groups[0]["params"], 0.1, 1))
    agrees_with_this_before_each_step(lambda net, _: nn.utils.clip_grad_value_(net.parameters(), 0.01))
    agrees_with_this_before_each_step(lambda net, _: nn.utils.get_total_norm([it.grad for it in net.parameters()]))
    agrees_with_this_before_each_step(lambda net, _: nn.utils.get_total_norm(list(net.parameters())))

    def with_a_plain_tensor(net: Net, _: Any) -> list[torch.Tensor]:
        other = torch.ones(2, device=net.device, requires_grad=True)
        other.sum().backward()
        return [clip([*net.parameters(), other], 0.1), other.grad]

    agrees_with_this_before_each_step(with_a_plain_tensor)


def check_each_way_to_clear_gradients() -> None:
    def set_to_none(net: Net, _: Any) -> None:
        for parameter in net.parameters():
            parameter.grad = None

    def fill_with_zeros(net: Net, _: Any) -> None:
        for parameter in net.parameters():
            parameter.grad = torch.zeros_like(parameter)

    ways = [
        set_to_none,
        fill_with_zeros,
        lambda net, _: net.zero_grad(),
        lambda net, _: net.zero_grad(set_to_none=False),
        lambda net, _: net.blocks.zero_grad(),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda _, optimizer: getattr(optimizer, "optimizer", optimizer).zero_grad(),
        lambda *_: None,
    ]
    for clear in ways:

        def program(side: Side, net: Net, clear: Any = clear) -> None:
            model, optimizer = side.start(net)
            for step in range(3):
                with model.no_sync():
                    model(batch(step + 10)).backward()
                model(batch(step)).backward()
                optimizer.step()
                clear(net, optimizer)

        agrees_with_ddp(program)


def check_changes_to_gradients() -> None:
    def change(net: Net, _: Any) -> None:
        for parameter in net.parameters():
            parameter.grad.mul_(3)
            parameter.grad.data.add_(parameter.data, alpha=0.1)
            parameter.grad /= parameter.grad.norm() + 1
            parameter.grad = parameter.grad.clamp(-0.1, 0.1) * 2
            parameter.grad += 0.01 * torch.randn(parameter.shape).to(net.device)
        for layer in net.first, net.blocks[1].linear:
            layer.weight.grad[2] = 0
            layer.weight.grad -= layer.weight.grad.mean(dim=1, keepdim=True)
            layer.bias.grad = torch.arange(7.0, device=net.device)
        net.blocks[0].norm.weight.grad = net.head.bias.grad = None
        if DEVICE.type == "cpu":
            torch.distributed.all_reduce(net.head.weight.grad)

    agrees_with_this_before_each_step(change)
    with refused(IS_SHARDED, "view of a sharded tensor"):
        agrees_with_this_before_each_step(lambda net, _: net.head.weight.grad.view(-1)[:2].zero_())


def check_weights_that_are_swapped_out_come_back() -> None:
    net = Accelerator().prepare(Net())
    expected = net(batch(0)).item()
    kept = [parameter.data for parameter in net.parameters()]
    for parameter in net.parameters():
        parameter.data = torch.zeros(parameter.shape, device=DEVICE)
    assert net(batch(0)).item() == 0
    for parameter, values in zip(net.parameters(), kept, strict=True):
        parameter.data = values
    assert net(batch(0)).item() == expected


def check_writes_that_would_miss_a_shard() -> None:
    net = Accelerator().prepare(Net())
    state = net.state_dict()
    for tensor in state.values():
        tensor.zero_()
    net.load_state_dict(state)
    assert net(batch(0)).item() == 0
    with refused(SHARDING == "full", "changed in a state dict"):
        net.state_dict()["blocks.0.linear.weight"].add_(1)
        net(batch(0))
    with refused(SHARDING == "full", "rank 1 has changed"):
        if RANK == 1:
            net.blocks[0].gain.data.fill_(2)
        net.state_dict()
    if DEVICE.type == "cpu":
        assert net.blocks[0].linear.weight.detach().numpy().flags.writeable == (SHARDING != "full")


def check_reading_gradients_and_weights() -> None:
    def read(net: Net, _: Any) -> list[Any]:
        gradients = [parameter.grad for parameter in net.parameters()]
        weight = net.blocks[0].linear.weight
        # A simulated device cannot take a view in inference mode.
        with torch.inference_mode() if DEVICE.type == "cpu" else torch.no_grad():
            row = weight[1].tolist()
        return [
            torch.cat([gradient.flatten() for gradient in gradients]),
            sum(gradient.pow(2).sum().item() for gradient in gradients),
            [gradient.data.norm(2).item() for gradient in gradients],
            [bool(torch.isfinite(gradient).all()) for gradient in gradients],
            [weight.detach().cpu().numpy().copy(), weight.T.sum(0).detach(), weight.grad.sign().half().sum(), row],
        ]

    agrees_with_this_before_each_step(read)


def check_weights_that_the_program_changes() -> None:
    def by_hand(side: Side, net: Net) -> list[torch.Tensor]:
        model = side.prepare(net)
        averages = [parameter.detach().clone() for parameter in net.parameters()]
        for step in range(3):
            model(batch(step)).backward()
            with torch.no_grad():
                for parameter, average in zip(net.parameters(), averages, strict=True):
                    parameter.data -= 0.05 * parameter.grad
                    parameter.clamp_(-0.3, 0.9)
                    average.lerp_(parameter, 0.5)
                    parameter.grad = None
                # This starts a prefetch of the block that then changes.
                net.blocks[0](torch.ones(7, device=net.device))
                nn.init.eye_(net.blocks[1].linear.weight)
                last = net.blocks[1](torch.arange(7.0, device=net.device))
        return [last, *map(plain, averages)]

    agrees_with_ddp(by_hand)


def check_a_plain_tensor_copies_a_sharded_one_and_cannot_share_its_memory() -> None:
    net, other = Accelerator().prepare(Net()), torch.zeros(7, device=DEVICE)
    assert other.copy_(net.blocks[0].norm.weight.data).sum() == 7
    for source in net.blocks[0].norm.weight, net.blocks[0].norm.weight.detach().clone():
        with refused(SHARDING == "full", "no memory of its own"):
            other.data = source
            assert other.sum() == 7


def check_weights_that_a_loss_reads_outside_their_block() -> None:
    accelerator, expected = Accelerator(), Net().to(DEVICE)
    net, optimizer = Side(accelerator).start(Net())
    for model in net, expected:
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        direct = model.blocks[2].linear(torch.full((7,), RANK + 1.0, device=DEVICE)).sum()
        (model(batch(0)) + model(batch(1)) + 0.1 * penalty + direct).backward()
    optimizer.step()
    with torch.no_grad():
        for parameter in expected.parameters():
            parameter -= 0.05 * accelerator.reduce(parameter.grad, "mean")
    assert_close(net.state_dict(), expected.state_dict(), check_device=False)


def check_tensor_hooks_before_and_after_prepare() -> None:
    def program(side: Side, net: Net) -> list[torch.Tensor]:
        seen = []
        for parameter in net.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        model, optimizer = side.start(net)
        handles = [
            it.weight.register_hook(lambda it: seen.append(it.clone())) for it in (net.blocks[1].linear, net.head)
        ]
        train(model, optimizer)
        for handle in handles:
            handle.remove()
        train(model, optimizer)
        return seen

    agrees_with_ddp(program)


def check_post_accumulate_hooks_before_and_after_prepare() -> None:
    def clamp(parameter: nn.Parameter) -> None:
        parameter.grad.clamp_(-0.02, 0.02)

    def halve(parameter: nn.Parameter) -> None:
        parameter.grad = parameter.grad / 2

    def program(side: Side, net: Net) -> None:
        for parameter in net.parameters():
            parameter.register_post_accumulate_grad_hook(clamp)
        model, optimizer = side.start(net)
        for parameter in net.parameters():
            parameter.register_post_accumulate_grad_hook(halve)
        train(model, optimizer)

    agrees_with_ddp(program)
    net, optimizer = Side(Accelerator()).start(Net())
    handle = net.blocks[0].gain.register_post_accumulate_grad_hook(clamp)
    net(batch(0)).backward()
    with refused(IS_SHARDED, "cannot see the gradients of earlier passes"):
        net(batch(1)).backward()
    handle.remove()
    net.zero_grad()
    net.blocks[0].gain.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with refused(IS_SHARDED, "during backward"):
        net(batch(1)).backward()
    net.zero_grad()


def check_parameters_keep_their_shapes_and_identities() -> None:
    def program(side: Side, net: Net) -> list[Any]:
        before = list(net.parameters())
        model = side.prepare(net).to(net.device)
        assert all(
            old is new and isinstance(new, nn.Parameter) for old, new in zip(before, net.parameters(), strict=True)
        )
        matrices = [parameter for parameter in net.parameters() if parameter.ndim >= 2]
        others = [parameter for parameter in net.parameters() if len(parameter.shape) < 2]
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others}]
        train(model, side.prepare(torch.optim.SGD(groups, 0.05)))
        return [sum(parameter.numel() for parameter in net.parameters()), [list(it.size()) for it in before]]

    agrees_with_ddp(program)
    net = Accelerator().prepare(Net())
    with refused(SHARDING == "full", "Convert the model before prepare"):
        net.blocks.half()
    net = Accelerator().prepare(Net())
    net.blocks[1].gain = nn.Parameter(torch.zeros((), device=DEVICE))
    with refused(SHARDING == "full", "`gain` has been replaced"):
        net(batch(0))


def check_an_optimizer_that_is_not_prepared() -> None:
    def program(side: Side, net: Net) -> None:
        second = torch.optim.SGD([*net.head.parameters(), *net.blocks[0].parameters()], 0.1)
        train(*side.start(net), second)

    with refused(IS_SHARDED, "Pass this SGD to prepare"):
        agrees_with_ddp(program)


def check_an_optimizers_state_is_whole() -> None:
    for rule in torch.optim.AdamW, torch.optim.NAdam:

        def program(side: Side, net: Net, rule: Any = rule) -> list[Any]:
            model, optimizer = side.start(net, rule, eps=1e-3)
            train(model, optimizer)
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()))
            second = side.prepare(rule(net.parameters()))
            second.load_state_dict(copy.deepcopy(state))
            second.state[net.head.weight]["exp_avg"].zero_()
            second.step(lambda: model(batch(3)).backward())
            return [state["state"], second.state[net.blocks[0].linear.weight]["exp_avg"].sum(0)]

        agrees_with_ddp(program)


def check_an_optimizer_pickles_unless_sharded() -> None:
    accelerator = Accelerator()
    net, optimizer = Side(accelerator).start(Net(), torch.optim.AdamW)
    train(net, optimizer)
    with refused(IS_SHARDED, "Use its state_dict"):
        twin = pickle.loads(pickle.dumps(optimizer))
        assert type(twin) is type(optimizer)
        assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"])
        weight = twin.param_groups[0]["params"][0]
        weight.grad = torch.ones_like(weight)
        for accelerator.sync_gradients in False, True:
            twin.step()
            assert weight.equal(net.first.weight) != accelerator.sync_gradients
    with refused(SHARDING == "full", "cannot be pickled"):
        assert isinstance(pickle.loads(pickle.dumps(net)).no_sync(), contextlib.nullcontext)


def check_an_extra_pass_on_one_process_is_an_error() -> None:
    # A wide model's gradients take several messages, and its ranks report to each other in another way.
    cases = [(7, False), (1201, False)]
    # Under sharding the other process goes on to gather weights, and only the timeout names it.
    cases += [] if IS_SHARDED else [(7, True), (1201, True)]
    for width, is_accelerators in cases:
        accelerator = Accelerator()
        net, optimizer = Side(accelerator).start(Net(width))
        with pytest.raises(RuntimeError, match="different backward passes"):
            if RANK == 0:
                loss = net(batch(9))
                accelerator.backward(loss) if is_accelerators else loss.backward()
                optimizer.zero_grad()
            for step in range(2):
                accelerator.backward(net(batch(step)))
                optimizer.step()
                optimizer.zero_grad()


def check_a_gradient_that_one_process_asks_for_disturbs_nothing() -> None:
    def program(side: Side, net: Net) -> None:
        model, optimizer = side.start(net)
        for step in range(2):
            model(batch(step)).backward()
            # With full sharding, every process must run the blocks.
            if RANK == 0 or SHARDING == "full":
                inputs = batch(9).requires_grad_()
                torch.autograd.grad(net(inputs), [inputs, net.head.weight])
            optimizer.step()
            optimizer.zero_grad()

    agrees_with_ddp(program)


def check_a_step_after_no_sync_is_refused_if_it_would_use_one_processs_gradient() -> None:
    net, optimizer = Side(Accelerator()).start(Net())
    with net.no_sync():
        net(batch(0)).backward()
    with refused(SHARDING == "optimizer", "was under no_sync"):
        optimizer.step()


def accumulating_run(first: int, save_after: int | None, is_weighted: bool, precision: str) -> dict[str, torch.Tensor]:
    accelerator = Accelerator(gradient_accumulation_steps=3, mixed_precision=precision)
    net, optimizer = Side(accelerator).start(Net(), momentum=0.9)
    if first:
        accelerator.load_state(FOLDER / "within")
    for step in range(first, 9):
        with accelerator.accumulate(net):
            accelerator.backward(net(batch(step)) / 16, weight=step + RANK + 1 if is_weighted else None)
            optimizer.step()
            optimizer.zero_grad()
        if step == save_after:
            accelerator.save_state(FOLDER / "within")
    return net.state_dict()


def check_a_state_saved_within_an_update_resumes_to_the_bit() -> None:
    for options in (False, "no"), (True, "no"), (False, "fp16"):
        unbroken = accumulating_run(0, 4, *options)
        assert not unbroken["head.weight"].cpu().equal(Net().head.weight)
        assert_close(accumulating_run(5, None, *options), unbroken, atol=0, rtol=0)


def check_a_state_saved_within_an_update_is_refused_elsewhere() -> None:
    """Each job leaves such a state, and tries those of the jobs before it."""
    accelerator = Accelerator(gradient_accumulation_steps=2)
    net, _ = Side(accelerator).start(Net())
    with accelerator.accumulate(net):
        accelerator.backward(net(batch(0)))
    left = list(FOLDER.parent.glob("within-*"))
    accelerator.wait_for_everyone()
    if IS_SHARDED or RANK == 0:
        accelerator.save_state(FOLDER.parent / f"within-{SHARDING}")
    accelerator.wait_for_everyone()
    for folder in sorted(left) + ([] if IS_SHARDED else [FOLDER.parent / "within-none"]):
        with pytest.raises(ValueError, match="saved within an update"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* keeps its random state")
            accelerator.load_state(folder)


def bytes_kept_for_backward(net: Net) -> tuple[torch.Tensor, int]:
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it):
        loss = net(batch(0))
    return loss, sum(it.untyped_storage().nbytes() for it in kept)


def check_mixed_precision_gathers_in_16_bits_and_keeps_no_copy() -> None:
    width = 301
    for precision, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        accelerator = Accelerator(mixed_precision=precision)
        net, expected, types = accelerator.prepare(Net(width)), Net(width).to(DEVICE), []
        net.blocks[1].register_forward_pre_hook(
            lambda it, _, types=types: types.append((it.linear.weight.dtype, it.norm.weight.dtype))
        )
        loss, kept = bytes_kept_for_backward(net)
        loss.backward()
        with torch.autocast(DEVICE.type, dtype):
            expected_loss = expected(batch(0))
        expected_loss.backward()
        assert loss == expected_loss
        for ours, theirs in zip(net.parameters(), expected.parameters(), strict=True):
            assert_close(plain(ours.grad), accelerator.reduce(theirs.grad, "mean"))
        # Outside autocast a block has its weights in their own type.
        ones = torch.ones(width, device=DEVICE)
        assert net.blocks[1](ones).equal(expected.blocks[1](ones))
        assert types == [(dtype if SHARDING == "full" else torch.float32, torch.float32), (torch.float32,) * 2]
        assert (kept < 2 * width * width) == (SHARDING == "full")


def check_communication_hooks_round_the_gradients() -> None:
    exact = Accelerator().prepare(Net())
    exact(batch(0)).backward()
    for hook, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        net = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(comm_hook=hook)]).prepare(Net())
        net(batch(0)).backward()
        rounded, expected = plain(net.first.weight.grad), plain(exact.first.weight.grad)
        assert rounded.equal(rounded.to(dtype).float()) and not expected.equal(expected.to(dtype).float())
        assert_close(rounded, expected, atol=2e-3, rtol=2e-2)


def check_recomputed_blocks_in_mixed_precision() -> None:
    for reentrant in False, True:
        accelerator = Accelerator(mixed_precision="bf16")
        net, expected = accelerator.prepare(Net(reentrant=reentrant)), accelerator.prepare(Net())
        for model in net, expected:
            accelerator.backward(model(batch(0)))
        assert_close([plain(it.grad) for it in net.parameters()], [plain(it.grad) for it in expected.parameters()])


for name, check in list(globals().items()):
    if name.startswith("check_") and name.startswith(tuple(sys.argv[3:]) or ""):
        check()
        STATE.print("passed", name)
