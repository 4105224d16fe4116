"""The public channel shuffles: shuffle_channel and cat_shuffle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._trace import purity

# Dynamo guards each step of a dotted name, at every call of the compiled function. This global
# takes one guard.
_SHUFFLE = torch.ops.torchops.shuffle_channel.default


@purity.pure
def shuffle_channel(x: Tensor, groups: int) -> Tensor:
    """Moves channel ``i * n + j`` to ``j * groups + i``, where dimension 1 has ``groups * n``.

    Takes any dtype, and keeps channels_last and channels_last_3d.
    """
    if not is_dynamo_compiling():
        result: Tensor = native.shuffle_channel(x, groups)
        if result is not NotImplemented:
            return result
    elif type(x) is Tensor and type(groups) is int and 0 < groups < 2**63:
        return _SHUFFLE(x, groups)  # type: ignore[no-any-return]
    if arguments.has_fx_proxy(x, groups):
        return _SHUFFLE(x, arguments.plain_number(groups))  # type: ignore[no-any-return]
    arguments.check_tensor("shuffle_channel", "x", x)
    groups = arguments.integer("shuffle_channel", "groups", groups)
    return _SHUFFLE(x, groups)  # type: ignore[no-any-return]


@overload
def cat_shuffle(tensors: Sequence[Tensor], *, chunks: None = None) -> Tensor: ...
@overload
def cat_shuffle(tensors: Sequence[Tensor], *, chunks: int) -> tuple[Tensor, ...]: ...
@purity.pure
def cat_shuffle(
    tensors: Sequence[Tensor], *, chunks: int | None = None
) -> Tensor | tuple[Tensor, ...]:
    """Computes ``shuffle_channel(torch.cat(tensors, 1), len(tensors))`` in one pass.

    The tensors have one shape, and their dtypes are promoted as by torch.cat. With `chunks`, the
    result is a tuple of that many equal channel chunks, each a dense tensor of its own.
    """
    results: list[Tensor] = [] if is_dynamo_compiling() else native.cat_shuffle(tensors, chunks)
    if is_dynamo_compiling() or results is NotImplemented:
        if not arguments.has_fx_proxy(tensors):
            tensors = arguments.tensor_list("cat_shuffle", "tensors", tensors)
        if chunks is not None:
            chunks = arguments.integer("cat_shuffle", "chunks", chunks)
        results = torch.ops.torchops.cat_shuffle.default(tensors, chunks=chunks)
        results = [results[index] for index in range(chunks or 1)]  # An FX proxy has no length.
    return results[0] if chunks is None else tuple(results)
