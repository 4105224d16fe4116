"""Keeps the float8 forms of a frozen weight, and of an input that several layers share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchops import _torch
from torchops._float8 import write_marks

_Copy = Any  # This is a tuple of tensors.

# A weight's storage is here from when it was marked. It has a copy for each of its views.
_of_weights: weakref.WeakKeyDictionary[Any, dict[Any, _Copy]] = weakref.WeakKeyDictionary()
# This has the latest input's storage, with its view, its copy and the weights that have used it.
_of_input: weakref.WeakKeyDictionary[Any, tuple[Any, _Copy, set[int]]] = weakref.WeakKeyDictionary()


def of_frozen_weight(weight: Tensor, make: Callable[[Tensor], _Copy]) -> _Copy:
    """Returns `make(weight)`.

    The result is kept only once the weight has stayed the same between two calls. A weight that is
    gathered or loaded anew for each call therefore leaves no copy behind.
    """
    storage = weight.untyped_storage()
    copies = _of_weights.pop(storage, None)
    # A CUDA graph may update the weight, as that of an EMA does.
    if not write_marks.can_be_watched(weight) or (weight.is_cuda and _torch.has_made_cuda_graphs()):
        return make(weight)
    if copies is None or not write_marks.is_marked(weight):
        if write_marks.mark(weight):
            _of_weights[storage] = {}
        return make(weight)
    if (key := write_marks.view_key(weight)) not in copies:
        copies[key] = make(weight)
    _of_weights[storage] = copies
    return copies[key]


def forget(weight: Tensor) -> None:
    if _of_weights:
        _of_weights.pop(weight.untyped_storage(), None)


def of_input(x: Tensor, weight: Tensor, make: Callable[..., _Copy], *options: Any) -> _Copy:
    """Returns `make(x, *options)`, made once for different layers that take `x` in a row.

    A leaf may be a CUDA graph's buffer, and a dispatch mode must see the same calls each time.
    """
    is_private = x.grad_fn is not None and not _torch.has_dispatch_mode()
    if not (is_private and write_marks.can_be_watched(x) and _torch.can_copy_on_write(x)):
        return make(x.detach(), *options)
    storage, key = x.untyped_storage(), (*write_marks.view_key(x), *options)
    earlier, copy, users = _of_input.get(storage, (None, (), set()))
    if earlier == key and id(weight) not in users and write_marks.is_marked(x):
        users.add(id(weight))
        return copy
    _of_input.clear()
    copy = make(x.detach(), *options)
    if write_marks.mark(x):
        _of_input[storage] = (key, copy, {id(weight)})
    return copy
