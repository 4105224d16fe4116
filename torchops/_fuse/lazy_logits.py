"""Logits that are computed when they are first read.

They are an ordinary part of the autograd graph, so DDP, FSDP and any autograd.Function can treat
them as the tensor that they stand for. Only their data is missing. Each also keeps an *expression*,
from which `F.cross_entropy` gets the loss without that data.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _torch
from torchops._fuse.head_inputs import HeadInputs, keep_weights
from torchops._loss.cross_entropy import Prologue, cross_entropy
from torchops._loss.linear import LinearOperands

aten = torch.ops.aten

# These operators keep a tensor lazy in __torch_dispatch__, as views do.
_ELEMENTWISE = {
    *(aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.tanh.default),
    *(aten._to_copy.default, aten.clone.default),
}
# These methods and properties need no data.
_METADATA = frozenset(
    """shape size dim ndim numel nelement stride is_contiguous element_size __len__ __hash__ dtype
    device is_cuda is_cpu is_meta is_sparse is_nested layout get_device is_floating_point is_complex
    requires_grad grad_fn is_leaf output_nr _base _version""".split()
)
_COPIES = ("clone", "contiguous", "float")
_RESHAPES = ("view", "reshape", "flatten")
# Each of these methods multiplies the tensor by its argument to this power.
_SCALINGS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class Expression(NamedTuple):
    """Describes lazy logits as `prologue` applied to ``F.linear(hidden, weight, bias)``."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    prologue: Prologue = ()


class LazyLogits(Tensor):
    """A tensor subclass without storage, whose data is computed on the first read.

    A Python call that needs the data gets the result of `plain()`. A call from torch's C++, such as
    a backward that saved this tensor, gets that of `computed()`.
    """

    head_inputs: HeadInputs
    expression: Expression | None
    _compute: Callable[[], Tensor] | None
    _data: Tensor
    _like: Tensor
    _plain: Tensor | None

    @staticmethod
    def make(like: Tensor, head_inputs: HeadInputs, compute: Callable[[], Tensor]) -> LazyLogits:
        """Returns lazy logits with the metadata of the meta tensor `like`."""
        logits: LazyLogits = _torch.without_storage(LazyLogits, like, head_inputs.device)
        vars(logits).update(
            head_inputs=head_inputs, expression=None, _compute=compute, _plain=None, _like=like
        )
        head_inputs.tensors.append(weakref.ref(logits))
        return logits

    def computed(self) -> Tensor:
        """Returns the data, outside the autograd graph. The first call computes it."""
        if self._compute is not None:
            # Data that was made in inference mode could never take part in a backward.
            autocast = torch.autocast(self.head_inputs.device.type, enabled=False)
            with torch.inference_mode(False), torch.no_grad(), autocast:
                self._data, self._compute = self._compute(), None
        return self._data

    def plain(self) -> Tensor:
        """Returns the data as a differentiable tensor. All callers share it, and so its writes."""
        if self._plain is None:
            # A write to this tensor must not reach the other lazy tensors of the call, which the
            # unfused model would have computed by now.
            self.head_inputs.forget_expressions()
            self.head_inputs.compute_all()
            with torch.inference_mode(False), torch.enable_grad():
                self._plain = _Read.apply(self)
        return self._plain

    @classmethod
    @_torch.outside_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        with _torch.DisableTorchFunctionSubclass():
            if name in ("register_hook", "retain_grad") and isinstance(args[0], LazyLogits):
                _check_observer(args[0], name, *args[1:])
                if args[0]._plain is None:
                    return func(*args, **kwargs)
            elif func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
                inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
                for x in _torch.tree_leaves(inputs):
                    if isinstance(x, LazyLogits):
                        _check_observer(x, "asking for the gradient")
            elif args and isinstance(x := args[0], LazyLogits) and x._plain is None:
                if name in _METADATA:
                    return func(*args, **kwargs)
                if func is F.cross_entropy and (loss := _loss(x, *args[1:], **kwargs)) is not None:
                    return loss
                if (result := _deferred(x, func, name, args[1:], kwargs)) is not None:
                    return result
            args, kwargs = _torch.tree_map_only(LazyLogits, LazyLogits.plain, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def run(args: Any = args) -> Any:
            data_args, data_kwargs = _torch.tree_map_only(
                LazyLogits, LazyLogits.computed, (args, kwargs)
            )
            return op(*data_args, **data_kwargs)

        x = args[0] if args else None
        if not isinstance(x, LazyLogits) or x._compute is None:
            return run()
        if kwargs.get("device", x.head_inputs.device) != x.head_inputs.device:
            return run()
        if op in _ELEMENTWISE and not any(isinstance(y, LazyLogits) for y in args[1:]):
            operands = [y.clone() if isinstance(y, Tensor) else y for y in args[1:]]
            memory_format = kwargs.get("memory_format") or torch.preserve_format
            like = torch.empty_like(x._like, dtype=kwargs.get("dtype"), memory_format=memory_format)
            return LazyLogits.make(like, x.head_inputs, functools.partial(run, (x, *operands)))
        if op.is_view and isinstance(like := op(x._like, *args[1:], **kwargs), Tensor):
            return LazyLogits.make(like, x.head_inputs, run)
        return run()


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, head_inputs: HeadInputs
) -> LazyLogits:
    logits: LazyLogits = _Head.apply(input, weight, bias, head_inputs)
    logits.expression = Expression(input, weight, bias)
    return logits


class _Head(torch.autograd.Function):
    """The head's linear layer. Its forward computes nothing, and its backward is the usual one."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Any, head_inputs: HeadInputs
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        like = torch.empty(*input.shape[:-1], len(weight), dtype=head_inputs.dtype, device="meta")
        return LazyLogits.make(like, head_inputs, head_inputs.logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        keep_weights()
        (input, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            grad @ weight.to(grad.dtype) if needs[0] else None,
            rows.t() @ input.flatten(0, -2).to(grad.dtype) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            None,
        )


class _Read(torch.autograd.Function):
    """Turns lazy logits into an ordinary tensor. To autograd it is the identity."""

    @staticmethod
    def forward(ctx: Any, x: LazyLogits) -> Tensor:
        return x.computed().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _check_observer(x: LazyLogits, name: str, hook: Any = None) -> None:
    """Refuses to observe the logits' gradient once a fused loss bypasses them.

    FSDP's hooks are allowed: they only need to know when a backward begins, which the loss tells
    them too.
    """
    if x.head_inputs.has_loss and not getattr(hook, "__module__", "").startswith(
        "torch.distributed"
    ):
        raise RuntimeError(
            f"torchops.nn.fuse: {name} of the logits would miss the loss's gradient, which does "
            "not pass through them; fuse the model with loss=False"
        )
    if (
        not x.head_inputs.has_loss
    ):  # The model's own code observes them, so its loss must read them.
        x.head_inputs.forget_expressions()


def _deferred(x: LazyLogits, func: Any, name: str, rest: Any, kwargs: Any) -> Tensor | None:
    """Returns the lazy result of a call with its expression updated, or None if it needs the data.

    Once the model has returned, only a cast or a copy of the whole stays lazy: a slice that someone
    keeps would hold on to a copy of the weight.
    """
    other_args, expression = [*rest, *kwargs.values()], x.expression
    dtypes = [y for y in other_args if not (isinstance(y, torch.device) and y == x.device)]
    is_cast = name == "to" and all(isinstance(y, torch.dtype) for y in dtypes)
    if is_cast or (name in _COPIES and not other_args):
        y = x.to(dtypes[0] if dtypes else x.dtype) if is_cast else func(x)
        cast = ((Tensor.to, (y.dtype,)),) * (y.dtype != x.dtype)
        expression = expression and expression._replace(prologue=expression.prologue + cast)
    elif expression is None or (x.requires_grad and not torch.is_grad_enabled()):
        return None
    elif name == "tanh" and not other_args:
        y, expression = (
            func(x),
            expression._replace(prologue=(*expression.prologue, (torch.tanh, ()))),
        )
    elif name in _SCALINGS and not kwargs and type(rest[0]) in (int, float) and rest[0] > 0:
        scaling = (torch.mul, (float(rest[0]) ** _SCALINGS[name],))
        y, expression = (
            func(x, *rest),
            expression._replace(prologue=(*expression.prologue, scaling)),
        )
    elif (
        name in ("add", "__add__") and not kwargs and _is_bias(x, *rest) and not expression.prologue
    ):
        y, bias = func(x, *rest), rest[0].flatten()
        expression = expression._replace(
            bias=bias if expression.bias is None else expression.bias + bias
        )
    elif name in _RESHAPES and not any(isinstance(y, torch.dtype) for y in other_args):
        y = func(x, *rest, **kwargs)
        keeps_rows = y.dim() > 1 and y.shape[-1] == x.shape[-1]
        shape = (*y.shape[:-1], expression.weight.shape[1])
        expression = (
            expression._replace(hidden=expression.hidden.reshape(shape)) if keeps_rows else None
        )
    elif name == "__getitem__" and _keeps_rows(rest[0], x.dim()):
        y, expression = func(x, *rest), expression._replace(hidden=expression.hidden[rest[0]])
    else:
        return None
    if isinstance(y, LazyLogits) and y is not x and y.requires_grad == x.requires_grad:
        y.expression = expression
    return y  # type: ignore[no-any-return]


def _is_bias(x: LazyLogits, other: Any) -> bool:
    if type(other) not in (Tensor, torch.nn.Parameter) or not 0 < other.dim() <= x.dim():
        return False
    return bool(other.dtype == x.dtype and other.numel() == other.shape[-1] == x.shape[-1])


def _keeps_rows(index: Any, rank: int) -> bool:
    """Whether `index` slices only the leading dimensions."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(each is Ellipsis or type(each) is slice for each in entries):
        return False
    return entries[-1] == slice(None) or (Ellipsis not in entries and len(entries) < rank)


def _loss(x: LazyLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    """Computes F.cross_entropy from the expression of `x`, without the logits.

    Returns None where torch's own function must run, which then also reports bad arguments.
    """
    bound = _CROSS_ENTROPY.bind(x, *args, **kwargs)
    bound.apply_defaults()
    by_name, expression = bound.arguments, x.expression
    is_legacy = by_name["size_average"] is not None or by_name["reduce"] is not None
    if expression is None or x.dim() != 2 or is_legacy or not x.head_inputs.is_unchanged():
        return None
    options = (by_name[name] for name in ("target", "weight", "ignore_index", "label_smoothing"))
    try:
        layer = LinearOperands("nn.fuse", *expression[:3], by_name["reduction"])
        if layer.dtype != x.head_inputs.dtype:
            return None
        loss = cross_entropy(layer, expression.prologue, *options)
    except (TypeError, ValueError):
        return None
    x.head_inputs.has_loss = True
    if loss.requires_grad:
        loss.register_hook(lambda grad: keep_weights())
    return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)
