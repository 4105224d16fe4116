"""Traces functions, and remembers the traces for as long as they hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._jit import names, snapshot
from torchops._jit.number import Number, Pin, Source
from torchops._jit.recorder import Recorder

MAX_RESULTS = 16
_MAX_KEYS = 1024
_MAX_TRACES_A_KEY = 8


@dataclass(frozen=True, slots=True)
class Trace:
    program: str
    sources: list[Source] | None  # None where the inputs are the arguments
    pins: list[Pin]
    returns_tuple: bool
    drawn_seed: int | None  # the input that is a freshly drawn seed

    def inputs(self, args: tuple[Any, ...]) -> Sequence[Any]:
        return args if self.sources is None else [source(args) for source in self.sources]


_traces: dict[Hashable, tuple[Trace, ...]] = {}

# In front of those, by native.identity_key: the traces that hold for as long as the same objects
# are read. Each entry keeps these alive, so that no other object can take their identities.
by_identity: dict[bytes | None, tuple[Trace, list[Any]]] = {}


def find(fn: Callable[..., Any], args: tuple[Any, ...]) -> Trace | None:
    identity = native.identity_key(fn, args, snapshot.reads_by_code)
    constants = snapshot.constants_of(fn) if identity else None
    for trace in _traces.get((snapshot.take(fn), native.signature(args)), ()):
        if all(repr(source(args)) == value for source, value in trace.pins):
            # Unless another thread changed a value meanwhile.
            if (
                constants
                and not trace.pins
                and identity == native.identity_key(fn, args, snapshot.reads_by_code)
            ):
                if len(by_identity) >= _MAX_KEYS:
                    by_identity.clear()
                by_identity[identity] = trace, constants
            return trace
    return None


def record(fn: Callable[..., Any], args: tuple[Any, ...]) -> Trace:
    key = (snapshot.take(fn), native.signature(args))
    try:
        trace = _record(fn, args, pin_numbers=False)
    except TypeError:
        # Code that insists on a real int or float cannot take a Number.
        if all(isinstance(arg, Tensor) for arg in args):
            raise
        trace = _record(fn, args, pin_numbers=True)
    if None not in key:
        if len(_traces) >= _MAX_KEYS:
            for oldest in list(_traces)[: _MAX_KEYS // 2]:
                _traces.pop(oldest, None)
        _traces[key] = (trace, *_traces.get(key, ()))[:_MAX_TRACES_A_KEY]
    return trace


def _record(fn: Callable[..., Any], args: tuple[Any, ...], pin_numbers: bool) -> Trace:
    with torch.enable_grad():  # a trace serves calls in either mode
        recorder = Recorder(args)
    given = [x.pinned() if pin_numbers and type(x) is Number else x for x in recorder.arguments()]
    try:
        with torch.enable_grad(), _ScalarFactories(recorder):
            results = fn(*given)
    except TypeError as error:
        raise recorder.type_error or error from None
    return finish(recorder, results)


def result_list(results: Any) -> list[Tensor]:
    listed = list(results) if isinstance(results, tuple | list) else [results]
    if not 1 <= len(listed) <= MAX_RESULTS:
        raise ValueError(
            f"torchops.transform: fn must return 1 to {MAX_RESULTS} tensors, got {len(listed)}"
        )
    for result in listed:
        arguments.check(
            "transform", "the result of fn", result, Tensor, "a tensor or a tuple of tensors"
        )
    return listed


def finish(recorder: Recorder, results: Any) -> Trace:
    symbols = [recorder.symbol(result) for result in result_list(results)]
    program = recorder.graph.finish([(x.value.to(x.example.dtype), x.layout_step) for x in symbols])
    sources = None if recorder.sources == recorder.getters else recorder.sources
    return Trace(
        program.text(), sources, recorder.pins, not isinstance(results, Tensor), recorder.drawn_seed
    )


class _ScalarFactories(TorchFunctionMode):
    """Turns torch.tensor(0.5) and the like into constants, lest they look like captured tensors."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = names.name_of(func)
        if name in names.SCALAR_FACTORIES and args:
            number, dtype = args[0], kwargs.get("dtype")
            if name in ("zeros", "ones", "full"):
                is_scalar = isinstance(args[0], tuple | list) and not args[0]
                fill = args[1] if len(args) > 1 else kwargs.get("fill_value", float(name == "ones"))
                number = fill if is_scalar else None
            elif name == "scalar_tensor":
                dtype = dtype or torch.get_default_dtype()
            if isinstance(number, int | float):
                return self._recorder.scalar(number, dtype)
        return func(*args, **kwargs)
