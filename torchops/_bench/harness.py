"""Runs each case: checks our result, warms up the contenders, and then times them in turns."""

from __future__ import annotations

import contextlib
import gc
import importlib
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torchops._bench import data, gpu, report, timing
from torchops._bench.case import (
    COMPILE,
    COPY,
    OURS,
    PEAK_BYTES,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Fastest,
    Unavailable,
    Workload,
)
from torchops._bench.results import Record, Run

_ROUNDS = 7
_QUICK_ROUNDS = 2
_TRIAL_SAMPLES = 3


def cases_of(suite: str, config: Config, only: str = "") -> list[Case]:
    module = importlib.import_module(f"torchops._bench.suites.{suite}")
    return [
        case
        for case in module.cases(config)
        if re.search(only, case.name) and case.requires not in config.skip
    ]


def run_suites(suites: Sequence[str], config: Config, only: str, path: Path | None) -> Run:
    """Prints a line for each case, and saves all results so far after each."""
    run = Run.start(config)
    print(report.machine(run), flush=True)
    for suite in suites:
        try:
            cases = cases_of(suite, config, only)
        except (ImportError, Unavailable) as error:
            print(f"[{suite}] {_failure(error)['reason']}", flush=True)
            run.cases.append({"suite": suite, "name": "every case", **_failure(error)})
            cases = []
        for number, case in enumerate(cases, 1):
            print(f"[{suite} {number}/{len(cases)}] {case.name:<44}", end=" ", flush=True)
            run.cases.append(measure(suite, case, config))
            print(report.line(run.cases[-1]), flush=True)
            if path:
                run.save(path)
    if path:
        run.save(path)
    return run


def measure(suite: str, case: Case, config: Config) -> Record:
    """Runs one case. An exception is not raised, but kept as the record's status and reason."""
    record: Record = {"suite": suite, "name": case.name, "headline": case.headline}
    try:
        torch.manual_seed(0)
        workload = case.prepare()
        with contextlib.ExitStack() as cleanup:
            if workload.close:
                cleanup.callback(workload.close)
            if COMPILE in (*workload.contenders, case.requires) and COMPILE not in config.skip:
                torch.compiler.reset()
            workload.check()
            _compare(workload, config, record)
        record["status"] = "ok"
    except Exception as error:
        record.update(_failure(error))
    if config.cuda and torch.cuda.memory_allocated() > 2**33:
        gc.collect()  # torch.compile's reference cycles can hold earlier cases' tensors.
    return record


def _compare(workload: Workload, config: Config, record: Record) -> None:
    contenders = dict(workload.contenders)
    if workload.traffic:
        contenders[COPY] = _copy(workload.traffic, config)
    outcomes: dict[str, Record] = {name: {} for name in contenders if name not in config.skip}
    calls: dict[str, Call] = {}
    for name, outcome in outcomes.items():
        with _recording_failure(name, outcome):
            call = _set_up(contenders[name], workload, config)
            if workload.clock == "own":
                outcome.update(_summary(call()))
            else:
                call()
                calls[name] = call

    metrics: dict[str, float] = {}
    gc.disable()  # A collection in the middle of a call would take time, and free memory.
    try:
        _time_in_turns(calls, outcomes, workload, config)
        for name, call in calls.items() if workload.record_peak_bytes and config.cuda else ():
            if "reason" not in outcomes[name]:
                with _recording_failure(name, outcomes[name]):
                    outcomes[name][PEAK_BYTES] = gpu.peak_bytes(call)
        if workload.record_extra_bytes and config.cuda:
            metrics["extra_bytes"] = gpu.extra_bytes(calls[OURS])
    finally:
        gc.enable()
    record.update(
        clock=workload.clock, traffic=workload.traffic, contenders=outcomes, facts=metrics
    )
    for name, find in workload.metrics.items():
        try:
            metrics[name] = find()
        except Exception as error:
            record.setdefault("notes", []).append(f"{name}: {_failure(error)['reason']}")


def _set_up(contender: Contender, workload: Workload, config: Config) -> Call:
    def trial(call: Call) -> float:
        call()
        timer = _timer(call, workload, config)
        return min(timer.sample() for _ in range(_TRIAL_SAMPLES))

    if isinstance(contender, Fastest):
        return min(contender.alternatives, key=trial)
    return contender.make() if isinstance(contender, Deferred) else contender


def _timer(call: Call, workload: Workload, config: Config) -> timing.DeviceTimer | timing.WallTimer:
    on_device = config.cuda and workload.clock == "device"
    return (timing.DeviceTimer if on_device else timing.WallTimer)(call, config)


def _time_in_turns(
    calls: dict[str, Call], outcomes: dict[str, Record], workload: Workload, config: Config
) -> None:
    timers: dict[str, timing.DeviceTimer | timing.WallTimer] = {}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(_QUICK_ROUNDS if config.quick else _ROUNDS):
        for name in _turns(list(calls), reverse=number % 2 == 1 and not config.cuda):
            if "reason" not in outcomes[name]:
                with _recording_failure(name, outcomes[name]):
                    if name not in timers:
                        timers[name] = _timer(calls[name], workload, config)
                    samples[name].append(timers[name].sample())
    for name, timer in timers.items():
        if "reason" not in outcomes[name]:
            outcomes[name].update(_summary(samples[name]))
            if not config.cuda:  # Other work on a CPU only adds time, so the best sample counts.
                outcomes[name]["seconds"] = min(samples[name])
            if isinstance(timer, timing.DeviceTimer) and timer.includes_host:
                outcomes[name]["includes_host"] = True


def _turns(names: list[str], *, reverse: bool) -> list[str]:
    """Returns the order of the contenders in one round, with the copy last.

    The copy leaves a CPU's cache cold for several calls of the next contender. Reversing every
    other round keeps that from always falling on the same one.
    """
    return sorted(reversed(names) if reverse else names, key=lambda name: name == COPY)


@contextlib.contextmanager
def _recording_failure(name: str, outcome: Record) -> Iterator[None]:
    """Records a peer's exception in `outcome`. An exception from torchops ends the case."""
    try:
        yield
    except Exception as error:
        if name == OURS:
            raise
        outcome.update(_failure(error))


def _copy(traffic: int, config: Config) -> Contender:
    def make() -> Call:
        source = data.random(max(1, traffic // 8), torch.float32, config.device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    return Deferred(make)


def _summary(samples: Sequence[float]) -> dict[str, Any]:
    """Returns the median and the spread, which is the interquartile range over the median."""
    median, spread = statistics.median(samples), 0.0
    if len(samples) > 1:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        spread = (high - low) / median
    return {"status": "ok", "seconds": median, "spread": spread, "samples": len(samples)}


def _failure(error: Exception) -> dict[str, str]:
    reason = " ".join(str(error).split())[:400]
    if isinstance(error, ImportError | Unavailable):
        return {"status": "unavailable", "reason": reason}
    return {"status": "failed", "reason": f"{type(error).__name__}: {reason}"}
