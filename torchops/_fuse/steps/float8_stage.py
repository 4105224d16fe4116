"""A stage with float8 products, as one node of autograd's graph. Its kernel writes their inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _torch
from torchops._float8 import encoding, products
from torchops._float8.encoding import Encoded, Precisions
from torchops._fuse.steps.float8_kernel import EncodedGradient, Float8Kernel, Request, summed
from torchops._fuse.steps.stage import Stage, layout_of, parameter_gradients, stand_in, to_save
from torchops._ops.linear import bias_gradient
from torchops._ops.transform import transform
from torchops._trace import tracing


class Layer(NamedTuple):
    """A float8 product, with its place among the stage's products and that of its input."""

    product: int
    x: int
    is_frozen: bool


class Float8Stage(NamedTuple):
    """`stage` describes the kernel, and runs the other products and all adapters.

    Attributes:
        results: the number of all the products, float8 or not.
        precisions, saves_float8, wants_input: for each input of the products, how the forward
            writes it, whether its float8 data is saved, and whether it needs a gradient.
        recomputed, gate_inputs: as for a Float8Kernel, but an input has its place among `args`.
    """

    stage: Stage
    layers: tuple[Layer, ...]
    results: int
    dtype: torch.dtype
    precisions: tuple[Precisions, ...]
    saves_float8: tuple[bool, ...]
    wants_input: tuple[bool, ...]
    recomputed: dict[int, Precisions]
    gate_inputs: dict[int, Precisions]

    def __call__(
        self,
        args: tuple[Any, ...],
        direct: Sequence[Tensor],
        parameters: Sequence[Tensor],
        weights: Sequence[Tensor | None],
    ) -> Any:
        """`weights` has a weight and a bias for each layer. The rest is as for a Stage."""
        if self.stage.fn is None:
            return _apply((self, None, 0, ()), *direct, *parameters, *weights)
        trace, inputs = tracing.find(self.stage.fn, args, {})
        passed = list(map(trace.origins.index, self.stage.passed))
        call = (self, self.kernel(trace.program, trace.origins), len(inputs), passed)
        return _apply(call, *inputs, *direct, *parameters, *weights)

    def kernel(self, program: str, origins: Sequence[int]) -> Float8Kernel:
        gate_inputs = {origins.index(at): precisions for at, precisions in self.gate_inputs.items()}
        return Float8Kernel(
            program, self.precisions[: self.stage.results], self.recomputed, gate_inputs
        )


class _Float8Stage(torch.autograd.Function):
    """`call` holds the stage, its kernel, the number of the kernel's inputs, and those passed.

    It saves the weights, then three tensors for each input of the products, then what `Products`
    holds, and last what the kernel's backward reads.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> Any:
        own, kernel, count, passed = ctx.call = call
        stage, first_weight = own.stage, len(operands) - 2 * len(own.layers)
        first_parameter = count + len(own.precisions) - stage.results
        inputs, direct = operands[:count], operands[count:first_parameter]
        ctx.parameters = parameters = operands[first_parameter:first_weight]
        weights, biases = operands[first_weight::2], operands[first_weight + 1 :: 2]

        xs, of_kernel = _run_kernel(ctx, inputs) if kernel else ([], [])
        xs += map(_encoded, direct, own.precisions[stage.results :])
        ys, held = list[Any]([None] * own.results), []
        for (product, x, is_frozen), weight, bias in zip(own.layers, weights, biases, strict=True):
            ys[product] = products.forward(xs[x], weight, bias, is_frozen, own.dtype)
        if parameters:
            ys, held = stage.products.forward([x.plain for x in xs], parameters, ys)

        saved = list(weights)
        for x, plain, float8 in zip(xs, stage.saves_input, own.saves_float8, strict=True):
            saved += [x.plain if plain else None, *((x.data, x.scale) if float8 else (None, None))]
        ctx.save_for_backward(*saved, *held, *of_kernel)
        ctx.ends = (len(saved), len(saved) + len(held))
        ctx.bias_dtypes = [None if x is None else x.dtype for x in biases]
        ctx.has_fresh_results = True
        ctx.set_materialize_grads(False)
        results = [x.plain for x in xs[: stage.results]] + ys
        constant = (results[at] for at in stage.constant)
        ctx.mark_non_differentiable(*(x for x in constant if x is not None))
        return *results, *map(inputs.__getitem__, passed)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        products.refuse_second_derivative()
        if _torch.has_batched_gradients():
            one = functools.partial(_gradients, ctx, ctx.saved_tensors)
            return tuple(_torch.for_each_gradient(one, *grads))
        return _gradients(ctx, ctx.saved_tensors, *grads)


_apply = super(torch.autograd.Function, _Float8Stage).apply  # type: ignore[misc]


def _run_kernel(ctx: Any, inputs: Sequence[Any]) -> tuple[list[Encoded], list[Any]]:
    """Returns the results, and what to save: the inputs, and the data and scales of a gate's."""
    own, kernel, *_ = ctx.call
    saved = to_save(ctx, own.stage, kernel.program, inputs)
    ctx.in_float8 = tuple([at for at in kernel.gate_inputs if saved[at] is not None])
    results = kernel.forward(inputs, ctx.in_float8).run()
    for at in ctx.in_float8:
        saved[at], ctx.unsaved[at] = None, layout_of(inputs[at])
    saved += [x.plain for x in results[len(kernel.precisions) :]]
    return results[: len(kernel.precisions)], saved


def _encoded(x: Tensor, precisions: Precisions) -> Encoded:
    if not precisions.float8:
        return Encoded(x.shape, x)
    return encoding.of_tensor(x).run()[0]._replace(plain=x)


def _gradients(ctx: Any, saved: tuple[Any, ...], *grads: Any) -> Any:
    own, kernel, count, passed = ctx.call
    stage, layers, parameters = own.stage, own.layers, ctx.parameters
    weights, held = saved[: len(layers)], saved[ctx.ends[0] : ctx.ends[1]]
    plain, data, scales = (list(saved[len(layers) + k : ctx.ends[0] : 3]) for k in range(3))
    needs = ctx.needs_input_grad[-2 * len(layers) - len(parameters) :]
    for_weights, for_biases = needs[len(parameters) :: 2], needs[len(parameters) + 1 :: 2]

    dys, encoded = list(grads[stage.results : stage.results + own.results]), dict[int, Encoded]()
    for k, (product, x, _) in enumerate(layers):
        if type(dy := dys[product]) is EncodedGradient:
            encoded[k], dys[product] = dy.encoded, dy.encoded.plain
        elif dy is not None and (for_weights[k] or own.wants_input[x]):
            (encoded[k],) = encoding.of_tensor(dy).run()

    # Float8 products cannot accumulate, so each gives a term of its input's gradient.
    dxs = grads[: stage.results] + (None,) * (len(plain) - stage.results)
    if parameters:
        dxs, dlows = stage.products.input_gradients(held, dys, dxs)
    terms = [[] if x is None else [x] for x in dxs]
    for k, dy in encoded.items():
        _, x, is_frozen = layers[k]
        if own.wants_input[x]:
            terms[x].append(products.input_gradient(dy, weights[k], is_frozen, own.dtype))

    found: dict[int, Tensor] = {}
    if kernel:
        of_passed = zip(passed, grads[len(grads) - len(passed) :], strict=True)
        added = {at: x for at, x in of_passed if x is not None}
        inputs, decoded = _restored(ctx, saved[ctx.ends[1] :], count)
        kept = {at: plain[at] for at in stage.kept}
        request = Request(inputs, kept, terms[: stage.results], ctx.wanted, added, decoded)
        found, again = kernel.gradients(request)
        for at, x in again.items():
            plain[at] = plain[at] if x.plain is None else x.plain
            if x.data is not None:
                data[at], scales[at] = x.data, x.scale
        del request, inputs
    direct = [summed(x) if x else None for x in terms[stage.results :]]
    del terms, dxs

    others = []
    if parameters:
        wanted = needs[: len(parameters)]
        others = parameter_gradients(stage, held, plain, dys, dlows, parameters, wanted)
    for k, (product, x, _) in enumerate(layers):
        of_weight = of_bias = None
        if for_weights[k] and k in encoded:
            of_weight = products.weight_gradient(encoded[k], data[x], scales[x], weights[k].dtype)
        if for_biases[k] and (dy := dys[product]) is not None:
            of_bias = transform(bias_gradient, dy.flatten(0, -2), ctx.bias_dtypes[k])
        others += [of_weight, of_bias]
    return None, *map(found.get, range(count)), *direct, *others


def _restored(ctx: Any, saved: Sequence[Any], count: int) -> tuple[list[Any], dict[int, Any]]:
    """Undoes `_run_kernel`. Returns the kernel's inputs, and the data and scales of a gate's."""
    inputs = [stand_in(ctx.unsaved[k]) if x is None else x for k, x in enumerate(saved[:count])]
    data_and_scales = zip(saved[count::2], saved[count + 1 :: 2], strict=True)
    return inputs, dict(zip(ctx.in_float8, data_and_scales, strict=True))
