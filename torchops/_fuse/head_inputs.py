"""Preserves the input and weight that lazy logits are computed from, while those logits live."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchops._loss.linear import product_dtype

# These HeadInputs still refer to a trainable weight itself, and have no copy of it.
_borrowing: weakref.WeakSet[HeadInputs] = weakref.WeakSet()
# These HeadInputs hold a copy of the weight that takes more memory than their logits would.
_larger_than_logits: weakref.WeakSet[HeadInputs] = weakref.WeakSet()


class HeadInputs:
    """The operands of one call of a model's head.

    Copying the weight would cost every step, so that waits until the weight is about to change
    while someone still holds the logits. Copy-on-write would move the parameter instead, to an
    address that a CUDA graph of the optimizer's step does not know.

    Attributes:
        tensors: weak references to the LazyLogits that derive from this call.
        has_loss: whether a loss was computed without the logits.
    """

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype, self.device = product_dtype(input), input.device
        self.tensors: list[weakref.ref[Any]] = []
        self.has_loss = False
        self._input, self._weight = input.detach(), weight.detach()
        self._bias = None if bias is None else bias.detach().clone()
        self._versions = self._versions_now()
        self._column: Tensor | None = None
        self._is_trained, self._is_needed = weight.requires_grad, True

    def _versions_now(self) -> list[int]:
        return [0 if x.is_inference() else x._version for x in (self._input, self._weight)]

    def _alive(self) -> list[Any]:
        return [x for x in (each() for each in self.tensors) if x is not None]

    def forget_expressions(self) -> None:
        """Makes any later loss read the logits' data, rather than take the fused path."""
        for x in self._alive():
            x.expression = None

    def compute_all(self) -> None:
        for x in self._alive():
            x.computed()

    def is_unchanged(self) -> bool:
        """Whether the operands are still held, and their version counters show no write."""
        return self._is_needed and self._versions == self._versions_now()

    def outlive_forward(self, owns_weight: bool) -> None:
        """Protects the operands against later writes. It runs when the model's forward returns.

        FSDP frees a weight that the module does not own, so such a weight is copied at once.
        """
        self.forget_expressions()
        if not self._alive() or not self.is_unchanged():
            return
        self._input, self._column = self._input.clone(), self._weight[:, :1].clone()
        self._versions = self._versions_now()
        if not owns_weight:
            _borrowing.add(self)
            keep_weights()
        elif self._is_trained:
            _watch_optimizers()
            _borrowing.add(self)

    def _keep(self, copy: Tensor) -> None:
        """Switches to a copy of the weight, unless the operands have already been overwritten."""
        if self.is_unchanged():
            self._weight = copy
            if self._input.numel() * self.dtype.itemsize < copy.shape[1] ** 2 * copy.element_size():
                _larger_than_logits.add(self)
            self._versions = self._versions_now()

    def logits(self) -> Tensor:
        """Computes the logits, and releases the input and the weight."""
        # A write through `.data` leaves the version alone, but shows in a column of the weight.
        now = self._weight[:, :1]
        if not self.is_unchanged() or not (
            self._column is None or torch.allclose(self._column, now, 0, 0, equal_nan=True)
        ):
            raise RuntimeError(
                "torchops.nn.fuse: these logits are computed when they are first read, but the "
                "head's weight or input has been overwritten since the forward, other than by "
                "training; read them before that, or fuse the model with loss=False"
            )
        operands = (self._input, self._weight, self._bias)
        result = F.linear(*(x if x is None else x.to(self.dtype) for x in operands))  # type: ignore[arg-type]
        self._is_needed = False
        _borrowing.discard(self)
        self._input = self._weight = result.new_empty(0)
        return result


def keep_weights(*_: Any) -> None:
    """Copies each weight that live logits still need. It runs in a backward and before a step."""
    # Most training loops keep one earlier output. A loop that collects outputs must not collect
    # copies of the weight too, so their logits are computed where those are smaller.
    for source in list(_larger_than_logits) if _borrowing and len(_larger_than_logits) > 1 else ():
        _larger_than_logits.discard(source)
        if source.is_unchanged():
            source.compute_all()
    copies: dict[tuple[Any, ...], Tensor] = {}
    for source in list(_borrowing):
        weight = source._weight
        key = (weight.device, weight.untyped_storage(), weight.storage_offset(), weight.shape)
        if key not in copies:
            copies[key] = weight.clone()
        source._keep(copies[key])
        _borrowing.discard(source)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(keep_weights)
