"""Finds the table entry for a torch function, or the reason that a transform cannot have it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchops._jit.functions import ALIASES, FUNCTIONS

CONVERSIONS = frozenset(
    "to type type_as half bfloat16 float double byte char short int long bool".split()
)
# What a trace is keyed on, and so may be asked of a tensor.
QUESTIONS = frozenset(
    "dtype itemsize element_size is_floating_point is_complex is_signed result_type".split()
)
SCALAR_FACTORIES = frozenset("tensor as_tensor scalar_tensor zeros ones full".split())

_VALUE_READS = frozenset(
    "__bool__ __float__ __int__ __index__ __contains__ item tolist numpy is_nonzero".split()
)
_REDUCTIONS = """
    sum mean prod max min amax amin argmax argmin all any norm std var logsumexp cumsum softmax
    log_softmax layer_norm rms_norm
""".split()


class Call(NamedTuple):
    entry: str
    reflected: bool = False
    in_place: bool = False


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    if name == "__get__":  # a property
        owner = func.__self__
        name = getattr(owner, "__name__", None) or owner.fget.__name__
    return name.partition(".")[0].removeprefix("special_")


def resolve(name: str) -> Call | None:
    bare = name.strip("_")
    readings = [Call(bare, in_place=name.endswith("_") and not name.endswith("__"))]
    if name.startswith("__"):
        prefixed = {"r": Call(bare[1:], reflected=True), "i": Call(bare[1:], in_place=True)}
        readings += [prefixed[bare[0]]] if bare[0] in prefixed else []
    for reading in readings:
        if (entry := ALIASES.get(reading.entry, reading.entry)) in FUNCTIONS:
            return reading._replace(entry=entry)
    return None


def refusal(name: str) -> ValueError:
    if name in _VALUE_READS:
        what = "branches on" if name in ("__bool__", "is_nonzero") else f"reads, through {name},"
        return refused(
            f"{what} a tensor's value", "choose between values with torch.where(condition, a, b)"
        )
    if name in _REDUCTIONS:
        return refused(
            f"calls {name}, a reduction", "compute it outside, and pass the result as an argument"
        )
    return refused(
        f"uses {name}, which is not one of the supported elementwise operations",
        "do that outside, and pass the result as an argument",
    )


def too_many(limit: int, what: str) -> ValueError:
    return refused(f"has more than {limit} {what}", "split it into several transforms")


def refused(what: str, way_out: str) -> ValueError:
    return ValueError(f"torchops.transform: fn {what}; {way_out}")
