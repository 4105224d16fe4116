"""Writes a run as a Markdown page of the manual, with one table row for each kind of case."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from torchops._bench import comparison, report
from torchops._bench.case import COPY
from torchops._bench.results import Record, Run, peaks, ratio, seconds

# Each pattern maps to the label of a table row, in which `\1` is the pattern's group. A case joins
# the row of the first pattern that matches its suite and name, joined by a space.
_KINDS = {
    r"cast .*x\[1:\]": "cast, common pairs, of `x[1:]`",
    r"cast .* (2\^\d+)": r"cast, common pairs, \1 elements",
    r"pairs .* (2\^\d+)": r"cast, all pairs, \1 elements",
    r"layouts deep": "cast, past 8 dimensions",
    r"layouts random": "cast, random permutations and slices",
    r"layouts ([\w ]+)": r"cast, \1",
    r"functions activation": "`transform`, one activation",
    r"functions math .*, (.*)": r"`transform`, math on data with \1",
    r"sweep .* (\d+ .iB)": r"cast, \1",
    r"sweep .*(NCHW|NHWC)": r"the ShuffleNets' shuffles, \1",
    r"shuffle cat_shuffle.*(NCHW|NHWC)": r"`cat_shuffle`, \1",
    r"shuffle .*(NCHW|NHWC)": r"`shuffle_channel`, \1",
    r"calls (.*)": r"small call: \1",
    r"transform (first call.*)": r"`transform`, \1",
    r"transform .* (backward|broadcast row|inside torch.compile)": r"`transform`, \1",
    r"transform ": "`transform`, forward",
    r"rows (small call|first call)": r"rows: RMSNorm, \1",
    r"rows (.*) (\d{2,3}[24680]|64|16384)( backward|)$": r"rows of 64 to 16384: \1\3",
    r"rows (.*) \d{4}[13579]( backward|)$": r"long odd rows: \1\2",
    r"rows (.*) \d*[13579]( backward|)$": r"odd rows: \1\2",
    r"rows (.*) \d+( backward|)$": r"rows of 32768 to 262144: \1\2",
    r"rows (.*)": r"rows: \1",
    r"axes (.*), \d+x\d+x\d+( backward|)$": r"axes: \1\2",
    r"axes \w+ (of the leading dimensions|of everything)": r"axes: sum, mean and maximum \1",
    r"axes (.*)": r"axes: \1",
    r"quantize (small call|float8 linear layer)": r"`quantize`, \1",
    r"quantize dequantize": "`dequantize`",
    r"quantize (RMSNorm|SwiGLU)": r"\1 and `quantize`, fused",
    r"quantize .*(transposed|stochastic)": r"`quantize`, \1",
    r"quantize .*(columns|swizzled)": "`quantize`, other scale layouts",
    r"quantize (.*)": r"`quantize`: \1",
    r"inductor .*(alone|small call|small enough|after a neighbour)": r"compiled, \1",
    r"inductor (.*)": r"compiled: \1",
    r"fused .*(normalised)": "`transform`, normalising images",
    r"fused (AdamW step)": r"`transform`, \1",
    r"fused .*(NCHW|transposed)": "cast that changes the layout",
    r"fused .*(scale|saturate|stochastic)": r"cast with an option: \1",
    r"header ": "the C++ header",
    r"many (.*)": r"`cast_many`, \1",
    r"optim transform_many(.*)": r"`transform_many`\1",
    r"optim (AdamW\w*)(.*)": r"`optim.\1`\2",
    r"models (.*)": r"ShuffleNetV2, \1",
    r"loss (.*)": r"LM head and loss, \1",
    r"decoder (.*)": r"a decoder after `nn.fuse`, \1",
    r"weights (.*)": r"quantised weights: \1",
    r"architectures (.*)": r"`nn.fuse`: \1",
    r"float8 (.* in both layouts)": r"`transform`, \1",
    r"float8 (.*)": r"`nn.to_float8`: \1",
    r"ort (.*)": r"ONNX Runtime, \1",
    r"(\w+) ": r"\1",
}


def markdown(run: Run) -> str:
    kinds: dict[str, list[Record]] = {}
    for case in (case for case in run.cases if case["status"] == "ok"):
        kinds.setdefault(_kind(f"{case['suite']} {case['name']}"), []).append(case)
    figures = [["case", "cases", "time", "of copy", "best peer", "speed-up", "at worst"]]
    peer_wins = [["case", "cases lost", "the worst", "time", "to", "by"]]
    for kind, cases in kinds.items():
        figures.append([kind, str(len(cases)), *_time_and_bandwidth(cases), *_against_peers(cases)])
        if lost := comparison.won_by_peers(cases):
            peer_wins.append([kind, f"{len(lost)} of {len(cases)}", *report.peer_win_row(lost[0])])
    blocks = [
        f"# Figures on the {'GPU' if run.machine['device'] == 'cuda' else 'CPU'}",
        f"{report.machine(run)}; {run.machine['date']}.",
        "A speed-up is the fastest peer's time over ours, as a geometric mean over the cases. "
        "[Figures](figures.md) has the method and the reasons why a peer wins.",
        _table(figures),
        *_memory(run),
        *_metrics(run),
        f"## {report.PEER_WINS_TITLE}",
        _table(peer_wins) if len(peer_wins) > 1 else "Nowhere.",
    ]
    return "\n\n".join(blocks)


def _memory(run: Run) -> list[str]:
    """Returns the paragraphs of the section on peak memory, if any case recorded it."""
    rows = [
        [report.title(case), name, report.duration(seconds(case, name) or 0), report.size(peak)]
        for case in run.cases
        for name, peak in peaks(case).items()
    ]
    if not rows:
        return []
    return [
        "## Peak memory",
        "The peak is that above the weights and the inputs, and includes the gradients.",
        _table([["case", "contender", "time", "peak"], *rows]),
    ]


def _metrics(run: Run) -> list[str]:
    """Returns the paragraphs of the section on other measurements, if any case has one."""
    table = report.metrics_table(run)
    return [f"## {report.METRICS_TITLE}", _table(table)] if len(table) > 1 else []


def _kind(case: str) -> str:
    return next(
        found.expand(kind) for form, kind in _KINDS.items() if (found := re.match(form, case))
    )


def _time_and_bandwidth(cases: Sequence[Record]) -> list[str]:
    times = map(report.duration, sorted(seconds(case) or 0 for case in cases))
    moving = (case for case in cases if case["clock"] != "wall" or case["suite"] == "optim")
    shares = sorted(filter(None, (ratio(case, COPY) for case in moving)))
    spans = ([*times], [f"{share:.0%}" for share in shares])
    return [" to ".join(dict.fromkeys(span[:1] + span[-1:])) for span in spans]


def _against_peers(cases: Sequence[Record]) -> list[str]:
    if not (compared := comparison.with_fastest_peers(cases)):
        return ["", "", ""]
    gains, peers, _ = zip(*compared, strict=True)
    worst = f"{gains[0]:.2f}×" if len(gains) > 1 else ""
    return [statistics.mode(peers), f"{statistics.geometric_mean(gains):.2f}×", worst]


def _table(table: report.Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
