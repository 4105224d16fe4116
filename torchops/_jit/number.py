"""A number argument while its function is traced.

Arithmetic on it is remembered as a Python function of the call's arguments, so a new value needs
no new trace. Anything that needs the value itself, such as a branch or math.sqrt, pins it: the
trace then holds only while that value stays the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchops import _arguments as arguments

Source = Callable[[tuple[Any, ...]], Any]
Pin = tuple[Source, str]

# Steps past which repeating the arithmetic on each call is not worth it.
_MAX_STEPS = 64


class Number:
    def __init__(self, value: Any, source: Source, pins: list[Pin], steps: int = 0) -> None:
        self.value, self.source, self._pins, self._steps = value, source, pins, steps

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets isinstance(number, float) answer as it would for the value."""
        return type(self.value)

    def pinned(self) -> Any:
        self._pins.append((self.source, repr(self.value)))
        return self.value

    def derive(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function` of operands, of which this is one."""
        if not all(isinstance(x, (Number, *arguments.NUMBERS)) for x in operands):
            if any(isinstance(x, torch.Tensor) for x in operands):
                return NotImplemented
            return function(*(x.pinned() if type(x) is Number else x for x in operands))
        value = function(*(x.value if type(x) is Number else x for x in operands))
        first, *rest = (x.source if type(x) is Number else _fixed(x) for x in operands)
        source: Source
        if rest:
            source = lambda args, second=rest[0]: function(first(args), second(args))  # type: ignore[misc]  # noqa: E731
        else:
            source = lambda args: function(first(args))  # noqa: E731
        if function is operator.pow:  # the one operator whose type depends on the values
            self._pins.append((lambda args: type(source(args)), repr(type(value))))
        steps = 1 + sum(x._steps for x in operands if type(x) is Number)
        result = Number(value, source, self._pins, steps)
        return result.pinned() if steps > _MAX_STEPS or isinstance(value, complex) else result

    def __bool__(self) -> bool:
        return bool(self.derive(bool, self).pinned())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            hasattr(x, "recorder")
            for x in tree_leaves((args, kwargs))
            if isinstance(x, torch.Tensor)
        ):
            return NotImplemented
        args, kwargs = tree_map_only(Number, Number.pinned, (args, kwargs or {}))
        return func(*args, **kwargs)


def _fixed(value: Any) -> Source:
    return lambda args: value


def _install_operators() -> None:
    def method(name: str, body: Callable[..., Any]) -> None:
        setattr(Number, f"__{name}__", body)

    for name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split():
        function = getattr(operator, name)
        method(name.rstrip("_"), lambda self, other, f=function: self.derive(f, self, other))
        method("r" + name.rstrip("_"), lambda self, other, f=function: self.derive(f, other, self))
    for name in "eq ne lt le gt ge".split():
        method(name, lambda self, other, f=getattr(operator, name): self.derive(f, self, other))  # noqa: B008
    for name in "neg pos abs invert".split():
        method(name, lambda self, f=getattr(operator, name): self.derive(f, self))  # noqa: B008
    conversions: list[Callable[..., Any]] = [
        float,
        int,
        operator.index,
        round,
        hash,
        repr,
        str,
        format,
        divmod,
        math.floor,
        math.ceil,
        math.trunc,
    ]
    for convert in conversions:
        method(convert.__name__, lambda self, *rest, f=convert: f(self.pinned(), *rest))


_install_operators()
