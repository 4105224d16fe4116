"""Judges results: each target against its figure, and each case against its best peer."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from torchops._bench.case import NOT_PEERS, OURS, PEAK, Target
from torchops._bench.results import Record, Run, peaks, ratio, seconds

LOSS_MARGIN = 0.03


@dataclass(frozen=True)
class Verdict:
    """`figure` and `worst` are None if no case gave a figure; `absent` counts those without."""

    target: Target
    figure: float | None
    worst: str | None
    measured: int
    passed: int
    absent: int

    @property
    def outcome(self) -> str:
        if self.figure is None:
            return "not measured"
        if not _holds(self.target, self.figure):
            return "missed"
        return "incomplete" if self.absent else "met"


def judge(run: Run) -> list[Verdict]:
    groups: dict[Target, list[Record]] = {}
    for case in run.cases:
        for saved in case.get("targets", ()):
            target = Target(**{**saved, "peers": tuple(saved["peers"])})
            groups.setdefault(target, []).append(case)
    return [_verdict(target, cases) for target, cases in groups.items()]


def races(cases: Iterable[Record]) -> list[tuple[float, str, Record]]:
    """For each case that has a peer, the worst first: our speed-up over the fastest, and who."""
    found = []
    for case in cases:
        peers = (peer for peer in case.get("contenders", ()) if peer not in NOT_PEERS)
        found += sorted((gain, peer, case) for peer in peers if (gain := ratio(case, peer)))[:1]
    return sorted(found, key=lambda race: race[0])


def losses(cases: Iterable[Record]) -> list[tuple[float, str, Record]]:
    """The races lost by more than the margin, each with the winner's lead."""
    leads = [(1 / gain - 1, peer, case) for gain, peer, case in races(cases)]
    return [loss for loss in leads if loss[0] > LOSS_MARGIN]


def _verdict(target: Target, cases: list[Record]) -> Verdict:
    figures = [(_figure(target, case), case["name"]) for case in cases]
    known = [(figure, name) for figure, name in figures if figure is not None]
    if not known:
        return Verdict(target, None, None, 0, 0, len(cases))
    figure, worst = min(known) if target.peers else max(known)
    if target.mean:
        figure = statistics.geometric_mean(each for each, _ in known)
    passed = sum(_holds(target, each) for each, _ in known)
    return Verdict(target, figure, worst, len(known), passed, len(cases) - len(known))


def _figure(target: Target, case: Record) -> float | None:
    if target.figure == PEAK:
        found = peaks(case)
        theirs = [found[peer] for peer in target.peers if peer in found]
        return min(theirs) / found[OURS] if theirs and found.get(OURS) else None
    if target.peers:
        return min(filter(None, (ratio(case, peer) for peer in target.peers)), default=None)
    if target.figure == "seconds":
        return seconds(case)
    fact: float | None = case.get("facts", {}).get(target.figure)
    return fact


def _holds(target: Target, figure: float) -> bool:
    return figure >= target.limit if target.peers else figure <= target.limit
