"""Writes a sweep that goes group by group.

Within a group the functor has phases again: a pass for the largest magnitudes, then the values that
follow from them, and a last pass that does what an ordinary sweep would.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchops._codegen.source import Sink, Writer, step
from torchops._dtypes import CPP_NAMES, is_narrow_float
from torchops._program.schedule import Domain, Grain


def needs_groups(writer: Writer, roots: Sequence[int]) -> bool:
    launch = writer.launch
    return any(
        launch.domains[at] == Domain.GROUP
        or (
            launch.program.nodes[at].op == "piece"
            and launch.program.nodes[at].value.grain == Grain.pair
        )
        for at in _reached(writer, roots)
    )


def sweep(
    writer: Writer,
    sinks: Sequence[tuple[int, Sink]],
    puts: Sequence[tuple[int, str]],
    carries: bool,
) -> list[str]:
    """The statements for one group. Each sink and put comes with its node.

    With `carries`, a value that a later pass needs is carried there, and not computed again.
    """
    nodes, domains = writer.program.nodes, writer.launch.domains
    depths: dict[int, int] = {}  # the passes that must end before a value is known
    for at in _reached(writer, [at for at, _ in (*sinks, *puts)]):
        deepest = max((depths.get(arg, 0) for arg in nodes[at].args), default=0)
        depths[at] = deepest + (nodes[at].op == "group_max")
    passes: list[list[tuple[int, Sink]]] = [[] for _ in range(max(depths.values(), default=0))]
    totals = [at for at in depths if nodes[at].op == "group_max"]
    for at in totals:
        (source,) = nodes[at].args
        passes[depths[at] - 1].append(
            (source, Sink("f32", f"v{source}", f"io.reduce(t{at}, {{}});"))
        )
    passes.append(list(sinks))

    known: set[int] = set()
    work = []
    for each in passes:
        work.append(writer.gather([at for at, _ in each], known.__contains__))
        known.update(at for at in work[-1][0] if carries and _can_carry(nodes[at].dtype))
    kinds = {at: CPP_NAMES[nodes[at].dtype] for _, recalled in work for at in recalled}

    body = [writer.total(at) for at in totals]
    body += (f"typename Row::Group::template Carried<{kinds[at]}> c{at};" for at in kinds)
    for depth, (each, (computed, recalled)) in enumerate(zip(passes, work, strict=True)):
        body += (
            writer.statements[at]
            for at in depths
            if depths[at] == depth and domains[at] == Domain.GROUP
        )
        carrying = [
            Sink(kinds[at], f"v{at}", f"io.carried(c{at}) = {{}};")
            for at in computed
            if at in kinds
        ]
        packs = {at: f"io.carried(c{at})" for at in recalled}
        if each:
            body += step(
                "group.sweep",
                "io",
                writer.pack_step(computed, carrying + [sink for _, sink in each], packs),
            )
        if ended := [f"t{at}" for at in totals if depths[at] == depth + 1]:
            body.append(f"group.combine({', '.join(ended)});")
    return body + [statement for _, statement in puts]


def _can_carry(dtype: torch.dtype) -> bool:
    return dtype in CPP_NAMES and dtype != torch.bool and not is_narrow_float(dtype)


def _reached(writer: Writer, roots: Sequence[int]) -> list[int]:
    """The values of elements and groups that the roots are computed from, in order."""
    domains, reached = writer.launch.domains, set(roots)
    for at in reversed(domains):
        if at in reached and domains[at] >= Domain.GROUP:
            reached.update(writer.program.nodes[at].args)
    return [at for at in domains if at in reached and domains[at] >= Domain.GROUP]
