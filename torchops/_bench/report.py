"""Formats results for the terminal: a line for each case, and the closing tables."""

from __future__ import annotations

from torchops._bench import comparison
from torchops._bench.case import COPY, OURS
from torchops._bench.results import Record, Run, metrics, peaks, ratio, seconds

# A table's first row holds its headings.
Table = list[list[str]]

PEER_WINS_TITLE = f"Where a peer is over {comparison.WIN_MARGIN:.0%} faster"
METRICS_TITLE = "Other measurements"
# The keys are the metrics' names in saved results.
_METRIC_LABELS = {
    "extra_bytes": "memory beyond the outputs",
    "partial_sums": "memory beyond the gradients",
    "error": "relative error of the gradients",
    "growth_bytes": "growth of resident memory",
    "beyond_dense_bytes": "memory beyond the dense model",
    "weight_bytes": "the weights' bytes",
    "copied_bytes": "data copied",
}


def machine(run: Run) -> str:
    about = run.machine
    parts = [about["name"]] if about["device"] == "cuda" else []
    parts.append(f"{about['cpu']} ({about['instruction_set']}), {about['threads']} threads")
    parts += [f"{name} {about['versions'][name]}" for name in ("torch", "torchops")]
    if about["quick"]:
        parts.append("a quick run, too small for its figures to mean anything")
    return "; ".join(parts)


def duration(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.1f} us"
    return f"{value * 1e3:.2f} ms" if value < 1 else f"{value:.2f} s"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count < 1e8 else f"{count / 1e9:.2f} GB"


def title(case: Record) -> str:
    return f"{case['suite']}: {case['name']}"


def line(case: Record) -> str:
    """Returns our time and spread, our speed-up over each contender, and the other measurements."""
    if case["status"] != "ok":
        return f"{case['status'].upper()}: {case['reason']}"
    ours = case["contenders"][OURS]
    parts = [f"{duration(ours['seconds']):>9} {_spread(case):<6}"]
    if share := ratio(case, COPY):
        parts.append(f"{case['traffic'] / ours['seconds'] / 1e9:4.0f} GB/s {share:4.0%} of copy")
    for name, outcome in case["contenders"].items():
        if name not in (OURS, COPY):
            factor = ratio(case, name)
            parts.append(f"| {name} {f'{factor:.2f}x' if factor else outcome['status']}")
    if found := peaks(case):
        parts.append("| peak: " + ", ".join(f"{name} {size(x)}" for name, x in found.items()))
    for name, value in metrics(case).items():
        parts.append(f"| {_METRIC_LABELS.get(name, name)} {_amount(name, value)}")
    return " ".join(parts)


def summary(run: Run) -> str:
    return "\n".join(f"\n{name}\n{aligned(table)}" for name, table in _closing_tables(run))


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _closing_tables(run: Run) -> list[tuple[str, Table]]:
    wins = map(peer_win_row, comparison.won_by_peers(run.cases))
    tables = [
        ("Not measured", _not_measured_table(run)),
        (METRICS_TITLE, metrics_table(run)),
        (PEER_WINS_TITLE, [["case", "time", "to", "by"], *wins]),
    ]
    return [(name, table) for name, table in tables if len(table) > 1]


def metrics_table(run: Run) -> Table:
    """Lists the largest value of each metric in each suite, and the case that has it."""
    found: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for case in run.cases:
        for name, value in metrics(case).items():
            found.setdefault((name, case["suite"]), []).append((value, case["name"]))
    table = [["measurement", "suite", "cases", "largest", "in the case"]]
    for (name, suite), values in sorted(found.items()):
        value, where = max(values, key=lambda each: each[0])
        where = "all" if len(values) > 1 and min(values)[0] == value else where
        table.append(
            [_METRIC_LABELS.get(name, name), suite, str(len(values)), _amount(name, value), where]
        )
    return table


def _amount(metric: str, value: float) -> str:
    in_bytes = metric.endswith("_bytes") or metric == "partial_sums"
    return f"{value:,.0f} bytes" if in_bytes else f"{value:g}"


def peer_win_row(win: comparison.Comparison) -> list[str]:
    return [title(win.case), duration(seconds(win.case) or 0), win.peer, f"{win.peer_lead:.0%}"]


def _not_measured_table(run: Run) -> Table:
    """Lists what failed, was unavailable or was badly timed, with one row for each reason."""
    found: dict[tuple[str, str], list[str]] = {}
    for case in run.cases:
        problems = [(OURS, note) for note in case.get("notes", ())]
        for name, outcome in [(OURS, case), *case.get("contenders", {}).items()]:
            if "reason" in outcome:
                problems.append((name, outcome["reason"][:160]))
            elif outcome.get("includes_host"):
                problems.append((name, "the host could not keep ahead, so the time includes it"))
        for problem in problems:
            found.setdefault(problem, []).append(title(case))
    table = [["contender", "cases", "first case", "reason"]]
    return table + [[who, str(len(names)), names[0], why] for (who, why), names in found.items()]


def _spread(case: Record) -> str:
    ours = case["contenders"][OURS]
    return f"~{ours['spread']:.1%}" if ours["samples"] > 1 else ""
