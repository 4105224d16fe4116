"""Keeps the float8 copy of a frozen weight, and of an input that several layers share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops import _torch
from torchops._extension import native
from torchops._float8 import write_marks
from torchops._float8.encoding import FORMAT

_Copy = Any  # This is a tuple of tensors.

# A weight's storage is here from when it was marked. It has a copy for each of its views.
_of_weights: weakref.WeakKeyDictionary[Any, dict[Any, _Copy]] = weakref.WeakKeyDictionary()
# This has the latest input's storage, with its view, its copy and the weights that have used it.
_of_input: weakref.WeakKeyDictionary[Any, tuple[Any, _Copy, set[int]]] = weakref.WeakKeyDictionary()


def of_frozen_weight(weight: Tensor, *, checks: bool) -> _Copy:
    """Returns the weight's float8 data, and the scales of its rows.

    A GPU keeps them once the weight has stayed the same between two calls, so a weight that is
    gathered or loaded anew for each call leaves no copy behind. With `checks`, a kernel then
    compares the weight with the copy's checksums. A backward needs no check: it wants the weight
    that its forward saw.
    """
    storage = weight.untyped_storage()
    copies = _of_weights.pop(storage, None)
    if not (_can_be_checked(weight) and write_marks.can_be_watched(weight)):
        return native.Float8Products.by_rows(weight)
    if copies is None or not write_marks.is_marked(weight):
        if write_marks.mark(weight):
            _of_weights[storage] = {}
        return native.Float8Products.by_rows(weight)
    if (key := write_marks.view_key(weight)) not in copies:
        data = torch.empty_like(weight, dtype=FORMAT.data)
        scale = weight.new_empty(len(weight), 1, dtype=torch.float32)
        copies[key], checks = (data, scale, torch.zeros_like(scale, dtype=torch.int64)), True
    if checks:
        native.refresh_copy(weight, *copies[key])
    _of_weights[storage] = copies
    return copies[key][:2]


def _can_be_checked(weight: Tensor) -> bool:
    """The kernel reads a row in words of 16 bytes, which a dispatch mode would not see."""
    is_aligned = bool(weight.storage_offset() % 8 == weight.shape[1] % 8 == 0)
    return (
        weight.is_cuda and is_aligned and weight.is_contiguous() and not _torch.has_dispatch_mode()
    )


def forget(weight: Tensor) -> None:
    if _of_weights:
        _of_weights.pop(weight.untyped_storage(), None)


def of_input(x: Tensor, weight: Tensor, make: Callable[[Tensor], _Copy]) -> _Copy:
    """Returns `make(x)`, made once for different layers that take `x` in a row.

    A leaf may be a CUDA graph's buffer, and a dispatch mode must see the same calls each time.
    """
    is_private = x.grad_fn is not None and not _torch.has_dispatch_mode()
    if not (is_private and write_marks.can_be_watched(x) and _torch.can_copy_on_write(x)):
        return make(x.detach())
    storage, key = x.untyped_storage(), write_marks.view_key(x)
    earlier, copy, users = _of_input.get(storage, (None, (), set()))
    if earlier == key and id(weight) not in users and write_marks.is_marked(x):
        users.add(id(weight))
        return copy
    _of_input.clear()
    copy = make(x.detach())
    if write_marks.mark(x):
        _of_input[storage] = (key, copy, {id(weight)})
    return copy
