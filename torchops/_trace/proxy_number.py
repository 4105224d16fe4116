"""Proxies for a traced function's number arguments, and the tape of arithmetic on them.

Each call replays the tape, so a new value needs no new trace. Anything that needs the value itself,
such as a comparison or math.sqrt, specializes the trace: it then holds only while that value, or
the comparison's outcome, stays the same.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchops import _arguments as arguments

# Makes a program's inputs from a call's operands, or gives None if the trace does not hold.
Inputs = Callable[[Sequence[Any]], Sequence[Any] | None]

Draw = Callable[[torch.device], Any]
# As Inputs, for many items at once. Each operand and input is a column, which holds one shared
# value or a value for each item.
Columns = Callable[[Sequence[Sequence[Any]], Draw], Sequence[Sequence[Any]] | None]

# Past this many entries, replaying the arithmetic on each call is not worth it.
_MAX_ENTRIES = 512
# A program can do this arithmetic on sizes itself, as layout ops.
_EXACT = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)


class _TapeEntry(NamedTuple):
    place: int
    function: Callable[..., Any]
    sources: Sequence[int]


class Tape:
    """Records arithmetic and checks on numbers, so that each call can replay them.

    `values` holds the call's operands, and then constants and the entries' results. A *place* is an
    index into it. If a replayed entry raises, the trace does not hold for that call.

    Attributes:
        elidable: the places of entries that check nothing, and so are dropped if unused.
        formulas: the function and operands of each elidable entry that `derive` made.
    """

    def __init__(self, operands: Sequence[Any]) -> None:
        self.values = list(operands)
        self.elidable: set[int] = set()
        self.formulas: dict[int, tuple[Callable[..., Any] | None, tuple[Any, ...]]] = {}
        self._operands = len(operands)
        self._entries: list[_TapeEntry] = []
        self._draws: list[tuple[int, torch.device]] = []

    @property
    def is_full(self) -> bool:
        return len(self._entries) - len(self.elidable) >= _MAX_ENTRIES

    def constant(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def record(
        self, function: Callable[..., Any], places: Sequence[int], elidable: bool = False
    ) -> int:
        """Calls `function` now, adds it to the tape, and returns its result's place.

        If it raises, the trace holds only for calls in which it raises too.
        """
        try:
            value = function(*_getter(places)(self.values))
        except (ArithmeticError, ValueError):
            self.defer(_failing(function), places, None)
            raise
        place = self.defer(function, places, value)
        self.elidable.update([place] if elidable else [])
        return place

    def defer(self, function: Callable[..., Any], places: Sequence[int], for_now: Any) -> int:
        """Adds an entry without running it. `for_now` stands for its result while tracing."""
        self._entries.append(_TapeEntry(self.constant(for_now), function, places))
        return self._entries[-1].place

    def specialize(self, place: int) -> Any:
        """Returns the value at `place`, and adds a check that later calls have the same value."""
        if type(self.values[place]) is torch.SymInt:
            place = self.record(int, [place])
        value = self.values[place]
        if isinstance(value, bool | type):
            self.record(_expect_identical, (place, self.constant(value)))
        else:
            self.record(_expect_equal, (place, self.constant(repr(value))))
        return value

    def draw(self, device: torch.device) -> int:
        """Reserves a place for a seed, which is drawn only once the trace is known to hold."""
        self._draws.append((self.constant(None), device))
        return self._draws[-1][0]

    def inputs(self, places: Sequence[int]) -> Inputs | None:
        """Returns a function that replays the tape and picks the values at `places`.

        The result is None where those values are just the call's operands.
        """
        pick, rest = _getter(places), self.values[self._operands :]
        entries, draws = self._entries_for(places), self._draws
        if not entries and all(place < self._operands for place in places):
            return None if list(places) == list(range(self._operands)) else pick

        def run(operands: Sequence[Any]) -> Sequence[Any] | None:
            values = [*operands, *rest]
            try:
                for place, function, take in entries:
                    values[place] = function(*take(values))
            except (ArithmeticError, ValueError, TypeError):
                return None
            for place, device in draws:
                values[place] = arguments.draw_seed(device)
            return pick(values)  # type: ignore[no-any-return]

        return run

    def columns(self, places: Sequence[int]) -> Columns:
        """As `inputs`, but the function replays the tape for many items at once."""
        pick, rest = _getter(places), [(x,) for x in self.values[self._operands :]]
        entries, draws = self._entries_for(places), self._draws

        def run(operands: Sequence[Sequence[Any]], draw: Draw) -> Sequence[Sequence[Any]] | None:
            values = [*operands, *rest]
            try:
                for place, function, take in entries:
                    count = max(map(len, sources := take(values)))
                    cycled = (itertools.islice(itertools.cycle(x), count) for x in sources)
                    values[place] = list(map(function, *cycled))
            except (ArithmeticError, ValueError, TypeError):
                return None
            for place, device in draws:
                values[place] = (draw(device),)
            return pick(values)  # type: ignore[no-any-return]

        return run

    def _entries_for(self, places: Sequence[int]) -> list[Any]:
        """Returns the entries to replay: all but the elidable ones that nothing needs."""
        used, entries = set(places), list[Any]()
        for place, function, sources in reversed(self._entries):
            if place in used or place not in self.elidable:
                used.update(sources)
                entries.insert(0, (place, function, _getter(sources)))
        return entries


def _getter(places: Sequence[int]) -> Callable[[Any], Any]:
    """As operator.itemgetter, but the getter returns a sequence even for one place."""
    if len(places) == 1:
        return operator.itemgetter(slice(places[0], places[0] + 1))
    return operator.itemgetter(*places)


def _expect_identical(value: Any, wanted: Any) -> None:
    if value is not wanted:
        raise ValueError


def _expect_equal(value: Any, wanted: str) -> None:
    if repr(value) != wanted:
        raise ValueError


def _failing(function: Callable[..., Any]) -> Callable[..., None]:
    """Returns a check that passes only where `function` raises."""

    def expect(*values: Any) -> None:
        try:
            function(*values)
        except (ArithmeticError, ValueError):
            return
        raise ValueError

    return expect


class ProxyNumber:
    """Stands for a number while tracing.

    The class has no public attributes, so that `__getattr__` forwards every one to the value.
    """

    def __init__(self, tape: Tape, place: int) -> None:
        self._tape, self._place = tape, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets isinstance(number, float) answer as it would for the value."""
        return type(current(self))

    def __bool__(self) -> bool:
        return bool(specialize(derive(bool, self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(specialize(self), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Exists so that torch's argument parser lets a ProxyNumber through to the tracer."""
        raise RuntimeError("torchops.transform: a number argument of fn was kept for later use")


def slot_of(x: ProxyNumber) -> int:
    return x._place


def current(x: Any) -> Any:
    """Returns the value in this call, without a check: the trace must not depend on it."""
    return x._tape.values[x._place] if type(x) is ProxyNumber else x


def specialize(x: Any) -> Any:
    """Returns the value, and makes the trace hold only for that value."""
    return x._tape.specialize(x._place) if type(x) is ProxyNumber else x


def derive_elidable(function: Callable[..., Any], *operands: Any) -> Any:
    return derive(function, *operands, elidable=True)


def derive(function: Callable[..., Any], *operands: Any, elidable: bool = False) -> Any:
    """Applies `function` to numbers. If one is a ProxyNumber, it does so on the tape."""
    tape = next((x._tape for x in operands if type(x) is ProxyNumber), None)
    if tape is None or tape.is_full or not all(isinstance(x, arguments.NUMBERS) for x in operands):
        return function(*map(specialize, operands))
    places = [x._place if type(x) is ProxyNumber else tape.constant(x) for x in operands]
    is_of_sizes = all(
        x._place in tape.elidable if type(x) is ProxyNumber else type(x) is int for x in operands
    )
    result = ProxyNumber(
        tape, tape.record(function, places, elidable or (is_of_sizes and function in _EXACT))
    )
    if result._place in tape.elidable:
        tape.formulas[result._place] = (function, operands)
    if function is operator.pow:  # Only pow's result type depends on the values.
        tape.specialize(tape.record(type, [result._place]))
    return specialize(result) if isinstance(result, complex) else result


def _install_operators() -> None:
    """Gives ProxyNumber its arithmetic, comparison and conversion methods."""

    def method(name: str, body: Callable[..., Any]) -> None:
        setattr(ProxyNumber, f"__{name}__", body)

    def binary(name: str, compute: Callable[[Any, Any], Any]) -> None:
        def body(self: ProxyNumber, other: Any) -> Any:
            return NotImplemented if isinstance(other, torch.Tensor) else compute(self, other)

        method(name, body)

    def test(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Wraps a comparison so that it returns a real bool, as `is` and `match` need."""

        def compute(a: Any, b: Any) -> Any:
            result = derive(function, a, b)
            return bool(result) if type(result) is ProxyNumber else result

        return compute

    for name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split():
        function = getattr(operator, name)
        binary(name.rstrip("_"), lambda a, b, f=function: derive(f, a, b))  # type: ignore[misc]
        binary("r" + name.rstrip("_"), lambda a, b, f=function: derive(f, b, a))  # type: ignore[misc]
    for name in "eq ne lt le gt ge".split():
        binary(name, test(getattr(operator, name)))
    for name in "neg pos abs invert".split():
        method(name, lambda self, f=getattr(operator, name): derive(f, self))  # noqa: B008
    conversions: list[Callable[..., Any]] = [
        *(float, int, operator.index, round, hash, repr, str, format, divmod),
        *(math.floor, math.ceil, math.trunc),
    ]
    for convert in conversions:
        method(
            convert.__name__,
            lambda self, *rest, f=convert: f(specialize(self), *map(specialize, rest)),
        )
    method("rdivmod", lambda self, other: divmod(other, specialize(self)))


_install_operators()
