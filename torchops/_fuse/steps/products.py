"""The matrix products of linear layers that share inputs, with their low-rank adapters.

Every sum is a product's accumulation and every scale its `alpha`, so nothing else passes over the
activations. The small product comes first, since the large one hides the read of its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._ops.casts import cast_many
from torchops._ops.transform import transform

Tensors = list[Any]  # An entry is None where nothing needs it, or no gradient has arrived.


class Linear(NamedTuple):
    """Has the places of a layer's input, and of its parameters."""

    x: int
    weight: int
    bias: int | None


class Adapter(NamedTuple):
    """Has the place of the layer that it adds to, and those of its two matrices."""

    linear: int
    down: int
    up: int


class Adapters(NamedTuple):
    """Adapters with one input and one scale. Their down projections are one product."""

    x: int
    scale: float
    members: tuple[Adapter, ...]


class Products(NamedTuple):
    dtype: torch.dtype
    linears: tuple[Linear, ...]
    adapters: tuple[Adapters, ...]

    def forward(
        self, xs: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> tuple[Tensors, Tensors]:
        """Returns each layer's result, and what the backward needs besides the inputs.

        That is the parameters in the products' dtype, and then each group's down projection and
        its result.
        """
        held = self._converted(parameters)
        ys = [xs[x].new_empty((*xs[x].shape[:-1], held[w].shape[0])) for x, w, _ in self.linears]
        targets, is_begun = list(map(_rows, ys)), [False] * len(ys)

        def add(at: int, a: Tensor, b: Tensor) -> None:
            if is_begun[at]:
                targets[at].addmm_(a, b)
            elif (bias := self.linears[at].bias) is None:
                torch.mm(a, b, out=targets[at])
            else:
                torch.addmm(held[bias], a, b, out=targets[at])
            is_begun[at] = True

        for group in self.adapters:
            down = _stacked(group, held)
            held += [down, low := _scaled_product(_rows(xs[group.x]), down.t(), group.scale)]
            for member, part in zip(group.members, _parts(low, 1, group, held), strict=True):
                add(member.linear, part, held[member.up].t())
        for at, (x, weight, _) in enumerate(self.linears):
            add(at, _rows(xs[x]), held[weight].t())
        return ys, held

    def needed(self, held: Tensors, wants_input: Sequence[bool]) -> Tensors:
        """Returns `held` without what the backward will not read."""
        read = {linear.weight for linear in self.linears if wants_input[linear.x]}
        read.update(member.up for group in self.adapters for member in group.members)
        count = len(held) - 2 * len(self.adapters)
        return [x if at in read or at >= count else None for at, x in enumerate(held)]

    def with_history(self, parameters: Sequence[Tensor]) -> Tensors:
        """Returns what `forward` holds, as autograd can differentiate it. It lacks the results."""
        held = [x.to(self.dtype) for x in parameters]
        return held + [x for group in self.adapters for x in (_stacked(group, held), None)]

    def input_gradients(
        self, held: Tensors, dys: Tensors, dxs: Tensors, wants_input: Sequence[bool]
    ) -> Tensors:
        """Adds to the inputs' gradients in `dxs`, as matrices. Returns those of the low ranks."""
        is_ours = [False] * len(dxs)

        def add(at: int, a: Tensor, b: Tensor) -> None:
            if is_ours[at]:
                dxs[at].addmm_(a, b)
            elif dxs[at] is None:
                dxs[at] = _scaled_product(a, b, 1)
            else:
                dxs[at] = torch.addmm(_rows(dxs[at]), a, b)
            is_ours[at] = True

        dlows: Tensors = []
        for group, down in zip(
            self.adapters, held[len(held) - 2 * len(self.adapters) :: 2], strict=True
        ):
            arrived = [dy for x in group.members if (dy := dys[x.linear]) is not None]
            if not arrived:
                dlows.append(None)
                continue
            dlows.append(dlow := down.new_empty((arrived[0].shape[0], down.shape[0])))
            start = 0
            for member in group.members:
                up, dy = held[member.up], dys[member.linear]
                part = dlow.narrow(1, start, up.shape[1]) if len(group.members) > 1 else dlow
                part.zero_() if dy is None else part.addmm_(dy, up, beta=0, alpha=group.scale)
                start += up.shape[1]
            if wants_input[group.x]:
                add(group.x, dlow, down)
        for linear, dy in zip(self.linears, dys, strict=True):
            if dy is not None and wants_input[linear.x]:
                add(linear.x, dy, held[linear.weight])
        return dlows

    def parameter_gradients(
        self, held: Tensors, xs: Tensors, dys: Tensors, dlows: Tensors, wanted: Tensors
    ) -> Tensors:
        """Returns a gradient for each parameter in `wanted`, in its dtype and its layout."""
        grads: Tensors = [None] * len(wanted)
        for (x, weight, bias), dy in zip(self.linears, dys, strict=True):
            if dy is not None and wanted[weight] is not None:
                grads[weight] = _gradient(dy, _rows(xs[x]), wanted[weight])
            if dy is not None and bias is not None and wanted[bias] is not None:
                grads[bias] = transform(bias_gradient, dy, wanted[bias].dtype)
        for at, (group, dlow) in enumerate(zip(self.adapters, dlows, strict=True)):
            down, low = held[len(wanted) + 2 * at :][:2]
            live = [dys[member.linear] is not None for member in group.members]
            like = next((wanted[x.down] for x in group.members if wanted[x.down] is not None), None)
            if dlow is not None and like is not None:
                parts = _parts(_gradient(dlow, _rows(xs[group.x]), like), 0, group, held)
                for member, part, is_live in zip(group.members, parts, live, strict=True):
                    grads[member.down] = (
                        part if is_live and wanted[member.down] is not None else None
                    )
            if low is None and any(wanted[member.up] is not None for member in group.members):
                low = _scaled_product(_rows(xs[group.x]), down.t(), group.scale)
            parts = () if low is None else _parts(low, 1, group, held)
            for member, part, is_live in zip(group.members, parts, live, strict=False):
                if is_live and wanted[member.up] is not None:
                    grads[member.up] = _gradient(dys[member.linear], part, wanted[member.up])
        return grads

    def _converted(self, parameters: Sequence[Tensor]) -> Tensors:
        others = [x for x in parameters if x.dtype != self.dtype]
        converted = iter(cast_many(others, self.dtype) if others else ())
        return [x if x.dtype == self.dtype else next(converted) for x in parameters]


def bias_gradient(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """As a transform, this takes less than half the time of torch's sum."""
    return dy.sum(0, dtype=torch.promote_types(dy.dtype, dtype)).to(dtype)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _stacked(group: Adapters, held: Tensors) -> Tensor:
    downs = [held[member.down] for member in group.members]
    return torch.cat(downs) if len(downs) > 1 else downs[0]  # type: ignore[no-any-return]


def _parts(x: Tensor, dim: int, group: Adapters, held: Tensors) -> Sequence[Tensor]:
    if len(group.members) == 1:
        return (x,)
    return x.split_with_sizes([held[member.up].shape[1] for member in group.members], dim)


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Multiplies in place, which autocast leaves alone and autograd can differentiate."""
    return a.new_empty((a.shape[0], b.shape[1])).addmm_(a, b, beta=0, alpha=scale)


def _gradient(dy: Tensor, x: Tensor, like: Tensor) -> Tensor:
    """Returns `dy.T @ x`. With a parameter's dtype and layout, autograd need not copy it."""
    if like.stride(0) < like.stride(1):
        return _gradient(x, dy, like.t()).t()
    # Only CUDA has products with a wider result, and they have no derivative.
    if like.dtype == torch.float32 != x.dtype and x.is_cuda and not torch.is_grad_enabled():
        return torch.mm(dy.t(), x, out_dtype=torch.float32)
    return _scaled_product(dy.t(), x, 1)
