"""The operators' batching rules for vmap. Each takes the operator, batch size and arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import STORAGE_ONLY
from torchops._program import kernel_names, lists
from torchops._program.formats import FORMATS
from torchops._program.graph import Graph, Value
from torchops._program.layouts import NUMBER_OPS, LayoutOp
from torchops._program.nodes import Node
from torchops._program.parser import parse

_library = torch.library.Library("torchops", "FRAGMENT")
_ops = torch.ops.torchops


@dataclass
class _Batch:
    """A tensor that vmap maps over, with that dimension first."""

    tensor: Tensor


def _with_rank(x: Tensor | _Batch, rank: int) -> Tensor:
    """Pads a batch's examples to `rank` dimensions, so that it broadcasts as they would."""
    if isinstance(x, Tensor):
        return x
    return x.tensor[(slice(None), *[None] * (rank - _rank(x)))]


def _rank(x: Tensor | _Batch) -> int:
    return x.dim() if isinstance(x, Tensor) else x.tensor.dim() - 1


def _expanded(x: Tensor | _Batch, size: int) -> Tensor:
    return x.expand(size, *x.shape) if isinstance(x, Tensor) else x.tensor


def _one_by_one(op: Any, size: int, *args: Any, **kwargs: Any) -> Any:
    """Calls the operator on each example, and stacks the results.

    This is the fallback rule. Random bits need it, because they depend on an element's position,
    and each example must get what it would get alone.
    """

    def example(index: int) -> Any:
        def pick(x: _Batch) -> Tensor:
            return x.tensor[index] if size else x.tensor.new_zeros(x.tensor.shape[1:])

        one_args, one_kwargs = tree_map_only(_Batch, pick, (args, kwargs))
        return op(*one_args, **one_kwargs)

    examples = [example(index) for index in range(max(size, 1))]
    return tree_map(lambda *xs: _Batch(_stacked(xs)[:size]), *examples)


def _stacked(xs: Sequence[Tensor]) -> Tensor:
    if xs[0].dtype not in STORAGE_ONLY:
        return torch.stack(list(xs))
    return torch.stack([x.view(torch.uint8) for x in xs]).view(xs[0].dtype)


def _cast(op: Any, size: int, x: Any, dtype: torch.dtype, **options: Any) -> Any:
    if options.get("rounding") == "stochastic" or options.get("memory_format") not in (
        None,
        torch.preserve_format,
    ):
        return _one_by_one(op, size, x, dtype, **options)
    options.pop("seed", None)
    if (scale := options.get("scale")) is not None:
        if _rank(scale) > _rank(x):
            return _one_by_one(op, size, x, dtype, **options)  # The operator reports the mismatch.
        options["scale"] = _with_rank(scale, _rank(x)).to(_expanded(x, size).device)
    return _Batch(op(_expanded(x, size), dtype, **options))


def _cast_many(op: Any, size: int, tensors: list[Any], dtype: torch.dtype, **options: Any) -> Any:
    scales = options.pop("scale", None) or []
    if options.get("rounding") == "stochastic" or len(scales) not in (0, 1, len(tensors)):
        return _one_by_one(op, size, tensors, dtype, scale=scales, **options)
    each_scale = arguments.broadcast_scales(scales, len(tensors))
    return [
        _cast(_ops.cast.default, size, x, dtype, scale=scale, **options)
        for x, scale in zip(tensors, each_scale, strict=True)
    ]


def _shuffle(op: Any, size: int, given: Any, *args: Any, **kwargs: Any) -> Any:
    """Batches a shuffle by merging the batch dimension into that of the images."""
    first = tree_leaves(given)[0]
    if _rank(first) < 2:
        # The operator reports that there is no channel dimension.
        return _one_by_one(op, size, given, *args, **kwargs)
    images = _expanded(first, size).shape[:2]
    results = op(tree_map(lambda x: _expanded(x, size).flatten(0, 1), given), *args, **kwargs)
    return tree_map(lambda x: _Batch(x.unflatten(0, images)), results)


def _blocks(op: Any, size: int, *args: Any, **options: Any) -> Any:
    """Batches quantize and dequantize as one more dimension, unless examples would interact."""
    tensors = [x for x in args if isinstance(x, Tensor | _Batch)]
    block, layout = options.get("block"), options.get("scale_layout", "rows")
    is_along_rows = layout == "rows" and (not block or block[0] == 1)
    if (
        (block is not None and not block)
        or layout == "swizzled"
        or options.get("rounding") == "stochastic"
        or getattr(FORMATS.get(args[len(tensors)]), "has_tensor_scale", False)
        or any(_rank(x) < 2 - is_along_rows for x in tensors)
    ):
        return _one_by_one(op, size, *args, **options)
    options.pop("seed", None)
    batched = (_expanded(x, size) for x in tensors)
    return tree_map(_Batch, op(*batched, *args[len(tensors) :], **options))


def _transform(op: Any, size: int, inputs: list[Any], text: str) -> Any:
    """Batches a program by broadcasting, with every example padded to the same rank."""
    program = parse(text)
    is_swizzled = any(layout_op.op == "swizzled" for layout_op in program.layouts)
    if program.random_layouts or is_swizzled or len(inputs) != len(program.inputs):
        return _one_by_one(op, size, inputs, text)
    own = [_rank(x) for x in inputs]
    ranks = program.ranks(own)
    rank = max(own) if program.is_elementwise else max(1, *ranks)
    tensors = [_with_rank(x, rank) for x in inputs]
    device = next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)
    # A 0-d CPU tensor can be used with any device, but a batch of them must be moved.
    tensors = [
        tensor.to(device) if isinstance(x, _Batch) and _rank(x) == 0 else tensor
        for x, tensor in zip(inputs, tensors, strict=True)
    ]
    batched = [index for index, x in enumerate(inputs) if isinstance(x, _Batch)]
    if not program.is_elementwise:
        text = _with_batch(text, tuple(own), rank, batched[0])
    results: list[Any] = []
    for output, result in zip(program.outputs, op(tensors, text), strict=True):
        sources = program.broadcast_inputs(output) if program.is_elementwise else []
        if not program.is_elementwise or not set(sources).isdisjoint(batched):
            padding = rank - max(ranks[index] for index in (output.layout, *sources))
            result = _Batch(result.squeeze(tuple(range(1, 1 + padding))) if padding else result)
        results.append(result)
    return results


@functools.lru_cache(maxsize=64)
def _with_batch(text: str, ranks: tuple[int, ...], rank: int, batched: int) -> str:
    """Returns the program with the batch in every layout, before `rank` padded dimensions.

    `batched` is an input that has the batch.
    """
    program, graph = parse(text), Graph()
    one, own = graph.size(1), iter(program.ranks(ranks)[len(ranks) :])
    batch = graph.line(graph.dim(batched, -1 - rank), -1 - rank)

    def wide(layout: int) -> int:
        return graph.layout([layout, batch])

    def add_layout(x: LayoutOp) -> int:
        args, numbers, result = [wide(arg) for arg in x.args], x.numbers, next(own)
        if x.op == "reshape":  # It replaces all `rank` dimensions, to keep the batch in its place.
            kept = [graph.dim(args[0], k - numbers[0]) for k in range(len(args) - 1 - result, 0)]
            args, numbers = [args[0], *[one] * (rank - result), *kept, *args[1:]], (rank,)
        made = graph.layout_op(x.op, *args, numbers=numbers)
        return made if x.op in NUMBER_OPS else wide(made)

    def add_node(index: int, node: Node) -> Value:
        return graph.add(node._replace(layouts=tuple(map(wide, node.layouts))))

    values, layouts = graph.replay(program, add_node, add_layout)
    outputs = [(values[node], wide(layouts[layout])) for node, layout in program.outputs]
    return kernel_names.register_derived(graph.finish(outputs).text(), text)


def _transform_many(op: Any, size: int, *args: Any) -> Any:
    items = list(lists.from_arguments(*args))
    if any(parse(item.program).random_layouts for item in items):
        return _one_by_one(op, size, *args)
    return [y for x in items for y in _transform(_ops.transform.default, size, x.inputs, x.program)]


def _vmap(op: Any, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unwraps batched tensors, applies `rule`, and wraps its results.

    torch.library.register_vmap would do this, but refuses keyword-only tensors.
    """
    interpreter: Any = retrieve_current_functorch_interpreter()
    level = interpreter.level()

    def unwrap(x: Tensor) -> Tensor | _Batch:
        tensor, dim = _functorch._unwrap_batched(x, level)
        return tensor if dim is None else _Batch(tensor.movedim(dim, 0))

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.FuncTorchBatched)):
        args, kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
        if not any(isinstance(x, _Batch) for x in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        results = rule(op, interpreter.batch_size(), *args, **kwargs)
        return tree_map_only(
            _Batch, lambda x: _functorch._add_batch_dim(x.tensor, 0, level), results
        )


_VMAP_RULES: dict[str, Callable[..., Any]] = {
    "cast": _cast,
    "cast_many": _cast_many,
    "convert_halfs": _cast,
    "shuffle_channel": _shuffle,
    "cat_shuffle": _shuffle,
    "_unshuffle_split": _shuffle,
    "transform": _transform,
    "transform_many": _transform_many,
    "quantize": _blocks,
    "dequantize": _blocks,
}

for _name, _rule in _VMAP_RULES.items():
    _packet = getattr(_ops, _name)
    _library.impl(_name, functools.partial(_vmap, _packet.default, _rule), "FuncTorchBatched")


def _transform_of_batched_gradients(inputs: list[Tensor], program: str) -> list[Tensor]:
    """torch's fallback for the older vmap also loops, but it takes no lists."""
    return _torch.for_each_gradient(lambda *one: _ops.transform.default(one, program), *inputs)


_library.impl("transform", _transform_of_batched_gradients, "Batched")
