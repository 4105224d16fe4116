"""Finds a function's source, and makes functions from rearranged statements of it."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torchops._fuse.steps import writing

# With these, moving a statement into a function of its own would change its meaning.
_IMMOVABLE = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.NamedExpr),
    *(ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await),
)
_INTROSPECTION = frozenset("locals vars dir eval exec _getframe currentframe breakpoint".split())


def definition(fn: FunctionType) -> ast.FunctionDef | str:
    """Returns the function's definition, or the reason why its statements cannot be moved."""
    code = fn.__code__
    text = "".join(linecache.getlines(code.co_filename, fn.__globals__))
    found = None
    for statement in _parsed(text).body:
        if code.co_firstlineno <= (statement.end_lineno or 0):
            found = _definition_in(statement, code)
            # The file may have changed since it was imported. A notebook compiles each statement
            # alone, which can give other bytecode.
            alone = ast.Module([statement], [])
            if not any(code in _functions(x) for x in (_parsed(text), alone)):
                found = None
            break
    if found is None or not code.co_argcount:
        return "its source is not available"
    nodes = [x for statement in found.body for x in ast.walk(statement)]
    words = {getattr(x, "id", None) or getattr(x, "attr", "") for x in nodes}
    is_mangled = any(x.startswith("__") and not x.endswith("__") for x in words)
    consumed = {id(y) for x in nodes if isinstance(x, ast.Call) for y in x.args}
    is_lazy = any(isinstance(x, ast.GeneratorExp) and id(x) not in consumed for x in nodes)
    if (
        is_mangled
        or is_lazy
        or words & _INTROSPECTION
        or any(isinstance(x, _IMMOVABLE) for x in nodes)
    ):
        return "its statements cannot be moved apart"
    return _with_explicit_super(copy.deepcopy(found), code.co_varnames[0])


def function(like: FunctionType, text: str, values: Mapping[str, Any]) -> FunctionType:
    """Compiles a `def` in the scope of `like`, with `values` as further outer variables.

    The text starts on the second line of the generated source.
    """
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in values.items()}
    outer = "\n    ".join([f"def outer({', '.join(cells)}):", *text.splitlines()])
    code = next(
        x
        for x in _nested(writing.compiled(outer, like.__qualname__))
        if x.co_qualname.count(".") == 2
    )
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, like.__name__, None, closure)


def with_innermost(fn: Any, replacement: Any) -> Any:
    """Returns a copy of a decorated function whose decorators call `replacement`, or None."""
    if (wrapped := getattr(fn, "__wrapped__", None)) is None:
        return replacement
    cells = list(getattr(fn, "__closure__", None) or ())
    places = [at for at, cell in enumerate(cells) if _holds(cell, wrapped)]
    if len(places) != 1 or (inner := with_innermost(wrapped, replacement)) is None:
        return None
    cells[places[0]] = CellType(inner)
    made = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    made.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(made, fn)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@functools.lru_cache(maxsize=8)
def _functions(module: ast.Module) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_nested(compile(module, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _definition_in(statement: ast.stmt, code: CodeType) -> ast.FunctionDef | None:
    for x in ast.walk(statement):
        if isinstance(x, ast.FunctionDef) and x.name == code.co_name:
            if min([x.lineno, *(y.lineno for y in x.decorator_list)]) == code.co_firstlineno:
                return x
    return None


def _with_explicit_super(found: ast.FunctionDef, this: str) -> ast.FunctionDef:
    for x in ast.walk(found):
        if isinstance(x, ast.Call) and getattr(x.func, "id", None) == "super" and not x.args:
            x.args = [ast.Name(name, ast.Load()) for name in ("__class__", this)]
    return found
