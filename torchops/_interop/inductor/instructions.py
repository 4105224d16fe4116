"""Maps the basic operations (decomposition.py) to Inductor's ops, with bit-identical results."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.index_propagation import IndexPropVar
from torch._inductor.virtualized import OpsValue, V, ops

_NAMES = dict(div="truediv", magnitude="abs", quotient="truncdiv", rint="round", power="pow")

# These operations are inline PTX. Triton would contract a product and a sum, divide approximately,
# negate as 0 - x, and flush subnormals in the others.
_PTX = {
    **{op: f"{op}.rn.T" for op in ("add", "sub", "mul", "div", "sqrt")},
    "neg": "neg.T",
    "fma": "fma.rn.T",
    "floor": "cvt.rmi.T.T",
    "ceil": "cvt.rpi.T.T",
    "trunc": "cvt.rzi.T.T",
    "rint": "cvt.rni.T.T",
}
_REGISTERS = {torch.float32: ("f32", "f"), torch.float64: ("f64", "d")}
# Computes $1 / (1 + $2), as `divide_by_one_plus` in csrc/numeric/functions.h does.
_GATED = (
    "{.reg .f32 r; fma.rn.f32 r, $2, 0f3E800000, 0f3E800000; rcp.approx.ftz.f32 r, r; "
    "mul.rn.f32 r, r, 0f3E800000; mul.rn.f32 $0, $1, r;}"
)
_E4M3_CODE = "{.reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, 0f00000000, $1; cvt.u32.u16 $0, h;}"
_E4M3_VALUE = (
    "{.reg .b16 h; .reg .b32 w; cvt.u16.u32 h, $1; cvt.rn.f16x2.e4m3x2 w, h; "
    "cvt.u16.u32 h, w; cvt.f32.f16 $0, h;}"
)


def optimisation_barrier(x: Any) -> Any:
    """Hides `x` from index propagation, which folds constants without rounding or wrapping."""
    value = x.value if isinstance(x, OpsValue) else x
    if isinstance(value, IndexPropVar):
        return OpsValue(IndexPropVar(V.ops.unwrap(value)))  # type: ignore[attr-defined]
    return x


def number(value: Any, dtype: torch.dtype) -> Any:
    return optimisation_barrier(ops.constant(value, dtype))


def rounded(x: Any, half: torch.dtype) -> Any:
    """Rounds `x` to `half` by a bit cast, because Inductor drops a cast to a half type and back."""
    return ops.to_dtype_bitcast(x, half, half)


def converted(x: Any, source: torch.dtype, dtype: torch.dtype) -> Any:
    return ops.to_dtype(x, dtype, src_dtype=source)


def computed(op: str, dtype: torch.dtype, on_gpu: bool, *operands: Any) -> Any:
    """Emits the Inductor ops for one primitive. `dtype` is that of the last operand."""
    if op in ("maximum", "minimum") and dtype.is_floating_point:
        a, b = operands
        beats = ops.gt if op == "maximum" else ops.lt
        return ops.where(ops.logical_or(beats(a, b), ops.ne(a, a)), a, b)
    if op == "e4m3_code":
        return _assembly(_E4M3_CODE, "=r,f", torch.int32, *operands)
    if op == "e4m3_value":
        return _assembly(_E4M3_VALUE, "=f,r", torch.float32, *operands)
    if op == "divide_by_scale":
        a, b, reciprocal = operands
        if not on_gpu:
            return ops.truediv(a, b)
        near = computed("mul", dtype, True, a, reciprocal)
        excess = computed("fma", dtype, True, near, b, computed("neg", dtype, True, a))
        return computed("fma", dtype, True, computed("neg", dtype, True, excess), reciprocal, near)
    if on_gpu and op in _PTX and dtype.is_floating_point:
        kind, register = _REGISTERS[dtype]
        registers = ", ".join(f"${index}" for index in range(len(operands) + 1))
        constraints = "=" + ",".join(register * (len(operands) + 1))
        instruction = _PTX[op].replace("T", kind)
        return _assembly(f"{instruction} {registers};", constraints, dtype, *operands)
    if op == "gate" and on_gpu:
        a, b = operands
        if dtype == torch.float32:
            return _assembly(_GATED, "=f,f,f", dtype, a, ops.exp(ops.neg(b)))
        return computed("mul", dtype, True, a, computed("sigmoid", dtype, True, b))
    if op in ("sigmoid", "gate"):
        one = number(1.0, dtype)
        whole = operands[0] if op == "gate" else one
        return ops.truediv(whole, ops.add(one, ops.exp(ops.neg(operands[-1]))))
    return getattr(ops, _NAMES.get(op, op))(*operands)


def _assembly(text: str, constraints: str, dtype: torch.dtype, *operands: Any) -> Any:
    return ops.inline_asm_elementwise(*operands, asm=text, constraints=constraints, dtype=dtype)
