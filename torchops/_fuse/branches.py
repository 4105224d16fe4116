"""Finds from the source whether a module's settings let its forward reach a given name."""

from __future__ import annotations

import ast
import functools
import inspect
from types import CodeType, FunctionType

from torch.nn import Module


def reaches(forward: FunctionType, module: Module, name: str) -> bool | None:
    """Whether `forward` reaches a use of `name`, given the attributes of `module`.

    Returns None if that depends on the call's arguments, or if the source is not available.
    """
    if (tree := _parsed(forward.__code__)) is None:
        return None
    scope = {forward.__code__.co_varnames[0]: module}

    def in_any(nodes: list[ast.AST]) -> bool | None:
        found = set(map(visit, nodes))
        return True if True in found else None if None in found else False

    def visit(node: ast.AST) -> bool | None:
        if isinstance(node, ast.Name):
            return node.id == name
        if not isinstance(node, ast.If | ast.IfExp):
            return in_any(list(ast.iter_child_nodes(node)))
        then, otherwise = (
            in_any([*side] if isinstance(side, list) else [side])
            for side in (node.body, node.orelse)
        )
        if then == otherwise:
            return then
        holds = _evaluated(node.test, scope)
        return None if holds is None else then if holds else otherwise

    return visit(tree)


@functools.lru_cache(maxsize=64)
def _parsed(code: CodeType) -> ast.AST | None:
    try:
        source = inspect.getsource(code)
        # A method's source is indented, and so it parses only as the body of a block.
        return ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None


def _evaluated(test: ast.expr, scope: dict[str, Module]) -> bool | None:
    """Evaluates a condition that reads only the module's attributes. Any other gives None."""
    if any(isinstance(node, ast.Call) for node in ast.walk(test)):
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "<condition>", "eval"), dict(scope)))
    except Exception:  # The condition reads an argument, a local or a missing attribute.
        return None
