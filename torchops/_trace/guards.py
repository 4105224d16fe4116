"""Builds a function's guard: the reads that find everything that its behaviour depends on.

GuardBuilder starts from the function and its arguments. It follows each attribute chain in the code
(`self.config.eps`, `F.silu`), and each function that it finds. The value at a chain's end escapes:
it may be used in any way. So the guard reads a container's items, and an object's special methods
and every attribute whose name occurs in the code.

The extension repeats the reads on each call, and csrc/python/guards.h makes a key of what they
find. Calls with equal keys can share a trace.
"""

from __future__ import annotations

import enum
import functools
import numbers
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchops import _arguments as arguments
from torchops import _torch
from torchops._extension import native
from torchops._trace import bytecode, names, purity

Accessor, Match = native.Accessor, native.Match

_MISSING = ...
_MAX_ITEMS = 256
_MAX_DEPTH = 40
_CONTAINERS = (tuple, list, dict, set, frozenset)
_OPEN_TYPES = (object, SimpleNamespace, OrderedDict, defaultdict, torch.Size, *_CONTAINERS)
_COMPILED = ("method_descriptor", "wrapper_descriptor", "instancemethod")

GRAD_STATE = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
_GRAD_VALUES = (*GRAD_STATE, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode)
_GRAD_NAMES = ("requires_grad", "needs_input_grad")

_FUNCTION_METHODS = ("apply", "forward", "setup_context", "backward", "vjp")
# Guards skip these special methods, which no computation calls on an existing object.
_UNCALLED_METHODS = frozenset(
    f"__{name}__"
    for name in """init new post_init init_subclass class_getitem del setattr delattr getattr
    getattribute dir getstate setstate reduce reduce_ex copy deepcopy replace getnewargs repr str
    format annotate annotate_func""".split()
)


class GuardBuilder:
    """Collects the reads for one call, each with the value that it finds now.

    `values`, `labels`, `reads` and `matches` are parallel lists, and the methods pass indices into
    them. The function comes first, and then its arguments.

    Attributes:
        problem: what the function does that no guard covers, so that its trace serves only once.
        exact: whether the function can tell a proxy from the real number or tensor, as by `is`.
        sees_grad: whether the function can ask what autograd is recording.
        state: the indices of the reads that find a module's tensors.
    """

    max_reads = 2000

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.values: list[Any] = [fn, *args, *kwargs.values()]
        self.labels = ["fn", *(f"args[{index}]" for index in range(len(args))), *kwargs]
        self.reads: list[tuple[Any, int, Any]] = [(Accessor.given, 0, None)] * len(self.values)
        self.matches = [Match.nothing, *[Match.argument] * (len(self.values) - 1)]
        self.problem: str | None = None
        self.exact = self.sees_grad = False
        self.state: list[int] = []
        self.modules: list[Module] = []
        self._given = range(1, len(self.values))
        self._read_indices: dict[object, int] = {}
        self._done: set[object] = set()
        self._names: dict[str, None] = {}
        self._asked: dict[str, None] = {}
        self._escaped: list[int] = []  # Code may read any attribute of these objects.
        self._depth = 0

        positions = self._given[: len(args)]
        for index in self._given:
            self._add_to_key(index)
        self._call(0, positions, dict(zip(kwargs, self._given[len(args) :], strict=True)))
        self._read_named_attributes()

    def add_grad_state(self) -> None:
        """Adds grad mode, inference mode, functorch's state and each `requires_grad` to the key."""
        for ask in (*GRAD_STATE, _torch.are_transforms_active):
            function = self._constant(ask, "torch")
            self._add_to_key(self._read(Accessor.call, function, None, ask.__name__))
        for index in (*self._given, *self.state):
            if isinstance(self.values[index], Tensor):
                self._add_to_key(self._read(Accessor.attribute, index, "requires_grad"))

    def guard(self, count: int | None = None) -> Any:
        """Returns the extension's Guard, which repeats the reads, or the first `count` of them."""
        pairs = zip(self.reads[:count], self.matches, strict=False)
        reads = [(*read, match) for read, match in pairs]
        state = [index for index in self.state if index < len(reads)]
        guard = native.Guard(reads, state)
        # Guards that make the same reads have equal signatures, and the cache keeps one of them.
        keys = [(a, up, x if type(x) in (str, int) else id(x), match) for a, up, x, match in reads]
        guard.signature = (state, keys)
        return guard

    def guards_only_kinds(self) -> bool:
        """Whether tensor arguments of one class, dtype, device and rank all give the same key."""
        tensors = {index for index in self._given if isinstance(self.values[index], Tensor)}
        return not self.exact and tensors.isdisjoint(parent for _, parent, _ in self.reads)

    def summary(self) -> dict[str, object]:
        """Returns enough of each guarded value, by label, to tell which one has changed."""

        def brief(value: Any) -> object:
            if isinstance(value, int | float | str):
                return repr(value)
            return len(value) if isinstance(value, _CONTAINERS) else id(type(value))

        entries = zip(self.labels, self.values, self.matches, strict=True)
        return {label: brief(value) for label, value, match in entries if match != Match.nothing}

    def difference(self, other: dict[str, object]) -> str:
        """Names a value that differs from the summary `other`, preferring a keyed one."""
        free = [self.labels[k] for k in self._given if self.matches[k] == Match.argument]
        changed = [label for label, value in self.summary().items() if other.get(label) != value]
        return min(changed, key=free.__contains__, default="something that it reads")

    def keyed_objects(self) -> list[Any]:
        """Returns the objects whose addresses are in the key, and so must outlive it."""
        pairs = zip(self.values, self.matches, strict=True)
        return [
            value if match != Match.object and not isinstance(value, Tensor) else type(value)
            for value, match in pairs
            if match != Match.nothing
        ]

    def _read(self, accessor: Any, parent: int, operand: Any, label: str | None = None) -> int:
        """Adds a read from the value at `parent`, unless it exists, and returns its index."""
        # An interned string is quicker to look up.
        operand = sys.intern(operand) if type(operand) is str else operand
        read_key = (accessor, parent, id(operand) if accessor == Accessor.constant else operand)
        if read_key not in self._read_indices:
            self._read_indices[read_key] = len(self.values)
            self.values.append(native.apply_accessor(accessor, self.values[parent], operand))
            self.labels.append(label or f"{self.labels[parent]}.{operand}")
            self.reads.append((accessor, parent, operand))
            self.matches.append(Match.nothing)
        return self._read_indices[read_key]

    def _constant(self, value: Any, label: str) -> int:
        return self._read(Accessor.constant, 0, value, label)

    def _attribute(self, index: int, name: str) -> int:
        owner = self.values[index]
        if isinstance(owner, Module) and not hasattr(type(owner), name):
            if name in vars(owner) and type(owner).__getattribute__ is object.__getattribute__:
                return self._as_module_state(self._own(index, name))
            # Read the module's tables directly: Module.__getattr__ would take longer than all the
            # rest of a call.
            for table in _torch.MODULE_TABLES:
                if name in vars(owner).get(table, ()) and name not in vars(owner):
                    holder = self._own(index, table)
                    label = f"{self.labels[index]}.{name}"
                    return self._as_module_state(self._read(Accessor.item, holder, name, label))
            if type(owner).__getattr__ is Module.__getattr__ and name not in vars(owner):
                return self._missing_member(index, name)
        found = self._read(Accessor.attribute, index, name)
        return self._as_module_state(found) if isinstance(owner, Module) else found

    def _own(self, index: int, name: str) -> int:
        """Reads an entry of a module's `__dict__`, which is quicker than its getattr."""
        attributes = self._read(Accessor.attribute, index, "__dict__")
        return self._read(Accessor.item, attributes, name, f"{self.labels[index]}.{name}")

    def _as_module_state(self, index: int) -> int:
        """Lists a module's tensor in `state`, which makes it an operand of the trace."""
        if isinstance(self.values[index], Tensor) and index not in self.state:
            self.state.append(index)
        return index

    def _give_up(self, what: str) -> None:
        self.problem = self.problem or what

    def _is_first_visit(self, *task: object) -> bool:
        """Marks a task as done, and returns whether it is new. Gives up on a huge guard."""
        if len(self.values) > self.max_reads or self._depth > _MAX_DEPTH:
            self._give_up(f"reads more than a guard can hold, up to {self.labels[-1]}")
            return False
        return task not in self._done and not self._done.add(task)  # type: ignore[func-returns-value]

    def _add_to_key(self, index: int) -> None:
        """Chooses how the key matches a value. Tensor and number arguments keep Match.argument."""
        value = self.values[index]
        if isinstance(value, Module):
            self.modules.append(value)
        if index in self._given and (type(value) in (int, float) or isinstance(value, Tensor)):
            return
        if isinstance(value, numbers.Number) and arguments.is_numpy_scalar(value):
            # The key holds a NumPy scalar's type and value, because an equal one may be another
            # object.
            self.matches[index] = Match.object
            item = self._read(Accessor.attribute, index, "item")
            self.matches[self._read(Accessor.call, item, None, self.labels[index])] = Match.identity
            return
        by_identity = isinstance(value, type | ModuleType | enum.Enum) or type(value) is object
        is_object = isinstance(value, Tensor) or not (by_identity or purity.is_pure(value))
        self.matches[index] = Match.object if is_object else Match.identity

    def _follow(self, index: int, attributes: tuple[str, ...]) -> int:
        """Reads an attribute chain, and returns its end, or the first value guarded whole."""
        for at, name in enumerate(attributes):
            self._add_to_key(index)
            if _is_guarded_whole(self.values[index]):
                self._names |= dict.fromkeys(attributes[at:])
                return index
            index = self._attribute(index, name)
        return index

    def _call(self, index: int, positions: Iterable[int], keywords: Mapping[str, int]) -> None:
        """Guards a call of the value at `index` with these arguments, and perhaps more."""
        value, positions = self.values[index], list(positions)
        self._add_to_key(index)
        if _is_apply(value):
            for each in (self._read(Accessor.attribute, index, "__self__"), *positions):
                self._visit(each)
        elif type(value) is MethodType:
            label = self.labels[index].rpartition(".")[0]
            owner = self._read(Accessor.attribute, index, "__self__", label)
            function = self._read(Accessor.attribute, index, "__func__", self.labels[index])
            self._add_to_key(owner)
            self._call(function, [owner, *positions], keywords)
        elif type(value) is FunctionType and not purity.is_pure(value):
            self._depth += 1
            self._function(index, positions, keywords)
            self._depth -= 1
        elif isinstance(value, Module) and type(value).__call__ is Module.__call__:
            self._module_call(index, positions, keywords)
        else:
            for each in (index, *positions, *keywords.values()):
                self._visit(each)

    def _module_call(self, index: int, positions: list[int], keywords: Mapping[str, int]) -> None:
        """Guards a call of an nn.Module: its forward, and that there are no hooks."""
        everywhere = self._constant(torch.nn.modules.module, "torch.nn")
        for owner, prefix in ((index, ""), (everywhere, "_global")):
            for name in _torch.MODULE_HOOKS:
                hooks = self._read(Accessor.attribute, owner, prefix + name)
                self._add_to_key(hooks)
                if self.values[hooks]:
                    self._give_up(f"calls {self.labels[index]}, which has hooks")
        if purity.stock_class(self.values[index]) is type(self.values[index]):
            return self._call(self._attribute(index, "forward"), positions, keywords)
        self._add_to_key(self._own(index, "forward"))
        if "forward" in vars(self.values[index]):
            self._visit(self._own(index, "forward"))
        return self._call(self._stock_forward(index), [index, *positions], keywords)

    def _stock_forward(self, index: int) -> int:
        label = f"{self.labels[index]}.forward"
        kind = self._constant(purity.stock_class(self.values[index]), label)
        return self._read(Accessor.class_attribute, kind, "forward", label)

    def _function(self, index: int, positions: list[int], keywords: Mapping[str, int]) -> None:
        """Guards a Python function's code, its defaults, and each attribute chain that it reads."""
        code = self.values[index].__code__
        self.matches[self._read(Accessor.attribute, index, "__code__")] = Match.identity
        if code in purity.forwarders:
            wrapped = self._read(Accessor.cell, index, 0, self.labels[index])
            return self._call(wrapped, positions, keywords)
        bound = dict(zip(code.co_varnames[: code.co_argcount], positions, strict=False))
        count = code.co_argcount + code.co_kwonlyargcount
        named = code.co_varnames[code.co_posonlyargcount : count]
        bound |= {name: read for name, read in keywords.items() if name in named}
        for read in {*positions, *keywords.values()}.difference(bound.values()):
            self._visit(read)
        objects = [(name, id(self.values[read])) for name, read in bound.items()]
        is_new = self._is_first_visit("call", id(self.values[index]), *objects)
        if is_new and (bound or not self.problem):
            self._body(index, bound)
        return None

    def _body(self, index: int, bound: dict[str, int]) -> None:
        """Guards all that a function can read. `bound` has the reads of its known arguments."""
        reads = bytecode.scan(self.values[index].__code__)
        self._names |= reads.names
        self._chains(index, bound, reads)

    def _chains(self, index: int, bound: dict[str, int], reads: bytecode.Reads) -> None:
        code = self.values[index].__code__
        self._asked |= reads.asked
        self.exact |= None in reads.compared
        if reads.problem:
            self._give_up(reads.problem)
        for defaults in ("__defaults__", "__kwdefaults__"):
            self._visit(self._read(Accessor.attribute, index, defaults))
        for name in reads.identified:
            if not isinstance(self.values[bound.get(name, 0)], Module) or name not in bound:
                self._give_up(f"uses the id of {name}")
            else:
                self.matches[self._read(Accessor.itself, bound[name], None, name)] = Match.identity
        for chain in reads.chains:
            if chain.scope == "global":
                root = self._read(Accessor.global_, index, chain.name, chain.name)
            elif chain.scope == "cell":
                cell = code.co_freevars.index(chain.name)
                root = self._read(Accessor.cell, index, cell, chain.name)
            elif (root := bound.get(chain.name, -1)) < 0:
                continue
            elif root in self._given:
                self.labels[root] = chain.name
            end = self._follow(root, chain.attributes)
            self._visit(end)
            if chain in reads.compared:
                self.exact |= type(self.values[end]) in (int, float, *_CONTAINERS)
                self.exact |= isinstance(self.values[end], Tensor)

    def _visit(self, index: int) -> None:
        """Guards a value that escapes, and so may be used in any way."""
        value, label = self.values[index], self.labels[index]
        self._add_to_key(index)
        self.exact |= value is type or purity.is_ufunc(value)
        self.sees_grad |= any(value is each for each in _GRAD_VALUES)
        if isinstance(value, enum.Enum):
            self._object(index)
        elif purity.is_pure(value):
            return
        elif type(value) in (FunctionType, MethodType) or _is_apply(value):
            self._call(index, (), {})
            if type(value) is FunctionType and self._is_first_visit("open", id(value)):
                self._escaped.append(index)
        elif isinstance(value, Tensor | ModuleType):
            if self._is_first_visit("open", id(value)):
                self._escaped.append(index)
        elif isinstance(value, type):
            self._class(index)
        elif type(value) is functools.partial:
            if self._is_first_visit("open", id(value)):
                self._escaped.append(index)
                for part in ("func", "args", "keywords"):
                    self._visit(self._attribute(index, part))
        elif type(value) is property:
            self._visit(self._read(Accessor.attribute, index, "fget", label))
        elif type(value) is ContextVar:
            getter = self._read(Accessor.attribute, index, "get")
            self._visit(self._read(Accessor.call, getter, None, label))
        elif _is_python_object(value):
            self._object(index)
        else:
            kind = "" if callable(value) else f", a {type(value).__name__}"
            self._give_up(f"uses {label}{kind}, whose state cannot be guarded")

    def _object(self, index: int) -> None:
        value = self.values[index]
        if not self._is_first_visit("open", id(value)):
            return
        self._escaped.append(index)
        if isinstance(value, _CONTAINERS):
            self._items(index)
        if isinstance(value, Module):
            if type(value).forward is not Module.forward or "forward" in vars(value):
                self._module_call(index, [], {})
            for table in _torch.MODULE_TABLES if hasattr(type(value), "__len__") else ():
                entries = self._read(Accessor.attribute, index, table, self.labels[index])
                self._items(entries, held=True)
        for name in _special_methods(type(value)):
            self._visit(self._attribute(index, name))

    def _items(self, at: int, *, held: bool = False) -> None:
        """Guards a container's items. With `held`, it is a module's table of members."""
        value, label = self.values[at], self.labels[at]
        self._add_to_key(at)
        if len(value) > _MAX_ITEMS:
            return self._give_up(f"uses {label}, which has more than {_MAX_ITEMS} items")
        listed = at
        # A dict's keys or a set's members are guarded in their order.
        if not isinstance(value, tuple | list):
            listed = self._read(Accessor.items, at, None, label)
            self._add_to_key(listed)
        for index, member in enumerate(self.values[listed]):
            self._visit(self._read(Accessor.item, listed, index, f"{label}[{index}]"))
            if isinstance(value, dict):
                item = self._read(Accessor.item, at, member, f"{label}[{member!r}]")
                self._visit(self._as_module_state(item) if held else item)
        return None

    def _class(self, index: int) -> None:
        """Guards an autograd.Function's methods, or a class's constructors and special ones."""
        value = self.values[index]
        if not self._is_first_visit("open", id(value)):
            return
        if issubclass(value, torch.autograd.Function):
            written = [vars(base) for base in value.__mro__[:-1] if not _is_autograd_base(base)]
            methods = [name for name in _FUNCTION_METHODS if any(name in each for each in written)]
        elif _is_python_class(value):
            made_by = ("__new__", "__init__")
            constructors = [n for n in made_by if type(getattr(value, n)) is FunctionType]
            methods = [] if issubclass(value, enum.Enum) else constructors + _special_methods(value)
        else:
            return self._give_up(f"uses the class {self.labels[index]}")
        self._escaped.append(index)
        for name in methods:
            self._visit(self._attribute(index, name))
        return None

    def _read_named_attributes(self) -> None:
        """Reads each attribute name in the code from Tensor and from each escaped object.

        A read can find more code and more objects, so this repeats until it adds nothing.
        """
        count = -1
        while count != len(self.values):
            count = len(self.values)
            for name in list(self._names):
                self.sees_grad |= name in _GRAD_NAMES
                self._tensor_method(name)
                for index in list(self._escaped):
                    is_new = self._is_first_visit("name", index, name)
                    if is_new and _has_state(self.values[index], name):
                        self._visit(self._attribute(index, name))
                    if name in self._asked and self._is_first_visit("asked", index, name):
                        self._absence(index, name)
        if self._names.keys() & {"set", "reset"} and ContextVar in map(type, self.values):
            self._give_up("may set a context variable")
        if "format" in self._names and any(_is_record(self.values[k]) for k in self._escaped):
            self._give_up("may read attributes through str.format")
        for index, value in enumerate(self.values if self.exact else ()):
            is_operand = type(value) in (int, float) or isinstance(value, Tensor)
            if is_operand and self.matches[index] != Match.nothing:
                self.matches[index] = Match.object

    def _absence(self, index: int, name: str) -> None:
        """Guards that an object still lacks an attribute, if it does and could gain it."""
        owner = self.values[index]
        if not (
            type(owner) in _CONTAINERS or _has_state(owner, name) or hasattr(type(owner), name)
        ):
            self._add_to_key(self._attribute(index, name))

    def _missing_member(self, index: int, name: str) -> int:
        """Reads each place where a module could gain an attribute."""
        label = f"{self.labels[index]}.{name}"
        self._add_to_key(self._own(index, name))
        for table in _torch.MODULE_TABLES:
            self._add_to_key(self._read(Accessor.item, self._own(index, table), name, label))
        kind = self._constant(type(self.values[index]), label)
        return self._read(Accessor.class_attribute, kind, name, label)

    def _tensor_method(self, name: str) -> None:
        """Guards an attribute of Tensor, which a user may have replaced with Python code."""
        if not hasattr(Tensor, name) or not self._is_first_visit("method", name):
            return
        index = self._read(Accessor.class_attribute, self._constant(Tensor, "Tensor"), name)
        self.matches[index] = Match.identity
        if not isinstance(self.values[index], names.COMPILED_METHODS):
            self._visit(index)
            self.matches[index] = Match.identity


def _is_guarded_whole(value: Any) -> bool:
    if is_function_class(value) or value is _MISSING or isinstance(value, (Tensor, *_CONTAINERS)):
        return True
    if purity.is_pure(value) and not isinstance(value, type):
        return True
    return not isinstance(value, type | ModuleType | FunctionType) and not _is_python_object(value)


def _is_python_class(kind: type) -> bool:
    """Whether all of an instance's state is in its attributes and items."""
    return issubclass(kind, enum.Enum) or all(
        base in _OPEN_TYPES or not any(_is_compiled_for(base, x) for x in vars(base).values())
        for base in kind.__mro__
    )


def _is_compiled_for(kind: type, method: Any) -> bool:
    return type(method).__name__ in _COMPILED and getattr(method, "__objclass__", kind) is kind


def _is_autograd_base(kind: type) -> bool:
    return kind in torch.autograd.Function.__mro__[:-1]


def is_function_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _is_apply(value: Any) -> bool:
    """Whether `value` is the inherited `apply` of an autograd.Function."""
    is_bound = type(value) in (MethodType, BuiltinMethodType)
    is_method = is_bound and getattr(value, "__name__", "") == "apply"
    return is_method and is_function_class(value.__self__) and "apply" not in vars(value.__self__)


def _is_python_object(value: Any) -> bool:
    return _is_python_class(type(value)) and not isinstance(value, arguments.NUMBERS)


def _is_record(value: Any) -> bool:
    return _is_python_object(value) and not isinstance(value, _CONTAINERS)


def _special_methods(kind: type) -> list[str]:
    """Returns the special methods written in Python, except torch.nn's and enum's known ones."""
    return [
        name
        for base in kind.__mro__
        if not base.__module__.startswith(("torch.nn.", "enum"))
        for name, method in vars(base).items()
        if name.startswith("__") and type(method) is FunctionType and name not in _UNCALLED_METHODS
    ]


def _has_state(owner: Any, name: str) -> bool:
    """Whether `owner.name` is state, or code that may read some."""
    if isinstance(owner, Tensor | FunctionType | functools.partial | ModuleType):
        return name in vars(owner)
    if name.startswith("__") and name not in ("__dict__", "__class__"):
        return False  # Special methods are guarded separately.
    if name == "__class__" and isinstance(owner, type | enum.Enum):
        return False  # Such an object is guarded by its identity.
    kind = owner if isinstance(owner, type) else type(owner)
    home = next((base for base in kind.__mro__ if name in vars(base)), None)
    if home in _OPEN_TYPES and not name.startswith("__"):
        return False  # A built-in container's method sees only the items.
    if home is Module and hasattr(Tensor, name):
        return False  # The name in `x.float()` means Tensor's method, not Module's.
    if home is not None:
        return not _is_autograd_base(home)
    return native.apply_accessor(Accessor.attribute, owner, name) is not _MISSING
