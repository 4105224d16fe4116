"""Decides how a float8 stage writes and saves each tensor, and compiles its kernels."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from torchops._float8 import encoding, products
from torchops._float8.encoding import Precisions
from torchops._fuse.steps import kernels
from torchops._fuse.steps.float8_kernel import Request
from torchops._fuse.steps.float8_stage import Float8Stage, Layer
from torchops._fuse.steps.graph import Node, Users
from torchops._fuse.steps.grouping import Group
from torchops._fuse.steps.kernels import Kernel
from torchops._fuse.steps.operations import is_float8
from torchops._fuse.steps.stage import Stage

# A gate has only these steps. Their derivatives have no pole, so float8 operands are safe in them.
_GATE_STEPS = frozenset(
    """add sub mul neg cast square pow silu gelu relu leaky_relu elu mish sigmoid tanh erf softplus
    hardswish glu clamp dropout""".split()
)


def make(
    stage: Stage,
    group: Group,
    kernel: Kernel | None,
    xs: list[Node],
    users: Users,
    again: tuple[int, ...],
) -> Float8Stage:
    """`stage` is the plan for all but the float8 products. `xs` lists the inputs of all.

    `again` has the kernel's results that its backward writes again in float8.
    """
    nodes = [x for x in group.products if is_float8(x)]
    gate_inputs = _gate_inputs(group, kernel, users) if kernel else {}
    in_float8, needed = {x.args[0] for x in nodes}, saved_by(group)
    recomputed = {
        at: Precisions(at in stage.recomputed, at in again)
        for at in sorted({*stage.recomputed, *again})
    }
    precisions = (
        Precisions(at in stage.kept or _is_read_plain(x, group, users), x in in_float8)
        for at, x in enumerate(xs)
    )
    layers = (
        Layer(group.products.index(x), xs.index(x.args[0]), not x.args[1].requires_grad)
        for x in nodes
    )
    return Float8Stage(
        stage._replace(recomputed=tuple(recomputed)),
        tuple(layers),
        len(group.products),
        nodes[0].dtype,
        tuple(precisions),
        tuple(x in needed and at not in again for at, x in enumerate(xs)),
        tuple(x.requires_grad for x in xs),
        recomputed,
        gate_inputs,
    )


def saved_by(group: Group) -> set[Node]:
    """Returns the inputs that the gradients of the float8 products' weights need."""
    nodes = filter(is_float8, group.products)
    return {x.args[0] for x in nodes if x.requires_grad and x.args[1].requires_grad}


def _is_read_plain(x: Node, group: Group, users: Users) -> bool:
    def takes_float8(user: Node) -> bool:
        is_own = user in group.products and is_float8(user)
        return is_own and not any(adapter[0] is x for adapter in user.args[3:])

    return not all(y in group.cheap or takes_float8(y) for y in kernels.consumers(x, users))


def _gate_inputs(group: Group, kernel: Kernel, users: Users) -> dict[int, Precisions]:
    """Adapters need the unrounded gradient too.

    A bias that is still in a product may be far larger than the rest of its result, which float8
    would then round away.
    """
    gate_inputs = {}
    for at, x in enumerate(kernel.tensors if all(map(_suits_a_gate, group.cheap)) else ()):
        is_private = set(kernels.consumers(x, users)) <= set(group.cheap)
        if is_float8(x) and x.args[2] is None and is_private and kernel.gives_gradient(x):
            gate_inputs[at] = Precisions(plain=len(x.args) > 3, float8=True)
    return gate_inputs


def _suits_a_gate(node: Node) -> bool:
    (step,) = kernels.steps_of([node])
    is_polynomial = step != "pow" or (type(node.args[-1]) in (int, float) and node.args[-1] >= 1)
    return step in _GATE_STEPS and is_polynomial


def described(stage: Float8Stage) -> Iterator[str]:
    if any(x.float8 for x in stage.precisions[: stage.stage.results]):
        yield "kernel that writes float8"
    if stage.gate_inputs:
        yield "gate whose inputs and gradients stay in float8"


def compile_ahead(stage: Float8Stage, group: Group, kernel: Kernel | None, xs: list[Node]) -> None:
    """Starts to compile the stage's kernels for both directions, so that they overlap."""
    device, first = group.products[0].device, stage.stage.results
    examples = [kernels.on_device(x.example, device) for x in xs]
    if kernel:
        _compile_kernel(stage, kernel, examples[:first])
    for x, precisions in zip(examples[first:], stage.precisions[first:], strict=True):
        if precisions.float8:
            encoding.of_tensor(x).compile_ahead()
    for layer in stage.layers:
        node = group.products[layer.product]
        y, weight = (kernels.on_device(x.example, device) for x in (node, node.args[1]))
        dy = encoding.of_tensor(y).compile_ahead()[0] if node.requires_grad else None
        products.compile_ahead(weight, dy, layer.is_frozen)


def _compile_kernel(stage: Float8Stage, kernel: Kernel, results: list[Tensor]) -> None:
    program, inputs, origins, wanted = kernel.bound()
    own = stage.kernel(program, origins)
    saved = own.forward(inputs, tuple(own.gate_inputs)).compile_ahead()[len(results) :]
    if not (wanted and torch.is_grad_enabled()):
        return
    # Each float8 product gives a term of a gradient, and all other readers together give one.
    counts = (sum(x.x == at for x in stage.layers) + y.plain for at, y in enumerate(own.precisions))
    terms = [
        [x] * n * y.requires_grad for x, n, y in zip(results, counts, kernel.results, strict=True)
    ]
    kept = {at: results[at] for at in stage.stage.kept}
    added = {at: inputs[at] for at in map(origins.index, stage.stage.passed)}
    decoded = {
        at: (saved[2 * k].plain, saved[2 * k + 1].plain) for k, at in enumerate(own.gate_inputs)
    }
    if (call := own.backward(Request(inputs, kept, terms, wanted, added, decoded))[0]).program:
        call.compile_ahead()
