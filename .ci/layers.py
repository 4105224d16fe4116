"""Checks what import-linter cannot: the C++ layers, and who may use torch's private names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# The layers are listed from the bottom up. A file may include only from its own entry, and from
# lower layers.
LAYERS = [
    ["numeric"],
    ["engine"],
    ["cast", "shuffle", "float8", "reference", "transform.cuh"],
    ["isa"],
    ["ops", "include"],
    ["python"],
    ["bindings.cpp"],
]
LEVELS = {entry: level for level, layer in enumerate(LAYERS) for entry in layer}
REFERENCE_KERNELS = ("cuda_cast.cu", "convert_halfs.cu", "shuffle_channel.cu")
MAY_BE_PRIVATE = ("_torch.py", "_interop", "_build", "_bench")
PRIVATE_NAME = re.compile(r"\btorch(?!\.ops\.)(?:\.\w+)*(?:\.| import (?:\w+, )*)_[a-zA-Z]\w*")


def entry_of(path: Path) -> str:
    entry = path.resolve().relative_to(SOURCES).parts[0]
    return "reference" if entry in REFERENCE_KERNELS else entry


def faults() -> Iterator[str]:
    for path in sorted(each for each in SOURCES.rglob("*") if each.is_file()):
        text, own = path.read_text(), entry_of(path)
        if own not in LEVELS:
            yield f"{path}: add {own} to LAYERS in .ci/layers.py"
            continue
        for name in re.findall(r'#include "(.+)"', text):
            if not (path.parent / name).is_file():
                yield f"{path}: includes {name}, which is not a path from that file"
            elif (other := entry_of(path.parent / name)) != own:
                if LEVELS.get(other, -1) >= LEVELS[own]:
                    yield f"{path}: includes {name}, which is not in a lower layer"
        if LEVELS[own] < LEVELS["ops"]:
            for name in re.findall(r"#include <((?:torch|ATen|c10|pybind11|Python).*)>", text):
                yield f"{path}: includes {name}, which only ops/ and above may"
    for path in sorted((ROOT / "torchops").rglob("*.py")):
        if path.relative_to(ROOT / "torchops").parts[0] not in MAY_BE_PRIVATE:
            for name in PRIVATE_NAME.findall(path.read_text()):
                yield f"{path}: {name} belongs in _torch.py or _interop"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
