"""One step of AdamW: groups the parameters by program, and updates all in one transform_many.

A parameter's *place* is its index among the parameters of all the groups. Parameters are of one
*kind* if they, their gradients and their state match in class, layout, dtype and device.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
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
from torchops._optim import salts, settings
from torchops._optim.random_state import STEP_DTYPE, RandomState
from torchops._optim.settings import OP, Group
from torchops._program import adamw
from torchops._program.lists import ItemGroup

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# The kernel adds the optimizer's count of steps to its seed. These odd multipliers set consecutive
# seeds and shard numbers far apart, so that they do not reach each other's random bits.
_SEED_STRIDE, _SHARD_STRIDE = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D
# These patterns rewrite the errors of transform_many in the optimizer's terms.
_MESSAGE_REWRITES = {
    r"transform_many": OP,
    r"(args|out)\[0\] of item|item": "parameter",
    r"(args|out)\[0\]": "its data",
    r"args\[1\]": "the gradient",
    r"(args|out)\[\d+\]": "the state",
    r"; an output must.*": "; each needs memory of its own",
    r"(parameter \d+ overlaps parameter \d+ in memory.*)": (
        r"\1. If load_state_dict(assign=True) made two parameters of a tied weight, tie them again "
        "before making the optimizer; in transformers, call model.tie_weights()"
    ),
}

Column = Sequence[Any]  # A column has one tensor for each parameter of a kind.


class OptimizerStep:
    """Collects and launches one step. `found_inf` and `grad_scale` come from a GradScaler.

    New state is stored only after the launch, so that an error leaves the optimizer unchanged.
    """

    def __init__(
        self, state: Any, random: RandomState, found_inf: Tensor | None, grad_scale: Tensor | None
    ) -> None:
        self._state, self._random = state, random
        self._found_inf, self._grad_scale = found_inf, grad_scale
        self._item_groups: list[ItemGroup] = []
        self._outs: list[Tensor] = []
        self._counts: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._dtensors: list[Tensor] = []  # the DTensors whose shards are written
        self._new_state: list[tuple[str, Column, Column]] = []  # new state, with its parameters
        # Each entry is a parameter's place, the parameter and its fingerprint.
        self._new_fingerprints: list[tuple[int, Tensor, int]] = []

    def run(self, groups: Sequence[Group]) -> None:
        first = 0
        for group in groups:
            numbers, params = settings.numbers(group), tuple(group["params"])
            # `map` keeps these loops in C, since host overhead dominates a small model's step.
            states = list(map(self._state.get, params, itertools.repeat({})))
            columns = [params, tuple(map(operator.attrgetter("grad"), params))]
            for name in ("step", *MOMENTS[: 2 + bool(group["amsgrad"])]):
                columns.append(tuple(map(dict.get, states, itertools.repeat(name))))
            for places, same_kind in native.group_by_kind(columns, first, False):
                if same_kind[1][0] is not None:
                    self._add(group, numbers, places, *same_kind)
            first += len(params)
        if self._item_groups:
            self._launch()

    def _add(
        self,
        group: Group,
        numbers: list[float | Tensor],
        places: Sequence[int],
        params: Column,
        grads: Column,
        steps: Column,
        *moments: Column,
    ) -> None:
        """Adds an item group for parameters of one kind, creating or converting their state."""
        settings.check_parameter(f"parameter {places[0]}", params[0])
        settings.check_kind(f"the gradient of parameter {places[0]}", grads[0])
        device, dtype = params[0].device, settings.moment_dtype(group, params[0])
        is_new = steps[0] is None
        is_stochastic = group["rounding"] == "stochastic"
        rounds = any(adamw.is_narrow(x, params[0].dtype) for x in (params[0].dtype, dtype))
        steps = self._steps(group, params, steps)
        # New salts come before new moments, which then reuse the memory of their temporaries.
        if is_new and rounds:
            param_salts = self._new_salts(places, params, grads)
        else:
            if self._random.loaded and rounds:
                self._salt_loaded(places, params)
            param_salts = tuple(map(self._random.salts.get, places, itertools.repeat(0)))
        columns = [params, grads]
        for name, column in zip(MOMENTS, moments, strict=False):
            if column[0] is None:
                column = self._new(name, params, [torch.zeros_like(p, dtype=dtype) for p in params])
            elif column[0].dtype != dtype or column[0].device != device:
                column = self._new(name, params, [x.to(device, dtype) for x in column])
            columns.append(column)

        seed = wrap(settings.seed(group) * _SEED_STRIDE, torch.int64)
        if arguments.has_dtensor(params[0]):
            self._dtensors += itertools.chain(params, *columns[2:])
            columns, seeds = _local(columns, seed, param_salts, rounds and is_stochastic)
        else:
            seeds = _seeds(seed, param_salts)
        factors = [x if isinstance(x, float) else x.to(device) for x in numbers]
        variant = adamw.StepVariant(
            params[0].dtype,
            grads[0].dtype,
            dtype,
            tuple([getattr(x, "dtype", torch.float64) for x in factors]),
            bool(group["amsgrad"]),
            bool(group["maximize"]),
            is_stochastic,
            self._found_inf is not None,
            self._grad_scale is not None,
        )
        scaler = (self._found_inf, self._grad_scale)
        factors += [_scalar_on(device, torch.float32, x) for x in scaler if x is not None]
        counter = self._random.counter(steps[0].device)
        shared = ([x] for x in (counter if counter.is_cpu else counter.to(device), *factors))
        self._item_groups.append(
            ItemGroup(adamw.program(variant), [*columns, steps, seeds, *shared], places)
        )
        written = [columns[0], *columns[2:], *columns[1:2] * variant.is_scaled]
        outs: list[Any] = [None] * (len(params) * len(written))
        for index, column in enumerate(written):
            outs[index :: len(written)] = column
        self._outs += outs

    def _steps(self, group: Group, params: Column, steps: Column) -> Column:
        """Returns the step counts, on the parameters' device for CUDA graphs or a GradScaler."""
        device, count = params[0].device, steps[0]
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not group["capturable"] or count is None or count.device != device:
                raise RuntimeError(
                    f"torchops.{OP}: to capture a step in a CUDA graph, pass capturable=True and "
                    "take one step before; each replay would otherwise start from the same state"
                )
        is_on_device = count is not None and count.device == device
        if not (is_on_device or group["capturable"] or self._found_inf is not None):
            device = torch.device("cpu")
        if count is None:
            zeros = [torch.zeros((), dtype=STEP_DTYPE, device=device) for _ in params]
            steps = self._new("step", params, zeros)
        elif count.device != device or count.dtype != STEP_DTYPE:
            steps = self._new("step", params, [_scalar_on(device, STEP_DTYPE, x) for x in steps])
        self._counts[device] += steps
        return steps

    def _new_salts(self, places: Sequence[int], params: Column, grads: Column) -> Sequence[int]:
        """Returns new salts, which `_launch` stores once the step has succeeded."""
        fingerprints = salts.fingerprints(params, grads)
        self._new_fingerprints += zip(places, params, fingerprints, strict=True)
        return tuple(map(salts.salt, params, fingerprints))

    def _salt_loaded(self, places: Sequence[int], params: Column) -> None:
        """Decides the salts of parameters at their first step after a state was loaded."""
        held, loaded = self._random.salts, self._random.loaded
        due = {place: p for place, p in zip(places, params, strict=True) if place in loaded}
        if not due or (params[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        fingerprints = salts.fingerprints(list(due.values()))
        for (place, p), fingerprint in zip(due.items(), fingerprints, strict=True):
            held[place] = salts.after_loading(p, held.get(place, 0), loaded.pop(place), fingerprint)

    def _new(self, name: str, params: Column, column: Column) -> Column:
        """Returns `column`, which `_launch` stores as the state `name` once the step succeeds."""
        self._new_state.append((name, params, column))
        return column

    def _launch(self) -> None:
        try:
            lists.call(self._item_groups, self._outs)
        except (TypeError, ValueError) as error:
            for theirs, ours in _MESSAGE_REWRITES.items():
                error.args = (re.sub(theirs, ours, str(error)),)
            raise
        for name, params, column in self._new_state:
            for p, x in zip(params, column, strict=True):
                self._state[p][name] = x
        for place, p, fingerprint in self._new_fingerprints:
            self._random.salts[place] = salts.salt(p, fingerprint)
            self._random.loaded.pop(place, None)
            salts.remember(p, fingerprint)
        if self._dtensors:
            torch.autograd.graph.increment_version(self._dtensors)
        counter = self._random.counter(torch.device("cpu"))
        self._counts[counter.device].append(counter)
        for device, steps in self._counts.items():
            if self._found_inf is not None:
                is_taken = _scalar_on(device, torch.float32, self._found_inf) == 0
                _torch.foreach_add_(steps, is_taken.to(STEP_DTYPE), alpha=1)
            elif not native.increment_steps(steps):
                _torch.foreach_add_(steps, 1)


def _scalar_on(device: torch.device, dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.reshape(()).to(device, dtype, non_blocking=device.type == "cuda")


@functools.lru_cache(maxsize=64)
def _seeds(seed: int, own: Sequence[int]) -> Column:
    """Returns the salted seeds. They are cached as tensors: wrapping 272 ints takes 0.1 ms."""
    if len(set(own)) == 1:
        return [seed ^ own[0]]
    return torch.tensor([seed ^ salt for salt in own], device="cpu").unbind()


def _local(
    columns: list[Column], seed: int, own: Sequence[int], is_random: bool
) -> tuple[list[Column], Column]:
    """Returns the columns' local shards and their seeds. `own` holds the parameters' salts."""
    from torchops._interop.dtensor_lists import shards

    shard_numbers, rows = zip(
        *(shards(row[0], row) for row in zip(*columns, strict=True)), strict=True
    )
    local: list[Column] = list(zip(*rows, strict=True))
    if not is_random:
        return local, [seed]
    # Shards of one mesh and placements have the same replicas, and so may share a salt.
    same_kind: dict[Any, list[int]] = defaultdict(list)
    shardings = [(p.device_mesh, p.placements) for p in columns[0]]
    for sharding, members in itertools.groupby(range(len(rows)), shardings.__getitem__):
        same_kind[sharding] += members
    seeds: list[Tensor | None] = [None] * len(rows)
    for indices in same_kind.values():
        shared = salts.of_shards([local[0][index] for index in indices])
        first = wrap(seed + shard_numbers[indices[0]] * _SHARD_STRIDE, torch.int64)
        salted = {salt: shared ^ (first ^ salt) for salt in set(own)}
        if len(same_kind) == len(salted) == 1:
            return local, list(salted.values())
        for index in indices:
            seeds[index] = salted[own[index]]
    return local, seeds
