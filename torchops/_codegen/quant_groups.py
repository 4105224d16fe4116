"""Writes a loop along a row that takes one quantisation group at a time.

Within a group the functor has phases again: a pass for each round of maxima, then the values that
follow from them, and a last pass that does what an ordinary loop would.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchops._codegen.source import Sink, Writer, lambda_call
from torchops._dtypes import CPP_NAMES, is_narrow_float
from torchops._program.launch import Domain, Granularity


def needs_quant_groups(writer: Writer, roots: Sequence[int]) -> bool:
    launch = writer.launch
    return any(
        launch.domains[index] == Domain.QUANT_GROUP
        or (
            launch.program.nodes[index].op == "load_segment"
            and launch.program.nodes[index].value.granularity == Granularity.pair
        )
        for index in _reached(writer, roots)
    )


def write_loop(
    writer: Writer,
    sinks: Sequence[tuple[int, Sink]],
    group_stores: Sequence[tuple[int, str]],
    caches_values: bool,
) -> list[str]:
    """Returns the statements for one group. Each sink and store comes with its node.

    With `caches_values`, a value that a later pass needs is cached, and not computed again.
    """
    nodes, domains = writer.program.nodes, writer.launch.domains
    depths: dict[int, int] = {}  # This many passes must end before a node's value is known.
    for index in _reached(writer, [index for index, _ in (*sinks, *group_stores)]):
        deepest = max((depths.get(arg, 0) for arg in nodes[index].args), default=0)
        depths[index] = deepest + (nodes[index].op == "group_max")
    passes: list[list[tuple[int, Sink]]] = [[] for _ in range(max(depths.values(), default=0))]
    reductions = [index for index in depths if nodes[index].op == "group_max"]
    for index in reductions:
        (source,) = nodes[index].args
        passes[depths[index] - 1].append(
            (source, Sink("f32", f"v{source}", f"io.reduce(t{index}, {{}});"))
        )
    passes.append([])
    # With two passes before the last, computing each value as late as it can be would spill
    # registers. A result may be stored early only if no later pass reads memory that it overwrites.
    levels = [[index for index in depths if depths[index] == k] for k in range(len(passes))]
    work = _work(writer, levels, caches_values)
    later = (nodes[index] for computed, _ in work[1:] for index in computed)
    if len(passes) > 2 and not any(x.op == "load_segment" for x in later):
        for index, sink in sinks:
            passes[depths.get(index, 0)].append((index, sink))
    else:
        passes[-1] += sinks
        work = _work(writer, [[index for index, _ in each] for each in passes], caches_values)
    cpp_types = {index: CPP_NAMES[nodes[index].dtype] for _, reused in work for index in reused}

    body = [writer.accumulator(index) for index in reductions]
    body += (
        f"typename Row::QuantGroup::template Cached<{cpp_types[index]}> c{index};"
        for index in cpp_types
    )
    for depth, (each, (computed, reused)) in enumerate(zip(passes, work, strict=True)):
        body += (
            writer.statements[index]
            for index in depths
            if depths[index] == depth and domains[index] == Domain.QUANT_GROUP
        )
        caching = [
            Sink(cpp_types[index], f"v{index}", f"io.cached_in_group(c{index}) = {{}};")
            for index in computed
            if index in cpp_types
        ]
        packs = {index: f"io.cached_in_group(c{index})" for index in reused}
        if each or caching:
            body += lambda_call(
                "quant_group.for_each_pack",
                "io",
                writer.pack_body(computed, caching + [sink for _, sink in each], packs),
            )
        if ended := [f"t{index}" for index in reductions if depths[index] == depth + 1]:
            body.append(f"quant_group.all_reduce({', '.join(ended)});")
    return body + [statement for _, statement in group_stores]


def _work(
    writer: Writer, roots: Sequence[Sequence[int]], caches_values: bool
) -> list[tuple[list[int], list[int]]]:
    """Returns the nodes that each pass computes for its roots, and those that it reuses."""
    nodes, known, work = writer.program.nodes, set[int](), []
    for each in roots:
        work.append(writer.dependencies(each, known.__contains__))
        known.update(
            index for index in work[-1][0] if caches_values and _can_cache(nodes[index].dtype)
        )
    return work


def _can_cache(dtype: torch.dtype) -> bool:
    return dtype in CPP_NAMES and dtype != torch.bool and not is_narrow_float(dtype)


def _reached(writer: Writer, roots: Sequence[int]) -> list[int]:
    """Returns the per-element and per-group nodes that the roots are computed from, in order."""
    domains, reached = writer.launch.domains, set(roots)
    for index in reversed(domains):
        if index in reached and domains[index] >= Domain.QUANT_GROUP:
            reached.update(writer.program.nodes[index].args)
    return [index for index in domains if index in reached and domains[index] >= Domain.QUANT_GROUP]
