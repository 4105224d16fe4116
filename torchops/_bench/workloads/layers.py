"""The layers that several suites time, each as a formula, as torch's operator, and in Liger."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_EPS = 1e-6


@dataclass(frozen=True)
class Layer:
    """The implementations of one layer.

    Attributes:
        formula: the function that `transform` and torch.compile are given.
        weights: how many arguments follow the input. Each is as long as a row.
        built_in: torch's own operator for the layer, if it has one.
        liger: Liger's kernel for the layer, if it has one.
        is_linear: whether its backward need not read the inputs that get gradients.
    """

    formula: Callable[..., Any]
    weights: int = 0
    built_in: Callable[..., Any] | None = None
    liger: Callable[..., Any] | None = None
    is_linear: bool = False

    @property
    def eager(self) -> Callable[..., Any]:
        """The best stock call, which is torch's own operator if it has one."""
        return self.built_in or self.formula


def _liger(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS) * weight).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + _EPS)
    return (centred * scale * weight + bias).to(x.dtype)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(1) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(1)

    return turned(q), turned(k)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


RMS_NORM = Layer(
    rms_norm,
    1,
    lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, _EPS),
    lambda x, weight: _liger("rms_norm", "LigerRMSNormFunction")(x, weight, _EPS),
)
LAYER_NORM = Layer(
    layer_norm,
    2,
    lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, _EPS),
    lambda *args: _liger("layer_norm", "LigerLayerNormFunction")(*args, _EPS),
)
SOFTMAX = Layer(
    lambda x: x.softmax(-1), liger=lambda x: _liger("softmax", "LigerSoftmaxFunction")(x)
)
BIAS_GELU = Layer(lambda x, bias: F.gelu(x + bias), 1)
ROTARY = Layer(
    rotary, liger=lambda *args: _liger("rope", "LigerRopeFunction")(*args), is_linear=True
)
# Liger's kernel for two tensors would first copy each half of the packed one.
SWIGLU = Layer(swiglu, liger=lambda x: _liger("swiglu", "LigerFusedGateUpSiLUMulFunction")(x))
