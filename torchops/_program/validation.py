"""The rules that a parsed program must obey: the types of its operations, and its limits."""

from __future__ import annotations

import torch

from torchops._dtypes import DTYPES, FLOAT4
from torchops._extension import native
from torchops._program.nodes import REDUCTIONS
from torchops._program.program import Program

COMPUTE_FLOATS = (torch.float32, torch.float64)
_REDUCIBLE = (*COMPUTE_FLOATS, torch.int32, torch.int64, torch.uint64)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_program(program: Program) -> None:
    """Checks the rules that concern the program as a whole, and raises ValueError."""
    inputs, nodes, outputs = program.inputs, program.nodes, program.outputs
    computed = {nodes[index].op for index in program.needed([node for node, _ in outputs])}
    require(
        computed.isdisjoint(("unknown", "refusal", "pullback")),
        "a result is computed from what only a backward has",
    )
    before_reduction = [
        program.cross_row_reductions[number].args[0]
        if number in program.cross_row_reductions
        else output.node
        for number, output in enumerate(outputs)
    ]
    require(
        all(nodes[index].op != "fold" for index in program.needed(before_reduction))
        and all(
            node.layouts[1] == outputs[at].layout
            for at, node in program.cross_row_reductions.items()
        ),
        "a fold must be a result, with that result's layout",
    )
    operands = len(inputs) + len(outputs) + len(program.random_layouts)
    require(
        operands <= native.MAX_OPERANDS,
        f"it has more than {native.MAX_OPERANDS} inputs and outputs",
    )
    require(
        len(inputs) + len(program.constants) <= native.MAX_SLOTS,
        f"it has more than {native.MAX_SLOTS} inputs and constants",
    )


def is_valid_row_op(op: str, dtype: torch.dtype, types: list[torch.dtype], layouts: int) -> bool:
    """Checks a row operation's result dtype, its operands' `types` and its number of layouts."""
    if op in ("length", "column"):
        return (dtype, types, layouts) == (torch.int64, [], 1)
    if op == "pick":
        return dtype in COMPUTE_FLOATS and (types, layouts) == ([dtype, torch.int64], 1)
    if op == "cat":
        return set(types) == {dtype} and layouts == len(types) + 1
    takes = _REDUCIBLE if op in REDUCTIONS else COMPUTE_FLOATS if op == "fold" else DTYPES
    return dtype in takes and (types, layouts) == ([dtype], {"slice": 3, "fold": 2}.get(op, 1))


def is_valid_block_op(op: str, dtype: torch.dtype, types: list[torch.dtype], layouts: int) -> bool:
    """Checks a block operation's result dtype, its operand's type and its number of layouts."""
    codes = {"pairs": (torch.uint32, FLOAT4), "unpairs": (FLOAT4, torch.uint32)}
    kept = (dtype if op.endswith("swizzle") else torch.float32,) * 2
    count = 2 if op in ("block_max", "pairs", "swizzle") else 1
    return (*types, dtype) == codes.get(op, kept) and layouts == count
