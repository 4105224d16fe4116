"""torchops.linear, which multiplies by a Quantized record, on float8 tensor cores if it can."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import FLOATS
from torchops._interop.operators import define
from torchops._ops import quantized_fields, scaled_mm
from torchops._ops.quantisation import decode
from torchops._ops.quantized_fields import QuantizedFields
from torchops._quantized import Quantized
from torchops._trace import names, tracer_mode

_DTYPE_NAMES = "torch.float16, torch.bfloat16, torch.float32 or torch.float64"


def linear(
    input: Tensor | Quantized,
    weight: Quantized,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns ``input @ weight.T + bias``, computed on the values that the records decode to.

    Two float8 records use the float8 tensor cores, where the GPU can apply their scales.

    Args:
        input: a tensor of shape (..., K), or a Quantized in any format.
        weight: a Quantized of shape (N, K), in any format. The backward keeps only this.
        bias: a tensor of shape (N,). It gets a gradient, as a tensor `input` does.
        dtype: the result's dtype. The default is that of a tensor `input`, or else bfloat16.
    """
    if tracer_mode.current_unless_compiling():
        raise names.refused("calls torchops.linear", "multiply outside, and pass the product")
    try:
        w = quantized_fields.fields("linear", "weight", weight)
        if not isinstance(input, Tensor):
            arguments.check("linear", "input", input, Quantized, "a tensor or a torchops.Quantized")
            x = quantized_fields.fields("linear", "input", input)
        if bias is not None:
            arguments.check_tensor("linear", "bias", bias, "a tensor or None")
    except TypeError:
        if arguments.has_fx_proxy(input, weight, bias):
            return arguments.as_fx_leaf(linear, input, weight, bias, dtype=dtype)  # type: ignore[no-any-return]
        raise
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"torchops.linear: dtype must be {_DTYPE_NAMES}, got {dtype!r}")
    if isinstance(input, Tensor):
        return _of_tensor(input, w, bias, dtype or input.dtype)

    dtype, route = dtype or torch.bfloat16, _route([x, w], bias)
    # The operator has no argument for a zero point.
    if route == "composite" or x.zero_point is not None or w.zero_point is not None:
        return _decoded_product(x, w, bias, dtype)
    if route == "operator":
        flat = (*_flat("input", x), *_flat("weight", w))
        return torch.ops.torchops.linear.default(bias, *flat, dtype)  # type: ignore[no-any-return]
    return _product(x, w, bias, dtype)


def _route(records: list[QuantizedFields], *others: Tensor | None) -> str:
    """Tells whether a call runs as the "composite" of torch calls, as an "operator" or "direct"."""
    parts = [y for q in records for y in (q.data, q.scale, q.tensor_scale, q.zero_point)]
    tensors, is_recorded = [y for y in parts if isinstance(y, Tensor)], torch.is_grad_enabled()
    if is_recorded and any(each.requires_grad for each in tensors):
        raise RuntimeError(
            "torchops.linear has no derivative for input or weight where that is a Quantized: "
            "detach its tensors, or call it under torch.no_grad()"
        )
    tensors += [y for y in others if y is not None]
    is_traced = is_dynamo_compiling() or any(map(_torch.has_own_dispatch, tensors))
    # The operators have no rule for vmap, forward-mode AD or DTensor.
    if (
        _torch.are_transforms_active()
        or (is_traced and arguments.has_dtensor(*tensors))
        or _torch.is_in_dual_level()
    ):
        return "composite"
    is_tracked = is_recorded and any(each.requires_grad for each in tensors)
    return "operator" if is_traced or is_tracked else "direct"


def _of_tensor(x: Tensor, w: QuantizedFields, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if x.dtype not in FLOATS:
        raise TypeError(f"torchops.linear: input must be {_DTYPE_NAMES}, got {x.dtype}")
    _check_operands(x, quantized_fields.decoded_shape(w), w.data.device, bias)
    compute = torch.promote_types(x.dtype, dtype)
    x, bias = x.to(compute), None if bias is None else bias.to(compute)
    if _route([w], x, bias) != "operator":
        return _weight_only(x, bias, w).to(dtype)
    flat = (*_flat("weight", w), w.zero_point)
    return _weight_only_operator(x, bias, *flat, False).to(dtype)  # type: ignore[no-any-return]


def _weight_only(
    x: Tensor, bias: Tensor | None, w: QuantizedFields, is_transposed: bool = False
) -> Tensor:
    weight = _decoded("weight", w, x.dtype)
    with arguments.without_autocast(x):
        return torch.nn.functional.linear(x, weight.t() if is_transposed else weight, bias)


def _product(
    x: QuantizedFields, w: QuantizedFields, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiplies on the float8 tensor cores where they apply, and otherwise dequantises first."""
    gpu, y = scaled_mm.gpu_of(x.data.device), None
    if gpu and scaled_mm.takes(gpu, x, w, dtype):
        x, w = _checked("input", x), _checked("weight", w)
        _check_operands(x.data, w.data.shape, w.data.device, bias)
        y = scaled_mm.linear(gpu, x, w, bias, dtype)
    if y is None:
        y = _decoded_product(x, w, bias, dtype)
    elif x.data.dim() != 2:
        y = y.view(*x.data.shape[:-1], y.shape[1])
    # Autograd forbids writing in place to a view that was made without it.
    return y.detach()


def _decoded_product(
    x: QuantizedFields, w: QuantizedFields, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Dequantises both operands, and multiplies them with F.linear."""
    # Operands in float16 could overflow or vanish where the result does not. bfloat16 has the range
    # of float32, but only the GPU is sure to multiply it faster.
    is_wide_enough = dtype == torch.float64 or (dtype == torch.bfloat16 and x.data.is_cuda)
    compute = dtype if is_wide_enough else torch.float32
    input, weight = _decoded("input", x, compute), _decoded("weight", w, compute)
    _check_operands(input, weight.shape, weight.device, bias)
    operands = (input, weight, None if bias is None else bias.to(compute))
    with arguments.without_autocast(input):
        return torch.nn.functional.linear(*operands).to(dtype)


def _decoded(name: str, q: QuantizedFields, dtype: torch.dtype) -> Tensor:
    try:
        return decode(q, dtype)
    except (TypeError, ValueError) as error:
        raise _renamed(error, name) from None


def _renamed(error: Exception, name: str) -> Exception:
    """Rewrites an error of `dequantize` so that it names `linear` and its argument."""
    message = str(error).replace("dequantize: q.", "dequantize: ")
    return type(error)(message.replace("dequantize: ", f"linear: {name}."))


def _checked(name: str, q: QuantizedFields) -> QuantizedFields:
    """Makes the checks of `dequantize` without decoding, and gives the scale its usual shape."""
    if not quantized_fields.needs_no_rearranging(q):
        try:
            q = quantized_fields.arranged(q)
        except ValueError as error:
            raise _renamed(error, name) from None
    data, scale = q.data, q.scale
    if q.tensor_scale is not None or (
        scale.device != data.device and not arguments.is_cpu_scalar(scale)
    ):
        _decoded(name, q, torch.float32)  # This call raises the error for either fault.
    _check_metadata(name, data.shape, data.dtype, scale.shape, scale.dtype, *q[2:])
    return q


@functools.lru_cache(maxsize=1024)
def _check_metadata(
    name: str,
    data_shape: torch.Size,
    data_dtype: torch.dtype,
    scale_shape: torch.Size,
    scale_dtype: torch.dtype,
    *options: Any,
) -> None:
    """Runs the checks of `dequantize` on meta tensors. The cache skips those that have passed."""
    data = torch.empty(data_shape, dtype=data_dtype, device="meta")
    scale = torch.empty(scale_shape, dtype=scale_dtype, device="meta")
    _decoded(name, QuantizedFields(data, scale, *options), torch.float32)


def _check_operands(
    input: Tensor, shape: Sequence[int], device: torch.device, bias: Tensor | None
) -> None:
    """Checks the input and the bias against the weight's decoded shape and its device."""
    if len(shape) != 2:
        raise ValueError(
            f"torchops.linear: weight must have 2 dimensions, got shape {tuple(shape)}"
        )
    n, k = shape
    if input.dim() == 0 or input.shape[-1] != k:
        raise ValueError(
            f"torchops.linear: input must have shape (..., {k}) for a weight of shape {(n, k)}, "
            f"got {tuple(input.shape)}"
        )
    for name, at in (("weight", device), ("bias", input.device if bias is None else bias.device)):
        if at != input.device:
            raise ValueError(f"torchops.linear: {name} must be on device {input.device}, got {at}")
    if bias is not None and bias.dtype not in FLOATS:
        raise TypeError(f"torchops.linear: bias must be {_DTYPE_NAMES}, got {bias.dtype}")
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"torchops.linear: bias must have shape ({n},), got {tuple(bias.shape)}")


# The rest defines the operators, so that a graph holds a whole call as one. For two records, the
# layouts for cuBLAS depend on addresses and on storage outside a view, and a compiler preserves
# neither. For a tensor, a compiler could keep the decoded weight for the backward.


def _flat(name: str, q: QuantizedFields) -> tuple[Any, ...]:
    """Returns a record's fields as arguments of the operator."""
    factor = q.tensor_scale
    if factor is not None:
        factor = arguments.scale_tensor("linear", f"{name}.tensor_scale", factor)
    return q.data, q.scale, q.format, q.block, factor, q.scale_layout


def _unflat(
    bias: Tensor | None, *args: Any
) -> tuple[QuantizedFields, QuantizedFields, Tensor | None, torch.dtype]:
    """Rebuilds the arguments of `_product` from those of the operator."""
    *fields, dtype = (tuple(each) if isinstance(each, list) else each for each in args)
    half = len(fields) // 2
    return QuantizedFields(*fields[:half]), QuantizedFields(*fields[half:]), bias, dtype  # type: ignore[arg-type, return-value]


def _kernel(*args: Any) -> Tensor:
    return _product(*_unflat(*args))


def _fake(*args: Any) -> Tensor:
    y = _decoded_product(*_unflat(*args))
    return y.new_empty(y.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("torchops.linear has no derivative for input or weight")
    ctx.bias_dtype = inputs[0].dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return bias_gradient(_rows(grad), ctx.bias_dtype), *[None] * (len(ctx.needs_input_grad) - 1)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def bias_gradient(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """As a transform, this takes less than half the time of torch's sum."""
    return dy.sum(0, dtype=torch.promote_types(dy.dtype, dtype)).to(dtype)


def _weight_only_kernel(x: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    *fields, is_transposed = (tuple(each) if isinstance(each, list) else each for each in args)
    y = _weight_only(x, bias, QuantizedFields(*fields), bool(is_transposed))  # type: ignore[arg-type]
    return y.contiguous().detach()


def _weight_only_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if any(ctx.needs_input_grad[2:]):
        raise RuntimeError("torchops.linear has no derivative for a quantised weight")
    data, scale, ctx.format, ctx.block, factor, ctx.layout, zero_point, ctx.is_transposed = inputs[
        2:
    ]
    ctx.save_for_backward(data, scale, factor, zero_point)


def _weight_only_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, scale, factor, zero_point = ctx.saved_tensors
    weight = (data, scale, ctx.format, ctx.block, factor, ctx.layout, zero_point)
    for_input, for_bias, *others = ctx.needs_input_grad
    return (
        _weight_only_operator(grad, None, *weight, not ctx.is_transposed) if for_input else None,
        bias_gradient(_rows(grad), grad.dtype) if for_bias else None,
        *[None] * len(others),
    )


_RECORD = (
    "Tensor {0}_data, Tensor {0}_scale, str {0}_format, int[]? {0}_block, "
    "Tensor? {0}_tensor_scale, str {0}_scale_layout"
)
define(
    "linear",
    f"(Tensor? bias, {_RECORD.format('input')}, {_RECORD.format('weight')}, ScalarType dtype)"
    " -> Tensor",
    _kernel,
    _fake,
    (_setup_context, _backward),
)
_weight_only_operator = define(
    "weight_only_linear",
    f"(Tensor input, Tensor? bias, {_RECORD.format('weight')}, Tensor? weight_zero_point, "
    "bool is_transposed) -> Tensor",
    _weight_only_kernel,
    _weight_only_kernel,
    (_weight_only_context, _weight_only_backward),
)
