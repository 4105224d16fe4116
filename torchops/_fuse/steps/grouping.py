"""Groups a graph's nodes into stages, each of which becomes one call, and orders those calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torchops._fuse.steps import graph, operations, sizes
from torchops._fuse.steps.graph import Kind, Node, Shapes


@dataclass(eq=False)
class Group:
    """Cheap nodes that become one transform, and products of their results or of one input.

    A group with neither holds one `other` node. Views belong to no group, since each user repeats
    them.
    """

    cheap: list[Node] = field(default_factory=list)
    products: list[Node] = field(default_factory=list)
    other: list[Node] = field(default_factory=list)

    def __iter__(self) -> Iterator[Node]:
        return iter((*self.cheap, *self.products, *self.other))


def activations(product: Node) -> list[Node]:
    """Returns the inputs that a product multiplies by its weight and by its adapters."""
    return [product.args[0], *(adapter[0] for adapter in product.args[3:])]


def weights(product: Node) -> list[Node]:
    return graph.nodes_in([product.args[1:3], [adapter[1:] for adapter in product.args[3:]]])


def sources(node: Node) -> list[Node]:
    """Returns the nodes other than views that a node reads, also those that shape a view."""
    return [y for x in node.inputs for y in (sources(x) if x.kind is Kind.VIEW else [x])]


class Grouper:
    def __init__(self, nodes: list[Node], shapes: Shapes) -> None:
        self._shapes = shapes
        self._places = {x: at for at, x in enumerate(nodes) if x.kind is not Kind.VIEW}
        self._sources = {node: sources(node) for node in self._places}
        self._groups = {node: _alone(node) for node in self._places}

    def groups(self, with_stages: bool) -> list[Group]:
        """Returns the groups, each after those that it reads.

        Without `with_stages`, a product joins no group.
        """
        cheap = [node for node in self._places if node.kind is Kind.CHEAP]
        for node in cheap:
            for source in self._sources[node]:
                if source.kind is Kind.CHEAP and _may_share_a_kernel(source, node):
                    self._merge(source, node)
        if with_stages:
            self._attach_products()
        for node in cheap:
            if (group := self._groups[node]).cheap and not self._pays(group):
                self._groups |= {x: Group(other=[x]) for x in group.cheap}
                group.cheap = []
        done: dict[Group, None] = {}
        # torch's calls keep their order, and so draw the random numbers that they did.
        calls = [x for x in self._places if self._groups[x].other and x.kind is not Kind.OPERAND]
        for node in (*sorted(calls, key=lambda x: x.serial), *self._places):
            self._schedule(self._groups[node], done)
        return list(done)

    def _attach_products(self) -> None:
        first_users: dict[Node, Node] = {}
        for node in self._places:
            if node.kind is not Kind.PRODUCT or not self._needs_a_stage(node):
                continue
            for x in activations(node):
                # Products that share no gradient may be backpropagated one at a time.
                is_shared = x.requires_grad or not node.requires_grad
                is_fed = x.kind is Kind.CHEAP and self._is_large(node)
                partner = x if is_fed else first_users.setdefault(x, node)
                if is_shared and self._can_join(partner, node):
                    self._merge(partner, node)

    def _needs_a_stage(self, product: Node) -> bool:
        is_special = len(product.args) > 3 or operations.is_float8(product)
        return is_special or (product.requires_grad and self._is_large(product))

    def _is_large(self, product: Node) -> bool:
        is_float8 = operations.is_float8(product)
        return is_float8 or sizes.is_large(self._shapes, [product, product.args[0]])

    def _can_join(self, a: Node, b: Node) -> bool:
        """Whether the kernel could run first, and then all the products, in one dtype."""
        nodes = {*self._groups[a], *self._groups[b]}
        products = [x for x in nodes if x.kind is Kind.PRODUCT]
        if len({x.dtype for x in products}) > 1 or any(x.name == "group_norm" for x in nodes):
            return False
        if any(y.kind is Kind.PRODUCT and y in nodes for x in nodes for y in self._sources[x]):
            return False
        indirect = (y for x in products for y in x.inputs if y.kind is Kind.VIEW or y in weights(x))
        return not any(y.root in nodes for y in indirect)

    def _merge(self, a: Node, b: Node) -> None:
        first, second = self._groups[a], self._groups[b]
        if first is second or self._has_detour(first, second) or self._has_detour(second, first):
            return
        if _bypasses_an_observer({*first, *second}):
            return
        for node in second:
            self._groups[node] = first
        first.cheap = sorted(first.cheap + second.cheap, key=self._places.__getitem__)
        first.products = sorted(first.products + second.products, key=self._places.__getitem__)

    def _reads(self, group: Group) -> list[Group]:
        found = (self._groups[y] for x in group for y in self._sources[x])
        return [each for each in dict.fromkeys(found) if each is not group]

    def _has_detour(self, start: Group, end: Group) -> bool:
        """Whether `end` depends on `start` through a third group."""
        pending = [group for group in self._reads(end) if group is not start]
        seen = set(pending)
        while pending:
            for group in self._reads(pending.pop()):
                if group is start:
                    return True
                if group not in seen:
                    seen.add(group)
                    pending.append(group)
        return False

    def _pays(self, group: Group) -> bool:
        """Whether a transform of the cheap nodes saves a pass, or memory, or is the faster norm."""
        passes = [x for x in group.cheap if x.example.dim()]
        if any(x.name == "group_norm" for x in passes):
            return len(passes) > 1 and sizes.is_large(self._shapes, passes)
        if passes and any(map(operations.is_float8, group.products)):
            return True
        if not passes or len(passes) >= sizes.FEWEST_SMALL_STEPS[passes[0].device.type]:
            return bool(passes)
        most = max(x.example.numel() for x in passes)
        node, *others = (x for x in passes if x.example.numel() == most)
        is_recomputed = group.products and node.name in ("dropout", "gelu", "silu", "mul")
        is_recomputed = is_recomputed and sizes.HAS_FREE_ARITHMETIC[node.device.type]
        is_faster = others or is_recomputed or node.name in operations.NORMS
        return bool(is_faster) and sizes.is_large(self._shapes, passes)

    def _schedule(self, group: Group, done: dict[Group, None]) -> None:
        if group not in done:
            for each in self._reads(group):
                self._schedule(each, done)
            done[group] = None


def _alone(node: Node) -> Group:
    if node.kind in (Kind.CHEAP, Kind.COPY):
        return Group(cheap=[node])
    return Group(products=[node]) if node.kind is Kind.PRODUCT else Group(other=[node])


def _bypasses_an_observer(nodes: set[Node]) -> bool:
    """Whether one of the nodes reads another through a tensor that the caller observes."""

    def is_observed(x: Node) -> bool:
        return x.is_observed or (x.kind is Kind.VIEW and is_observed(x.inputs[0]))

    return any(x.root in nodes and is_observed(x) for node in nodes for x in node.inputs)


def _may_share_a_kernel(source: Node, user: Node) -> bool:
    return source.device == user.device or not source.example.dim()
