"""linear_loss, and the checks of a linear layer's tensors that it shares with cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import FLOATS
from torchops._loss import chunks, tracing
from torchops._ops.transform import checked, transform

Reduction = Literal["mean", "sum", "none"]


def linear_loss(
    fn: Callable[..., Tensor],
    input: Tensor,
    linear_weight: Tensor,
    *args: Any,
    linear_bias: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Computes and reduces ``fn(F.linear(input, linear_weight, linear_bias), *args)`` in chunks.

    `fn` is a function for `transform` that gives one value for each row. A tensor in `args` whose
    shape begins with the leading shape of `input` is split into the same chunks. No tensor in
    `args` gets a gradient.
    """
    op = "linear_loss"
    arguments.check(op, "fn", fn, Callable, "callable")  # type: ignore[arg-type]
    layer = LinearOperands(op, input, linear_weight, linear_bias, reduction)
    fn_args, per_token = list(checked(fn, (input, *args), {})[0][1:]), []
    for index, x in enumerate(args):
        if not isinstance(x, Tensor):
            continue
        layer.check_operand(f"args[{index}]", x)
        if x.dim() and x.shape[: len(layer.leading)] == layer.leading and x.dim() <= input.dim():
            fn_args[index] = x.reshape(layer.tokens, *x.shape[len(layer.leading) :])
            per_token.append(fn_args[index])
        elif x.numel() == 1 or (x.dim() and x.numel() == x.shape[-1] == layer.classes):
            fn_args[index] = x.reshape(x.shape[-1:] if x.numel() > 1 else ())
        else:
            raise ValueError(
                f"torchops.{op}: args[{index}] must hold one value, one for each of "
                f"{layer.classes} classes, or a value or a row for each token of shape "
                f"{tuple(layer.leading)}, got shape {tuple(x.shape)}; expand it"
            )
    return layer.reduced(layer.token_losses(fn, fn_args, per_token, layer.classes))


class LinearOperands:
    """The checked arguments of a linear layer under a loss.

    Attributes:
        dtype: the logits' dtype, which autocast may decide.
        width: the length of a row of logits: the number of classes, plus padding for cuBLAS.
    """

    def __init__(
        self, op: str, input: Tensor, weight: Tensor, bias: Tensor | None, reduction: str
    ) -> None:
        self._op, self._input, self._weight, self._bias = op, input, weight, bias
        self._reduction = reduction
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(
                f"torchops.{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
            )
        named = {"input": input, "linear_weight": weight}
        for name, x in (named if bias is None else named | {"linear_bias": bias}).items():
            self.check_operand(name, x)
            if x.dtype not in FLOATS:
                raise TypeError(
                    f"torchops.{op}: {name} must be float16, bfloat16, float32 or float64, got "
                    f"{x.dtype}"
                )
            if product_dtype(x) != product_dtype(input):
                raise TypeError(
                    f"torchops.{op}: {name} must have the input's dtype {input.dtype}, "
                    f"got {x.dtype}"
                )
        if weight.dim() != 2 or not weight.shape[0] or input.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"torchops.{op}: linear_weight must be (classes, features), with at least one "
                f"class and the last size of input {tuple(input.shape)}, got {tuple(weight.shape)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(
                f"torchops.{op}: linear_bias must have shape ({weight.shape[0]},), got "
                f"{tuple(bias.shape)}"
            )
        self.leading, self.classes = input.shape[:-1], weight.shape[0]
        self.tokens, self.dtype = math.prod(self.leading), product_dtype(input)
        self.width = chunks.padded_width(weight)

    def check_operand(self, name: str, x: Any) -> None:
        arguments.check_tensor(self._op, name, x)
        if arguments.has_dtensor(x):
            raise TypeError(
                f"torchops.{self._op}: {name} must be an ordinary tensor, got a DTensor; pass its "
                "full_tensor()"
            )
        if x.device != self._input.device and not arguments.is_cpu_scalar(x):
            raise ValueError(
                f"torchops.{self._op}: {name} must be on the input's device {self._input.device}, "
                f"got {x.device}"
            )

    def token_losses(
        self,
        fn: Callable[..., Tensor],
        args: Sequence[Any],
        per_token: list[Tensor],
        width: int,
        find_kept: Callable[[], Tensor | None] | None = None,
    ) -> Tensor:
        """Returns each token's loss, as a 1-d tensor.

        `fn` gets rows of `width` logits, and must give 0 for a token that `find_kept` leaves out.
        """
        input = self._input.reshape(self.tokens, self._weight.shape[1])
        if _torch.are_transforms_active() or _torch.is_in_dual_level():
            # torch.func and forward-mode AD have rules for these operators, but not for the chunks.
            logits = F.pad(F.linear(input, self._weight, self._bias), (0, width - self.classes))
            return transform(fn, logits, *args).flatten()
        # `fn` is traced on placeholder logits. They require grad as the real ones would; otherwise
        # the backward of an autograd.Function in `fn` would not be traced.
        tensors, shape = (input, self._weight, self._bias), (self.tokens, width)
        tracked = [x for x in tensors if x is not None and x.requires_grad]
        if torch.compiler.is_dynamo_compiling() or _torch.has_own_dispatch(input):
            logits = [*tracked, input][0][:0].sum(dtype=self.dtype).expand(shape)
            find_kept = None
        else:
            logits = input.new_empty_strided(shape, (0, 0), dtype=self.dtype)
            logits.requires_grad_(bool(tracked) and torch.is_grad_enabled())
        is_summed = self._reduction != "none"
        call = tracing.LossCall(*tensors, logits, per_token, find_kept, is_summed)
        return tracing.token_losses(fn, tuple(args), call)

    def reduced(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Applies the reduction. A mean divides by the sum of the tokens' `weights`, if given."""
        if self._reduction == "none":
            return losses.reshape(self.leading)
        if self._reduction == "mean" and weights is None:
            return losses.mean()
        if self._reduction == "mean" and weights is not None:
            return losses.sum() / weights.sum(dtype=losses.dtype)
        return losses.sum()


def product_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which F.linear would multiply `x`, under the current autocast."""
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
