"""What a suite hands to the harness: cases, the work that each times, and its targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

OURS = "torchops"
EAGER = "eager"
COMPILE = "torch.compile"
PLAIN = "plain"
COPY = "copy"
FUNCTION = "as a function"
ORDINARY = "on normal data"
# Measures of our own time, rather than other ways to do the job.
NOT_PEERS = (OURS, PLAIN, COPY, FUNCTION, ORDINARY)
PEAK = "peak_bytes"

Call = Callable[[], Any]
# "device": the GPU's time alone; on the CPU, the same as "wall".
# "wall": the time of a call among many, the host's share included.
# "own": the contender is called once, and returns its samples as a list of seconds.
Clock = Literal["device", "wall", "own"]


class Unavailable(Exception):
    """A case or a contender cannot run on this machine. An ImportError means the same."""


@dataclass(frozen=True)
class Config:
    """The settings of one run.

    Attributes:
        quick: shrinks everything, and makes the figures meaningless.
        skip: the contenders to leave out.
        limit: the most elements that there is memory for.
    """

    device: torch.device
    quick: bool = False
    skip: frozenset[str] = frozenset()
    limit: int | None = None

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def elements(self) -> int:
        """The size of a large tensor: a power of two."""
        power = 16 if self.quick else 27 if self.cuda else 22
        if self.limit is not None:
            power = max(16, min(power, self.limit.bit_length() - 1))
        return 1 << power

    @property
    def sizes(self) -> tuple[int, ...]:
        """The CPU's figures depend on which cache holds the tensors, so it has three sizes."""
        return (self.elements,) if self.cuda or self.quick else (2**16, 2**22, 2**25)


@dataclass(frozen=True)
class Deferred:
    """A contender that needs setting up, which happens only if it is not skipped."""

    make: Callable[[], Call]


@dataclass(frozen=True)
class Fastest:
    """A contender with several ways to do the job. A short trial picks the one that is timed."""

    ways: Sequence[Call]


Contender = Call | Deferred | Fastest


@dataclass(frozen=True)
class Work:
    """The calls to compare.

    Attributes:
        contenders: by name, with OURS among them.
        check: raises AssertionError if our result is not torch's. It runs once, before timing.
        traffic: the fewest bytes read plus written. If given, a copy of as many is a contender.
        lean: whether ours should allocate nothing on the GPU but its result.
        memory: whether to record each contender's peak memory on the GPU, above what is allocated
            between calls. A call must drop its gradients before it returns, so that they count.
        facts: further figures about ours, measured after timing, for `at_most` to name.
        close: releases what the work holds, whatever happened.
    """

    contenders: Mapping[str, Contender]
    check: Call
    clock: Clock = "device"
    traffic: int | None = None
    lean: bool = True
    memory: bool = False
    facts: Mapping[str, Callable[[], float]] = field(default_factory=dict)
    close: Call | None = None


@dataclass(frozen=True)
class Target:
    """A bound on a figure. Cases that share a target are judged together, in one row.

    With `peers`, the figure is the best peer's time or peak memory over ours, and `limit` is its
    least value. Otherwise it is the one named by `figure`, and `limit` is its greatest value. The
    worst case decides, or with `mean` the geometric mean.
    """

    label: str
    limit: float
    peers: tuple[str, ...] = ()
    figure: str = "speedup"
    mean: bool = False


def speedup(label: str, limit: float, *peers: str, mean: bool = False) -> Target:
    """Ours is at least `limit` times as fast as the fastest of `peers`."""
    return Target(label, limit, peers, mean=mean)


def leaner(label: str, limit: float, *peers: str) -> Target:
    """Each of `peers` peaks at `limit` times our memory or more. The work must set `memory`."""
    return Target(label, limit, peers, PEAK)


def at_most(label: str, limit: float, figure: str = "seconds") -> Target:
    """`figure` is "seconds", "extra_bytes" or one of the work's facts."""
    return Target(label, limit, figure=figure)


@dataclass(frozen=True)
class Case:
    """One line of the results. Nothing is allocated until `prepare` is called.

    Attributes:
        headline: a label that puts the case in the chart and the demo.
        requires: a contender without which the case is left out.
    """

    name: str
    prepare: Callable[[], Work]
    targets: Sequence[Target] = ()
    headline: str | None = None
    requires: str | None = None


def compiled(fn: Callable[..., Any], *args: Any) -> Deferred:
    """``fn(*args)`` under torch.compile. With `fullgraph`, falling back to eager is an error."""

    def make() -> Call:
        optimised = torch.compile(fn, fullgraph=True, dynamic=False)
        return lambda: optimised(*args)

    return Deferred(make)


def stock(fn: Callable[..., Any], *args: Any, also: Sequence[Call] = ()) -> dict[str, Contender]:
    """``fn(*args)`` both ways that torch can run it. `also` has other eager calls for that job."""
    eager = partial(fn, *args)
    return {EAGER: Fastest([eager, *also]) if also else eager, COMPILE: compiled(fn, *args)}
