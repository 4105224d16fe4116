"""Optimizers whose step is a few launches, and can round stochastically."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchops import _torch
from torchops._optim import saving as _saving
from torchops._optim import settings as _settings
from torchops._optim import trainer as _trainer
from torchops._optim.clipping import Clipper as _Clipper
from torchops._optim.random_state import RandomState as _RandomState
from torchops._optim.step import OptimizerStep as _OptimizerStep

__all__ = ["AdamW", "AdamW8bit", "for_trainer"]


class AdamW(torch.optim.Optimizer):
    """torch.optim.AdamW with stochastic rounding, for models that train wholly in bfloat16.

    A step computes in float32, or in float64 for float64 parameters. `foreach` is ignored, and
    `fused` only lets a GradScaler leave its work to the step. The arguments below, but the last,
    may also be set for each group.

    Args:
        rounding: how narrower parameters and moments are stored: "stochastic" or "nearest".
        seed: seeds the random bits, which also depend on the initial weights and gradients.
        state_dtype: the moments' dtype: bfloat16, float32 or float64. By default it is the
            parameter's, but float32 for float16.
        max_grad_norm: takes the step that follows `clip_grad_norm_` over all groups, without
            changing the gradients. A norm that is not finite skips the step.

    Attributes:
        max_grad_norm: may be changed between steps. It is not part of the state_dict.
        grad_norm: the last step's norm before clipping, as a 0-d tensor; or None without clipping.
    """

    _quantises = False
    # These serve an optimizer that is unpickled, which never runs __init__.
    max_grad_norm: float | None = None
    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rounding: Literal["nearest", "stochastic"] = "stochastic",
        seed: int = 0,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
            "rounding": rounding,
            "seed": seed,
            "state_dtype": state_dtype,
        }
        _settings.numbers(defaults, may_sync=True)
        self.max_grad_norm = _settings.max_grad_norm(max_grad_norm)
        self._random = _RandomState()
        super().__init__(params, defaults)

    @functools.cached_property
    def _clipper(self) -> _Clipper:
        return _Clipper()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler leaves unscaling and skipping to the step.

        Lightning then refuses to clip, and accelerate cannot see a skipped step. So this holds only
        with `fused`, as in torch, and where the scaler cannot do that work: it refuses to unscale
        float16 gradients, and it cannot wait for the GPU in a CUDA graph.
        """
        groups = self.param_groups
        if self.defaults["fused"] or any(group["capturable"] for group in groups):
            return True
        grads = (p.grad for group in groups for p in group["params"])
        return any(grad is not None and grad.dtype == torch.float16 for grad in grads)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            first = sum(len(group["params"]) for group in self.param_groups[:-1])
            _settings.check_group(param_group, first, self._quantises)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @_torch.outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the result of `closure`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            found_inf, scale = (getattr(self, name, None) for name in ("found_inf", "grad_scale"))
            limit = _settings.max_grad_norm(self.max_grad_norm)
            step = _OptimizerStep(
                self.state, self._random, found_inf, scale, limit, self._quantises
            )
            step.run(self.param_groups, self._clipper)
            self.grad_norm = step.grad_norm
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as torch's AdamW does, plus rounding, seed and state_dtype by group."""
        to_save = functools.partial(_saving.to_save, self._random)
        with self.register_state_dict_post_hook(to_save, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this optimizer or of torch's AdamW. Moments convert to `state_dtype`."""
        to_load = functools.partial(_saving.to_load, self._quantises)
        with self.register_load_state_dict_pre_hook(to_load):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        random = {"_salts": dict(self._random.salts), "_steps": self._random.count()}
        return super().__getstate__() | random | {"max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_saving.restore_state(state, self._quantises))


class AdamW8bit(AdamW):
    """AdamW that holds each moment in a byte, with a scale for each block of 64 elements.

    Parameters of under 4096 elements, and float64 ones, keep AdamW's moments. The bytes always
    round stochastically, whatever `rounding` is. `state_dict` gives the moments as bfloat16, which
    holds them exactly, so it loads into the other optimizers, and they into this one.
    """

    _quantises = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rounding: Literal["nearest", "stochastic"] = "stochastic",
        seed: int = 0,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            rounding=rounding,
            seed=seed,
            max_grad_norm=max_grad_norm,
        )


def for_trainer(
    args: Any, optimizer: type[torch.optim.Optimizer] = AdamW, **settings: Any
) -> tuple[type[torch.optim.Optimizer], MutableMapping[str, Any]]:
    """Returns the `optimizer_cls_and_kwargs` argument for a transformers Trainer.

    Args:
        args: the Trainer's TrainingArguments, which give the rate, betas, eps and weight decay.
        optimizer: the optimizer's class.
        settings: further arguments of the optimizer, such as `state_dtype`. They override `args`.
    """
    return optimizer, _trainer.keywords(args, optimizer, settings)
