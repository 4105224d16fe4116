"""Lets files that earlier releases stored still load. test_released.py tests this module.

Pickle finds a class or a function by its module and name. So these names cannot move either, as
stored files hold them:

    torchops._fuse.classes   blank, and the keys of KINDS
    torchops._shufflenet     FusedBlock, FusedStage
    torchops._ops.explain    explain
    torchops._ort            session.Session, and the public functions of dtypes and values
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

# Early pickles name the public functions by these modules.
_OLD_MODULES = ("_casts", "_shuffles", "_transform")


def register_old_modules(package: ModuleType) -> None:
    """Makes pickle look for the old modules' functions in the package itself."""
    for name in _OLD_MODULES:
        sys.modules[f"{package.__name__}.{name}"] = package


def upgrade_fusion(kind: str, *details: Any) -> tuple[Any, ...]:
    """Returns today's kind and details for a fused layer in a pickle."""
    is_traced_now = kind in ("RMS norm", "rotary embedding", "gated activation")
    return ("steps",) if is_traced_now else (kind, *details)


def upgrade_optimizer_group(group: dict[str, Any]) -> None:
    """Changes a loaded parameter group of AdamW, in place, to one that the optimizer accepts."""
    # float32 holds float16 moments exactly, and later ones do not underflow it.
    if group["state_dtype"] is torch.float16:
        group["state_dtype"] = torch.float32
    # A seed that was saved with its salts alone lacks the optimizer's count of steps.
    if isinstance(group["seed"], tuple | list) and len(group["seed"]) == 2:
        group["seed"] = (*group["seed"], None)


def upgrade_program(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON of a program in the current version, for the parser to check."""
    try:
        return _ProgramOfVersion1(fields).upgraded if fields["version"] == 1 else fields
    except (TypeError, LookupError) as error:
        raise ValueError(f"it is no program of version 1 ({error!r})") from None


class _NewNumbers(dict[int, int]):
    """Maps old numbers to new ones. A list would accept -1 and True as numbers too."""

    def __getitem__(self, old: int) -> int:
        if type(old) is not int:
            raise TypeError(f"{old!r} is not an integer")
        return super().__getitem__(old)


class _ProgramOfVersion1:
    """Version 1 knew only the last axis, and had a node's layouts at the end of its value."""

    _REDUCTIONS = {"row_sum": "sum", "row_max": "max", "row_min": "min"}
    _ONLY_LAYOUTS = ("length", "expand", "pairs", "unpairs", "swizzle", "unswizzle")

    def __init__(self, old: dict[str, Any]) -> None:
        self._count = count = len(old["inputs"])
        self._new_nodes, self._new_layouts = list[Any](), list[Any]()
        self._nodes, self._layouts = (_NewNumbers({k: k for k in range(count)}) for _ in "nl")
        # Each new node broadcasts these layouts.
        self._spans = [{k} for k in range(count)]
        self._is_backward = any(entry[0] == "fold" for entry in old["nodes"])
        for entry in old["layouts"]:
            self._layouts[len(self._layouts)] = self._upgraded_layout(entry)
        for op, dtype, args, *value in old["nodes"]:
            args = [self._nodes[arg] for arg in args]
            self._nodes[len(self._nodes)] = self._upgraded_node(op, dtype, args, *value)
        outputs = [[self._nodes[node], self._layouts[layout]] for node, layout in old["outputs"]]
        new = {"nodes": self._new_nodes, "layouts": self._new_layouts, "outputs": outputs}
        self.upgraded = old | new

    def _layout(self, op: str, *args: int, numbers: tuple[int, ...] = ()) -> int:
        self._new_layouts.append([op, list(args), list(numbers)])
        return self._count + len(self._new_layouts) - 1

    def _resized(self, layout: int, length: int) -> int:
        return self._layout(
            "resize", layout, self._layout("size", numbers=(length,)), numbers=(-1,)
        )

    def _node(self, op: str, dtype: str, args: list[int], value: Any, *layouts: int) -> int:
        self._new_nodes.append([op, dtype, args, value, list(layouts)])
        own = set(layouts[-1:] if op != "length" else ())
        self._spans.append(own or own.union(*(self._spans[arg] for arg in args)))
        return len(self._spans) - 1

    def _upgraded_layout(self, entry: list[Any]) -> int:
        op, args = (
            (entry[0], entry[1:]) if entry and type(entry[0]) is str else ("broadcast", entry)
        )
        if op == "size":
            return self._layout(op, numbers=tuple(args))
        axis = (-1,) if op in ("resize", "join", "same", "filled") else ()
        layout = self._layout(op, *(self._layouts[arg] for arg in args), numbers=axis)
        # A cat was always row-major.
        return (
            self._layout("broadcast", self._layout("broadcast"), layout) if op == "join" else layout
        )

    def _upgraded_node(self, op: str, dtype: str, args: list[int], value: Any = None) -> int:
        if op in ("noise", "custom", "spread", "block_max"):
            number, (*source, result) = value[0], (self._layouts[x] for x in value[1:])
            if op != "block_max":
                return self._node(
                    op, dtype, args, None if op == "custom" else number, *source, result
                )
            column = self._layout(
                "reshape", result, result, self._layout("size", numbers=(1,)), numbers=(1,)
            )
            blocks = self._resized(column, number)
            view = self._node("blocks", dtype, args, number, *source, blocks)
            largest = self._node("reduce", dtype, [view], "max", blocks, column)
            return self._node("reshape", dtype, [largest], None, column, result)
        if not isinstance(value, list):
            return self._node(op, dtype, args, value)
        layouts = [self._layouts[x] for x in value]
        if op in (*self._ONLY_LAYOUTS, "column"):
            return self._node(
                *(("index", dtype, args, -1) if op == "column" else (op, dtype, args, None)),
                *layouts,
            )
        if op == "fold":
            return self._node("reduce", dtype, args, "sum", *layouts)
        if self._is_backward:  # A gradient could have more rows than its layouts.
            spans = {layouts[-1]}.union(*(self._spans[arg] for arg in args))
            rows = self._layout("broadcast", *(self._resized(x, 1) for x in sorted(spans)))
            is_start = (op == "slice" and at == 1 for at in range(len(layouts)))
            layouts = [x if next(is_start) else self._layout("broadcast", rows, x) for x in layouts]
        if op in ("slice", "cat"):
            return self._node(op, dtype, args, [-1, 1] if op == "slice" else -1, *layouts)
        op, kind = ("pick", None) if op == "pick" else ("reduce", self._REDUCTIONS[op])
        return self._node(op, dtype, args, kind, *layouts, self._resized(layouts[0], 1))
