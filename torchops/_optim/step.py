"""One step of AdamW: sorts the parameters by their program, and makes one call for them all."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import wrap
from torchops._extension import native
from torchops._interop import lists
from torchops._optim import settings
from torchops._optim.settings import OP, Group
from torchops._program import adamw
from torchops._program.lists import Run

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# The kernel adds the step to its seed. These odd numbers set seeds and shards far apart.
_SEED_STRIDE, _SHARD_STRIDE = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D

States = dict[Tensor, dict[str, Tensor]]
# A parameter's place, the parameter, its gradient and its state.
Member = tuple[int, Tensor, Tensor, dict[str, Tensor]]


class Step:
    """`found_inf` and `grad_scale` are those of a GradScaler."""

    def __init__(self, state: States, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        self._state, self._found_inf, self._grad_scale = state, found_inf, grad_scale
        self._runs: list[Run] = []
        self._outs: list[Tensor] = []
        self._counters: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._wholes: list[Tensor] = []  # the DTensors whose shards are written

    def take(self, groups: Sequence[Group]) -> None:
        kinds, first = [], 0
        for group in groups:
            numbers = settings.numbers(group)
            kinds += [(group, numbers, members) for members in _sorted(group, first, self._state)]
            first += len(group["params"])
        for group, numbers, members in kinds:
            self._add(group, numbers, members)
        if self._runs:
            self._launch()

    def _add(self, group: Group, numbers: list[float | Tensor], members: list[Member]) -> None:
        places, params, grads, states = zip(*members, strict=True)
        device, names = params[0].device, MOMENTS[: 2 + bool(group["amsgrad"])]
        # A count that a graph or a skipped step decides must be kept where the kernel runs.
        counts_there = group["capturable"] or self._found_inf is not None
        _check_capture(group, device, states[0])
        for p, own in zip(params, states, strict=True):
            if names[-1] not in own or (counts_there and own["step"].device != device):
                _complete(own, p, names, settings.moment_dtype(group, p), counts_there)
                self._state[p] = own
        steps = [own["step"] for own in states]
        self._counters[device if counts_there else torch.device("cpu")] += steps

        columns = [params, grads, *([own[name] for own in states] for name in names)]
        seeds = [wrap(settings.seed(group) * _SEED_STRIDE, torch.int64)]
        if arguments.has_sharded(params[0]):
            self._wholes += itertools.chain(params, *columns[2:])
            columns, seeds = _local(columns, seeds[0])
        factors = [x if isinstance(x, float) else x.to(device) for x in numbers]
        form = adamw.Form(
            *(column[0].dtype for column in columns[:3]),  # type: ignore[arg-type]
            tuple(getattr(x, "dtype", torch.float64) for x in factors),
            bool(group["amsgrad"]),
            bool(group["maximize"]),
            group["rounding"] == "stochastic",
            self._found_inf is not None,
            self._grad_scale is not None,
        )
        factors += (_on(device, x) for x in (self._found_inf, self._grad_scale) if x is not None)
        shared = ([x] for x in factors)
        self._runs.append(Run(adamw.program(form), [*columns, steps, seeds, *shared], places))
        written = [columns[0], *columns[2:], *columns[1:2] * form.is_scaled]
        self._outs += itertools.chain.from_iterable(zip(*written, strict=True))

    def _launch(self) -> None:
        try:
            lists.call(self._runs, self._outs)
        except (TypeError, ValueError) as error:
            error.add_note(
                f"In torchops.{OP}, an item is a parameter, counted through all groups. Its args "
                "are itself, its gradient and its moments; out has the same but for the gradient."
            )
            raise
        if self._wholes:
            torch.autograd.graph.increment_version(self._wholes)
        for device, steps in self._counters.items():
            if self._found_inf is not None:
                _torch.foreach_add_(steps, (_on(device, self._found_inf) == 0).float(), alpha=1)
            elif not native.count_up(steps):
                _torch.foreach_add_(steps, 1)


def _sorted(group: Group, first: int, state: States) -> list[list[Member]]:
    """The parameters that have a gradient, checked, in lists whose members share a program."""
    kinds: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
    for place, p in enumerate(group["params"], first):
        if (grad := p.grad) is not None:
            own = state.get(p) or {}
            moment = own["exp_avg"].dtype if own else None
            kind = (type(p), p.device, p.dtype, grad.dtype, grad.layout, moment)
            kinds[kind].append((place, p, grad, own))
    for (place, p, grad, _), *_ in kinds.values():
        settings.check_parameter(f"parameter {place}", p)
        settings.check_kind(f"the gradient of parameter {place}", grad)
    return list(kinds.values())


def _complete(
    state: dict[str, Tensor], p: Tensor, names: Sequence[str], dtype: torch.dtype, there: bool
) -> None:
    step = state.get("step", torch.zeros((), dtype=torch.float32, device="cpu"))
    state["step"] = step.to(p.device, non_blocking=True) if there else step
    dtype = state[names[0]].dtype if names[0] in state else dtype
    state |= {name: torch.zeros_like(p, dtype=dtype) for name in names if name not in state}


def _check_capture(group: Group, device: torch.device, state: dict[str, Tensor]) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        if not (group["capturable"] and state and state["step"].is_cuda):
            raise RuntimeError(
                f"torchops.{OP}: to capture a step in a CUDA graph, pass capturable=True and take "
                "one step before; each replay would otherwise start from the same state"
            )


def _on(device: torch.device, x: Tensor) -> Tensor:
    return x.reshape(()).to(device, torch.float32)


def _local(columns: list[Any], seed: int) -> tuple[list[Any], list[int]]:
    """The shards of DTensors, and a seed for each."""
    from torchops._interop.dtensor_lists import shards

    numbers, rows = zip(*(shards(row[0], row) for row in zip(*columns, strict=True)), strict=True)
    seeds = [wrap(seed + number * _SHARD_STRIDE, torch.int64) for number in numbers]
    return list(zip(*rows, strict=True)), seeds if len(set(seeds)) > 1 else seeds[:1]
