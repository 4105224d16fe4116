"""Writes quantisation as a functor of one thread tile, for csrc/engine/cuda/block_quant.cuh.

For each part of the tile, the functor finds the scales of its blocks, and then encodes its lines.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torchops._codegen.source import Sink, Writer, block, computed_as, lambda_call
from torchops._dtypes import CPP_NAMES
from torchops._program.launch import Domain, Launch

FLAGS = ("spans_u", "spans_v", "transposes", "swizzles", "clustered", "partial_packs")


def writer_of(launch: Launch) -> Writer:
    """Returns a Writer for the `given_largest` program, with this kernel's domains.

    Input 0 is the elements, and input 1 their blocks' largest magnitudes. Any other input is a
    single value, which gets Domain.ROW if it must be loaded from memory.
    """
    domains: dict[int, Domain] = {}
    for index, domain in launch.domains.items():
        node = launch.program.nodes[index]
        if node.op == "input":
            domains[index] = min(
                domain, {0: Domain.ELEMENT, 1: Domain.QUANT_GROUP}.get(index, Domain.ROW)
            )
        elif node.op == "noise":
            domains[index] = Domain.ELEMENT
        else:
            domains[index] = max((domains[arg] for arg in node.args), default=Domain.SCALAR)
    return Writer(dataclasses.replace(launch, domains=domains))


def source(writer: Writer, variant: Any) -> str:
    """Returns the functor, and its BlockQuantVariant (block_quant_plan.h) as a `Traits` struct."""
    flags = (f"{name} = {getattr(variant, name)}".lower() for name in FLAGS)
    pairs = writer.results[0].dtype == torch.uint32  # Only 4-bit codes have this dtype.
    return f"""{_functor(writer)}
struct Traits {{
  using Input = {CPP_NAMES[writer.program.inputs[0]]};
  static constexpr int threads_along_u = {variant.threads_along_u};
  static constexpr bool {", ".join(flags)}, pairs = {str(pairs).lower()};
}};"""


def _functor(writer: Writer) -> str:
    nodes = writer.program.nodes
    single, of_blocks, of_elements = map(
        writer.nodes_in, (Domain.ROW, Domain.QUANT_GROUP, Domain.ELEMENT)
    )
    used = {arg for index in of_elements for arg in nodes[index].args}
    cpp_types = {index: computed_as(nodes[index].dtype) for index in of_blocks if index in used}
    data, scale = (writer.store(k, y) for k, y in enumerate(writer.results))

    caching = [
        Sink(cpp_type, f"v{index}", f"const auto& c{index} = {{}};")
        for index, cpp_type in cpp_types.items()
    ]
    *scaling, store_scale = writer.pack_body(of_blocks, [*caching, scale])
    encoding = writer.pack_body(
        of_elements, [data], {index: f"io.broadcast(c{index})" for index in cpp_types}
    )
    part = [
        "constexpr int N = ThreadTile::blocks_in_part;",
        *scaling,
        *lambda_call("io.lines", "io", ["constexpr int N = ThreadTile::pack_size;", *encoding]),
        store_scale,
    ]
    body = [
        "[[maybe_unused]] constexpr int e = 0;",
        *(writer.statements[index] for index in writer.nodes_in(Domain.SCALAR)),
        *(writer.pack_statements[index] for index in single if index in writer.pack_statements),
        *(writer.statements[index] for index in single),
        *lambda_call("io.parts", "io", part),
    ]
    call = block("TORCHOPS_FUNCTOR void operator()(const ThreadTile& io) const", body)
    return writer.struct("template <class ThreadTile>", *call)
