"""Analyses of a function's statements: one call in each, and which variables each needs."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

TEMPORARY = "_step"
_BLOCKS = ("body", "orelse")
# The bodies of these statements are cut further. Any other statement moves whole, or not at all.
COMPOUND = (ast.If, ast.For, ast.While, ast.With)


def flattened(body: list[ast.stmt], numbers: Iterator[int] | None = None) -> list[ast.stmt]:
    """Gives each nested call and operator a statement of its own, in the order of evaluation."""
    numbers, steps = numbers or itertools.count(), list[ast.stmt]()

    def named(x: ast.expr) -> ast.expr:
        if isinstance(x, ast.Starred):
            return ast.Starred(named(x.value), ast.Load())
        if isinstance(x, ast.Name | ast.Constant):
            return x
        name, text = f"{TEMPORARY}{next(numbers)}", ast.unparse(x)
        split(x)
        steps.append(_quoting(ast.Assign([ast.Name(name, ast.Store())], x, lineno=0), text))
        return ast.Name(name, ast.Load())

    def split(x: ast.expr) -> None:
        places = _operands(x)
        working = [at for at, (owner, key) in enumerate(places) if _does_work(_get(owner, key))]
        # An operand that only reads is named too if a later one, which may change it, runs first.
        for owner, key in places[: max(working, default=-1) + 1]:
            _set(owner, key, named(_get(owner, key)))

    for statement in body:
        if isinstance(statement, ast.AnnAssign) and statement.value:
            statement = ast.Assign([statement.target], statement.value, lineno=0)
        _quoting(statement, ast.unparse(statement))
        if isinstance(statement, COMPOUND):
            for block in _BLOCKS[: 1 + hasattr(statement, "orelse")]:
                setattr(statement, block, flattened(getattr(statement, block), numbers))
        elif isinstance(statement, ast.Assign | ast.Expr):
            split(statement.value)
        elif isinstance(statement, ast.Return) and statement.value and _does_work(statement.value):
            statement.value = named(statement.value)
        elif isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            statement.value = named(statement.value)
        steps.append(statement)
    return [
        x for x in steps if not isinstance(x, ast.Expr) or not isinstance(x.value, ast.Constant)
    ]


def _quoting(step: ast.stmt, text: str) -> ast.stmt:
    vars(step)["as_written"] = text.splitlines()[0]
    return step


def as_written(step: ast.stmt) -> str:
    """Returns the start of the user's code for a step, without the temporaries."""
    text: str = vars(step).get("as_written") or ast.unparse(step)
    return text if len(text) <= 70 else f"{text[:67]}..."


def _operands(x: ast.expr) -> list[tuple[Any, Any]]:
    """Returns where the operands are that are always evaluated, in their order."""
    if isinstance(x, ast.Call):
        callee = x.func.value if isinstance(x.func, ast.Attribute) else x.func
        owner = (x.func, "value") if isinstance(x.func, ast.Attribute) else (x, "func")
        arguments = [
            *((x.args, at) for at in range(len(x.args))),
            *((y, "value") for y in x.keywords),
        ]
        return [owner] * _does_work(callee) + arguments
    if isinstance(x, ast.Tuple | ast.List):
        return [(x.elts, at) for at in range(len(x.elts))]
    if isinstance(x, ast.BinOp):
        return [(x, "left"), (x, "right")]
    if isinstance(x, ast.Attribute | ast.Subscript):
        return [(x, "value")]
    return [(x, "operand")] if isinstance(x, ast.UnaryOp) else []


def _get(owner: Any, key: Any) -> Any:
    return owner[key] if isinstance(key, int) else getattr(owner, key)


def _set(owner: Any, key: Any, value: ast.expr) -> None:
    owner.__setitem__(key, value) if isinstance(key, int) else setattr(owner, key, value)


def _does_work(x: ast.AST) -> bool:
    return any(isinstance(y, ast.Call | ast.BinOp | ast.AugAssign) for y in ast.walk(x))


def do_work(steps: Sequence[ast.stmt]) -> bool:
    return any(map(_does_work, steps))


def names(steps: Sequence[ast.AST], *contexts: type) -> set[str]:
    """Returns the variables that the statements read, or those that they use in these contexts."""
    found = set[str]()
    for x in (x for step in steps for x in ast.walk(step)):
        if isinstance(x, ast.Name) and isinstance(x.ctx, contexts or (ast.Load, ast.Del)):
            found.add(x.id)
        elif isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name):
            found.add(x.target.id)
    return found


def live_before(steps: Sequence[ast.stmt], live: set[str]) -> set[str]:
    """Returns the variables whose values may be read, given those that may be after the steps."""
    for step in reversed(steps):
        if isinstance(step, ast.Return | ast.Raise):
            live = names([step])
        elif isinstance(step, ast.Assign):
            live = (live - _assigned(step.targets)) | names([step])
        elif isinstance(step, ast.If):
            branches = live_before(step.body, live) | live_before(step.orelse, live)
            live = branches | names([step.test])
        else:
            live = live | names([step])
    return live


def _assigned(targets: Sequence[ast.expr]) -> set[str]:
    inner = (_assigned(x.elts) for x in targets if isinstance(x, ast.Tuple | ast.List))
    return {x.id for x in targets if isinstance(x, ast.Name)}.union(*inner)


def is_pinned(step: ast.AST, may_return: bool, is_in_loop: bool = False) -> bool:
    """Whether the statement must stay in its function: it jumps, or binds names in other ways."""
    if isinstance(step, ast.Return):
        return not may_return
    if isinstance(step, ast.Break | ast.Continue):
        return not is_in_loop
    if isinstance(
        step, ast.Import | ast.ImportFrom | ast.Try | ast.TryStar | ast.Match | ast.Delete
    ):
        return True
    looped = step.body if isinstance(step, ast.For | ast.While) else []
    inner = (x for x in ast.iter_child_nodes(step) if isinstance(x, ast.stmt))
    return any(is_pinned(x, may_return, is_in_loop or x in looped) for x in inner)
