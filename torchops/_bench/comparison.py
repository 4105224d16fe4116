"""Compares torchops with the fastest peer of each case, and finds the cases that a peer wins."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchops._bench.case import NOT_PEERS
from torchops._bench.results import Record, ratio

# A peer wins a case if it is faster by more than this fraction. GPU times repeat about as closely.
WIN_MARGIN = 0.03


class Comparison(NamedTuple):
    """One case against its fastest peer. `speedup` is that peer's time over ours."""

    speedup: float
    peer: str
    case: Record

    @property
    def peer_lead(self) -> float:
        """How much longer we take than the peer, as a fraction of its time."""
        return 1 / self.speedup - 1


def with_fastest_peers(cases: Iterable[Record]) -> list[Comparison]:
    """Returns a comparison for each case in which a peer ran, the lowest speed-up first."""
    found = []
    for case in cases:
        peers = (peer for peer in case.get("contenders", ()) if peer not in NOT_PEERS)
        timed = [Comparison(gain, peer, case) for peer in peers if (gain := ratio(case, peer))]
        if timed:
            found.append(min(timed))
    return sorted(found, key=lambda each: each.speedup)


def won_by_peers(cases: Iterable[Record]) -> list[Comparison]:
    """Returns the comparisons that a peer wins by more than the margin, the worst first."""
    return [each for each in with_fastest_peers(cases) if each.peer_lead > WIN_MARGIN]
