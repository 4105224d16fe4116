"""Puts torchvision's ShuffleNetV2 on cat_shuffle. Pickles name these classes: do not move them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchvision.models.shufflenetv2 import InvertedResidual

from torchops import _torch
from torchops._ops.shuffles import cat_shuffle


class FusedBlock(InvertedResidual):  # type: ignore[misc]
    """A ShuffleNetV2 block whose concatenation and channel shuffle are one kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if _is_fx_tracing(x):
            return super().forward(x)  # type: ignore[no-any-return]
        return cat_shuffle(self.branches(x))

    def branches(self, x: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
        """Returns the two tensors to concatenate. With stride 1, `x` may be given as two halves."""
        if self.stride == 1:
            kept, changed = x.chunk(2, dim=1) if isinstance(x, Tensor) else x
            return [kept, self.branch2(changed)]
        return [self.branch1(x), self.branch2(x)]


class FusedStage(torch.nn.Sequential):
    """A stage that gives each block two dense halves, which saves its convolution a copy."""

    def forward(self, input: Tensor) -> Any:
        if _is_fx_tracing(input):
            return super().forward(input)
        x: Any = input
        blocks: list[Any] = list(self)
        # A block without hooks need not be called as a module, so it can take or give halves.
        is_inlined = [_torch.is_unhooked(block, FusedBlock) for block in blocks] + [False]
        for index, block in enumerate(blocks):
            if not is_inlined[index]:
                x = block(x)
            elif is_inlined[index + 1] and blocks[index + 1].stride == 1:
                x = cat_shuffle(block.branches(x), chunks=2)
            else:
                x = cat_shuffle(block.branches(x))
        return x


def fuse(modules: list[torch.nn.Module]) -> int:
    """Changes the classes of the blocks and stages, and returns the number of blocks."""
    blocks = [module for module in modules if type(module) is InvertedResidual]
    for block in blocks:
        block.__class__ = FusedBlock
    for module in modules:
        if type(module) is torch.nn.Sequential and any(type(m) is FusedBlock for m in module):
            module.__class__ = FusedStage
    return len(blocks)


def _is_fx_tracing(x: object) -> bool:
    """Whether torch.fx is tracing. Its tools, such as quantisation, know only torch's operators."""
    return isinstance(x, torch.fx.Proxy)
