"""Salts, which keep a new optimizer from repeating the random bits of an earlier one.

Every optimizer counts its steps from 0. With the same random bits, an element that a round of
training did not move would not move in any later round either. So each parameter's seed is XORed
with a salt, which is a hash of tensors that replicas hold alike, and which needs no collective.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from torchops import _torch

# A checksum takes this many elements at a time, which bounds its temporaries to about 80 MB.
_CHUNK = 1 << 22
# The salt of DTensor shards samples this many elements from each of this many tensors.
_SAMPLE, _SAMPLED = 8192, 4
# A parameter remembers this many fingerprints, so that endless rounds take bounded memory.
_REMEMBERED = 64
# A parameter's past fingerprints are kept in this attribute, because a weak reference to it would
# make torch refuse to swap the tensor.
_RECORD = "_torchops_fingerprints"
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(params: Sequence[Tensor], *grads: Sequence[Tensor]) -> list[int]:
    """Hashes the bits of each parameter, and of its gradient if given. This waits for the device.

    All parameters are of one kind. Meta tensors get 0. So do DTensors, whose ranks must agree on
    the salt, since a distributed checkpoint keeps only one rank's; `of_shards` serves them.
    """
    if params[0].is_meta or _torch.has_own_dispatch(params[0]):
        return [0] * len(params)
    coefficients = _coefficients(min(_CHUNK, max(p.numel() for p in params)), params[0].device)
    sums = [
        [_checksum(chunk, coefficients) for x in pair for chunk in x.reshape(-1).split(_CHUNK)]
        for pair in zip(params, *grads, strict=True)
    ]
    values = iter(torch.stack([x for checksums in sums for x in checksums]).tolist())
    return [_hash(*(next(values) for _ in checksums)) for checksums in sums]


def salt(p: Tensor, fingerprint: int) -> int:
    """Returns the fingerprint, rehashed if earlier optimizers began with it on this same tensor."""
    repeats = getattr(p, _RECORD, {}).get(fingerprint, 0)
    return _hash(fingerprint, repeats) if repeats else fingerprint


def remember(p: Tensor, fingerprint: int) -> None:
    """Counts on `p` that an optimizer began with this fingerprint."""
    _note(p, fingerprint, getattr(p, _RECORD, {}).get(fingerprint, 0) + 1)


def after_loading(p: Tensor, saved_salt: int, steps: int, fingerprint: int) -> int:
    """Returns the salt with which `p` goes on from a loaded state.

    A resumed run keeps the saved salt. But if this tensor has already gone on from the same state
    with other weights, the state is being reused for a new round, which needs other bits.
    """
    key = _hash(saved_salt, steps)
    first = getattr(p, _RECORD, {}).get(key, fingerprint)
    _note(p, key, first)
    return saved_salt if first == fingerprint else _hash(saved_salt, fingerprint)


def _note(p: Tensor, key: int, value: int) -> None:
    others = [item for item in getattr(p, _RECORD, {}).items() if item[0] != key]
    setattr(p, _RECORD, dict([*others, (key, value)][-_REMEMBERED:]))


def of_shards(shards: Sequence[Tensor]) -> Tensor:
    """A 0-d salt for local shards that the same ranks replicate, on their device.

    It is found anew at each step, from a sample of the shards, so a checkpoint need not hold it.
    """
    sampled = shards[:: -(-len(shards) // _SAMPLED)]
    sample = torch.cat([_sample_view(x).reshape(-1) for x in sampled])
    # Fake tensors cannot be mixed with real ones, so fake checksum weights must not be cached.
    make = _coefficients if _torch.has_own_dispatch(sample) else _cached_coefficients
    return _checksum(sample, make(_SAMPLE * _SAMPLED, sample.device))


def _sample_view(x: Tensor) -> Tensor:
    """A view of at most `_SAMPLE` elements, which are the same ones in any layout."""
    shape, room = list[int](), _SAMPLE
    for size in reversed(x.shape):
        shape.insert(0, min(size, room))
        room //= max(shape[0], 1)
    return x.as_strided(shape, x.stride())


def _coefficients(count: int, device: torch.device) -> Tensor:
    """Returns a checksum's weights: odd pseudo-random int32s, so two changes do not cancel."""
    coefficients = torch.arange(1, count + 1, dtype=torch.int32, device=device)
    for factor in (0x2C1B3C6D, 0x297A2D39):
        coefficients *= factor
        coefficients ^= coefficients >> 15
    return coefficients.bitwise_or_(1)


_cached_coefficients = functools.cache(_coefficients)


def _checksum(x: Tensor, coefficients: Tensor) -> Tensor:
    """Returns a weighted sum of the bits of `x`. It wraps, so order and device do not matter."""
    bits = x.resolve_neg().view(_INTEGERS[x.element_size()]).to(torch.int64, copy=True)
    return bits.mul_(coefficients[: len(x)]).sum()


def _hash(*values: int) -> int:
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
