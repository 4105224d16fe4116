"""ChannelShuffle, and the functions that make an existing model use torchops."""

from __future__ import annotations

import logging
import sys
import warnings
from collections import Counter
from typing import TypeVar

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._fuse import classes as _classes
from torchops._fuse import report as _report
from torchops._ops.shuffles import shuffle_channel

__all__ = ["ChannelShuffle", "explain", "fuse", "fuse_shuffles"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class ChannelShuffle(torch.nn.ChannelShuffle):
    """A torch.nn.ChannelShuffle that runs `torchops.shuffle_channel`."""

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
    if not _fuse_shuffles(model):
        warnings.warn(
            "torchops.nn.fuse_shuffles found nothing to change: the model has no "
            "torch.nn.ChannelShuffle and no torchvision ShuffleNetV2 block, or is fused already",
            stacklevel=2,
        )
    return model


def fuse(model: _Model, *, loss: bool = True) -> _Model:
    """Makes `model` use torchops wherever it can, in place, and returns it.

    It does all that `fuse_shuffles` does. In a language model, such as those of transformers,
    each RMS norm, rotary embedding and gated activation becomes one call. Outputs and gradients
    stay the same to rounding, and so do hooks and state_dict keys. No other model changes. Logs
    what it changed, and warns if that is nothing.

    Args:
        loss: whether a call with `labels` computes its cross-entropy without the logits. The output
            still has them; they are computed when they are first read.
    """
    arguments.check("nn.fuse", "model", model, torch.nn.Module, "a torch.nn.Module")
    arguments.check("nn.fuse", "loss", loss, bool, "a bool")
    shuffles = Counter({"channel shuffle": _fuse_shuffles(model)})
    if changed := shuffles + _classes.fuse(model, loss=loss):
        listed = ", ".join(f"{count} x {what}" for what, count in changed.items())
        logging.getLogger(__name__).info("fused in %s: %s", type(model).__name__, listed)
    else:
        warnings.warn(
            "torchops.nn.fuse found nothing to change: the model has no RMS norm, rotary "
            "embedding, gated activation, loss or channel shuffle that it knows, or is fused "
            "already",
            stacklevel=2,
        )
    return model


def explain(model: torch.nn.Module) -> str:
    """Returns a report of what `fuse` changed in `model`, and of what it left alone and why.

    The text is for people, and its form may change.
    """
    arguments.check("nn.explain", "model", model, torch.nn.Module, "a torch.nn.Module")
    # Every module that fuse_shuffles changes gets a class from one of these modules.
    homes = (__name__, "torchops._shufflenet")
    return _report.explained(model, sum(type(x).__module__ in homes for x in model.modules()))


def _fuse_shuffles(model: torch.nn.Module) -> int:
    """Fuses the model's shuffles, and returns the number of modules that changed."""
    shuffles = [module for module in model.modules() if type(module) is torch.nn.ChannelShuffle]
    for module in shuffles:
        module.__class__ = ChannelShuffle
    # A model cannot hold torchvision's blocks unless torchvision has been imported.
    if "torchvision.models.shufflenetv2" not in sys.modules:
        return len(shuffles)
    from torchops import _shufflenet

    return len(shuffles) + _shufflenet.fuse(model)
