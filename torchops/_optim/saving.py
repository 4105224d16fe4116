"""Hooks around Optimizer's state_dict and load_state_dict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import name_of
from torchops._optim import settings
from torchops._optim.settings import OP, Group
from torchops._optim.step import MOMENTS


@dataclass(frozen=True)
class _Sealed:
    """A parameter's state, in a form that torch does not convert to the parameter's dtype."""

    state: dict[str, Any]


def to_save(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch.distributed.checkpoint takes no dtype as a value, and torch.load no NumPy number."""
    for group in saved["param_groups"]:
        dtype = group["state_dtype"]
        group.update(state_dtype=dtype and name_of(dtype), seed=settings.seed(group))
        for number in group["params"] if group["amsgrad"] else ():
            if (own := saved["state"].get(number)) and MOMENTS[2] not in own:
                saved["state"][number] = own | {MOMENTS[2]: torch.zeros_like(own[MOMENTS[1]])}


def to_load(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The last hook before loading. torch then reports groups that do not match."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group, own in zip(groups, optimizer.param_groups, strict=False):
        if "betas" not in group:
            raise ValueError(f"torchops.{OP}: state_dict must be AdamW's, got one without betas")
        if not group.get("decoupled_weight_decay", True) and group.get("weight_decay"):
            raise ValueError(
                f"torchops.{OP}: state_dict must be AdamW's, got one whose weight decay is not "
                "decoupled, as torch.optim.Adam saves"
            )
        group |= {name: own[name] for name in optimizer.defaults if name not in group}
        dtype = own["state_dtype"] or group["state_dtype"]
        group["state_dtype"] = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    numbers = {number for group in groups for number in group["params"]}
    state = {at: _Sealed(x) if at in numbers else x for at, x in saved["state"].items()}
    return saved | {"state": state, "param_groups": groups}


def unsealed(loaded: dict[str, Any]) -> dict[str, Any]:
    """The optimizer has not changed yet, so this may still refuse it."""
    members = ((group, p) for group in loaded["param_groups"] for p in group["params"])
    for group in loaded["param_groups"]:
        settings.numbers(group)
    for place, (group, p) in enumerate(members):
        if isinstance(sealed := loaded["state"].get(p), _Sealed):
            loaded["state"][p] = _fitted(sealed.state, group, p, place) if sealed.state else {}
    return loaded


def _fitted(saved: dict[str, Any], group: Group, p: Tensor, place: int) -> dict[str, Any]:
    state = dict(saved)
    for name in ("step", *MOMENTS[: 2 + bool(group["amsgrad"])]):
        if name not in saved:
            raise ValueError(f"torchops.{OP}: state_dict has no {name!r} for parameter {place}")
    for name in filter(saved.__contains__, MOMENTS):
        if saved[name].shape != p.shape:
            raise ValueError(
                f"torchops.{OP}: state_dict must give parameter {place} an {name} of shape "
                f"{tuple(p.shape)}, got {tuple(saved[name].shape)}"
            )
        state[name] = saved[name].to(p.device, settings.moment_dtype(group, p))
    device = p.device if group["capturable"] else "cpu"
    state["step"] = torch.as_tensor(saved["step"]).to(device, torch.float32).reshape(())
    return state
