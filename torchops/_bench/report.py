"""Results as text: a line for each case, and the closing tables."""

from __future__ import annotations

from torchops._bench import verdicts
from torchops._bench.case import COPY, OURS, Target
from torchops._bench.results import Record, Run, peaks, ratio, seconds

# The first row holds the headings.
Table = list[list[str]]

LOSSES = f"Where a peer is over {verdicts.LOSS_MARGIN:.0%} faster"


def machine(run: Run) -> str:
    facts = run.machine
    parts = [facts["name"]] if facts["device"] == "cuda" else []
    parts.append(f"{facts['cpu']} ({facts['instruction_set']}), {facts['threads']} threads")
    parts += [f"{name} {facts['versions'][name]}" for name in ("torch", "torchops")]
    if facts["quick"]:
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
    """Our time and spread, then how many times as fast as each peer we are, and peak memory."""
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
    parts += [f"| {name} {value:g}" for name, value in case["facts"].items() if value]
    return " ".join(parts)


def summary(run: Run) -> str:
    return "\n".join(f"\n{name}\n{aligned(table)}" for name, table in _closing_tables(run))


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _closing_tables(run: Run) -> list[tuple[str, Table]]:
    tables = [
        ("Not measured", _trouble_table(run)),
        (LOSSES, [["case", "time", "to", "by"], *map(loss, verdicts.losses(run.cases))]),
        ("Targets", _target_table(run)),
    ]
    return [(name, table) for name, table in tables if len(table) > 1]


def _target_table(run: Run) -> Table:
    table = [["target", "wanted", "measured", "verdict", "cases that hold", "worst case"]]
    for verdict in verdicts.judge(run):
        target = verdict.target
        wanted = f"{'>=' if target.peers else '<='} {_amount(target, target.limit)}"
        if target.peers:
            wanted += (" of " if target.peers == (COPY,) else " ") + " and ".join(target.peers)
        table.append(
            [
                target.label + (", geometric mean" if target.mean else ""),
                wanted,
                "" if verdict.figure is None else _amount(target, verdict.figure),
                verdict.outcome,
                f"{verdict.passed}/{verdict.measured + verdict.absent}",
                verdict.worst or "",
            ]
        )
    return table


def _amount(target: Target, value: float) -> str:
    if target.peers:
        return f"{value:.1%}" if target.peers == (COPY,) else f"{value:.3f}x"
    if target.figure == "seconds":
        return duration(value)
    return f"{value:,.0f} bytes" if target.figure.endswith("bytes") else f"{value:g}"


def loss(lost: tuple[float, str, Record]) -> list[str]:
    lead, peer, case = lost
    return [title(case), duration(seconds(case) or 0), peer, f"{lead:.0%}"]


def _trouble_table(run: Run) -> Table:
    """A reason that recurs has one row."""
    found: dict[tuple[str, str], list[str]] = {}
    for case in run.cases:
        troubles = [(OURS, note) for note in case.get("notes", ())]
        for name, outcome in [(OURS, case), *case.get("contenders", {}).items()]:
            if "reason" in outcome:
                troubles.append((name, outcome["reason"][:160]))
            elif outcome.get("includes_host"):
                troubles.append((name, "the host could not keep ahead, so the time includes it"))
        for trouble in troubles:
            found.setdefault(trouble, []).append(title(case))
    table = [["contender", "cases", "first case", "reason"]]
    return table + [[who, str(len(names)), names[0], why] for (who, why), names in found.items()]


def _spread(case: Record) -> str:
    ours = case["contenders"][OURS]
    return f"~{ours['spread']:.1%}" if ours["samples"] > 1 else ""
