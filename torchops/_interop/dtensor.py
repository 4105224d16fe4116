"""Runs cast, cast_many and transform on DTensors: picks a sharding, and uses the local shards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchops import _arguments as arguments
from torchops._arguments import meta_like
from torchops._interop import operators, split_axes
from torchops._program import graph
from torchops._program.parser import parse
from torchops._trace import tracing

# Spaces the shards' seeds far apart, so that a seed that counts steps never reaches another
# shard's.
_SEED_STEP = 0x2545F4914F6CDD1D
_RAISE = {"overflow": "raise"}


class _ToLocal(torch.autograd.Function):
    """`to_local`, but the gradient of uneven shards gets the right global strides.

    With wrong ones, autograd copies it to fit its parameter, and the copy comes out replicated.
    """

    @staticmethod
    def forward(ctx: Any, x: DTensor, placements: tuple[Placement, ...]) -> Tensor:
        ctx.mesh, ctx.placements, ctx.shape = x.device_mesh, placements, x.shape
        ctx.order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
        ctx.set_materialize_grads(False)
        local = x.to_local()
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        inverse = [ctx.order.index(dim) for dim in range(grad.dim())]
        grad = grad.permute(ctx.order).contiguous().permute(inverse)
        stride = torch.empty_permuted(ctx.shape, ctx.order, device="meta").stride()
        whole = DTensor.from_local(grad, ctx.mesh, ctx.placements, shape=ctx.shape, stride=stride)
        return whole, None


@dataclass(frozen=True)
class Sharding:
    """The mesh and placements of a result of `shape`, to which the operands are redistributed."""

    op: str
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size

    @staticmethod
    def choose(
        op: str, operands: Sequence[Any], shape: torch.Size, outs: Sequence[Tensor] | None
    ) -> Sharding:
        """Takes the placements of `outs`, or else of the first operand sharded on each mesh dim.

        Partial sums are reduced first, because no operator here is linear.
        """
        leaders = [x for x in outs or operands if isinstance(x, DTensor)]
        if outs and len(leaders) < len(outs):
            raise TypeError(
                f"torchops.{op}: out must be a DTensor when an input is one, got a plain tensor"
            )
        placements: list[Placement] = []
        for axis in range(leaders[0].device_mesh.ndim):
            candidates = (_aligned(x.placements[axis], x.shape, shape) for x in leaders)
            placements.append(next((p for p in candidates if not p.is_replicate()), Replicate()))
        return Sharding(op, leaders[0].device_mesh, tuple(placements), shape)

    @staticmethod
    def for_results(
        op: str, inputs: Sequence[Any], results: Sequence[Tensor], outs: Sequence[Tensor] | None
    ) -> Sharding:
        """Chooses the sharding for the results of an elementwise program."""
        shape = results[0].shape
        chosen = Sharding.choose(op, inputs, shape, outs)
        if all(y.shape == shape for y in results):
            return chosen
        # Results of different shapes cannot share a sharding, so every rank computes them whole.
        return Sharding(op, chosen.mesh, (Replicate(),) * chosen.mesh.ndim, shape)

    @property
    def replicas(self) -> tuple[DeviceMesh, tuple[bool, ...]]:
        """A key that is equal for shardings that replicate over the same mesh dimensions."""
        return self.mesh, tuple(p.is_replicate() for p in self.placements)

    def local(self, name: str, x: Any) -> Any:
        """Returns this rank's part of `x`, redistributed. A plain 0-d tensor is replicated."""
        if not isinstance(x, Tensor):
            return x
        if not isinstance(x, DTensor):
            if x.dim() > 0:
                raise TypeError(
                    f"torchops.{self.op}: {name} must be a DTensor or 0-d beside a DTensor, "
                    f"got a plain tensor of shape {tuple(x.shape)}"
                )
            if not x.requires_grad:
                return x
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        if x.device_mesh != self.mesh:
            raise ValueError(
                f"torchops.{self.op}: {name} must be on {self.mesh}, got {x.device_mesh}"
            )
        wanted = tuple(_aligned(p, self.shape, x.shape) for p in self.placements)
        # A replica that serves one shard gets only that shard's share of the gradient.
        gradient = tuple(
            Partial() if placement.is_replicate() and not result.is_replicate() else placement
            for placement, result in zip(wanted, self.placements, strict=True)
        )
        if wanted != x.placements:
            x = x.redistribute(placements=wanted)
        if x.requires_grad and torch.is_grad_enabled():
            return _ToLocal.apply(x, gradient)
        return x.to_local()

    def local_out(self, out: Any, shape: torch.Size) -> Any:
        """Returns this rank's shard of `out`, which must already have this sharding."""
        if out.shape != shape:
            raise ValueError(
                f"torchops.{self.op}: out must have shape {tuple(shape)}, got {tuple(out.shape)}"
            )
        if out.placements != self.placements or out.device_mesh != self.mesh:
            raise ValueError(
                f"torchops.{self.op}: out must have placements {self.placements} on {self.mesh}, "
                f"got {out.placements} on {out.device_mesh}"
            )
        return out.to_local()

    def wrap(self, local: Tensor, like: Tensor) -> Tensor:
        """Wraps a local result as a DTensor with the global shape and strides of `like`."""
        return DTensor.from_local(
            local, self.mesh, self.placements, shape=like.shape, stride=like.stride()
        )

    def agree(self, drawn: Tensor) -> Tensor:
        """Sums the seeds that the ranks drew over the replicas, so that those share one seed."""
        for axis, placement in enumerate(self.placements):
            if placement.is_replicate() and self.mesh.size(axis) > 1:
                drawn = _sum(drawn, self.mesh, axis)
        return drawn

    def number(self, group: int = 0) -> int:
        """Returns a number that differs between shards and groups, but not between replicas."""
        index = group
        for axis, (placement, at) in enumerate(
            zip(self.placements, self.mesh.get_coordinate() or (), strict=False)
        ):
            index = index * self.mesh.size(axis) + (0 if placement.is_replicate() else at)
        return index

    def seed_offset(self, group: int = 0) -> Tensor:
        return arguments.seed_tensor(self.op, self.number(group) * _SEED_STEP)

    def seed(self, given: Any, rounding: str, group: int = 0) -> Tensor | None:
        """Returns this shard's seed for stochastic rounding, or None for any other rounding."""
        if rounding != "stochastic":
            return None
        if given is None:
            seed = self.agree(arguments.draw_seed(torch.device(self.mesh.device_type)))
        else:
            seed = self.local("seed", arguments.seed_tensor(self.op, given).reshape(()))
        return seed.to(torch.int64) + self.seed_offset(group)


def _sum(x: Tensor, mesh: DeviceMesh, axis: int) -> Tensor:
    total: Tensor = collectives.all_reduce(x.to(mesh.device_type), "sum", (mesh, axis))
    return total.wait() if isinstance(total, collectives.AsyncCollectiveTensor) else total


def sum_over_shards(x: Tensor, mesh: DeviceMesh, is_sharded: Sequence[bool]) -> Tensor:
    """Sums each rank's `x`, with an all-reduce for each sharded dimension of the mesh."""
    for axis in itertools.compress(range(mesh.ndim), is_sharded):
        x = _sum(x, mesh, axis)
    return x


def _aligned(placement: Any, source: torch.Size, target: torch.Size) -> Placement:
    """Maps a placement from shape `source` to shape `target`, which broadcasts with it."""
    if not hasattr(placement, "dim"):
        return Replicate()
    dim = placement.dim + len(target) - len(source)
    if dim < 0 or target[dim] != source[placement.dim]:
        return Replicate()
    return _moved(placement, dim)


def _moved(placement: Any, dim: int) -> Placement:
    if hasattr(placement, "split_factor"):
        return type(placement)(dim, split_factor=placement.split_factor)  # type: ignore[no-any-return]
    return Shard(dim)


def _checked_seed(seed: Any) -> Any:
    """Returns the seed for the call on meta tensors, which validates it."""
    return 0 if seed is None else meta_like(seed)


def _whole(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) else x


@torch.no_grad()
def _raise_together(
    shardings: Sequence[Sharding], on_shards: Callable[[], object], on_wholes: Callable[[], object]
) -> None:
    """Checks overflow="raise" before any write. A rank that raised alone would hang the others.

    If any rank finds an overflow, all gather the tensors, and so report the same global index.
    """
    if torch.compiler.is_compiling():
        return
    try:
        on_shards()
        failed = torch.tensor(0)
    except ValueError:
        failed = torch.tensor(1)
    for mesh in dict.fromkeys(sharding.mesh for sharding in shardings):
        for axis in range(mesh.ndim):
            failed = _sum(failed, mesh, axis)
    if failed:
        on_wholes()


def mark_written(outs: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version(outs)


# Dynamo does not trace into `cast` and `cast_many`. They run as in eager mode when AOTAutograd
# traces its graph.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def cast(
    x: Tensor,
    dtype: torch.dtype,
    scale: Any,
    seed: Any,
    out: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    arguments.check("cast", "x", x, DTensor, "a DTensor when scale or out is one")
    like = operators.cast(meta_like(x), dtype, meta_like(scale), _checked_seed(seed), None, options)
    sharding = Sharding.choose("cast", [x], x.shape, None if out is None else [out])
    source, local_scale = sharding.local("x", x), sharding.local("scale", scale)
    if options["overflow"] == "raise":
        _raise_together(
            [sharding],
            lambda: operators.cast(source, dtype, local_scale, None, None, _RAISE),
            lambda: operators.cast(_whole(x), dtype, _whole(scale), None, None, _RAISE),
        )
    target = None if out is None else sharding.local_out(out, x.shape)
    seed = sharding.seed(seed, options["rounding"])
    local = operators.cast(source, dtype, local_scale, seed, target, options)
    if out is None:
        return sharding.wrap(local, like)
    mark_written([out])
    return out


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def cast_many(
    tensors: list[Tensor],
    dtype: torch.dtype,
    scales: list[Any],
    seed: Any,
    outs: list[Tensor] | None,
    options: dict[str, Any],
) -> list[Tensor]:
    """Casts all shards in one call; with stochastic rounding, in one for each set of replicas."""
    for index, x in enumerate(tensors):
        arguments.check("cast_many", f"tensors[{index}]", x, DTensor, "a DTensor like the others")
    scales = arguments.broadcast_scales(scales, len(tensors)) if scales else []
    metas = operators.cast_many(
        [meta_like(x) for x in tensors],
        dtype,
        [meta_like(scale) for scale in scales],
        arguments.seed_tensor("cast_many", _checked_seed(seed)),
        None if outs is None else [meta_like(out) for out in outs],
        options,
    )
    shardings = [
        Sharding.choose("cast_many", [x], x.shape, None if outs is None else [outs[index]])
        for index, x in enumerate(tensors)
    ]
    sources = [s.local("tensors", x) for s, x in zip(shardings, tensors, strict=True)]
    factors = [s.local("scale", scale) for s, scale in zip(shardings, scales, strict=False)]
    targets = [s.local_out(out, s.shape) for s, out in zip(shardings, outs or [], strict=False)]
    groups: dict[Any, list[int]] = {}
    for index, sharding in enumerate(shardings):
        replicas = sharding.replicas if options["rounding"] == "stochastic" else None
        groups.setdefault(replicas, []).append(index)
    if options["overflow"] == "raise":
        _raise_together(
            shardings,
            lambda: operators.cast_many(sources, dtype, factors, None, None, _RAISE),
            lambda: operators.cast_many(
                [*map(_whole, tensors)], dtype, [*map(_whole, scales)], None, None, _RAISE
            ),
        )

    results = list(outs or metas)
    for group, members in enumerate(groups.values()):
        locals_ = operators.cast_many(
            [sources[index] for index in members],
            dtype,
            [factors[index] for index in members] if factors else [],
            shardings[members[0]].seed(seed, options["rounding"], group),
            [targets[index] for index in members] if targets else None,
            options,
        )
        if outs is None:
            for index, local in zip(members, locals_, strict=True):
                results[index] = shardings[index].wrap(local, metas[index])
    mark_written(outs or [])
    return results


def shardings_of(
    op: str, text: str, inputs: list[Any], results: list[Tensor], outs: list[Tensor] | None
) -> list[Sharding]:
    """Returns a sharding for each input and result of a program."""
    if parse(text).is_elementwise:
        return [Sharding.for_results(op, inputs, results, outs)] * len(inputs + results)
    return _along_axes(op, text, [arguments.as_tensor(x, op) for x in inputs], results, outs)


def _along_axes(
    op: str, text: str, inputs: list[Tensor], results: list[Tensor], outs: list[Tensor] | None
) -> list[Sharding]:
    """Shards only along dimensions that all the results have."""
    given, made = split_axes.labels(text, [x.shape for x in inputs])
    mesh = Sharding.choose(op, inputs, torch.Size(), outs).mesh
    # A label that a tensor has twice would need two placements.
    usable = {x for x in made[0] if x and all(y.count(x) == 1 for y in made)}
    usable -= {x for each in given for x in each if each.count(x) > 1}
    leaders: list[Any] = list(zip(outs or inputs, made if outs else given, strict=True))
    chosen = []
    for axis in range(mesh.ndim):
        placed = ((x.placements[axis], labels) for x, labels in leaders if isinstance(x, DTensor))
        found = ((p, labels[p.dim]) for p, labels in placed if hasattr(p, "dim"))
        chosen.append(next((each for each in found if each[1] in usable), None))

    def sharding(x: Tensor, labels: split_axes.Labels, is_input: bool) -> Sharding:
        # An input that lacks a sharded dimension counts as broadcast along an added first one.
        labels = (*[None] * is_input, *labels)
        placements = (
            _moved(each[0], labels.index(each[1]) if each[1] in labels else 0)
            if each
            else Replicate()
            for each in chosen
        )
        return Sharding(op, mesh, tuple(placements), torch.Size([*[-1] * is_input, *x.shape]))

    tensors = enumerate(zip(inputs + results, given + made, strict=True))
    return [sharding(x, labels, index < len(inputs)) for index, (x, labels) in tensors]


def transform(
    trace: tracing.Trace, inputs: list[Tensor], outs: list[Tensor] | None
) -> list[Tensor]:
    meta_outs = None if outs is None else [meta_like(out) for out in outs]
    metas = operators.call("transform", meta_outs, [meta_like(x) for x in inputs], trace.program)
    shardings = shardings_of("transform", trace.program, inputs, metas, outs)
    locals_ = [shardings[index].local(f"args[{index}]", x) for index, x in enumerate(inputs)]
    sharding, of_results = shardings[-1], shardings[len(inputs) :]
    program = trace.program
    if parse(program).random_layouts:
        if trace.drawn_seed is not None:
            locals_[trace.drawn_seed] = sharding.agree(locals_[trace.drawn_seed])
        program = graph.with_seed_offset(program)
        locals_.append(sharding.seed_offset())
    if outs is None:
        results = operators.call("transform", None, locals_, program)
        return [s.wrap(y, like) for s, y, like in zip(of_results, results, metas, strict=True)]
    targets = [s.local_out(y, y.shape) for s, y in zip(of_results, outs, strict=True)]
    operators.call("transform", targets, locals_, program)
    mark_written(outs)
    return outs
