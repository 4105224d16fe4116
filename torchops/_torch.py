"""Wraps the private torch APIs that are needed outside _interop, where an upgrade can find them."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

TensorBase = _C.TensorBase
_VMAP_MODE = _C._parse_dispatch_key("VmapMode")
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
TO_COPY = torch.ops.aten._to_copy.default
PYTHON_FUNCTION_HOMES = ("torch._tensor", "torch.nn.functional", "torch.functional")
COMPILED_FUNCTION_HOMES = (_C._VariableFunctions, _C._nn, _C._special, _C._linalg)

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# These attributes hold a module's hooks. With the prefix "_global", they name the global hooks in
# torch.nn.modules.module.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Module.compile stores the compiled call in this attribute.
COMPILED_CALL = "_compiled_call_impl"

DisableTorchFunction = _C.DisableTorchFunction
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
are_transforms_active = _C._are_functorch_transforms_active
is_forward_grad_enabled = _C._is_fwd_grad_enabled
foreach_add_ = torch._foreach_add_
has_storage = _C._has_storage
is_copy_on_write = _C._is_cow_tensor
is_zero_tensor = _C.TensorBase._is_zerotensor
lazy_clone = torch._lazy_clone
scaled_mm = torch._scaled_mm
to_dlpack = _C._to_dlpack
without_torch_function = _C._disabled_torch_function_impl
# This acts as torch.compiler.disable, which would import Dynamo along with torchops.
outside_dynamo: Callable[[_Function], _Function] = torch._compile._disable_dynamo  # type: ignore[assignment]


def constant_under_dynamo(function: _Function) -> _Function:
    """Acts as torch.compiler.assume_constant_result, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def decomposition(name: str) -> Callable[..., torch.Tensor]:
    """Returns torch's Python form of an operator, without the wrappers that round its result."""
    home = torch._refs if name == "movedim" else torch._decomp.decompositions
    return inspect.unwrap(getattr(home, name))  # type: ignore[no-any-return]


def is_compiling() -> bool:
    """Whether torch.compile or torch.export is tracing.

    That includes the backend's second trace of Dynamo's graph, which torch 2.11 does not count.
    """
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_exporting() -> bool:
    """Inside torch.compile, torch 2.11's own function of this name returns True."""
    return torch.compiler._is_exporting_flag


def is_fx_tracing() -> bool:
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing())


def is_own_forward(module: Any, method: Any) -> bool:
    """Whether `method` is the forward of the module's class, bound to the module.

    Removing accelerate's hooks leaves such a method on the instance.
    """
    is_bound = isinstance(method, MethodType) and method.__self__ is module
    return is_bound and method.__func__ is type(module).forward


def is_in_dual_level() -> bool:
    """Whether a tensor may have a tangent of forward-mode AD."""
    return torch.autograd.forward_ad._current_level >= 0


def is_unhooked(module: Any, kind: Any) -> bool:
    """Whether `module` is exactly a `kind`, with no hooks and no replaced forward.

    Its forward can then be inlined or bypassed without anything noticing.
    """
    if type(module) is not kind:
        return False
    if "forward" in vars(module) and not is_own_forward(module, module.forward):
        return False
    global_hooks = torch.nn.modules.module
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )


def has_batched_gradients() -> bool:
    """Whether the older vmap is running, which serves `is_grads_batched` and `vectorize`."""
    return bool(_C._dispatch_tls_is_dispatch_key_included(_VMAP_MODE))


def for_each_gradient(function: Callable[..., Any], *args: Any) -> list[Any]:
    """Calls `function` on each example of that vmap's batch, and batches its list of results."""
    levels = list(map(_innermost_vmap_level, args))
    if not (level := max(levels, default=0)):
        return list(function(*args))
    is_batched = [own == level for own in levels]
    plain = [
        torch._remove_batch_dim(x, level, 0, 0) if b else x
        for x, b in zip(args, is_batched, strict=True)
    ]
    count = len(plain[levels.index(level)])
    examples = (
        [x[k] if b else x for x, b in zip(plain, is_batched, strict=True)] for k in range(count)
    )
    results = zip(*(for_each_gradient(function, *x) for x in examples), strict=True)
    return [
        ys[0] if ys[0] is None else torch._add_batch_dim(torch.stack(ys), 0, level)
        for ys in results
    ]


def _innermost_vmap_level(x: Any) -> int:
    """Returns the highest level at which `x` is batched, or 0 if there is none.

    The level is read from the tensor, since a GPU's autograd thread does not inherit the caller's.
    """
    level = 0
    while isinstance(x, torch.Tensor) and _C._functorch.is_legacy_batchedtensor(x):
        level += 1
        x = torch._remove_batch_dim(x, level, 1, 0)
    return level


def has_own_dispatch(x: torch.Tensor) -> bool:
    """Whether the class of `x` overrides __torch_dispatch__, as DTensor and FakeTensor do."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_readable_data(x: torch.Tensor) -> bool:
    """Whether Python may branch on the values of `x`: it has data, and nothing is tracing it."""
    is_traced = is_compiling() or are_transforms_active() or _C._is_tracing()
    return not (is_traced or x.is_meta or has_own_dispatch(x))


def without_storage(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    """Returns a wrapper tensor of the subclass `kind`, with the dtype and layout of `like`."""
    layout: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        kind, like.shape, dtype=like.dtype, device=device, **layout
    )


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the tensors that a call of the operator writes to."""
    given = (args[at] if at < len(args) else kwargs.get(name) for at, name in _outputs_of(op))
    return [y for x in given for y in (x if isinstance(x, list) else [x])]


@functools.cache
def _outputs_of(op: Any) -> list[tuple[int, str]]:
    parameters = enumerate(op._schema.arguments)
    return [(at, x.name) for at, x in parameters if x.alias_info and x.alias_info.is_write]


def autograd_state() -> tuple[Any, ...]:
    """Returns state that changes on entering an activation checkpoint, reentrant or not."""
    return torch.is_grad_enabled(), _C._autograd._top_saved_tensors_default_hooks(False)


def is_managed_by_fsdp(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def are_any_sharded_by_fsdp1(params: Any) -> bool:
    return any(map(hasattr, params, itertools.repeat("_fsdp_flattened")))


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    return x if (base := x._base) is None else base


def shares_storage(x: torch.Tensor, y: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(x, y))


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def was_written(x: torch.Tensor) -> bool:
    """Whether an in-place operator has written to `x`, or to a view of the same tensor."""
    return x._version != 0


def current_raw_stream(device: int) -> int:
    return _C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]


def can_copy_on_write(x: torch.Tensor) -> bool:
    """Whether a lazy clone of `x` would behave as a real one, at this point of the program."""
    # `record_stream` ignores copy-on-write memory, and hooks that offload saved tensors rely on it.
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return False
    if not x.is_cuda:
        return x.is_cpu
    # The deferred copy is a cudaMemcpy on the current device's default stream. It does not wait
    # for another stream, and a CUDA graph cannot capture it.
    device = x.get_device()
    return bool(device == _C._cuda_getDevice() and not current_raw_stream(device))


def function_of(node: Any) -> tuple[Any, int]:
    """Returns the autograd.Function that made `node`, and the number of its forward's results."""
    return node._forward_cls, len(node._input_metadata)
