"""Writes a launch as a C++ functor for the engine.

In the generated code, `v7` is node 7's value, `p7` its whole pack and `t7` its accumulator. `N` is
the pack size, and `e` an index into the pack. Scalar inputs, constants and extents are read from
the functor's `number` slots, so their values are not part of the source.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import STORED_AS, is_narrow_float
from torchops._program.interpreter import interpret
from torchops._program.launch import Domain, Granularity, Launch, Operand, Role
from torchops._program.nodes import CODECS, Node
from torchops._program.primitives import PRIMITIVES

_EACH_ELEMENT = "TORCHOPS_STATIC_FOR(e, N)"
_BYTES = (torch.uint8, torch.int8)


class CFunction(NamedTuple):
    """A function of the C math library, which the primitives call as c_<name>."""

    name: str
    dtype: torch.dtype
    arity: int


class Variable(NamedTuple):
    """The C++ variable of a node, with what later casts and stores need to pick faster code.

    Attributes:
        pack: the name of the loaded pack that it is an element of.
        unconverted: for a cast, the expression that it converts.
        stochastic: for a float32 that is rounded stochastically to bfloat16, the expressions of
            that float32 and of its random bits.
        is_from_float32: whether it is a cast from float32 without random bits.
    """

    name: str
    dtype: torch.dtype
    pack: str | None = None
    unconverted: str | None = None
    stochastic: tuple[str, str] | None = None
    is_from_float32: bool = False


class Sink(NamedTuple):
    """A pack that is filled with `element`, and the statement that consumes it in place of {}."""

    cpp_type: str
    element: str
    statement: str
    # This is the element of a second pack, which the statement takes after the first.
    random_bits: str | None = None


class Writer:
    """The interpreter's visitor that turns a launch's nodes into C++ statements.

    Args:
        in_packs: whether inputs are loaded in packs. If not, they are the functor's parameters.
        fast: the functions for which a pack first tries fast_<name>, and falls back on c_<name>.

    Attributes:
        statements: for each node, the statement that defines it; for an element, at index `e`.
        pack_statements: for some nodes, a statement on the whole pack, before the loop over `e`.
        calls: the C math functions that the statements call.
        results: the variable for each stored operand.
    """

    def __init__(
        self, launch: Launch, *, in_packs: bool = True, fast: Container[CFunction] = ()
    ) -> None:
        self._fast, self._fast_statements = fast, dict[int, str]()
        self.launch, self.program, self._in_packs = launch, launch.program, in_packs
        self.statements: dict[int, str] = {}
        self.pack_statements: dict[int, str] = {}
        self.calls: dict[CFunction, None] = {}
        self.results = interpret(self.program, self, launch.results)

    def input(self, index: int) -> Variable:
        dtype = self.program.inputs[index]
        if self.launch.domains[index] == Domain.SCALAR:
            return self._define(index, _from_slot(dtype, f"number[{index}]"))
        if not self._in_packs:
            return self._define(index, _loaded(dtype, f"p{index}"))
        return self._load(index, Operand(Role.input, index, dtype))

    def number(self, index: int, node: Node) -> Variable:
        if node.op == "literal":
            return self._define(index, _from_slot(node.dtype, f"{node.slot():#x}ull"))
        slot = len(self.program.inputs) + self.program.constants.index(index)
        return self._define(index, _from_slot(node.dtype, f"number[{slot}]"))

    def random_bits(self, index: int, seed: Variable, stream: int, layout: int) -> Variable:
        positions = Operand(Role.position, layout, torch.uint64)
        if self.launch.domains[self.program.nodes[index].args[0]] != Domain.SCALAR:
            self._load_pack(index, positions)
            return self._random_bits(index, seed, f"p{index}[e]", stream)
        arguments = f"io, random_key({seed.name}), {stream}ull << kStreamShift"
        k = self.launch.operands.index(positions)
        self.pack_statements[index] = f"const auto p{index} = random_bits_of<{k}>({arguments});"
        return self._define(index, f"p{index}[e]")

    def other(self, index: int, node: Node, operands: list[Variable]) -> Variable:
        """Writes a codec, a reduction's result, or an operation that plan/lowering.py adds."""
        if node.op == "extent":
            slot = len(self.program.inputs) + len(self.program.constants) + node.value
            return self._define(index, f"i64(number[{slot}])")
        if node.op == "random_bits_at":
            return self._random_bits(index, operands[0], operands[1].name, node.value)
        if node.op in CODECS:
            return self._define(index, f"{node.op}({', '.join(x.name for x in operands)})")
        if node.op != "load_segment":
            return self._define(index, f"t{index}.value")
        if self.launch.domains[index] == Domain.ELEMENT:
            return self._load(index, node.value)
        k, column = self.launch.operands.index(node.value), operands[0].name if operands else "0"
        load = f"row.template load_scalar<{STORED_AS[node.dtype]}, {k}>({column})"
        if self.launch.domains[index] == Domain.QUANT_GROUP:
            load = f"quant_group.template load_scalar<{STORED_AS[node.dtype]}, {k}>()"
        return self._define(index, _loaded(node.dtype, load))

    def cast(
        self,
        index: int,
        x: Variable,
        dtype: torch.dtype,
        saturate: bool,
        random_bits: Variable | None,
    ) -> Variable:
        cpp_type = STORED_AS[dtype]
        is_plain_widening = (
            is_narrow_float(x.dtype) and dtype == torch.float32 and not (saturate or random_bits)
        )
        is_of_bytes = x.dtype in _BYTES and dtype == torch.float32 and not (saturate or random_bits)
        # Converting a whole pack at once uses the hardware's packed conversions.
        if x.pack and (is_plain_widening or is_of_bytes):
            self.pack_statements[index] = f"const auto p{index} = convert<f32>({x.pack});"
            return self._define(index, f"p{index}[e]")
        if x.unconverted and is_plain_widening:
            narrow = STORED_AS[x.dtype]
            return self._define(index, f"rounded_to<{narrow}>(before_narrowing({x.unconverted}))")
        value = _as_number(x.name, dtype) if x.dtype == torch.bool else x.name
        value = f"saturate<{cpp_type}>({value})" if saturate else value
        is_stochastic = random_bits and (x.dtype, dtype) == (torch.float32, torch.bfloat16)
        stochastic = (value, random_bits.name) if random_bits and is_stochastic else None
        value = f"pick_neighbour<{cpp_type}>({value}, {random_bits.name})" if random_bits else value
        converted = self._define(index, _loaded(dtype, f"convert_one<{cpp_type}>({value})"))
        is_float32 = x.dtype == torch.float32 and not random_bits
        return converted._replace(
            unconverted=value, stochastic=stochastic, is_from_float32=is_float32
        )

    def bits(self, index: int, x: Variable, dtype: torch.dtype) -> Variable:
        return self._define(index, f"bit_cast<{STORED_AS[dtype]}>({x.name})")

    def primitive(self, index: int, op: str, operands: list[Variable]) -> Variable:
        primitive, dtype = PRIMITIVES[op], operands[-1].dtype
        if primitive.library:
            arity = 1 if op == "gate" else primitive.arity
            function = CFunction(primitive.library, dtype, arity)
            self.calls[function] = None
            if function in self._fast:
                call = (
                    f"fast_{function.name}({', '.join(x.name for x in operands)}, needs_fallback)"
                )
                self._fast_statements[index] = self._statement(index, call)
        domains = [self.launch.domains[arg] for arg in self.program.nodes[index].args]
        if (op, dtype, domains) == ("div", torch.float32, [Domain.ELEMENT, Domain.SCALAR]):
            return self._define(index, f"divide_by_number({operands[0].name}, {operands[1].name})")
        if op == "power" and self._in_packs and domains.count(Domain.ELEMENT) == 1:
            # g++ does not vectorise the choices on an operand that all elements share.
            k = 1 - domains.index(Domain.ELEMENT)
            self.pack_statements[index] = f"const auto p{index} = repeat<N>({operands[k].name});"
            operands = [Variable(f"p{index}[e]", dtype) if i == k else operands[i] for i in (0, 1)]
        cpp_type = computed_as(dtype)
        source = (
            str(primitive.source)
            .replace("T(", f"{cpp_type}(")
            .replace("W(", f"Wrapping<{cpp_type}>(")
        )
        return self._define(index, source.format(*(x.name for x in operands)))

    def _define(self, index: int, value: str) -> Variable:
        self.statements[index] = self._statement(index, value)
        return Variable(f"v{index}", self.program.nodes[index].dtype)

    def _statement(self, index: int, value: str) -> str:
        cpp_type = computed_as(self.program.nodes[index].dtype)
        return f"[[maybe_unused]] const {cpp_type} v{index} = {value};"

    def _random_bits(self, index: int, seed: Variable, position: str, stream: int) -> Variable:
        position = f"{position} + ({stream}ull << kStreamShift)"
        return self._define(index, f"random_bits(random_key({seed.name}), {position})")

    def _load(self, index: int, x: Operand) -> Variable:
        self._load_pack(index, x)
        return self._define(index, _loaded(x.dtype, f"p{index}[e]"))._replace(pack=f"p{index}")

    def _load_pack(self, index: int, x: Operand) -> None:
        k = self.launch.operands.index(x)
        call = f"positions<{k}>" if x.role == Role.position else f"load<{STORED_AS[x.dtype]}, {k}>"
        pack = (
            f"unpack_float4(io.template {call}())"
            if x.granularity == Granularity.pair
            else f"io.template {call}()"
        )
        self.pack_statements[index] = f"const auto& p{index} = {pack};"

    def unit(self, header: str, body: str, qualifier: str) -> str:
        """Returns a whole translation unit around `body`."""
        lines = [
            '#include "numeric/functions.h"',
            f'#include "{header}"',
            f"#define TORCHOPS_FUNCTOR {qualifier}",
            "namespace torchops::detail {",
            body,
            "}\n",
        ]
        return "\n".join(lines)

    def engine_functor(self, gpu_pack_size: int, *, is_batched: bool = False) -> str:
        """Returns the functor for an elementwise kernel.

        It loads packs, computes element by element, and stores only after everything has been read.
        A thread of a batch takes several packs, so there `prepare` computes the scalars only once.
        """
        sinks = [self.store(k, y) for k, y in enumerate(self.results)]
        scalars = [self.statements[index] for index in self.nodes_in(Domain.SCALAR)]
        pack = [
            "constexpr int N = IO::pack_size;",
            *self.pack_body(self.nodes_in(Domain.ELEMENT), sinks),
        ]
        members = block("TORCHOPS_FUNCTOR void operator()(const IO& io) const", scalars + pack)
        members.insert(0, "template <class IO>")
        if is_batched:
            each = block("[=](auto io) TORCHOPS_INLINE_LAMBDA", ["using IO = decltype(io);", *pack])
            body = [*scalars, "return cuda::prepared(*this,", *each, ");"]
            members = block("TORCHOPS_FUNCTOR auto prepare() const", body)
        return self.struct(
            f"static constexpr int operands = {len(self.launch.operands)}, "
            f"outputs = {len(self.results)}, gpu_pack_size = {gpu_pack_size};",
            *members,
        )

    def scalar_functor(self) -> str:
        """Returns a functor of one element of each input, for the reference kernel."""
        inputs = enumerate(self.program.inputs)
        parameters = ", ".join(f"{STORED_AS[dtype]} p{index}" for index, dtype in inputs)
        body = [*self.statements.values(), f"return {stored(self.results[0])};"]
        return self.struct(*block(f"TORCHOPS_FUNCTOR auto operator()({parameters}) const", body))

    def nodes_in(self, domain: Domain) -> list[int]:
        return [index for index in self.statements if self.launch.domains[index] == domain]

    def accumulator(self, index: int) -> str:
        """Returns the declaration of a reduction's accumulator."""
        node = self.program.nodes[index]
        kind = "max" if node.op == "group_max" else node.value[0]
        return f"typename Row::template Accumulator<{self.reduce_op(kind, node.args[0])}> t{index};"

    def reduce_op(self, kind: str, term: int) -> str:
        """Returns the C++ operator that reduces a node's values (csrc/engine/row_functor.h)."""
        node = self.program.nodes[term]
        name = "AbsMax" if (kind, node.op) == ("max", "magnitude") else kind.capitalize()
        return f"{name}<{STORED_AS[node.dtype]}>"

    def dependencies(
        self, roots: Sequence[int], is_known: Callable[[int], bool]
    ) -> tuple[list[int], list[int]]:
        """Returns the per-element nodes that `roots` need: those to compute, and those known."""
        reached, computed, reused = set(roots), list[int](), list[int]()
        for index in filter(reached.__contains__, reversed(self.nodes_in(Domain.ELEMENT))):
            if is_known(index):
                reused.append(index)
            else:
                computed.append(index)
                reached.update(self.program.nodes[index].args)
        return computed[::-1], reused

    def store(self, k: int, y: Variable) -> Sink:
        """Returns the sink that stores `y` to operand `k`."""
        cpp_type = STORED_AS[y.dtype]
        if self.launch.operands[k].granularity == Granularity.pair:
            return Sink(cpp_type, y.name, f"io.template store<{k}>(pack_float4({{}}));")
        if y.stochastic:
            element, random_bits = y.stochastic
            return Sink(
                "f32",
                element,
                f"io.template store<{k}>(round_stochastic_bf16({{}}, {{}}));",
                random_bits,
            )
        narrows = is_narrow_float(y.dtype) or (y.dtype in _BYTES and y.is_from_float32)
        if y.unconverted and narrows:  # The hardware narrows a pack at a time.
            element = f"before_narrowing({y.unconverted})"
            return Sink("f32", element, f"io.template store<{k}>(convert<{cpp_type}>({{}}));")
        return Sink(cpp_type, stored(y), f"io.template store<{k}>({{}});")

    def pack_body(
        self, nodes: Sequence[int], sinks: Sequence[Sink], reused: Mapping[int, str] = {}
    ) -> list[str]:
        """Returns the statements that compute `nodes` for one pack, and then feed the sinks.

        `reused` maps each node that was computed earlier to the expression of its pack.
        """
        known = [f"const auto v{index} = k{index}[e];" for index in reused]
        results = [f"r{k}[e] = {sink.element};" for k, sink in enumerate(sinks)]
        randoms = {k: sink.random_bits for k, sink in enumerate(sinks) if sink.random_bits}
        results += [f"n{k}[e] = {random_bits};" for k, random_bits in randoms.items()]

        def loop_body(statements: Mapping[int, str]) -> list[str]:
            return [*known, *(statements[index] for index in nodes), *results]

        loops = block(_EACH_ELEMENT, loop_body(self.statements))
        if any(index in self._fast_statements for index in nodes):
            fast_path = loop_body(ChainMap(self._fast_statements, self.statements))
            loops = _with_fallback(fast_path, loops, len(sinks))
        return [
            *(f"const auto& k{index} = {pack};" for index, pack in reused.items()),
            *(self.pack_statements[index] for index in nodes if index in self.pack_statements),
            *(f"Pack<{sink.cpp_type}, N> r{k};" for k, sink in enumerate(sinks)),
            *(f"Pack<u32, N> n{k};" for k in randoms),
            *loops,
            *(sink.statement.format(f"r{k}", f"n{k}") for k, sink in enumerate(sinks)),
        ]

    def struct(self, *members: str) -> str:
        slots = len(self.program.inputs) + len(self.program.constants) + self.launch.arguments
        return "\n".join(block("struct Functor", [f"u64 number[{slots}];", *members])) + ";"


def _with_fallback(fast_path: Sequence[str], full_path: Sequence[str], sinks: int) -> list[str]:
    """Returns a loop over the fast path, and then the full path if any element needs it.

    Only those elements take the full path's results. It may call the scalar form of a C function
    where the fast path calls the vector form, and no result may depend on its neighbours.
    """
    first = [
        "u32 needs_fallback = 0;",
        *fast_path,
        "any_fallback |= fallbacks[e] = needs_fallback;",
    ]
    saved = [f"const auto first{k} = r{k};" for k in range(sinks)]
    restored = [f"{_EACH_ELEMENT} if (!fallbacks[e]) r{k}[e] = first{k}[e];" for k in range(sinks)]
    return [
        "u32 fallbacks[N], any_fallback = 0;",
        *block(_EACH_ELEMENT, first),
        *block("if (any_fallback)", [*saved, *full_path, *restored]),
    ]


def block(head: str, lines: Sequence[str]) -> list[str]:
    return [head + " {", *("  " + line for line in lines), "}"]


def lambda_call(call: str, cursor: str, lines: Sequence[str]) -> list[str]:
    """Returns a C++ call whose argument is a lambda of `cursor`, with `lines` as its body."""
    *opening, end = block(f"{call}([&](auto& {cursor}) TORCHOPS_INLINE_LAMBDA", lines)
    return [*opening, end + ");"]


# A bool is a C++ bool while it is computed with, and a byte in memory.


def computed_as(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else STORED_AS[dtype]


def _as_number(flag: str, dtype: torch.dtype) -> str:
    """Returns a bool as 0 or 1, ready for `dtype`. g++ cannot vectorise a bool's cast to float."""
    if not dtype.is_floating_point:
        return f"u8({flag})"
    return f"zero_if(!{flag}, {'f64' if dtype == torch.float64 else 'f32'}(1))"


def _loaded(dtype: torch.dtype, bits: str) -> str:
    return f"{bits}.bits != 0" if dtype == torch.bool else bits


def stored(x: Variable) -> str:
    return f"b8{{{x.name}}}" if x.dtype == torch.bool else x.name


def _from_slot(dtype: torch.dtype, slot: str) -> str:
    return _loaded(dtype, f"from_slot<{STORED_AS[dtype]}>({slot})")
