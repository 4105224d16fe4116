"""Maps torch functions to entries of FUNCTIONS, and words the errors for unsupported calls."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from torchops import _torch
from torchops._trace.functions import ALIASES, FUNCTIONS

CONVERSIONS = frozenset(
    "to type type_as half bfloat16 float double byte char short int long bool".split()
)
# fn may ask these of a tensor, because the trace's key covers the answers.
METADATA_QUERIES = frozenset(
    """dtype itemsize element_size is_floating_point is_complex is_signed result_type
    requires_grad""".split()
)
SCALAR_FACTORIES = frozenset("tensor as_tensor scalar_tensor zeros ones full".split())

COMPILED_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)

_VALUE_READS = frozenset(
    "__bool__ __float__ __int__ __index__ __contains__ item tolist numpy is_nonzero".split()
)
_REDUCTIONS = """
    prod aminmax median mode nansum nanmean count_nonzero cumsum cumprod
""".split()


class Call(NamedTuple):
    """An entry of FUNCTIONS, and the form in which it was called: `__radd__` is reflected."""

    entry: str
    reflected: bool = False
    in_place: bool = False


def is_torch_function(func: Any) -> bool:
    """Whether `func` is torch's own, judged by properties that functools.wraps does not copy."""
    if type(func) is types.FunctionType:
        return func.__globals__.get("__name__") in _torch.PYTHON_FUNCTION_HOMES
    if type(func) is types.BuiltinFunctionType:
        homes = _torch.COMPILED_FUNCTION_HOMES
        return any(getattr(home, func.__name__, None) is func for home in homes)
    return isinstance(func, COMPILED_METHODS) and func.__objclass__ is _torch.TensorBase


def name_of(func: Any) -> str:
    """Returns a torch function's bare name. Any other is qualified, and so matches no entry."""
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):  # A property's setter gets the suffix "=".
        return name_of(getattr(func.__self__, "fget", func.__self__)) + "=" * (name == "__set__")
    if isinstance(func, _torch.OPERATORS):
        namespace, name = str(func).split(".")[:2]
        if namespace != "aten":
            return f"{namespace}::{name}"
    elif not is_torch_function(func):
        return f"{getattr(func, '__module__', '')}.{name}"
    return name.removeprefix("special_")


def resolve(name: str) -> Call | None:
    """Returns the entry for a name such as `add`, `add_` or `__radd__`, or None if it has none."""
    bare = name.strip("_")
    if not bare:
        return None
    readings = [Call(bare, in_place=name.endswith("_") and not name.endswith("__"))]
    if name.startswith("__"):
        prefixed = {"r": Call(bare[1:], reflected=True), "i": Call(bare[1:], in_place=True)}
        readings += [prefixed[bare[0]]] if bare[0] in prefixed else []
    for reading in readings:
        if (entry := ALIASES.get(reading.entry, reading.entry)) in FUNCTIONS:
            return reading._replace(entry=entry)
    return None


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call changes one of its tensors."""
    call = resolve(name)
    is_dunder = name.endswith("__")
    is_marked = name == "__setitem__" or (name.endswith(("_", "=")) and not is_dunder)
    in_place = call.in_place if call else is_marked
    return bool(in_place or kwargs.get("inplace") or kwargs.get("out") is not None)


def refusal(name: str) -> ValueError:
    """Returns the error for a function that a transform does not support."""
    if name in _VALUE_READS:
        what = "branches on" if name in ("__bool__", "is_nonzero") else f"reads, through {name},"
        remedy = "choose between values with torch.where(condition, a, b)"
        return refused(f"{what} a tensor's value", remedy)
    if name in _REDUCTIONS:
        remedy = "compute it outside, and pass the result as an argument"
        return refused(f"calls {name}, a reduction that is not supported", remedy)
    remedy = "do that outside, and pass the result as an argument"
    return refused(f"uses {name}, which is not one of the supported operations", remedy)


def not_allowed(name: str, error: Exception) -> TypeError:
    return TypeError(f"torchops.transform: fn calls {name} as torch does not allow: {error}")


def invalid(name: str, problem: object) -> ValueError:
    return ValueError(f"torchops.transform: fn calls {name} as torch does not allow: {problem}")


def unsupported(name: str, error: Exception) -> TypeError:
    return TypeError(f"torchops.transform: fn calls {name} in an unsupported way: {error}")


def unsupported_result(name: str, dtype: object) -> TypeError:
    return TypeError(f"torchops.transform: {name} gives {dtype}, which is not supported")


def too_many(limit: int, what: str) -> ValueError:
    return refused(f"has more than {limit} {what}", "split it into several transforms")


def refused(what: str, remedy: str) -> ValueError:
    return ValueError(f"torchops.transform: fn {what}; {remedy}")
