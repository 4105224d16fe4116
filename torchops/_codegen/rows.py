"""Writes a launch as a functor of one row, for the cursors in csrc/engine.

The functor goes through *phases*. Each sweeps the row for all the reductions whose operands are
known by then, and the last one writes the results.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torchops._codegen.source import Sink, Writer, block, stored
from torchops._dtypes import CPP_NAMES
from torchops._extension import native
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import REDUCTIONS
from torchops._program.schedule import ONCE, Domain, Fold, Role

_RULES = {"row_sum": "Sum", "row_max": "Largest", "row_min": "Smallest"}
_NUMBERS = ("rank", "lanes", "packs", "width", "most_threads")
_FLAGS = ("ragged", "tight", "split", "clustered", "streamed", "in_place", "folds")
_PASSES = ("saves_totals", "loads_totals")


@dataclass
class _Sweep:
    number: int
    roots: list[int] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)
    recalled: list[int] = field(default_factory=list)


def source(writer: Writer, variant: Any) -> str:
    """The functor, and as `Hints` its RowVariant (csrc/engine/row_loop.h)."""
    numbers = (f"{name} = {getattr(variant, name)}" for name in _NUMBERS)
    flags = (f"{name} = {getattr(variant, name)}".lower() for name in (*_FLAGS, *_PASSES))
    operands = range(len(writer.launch.operands))
    accesses = (f"Access::{variant.access(k).name}" for k in operands)
    return f"""{_functor(writer, variant.keeps)}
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


def _functor(writer: Writer, keeps: bool) -> str:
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
        for at in totals:
            rule = f"{_RULES[nodes[at].op]}<{CPP_NAMES[nodes[at].dtype]}>"
            body.append(f"typename Row::template Total<{rule}> t{at};")
        if not totals:
            body.append("row.finish_reading();")
        for sweep in sweeps.values():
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
        f"using Uses = List<{', '.join(_use(writer, k) for k in range(len(launch.operands)))}>;",
        f"using Kept = List<{', '.join(CPP_NAMES[nodes[at].dtype] for at in kept)}>;",
        "template <class Row>",
        *block("TORCHOPS_FUNCTOR void operator()(Row& row) const", body),
    )


def _phases(writer: Writer, levels: dict[int, int]) -> list[dict[int, _Sweep]]:
    launch, nodes = writer.launch, writer.program.nodes
    phases: list[dict[int, _Sweep]] = [{} for _ in range(max(levels.values()) + 1)]

    def add(level: int, number: int, root: int, sink: Sink) -> None:
        sweep = phases[level].setdefault(number, _Sweep(number))
        sweep.roots.append(root)
        sweep.sinks.append(sink)

    for at, level in levels.items():
        if nodes[at].op in REDUCTIONS:
            (source,), kind = nodes[at].args, CPP_NAMES[nodes[at].dtype]
            sink = Sink(kind, f"v{source}", f"io.reduce(t{at}, {{}});")
            add(level - 1, nodes[at].value[0], source, sink)
    for k, (at, y) in enumerate(zip(launch.results, writer.results, strict=True)):
        if (x := launch.operands[k]).sweep != ONCE:
            folded = Sink(CPP_NAMES[y.dtype], y.name, f"io.template fold<{k}>({{}});")
            add(-1, x.sweep, at, writer.store(k, y) if x.fold == Fold.none else folded)
    return phases


def _fill(writer: Writer, phases: list[dict[int, _Sweep]], keeps: bool) -> list[int]:
    """Finds the elements that each sweep computes. Returns those that are kept."""
    nodes, elements = writer.program.nodes, writer.nodes_in(Domain.ELEMENT)
    costly: set[int] = set()
    kept: list[int] = []
    for sweep in (sweep for sweeps in phases for sweep in sweeps.values()):
        reached = set(sweep.roots)
        for at in filter(reached.__contains__, reversed(elements)):
            if at in kept or (at in costly and len(kept) < native.MAX_KEPT):
                sweep.recalled.append(at)
                kept += [] if at in kept else [at]
            else:
                sweep.computed.insert(0, at)
                reached.update(nodes[at].args)
        for at in sweep.computed if keeps else ():
            primitive = PRIMITIVES.get(nodes[at].op)
            if nodes[at].op == "div" or (primitive and primitive.library):
                costly.add(at)
    return kept


def _sweep(writer: Writer, sweep: _Sweep, kept: list[int]) -> list[str]:
    kinds = {at: CPP_NAMES[writer.program.nodes[at].dtype] for at in kept}
    keeping = [
        Sink(kinds[at], f"v{at}", f"io.template keep<{kept.index(at)}>({{}});")
        for at in sweep.computed
        if at in kept
    ]
    packs = [f"const auto& k{at} = io.template kept<{kept.index(at)}>();" for at in sweep.recalled]
    lanes = [f"const {kinds[at]} v{at} = k{at}[e];" for at in sweep.recalled]
    step = packs + writer.pack_step(sweep.computed, keeping + sweep.sinks, lanes)
    *lines, end = block(f"row.template sweep<{sweep.number}>([&](auto& io) TORCHOPS_STEP", step)
    return [*lines, end + ");"]


def _use(writer: Writer, k: int) -> str:
    x = writer.launch.operands[k]
    kind = CPP_NAMES[x.dtype]
    if x.role != Role.output:
        return f"{'Reads' if x.role == Role.input else 'Counts'}<{kind}, {x.sweep}>"
    if x.fold == Fold.none:
        return f"Writes<{kind}, {x.sweep}>"
    summed = CPP_NAMES[writer.results[k].dtype]
    return f"Folds<{kind}, {x.sweep}, Fold::{x.fold.name}, {summed}>"
