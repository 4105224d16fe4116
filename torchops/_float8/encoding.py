"""Makes a program write its results in float8, with a scale for each token, and read them back."""

from __future__ import annotations

import functools
import math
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
from torchops._program.schemes import ALL

FORMAT = formats.FORMATS["fp8"]
TOKEN_MULTIPLE: int = native.TOKEN_MULTIPLE

_NOTHING: Mapping[int, Any] = MappingProxyType({})


class Forms(NamedTuple):
    """Tells which fields of an Encoded are wanted. The scale comes with either float8 layout."""

    plain: bool = False
    rows: bool = False
    columns: bool = False


PLAIN, ROWS = Forms(plain=True), Forms(rows=True)


class Encoded(NamedTuple):
    """A tensor of `shape`. In its float8 forms, zeros pad the tokens to a TOKEN_MULTIPLE.

    Attributes:
        plain: the tensor in its own dtype.
        rows, columns: the same float8 bytes, as (tokens, width) and as (width, tokens).
        scale: a power of two for each token, as (tokens, 1).
    """

    shape: Sequence[int]
    plain: Any = None
    rows: Any = None
    columns: Any = None
    scale: Any = None


class Call(NamedTuple):
    """A call of a program, with what changes about it.

    Attributes:
        forms: what is written of each of the program's outputs.
        echoed: inputs that are written too. Each gives two plain results, its data and its scales.
        addends: further terms of an input, by its place. They are summed as they are read.
        decoded: for an input's place, the echoed data and scales that are read instead.
    """

    program: str
    inputs: Sequence[Any]
    forms: tuple[Forms, ...]
    echoed: tuple[int, ...] = ()
    addends: Mapping[int, Sequence[Tensor]] = _NOTHING
    decoded: Mapping[int, tuple[Tensor, Tensor]] = _NOTHING

    def run(self) -> list[Encoded]:
        return list(map(Encoded._make, native.encode(*self._bound())))

    def compile_ahead(self) -> list[Encoded]:
        """Starts to compile the kernels, and returns the results uninitialised."""
        inputs, text, forms = self._bound()
        results, outs = native.allocate_encoded(inputs, text, forms)
        background.start(text, inputs, outs)
        return list(map(Encoded._make, results))

    def _bound(self) -> tuple[list[Tensor], str, tuple[Forms, ...]]:
        inputs, summed = list(map(arguments.as_tensor, self.inputs)), list[int]()
        for at, terms in self.addends.items():
            inputs += terms
            summed += [at] * len(terms)
        for at, (data, scale) in self.decoded.items():
            inputs[at] = data
            inputs.append(scale)
        text = _adapted(self.program, self.forms, self.echoed, tuple(summed), tuple(self.decoded))
        return inputs, text, self.forms + (PLAIN, PLAIN) * len(self.echoed)


def of_tensor(x: Tensor, forms: Forms) -> Call:
    return Call(_identity(x.dtype), [x], (forms,))


@functools.cache
def _identity(dtype: torch.dtype) -> str:
    graph = Graph()
    return kernel_names.register(graph.finish([graph.input(dtype)]).text(), "tensor")


@functools.lru_cache(maxsize=1024)
def _adapted(
    text: str,
    forms: tuple[Forms, ...],
    echoed: tuple[int, ...],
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
    for (node, layout), wanted in zip(program.outputs, forms, strict=True):
        x, layout = changed().get(node, values[node]), layouts[layout]
        outputs += [(x.to(program.nodes[node].dtype), layout)] * wanted.plain
        if wanted.rows or wanted.columns:
            data, scale = _encoded(x, layout)
            outputs += [(data, layout)] * (wanted.rows + wanted.columns) + [scale]
    for at in echoed:
        data, scale = _encoded(values[at], layouts[at])
        outputs += [(data, layouts[at]), scale]
    suffix = "to float8" * any(x.rows or x.columns for x in forms)
    return kernel_names.register_derived(graph.finish(outputs).text(), text, suffix)


def _encoded(x: Value, layout: int) -> tuple[Value, tuple[Value, int]]:
    """Encodes a value as it was before its last rounding. The scales come with their layout.

    Unlike `quantize`, this gives a row of zeros the least scale. Otherwise the zero gradient of a
    padding token could set the range of a whole weight's gradient.
    """
    graph, node = x.graph, x.graph.nodes[x.index]
    if node.op == "cast" and graph.nodes[node.args[0]].dtype == torch.float32:
        x = Value(graph, node.args[0])
    x, matrix = x.to(torch.float32), quantisation.scale_matrix(graph, layout, ALL)
    largest = quantisation.block_maxima(abs(x), ALL, layout, matrix)
    exponent = formats.scale_exponent(FORMAT.largest, largest, True).maximum(1)
    scale, factor = ((each << 23).bits(torch.float32) for each in (exponent, 254 - exponent))
    return FORMAT.rounded(x * factor, None), ((largest < math.inf).where(scale, math.nan), matrix)
