"""Everything that a function's behaviour depends on besides its arguments, as a cache key.

That is its code, and the values that it reads from defaults, closure cells and globals, followed
through the functions that it calls. Where one of those can change from within, like an object, a
list or an unknown built-in, there is no key, and the function is traced on every call.
"""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch

from torchops._extension import native
from torchops._jit import names

T = TypeVar("T")

_MAX_DEPTH = 16
_MAX_CODES = 4096
_CONSTANTS = (float, int, bool, str, type(None), torch.dtype, torch.device, range)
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
for _value in (
    torch.Tensor,
    torch.no_grad,
    torch.finfo,
    torch.iinfo,
    torch.promote_types,
    functools.reduce,
):
    pure(_value)


class _Reads(NamedTuple):
    # The outer names, each with its closure cell and the attributes read from it. The extension
    # reads this field too (csrc/ops/trace_keys.h).
    names: tuple[tuple[str, int | None, tuple[str, ...]], ...]
    writes: bool
    code: CodeType


# By the identity of the code, which each entry keeps alive.
reads_by_code: dict[int, _Reads] = {}


def _scan(code: CodeType) -> _Reads:
    cells, found, writes = code.co_freevars, [], False
    pending = [code]
    while pending:
        inner = pending.pop()
        pending += [constant for constant in inner.co_consts if isinstance(constant, CodeType)]
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            is_outer_cell = step.opname.endswith("_DEREF") and step.argval in cells
            if step.opname in _WRITES or (is_outer_cell and not step.opname.startswith("LOAD")):
                writes = True
            elif is_outer_cell or step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                end = at + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                cell = cells.index(step.argval) if is_outer_cell else None
                found.append((step.argval, cell, tuple(s.argval for s in steps[at + 1 : end])))
    return _Reads(tuple(dict.fromkeys(found)), writes, code)


def take(fn: object) -> Hashable | None:
    try:
        return _freeze(fn, 0)
    except _Changeable:
        return None


def constants_of(fn: Any) -> list[Any] | None:
    """The code and outer values of `fn`, if their identities alone fix what it does."""
    reads = reads_by_code.get(id(getattr(fn, "__code__", None)))
    if type(fn) is not FunctionType or reads is None or reads.writes:
        return None
    values = native.outer_values(fn, reads.names)
    if values is None or not all(id(x) in _pure or type(x) in _CONSTANTS for x in values):
        return None
    return [reads.code, *values]


def _function(fn: FunctionType, depth: int) -> Hashable:
    reads = reads_by_code.get(id(fn.__code__))
    if reads is None:
        if len(reads_by_code) >= _MAX_CODES:
            reads_by_code.clear()
        reads = reads_by_code[id(fn.__code__)] = _scan(fn.__code__)
    values = native.outer_values(fn, reads.names)
    if reads.writes or values is None or depth > _MAX_DEPTH or set(vars(fn)) - {"__wrapped__"}:
        raise _Changeable
    if fn.__defaults__ or fn.__kwdefaults__:
        values += [fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items())]
    return reads, *[_freeze(value, depth + 1) for value in values]


def _freeze(value: Any, depth: int) -> Hashable:
    """Equal only for values that behave alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if id(value) in _pure:
        return id(value)
    kind: Any = type(value)
    if kind is float:
        return value.hex()  # type: ignore[no-any-return]
    if kind in _CONSTANTS:
        return kind, value
    if kind in (FunctionType, BuiltinFunctionType) and _is_pure(value):
        return id(pure(value))
    if kind is FunctionType:
        return _function(value, depth)
    if kind is tuple:
        return tuple, *(_freeze(item, depth + 1) for item in value)
    if kind is functools.partial:
        return kind, _freeze((value.func, value.args, tuple(value.keywords.items())), depth + 1)
    raise _Changeable


def _is_pure(function: Any) -> bool:
    package = (function.__module__ or "").partition(".")[0]
    if package != "torch":
        return package in ("math", "_operator")
    name = names.name_of(function)
    return bool(names.resolve(name)) or name in names.SCALAR_FACTORIES or name in names.QUESTIONS
