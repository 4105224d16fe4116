"""Runs a forward, or a part of one, by the plan that holds for the call.

A segment is traced whole, through the children that it calls. If a statement cannot be traced, the
segment is cut around it, and the parts are segments again.
"""

from __future__ import annotations

import ast
import functools
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchops import _torch
from torchops._extension import native
from torchops._fuse.steps import plans, recording, statements
from torchops._fuse.steps.cutting import Run
from torchops._fuse.steps.path_guard import PathGuard, Refusal
from torchops._fuse.steps.plans import Plan

# A module's segment is no longer traced once it has met this many settings, or this many plans for
# one of them.
_MAX_SETTINGS = 32
_MAX_PLANS = 12
_MAX_SHARED = 64
_UNPACKED_SIZES = r"takes 1 positional argument|got \(ProxyNumber, "

_lock = threading.RLock()
# This holds the thread that is tracing, for which every fused module runs its stock forward.
tracing_threads: set[int] = set()


class Cut(NamedTuple):
    """What runs where no plan can. The reason is None if a smaller segment will give it."""

    run: Callable[..., Any]
    reason: str | None


class _Found(NamedTuple):
    """The outcome of a trace, for the calls that give `guard` this key and have this state.

    Attributes:
        brief: a quicker guard, by which a module finds the outcome again. A cut is right for any
            call, so unless its cause may pass, this guard looks only at the arguments' kinds.
        is_idle: whether the segment is of no use to the module, whatever the call.
        keep_alive: the objects whose addresses are in the key.
    """

    guard: Any
    key: bytes
    state: bytes
    outcome: Plan | Cut
    brief: Any
    is_idle: bool
    keep_alive: object


class _History:
    """The outcomes that one module's segment has used.

    Nothing is ever dropped, and the oldest guard is asked first. So a call takes the same route
    each time, which activation checkpointing requires.
    """

    def __init__(self) -> None:
        # There is a list of guards for each grad mode. Each has its outcomes by key and state.
        self.guards: tuple[list[tuple[Any, dict[tuple[bytes, bytes], list[Any]]]], ...] = ([], [])
        self.found: list[_Found] = []
        self.is_full = self.is_idle = False

    def add(self, found: _Found, key: bytes, state: bytes) -> None:
        listed = self.guards[torch.is_grad_enabled()]
        table = next((x for guard, x in listed if guard.signature == found.brief.signature), None)
        if table is None:
            listed.append((found.brief, table := {}))
        outcomes = table.setdefault((key, state), [])
        outcomes.append(found.outcome)
        self.is_idle = found.is_idle and not self.found
        self.found.append(found)
        settings = len({each.key for each in self.found})
        self.is_full = settings >= _MAX_SETTINGS or len(outcomes) >= _MAX_PLANS


_histories: weakref.WeakKeyDictionary[Module, dict[Segment, _History]] = weakref.WeakKeyDictionary()


class Segment:
    """A function whose first argument is the module. `stock` is the code that it stands for."""

    def __init__(
        self, find_run: Callable[[], Run | str], stock: FunctionType | None = None
    ) -> None:
        self._find_run, self._given = find_run, stock
        self._shared: deque[_Found] = deque(maxlen=_MAX_SHARED)  # Like layers share their traces.
        self._cuts: dict[int, FunctionType] = {}

    def __getattr__(self, name: str) -> Any:
        """Answers a decorator's questions about the function that it wraps."""
        return self._given if name == "__wrapped__" else getattr(self._given, name)

    @functools.cached_property
    def _run(self) -> Run | str:
        return self._find_run()

    @functools.cached_property
    def _traced(self) -> FunctionType:
        return self._given if isinstance(self._run, str) else self._run.function()  # type: ignore[return-value]

    @functools.cached_property
    def _stock(self) -> Callable[..., Any]:
        return self._given or self._traced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            history = _histories[args[0]][self]
        except KeyError:
            history = _histories.setdefault(args[0], {}).setdefault(self, _History())
        if history.is_idle:
            return self._stock(*args, **kwargs)
        for guard, table in history.guards[torch.is_grad_enabled()]:
            key, operands = guard.evaluate(self._traced, args, kwargs)
            if (keys := native.call_key(operands)) is None:
                return self._stock(*args, **kwargs)
            for outcome in table.get((key, keys[0]), ()):
                if type(outcome) is Cut:
                    return outcome.run(*args, **kwargs)
                if (numbers := outcome.numbers(keys[1], operands)) is not None:
                    try:
                        return outcome.run(operands, numbers)
                    except (TypeError, ValueError):
                        pass  # The sizes are wrong, and the stock code reports that best.
                    return self._stock(*args, **kwargs)
        with _lock:
            is_found = not history.is_full and self._learn(history, args, kwargs)
        return (self if is_found else self._stock)(*args, **kwargs)

    def _learn(self, history: _History, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Adds an outcome for this call to the history, unless it cannot be traced at present."""
        found = next((x for x in self._shared if self._holds(x, args, kwargs)), None)
        if found is None:
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            is_plain = native.call_key((*args, *kwargs.values())) and not _torch.is_fx_tracing()
            if is_capturing or not is_plain or (found := self._trace(args, kwargs)) is None:
                return False
            self._shared.appendleft(found)
        key, operands = found.brief.evaluate(self._traced, args, kwargs)
        history.add(found, key, native.call_key(operands)[0])
        return True

    def _holds(self, found: _Found, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        key, operands = found.guard.evaluate(self._traced, args, kwargs)
        if key != found.key or not (keys := native.call_key(operands)) or keys[0] != found.state:
            return False
        return (
            isinstance(found.outcome, Cut) or found.outcome.numbers(keys[1], operands) is not None
        )

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Found | None:
        guard, with_stages = PathGuard(self._traced, args, kwargs), not _torch.has_dispatch_mode()
        recorder, count = recording.Recorder(guard), None
        outcome: Plan | Cut
        tracing_threads.add(threading.get_ident())
        try:
            with recording.isolated(_devices(args[0], (args, kwargs))):
                result = recorder.run(self._traced, len(args), list(kwargs))
                outcome = plans.make(recorder, result, self._traced.__name__, with_stages)
            is_idle = not recorder.calls
        except (Refusal, Exception) as error:  # The stock code raises an Exception again.
            outcome, count = self._cut(args[0], guard.line, error), guard.decisive
            is_idle = count is not None and isinstance(self._run, Run) and self._run.is_one_call
        finally:
            tracing_threads.clear()
        made = guard.guard(count)
        key, operands = made.evaluate(self._traced, args, kwargs)
        keys, keep_alive = native.call_key(operands), guard.keyed_objects()
        brief = made if count is None else guard.guard(1 + len(args) + len(kwargs))
        recorder.release()
        is_idle = is_idle and not self._given
        return _Found(made, key, keys[0], outcome, brief, is_idle, keep_alive) if keys else None

    def _cut(self, module: Module, line: int, error: BaseException) -> Cut:
        reason = str(error) if isinstance(error, Refusal) else f"raises {error!r}"
        # torch's parser takes symbolic sizes only in a tuple.
        if isinstance(error, TypeError) and re.search(_UNPACKED_SIZES, reason):
            reason = "passes sizes one by one, and not as a tuple"
        if isinstance(run := self._run, str):
            return Cut(self._stock, f"its forward {reason}, and {run}")
        at = run.step_at(line)
        if at not in self._cuts:
            is_a_product = lambda name: hasattr(module._modules.get(name), "in_features")  # noqa: E731
            self._cuts[at] = run.cut(at, is_a_product, lambda part: Segment(lambda: part))
        is_inner = isinstance(run.steps[at], ast.If | ast.For | ast.While)
        is_inner |= getattr(error, "is_from_a_fused_child", False)
        return Cut(
            self._cuts[at],
            None if is_inner else f"`{statements.as_written(run.steps[at])}` {reason}",
        )


def outcomes(module: Module) -> Iterator[Plan | Cut]:
    """Yields the latest outcome of each of the module's segments that fused or cut anything."""
    for history in _histories.get(module, {}).values():
        found = (each.outcome for each in history.found)
        yield from [x for x in found if isinstance(x, Cut) or x.fusions][-1:]
        if history.is_full:
            yield Cut(abs, "reads a value that keeps changing, so new values are no longer traced")


def was_called(module: Module) -> bool:
    return module in _histories


def forget(module: Module) -> None:
    _histories.pop(module, None)


def _devices(module: Module, arguments: Any) -> set[torch.device]:
    tensors = (*_torch.tree_leaves(arguments), *module.parameters())
    return {x.device for x in tensors if isinstance(x, Tensor)}
