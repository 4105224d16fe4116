"""The torch functions that a transform may call, in terms of primitives. To add one, add a line.

An entry has torch's name and parameters, and serves the function, the method, its in-place form,
and its namesakes in torch.special and torch.nn.functional. Its tensors and numbers arrive in the
type that the result is computed in. Derivatives follow from the formula, so a branch that `where`
discards must stay finite: 0 times inf would make the gradient NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torchops._dtypes import compute_type, is_float8
from torchops._program.graph import Value


def _scaled(other: Value, alpha: Value | None) -> Value:
    return other if alpha is None else other * alpha


def _with_zero_gradient(step: Value, source: Value) -> Any:
    """Returns `step`, whose gradient with respect to `source` is 0 and not absent, as in torch."""
    return step.like(0).eq(0).where(step, source) if step.is_float else step


def _abs(input: Value) -> Any:
    if input.is_float:
        return input.magnitude()
    return (input < 0).where(-input, input) if input.dtype.is_signed else input


def _fmod(input: Value, other: Value) -> Any:
    if input.is_float:
        return input.float_remainder(other)
    return other.eq(0).where(0, input - input.quotient(other) * other)


def _crosses_zero(rest: Value, other: Value) -> Any:
    """Whether rounding the quotient down, and not toward zero, changes it."""
    return rest.ne(0) & ((rest < 0) ^ (other < 0))


def _remainder(input: Value, other: Value) -> Any:
    rest = _fmod(input, other)
    rest = _crosses_zero(rest, other).where(rest + other, rest)
    if not input.is_float:
        return rest
    return rest.with_derivative_of(input - _floor_divide(input, other).detach() * other)


def _floor_divide(input: Value, other: Value) -> Any:
    rest = _fmod(input, other)
    if not input.is_float:
        return input.quotient(other) - _crosses_zero(rest, other).to(input.dtype)
    # As Python does it: 1.0 // 0.1 is 9.0, although 1.0 / 0.1 rounds to 10.0.
    near = ((input - rest) / other - _crosses_zero(rest, other).to(input.dtype)).detach()
    whole = near.floor() + (near - near.floor() > 0.5).to(input.dtype)
    plain = (input / other).detach()
    quotient = other.eq(0).where(plain, near.eq(0).where(near.like(0).copysign(plain), whole))
    return _with_zero_gradient(quotient, input + other)


def _div(input: Value, other: Value, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if rounding_mode == "trunc":
        if not input.is_float:
            return input.quotient(other)
        return _with_zero_gradient((input / other).trunc().detach(), input + other)
    return input / other


SPECIAL_POWERS: dict[float, Callable[[Value], Any]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: (1 / x.sqrt()).with_derivative_of(x.power(-0.5)),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / (x * x)).with_derivative_of((1 / x) * (1 / x)),
}


def _pow(input: Value, exponent: Value) -> Any:
    if exponent.known in SPECIAL_POWERS and (input.is_float or exponent.known > 0):
        return SPECIAL_POWERS[exponent.known](input)
    if input.dtype == torch.bool:
        return input | ~exponent
    return input.power(exponent) if input.is_float else input.integer_power(exponent)


def _round(input: Value, *, decimals: Value | None = None) -> Any:
    if not input.is_float or decimals is None:
        return input.rint() if input.is_float else input
    exponent = decimals.magnitude().to(torch.float64)
    unit = exponent.like(10).power(exponent).to(input.dtype)
    return (decimals < 0).where((input / unit).rint() * unit, (input * unit).rint() / unit)


def _clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Any:
    # A NaN in the input or in a bound gives NaN, and passes no gradient.
    if min is not None:
        input = (input >= min).where(input, (input < min).where(min, (input + min).detach()))
    if max is not None:
        input = (input <= max).where(input, (input > max).where(max, (input + max).detach()))
    return input


def _between(input: Value, low: Any, high: Any) -> Any:
    """Clamps, with a gradient of 0 at the bounds too."""
    return (input <= low).where(input.like(low), (input >= high).where(input.like(high), input))


def _is_finite(input: Value) -> Any:
    return input.magnitude() < math.inf if input.is_float else input.like(0).eq(0)


def _equals_inf(input: Value, sign: int) -> Any:
    return input.eq(sign * math.inf) if input.is_float else input.like(0).ne(0)


def _lerp(input: Value, end: Value, weight: Value) -> Any:
    span = end - input
    return (weight.magnitude() < 0.5).where(input + weight * span, end - span * (1 - weight))


def _logaddexp(input: Value, other: Value, unit: float = 1) -> Any:
    larger, smaller = input.maximum(other), input.minimum(other)
    gap = (input.eq(other) & ~_is_finite(input)).where(0, smaller - larger)
    return larger + gap.exp().log1p() if unit == 1 else larger + gap.exp2().log1p() / unit


def _softplus(input: Value, beta: Value | None = None, threshold: Any = 20) -> Any:
    scaled = _scaled(input, beta)
    linear = scaled > threshold
    curve = linear.where(0, scaled).exp().log1p()
    return linear.where(input, curve if beta is None else curve / beta)


def _mish(input: Value) -> Any:
    """Computes mish with one exponential.

    With n = e^x (e^x + 2), tanh(softplus(x)) is n / (n + 2). Each branch writes that so that its
    derivative has no cancellation.
    """
    power = (input > 20).where(20, input).exp()
    n = power * (power + 2)
    share = 1 / (n + 2)
    return input * (input > 0).where(1 - 2 * share, n * share)


def _softsign(input: Value, *, dtype: torch.dtype) -> Any:
    """Takes an integer unconverted: torch computes the divisor in its dtype, where it can wrap."""
    return input.to(compute_type(dtype)) / (1 + _abs(input)).to(compute_type(dtype))


def _hardswish(input: Value) -> Any:
    """Computes hardswish. From 3 on, and at NaN, torch passes the gradient on unchanged."""
    curved = (input < 3).where(input, 0)
    value, inner = (x * _between(x + 3, 0, 6) / 6 for x in (input, curved))
    return value.with_derivative_of((input < 3).where(inner, input))


def _log_sigmoid(input: Value) -> Any:
    negative = input < 0
    value, formula = (
        negative.where(input, 0) - below.exp().log1p()
        for below in (-input.magnitude(), negative.where(input, -input))
    )
    return value.with_derivative_of(formula)


def _elu(input: Value, alpha: Any = 1, stretch: Value | None = None) -> Any:
    negative = (input <= 0).where(input, 0)
    curve = (negative if stretch is None else negative * (1 / stretch)).expm1() * alpha
    return (input <= 0).where(curve, input)


def _gelu(input: Value, approximate: str = "none") -> Any:
    if approximate == "tanh":
        slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(t)) / 2 is the sigmoid of 2t
        return input.gate(input * (slope + slope * 0.044715 * (input * input)))
    return input * 0.5 * (1 + (input * math.sqrt(0.5)).erf())


def _rrelu(input: Value, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Any:
    if training:
        raise ValueError("torchops.transform: rrelu is random in training; use leaky_relu")
    return (input > 0).where(input, input * (input.like(lower) + upper) / 2)


def _logit(input: Value, eps: Value | None = None) -> Any:
    inside = input
    if eps is not None:  # Past 0.5 the bounds cross, and the lower one wins.
        inside = (input < eps).where(eps, (input > 1 - eps).where(1 - eps, input))
    return (inside / (1 - inside)).log().with_derivative_of(inside.log() - (1 - inside).log())


def _times_log(input: Value, other: Value, argument: Value, log: Value) -> Any:
    """Computes xlogy or xlog1py. `log` is the logarithm of `argument`: `other` or `other + 1`."""
    vanishes = input.eq(0) & other.eq(other) & ~_is_finite(log)
    slope = (input.eq(0) & (argument <= 0)).where(0, log).detach()
    return vanishes.where(0, input * log).with_derivative_of(input * slope + input.detach() * log)


def _sinc(input: Value) -> Any:
    angle = input.eq(0).where(1, input) * math.pi
    return input.eq(0).where(1, angle.sin() / angle)


def _rounded(x: Value, dtype: torch.dtype) -> Value:
    return x.to(dtype).to(compute_type(dtype))


def _nan_to_num(
    input: Value, nan: Any = None, posinf: Any = None, neginf: Any = None, *, dtype: torch.dtype
) -> Any:
    if not input.is_float:
        return input
    largest, stored = torch.finfo(dtype).max, _rounded(input, dtype)
    result = input.ne(input).where(0 if nan is None else nan, input)
    result = _equals_inf(stored, 1).where(largest if posinf is None else posinf, result)
    return _equals_inf(stored, -1).where(-largest if neginf is None else neginf, result)


def _frexp(input: Value, *, dtype: torch.dtype) -> Any:
    x = _rounded(input, dtype)
    is_double = x.dtype.itemsize == 8
    word, digits, bias = (torch.int64, 52, 1023) if is_double else (torch.int32, 23, 127)
    subnormal = x.magnitude() < torch.finfo(x.dtype).tiny
    normal = subnormal.where(x * 2.0**digits, x)
    field = normal.magnitude().bits(word).bitwise_right_shift(digits)
    exponent = field - (bias - 1) - subnormal.where(field.like(digits), 0)
    exponent = (x.ne(0) & _is_finite(x)).where(exponent, 0)
    # The scaling takes two factors, because 2 ** -exponent itself may not be representable.
    half = exponent.bitwise_right_shift(1)
    for part in (half, exponent - half):
        x = x * (bias - part).bitwise_left_shift(digits).bits(x.dtype)
    return x, exponent.to(torch.int32)


def _nextafter(input: Value, other: Value, *, dtype: torch.dtype) -> Any:
    if is_float8(dtype):
        raise TypeError(f"torchops.transform: nextafter does not take {dtype}")
    a, b = _rounded(input, dtype), _rounded(other, dtype)
    word = a.to(dtype).bits({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
    size = word & (2 ** (8 * dtype.itemsize - 1) - 1)
    grows = a.eq(0) | (a < b).eq(a > 0)
    moved = grows.where(size + 1, size - 1).bits(dtype).to(a.dtype).copysign(a.eq(0).where(b, a))
    value = a.eq(b).where(b, (a.eq(a) & b.eq(b)).where(moved, a + b))
    return value.with_derivative_of(_with_zero_gradient(a.ne(b).where(a, 0), b))


def _isclose(
    input: Value,
    other: Value,
    rtol: Any = 1e-5,
    atol: Any = 1e-8,
    equal_nan: Any = False,
    *,
    dtype: torch.dtype,
) -> Any:
    """Computes isclose, rounding to `dtype` after each operation as torch does."""
    a, b = _rounded(input, dtype), _rounded(other, dtype)
    close = a.eq(b)
    if not a.is_float:
        dtype = torch.get_default_dtype()
        a, b = _rounded(a, dtype), _rounded(b, dtype)
    rtol, atol = (a.like(x).to(a.dtype) for x in (rtol, atol))
    allowed = _rounded(atol + _rounded(rtol * b, dtype).magnitude(), dtype)
    error = _rounded(a - b, dtype).magnitude()
    close = close | ((rtol.ne(0) | atol.ne(0)) & _is_finite(error) & (error <= allowed))
    return close | (a.ne(a) & b.ne(b)) if equal_nan else close


def _unary(op: str) -> Callable[..., Any]:
    """Returns the entry for a unary primitive. It leaves integers unchanged, as floor does."""
    return lambda input: input.apply(op) if input.is_float else input


def _binary(op: str) -> Callable[..., Any]:
    return lambda input, other: input.apply(op, other)


_UNARY = """
    floor ceil trunc sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh erf erfc sigmoid detach
"""
_BINARY = """
    mul maximum minimum eq ne lt le atan2 hypot copysign bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift
"""

# These functions return bool.
PREDICATES = """
    eq ne lt le gt ge isclose isnan isfinite isinf isposinf isneginf signbit
    logical_and logical_or logical_xor logical_not
""".split()

# A trace does not round half-precision values between operations. These functions would turn that
# small difference from eager torch into a whole step, or into NaN at the edge of their domain. So
# their tensor operands are recomputed with a rounding after each operation.
STEP_FUNCTIONS = "floor ceil trunc round frac remainder fmod floor_divide asin acos acosh".split()
# The operands of these functions are rounded only once. With more roundings `y > 0` could hold for
# a negative y, and `where(y > 0, y.sqrt(), 0)` would give NaN.
THRESHOLDS = PREDICATES + "sign heaviside threshold hardshrink nan_to_num frexp nextafter".split()
# For these functions, eager torch also rounds a number operand to the promoted dtype.
ROUND_NUMBERS = (*PREDICATES, "remainder", "fmod", "hardshrink")
# These functions are continuous, but their derivatives jump, at a tie or away from zero. So only
# the derivative is computed from rounded operands.
DERIVATIVE_JUMPS = """
    maximum minimum fmax fmin clamp clamp_min clamp_max hardtanh relu6 hardsigmoid hardswish
    softshrink
""".split()

# These functions depend on how a value is stored, so they also get the operands' common dtype.
NEED_DTYPE = ("nan_to_num", "frexp", "nextafter", "isclose", "softsign")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: _unary(op) for op in _UNARY.split()},
    **{op: _binary(op) for op in _BINARY.split()},
    # Arithmetic.
    "add": lambda input, other, *, alpha=None: input + _scaled(other, alpha),
    "sub": lambda input, other, *, alpha=None: input - _scaled(other, alpha),
    "rsub": lambda input, other, *, alpha=None: other - _scaled(input, alpha),
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _pow,
    "float_power": _pow,
    "neg": lambda input: -input,
    "positive": lambda input: input,
    "abs": _abs,
    "sign": lambda input: _with_zero_gradient(input.sign(), input),
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: input.rsqrt(),
    "addcmul": lambda input, tensor1, tensor2, *, value=None: (
        input + _scaled(tensor1, value) * tensor2
    ),
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: (
        input + _scaled(tensor1, value) / tensor2
    ),
    "lerp": _lerp,
    "ldexp": lambda input, other: input * other.exp2(),
    "frexp": _frexp,
    "nextafter": _nextafter,
    "round": _round,
    "frac": lambda input: input - input.trunc(),
    "deg2rad": lambda input: input * (math.pi / 180),
    "rad2deg": lambda input: input * (180 / math.pi),
    # Comparisons and logic.
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "isnan": lambda input: input.ne(input),
    "isclose": _isclose,
    "isfinite": _is_finite,
    "isinf": lambda input: _equals_inf(input, 1) | _equals_inf(input, -1),
    "isposinf": lambda input: _equals_inf(input, 1),
    "isneginf": lambda input: _equals_inf(input, -1),
    "signbit": lambda input: input.sign_bit() if input.is_float else input < 0,
    "logical_and": lambda input, other: input.truth() & other.truth(),
    "logical_or": lambda input, other: input.truth() | other.truth(),
    "logical_xor": lambda input, other: input.truth() ^ other.truth(),
    "logical_not": lambda input: ~input.truth(),
    "bitwise_not": lambda input: ~input,
    # Choices.
    "where": lambda condition, input, other: condition.truth().where(input, other),
    "masked_fill": lambda input, mask, value: mask.truth().where(value, input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min, None),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "fmax": lambda input, other: ((input >= other) | other.ne(other)).where(input, other),
    "fmin": lambda input, other: ((input <= other) | other.ne(other)).where(input, other),
    "heaviside": lambda input, values: input.eq(0).where(values, (input > 0).to(input.dtype)),
    "nan_to_num": _nan_to_num,
    "clone": lambda input: input,
    "zeros_like": lambda input: input.like(0),
    "ones_like": lambda input: input.like(1),
    "full_like": lambda input, fill_value: fill_value,
    # Special functions.
    "logaddexp": lambda input, other: _logaddexp(input, other),
    "logaddexp2": lambda input, other: _logaddexp(input, other, math.log(2)),
    "logit": _logit,
    "xlogy": lambda input, other: _times_log(input, other, other, other.log()),
    "xlog1py": lambda input, other: _times_log(input, other, other + 1, other.log1p()),
    "sinc": _sinc,
    "ndtr": lambda input: 0.5 * (input * -math.sqrt(0.5)).erfc(),
    # Activations.
    "relu": lambda input: (input <= 0).where(0, input),
    "relu6": lambda input: _between(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: (input > 0).where(
        input, input * negative_slope
    ),
    "prelu": lambda input, weight: (input > 0).where(input, input * weight),
    "rrelu": _rrelu,
    "threshold": lambda input, threshold, value: (input <= threshold).where(value, input),
    "elu": lambda input, alpha=1: _elu(input, alpha),
    "celu": lambda input, alpha=None: _elu(input, 1 if alpha is None else alpha, alpha),
    "selu": lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805,
    "gelu": _gelu,
    "silu": lambda input: input.gate(input),
    "mish": _mish,
    "softplus": _softplus,
    "softsign": _softsign,
    "log_sigmoid": _log_sigmoid,
    "hardtanh": lambda input, min_val=-1, max_val=1: _between(input, min_val, max_val),
    "hardsigmoid": lambda input: (_between(input + 3, 0, 6) / 6).with_derivative_of(
        (input.magnitude() < 3).where(input / 6, 0)
    ),
    "hardswish": _hardswish,
    "hardshrink": lambda input, lambd=0.5: (input.magnitude() <= lambd).where(0, input),
    "softshrink": lambda input, lambd=0.5: (input.magnitude() <= lambd).where(
        0, input - input.sign() * lambd
    ),
    "tanhshrink": lambda input: input - input.tanh(),
}

# fmt: off
ALIASES = {
    "absolute": "abs", "and": "bitwise_and", "arccos": "acos", "arccosh": "acosh",
    "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan", "arctan2": "atan2", "arctanh": "atanh",
    "clip": "clamp", "divide": "div", "expit": "sigmoid", "fix": "trunc",
    "floordiv": "floor_divide", "greater": "gt", "greater_equal": "ge", "invert": "bitwise_not",
    "less": "lt", "less_equal": "le", "lshift": "bitwise_left_shift", "max": "maximum",
    "min": "minimum", "mod": "remainder", "multiply": "mul", "negative": "neg", "not_equal": "ne",
    "or": "bitwise_or", "pos": "positive", "rshift": "bitwise_right_shift", "sgn": "sign",
    "subtract": "sub", "true_divide": "div", "truediv": "div", "xor": "bitwise_xor",
}
# fmt: on
