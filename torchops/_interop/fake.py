"""Registers the fake kernels. They call the real ones, which without data stop after allocating."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from torchops import _extension  # noqa: F401
from torchops._interop import inductor

_library = torch.library.Library("torchops", "FRAGMENT")
_NAMES = """
    cast cast_many convert_halfs shuffle_channel cat_shuffle _unshuffle_split transform
    transform_many quantize dequantize
"""


def _fake(op: Any, *args: Any, **kwargs: Any) -> Any:
    inductor.prepare()
    return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


for _name in _NAMES.split():
    _packet = getattr(torch.ops.torchops, _name)
    for _op in (getattr(_packet, overload) for overload in _packet.overloads()):
        torch.library.register_fake(_op, functools.partial(_fake, _op), lib=_library)
        # The real kernel's checks also explain why a nested tensor is refused.
        for _key in ("NestedTensorCPU", "NestedTensorCUDA"):
            _library.impl(_op, functools.partial(_fake, _op), _key)
