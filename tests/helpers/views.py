"""Tensors with chosen strides and offsets, surrounded by guard bytes, on any device."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from helpers import oracle

GUARD = 0x5A
MARGIN = 256  # A margin of this many bytes keeps the allocation's alignment.


@dataclass(frozen=True)
class Layout:
    shape: tuple
    strides: tuple
    offset: int = 0

    def empty(self, dtype, device):
        """Returns a tensor with GUARD in every byte, in its gaps, and in a margin on both sides."""
        span = 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True))
        size = 2 * MARGIN + (self.offset + span) * dtype.itemsize
        memory = torch.full((size,), GUARD, dtype=torch.uint8, device=device).view(dtype)
        return memory.as_strided(self.shape, self.strides, MARGIN // dtype.itemsize + self.offset)

    def holding(self, values, device):
        """Returns `values` in this layout. An expanded dimension repeats its first value."""
        x = self.empty(values.dtype, device)
        first = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        word = oracle.WORDS[values.element_size()]
        x.view(word)[first].copy_(values.view(word)[first].contiguous())
        return x

    def drawn(self, dtype, device, seed=0):
        return self.holding(oracle.draw(dtype, self.shape, seed), device)


def layout(shape, order=None, *, offset=0, steps=None, pads=None, expanded=()):
    """Returns a Layout whose dimensions lie in memory in `order`, outermost first.

    `steps[d]` multiplies the stride of dimension d, and `pads[d]` adds unused elements after it.
    """
    strides, stride = [0] * len(shape), 1
    for d in reversed(range(len(shape)) if order is None else order):
        if d not in expanded:
            strides[d] = stride * (steps or {}).get(d, 1)
            stride = strides[d] * max(shape[d], 1) + (pads or {}).get(d, 0)
    return Layout(tuple(shape), tuple(strides), offset)


def channels_last(shape, **options):
    return layout(shape, (0, *range(2, len(shape)), 1), **options)


def strided(values, device):
    """Returns `values` with a gap after each element."""
    return layout(values.shape, steps={values.dim() - 1: 2}).holding(values, device)


def memory_of(x):
    """Returns a copy on the CPU of every byte of x's storage."""
    return (
        torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).cpu().clone()
    )


def assert_guards_intact(x):
    memory = memory_of(x)
    word = oracle.WORDS[x.element_size()]
    guard = int.from_bytes(bytes([GUARD]) * x.element_size(), "little")
    memory.view(word).as_strided(x.shape, x.stride(), x.storage_offset()).fill_(guard)
    assert (memory == GUARD).all(), f"wrote outside shape {x.shape} with strides {x.stride()}"


def assert_untouched(x):
    assert (memory_of(x) == GUARD).all()


def significant_strides(x):
    """Returns the strides that address anything: those of the dimensions longer than 1."""
    return [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]


SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 32, 33, 49, 64, 130, 256, 300, 1031]


@st.composite
def shapes(draw, min_rank=0, max_rank=5, limit=60_000):
    shape = []
    for _ in range(draw(st.integers(min_rank, max_rank))):
        fitting = [n for n in SIZES if n * math.prod(shape) <= limit]
        shape.append(draw(st.sampled_from(fitting[::-1])))
    return tuple(draw(st.permutations(shape)))


@st.composite
def layouts(draw, shape, may_expand=True):
    dims = range(len(shape))
    options = {"offset": draw(st.sampled_from([0, 0, 1, 2, 3, 4, 5, 8, 15]))}
    if shape and draw(st.booleans()):
        some = st.sampled_from(dims)
        options["steps"] = draw(st.dictionaries(some, st.sampled_from([2, 3]), max_size=1))
        options["pads"] = draw(st.dictionaries(some, st.sampled_from([1, 3, 16]), max_size=2))
        if may_expand:
            options["expanded"] = draw(st.sets(some, max_size=1))
    return layout(shape, draw(st.permutations(dims)), **options)
