"""The TorchFunctionMode that records a function's torch calls, and follows autograd's rules."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchops import _torch
from torchops._extension import native
from torchops._torch import tree_leaves, tree_map
from torchops._trace import (
    axis_calls,
    calls,
    composites,
    custom_backward,
    eager_rounding,
    names,
    promotion,
    proxy_number,
)
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState, edge_of

MAX_OPERATIONS = 500
NESTED_OUT = "torchops.transform: out= cannot be used inside another transform's fn"
# A backward may apply its own Function again, for the next derivative.
_MAX_BACKWARDS = 3

# The running tracer of each thread. The dict is nearly always empty, and then callers can skip
# looking up their thread.
active: dict[int, Tracer] = {}


def current() -> Tracer | None:
    return active.get(threading.get_ident())


def current_unless_compiling() -> Tracer | None:
    """As `current`, for code that Dynamo may be reading."""
    return None if torch.compiler.is_dynamo_compiling() else current()


def _item(results: Callable[[], Any], index: int) -> Any:
    return results()[index]


class Tracer(TorchFunctionMode):
    """Intercepts the torch calls of a traced function, and records them in `state`.

    `admits` tells whether a real tensor that is not an argument may become an input.

    Attributes:
        problem: what the function did with real data, so that the trace serves only this call.
        type_error: the last TypeError of a call. It is kept because Tensor's operators replace it
            with Python's, which names no cause.
        caller: the thread state from before tracing, under which real tensors are computed.
    """

    def __init__(
        self, state: TraceState, *, with_grad: bool, admits: Callable[[Tensor], bool]
    ) -> None:
        super().__init__()
        self.state = state
        self.problem: str | None = None
        self.type_error: TypeError | None = None
        self._with_grad, self._admits = with_grad, admits
        self.caller = native.ThreadState.current()
        self._operations = self._backwards = 0
        self._refused_in_place: TypeError | None = None
        self._made_in_forward: list[ProxyTensor] = []

    def run(self, function: Callable[[], Any]) -> Any:
        """Traces `function`, isolated from the caller's modes, transforms and autocast."""
        thread, outer = threading.get_ident(), current()
        active[thread] = self
        try:
            with native.ThreadState.pristine():
                with torch.set_grad_enabled(self._with_grad), self:
                    results = function()
                self._finish_forward()
            if self._refused_in_place:
                raise self._refused_in_place
            return results
        finally:
            if outer:
                active[thread] = outer
            else:
                del active[thread]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.state.tape.forgive_parser(sys._getframe(1))
        name = names.name_of(func)
        if name in composites.FUNCTIONS and any(map(self._is_traced, tree_leaves((args, kwargs)))):
            try:
                with self:
                    return axis_calls.bound(name, composites.FUNCTIONS[name], args, kwargs or {})()
            except (IndexError, RuntimeError, ZeroDivisionError) as error:
                raise names.invalid(name, error) from None
        return self.call(func, name, list(args), dict(kwargs or {}))

    def _is_traced(self, x: Any) -> bool:
        with _torch.DisableTorchFunction():
            is_tensor = isinstance(x, Tensor)
            return is_tensor and (bool(self.state.find(x)) or id(x) in self.state.module_tensors)

    def call(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with _torch.DisableTorchFunction():
                if self._made_in_forward and self._has_left_forward():
                    self._finish_forward()
                return self._dispatch(func, name, args, kwargs)
        except TypeError as error:
            self.type_error = error
            if names.writes(name, kwargs):
                # The error is kept because, after `+=` fails, Python tries `+`.
                self._refused_in_place = error
            raise

    def _dispatch(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Answers a metadata query, records the call, or else runs it eagerly on real tensors."""
        state = self.state
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors:
            return self._without_tensors(func, name, args, kwargs)
        for x in tensors:
            if not state.find(x) and self._admits(x):
                state.admit(x)
        proxies = [state.find(x) for x in tensors]
        is_ours = [bool(state.find(x)) or id(x) in state.module_tensors for x in tensors]
        if name in names.METADATA_QUERIES and all(is_ours):
            return func(*map(state.example, args)) if name == "result_type" else func(*args)
        if name in axis_calls.SHAPES and all(is_ours):
            return axis_calls.record(state, name, args, kwargs)
        if name in ("__repr__", "__format__") and proxies[0]:
            return f"<traced {tensors[0].dtype} tensor>"
        if name == "_backward_hooks=" and args[1] is None:  # ctx.mark_dirty makes this call.
            return None
        if name == "device" and all(is_ours):
            return state.device if proxies[0] and not proxies[0].real else tensors[0].device

        needs_no_argument = all(proxy is None or proxy.real for proxy in proxies)
        if all(is_ours) or not needs_no_argument:
            try:
                real = self._deferred(func, args, kwargs) if needs_no_argument else None
                return self._record(func, name, args, kwargs, tensors, real)
            except (ValueError, TypeError):
                if not needs_no_argument or (any(proxies) and names.writes(name, kwargs)):
                    raise
        self.problem = self.problem or f"calls {name} on a tensor that is not an argument"
        result = self._deferred(func, args, kwargs)()
        for x in tree_leaves(result) if all(is_ours) else ():
            if isinstance(x, Tensor):
                state.admit(x)
        return result

    def _without_tensors(
        self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if scalar := calls.scalar_factory(name, args, kwargs):
            proxy = self.state.scalar(*scalar)
            proxy.real = self._deferred(func, args, kwargs)
            return proxy.tensor
        if name == "arange" and kwargs.get("out") is None and not kwargs.get("requires_grad"):
            calls.check_device(self.state, name, [kwargs.get("device")])
            recorded = axis_calls.arange(self.state, *args, **kwargs)
            return self._commit(recorded, False, self._deferred(func, args, kwargs)).tensor
        # A change of grad mode is one such call.
        if not names.is_torch_function(func) and "::" not in name:
            return func(*map(proxy_number.specialize, args), **kwargs)
        result = self._deferred(func, args, kwargs)()
        if "::" in name or isinstance(result, Tensor):
            self.problem = self.problem or f"calls {name}"
        return result

    def _deferred(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Returns a thunk that makes the call once, on real tensors, in the caller's state."""

        def getter(x: Any) -> Callable[[], Any]:
            proxy = self.state.find(x) if isinstance(x, Tensor) else None
            return proxy.real if proxy and proxy.real else lambda: proxy_number.specialize(x)

        getters, with_grad = tree_map(getter, (args, kwargs)), torch.is_grad_enabled()
        cached_result: list[Any] = []

        def run() -> Any:
            if not cached_result:
                real_args, real_kwargs = tree_map(lambda get: get(), getters)
                outer = active.pop(threading.get_ident())
                try:
                    with self.caller:
                        with torch.set_grad_enabled(with_grad and torch.is_grad_enabled()):
                            cached_result.append(func(*real_args, **real_kwargs))
                finally:
                    active[threading.get_ident()] = outer
            return cached_result[0]

        return run

    def _record(
        self,
        func: Any,
        name: str,
        args: list[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        real: Callable[[], Any] | None,
    ) -> Any:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise names.too_many(MAX_OPERATIONS, "operations")
        # Random bits of weights alone are left to eager torch, so that all their uses agree.
        if real and name in ("dropout", "rand_like") and kwargs.get("training", True):
            raise names.refusal(name)
        recorded = calls.record(self.state, func, name, args, kwargs)
        if isinstance(recorded, Tensor):
            return recorded
        proxies = [self.state.proxy(x) for x in tensors]
        tracked = any(proxy.tensor.requires_grad for proxy in proxies)
        if isinstance(recorded, OpResult):
            return self._commit(recorded, tracked, real).tensor
        results: list[Any] = [
            self._commit(each, tracked, real and functools.partial(_item, real, index)).tensor
            for index, each in enumerate(recorded)
        ]
        return type(recorded)(results)  # type: ignore[call-arg]

    def _commit(
        self, op_result: OpResult, tracked: bool, real: Callable[[], Any] | None
    ) -> ProxyTensor:
        """Makes a proxy of a call's result, or updates the target of an in-place call."""
        state, proxy = self.state, op_result.target
        value = eager_rounding.marked(op_result.value, op_result.dtype)
        tracked = tracked and op_result.differentiable and torch.is_grad_enabled()
        if tracked and not self._with_grad and not self._backwards:
            raise names.refused("turns gradients on", "turn them on around the transform")
        tensor = promotion.dummy_tensor(op_result.dtype, op_result.rank == 0, tracked=tracked)
        if proxy is None:
            proxy = state.new_proxy(tensor, value, op_result.layout, op_result.rank)
            proxy.is_aliased, proxy.real = op_result.is_aliased, real
        else:
            proxy.value, proxy.layout, proxy.real = value, op_result.layout, None
            proxy.rank = op_result.rank
            if tensor.requires_grad:
                proxy.tensor.copy_(tensor)
                state.note_edge(proxy)
        proxy.widened_from = op_result.widened_from

        is_recorded = self._with_grad or self._backwards
        may_have_gradient = is_recorded and (op_result.differentiable or op_result.target)
        if custom_backward.is_inside_forward():
            if proxy not in self._made_in_forward:
                self._made_in_forward.append(proxy)
        elif may_have_gradient and not torch.is_grad_enabled():
            # A tensor that is changed under no_grad keeps its gradient, and tangents still flow.
            before = state.edges.get(edge_of(proxy.tensor))  # type: ignore[arg-type]
            tangent_of = None if torch.is_inference_mode_enabled() else value
            proxy.value = value.with_derivatives(before, tangent_of)
        return proxy

    def _has_left_forward(self) -> bool:
        """Whether the Function's forward has returned, even if the next Function's has begun."""
        has_node = (custom_backward.new_node(self.state, x) for x in self._made_in_forward)
        return not custom_backward.is_inside_forward() or any(has_node)

    def _finish_forward(self) -> None:
        proxies, self._made_in_forward = self._made_in_forward, []
        with native.ThreadState.pristine():
            custom_backward.finish_forward(self.state, proxies, self._backward)

    def _backward(self, function: Callable[[], Any]) -> Any:
        """Traces a Function's backward, which has its own budget of operations."""
        if self._backwards == _MAX_BACKWARDS:
            raise names.too_many(_MAX_BACKWARDS, "nested backwards")
        before, self._operations = self._operations, 0
        self._backwards += 1
        try:
            with self:
                results = function()
            self._finish_forward()
            return results
        finally:
            self._operations = before
            self._backwards -= 1
