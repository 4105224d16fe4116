"""A transform and the products of its results, as one node of autograd's graph.

With one node, the transform's backward can write again what the products would have saved, and the
gradients of a shared input are summed by the products themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._fuse import program_backward
from torchops._fuse.steps.products import Products, Tensors
from torchops._trace import tracing


class Stage(NamedTuple):
    """The products' inputs are numbered together: first the results of `fn`, then the direct ones.

    Attributes:
        wants_input: whether each such input needs a gradient.
        saves_input: whether it is saved, for the products or in place of the inputs of `fn`.
        kept: the results of `fn` that its backward reads.
        recomputed: the results of `fn` that its backward writes again.
        passed: the arguments of `fn` that are results too. Their later users take those, so that
            the backward of `fn` adds the two gradients.
        constant: the stage's results that have no gradient.
    """

    fn: Callable[..., Any] | None
    products: Products
    results: int
    wants_input: tuple[bool, ...]
    saves_input: tuple[bool, ...]
    kept: tuple[int, ...]
    recomputed: tuple[int, ...]
    passed: tuple[int, ...]
    constant: tuple[int, ...]

    def __call__(
        self, args: tuple[Any, ...], direct: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> Any:
        """Returns the results of `fn(*args)`, those of the products, and the passed arguments."""
        trace, inputs = tracing.find(self.fn, args, {}) if self.fn else (None, ())
        passed = [trace.origins.index(at) for at in self.passed] if trace else ()
        call = (self, trace and trace.program, len(inputs), len(inputs) + len(direct), passed)
        return _Stage.apply(call, *inputs, *direct, *parameters)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Stage, str, int, int, list[int]], *operands: Any) -> Any:
        stage, program, first_direct, first_parameter, passed = call
        inputs, parameters = operands[:first_direct], operands[first_parameter:]
        results = program_backward.run(program, inputs) if program else []
        xs = [*results, *operands[first_direct:first_parameter]]
        ys, held = stage.products.forward(xs, parameters)
        results += ys

        needs = ctx.needs_input_grad[1:]
        ctx.wanted = wanted = tuple(at for at in range(first_direct) if needs[at])
        read = program and program_backward.inputs_read(
            program, wanted, stage.kept, stage.recomputed
        )
        ctx.call, ctx.parameters, ctx.shapes = call, parameters, [x.shape for x in xs]
        ctx.unsaved = {
            at: (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x
            for at, x in enumerate(inputs)
            if at not in read or not isinstance(x, Tensor)
        }
        ctx.save_for_backward(
            *(None if at in ctx.unsaved else x for at, x in enumerate(inputs)),
            *(x if saves else None for x, saves in zip(xs, stage.saves_input, strict=True)),
            *stage.products.needed(held, stage.wants_input),
        )
        ctx.has_fresh_results = True
        ctx.set_materialize_grads(False)
        if stage.constant:
            ctx.mark_non_differentiable(*(results[at] for at in stage.constant))
        return *results, *map(inputs.__getitem__, passed)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        stage, program, count, first_parameter, passed = ctx.call
        last = len(grads) - len(passed)
        products, saved, results = stage.products, list(ctx.saved_tensors), stage.results
        xs, held = saved[count : count + len(ctx.shapes)], saved[count + len(ctx.shapes) :]
        if torch.is_grad_enabled():
            held = products.with_history(ctx.parameters)
        dys = [dy if dy is None else dy.flatten(0, -2) for dy in grads[results:last]]
        dxs: Tensors = [*grads[:results], *[None] * (len(xs) - results)]
        dlows = products.input_gradients(held, dys, dxs, stage.wants_input)
        dxs = [dx if dx is None else dx.reshape(n) for dx, n in zip(dxs, ctx.shapes, strict=True)]

        found: dict[int, Tensor] = {}
        if program:
            inputs = [
                _stand_in(ctx.unsaved[at]) if x is None else x for at, x in enumerate(saved[:count])
            ]
            kept = {at: xs[at] for at in stage.kept}
            added = {at: x for at, x in zip(passed, grads[last:], strict=True) if x is not None}
            found, again = program_backward.gradients(
                program, inputs, kept, dxs[:results], ctx.wanted, stage.recomputed, added
            )
            for at, x in zip(stage.recomputed, again, strict=True):
                xs[at] = x
            del inputs, dxs[:results]
        needs = ctx.needs_input_grad[1 + first_parameter :]
        wanted = [x if need else None for x, need in zip(ctx.parameters, needs, strict=True)]
        dparameters = products.parameter_gradients(held, xs, dys, dlows, wanted)
        return None, *map(found.get, range(count)), *dxs, *dparameters


def _stand_in(unsaved: Any) -> Tensor:
    """Returns a number as a tensor, or an uninitialised tensor with a layout that was noted."""
    if type(unsaved) is not tuple:
        return arguments.as_tensor(unsaved)
    return torch.empty_strided(*unsaved[:2], dtype=unsaved[2], device=unsaved[3])
