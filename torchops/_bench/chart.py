"""The README's chart: the headline cases beside their best peers, as shares of copy bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torchops._bench.case import COPY, EAGER, OURS
from torchops._bench.comparison import with_fastest_peers
from torchops._bench.results import Record, Run, ratio

_BEST = "the best peer"
_COLOURS = {EAGER: "#c4c9d0", _BEST: "#7d8896", OURS: "#e2542c"}
_INK = "#24292f"
_BAR = 0.27


def draw(runs: Sequence[Run], path: Path) -> None:
    """Draws the first run that has headline cases, a GPU's before a CPU's."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--chart needs matplotlib: run `pip install matplotlib`") from error

    for run in sorted(runs, key=lambda run: run.machine["device"] != "cuda"):
        cases = [case for case in run.cases if case.get("headline") and ratio(case, COPY)]
        # A case on the wall clock is bound by the host, and says nothing of bandwidth.
        if cases := [case for case in cases if case["clock"] == "device"]:
            break
    else:
        raise ValueError(
            "no headline case to draw: run the cast, shuffle, transform or fused suite"
        )

    figure = Figure(figsize=(8, 1.2 + 0.5 * len(cases)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(100, color=_INK, linewidth=0.7, linestyle=":", zorder=0)
    for slot, (name, colour) in enumerate(_COLOURS.items(), -1):
        found = {row + slot * _BAR: _bar(case, name) for row, case in enumerate(cases)}
        if drawn := {key: bar for key, bar in found.items() if bar}:
            shares, labels = zip(*drawn.values(), strict=True)
            bars = axes.barh(list(drawn), shares, _BAR, color=colour, label=name)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0}
            axes.bar_label(bars, labels, padding=3, fontsize=7, color=_INK, bbox=backing)
    axes.margins(x=0.18)
    axes.set_yticks(range(len(cases)), [case["headline"] for case in cases], fontsize=9)
    axes.set_ylim(len(cases) - 0.45, -0.55)
    axes.tick_params(left=False, labelcolor=_INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    where = f"{run.machine['name']}, torch {run.machine['versions']['torch']}"
    axes.set_xlabel(f"% of copy bandwidth ({where})", fontsize=9, color=_INK)
    figure.legend(loc="outside upper right", ncols=len(_COLOURS), frameon=False, fontsize=9)
    # With fixed identifiers and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "torchops"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None, dpi=150)


def _bar(case: Record, name: str) -> tuple[float, str] | None:
    """Returns the length and the label of a contender's bar, or None if it was not timed."""
    contender = name
    if name == _BEST and (compared := with_fastest_peers([case])):
        contender = compared[0].peer
    if not (share := ratio(case, COPY, contender)):
        return None
    return 100 * share, f"{100 * share:.0f}" + f" {contender}" * (name == _BEST)
