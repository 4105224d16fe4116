"""The types in which a suite describes its cases to the harness."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

# A contender is one implementation that a case times. Saved results and `--skip` use these names.
OURS = "torchops"
EAGER = "eager"
COMPILE = "torch.compile"
LIGER = "Liger"
TORCHAO = "torchao"
REFERENCE = "plain"  # the scalar kernels of torchops.reference
COPY = "copy"  # a `copy_` that moves as many bytes as the case
AS_FUNCTION = "as a function"  # our call on a function, where the case passes a bound method
NORMAL_DATA = "on normal data"  # our call on normally distributed inputs
UNCLIPPED = "without clipping"  # our optimizer's step, where the case clips
CLIP_ALONE = "clip_grad_norm_ alone"
FUSED = "nn.fuse alone"  # our fused model, without the case's float8 or quantised weights
TWO_CALLS = "in two calls"  # our kernel, and then our transposing copy of its result
FILES = "reading and writing"  # plain reads and writes of files as large as the case's
# A peer is a contender that a user could choose instead of torchops. These are only baselines.
NOT_PEERS = (
    OURS,
    REFERENCE,
    COPY,
    AS_FUNCTION,
    NORMAL_DATA,
    UNCLIPPED,
    CLIP_ALONE,
    FUSED,
    TWO_CALLS,
    FILES,
)
# Saved results hold a contender's peak memory under this key.
PEAK_BYTES = "peak_bytes"

Call = Callable[[], Any]
# A clock says how a workload is timed. Saved results hold these names.
# "device" is GPU time between CUDA events. On the CPU it means the same as "wall".
# "wall" is the mean wall time of back-to-back calls, which includes the host's overhead.
# "own" means that a contender times itself: it is called once, and returns a list of seconds.
Clock = Literal["device", "wall", "own"]


class Unavailable(Exception):
    """A case or a contender cannot run on this machine. An ImportError means the same."""


@dataclass(frozen=True)
class Config:
    """The settings of one run.

    Attributes:
        quick: whether to use tiny sizes, which show that a suite runs but not how fast.
        skip: the contenders to leave out.
        limit: the most elements that a large tensor may have, if memory is short.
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
        """The number of elements of a large tensor, which is a power of two."""
        power = 16 if self.quick else 27 if self.cuda else 22
        if self.limit is not None:
            power = max(16, min(power, self.limit.bit_length() - 1))
        return 1 << power

    @property
    def sizes(self) -> tuple[int, ...]:
        """The element counts to time. A CPU has three, as its speed depends on the cache level."""
        return (self.elements,) if self.cuda or self.quick else (2**16, 2**22, 2**25)


@dataclass(frozen=True)
class Deferred:
    """A contender that needs setting up, which happens only if it is not skipped."""

    make: Callable[[], Call]


@dataclass(frozen=True)
class Fastest:
    """A contender with several ways to do the job. A short trial picks the one that is timed."""

    alternatives: Sequence[Call]


Contender = Call | Deferred | Fastest


@dataclass(frozen=True)
class Workload:
    """The calls that one case times, with their inputs allocated.

    Attributes:
        contenders: the calls by name. OURS must be among them.
        check: raises AssertionError if our result is not torch's. It runs once, before timing.
        clock: how the calls are timed.
        traffic: the fewest bytes that the job reads and writes. If it is given, a copy that moves
            as many bytes is timed too.
        record_extra_bytes: whether to record the GPU memory that our call allocates beyond its
            result.
        record_peak_bytes: whether to record each contender's peak GPU memory, above what is
            allocated between calls. A call must free its gradients before it returns, so that
            they count towards the peak.
        metrics: functions that measure something else about our call, such as its launches. They
            run after the timing. A name that ends in "_bytes" is shown as a size.
        close: releases what the workload holds. It runs even if the case fails.
    """

    contenders: Mapping[str, Contender]
    check: Call
    clock: Clock = "device"
    traffic: int | None = None
    record_extra_bytes: bool = True
    record_peak_bytes: bool = False
    metrics: Mapping[str, Callable[[], float]] = field(default_factory=dict)
    close: Call | None = None


@dataclass(frozen=True)
class Case:
    """One line of the results. Nothing is allocated until `prepare` is called.

    Attributes:
        headline: a label that puts the case in the chart and the demo.
        requires: a contender without which the case is left out.
    """

    name: str
    prepare: Callable[[], Workload]
    headline: str | None = None
    requires: str | None = None


def compiled(fn: Callable[..., Any], *args: Any) -> Deferred:
    """Returns ``fn(*args)`` under torch.compile. `fullgraph` makes a graph break an error."""

    def make() -> Call:
        optimised = torch.compile(fn, fullgraph=True, dynamic=False)
        return lambda: optimised(*args)

    return Deferred(make)


def stock(fn: Callable[..., Any], *args: Any, also: Sequence[Call] = ()) -> dict[str, Contender]:
    """Returns stock torch's contenders for ``fn(*args)``: eager, and compiled.

    `also` lists other eager calls that do the same job. The fastest eager call is timed.
    """
    eager = partial(fn, *args)
    return {EAGER: Fastest([eager, *also]) if also else eager, COMPILE: compiled(fn, *args)}
