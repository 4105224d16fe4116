"""The benchmark's headline cases, checked against torch and timed beside its best eager call."""

from __future__ import annotations

import torch

from torchops._bench import harness, report
from torchops._bench.case import COMPILE, COPY, EAGER, LIGER, OURS, REFERENCE, TORCHAO, Config
from torchops._bench.results import Record, Run, ratio, seconds
from torchops._bench.workloads.gated_activation import CUDA_PEERS

_SUITES = ("quantize", "rows", "transform", "fused", "shuffle", "cast", "many")
_ROW = "{:<42} {:>10} {:>10} {:>9} {:>8}"
_LEGEND = '"of copy" is our speed as a share of a plain copy of as many bytes: the memory limit.'
# The checks hold several float32 tensors at once.
_BYTES_PER_ELEMENT = 64


def run(device: torch.device) -> int:
    """Returns the exit status: 1 if an operator failed or differed from torch."""
    limit = None
    if device.type == "cuda":
        limit = torch.cuda.mem_get_info()[0] // _BYTES_PER_ELEMENT
    config = Config(
        device, skip=frozenset({COMPILE, REFERENCE, LIGER, TORCHAO, *CUDA_PEERS}), limit=limit
    )
    print(f"{report.machine(Run.start(config))}\n{_LEGEND}\n")
    print(_ROW.format("", OURS, EAGER, "speed-up", "of copy"), flush=True)
    records = []
    for suite in _SUITES:
        for case in harness.cases_of(suite, config):
            if case.headline:
                records.append(harness.measure(suite, case, config))
                print(_row(records[-1]), flush=True)
    failed = sum(record["status"] != "ok" for record in records)
    if failed:
        print(f"\n{failed} of {len(records)} cases failed.")
    else:
        print(f"\nAll {len(records)} results match torch. For more: python -m torchops bench")
    return int(failed > 0)


def _row(record: Record) -> str:
    if record["status"] != "ok":
        return f"{record['headline']}: {report.line(record)}"
    ours, eager = seconds(record), seconds(record, EAGER)
    gain, share = ratio(record, EAGER), ratio(record, COPY)
    return _ROW.format(
        record["headline"],
        *(report.duration(each) if each else "-" for each in (ours, eager)),
        f"{gain:.1f}x" if gain else "-",
        f"{share:.0%}" if share else "-",
    )
