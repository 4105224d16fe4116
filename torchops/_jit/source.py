"""Writes a program as a C++ functor for the engine. Constants' values are not part of the text."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torchops._dtypes import CPP_NAMES, is_narrow_float
from torchops._jit.primitives import PRIMITIVES
from torchops._jit.program import CASTS, Node, Program


@dataclass(frozen=True)
class Variant:
    """What a kernel depends on besides its program; see csrc/ops/program.h."""

    walk: str
    rank: int
    lanes: int
    ragged: bool
    operands: str


def bits_of(node: Node) -> int:
    """A constant or literal as it lies in an 8-byte slot."""
    if not node.dtype.is_floating_point:
        return int(node.value) % 2**64
    if node.dtype == torch.float64:
        return int.from_bytes(bytes(ctypes.c_double(node.value)), "little")

    return int.from_bytes(bytes(ctypes.c_float(node.value)), "little")


@dataclass(frozen=True)
class CFunction:
    """A function of the C math library, which the primitives call as c_<name>."""

    name: str
    dtype: torch.dtype
    arity: int

    @property
    def symbol(self) -> str:
        return self.name + ("f" if self.dtype == torch.float32 else "")

    @property
    def head(self) -> str:
        kind = CPP_NAMES[self.dtype]
        return f"{kind} c_{self.name}({', '.join(f'{kind} {x}' for x in 'ab'[: self.arity])})"

    @property
    def call(self) -> str:
        return f"{self.symbol}({', '.join('ab'[: self.arity])})"


def library_calls(program: Program) -> list[CFunction]:
    nodes = [program.nodes[i] for i in program.needed([node for node, _ in program.outputs])]
    used = ((PRIMITIVES[node.op], node.dtype) for node in nodes if node.op in PRIMITIVES)
    return list(dict.fromkeys(CFunction(p.library, t, p.arity) for p, t in used if p.library))


def unit(
    program: Program, header: str, body: str, qualifier: str, declare: Callable[[CFunction], str]
) -> str:
    lines = [
        '#include "functions.h"',
        f'#include "{header}"',
        f"#define TORCHOPS_FUNCTOR {qualifier}",
        "namespace torchops::detail {",
        *map(declare, library_calls(program)),
        body,
        "}\n",
    ]
    return "\n".join(lines)


def engine_functor(program: Program, variant: Variant) -> str:
    """Loads packs, computes lane by lane, and stores only after everything has been read.

    Narrow floats are converted a pack at a time, outside the loop, where hardware can do it.
    """
    count, inputs = len(program.outputs), len(program.inputs)
    letters = variant.operands
    numbers = {i for i in range(inputs) if letters[count + i] == "n"}
    operand = {
        at: k for k, at in enumerate(at for at, letter in enumerate(letters) if letter not in "-n")
    }
    outputs = [
        (operand[j], output.node) for j, output in enumerate(program.outputs) if j in operand
    ]
    nodes = program.needed([node for _, node in outputs])

    loads, widenings, lane, results, stores = [], [], [], [], []
    for i in range(inputs):
        if count + i in operand:
            loads.append(
                f"const auto& p{i} = io.template load<{CPP_NAMES[program.inputs[i]]}, "
                f"{operand[count + i]}>();"
            )
    for p, layout in enumerate(program.positions):
        if count + inputs + p in operand:
            loads.append(
                f"const auto& at{layout} = io.template positions<{operand[count + inputs + p]}>();"
            )
    for index in nodes:
        node = program.nodes[index]
        if node.op == "input":
            value = (
                _from_slot(node.dtype, f"number[{index}]")
                if index in numbers
                else _loaded(node.dtype, f"p{index}[e]")
            )
        elif _widens_input(program, node) and node.args[0] not in numbers:
            widenings.append(f"const auto p{index} = convert<f32>(p{node.args[0]});")
            value = f"p{index}[e]"
        else:
            value = _expression(program, index)
        lane.append(_definition(node, index, value))
    for k, index in outputs:
        node = program.nodes[index]
        kind = CPP_NAMES[node.dtype]
        if node.op in CASTS and is_narrow_float(node.dtype):
            results.append(f"Pack<f32, N> r{k};")
            lane.append(f"r{k}[e] = before_narrowing({_before_cast(program, node)});")
            stores.append(f"io.template store<{k}>(convert<{kind}>(r{k}));")
        else:
            results.append(f"Pack<{kind}, N> r{k};")
            lane.append(f"r{k}[e] = {_stored(node.dtype, f'v{index}')};")
            stores.append(f"io.template store<{k}>(r{k});")

    body = [
        "constexpr int N = IO::lanes;",
        *loads,
        *widenings,
        *results,
        "TORCHOPS_EACH_LANE(e, N) {",
        *_indented(lane),
        "}",
        *stores,
    ]
    return _struct(
        program,
        [
            f"static constexpr int operands = {len(operand)}, outputs = {len(outputs)}, "
            f"gpu_lanes = {variant.lanes};",
            "template <class IO>",
            "TORCHOPS_FUNCTOR void operator()(const IO& io) const {",
            *_indented(body),
            "}",
        ],
    )


def scalar_functor(program: Program) -> str:
    """A function of one element of each input, for the plain loop."""
    result = program.outputs[0].node
    dtype = program.nodes[result].dtype
    parameters = ", ".join(f"{CPP_NAMES[kind]} p{i}" for i, kind in enumerate(program.inputs))
    body = []
    for index in program.needed([result]):
        node = program.nodes[index]
        value = (
            _loaded(node.dtype, f"p{index}") if node.op == "input" else _expression(program, index)
        )
        body.append(_definition(node, index, value))
    head = f"TORCHOPS_FUNCTOR {CPP_NAMES[dtype]} operator()({parameters}) const {{"
    return _struct(
        program, [head, *_indented([*body, f"return {_stored(dtype, f'v{result}')};"]), "}"]
    )


def _struct(program: Program, members: list[str]) -> str:
    slots = f"u64 number[{len(program.inputs) + len(program.constants)}];"
    return "\n".join(["struct Functor {", *_indented([slots, *members]), "};"])


def _indented(lines: Sequence[str]) -> list[str]:
    return ["  " + line for line in lines]


def _widens_input(program: Program, node: Node) -> bool:
    if (node.op, node.dtype, len(node.args)) != ("cast", torch.float32, 1):
        return False
    source = program.nodes[node.args[0]]
    return source.op == "input" and is_narrow_float(source.dtype)


# A bool is a C++ bool while it is computed with, and a byte in memory.


def _type(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else CPP_NAMES[dtype]


def _loaded(dtype: torch.dtype, stored: str) -> str:
    return f"{stored}.bits != 0" if dtype == torch.bool else stored


def _stored(dtype: torch.dtype, value: str) -> str:
    return f"b8{{{value}}}" if dtype == torch.bool else value


def _from_slot(dtype: torch.dtype, slot: str) -> str:
    return _loaded(dtype, f"from_slot<{CPP_NAMES[dtype]}>({slot})")


def _definition(node: Node, index: int, value: str) -> str:
    return f"[[maybe_unused]] const {_type(node.dtype)} v{index} = {value};"


def _before_cast(program: Program, node: Node) -> str:
    source, kind = node.args[0], CPP_NAMES[node.dtype]
    value = f"u8(v{source})" if program.nodes[source].dtype == torch.bool else f"v{source}"
    if node.op == "saturate":
        value = f"saturate<{kind}>({value})"
    return f"pick_neighbour<{kind}>({value}, v{node.args[1]})" if len(node.args) == 2 else value


def _expression(program: Program, index: int) -> str:
    node = program.nodes[index]
    if node.op == "constant":
        return _from_slot(
            node.dtype, f"number[{len(program.inputs) + program.constants.index(index)}]"
        )
    if node.op == "literal":
        return _from_slot(node.dtype, f"{bits_of(node):#x}ull")
    if node.op == "noise":
        stream, layout = node.value
        return f"noise(noise_key(v{node.args[0]}), at{layout}[e] + ({stream}ull << kStreamShift))"
    if node.op == "bits":
        return f"bit_cast<{CPP_NAMES[node.dtype]}>(v{node.args[0]})"
    if node.op == "custom":
        return f"v{node.args[0]}"
    if node.op in CASTS:
        return _loaded(
            node.dtype, f"convert<{CPP_NAMES[node.dtype]}>({_before_cast(program, node)})"
        )
    kind = _type(program.nodes[node.args[-1]].dtype)
    source = (
        PRIMITIVES[node.op].source.replace("T(", f"{kind}(").replace("W(", f"Wrapping<{kind}>(")
    )
    return source.format(*(f"v{arg}" for arg in node.args))
