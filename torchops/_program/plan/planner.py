"""Makes the plan of a call: the stores of its outputs and buffers, gathered into kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchops._extension import native
from torchops._program import layouts
from torchops._program.nodes import Node
from torchops._program.plan import accesses, buffers, kernels, stores
from torchops._program.plan.extents import Call, Memory, Shape, non_unit, row_major
from torchops._program.plan.kernels import Kernel, Scatter
from torchops._program.plan.lowering import SHORT_ROW, Lowering, NeedsBuffer
from torchops._program.plan.stores import Store, Target
from torchops._program.program import Program

# Cross-row reductions that keep different loops share a kernel only up to this many row sets,
# because the one that keeps fewer would need partial sums for every set.
_MAX_SHARED_ROW_SETS = 1024


class Plan(NamedTuple):
    """Mirrors Plan in csrc/ops/program.h. A buffer is (slot of its bytes, first kernel, last)."""

    steps: list[tuple[int, int, int]]
    kernels: list[Kernel]
    buffers: list[tuple[int, int, int]]


def plan(program: Program, facts: Sequence[int]) -> Plan:
    call = Call(program, facts)
    planner = _Planner(program, call, copied=set())
    # An output that would overwrite what is still to be read goes through a buffer.
    if not kernels.is_safe_in_place(planner.lowering, planner.groups):
        planner = _Planner(program, call, copied=set(call.overwritten.values()))
    made, pending = list[Kernel](), dict(planner.scatters)
    for group in planner.groups:
        # A scatter-add runs just before the first kernel that reads its sums.
        read = (x.memory.number for store in group for x in store.loads)
        scatters = [pending.pop(number) for number in read if number in pending]
        made.append(kernels.kernel(planner.lowering, group, scatters))
    spans = []
    for x in planner.buffers:
        users = [k for k, y in enumerate(made) if x.number in y.tensors]
        size = call.steps.slot(math.prod(x.shape) * x.dtype.itemsize)
        spans.append((size, min(users, default=-1), max(users, default=-1)))
    return Plan(list(call.steps.recorded), made, spans)


class _Planner:
    """Finds the `groups` of stores, one for each kernel, in the order in which they must run."""

    def __init__(self, program: Program, call: Call, copied: set[int]) -> None:
        self._program, self._call, self.lowering = program, call, Lowering(program, call)
        self.buffers: list[Memory] = []
        self.scatters: dict[int, Scatter] = {}  # The key is the buffer of the sums.
        # A store's level is the length of the chain of kernels that must run before it.
        self._stores: list[tuple[int, Store]] = []
        self._ready: dict[int, int] = {}  # A tensor can be loaded from this level on.
        self._started = set[int]()
        outputs = {x.number: (y[0], x) for y, x in zip(program.outputs, call.outputs, strict=True)}
        reductions = {k for k in program.computed if self._reduces(k)}
        for node in buffers.chosen(program, reductions):
            # A kept value that is an output too needs no buffer.
            is_free = node in program.kept and not call.overwritten
            own = [x for y, x in outputs.values() if is_free and y == node]
            own = [x for x in own if x.shape == self._shape_of(node)]
            self._store_node(node, outputs.pop(own[0].number)[1] if own else None)
        late = []
        for node, memory in outputs.values():
            if memory.number in copied:
                late.append((memory, self._buffer(memory.dtype, memory.shape)))
            self._write(late[-1][1] if memory.number in copied else memory, node)
        last = max(self._ready.values(), default=0)
        for number, (memory, buffer) in enumerate(late, len(program.nodes)):
            self._stores += [(last, x) for x in self._copy(memory, buffer, number)]
        self.groups = self._grouped()

    def _reduces(self, index: int) -> bool:
        node = self._program.nodes[index]
        is_plain = node.op == "reduce" and self._program.nodes[node.args[0]].op != "blocks"
        return is_plain and node.layouts[0] != node.layouts[1]

    def _shape_of(self, node: int) -> Shape:
        shapes = (self._call.shapes[layout] for layout in sorted(self._program.spans[node]))
        return layouts.broadcast(shapes, lambda _, a, b: b if a == 1 else a)

    def _buffer(self, dtype: torch.dtype, shape: Shape) -> Memory:
        number = len(self._call.inputs) + len(self._call.outputs) + len(self.buffers)
        self.buffers.append(Memory(number, dtype, shape, row_major(shape)))
        return self.buffers[-1]

    def _store_node(self, node: int, memory: Memory | None = None) -> None:
        if node in self._started or node in self.lowering.stored:
            raise ValueError(
                "torchops.transform: fn slices, concatenates or reshapes float4 data or swizzled "
                "scales at other than whole bytes and tiles; do that, or the quantising, outside"
            )
        self._started.add(node)
        memory = memory or self._buffer(self._program.nodes[node].dtype, self._shape_of(node))
        x = self._program.nodes[node]
        if x.op == "scatter" and 0 not in (*self._call.shapes[x.layouts[0]], *memory.shape):
            self._scatter(memory, x)
        else:
            self._write(memory, node)
        self.lowering.stored = self.lowering.stored | {node: memory}

    def _scatter(self, sums: Memory, node: Node) -> None:
        """Adds the stores of a scatter-add's terms and indices, each to a buffer."""
        source = self._call.shapes[node.layouts[0]]
        rank = max(len(source), len(sums.shape), -node.value)
        shape, result = ((1,) * (rank - len(x)) + x for x in (source, sums.shape))
        dim = rank + node.value
        before, after = shape[:dim], shape[dim + 1 :]
        if result != (*before, result[dim], *after):
            raise ValueError("torchops.transform: program is not valid: a scatter does not fit")
        terms = self._buffer(node.dtype, shape)
        indices = self._buffer(torch.int64, (*before, shape[dim], *[1] * len(after)))
        self._write(terms, node.args[0])
        self._write(indices, node.args[1])
        self._ready[sums.number] = max(self._ready[x.number] for x in (terms, indices))
        sizes = (math.prod(before), shape[dim], result[dim], math.prod(after))
        slots = list(map(self._call.steps.slot, sizes))
        numbers = (terms.number, indices.number, sums.number)
        self.scatters[sums.number] = Scatter(node.dtype, *numbers, slots)

    def _write(self, memory: Memory, node: int) -> None:
        """Adds the stores of a node to `memory`, after those of any buffers that they need."""
        lowering, must_cross, nodes = self.lowering, False, self._program.nodes
        while True:
            target = stores.target_of(lowering, memory, node)
            across = stores.across_rows(lowering, target)
            crosses = across and (must_cross or self._is_gradient(across))
            try:
                found = stores.stores_of(lowering, across if across and crosses else target)
                break
            except NeedsBuffer as need:
                if across and not crosses and nodes[need.node].args == (across.node,):
                    must_cross = True
                else:
                    self._store_node(need.node)
        if node in self._program.kept:
            found = list(map(self._joining_kept, found))
        levels = [max([0, *(self._ready.get(x.memory.number, 0) for x in y.loads)]) for y in found]
        self._stores += zip(levels, found, strict=True)
        self._ready[memory.number] = max(levels, default=0) + 1

    def _joining_kept(self, x: Store) -> Store:
        """Recomputes the kept values of the same short rows, so as to join their kernel."""
        lead, stored = accesses.lead_of(x.loads), self.lowering.stored
        if x.reduction or not lead or lead.stride != 1 or (lead.length or 0) > SHORT_ROW:
            return x
        same = {y.number for _, y in self._stores if y.outer == x.outer and not y.reduction}
        inlined = [k for k in self._program.kept if k in stored and stored[k].number in same]
        return stores.relowered(self.lowering, x, x.region, inlined) or x

    def _is_gradient(self, across: Target) -> bool:
        """Whether this is a weight's gradient, which should run across another output's rows."""
        assert across.finish
        result = self._call.shapes[across.finish.layouts[1]]
        is_last_axis = len(result) == len(across.space) and result[:-1] == across.space[:-1]
        is_input = across.finish.layouts[1] < len(self._program.inputs)
        has_others = any(non_unit(x.shape) == non_unit(across.space) for x in self._call.outputs)
        return is_input and has_others and not is_last_axis

    def _copy(self, memory: Memory, buffer: Memory, key: int) -> list[Store]:
        self.lowering.stored = self.lowering.stored | {key: buffer}
        return stores.stores_of(self.lowering, Target(memory, memory.shape, key))

    def _grouped(self) -> list[list[Store]]:
        groups: list[tuple[int, list[Store]]] = []
        # The stores that may choose their row come last, so that they can take another's.
        for level, x in sorted(self._stores, key=lambda x: (not x[1].is_bound, not x[1].reduction)):
            hosts = [group for other, group in groups if other == level]
            for group in hosts:
                if _can_join(group, joining := self._with_rows_of(group[0], x)):
                    group.append(joining)
                    break
            else:
                x = stores.along_memory(self.lowering, x) if x.reduction and not x.is_bound else x
                groups.append((level, [x]))
        overwritten = set(self._call.overwritten.values())
        for _, group in groups:
            group.sort(key=lambda x: x.number)
        groups.sort(key=lambda x: (x[0], any(y.number in overwritten for y in x[1])))
        return [stores.two_rows_each(self.lowering, group) for _, group in groups]

    def _with_rows_of(self, host: Store, x: Store) -> Store:
        if x.is_bound:
            return x
        row = [at for at, dim in enumerate(host.region.dims) if dim.is_row]
        for positions in [row] * (len(host.region.dims) == len(x.region.dims)) + [[]]:
            if x.region.with_row(positions).sizes(False) == host.outer:
                return stores.with_row(self.lowering, x, positions)
        return x


def _can_join(group: list[Store], x: Store) -> bool:
    if group[0].outer != x.outer:
        return False
    every = [z for y in (*group, x) for z in (y.access, *y.loads)]
    is_full = len(set(map(id, every))) > native.MAX_OPERANDS
    if is_full or kernels.quant_group_size([*group, x]) is None:
        return False
    return all(_are_nested(x, y) for y in group if x.reduction and y.reduction)


def _are_nested(a: Store, b: Store) -> bool:
    """Whether the loops that one cross-row reduction keeps include the other's."""
    first, second = ({k for k, n in enumerate(x.access.outer) if n != 0} for x in (a, b))
    row_sets = math.prod(a.outer[at] for at in first | second)
    is_nested = first < second or second < first
    return first == second or (is_nested and row_sets <= _MAX_SHARED_ROW_SETS)
