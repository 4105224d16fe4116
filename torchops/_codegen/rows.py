"""Writes a launch as a functor of one row, for the cursors in csrc/engine.

The functor goes through *phases*. Each loops over the row for all the reductions whose operands are
known by then, and the last one writes the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchops._codegen import quant_groups
from torchops._codegen.source import Sink, Writer, block, lambda_call, stored
from torchops._dtypes import STORED_AS, is_narrow_float
from torchops._extension import native
from torchops._program.launch import PER_ROW, CrossRow, Domain, Granularity, Role
from torchops._program.nodes import Node
from torchops._program.primitives import PRIMITIVES

_NUMBERS = (
    "rank",
    "pack_size",
    "packs_per_thread",
    "group_threads",
    "quant_group_threads",
    "launch_bound",
)
_FLAGS = """
    partial_packs checks_last_pack_only split clustered transposed streamed in_place
    syncs_before_stores reduces_across_rows quant_groups_in_registers prefetches_rows
    saves_reductions loads_reductions stages_outputs
""".split()


@dataclass
class _Loop:
    """One loop along the row, within one phase.

    `computed` lists the per-element nodes that it computes, and `reused` those read from the cache.
    """

    number: int
    sinks: list[tuple[int, Sink]] = field(default_factory=list)  # Each comes with its node.
    # These statements store the results that have one value for each quantisation group.
    group_stores: list[tuple[int, str]] = field(default_factory=list)
    has_pairs: bool = False
    computed: list[int] = field(default_factory=list)
    reused: list[int] = field(default_factory=list)


def source(writer: Writer, variant: Any) -> str:
    """Returns the functor, and its RowVariant (csrc/engine/row_space.h) as a `Traits` struct."""
    numbers = (f"{name} = {getattr(variant, name)}" for name in _NUMBERS)
    flags = (f"{name} = {getattr(variant, name)}".lower() for name in _FLAGS)
    operands = range(len(writer.launch.operands))
    accesses = (f"Access::{variant.access(k).name}" for k in operands)
    invariant = (str(variant.is_row_invariant(k)).lower() for k in operands)
    return f"""{_functor(writer, variant.caches_values, variant.caches_quant_group_values)}
struct Traits {{
  static constexpr int {", ".join(numbers)};
  static constexpr bool {", ".join(flags)};
  TORCHOPS_INLINE static constexpr Access access(int k) {{
    constexpr Access of[] = {{{", ".join(accesses)}}};
    return of[k];
  }}
  TORCHOPS_INLINE static constexpr bool is_row_invariant(int k) {{
    constexpr bool of[] = {{{", ".join(invariant)}}};
    return of[k];
  }}
}};"""


def _functor(writer: Writer, caches_values: bool, caches_quant_group_values: bool) -> str:
    """Returns the functor. With `caches_values`, later phases reuse costly values."""
    launch, nodes = writer.launch, writer.program.nodes
    levels: dict[int, int] = {}  # This many phases must end before a node's value is known.
    for index in launch.domains:
        deepest = max((levels[arg] for arg in nodes[index].args), default=0)
        levels[index] = deepest + (nodes[index].op == "reduce")
    phases = _phases(writer, levels)
    cached = _assign_values(writer, phases, caches_values)

    loads = (index for index in levels if nodes[index].op == "load_segment")
    gathered = [index for index in loads if nodes[index].value.gather_alignment]

    body = ["constexpr int N = Row::pack_size;"]
    body += (writer.statements[index] for index in writer.nodes_in(Domain.SCALAR))
    for level, loops in enumerate(phases):
        body += (
            writer.statements[index]
            for index in writer.nodes_in(Domain.ROW)
            if levels[index] == level
        )
        body += (_gather_row(writer, index) for index in gathered if levels[index] == level)
        reductions = [
            index for index in levels if nodes[index].op == "reduce" and levels[index] == level + 1
        ]
        body += map(writer.accumulator, reductions)
        if not reductions:
            body.append("row.begin_last_phase();")
        for loop in loops.values():
            roots = [index for index, _ in loop.sinks]
            if (
                loop.group_stores
                or loop.has_pairs
                or quant_groups.needs_quant_groups(writer, roots)
            ):
                lines = quant_groups.write_loop(
                    writer, loop.sinks, loop.group_stores, caches_quant_group_values
                )
                body += lambda_call(
                    f"row.template for_each_quant_group<{loop.number}>", "quant_group", lines
                )
            else:
                body += _write_loop(writer, loop, cached)
        for first in range(0, len(reductions), native.MAX_REDUCTIONS_AT_ONCE):
            names = (
                f"t{index}" for index in reductions[first : first + native.MAX_REDUCTIONS_AT_ONCE]
            )
            body.append(f"row.all_reduce({', '.join(names)});")
    for k, y in enumerate(writer.results):
        if launch.operands[k].loop == PER_ROW:
            method = (
                "store_scalar"
                if launch.operands[k].cross_row == CrossRow.none
                else "reduce_across_rows"
            )
            body.append(f"row.template {method}<{k}>({stored(y)});")

    uses = (_use(writer, k) for k in range(len(launch.operands)))
    return writer.struct(
        f"static constexpr int operands = {len(launch.operands)}, loops = {launch.loops};",
        f"static constexpr i64 quant_group_size = {launch.quant_group_size};",
        f"using Uses = TypeList<{', '.join(uses)}>;",
        f"using CachedTypes = TypeList<{', '.join(STORED_AS[nodes[at].dtype] for at in cached)}>;",
        "template <class Row>",
        *block("TORCHOPS_FUNCTOR void operator()(Row& row) const", body),
    )


def _gather_row(writer: Writer, load: int) -> str:
    node = writer.program.nodes[load]
    return f"row.template gather_row<{writer.launch.operands.index(node.value)}>(v{node.args[0]});"


def _phases(writer: Writer, levels: dict[int, int]) -> list[dict[int, _Loop]]:
    """Returns each phase's loops by number, with the reductions and stores that each one feeds."""
    launch, nodes = writer.launch, writer.program.nodes
    phases: list[dict[int, _Loop]] = [{} for _ in range(max(levels.values()) + 1)]

    def loop_at(level: int, number: int) -> _Loop:
        return phases[level].setdefault(number, _Loop(number))

    for index, level in levels.items():
        if nodes[index].op == "reduce":
            (source,), cpp_type = nodes[index].args, STORED_AS[nodes[index].dtype]
            sink = Sink(cpp_type, f"v{source}", f"io.reduce(t{index}, {{}});")
            loop_at(level - 1, nodes[index].value[1]).sinks.append((source, sink))
    for k, (index, y) in enumerate(zip(launch.results, writer.results, strict=True)):
        if (x := launch.operands[k]).granularity == Granularity.quant_group:
            loop_at(-1, x.loop).group_stores.append(
                (index, f"quant_group.template store_scalar<{k}>({stored(y)});")
            )
        elif x.loop != PER_ROW:
            across_rows = Sink(
                STORED_AS[y.dtype], y.name, f"io.template reduce_across_rows<{k}>({{}});"
            )
            last = loop_at(-1, x.loop)
            last.sinks.append(
                (index, writer.store(k, y) if x.cross_row == CrossRow.none else across_rows)
            )
            last.has_pairs |= x.granularity == Granularity.pair
    return phases


def _assign_values(
    writer: Writer, phases: list[dict[int, _Loop]], caches_values: bool
) -> list[int]:
    """Fills in each loop's `computed` and `reused`, and returns the nodes that are cached."""
    nodes = writer.program.nodes
    costly: set[int] = set()
    cached: list[int] = []

    def is_cached(index: int) -> bool:
        if index in costly and index not in cached and len(cached) < native.MAX_CACHED_VALUES:
            cached.append(index)
        return index in cached

    for loop in (loop for loops in phases for loop in loops.values()):
        loop.computed, loop.reused = writer.dependencies(
            [index for index, _ in loop.sinks], is_cached
        )
        for index in loop.computed if caches_values else ():
            if _is_costly(nodes, nodes[index]):
                costly.add(index)
    return cached


def _is_costly(nodes: Sequence[Node], node: Node) -> bool:
    """Returns whether a node divides, calls the math library, or rounds via a narrow float."""
    if node.op == "cast" and node.dtype == torch.float32:
        return nodes[node.args[0]].op == "cast" and is_narrow_float(nodes[node.args[0]].dtype)
    return node.op == "div" or (node.op in PRIMITIVES and PRIMITIVES[node.op].library is not None)


def _write_loop(writer: Writer, loop: _Loop, cached: list[int]) -> list[str]:
    cpp_types = {index: STORED_AS[writer.program.nodes[index].dtype] for index in cached}
    caching = [
        Sink(cpp_types[index], f"v{index}", f"io.template cache<{cached.index(index)}>({{}});")
        for index in loop.computed
        if index in cached
    ]
    packs = {index: f"io.template cached<{cached.index(index)}>()" for index in loop.reused}
    lines = writer.pack_body(loop.computed, caching + [sink for _, sink in loop.sinks], packs)
    return lambda_call(f"row.template for_each_pack<{loop.number}>", "io", lines)


def _use(writer: Writer, k: int) -> str:
    """Returns operand k's entry in the functor's `Uses` (csrc/engine/row_functor.h)."""
    x = writer.launch.operands[k]
    cpp_type = STORED_AS[x.dtype]
    if x.role == Role.position:
        return f"ReadsPositions<{cpp_type}, {x.loop}>"
    if x.gather_alignment:
        return f"GathersRow<{cpp_type}, {x.loop}>"
    if x.cross_row == CrossRow.none:
        use = "Reads" if x.role == Role.input else "Writes"
        return f"{use}<{cpp_type}, {x.loop}, Granularity::{x.granularity.name}>"
    assert x.reduction
    reduce_op = writer.reduce_op(x.reduction[0].replace("mean", "sum"), writer.launch.results[k])
    return f"ReducesAcrossRows<{cpp_type}, {x.loop}, CrossRow::{x.cross_row.name}, {reduce_op}>"
