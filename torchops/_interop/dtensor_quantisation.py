"""Runs quantize and dequantize on DTensors. Shards that would split a block are gathered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from torchops import _arguments as arguments
from torchops._arguments import meta_like
from torchops._interop import operators
from torchops._interop.dtensor import Sharding, mark_written
from torchops._program.formats import FORMATS


def _sharding(op: str, x: DTensor, scale: Tensor, format: str, options: dict[str, Any]) -> Sharding:
    """Chooses one sharding for both data and scale. `x` holds elements, or packed 4-bit pairs."""
    block = options["block"] or (1, FORMATS[format].block or -1)
    extents = [*[1] * x.dim(), *block][len(block) :]
    holds_pairs = FORMATS[format].pairs and x.element_size() == 1
    needs_whole_tensor = (
        options["block"] is not None
        and not options["block"]
        or options["scale_layout"] == "swizzled"
        or options.get("rounding") == "stochastic"
        or (FORMATS[format].has_tensor_scale and options["tensor_scale"] is None)
    )

    def holds_whole_blocks(dim: int) -> bool:
        ways = [
            n for n, p in zip(x.device_mesh.shape, x.placements, strict=True) if p == Shard(dim)
        ]
        if extents[dim] == 1:
            return True
        per_entry = 2 if dim == x.dim() - 1 and holds_pairs else 1
        fills = scale.shape[dim] * extents[dim] == x.shape[dim] * per_entry
        return fills and scale.shape[dim] % torch.Size(ways).numel() == 0

    has_strided = any(hasattr(p, "split_factor") for p in x.placements)
    placements = tuple(
        p
        if type(p) is Shard
        and not (needs_whole_tensor or has_strided)
        and holds_whole_blocks(p.dim)
        else Replicate()
        for p in x.placements
    )
    return Sharding(op, x.device_mesh, placements, x.shape)


def _local(sharding: Sharding, name: str, x: Any) -> Any:
    """Returns this rank's shard, moved as bytes: collectives take neither float4 nor float8."""
    if not isinstance(x, DTensor):
        return sharding.local(name, x)
    for_shape = Sharding(sharding.op, sharding.mesh, sharding.placements, x.shape)
    if x.element_size() > 1:
        return for_shape.local(name, x)
    local = x.to_local().view(torch.uint8)
    as_bytes = DTensor.from_local(
        local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )
    return for_shape.local(name, as_bytes).view(x.dtype)


def gathered(x: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns a DTensor's full tensor, and a function that replicates a tensor on its mesh."""
    mesh = x.device_mesh
    everywhere = Sharding("dequantize", mesh, (Replicate(),) * mesh.ndim, x.shape)
    return _local(everywhere, "q.scale", x), lambda y: DTensor.from_local(y, mesh)


def _meta_options(options: dict[str, Any]) -> dict[str, Any]:
    """Makes the tensors meta, but keeps `requires_grad`, so that the operator refuses it."""
    return {name: _tracked_meta(x) for name, x in options.items()}


def _tracked_meta(x: Any) -> Any:
    return meta_like(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x


def _whole(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) else x


# Dynamo does not trace into `quantize` and `dequantize`. They run as in eager mode when AOTAutograd
# traces its graph.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def quantize(x: Any, format: str, **options: Any) -> list[Tensor]:
    arguments.check("quantize", "x", x, DTensor, "a DTensor when tensor_scale or seed is one")
    seed = options["seed"]
    metas = operators.quantize(
        _tracked_meta(x), format, **_meta_options(options | {"seed": 0 if seed is None else seed})
    )
    sharding = _sharding("quantize", x, metas[1], format, options)
    if options["rounding"] == "stochastic" and seed is None:
        seed = sharding.agree(arguments.draw_seed(torch.device(x.device_mesh.device_type)))
    options |= {"seed": _whole(seed), "tensor_scale": _whole(options["tensor_scale"])}
    results = operators.quantize(sharding.local("x", x), format, **options)
    count = len(results) - FORMATS[format].has_tensor_scale
    wrapped = [sharding.wrap(y, like) for y, like in zip(results[:count], metas, strict=False)]
    return wrapped + [DTensor.from_local(g, sharding.mesh) for g in results[count:]]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def dequantize(data: Any, scale: Any, format: str, dtype: torch.dtype, **options: Any) -> Tensor:
    arguments.check("dequantize", "q.data", data, DTensor, "a DTensor when another tensor is one")
    like = operators.dequantize(
        _tracked_meta(data), _tracked_meta(scale), format, dtype, **_meta_options(options)
    )
    sharding, out = _sharding("dequantize", data, scale, format, options), options["out"]
    stored = (_local(sharding, "q.data", data), _local(sharding, "q.scale", scale))
    options |= {"out": None, "tensor_scale": _whole(options["tensor_scale"])}
    decode = functools.partial(operators.dequantize, *stored, format, dtype, **options)
    if out is None:
        return sharding.wrap(decode(), like)

    arguments.check("dequantize", "out", out, DTensor, "a DTensor when q.data is one")
    target = Sharding.choose("dequantize", [], like.shape, [out])
    local = dataclasses.replace(target, mesh=sharding.mesh).local_out(out, like.shape)
    if target.placements == sharding.placements:
        decode(out=local)
    else:
        local.copy_(target.local("out", sharding.wrap(decode(), like)))
    mark_written([out])
    return out  # type: ignore[no-any-return]
