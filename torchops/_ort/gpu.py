"""Orders a session's work on a GPU with torch's, and hands its results over without a copy."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from torchops._extension import native
from torchops._ort import values
from torchops._ort.ports import PREFIX

# Results that torch has dropped go back to ONNX Runtime once there are this many, or these bytes.
_MAX_RETIRED, _MAX_RETIRED_BYTES = 256, 16 << 20


class CudaContext:
    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        # The provider's stream is fixed when it starts, and cannot be the default stream.
        self.stream = torch.cuda.Stream(device)
        self._retired: list[tuple[int, Any]] = []  # appended to from any thread
        self._counted = self._bytes = 0  # of those, the ones that have been added up
        self._lock = threading.Lock()

    def wait_for_torch(self) -> None:
        """An event would not do: binding copies the inputs of CPU nodes at once, on no stream."""
        if not native.finish_stream(self.index):
            raise RuntimeError(f"{PREFIX}: a call cannot be captured in a CUDA graph")

    def adopt(self, value: Any, dtype: torch.dtype) -> Tensor:
        shape = value.shape()
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        owner = (value.tensor_size_in_bytes(), values.owner_of(value))
        return native.adopt(value.data_ptr(), shape, dtype, self.device, owner, self._retired)  # type: ignore[no-any-return]

    def release(self) -> None:
        """A kernel on any stream may still use a dropped result, so this waits for them all."""
        with self._lock:
            count = len(self._retired)
            self._bytes += sum([size for size, _ in self._retired[self._counted : count]])
            self._counted = count
            if count >= _MAX_RETIRED or self._bytes >= _MAX_RETIRED_BYTES:
                torch.cuda.synchronize(self.device)
                del self._retired[:count]
                self._counted = self._bytes = 0
