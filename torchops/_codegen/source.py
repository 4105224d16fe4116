"""Writes a launch as a C++ functor for the engine. Constants' values are not part of the text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import CPP_NAMES, is_narrow_float
from torchops._program.interpreter import interpret
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Node
from torchops._program.schedule import Domain, Launch, Operand, Role


class CFunction(NamedTuple):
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


class _Variable(NamedTuple):
    name: str
    dtype: torch.dtype
    pack: str | None = None  # that it is a lane of
    unconverted: str | None = None  # for a cast, the expression that it converts


class Writer:
    """Reads a launch's values into statements: `each` for one lane `e`, and `once` before those."""

    def __init__(self, launch: Launch, *, in_packs: bool = True) -> None:
        self.launch, self.program, self._in_packs = launch, launch.program, in_packs
        self.once: list[str] = []
        self.each: list[str] = []
        self.calls: dict[CFunction, None] = {}
        self.results = interpret(self.program, self, launch.results)

    def input(self, at: int) -> _Variable:
        dtype = self.program.inputs[at]
        if self.launch.domains[at] == Domain.SCALAR:
            return self._define(at, _from_slot(dtype, f"number[{at}]"))
        if not self._in_packs:
            return self._define(at, _loaded(dtype, f"p{at}"))
        return self._define(at, _loaded(dtype, f"p{at}[e]"))._replace(pack=f"p{at}")

    def number(self, at: int, node: Node) -> _Variable:
        if node.op == "literal":
            return self._define(at, _from_slot(node.dtype, f"{node.slot():#x}ull"))
        slot = len(self.program.inputs) + self.program.constants.index(at)
        return self._define(at, _from_slot(node.dtype, f"number[{slot}]"))

    def noise(self, at: int, seed: _Variable, stream: int, layout: int) -> _Variable:
        position = f"at{layout}[e] + ({stream}ull << kStreamShift)"
        return self._define(at, f"noise(noise_key({seed.name}), {position})")

    def cast(
        self, at: int, x: _Variable, dtype: torch.dtype, saturate: bool, noise: _Variable | None
    ) -> _Variable:
        kind = CPP_NAMES[dtype]
        if (
            x.pack
            and is_narrow_float(x.dtype)
            and dtype == torch.float32
            and not (saturate or noise)
        ):
            self.once.append(f"const auto p{at} = convert<f32>({x.pack});")  # in hardware
            return self._define(at, f"p{at}[e]")
        value = f"u8({x.name})" if x.dtype == torch.bool else x.name
        value = f"saturate<{kind}>({value})" if saturate else value
        value = f"pick_neighbour<{kind}>({value}, {noise.name})" if noise else value
        converted = _loaded(dtype, f"convert<{kind}>({value})")
        return self._define(at, converted)._replace(unconverted=value)

    def bits(self, at: int, x: _Variable, dtype: torch.dtype) -> _Variable:
        return self._define(at, f"bit_cast<{CPP_NAMES[dtype]}>({x.name})")

    def primitive(self, at: int, op: str, operands: list[_Variable]) -> _Variable:
        primitive, dtype = PRIMITIVES[op], operands[-1].dtype
        if primitive.library:
            self.calls[CFunction(primitive.library, dtype, primitive.arity)] = None
        kind = _type(dtype)
        source = str(primitive.source).replace("T(", f"{kind}(").replace("W(", f"Wrapping<{kind}>(")
        return self._define(at, source.format(*(x.name for x in operands)))

    def _define(self, at: int, value: str) -> _Variable:
        dtype = self.program.nodes[at].dtype
        lines = self.once if self.launch.domains[at] == Domain.SCALAR else self.each
        lines.append(f"[[maybe_unused]] const {_type(dtype)} v{at} = {value};")
        return _Variable(f"v{at}", dtype)

    def unit(
        self, header: str, body: str, qualifier: str, declare: Callable[[CFunction], str]
    ) -> str:
        """A whole source file around `body`."""
        lines = [
            '#include "numeric/functions.h"',
            f'#include "{header}"',
            f"#define TORCHOPS_FUNCTOR {qualifier}",
            "namespace torchops::detail {",
            *map(declare, self.calls),
            body,
            "}\n",
        ]
        return "\n".join(lines)

    def engine_functor(self, gpu_lanes: int) -> str:
        """Loads packs, computes lane by lane, and stores only after everything has been read."""
        operands = self.launch.operands
        loads = [self._load(k, x) for k, x in enumerate(operands) if x.role != Role.output]
        packs, each, stores = [], list(self.each), []
        for k, y in enumerate(self.results):
            kind = CPP_NAMES[y.dtype]
            if y.unconverted and is_narrow_float(y.dtype):  # hardware narrows a pack at a time
                packs.append(f"Pack<f32, N> r{k};")
                each.append(f"r{k}[e] = before_narrowing({y.unconverted});")
                stores.append(f"io.template store<{k}>(convert<{kind}>(r{k}));")
            else:
                packs.append(f"Pack<{kind}, N> r{k};")
                each.append(f"r{k}[e] = {_stored(y)};")
                stores.append(f"io.template store<{k}>(r{k});")
        body = ["constexpr int N = IO::lanes;", *loads, *self.once, *packs]
        body += [*_block("TORCHOPS_EACH_LANE(e, N)", each), *stores]
        return self._struct(
            f"static constexpr int operands = {len(operands)}, outputs = {len(self.results)}, "
            f"gpu_lanes = {gpu_lanes};",
            "template <class IO>",
            *_block("TORCHOPS_FUNCTOR void operator()(const IO& io) const", body),
        )

    def scalar_functor(self) -> str:
        """A function of one element of each input, for the plain loop."""
        inputs = enumerate(self.program.inputs)
        parameters = ", ".join(f"{CPP_NAMES[dtype]} p{at}" for at, dtype in inputs)
        body = [*self.once, *self.each, f"return {_stored(self.results[0])};"]
        return self._struct(*_block(f"TORCHOPS_FUNCTOR auto operator()({parameters}) const", body))

    def _load(self, k: int, x: Operand) -> str:
        if x.role == Role.position:
            return f"const auto& at{x.number} = io.template positions<{k}>();"
        kind = CPP_NAMES[self.program.inputs[x.number]]
        return f"const auto& p{x.number} = io.template load<{kind}, {k}>();"

    def _struct(self, *members: str) -> str:
        slots = f"u64 number[{len(self.program.inputs) + len(self.program.constants)}];"
        return "\n".join(_block("struct Functor", [slots, *members])) + ";"


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [head + " {", *("  " + line for line in lines), "}"]


# A bool is a C++ bool while it is computed with, and a byte in memory.


def _type(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else CPP_NAMES[dtype]


def _loaded(dtype: torch.dtype, stored: str) -> str:
    return f"{stored}.bits != 0" if dtype == torch.bool else stored


def _stored(x: _Variable) -> str:
    return f"b8{{{x.name}}}" if x.dtype == torch.bool else x.name


def _from_slot(dtype: torch.dtype, slot: str) -> str:
    return _loaded(dtype, f"from_slot<{CPP_NAMES[dtype]}>({slot})")
