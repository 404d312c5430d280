"""Letting the main process alone save or run a sharded model, as scripts that were written for DDP do.

Under `install`, the ranks of a sharded job meet before each collective that a script can start. The main process says
there what it needs, and a rank that was on its way to something else first helps with that.
"""

import itertools
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from . import writes

#: Whether a sharded model turns the meetings on. `install` sets it.
is_allowed = False
_exchange: Callable[[str, bytes], list[bytes]] | None = None
_rank = 0
_numbers = itertools.count()
_helpers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_MEETING = "the next collective"
#: Its collectives carry no names, so ranks must be seen to be there together before it.
BACKWARD = "the backward pass"


def start(exchange: Callable[[str, bytes], list[bytes]], rank: int) -> None:
    """Every rank must call it at the same point. `exchange` itself must not meet."""
    global _exchange, _rank
    _exchange, _rank = exchange, rank


def is_on() -> bool:
    return _exchange is not None


def register(helper: Any) -> int:
    """Gives the number by which `ask` names it. Every rank must register the same things in the same order."""
    number = next(_numbers)
    _helpers[number] = helper
    return number


def meet(operation: str) -> None:
    """Call it before a collective that no rank may make alone."""
    _meet(operation, None)


def ask(operation: str, helper: int, method: str, *arguments: Any) -> bool:
    """On the main process, has each rank that is not here too call that method. Says whether any had to."""
    return _meet(operation, (helper, method, arguments))


def _meet(operation: str, request: Any) -> bool:
    while _exchange is not None:
        own = pickle.dumps((request, writes.count(), operation))
        try:
            messages = [pickle.loads(each) for each in _exchange(_MEETING, own)]
        except RuntimeError as error:
            raise RuntimeError(f"before {operation}: {error}") from None
        requests, counts, operations = map(list, zip(*messages, strict=True))
        writes.check_alike(counts)
        of_main = requests[0]
        if of_main is None and (asking := [rank for rank, each in enumerate(requests) if each is not None]):
            raise RuntimeError(
                f"rank {asking[0]} reads or runs a sharded model where rank 0 does not. Only the main process may do "
                "that alone, so give every process as many batches."
            )
        if of_main is None:
            _check_all_go_backward(operations)
            break
        if request == of_main:
            return any(each != of_main for each in requests)
        helper, method, arguments = of_main
        if helper not in _helpers:
            raise RuntimeError(f"rank 0 needs a sharded model or optimizer that rank {_rank} has already freed")
        getattr(_helpers[helper], method)(*arguments)
    return False


def _check_all_go_backward(operations: list[str]) -> None:
    """If ranks are on their way to other collectives that differ, those say so themselves."""
    elsewhere = [rank for rank, operation in enumerate(operations) if operation != BACKWARD]
    if elsewhere and BACKWARD in operations:
        raise RuntimeError(
            f"rank {operations.index(BACKWARD)} begins a backward pass, and rank {elsewhere[0]} has gone on to "
            f"{operations[elsewhere[0]]}. Every process must make the same passes, so give each as many batches."
        )
