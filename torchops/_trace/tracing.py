"""Traces functions, and caches the traces under their guards."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._extension import native
from torchops._program import kernel_names
from torchops._trace.guards import GuardBuilder
from torchops._trace.proxy_number import Columns, Inputs, ProxyNumber
from torchops._trace.trace_state import TraceState
from torchops._trace.tracer_mode import Tracer

MAX_RESULTS = 16
_MAX_FAMILIES = 1024
_MAX_GUARDS_A_FAMILY = 32
_MAX_KEYS_A_GUARD = 256
_MAX_TRACES_A_KEY = 8
# After this many traces under one guard, the user is warned that every call seems to need one.
_WARN_AFTER = 200


@dataclasses.dataclass(frozen=True, slots=True)
class Trace:
    """A traced function: its program's text, and how to call that program."""

    program: str
    inputs: Inputs | None  # Replays the tape. It is None where the inputs are the operands.
    columns: Columns
    returns_tuple: bool
    drawn_seed: int | None  # The index of the input that is a freshly drawn seed.
    origins: tuple[int, ...]  # Each input's tape index.
    backward_checks: Sequence[Callable[..., None]] = ()  # These checks run before the backward.
    keep_alive: object = None  # The objects whose addresses are in the trace's key.
    # Whether the key holds only each tensor or number argument's kind (see `guards_only_kinds`).
    serves_same_kind: bool = False


# The trace cache: each function's guards, by `native.family(fn)`. A guard's `traces` maps keys to
# traces, and native.look_up searches them.
guards: dict[int, tuple[Any, ...]] = {}
_warned: set[object] = set()


def find(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Trace, Sequence[Any]]:
    """Returns a trace that holds for this call, recorded now if need be, and its inputs."""
    traces, operands = native.look_up(guards, fn, args, kwargs)
    for trace in traces:
        inputs = operands if trace.inputs is None else trace.inputs(operands)
        if inputs is not None:
            return trace, inputs
    trace, operands = record(fn, args, kwargs)
    return trace, inputs_of(trace, operands)


def record(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Trace, Sequence[Any]]:
    """Records a new trace, and returns it with the operands that its inputs are made from."""
    trace, operands, problem = _record_and_cache(fn, args, kwargs, GuardBuilder(fn, args, kwargs))
    if problem:
        _warn(fn, problem)
    return trace, operands


def find_reusable(fn: Callable[..., Any], args: tuple[Any, ...]) -> Trace | None:
    """Returns a cached or new trace for this call, or None if each call would need its own."""
    if traces := native.look_up(guards, fn, args, {})[0]:
        return traces[0]  # type: ignore[no-any-return]
    if (builder := GuardBuilder(fn, args, {})).problem:
        return None
    trace, _, problem = _record_and_cache(fn, args, {}, builder)
    return None if problem else trace


def _record_and_cache(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], builder: GuardBuilder
) -> tuple[Trace, Sequence[Any], str | None]:
    """Records and caches a trace. Returns it, its operands, and any reason to warn of retracing."""
    if builder.sees_grad:
        builder.add_grad_state()
    operands = [*args, *kwargs.values(), *(builder.values[index] for index in builder.state)]
    guard, summary = builder.guard(), builder.summary()
    key = guard.key_of(builder.values, kwargs)
    exact = builder.exact or builder.problem is not None
    try:
        trace, problem = _record(fn, operands, len(args), kwargs, builder, exact)
    except TypeError as error:
        # Code that insists on a real int or float cannot take a ProxyNumber, so try again without.
        # That includes `expand` of a module's tensor, where the first size is one.
        is_of_sizes = str(error).startswith("expand()")
        if not is_of_sizes and (exact or not any(type(x) in (int, float) for x in operands)):
            raise
        again = exact or None
        trace, problem = _record(fn, operands, len(args), kwargs, builder, again, is_of_sizes)
    trace = dataclasses.replace(trace, serves_same_kind=builder.guards_only_kinds())
    problem = builder.problem or problem
    if not problem and key != guard.evaluate(fn, args, kwargs)[0]:
        problem = f"changes {GuardBuilder(fn, args, kwargs).difference(summary)}"
    return trace, operands, problem or _cache(trace, native.family(fn), guard, key, builder)


def with_backward_checks(trace: Trace, results: Any) -> Any:
    """Registers the trace's backward checks as pre-hooks of the results' autograd nodes."""
    for node in {result.grad_fn for result in result_list(results)}:
        for check in trace.backward_checks if node else ():
            node.register_prehook(check)  # type: ignore[union-attr]
    return results


def inputs_of(trace: Trace, operands: Sequence[Any]) -> Sequence[Any]:
    """Returns the program's inputs for the call in which the trace was recorded."""
    inputs = operands if trace.inputs is None else trace.inputs(operands)
    assert inputs is not None
    return inputs


def _record(
    fn: Callable[..., Any],
    operands: list[Any],
    positional: int,
    kwargs: dict[str, Any],
    builder: GuardBuilder,
    exact: bool | None,
    needs_real_sizes: bool = False,
) -> tuple[Trace, str | None]:
    """Runs `fn` on proxies, and returns the trace and any reason why it cannot be reused.

    With `exact` False, numbers become proxies. With True, fn gets the real numbers, which the key
    holds. With None it also gets the real numbers, and the tape specializes on them.
    """
    # Unless the function can tell, one trace serves calls with and without gradients.
    mirrors_grad_mode = builder.sees_grad or builder.problem is not None
    track_all = not mirrors_grad_mode or _torch.are_transforms_active()
    track_all = track_all or torch.compiler.is_exporting()
    state = TraceState(operands, lambda x: track_all or x.requires_grad)
    count, state.needs_real_sizes = positional + len(kwargs), needs_real_sizes
    state.module_tensors = {id(operands[k]): k for k in reversed(range(count, len(operands)))}

    def is_module_tensor(x: Tensor) -> bool:
        held = (y for m in builder.modules for y in (*m.parameters(), *m.buffers()))
        found = id(x) not in state.module_tensors and any(x is y for y in held)
        if found and not tracer.problem:
            tracer.problem = "reaches a module's tensor indirectly"
        return found

    with_grad = torch.is_grad_enabled() or not mirrors_grad_mode
    tracer = Tracer(state, with_grad=with_grad, admits=is_module_tensor)
    inference = mirrors_grad_mode and torch.is_inference_mode_enabled()

    def call() -> Any:
        with _torch.DisableTorchFunction():
            proxy_args = _proxy_arguments(state, operands[:count], builder.labels[1:], exact)
        with torch.inference_mode() if inference else contextlib.nullcontext():
            named = dict(zip(kwargs, proxy_args[positional:], strict=True))
            return fn(*proxy_args[:positional], **named)

    trace = traced(tracer, call, builder.keyed_objects())
    kernel_names.register(trace.program, kernel_names.of_function(fn))
    return trace, tracer.problem


def _proxy_arguments(
    state: TraceState, given: list[Any], labels: list[str], exact: bool | None
) -> list[Any]:
    dummies: dict[object, Any] = {}
    results = []
    for index, x in enumerate(given):
        if isinstance(x, Tensor):
            key = id(x) if exact else (index,)
            if key not in dummies:
                dummies[key] = state.tensor_input(index, labels[index]).tensor
            x = dummies[key]
        elif type(x) in (int, float) and exact is None:
            state.tape.specialize(index)
        elif isinstance(x, arguments.SYMBOLIC) or (type(x) in (int, float) and not exact):
            x = ProxyNumber(state.tape, index)
        results.append(x)
    return results


def traced(tracer: Tracer, call: Callable[[], Any], keep_alive: object = None) -> Trace:
    """Runs `call`, which returns fn's results, under `tracer`, and returns the finished trace."""
    state = tracer.state
    try:
        results = tracer.run(call)
        listed = result_list(results)
        with native.ThreadState.pristine():
            proxies = [state.proxy(result) for result in listed]
            outputs = [(x.value.to(x.dtype), x.layout) for x in proxies]
    except TypeError as error:
        raise tracer.type_error or error from None
    finally:
        state.close()
    seed = state.drawn_seed
    return Trace(
        state.graph.finish(outputs).text(),
        state.tape.inputs(state.tape_indices),
        state.tape.columns(state.tape_indices),
        not isinstance(results, Tensor),
        None if seed is None else state.tape_indices.index(seed),
        tuple(state.tape_indices),
        state.backward_checks,
        keep_alive,
    )


def result_list(results: Any) -> list[Tensor]:
    listed = list(results) if isinstance(results, tuple | list) else [results]
    if not 1 <= len(listed) <= MAX_RESULTS:
        raise ValueError(
            f"torchops.transform: fn must return 1 to {MAX_RESULTS} tensors, got {len(listed)}"
        )
    for result in listed:
        wanted = "a tensor or a tuple of tensors"
        arguments.check("transform", "the result of fn", result, Tensor, wanted)
    return listed


def _cache(trace: Trace, family: int, made: Any, key: bytes, builder: GuardBuilder) -> str | None:
    """Caches the trace. Once a guard has had very many traces, returns what keeps changing."""
    listed = guards.get(family, ())
    guard = next((each for each in listed if each.signature == made.signature), made)
    if len(guards) >= _MAX_FAMILIES and family not in guards:
        guards.clear()
    if len(guard.traces) >= _MAX_KEYS_A_GUARD:
        guard.traces.clear()
    guard.traces[key] = (trace, *guard.traces.get(key, ()))[:_MAX_TRACES_A_KEY]
    guards[family] = (guard, *(each for each in listed if each is not guard))[:_MAX_GUARDS_A_FAMILY]

    before, guard.summary = getattr(guard, "summary", {}), builder.summary()
    guard.recorded = getattr(guard, "recorded", 0) + 1
    if guard.recorded == _WARN_AFTER:
        return f"depends on the value of {builder.difference(before)}, which keeps changing"
    return None


def _warn(fn: Any, problem: str) -> None:
    inner = getattr(fn, "__func__", fn)
    code = getattr(inner, "__code__", type(inner))
    if code in _warned or torch.compiler.is_compiling():
        return
    _warned.add(code)
    name = getattr(inner, "__qualname__", type(inner).__name__)
    warnings.warn(
        f"torchops.transform: {name} is traced again on every call, which takes hundreds of "
        f"microseconds, because it {problem}. Compute that outside, and pass it as an argument",
        stacklevel=5,
    )
