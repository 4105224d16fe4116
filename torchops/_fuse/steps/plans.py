"""Turns a recorded call into a plan: a generated function of kernels, stages and torch calls."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Parameter

from torchops._extension import native
from torchops._fuse import snapshots
from torchops._fuse.steps import float8_plans, graph, grouping, kernels, layouts, operations, sizes
from torchops._fuse.steps.graph import Kind, Node
from torchops._fuse.steps.grouping import Group, Grouper
from torchops._fuse.steps.kernels import Kernel
from torchops._fuse.steps.recording import Recorder
from torchops._fuse.steps.rewrites import Rewriter
from torchops._fuse.steps.stage import Stage
from torchops._fuse.steps.writing import Writer
from torchops._ops.transform import transform
from torchops._trace import proxy_number

_MAX_SHAPES = 256


class Plan:
    """Serves the calls that pass its guard and its checks of sizes.

    Attributes:
        run: takes the operands, and the symbolic numbers that `numbers` gives for them.
        fusions: counts what the plan fuses, as text for `explain`.
    """

    def __init__(self, run: Callable[..., Any], tape: Any, fusions: Counter[str]) -> None:
        self.run, self.fusions = run, fusions
        self._tape = tape
        self._numbers: dict[bytes, Sequence[Any] | None] = {}

    def numbers(self, shapes: bytes, operands: tuple[Any, ...]) -> Sequence[Any] | None:
        """Returns the symbolic numbers for a call with these shapes, or None if a check fails."""
        if shapes not in self._numbers:
            if len(self._numbers) >= _MAX_SHAPES:
                self._numbers = {}
            # The tape calls torch on meta tensors, which a selective checkpoint would replay.
            with native.ThreadState.pristine():
                found = self._numbers[shapes] = self._tape([operands])
            return found  # type: ignore[no-any-return]
        return self._numbers.get(shapes)


class _Unfusable(Exception):
    """transform refuses the group's function."""


def make(recorder: Recorder, result: Any, name: str, with_stages: bool) -> Plan:
    """`with_stages` allows products that accumulate in place, inside an autograd.Function."""
    outputs, shapes = graph.nodes_in(result), recorder.shapes
    for node in outputs:
        node.is_observed = node.requires_grad
    rewriter = Rewriter(outputs, shapes)
    rewriter.leave_angles()
    layouts.suit_attention(outputs)
    rewriter.find_products()
    if with_stages:
        rewriter.merge_adapters()
        rewriter.move_biases()
    layouts.suit_norms(outputs, shapes)
    while True:
        try:
            return _Planner(recorder, outputs, with_stages).plan(result, name)
        except _Unfusable:
            continue


class _Planner:
    def __init__(self, recorder: Recorder, outputs: list[Node], with_stages: bool) -> None:
        self._recorder, self._shapes, self._with_stages = recorder, recorder.shapes, with_stages
        self._users = graph.users_of(outputs)
        self._returned = {node.root for node in outputs}
        self._writer = Writer(lambda x, _: self._from_tape(proxy_number.tape_index_of(x)))
        self._tape_indices = [self._shapes.tape.constant(None)]
        self._fusions = Counter[str]()
        self._pending: set[Node] = set()  # The nodes of the kernels that are yet to be written.
        self._aliases: dict[Node, Node] = {}  # What later kernels read in place of a node.

    def plan(self, result: Any, name: str) -> Plan:
        writer = self._writer
        groups = Grouper(list(self._users), self._shapes).groups(self._with_stages)
        self._pending = {node for group in groups for node in group.cheap}
        for group in groups:
            self._pending.difference_update(group)
            if not group.other:
                self._add_group(group)
            elif (node := group.other[0]).kind is Kind.OPERAND:
                writer.assign([writer.name(node)], f"operands[{node.args[0]}]")
            else:
                writer.add(node)
        run = writer.function(name, ["operands", "numbers"], result)
        return Plan(run, self._shapes.tape.inputs(self._tape_indices), self._fusions)

    def _from_tape(self, index: int) -> str:
        self._tape_indices.append(index)
        return f"numbers[{len(self._tape_indices) - 1}]"

    def _add_group(self, group: Group) -> None:
        has_adapters = any(len(x.args) > 3 for x in group.products)
        is_tracked = self._with_stages and any(x.requires_grad for x in group)
        if any(map(operations.is_float8, group.products)):
            is_stage = self._with_stages
        elif group.products:
            is_stage = is_tracked and (has_adapters or len([*group]) > 1)
        else:
            is_stage = is_tracked and all(x.name != "group_norm" for x in group)
            is_stage = is_stage and sizes.is_large(self._shapes, group)
        kernel = self._kernel(group.cheap, is_stage) if group.cheap else None
        self._describe(group)
        if is_stage:
            return self._add_stage(group, kernel)
        if kernel:
            self._add_kernel(kernel)
        if has_adapters:
            xs, parameters, _, products = _products(group.products, [])
            operands = f"({self._writer.listed(xs)}), ({self._writer.listed(parameters)})"
            forward = self._writer.constant(products.forward)
            return self._assign(group.products, f"{forward}({operands})[0]")
        for node in group.products:
            self._add_linear(node)
        return None

    def _add_kernel(self, kernel: Kernel) -> None:
        kernel.compile_ahead(None)
        is_tracked = any(x.requires_grad for x in kernel.results)
        arguments = self._arguments(
            kernel, kernel.read_by_backward((), ()) if is_tracked else set()
        )
        call = (
            f"{self._writer.constant(transform)}({self._writer.constant(kernel.fn)}, {arguments})"
        )
        self._assign(kernel.results, call)

    def _add_linear(self, node: Node) -> None:
        writer, (x, *parameters) = self._writer, node.args
        input = self._protected([x], set(_saved_by(node) if node.requires_grad else ()))
        call = f"{writer.constant(node.func)}({input}{writer.listed(parameters)})"
        writer.assign([writer.name(node)], call)

    def _add_stage(self, group: Group, kernel: Kernel | None) -> None:
        writer, results = self._writer, kernel.results if kernel else []
        xs, parameters, biases, products = _products(group.products, results)
        needed = {x for node in group.products for x in _saved_by(node)}
        in_float8 = any(map(operations.is_float8, group.products))
        kept = tuple(at for at, x in enumerate(results) if kernel and x in kernel.kept)
        recomputed = self._to_recompute(kernel, kept, needed - {results[at] for at in kept})
        saves = tuple(
            at in kept or (x in needed and at not in recomputed) for at, x in enumerate(xs)
        )
        outputs, passed = [*results, *group.products], self._passed(kernel) if kernel else []
        stage = Stage(
            kernel.fn if kernel else None,
            products,
            biases,
            len(results),
            saves,
            kept,
            recomputed,
            tuple(map(kernel.tensors.index, passed)) if kernel else (),
            tuple(at for at, x in enumerate(outputs) if not x.requires_grad),
        )
        runner: Any = stage
        if in_float8:
            again = self._to_recompute(kernel, kept, float8_plans.saved_by(group), itemsize=1)
            runner = float8_plans.make(stage, group, kernel, xs, self._users, again)
            recomputed = runner.stage.recomputed
        args = self._arguments(kernel, kernel.read_by_backward(kept, recomputed)) if kernel else ""
        direct = self._protected(xs[len(results) :], needed)
        call = f"({args}), ({direct}), ({writer.listed(parameters)})"
        if in_float8:
            layers = filter(operations.is_float8, group.products)
            call += f", ({writer.listed(x for layer in layers for x in layer.args[1:3])})"
        self._aliases |= {x: replace(x) for x in passed}
        outputs += map(self._aliases.__getitem__, passed)
        self._assign(outputs, f"{writer.constant(runner)}({call})")
        if in_float8:
            self._fusions.update(float8_plans.described(runner))
            float8_plans.compile_ahead(runner, group, kernel, xs)
        elif kernel:
            kernel.compile_ahead(stage)
        for node in group.products:
            kernels.compile_bias_gradient(node)
        for x, is_saved in zip(results, saves, strict=False):
            if is_saved and x in self._returned:
                copy = f"{writer.constant(snapshots.snapshot)}({writer.expression(x)})"
                writer.assign([writer.name(x)], copy)
        if recomputed:
            self._fusions["result that is computed again, and not saved"] += len(recomputed)

    def _to_recompute(
        self, kernel: Kernel | None, kept: tuple[int, ...], needed: set[Node], itemsize: int = 0
    ) -> tuple[int, ...]:
        """Returns the places of the needed results, unless saving them takes less memory.

        `itemsize` is that of the saved elements, if they do not have the results' own dtypes.
        """
        places = tuple(at for at, x in enumerate(kernel.results if kernel else ()) if x in needed)
        if not (kernel and places):
            return ()
        further = kernel.read_by_backward(kept, places) - kernel.read_by_backward(kept, ())
        cost = _bytes(x for x in further if not self._is_parameter(x))
        return places if cost <= _bytes(needed.intersection(kernel.results), itemsize) else ()

    def _passed(self, kernel: Kernel) -> list[Node]:
        """Returns the large arguments that a later kernel reads too, as a residual sum does."""
        size = max(x.example.numel() for x in kernel.results)
        return [
            x
            for x in kernel.tensors
            if x.example.numel() == size
            and kernel.gives_gradient(x)
            and any(y in self._pending for y in self._users[x])
        ]

    def _kernel(self, nodes: list[Node], is_stage: bool) -> Kernel:
        kept = kernels.sum_to_keep(nodes) if is_stage else None
        results = [
            x
            for x in nodes
            if x is kept or not set(kernels.consumers(x, self._users)) <= set(nodes)
        ]
        try:
            return Kernel(nodes, results, [kept] if kept else [], self._users)
        except (TypeError, ValueError):
            for node in [x for x in nodes if not self._is_taken(x)] or nodes:
                node.kind = Kind.OTHER
            raise _Unfusable from None

    def _is_taken(self, node: Node) -> bool:
        try:
            Kernel([node], [node], [], self._users)
        except (TypeError, ValueError):
            return False
        return True

    def _arguments(self, kernel: Kernel, saved: set[Node]) -> str:
        text = self._protected(kernel.tensors, saved, self._aliases) + self._writer.listed(
            kernel.numbers
        )
        if not kernel.sizes:
            return text
        make = functools.partial(kernels.size_lender, kernel.results[0].device)
        indices = list(map(proxy_number.tape_index_of, kernel.sizes))
        return f"{text}{self._from_tape(self._shapes.tape.record(make, indices))}, "

    def _protected(self, nodes: Sequence[Node], saved: set[Node], aliases: Any = None) -> str:
        """Lists the nodes, with a snapshot of each saved one that the model may yet overwrite."""
        listed = []
        for node in nodes:
            root, text = node.root, self._writer.expression((aliases or {}).get(node, node))
            if root.kind is Kind.OPERAND:
                is_at_risk = not self._recorder.is_saved_by_stock(root)
            else:
                is_at_risk = root in self._returned
            if node in saved and is_at_risk:
                text = f"{self._writer.constant(snapshots.snapshot)}({text})"
            listed.append(f"{text}, ")
        return "".join(listed)

    def _is_parameter(self, node: Node) -> bool:
        root = node.root
        return root.kind is Kind.OPERAND and type(self._recorder.value_of(root)) is Parameter

    def _assign(self, nodes: list[Node], call: str) -> None:
        self._writer.assign([self._writer.name(node) for node in nodes], call, unpacks=True)

    def _describe(self, group: Group) -> None:
        if steps := kernels.steps_of(group.cheap):
            is_norm = operations.NORMS.union(["rsqrt", "sqrt"]).intersection(steps)
            kind = "norm" if is_norm and operations.REDUCTIONS.intersection(steps) else "steps"
            self._fusions[f"{kind} ({', '.join(steps)})"] += 1
        self._fusions.update("low-rank adapter" for x in group.products for _ in x.args[3:])
        if len(group.products) > 1:
            self._fusions[f"input that {len(group.products)} products share"] += 1


def _products(
    nodes: list[Node], results: list[Node]
) -> tuple[list[Node], list[Node], dict[int, int], Any]:
    """Returns the inputs, the parameters, the biases and the Products that a Stage describes."""
    xs = list(dict.fromkeys([*results, *(x for y in nodes for x in grouping.activations(y))]))
    parameters: list[Node] = []

    def place(x: Node | None) -> int:
        parameters.extend([x] if x else [])
        return len(parameters) - 1 if x else -1

    linears, adapters = [], defaultdict[tuple[int, float], list[tuple[int, int, int]]](list)
    for at, node in enumerate(nodes):
        x, weight, bias = node.args[:3]
        if operations.is_float8(node):
            weight = bias = None
        linears.append((xs.index(x), place(weight), place(bias)))
        for x, down, up, scale in node.args[3:]:
            adapters[xs.index(x), scale].append((at, place(down), place(up)))
    groups = [(*key, members) for key, members in adapters.items()]
    dtype = nodes[0].dtype if nodes else torch.float32
    products = native.Products(dtype, linears, groups, [x.requires_grad for x in xs])
    return xs, parameters, {x[2]: at for at, x in enumerate(linears) if x[2] >= 0}, products


def _saved_by(product: Node) -> list[Node]:
    """Returns the inputs that the gradients of a product's matrices need, but not in float8."""
    terms = [product.args[:2]] * (not operations.is_float8(product))
    terms += [adapter[:3] for adapter in product.args[3:]]
    return [x for x, *matrices in terms if any(y.requires_grad for y in matrices)]


def _bytes(nodes: Any, itemsize: int = 0) -> int:
    return sum(x.example.numel() * (itemsize or x.dtype.itemsize) for x in nodes)
