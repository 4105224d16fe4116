"""A transform and the products of its results, as one node of autograd's graph.

With one node, the transform's backward can write again what the products would have saved, and the
gradients of a shared input are summed by the products themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._fuse import program_backward
from torchops._ops.linear import bias_gradient
from torchops._ops.transform import transform
from torchops._trace import tracing


class Stage(NamedTuple):
    """The products' inputs are numbered together: first the results of `fn`, then the direct ones.

    Attributes:
        products: the extension's Products (csrc/ops/products.h).
        biases: the place among the parameters of each bias, with the number of its product.
        saves_input: whether each input is saved, for the products or in place of those of `fn`.
        kept: the results of `fn` that its backward reads.
        recomputed: the results of `fn` that its backward writes again.
        passed: the arguments of `fn` that are results too. Their later users take those, so that
            the backward of `fn` adds the two gradients.
        constant: the stage's results that have no gradient.
    """

    fn: Callable[..., Any] | None
    products: Any
    biases: dict[int, int]
    results: int
    saves_input: tuple[bool, ...]
    kept: tuple[int, ...]
    recomputed: tuple[int, ...]
    passed: tuple[int, ...]
    constant: tuple[int, ...]

    def __call__(
        self, args: tuple[Any, ...], direct: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> Any:
        """Returns the results of `fn(*args)`, those of the products, and the passed arguments."""
        if self.fn is None:
            return _apply((self, None, 0, ()), *direct, *parameters)
        trace, inputs = tracing.find(self.fn, args, {})
        passed = list(map(trace.origins.index, self.passed))
        return _apply((self, trace.program, len(inputs), passed), *inputs, *direct, *parameters)


class _Stage(torch.autograd.Function):
    """`call` holds the stage, its program, the number of the program's inputs, and those passed."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Stage, str, int, list[int]], *operands: Any) -> Any:
        stage, program, count, passed = ctx.call = call
        first_parameter = count + len(stage.saves_input) - stage.results
        inputs, ctx.parameters = operands[:count], operands[first_parameter:]
        results = program_backward.run(program, inputs) if program else []
        xs = [*results, *operands[count:first_parameter]]
        ys, held = stage.products.forward(xs, ctx.parameters)
        ctx.save_for_backward(
            *(to_save(ctx, stage, program, inputs) if program else ()),
            *[x if saves else None for x, saves in zip(xs, stage.saves_input, strict=True)],
            *held,
        )
        results += ys
        ctx.has_fresh_results = True
        ctx.set_materialize_grads(False)
        if stage.constant:
            ctx.mark_non_differentiable(*(results[at] for at in stage.constant))
        return *results, *map(inputs.__getitem__, passed)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if _torch.has_batched_gradients():
            one = functools.partial(_Stage.gradients, ctx, ctx.saved_tensors)
            return tuple(_torch.for_each_gradient(one, *grads))
        return _Stage.gradients(ctx, ctx.saved_tensors, *grads)

    @staticmethod
    def gradients(ctx: Any, saved: tuple[Any, ...], *grads: Any) -> Any:
        stage, program, count, passed = ctx.call
        products, parameters = stage.products, ctx.parameters
        first_held, last = count + len(stage.saves_input), len(grads) - len(passed)
        xs, dys = list(saved[count:first_held]), grads[stage.results : last]
        held = products.with_history(parameters) if torch.is_grad_enabled() else saved[first_held:]
        dxs = grads[: stage.results] + (None,) * (len(xs) - stage.results)
        dxs, dlows = products.input_gradients(held, dys, dxs)

        found: dict[int, Tensor] = {}
        if program:
            inputs = [
                stand_in(ctx.unsaved[k]) if x is None else x for k, x in enumerate(saved[:count])
            ]
            kept = {at: xs[at] for at in stage.kept}
            added = {at: x for at, x in zip(passed, grads[last:], strict=True) if x is not None}
            found, again = program_backward.gradients(
                program, inputs, kept, dxs[: stage.results], ctx.wanted, stage.recomputed, added
            )
            for at, x in zip(stage.recomputed, again, strict=True):
                xs[at] = x
            del inputs, dxs[: stage.results]

        wanted = ctx.needs_input_grad[len(ctx.needs_input_grad) - len(parameters) :]
        dparameters = parameter_gradients(stage, held, xs, dys, dlows, parameters, wanted)
        return None, *map(found.get, range(count)), *dxs, *dparameters


# Function.apply first searches the arguments for torch.func's wrappers, under which no plan runs.
_apply = super(torch.autograd.Function, _Stage).apply  # type: ignore[misc]


def parameter_gradients(
    stage: Stage, held: Any, xs: Any, dys: Any, dlows: Any, parameters: Any, wanted: Any
) -> list[Tensor | None]:
    grads: list[Any] = stage.products.matrix_gradients(held, xs, dys, dlows, parameters, wanted)
    for at, product in stage.biases.items():
        if wanted[at] and dys[product] is not None:
            grads[at] = transform(bias_gradient, dys[product].flatten(0, -2), parameters[at].dtype)
    return grads


def to_save(ctx: Any, stage: Stage, program: str, inputs: Sequence[Any]) -> list[Tensor | None]:
    """Returns the program's inputs that its backward reads. It notes the others' layouts."""
    needs = ctx.needs_input_grad
    ctx.wanted = wanted = tuple([at for at in range(len(inputs)) if needs[1 + at]])
    read = program_backward.inputs_read(program, wanted, stage.kept, stage.recomputed)
    ctx.unsaved = unsaved = {
        at: layout_of(x) if isinstance(x, Tensor) else x
        for at, x in enumerate(inputs)
        if at not in read or not isinstance(x, Tensor)
    }
    return [None if at in unsaved else x for at, x in enumerate(inputs)]


def layout_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device


def stand_in(unsaved: Any) -> Tensor:
    """Returns a number as a tensor, or an uninitialised tensor with a layout that was noted."""
    if type(unsaved) is not tuple:
        return arguments.as_tensor(unsaved)
    return torch.empty_strided(*unsaved[:2], dtype=unsaved[2], device=unsaved[3])
