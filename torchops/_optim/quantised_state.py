"""The tensors in which AdamW8bit holds a parameter's moments, and their dense form.

The codes have the parameter's shape, and their blocks follow their own order in memory. For a
DTensor they are plain tensors, which cover this rank's shard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._interop import operators
from torchops._program import moment_codes

NAMES = ("codes", "scales", "max_codes", "max_scales")
# A parameter with fewer elements keeps AdamW's moments. Those are mostly biases and norms' weights,
# which hold next to none of a model's values.
_MIN_ELEMENTS = 4096


def are_large(params: Sequence[Tensor]) -> tuple[bool, ...]:
    """Tells which parameters hold codes. It goes by global sizes, so all ranks agree."""
    return tuple(map(_MIN_ELEMENTS.__le__, map(Tensor.numel, params)))


def zeros(like: Tensor, name: str) -> Tensor:
    """Returns a new tensor of the state. `like` is the parameter, or its first codes."""
    index = NAMES.index(name)
    like, dtype = _local(like), moment_codes.DTYPES[index]
    if index % 2 == 0:
        return torch.zeros_like(like, dtype=dtype)
    return torch.zeros(-(-like.numel() // moment_codes.BLOCK), dtype=dtype, device=like.device)


def in_memory_order(codes: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Permutes those `tensors` that have the rank of `codes`, so that `codes` is contiguous."""
    if codes.is_contiguous():
        return tensors
    order = sorted(range(codes.dim()), key=codes.stride().__getitem__, reverse=True)
    return [x.permute(order) if x.dim() == len(order) else x for x in tensors]


def decoded(p: Any, state: dict[str, Any]) -> list[Tensor]:
    """Returns a state's two or three moments, in the parameter's shape and sharding.

    Those of a plain tensor go to the host, because on the GPU they would triple the state's memory.
    A distributed checkpoint wants shards on their mesh's device.
    """
    held = [state[name] for name in NAMES if name in state]
    moments = [
        torch.empty_like(held[0], dtype=moment_codes.DECODED) for _ in range(len(held) // 2 + 1)
    ]
    _run(moment_codes.decoding(len(held), held[0].dim()), held[0], held, moments)
    if not arguments.has_dtensor(p):
        return [x.cpu() if x.is_cuda else x for x in moments]
    whole = {"shape": p.shape, "stride": p.stride()}
    return [type(p).from_local(x, p.device_mesh, p.placements, **whole) for x in moments]


def encoded(p: Any, moments: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns the state that is nearest to two or three moments, on any device."""
    if arguments.has_dtensor(p):
        from torchops._interop import dtensor_lists

        moments = [dtensor_lists.shard_like(p, x) for x in moments]
    state = {name: zeros(p, name) for name in NAMES[: 2 * len(moments) - 2]}
    codes = state[NAMES[0]]
    moments = [x.to(codes.device) for x in moments]
    program = moment_codes.encoding(tuple(x.dtype for x in moments), codes.dim())
    _run(program, codes, moments, list(state.values()))
    return state


def _run(program: str, codes: Tensor, inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    given, written = (list(in_memory_order(codes, each)) for each in (inputs, outs))
    with torch.no_grad():
        operators.call("transform", written, given, program)


def _local(p: Any) -> Tensor:
    return p.detach().to_local() if arguments.has_dtensor(p) else p  # type: ignore[no-any-return]
