"""Makes one kernel of a group of stores that have the same outer loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchops._extension import native
from torchops._program.graph import Graph, Value
from torchops._program.launch import GATHERED, PER_ROW, CrossRow, Domain, Launch, Operand, Role
from torchops._program.plan import interleaving
from torchops._program.plan.accesses import Access
from torchops._program.plan.extents import Size
from torchops._program.plan.lowering import Lowering
from torchops._program.plan.stores import Store
from torchops._program.program import Program

_GROUP_FOR_PAIRS = 32  # Float4 data without scales needs a group size; any even one would do.
_VECTOR_BYTES = 16


class Scatter(NamedTuple):
    """Mirrors Plan::Scatter in csrc/ops/program.h. It names three buffers, and four slots."""

    dtype: torch.dtype
    terms: int
    indices: int
    sums: int
    sizes: list[int]


class Kernel(NamedTuple):
    """Mirrors Plan::Kernel in csrc/ops/program.h. Each size or address is a slot of the steps."""

    launch: Launch
    sizes: list[int]
    loops: list[int]
    arguments: list[int]
    addresses: list[list[int]]
    padded: list[int]
    scatters: list[Scatter]

    @property
    def tensors(self) -> set[int]:
        """The numbers of the plan's tensors that it uses."""
        scattered = (k for x in self.scatters for k in (x.terms, x.indices))
        return {*(x.number for x in self.launch.operands), *scattered}


def quant_group_size(group: Sequence[Store]) -> int | None:
    """Returns the stores' size of quantisation groups, 0 for no groups, or None if they clash."""
    sizes, has_pairs = {n for x in group for n in x.group_sizes}, any(x.has_pairs for x in group)
    size = max(sizes, default=_GROUP_FOR_PAIRS * has_pairs)
    return None if len(sizes) > 1 or (has_pairs and size % 2) else size


def is_safe_in_place(lowering: Lowering, groups: Sequence[Sequence[Store]]) -> bool:
    """Whether no output overwrites an element of an input before its last read.

    A load is safe in the iteration that overwrites it, and in an earlier phase of that same row.
    """
    written = set[int]()
    for group in groups if lowering.call.overwritten else ():
        late = _read_while_writing(lowering, group)
        for x in (x for store in group for x in store.loads if x.role == Role.input):
            output = lowering.call.overwritten.get(x.memory.number)
            own = [y for y in group if y.number == output]
            plain = (y.access for y in own if not y.reduction)
            is_same = any((y.offset, y.pattern) == (x.offset, x.pattern) for y in plain)
            places = {(y.access.row_index, y.access.memory.shape, y.reduction) for y in own}
            is_early = x.row_index is not None and id(x) not in late
            is_safe = is_same or (is_early and places == {(x.row_index, x.memory.shape, None)})
            if output in written or (own and not is_safe):
                return False
        written.update(y.number for y in group)
    return True


def _read_while_writing(lowering: Lowering, group: Sequence[Store]) -> set[int]:
    """Returns the ids of the loads that the loops of the last phase make."""
    nodes, reached = lowering.graph.nodes, {x.value.index for x in group}
    for at in reversed(lowering.reached(*(x.value for x in group))):
        if at in reached and nodes[at].op != "reduce":
            reached.update(nodes[at].args)
    loads = (lowering.accesses[nodes[at].value] for at in reached if nodes[at].op == "load_segment")
    return {id(x) for x in loads if x.length is not None}


def kernel(lowering: Lowering, group: Sequence[Store], scatters: list[Scatter]) -> Kernel:
    builder, slot = _Builder(lowering, group), lowering.call.steps.slot
    swizzled = (x for x in group if x.access.is_swizzled and x.access.offset == 0)
    return Kernel(
        builder.launch(),
        list(map(slot, group[0].outer[::-1])),
        list(map(slot, builder.loops)),
        list(map(slot, builder.arguments)),
        [list(map(slot, (x.offset, x.stride, *x.outer[::-1]))) for x in builder.operands.values()],
        # The first region of swizzled scales has their padding zeroed.
        [x.number for x in swizzled if x.access.memory.shape[0] != math.prod(x.target.space)],
        scatters,
    )


class _Builder:
    """Copies a group's part of the lowered graph, and numbers its loops, operands and arguments."""

    def __init__(self, lowering: Lowering, group: Sequence[Store]) -> None:
        self._lowering, self._graph = lowering, Graph()
        self.loops, self.arguments = list[Size](), list[Size]()
        self._loads: dict[Operand, Access] = {}
        program = lowering.program
        self._needed = lowering.reached(*(x.value for x in group))
        loads = lowering.loads(*(x.value for x in group))
        if (size := quant_group_size(group)) is None:
            raise ValueError(
                "torchops.transform: fn has a result that needs blocks of two lengths, or of an "
                "odd length beside 4-bit data; do one quantisation outside"
            )
        self._group_size = size
        plain = [*(x.access for x in group if not x.reduction), *loads]
        self._words = {} if self._group_size else interleaving.words(plain)

        self._copies = {k: self._graph.input(dtype)[0] for k, dtype in enumerate(program.inputs)}
        for at in (*range(len(program.inputs) + len(program.constants)), *self._needed):
            if at not in self._copies:
                self._copies[at] = self._copy(at)
        self._results: dict[Operand, Value] = {}
        stored: dict[Operand, Access] = {}
        for x in group:
            value, access = self._copies[x.value.index], x.access
            if id(access) in self._words:
                access, lane = self._words[id(access)]
                value = interleaving.inserted(value, access.memory.dtype, lane)
            operand = self._operand(access, stored, x)
            other = self._results.get(operand)
            self._results[operand] = other | value if other else value
        self.operands = stored | self._loads

    def _loop(self, length: Size) -> int:
        if length not in self.loops:
            self.loops.append(length)
        return self.loops.index(length)

    def _operand(
        self, x: Access, known: dict[Operand, Access], store: Store | None = None
    ) -> Operand:
        length = store.length if store else x.length
        loop = self._loop(length) if length is not None else GATHERED if x.var else PER_ROW
        serial = next((y.serial for y, other in known.items() if other is x), len(known))
        number, dtype = x.memory.number, x.memory.dtype
        operand = Operand(x.role, number, dtype, loop, x.granularity, x.is_swizzled)
        if x.gather:
            alignment = _VECTOR_BYTES if x.gather[1] % _VECTOR_BYTES == 0 else dtype.itemsize
            operand = operand._replace(gather_alignment=alignment)
        if store and store.reduction:
            cross_row = CrossRow.per_column if x.var else CrossRow.scalar
            reduction = (store.reduction.value, store.reduction.dtype)
            operand = operand._replace(cross_row=cross_row, reduction=reduction)
        known[operand := operand._replace(serial=serial)] = x
        return operand

    def _copy(self, at: int) -> Value:
        lowering, node = self._lowering, self._lowering.graph.nodes[at]
        node = node._replace(args=tuple(self._copies[arg].index for arg in node.args))
        if node.is_identity:
            return Value(self._graph, node.args[0])
        if node.op == "extent":
            self.arguments.append(lowering.extents[node.value])
            node = node._replace(value=len(self.arguments) - 1)
        elif node.op == "reduce":
            length = lowering.graph.nodes[node.value[1]]
            size = length.value if length.op == "literal" else lowering.extents[length.value]
            node = node._replace(value=(node.value[0], self._loop(size)))
        elif node.op == "load_segment":
            x = lowering.accesses[node.value]
            if id(x) in self._words:
                word, lane = self._words[id(x)]
                operand = self._operand(word, self._loads)
                load = node._replace(dtype=operand.dtype, value=operand)
                return interleaving.extracted(self._graph.add(load), node.dtype, lane)
            node = node._replace(value=self._operand(x, self._loads))
        return self._graph.add(node)

    def launch(self) -> Launch:
        lowering, operands = self._lowering, tuple(self.operands)
        lowered = Program(lowering.program.inputs, tuple(self._graph.nodes), (), ())
        results = tuple(x.index for x in self._results.values())
        needed = lowered.needed(results)
        slots = len(lowered.inputs) + len(lowered.constants) + len(self.arguments)
        if slots > native.MAX_SLOTS or len(operands) > native.MAX_OPERANDS:
            raise ValueError("torchops.transform: fn is too large for a kernel; split it in two")
        written = {x.number for x in self._results}
        overwritten = [x for x in self._loads if lowering.call.overwritten.get(x.number) in written]
        reduces_across_rows = any(x.reduction for x in self._results)
        reduces_along_rows = any(lowered.nodes[at].op == "reduce" for at in needed)
        # Without any of these, each operand is a strided view of one shape. In place, as in
        # x - x[..., :1], an elementwise kernel could read an element that a thread has overwritten.
        needs_rows = (
            len(self.loops) > 1
            or bool(self._group_size)
            or reduces_along_rows
            or any(x.loop == GATHERED or x.gather_alignment or x.is_swizzled for x in operands)
            or bool(self.loops and any(x.loop == PER_ROW for x in (*self._results, *overwritten)))
        )
        uses_row_kernel = needs_rows or reduces_across_rows
        reductions = [lowering.reductions[at] for at in self._needed if at in lowering.reductions]
        return Launch(
            lowered,
            operands,
            results,
            _domains(lowered, needed, uses_row_kernel),
            uses_row_kernel,
            lowering.program.is_backward or reduces_across_rows,
            len(self.loops),
            len(self.arguments),
            self._group_size,
            in_place=bool(overwritten),
            # `is_safe_in_place` has left no other load that a different iteration overwrites.
            syncs_before_stores=any(reduces_along_rows or x.loop < 0 for x in overwritten),
            may_join_rows=len(self.loops) == 1 and not needs_rows,
            may_transpose=not all(is_last_axis for _, is_last_axis in reductions),
        )


def _domains(lowered: Program, needed: Sequence[int], uses_row_kernel: bool) -> dict[int, Domain]:
    """Finds what each node varies over, which decides how often the kernel computes it."""
    domains: dict[int, Domain] = {}
    for index in needed:
        node = lowered.nodes[index]
        if node.op == "load_segment":
            # An elementwise kernel has no rows, and loads a row's one value as a broadcast operand.
            if uses_row_kernel and node.value.loop < 0:
                domains[index] = Domain.ROW
            else:
                is_per_group = node.value.granularity == native.Granularity.quant_group
                domains[index] = Domain.QUANT_GROUP if is_per_group else Domain.ELEMENT
        elif node.op in ("reduce", "group_max"):
            domains[index] = Domain.ROW if node.op == "reduce" else Domain.QUANT_GROUP
        else:
            domains[index] = max((domains[arg] for arg in node.args), default=Domain.SCALAR)
    return domains
