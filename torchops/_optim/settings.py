"""Checks the settings and the parameters of an optimizer's group."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import FLOATS

OP = "optim.AdamW"
# A schedule that ends at 0 can pass it by a rounding error, so a rate or a decay this close below 0
# counts as 0. LinearLR ends at -3.6e-21; the bound leaves room for schedules in float32.
_ROUND_OFF = 1e-9

Group = dict[str, Any]


def numbers(group: Group, *, may_sync: bool = False) -> list[float | Tensor]:
    """Checks every setting, and returns lr, the two betas, eps and weight_decay.

    The value of a tensor on a GPU is checked only with `may_sync`.
    """
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"torchops.{OP}: betas must be two numbers, got {betas!r}")
    if group["differentiable"]:
        raise ValueError(f"torchops.{OP}: differentiable must be False; a step has no derivative")
    if "max_grad_norm" in group:
        raise ValueError(
            f"torchops.{OP}: max_grad_norm must not be in a group, since one norm covers them all; "
            "pass it to the optimizer, or with ZeroRedundancyOptimizer call clip_grad_norm_"
        )
    if group["rounding"] not in ("nearest", "stochastic"):
        raise ValueError(
            f"torchops.{OP}: rounding must be 'nearest' or 'stochastic', got {group['rounding']!r}"
        )
    if (dtype := group["state_dtype"]) not in (None, torch.bfloat16, torch.float32, torch.float64):
        why = "; the squares of gradients underflow it, and bfloat16 is as small"
        raise TypeError(
            f"torchops.{OP}: state_dtype must be None, bfloat16, float32 or float64, got {dtype!r}"
            + why * (dtype is torch.float16)
        )
    seed(group)
    return [
        _number("lr", group["lr"], math.inf, may_sync),
        _number("betas[0]", betas[0], 1, may_sync),
        _number("betas[1]", betas[1], 1, may_sync),
        _number("eps", group["eps"], math.inf, may_sync),
        _number("weight_decay", group["weight_decay"], math.inf, may_sync),
    ]


def max_grad_norm(given: Any) -> float | None:
    value = given if type(given) is float else arguments.plain_number(given)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(
            f"torchops.{OP}: max_grad_norm must be a number or None, got {type(given).__name__}"
        )
    if not value > 0:
        raise ValueError(
            f"torchops.{OP}: max_grad_norm must be above 0, or None for no clipping, got {value}"
        )
    return float(value)


def seed(group: Group) -> int:
    given = arguments.plain_number(group["seed"])
    arguments.check(OP, "seed", given, int, "an int")
    return int(given)


def _number(name: str, given: Any, bound: float, may_sync: bool) -> float | Tensor:
    value = given if type(given) is float else arguments.plain_number(given)
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"torchops.{OP}: {name} must be one real number, got a {value.dtype} tensor of "
                f"shape {tuple(value.shape)}"
            )
        value = value.detach().reshape(())
        if not value.is_cpu:
            if may_sync and not value.is_meta:
                _number(name, value.item(), bound, False)
            return value  # type: ignore[no-any-return]
        value = value.item()
    arguments.check(OP, name, value, (int, float), "a number or a tensor")
    if not 0 <= value < bound:
        if name in ("lr", "weight_decay") and -_ROUND_OFF < value < 0:
            return 0.0
        wanted = "at least 0 and " + ("below 1" if bound == 1 else "finite")
        raise ValueError(f"torchops.{OP}: {name} must be {wanted}, got {value}")
    return float(value)


def check_kind(name: str, p: Tensor) -> None:
    if p.layout != torch.strided:
        raise TypeError(
            f"torchops.{OP}: {name} must be dense, got layout {p.layout}; "
            "torch.optim.SparseAdam takes sparse gradients"
        )
    if p.dtype not in FLOATS:
        raise TypeError(
            f"torchops.{OP}: {name} must be float16, bfloat16, float32 or float64, got {p.dtype}"
        )


def check_parameter(name: str, p: Tensor) -> None:
    check_kind(name, p)
    if any(placement.is_partial() for placement in getattr(p, "placements", ())):
        raise ValueError(f"torchops.{OP}: {name} must not be partial, got {p.placements}")  # type: ignore[attr-defined]


def check_with_gradient(place: int, p: Any) -> None:
    check_parameter(f"parameter {place}", p)
    check_kind(f"the gradient of parameter {place}", p.grad)


def scalar_on(device: torch.device, dtype: torch.dtype, x: Tensor) -> Tensor:
    x = x.reshape(()) if x.dim() else x
    return x.to(device, dtype, non_blocking=device.type == "cuda")


def moment_dtype(group: Group, p: Tensor) -> torch.dtype:
    """Returns the moments' dtype. Squared gradients underflow float16, so that gets float32."""
    return group["state_dtype"] or (torch.float32 if p.dtype == torch.float16 else p.dtype)


def check_group(group: Group, first: int, quantises: bool) -> None:
    """Checks a group. `first` is its first parameter's place. Frozen ones may be of any kind."""
    numbers(group, may_sync=True)
    if quantises and (dtype := group["state_dtype"]) is not None:
        raise TypeError(
            f"torchops.{OP}8bit: a group must have no state_dtype, since the moments are bytes, "
            f"got {dtype}"
        )
    places: dict[int, int] = {}
    for place, p in enumerate(group["params"], first):
        if p.requires_grad:
            check_parameter(f"parameter {place}", p)
        if places.setdefault(id(p), place) != place:
            raise ValueError(
                f"torchops.{OP}: params must hold each parameter once, but {place} is "
                f"{places[id(p)]} again; dict.fromkeys(params) drops the repeats"
            )
