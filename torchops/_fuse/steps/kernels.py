"""Makes the function for transform that computes a group's cheap nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._codegen import background, service
from torchops._extension import native
from torchops._fuse import program_backward
from torchops._fuse.steps import operations
from torchops._fuse.steps.graph import Kind, Node, Users
from torchops._fuse.steps.stage import Stage
from torchops._fuse.steps.writing import Writer
from torchops._ops.linear import bias_gradient
from torchops._program.parser import parse
from torchops._trace import names, proxy_number, tracing
from torchops._trace.proxy_number import ProxyNumber


class Kernel:
    """Raises TypeError or ValueError if transform refuses the function.

    Attributes:
        tensors, numbers: the function's arguments, in this order.
        sizes: the symbolic sizes of its views. They are the shape of one more argument, an empty
            tensor, since an int that shapes a view would need a trace for each value.
        kept: the results that the function's own steps read as they are stored.
    """

    def __init__(
        self, nodes: list[Node], results: list[Node], kept: Collection[Node], users: Users
    ) -> None:
        self.results, self.kept = results, kept
        self._nodes, self._users = nodes, users
        self._orders: dict[Node, list[int]] = {}
        self._trace()
        found = program_backward.run(self._program, self._examples)
        for node, y in zip(results, found, strict=True):
            if (y.dtype, y.shape) != (node.dtype, node.example.shape):
                raise ValueError(f"torchops.transform: {node.name} gives another dtype or shape")
            # Later code may rely on stock torch's layout, as a view does.
            if _order(y) != _order(node.example):
                order = sorted(range(y.dim()), key=node.example.stride, reverse=True)
                self._orders[node] = order
        if self._orders:
            self._trace()

    def read_by_backward(self, kept: tuple[int, ...], recomputed: tuple[int, ...]) -> set[Node]:
        """Returns the tensor arguments that autograd would save."""
        if parse(self._program).kept:
            return set(self.tensors)
        read = program_backward.inputs_read(self._program, self._wanted, kept, recomputed)
        return {x for at, x in self._inputs.items() if at in read}

    def bound(self) -> tuple[str, list[Tensor], Sequence[int], tuple[int, ...]]:
        """Returns the program, example inputs, each one's argument, and those with a gradient."""
        device = self.results[0].device
        inputs = [on_device(arguments.as_tensor(x), device) for x in self._examples]
        return self._program, inputs, self._origins, self._wanted

    def compile_ahead(self, stage: Stage | None) -> None:
        """Starts to compile the forward and the backward, so that a layer's kernels overlap."""
        program, inputs = self._program, list(map(arguments.as_tensor, self._examples))
        tracked = [x.example if x.requires_grad else None for x in self.results]
        if any(x is not None for x in tracked) and not stage:
            program = service.signature(program).with_kept_values or program
        results = program_backward.run(program, inputs)
        calls = [(program, inputs)]
        if stage:
            saved = {at: results[at] for at in stage.kept}
            added = {k: inputs[k] for k in map(self._origins.index, stage.passed)}
            request = (saved, tracked, self._wanted, stage.recomputed, added)
            calls.append(program_backward.bound(program, inputs, *request)[:2])
        elif given := tuple(at for at, x in enumerate(tracked) if x is not None):
            size_classes = native.size_classes(inputs, self._program)
            text = service.backward(self._program, given, self._wanted, size_classes)
            calls.append(
                (text, [*inputs, *results[len(tracked) :], *(results[at] for at in given)])
            )
        for text, examples in calls:
            if text:
                background.start(text, [on_device(x, self.results[0].device) for x in examples])

    @property
    def _inputs(self) -> dict[int, Node]:
        """The tensor arguments, by their places among the program's inputs."""
        return {at: self.tensors[k] for at, k in enumerate(self._origins) if k < len(self.tensors)}

    @property
    def _wanted(self) -> tuple[int, ...]:
        reached = parse(self._program).needed(
            [y.node for y in parse(self._program).outputs], "gradient"
        )
        return tuple(at for at, x in self._inputs.items() if x.requires_grad and at in reached)

    def gives_gradient(self, x: Node) -> bool:
        return x in map(self._inputs.get, self._wanted)

    def _trace(self) -> None:
        self.tensors: list[Node] = []
        self.numbers: list[ProxyNumber] = []
        self.sizes: list[ProxyNumber] = []
        writer = self._writer = Writer(self._number)
        parameters: list[str] = []
        for node in self._nodes:
            for x in node.inputs:
                self._provide(x, parameters)
            self._add(node)
        for node, order in self._orders.items():
            back = [order.index(axis) for axis in range(len(order))]
            laid_out = f"{writer.expression(node)}.permute({order}).contiguous().permute({back})"
            writer.assign([writer.name(node)], laid_out)
        parameters += [f"n{k}" for k in range(len(self.numbers))] + ["sizes"] * bool(self.sizes)
        self.fn = writer.function(
            "_".join(steps_of(self._nodes)[:6]), parameters, tuple(self.results)
        )

        args = [x.example for x in self.tensors] + list(map(proxy_number.current, self.numbers))
        if self.sizes:
            args.append(size_lender(torch.device("meta"), *map(proxy_number.current, self.sizes)))
        trace, self._examples = tracing.find(self.fn, tuple(args), {})
        self._program, self._origins = trace.program, trace.origins

    def _provide(self, x: Node, parameters: list[str]) -> None:
        """Makes a node's value available: as a view that the kernel repeats, or as an argument."""
        if x in self._writer.names:
            return
        is_repeated = x.kind is Kind.VIEW and not x.is_observed
        if is_repeated and (x.root in self._nodes or not self._is_shared_split(x)):
            for each in x.inputs:
                self._provide(each, parameters)
            self._writer.add(x)
        else:
            self.tensors.append(x)
            parameters.append(self._writer.name(x))

    def _is_shared_split(self, x: Node) -> bool:
        """Whether others use parts of the same split. Its backward then joins all the gradients."""
        is_part = x.name == operations.ITEM
        return is_part and any(y not in self._nodes for y in consumers(x.args[0], self._users))

    def _add(self, node: Node) -> None:
        writer, plain = self._writer, dict(self._writer.names)
        # Autocast does not apply inside a transform, so its casts to float32 are written out.
        if node.dtype == torch.float32 and torch.is_autocast_enabled(node.device.type):
            for x in dict.fromkeys(node.inputs if not operations.is_cast(node) else ()):
                if x.dtype in (torch.float16, torch.bfloat16):
                    widened = f"{writer.expression(x)}.float()"
                    writer.assign([writer.name(x)], widened)
        on_any_device = {name: x for name, x in node.kwargs.items() if name != "device"}
        call = writer.call(replace(node, kwargs=on_any_device))
        writer.names = plain
        rounding = f".to({writer.constant(node.dtype)})" * (node in self.kept)
        writer.assign([writer.name(node)], call + rounding)

    def _number(self, x: Any, user: Node | None) -> str:
        is_size = user is not None and names.resolve(user.name) is None
        if is_size and not (type(proxy_number.current(x)) is int and x >= 0):
            return repr(proxy_number.specialize(x))
        known = self.sizes if is_size else self.numbers
        at = next((at for at, y in enumerate(known) if y is x), len(known))
        known[at:] = known[at:] or [x]
        return f"sizes.shape[{at + 1}]" if is_size else f"n{at}"


def compile_bias_gradient(product: Node) -> None:
    """Starts to compile the kernel with which a stage sums the gradient of a product's bias."""
    if (bias := product.args[2]) is not None and bias.requires_grad and product.requires_grad:
        dy = on_device(product.example.flatten(0, -2), product.device)
        trace, inputs = tracing.find(bias_gradient, (dy, bias.dtype), {})
        background.start(trace.program, inputs)


def on_device(x: Tensor, device: torch.device) -> Tensor:
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if x.is_meta else x
    )


def size_lender(device: torch.device, *sizes: int) -> Tensor:
    return torch.empty_strided((0, *sizes), (0,) * (1 + len(sizes)), device=device)


def consumers(node: Node, users: Users) -> list[Any]:
    """Returns the users of a node and of its views, other than those views."""
    found = (consumers(x, users) if x and x.kind is Kind.VIEW else [x] for x in users[node])
    return [x for each in found for x in each]


def steps_of(nodes: list[Node]) -> list[str]:
    """Returns the names of the nodes' operations, without repeats."""
    calls = ((names.resolve(node.name) or [node.name])[0] for node in nodes)
    return list(dict.fromkeys("cast" if name == "to" else name for name in calls))


def sum_to_keep(nodes: list[Node]) -> Node | None:
    """Returns the last sum of two large tensors that a norm then reads.

    The backward reads that one tensor, as stock torch's does, and not both of its terms.
    """
    upstream: dict[Node, set[Node]] = {}
    for node in nodes:
        upstream[node] = {node}.union(*(upstream.get(x.root, {x.root}) for x in node.inputs))
    normed = set[Node]().union(*(upstream[x] for x in nodes if x.name in operations.REDUCTIONS))
    for node in reversed(nodes):
        if node in normed and steps_of([node]) == ["add"] and len(node.inputs) == 2:
            a, b = (
                {
                    y
                    for y in upstream.get(x.root, {x.root})
                    if y.example.numel() >= node.example.numel()
                }
                for x in node.inputs
            )
            if a and b and a.isdisjoint(b):
                return node
    return None


def _order(x: Tensor) -> list[int]:
    return sorted((axis for axis in range(x.dim()) if x.shape[axis] > 1), key=x.stride)
