"""Everything that a function's behaviour depends on besides its arguments, as a cache key.

That is its code, and the values that it reads from defaults, closure cells and globals, followed
through the functions that it calls. Where one of those can change from within, like an object, a
list or an unknown built-in, there is no key, and the function is traced on every call.
"""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from torchops._jit import names

T = TypeVar("T")

_MAX_DEPTH = 16
_MAX_CODES = 4096
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS")

# By identity, and kept alive so that no identity is used again.
_pure: dict[int, object] = {}


class _Changeable(Exception):
    pass


def pure(value: T) -> T:
    """Declares that calling `value` depends on nothing but the arguments."""
    _pure[id(value)] = value
    return value


_PURE_BUILTINS = """
    abs all any bool dict divmod enumerate float int isinstance len list map max min pow range
    reversed round sum tuple zip
"""
for _name in _PURE_BUILTINS.split():
    pure(getattr(builtins, _name))
for _value in (torch.Tensor, torch.finfo, torch.iinfo, torch.promote_types, functools.reduce):
    pure(_value)


class _Reads:
    """The outer names that a code object reads, each with its cell and the attributes read."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.writes = False
        cells = code.co_freevars
        self.names = [
            (name, cells.index(name) if is_cell else None, path)
            for is_cell, name, path in dict.fromkeys(self._scan(code))
            if not is_cell or name in cells
        ]

    def _scan(self, code: CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in _WRITES or (
                step.opname == "STORE_DEREF" and step.argval in self.code.co_freevars
            ):
                self.writes = True
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                end = at + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                yield (
                    step.opname == "LOAD_DEREF",
                    step.argval,
                    tuple(s.argval for s in steps[at + 1 : end]),
                )
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._scan(constant)


_reads: dict[int, _Reads] = {}


def take(fn: object) -> Hashable | None:
    try:
        return _function(fn, 0) if type(fn) is FunctionType else _freeze(fn, 0)
    except (_Changeable, KeyError, ValueError, AttributeError):  # the last three: a name is unbound
        return None


def _function(fn: Any, depth: int) -> Hashable:
    """This runs on every call of transform, so the common case makes no further call."""
    reads = _reads.get(id(fn.__code__))
    if reads is None:
        if id(fn) in _pure or _is_pure(fn):
            return id(pure(fn))
        if len(_reads) >= _MAX_CODES:
            _reads.clear()
        reads = _reads[id(fn.__code__)] = _Reads(fn.__code__)
    if reads.writes or depth > _MAX_DEPTH or (fn.__dict__ and [*fn.__dict__] != ["__wrapped__"]):
        raise _Changeable
    key: tuple[Hashable, ...] = (reads,)
    scope = fn.__globals__
    for name, cell, path in reads.names:
        if cell is None:
            value = scope[name] if name in scope else fn.__builtins__[name]
        else:
            value = fn.__closure__[cell].cell_contents
        for attribute in path:
            if type(value) is not ModuleType:
                break
            value = getattr(value, attribute)
        identity = id(value)
        key += (identity if identity in _pure else _freeze(value, depth),)
    if fn.__defaults__ or fn.__kwdefaults__:
        key += (_freeze((fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items())), depth),)
    return key


def _freeze(value: Any, depth: int) -> Hashable:
    """Equal only for values that behave alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if id(value) in _pure:
        return id(value)
    kind: Any = type(value)
    if kind is float:
        return value.hex()  # type: ignore[no-any-return]
    if value is None or kind in (int, bool, str, torch.dtype, torch.device, range):
        return kind, value
    if kind is FunctionType:
        return _function(value, depth + 1)
    if kind is tuple:
        return tuple, *(_freeze(item, depth + 1) for item in value)
    if kind is functools.partial:
        return kind, _freeze((value.func, value.args, tuple(value.keywords.items())), depth + 1)
    if kind is BuiltinFunctionType and _is_pure(value):
        return id(pure(value))
    raise _Changeable


def _is_pure(function: Any) -> bool:
    module, name = function.__module__ or "", names.name_of(function)
    if module in ("math", "_operator"):
        return True
    known = (
        names.resolve(name) is not None or name in names.SCALAR_FACTORIES or name in names.QUESTIONS
    )
    return known and module.partition(".")[0] == "torch"
