"""Keeps the float8 form of a frozen weight, for as long as nothing can have written to it.

A tensor's version misses writes through `.data`, which is how peft merges an adapter. So the
weight's storage is marked copy-on-write instead. torch clears that mark whenever it hands out a
pointer for writing, and with no other owner that copies and moves nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops import _torch

_Copy = tuple[Tensor, Tensor]  # These are the data and the scales.

# A storage is here from when it was marked. It has a copy for each of its views.
_copies: weakref.WeakKeyDictionary[Any, dict[Any, _Copy]] = weakref.WeakKeyDictionary()


def cached(weight: Tensor, quantised: Callable[[Tensor], _Copy]) -> _Copy:
    """Returns `quantised(weight)`.

    The result is kept only once the weight has stayed the same between two calls. A weight that is
    gathered or loaded anew for each call therefore leaves no copy behind.
    """
    storage = weight.untyped_storage()
    copies = _copies.pop(storage, None)
    if not _can_be_watched(weight):
        return quantised(weight)
    if copies is None or not _torch.is_copy_on_write(weight):
        if _marked(weight):
            _copies[storage] = {}
        return quantised(weight)
    stream = _torch.current_raw_stream(weight.get_device()) if weight.is_cuda else None
    key = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, stream)
    if key not in copies:
        copies[key] = quantised(weight)
    _copies[storage] = copies
    return copies[key]


def forget(weight: Tensor) -> None:
    if _copies:
        _copies.pop(weight.untyped_storage(), None)


def _can_be_watched(weight: Tensor) -> bool:
    """A CUDA graph and a NumPy array write through a pointer that they took earlier.

    NumPy makes a storage not resizable. A graph could also replay the read of a copy.
    """
    if weight.is_cuda and (
        _torch.has_made_cuda_graphs() or torch.cuda.is_current_stream_capturing()
    ):
        return False
    return weight.untyped_storage().resizable()


def _marked(weight: Tensor) -> bool:
    # `record_stream` ignores copy-on-write memory, and ZeRO and FSDP call it after a weight's use.
    if weight.is_cuda:
        weight.record_stream(torch.cuda.current_stream(weight.device))
    try:
        _torch.lazy_clone(weight.detach())
    except RuntimeError:  # Some allocators cannot share their memory.
        return False
    storage = weight.untyped_storage()
    vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
    return True


def _resize(marked: weakref.ref[Any], size: int) -> Any:
    """Clears the mark first. FSDP frees a weight so, which corrupts a marked one in torch 2.14."""
    storage: Any = marked()
    del storage.resize_
    _copies.pop(storage, None)
    storage.data_ptr()
    return storage.resize_(size)
