"""Proxies for a traced function's number arguments, and the tape of arithmetic on them.

Each call replays the tape, so a new value needs no new trace. Anything that needs the value itself,
such as a comparison or math.sqrt, specializes the trace: it then holds only while that value, or
the comparison's outcome, stays the same.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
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
_IDENTITIES = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


class _TapeEntry(NamedTuple):
    tape_index: int
    function: Callable[..., Any]
    sources: Sequence[int]


class Tape:
    """Records arithmetic and checks on numbers, so that each call can replay them.

    `values` holds the call's operands, and then constants and the entries' results. A *tape index*
    is an index into it. If a replayed entry raises, the trace does not hold for that call.

    Attributes:
        elidable: the tape indices of entries that check nothing, and so are dropped if unused.
        formulas: the function and operands of each elidable entry that `derive` made.
    """

    def __init__(self, operands: Sequence[Any]) -> None:
        self.values = list(operands)
        self.elidable: set[int] = set()
        self.formulas: dict[int, tuple[Callable[..., Any] | None, tuple[Any, ...]]] = {}
        self._operands = len(operands)
        self.entries: list[_TapeEntry] = []
        self.asked_at: tuple[int, ...] = ()
        self._draws: list[tuple[int, torch.device]] = []

    @property
    def is_full(self) -> bool:
        return len(self.entries) - len(self.elidable) >= _MAX_ENTRIES

    def constant(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def index_of(self, x: Any) -> int:
        return x._tape_index if type(x) is ProxyNumber else self.constant(x)

    def record(
        self, function: Callable[..., Any], tape_indices: Sequence[int], elidable: bool = False
    ) -> int:
        """Calls `function` now, adds it to the tape, and returns its result's tape index.

        If it raises, the trace holds only for calls in which it raises too.
        """
        try:
            value = function(*_getter(tape_indices)(self.values))
        except (ArithmeticError, ValueError):
            self.defer(_failing(function), tape_indices, None)
            raise
        tape_index = self.defer(function, tape_indices, value)
        self.elidable.update([tape_index] if elidable else [])
        return tape_index

    def defer(self, function: Callable[..., Any], tape_indices: Sequence[int], for_now: Any) -> int:
        """Adds an entry without running it. `for_now` stands for its result while tracing."""
        self.entries.append(_TapeEntry(self.constant(for_now), function, tape_indices))
        return self.entries[-1].tape_index

    def specialize(self, tape_index: int) -> Any:
        """Returns a value of the tape, and adds a check that later calls have the same one."""
        if type(self.values[tape_index]) is torch.SymInt:
            tape_index = self.record(int, [tape_index])
        value = self.values[tape_index]
        if isinstance(value, bool | type):
            self.record(_expect_identical, (tape_index, self.constant(value)))
        else:
            self.record(_expect_equal, (tape_index, self.constant(repr(value))))
        return value

    def forgive_parser(self, caller: Any) -> None:
        """Drops the checks that torch's argument parser added in the call that `caller` is making.

        The parser tries `__index__` on a size, but hands the ProxyNumber itself to the tracer.
        """
        if self.asked_at[:2] == (id(caller), caller.f_lasti):
            del self.entries[self.asked_at[2] :]
        self.asked_at = ()

    def draw(self, device: torch.device) -> int:
        """Reserves a tape index for a seed, which is drawn only once the trace is known to hold."""
        self._draws.append((self.constant(None), device))
        return self._draws[-1][0]

    def inputs(self, tape_indices: Sequence[int]) -> Inputs | None:
        """Returns a function that replays the tape and picks the values at `tape_indices`.

        The result is None where those values are just the call's operands.
        """
        pick, rest = _getter(tape_indices), self.values[self._operands :]
        entries, draws = self._entries_for(tape_indices), self._draws
        if not entries and all(tape_index < self._operands for tape_index in tape_indices):
            return None if list(tape_indices) == list(range(self._operands)) else pick

        def run(operands: Sequence[Any]) -> Sequence[Any] | None:
            values = [*operands, *rest]
            try:
                for tape_index, function, take in entries:
                    values[tape_index] = function(*take(values))
            except (ArithmeticError, ValueError, TypeError):
                return None
            for tape_index, device in draws:
                values[tape_index] = arguments.draw_seed(device)
            return pick(values)  # type: ignore[no-any-return]

        return run

    def columns(self, tape_indices: Sequence[int]) -> Columns:
        """As `inputs`, but the function replays the tape for many items at once."""
        pick, rest = _getter(tape_indices), [(x,) for x in self.values[self._operands :]]
        entries, draws = self._entries_for(tape_indices), self._draws

        def run(operands: Sequence[Sequence[Any]], draw: Draw) -> Sequence[Sequence[Any]] | None:
            values = [*operands, *rest]
            try:
                for tape_index, function, take in entries:
                    count = max(map(len, sources := take(values)))
                    cycled = (itertools.islice(itertools.cycle(x), count) for x in sources)
                    values[tape_index] = list(map(function, *cycled))
            except (ArithmeticError, ValueError, TypeError):
                return None
            for tape_index, device in draws:
                values[tape_index] = (draw(device),)
            return pick(values)  # type: ignore[no-any-return]

        return run

    def _entries_for(self, tape_indices: Sequence[int]) -> list[Any]:
        """Returns the entries to replay: all but the elidable ones that nothing needs."""
        used, entries = set(tape_indices), list[Any]()
        for tape_index, function, sources in reversed(self.entries):
            if tape_index in used or tape_index not in self.elidable:
                used.update(sources)
                entries.insert(0, (tape_index, function, _getter(sources)))
        return entries


def _getter(tape_indices: Sequence[int]) -> Callable[[Any], Any]:
    """As operator.itemgetter, but the getter returns a sequence even for one tape index."""
    if len(tape_indices) == 1:
        return operator.itemgetter(slice(tape_indices[0], tape_indices[0] + 1))
    return operator.itemgetter(*tape_indices)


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

    def __init__(self, tape: Tape, tape_index: int) -> None:
        self._tape, self._tape_index = tape, tape_index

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


class Size(tuple[Any, ...]):
    """A torch.Size whose entries may be ProxyNumbers."""

    def __getitem__(self, index: Any) -> Any:
        return (Size if type(index) is slice else lambda x: x)(super().__getitem__(index))

    def numel(self) -> Any:
        return math.prod(self)


def packed_expand(x: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Returns `x.expand` with its sizes in a tuple, as torch's parser needs for a ProxyNumber."""
    return lambda *sizes, **named: torch.Tensor.expand(
        x, *([sizes] if len(sizes) > 1 else sizes), **named
    )


def tape_index_of(x: ProxyNumber) -> int:
    return x._tape_index


def current(x: Any) -> Any:
    """Returns the value in this call, without a check: the trace must not depend on it."""
    return x._tape.values[x._tape_index] if type(x) is ProxyNumber else x


def specialize(x: Any) -> Any:
    """Returns the value, and makes the trace hold only for that value."""
    return x._tape.specialize(x._tape_index) if type(x) is ProxyNumber else x


def is_size(x: ProxyNumber) -> bool:
    """Whether a number follows from tensors' sizes alone."""
    return x._tape_index in x._tape.elidable


def _index(x: ProxyNumber) -> int:
    """Specializes as `operator.index` needs, and notes the instruction that asked."""
    caller, tape = sys._getframe(1), x._tape
    if tape.asked_at[:2] != (id(caller), caller.f_lasti):
        tape.asked_at = (id(caller), caller.f_lasti, len(tape.entries))
    return operator.index(specialize(x))


def derive(function: Callable[..., Any], *operands: Any, elidable: bool = False) -> Any:
    """Applies `function` to numbers. If one is a ProxyNumber, it does so on the tape."""
    if type(operands[-1]) is int and _IDENTITIES.get(function) == operands[-1]:
        if type(operands[0]) is ProxyNumber and is_size(operands[0]):
            return operands[0]
    tape = next((x._tape for x in operands if type(x) is ProxyNumber), None)
    if tape is None or tape.is_full or not all(isinstance(x, arguments.NUMBERS) for x in operands):
        return function(*map(specialize, operands))
    tape_indices = list(map(tape.index_of, operands))
    is_of_sizes = all(is_size(x) if type(x) is ProxyNumber else type(x) is int for x in operands)
    elidable = elidable or (is_of_sizes and function in _EXACT)
    result = ProxyNumber(tape, tape.record(function, tape_indices, elidable))
    if result._tape_index in tape.elidable:
        tape.formulas[result._tape_index] = (function, operands)
    if function is operator.pow:  # Only pow's result type depends on the values.
        tape.specialize(tape.record(type, [result._tape_index]))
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
        *(float, int, round, hash, repr, str, format, divmod),
        *(math.floor, math.ceil, math.trunc),
    ]
    for convert in conversions:
        method(
            convert.__name__,
            lambda self, *rest, f=convert: f(specialize(self), *map(specialize, rest)),
        )
    method("index", _index)
    method("rdivmod", lambda self, other: divmod(other, specialize(self)))


_install_operators()
