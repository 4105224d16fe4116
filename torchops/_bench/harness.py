"""Runs cases: check, warm up, then time the contenders in turns."""

from __future__ import annotations

import contextlib
import dataclasses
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
    PEAK,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Fastest,
    Unavailable,
    Work,
    at_most,
)
from torchops._bench.results import Record, Run

_ROUNDS = 7
_QUICK_ROUNDS = 2
_TRIAL_SAMPLES = 3
# There is room for a seed or a table of pointers, but not for a tensor of a large case.
_LEAN = at_most("memory beyond the outputs", 2**16, "extra_bytes")


def cases_of(suite: str, config: Config, only: str = "") -> list[Case]:
    module = importlib.import_module(f"torchops._bench.{suite}")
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
            print(f"[{suite}] {_trouble(error)['reason']}", flush=True)
            run.cases.append({"suite": suite, "name": "every case", **_trouble(error)})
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
    """Never raises for a fault in the case: the record's status and reason say what happened."""
    record: Record = {"suite": suite, "name": case.name, "headline": case.headline}
    record["targets"] = [dataclasses.asdict(target) for target in case.targets]
    try:
        torch.manual_seed(0)
        work = case.prepare()
        with contextlib.ExitStack() as cleanup:
            if work.close:
                cleanup.callback(work.close)
            if COMPILE in (*work.contenders, case.requires) and COMPILE not in config.skip:
                torch.compiler.reset()
            work.check()
            _compare(work, config, record)
        record["status"] = "ok"
    except Exception as error:
        record.update(_trouble(error))
    if config.cuda and torch.cuda.memory_allocated() > 2**33:
        gc.collect()  # the compiler's reference cycles can hold the tensors of earlier cases
    return record


def _compare(work: Work, config: Config, record: Record) -> None:
    contenders = dict(work.contenders)
    if work.traffic:
        contenders[COPY] = _copy(work.traffic, config)
    outcomes: dict[str, Record] = {name: {} for name in contenders if name not in config.skip}
    calls: dict[str, Call] = {}
    for name, outcome in outcomes.items():
        with _contained(name, outcome):
            call = _set_up(contenders[name], work, config)
            if work.clock == "own":
                outcome.update(_summary(call()))
            else:
                call()
                calls[name] = call

    facts: dict[str, float] = {}
    gc.disable()  # a collection would take time, and free memory, in the middle of a call
    try:
        _time_in_turns(calls, outcomes, work, config)
        for name, call in calls.items() if work.memory and config.cuda else ():
            if "reason" not in outcomes[name]:
                with _contained(name, outcomes[name]):
                    outcomes[name][PEAK] = gpu.peak_bytes(call)
        if work.lean and config.cuda:
            facts["extra_bytes"] = gpu.extra_bytes(calls[OURS])
            record["targets"].append(dataclasses.asdict(_LEAN))
    finally:
        gc.enable()
    record.update(clock=work.clock, traffic=work.traffic, contenders=outcomes, facts=facts)
    for name, find in work.facts.items():
        try:
            facts[name] = find()
        except Exception as error:
            record.setdefault("notes", []).append(f"{name}: {_trouble(error)['reason']}")


def _set_up(contender: Contender, work: Work, config: Config) -> Call:
    def trial(call: Call) -> float:
        call()
        timer = _timer(call, work, config)
        return min(timer.sample() for _ in range(_TRIAL_SAMPLES))

    if isinstance(contender, Fastest):
        return min(contender.ways, key=trial)
    return contender.make() if isinstance(contender, Deferred) else contender


def _timer(call: Call, work: Work, config: Config) -> timing.DeviceTimer | timing.WallTimer:
    on_device = config.cuda and work.clock == "device"
    return (timing.DeviceTimer if on_device else timing.WallTimer)(call, config)


def _time_in_turns(
    calls: dict[str, Call], outcomes: dict[str, Record], work: Work, config: Config
) -> None:
    timers: dict[str, timing.DeviceTimer | timing.WallTimer] = {}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(_QUICK_ROUNDS if config.quick else _ROUNDS):
        for name in _turns(list(calls), reverse=number % 2 == 1 and not config.cuda):
            if "reason" not in outcomes[name]:
                with _contained(name, outcomes[name]):
                    if name not in timers:
                        timers[name] = _timer(calls[name], work, config)
                    samples[name].append(timers[name].sample())
    for name, timer in timers.items():
        if "reason" not in outcomes[name]:
            outcomes[name].update(_summary(samples[name]))
            if not config.cuda:  # whatever else runs on a CPU only adds time
                outcomes[name]["seconds"] = min(samples[name])
            if isinstance(timer, timing.DeviceTimer) and timer.includes_host:
                outcomes[name]["includes_host"] = True


def _turns(names: list[str], *, reverse: bool) -> list[str]:
    """The copy comes last, and leaves a CPU's cache cold for several calls of whoever is next."""
    return sorted(reversed(names) if reverse else names, key=lambda name: name == COPY)


@contextlib.contextmanager
def _contained(name: str, outcome: Record) -> Iterator[None]:
    """A peer's failure is recorded. Ours ends the case."""
    try:
        yield
    except Exception as error:
        if name == OURS:
            raise
        outcome.update(_trouble(error))


def _copy(traffic: int, config: Config) -> Contender:
    def make() -> Call:
        source = data.random(max(1, traffic // 8), torch.float32, config.device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    return Deferred(make)


def _summary(samples: Sequence[float]) -> dict[str, Any]:
    """The spread is the distance between the quartiles, as a fraction of the median."""
    median, spread = statistics.median(samples), 0.0
    if len(samples) > 1:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        spread = (high - low) / median
    return {"status": "ok", "seconds": median, "spread": spread, "samples": len(samples)}


def _trouble(error: Exception) -> dict[str, str]:
    reason = " ".join(str(error).split())[:400]
    if isinstance(error, ImportError | Unavailable):
        return {"status": "unavailable", "reason": reason}
    return {"status": "failed", "reason": f"{type(error).__name__}: {reason}"}
