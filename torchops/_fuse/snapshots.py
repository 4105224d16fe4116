"""Keeps a later in-place write from reaching what a fused layer saved for its backward.

transform saves its inputs. Eager code often saves only an intermediate, such as a float32 copy, so
a model may write `x += linear(norm(x))`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchops import _torch


def snapshot(x: Any) -> Any:
    """A clone of a tensor, copy-on-write where that is safe. Any other value is returned as is."""
    if not isinstance(x, Tensor):
        return x
    if _may_move(x) and _torch.can_copy_on_write(x):
        try:
            return _torch.lazy_clone(x)
        except RuntimeError:  # Some allocators cannot share their memory.
            pass
    return x.clone()


def _may_move(x: Tensor) -> bool:
    """Whether x is an operator's fresh result, whose address nothing else can hold.

    Under copy-on-write the tensor that is written gets a new address, which a CUDA graph or a NumPy
    array would not follow. A leaf, a tensor that was filled in place, and the result of an
    autograd.Function can each be a graph's static buffer, unless the Function says otherwise. NumPy
    makes a storage not resizable.
    """
    if type(x) is not Tensor or _torch.are_transforms_active():
        return False
    node = _torch.base_of(x).grad_fn
    is_unknown = node is None or isinstance(node, BackwardCFunction) or _torch.was_written(x)
    if is_unknown and not getattr(node, "has_fresh_results", False):
        return False
    return _torch.has_storage(x) and x.untyped_storage().resizable()
