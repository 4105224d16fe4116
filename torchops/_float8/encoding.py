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
from torchops._interop import operators
from torchops._program import formats, kernel_names, quantisation
from torchops._program.graph import Graph, Value
from torchops._program.nodes import Node
from torchops._program.parser import parse
from torchops._program.schemes import ALL

FORMAT = formats.FORMATS["fp8"]
# The weight's gradient sums over the tokens, and float8 products take only multiples of this.
ALIGNMENT = 16

_NOTHING: Mapping[int, Any] = MappingProxyType({})


class Forms(NamedTuple):
    """Tells which fields of an Encoded are wanted. The scale comes with either float8 layout."""

    plain: bool = False
    rows: bool = False
    columns: bool = False


PLAIN, ROWS = Forms(plain=True), Forms(rows=True)


class Encoded(NamedTuple):
    """A tensor of `shape`. In its float8 forms, the tokens are padded with zeros to ALIGNMENT.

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

    def matrix(self) -> tuple[Tensor, Tensor]:
        """Returns the rows and the scales without their padding."""
        if (tokens := math.prod(self.shape[:-1])) % ALIGNMENT:
            return self.rows[:tokens], self.scale[:tokens]
        return self.rows, self.scale

    def like(self, matrix: Tensor) -> Tensor:
        """Gives a product the leading dimensions. Autograd lets only what is no view be written."""
        return matrix.view(*self.shape[:-1], matrix.shape[1]).detach()

    def unpadded(self) -> tuple[Tensor, Tensor]:
        """Returns the rows and the scales in the tensor's own shape."""
        scale = _shaped(self.scale, (*self.shape[:-1], 1))
        return _shaped(self.rows, self.shape), scale


class Call(NamedTuple):
    """A call of a program, with what changes about it.

    Attributes:
        forms: for each of the program's outputs, and then for each `echoed` input, what is written.
        addends: further terms of an input, by its place. They are summed as they are read.
        decoded: for an input's place, the float8 form that is read instead.
    """

    program: str
    inputs: Sequence[Any]
    forms: tuple[Forms, ...]
    echoed: tuple[int, ...] = ()
    addends: Mapping[int, Sequence[Tensor]] = _NOTHING
    decoded: Mapping[int, Encoded] = _NOTHING

    def run(self) -> list[Encoded]:
        text, inputs, outs, results = self._bound()
        if native.transform_out(inputs, text, outs) is NotImplemented:
            operators.call("transform", outs, list(map(arguments.as_tensor, inputs)), text)
        return results

    def compile_ahead(self) -> list[Encoded]:
        """Starts to compile the kernels, and returns the results uninitialised."""
        text, inputs, outs, results = self._bound()
        background.start(text, list(map(arguments.as_tensor, inputs)), outs)
        return results

    def _bound(self) -> tuple[str, list[Any], list[Tensor], list[Encoded]]:
        summed = tuple([at for at, terms in self.addends.items() for _ in terms])
        text = _adapted(self.program, self.forms, self.echoed, summed, tuple(self.decoded))
        inputs = [*self.inputs, *(x for terms in self.addends.values() for x in terms)]
        for at, x in self.decoded.items():
            inputs[at], scale = x.unpadded()
            inputs.append(scale)
        key = tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in inputs])
        examples, outs = _results(text, key), list[Tensor]()
        device = next(x.device for x in inputs if isinstance(x, Tensor) and x.dim())
        results = [_allocated(examples[len(outs)], x, device, outs) for x in self.forms]
        return text, inputs, outs, results


def of_tensor(x: Tensor, forms: Forms) -> Call:
    return Call(_identity(x.dtype), [x], (forms,))


def padded(tokens: int) -> int:
    return (tokens + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _allocated(like: Tensor, forms: Forms, device: torch.device, outs: list[Tensor]) -> Encoded:
    """Allocates a result's forms, and appends the views that the program writes to `outs`."""
    shape, plain, rows, columns = like.shape, None, None, None
    if forms.plain:
        plain = torch.empty_strided(shape, like.stride(), dtype=like.dtype, device=device)
        outs.append(plain)
    if not (forms.rows or forms.columns):
        return Encoded(shape, plain)
    tokens, width = math.prod(shape[:-1]), shape[-1]
    count = padded(tokens)
    if forms.rows:
        rows = torch.empty(count, width, dtype=FORMAT.data, device=device)
        outs.append(_shaped(rows, shape))
    if forms.columns:
        columns = torch.empty(width, count, dtype=FORMAT.data, device=device)
        outs.append(_shaped(columns.t(), shape))
    scale = torch.empty(count, 1, dtype=torch.float32, device=device)
    outs.append(_shaped(scale, (*shape[:-1], 1)))
    if count > tokens:
        for x in (rows, None if columns is None else columns.t(), scale):
            if x is not None:
                x[tokens:].zero_()
    return Encoded(shape, plain, rows, columns, scale)


def _shaped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Views the first rows of a matrix in a shape with any leading dimensions."""
    return matrix.as_strided(shape, _strides(tuple(shape), *matrix.stride()))


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...], of_rows: int, of_columns: int) -> tuple[int, ...]:
    return *(of_rows * math.prod(shape[at:-1]) for at in range(1, len(shape))), of_columns


@functools.lru_cache(maxsize=1024)
def _results(text: str, layouts: tuple[Any, ...]) -> list[Tensor]:
    """Returns meta tensors like a program's results, for inputs with these shapes and strides."""
    described = zip(layouts, parse(text).inputs, strict=True)
    with native.ThreadState.pristine():
        inputs = [torch.empty_strided(*x, dtype=dtype, device="meta") for x, dtype in described]
        return operators.call("transform", None, inputs, text)  # type: ignore[no-any-return]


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
    for (node, layout), wanted in zip(
        (*program.outputs, *zip(echoed, echoed, strict=True)), forms, strict=True
    ):
        x, layout = changed().get(node, values[node]), layouts[layout]
        outputs += [(x.to(program.nodes[node].dtype), layout)] * wanted.plain
        if wanted.rows or wanted.columns:
            data, scale = _encoded(x, layout)
            outputs += [(data, layout)] * (wanted.rows + wanted.columns) + [scale]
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
