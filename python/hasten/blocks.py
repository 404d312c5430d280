"""A model's blocks, and running them under full sharding.

Outside a block's run its parameters are this process's flat shards. For the run, forward and backward, the module holds
the engine's whole tensors in their place. So the program never meets a tensor whose memory has been given back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ._engine import native
from .nested import map_tensors, tensors_in

_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists that have parameters, less tables, which programs often only read."""
    blocks: dict[nn.Module, None] = {}
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward and not isinstance(child, nn.Embedding)
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS) and is_called:
            blocks |= {child: None} if next(child.parameters(), None) is not None else {}
        elif not isinstance(child, nn.utils.parametrize.ParametrizationList):
            blocks |= dict.fromkeys(find_blocks(child))
    return list(blocks)


def sole_users(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Parameter, int]:
    """The number of its block, for each parameter that nothing outside one block holds."""
    numbers = {block: number for number, block in enumerate(blocks)}
    users: dict[nn.Parameter, set[int | None]] = {}

    def visit(module: nn.Module, block: int | None) -> None:
        block = numbers.get(module) if block is None else block
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, set()).add(block)
        for child in module.children():
            visit(child, block)

    visit(model, None)
    return {it: block for it, found in users.items() if len(found) == 1 and (block := min(found)) is not None}  # type: ignore[type-var]


class _Seat(NamedTuple):
    """Where a module keeps a sharded parameter."""

    table: dict[str, Any]
    name: str
    position: int
    shard: nn.Parameter
    whole: torch.Tensor
    start: int


class _OnBackward(torch.autograd.Function):
    """Passes tensors through, and calls back when their gradients come."""

    @staticmethod
    def forward(context: Any, callback: Callable[[], None], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.callback = callback
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        context.callback()
        return (None, *gradients)


class ShardedBlocks:
    """Tells the engine when each block's run begins and ends, as its own `Boundary` does for a Rust model."""

    def __init__(self, engine: native.Model, device: torch.device, join_backward: Callable[[], None]) -> None:
        self.engine, self.device, self.join_backward = engine, device, join_backward
        self.seats: list[list[_Seat]] = []
        self.depths: list[int] = []
        self.marks: list[torch.Tensor | None] = []
        self.latest: int | None = None
        self.shows_shards = False

    def add(self, block: nn.Module, positions: dict[nn.Parameter, int]) -> None:
        """`positions` are those of its sharded parameters in the engine."""
        number, seats = len(self.seats), list[_Seat]()
        for module in block.modules():
            own = [
                self._seat(module, name, positions[it]) for name, it in module._parameters.items() if it in positions
            ]
            if own:
                module._register_state_dict_hook(functools.partial(self._show_whole, own))
                module._register_load_state_dict_pre_hook(functools.partial(self._cut, own))
            seats += own
        self.seats.append(seats)
        self.depths.append(0)
        block.register_forward_pre_hook(functools.partial(self._before, number), prepend=True)
        block.register_forward_hook(functools.partial(self._after, number), always_call=True)

    def _seat(self, module: nn.Module, name: str, position: int) -> _Seat:
        shard, start = self.engine.shard(position) or (None, 0)
        parameter = module._parameters[name]
        parameter.grad, parameter.data = None, shard
        return _Seat(module._parameters, name, position, parameter, self.engine.whole(position), start)

    def __reduce__(self) -> Any:
        raise TypeError("a fully sharded model cannot be copied or pickled. Use accelerator.get_state_dict(model).")

    def clear(self) -> None:
        """After a backward pass, also one that failed."""
        self.latest = None
        for number, depth in enumerate(self.depths):
            if depth:
                self._deepen(number, -depth)

    def _deepen(self, number: int, change: int) -> None:
        self.depths[number] += change
        for seat in self.seats[number]:
            seat.table[seat.name] = seat.whole if self.depths[number] else seat.shard

    def _before(self, number: int, *_: Any) -> None:
        mark = None
        # A block that is already whole is being recomputed, inside a run that backward knows of.
        if torch.is_grad_enabled() and not self.depths[number]:
            anchor = torch.empty(0, device=self.device, requires_grad=True)
            # Autograd takes the newest ready node first, so it comes to this one after all of the block's.
            (mark,) = _OnBackward.apply(functools.partial(self._end_backward, number), anchor)
        self.engine.unshard(number, None if self.depths[number] else number + 1)
        self.marks.append(mark)
        self._deepen(number, 1)

    def _after(self, number: int, block: nn.Module, _: Any, output: Any) -> Any:
        if not self.depths[number]:
            return output
        wholes = {id(seat.whole) for seat in self.seats[number]}
        output = map_tensors(lambda it: it.clone() if {id(it), id(it._base)} & wholes else it, output)
        self._deepen(number, -1)
        self.engine.reshard(number)
        mark, found = self.marks.pop(), tensors_in(output)
        if mark is not None and not found and output is not None:
            raise TypeError(
                f"{type(block).__name__} returns a {type(output).__name__}, in which full sharding finds no tensor. "
                "Return tensors in a tuple, dict or dataclass, or shard only the gradients."
            )
        tracked = [tensor for tensor in found if tensor.requires_grad]
        if mark is None or not tracked:
            return output
        self.engine.expect_block(number)
        begin = functools.partial(self._begin_backward, number, self.latest)
        self.latest, marked = number, iter(_OnBackward.apply(begin, *tracked, mark))
        return map_tensors(lambda it: next(marked) if it.requires_grad else it, output)

    def _begin_backward(self, number: int, following: int | None) -> None:
        if torch.is_grad_enabled():
            raise NotImplementedError("full sharding does not support `create_graph`. Shard only the gradients.")
        self.join_backward()
        self.engine.unshard(number, following)
        self._deepen(number, 1)

    def _end_backward(self, number: int) -> None:
        self._deepen(number, -1)
        self.engine.finish_block(number)

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """State dicts hold shards, where otherwise they hold whole tensors."""
        self.shows_shards = True
        try:
            yield
        finally:
            self.shows_shards = False

    def _show_whole(self, seats: list[_Seat], _: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
        for seat in seats:
            if prefix + seat.name in state and not self.shows_shards:
                state[prefix + seat.name] = self.engine.gather(seat.position).cpu()

    def _cut(self, seats: list[_Seat], state: dict[str, Any], prefix: str, *_: Any) -> None:
        for seat in seats:
            given = state.get(prefix + seat.name)
            if isinstance(given, torch.Tensor) and given.shape == seat.whole.shape and not self.shows_shards:
                state[prefix + seat.name] = given.flatten().narrow(0, seat.start, len(seat.shard))
