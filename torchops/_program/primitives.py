"""The operations that programs are made of, each with its C++ and its derivative.

In the C++, {0}, {1} and {2} are the operands, T is their type, and W is the type in which
arithmetic on T wraps. A derivative takes the incoming gradient g, the result y and the operands,
and gives g times the partial derivative for each operand; that serves both modes of autograd.
The derivatives stand here, and do not come from torch's autograd, so that a stored program means
the same under every torch version. Where a function has a kink, they follow torch 2.11.

Stored programs name these, so none may be removed or change its meaning.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchops._dtypes import is_narrow_float

_NO_DERIVATIVE = (
    "torchops.cast: a scale has no derivative, and neither has a scaled cast to or from float8; "
    "pass scale.detach(), and for a straight-through gradient write x + (dequantised - x).detach()"
)


_NO_FURTHER_DERIVATIVE = (
    "torchops.transform: an autograd.Function in fn has no forward-mode derivative here, and no "
    "second derivative if it is once_differentiable; apply it outside the transform"
)


@dataclass(frozen=True)
class Primitive:
    source: str | None  # This is the C++, or None for an operation that returns its first operand.
    derivative: Callable[..., Any] | None = None
    arity: int = 1
    takes: str = "f"  # Here f means float32 and float64, i integers, and b bool.
    is_predicate: bool = False  # The result is a bool.
    selects: bool = False  # The first operand is a bool.
    library: str | None = None  # This is the C function that it calls, by its float64 name.

    def result_type(self, operands: list[torch.dtype]) -> torch.dtype | None:
        """Returns the result's dtype, or None if the primitive does not take these operands."""
        if len(operands) != self.arity or (self.selects and operands[0] != torch.bool):
            return None
        dtype = operands[-1]
        kind = "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"
        is_uniform = set(operands[self.selects :]) == {dtype}
        if kind not in self.takes or is_narrow_float(dtype) or not is_uniform:
            return None
        return torch.bool if self.is_predicate else dtype


def _c(name: str, derivative: Callable[..., Any], arity: int = 1) -> Primitive:
    operands = ", ".join(f"{{{index}}}" for index in range(arity))
    return Primitive(f"c_{name}({operands})", derivative, arity, library=name)


def _comparison(operator: str) -> Primitive:
    return Primitive(f"{{0}} {operator} {{1}}", None, 2, "fib", is_predicate=True)


def _zero_derivative(g: Any, y: Any, a: Any) -> Any:
    return g.like(0)


def _extreme(loses: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Differentiates maximum or minimum. An operand gets 0 if it loses, and half in a tie."""
    return lambda g, y, a, b: tuple(
        lost.where(0, a.eq(b).where(g * 0.5, g)) for lost in (loses(a, b), loses(b, a))
    )


def _pow(g: Any, y: Any, a: Any, b: Any) -> Any:
    by_base = b.eq(0).where(0, g * (b * a.power(b - 1)))
    return by_base, g * (a.eq(0) & (b >= 0)).where(0, y * a.log())


def _gate(g: Any, y: Any, x: Any, a: Any) -> Any:
    """Differentiates x * sigmoid(a).

    1 - sigmoid(a) suffers cancellation. For silu, where a is x, that is tolerable, as it is in
    torch. A steeper gate would magnify the error, and so uses sigmoid(-a).
    """
    sigmoid = a.like(1).gate(a)  # On the GPU this has no division, and so no branch.
    rest = 1 - sigmoid if x.index == a.index else a.like(1).gate(-a)
    return g * sigmoid, g * x * rest * sigmoid


def _atan2(g: Any, y: Any, a: Any, b: Any) -> Any:
    norm = a * a + b * b
    share = norm.eq(0).where(0, g / norm)
    return share * b, -share * a


def _refusing(message: str) -> Callable[..., Any]:
    def refuse(g: Any, y: Any, a: Any) -> Any:
        raise RuntimeError(message)

    return refuse


_ERF_SLOPE = 2 / math.sqrt(math.pi)

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("T(W({0}) + W({1}))", lambda g, y, a, b: (g, g), 2, "fib"),
    "sub": Primitive("T(W({0}) - W({1}))", lambda g, y, a, b: (g, -g), 2, "fi"),
    "mul": Primitive("T(W({0}) * W({1}))", lambda g, y, a, b: (g * b, g * a), 2, "fib"),
    "div": Primitive("{0} / {1}", lambda g, y, a, b: (g / b, -g * (y / b)), 2),
    "neg": Primitive("T(-W({0}))", lambda g, y, a: -g, 1, "fi"),
    "magnitude": Primitive("magnitude({0})", lambda g, y, a: g * a.sign()),
    "quotient": Primitive("integer_quotient({0}, {1})", None, 2, "i"),
    "integer_power": Primitive("integer_power({0}, {1})", None, 2, "i"),
    "maximum": Primitive("({0} > {1}) | ({0} != {0}) ? {0} : {1}", _extreme(operator.lt), 2, "fib"),
    "minimum": Primitive("({0} < {1}) | ({0} != {0}) ? {0} : {1}", _extreme(operator.gt), 2, "fib"),
    "where": Primitive(
        "{0} ? {1} : {2}",
        lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g)),
        3,
        "fib",
        selects=True,
    ),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "bitwise_and": Primitive("T({0} & {1})", None, 2, "ib"),
    "bitwise_or": Primitive("T({0} | {1})", None, 2, "ib"),
    "bitwise_xor": Primitive("T({0} ^ {1})", None, 2, "ib"),
    "bitwise_left_shift": Primitive("shift_left({0}, {1})", None, 2, "i"),
    "bitwise_right_shift": Primitive("shift_right({0}, {1})", None, 2, "i"),
    "sign_bit": Primitive("sign_bit({0})", is_predicate=True),
    "copysign": Primitive(
        "copy_sign({0}, {1})", lambda g, y, a, b: (a.eq(0).where(0, g * (y / a)), g.like(0)), 2
    ),
    "floor": _c("floor", _zero_derivative),
    "ceil": _c("ceil", _zero_derivative),
    "trunc": _c("trunc", _zero_derivative),
    "rint": _c("rint", _zero_derivative),
    "float_remainder": _c("fmod", lambda g, y, a, b: (g, -g * (a / b).trunc()), 2),
    "power": _c("pow", _pow, 2),
    "sqrt": _c("sqrt", lambda g, y, a: g / (2 * y)),
    "rsqrt": Primitive(
        "T(1) / c_sqrt({0})", lambda g, y, a: -0.5 * g * (y * y * y), library="sqrt"
    ),
    "hypot": _c("hypot", lambda g, y, a, b: (g * (a / y), g * (b / y)), 2),
    "exp": _c("exp", lambda g, y, a: g * y),
    "exp2": _c("exp2", lambda g, y, a: g * math.log(2) * y),
    "expm1": _c("expm1", lambda g, y, a: g * a.exp()),
    "log": _c("log", lambda g, y, a: g / a),
    "log2": _c("log2", lambda g, y, a: g / (a * math.log(2))),
    "log10": _c("log10", lambda g, y, a: g / (a * math.log(10))),
    "log1p": _c("log1p", lambda g, y, a: g / (a + 1)),
    "sin": _c("sin", lambda g, y, a: g * a.cos()),
    "cos": _c("cos", lambda g, y, a: -g * a.sin()),
    "tan": _c("tan", lambda g, y, a: g * (1 + y * y)),
    "asin": _c("asin", lambda g, y, a: g / (1 - a * a).sqrt()),
    "acos": _c("acos", lambda g, y, a: -g / (1 - a * a).sqrt()),
    "atan": _c("atan", lambda g, y, a: g / (1 + a * a)),
    "atan2": _c("atan2", _atan2, 2),
    "sinh": _c("sinh", lambda g, y, a: g * a.cosh()),
    "cosh": _c("cosh", lambda g, y, a: g * a.sinh()),
    "tanh": _c("tanh", lambda g, y, a: g * (1 - y * y)),
    "asinh": _c("asinh", lambda g, y, a: g / (a * a + 1).sqrt()),
    "acosh": _c("acosh", lambda g, y, a: g / (a * a - 1).sqrt()),
    "atanh": _c("atanh", lambda g, y, a: g / (1 - a * a)),
    "erf": _c("erf", lambda g, y, a: g * _ERF_SLOPE * (-a * a).exp()),
    "erfc": _c("erfc", lambda g, y, a: g * -_ERF_SLOPE * (-a * a).exp()),
    "sigmoid": Primitive(
        "T(1) / (T(1) + c_exp(-{0}))", lambda g, y, a: g * (1 - y) * y, library="exp"
    ),
    # This is the first operand times the sigmoid of the second.
    "gate": Primitive("divide_by_one_plus({0}, c_exp(-{1}))", _gate, 2, library="exp"),
    # The rest return their first operand. Derivatives stop at "detach", and raise at the next two.
    "detach": Primitive(None, lambda g, y, a: None, 1, "fib"),
    "no_derivative": Primitive(None, _refusing(_NO_DERIVATIVE)),
    "opaque": Primitive(None, _refusing(_NO_FURTHER_DERIVATIVE)),
    # This marks the zeros around a slice's gradient, which a sum may leave out.
    "derivative": Primitive(None, lambda g, y, a: g),
    # A call in which a derivative would reach this one is refused.
    "quantised": Primitive(None),
    # This sends its gradient to the second operand, and takes its tangent from the third.
    "steer": Primitive(None, lambda g, y, a, b, c: (None, g, g), 3),
}
