"""The names under which generated CUDA kernels appear in a profile.

A program's text holds no name, so that equal formulas share their compiled kernels. Whoever makes a
program registers a name for it here instead, and the first name of a text stays.
"""

from __future__ import annotations

import functools
from typing import Any

PREFIX = "torchops_"
# This names a program that came without a function, as from an export or a Dynamo graph.
DEFAULT = "transform"
_MAX_NAMES = 2**16

# The keys are hashes, since a program's text can be hundreds of kilobytes long.
_names: dict[int, str] = {}


def register(text: str, name: str) -> str:
    """Names the program, and returns its text."""
    if len(_names) >= _MAX_NAMES:
        _names.clear()
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in name).split()
    _names.setdefault(hash(text.encode()), "_".join(words) or DEFAULT)
    return text


def register_derived(text: str, source: str | bytes, suffix: str = "") -> str:
    """Names a program after the one that it was made from, and returns its text."""
    return register(text, f"{of_program(source)} {suffix}")


def of_program(text: str | bytes) -> str:
    return _names.get(hash(text.encode() if isinstance(text, str) else text), DEFAULT)


def of_function(fn: Any) -> str:
    """Returns a callable's name. A method's includes its class, and an object has its class's."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name: str = getattr(fn, "__qualname__", type(fn).__name__)
    return name.rpartition("<locals>.")[2].removeprefix("_VariableFunctionsClass.")
