"""Runs a program's backward from inside an autograd.Function, which chooses what is saved.

transform's own backward reads the inputs and writes their gradients. This one can read an output in
place of the inputs that made it, and can write an output again, for a matrix product that needs it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from torchops._extension import native
from torchops._interop import traces
from torchops._program import derivative, kernel_names
from torchops._program.derivative import Request
from torchops._program.parser import parse

Indices = tuple[int, ...]

_NOTHING: Mapping[int, Tensor] = MappingProxyType({})


def run(program: str, inputs: Sequence[object]) -> list[Tensor]:
    results = native.transform(inputs, program)
    return traces.call(program, inputs) if results is NotImplemented else results  # type: ignore[no-any-return]


def gradients(
    program: str,
    inputs: Sequence[Tensor],
    saved: Mapping[int, Tensor],
    grads: Sequence[Tensor | None],
    wanted: Indices,
    recomputed: Indices,
    added: Mapping[int, Tensor] = _NOTHING,
) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Returns the gradients that reach the `wanted` inputs, and the `recomputed` outputs.

    `saved` holds outputs by their numbers, `grads` has an entry for every output, and `added` holds
    the gradients that inputs have already. The call can be differentiated again.
    """
    text, operands, places = bound(program, inputs, saved, grads, wanted, recomputed, added)
    results = run(text, operands) if text else []
    available = [*(grad for grad in grads if grad is not None), *results]
    found = {at: like_input(available[place], inputs[at]) for at, place in places.items()}
    return found, results[: len(recomputed)]


def like_input(grad: Tensor, x: Tensor) -> Tensor:
    """A shared gradient may differ in dimensions of size 1, and a 0-d input may be on the CPU."""
    return grad if grad.shape == x.shape and x.dim() else grad.reshape(x.shape).to(x.device)


def bound(
    program: str,
    inputs: Sequence[Tensor],
    saved: Mapping[int, Tensor],
    grads: Sequence[Any],
    wanted: Indices,
    recomputed: Indices,
    added: Mapping[int, Tensor],
) -> tuple[str, list[Tensor], dict[int, int]]:
    """Returns the text and the operands of what `gradients` runs, and each gradient's place."""
    given = tuple([at for at, grad in enumerate(grads) if grad is not None])
    request = Request(given, wanted, tuple(saved), recomputed, tuple(added))
    text, order, places = _backward(program, request, tuple(native.size_classes(inputs, program)))
    operands = [*inputs, *map(saved.__getitem__, order), *map(grads.__getitem__, given)]
    return text, [*operands, *added.values()], places


@functools.lru_cache(maxsize=1024)
def inputs_read(program: str, wanted: Indices, saved: Indices, recomputed: Indices) -> set[int]:
    """Returns the inputs whose values `gradients` may read. Only the others' layouts matter."""
    parsed = parse(program)
    no_dimensions = (0,) * (len(parsed.inputs) + len(parsed.layouts))
    read = set[int]()
    for at in range(len(parsed.outputs)):
        if text := _backward(program, Request((at,), wanted, saved, recomputed), no_dimensions)[0]:
            read.update(parse(text).computed)
    return read.intersection(range(len(parsed.inputs)))


@functools.lru_cache(maxsize=1024)
def _backward(
    program: str, request: Request, sizes: Indices
) -> tuple[str, list[int], dict[int, int]]:
    """Returns the backward's text, the order of its saved outputs, and each gradient's place."""
    parsed = parse(program)
    reached = parsed.needed([parsed.outputs[at].node for at in request.given], "gradient")
    wanted = tuple(index for index in request.wanted if index in (*reached, *request.added))
    made, places = derivative.backward_with_outputs(parsed, request._replace(wanted=wanted), sizes)
    by_node = {parsed.outputs[at].node: at for at in request.saved}
    order = [by_node[node] for node in sorted(by_node) if node >= len(parsed.inputs)]
    text = kernel_names.register_derived(made.text(), program, "backward") if made else ""
    return text, order, dict(zip(wanted, places, strict=True))
