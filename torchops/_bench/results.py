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
from torchops._bench.case import OURS, PEAK_BYTES, Config
from torchops._extension import build_record, native

# A record is a JSON object that describes a machine, a case or one contender's outcome.
Record = dict[str, Any]

_PEER_PACKAGES = (
    "triton",
    "liger-kernel",
    "cut-cross-entropy",
    "torchao",
    "torch-optimi",
    "flashoptim",
    "bitsandbytes",
    "compressed-tensors",
    "torchvision",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "onnxruntime",
    "onnxruntime-gpu",
    "transformers",
)
# Runs that agree in these fields are merged. The name is not enough, because virtual machines give
# several generations of CPU the same one.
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
        """Writes one case on each line. The rename keeps the file whole if the run is killed."""
        cases = ",\n".join(map(json.dumps, self.cases))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(f'{{"machine": {json.dumps(self.machine)},\n"cases": [\n{cases}\n]}}\n')
        draft.replace(path)


def load(paths: Iterable[Path]) -> list[Run]:
    """Returns one run for each machine. A later file's case replaces an earlier one's."""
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
    found: float | None = case.get("contenders", {}).get(contender, {}).get("seconds")
    return found


def peaks(case: Record) -> dict[str, int]:
    """Returns the peak memory in bytes of each contender for which it was recorded."""
    outcomes = case.get("contenders", {})
    return {
        name: outcome[PEAK_BYTES] for name, outcome in outcomes.items() if PEAK_BYTES in outcome
    }


def metrics(case: Record) -> dict[str, float]:
    """Returns our measurements other than time and peak memory, which are saved as "facts"."""
    found: dict[str, float] = case.get("facts", {})
    return found


def ratio(case: Record, peer: str, contender: str = OURS) -> float | None:
    """Returns how many times as fast as `peer` the contender is, if both ran."""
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
