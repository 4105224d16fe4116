"""Chooses the nodes that get a buffer so that no kernel grows too large, whatever the shapes.

One kernel holds no intermediate row, so each of its reductions computes its operand again from the
inputs, and a long chain of them costs the square of its length. And a node is computed once for
each chain of views through which it is read, which can double with every view.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from torchops._program.nodes import QUANT_VIEWS, VIEWS
from torchops._program.plan.lowering import MAX_LOADS
from torchops._program.program import Program

# A chain of up to _MAX_DEPTH reductions stays in one kernel; the backward of a LayerNorm has three.
# A deeper program is cut into kernels of _KERNEL_DEPTH.
_MAX_DEPTH, _KERNEL_DEPTH = 8, 4
_MAX_NESTING = 48  # The lowering recurses for each view.


def chosen(program: Program, reductions: set[int]) -> list[int]:
    """Returns the nodes to store, in order. `reductions` leaves out those that reduce nothing."""
    nodes, stored = program.nodes, set(program.kept)
    operands = {index: nodes[index].sources() for index in program.computed}
    uses = Counter(k for x in operands.values() for k in set(x))
    uses.update(y.node for y in program.outputs)
    depths: dict[int, int] = {}
    for index, args in operands.items():
        depths[index] = max((depths[arg] for arg in args), default=0) + (index in reductions)
    max_depth = _KERNEL_DEPTH if max(depths.values()) > _MAX_DEPTH else _MAX_DEPTH
    # Each node has a load for each leaf and chain of views. Scales must stay with their elements.
    paths: dict[int, frozenset[tuple[int, ...]]] = {}
    per_block, first_views = set[int](), dict[object, int]()

    def update(index: int) -> None:
        node, args = nodes[index], operands[index]
        inner = [paths[arg] if arg not in stored else frozenset([(arg,)]) for arg in args]
        is_leaf = node.op in ("input", "noise", "index")
        paths[index] = frozenset([(index,)] * is_leaf).union(*inner)
        if node.op in (*VIEWS, "pick", "take", "spread"):
            # These two move an index by their layouts alone, so equal ones share their loads.
            is_shared = node.op in ("spread", "reshape")
            view = first_views.setdefault((node.value, node.layouts), index) if is_shared else index
            paths[index] = frozenset((*path, view) for path in paths[index])
        deepest = max((depths[k] for k in args if k not in stored), default=0)
        depths[index] = deepest + (index in reductions)

    def store(index: int) -> None:
        if index not in per_block and nodes[index].op not in ("input", *QUANT_VIEWS):
            stored.add(index)

    def store_shared(index: int, weighs: Callable[[int], bool]) -> None:
        """Stores the nearest heavy values with several uses. One with a single use would leave the
        next node as heavy as this one."""
        between, pending = set[int](), list(operands[index])
        while pending:
            if (arg := pending.pop()) not in between | stored and weighs(arg):
                store(arg) if uses[arg] > 1 or arg in reductions else between.add(arg)
                pending += operands[arg] if arg in between else ()
        for arg in (*sorted(between), index):
            update(arg)

    for index, args in operands.items():
        op = nodes[index].op
        if op in ("blocks", "unswizzle") or (op != "spread" and not per_block.isdisjoint(args)):
            per_block.add(index)
        update(index)
        if depths[index] > max_depth:
            store_shared(index, lambda arg: depths[arg] >= max_depth)
        if len(paths[index]) > MAX_LOADS:
            store_shared(index, lambda arg: len(paths[arg]) > MAX_LOADS // 4)
        for arg in sorted(args, key=lambda x: -len(paths[x])):
            if len(paths[index]) > MAX_LOADS or max(map(len, paths[arg]), default=0) > _MAX_NESTING:
                store(arg)
                update(index)
    return sorted(stored)
