"""Turns the outputs of a run into tensors that nothing else can change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, from_numpy

from torchops._ort import values
from torchops._ort.gpu import CudaContext
from torchops._ort.ports import PREFIX, Port

# A result in ONNX Runtime's arena keeps all of the arena alive. Up to this size, copying it out
# takes less time than making the tensor.
_COPIED_BYTES = 16 * 1024


class Collector:
    """Collects the outputs of an IOBinding as tensors, copying the small ones on the CPU."""

    def __init__(
        self, inputs: Mapping[str, Port], outputs: Mapping[str, Port], gpu: CudaContext | None
    ) -> None:
        self._inputs = inputs
        self._gpu, self._on_cpu = gpu, gpu is None
        self._device = gpu.device if gpu else torch.device("cpu")
        # Copying all results in one call is much the quickest, but sizes are known only afterwards.
        # So it is done while every result so far has been small. `_all_small` is None until the
        # first run.
        plain = self._on_cpu and all(p.in_numpy and not p.optional for p in outputs.values())
        self._all_small = None if plain else False

    def collect(
        self, binding: Any, wanted: list[Port], out: Mapping[str, Tensor] | None
    ) -> dict[str, Tensor]:
        results = {}
        if self._all_small and not out:
            for port, array in zip(wanted, binding.copy_outputs_to_cpu(), strict=False):
                results[port.name] = from_numpy(array)
                if array.nbytes > _COPIED_BYTES:
                    self._all_small = False
            return results

        produced = binding.get_outputs()
        # Iterating over `produced` ends in a C++ exception, which costs more than a small model.
        for index, port in enumerate(wanted):
            name, value = port.name, produced[index]
            if port.optional and not value.has_value():
                continue
            if out and name in out:
                results[name] = self._written(port, value, out[name])
            elif self._on_cpu and port.in_numpy and name not in self._inputs:
                array = value.numpy()
                results[name] = from_numpy(array if array.nbytes > _COPIED_BYTES else array.copy())
            else:
                results[name] = self._viewed(port, value)
        if self._all_small is None:
            self._all_small = all(x.nbytes <= _COPIED_BYTES for x in results.values())
        return results

    def _viewed(self, port: Port, value: Any) -> Tensor:
        is_input = port.name in self._inputs  # Such an output aliases the input's memory.
        if self._gpu and not is_input:
            return self._gpu.adopt(value, port.dtype)
        x = values.view(value, port.dtype, self._device)
        if x.nbytes > _COPIED_BYTES and not is_input:
            return x
        return self._finished(x.clone())

    def _finished(self, copy: Tensor) -> Tensor:
        """Waits for `copy` to be made, since another thread's run may reuse its source next."""
        if self._gpu:
            self._gpu.wait_for_torch()
        return copy

    def _written(self, port: Port, value: Any, destination: Tensor) -> Tensor:
        """Returns `destination`. ONNX Runtime leaves it unwritten if the output is an input."""
        if port.name in self._inputs:
            x = values.view(value, port.dtype, self._device)
            if x.shape != destination.shape:
                raise ValueError(
                    f"{PREFIX}: out[{port.name!r}] has shape {list(destination.shape)}, "
                    f"but the model gives {list(x.shape)}"
                )
            self._finished(destination.detach().copy_(x))
        return destination
