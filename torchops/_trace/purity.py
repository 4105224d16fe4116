"""Tells which values are pure: they always behave alike, so a guard needs only their identity."""

from __future__ import annotations

import builtins
import functools
import numbers
import types
from typing import Any, TypeVar

import torch

from torchops import _torch
from torchops._trace import names

T = TypeVar("T")

_IMMUTABLE = (
    *(
        numbers.Number,
        str,
        bytes,
        range,
        types.NoneType,
        types.EllipsisType,
        types.NotImplementedType,
    ),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *_torch.OPERATORS,
)
# These classes are not pure: by catching one, a function can notice that an attribute is missing.
_CATCH_MISSING = (AttributeError, Exception, BaseException)
_BUILT_IN = """
    abs all any bool callable dict divmod enumerate filter float frozenset int isinstance issubclass
    len list map max min object pow range reversed round set slice sorted str sum tuple type zip
"""

# The values declared pure, by id. Holding them here keeps their ids from being reused.
_declared: dict[int, object] = {}
# The code of functions that only call the function in their one closure cell.
forwarders: set[types.CodeType] = {torch.autograd.function.once_differentiable(abs).__code__}
# A subclass from nn.fuse names its base in this attribute, if a trace runs the base's forward.
STOCK_CLASS = "_torchops_stock_class"


def pure(value: T) -> T:
    """Declares that calling `value` depends on nothing but the arguments."""
    _declared[id(value)] = value
    return value


for _name in _BUILT_IN.split():
    pure(getattr(builtins, _name))
pure(functools.reduce)
pure(functools.partial)
pure(torch.is_tensor)
# These functions count as pure because a trace's key holds what they return.
pure(torch.get_default_dtype)
pure(torch.is_grad_enabled)
pure(torch.is_inference_mode_enabled)


def is_pure(value: Any) -> bool:
    if isinstance(value, int | float | str) and hasattr(value, "__dict__"):
        return False  # An instance of a subclass can have mutable attributes.
    if id(value) in _declared or isinstance(value, _IMMUTABLE) or is_ufunc(value):
        return True
    if isinstance(value, type):
        if issubclass(value, BaseException):
            return value not in _CATCH_MISSING
        package = value.__module__.partition(".")[0]
        return package in ("torch", "numbers") or issubclass(value, numbers.Number)
    if isinstance(value, types.BuiltinFunctionType) and value.__module__ in ("math", "_operator"):
        return True
    return names.is_torch_function(value)  # The tracer sees any call of a torch function.


def stock_class(module: torch.nn.Module) -> Any:
    """Returns the class whose forward the module runs inside a trace."""
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return vars(owner).get(STOCK_CLASS, type(module))


def is_ufunc(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("numpy", "ufunc")
