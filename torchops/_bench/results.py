"""A run's results, and their JSON form."""

from __future__ import annotations

import datetime
import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import torchops
from torchops._bench.case import OURS, PEAK, Config
from torchops._extension import build_record, native

Record = dict[str, Any]

_PEER_PACKAGES = (
    "triton",
    "liger-kernel",
    "cut-cross-entropy",
    "torchao",
    "torch-optimi",
    "torchvision",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "onnxruntime",
    "onnxruntime-gpu",
    "transformers",
)
# Virtual machines give several generations of processor one name.
_SAME_MACHINE = ("device", "name", "instruction_set", "threads", "quick")


@dataclass
class Run:
    machine: Record
    cases: list[Record] = field(default_factory=list)

    @staticmethod
    def start(config: Config) -> Run:
        return Run(
            {
                "device": config.device.type,
                "name": torch.cuda.get_device_name(config.device) if config.cuda else _cpu_name(),
                "cpu": _cpu_name(),
                "threads": torch.get_num_threads(),
                "instruction_set": native.instruction_set(),
                "versions": _versions(),
                "sources": build_record["sources"],
                "quick": config.quick,
                "skipped": sorted(config.skip),
                "date": datetime.date.today().isoformat(),
            }
        )

    def save(self, path: Path) -> None:
        """One case a line. The rename leaves a whole file behind, whenever the run is killed."""
        cases = ",\n".join(map(json.dumps, self.cases))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(f'{{"machine": {json.dumps(self.machine)},\n"cases": [\n{cases}\n]}}\n')
        draft.replace(path)


def load(paths: Iterable[Path]) -> list[Run]:
    """One run for each machine. A case in a later file replaces the same case in an earlier one."""
    runs: dict[tuple[Any, ...], Run] = {}
    for path in paths:
        try:
            saved = Run(**json.loads(path.read_text()))
            key = tuple(saved.machine[name] for name in _SAME_MACHINE)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} was not written by `bench --json`: {error}") from None
        earlier = runs[key].cases if key in runs else []
        cases = {(case["suite"], case["name"]): case for case in earlier + saved.cases}
        runs[key] = Run(saved.machine, list(cases.values()))
    return list(runs.values())


def seconds(case: Record, contender: str = OURS) -> float | None:
    median: float | None = case.get("contenders", {}).get(contender, {}).get("seconds")
    return median


def peaks(case: Record) -> dict[str, int]:
    """The peak memory in bytes of each contender for which it was recorded."""
    outcomes = case.get("contenders", {})
    return {name: outcome[PEAK] for name, outcome in outcomes.items() if PEAK in outcome}


def ratio(case: Record, peer: str, contender: str = OURS) -> float | None:
    """How many times as fast as `peer` the contender is, if both ran."""
    theirs, own = seconds(case, peer), seconds(case, contender)
    return theirs / own if theirs and own else None


def _versions() -> dict[str, str | None]:
    versions = {
        "torchops": torchops.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
    }
    for package in _PEER_PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()
