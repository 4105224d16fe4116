"""Writes a loop that goes group by group.

Within a group the functor has phases again: a pass for the largest magnitudes, then the values that
follow from them, and a last pass that does what an ordinary loop would.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchops._codegen.source import Sink, Writer, lambda_call
from torchops._dtypes import CPP_NAMES, is_narrow_float
from torchops._program.schedule import Domain, Granularity


def needs_quant_groups(writer: Writer, roots: Sequence[int]) -> bool:
    launch = writer.launch
    return any(
        launch.domains[at] == Domain.GROUP
        or (
            launch.program.nodes[at].op == "piece"
            and launch.program.nodes[at].value.granularity == Granularity.pair
        )
        for at in _reached(writer, roots)
    )


def write_loop(
    writer: Writer,
    sinks: Sequence[tuple[int, Sink]],
    group_stores: Sequence[tuple[int, str]],
    caches_values: bool,
) -> list[str]:
    """The statements for one group. Each sink and store comes with its node.

    With `caches_values`, a value that a later pass needs is cached, and not computed again.
    """
    nodes, domains = writer.program.nodes, writer.launch.domains
    depths: dict[int, int] = {}  # the passes that must end before a value is known
    for at in _reached(writer, [at for at, _ in (*sinks, *group_stores)]):
        deepest = max((depths.get(arg, 0) for arg in nodes[at].args), default=0)
        depths[at] = deepest + (nodes[at].op == "group_max")
    passes: list[list[tuple[int, Sink]]] = [[] for _ in range(max(depths.values(), default=0))]
    reductions = [at for at in depths if nodes[at].op == "group_max"]
    for at in reductions:
        (source,) = nodes[at].args
        passes[depths[at] - 1].append(
            (source, Sink("f32", f"v{source}", f"io.reduce(t{at}, {{}});"))
        )
    passes.append(list(sinks))

    known: set[int] = set()
    work = []
    for each in passes:
        work.append(writer.dependencies([at for at, _ in each], known.__contains__))
        known.update(at for at in work[-1][0] if caches_values and _can_cache(nodes[at].dtype))
    cpp_types = {at: CPP_NAMES[nodes[at].dtype] for _, reused in work for at in reused}

    body = [writer.accumulator(at) for at in reductions]
    body += (
        f"typename Row::QuantGroup::template Cached<{cpp_types[at]}> c{at};" for at in cpp_types
    )
    for depth, (each, (computed, reused)) in enumerate(zip(passes, work, strict=True)):
        body += (
            writer.statements[at]
            for at in depths
            if depths[at] == depth and domains[at] == Domain.GROUP
        )
        caching = [
            Sink(cpp_types[at], f"v{at}", f"io.cached_in_group(c{at}) = {{}};")
            for at in computed
            if at in cpp_types
        ]
        packs = {at: f"io.cached_in_group(c{at})" for at in reused}
        if each:
            body += lambda_call(
                "quant_group.for_each_pack",
                "io",
                writer.pack_body(computed, caching + [sink for _, sink in each], packs),
            )
        if ended := [f"t{at}" for at in reductions if depths[at] == depth + 1]:
            body.append(f"quant_group.all_reduce({', '.join(ended)});")
    return body + [statement for _, statement in group_stores]


def _can_cache(dtype: torch.dtype) -> bool:
    return dtype in CPP_NAMES and dtype != torch.bool and not is_narrow_float(dtype)


def _reached(writer: Writer, roots: Sequence[int]) -> list[int]:
    """The values of elements and groups that the roots are computed from, in order."""
    domains, reached = writer.launch.domains, set(roots)
    for at in reversed(domains):
        if at in reached and domains[at] >= Domain.GROUP:
            reached.update(writer.program.nodes[at].args)
    return [at for at in domains if at in reached and domains[at] >= Domain.GROUP]
