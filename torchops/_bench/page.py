"""A run as a page of the manual: each kind of case beside its best peer, and every kind of loss."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from torchops._bench import report
from torchops._bench.case import COPY, OURS, PLAIN
from torchops._bench.results import Record, Run, ratio, seconds
from torchops._bench.verdicts import LOSS_MARGIN

# A case is of the first kind whose pattern "suite name" matches; `\1` is the pattern's group.
_KINDS = {
    r"cast .*x\[1:\]": "cast, common pairs, of `x[1:]`",
    r"cast .* (2\^\d+)": r"cast, common pairs, \1 elements",
    r"pairs ": "cast, all pairs",
    r"sweep .* (\d+ .iB)": r"cast, \1",
    r"sweep .*(NCHW|NHWC)": r"the ShuffleNets' shuffles, \1",
    r"shuffle cat_shuffle.*(NCHW|NHWC)": r"`cat_shuffle`, \1",
    r"shuffle .*(NCHW|NHWC)": r"`shuffle_channel`, \1",
    r"calls (.*)": r"small call: \1",
    r"transform (first call.*)": r"`transform`, \1",
    r"transform .* (backward|broadcast row|inside torch.compile)": r"`transform`, \1",
    r"transform ": "`transform`, forward",
    r"fused .*(normalised)": "`transform`, normalising images",
    r"fused (AdamW step)": r"`transform`, \1",
    r"fused .*(NCHW|transposed)": "cast that changes the layout",
    r"fused .*(scale|saturate|stochastic)": r"cast with an option: \1",
    r"header ": "the C++ header",
    r"many (.*)": r"`cast_many`, \1",
    r"models (.*)": r"ShuffleNetV2, \1",
    r"ort (.*)": r"ONNX Runtime, \1",
    r"(\w+) ": r"\1",
}


def markdown(run: Run) -> str:
    kinds: dict[str, list[Record]] = {}
    for case in (case for case in run.cases if case["status"] == "ok"):
        found = (
            (re.match(p, f"{case['suite']} {case['name']}"), kind) for p, kind in _KINDS.items()
        )
        kinds.setdefault(next(match.expand(kind) for match, kind in found if match), []).append(
            case
        )
    figures = [["case", "cases", "time", "of copy", "best peer", "speed-up", "at worst"]]
    figures += [[kind, *_figures(cases)] for kind, cases in kinds.items()]
    losses = [["case", "cases lost", "the worst", "time", "to", "by"]]
    losses += [[kind, *row] for kind, cases in kinds.items() for row in _loss(cases)]
    blocks = [
        f"# Figures on the {'GPU' if run.machine['device'] == 'cuda' else 'CPU'}",
        f"{report.machine(run)}; {run.machine['date']}.",
        "A speed-up is the fastest peer's time over ours, as a geometric mean over the cases. "
        "[Figures](figures.md) has the method and the causes of the losses.",
        _table(figures),
        f"## Where a peer is over {LOSS_MARGIN:.0%} faster",
        _table(losses) if len(losses) > 1 else "Nowhere.",
    ]
    return "\n\n".join(blocks)


def _races(cases: Sequence[Record]) -> list[tuple[float, str, int]]:
    """For each case that has a peer: our speed-up over the fastest, that peer, and the case."""
    races = []
    for at, case in enumerate(cases):
        peers = (peer for peer in case["contenders"] if peer not in (OURS, COPY, PLAIN))
        ratios = [(gain, peer, at) for peer in peers if (gain := ratio(case, peer))]
        races += sorted(ratios)[:1]
    return races


def _span(texts: list[str]) -> str:
    return " to ".join(dict.fromkeys(texts[:1] + texts[-1:]))


def _figures(cases: Sequence[Record]) -> list[str]:
    times = sorted(seconds(case) or 0 for case in cases)
    shares = sorted(filter(None, (ratio(case, COPY) for case in cases if case["clock"] != "wall")))
    row = [
        str(len(cases)),
        _span([*map(report.duration, times)]),
        _span([f"{x:.0%}" for x in shares]),
    ]
    if not (races := _races(cases)):
        return [*row, "", "", ""]
    mean = statistics.geometric_mean(gain for gain, _, _ in races)
    best = Counter(peer for _, peer, _ in races).most_common(1)[0][0]
    return [*row, best, f"{mean:.2f}×", f"{min(races)[0]:.2f}×" if len(races) > 1 else ""]


def _loss(cases: Sequence[Record]) -> Iterator[list[str]]:
    if lost := [race for race in _races(cases) if 1 / race[0] > 1 + LOSS_MARGIN]:
        gain, peer, at = min(lost)
        time = report.duration(seconds(cases[at]) or 0)
        yield [f"{len(lost)} of {len(cases)}", cases[at]["name"], time, peer, f"{1 / gain - 1:.0%}"]


def _table(table: report.Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
