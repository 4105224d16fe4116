"""Lowers one torch call on proxies to primitives, or refuses it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import STORAGE_ONLY, STORED_AS, compute_type, is_narrow_float
from torchops._program.graph import Value
from torchops._program.nodes import Node
from torchops._torch import tree_leaves
from torchops._trace import (
    argument_checks,
    axis_calls,
    casts,
    functions,
    names,
    promotion,
    proxy_number,
    quantisation,
    views,
)
from torchops._trace.functions import FUNCTIONS
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState

_FLAGS = ("inplace", "training", "equal_nan")
_WIDE_FLOATS = (torch.float32, torch.float64)
_OPERANDS = (Tensor, *arguments.NUMBERS)
_WITHOUT_GRADIENT = ("detach", "zeros_like", "ones_like", "full_like")
# For these functions, the operands decide the result's strides in this order, not the parameters'.
_LAYOUT_ORDERS = {"rsub": (1, 0), "nan_to_num": (0,), "full_like": (0,)}

# Gives a half-precision operand's value as a call is to see it. None leaves the value unrounded.
_Rounding = Callable[[ProxyTensor], Value] | None


def scalar_factory(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Returns the number and dtype of a call such as torch.tensor(0.5); None for other calls."""
    if name not in names.SCALAR_FACTORIES or not args or kwargs.get("requires_grad"):
        return None
    number, dtype = args[0], kwargs.get("dtype")
    if name in ("zeros", "ones", "full"):
        is_scalar = isinstance(args[0], tuple | list) and not args[0]
        fill = args[1] if len(args) > 1 else kwargs.get("fill_value", float(name == "ones"))
        number = fill if is_scalar else None
    elif name == "scalar_tensor":
        dtype = dtype or torch.get_default_dtype()
    return (number, dtype) if isinstance(number, arguments.NUMBERS) else None


def record(
    state: TraceState, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> OpResult | Sequence[OpResult] | Tensor:
    """Adds a call to the graph, and returns its results.

    A Tensor is returned where the call is a no-op that gives back its operand.
    """
    if kwargs.pop("out", None) is not None:
        raise names.refused(f"passes out= to {name}", "return the value; transform takes out=")
    if name in ("torchops::quantize", "torchops::dequantize"):
        return getattr(quantisation, name.partition("::")[2])(state, *args, **kwargs)  # type: ignore[no-any-return]
    if name == "view" and isinstance(dtype := [*args, *kwargs.values()][-1], torch.dtype):
        return _view(state, args[0], dtype)
    for operand in tree_leaves((args, kwargs)):
        if isinstance(operand, Tensor) and operand.dtype in STORAGE_ONLY:
            raise TypeError(
                f"torchops.transform: fn calls {name} on {operand.dtype}, which it can only "
                "return, dequantize, or view as torch.uint8"
            )
    if name in ("torchops::cast", "torchops::convert_halfs"):
        if name.endswith("halfs"):
            func(state.example(args[0]), args[1])  # torch checks the dtypes.
        return _cast(state, *args, **kwargs)
    if name in names.CONVERSIONS:
        return _conversion(state, name, func, args, kwargs)
    if name == "data" or (name == "view_as" and args[0] is args[-1] and not kwargs):
        x = state.proxy(args[0])
        x.is_aliased = True
        value = x.value.with_derivatives(None, None) if name == "data" else x.value
        return OpResult.like(x, value, differentiable=name != "data", is_aliased=True)

    call_args = [*args, *kwargs.values()]
    is_on_axes = axis_calls.has(name, call_args)
    call = names.Call(name) if is_on_axes else _resolve(name, call_args)
    in_place = call.in_place or kwargs.get("inplace")
    target = state.find(args[0] if args else kwargs["input"]) if in_place else None
    changes_nothing = name == "dropout" and not kwargs.get("training", True)
    if in_place and (target is None or target.is_aliased) and not changes_nothing:
        raise names.refused(
            f"changes an argument, or a tensor with an alias, in place, with {name}",
            "compute a new value, and to update an argument pass it as out=",
        )
    check_device(state, name, [kwargs.pop("device", None)])
    memory_format = None if is_on_axes else kwargs.pop("memory_format", None)
    if is_on_axes:
        kwargs.pop("inplace", None)
        op_result = axis_calls.record(state, name, args, kwargs)
    else:
        op_result = _elementwise(state, call, func, args, kwargs)
    if not isinstance(op_result, OpResult):
        return op_result  # type: ignore[no-any-return]
    op_result.layout = views.in_format(state, op_result, memory_format)
    if call.entry == "positive":
        return args[0] if args else kwargs["input"]  # type: ignore[no-any-return]
    if call.entry == "detach":
        if target:
            raise names.refused("calls detach_", "write x = x.detach()")
        state.proxy(args[0] if args else kwargs["input"]).is_aliased = op_result.is_aliased = True
    if target:
        op_result.target = target
        op_result.layout = state.graph.widened(target.layout, op_result.layout)
    return op_result


def _resolve(name: str, given: list[Any]) -> names.Call:
    call = names.resolve(name)
    tensors = [x for x in given if isinstance(x, Tensor)]
    if call is None or (name == "where" and len(given) < 3):
        raise names.refusal(name)
    if call.entry == "prelu" and tensors[1].dim():
        remedy = "write torch.where(x > 0, x, weight * x), with a weight that broadcasts"
        raise names.refused("calls prelu with a weight for each channel", remedy)
    return call


def _cast(state: TraceState, x: Tensor, dtype: torch.dtype, **options: Any) -> OpResult:
    source = state.proxy(x)
    value, layout = casts.cast(state, x, dtype, **options)
    op_result = OpResult(value, dtype, _rank(state, [x, options.get("scale")]), layout)
    op_result.layout = views.in_format(state, op_result, options.get("memory_format"))
    is_half = source.widened_from or is_narrow_float(source.dtype)
    if is_half and dtype in _WIDE_FLOATS and options.get("scale") is None:
        op_result.widened_from = source.widened_from or source.dtype
    return op_result


def _rank(state: TraceState, operands: Iterable[Any]) -> int:
    return max(state.proxy(x).rank for x in operands if isinstance(x, Tensor))


def _conversion(
    state: TraceState, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]
) -> OpResult | Tensor:
    """Records `to`, `type`, `float` or another of the methods that change a tensor's dtype."""
    call_args = [*args[1:], *kwargs.values()]
    options = [y.dtype if isinstance(y, Tensor) else y for y in call_args]
    dtype = next((y for y in options if isinstance(y, torch.dtype)), None)
    if dtype is None and name == "type":
        raise names.refusal("type without a torch.dtype")
    check_device(state, name, options if name != "type" else [])
    x, memory_format = state.proxy(args[0]), kwargs.get("memory_format", torch.preserve_format)
    flags = [y for y in args[1:] if isinstance(y, bool)]
    copies = kwargs.get("copy", flags[1:] == [True])
    rounds = dtype is not None or name != "to"
    dtype = dtype or (func(state.example(x.tensor)).dtype if rounds else x.dtype)
    if dtype != x.dtype or copies or memory_format != torch.preserve_format:
        result = _cast(state, args[0], dtype) if rounds else OpResult.like(x, x.value)
        result.layout = views.in_format(state, result, memory_format)
        return result
    if not rounds or x.value.dtype == dtype:
        return args[0]  # type: ignore[no-any-return]
    # Eager torch would return `x`, which here has yet to be rounded. So grad mode does not apply.
    x.is_aliased = True
    tensor = promotion.dummy_tensor(dtype, x.tensor.dim() == 0, tracked=x.tensor.requires_grad)
    rounded = state.new_proxy(tensor, x.value.to(dtype), x.layout, x.rank)
    rounded.is_aliased, rounded.real = True, x.real
    return tensor


def _view(state: TraceState, tensor: Tensor, dtype: torch.dtype) -> OpResult:
    """Records `tensor.view(dtype)` as a bit cast."""
    if dtype not in STORED_AS or dtype.itemsize != tensor.dtype.itemsize:
        problem = f"views {tensor.dtype} as {dtype}, which is no supported dtype of the same width"
        raise names.refused(problem, "do that outside")
    x = state.proxy(tensor)
    x.is_aliased = True
    value = x.value.to(x.dtype).to(torch.uint8) if x.dtype == torch.bool else x.value.to(x.dtype)
    value = value.bits(torch.uint8).truth() if dtype == torch.bool else value.bits(dtype)
    value = value.with_derivatives(None, None) if dtype == x.dtype else value
    return OpResult.like(x, value, dtype, differentiable=False, is_aliased=True)


def check_device(state: TraceState, name: str, options: list[Any]) -> None:
    """Refuses options that ask for another device."""
    for option in options:
        if isinstance(option, str | torch.device):
            device = torch.device(option)
            if device.type != state.device.type or device.index not in (None, state.device.index):
                raise names.refused(
                    f"asks {name} for the device {device}", "move the result outside"
                )


def _elementwise(
    state: TraceState, call: names.Call, func: Any, args: list[Any], kwargs: dict[str, Any]
) -> OpResult | tuple[OpResult, ...]:
    """Records a call of an entry of FUNCTIONS, with torch's type promotion and strides."""
    entry = call.entry
    args = [arguments.plain_number(x) for x in args]
    kwargs = {k: bool(x) if k in _FLAGS else arguments.plain_number(x) for k, x in kwargs.items()}
    result, common = argument_checks.check(state, call, func, args, kwargs)

    if func is Tensor.where:  # The method takes the condition second.
        args = [kwargs.pop("condition") if "condition" in kwargs else args.pop(1), *args]
    if call.reflected:
        args.reverse()
    keywords = {_RENAMED.get(k, k): x for k, x in kwargs.items() if k not in ("inplace", "dtype")}
    try:
        bound_args = _signature(entry).bind(*args, **keywords).arguments
    except TypeError as error:
        raise names.unsupported(entry, error) from None
    operands = list(bound_args.values())
    if FUNCTIONS[entry] is FUNCTIONS["pow"] and not isinstance(bound_args["exponent"], Tensor):
        # A special exponent gets its own formula, as it gets its own kernel in torch.
        if proxy_number.derive(_is_special_power, bound_args["exponent"]):
            bound_args["exponent"] = proxy_number.specialize(bound_args["exponent"])
    recorded = _evaluated(state, entry, bound_args, common, _rounding(entry, bound_args))
    tensors = (state.proxy(x) for x in operands if isinstance(x, Tensor))
    if entry in functions.DERIVATIVE_JUMPS and any(x.is_unrounded for x in tensors):
        formula = _evaluated(state, entry, bound_args, common, ProxyTensor.eager_rounded)
        recorded = recorded.with_derivative_of(formula)

    operands = [operands[index] for index in _LAYOUT_ORDERS.get(entry, range(len(operands)))]
    if call.reflected and entry in ("add", "mul", "div"):
        operands.reverse()  # torch computes these with the tensor on the right as the first operand
    layout, rank = state.layout(operands), _rank(state, operands)
    if entry == "masked_fill" and not call.in_place:
        layout = state.graph.layout([state.graph.layout([]), layout])
    if entry == "frexp":
        parts = [OpResult(x, common if x.is_float else x.dtype, rank, layout) for x in recorded]
        return torch.return_types.frexp(parts)  # type: ignore[arg-type, return-value]
    value = recorded if recorded.dtype == result.dtype else recorded.to(compute_type(result.dtype))
    return OpResult(value, result.dtype, rank, layout, entry not in _WITHOUT_GRADIENT)


_RENAMED = {"self": "input"}


@functools.cache
def _signature(entry: str) -> inspect.Signature:
    signature = inspect.signature(FUNCTIONS[entry])
    parameters = [p for p in signature.parameters.values() if p.name != "dtype"]
    return signature.replace(parameters=parameters)


def _is_special_power(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and exponent in functions.SPECIAL_POWERS


def _rounding(entry: str, given: dict[str, Any]) -> _Rounding:
    """Chooses how a call's half-precision operands are rounded (see functions.STEP_FUNCTIONS)."""
    is_whole_division = entry == "div" and given.get("rounding_mode") is not None
    # A negative base has powers only at whole exponents.
    is_power = FUNCTIONS[entry] is FUNCTIONS["pow"] and isinstance(given["exponent"], Tensor)
    if entry in functions.STEP_FUNCTIONS or is_whole_division or is_power:
        return ProxyTensor.eager_rounded
    return ProxyTensor.rounded_once if entry in functions.THRESHOLDS else None


def _evaluated(
    state: TraceState, entry: str, given: dict[str, Any], common: torch.dtype, rounds: _Rounding
) -> Any:
    """Calls the entry of FUNCTIONS on the converted arguments, which adds its nodes."""
    values = {
        name: x if name in _FLAGS else _argument(state, entry, x, common, rounds)
        for name, x in given.items()
    }
    function = FUNCTIONS[entry]
    return function(**values, dtype=common) if entry in functions.NEED_DTYPE else function(**values)


def _argument(state: TraceState, entry: str, x: Any, common: torch.dtype, rounds: _Rounding) -> Any:
    """Converts an argument to the Value that the entry of FUNCTIONS takes. Options pass through."""
    if not isinstance(x, _OPERANDS):
        return x
    if entry == "isclose" and not isinstance(x, Tensor):
        return state.value(x, torch.float64)
    if entry == "softsign" and isinstance(x, Tensor):
        return state.value(x, compute_type(x.dtype))
    if rounds and isinstance(x, Tensor):
        is_number = state.proxy(x).rank == 0 and entry not in functions.ROUND_NUMBERS
        value = rounds(state.proxy(x))
        return (value if is_number else value.to(common)).to(compute_type(common))
    if rounds and entry in functions.ROUND_NUMBERS:
        return state.rounded(x, common).to(compute_type(common))
    if entry.startswith("clamp") and isinstance(x, int) and not common.is_floating_point:
        bound = state.value(x, torch.int64)  # A bound outside the dtype must not wrap.
        return state.graph.add(Node("saturate", common, (bound.index,)))
    return state.value(x, compute_type(common))
