"""What a function's code can read, found from its bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

# What no list of reads can stand for.
_UNGUARDED = {
    "STORE_GLOBAL": "assigns to the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "IMPORT_NAME": "imports {}",
    "LOAD_BUILD_CLASS": "defines a class",
}
# fmt: off
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
    "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
    "UNARY_NEGATIVE": "neg", "UNARY_INVERT": "invert",
}
# fmt: on


class Chain(NamedTuple):
    """A variable and the attributes read from it, one after the other."""

    scope: Literal["global", "cell", "local"]
    name: str
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.name, *self.attributes))


@dataclass
class Reads:
    """Of a function, and of the functions defined inside it."""

    chains: dict[Chain, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)  # of attributes, and operators' methods
    compared: set[Chain | None] = field(default_factory=set)  # right of `is`; None for an unknown
    problem: str | None = None


@functools.lru_cache(maxsize=4096)
def scan(code: CodeType) -> Reads:
    reads = Reads()
    for inner in _nested(code):
        chain: Chain | None = None
        before = None
        for step in dis.get_instructions(inner):
            name = step.opname
            if name == "EXTENDED_ARG":
                continue
            reads.names.update(dict.fromkeys(_names(step)))
            reads.problem = reads.problem or _problem(step, before, code.co_freevars)
            if name == "IS_OP" and (step.is_jump_target or not _is_singleton(before)):
                known = chain and chain.scope != "local" and not step.is_jump_target
                reads.compared.add(chain if known else None)
            if chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
                chain = chain._replace(attributes=(*chain.attributes, step.argval))
            else:
                loaded = _loaded(step, code.co_freevars)
                reads.chains.update(dict.fromkeys(filter(None, [chain, *loaded[:-1]])))
                chain = loaded[-1] if loaded else None
            before = step
    return reads


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _loaded(step: dis.Instruction, cells: tuple[str, ...]) -> list[Chain]:
    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [Chain("global", step.argval)]
    if step.opname == "LOAD_DEREF":
        return [Chain("cell" if step.argval in cells else "local", step.argval)]
    if "LOAD_FAST" not in step.opname or step.opname == "LOAD_FAST_AND_CLEAR":
        return []
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [Chain("local", name) for name in names[step.opname.startswith("STORE") :]]


def _names(step: dis.Instruction) -> list[str]:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
        return [step.argval]
    symbol = step.argval if step.opname == "COMPARE_OP" else step.opname
    if step.opname == "BINARY_OP":
        symbol = step.argrepr.removesuffix("=")
    name = _OPERATORS.get(symbol)
    return [f"__{prefix}{name}__" for prefix in ("", "r", "i")] if name else []


def _problem(
    step: dis.Instruction, before: dis.Instruction | None, cells: tuple[str, ...]
) -> str | None:
    if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in cells:
        return f"assigns to the outer variable {step.argval}"
    if step.opname == "MATCH_CLASS" and (step.arg or (before and before.argval)):
        return "matches an object's attributes"
    return _UNGUARDED.get(step.opname, "").format(step.argval) or None


def _is_singleton(step: dis.Instruction | None) -> bool:
    return (
        step is not None and step.opname == "LOAD_CONST" and type(step.argval) in (bool, type(None))
    )
