"""The float primitives that ONNX lacks, or that ONNX Runtime has only for float32.

Unless it says otherwise, a function here takes float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy
import torch

from torchops._onnx.onnx_value import OnnxValue

# Beyond this magnitude, x * x + 1 rounds to x * x.
_HUGE = 2.0**28
# π/2 in three parts. The first two are short enough to have exact multiples.
_SHORT_HALF_PI = round(math.pi * 2**24) / 2**25
_HALF_PI = (_SHORT_HALF_PI, math.pi / 2 - _SHORT_HALF_PI, math.cos(math.pi / 2))


def sign_bit(x: OnnxValue) -> OnnxValue:
    """Returns the sign bit of a float32 or float64. No ONNX operator sees the sign of a NaN."""
    return (x < 0) | (1 / x < 0)


def copysign(x: OnnxValue, sign: OnnxValue) -> OnnxValue:
    """Returns `x` with the sign of `sign`, in float32 or float64."""
    return abs(x) * sign_bit(sign).where(-1, 1, x.dtype)


def trunc(x: OnnxValue) -> OnnxValue:
    """Rounds a float32 or float64 toward zero."""
    return copysign(abs(x).apply("Floor"), x)


def hypot(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    a, b = abs(a), abs(b)
    # A power of two scales exactly, and keeps the squares in range.
    unit = (a + b > 2.0**500).where(2.0**600, (a + b < 2.0**-500).where(2.0**-600, 1, a.dtype))
    x, y = a / unit, b / unit
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, (x * x + y * y).apply("Sqrt") * unit)


def expm1(x: OnnxValue) -> OnnxValue:
    # Dividing by the logarithm cancels the rounding error of the exponential.
    u = x.apply("Exp")
    return u.eq(1).where(x, (abs(x) < 1).where((u - 1) * (x / log(u)), u - 1))


def log(x: OnnxValue) -> OnnxValue:
    return x.apply("Log")


def log1p(x: OnnxValue) -> OnnxValue:
    u = x + 1
    return (u.eq(1) | u.eq(math.inf)).where(x, log(u) * (x / (u - 1)))


def logarithm(x: OnnxValue, base: int) -> OnnxValue:
    """Returns the logarithm to `base`, exactly at the powers of `base`."""
    y = log(x) / math.log(base)
    whole = y.apply("Round")
    return (x.like(base).apply("Pow", whole).eq(x) & (abs(y - whole) < 1e-9)).where(whole, y)


def tan(x: OnnxValue) -> OnnxValue:
    """Reduces the angle first: next to its zeros, ONNX Runtime's Cos has few correct digits."""
    turns = (abs(x) < 2**24).where((x * (2 / math.pi)).apply("Round"), 0)
    high, middle, low = _HALF_PI
    x = turns.eq(0).where(x, x - turns * high - turns * middle - turns * low)
    sin, cos = x.apply("Sin"), x.apply("Cos")
    return turns.apply("Mod", 2, fmod=1).eq(0).where(sin / cos, -cos / sin)


def atan(x: OnnxValue) -> OnnxValue:
    """Adds to the float32 angle the tangent of its error, which triples the correct digits."""
    a = abs(x)
    a = (a > 1e30).where(1e30, a)
    rough = a.to(torch.float32).apply("Atan").to(torch.float64)
    sin, cos = rough.apply("Sin"), rough.apply("Cos")
    return copysign(rough + (a * cos - sin) / (cos + a * sin), x)


def atan2(y: OnnxValue, x: OnnxValue) -> OnnxValue:
    a, b = abs(y), abs(x)
    # The ratio of two zeros counts as 0, and that of two infinities as 1.
    angle = atan(a.eq(b).where((a > 0).to(a.dtype), a / b))
    return copysign(sign_bit(x).where(math.pi - angle, angle), y)


def asin(x: OnnxValue) -> OnnxValue:
    return atan(x / ((1 - x) * (x + 1)).apply("Sqrt"))


def acos(x: OnnxValue) -> OnnxValue:
    return atan(((1 - x) / (x + 1)).apply("Sqrt")) * 2


def sinh(x: OnnxValue) -> OnnxValue:
    a = abs(x)
    t = expm1(a)
    return copysign((a > 20).where(cosh(a), (t + t / (t + 1)) * 0.5), x)


def cosh(x: OnnxValue) -> OnnxValue:
    root = (abs(x) * 0.5).apply("Exp")  # exp(x) itself overflows before cosh(x) does.
    return (root * 0.5) * root + 0.5 / (root * root)


def asinh(x: OnnxValue) -> OnnxValue:
    a = abs(x)
    small = log1p(a + a * a / ((a * a + 1).apply("Sqrt") + 1))
    return copysign((a > _HUGE).where(log(a) + math.log(2), small), x)


def acosh(x: OnnxValue) -> OnnxValue:
    t = x - 1
    small = log1p(t + t.apply("Sqrt") * (x + 1).apply("Sqrt"))
    return (x > _HUGE).where(log(x) + math.log(2), small)


def atanh(x: OnnxValue) -> OnnxValue:
    a = abs(x)
    return copysign(log1p(a * 2 / (1 - a)) * 0.5, x)


def erf(x: OnnxValue) -> OnnxValue:
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)
    ]
    a = abs(x)
    return copysign((a < 0.5).where(a * _polynomial(taylor, a * a), 1 - _tail(a)), x)


def erfc(x: OnnxValue) -> OnnxValue:
    tail = _tail(abs(x))
    return (x < 0).where(2 - tail, tail)


# erfc(a) exp(a²) (1 + 2a) is nearly constant, and smooth in t = (a - _PIVOT) / (a + _PIVOT).
_PIVOT = 3.75
_LAST_FITTED = 26.0  # erfc is still a normal float64 here
_UNDERFLOWS = 28.0
_DEGREE = 20


def _tail(a: OnnxValue) -> OnnxValue:
    """erfc of a number that is not negative."""
    a = (a > _UNDERFLOWS).where(_UNDERFLOWS, a)
    smooth = _polynomial(_tail_coefficients(), (a - _PIVOT) / (a + _PIVOT))
    return smooth / (a * 2 + 1) * (-(a * a)).apply("Exp")


@functools.cache
def _tail_coefficients() -> list[float]:
    # Multiples of 1/64 have exact squares.
    a = numpy.arange(0, _LAST_FITTED, 1 / 64)
    smooth = [math.erfc(each) * math.exp(each * each) * (1 + 2 * each) for each in a]
    fit = numpy.polynomial.Chebyshev.fit((a - _PIVOT) / (a + _PIVOT), smooth, _DEGREE)
    return [float(each) for each in fit.convert(kind=numpy.polynomial.Polynomial).coef]


def _polynomial(coefficients: Sequence[float], x: OnnxValue) -> OnnxValue:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
