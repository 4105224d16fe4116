"""Registers Quantized as a pytree node, so that torch.export and torch.func see its tensors."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree

from torchops._quantized import Quantized

# The context holds the format, the block, the scale layout, and whether there is a tensor scale.
# Exported models store it. A leaf after those of the data and the scales is the zero point.
Context = tuple[Any, ...]


def _flatten_with_keys(q: Quantized) -> tuple[list[Any], Context]:
    optional = (name for name in ("tensor_scale", "zero_point") if getattr(q, name) is not None)
    leaves = [(_pytree.GetAttrKey(name), getattr(q, name)) for name in ("data", "scale", *optional)]
    block = tuple(q.block) if isinstance(q.block, list) else q.block
    return leaves, (q.format, block, q.scale_layout, q.tensor_scale is not None)


def _flatten(q: Quantized) -> tuple[list[Any], Context]:
    leaves, context = _flatten_with_keys(q)
    return [x for _, x in leaves], context


def _unflatten(tensors: Iterable[Any], context: Context) -> Quantized:
    data, scale, *others = tensors
    format, block, scale_layout, has_tensor_scale = context
    tensor_scale = others.pop(0) if has_tensor_scale else None
    return Quantized(data, scale, format, block, tensor_scale, scale_layout, *others)


def _loaded(text: str) -> Context:
    return tuple(tuple(x) if isinstance(x, list) else x for x in json.loads(text))


_pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="torchops.Quantized",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_loaded,
    flatten_with_keys_fn=_flatten_with_keys,
)
