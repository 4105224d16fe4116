"""Makes a program write its results in float8, with a scale for each token, and read them back."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._codegen import background
from torchops._extension import native
from torchops._program import formats, kernel_names, quantisation
from torchops._program.graph import Graph, Value
from torchops._program.nodes import Node
from torchops._program.parser import parse
from torchops._program.quantisation import ValueWithLayout
from torchops._program.schemes import ALL

FORMAT, _MX = formats.FORMATS["fp8"], formats.FORMATS["mxfp8"]
TOKEN_MULTIPLE: int = native.TOKEN_MULTIPLE

_NOTHING: Mapping[int, Any] = MappingProxyType({})


class Precisions(NamedTuple):
    """Tells whether a value is written in its own dtype, in float8, or in both."""

    plain: bool = False
    float8: bool = False


PLAIN, FLOAT8 = Precisions(plain=True), Precisions(float8=True)


class Encoded(NamedTuple):
    """A tensor of `shape`. In float8, zeros pad its tokens to a TOKEN_MULTIPLE.

    Attributes:
        plain: the tensor in its own dtype.
        data: its float8 elements, as (tokens, width).
        scale: a power of two for each token, as (tokens, 1).
    """

    shape: Sequence[int]
    plain: Any = None
    data: Any = None
    scale: Any = None


class Call(NamedTuple):
    """A call of a program, with what changes about it.

    Attributes:
        precisions: how each of the program's outputs is written.
        saved: inputs that are written in float8. Each gives two plain results, data and scales.
        addends: further terms of an input, by its place. They are summed as they are read.
        decoded: for an input's place, the saved data and scales that are read instead.
    """

    program: str
    inputs: Sequence[Any]
    precisions: tuple[Precisions, ...]
    saved: tuple[int, ...] = ()
    addends: Mapping[int, Sequence[Tensor]] = _NOTHING
    decoded: Mapping[int, tuple[Tensor, Tensor]] = _NOTHING

    def run(self) -> list[Encoded]:
        return list(map(Encoded._make, native.encode(*self._bound())))

    def compile_ahead(self) -> list[Encoded]:
        """Starts to compile the kernels, and returns the results uninitialised."""
        inputs, text, precisions = self._bound()
        results, outs = native.allocate_encoded(inputs, text, precisions)
        background.start(text, inputs, outs)
        return list(map(Encoded._make, results))

    def _bound(self) -> tuple[list[Tensor], str, tuple[Precisions, ...]]:
        inputs, summed = list(map(arguments.as_tensor, self.inputs)), list[int]()
        for at, terms in self.addends.items():
            inputs += terms
            summed += [at] * len(terms)
        for at, (data, scale) in self.decoded.items():
            inputs[at] = data
            inputs.append(scale)
        text = _adapted(
            self.program, self.precisions, self.saved, tuple(summed), tuple(self.decoded)
        )
        return inputs, text, self.precisions + (PLAIN, PLAIN) * len(self.saved)


def of_tensor(x: Tensor) -> Call:
    return Call(_identity(x.dtype), [x], (FLOAT8,))


@functools.cache
def _identity(dtype: torch.dtype) -> str:
    graph = Graph()
    return kernel_names.register(graph.finish([graph.input(dtype)]).text(), "tensor")


@functools.lru_cache(maxsize=1024)
def _adapted(
    text: str,
    precisions: tuple[Precisions, ...],
    saved: tuple[int, ...],
    summed: tuple[int, ...],
    decoded: tuple[int, ...],
) -> str:
    """Returns the program of a Call. Its further inputs are the addends, and then the scales."""
    program, graph = parse(text), Graph()
    dtypes = [FORMAT.data if at in decoded else x for at, x in enumerate(program.inputs)]

    @functools.cache
    def changed() -> dict[int, Value]:
        """Adds the further inputs, after `replay` has added the program's own."""
        wide = {at: Value(graph, at).to(torch.float32) for at in (*summed, *decoded)}
        for at in summed:
            wide[at] += graph.input(dtypes[at])[0].to(torch.float32)
        for at in decoded:
            wide[at] *= graph.input(torch.float32)[0]
        return wide

    def add_node(index: int, node: Node) -> Value:
        wide = changed()
        if node.op == "cast" and len(node.args) == 1 and node.args[0] in wide:
            return wide[node.args[0]].to(node.dtype)
        args = (wide[at].to(program.inputs[at]).index if at in wide else at for at in node.args)
        return graph.add(node._replace(args=tuple(args)))

    values, layouts = graph.replay(replace(program, inputs=tuple(dtypes)), add_node)
    outputs = []
    for (node, layout), wanted in zip(program.outputs, precisions, strict=True):
        x, layout = changed().get(node, values[node]), layouts[layout]
        outputs += [(x.to(program.nodes[node].dtype), layout)] * wanted.plain
        outputs += _encoded(x, layout) if wanted.float8 else ()
    for at in saved:
        outputs += _encoded(values[at], layouts[at])
    suffix = "to float8" * any(x.float8 for x in precisions)
    return kernel_names.register_derived(graph.finish(outputs).text(), text, suffix)


def _encoded(x: Value, layout: int) -> list[ValueWithLayout]:
    """Returns the data and the scales of a value, as it was before its last rounding.

    The scales follow MX's rule, which gives a row of zeros the least one. Otherwise the zero
    gradient of a padding token could set the range of a whole weight's gradient.
    """
    graph, node = x.graph, x.graph.nodes[x.index]
    if node.op == "cast" and graph.nodes[node.args[0]].dtype == torch.float32:
        x = Value(graph, node.args[0])
    x, matrix = x.to(torch.float32), quantisation.scale_matrix(graph, layout, ALL)
    largest = quantisation.block_maxima(abs(x), ALL, layout, matrix)
    exponent, factor = _MX.parameters(largest, "up", None)
    return [(FORMAT.rounded(x * factor, None), layout), (_MX.decode_scale(exponent), matrix)]
