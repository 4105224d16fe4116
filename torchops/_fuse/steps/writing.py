"""Writes a graph's nodes as the source of a Python function, and compiles it."""

from __future__ import annotations

import itertools
import linecache
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchops._fuse.steps import operations
from torchops._fuse.steps.graph import Node
from torchops._trace.proxy_number import ProxyNumber, Size

_serial_numbers = itertools.count()


class Writer:
    """`number` gives the expression for a symbolic number, as the node that uses it needs it."""

    def __init__(self, number: Callable[[ProxyNumber, Node | None], str]) -> None:
        self.names: dict[Node, str] = {}
        self._lines: list[tuple[list[str], str, set[str]]] = []
        self._globals: dict[str, Any] = {}
        self._number, self._used = number, set[str]()
        self._variables = (f"v{k}" for k in itertools.count())

    def name(self, node: Node | None = None) -> str:
        """Returns a new variable, which from now on stands for `node`."""
        name = next(self._variables)
        if node is not None:
            self.names[node] = name
        return name

    def constant(self, value: Any) -> str:
        name = next((k for k, x in self._globals.items() if x is value), f"c{len(self._globals)}")
        self._globals[name] = value
        return name

    def expression(self, x: Any, user: Node | None = None) -> str:
        if type(x) is Node:
            if x not in self.names:
                self.add(x)
            self._used.add(self.names[x])
            return self.names[x]
        if type(x) is ProxyNumber:
            return self._number(x, user)
        if type(x) is slice:
            return f"slice({self.listed((x.start, x.stop, x.step), user)})"
        if type(x) is dict:
            return f"{{{', '.join(f'{k!r}: {self.expression(y, user)}' for k, y in x.items())}}}"
        if type(x) is Size:
            return f"{self.constant(torch.Size)}([{self.listed(x, user)}])"
        if type(x) in (tuple, list):
            return ("({})" if type(x) is tuple else "[{}]").format(self.listed(x, user))
        is_literal = type(x) in (bool, int, str) or (type(x) is float and math.isfinite(x))
        return "..." if x is ... else repr(x) if is_literal or x is None else self.constant(x)

    def listed(self, items: Iterable[Any], user: Node | None = None) -> str:
        return "".join(f"{self.expression(x, user)}, " for x in items)

    def call(self, node: Node) -> str:
        """Returns the expression that computes a node, after adding any input that is missing."""
        for x in node.inputs:
            self.expression(x)
        if node.name == operations.ITEM:
            return f"{self.expression(node.args[0])}[{node.args[1]}]"
        if node.func.__name__ == "__get__":
            return f"{self.expression(node.args[0])}.{node.name}"
        # A kernel's result need not have the strides that let stock torch's view succeed.
        func = {"view": torch.Tensor.reshape, "view_as": torch.Tensor.reshape_as}.get(node.name)
        if func is None or node.dtype != node.inputs[0].dtype or node.kwargs:
            func = node.func
        keywords = "".join(f"{k}={self.expression(x, node)}, " for k, x in node.kwargs.items())
        return f"{self.constant(func)}({self.listed(node.args, node)}{keywords})"

    def add(self, node: Node) -> None:
        outer, self._used = self._used, set()
        call = self.call(node)
        self.assign([self.name(node)], call)
        self._used = outer

    def assign(self, targets: list[str], expression: str, unpacks: bool = False) -> None:
        """Adds a statement that uses the variables in the expressions made since the last one."""
        self._lines.append(
            (targets, f"{', '.join(targets)}{',' * unpacks} = {expression}", self._used)
        )
        self._used = set()

    def function(self, name: str, parameters: list[str], result: Any) -> Callable[..., Any]:
        """Returns the function. It drops each tensor after its last use, as the stock code did."""
        body, live = [f"return {self.expression(result)}"], set(self._used)
        for targets, line, used in reversed(self._lines):
            if dead := sorted({*targets, *used}.difference(live, parameters)):
                body.append(f"del {', '.join(dead)}")
            body.append(line)
            live |= used
        source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *reversed(body)])
        exec(compiled(source, name), self._globals)
        return self._globals.pop(name)  # type: ignore[no-any-return]


def compiled(source: str, name: str) -> Any:
    """Compiles generated source, and lets tracebacks show its lines."""
    filename = f"<torchops.nn.fuse {next(_serial_numbers)}: {name}>"
    linecache.cache[filename] = (len(source), None, f"{source}\n".splitlines(True), filename)
    return compile(source, filename, "exec", dont_inherit=True)
