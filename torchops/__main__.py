"""Converts checkpoints, times the operators, and says what was built."""

from __future__ import annotations

import argparse
import platform
import re
import sys
from typing import Any

import torch

import torchops
from torchops._bench import cli as bench
from torchops._build import tools
from torchops._extension import build_record, native
from torchops._program.formats import FORMATS
from torchops._quantized import Block


def _info(options: argparse.Namespace) -> int:
    try:
        compiler = " ".join(tools.cxx_compiler("for transform on the CPU"))
    except RuntimeError as error:
        compiler = str(error)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "torchops": torchops.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "built for": build_record["summary"],
        "extension": native.__file__,
        "CPU kernels": f"{native.instruction_set()}, {torch.get_num_threads()} threads",
        "GPUs": ", ".join(gpus) or "none visible",
        "C++ compiler": compiler,
        "cache": tools.cache_root(),
        "headers": torchops.get_include(),
    }
    for name, value in facts.items():
        print(f"{name:<13} {value}")
    return 0


def _convert(options: argparse.Namespace) -> int:
    from torchops._checkpoint import converting

    device = options.device or bench.best_device()
    try:
        converting.convert(
            options.source, options.folder, options.format, options.block, options.skip, device
        )
    except (OSError, ValueError) as error:
        print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2
    return 0


def _block(text: str) -> Block:
    if text in ("row", "tensor"):
        return text
    if not (sides := re.fullmatch(r"(?:(-?\d+)[x,])?(-?\d+)", text)):
        raise argparse.ArgumentTypeError(f"must be row, tensor, N or NxM, got {text!r}")
    return int(sides[1] or 1), int(sides[2])


def _add_convert(commands: Any) -> None:
    command = commands.add_parser("convert", help="quantise a checkpoint, or make one dense")
    command.set_defaults(run=_convert)
    add = command.add_argument
    add("source", metavar="SOURCE", help="a folder, or a model's name on the Hugging Face Hub")
    add("folder", metavar="FOLDER", help="where to write the result")
    formats = [x for x in FORMATS if x != "fp8_e5m2"]
    add("--format", required=True, choices=[*formats, "bfloat16", "float16", "float32"])
    add("--block", type=_block, help="row, tensor, a length such as 64, or a size such as 128x128")
    add("--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="dense modules")
    add("--device", type=bench.device_named, help="cpu, cuda or cuda:N (default: the best one)")


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchops", description=torchops.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="say what was built, and why").set_defaults(run=_info)
    _add_convert(commands)
    bench.add_commands(commands)
    options = parser.parse_args()
    status: int = options.run(options)
    return status


if __name__ == "__main__":
    sys.exit(_main())
