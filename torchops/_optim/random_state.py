"""What an optimizer's random bits depend on, besides its seed.

This is kept outside `optimizer.state`. A training loop may zero that in place to restart the
optimizer, even between replays of a CUDA graph, and the random bits must still not repeat.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchops import _torch

# Step counts have this dtype. A float32 would stop at 2^24, and the random bits would repeat.
STEP_DTYPE = torch.float64


@dataclass
class RandomState:
    """An optimizer's salts and count of steps. The dicts' keys are parameters' places (step.py)."""

    # salts.py explains the salts. A missing one is 0.
    salts: dict[int, int] = field(default_factory=dict)
    # This is the optimizer's count of steps, which is an int until `counter` is first called.
    steps: Tensor | int = 0
    # Each parameter that has taken no step since a state was loaded maps to the loaded `steps`.
    loaded: dict[int, int] = field(default_factory=dict)

    def count(self) -> int:
        """Returns the count of steps. Meta and fake tensors have none."""
        is_readable = isinstance(self.steps, int) or _torch.has_readable_data(self.steps)
        return int(self.steps) if is_readable else 0

    def counter(self, device: torch.device) -> Tensor:
        """Returns the count as a tensor. It moves to a GPU the first time that `device` is one."""
        if isinstance(self.steps, int):
            self.steps = torch.tensor(self.steps, dtype=STEP_DTYPE, device="cpu")
        if self.steps.is_cpu and device.type == "cuda":
            self.steps = self.steps.to(device)
        return self.steps
