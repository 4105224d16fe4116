"""The `demo` and `bench` commands. What they run is imported only when they run."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import torch

from torchops._bench.case import OURS, Config

# Each suite is a module in `suites/`.
SUITES = (
    "cast",
    "pairs",
    "layouts",
    "shuffle",
    "calls",
    "transform",
    "functions",
    "rows",
    "axes",
    "quantize",
    "inductor",
    "header",
    "fused",
    "many",
    "optim",
    "models",
    "loss",
    "decoder",
    "architectures",
    "float8",
    "weights",
    "sweep",
    "ort",
)


def add_commands(subparsers: Any) -> None:
    demo = subparsers.add_parser("demo", help="check the operators and print a short speed table")
    bench = subparsers.add_parser("bench", help="time the operators beside their peers")
    for command in (demo, bench):
        command.add_argument(
            "--device",
            type=device_named,
            help="cpu, cuda or cuda:N (default: the best there is)",
        )
    demo.set_defaults(run=_demo)
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add("suites", nargs="*", type=_suite, metavar="SUITE", help=f"of {', '.join(SUITES)}")
    add("--json", type=Path, metavar="FILE", help="save the results, after each case")
    add("--quick", action="store_true", help="tiny sizes: shows that it runs, not how fast")
    add("--only", type=_pattern, default="", metavar="REGEX", help="the cases with such a name")
    add(
        "--skip",
        nargs="+",
        action="extend",
        type=_peer,
        default=[],
        metavar="CONTENDER",
        help="leave out peers, such as torch.compile",
    )
    add(
        "--from",
        dest="saved",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="report on saved results, and run nothing",
    )
    add("--markdown", action="store_true", help="print the manual's page of figures")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the headline cases (needs matplotlib)")


def _demo(options: argparse.Namespace) -> int:
    from torchops._bench import demo

    return demo.run(_select(options.device))


def _bench(options: argparse.Namespace) -> int:
    from torchops._bench import chart, harness, page, report, results

    # Inductor looks for --only in sys.argv, and pastes its value into the code that it generates.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        if options.saved:
            runs = results.load(options.saved)
        else:
            config = Config(_select(options.device), options.quick, frozenset(options.skip))
            suites = options.suites or SUITES
            runs = [harness.run_suites(suites, config, options.only, options.json)]
            if options.only and not runs[0].cases:
                raise ValueError(f"no case has a name that matches {options.only!r}")
        if options.markdown:
            print("\n\n".join(map(page.markdown, runs)))
        elif not (options.saved and options.chart):
            for case in (case for run in runs for case in run.cases if options.saved):
                print(f"[{case['suite']}] {case['name']:<44} {report.line(case)}")
            print("\n".join(f"\n{report.machine(run)}\n{report.summary(run)}" for run in runs))
        if options.chart:
            chart.draw(runs, options.chart)
    except (OSError, ValueError, ImportError) as error:
        print(f"torchops bench: {error}", file=sys.stderr)
        return 2
    finally:
        sys.argv = arguments
    return int(not options.saved and any(case["status"] == "failed" for case in runs[0].cases))


def _select(device: torch.device | None) -> torch.device:
    device = device or best_device()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def best_device() -> torch.device:
    return torch.device("cuda" if _has_cuda() else "cpu")


def _has_cuda() -> bool:
    from torchops._extension import build_record

    return bool(build_record["cuda"]) and torch.cuda.is_available()


def device_named(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, got {text!r}")
    device = torch.device(text)
    if text != "cpu" and not (_has_cuda() and (device.index or 0) < torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"{text} is not available: see `python -m torchops info`")
    return device


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(SUITES)}, got {text!r}")
    return text


def _peer(text: str) -> str:
    if text == OURS:
        raise argparse.ArgumentTypeError(f"must be a peer, got {text!r}")
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
    return text
