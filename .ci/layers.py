"""Checks what import-linter cannot: the C++ layers, and who may use torch's private names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# From the bottom. A file includes only from its own entry, and from earlier layers.
LAYERS = [
    ["numeric"],
    ["engine"],
    ["cast", "shuffle", "reference", "transform.cuh"],
    ["ops", "include"],
    ["python"],
    ["bindings.cpp"],
]
LEVELS = {entry: level for level, layer in enumerate(LAYERS) for entry in layer}
PLAIN_KERNELS = ("cuda_cast.cu", "convert_halfs.cu", "shuffle_channel.cu")
MAY_BE_PRIVATE = ("_torch.py", "_interop", "_build", "_bench")


def entry_of(path: Path) -> str:
    entry = path.resolve().relative_to(SOURCES).parts[0]
    return "reference" if entry in PLAIN_KERNELS else entry


def faults() -> Iterator[str]:
    for path in sorted(each for each in SOURCES.rglob("*") if each.is_file()):
        text, own = path.read_text(), entry_of(path)
        for name in re.findall(r'#include "(.+)"', text):
            other = entry_of(path.parent / name)
            if other != own and LEVELS[other] >= LEVELS[own]:
                yield f"{path}: includes {name}, which is not in a lower layer"
        if LEVELS[own] < LEVELS["ops"] and re.search(r"#include <(torch|ATen|c10)/", text):
            yield f"{path}: includes torch"
    for path in sorted((ROOT / "torchops").rglob("*.py")):
        if path.relative_to(ROOT / "torchops").parts[0] not in MAY_BE_PRIVATE:
            for name in re.findall(r"\btorch(?!\.ops\.)(?:\.\w+)*\._[a-zA-Z]\w*", path.read_text()):
                yield f"{path}: {name} belongs in _torch.py or _interop"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
