"""Matches the arguments of a call with the model's inputs, and prepares them for binding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchops._ort import memory, non_tensors, ports
from torchops._ort.destinations import Ready
from torchops._ort.feeds import prepare
from torchops._ort.ports import PREFIX, Port


class Inputs:
    def __init__(
        self, inputs: dict[str, Port], device: torch.device, strict: bool, alignment: int
    ) -> None:
        self._inputs, self._device, self._strict, self._alignment = (
            inputs,
            device,
            strict,
            alignment,
        )
        self._required = {name for name, port in inputs.items() if not port.optional}

    def named(self, inputs: Sequence[Any], feeds: dict[str, Any]) -> dict[str, Any]:
        if len(inputs) > len(self._inputs):
            raise ValueError(
                f"{PREFIX}: got {len(inputs)} inputs, but the model's are "
                f"{ports.listing(self._inputs.values())}"
            )
        named = dict(zip(self._inputs, inputs, strict=False))
        if twice := named.keys() & feeds.keys():
            raise TypeError(f"{PREFIX}: input {min(twice)!r} is given by position and by name")
        return named | feeds

    def ready(self, feeds: Mapping[str, Any]) -> tuple[Ready, dict[str, Any]]:
        """Returns the tensor inputs, ready to bind, and the other inputs by name."""
        inputs, alignment, ready, rest = self._inputs, self._alignment, [], {}
        index = self._device.index  # None for the CPU
        if not feeds.keys() >= self._required:
            self._refuse_names(feeds)
        for name, x in feeds.items():
            port = inputs.get(name)
            if port is None:
                self._refuse_names(feeds)
            # The fast path takes a tensor that can be bound as it is.
            try:
                if (
                    type(x) is Tensor
                    and x.dtype is port.dtype
                    and (x.is_cpu if index is None else x.is_cuda and x.get_device() == index)
                    and x.is_contiguous()
                    and not x.is_neg()
                    and port.fits(shape := x.shape)
                    and (address := x.data_ptr())
                    and not address % alignment
                    # Its storage may have been freed or shrunk.
                    and x.storage_offset() * x.itemsize + x.nbytes <= x.untyped_storage().nbytes()
                ):
                    ready.append((port, x, shape, address))
                    continue
            except RuntimeError:
                pass  # The tensor has no strides or storage, which `prepare` reports.
            if x is None:
                if not port.optional:
                    self._refuse_names(feeds)
            elif port.is_tensor:
                x = prepare(port, x, self._device, self._strict, alignment)
                ready.append((port, x, x.shape, x.data_ptr() or memory.EMPTY_ADDRESS))
            else:
                rest[name] = non_tensors.fed(port, x, self._strict)
        return ready, rest

    def _refuse_names(self, feeds: Mapping[str, Any]) -> NoReturn:
        if unknown := [name for name in feeds if name not in self._inputs]:
            raise ValueError(
                f"{PREFIX}: unknown input {', '.join(map(repr, unknown))}; "
                f"the model's inputs are {ports.listing(self._inputs.values())}"
            )
        missing = (p for p in self._inputs.values() if not p.optional and feeds.get(p.name) is None)
        raise ValueError(f"{PREFIX}: missing input {ports.listing(missing)}")
