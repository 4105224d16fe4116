"""The README's chart: the headline cases, as shares of copy bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torchops._bench.case import COMPILE, COPY, EAGER, OURS
from torchops._bench.results import Run, ratio

_COLOURS = {EAGER: "#c4c9d0", COMPILE: "#7d8896", OURS: "#e2542c"}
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
        shares = {
            row + slot * _BAR: 100 * share
            for row, case in enumerate(cases)
            if (share := ratio(case, COPY, name))
        }
        if shares:
            bars = axes.barh(list(shares), list(shares.values()), _BAR, color=colour, label=name)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0}
            axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=7, color=_INK, bbox=backing)
    axes.set_yticks(range(len(cases)), [case["headline"] for case in cases], fontsize=9)
    axes.set_ylim(len(cases) - 0.45, -0.55)
    axes.tick_params(left=False, labelcolor=_INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    where = f"{run.machine['name']}, torch {run.machine['versions']['torch']}"
    axes.set_xlabel(f"% of copy bandwidth ({where})", fontsize=9, color=_INK)
    figure.legend(loc="outside upper right", ncols=len(_COLOURS), frameon=False, fontsize=9)
    # Fixed identifiers and no date: the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "torchops"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None, dpi=150)
