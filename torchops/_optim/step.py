"""One optimizer step: groups the parameters by program, and updates all in one transform_many.

A parameter's *place* is its index among the parameters of all the groups. Parameters are of one
*kind* if they, their gradients and their state match in class, layout, dtype and device.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import wrap
from torchops._extension import native
from torchops._interop import lists
from torchops._optim import quantised_state, salts, settings
from torchops._optim.clipping import Clipper, Verdict
from torchops._optim.quantised_state import MOMENTS, SCALES
from torchops._optim.random_state import STEP_DTYPE, RandomState
from torchops._optim.settings import OP, Group, scalar_on
from torchops._program import adamw
from torchops._program.lists import ItemGroup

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

_F32 = torch.float32

Column = Sequence[Any]  # A column has one tensor for each parameter of a kind.


class _Kind(NamedTuple):
    """The parameters of one kind, with their program's inputs up to those that skip or clip."""

    program: str
    columns: list[Column]
    places: Sequence[int]


class OptimizerStep:
    """Collects and launches one step. New state is stored only after the launch, so that an error
    leaves the optimizer unchanged.

    Args:
        found_inf, grad_scale: come from a GradScaler.
        max_grad_norm: None for no clipping.
        quantises: whether large parameters hold their moments as codes.

    Attributes:
        grad_norm: after a step that clips, the norm of the gradients.
    """

    def __init__(
        self,
        state: Any,
        random: RandomState,
        found_inf: Tensor | None,
        grad_scale: Tensor | None,
        max_grad_norm: float | None,
        quantises: bool,
    ) -> None:
        self._state, self._random, self._quantises = state, random, quantises
        self._found_inf, self._grad_scale, self._limit = found_inf, grad_scale, max_grad_norm
        self._may_skip = found_inf is not None or max_grad_norm is not None
        self.grad_norm: Tensor | None = None
        self._kinds: list[_Kind] = []
        self._outs: list[Tensor] = []
        self._counts: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._dtensors: list[Tensor] = []  # the DTensors whose shards are written
        self._new_state: list[tuple[str, Column, Column]] = []  # new state, with its parameters
        # Each entry is a parameter's place, the parameter and its fingerprint.
        self._new_fingerprints: list[tuple[int, Tensor, int]] = []

    def run(self, groups: Sequence[Group], clipper: Clipper) -> None:
        first, verdict = 0, None
        # The norm is launched first, so that the GPU works while the host collects the step.
        if self._limit is not None:
            with _in_own_terms():
                verdict = clipper.verdict(groups, self._limit, self._found_inf, self._grad_scale)
        for group in groups:
            numbers, params = settings.numbers(group), tuple(group["params"])
            moments = MOMENTS[: 2 + bool(group["amsgrad"])]
            names = moments + SCALES[: (len(moments) - 1) * self._quantises]
            columns = [params, tuple(map(operator.attrgetter("grad"), params))]
            columns += native.state_columns(params, self._state, ("step", *names))
            if self._quantises:  # This column only keeps small and large parameters apart.
                columns.append(quantised_state.are_large(params))
            for places, (own, grads, steps, *held) in native.group_by_kind(columns, first, False):
                if grads[0] is not None:
                    has_codes = self._quantises and quantised_state.gets_codes(own[0])
                    state = dict(zip(names if has_codes else moments, held, strict=False))
                    self._add(group, numbers, places, own, grads, steps, state)
            first += len(params)
        if self._kinds:
            self._store(self._launch(verdict))
        elif self._limit is not None:
            self.grad_norm = torch.zeros((), dtype=torch.float32, device="cpu")

    def _add(
        self,
        group: Group,
        numbers: list[float | Tensor],
        places: Sequence[int],
        params: Column,
        grads: Column,
        steps: Column,
        state: dict[str, Column],
    ) -> None:
        """Adds parameters of one kind, creating or converting their state."""
        settings.check_with_gradient(places[0], params[0])
        device = params[0].device
        dtype = None if SCALES[0] in state else settings.moment_dtype(group, params[0])
        is_new, is_stochastic = steps[0] is None, group["rounding"] == "stochastic"
        rounds = not dtype or any(
            adamw.is_narrow(x, params[0].dtype) for x in (params[0].dtype, dtype)
        )
        steps = self._steps(group, params, steps)
        # New salts come before new moments, which then reuse the memory of their temporaries.
        if is_new and rounds:
            param_salts = self._new_salts(places, params, grads)
        else:
            if self._random.loaded and rounds:
                self._salt_loaded(places, params)
            param_salts = tuple(map(self._random.salts.get, places, itertools.repeat(0)))
        held = self._moments(params, state, dtype) if dtype else self._codes(params, state)
        columns = [params, grads, *held]

        seed = wrap(settings.seed(group) * _SEED_STRIDE, torch.int64)
        if arguments.has_dtensor(params[0]):
            count = len(columns) if dtype else 2  # Codes are local already.
            self._dtensors += itertools.chain(params, *columns[2:count])
            is_random = rounds and (is_stochastic or not dtype)
            columns[:count], seeds = _local(columns[:count], seed, param_salts, is_random)
        else:
            seeds = _seeds(seed, param_salts)
        rank, columns = (0, columns) if dtype else _in_memory_order(columns)

        factors = [x if isinstance(x, float) else x.to(device) for x in numbers]
        variant = adamw.StepVariant(
            params[0].dtype,
            grads[0].dtype,
            dtype,
            rank,
            tuple([getattr(x, "dtype", torch.float64) for x in factors]),
            bool(group["amsgrad"]),
            bool(group["maximize"]),
            is_stochastic,
            self._may_skip,
            self._grad_scale is not None,
            self._limit is not None,
        )
        counter = self._random.counter(steps[0].device)
        shared = ([x] for x in (counter if counter.is_cpu else counter.to(device), *factors))
        inputs = [*columns, steps, seeds, *shared]
        self._kinds.append(_Kind(adamw.program(variant), inputs, places))
        written = [columns[0], *columns[2:], *columns[1:2] * variant.is_scaled]
        outs: list[Any] = [None] * (len(params) * len(written))
        for index, column in enumerate(written):
            outs[index :: len(written)] = column
        self._outs += outs

    def _moments(
        self, params: Column, state: dict[str, Column], dtype: torch.dtype
    ) -> list[Column]:
        device, columns = params[0].device, []
        for name, column in state.items():
            if column[0] is None:
                column = self._new(name, params, [torch.zeros_like(p, dtype=dtype) for p in params])
            elif column[0].dtype != dtype or column[0].device != device:
                column = self._new(name, params, [x.to(device, dtype) for x in column])
            columns.append(column)
        return columns

    def _codes(self, params: Column, state: dict[str, Column]) -> list[Column]:
        device, columns = params[0].device, list[Column]()
        # ZeroRedundancyOptimizer loads a state by assigning it, and so leaves plain moments there.
        if (first := state[MOMENTS[0]][0]) is not None and first.is_floating_point():
            coded = [quantised_state.encoded(p, self._state[p]) for p in params]
            found = (name for name in (*MOMENTS, *SCALES) if name in coded[0])
            new = {name: self._new(name, params, [x[name] for x in coded]) for name in found}
            state = {name: new.get(name, [None]) for name in state}
        for name, column in state.items():
            if column[0] is None:
                made = map(
                    quantised_state.zeros, columns[0] if columns else params, itertools.repeat(name)
                )
                column = self._new(name, params, list(made))
            elif column[0].device != device:
                column = self._new(name, params, [x.to(device) for x in column])
            columns.append(column)
        return columns

    def _steps(self, group: Group, params: Column, steps: Column) -> Column:
        """Returns the step counts, on the parameters' device for CUDA graphs or skipped steps."""
        device, count = params[0].device, steps[0]
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not group["capturable"] or count is None or count.device != device:
                raise RuntimeError(
                    f"torchops.{OP}: to capture a step in a CUDA graph, pass capturable=True and "
                    "take one step before; each replay would otherwise start from the same state"
                )
        is_on_device = count is not None and count.device == device
        if not (is_on_device or group["capturable"] or self._may_skip):
            device = torch.device("cpu")
        if count is None:
            zeros = [torch.zeros((), dtype=STEP_DTYPE, device=device) for _ in params]
            steps = self._new("step", params, zeros)
        elif count.device != device or count.dtype != STEP_DTYPE:
            steps = self._new("step", params, [scalar_on(device, STEP_DTYPE, x) for x in steps])
        self._counts[device] += steps
        return steps

    def _new_salts(self, places: Sequence[int], params: Column, grads: Column) -> Sequence[int]:
        """Returns new salts, which `_store` keeps once the step has succeeded."""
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
        """Returns `column`, which `_store` keeps as the state `name` once the step succeeds."""
        self._new_state.append((name, params, column))
        return column

    def _launch(self, verdict: Verdict | None) -> Tensor | None:
        """Runs the step. If it may be skipped, returns a tensor that is not 0 where it was."""
        skips, factor = (verdict.skips, verdict.factor) if verdict else (self._found_inf, None)
        given, item_groups = ((_F32, skips), (_F32, self._grad_scale), (torch.float64, factor)), []
        for program, columns, places in self._kinds:
            last = ([scalar_on(columns[1][0].device, to, x)] for to, x in given if x is not None)
            item_groups.append(ItemGroup(program, [*columns, *last], places))
        with _in_own_terms():
            lists.call(item_groups, self._outs)
        self.grad_norm = verdict.norm if verdict else None
        return skips

    def _store(self, skips: Tensor | None) -> None:
        """Keeps the new state, and counts the step unless it was skipped."""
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
            own = None if skips is None else scalar_on(device, _F32, skips)
            if native.increment_steps(steps, own):
                continue
            if own is None:
                _torch.foreach_add_(steps, 1)
            else:
                _torch.foreach_add_(steps, (own == 0).to(STEP_DTYPE), alpha=1)


@contextlib.contextmanager
def _in_own_terms() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        for theirs, ours in _MESSAGE_REWRITES.items():
            error.args = (re.sub(theirs, ours, str(error)),)
        raise


def _in_memory_order(columns: list[Column]) -> tuple[int, list[Column]]:
    """Returns the highest rank, and the columns with each parameter permuted as its codes lie."""
    rank, strided = native.rank_and_strided(tuple(columns[2]))
    if not strided:
        return rank, columns
    changed = list(map(list, columns))
    for at in strided:
        row = quantised_state.in_memory_order(columns[2][at], [column[at] for column in columns])
        for column, x in zip(changed, row, strict=True):
            column[at] = x
    return rank, [*changed]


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
