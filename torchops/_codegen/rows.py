"""Writes a launch as a functor of one row, for the cursors in csrc/engine.

The functor goes through *phases*. Each sweeps the row for all the reductions whose operands are
known by then, and the last one writes the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchops._codegen import groups
from torchops._codegen.source import Sink, Writer, block, step, stored
from torchops._dtypes import STORED_AS, is_narrow_float
from torchops._extension import native
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import REDUCTIONS, Node
from torchops._program.schedule import ONCE, Domain, Fold, Grain, Role

_NUMBERS = ("rank", "lanes", "packs", "width", "group_width", "most_threads")
_FLAGS = """
    ragged tight split clustered streamed in_place folds holds_groups looks_ahead saves_totals
    loads_totals
""".split()


@dataclass
class _Sweep:
    number: int
    sinks: list[tuple[int, Sink]] = field(default_factory=list)  # each with its node
    puts: list[tuple[int, str]] = field(default_factory=list)  # and the results for each group
    has_pairs: bool = False
    computed: list[int] = field(default_factory=list)
    recalled: list[int] = field(default_factory=list)


def source(writer: Writer, variant: Any) -> str:
    """The functor, and as `Hints` its RowVariant (csrc/engine/row_loop.h)."""
    numbers = (f"{name} = {getattr(variant, name)}" for name in _NUMBERS)
    flags = (f"{name} = {getattr(variant, name)}".lower() for name in _FLAGS)
    operands = range(len(writer.launch.operands))
    accesses = (f"Access::{variant.access(k).name}" for k in operands)
    return f"""{_functor(writer, variant.keeps, variant.carries)}
struct Hints {{
  static constexpr int {", ".join(numbers)};
  static constexpr bool {", ".join(flags)};
  TORCHOPS_INLINE static constexpr Access access(int k) {{
    constexpr Access of[] = {{{", ".join(accesses)}}};
    return of[k];
  }}
  TORCHOPS_INLINE static constexpr bool is_common(int k) {{
    constexpr bool of[] = {{{", ".join(str(variant.is_common(k)).lower() for k in operands)}}};
    return of[k];
  }}
}};"""


def _functor(writer: Writer, keeps: bool, carries: bool) -> str:
    """With `keeps`, a costly value that a later phase needs is kept, and not computed again."""
    launch, nodes = writer.launch, writer.program.nodes
    levels: dict[int, int] = {}  # the phases that must end before a value is known
    for at in launch.domains:
        deepest = max((levels[arg] for arg in nodes[at].args), default=0)
        levels[at] = deepest + (nodes[at].op in REDUCTIONS)
    phases = _phases(writer, levels)
    kept = _fill(writer, phases, keeps)

    body = ["constexpr int N = Row::lanes;"]
    body += (writer.statements[at] for at in writer.nodes_in(Domain.SCALAR))
    for level, sweeps in enumerate(phases):
        body += (writer.statements[at] for at in writer.nodes_in(Domain.ROW) if levels[at] == level)
        totals = [at for at in levels if nodes[at].op in REDUCTIONS and levels[at] == level + 1]
        body += map(writer.total, totals)
        if not totals:
            body.append("row.finish_reading();")
        for sweep in sweeps.values():
            roots = [at for at, _ in sweep.sinks]
            if sweep.puts or sweep.has_pairs or groups.needs_groups(writer, roots):
                lines = groups.sweep(writer, sweep.sinks, sweep.puts, carries)
                body += step(f"row.template groups<{sweep.number}>", "group", lines)
            else:
                body += _sweep(writer, sweep, kept)
        for first in range(0, len(totals), native.COMBINED_AT_ONCE):
            names = (f"t{at}" for at in totals[first : first + native.COMBINED_AT_ONCE])
            body.append(f"row.combine({', '.join(names)});")
    for k, y in enumerate(writer.results):
        if launch.operands[k].sweep == ONCE:
            verb = "put" if launch.operands[k].fold == Fold.none else "fold"
            body.append(f"row.template {verb}<{k}>({stored(y)});")

    return writer.struct(
        f"static constexpr int operands = {len(launch.operands)}, sweeps = {len(launch.sweeps)};",
        f"static constexpr i64 group = {launch.group};",
        f"using Uses = List<{', '.join(_use(writer, k) for k in range(len(launch.operands)))}>;",
        f"using Kept = List<{', '.join(STORED_AS[nodes[at].dtype] for at in kept)}>;",
        "template <class Row>",
        *block("TORCHOPS_FUNCTOR void operator()(Row& row) const", body),
    )


def _phases(writer: Writer, levels: dict[int, int]) -> list[dict[int, _Sweep]]:
    launch, nodes = writer.launch, writer.program.nodes
    phases: list[dict[int, _Sweep]] = [{} for _ in range(max(levels.values()) + 1)]

    def sweep(level: int, number: int) -> _Sweep:
        return phases[level].setdefault(number, _Sweep(number))

    for at, level in levels.items():
        if nodes[at].op in REDUCTIONS:
            (source,), kind = nodes[at].args, STORED_AS[nodes[at].dtype]
            sink = Sink(kind, f"v{source}", f"io.reduce(t{at}, {{}});")
            sweep(level - 1, nodes[at].value[0]).sinks.append((source, sink))
    for k, (at, y) in enumerate(zip(launch.results, writer.results, strict=True)):
        if (x := launch.operands[k]).grain == Grain.group:
            sweep(-1, x.sweep).puts.append((at, f"group.template put<{k}>({stored(y)});"))
        elif x.sweep != ONCE:
            folded = Sink(STORED_AS[y.dtype], y.name, f"io.template fold<{k}>({{}});")
            last = sweep(-1, x.sweep)
            last.sinks.append((at, writer.store(k, y) if x.fold == Fold.none else folded))
            last.has_pairs |= x.grain == Grain.pair
    return phases


def _fill(writer: Writer, phases: list[dict[int, _Sweep]], keeps: bool) -> list[int]:
    """Finds the elements that each sweep computes. Returns those that are kept."""
    nodes = writer.program.nodes
    costly: set[int] = set()
    kept: list[int] = []

    def is_kept(at: int) -> bool:
        if at in costly and at not in kept and len(kept) < native.MAX_KEPT:
            kept.append(at)
        return at in kept

    for sweep in (sweep for sweeps in phases for sweep in sweeps.values()):
        sweep.computed, sweep.recalled = writer.gather([at for at, _ in sweep.sinks], is_kept)
        for at in sweep.computed if keeps else ():
            if _is_costly(nodes, nodes[at]):
                costly.add(at)
    return kept


def _is_costly(nodes: Sequence[Node], node: Node) -> bool:
    """A division, a library call, or a result that has been rounded to a narrow float."""
    if node.op == "cast" and node.dtype == torch.float32:
        return nodes[node.args[0]].op == "cast" and is_narrow_float(nodes[node.args[0]].dtype)
    return node.op == "div" or (node.op in PRIMITIVES and PRIMITIVES[node.op].library is not None)


def _sweep(writer: Writer, sweep: _Sweep, kept: list[int]) -> list[str]:
    kinds = {at: STORED_AS[writer.program.nodes[at].dtype] for at in kept}
    keeping = [
        Sink(kinds[at], f"v{at}", f"io.template keep<{kept.index(at)}>({{}});")
        for at in sweep.computed
        if at in kept
    ]
    packs = {at: f"io.template kept<{kept.index(at)}>()" for at in sweep.recalled}
    lines = writer.pack_step(sweep.computed, keeping + [sink for _, sink in sweep.sinks], packs)
    return step(f"row.template sweep<{sweep.number}>", "io", lines)


def _use(writer: Writer, k: int) -> str:
    x = writer.launch.operands[k]
    kind = STORED_AS[x.dtype]
    if x.role == Role.position:
        return f"Counts<{kind}, {x.sweep}>"
    if x.fold == Fold.none:
        verb = "Reads" if x.role == Role.input else "Writes"
        return f"{verb}<{kind}, {x.sweep}, Grain::{x.grain.name}>"
    rule = "LargestMagnitude" if writer.launch.takes_largest else "Sum"
    summed = STORED_AS[writer.results[k].dtype]
    return f"Folds<{kind}, {x.sweep}, Fold::{x.fold.name}, {rule}<{summed}>>"
