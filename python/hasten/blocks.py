"""A model's blocks, and running them under full sharding.

Outside a block's run its parameters are `ShardedParameter`s. For the run, forward and backward, the module holds the
engine's whole tensors in their place. So the program never meets a tensor whose memory has been given back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from . import main_alone
from ._engine import native
from .nested import map_tensors, tensors_in
from .sharded_tensor import ShardedParameter
from .writes import GatheredCopies

_LISTS = (nn.ModuleList, nn.Sequential)
#: Autocast leaves their weights in 32 bits, however many dimensions those have.
_KEEP_PRECISION = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists that have parameters, less tables, which programs often only read."""
    blocks: dict[nn.Module, None] = {}
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward and not isinstance(child, nn.Embedding)
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS) and is_called and not _holds_a_model(child):
            blocks |= {child: None} if next(child.parameters(), None) is not None else {}
        elif not isinstance(child, nn.utils.parametrize.ParametrizationList):
            blocks |= dict.fromkeys(find_blocks(child))
    return list(blocks)


def _holds_a_model(module: nn.Module) -> bool:
    """One of transformers' or diffusers', as in a sentence encoder. It has blocks of its own."""
    return any(hasattr(type(each), "_no_split_modules") for each in module.modules())


def matmul_weights(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that autocast would round to 16 bits at each use, so that they may as well travel so."""
    weights, kept = set(), set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # transformers names its stacks of experts `..._proj`. A matrix of another name is seldom multiplied.
            is_matrix = parameter.ndim >= 2 and name.endswith(("weight", "_proj"))
            if is_matrix and parameter.dtype == torch.float32 and not isinstance(module, _KEEP_PRECISION):
                weights.add(parameter)
            else:
                kept.add(parameter)
        # transformers' list of what a model uses outside autocast, such as some routers.
        if parts := getattr(module, "_keep_in_fp32_modules_strict", None):
            kept.update(it for name, it in module.named_parameters() if any(part in name for part in parts))
    return weights - kept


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
    parameter: ShardedParameter
    #: The parameter's number in the engine.
    position: int
    #: Whether it is gathered in a narrower type than its own.
    is_narrowed: bool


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
        #: For each block, the tensors that each of its runs under way reads.
        self.runs: list[list[list[torch.Tensor]]] = []
        #: For each block, the versions of its shards when the engine last knew their values.
        self.versions: list[list[int]] = []
        self.marks: list[torch.Tensor | None] = []
        self.latest: int | None = None
        #: Whether the main process runs the present block by itself, with shards that the others have lent.
        self.runs_alone = False
        self.copies = GatheredCopies()
        self._helper = main_alone.register(self)

    def add(self, block: nn.Module, positions: dict[nn.Parameter, int]) -> None:
        number, seats = len(self.seats), list[_Seat]()
        for module in block.modules():
            own = [
                _Seat(module._parameters, name, it, positions[it], it.unsharded.dtype != it.dtype)
                for name, it in module._parameters.items()
                if isinstance(it, ShardedParameter)
            ]
            if own:
                module._register_state_dict_hook(functools.partial(self._gather_into_state, own))
                module._register_load_state_dict_pre_hook(lambda *_: self.copies.forget())
            seats += own
        self.seats.append(seats)
        self.runs.append([])
        self.versions.append(self._present_versions(number))
        # torch.compile must run these as they are, between its graphs.
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self._after)
        block.register_forward_pre_hook(functools.partial(before, number), prepend=True)
        block.register_forward_hook(functools.partial(after, number), always_call=True)

    def __reduce__(self) -> Any:
        raise TypeError("a fully sharded model cannot be copied or pickled. Use accelerator.get_state_dict(model).")

    def clear(self) -> None:
        """After a backward pass, also one that failed."""
        self.latest = None
        for number, runs in enumerate(self.runs):
            while runs:
                self._leave(number)

    def note_versions(self) -> None:
        """Says that the engine has the shards' present values."""
        self.versions = [self._present_versions(number) for number in range(len(self.seats))]

    def _present_versions(self, number: int) -> list[int]:
        return [seat.parameter.local._version for seat in self.seats[number]]

    def _enter(self, number: int, tensors: list[torch.Tensor]) -> None:
        self.runs[number].append(tensors)
        _occupy(self.seats[number], tensors)

    def _leave(self, number: int) -> list[torch.Tensor]:
        runs, seats = self.runs[number], self.seats[number]
        tensors = runs.pop()
        _occupy(seats, runs[-1] if runs else [seat.parameter for seat in seats])
        return tensors

    def _follow_changes(self, number: int) -> None:
        self.copies.check_all()
        for seat in self.seats[number]:
            if seat.table.get(seat.name) is not seat.parameter:
                raise RuntimeError(
                    f"a block's `{seat.name}` has been replaced since the model was sharded. Change it in place, as "
                    "with `copy_`, or replace it before prepare."
                )
        # What the program has written into a shard is neither in a prefetch nor, with offload, on the device.
        if self._present_versions(number) != self.versions[number] and not any(self.runs):
            self.engine.reread()
            self.note_versions()

    def _wanted_wide(self, number: int) -> list[int]:
        """The narrowed parameters that a block needs in their own type, because it is called outside autocast."""
        kind = self.device.type
        cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return [it.position for it in self.seats[number] if it.is_narrowed and it.parameter.unsharded.dtype != cast]

    def _tensors_to_read(self, number: int, wanted_wide: list[int]) -> list[torch.Tensor]:
        wide = dict(zip(wanted_wide, self.engine.gather(wanted_wide), strict=True)) if wanted_wide else {}
        return [
            seat.parameter.track(wide[seat.position]) if seat.position in wide else seat.parameter.unsharded
            for seat in self.seats[number]
        ]

    def _before(self, number: int, *_: Any) -> None:
        # A block that is already whole is being recomputed, inside a run that backward knows of.
        is_recomputed = bool(self.runs[number])
        if not is_recomputed:
            self._follow_changes(number)
        mark = None
        if torch.is_grad_enabled() and not is_recomputed:
            anchor = torch.empty(0, device=self.device, requires_grad=True)
            # Autograd takes the newest ready node first, so it comes to this one after all of the block's.
            (mark,) = _OnBackward.apply(functools.partial(self._end_backward, number), anchor)
        wanted_wide = self._wanted_wide(number)
        self.runs_alone = False
        # Once all ranks have begun a pass that backward will follow, they stay together.
        if not is_recomputed and (self.latest is None or not torch.is_grad_enabled()):
            request = number, wanted_wide, torch.is_grad_enabled()
            self.runs_alone = main_alone.ask("a block's forward pass", self._helper, "_lend_shards", *request)
        tensors = self._tensors_to_read(number, wanted_wide)
        self.engine.unshard(number, None if is_recomputed else number + 1)
        self.marks.append(mark)
        self._enter(number, tensors)

    def _lend_shards(self, number: int, wanted_wide: list[int], _has_gradients: bool) -> None:
        """For a block that the main process runs alone. The grad mode tells that from the others' training."""
        self._follow_changes(number)
        self.engine.gather(wanted_wide)
        self.engine.unshard(number, number + 1)
        self.engine.reshard(number)

    def _after(self, number: int, block: nn.Module, _: Any, output: Any) -> Any:
        if not self.runs[number]:
            return output
        wholes = {id(seat.parameter.unsharded) for seat in self.seats[number]}
        output = map_tensors(lambda it: it.clone() if {id(it), id(it._base)} & wholes else it, output)
        tensors = self._leave(number)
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
        begin: Callable[[], None] = _refuse_lone_backward
        if not self.runs_alone:
            self.engine.expect_block(number)
            begin = functools.partial(self._begin_backward, number, self.latest, tensors)
            self.latest = number
        marked = iter(_OnBackward.apply(begin, *tracked, mark))
        return map_tensors(lambda it: next(marked) if it.requires_grad else it, output)

    def _begin_backward(self, number: int, following: int | None, tensors: list[torch.Tensor]) -> None:
        if torch.is_grad_enabled():
            raise NotImplementedError("full sharding does not support `create_graph`. Shard only the gradients.")
        self.join_backward()
        self.engine.unshard(number, following)
        self._enter(number, tensors)

    def _end_backward(self, number: int) -> None:
        self._leave(number)
        self.engine.finish_block(number)

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """The modules hold plain flat shards, and so do their state dicts."""
        for seats in self.seats:
            _occupy(seats, [seat.parameter.local for seat in seats])
        try:
            yield
        finally:
            for seats in self.seats:
                _occupy(seats, [seat.parameter for seat in seats])

    def _gather_into_state(self, seats: list[_Seat], _: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
        for seat in seats:
            if prefix + seat.name in state and seat.table[seat.name] is not seat.parameter.local:
                state[prefix + seat.name] = seat.parameter.full_tensor().cpu()
                self.copies.watch(prefix + seat.name, state[prefix + seat.name])


def _refuse_lone_backward() -> None:
    raise RuntimeError(
        "rank 0 ran a fully sharded block that other ranks did not, so it cannot go backward through it. Give every "
        "process as many batches and the same blocks to run, or shard only the gradients."
    )


def _occupy(seats: list[_Seat], tensors: list[torch.Tensor]) -> None:
    for seat, tensor in zip(seats, tensors, strict=True):
        seat.table[seat.name] = tensor
