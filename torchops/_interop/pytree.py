"""Registers Quantized as a pytree node, so that torch.export and torch.func see its tensors."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree

from torchops._quantized import Quantized

_TENSORS = ("data", "scale", "tensor_scale")

# The context holds the format, the block, the scale layout, and whether there is a tensor scale.
# Exported models store it.
Context = tuple[Any, ...]


def _flatten(q: Quantized) -> tuple[list[Any], Context]:
    tensors = [q.data, q.scale] + [q.tensor_scale] * (q.tensor_scale is not None)
    block = tuple(q.block) if isinstance(q.block, list) else q.block
    return tensors, (q.format, block, q.scale_layout, len(tensors) == 3)


def _flatten_with_keys(q: Quantized) -> tuple[list[Any], Context]:
    tensors, context = _flatten(q)
    return list(zip(map(_pytree.GetAttrKey, _TENSORS), tensors, strict=False)), context


def _unflatten(tensors: Iterable[Any], context: Context) -> Quantized:
    data, scale, *tensor_scale = tensors
    format, block, scale_layout, _ = context
    return Quantized(data, scale, format, block, next(iter(tensor_scale), None), scale_layout)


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
