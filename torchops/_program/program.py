"""The program: a typed list of primitive operations, and its text form.

The text is an argument of torchops.transform, so exported models store it. It is checked in full
before use and holds no source code. Version 1 is JSON:

    {"version": 1,
     "inputs": ["float16"],                    nodes 0.. and layouts 0.. are the inputs
     "nodes": [["cast", "float32", [0]],       operation, dtype, earlier nodes, and for some a value
               ["constant", "float32", [], "0x1.8p+1"],
               ["mul", "float32", [1, 2]],
               ["cast", "float16", [3]]],
     "layouts": [],                            steps (layouts.py); a broadcast is only its operands
     "outputs": [[4, 0]]}                      node and layout

Besides the operations of primitives.py there are:

    constant   a number that the kernel gets as an argument; floats are written in hexadecimal
    literal    a number that is compiled in
    cast       converts by the default rule; a second operand is noise for stochastic rounding
    saturate   the same with overflow="saturate"
    noise      32 random bits from an int64 seed; its value is [stream, layout of the positions]
    bits       the operand's bits as another dtype of the same width; neither is bool

and, on rows, with layouts as their value. An operand is first broadcast to its layout's length:

    row_sum, row_max, row_min
               one value for each row; [the operand's]
    pick       the element at the second operand, an int64, or 0 if there is none; [the first's]
    slice      [the operand's, the start, the result's]
    cat        [each operand's, the result's]
    length, column
               a row's length, and each element's place in it, as int64; [the row's]
    expand     the operand; [its own]
    fold       sums what broadcasting repeats; [the operand's, the result's]. It may only be a
               result, or be cast to one

and, for quantisation, where a block is so many elements along a row:

    block_max  the largest of each block; [its length, the operand's layout, the result's]
    spread     for each element, its block's entry; [the length, the result's layout]
    pairs      float4 codes, two to a byte; [the operand's layout, the result's]
    unpairs    the reverse; [the result's]
    swizzle    a matrix under scale_layout="swizzled"; [the operand's, the result's]
    unswizzle  the reverse; [the result's]
    float4_code, float4_value, divide_by_scale
               as in csrc/numeric. None of these has a derivative

and, for a backward that the function's author wrote:

    unknown    stands for a value that only the backward has; its value is a serial number
    refusal    stands for a backward that could not be traced; its value is the error's message
    pullback   takes pairs: a value, and its gradient as computed from unknowns
    custom     the first operand's value, with the second, a pullback, as its backward. The third
               and fourth are the unknowns for its gradient and for itself. Its value is [1 if
               the backward is wrong for a broadcast value, else 0; its layout]

Every later release must read every earlier version. Adding an operation needs no new version.
"""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from torchops._dtypes import DTYPES, FLOAT4, OPAQUE, is_narrow_float, name_of, wrap
from torchops._extension import native
from torchops._program.layouts import Step
from torchops._program.primitives import PRIMITIVES

VERSION = 1
# A traced function stays far below this, which leaves room for its derivatives.
MAX_NODES = 200_000
MAX_STREAMS = 64
CASTS = ("cast", "saturate")
NUMBERS = ("constant", "literal")
REDUCTIONS = ("row_sum", "row_max", "row_min")
ON_ROWS = (*REDUCTIONS, "pick", "slice", "cat", "length", "column")
ON_BLOCKS = ("block_max", "spread", "pairs", "unpairs", "swizzle", "unswizzle")
# The types of their operands and their result.
CODECS: dict[str, list[tuple[torch.dtype, ...]]] = {
    "float4_code": [(torch.float32, torch.uint32), (torch.float32, torch.uint32, torch.uint32)],
    "float4_value": [(torch.uint32, torch.float32)],
    "divide_by_scale": [(torch.float32,) * 4],
}
WITHOUT_DERIVATIVE = ("quantised", *ON_BLOCKS, *CODECS)
# Where the layouts begin in the value of each operation that has some.
_FIRST_LAYOUT = dict.fromkeys((*ON_ROWS, *ON_BLOCKS, "expand", "fold"), 0)
_FIRST_LAYOUT |= dict.fromkeys(("noise", "custom", "block_max", "spread"), 1)

Flow = Literal["value", "gradient", "tangent"]
# The operands that each of those depends on, where that is not all of them.
_FLOWS = {
    **{
        op: {"gradient": slice(0), "tangent": slice(0)}
        for op in ("detach", "bits", *WITHOUT_DERIVATIVE)
    },
    "steer": {"value": slice(1), "gradient": slice(1, 2), "tangent": slice(2, 3)},
    "custom": {"value": slice(1), "gradient": slice(1, 2), "tangent": slice(2)},
    "pullback": {"gradient": slice(0, None, 2), "tangent": slice(0, None, 2)},
}

_COMPUTED_FLOATS = (torch.float32, torch.float64)
_REDUCED = (*_COMPUTED_FLOATS, torch.int32, torch.int64, torch.uint64)
_BY_NAME = {name_of(dtype): dtype for dtype in (*DTYPES, *OPAQUE)}


class Node(NamedTuple):
    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    value: Any = None

    @property
    def layouts(self) -> tuple[int, ...]:
        return tuple(self.value[_FIRST_LAYOUT[self.op] :]) if self.op in _FIRST_LAYOUT else ()

    @property
    def passes_on(self) -> bool:
        """Whether its value is its first operand's, and it only steers derivatives."""
        if self.op in PRIMITIVES:
            return PRIMITIVES[self.op].source is None
        return self.op in ("custom", "expand")

    def with_layouts(self, change: Callable[[int], int]) -> Node:
        if not self.layouts:
            return self
        others = self.value[: _FIRST_LAYOUT[self.op]]
        return self._replace(value=(*others, *map(change, self.layouts)))

    def slot(self) -> int:
        """A constant or literal as it lies in 8 bytes."""
        if not self.dtype.is_floating_point:
            return int(self.value) % 2**64
        kind = ctypes.c_double if self.dtype == torch.float64 else ctypes.c_float
        return int.from_bytes(bytes(kind(self.value)), "little")

    def sources(self, flow: Flow) -> range:
        """The positions of the operands that its value, gradient or tangent is tied to."""
        return range(len(self.args))[_FLOWS.get(self.op, {}).get(flow, slice(None))]


class Output(NamedTuple):
    node: int
    layout: int


@dataclass(frozen=True)
class Program:
    inputs: tuple[torch.dtype, ...]
    nodes: tuple[Node, ...]  # begins with an "input" node for each input
    layouts: tuple[Step, ...]  # numbered on from the inputs
    outputs: tuple[Output, ...]

    @functools.cached_property
    def positions(self) -> list[int]:
        """The layouts that noise is drawn over."""
        return sorted({node.value[1] for node in self.nodes if node.op == "noise"})

    @functools.cached_property
    def constants(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op == "constant"]

    @functools.cached_property
    def has_rows(self) -> bool:
        """Whether the last dimension differs from the others."""
        steps = (step.op != "broadcast" for step in self.layouts)
        return any(steps) or any(node.op in (*ON_ROWS, *ON_BLOCKS) for node in self.nodes)

    @functools.cached_property
    def folds(self) -> dict[int, Node]:
        """By the number of the output that each gives."""
        found = {}
        for number, output in enumerate(self.outputs):
            node = self.nodes[output.node]
            if node.op == "cast" and len(node.args) == 1:
                node = self.nodes[node.args[0]]
            if node.op == "fold":
                found[number] = node
        return found

    @property
    def is_derivative(self) -> bool:
        """For a program with rows, whether derivative.py made it."""
        return bool(self.folds) or any(node.op == "derivative" for node in self.nodes)

    def step(self, layout: int) -> Step:
        return self.layouts[layout - len(self.inputs)]

    @functools.cached_property
    def swizzles(self) -> dict[int, Node]:
        """By the number of the output that each gives."""
        origins = (self.nodes[self.origin(output.node)] for output in self.outputs)
        return {number: node for number, node in enumerate(origins) if node.op == "swizzle"}

    def origin(self, at: int) -> int:
        """The first node that has the same bits."""
        while self.nodes[at].op == "bits" or self.nodes[at].passes_on:
            at = self.nodes[at].args[0]
        return at

    def loop_of(self, number: int) -> int:
        """The layout of the elements that an output is computed from."""
        last = self.folds.get(number) or self.swizzles.get(number)
        return last.layouts[0] if last else self.outputs[number].layout

    def needed(self, roots: Sequence[int], flow: Flow = "value") -> list[int]:
        """The nodes that `roots` are computed from, or that their derivatives reach, in order."""
        reached = set(roots)
        found = []
        for index in range(max(roots, default=-1), -1, -1):
            node = self.nodes[index]
            if index in reached and (node.dtype.is_floating_point or flow == "value"):
                found.append(index)
                reached.update(node.args[at] for at in node.sources(flow))
        return found[::-1]

    def under(self, layouts: Iterable[int]) -> set[int]:
        """The inputs that these layouts are made from."""
        reached = set(layouts)
        for index, step in reversed(list(enumerate(self.layouts, len(self.inputs)))):
            reached.update(step.shaping if index in reached else ())
        return {index for index in reached if index < len(self.inputs)}

    def ranks(self, of_inputs: Sequence[int]) -> list[int]:
        """Those of all the layouts."""
        ranks = list(of_inputs)
        for step in self.layouts:
            is_row = not step.shaping and step.op != "broadcast"
            rank = max(int(is_row), *(ranks[at] for at in step.shaping), 0)
            ranks.append(1 if step.op == "swizzled" else rank)
        return ranks

    def shaped_by(self, output: Output) -> list[int]:
        """The inputs whose shapes broadcast to the output's; with rows, but for their lengths."""
        if self.has_rows:
            return sorted(self.under([output.layout]))
        nodes = self.needed([output.node])
        noises = [self.nodes[i].value[1] for i in nodes if self.nodes[i].op == "noise"]
        read = [index for index in nodes if index < len(self.inputs)]
        return sorted(self.under([output.layout, *noises, *read]))

    def text(self) -> str:
        def entry(node: Node) -> list[Any]:
            value = node.value.hex() if isinstance(node.value, float) else node.value
            return [node.op, name_of(node.dtype), node.args, *([] if value is None else [value])]

        fields = {
            "version": VERSION,
            "inputs": [name_of(dtype) for dtype in self.inputs],
            "nodes": [entry(node) for node in self.nodes[len(self.inputs) :]],
            "layouts": [step.entry() for step in self.layouts],
            "outputs": self.outputs,
        }
        return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def parse(text: str | bytes) -> Program:
    """Reads and checks a program. Anything malformed is a ValueError."""
    try:
        _require(len(text) <= 100 * MAX_NODES, "it is too long")
        return _parse(json.loads(text))
    except (ValueError, RecursionError, OverflowError) as error:
        raise ValueError(f"torchops.transform: program is not valid: {error}") from None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _parse(fields: Any) -> Program:
    _require(isinstance(fields, dict), "it must be a JSON object")
    version = fields.get("version")
    _require(
        type(version) is int and version == VERSION,
        f"this torchops reads version {VERSION}, got {version!r}",
    )
    lists = ("inputs", "nodes", "layouts", "outputs")
    _require(
        fields.keys() == {"version", *lists}
        and all(isinstance(fields[key], list) for key in lists),
        f"it must hold a version and the lists {', '.join(lists)}",
    )
    _require(fields["inputs"] and fields["outputs"], "it needs an input and an output")
    _require(
        max(len(fields["nodes"]), len(fields["layouts"])) <= MAX_NODES,
        f"it has more than {MAX_NODES} operations",
    )

    inputs = tuple(_dtype(name) for name in fields["inputs"])
    layouts = tuple(_step(entry, at) for at, entry in enumerate(fields["layouts"], len(inputs)))
    layout_count = len(inputs) + len(layouts)
    nodes = [Node("input", dtype) for dtype in inputs]
    for entry in fields["nodes"]:
        nodes.append(_node(entry, nodes, layout_count))
    outputs = tuple(Output(*_pair(entry, len(nodes), layout_count)) for entry in fields["outputs"])

    program = Program(inputs, tuple(nodes), layouts, outputs)
    computed = {nodes[index].op for index in program.needed([node for node, _ in outputs])}
    _require(
        computed.isdisjoint(("unknown", "refusal", "pullback")),
        "a result is computed from what only a backward has",
    )
    unfolded = [
        program.folds[number].args[0] if number in program.folds else output.node
        for number, output in enumerate(outputs)
    ]
    _require(
        all(nodes[index].op != "fold" for index in program.needed(unfolded))
        and all(node.layouts[1] == outputs[at].layout for at, node in program.folds.items()),
        "a fold must be a result, with that result's layout",
    )
    operands = len(inputs) + len(outputs) + len(program.positions)
    _require(
        operands <= native.MAX_OPERANDS,
        f"it has more than {native.MAX_OPERANDS} inputs and outputs",
    )
    _require(
        len(inputs) + len(program.constants) <= native.MAX_SLOTS,
        f"it has more than {native.MAX_SLOTS} inputs and constants",
    )
    return program


def _dtype(name: Any) -> torch.dtype:
    _require(isinstance(name, str) and name in _BY_NAME, f"{name!r} is not a supported dtype")
    return _BY_NAME[name]


def _step(entry: Any, earlier: int) -> Step:
    step = Step.read(entry, earlier)
    if step is None:
        raise ValueError(f"{entry!r} is not a step from layouts with indices below {earlier}")
    return step


def _indices(entry: Any, count: int) -> tuple[int, ...]:
    valid = isinstance(entry, list) and all(
        type(index) is int and 0 <= index < count for index in entry
    )
    _require(valid, f"{entry!r} is not a list of indices below {count}")
    return tuple(entry)


def _pair(entry: Any, first_count: int, second_count: int) -> tuple[int, int]:
    _require(isinstance(entry, list) and len(entry) == 2, f"{entry!r} is not a pair")
    return _indices(entry[:1], first_count)[0], _indices(entry[1:], second_count)[0]


def _node(entry: Any, earlier: list[Node], layout_count: int) -> Node:
    _require(
        isinstance(entry, list) and len(entry) in (3, 4) and isinstance(entry[0], str),
        f"{entry!r} is not an operation",
    )
    op, dtype, args = entry[0], _dtype(entry[1]), _indices(entry[2], len(earlier))
    types = [earlier[index].dtype for index in args]
    _require(
        (len(entry) == 4) == (op in (*NUMBERS, *_FIRST_LAYOUT, "unknown", "refusal")),
        f"{entry!r} has a missing or stray value",
    )
    value: Any = None
    if op not in ("bits", *ON_BLOCKS) and not {dtype, *types}.isdisjoint(OPAQUE):
        fits = False
    elif op in CODECS:
        fits = (*types, dtype) in CODECS[op]
    elif op in ON_BLOCKS:
        value, first = _indices(entry[3], 2**62), _FIRST_LAYOUT[op]
        _indices(entry[3][first:], layout_count)
        fits = 0 not in value[:first] and _fits_blocks(op, dtype, types, len(value) - first)
    elif op in NUMBERS:
        fits, value = not args, _number(entry[3], dtype)
    elif op == "noise":
        fits, value = (
            types == [torch.int64] and dtype == torch.uint32,
            _pair(entry[3], MAX_STREAMS, layout_count),
        )
    elif op == "bits":
        fits = [x.itemsize for x in types] == [dtype.itemsize] and torch.bool not in (dtype, *types)
    elif op in ("unknown", "refusal"):
        value = entry[3]
        fits = not args and type(value) is (int if op == "unknown" else str)
    elif op == "pullback":
        fits = len(args) % 2 == 0 and all(x in _COMPUTED_FLOATS for x in (dtype, *types))
    elif op == "custom":
        value = _pair(entry[3], 2, layout_count)
        roles = [earlier[index].op for index in args[1:]]
        fits = roles == ["pullback", "unknown", "unknown"] and dtype in _COMPUTED_FLOATS
        fits = fits and [types[0], *types[2:]] == [dtype] * 3
    elif op in _FIRST_LAYOUT:
        value = _indices(entry[3], layout_count)
        fits = _fits_rows(op, dtype, types, len(value))
    elif op in CASTS:
        fits = len(args) == 1 or (types[1:] == [torch.uint32] and dtype.is_floating_point)
    else:
        _require(op in PRIMITIVES, f"the operation {op!r} is unknown")
        fits = PRIMITIVES[op].result_type(types) == dtype
    _require(fits, f"{entry!r} has the wrong number or types of operands")
    return Node(op, dtype, args, value)


def _fits_rows(op: str, dtype: torch.dtype, types: list[torch.dtype], layouts: int) -> bool:
    if op in ("length", "column"):
        return (dtype, types, layouts) == (torch.int64, [], 1)
    if op == "pick":
        return dtype in _COMPUTED_FLOATS and (types, layouts) == ([dtype, torch.int64], 1)
    if op == "cat":
        return set(types) == {dtype} and layouts == len(types) + 1
    takes = _REDUCED if op in REDUCTIONS else _COMPUTED_FLOATS if op == "fold" else DTYPES
    return dtype in takes and (types, layouts) == ([dtype], {"slice": 3, "fold": 2}.get(op, 1))


def _fits_blocks(op: str, dtype: torch.dtype, types: list[torch.dtype], layouts: int) -> bool:
    codes = {"pairs": (torch.uint32, FLOAT4), "unpairs": (FLOAT4, torch.uint32)}
    kept = (dtype if op.endswith("swizzle") else torch.float32,) * 2
    count = 2 if op in ("block_max", "pairs", "swizzle") else 1
    return (*types, dtype) == codes.get(op, kept) and layouts == count


def _number(value: Any, dtype: torch.dtype) -> bool | int | float:
    if dtype.is_floating_point:
        _require(
            isinstance(value, str) and not is_narrow_float(dtype),
            f"{value!r} is not a float32 or float64 in hexadecimal",
        )
        return float.fromhex(value)
    fits = (
        type(value) is bool
        if dtype == torch.bool
        else type(value) is int and wrap(value, dtype) == value
    )
    _require(fits, f"{value!r} is not a {name_of(dtype)}")
    return value  # type: ignore[no-any-return]
