"""Fuses the stacked experts that dispatch through transformers' experts interface.

It takes over only the calls that the interface would give to its grouped matrix product, whose
meaning grouped_experts.py has. The module's own gate is traced.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchops import _torch
from torchops._fuse import grouped_experts
from torchops._fuse.grouped_experts import ALIGNMENT, Weights
from torchops._fuse.steps import recording, segments
from torchops._fuse.steps.path_guard import Refusal
from torchops._trace import tracing
from torchops._weights.lazy import LazyWeight

_HOME = "transformers.integrations.moe"
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The grouped implementation may read these attributes of a module. Any other may be a step that a
# later release of transformers has added.
_KNOWN_ATTRIBUTES = frozenset(
    """num_experts has_gate has_bias is_transposed _is_expert_parallel act_fn _apply_gate
    gate_up_proj gate_up_proj_bias up_proj up_proj_bias down_proj down_proj_bias
    has_post_expert_norm _apply_post_expert_norm""".split()
)


def recognise(module: Any) -> tuple[()] | None:
    if _interface(type(module)) is None:
        return None
    read = sys.modules[_HOME].grouped_mm_experts_forward.__code__.co_names
    own = set(read).intersection(dir(module)).difference(dir(Module))
    if not _KNOWN_ATTRIBUTES >= own >= {"has_gate", "has_bias", "is_transposed"}:
        return None
    # Hooks come and go. A gate that is refused without any would be tried in vain at every call.
    return () if _has_hooks(module) or _is_gate_traced(module) else None


def is_stacked(module: Module) -> bool:
    return _interface(type(module)) is not None


def has_interface(module: Module) -> bool:
    """Whether the module is stacked experts of transformers' interface, fused or not."""
    return any(_interface(kind) is not None for kind in type(module).__mro__)


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def members(base: Any) -> dict[str, Any] | None:
    if (interface := _interface(base)) is None:
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = (*args, *map(kwargs.get, _ARGUMENTS[len(args) :]))
        is_usual = len(args) + len(kwargs) == len(_ARGUMENTS)
        if threading.get_ident() in segments.tracing_threads:
            if not (is_usual and all(isinstance(x, Tensor) for x in given)):
                raise Refusal("calls experts with arguments that are not traced")
            return recording.record_experts(self, *given)
        if (
            is_usual
            and _are_plain_inputs(*given)
            and not _module_problem(self, interface, given[:2])
        ):
            weights, (x, chosen, scores) = _weights(self), given
            if not _weights_problem(self, weights) and x.device == weights.up.device:
                gate = functools.partial(_trace_gate, self, weights.up_bias, weights.down.dtype)
                if (y := grouped_experts.forward(x, chosen, scores, weights, gate)) is not None:
                    return y
        return base.forward(self, *args, **kwargs)

    return {"forward": forward}


def reason_not_fused(module: Any) -> str | None:
    """Says why the module runs its stock code at present, or returns None."""
    interface: Any = next(filter(None, map(_interface, type(module).__mro__)), {})
    if problem := _module_problem(module, interface):
        return problem
    # Sharded and offloaded parameters are whole, plain tensors only during a call.
    if not (_torch.is_managed_by_fsdp(module) or any(x.is_meta for x in module.parameters())):
        if problem := _weights_problem(module, _weights(module)):
            return problem
    return None if _is_gate_traced(module) else "transform does not take its gate"


def _interface(kind: Any) -> Any:
    """Returns the interface through which a class's forward dispatches, or None."""
    home, forward = sys.modules.get(_HOME), getattr(kind, "forward", None)
    if home is None or getattr(forward, "__globals__", None) is not vars(home):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface")  # type: ignore[arg-type]


def _has_hooks(module: Module) -> bool:
    return not all(_torch.is_unhooked(child, type(child)) for child in module.children())


def _module_problem(module: Any, interface: Any, call: Sequence[Tensor] = ()) -> str | None:
    """Checks the module's settings. `call` holds a call's tokens and their chosen experts."""
    home, name = sys.modules[_HOME], module.config._experts_implementation
    # For a few tokens, the automatic choice is a batched product, which launches fewer kernels.
    if interface.get(name) is getattr(home, "auto_experts_forward", NotImplemented):
        name = home.get_best_experts_implementation(module, *call) if call else "grouped_mm"
    if interface.get(name) is not home.grouped_mm_experts_forward:
        return f"its implementation is {name or 'eager'!r}, and not transformers' 'grouped_mm'"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's result"
    return "its activation has hooks" if _has_hooks(module) else None


def _weights(module: Any) -> Weights:
    names = matrix_names(module)
    # A quantiser may have removed a weight, which then counts as one that is not plain.
    matrices: Any = (getattr(module, name, NotImplemented) for name in names)
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    return Weights(module.is_transposed, *matrices, *biases)


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, Parameter) and x.layout == torch.strided and not x.is_nested


def _weights_problem(module: Any, weights: Weights) -> str | None:
    if not all(_is_plain(x) or type(x) is LazyWeight for x in weights[1:] if x is not None):
        return "its weights are not plain tensors"
    for x in (weights.up, weights.down):
        if x.dtype not in _DTYPES or not _has_grouped_product(x.device):
            return f"torch has no grouped product of {x.dtype} on {x.device}"
        if x.dim() != 3 or x.shape[0] != module.num_experts:
            return "its weights are not one matrix for each expert"
        if (x.shape[1] | x.shape[2]) * x.itemsize % ALIGNMENT:
            return f"the rows of its weights are not aligned to {ALIGNMENT} bytes"
    return None


@functools.cache
def _has_grouped_product(device: torch.device) -> bool:
    is_cuda = device.type == "cuda"
    return torch.cuda.get_device_capability(device) >= (8, 0) if is_cuda else device.type == "cpu"


def _are_plain_inputs(x: Any, chosen: Any, scores: Any) -> bool:
    if _torch.are_transforms_active() or _torch.is_in_dual_level():
        return False
    if not all(_is_plain(t) and t.dim() == 2 and t.device == x.device for t in (x, chosen, scores)):
        return False
    fits = chosen.shape == scores.shape and chosen.shape[0] == x.shape[0] and chosen.numel() > 0
    is_index = chosen.dtype in (torch.int64, torch.int32)
    return fits and is_index and x.dtype in _DTYPES and scores.dtype in _DTYPES


def experts_gate(
    module: Any, up: Tensor, scores: Tensor, bias: Any, experts: Tensor, dtype: torch.dtype
) -> Tensor:
    """The steps between the two projections, for each row of grouped_experts.py."""
    if bias is not None:
        up = (up + bias[experts.long()]).to(up.dtype)
    gated: Tensor = module._apply_gate(up) if module.has_gate else module.act_fn(up)
    return (gated * scores).to(dtype).contiguous()


def _trace_gate(
    module: Any, bias: Any, dtype: torch.dtype, up: Tensor, scores: Tensor, experts: Tensor
) -> tuple[str, Sequence[Any]] | None:
    """Returns the gate's program and inputs, unless it has weights, random bits or a backward."""
    args = (module, up, scores, bias, experts, dtype)
    try:
        if tracing.find_reusable(experts_gate, args) is None:
            return None
        trace, inputs = tracing.find(experts_gate, args, {})
    except Exception:  # A model's own code may raise anything.
        return None
    tensors = sum(isinstance(x, Tensor) for x in inputs)
    is_simple = trace.drawn_seed is None and not trace.backward_checks
    return (trace.program, inputs) if is_simple and tensors == 3 + (bias is not None) else None


def _is_gate_traced(module: Any) -> bool:
    up = _weights(module).up
    if not isinstance(up, Tensor) or up.dim() != 3:
        return True  # Other checks refuse such weights.
    rows = torch.empty(2, up.shape[2 if module.is_transposed else 1], device="meta")
    experts = rows.new_empty(2, dtype=torch.int64)
    return _trace_gate(module, None, rows.dtype, rows, rows[:, :1], experts) is not None
