"""Has torch check a call on dummy tensors, and again whenever a number argument changes.

Whether torch accepts a number can depend on its value: 300 does not fill an int8 tensor.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import CPP_NAMES
from torchops._extension import native
from torchops._trace import names, promotion
from torchops._trace.functions import PREDICATES
from torchops._trace.proxy_number import ProxyNumber
from torchops._trace.trace_state import TraceState

# The first two operands of these functions may be any number, even a divisor of 0.
_UNCHECKED = frozenset(
    """add sub rsub mul div floor_divide remainder fmod copysign xlogy xlog1py eq ne lt le gt ge
    bitwise_and bitwise_or bitwise_xor""".split()
)
# With a float result, these functions refuse only a number that overflows its dtype.
_OVERFLOW_ONLY = _UNCHECKED | frozenset(
    """addcmul addcdiv lerp pow where masked_fill full_like clamp clamp_min clamp_max nan_to_num
    leaky_relu elu threshold""".split()
)
_FITS_EVERY_FLOAT = 65504  # float16's largest value; float8 is checked as bfloat16.
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def check(
    state: TraceState, call: names.Call, func: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, torch.dtype]:
    """Returns a dummy tensor for the result, and the dtype that the operands are promoted to.

    If an operand is a number that can change between calls, the check is also put on the tape.
    """
    call_args = [*args, *kwargs.values()]
    examples = [state.example(x) for x in call_args]
    changing = []
    for index, x in enumerate(call_args):
        is_operand = index < min(2, len(args)) and call.entry in _UNCHECKED
        if is_operand and type(examples[index]) in (int, float):
            examples[index] = type(examples[index])(1)
        elif type(x) is ProxyNumber or isinstance(x, _SYMBOLIC):
            changing.append(index)
    keywords, count = list(kwargs), len(args)

    def result_with(*values: Any) -> Tensor:
        call_values = list(examples)
        for index, value in zip(changing, values, strict=True):
            call_values[index] = value
        try:
            named = dict(zip(keywords, call_values[count:], strict=True))
            return promotion.result_of(func, call_values[:count], named)
        except (RuntimeError, OverflowError) as error:
            raise names.not_allowed(call.entry, error) from None

    result = result_with(*(examples[index] for index in changing))
    if result.dtype not in CPP_NAMES:
        raise names.unsupported_result(call.entry, result.dtype)
    operands = [x for x in examples if isinstance(x, Tensor | int | float)]
    if call.entry == "isclose":
        operands = [x for x in operands if isinstance(x, Tensor)]
    # An in-place call computes in the promoted type, although its result keeps its own.
    mixes = call.entry != "masked_fill" and sum(isinstance(x, Tensor) for x in operands) > 1
    try:
        promotes = call.entry in PREDICATES or (call.in_place and mixes)
        common = promotion.promoted(operands) if promotes else result.dtype
    except RuntimeError as error:
        raise names.not_allowed(call.entry, error) from None

    if changing:
        lenient = call.entry in _OVERFLOW_ONLY and result.is_floating_point()

        @functools.lru_cache(maxsize=64, typed=True)
        def ask_torch(*values: Any) -> None:
            with native.ThreadState.pristine():
                result_with(*values)

        def check_again(*values: Any) -> None:
            values = tuple(_representative(x, common) for x in values)
            if not (lenient and all(abs(x) <= _FITS_EVERY_FLOAT for x in values)):
                ask_torch(*values)

        tape = state.tape
        numbers = [call_args[index] for index in changing]
        tape.record(check_again, list(map(tape.index_of, numbers)))
    return result, common


def _representative(x: Any, dtype: torch.dtype) -> Any:
    """Replaces a symbolic number by a concrete one that torch accepts or refuses alike.

    Guards ensure that both lie on the same side of `dtype`'s limits and, for integers, of 0.
    """
    if not isinstance(x, _SYMBOLIC):
        return True if isinstance(x, torch.SymBool) else x
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    kind = int if isinstance(x, arguments.INTEGERS) else float
    if dtype != torch.bool and dtype.itemsize < 8:
        info: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if kind is float or info.max < 2**63:
            if guard_or_false(x > kind(info.max)):
                return kind(info.max * 2 + 2)
            if guard_or_false(x < kind(info.min) - (info.max if info.min == 0 else 0)):
                return kind(-info.max * 2 - 4)
    return kind(-1 if not dtype.is_floating_point and guard_or_false(x < 0) else 1)
