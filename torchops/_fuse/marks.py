"""Tells what nn.fuse has done to a module, and which modules it leaves as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch.nn import Module, ModuleDict, ModuleList, Sequential

# A fused class has this attribute, which holds its base, its kind and that kind's details.
FUSION = "_torchops_fusion"
# A module that `skip` covers has this attribute, so that a fused parent does not inline it.
SKIPPED = "_torchops_skipped"
# A Linear that to_float8 has left as it is has this attribute, which holds the reason.
NOT_FLOAT8 = "_torchops_not_float8"
# Likewise for a module whose weights nn.quantize has left dense.
NOT_QUANTIZED = "_torchops_not_quantized"
STEPS, EXPERTS, FLOAT8, QUANTIZED = "steps", "experts", "float8", "quantized"


def is_fused_class(kind: type) -> bool:
    return FUSION in vars(kind)


def kind_of(module: Module) -> str | None:
    return getattr(type(module), FUSION, (None, None))[1]


def is_stack(module: Module) -> bool:
    """Whether the module holds a list of like blocks, at any depth.

    Each block is traced alone, so that all share one trace, and a trace's cost does not grow with
    the model's depth.
    """
    return any(True for _ in blocks(module))


def blocks(module: Module) -> Iterator[Module]:
    """Yields the blocks that are in a list with others of their class."""
    for x in module.modules():
        if isinstance(x, ModuleList | ModuleDict | Sequential):
            found = [y for y in x.children() if _is_block(y)]
            counts = Counter(type(y).__name__ for y in found)
            yield from (y for y in found if counts[type(y).__name__] > 1)


def _is_block(module: Module) -> bool:
    """A Linear that an adapter wraps has children too, but it is no block."""
    return any(True for _ in module.children()) and not hasattr(module, "in_features")
