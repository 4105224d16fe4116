"""Rules that keep the operators' meaning under functionalization, which compile and export use."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchops import _extension  # noqa: F401
from torchops._program import lists
from torchops._program.parser import parse

_library = torch.library.Library("torchops", "FRAGMENT")
_ops = torch.ops.torchops

# `_keep` has an effect, so dead code elimination keeps it and the calls whose results it takes.
_library.define("_keep(Tensor[] results) -> ()")
_library.impl("_keep", lambda results: None, "CompositeExplicitAutograd")
torch.library._register_effectful_op(_ops._keep.default, EffectType.ORDERED)

# `_integer` makes a tensor of a symbolic integer outside Inductor's kernels. Those would compute it
# in int64, from operands that may not fit.
_library.define("_integer(SymInt value) -> Tensor")
_library.impl(
    "_integer", lambda value: torch.tensor(value, device="cpu"), "CompositeExplicitAutograd"
)
torch.library.register_fake(
    _ops._integer.default,
    lambda value: torch.empty((), dtype=torch.int64, device="cpu"),
    lib=_library,
)


def _out_rule(name: str, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    """Rewrites an `out=` call as the functional operator and a copy.

    After a custom operator that writes, Inductor can make a clone alias its source, or drop the
    offset of a view. The ONNX exporter cannot translate one at all.
    """
    _check(op, args, kwargs)
    options = dict(kwargs)
    outs = tree_leaves(options.pop("out"))
    with mode:
        results = getattr(_ops, name).default(*args, **options)
        for out, result in zip(outs, tree_leaves(results), strict=True):
            out.copy_(result)


def _check(op: Any, args: Any, kwargs: Any) -> None:
    """Runs the `out=` operator's checks on the underlying fake tensors, without tracing them."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    args, kwargs = tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, (args, kwargs))
    if all(isinstance(x, torch._subclasses.FakeTensor) for x in tree_leaves(kwargs["out"])):
        with disable_proxy_modes_tracing():
            op(*args, **kwargs)


def _default_rule(name: str, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Dispatches a functional call, but saves its seeds, and keeps it alive if it may raise."""
    if name in ("transform", "transform_many"):
        texts = lists.texts_of(args[1]) if name == "transform_many" else [args[1]]
        has_random_bits = any(parse(text).random_layouts for text in texts)
        seeds = [x for x in args[0] if has_random_bits and x.dtype == torch.int64 and x.dim() == 0]
    else:
        seeds = tree_leaves(kwargs.get("seed") if kwargs.get("rounding") == "stochastic" else ())
    for seed in seeds:
        _save_for_backward(seed)
    results = mode.__torch_dispatch__(op, types, args, kwargs)
    if kwargs.get("overflow") == "raise":
        with mode:
            _ops._keep.default(tree_leaves(results))
    return results


def _save_for_backward(seed: Tensor) -> None:
    """Makes the partitioner save a seed, which it might otherwise redraw in the backward."""
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
    from torch.utils.checkpoint import CheckpointPolicy

    tracing = get_proxy_mode()
    if not tracing or not isinstance(seed, FunctionalTensor):
        return
    if not (slot := get_proxy_slot(seed.from_functional(), tracing.tracer, None)):
        return
    node = slot.proxy.node
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_drawn and torch.is_grad_enabled() and config.activation_memory_budget == 0:
        raise ValueError(
            "torchops: with activation_memory_budget=0 the backward would draw new random bits "
            "for rounding='stochastic'; use any budget above 0, or pass the compiled function "
            "a seed"
        )


for _name in ("cast", "cast_many", "convert_halfs", "transform", "transform_many", "dequantize"):
    for _overload, _rule in (("default", _default_rule), ("out", _out_rule)):
        torch.library.register_torch_dispatch(
            getattr(getattr(_ops, _name), _overload),
            FunctionalTensorMode,
            functools.partial(_rule, _name),
            lib=_library,
        )
