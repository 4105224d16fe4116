"""Scans a function's bytecode for the variables and attributes that it can read."""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

# No guard can cover the effects of these opcodes. Each text goes into the user's warning.
_UNGUARDED = {
    "STORE_GLOBAL": "assigns to the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "IMPORT_NAME": "imports {}",
    "LOAD_BUILD_CLASS": "defines a class",
}
_EFFECTS = {
    "STORE_ATTR": "assigns to the attribute {}",
    "DELETE_ATTR": "deletes the attribute {}",
    **dict.fromkeys(("BEFORE_WITH", "LOAD_SPECIAL"), "has a with statement"),
}
CLEANUP = "has a finally clause, or catches every exception"
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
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

    `names` holds every attribute name in the code, and its operators' special methods. `asked`
    holds those that getattr or hasattr asks for, whose absence matters too. `compared`
    holds the right operands of `is`, with None for an unknown one. `problem` describes the first
    thing in the code that no guard can cover, and `effect` the first that may outlast a call.
    """

    chains: dict[AttributeChain, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    asked: dict[str, None] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)  # These are `import x` statements.
    identified: dict[str, None] = field(default_factory=dict)  # These variables go to `id`.
    # These names are not read along a chain, and these variables may change before a chain reads
    # them.
    loose: dict[str, None] = field(default_factory=dict)
    unsettled: set[str] = field(default_factory=set)
    compared: set[AttributeChain | None] = field(default_factory=set)
    problem: str | None = None
    effect: str | None = None


@functools.lru_cache(maxsize=4096)
def scan(code: CodeType) -> Reads:
    reads = Reads()
    _scan(code, code.co_freevars, lambda instruction: reads)
    return reads


@functools.lru_cache(maxsize=4096)
def scan_lines(code: CodeType) -> dict[int, Reads]:
    """Returns each line's reads. Those of a nested function count for the line that makes it."""
    lines, line = defaultdict[int, Reads](Reads), code.co_firstlineno

    def of_line(instruction: dis.Instruction) -> Reads:
        nonlocal line
        line = (instruction.positions and instruction.positions.lineno) or line
        return lines[line]

    _scan(code, code.co_freevars, of_line)
    if has_cleanup(code):
        # The `try` line comes just before the instructions that the handler covers.
        starts = {entry.start for entry in dis.Bytecode(code).exception_entries}  # type: ignore[attr-defined]
        for x, following in itertools.pairwise(dis.get_instructions(code)):
            if x.opname == "NOP" and following.offset in starts:
                of_line(x).effect = CLEANUP
    return dict(lines)


@functools.lru_cache(maxsize=4096)
def has_cleanup(code: CodeType) -> bool:
    """Whether the code has a handler that runs for any exception, other than that of a `with`."""
    names = (x.opname for x in dis.get_instructions(code))
    steps = [name for name in names if not name.startswith(("LOAD_", "BUILD_", "EXTENDED"))]
    selective = ("CHECK_EXC_MATCH", "WITH_EXCEPT_START")
    return any(a == "PUSH_EXC_INFO" and b not in selective for a, b in itertools.pairwise(steps))


def _scan(
    code: CodeType, cells: tuple[str, ...], reads_of: Callable[[dis.Instruction], Reads]
) -> None:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    chain: AttributeChain | None = None
    previous, owner = None, Reads()  # A chain belongs to the line on which it starts.
    is_shared, asked = False, tuple[str, ...]()
    stored: set[tuple[int, str]] = set()
    for at, instruction in enumerate(instructions):
        name, reads = instruction.opname, reads_of(instruction)
        if isinstance(instruction.argval, CodeType):
            _scan(instruction.argval, cells, lambda _, reads=reads: reads)  # type: ignore[misc]
            reads.unsettled.update(x.name for x in reads.chains if x.scope == "local")
        if name.startswith(("STORE_FAST", "STORE_DEREF")):
            stored.update((id(reads), x) for x in _variables(instruction))
        reads.names.update(dict.fromkeys(_names(instruction)))
        reads.problem = reads.problem or _problem(instruction, previous, cells)
        reads.effect = reads.effect or _EFFECTS.get(name, "").format(instruction.argval) or None
        if name == "STORE_FAST" and previous and previous.opname == "IMPORT_NAME":
            reads.imported[instruction.argval] = previous.argval
        if name == "IS_OP" and (instruction.is_jump_target or not _is_singleton(previous)):
            known = chain and chain.scope != "local" and not instruction.is_jump_target
            reads.compared.add(chain if known else None)
        if chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
            # In `(a if test else b).name`, the name is also read from what ends another chain.
            is_shared = is_shared or instruction.is_jump_target
            reads.loose.update(dict.fromkeys(_names(instruction) * is_shared))
            chain = chain._replace(attributes=(*chain.attributes, instruction.argval))
        else:
            loaded = _loaded(instruction, cells)
            reads.loose.update(dict.fromkeys(_names(instruction)))
            reads.unsettled.update(x.name for x in loaded if (id(reads), x.name) in stored)
            if chain:
                owner.chains[chain._replace(attributes=(*chain.attributes, *asked))] = None
                asked = ()
            match instruction.argval, _plain_arguments(instructions, at):
                case "getattr" | "hasattr", [(load, _), ("LOAD_CONST", str(attribute)), *_]:
                    # The name continues the chain of the first argument.
                    reads.names[attribute] = reads.asked[attribute] = None
                    loaded, asked = [], (attribute,) * (load != "LOAD_CONST")
                case "id", [("LOAD_FAST", variable)]:
                    reads.identified[variable], loaded = None, []
            reads.chains.update(dict.fromkeys(loaded[:-1]))
            chain, owner, is_shared = loaded[-1] if loaded else None, reads, False
        previous = instruction


def _plain_arguments(instructions: list[dis.Instruction], at: int) -> list[tuple[str, Any]]:
    """Returns each argument's last load, if a global is called here with nothing but loads."""
    arguments: list[tuple[str, Any]] = []
    for x in instructions[at + 1 : at + 16] if instructions[at].opname == "LOAD_GLOBAL" else ():
        if x.is_jump_target or not x.opname.startswith(("LOAD_", "PRECALL")):
            is_call = x.opname == "CALL" and x.arg == len(arguments) and not x.is_jump_target
            return arguments if is_call else []
        if x.opname == "LOAD_ATTR":
            arguments[-1:] = [(x.opname, x.argval)]
        elif x.opname != "PRECALL":
            arguments.append((x.opname.removesuffix("_BORROW"), x.argval))
    return []


def _loaded(instruction: dis.Instruction, cells: tuple[str, ...]) -> list[AttributeChain]:
    """Returns the variables that an instruction loads; a fused LOAD_FAST can load two."""
    if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [AttributeChain("global", instruction.argval)]
    if instruction.opname == "LOAD_DEREF":
        name = instruction.argval
        return [AttributeChain("cell" if name in cells else "local", name)]
    if "LOAD_FAST" not in instruction.opname or instruction.opname == "LOAD_FAST_AND_CLEAR":
        return []
    loaded = _variables(instruction)[instruction.opname.startswith("STORE") :]
    return [AttributeChain("local", name) for name in loaded]


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _names(instruction: dis.Instruction) -> list[str]:
    """Returns the attribute that an instruction names, or the special methods that it may call."""
    if instruction.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR", "DELETE_ATTR"):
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
