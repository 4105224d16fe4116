"""Merges the accesses to neighbouring elements, as x[..., ::2] and x[..., 1::2] are, into one word.

Each alone would move one element at a time. The words lie side by side, so a kernel moves them in
packs, and takes them apart in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchops._program.graph import Value
from torchops._program.launch import Role
from torchops._program.plan.accesses import Access
from torchops._program.plan.index import Kind

_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def words(accesses: Sequence[Access]) -> dict[int, tuple[Access, int]]:
    """Maps the id of each access that is part of a word to that word's access, and its lane."""
    alike: dict[Any, list[Access]] = {}
    for x in accesses:
        is_gathered = x.var and x.var.kind == Kind.GATHER
        if x.role != Role.position and x.memory.dtype != torch.bool and not is_gathered:
            alike.setdefault((x.role, x.memory.number), []).append(x)
    found: dict[int, tuple[Access, int]] = {}
    for parts in (x for x in alike.values() if len(x) > 1):
        for first in parts:
            size, strides = first.memory.dtype.itemsize, (first.stride, *first.outer)
            free = (x for x in parts if id(x) not in found)
            same = {x.offset: x for x in free if x.pattern == first.pattern}
            for count in (n for n in (8, 4, 2) if n * size <= 8 and n <= len(same)):
                lanes = [same.get(first.offset + lane) for lane in range(count)]
                is_whole = all(lanes) and count in strides and all(n % count == 0 for n in strides)
                is_whole = is_whole and (not first.gather or first.gather[1] % (count * size) == 0)
                if is_whole and first.offset % count == 0 == first.memory.address % (count * size):
                    offset, stride, *outer = (n // count for n in (first.offset, *strides))
                    memory = first.memory._replace(dtype=_WORDS[count * size])
                    word = Access(first.role, memory, offset, tuple(outer), stride, first.var)
                    word = word._replace(gather=first.gather)
                    found |= {id(x): (word, lane) for lane, x in enumerate(lanes)}
                    break
    return found


def extracted(word: Value, dtype: torch.dtype, lane: int) -> Value:
    return (word >> 8 * dtype.itemsize * lane).to(_WORDS[dtype.itemsize]).bits(dtype)


def inserted(x: Value, word: torch.dtype, lane: int) -> Value:
    return x.bits(_WORDS[x.dtype.itemsize]).to(word) << 8 * x.dtype.itemsize * lane
