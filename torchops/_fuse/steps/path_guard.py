"""Guards the lines of Python that one call executes, and stops it before any that has an effect.

transform's guard covers every branch of a function. A layer's forward has branches that warn, fill
a cache or merge an adapter, and that most calls never take. So this builder follows the call with
`sys.settrace`, and adds each line's reads just before the line runs.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from torchops import _torch
from torchops._fuse import marks
from torchops._trace import bytecode, purity
from torchops._trace.guards import Accessor, GuardBuilder, Match, is_function_class
from torchops._trace.proxy_number import Size
from torchops._weights.layers import WeightAttribute

# A plan's key holds what these functions return, or else no plan runs where they return True. A
# signature follows from a function's code, which the guard holds.
_KEYED = (
    inspect.signature,
    *(torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.jit.is_tracing, torch.jit.is_scripting),  # type: ignore[attr-defined]
    *(torch.compiler.is_compiling, torch.compiler.is_exporting),
)
# A config of transformers names its experts' code in this attribute.
_IMPLEMENTATION = "_experts_implementation"


class Refusal(BaseException):
    """Ends a trace. It is no Exception, so that the traced code cannot catch it by accident."""

    is_from_a_fused_child = False


class PathGuard(GuardBuilder):
    """Every tensor that it finds is an operand, and so is each int among the arguments.

    Attributes:
        line: the line of the outermost function that is running.
        decisive: how many of the reads led to the refusal. It leaves out what the failing line of
            a forward read, such as a cache's contents, which would differ from call to call.
        asks_types: whether the code can tell a symbolic size from an int.
    """

    max_reads = 5000

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._functions = defaultdict[CodeType, dict[int, int]](
            dict
        )  # Each function's read, by its id.
        self._forwards = {fn.__code__}
        self._containers: list[tuple[int, Any]] = []
        self._symbolic: set[int] = set()
        self._keyed: dict[int, int] = {}  # The first read in the key of each object, by its id.
        self._outermost: FrameType | None = None
        self._is_running = self.asks_types = False
        self.line = 0
        self.decisive: int | None = None
        super().__init__(fn, args, kwargs)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Vets the lines that run inside, and then undoes any change to a list, dict or set."""
        before, self._is_running = sys.gettrace(), True
        if self.problem:
            raise Refusal(self.problem)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            self._outermost, self._is_running = None, False
            changed = self._undo_changes()
        if changed or self.problem:
            raise Refusal(changed or self.problem)

    def _undo_changes(self) -> str | None:
        changed = [index for index, old in self._containers if _restored(self.values[index], old)]
        return f"changes {self.labels[changed[0]]}" if changed else None

    def operand_of(self, value: Any) -> int | None:
        """Returns the place among the operands of an object that the guard has found, or None."""
        return self._place(index) if (index := self._keyed.get(id(value))) else None

    def with_symbolic_ints(self, make: Any) -> list[Any]:
        """Returns the arguments, with `make(place)` for each int, also within a tuple."""

        def rebuilt(index: int) -> Any:
            value = self.values[index]
            if index not in self._symbolic:
                return value
            if type(value) is int:
                return make(self._place(index))
            return tuple(rebuilt(self._read(Accessor.item, index, k)) for k in range(len(value)))

        return [rebuilt(index) for index in self._given]

    def operands(self) -> tuple[Any, ...]:
        return tuple(self.values[index] for index in (*self._given, *self.state))

    def _place(self, index: int) -> int:
        if index not in self._given and index not in self.state:
            self.state.append(index)
        return (*self._given, *self.state).index(index)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Follows only code that the guard has found. The rest is torch's, and has no state."""
        if frame.f_code not in self._functions:
            return None
        if self._outermost and bytecode.has_cleanup(frame.f_code):
            self._give_up(bytecode.CLEANUP)
        self._outermost = self._outermost or frame
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event != "line":
            return self._on_line
        code, line = frame.f_code, frame.f_lineno
        if frame is self._outermost:
            if changed := self._undo_changes():
                raise Refusal(changed)
            self.line = line
        self.decisive = len(self.values) if code in self._forwards else self.decisive
        reads = bytecode.scan_lines(code).get(line, bytecode.Reads())
        if self._imports_what_is_loaded(reads):
            return self._on_line
        if effect := reads.problem or reads.effect:
            self._give_up(effect)
        with _torch.DisableTorchFunction():
            variables = frame.f_locals
            bound = self._bound(reads, variables)
            for index in list(self._functions[code].values()):
                if _may_be_running(self.values[index], variables):
                    if self._is_first_visit("line", index, line, *bound.items()):
                        self._chains(index, bound, reads)
            if any(chain.name == "super" for chain in reads.chains):
                self._bases(self._keyed.get(id(variables.get(code.co_varnames[0]))))
            self._read_named_attributes()
        return self._on_line

    def _imports_what_is_loaded(self, reads: bytecode.Reads) -> bool:
        """Whether the line is one `import x`, which only binds a variable."""
        modules = [sys.modules.get(x) for x, path in reads.imported.items() if path == x]
        if reads.chains or len(modules) != 1 or modules[0] is None:
            return False
        self._add_to_key(self._constant(modules[0], modules[0].__name__))
        return True

    def _bound(self, reads: bytecode.Reads, variables: Mapping[str, Any]) -> dict[str, int]:
        """Returns the read that finds each variable's value, where the guard has one.

        An attribute of any other variable may be that of every object that has escaped.
        """
        self._names |= reads.loose
        bound = {}
        for chain in (
            *reads.chains,
            *(bytecode.AttributeChain("local", x) for x in reads.identified),
        ):
            value = variables.get(chain.name) if chain.name not in reads.unsettled else None
            if chain.scope == "local" and not purity.is_pure(value) and id(value) in self._keyed:
                bound[chain.name] = self._keyed[id(value)]
            elif chain.scope == "local" and isinstance(value, Tensor):
                for name in chain.attributes[:1]:
                    self._tensor_method(name)
            elif chain.scope == "local" and type(value) not in (tuple, list, dict, Size):
                self._names |= dict.fromkeys(chain.attributes)
        return bound

    def _give_up(self, what: str) -> None:
        super()._give_up(what)
        if self._is_running:
            raise Refusal(what)

    def _give_up_for_now(self, what: str) -> None:
        """Refuses for a cause that may pass, and that the guard must therefore see."""
        self.decisive = None
        self._give_up(what)

    def _body(self, index: int, bound: dict[str, int]) -> None:
        self._functions[self.values[index].__code__].setdefault(id(self.values[index]), index)

    def _add_to_key(self, index: int) -> None:
        value = self.values[index]
        self._keyed.setdefault(id(value), index)
        if isinstance(value, Tensor):
            self.matches[index] = Match.object
            self._place(index)
            if type(value) not in (Tensor, torch.nn.Parameter):
                self._give_up_for_now(f"uses {self.labels[index]}, a {type(value).__name__}")
        elif index in self._symbolic or (index in self._given and _holds_ints(value)):
            self._keep_symbolic(index)
        elif type(value) is float:
            self.matches[index] = Match.identity
        else:
            super()._add_to_key(index)

    def _keep_symbolic(self, index: int) -> None:
        value = self.values[index]
        self._symbolic.add(index)
        self.matches[index] = Match.argument if type(value) is int else Match.object
        if type(value) is int:
            self._place(index)
        for at in range(0 if type(value) is int else len(value)):
            item = self._read(Accessor.item, index, at, f"{self.labels[index]}[{at}]")
            (self._keep_symbolic if _holds_ints(value[at]) else self._visit)(item)

    def _attribute(self, index: int, name: str) -> int:
        """Follows a property's code. Evaluating it could compute a weight, or change state."""
        owner = self.values[index]
        if type(weight := getattr(type(owner), name, None)) is WeightAttribute:
            for part in (weight.packing, *weight.parts):
                self._visit(super()._attribute(index, part))
            return self._constant(None, f"{self.labels[index]}.{name}")
        if isinstance(owner, type) or type(getattr(type(owner), name, None)) is not property:
            return super()._attribute(index, name)
        label = f"{self.labels[index]}.{name}"
        kind = self._constant(type(owner), label)
        found = self._read(Accessor.class_attribute, kind, name, label)
        self._call(self._read(Accessor.attribute, found, "fget", label), [index], {})
        return self._constant(None, label)

    def _bases(self, index: int | None) -> None:
        """Guards what `super()` can find for the object at `index`."""
        if index is None:
            return self._give_up("uses super")
        self._visit(index)
        for base in type(self.values[index]).__mro__[1:-1]:
            if not marks.is_fused_class(base) and self._is_first_visit("open", id(base)):
                self._escaped.append(self._constant(base, base.__name__))
        return None

    def _visit(self, index: int) -> None:
        value = self.values[index]
        self.asks_types |= value is type
        if is_function_class(value):
            self._give_up(f"uses {value.__name__}, an autograd.Function")
        if value is super or any(value is each for each in _KEYED):
            self.matches[index] = Match.identity
        else:
            super()._visit(index)

    def _items(self, at: int, *, held: bool = False) -> None:
        if isinstance(self.values[at], list | dict | set):
            self._containers.append((at, copy.copy(self.values[at])))
        super()._items(at, held=held)

    def _module_call(self, index: int, positions: list[int], keywords: Mapping[str, int]) -> None:
        module, label = self.values[index], self.labels[index]
        self._without_obstacles(index)
        if (kind := marks.kind_of(module)) == marks.EXPERTS:
            return self._experts_call(index)
        if marks.is_stack(module) or kind not in (None, marks.STEPS, marks.FLOAT8, marks.QUANTIZED):
            self._give_up_for_now(f"calls {label}, which is not traced as a part of another module")
        forward = self._stock_forward(index)
        self._forwards.add(getattr(self.values[forward], "__code__", None))
        return self._call(forward, [index, *positions], keywords)

    def _experts_call(self, index: int) -> None:
        """Guards that a call of stacked experts has no effect. The plan calls the module."""
        module, label = self.values[index], self.labels[index]
        base = self._constant(getattr(module, marks.FUSION)[0], label)
        name = self._read(Accessor.attribute, self._attribute(index, "config"), _IMPLEMENTATION)
        forward = self._read(Accessor.class_attribute, base, "forward")
        self._add_to_key(name)
        self._add_to_key(forward)
        is_patched = self.values[forward] is not getattr(type(module).forward, "__wrapped__", None)
        if is_patched or self.values[name] not in ("grouped_mm", "auto"):
            self._give_up_for_now(f"calls {label}, which is not traced as a part of another module")
        for key, _ in module.named_parameters(recurse=False):
            self._add_to_key(self._attribute(index, key))
        for key, _ in module.named_children():
            self._add_to_key(found := self._attribute(index, key))
            self._without_obstacles(found)

    def _without_obstacles(self, index: int) -> None:
        """Guards that a call of the module runs its class's forward, and nothing else."""
        module, label = self.values[index], self.labels[index]
        attributes = self._read(Accessor.attribute, index, "__dict__")
        everywhere = self._constant(torch.nn.modules.module, "torch.nn")
        obstacles = [(attributes, Accessor.item, x, "has hooks") for x in _torch.MODULE_HOOKS]
        obstacles += [
            *(
                (everywhere, Accessor.attribute, f"_global{x}", "has hooks")
                for x in _torch.MODULE_HOOKS
            ),
            (attributes, Accessor.item, _torch.COMPILED_CALL, "is compiled"),
            (attributes, Accessor.item, marks.SKIPPED, "is skipped"),
        ]
        for owner, accessor, name, what in obstacles:
            self.matches[found := self._read(accessor, owner, name)] = Match.truth
            if self.values[found] is not ... and self.values[found]:
                self._give_up_for_now(f"calls {label}, which {what}")
        self._add_to_key(self._read(Accessor.item, attributes, "forward"))
        if "forward" in vars(module) and not _torch.is_own_forward(module, module.forward):
            self._give_up_for_now(f"calls {label}, whose forward was replaced")


def _may_be_running(fn: Any, variables: Mapping[str, Any]) -> bool:
    """Whether a frame has the closure of `fn`. A decorator's wrappers all share one code."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return all(
        name not in variables or cell.cell_contents is variables[name] for name, cell in cells
    )


def _holds_ints(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return len(value) <= 16 and any(map(_holds_ints, value))
    return type(value) is int


def _restored(container: Any, old: Any) -> bool:
    """Gives a container its old items again, and returns whether they had changed."""

    def identities(x: Any) -> list[int]:
        return [*map(id, x), *map(id, x.values() if isinstance(x, dict) else ())]

    if len(container) == len(old) and (
        container == old if isinstance(old, set) else identities(container) == identities(old)
    ):
        return False
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(old)
    return True
