"""Fuses the rotary embedding of an attention layer into one transform.

The layer finds `_NAME` as a global of its Python module, which the whole model family shares. So
the fused forward is a copy of the code that names another global, which is added beside the first.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch.nn import Module

from torchops._fuse import branches, calls
from torchops._trace import bytecode

_NAME = "apply_rotary_pos_emb"

Function = Callable[..., Any]


def recognise(module: Module) -> tuple[()] | None:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    # Globals and attributes share `co_names`, so `_rebuilt` would also rename such an attribute.
    if _NAME in bytecode.scan(forward.__code__).names:
        return None
    return () if _traceable(forward.__globals__.get(_NAME)) else None


def members(base: type[Module]) -> dict[str, Any] | None:
    unwrapped = inspect.unwrap(base.forward)
    module_globals, name = unwrapped.__globals__, f"_torchops_{_NAME}"
    forward = _rebuilt(base.forward, name)
    if forward is None:
        return None

    def rotate(*args: Any, **kwargs: Any) -> Any:
        current = module_globals[_NAME]  # Someone may have patched the global since.
        if not (fn := _traceable(current)):
            return current(*args, **kwargs)
        return calls.transform_or_eager(fn, *args, **kwargs)

    module_globals[name] = rotate
    return {"forward": forward}


def will_run(module: Module) -> bool | None:
    """Whether the layer calls `_NAME`. A setting may choose another (DeepSeek-V3), or none."""
    return branches.reaches(inspect.unwrap(type(module).forward), module, _NAME)


@functools.lru_cache(maxsize=64)
def _traceable(given: Any) -> Function | None:
    """Returns the plain function behind `given` if transform can trace it, or else None."""
    fn = given
    if isinstance(given, Module) and hasattr(given, "kernel_layer_name"):
        # The `kernels` package wraps the function in a module that reads a context variable.
        fn = inspect.getclosurevars(type(given).forward).nonlocals.get("func")
    if not isinstance(fn, FunctionType) or calls.required_names(fn) != ["q", "k", "cos", "sin"]:
        return None
    heads, angles = (2, 4, 3, 8), (2, 3, 8)
    examples = (calls.example(*shape) for shape in (heads, heads, angles, angles))
    return fn if calls.program_of(fn, *examples) else None


def _rebuilt(fn: Any, name: str) -> Function | None:
    """Copies `fn` and its decorators. The copy calls the global `name` instead of `_NAME`."""
    if not isinstance(fn, FunctionType):
        return None
    code, cells = fn.__code__, list(fn.__closure__ or ())
    if wrapped := getattr(fn, "__wrapped__", None):
        cell_indices = [index for index, cell in enumerate(cells) if _holds(cell, wrapped)]
        if len(cell_indices) != 1 or not (inner := _rebuilt(wrapped, name)):
            return None
        cells[cell_indices[0]] = CellType(inner)
    else:
        code = code.replace(co_names=tuple(name if x == _NAME else x for x in code.co_names))
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    copy.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(copy, fn)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False
