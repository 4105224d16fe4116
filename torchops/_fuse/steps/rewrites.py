"""Rewrites a recorded graph, so that its matrix products have one form and leave nothing to do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._float8 import limits
from torchops._float8.linear import float8_linear
from torchops._fuse.steps import graph, operations, sizes
from torchops._fuse.steps.graph import Kind, Node, Shapes
from torchops._fuse.steps.operations import derived, is_cast
from torchops._trace import names, proxy_number
from torchops._weights.lazy import quantized_linear

_PRODUCT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PERIODIC = ("sin", "cos", "tan")


class Rewriter:
    def __init__(self, outputs: list[Node], shapes: Shapes) -> None:
        self._outputs, self._shapes = outputs, shapes
        self._inputs: dict[tuple[Node, torch.dtype], Node] = {}

    def leave_angles(self) -> None:
        """Leaves to torch periodic functions with their arguments, and other tables of positions.

        An angle of 1e5 radians that is one ulp off changes its sine in the third digit.
        """
        nodes = graph.ordered(self._outputs)
        from_floats, angles = set[Node](), set[Node]()
        for node in nodes:
            is_float = node.kind is Kind.OPERAND and node.example is not None
            if node.name in _PERIODIC:
                continue
            if (is_float and node.dtype.is_floating_point) or not from_floats.isdisjoint(
                node.inputs
            ):
                from_floats.add(node)
        for node in reversed(nodes):
            is_passed_on = node in angles and node.kind in (Kind.CHEAP, Kind.VIEW)
            if is_passed_on or node.name in _PERIODIC:
                angles.update(node.inputs)
            is_table = node not in from_floats and node.kind is Kind.CHEAP and node.example.dim()
            if is_table or (node in angles and node.kind is Kind.CHEAP):
                node.kind = Kind.OTHER

    def find_products(self) -> None:
        """Turns each product with a matrix into F.linear of an input in the product's dtype."""
        for node in graph.ordered(self._outputs):
            if node.name in operations.PRODUCTS and (operands := _linear_operands(node)):
                is_own = node.func is quantized_linear or self._runs_in_float8(node)
                func = node.func if is_own else F.linear
                node.become(self._product(func, *operands, node.dtype))
        for node, users in graph.users_of(self._outputs).items():
            if node.kind is Kind.PRODUCT and len(users) == 1:
                self._unflatten(node, users[0])

    def merge_adapters(self) -> None:
        """Makes each `product + scale * B(A(x))` a part of that product."""
        users = graph.users_of(self._outputs)
        for node in users:
            if _is_plain(node, "add") and all(type(x) is Node for x in node.args):
                for base, update in (node.args, node.args[::-1]):
                    if merged := self._with_adapter(node, base, update, users):
                        node.become(merged)
                        break
            elif is_cast(node) and len(users.get(widened := node.args[0], ())) == 1:
                source = _before_widening(widened)
                if source is not widened and source.kind is Kind.PRODUCT and source not in users:
                    node.become(source if source.dtype == node.dtype else node)

    def move_biases(self) -> None:
        """Adds a bias in the kernel that follows, whose backward then sums the bias's gradient.

        cuDNN adds a convolution's bias in a pass of its own, so there the forward gains too.
        """
        for node, users in graph.users_of(self._outputs).items():
            is_convolution = node.name in operations.CONVOLUTIONS and node.device.type == "cuda"
            if not (node.kind is Kind.PRODUCT or is_convolution) or len(node.args) < 3:
                continue
            bias = node.args[2]
            if bias is None or not (is_convolution or (bias.requires_grad and node.requires_grad)):
                continue
            is_fused = all(x is not None and x.kind is Kind.CHEAP for x in users)
            is_fused = is_fused and sizes.HAS_FREE_ARITHMETIC[node.device.type]
            if is_fused and sizes.is_large(self._shapes, [node]):
                self._move_bias(node, bias, node.example.dim() - 2 if is_convolution else 0)

    def _move_bias(self, node: Node, bias: Node, trailing: int) -> None:
        product = replace(node, args=(*node.args[:2], None, *node.args[3:]))
        product.requires_grad = node.requires_grad and any(x.requires_grad for x in product.inputs)
        if trailing:
            shape = (-1, *[1] * trailing)
            bias = derived(Kind.VIEW, Tensor.view, (bias, shape), bias.example.view(shape))
        bias = bias if bias.dtype == node.dtype else operations.cast(bias, node.dtype)
        node.become(
            derived(Kind.CHEAP, Tensor.add, (product, bias), node.example, graph.first_rule)
        )

    def _runs_in_float8(self, node: Node) -> bool:
        if node.func is not float8_linear:
            return False
        if any(x.dtype not in limits.DTYPES for x in (node, *node.inputs)):
            return False
        x, weight = node.args[:2]
        tokens = self._shapes.elements(x) // self._shapes.of(x)[-1]
        shape = list(map(proxy_number.specialize, self._shapes.of(weight)))
        return limits.pays(node.device, tokens, shape, not weight.requires_grad)

    def _product(
        self, func: Any, x: Node, weight: Node, bias: Node | None, dtype: torch.dtype, *rest: Any
    ) -> Node:
        shape = graph.product_rule(x.example, weight.example)
        example = torch.empty(shape, dtype=dtype, device="meta")
        # A stage would decode a weight in order to cast it, and then keep the result.
        if weight.name == operations.QUANTIZED_WEIGHT and weight.dtype != dtype:
            cast = (Tensor.to, (weight, dtype), weight.example.to(dtype), graph.first_rule)
            weight = derived(Kind.OTHER, *cast)
        args = (self._input(x, dtype), weight, bias, *rest)
        return derived(Kind.PRODUCT, func, args, example, graph.product_rule)

    def _input(self, x: Node, dtype: torch.dtype) -> Node:
        """Returns `x` in a product's dtype. Products that share an input share its cast."""
        x = _before_widening(x)
        if x.dtype != dtype and (x, dtype) not in self._inputs:
            self._inputs[x, dtype] = operations.cast(x, dtype)
        return self._inputs.get((x, dtype), x)

    def _unflatten(self, product: Node, user: Node | None) -> None:
        """Drops the views in `addmm(bias, x.view(-1, k), weight).view(..., n)`."""
        flat = product.args[0]
        flat = flat.args[0] if flat in self._inputs.values() else flat
        if user is None or flat.is_observed or not (_is_reshape(flat) and _is_reshape(user)):
            return
        x = flat.args[0]
        if x.example.dim() > 1 and self._shapes.of(x)[-1] == self._shapes.of(flat)[-1]:
            whole = self._product(product.func, x, *product.args[1:3], product.dtype)
            if self._shapes.are_equal(whole, user):
                user.become(whole)

    def _with_adapter(self, total: Node, base: Node, up: Node, users: Any) -> Node | None:
        """Returns `base + up` as one product, if `up` is an adapter's result."""
        inner, scale = [base, up], 1.0
        if _is_plain(up, "mul") and len(up.inputs) == 1:
            factor = next(x for x in up.args if type(x) is not Node)
            if type(factor) not in (int, float):
                return None
            inner.append(up := up.inputs[0])
            scale = float(factor)
        inner.append(base := _before_widening(base))
        if base.kind is not Kind.PRODUCT or not (_is_bare(up) and _is_bare(down := up.args[0])):
            return None
        # float32 adapters can hold values that underflow float16.
        is_narrowed = (base.dtype, up.dtype) == (torch.bfloat16, torch.float32)
        if not (base.dtype == up.dtype or is_narrowed) or total.dtype != up.dtype:
            return None
        is_private = all(len(users.get(x, [None])) == 1 for x in (*inner, down))
        if not is_private or not self._shapes.are_equal(base, up):
            return None
        adapter = (self._input(down.args[0], base.dtype), down.args[1], up.args[1], scale)
        merged = self._product(base.func, *base.args[:3], base.dtype, *base.args[3:], adapter)
        return operations.cast(merged, total.dtype) if is_narrowed else merged


def _linear_operands(node: Node) -> tuple[Node, Node, Node | None] | None:
    """Returns the input, weight and bias with which F.linear gives the same as a call."""
    args: Any = (*node.args, *node.kwargs.values())
    if set(node.kwargs) - {"bias"} or node.dtype not in _PRODUCT_DTYPES:
        return None
    x, weight, bias, *_ = (*args[1:], args[0]) if node.name == "addmm" else args + (None,)
    operands = graph.nodes_in(args)
    if not all(y.example.numel() and y.device == node.device for y in operands):
        return None
    if node.device.type not in ("cpu", "cuda") or not node.example.is_contiguous():
        return None
    if x.example.dim() < 2 or weight.example.dim() != 2:
        return None
    if bias is not None and bias.example.shape != node.example.shape[-1:]:
        return None
    if node.name != "linear":
        weight = derived(Kind.VIEW, Tensor.t, (weight,), weight.example.t())
    return x, weight, bias


def _before_widening(x: Node) -> Node:
    """Looks through a cast that loses nothing."""
    if not is_cast(x) or x.is_observed or not (source := x.args[0]).dtype.is_floating_point:
        return x
    is_wider = (
        x.dtype in (torch.float32, torch.float64) and source.dtype.itemsize < x.dtype.itemsize
    )
    return _before_widening(source) if is_wider else x


def _is_plain(node: Node, entry: str) -> bool:
    """Whether the node is this binary operation, without options such as `alpha`."""
    call = names.resolve(node.name) if node.kind is Kind.CHEAP else None
    return call is not None and call.entry == entry and len(node.args) == 2 and not node.kwargs


def _is_bare(node: Node) -> bool:
    is_plain = node.kind is Kind.PRODUCT and not operations.is_float8(node)
    return is_plain and len(node.args) == 3 and node.args[2] is None


def _is_reshape(node: Node) -> bool:
    return node.kind is Kind.VIEW and node.name in ("view", "reshape", "flatten")
