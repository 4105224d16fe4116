"""Writes a launch as a C++ functor for the engine. Constants' values are not part of the text."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import STORED_AS, is_narrow_float
from torchops._program.interpreter import interpret
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import CODECS, Node
from torchops._program.schedule import Domain, Grain, Launch, Operand, Role

_EACH_LANE = "TORCHOPS_EACH_LANE(e, N)"
_BYTES = (torch.uint8, torch.int8)
_RULES = {"row_sum": "Sum", "row_max": "Largest", "row_min": "Smallest", "group_max": "Largest"}


class CFunction(NamedTuple):
    """A function of the C math library, which the primitives call as c_<name>."""

    name: str
    dtype: torch.dtype
    arity: int


class Variable(NamedTuple):
    name: str
    dtype: torch.dtype
    pack: str | None = None  # that it is a lane of
    unconverted: str | None = None  # for a cast, the expression that it converts
    noisy: tuple[str, str] | None = None  # for float32 rounded to bfloat16, that and the noise
    is_from_float32: bool = False


class Sink(NamedTuple):
    """A pack that is filled lane by lane, and the statement that takes it, as {}."""

    kind: str
    lane: str
    statement: str
    noise: str | None = None  # the lane of a second pack, which the statement takes after the first


class Writer:
    """Reads a launch's values into statements.

    Attributes:
        statements: for each node, the one that defines it; for an element, in lane `e`.
        before_lanes: for some elements, one that works on the whole pack first.

    A pack first tries quick_<name> for each function in `quick`, and starts again if in doubt.
    """

    def __init__(
        self, launch: Launch, *, in_packs: bool = True, quick: Container[CFunction] = ()
    ) -> None:
        self._quick, self._attempts = quick, dict[int, str]()
        self.launch, self.program, self._in_packs = launch, launch.program, in_packs
        self.statements: dict[int, str] = {}
        self.before_lanes: dict[int, str] = {}
        self.calls: dict[CFunction, None] = {}
        self.results = interpret(self.program, self, launch.results)

    def input(self, at: int) -> Variable:
        dtype = self.program.inputs[at]
        if self.launch.domains[at] == Domain.SCALAR:
            return self._define(at, _from_slot(dtype, f"number[{at}]"))
        if not self._in_packs:
            return self._define(at, _loaded(dtype, f"p{at}"))
        return self._load(at, Operand(Role.input, at, dtype))

    def number(self, at: int, node: Node) -> Variable:
        if node.op == "literal":
            return self._define(at, _from_slot(node.dtype, f"{node.slot():#x}ull"))
        slot = len(self.program.inputs) + self.program.constants.index(at)
        return self._define(at, _from_slot(node.dtype, f"number[{slot}]"))

    def noise(self, at: int, seed: Variable, stream: int, layout: int) -> Variable:
        positions = Operand(Role.position, layout, torch.uint64)
        if self.launch.domains[self.program.nodes[at].args[0]] != Domain.SCALAR:
            self._ask_for(at, positions)
            return self._noise(at, seed, f"p{at}[e]", stream)
        given = f"io, noise_key({seed.name}), {stream}ull << kStreamShift"
        k = self.launch.operands.index(positions)
        self.before_lanes[at] = f"const auto p{at} = noise_of<{k}>({given});"
        return self._define(at, f"p{at}[e]")

    def on_rows(self, at: int, node: Node, operands: list[Variable]) -> Variable:
        """The operations that pieces.py leaves."""
        if node.op == "extent":
            slot = len(self.program.inputs) + len(self.program.constants) + node.value
            return self._define(at, f"i64(number[{slot}])")
        if node.op == "noise_at":
            return self._noise(at, operands[0], operands[1].name, node.value)
        if node.op in CODECS:
            return self._define(at, f"{node.op}({', '.join(x.name for x in operands)})")
        if node.op != "piece":
            return self._define(at, f"t{at}.value")
        if self.launch.domains[at] == Domain.ELEMENT:
            return self._load(at, node.value)
        k, column = self.launch.operands.index(node.value), operands[0].name if operands else "0"
        fetch = f"row.template fetch<{STORED_AS[node.dtype]}, {k}>({column})"
        if self.launch.domains[at] == Domain.GROUP:
            fetch = f"group.template fetch<{STORED_AS[node.dtype]}, {k}>()"
        return self._define(at, _loaded(node.dtype, fetch))

    def cast(
        self, at: int, x: Variable, dtype: torch.dtype, saturate: bool, noise: Variable | None
    ) -> Variable:
        kind = STORED_AS[dtype]
        is_plain_widening = (
            is_narrow_float(x.dtype) and dtype == torch.float32 and not (saturate or noise)
        )
        is_of_bytes = x.dtype in _BYTES and dtype == torch.float32 and not (saturate or noise)
        if x.pack and (is_plain_widening or is_of_bytes):
            self.before_lanes[at] = f"const auto p{at} = convert<f32>({x.pack});"  # in hardware
            return self._define(at, f"p{at}[e]")
        if x.unconverted and is_plain_widening:
            narrow = STORED_AS[x.dtype]
            return self._define(at, f"rounded_to<{narrow}>(before_narrowing({x.unconverted}))")
        value = _as_number(x.name, dtype) if x.dtype == torch.bool else x.name
        value = f"saturate<{kind}>({value})" if saturate else value
        is_noisy = noise and (x.dtype, dtype) == (torch.float32, torch.bfloat16)
        noisy = (value, noise.name) if noise and is_noisy else None
        value = f"pick_neighbour<{kind}>({value}, {noise.name})" if noise else value
        converted = self._define(at, _loaded(dtype, f"convert_one<{kind}>({value})"))
        is_float32 = x.dtype == torch.float32 and not noise
        return converted._replace(unconverted=value, noisy=noisy, is_from_float32=is_float32)

    def bits(self, at: int, x: Variable, dtype: torch.dtype) -> Variable:
        return self._define(at, f"bit_cast<{STORED_AS[dtype]}>({x.name})")

    def primitive(self, at: int, op: str, operands: list[Variable]) -> Variable:
        primitive, dtype = PRIMITIVES[op], operands[-1].dtype
        if primitive.library:
            arity = 1 if op == "gate" else primitive.arity
            function = CFunction(primitive.library, dtype, arity)
            self.calls[function] = None
            if function in self._quick:
                call = f"quick_{function.name}({', '.join(x.name for x in operands)}, doubt)"
                self._attempts[at] = self._statement(at, call)
        domains = [self.launch.domains[arg] for arg in self.program.nodes[at].args]
        if (op, dtype, domains) == ("div", torch.float32, [Domain.ELEMENT, Domain.SCALAR]):
            return self._define(at, f"divide_by_number({operands[0].name}, {operands[1].name})")
        if op == "power" and self._in_packs and domains.count(Domain.ELEMENT) == 1:
            # g++ does not vectorise the choices on an operand that all lanes share.
            k = 1 - domains.index(Domain.ELEMENT)
            self.before_lanes[at] = f"const auto p{at} = repeat<N>({operands[k].name});"
            operands = [Variable(f"p{at}[e]", dtype) if i == k else operands[i] for i in (0, 1)]
        kind = computed_as(dtype)
        source = str(primitive.source).replace("T(", f"{kind}(").replace("W(", f"Wrapping<{kind}>(")
        return self._define(at, source.format(*(x.name for x in operands)))

    def _define(self, at: int, value: str) -> Variable:
        self.statements[at] = self._statement(at, value)
        return Variable(f"v{at}", self.program.nodes[at].dtype)

    def _statement(self, at: int, value: str) -> str:
        kind = computed_as(self.program.nodes[at].dtype)
        return f"[[maybe_unused]] const {kind} v{at} = {value};"

    def _noise(self, at: int, seed: Variable, position: str, stream: int) -> Variable:
        position = f"{position} + ({stream}ull << kStreamShift)"
        return self._define(at, f"noise(noise_key({seed.name}), {position})")

    def _load(self, at: int, x: Operand) -> Variable:
        self._ask_for(at, x)
        return self._define(at, _loaded(x.dtype, f"p{at}[e]"))._replace(pack=f"p{at}")

    def _ask_for(self, at: int, x: Operand) -> None:
        k = self.launch.operands.index(x)
        call = f"positions<{k}>" if x.role == Role.position else f"load<{STORED_AS[x.dtype]}, {k}>"
        pack = (
            f"unpaired(io.template {call}())" if x.grain == Grain.pair else f"io.template {call}()"
        )
        self.before_lanes[at] = f"const auto& p{at} = {pack};"

    def unit(self, header: str, body: str, qualifier: str) -> str:
        """A whole source file around `body`."""
        lines = [
            '#include "numeric/functions.h"',
            f'#include "{header}"',
            f"#define TORCHOPS_FUNCTOR {qualifier}",
            "namespace torchops::detail {",
            body,
            "}\n",
        ]
        return "\n".join(lines)

    def engine_functor(self, gpu_lanes: int, *, is_batched: bool = False) -> str:
        """Loads packs, computes lane by lane, and stores only after everything has been read.

        A thread of a batch takes several packs, and calls `prepare` for the scalars only once.
        """
        sinks = [self.store(k, y) for k, y in enumerate(self.results)]
        scalars = [self.statements[at] for at in self.nodes_in(Domain.SCALAR)]
        pack = [
            "constexpr int N = IO::lanes;",
            *self.pack_step(self.nodes_in(Domain.ELEMENT), sinks),
        ]
        members = block("TORCHOPS_FUNCTOR void operator()(const IO& io) const", scalars + pack)
        members.insert(0, "template <class IO>")
        if is_batched:
            each = block("[=](auto io) TORCHOPS_STEP", ["using IO = decltype(io);", *pack])
            body = [*scalars, "return cuda::prepared(*this,", *each, ");"]
            members = block("TORCHOPS_FUNCTOR auto prepare() const", body)
        return self.struct(
            f"static constexpr int operands = {len(self.launch.operands)}, "
            f"outputs = {len(self.results)}, gpu_lanes = {gpu_lanes};",
            *members,
        )

    def scalar_functor(self) -> str:
        """A function of one element of each input, for the plain loop."""
        inputs = enumerate(self.program.inputs)
        parameters = ", ".join(f"{STORED_AS[dtype]} p{at}" for at, dtype in inputs)
        body = [*self.statements.values(), f"return {stored(self.results[0])};"]
        return self.struct(*block(f"TORCHOPS_FUNCTOR auto operator()({parameters}) const", body))

    def nodes_in(self, domain: Domain) -> list[int]:
        return [at for at in self.statements if self.launch.domains[at] == domain]

    def total(self, at: int) -> str:
        """Declares what a reduction gathers its terms in."""
        node = self.program.nodes[at]
        rule = _RULES[node.op]
        if rule == "Largest" and self.program.nodes[node.args[0]].op == "magnitude":
            rule = "LargestMagnitude"
        return f"typename Row::template Total<{rule}<{STORED_AS[node.dtype]}>> t{at};"

    def gather(
        self, roots: Sequence[int], is_known: Callable[[int], bool]
    ) -> tuple[list[int], list[int]]:
        """The elements to compute for the roots, in order; and the known ones that they use."""
        reached, computed, recalled = set(roots), list[int](), list[int]()
        for at in filter(reached.__contains__, reversed(self.nodes_in(Domain.ELEMENT))):
            if is_known(at):
                recalled.append(at)
            else:
                computed.append(at)
                reached.update(self.program.nodes[at].args)
        return computed[::-1], recalled

    def store(self, k: int, y: Variable) -> Sink:
        kind = STORED_AS[y.dtype]
        if self.launch.operands[k].grain == Grain.pair:
            return Sink(kind, y.name, f"io.template store<{k}>(paired({{}}));")
        if y.noisy:
            lane, noise = y.noisy
            return Sink("f32", lane, f"io.template store<{k}>(noisy_bf16({{}}, {{}}));", noise)
        narrows = is_narrow_float(y.dtype) or (y.dtype in _BYTES and y.is_from_float32)
        if y.unconverted and narrows:  # hardware narrows a pack at a time
            lane = f"before_narrowing({y.unconverted})"
            return Sink("f32", lane, f"io.template store<{k}>(convert<{kind}>({{}}));")
        return Sink(kind, stored(y), f"io.template store<{k}>({{}});")

    def pack_step(
        self, nodes: Sequence[int], sinks: Sequence[Sink], recalled: Mapping[int, str] = {}
    ) -> list[str]:
        """`recalled` gives the packs of the values that are known."""
        known = [f"const auto v{at} = k{at}[e];" for at in recalled]
        results = [f"r{k}[e] = {sink.lane};" for k, sink in enumerate(sinks)]
        noises = {k: sink.noise for k, sink in enumerate(sinks) if sink.noise}
        results += [f"n{k}[e] = {noise};" for k, noise in noises.items()]

        def lanes(statements: Mapping[int, str]) -> list[str]:
            return [*known, *(statements[at] for at in nodes), *results]

        loops = block(_EACH_LANE, lanes(self.statements))
        if any(at in self._attempts for at in nodes):
            attempt = lanes(ChainMap(self._attempts, self.statements))
            loops = _unless_in_doubt(attempt, loops, len(sinks))
        return [
            *(f"const auto& k{at} = {pack};" for at, pack in recalled.items()),
            *(self.before_lanes[at] for at in nodes if at in self.before_lanes),
            *(f"Pack<{sink.kind}, N> r{k};" for k, sink in enumerate(sinks)),
            *(f"Pack<u32, N> n{k};" for k in noises),
            *loops,
            *(sink.statement.format(f"r{k}", f"n{k}") for k, sink in enumerate(sinks)),
        ]

    def struct(self, *members: str) -> str:
        slots = len(self.program.inputs) + len(self.program.constants) + len(self.launch.extents)
        return "\n".join(block("struct Functor", [f"u64 number[{slots}];", *members])) + ";"


def _unless_in_doubt(attempt: Sequence[str], again: Sequence[str], sinks: int) -> list[str]:
    """Only lanes in doubt take the second loop's results. It may call the scalar form of a C
    function where the first calls the vector form, and no result may depend on its neighbours.
    """
    first = ["u32 doubt = 0;", *attempt, "any_doubt |= doubts[e] = doubt;"]
    saved = [f"const auto first{k} = r{k};" for k in range(sinks)]
    kept = [f"{_EACH_LANE} if (!doubts[e]) r{k}[e] = first{k}[e];" for k in range(sinks)]
    return [
        "u32 doubts[N], any_doubt = 0;",
        *block(_EACH_LANE, first),
        *block("if (any_doubt)", [*saved, *again, *kept]),
    ]


def block(head: str, lines: Sequence[str]) -> list[str]:
    return [head + " {", *("  " + line for line in lines), "}"]


def step(call: str, cursor: str, lines: Sequence[str]) -> list[str]:
    """A call that takes the lines as a function of a cursor."""
    *most, end = block(f"{call}([&](auto& {cursor}) TORCHOPS_STEP", lines)
    return [*most, end + ");"]


# A bool is a C++ bool while it is computed with, and a byte in memory.


def computed_as(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else STORED_AS[dtype]


def _as_number(flag: str, dtype: torch.dtype) -> str:
    """0 or 1, to convert to `dtype`. g++ has no vector conversion from a bool to a float."""
    if not dtype.is_floating_point:
        return f"u8({flag})"
    return f"unless(!{flag}, {'f64' if dtype == torch.float64 else 'f32'}(1))"


def _loaded(dtype: torch.dtype, bits: str) -> str:
    return f"{bits}.bits != 0" if dtype == torch.bool else bits


def stored(x: Variable) -> str:
    return f"b8{{{x.name}}}" if x.dtype == torch.bool else x.name


def _from_slot(dtype: torch.dtype, slot: str) -> str:
    return _loaded(dtype, f"from_slot<{STORED_AS[dtype]}>({slot})")
