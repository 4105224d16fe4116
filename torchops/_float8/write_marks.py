"""Tells whether anything has written to a tensor through torch since it was marked.

A tensor's version misses writes through `.data`, which is how peft merges an adapter. So its
storage is marked copy-on-write instead. torch clears that mark whenever it hands out a pointer for
writing, and with no other owner that copies and moves nothing.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from torchops import _torch

is_marked = _torch.is_copy_on_write


def can_be_watched(x: Tensor) -> bool:
    """A NumPy array writes through a pointer that it took earlier, and so does a CUDA graph.

    NumPy makes a storage not resizable. A graph must also hold the kernel that makes the copy.
    """
    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_capturing and x.untyped_storage().resizable()


def mark(x: Tensor) -> bool:
    """Marks the storage, and returns whether that was possible."""
    # `record_stream` ignores copy-on-write memory, and ZeRO and FSDP call it after a weight's use.
    if x.is_cuda:
        x.record_stream(torch.cuda.current_stream(x.device))
    try:
        _torch.lazy_clone(x.detach())
    except RuntimeError:  # Some allocators cannot share their memory.
        return False
    storage = x.untyped_storage()
    vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
    return True


def view_key(x: Tensor) -> tuple[Any, ...]:
    """Tells the views of one storage apart, and the streams on which a copy is ready."""
    stream = _torch.current_raw_stream(x.get_device()) if x.is_cuda else None
    return x.storage_offset(), x.shape, x.stride(), x.dtype, stream


def _resize(marked: weakref.ref[Any], size: int) -> Any:
    """Clears the mark first. FSDP frees a weight so, which corrupts a marked one in torch 2.14."""
    storage: Any = marked()
    del storage.resize_
    storage.data_ptr()
    return storage.resize_(size)
