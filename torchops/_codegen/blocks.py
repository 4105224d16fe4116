"""Writes quantisation as a functor of one square, for the GPU's walk over blocks (blocks.cuh).

For each part of the square, the functor finds the scales of its blocks, and then encodes its lines.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torchops._codegen.source import Sink, Writer, block, computed_as, step
from torchops._dtypes import CPP_NAMES
from torchops._program.schedule import Domain, Launch

FLAGS = ("spans_u", "spans_v", "transposes", "swizzles", "clustered", "ragged")


def writer_of(launch: Launch) -> Writer:
    """Input 0 is the elements, and 1 their blocks' largest magnitudes. Others are single values."""
    domains: dict[int, Domain] = {}
    for at, domain in launch.domains.items():
        node = launch.program.nodes[at]
        if node.op == "input":
            domains[at] = min(domain, {0: Domain.ELEMENT, 1: Domain.GROUP}.get(at, Domain.ROW))
        elif node.op == "noise":
            domains[at] = Domain.ELEMENT
        else:
            domains[at] = max((domains[arg] for arg in node.args), default=Domain.SCALAR)
    return Writer(dataclasses.replace(launch, domains=domains))


def source(writer: Writer, variant: Any) -> str:
    """The functor, and as `Hints` its BlockVariant (csrc/engine/cuda/block_plan.h)."""
    flags = (f"{name} = {getattr(variant, name)}".lower() for name in FLAGS)
    pairs = writer.results[0].dtype == torch.uint32  # float4's codes
    return f"""{_functor(writer)}
struct Hints {{
  using Input = {CPP_NAMES[writer.program.inputs[0]]};
  static constexpr int abreast = {variant.abreast};
  static constexpr bool {", ".join(flags)}, pairs = {str(pairs).lower()};
}};"""


def _functor(writer: Writer) -> str:
    nodes = writer.program.nodes
    single, of_blocks, of_elements = map(
        writer.nodes_in, (Domain.ROW, Domain.GROUP, Domain.ELEMENT)
    )
    used = {arg for at in of_elements for arg in nodes[at].args}
    kinds = {at: computed_as(nodes[at].dtype) for at in of_blocks if at in used}
    data, scale = (writer.store(k, y) for k, y in enumerate(writer.results))

    keeping = [Sink(kind, f"v{at}", f"const auto& c{at} = {{}};") for at, kind in kinds.items()]
    *scaling, store_scale = writer.pack_step(of_blocks, [*keeping, scale])
    encoding = writer.pack_step(of_elements, [data], {at: f"io.spread(c{at})" for at in kinds})
    part = [
        "constexpr int N = Square::blocks_in_part;",
        *scaling,
        *step("io.lines", "io", ["constexpr int N = Square::lanes;", *encoding]),
        store_scale,
    ]
    body = [
        "[[maybe_unused]] constexpr int e = 0;",
        *(writer.statements[at] for at in writer.nodes_in(Domain.SCALAR)),
        *(writer.before_lanes[at] for at in single if at in writer.before_lanes),
        *(writer.statements[at] for at in single),
        *step("io.parts", "io", part),
    ]
    call = block("TORCHOPS_FUNCTOR void operator()(const Square& io) const", body)
    return writer.struct("template <class Square>", *call)
