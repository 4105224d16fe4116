"""F.linear with float8 products, as operators that torch.compile can also call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from torchops import _torch
from torchops._float8 import copies, encoding, limits, products
from torchops._float8.encoding import FORMAT, TOKEN_MULTIPLE, Encoded
from torchops._interop.operators import define
from torchops._ops.linear import bias_gradient
from torchops._program.swizzle import ceil_div


def float8_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A call that float8 does not speed up, or cannot take, is that of F.linear."""
    dtype = _product_dtype(input, weight, bias)
    is_frozen = not weight.requires_grad
    tokens = input.numel() // weight.shape[-1] if dtype else 0
    if not (dtype and limits.pays(input.device, tokens, weight.shape, is_frozen)):
        return F.linear(input, weight, bias)
    is_compiling = torch.compiler.is_compiling()
    encoded = _encode(input.detach()) if is_compiling else copies.of_input(input, weight, _encode)
    return _linear(input, weight, bias, *encoded, is_frozen, dtype)  # type: ignore[no-any-return]


def _product_dtype(input: Any, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """Returns the dtype of F.linear's result, if the operands are plain ones that fit together."""
    operands = (input, weight) if bias is None else (input, weight, bias)
    if _torch.are_transforms_active() or _torch.is_in_dual_level():
        return None
    for x in operands:
        if type(x) not in (Tensor, Parameter) or x.is_nested or x.layout != torch.strided:
            return None
        if x.dtype not in limits.DTYPES or x.device != input.device or x.is_meta:
            return None
    if input.dim() < 2 or weight.dim() != 2 or input.shape[-1] != weight.shape[1]:
        return None
    if not weight.numel() or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    return input.dtype if all(x.dtype == input.dtype for x in operands) else None


def _encode_kernel(input: Tensor) -> tuple[Tensor, Tensor]:
    (x,) = encoding.of_tensor(input).run()
    return x.data, x.scale


def _encode_fake(input: Tensor) -> tuple[Tensor, Tensor]:
    width = input.shape[-1]
    count = ceil_div(input.numel() // width, TOKEN_MULTIPLE) * TOKEN_MULTIPLE
    data = input.new_empty(count, width, dtype=FORMAT.data)
    return data, input.new_empty(count, 1, dtype=torch.float32)


def _linear_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`input` gives only the shape, and receives the gradient."""
    data, scale, is_frozen, dtype = rest
    with torch.no_grad():
        return products.forward(
            Encoded(input.shape, None, data, scale), weight, bias, is_frozen, dtype
        )


def _linear_fake(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]), dtype=rest[-1])


def _backward_kernel(grad: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """Returns the input's gradient if it has a dtype, and the weight's if it has `data`."""
    data, scale, is_frozen, dtype = rest
    (dy,), grads = encoding.of_tensor(grad).run(), []
    if dtype is not None:
        grads.append(products.input_gradient(dy, weight, is_frozen, dtype))
    if data is not None:
        grads.append(products.weight_gradient(dy, data, scale, weight.dtype))
    return grads


def _backward_fake(grad: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    data, _, _, dtype = rest
    grads = [grad.new_empty((*grad.shape[:-1], weight.shape[1]), dtype=dtype)] * (dtype is not None)
    return grads + [weight.new_empty(weight.shape)] * (data is not None)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, bias, data, scale, ctx.is_frozen, _ = inputs
    ctx.save_for_backward(weight, *((data, scale) if ctx.needs_input_grad[1] else (None, None)))
    ctx.dtypes = (input.dtype, None if bias is None else bias.dtype)


def _backward(ctx: Any, grad: Tensor) -> Any:
    products.refuse_second_derivative()
    for_input, for_weight, for_bias = (*ctx.needs_input_grad, False)[:3]
    of_input = of_weight = of_bias = None
    if for_input or for_weight:
        dtype = ctx.dtypes[0] if for_input else None
        weight, data, scale = ctx.saved_tensors

        def gradients(one: Tensor) -> Any:
            return _linear_backward(one, weight, data, scale, ctx.is_frozen, dtype)

        is_batched = _torch.has_batched_gradients()
        grads = _torch.for_each_gradient(gradients, grad) if is_batched else gradients(grad)
        of_input, of_weight = grads[0] if for_input else None, grads[-1] if for_weight else None
    if for_bias:
        of_bias = bias_gradient(grad.reshape(-1, grad.shape[-1]), ctx.dtypes[1])
    return (of_input, of_weight, of_bias, *[None] * 4)[: len(ctx.needs_input_grad)]


_encode = define(
    "_float8_encode",
    "(Tensor input) -> (Tensor, Tensor)",
    _encode_kernel,
    _encode_fake,
)
_linear = define(
    "_float8_linear",
    "(Tensor input, Tensor weight, Tensor? bias, Tensor data, Tensor scale, "
    "bool is_frozen, ScalarType dtype) -> Tensor",
    _linear_kernel,
    _linear_fake,
    (_setup_context, _backward),
)
_linear_backward = define(
    "_float8_linear_backward",
    "(Tensor grad, Tensor weight, Tensor? data, Tensor? scale, bool is_frozen, "
    "ScalarType? dtype) -> Tensor[]",
    _backward_kernel,
    _backward_fake,
)
