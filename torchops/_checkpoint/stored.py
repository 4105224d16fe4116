"""Hands a reader the tensors of one quantised weight, and checks each as it is taken."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._checkpoint.files import refused
from torchops._dtypes import E8M0, FLOATS
from torchops._program.scale_shapes import scale_shape, with_rank

E4M3, BYTES = (torch.float8_e4m3fn,), (torch.uint8,)
WORDS, INDICES = (torch.int32,), (torch.int32, torch.int64)


def unknown(setting: str, value: Any, allowed: str) -> ValueError:
    return refused(f"the checkpoint's {setting} is {value!r}, and only {allowed} can be read")


def setting(
    settings: dict[str, Any], name: str, allowed: Sequence[Any], default: Any = None
) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise unknown(name, settings.get(name), " or ".join(map(repr, allowed)))
    return value


def block_of(name: str, value: Any) -> tuple[int, int]:
    """Checks a group size, or a block's two sides. -1 is the whole dimension."""
    sides = tuple(value) if isinstance(value, list) else (1, value)
    if len(sides) != 2 or not all(type(x) is int and (x > 0 or x == -1) for x in sides):
        raise unknown(name, value, "positive sizes or -1")
    return sides


class Stored:
    """The tensors whose names begin with `stem`. `left` has the suffixes of those not yet taken."""

    def __init__(self, stem: str, suffixes: Collection[str], read: Callable[[str], Tensor]) -> None:
        self.stem, self.left, self._read = stem, set(suffixes), read

    def require(self, suffix: str) -> None:
        if suffix not in self.left:
            raise refused(f"{self.stem}{suffix} is missing")

    def take(self, suffix: str, dtypes: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """Checks the shape, if one is given. None stands for any size."""
        self.require(suffix)
        self.left.remove(suffix)
        x = self._read(self.stem + suffix)
        if x.dtype not in dtypes:
            raise refused(f"{self.stem}{suffix} is {x.dtype}, and not {dtypes[0]}")
        if shape:
            self._check(suffix, x, shape)
        return x

    def per_block(
        self, suffix: str, dtypes: Sequence[torch.dtype], shape: Sequence[int], block: Any
    ) -> Tensor:
        """Takes an entry for each block of a weight. Last dimensions of size 1 may be left out."""
        x, wanted = self.take(suffix, dtypes), scale_shape(shape, block)
        padded = with_rank(x, len(wanted))
        self._check(suffix, padded if padded.shape == wanted else x, wanted)
        return padded.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else padded

    def scales(self, suffix: str, shape: Sequence[int], block: Any) -> Tensor:
        return self.per_block(suffix, (*FLOATS, E8M0), shape, block)

    def column_order(self, suffix: str, width: int, block: tuple[int, int]) -> Tensor | None:
        """Returns the order of columns in which each group is a run, unless that is their own."""
        if suffix not in self.left:
            return None
        groups = self.take(suffix, INDICES, width).long()
        runs = torch.arange(width, device=groups.device) // (width if block[1] < 0 else block[1])
        if torch.equal(groups, runs):
            return None
        found, order = groups.sort(stable=True)
        if not torch.equal(found, runs):
            raise refused(f"{self.stem}{suffix} does not give each group {block[1]} columns")
        return order[None]

    def _check(self, suffix: str, x: Tensor, shape: Sequence[int | None]) -> None:
        pairs = zip(x.shape, shape, strict=False)
        if x.dim() != len(shape) or any(wanted not in (None, size) for size, wanted in pairs):
            wanted = str(tuple(shape)).replace("None", "any")
            raise refused(f"{self.stem}{suffix} has shape {tuple(x.shape)}, and not {wanted}")
