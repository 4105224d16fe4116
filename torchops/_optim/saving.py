"""Converts and checks an optimizer's state in the hooks of state_dict and load_state_dict."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchops import _migrations, _torch
from torchops._dtypes import FLOATS, name_of
from torchops._optim import quantised_state, settings
from torchops._optim.quantised_state import MOMENTS
from torchops._optim.random_state import STEP_DTYPE, RandomState
from torchops._optim.settings import OP, Group


@dataclass(frozen=True)
class _Unconverted:
    """A parameter's state, in a form that torch does not convert to the parameter's dtype."""

    state: dict[str, Any]


def to_save(random: RandomState, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Rewrites a state_dict in place so that it can be stored.

    torch.distributed.checkpoint takes no dtype as a value, and torch.load no NumPy number.

    The random state goes into a tuple under "seed", which a distributed checkpoint takes as one
    value. A key of its own would make every checkpoint that lacks it fail to load.
    """
    places, steps = itertools.count(), random.count()
    for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        dtype, seed = group["state_dtype"], settings.seed(group)
        group_salts = tuple(random.salts.get(next(places), 0) for _ in group["params"])
        group.update(
            state_dtype=dtype and name_of(dtype),
            seed=(seed, group_salts, steps) if steps or random.salts else seed,
        )
        for p, number in zip(current["params"], group["params"], strict=True):
            if state := saved["state"].get(number):
                # Any AdamW can load plain moments, and on any number of ranks.
                if quantised_state.holds_codes(state):
                    state = quantised_state.decoded(p, state)
                saved["state"][number] = _with_current_settings(state, dtype, group["amsgrad"])


def _with_current_settings(
    state: dict[str, Any], dtype: torch.dtype | None, amsgrad: bool
) -> dict[str, Any]:
    """Returns the state that the next step would begin with, as settings may have changed."""
    held = filter(state.__contains__, MOMENTS if dtype else ())
    changes = {name: state[name].to(dtype) for name in held if state[name].dtype != dtype}
    if amsgrad and MOMENTS[2] not in state:
        changes[MOMENTS[2]] = torch.zeros_like(state[MOMENTS[1]], dtype=dtype)
    return state | changes if changes else state


def to_load(
    quantises: bool, optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    """Prepares a state_dict, as the last pre-hook of loading. torch reports mismatched groups."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group, current in zip(groups, optimizer.param_groups, strict=False):
        if "betas" not in group:
            raise ValueError(f"torchops.{OP}: state_dict must be AdamW's, got one without betas")
        if not group.get("decoupled_weight_decay", True) and group.get("weight_decay"):
            raise ValueError(
                f"torchops.{OP}: state_dict must be AdamW's, got one whose weight decay is not "
                "decoupled, as torch.optim.Adam saves"
            )
        group |= {name: current[name] for name in optimizer.defaults if name not in group}
        dtype = None if quantises else current["state_dtype"] or group["state_dtype"]
        group["state_dtype"] = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if current["state_dtype"] is None and group["state_dtype"] in FLOATS:
            for p, number in zip(current["params"], group["params"], strict=False):
                saved_state, current_state = (
                    saved["state"].get(number, {}),
                    optimizer.state.get(p, {}),
                )
                _check_precision(
                    group["state_dtype"], saved_state.get(MOMENTS[0]), current_state.get(MOMENTS[0])
                )
    numbers = {number for group in groups for number in group["params"]}
    state = {
        index: _Unconverted(x) if index in numbers else x for index, x in saved["state"].items()
    }
    return saved | {"state": state, "param_groups": groups}


def _check_precision(saved: torch.dtype, given: Tensor | None, held: Tensor | None) -> None:
    """Refuses a moment that a distributed checkpoint has rounded into the optimizer's own dtype."""
    if given is None or held is None or given.dtype != held.dtype:
        return
    if (wanted := torch.promote_types(saved, given.dtype)) != given.dtype:
        raise ValueError(
            f"torchops.{OP}: state_dict was saved with {name_of(saved)} moments, but has "
            f"{name_of(given.dtype)} ones: torch.distributed.checkpoint rounds them as it reads "
            f"into this optimizer's tensors. Make the optimizer with state_dtype={wanted}, and "
            "load the checkpoint again"
        )


def restore_state(loaded: dict[str, Any], quantises: bool) -> dict[str, Any]:
    """Checks and converts a loaded state for __setstate__. An error leaves the optimizer intact."""
    members = ((group, p) for group in loaded["param_groups"] for p in group["params"])
    salts, steps, first = loaded.pop("_salts", {}), loaded.pop("_steps", None), 0
    for group in loaded["param_groups"]:
        _migrations.upgrade_optimizer_group(group)
        if isinstance(group["seed"], tuple | list):
            group["seed"], group_salts, steps = group["seed"]
            salts.update(zip(range(first, first + len(group["params"])), group_salts, strict=False))
        settings.numbers(group)
        first += len(group["params"])
    for place, (group, p) in enumerate(members):
        if isinstance(unconverted := loaded["state"].get(p), _Unconverted):
            state = unconverted.state
            loaded["state"][p] = _checked_state(state, group, p, place, quantises) if state else {}
    counts = [state["step"] for state in loaded["state"].values() if "step" in state]
    if steps is None:  # torch's AdamW, and release 0.1.0, count only each parameter's steps.
        steps = max(map(int, filter(_torch.has_readable_data, counts)), default=0)
    random = RandomState(salts, steps, dict.fromkeys(range(first), steps))
    for count in counts:  # The next step may be captured, and could then not copy to the GPU.
        random.counter(count.device)
    return loaded | {"_random": random}


def _checked_state(
    saved: dict[str, Any], group: Group, p: Tensor, place: int, quantises: bool
) -> dict[str, Any]:
    # A flattened distributed checkpoint has an empty entry for each name of the live state alone.
    state = quantised_state.without_scales(saved)
    for name in ("step", *MOMENTS[: 2 + bool(group["amsgrad"])]):
        if name not in saved:
            hint = "; to read it from a distributed checkpoint, pass amsgrad=True"
            raise ValueError(
                f"torchops.{OP}: state_dict has no {name!r} for parameter {place}"
                + hint * (name == MOMENTS[2])
            )
    names = list(filter(saved.__contains__, MOMENTS))
    for name in names:
        is_wrapped = _torch.has_own_dispatch(saved[name]) and not _torch.has_own_dispatch(p)
        if is_wrapped or not saved[name].is_floating_point():
            given = type(saved[name]).__name__ if is_wrapped else saved[name].dtype
            raise TypeError(
                f"torchops.{OP}: state_dict must give parameter {place} a plain floating-point "
                f"{name}, got {given}; 8-bit moments must be decoded, as AdamW8bit.state_dict does"
            )
        if saved[name].shape != p.shape:
            raise ValueError(
                f"torchops.{OP}: state_dict must give parameter {place} an {name} of shape "
                f"{tuple(p.shape)}, got {tuple(saved[name].shape)}"
            )
    if quantises and quantised_state.gets_codes(p):
        state = quantised_state.encoded(p, state)
    else:
        state |= {name: saved[name].to(p.device, settings.moment_dtype(group, p)) for name in names}
    device = p.device if group["capturable"] else "cpu"
    state["step"] = torch.as_tensor(saved["step"], dtype=STEP_DTYPE, device=device).reshape(())
    return state
