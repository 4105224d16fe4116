"""Records a layer's torch calls while it runs on the real tensors, whose results are thrown away.

Real tensors give the dtypes and strides of stock torch, also under autocast. Only calls that are
known to change nothing may run, so the layer can be run again afterwards.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from torchops import _arguments as arguments
from torchops import _torch
from torchops._extension import native
from torchops._fuse.steps import graph, operations
from torchops._fuse.steps.graph import Kind, Node
from torchops._fuse.steps.path_guard import PathGuard, Refusal
from torchops._trace import names, proxy_number, purity
from torchops._trace.proxy_number import ProxyNumber, Size
from torchops._weights import lazy

_MAX_CALLS = 400
_NODE = "_torchops_node"
# The plan's key covers the answers to these.
_QUERIES = names.METADATA_QUERIES | set(
    "device is_cuda is_cpu is_meta is_nested dim ndim ndimension promote_types".split()
)


class Recorder(TorchFunctionMode):
    """Makes a node of each call, and notes which operands stock torch saves for its backward."""

    def __init__(self, guard: PathGuard) -> None:
        super().__init__()
        self.guard, self.shapes = guard, graph.Shapes(guard.operands)
        self._operands: dict[int, Node] = {}
        self._saved_bases: set[int] = set()
        self._draws: dict[Node, int] = {}  # Each call that draws random numbers, with its line.
        self.calls = 0

    def run(self, fn: Any, positional: int, keywords: list[str]) -> Any:
        """Calls `fn`, and returns its result with nodes in place of tensors."""
        given = self.guard.with_symbolic_ints(self.shapes.number)
        named = dict(zip(keywords, given[positional:], strict=True))
        with torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda x: x):
            # The guard asks for attributes that the code does not, and some of those warn.
            with warnings.catch_warnings(action="ignore"), self, self.guard.following():
                result = fn(*given[:positional], **named)
        if self.guard.asks_types and self.shapes.tape.entries:
            raise Refusal("calls type, and uses a size")
        result = self._output(result, set())
        if unused := self._draws.keys() - graph.ordered(graph.nodes_in(result)):
            self.guard.line = min(map(self._draws.__getitem__, unused))
            raise Refusal("draws random numbers that it does not use")
        return result

    def release(self) -> None:
        """Drops the call's tensors, which reference cycles would keep until the next collection."""
        self.guard.values.clear()
        self.shapes.tape.values[0] = ()

    def is_saved_by_stock(self, operand: Node) -> bool:
        return id(_torch.base_of(self.value_of(operand))) in self._saved_bases

    def value_of(self, operand: Node) -> Any:
        return self.guard.operands()[operand.args[0]]

    def _note_saved(self, x: Tensor) -> None:
        with _torch.DisableTorchFunction():
            self._saved_bases.add(id(_torch.base_of(x)))

    def _output(self, x: Any, made: set[int]) -> Any:
        if isinstance(x, Tensor):
            return self._node(x)
        if type(x) is ProxyNumber or (purity.is_pure(x) and not isinstance(x, type)):
            return x
        if (place := self.guard.operand_of(x)) is not None:
            return Node(Kind.OPERAND, "operand", None, (place,), None, torch.device("cpu"), False)
        if type(x) in (tuple, Size, torch.Size):
            return (tuple if type(x) is tuple else Size)(self._output(y, made) for y in x)
        if type(x) in (list, dict) and id(x) not in made:
            made.add(id(x))
            if type(x) is dict and all(type(key) is str for key in x):
                return {key: self._output(y, made) for key, y in x.items()}
            if type(x) is list:
                return [self._output(y, made) for y in x]
        raise Refusal(f"gives a {type(x).__name__}")

    def _node(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            if type(x) is not ProxyNumber and not purity.is_pure(x):
                raise Refusal(f"passes a {type(x).__name__} to torch")
            return x
        if found := vars(x).get(_NODE) or self._operands.get(id(x)):
            return found
        if (place := self.guard.operand_of(x)) is None:
            raise Refusal("uses a tensor that is neither an argument nor an attribute")
        node = self._operands[id(x)] = _node_like(x, Kind.OPERAND, "operand", None, (place,), {})
        node.has_alias = True
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.shapes.tape.forgive_parser(sys._getframe(1))
        try:
            if func is record_experts:
                return self._experts(*args)
            if func is lazy.lazy_weight:
                return self._weight(*args)
            return self._dispatch(func, names.name_of(func), args, kwargs or {})
        except Exception as error:  # The stock code will raise it again, where it belongs.
            raise Refusal(f"raises {type(error).__name__}: {error}") from None

    def _dispatch(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _QUERIES:
            graph.mapped(args, self._node)
            return func(*args, **kwargs)
        if name in ("shape", "size", "__len__", "numel"):
            shape = self.shapes.of(self._node(args[0]))
            dim = 0 if name == "__len__" else next(iter((*args[1:], *kwargs.values())), None)
            return shape.numel() if name == "numel" else shape if dim is None else shape[dim]
        if func is F.dropout and not (kwargs["training"] and kwargs["p"]):
            return args[0]
        if names.writes(name, kwargs):
            return self._in_place(func, name, args, kwargs)
        if not operations.can_run(name, args, kwargs):
            lacks_device = name in operations.FACTORIES and kwargs.get("device") is None
            raise Refusal(f"calls {name}{' without device=' * lacks_device}, which is not traced")
        return self._record(func, name, args, kwargs)

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        if self.calls > _MAX_CALLS:
            raise Refusal(f"makes more than {_MAX_CALLS} torch calls")
        recorded = graph.mapped((args, kwargs), self._node)
        real_args, real_kwargs = graph.mapped((args, kwargs), proxy_number.current)
        result = func(*real_args, **real_kwargs)
        tensors = [x for x in graph.leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(result is x for x in tensors):
            if name in names.CONVERSIONS and "memory_format" not in kwargs:
                return result
            result = result.view_as(result)
        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(results, list | tuple) or not results:
            raise Refusal(f"calls {name}, which gives no tensor")
        is_view = bool(tensors) and _torch.shares_storage(results[0], tensors[0])
        node = _node_like(results[0], Kind.OTHER, name, func, *recorded)
        if isinstance(result, Tensor):
            operations.classify(node, is_view)
            nodes = [node]
        else:
            node.example = list(map(arguments.meta_like, results))
            node.kind = Kind.VIEW if is_view else Kind.OTHER
            nodes = [_item(node, at, x) for at, x in enumerate(results)]
        if name in operations.DRAWS:
            self._draws[node] = self.guard.line
        if name in ("squeeze", "split", "split_with_sizes", "chunk", "unbind"):
            self.shapes.pin_length(node)
        for each, x in zip(nodes, results, strict=True):
            each.is_alias = node.is_alias = is_view
            _tag(x, each)
        if is_view or name in operations.MAY_ALIAS:
            for each in (*nodes, node.inputs[0]):
                each.has_alias = True
        return result

    def _experts(self, module: Any, *tensors: Tensor) -> Tensor:
        self.calls += 1
        x, args = tensors[0], (self._output(module, set()), *map(self._node, tensors))
        is_tracked = any(y.requires_grad for y in (*tensors, *module.parameters()))
        result = x.new_zeros(x.shape).requires_grad_(is_tracked and torch.is_grad_enabled()).clone()
        node = _node_like(result, Kind.OTHER, operations.EXPERTS, operator.call, args, {})
        self.shapes.copy(args[1], node)
        _tag(result, node)
        return result

    def _weight(self, packing: lazy.Packing, *parts: Tensor | None) -> Tensor:
        def make(*given: Tensor | None) -> Tensor:
            return lazy.lazy_weight(packing, *given)

        result, args = make(*parts), tuple(map(self._node, parts))
        node = _node_like(result, Kind.OTHER, operations.QUANTIZED_WEIGHT, make, args, {})
        node.shape_rule = lambda *examples: tuple(lazy.meta_weight(packing, *examples).shape)
        node.has_alias = True
        _tag(result, node)
        return result

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Records a write to an intermediate tensor that nothing else can see as a new value."""
        call = names.resolve(name)
        plain = func if kwargs.get("inplace") else call and getattr(Tensor, call.entry, None)
        if not plain or "out" in kwargs or not args or self._node(args[0]).has_alias:
            raise Refusal(f"calls {name} on a tensor that has a view, or comes from untraced code")
        target = args[0]
        options = kwargs | {"inplace": False} if plain is func else kwargs
        value = self._record(plain, names.name_of(plain), args, options)
        value = self._record(Tensor.to, "to", (value, target.dtype), {})
        if value is target or (value.shape, value.stride()) != (target.shape, target.stride()):
            raise Refusal(f"calls {name}, whose result has another layout out of place")
        # A later call may use the values as indices, so they must be the real ones.
        target.copy_(value)
        _tag(target, self._node(value))
        return target  # type: ignore[no-any-return]


def with_function(result: Tensor, func: Any) -> Tensor:
    """Makes the plan call `func` in place of the function that has just given `result`."""
    vars(result)[_NODE].func = func
    return result


def record_experts(module: Any, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """Records stacked experts as one call of their module, and gives zeros without running them."""
    return handle_torch_function(record_experts, (), module, x, chosen, scores)  # type: ignore[no-any-return]


@contextlib.contextmanager
def isolated(devices: set[torch.device]) -> Iterator[None]:
    """Keeps grad mode and autocast, but hides modes and hooks, and restores the generators."""
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = {
        x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(native.ThreadState.pristine())
        stack.enter_context(torch.random.fork_rng([x for x in devices if x.type == "cuda"]))
        stack.enter_context(torch.inference_mode(is_inference))
        stack.enter_context(torch.set_grad_enabled(has_grad))
        for device_type, dtype in casts.items():
            stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
        yield


def _node_like(x: Tensor, kind: Kind, name: str, func: Any, args: Any, kwargs: Any) -> Node:
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise Refusal(f"has a tensor without strides, from {name}")
    requires_grad = x.requires_grad and (kind is Kind.OPERAND or torch.is_grad_enabled())
    return Node(kind, name, func, args, arguments.meta_like(x), x.device, requires_grad, kwargs)


def _item(node: Node, at: int, x: Tensor) -> Node:
    return _node_like(x, node.kind, operations.ITEM, operator.getitem, (node, at), {})


def _tag(x: Tensor, node: Node) -> None:
    # The method holds an alias. With `x` itself, a cycle would keep every intermediate in memory.
    alias = x.detach().requires_grad_(x.requires_grad)
    vars(x)[_NODE] = vars(alias)[_NODE] = node
    vars(x)["expand"] = proxy_number.packed_expand(alias)
