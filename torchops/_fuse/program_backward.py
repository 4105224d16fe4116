"""Runs a program's backward from inside an autograd.Function, which chooses what is saved.

transform's own backward reads the inputs and writes their gradients. This one can read an output in
place of the inputs that made it, and can write an output again, for a matrix product that needs it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from torch import Tensor

from torchops._extension import native
from torchops._interop import traces
from torchops._program import derivative, kernel_names
from torchops._program.parser import parse

Indices = tuple[int, ...]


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
) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Returns the gradients that reach the `wanted` inputs, and the `recomputed` outputs.

    `saved` holds outputs by their numbers, and `grads` has an entry for every output. The call can
    be differentiated again.
    """
    given = tuple(at for at, grad in enumerate(grads) if grad is not None)
    sizes = tuple(native.size_classes(inputs, program))
    text, order, places = _backward(program, given, wanted, sizes, tuple(saved), recomputed)
    if not text:
        return {}, []
    results = run(text, [*inputs, *(saved[at] for at in order), *(grads[at] for at in given)])
    found = {index: results[place] for index, place in places.items()}
    for index, grad in found.items():
        x = inputs[index]
        # A shared gradient may differ in dimensions of size 1, and a 0-d input may be on the CPU.
        if grad.shape != x.shape or not x.dim():
            found[index] = grad.reshape(x.shape).to(x.device)
    return found, results[: len(recomputed)]


@functools.lru_cache(maxsize=256)
def inputs_read(program: str, wanted: Indices, saved: Indices, recomputed: Indices) -> set[int]:
    """Returns the inputs whose values `gradients` may read. Only the others' layouts matter."""
    parsed = parse(program)
    no_dimensions = (0,) * (len(parsed.inputs) + len(parsed.layouts))
    read = set[int]()
    for at in range(len(parsed.outputs)):
        if text := _backward(program, (at,), wanted, no_dimensions, saved, recomputed)[0]:
            read.update(parse(text).computed)
    return read.intersection(range(len(parsed.inputs)))


@functools.lru_cache(maxsize=256)
def _backward(
    program: str,
    given: Indices,
    wanted: Indices,
    sizes: Indices,
    saved: Indices,
    recomputed: Indices,
) -> tuple[str, list[int], dict[int, int]]:
    """Returns the backward's text, the order of its saved outputs, and each gradient's place."""
    parsed = parse(program)
    reached = parsed.needed([parsed.outputs[at].node for at in given], "gradient")
    wanted = tuple(index for index in wanted if index in reached)
    if not wanted and not recomputed:
        return "", [], {}
    made, places = derivative.backward_with_outputs(parsed, given, wanted, sizes, saved, recomputed)
    by_node = {parsed.outputs[at].node: at for at in saved}
    order = [by_node[node] for node in sorted(by_node) if node >= len(parsed.inputs)]
    text = kernel_names.register_derived(made.text(), program, "backward")
    return text, order, dict(zip(wanted, places, strict=True))
