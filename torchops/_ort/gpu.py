"""Orders a session's work on a GPU with torch's, and hands its results over without a copy."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from torchops._extension import native
from torchops._ort import values
from torchops._ort.ports import PREFIX

# A result that torch has freed is *retired*. Retired results go back to ONNX Runtime once there are
# this many, or once they hold this many bytes.
_MAX_RETIRED, _MAX_RETIRED_BYTES = 256, 16 << 20


class CudaContext:
    """A session's CUDA stream, and the retired results whose memory it cannot reuse yet."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        # The provider's stream is fixed when it starts, and cannot be the default stream.
        self.stream = torch.cuda.Stream(device)
        self._retired: list[tuple[int, Any]] = []  # Any thread may append to this list.
        self._counted = self._bytes = 0  # `_bytes` is the size of the first `_counted` entries.
        self._lock = threading.Lock()

    def wait_for_torch(self) -> None:
        """Blocks until torch's current stream is idle.

        An event would not do: binding copies the inputs of CPU nodes at once, on no stream.
        """
        if not native.finish_stream(self.index):
            raise RuntimeError(f"{PREFIX}: a call cannot be captured in a CUDA graph")

    def adopt(self, value: Any, dtype: torch.dtype) -> Tensor:
        """Returns a tensor on an OrtValue's memory. Freeing the tensor retires the value."""
        shape = value.shape()
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        owner = (value.tensor_size_in_bytes(), values.owner_of(value))
        return native.adopt(value.data_ptr(), shape, dtype, self.device, owner, self._retired)  # type: ignore[no-any-return]

    def release(self) -> None:
        """Frees the retired results once there are enough.

        A kernel on any stream may still use one, so this synchronises the whole device.
        """
        with self._lock:
            count = len(self._retired)
            self._bytes += sum([size for size, _ in self._retired[self._counted : count]])
            self._counted = count
            if count >= _MAX_RETIRED or self._bytes >= _MAX_RETIRED_BYTES:
                torch.cuda.synchronize(self.device)
                del self._retired[:count]
                self._counted = self._bytes = 0
