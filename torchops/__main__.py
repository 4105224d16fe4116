"""The command line: ``python -m torchops info

demo

bench``.
"""

from __future__ import annotations

import argparse
import platform
import sys

import torch

import torchops
from torchops._bench import cli as bench
from torchops._build import tools
from torchops._extension import build_record, native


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


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchops", description=torchops.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="say what was built, and why").set_defaults(run=_info)
    bench.add_commands(commands)
    options = parser.parse_args()
    status: int = options.run(options)
    return status


if __name__ == "__main__":
    sys.exit(_main())
