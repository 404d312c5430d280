"""Calls one reward function for hasten, as TRL's GRPOTrainer would.

It is started as `python -c THIS file|module SOURCE FUNCTION`, with a socket for stdin. Each message is a line of JSON.
The first says whether the function was found. After that, each request gets a reply for each of its groups, in order.
hasten ends this process after any failure. `src/rewards/worker.rs` is the other side.
"""

from __future__ import annotations

import sys

# A `random.py` in the working folder must not stand in for the standard library's.
sys.path[:] = [entry for entry in sys.path if entry]

import asyncio
import copy
import faulthandler
import importlib
import importlib.util
import inspect
import json
import math
import os
import random
import reprlib
import signal
import traceback
import types
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

FRAMES_SHOWN = 4
MESSAGE_CHARACTERS_SHOWN = 1000
NAMES_SHOWN = 20
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

Json = dict[str, Any]


class Channel:
    """The socket to hasten, moved to where neither the user's code nor its children will touch it."""

    def __init__(self) -> None:
        descriptor = os.dup(0)
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.register_at_fork(after_in_child=lambda: os.dup2(null, descriptor, inheritable=False))
        self.requests = os.fdopen(descriptor, "rb")
        self.replies = os.fdopen(descriptor, "wb", closefd=False)

    def send(self, message: Json) -> None:
        # Python's strings can hold lone surrogates, and Rust's cannot.
        self.replies.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        self.replies.flush()


def survive_stop_signals() -> None:
    """A scheduler signals every process of a job, and hasten then needs this one to finish the step."""

    def do_nothing(number: int, frame: types.FrameType | None) -> None:
        pass

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def restore_defaults() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    # Children must still obey `terminate()`. They would inherit SIG_IGN, even across exec.
    for number in STOP_SIGNALS:
        signal.signal(number, do_nothing)
    # Blocking keeps a signal that is sent right after the fork until the child has its defaults.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)
    # This process group is in the background, where printing stops it on a terminal with `tostop`.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def describe_exception(error: BaseException) -> str:
    """The last frames of the user's code, and the message."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not globals() and not frame.f_globals.get("__name__", "").startswith("importlib")
    ]
    stack = "".join(traceback.StackSummary.extract(iter(frames[-FRAMES_SHOWN:])).format())
    message = "".join(traceback.format_exception_only(type(error), error)).rstrip()
    if len(message) > MESSAGE_CHARACTERS_SHOWN:
        message = message[:MESSAGE_CHARACTERS_SHOWN] + "..."
    return stack + message


def import_file(path: Path) -> types.ModuleType:
    sys.path.insert(0, str(path.parent))
    # Under its own name, multiprocessing's children can import it too.
    name = path.stem
    if name in sys.modules or name in getattr(sys, "stdlib_module_names", ()) or "." in name:
        name = "_hasten_reward"
    module = types.ModuleType(name)
    module.__file__ = str(path)
    module.__spec__ = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module
    # The import system would leave a `__pycache__` beside the user's file.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def import_module(name: str) -> types.ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def function_names(module: types.ModuleType) -> list[str]:
    """What the module offers, with the functions that it defines itself first."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if callable(value) and not inspect.isclass(value) and not name.startswith("_")
    ]
    names = sorted(names, key=lambda name: getattr(vars(module).get(name), "__module__", None) != module.__name__)
    return names[:NAMES_SHOWN]


class RewardFunction:
    """The user's function, and the keywords that it takes."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        self.required: list[str] = []
        # None stands for any keyword.
        self.accepted: set[str] | None = None
        try:
            # A decorator may take other keywords than the function inside it.
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):
            return
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.required = [each.name for each in named if each.default is each.empty]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            self.accepted = {each.name for each in named}


class Call:
    """One call of the function, on one prompt's completions."""

    def __init__(self, reward: RewardFunction, state: Json, group: Json) -> None:
        self.reward = reward
        self.state = state
        self.group = group
        self.metrics: list[tuple[str, float]] = []

    def log_metric(self, name: str, value: float) -> None:
        # The mean of nothing is NaN, which is no reason to end a run.
        if math.isfinite(float(value)):
            self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: list[Any]) -> None:
        """TRL adds these to its table of completions, which hasten does not keep."""

    def keywords(self) -> Json:
        texts = self.group["completions"]
        prompt = self.group["prompt"]
        is_conversation = isinstance(prompt, list)
        keywords: Json = {}
        for name, value in {**self.group["columns"], "prompts": prompt}.items():
            # Copies, because a function may change what it is given.
            keywords[name] = [copy.deepcopy(value) for _ in texts]
        keywords["completions"] = (
            [[{"role": "assistant", "content": text}] for text in texts] if is_conversation else list(texts)
        )
        keywords["completion_ids"] = self.group["completion_ids"]
        keywords["trainer_state"] = types.SimpleNamespace(**self.state)
        keywords["log_metric"] = self.log_metric
        keywords["log_extra"] = self.log_extra
        accepted = self.reward.accepted
        return {name: value for name, value in keywords.items() if accepted is None or name in accepted}

    def seed(self) -> None:
        """The seed owes nothing to earlier calls, so a resumed run draws the same numbers."""
        seed = zlib.crc32(json.dumps([self.reward.name, self.state["global_step"], self.group["prompt"]]).encode())
        random.seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)

    def start(self, loop: asyncio.AbstractEventLoop) -> Json | asyncio.Task[Json]:
        """The reply, or the task that will give it. Only the result tells: a lambda may wrap an async function."""
        try:
            self.seed()
            result = self.reward.function(**self.keywords())
            if inspect.isawaitable(result):
                return loop.create_task(self.finish(result))
            return self.reply(result)
        except BaseException as error:
            return {"raised": describe_exception(error)}

    async def finish(self, result: Awaitable[Any]) -> Json:
        try:
            self.seed()
            return self.reply(await result)
        except BaseException as error:
            return {"raised": describe_exception(error)}

    def reply(self, result: Any) -> Json:
        if hasattr(result, "tolist"):
            result = result.tolist()
        if not isinstance(result, Iterable) or isinstance(result, (str, bytes, Mapping, Set)):
            return {"returned": f"{reprlib.repr(result)}, which is not a list"}
        values = list(result)
        expected = len(self.group["completions"])
        if len(values) != expected:
            return {"returned": f"a list of {len(values)} for a group of {expected} completions"}
        for position, value in enumerate(values, start=1):
            problem = problem_with(value)
            if problem:
                return {"returned": f"{reprlib.repr(value)} for completion {position}, which {problem}"}
        rewards = [None if value is None else float(value) for value in values]
        return {"scored": {"rewards": rewards, "metrics": self.metrics}}


def problem_with(value: Any) -> str | None:
    """Why a value cannot be a reward."""
    if value is None:
        return None
    # `float` would parse them.
    if isinstance(value, (str, bytes)):
        return "is not a number"
    try:
        return None if math.isfinite(float(value)) else "is not finite"
    except OverflowError:
        return "is not finite"
    except (TypeError, ValueError, RuntimeError):
        return "is not a number"


def load(channel: Channel, kind: str, source: str, name: str) -> RewardFunction | None:
    """Imports the function, and tells hasten how that went."""
    try:
        module = import_file(Path(source).absolute()) if kind == "file" else import_module(source)
        function: Any = module
        for part in name.split("."):
            function = getattr(function, part, None)
        if not callable(function) or inspect.isclass(function):
            channel.send({"no_function": function_names(module)})
            return None
        reward = RewardFunction(name, function)
    except BaseException as error:
        if kind == "module" and isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            channel.send({"no_module": None})
        else:
            channel.send({"raised": describe_exception(error)})
        return None
    channel.send({"ready": reward.required})
    return reward


def answer(channel: Channel, reward: RewardFunction, loop: asyncio.AbstractEventLoop, request: Json) -> None:
    waiting: list[Json | asyncio.Task[Json]] = []
    for group in request["groups"]:
        outcome = Call(reward, request["trainer_state"], group).start(loop)
        if waiting or isinstance(outcome, asyncio.Task):
            waiting.append(outcome)
            continue
        # At once, so that hasten knows which group a hang or a crash belongs to.
        channel.send(outcome)
        if "scored" not in outcome:
            return
    # All the tasks run while the loop waits for any one of them.
    for outcome in waiting:
        channel.send(loop.run_until_complete(outcome) if isinstance(outcome, asyncio.Task) else outcome)


def main() -> None:
    survive_stop_signals()
    faulthandler.enable()
    channel = Channel()
    # Both lead to hasten's stderr, but this one does not fail on a character that the locale lacks.
    sys.stdout = sys.stderr
    kind, source, name = sys.argv[1:]
    # The user's file may parse its arguments when it is imported.
    sys.argv[:] = [source]
    # One loop for the whole run, because clients and locks belong to the loop that first used them.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    reward = load(channel, kind, source, name)
    if reward is None:
        return
    for line in channel.requests:
        answer(channel, reward, loop, json.loads(line))


if __name__ == "__main__":
    main()
