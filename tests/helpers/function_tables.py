"""A call of every elementwise function that transform supports, by name."""

import torch
import torch.nn.functional as F


def named(*groups):
    return {name: getattr(torch, name) for group in groups for name in group.split()}


UNARY = {
    **named(
        "floor ceil trunc round frac sign abs neg positive square reciprocal sqrt rsqrt clone",
        "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh",
        "atanh erf erfc sigmoid logit sinc deg2rad rad2deg nan_to_num zeros_like ones_like detach",
        "isnan isinf isfinite isposinf isneginf signbit logical_not relu selu",
    ),
    **{
        name: getattr(F, name)
        for name in "relu6 leaky_relu rrelu elu celu gelu silu mish softplus softsign logsigmoid "
        "hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink".split()
    },
    "ndtr": torch.special.ndtr,
    "frexp": lambda x: torch.frexp(x).mantissa,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu alpha": lambda x: F.elu(x, 0.3),
    "celu alpha": lambda x: F.celu(x, alpha=2.5),
    "softplus beta": lambda x: F.softplus(x, beta=2, threshold=5),
    "threshold": lambda x: F.threshold(x, 0.5, -7),
    "prelu": lambda x: F.prelu(x, torch.tensor(0.25, dtype=x.dtype, device=x.device)),
    "hardtanh bounds": lambda x: F.hardtanh(x, -2, 0.5),
    "logit eps": lambda x: torch.logit(x, 0.125),
    "round decimals": lambda x: torch.round(x, decimals=1) + x.round(decimals=-1),
    "clamp": lambda x: x.clamp(-0.75, 2.5),
    "clamp_min": lambda x: x.clamp_min(0.25),
    "clamp_max": lambda x: x.clamp_max(0.25),
    "full_like": lambda x: torch.full_like(x, 3),
    "masked_fill": lambda x: x.masked_fill(x > 1, -2.0),
    "nan_to_num values": lambda x: x.nan_to_num(1.0, posinf=2.0),
    "reflected": lambda x: (1 - x) + 2 / x + 2**x,
    **{f"pow {p}": lambda x, p=p: x**p for p in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)},
}
BINARY = {
    **named(
        "add sub rsub mul div remainder fmod pow maximum minimum atan2 hypot copysign",
        "logaddexp logaddexp2 xlogy eq ne lt le gt ge logical_and logical_or logical_xor",
    ),
    "xlog1py": torch.special.xlog1py,
    "float_power": torch.float_power,
    "ldexp": lambda x, y: torch.ldexp(x, y.detach().clamp(-9, 9).round()),
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "alpha": lambda x, y: torch.add(x, y, alpha=3) * x.sub(y, alpha=0.5),
    "where": lambda x, y: torch.where(x > y, x, 2 * y),
    "where method": lambda x, y: x.where(y > 0, 1.5),
    "clamp tensors": lambda x, y: x.clamp(min=y + 0.125),
    "max": torch.max,
    "nextafter": lambda x, y: torch.nextafter(x.detach(), y.detach()),
    "isclose": lambda x, y: torch.isclose(x, y, rtol=0.1),
    "fmax": lambda x, y: torch.fmax(x, y + 0.125),
    "fmin": lambda x, y: torch.fmin(x, y + 0.125),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, 0.75),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
}
INTEGER = {
    **named(
        "add sub mul maximum minimum eq lt ge bitwise_and bitwise_or bitwise_xor div logical_xor"
    ),
    "floor_divide": lambda x, y: x // (y | 2),
    "remainder": lambda x, y: x % (y | 2),
    "fmod": lambda x, y: x.fmod(y | 2),
    "trunc": lambda x, y: x.div(y | 2, rounding_mode="trunc"),
    "pow": lambda x, y: x ** (y & 7) + x**2,
    "shifts": lambda x, y: (x << (y & 7)) ^ (x >> (y & 7)),
    "unary": lambda x, y: ~x + abs(y) * x.sign() - (-x).floor(),
    "clamp": lambda x, y: x.clamp(3, 100).relu(),
    "softsign": lambda x, y: F.softsign(x),
    "numbers": lambda x, y: (x * 3 + 100) * (y > 5) + 0.5,
}
