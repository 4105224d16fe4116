"""Scans a function's bytecode for the variables and attributes that it can read."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

# No guard can cover the effects of these opcodes. Each text goes into the user's warning.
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


class AttributeChain(NamedTuple):
    """A variable and the attributes that are read from it in turn, as in `self.config.eps`."""

    scope: Literal["global", "cell", "local"]
    name: str
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.name, *self.attributes))


@dataclass
class Reads:
    """What a function, and the functions defined inside it, can read.

    `names` holds every attribute name in the code, and its operators' special methods. `compared`
    holds the right operands of `is`, with None for an unknown one. `problem` describes the first
    thing in the code that no guard can cover.
    """

    chains: dict[AttributeChain, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    compared: set[AttributeChain | None] = field(default_factory=set)
    problem: str | None = None


@functools.lru_cache(maxsize=4096)
def scan(code: CodeType) -> Reads:
    reads = Reads()
    for inner in _nested(code):
        chain: AttributeChain | None = None
        previous = None
        for instruction in dis.get_instructions(inner):
            name = instruction.opname
            if name == "EXTENDED_ARG":
                continue
            reads.names.update(dict.fromkeys(_names(instruction)))
            reads.problem = reads.problem or _problem(instruction, previous, code.co_freevars)
            if name == "IS_OP" and (instruction.is_jump_target or not _is_singleton(previous)):
                known = chain and chain.scope != "local" and not instruction.is_jump_target
                reads.compared.add(chain if known else None)
            if chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
                chain = chain._replace(attributes=(*chain.attributes, instruction.argval))
            else:
                loaded = _loaded(instruction, code.co_freevars)
                reads.chains.update(dict.fromkeys(filter(None, [chain, *loaded[:-1]])))
                chain = loaded[-1] if loaded else None
            previous = instruction
    return reads


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _loaded(instruction: dis.Instruction, cells: tuple[str, ...]) -> list[AttributeChain]:
    """Returns the variables that an instruction loads; a fused LOAD_FAST can load two."""
    if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [AttributeChain("global", instruction.argval)]
    if instruction.opname == "LOAD_DEREF":
        name = instruction.argval
        return [AttributeChain("cell" if name in cells else "local", name)]
    if "LOAD_FAST" not in instruction.opname or instruction.opname == "LOAD_FAST_AND_CLEAR":
        return []
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    loaded = names[instruction.opname.startswith("STORE") :]
    return [AttributeChain("local", name) for name in loaded]


def _names(instruction: dis.Instruction) -> list[str]:
    """Returns the attribute that an instruction names, or the special methods that it may call."""
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
        return [instruction.argval]
    symbol = instruction.argval if instruction.opname == "COMPARE_OP" else instruction.opname
    if instruction.opname == "BINARY_OP":
        symbol = instruction.argrepr.removesuffix("=")
    name = _OPERATORS.get(symbol)
    return [f"__{prefix}{name}__" for prefix in ("", "r", "i")] if name else []


def _problem(
    instruction: dis.Instruction, previous: dis.Instruction | None, cells: tuple[str, ...]
) -> str | None:
    if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in cells:
        return f"assigns to the outer variable {instruction.argval}"
    if instruction.opname == "MATCH_CLASS" and (instruction.arg or (previous and previous.argval)):
        return "matches an object's attributes"
    return _UNGUARDED.get(instruction.opname, "").format(instruction.argval) or None


def _is_singleton(instruction: dis.Instruction | None) -> bool:
    if instruction is None or instruction.opname != "LOAD_CONST":
        return False
    return type(instruction.argval) in (bool, type(None))
