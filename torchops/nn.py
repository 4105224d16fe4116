"""Modules, and a way to put them into an existing model."""

from __future__ import annotations

import sys
import warnings
from typing import TypeVar

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ops.shuffles import shuffle_channel

__all__ = ["ChannelShuffle", "fuse_shuffles"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class ChannelShuffle(torch.nn.ChannelShuffle):
    """torch.nn.ChannelShuffle, running `torchops.shuffle_channel`."""

    def __init__(self, groups: int) -> None:
        groups = arguments.integer("nn.ChannelShuffle", "groups", groups)
        if groups <= 0:
            raise ValueError(f"torchops.nn.ChannelShuffle: groups must be positive, got {groups}")
        super().__init__(groups)

    def forward(self, input: Tensor) -> Tensor:
        return shuffle_channel(input, self.groups)


def fuse_shuffles(model: _Model) -> _Model:
    """Makes `model` use torchops' shuffles, in place, and returns it.

    Every torch.nn.ChannelShuffle is replaced, and the blocks of torchvision's ShuffleNetV2 use
    `cat_shuffle`. Outputs, gradients, hooks and state_dict keys stay the same. Subclasses of those
    modules are left alone. Warns if there is nothing to change.
    """
    arguments.check("nn.fuse_shuffles", "model", model, torch.nn.Module, "a torch.nn.Module")
    changed = False
    for module in model.modules():
        if type(module) is torch.nn.ChannelShuffle:
            module.__class__, changed = ChannelShuffle, True
    # A model cannot hold torchvision's blocks unless torchvision has been imported.
    if "torchvision.models.shufflenetv2" in sys.modules:
        from torchops import _shufflenet

        changed |= _shufflenet.fuse(model)
    if not changed:
        warnings.warn(
            "torchops.nn.fuse_shuffles found nothing to change: the model has no "
            "torch.nn.ChannelShuffle and no torchvision ShuffleNetV2 block, or is fused already",
            stacklevel=2,
        )
    return model
