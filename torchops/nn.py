"""ChannelShuffle, and the functions that make an existing model use torchops."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Collection, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._float8 import limits as _limits
from torchops._fuse import classes as _classes
from torchops._fuse import float8_layers as _float8_layers
from torchops._fuse import report as _report
from torchops._fuse import selection as _selection
from torchops._ops.shuffles import shuffle_channel
from torchops._quantized import Block
from torchops._weights import encoding as _encoding
from torchops._weights import layers as _layers

__all__ = ["ChannelShuffle", "explain", "fuse", "fuse_shuffles", "quantize", "to_float8"]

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


def fuse(model: _Model, *, loss: bool = True, skip: str | Iterable[str] = ()) -> _Model:
    """Makes `model` use torchops wherever it can, in place, and returns it.

    Each module's forward is traced at its first call. Its norms, activations, rotations and
    residual sums become a few kernels, and LoRA adapters join their layers' products. Stacked
    experts, the loss and all that `fuse_shuffles` changes are fused too. Outputs and gradients stay
    the same to rounding, and so do hooks and state_dict keys. No other model changes. Logs what it
    changed, and warns if that is nothing.

    Args:
        loss: whether a call with `labels` computes its cross-entropy without the logits. The output
            still has them; they are computed when they are first read.
        skip: names or fnmatch patterns of the modules that run their stock code, with their
            children.
    """
    arguments.check("nn.fuse", "model", model, torch.nn.Module, "a torch.nn.Module")
    arguments.check("nn.fuse", "loss", loss, bool, "a bool")
    skipped = _selection.matching("nn.fuse", model, skip)
    shuffles = _fuse_shuffles(model, skipped)
    if _classes.fuse(model, loss=loss, skipped=skipped) or shuffles:
        logging.getLogger(__name__).info("fused %s\n%s", type(model).__name__, explain(model))
    else:
        warnings.warn(
            "torchops.nn.fuse found nothing to change: the model has no norm, no steps between its "
            "layers, no experts, loss or channel shuffle, or is fused already",
            stacklevel=2,
        )
    return model


def to_float8(model: _Model, *, skip: str | Iterable[str] = ()) -> _Model:
    """Runs the matrix products of the model's Linear layers in float8, and returns the model.

    The forward and both products of the backward find their scales from the present tensors.
    Parameters, gradients and state_dict keep their dtypes. The output head, routers, adapters and
    narrow layers stay as they are, and so does a call on a GPU with too few tokens to gain. The CPU
    emulates the roundings. With `fuse`, in either order, the kernels between the products write
    float8 themselves. Warns if no layer is converted.

    Args:
        skip: names or fnmatch patterns of the modules that stay as they are, with their children.
    """
    arguments.check("nn.to_float8", "model", model, torch.nn.Module, "a torch.nn.Module")
    reasons = _classes.to_float8(model, _selection.matching("nn.to_float8", model, skip))
    if _float8_layers.NO_TENSOR_CORES in reasons:
        _limits.warn_of_gpu(stacklevel=2)
    elif None not in reasons:
        warnings.warn(
            "torchops.nn.to_float8 found no Linear to convert; torchops.nn.explain(model) says why",
            stacklevel=2,
        )
    return model


def quantize(
    model: _Model, format: str, *, block: Block = None, skip: str | Iterable[str] = ()
) -> _Model:
    """Replaces the weights of the model's Linear layers and stacked experts by quantised ones.

    It works in place, frees each dense weight as it goes, and returns the model. The output head,
    adapters and weights that are quantised already stay as they are. The new weights are frozen,
    and the layers compute in their inputs' dtype. Warns if no weight has this format afterwards.

    Args:
        format, block: as for `torchops.quantize`. "tensor" is one block for each matrix.
        skip: names or fnmatch patterns of the modules that stay as they are, with their children.
    """
    arguments.check("nn.quantize", "model", model, torch.nn.Module, "a torch.nn.Module")
    sizes = _encoding.checked_block("nn.quantize", format, block)
    skipped = _selection.matching("nn.quantize", model, skip)
    if not _classes.quantize(model, format, sizes, skipped):
        weights = (getattr(x, name) for x in model.modules() for name in _layers.names_of(x))
        if all(x.packing[:2] != (format, sizes) for x in weights):
            warnings.warn(
                "torchops.nn.quantize found no dense weight to replace; torchops.nn.explain(model) "
                "says why",
                stacklevel=2,
            )
    return model


def explain(model: torch.nn.Module) -> str:
    """Returns a report of what was changed in `model`, and of what was left alone and why.

    What a forward's trace found is known once the model has been called. The text is for people,
    and its form may change.
    """
    arguments.check("nn.explain", "model", model, torch.nn.Module, "a torch.nn.Module")
    # Every module that fuse_shuffles changes gets a class from one of these modules.
    homes = (__name__, "torchops._shufflenet")
    return _report.explained(model, sum(type(x).__module__ in homes for x in model.modules()))


def _fuse_shuffles(model: torch.nn.Module, skipped: Collection[torch.nn.Module] = ()) -> int:
    """Fuses the model's shuffles, and returns the number of modules that changed."""
    modules = [module for module in model.modules() if module not in skipped]
    shuffles = [module for module in modules if type(module) is torch.nn.ChannelShuffle]
    for module in shuffles:
        module.__class__ = ChannelShuffle
    # A model cannot hold torchvision's blocks unless torchvision has been imported.
    if "torchvision.models.shufflenetv2" not in sys.modules:
        return len(shuffles)
    from torchops import _shufflenet

    return len(shuffles) + _shufflenet.fuse(modules)
