"""A read-only tensor that stands for a quantised weight, and is decoded anew by each use.

Model code and peft read a weight's shape and dtype, and multiply by it in many ways. Autograd saves
this tensor and not its values, so none of those ways keeps a dense copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchops import _torch
from torchops._dtypes import FLOATS
from torchops._ops.linear import linear
from torchops._ops.quantisation import dequantize
from torchops._program.formats import FORMATS
from torchops._quantized import Quantized

aten = torch.ops.aten

READ_ONLY = (
    "torchops: a quantised weight is read-only. To change it, as in merging an adapter, use the "
    "dense model, or torchops.checkpoint.load(..., dequantize=True)"
)


class Packing(NamedTuple):
    """Tells how Parts decode to a weight. Pickles hold these fields as a tuple.

    Attributes:
        block: a block's rows and columns, where -1 is the whole dimension.
        dtype: that of the decoded weight.
        is_split: whether each expert's rows are held as several matrices, such as gate and up. The
            parts then have four dimensions, and each matrix has its own blocks and tensor scale.
        is_transposed: whether the weight is (inputs, outputs). The parts never are.
    """

    format: str
    block: tuple[int, int]
    dtype: torch.dtype
    is_split: bool = False
    is_transposed: bool = False


class Parts(NamedTuple):
    """A weight's tensors, all of one rank. One-byte floats are held as uint8, which nothing casts.

    Attributes:
        order: for each column of `data`, the weight's column, where a quantiser has sorted them.
    """

    data: Tensor
    scale: Tensor
    tensor_scale: Any = None
    zero_point: Any = None
    order: Any = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Parts:
        return Parts._make(None if x is None else function(x) for x in self)


def record(packing: Packing, parts: Parts) -> Quantized:
    data, scale, tensor_scale, zero_point, _ = parts
    return Quantized(data, scale, packing.format, packing.block, tensor_scale, "rows", zero_point)


def decode(packing: Packing, parts: Parts) -> Tensor:
    x = dequantize(record(packing, parts), packing.dtype)
    if parts.order is not None:
        x = torch.empty_like(x).scatter_(-1, parts.order.expand_as(x), x)
    x = x.flatten(-3, -2) if packing.is_split else x
    return x.mT if packing.is_transposed else x


def multiply(x: Tensor, packing: Packing, parts: Parts, bias: Tensor | None) -> Tensor:
    """Acts as F.linear with the decoded weight, under autocast too."""
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if parts.order is not None and x.shape[-1:] == parts.order.shape[-1:]:
        x = x.index_select(-1, parts.order[0])
    return linear(x, record(packing, parts), bias)


def quantized_linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    if type(weight) is LazyWeight and not weight.views:
        return multiply(x, weight.packing, weight.parts, bias)
    return F.linear(x, weight, bias)


def lazy_weight(packing: Packing, *parts: Any) -> LazyWeight:
    """Takes the fields of Parts. The tracer of nn.fuse sees this as one call."""
    if has_torch_function_unary(parts[0]):
        return handle_torch_function(lazy_weight, parts[:1], packing, *parts)  # type: ignore[no-any-return]
    return LazyWeight.of(packing, Parts(*parts))


def meta_weight(packing: Packing, data: Tensor, *_: Any) -> Tensor:
    """Returns a meta tensor in the layout that `decode` gives."""
    *stack, rows, columns = data.shape
    rows *= stack.pop() if packing.is_split else 1
    columns *= 1 + FORMATS[packing.format].pairs
    x = torch.empty(*stack, rows, columns, dtype=packing.dtype, device="meta")
    return x.mT if packing.is_transposed else x


class LazyWeight(Tensor):
    """A view of it is lazy too, so that a write to one is refused and not lost.

    Attributes:
        like: a meta tensor of its layout.
        views: the functions that take the decoded weight to this view of it.
    """

    packing: Packing
    parts: Parts
    like: Tensor
    views: tuple[Callable[[Tensor], Tensor], ...]

    __torch_function__ = _torch.without_torch_function

    @staticmethod
    def of(packing: Packing, parts: Parts, like: Any = None, views: Any = ()) -> LazyWeight:
        like = meta_weight(packing, parts.data) if like is None else like
        made: LazyWeight = _torch.without_storage(LazyWeight, like, parts.data.device)
        made.packing, made.parts, made.like, made.views = packing, parts, like, views
        return made

    def decoded(self) -> Tensor:
        x = decode(self.packing, self.parts)
        for view in self.views:
            x = view(x)
        return x

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        layout = f"size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"LazyWeight({self.packing.format!r}, {layout})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decoded()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RULES and (found := _RULES[func](*args, **kwargs)) is not None:
            return found
        if any(type(x) is cls for x in _torch.written_by(func, args, kwargs)):
            raise RuntimeError(READ_ONLY)
        # Inference mode hands over composite operators, such as `to`, whole.
        if (found := func.decompose(*args, **kwargs)) is not NotImplemented:
            return found
        if func.is_view:
            return _viewed(func, *args, **kwargs)
        return func(*map(_dense, args), **{name: _dense(x) for name, x in kwargs.items()})


def _dense(x: Any) -> Any:
    return list(map(_dense, x)) if type(x) is list else x.decoded() if type(x) is LazyWeight else x


def _viewed(func: Any, x: LazyWeight, *args: Any, **kwargs: Any) -> Any:
    def view(y: Tensor) -> Any:
        return func(y, *args, **kwargs)

    def lazy(like: Tensor, *more: Any) -> LazyWeight:
        return _view_of(x, x.parts, like, (*x.views, view, *more))

    found = view(x.like)
    if isinstance(found, Tensor):
        return lazy(found)
    return [lazy(like, lambda ys, at=at: ys[at]) for at, like in enumerate(found)]


def _view_of(x: LazyWeight, parts: Parts, like: Any, views: Any) -> LazyWeight:
    if x.is_inference() == torch.is_inference_mode_enabled():
        return LazyWeight.of(x.packing, parts, like, views)
    with torch.inference_mode(x.is_inference()):  # torch gives a view its base's version counter.
        return LazyWeight.of(x.packing, parts, like, views)


def _same(x: LazyWeight) -> LazyWeight:
    return _view_of(x, x.parts, x.like, x.views)


def _converted(x: LazyWeight, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if x.views or (dtype := dtype or x.dtype) not in FLOATS:
        return None
    return LazyWeight.of(x.packing._replace(dtype=dtype), x.parts.map(lambda y: y.to(device)))


def _is_stack(x: Any) -> bool:
    return type(x) is LazyWeight and not x.views and x.dim() == 3


def _selected(x: LazyWeight, dim: int, index: int) -> Any:
    """Takes one expert, so that a loop over the experts decodes each only once."""
    if not (_is_stack(x) and dim == 0):
        return None
    return _view_of(x, x.parts.map(lambda y: y[index]), None, ())


def _gathered(x: Any, indices: Sequence[Any]) -> Any:
    if not (_is_stack(x) and len(indices) == 1 and indices[0].dim() < 2):
        return None
    return LazyWeight.of(x.packing, x.parts.map(lambda y: y[indices[0]]))


def _joined(xs: Sequence[Any], dim: int, rank: int, is_split: bool) -> Any:
    """Stacks like weights, as transformers does when it loads experts that are stored apart."""
    if not all(type(x) is LazyWeight and not x.views and x.parts.data.dim() == rank for x in xs):
        return None
    kinds = {(x.packing, *x.parts.map(lambda y: (y.shape, y.dtype))) for x in xs}  # type: ignore[arg-type, return-value]
    if len(kinds) > 1 or (packing := xs[0].packing).is_split or packing.is_transposed:
        return None
    each = zip(*(x.parts for x in xs), strict=True)
    parts = Parts._make(None if ys[0] is None else torch.stack(ys, dim) for ys in each)
    return LazyWeight.of(packing._replace(is_split=is_split), parts)


# A rule returns None for a call whose result cannot stay quantised.
_RULES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.detach.default: _same,
    _torch.TO_COPY: _converted,
    # A parametrization sets its original to itself.
    aten.set_.source_Tensor: lambda x, source: x if x is source else None,
    aten.select.int: _selected,
    aten.index.Tensor: _gathered,
    aten.stack.default: lambda xs, dim=0: _joined(xs, 0, 2, False) if dim == 0 else None,
    aten.cat.default: lambda xs, dim=0: _joined(xs, 1, 3, True) if dim == 1 else None,
}
