"""The tensors in which AdamW8bit holds a parameter's moments, and their dense form.

The codes have the parameter's shape, and their blocks follow their own order in memory. For a
DTensor they are plain tensors, which cover this rank's shard. They stand under the moments' own
names, because torch.distributed.checkpoint looks for a live state's names in a saved one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._interop import operators
from torchops._program import moment_codes

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
SCALES = ("scales", "max_scales")
_DTYPES = dict(zip(MOMENTS + SCALES, moment_codes.dtypes_of(3), strict=True))
# A parameter with fewer elements keeps AdamW's moments. Those are mostly biases and norms' weights,
# which hold next to none of a model's values.
_MIN_ELEMENTS = 4096


def are_large(params: Sequence[Tensor]) -> tuple[bool, ...]:
    """Tells which parameters are large. It goes by global sizes, so all ranks agree."""
    return native.have_elements(tuple(params), _MIN_ELEMENTS)  # type: ignore[no-any-return]


def gets_codes(p: Tensor) -> bool:
    """Tells whether `p` holds codes. A float64 one does not, as codes have float32's range."""
    return p.dtype != torch.float64 and are_large([p])[0]


def zeros(like: Tensor, name: str) -> Tensor:
    """Returns a new tensor of the state. `like` is the parameter, or its first codes."""
    like, dtype = _local(like), _DTYPES[name]
    if name in MOMENTS:
        return torch.zeros_like(like, dtype=dtype)
    return torch.zeros(-(-like.numel() // moment_codes.BLOCK), dtype=dtype, device=like.device)


def in_memory_order(codes: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Permutes those `tensors` that have the rank of `codes`, so that `codes` is contiguous."""
    if codes.is_contiguous():
        return tensors
    order = sorted(range(codes.dim()), key=codes.stride().__getitem__, reverse=True)
    return [x.permute(order) if x.dim() == len(order) else x for x in tensors]


def holds_codes(state: dict[str, Any]) -> bool:
    return MOMENTS[0] in state and not state[MOMENTS[0]].is_floating_point()


def decoded(p: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with moments in place of its codes, in the parameter's shape and sharding.

    Those of a plain tensor go to the host, because on the GPU they would triple the state's memory.
    A distributed checkpoint wants shards on their mesh's device.
    """
    names, codes = list(filter(state.__contains__, MOMENTS)), state[MOMENTS[0]]
    held = [state[name] for name in (*names, *SCALES[: len(names) - 1])]
    moments = [torch.empty_like(codes, dtype=moment_codes.DECODED) for _ in names]
    _run(moment_codes.decoding(len(names), codes.dim()), codes, held, moments)
    if arguments.has_dtensor(p):
        whole = {"shape": p.shape, "stride": p.stride()}
        moments = [type(p).from_local(x, p.device_mesh, p.placements, **whole) for x in moments]
    elif codes.is_cuda:
        moments = [x.cpu() for x in moments]
    return without_scales(state) | dict(zip(names, moments, strict=True))


def encoded(p: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with the nearest codes in place of its moments, which may lie anywhere."""
    names = list(filter(state.__contains__, MOMENTS))
    moments = [state[name] for name in names]
    if arguments.has_dtensor(p):
        from torchops._interop import dtensor_lists

        moments = [dtensor_lists.shard_like(p, x) for x in moments]
    made = {name: zeros(p, name) for name in (*names, *SCALES[: len(names) - 1])}
    codes = made[MOMENTS[0]]
    moments = [x.to(codes.device) for x in moments]
    program = moment_codes.encoding(tuple(x.dtype for x in moments), codes.dim())
    _run(program, codes, moments, list(made.values()))
    return without_scales(state) | made


def without_scales(state: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in state.items() if name not in SCALES}


def _run(program: str, codes: Tensor, inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    given, written = (list(in_memory_order(codes, each)) for each in (inputs, outs))
    with torch.no_grad():
        operators.call("transform", written, given, program)


def _local(p: Any) -> Tensor:
    return p.detach().to_local() if arguments.has_dtensor(p) else p  # type: ignore[no-any-return]
