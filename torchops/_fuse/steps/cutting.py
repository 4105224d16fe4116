"""Cuts a forward around the statements that cannot be traced, into segments that may be.

A cut function runs such a statement as it is written, and calls a function for each run of
statements around it. Control flow stays where it is, so the cut is right for every call.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torchops._fuse.steps import source, statements

# A variable has this value until its first assignment, so that it can be passed on.
_UNBOUND = object()
_FIRST_LINE = 3  # The first step follows the two lines that start with `def`.

# Returns what a cut function calls in place of a run of statements.
Wrap = Callable[["Run"], Callable[..., Any]]


@dataclass(eq=False)
class Run:
    """Statements of `origin` that end with a return, as a function with these parameters."""

    origin: FunctionType
    parameters: ast.arguments
    steps: list[ast.stmt]
    is_whole: bool = False

    @staticmethod
    def whole(fn: FunctionType) -> Run | str:
        """Returns all of a function as a run, or the reason why it cannot be cut."""
        if isinstance(found := source.definition(fn), str):
            return found
        parameters = found.args
        parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
        for x in ast.walk(parameters):
            if isinstance(x, ast.arg):
                x.annotation = None
        steps = statements.flattened(found.body)
        ends = steps and isinstance(steps[-1], ast.Return)
        return Run(fn, parameters, steps if ends else [*steps, ast.Return(None)], is_whole=True)

    @property
    def is_one_call(self) -> bool:
        """Whether no cut can make the run smaller."""
        return len(self.steps) <= 2 and not isinstance(self.steps[0], statements.COMPOUND)

    def function(self) -> FunctionType:
        return self._compiled(self.steps, {})

    def step_at(self, line: int) -> int:
        """Returns the number of the step on a line of `function`, but never the last return."""
        ends = itertools.accumulate(ast.unparse(x).count("\n") + 1 for x in self.steps[:-1])
        last = max(len(self.steps) - 2, 0)
        return next((at for at, end in enumerate(ends) if line - _FIRST_LINE < end), last)

    def cut(self, at: int, is_a_product: Callable[[str], bool], wrap: Wrap) -> FunctionType:
        """Returns the function with step `at` as it is written, and the rest in wrapped runs.

        `is_a_product` tells whether the module's attribute of some name is a linear layer.
        """
        steps, pinned = list(self.steps), self.steps[at]
        # In `act(gate(x)) * up(x)`, the activation waits for a linear layer that it does not touch.
        if (
            at
            and _calls_child(pinned, self._this, is_a_product)
            and _can_wait(steps[at - 1], pinned)
        ):
            steps[at - 1 : at + 1] = pinned, steps[at - 1]
        values: dict[str, Any] = {"_unbound": _UNBOUND}
        body = self._block(steps, set(), pinned, values, wrap)
        known = {x.arg for x in ast.walk(self.parameters) if isinstance(x, ast.arg)}
        unbound = sorted(self._locals(statements.live_before(body, set())) - known)
        return self._compiled([*(_parsed(f"{x} = _unbound") for x in unbound), *body], values)

    @property
    def _this(self) -> str:
        return self.origin.__code__.co_varnames[0]

    def _locals(self, names: set[str]) -> set[str]:
        code = self.origin.__code__
        own = {*code.co_varnames, *code.co_cellvars}
        return {x for x in names if x in own or x.startswith(statements.TEMPORARY)}

    def _block(
        self, steps: list[ast.stmt], live: set[str], pinned: Any, values: dict[str, Any], wrap: Wrap
    ) -> list[ast.stmt]:
        """Returns a block with its runs replaced by calls. `live` is what is read after it."""
        body: list[ast.stmt] = []
        end = len(steps)
        while end:
            start, returns = end, isinstance(steps[end - 1], ast.Return)
            while (
                start
                and steps[start - 1] is not pinned
                and not statements.is_pinned(steps[start - 1], returns)
            ):
                start -= 1
            if start == end:
                start -= 1
                made = [self._in_place(steps[start], live, values, wrap)]
            elif statements.do_work(steps[start:end]):
                made = [self._call(steps[start:end], live, values, wrap)]
            else:
                made = steps[start:end]
            before = statements.live_before(steps[start:end], live)
            # A temporary would otherwise keep its tensor until the function returns.
            dead = sorted(x for x in before - live if x.startswith(statements.TEMPORARY))
            if dead and not returns:
                made.append(_parsed(f"{' = '.join(dead)} = None"))
            body, live, end = made + body, before, start
        return body

    def _in_place(
        self, step: ast.stmt, live: set[str], values: dict[str, Any], wrap: Wrap
    ) -> ast.stmt:
        if not isinstance(step, statements.COMPOUND):
            return step
        # A loop may come round again, and a context manager may swallow an exception.
        live = live if isinstance(step, ast.If) else live | statements.names([step])
        step = copy.copy(step)
        for block in ("body", "orelse")[: 1 + hasattr(step, "orelse")]:
            setattr(step, block, self._block(getattr(step, block), live, None, values, wrap))
        return step

    def _call(
        self, steps: list[ast.stmt], live: set[str], values: dict[str, Any], wrap: Wrap
    ) -> ast.stmt:
        returns = isinstance(steps[-1], ast.Return)
        outputs = "".join(
            f"{x}, " for x in sorted(self._locals(statements.names(steps, ast.Store)) & live)
        )
        steps = steps if returns else [*steps, _parsed(f"return ({outputs})")]
        inputs = self._locals(statements.live_before(steps, set())) - {self._this}
        listed = ", ".join([self._this, *sorted(inputs)])
        parameters = _parsed(f"def f({listed}): pass").args
        values[name := f"_segment{len(values)}"] = wrap(Run(self.origin, parameters, steps))
        target = "return " if returns else f"{outputs} = " * bool(outputs)
        return _parsed(f"{target}{name}({listed})")  # type: ignore[no-any-return]

    def _compiled(self, steps: list[ast.stmt], values: dict[str, Any]) -> FunctionType:
        lines = [line for step in steps for line in ast.unparse(step).splitlines()]
        text = "\n    ".join(
            [f"def {self.origin.__name__}({ast.unparse(self.parameters)}):", *lines]
        )
        made = source.function(self.origin, text, values)
        if self.is_whole:
            made.__defaults__ = self.origin.__defaults__
            made.__kwdefaults__ = self.origin.__kwdefaults__
        return made


def _parsed(text: str) -> Any:
    return ast.parse(text).body[0]


def _can_wait(step: ast.stmt, other: ast.stmt) -> bool:
    """Whether the step is `variable = f(temporary)`, which `other` does not involve."""
    match step:
        case ast.Assign([ast.Name(target)], ast.Call(_, [ast.Name(operand)], [])):
            is_private = operand.startswith(statements.TEMPORARY)
            written = statements.names([other], ast.Store)
            are_apart = target not in statements.names([other], ast.expr_context)
            return is_private and are_apart and written.isdisjoint(statements.names([step]))
    return False


def _calls_child(step: ast.stmt, this: str, accepts: Callable[[str], bool]) -> bool:
    """Whether the step is `variable = self.child(...)`, for a child that `accepts` names."""
    match step:
        case ast.Assign([ast.Name()], ast.Call(ast.Attribute(ast.Name(owner), name))):
            return owner == this and accepts(name)
    return False
