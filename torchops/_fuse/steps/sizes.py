"""The sizes from which a fusion pays for the host time that it costs."""

from __future__ import annotations

from collections.abc import Iterable

from torchops._fuse.steps.graph import Node, Shapes

# A tensor with this many elements is large. A pass over it then takes about as long as the Python
# of an autograd.Function, or as the launches by which our norms exceed torch's.
LARGE = {"cuda": 2**22, "cpu": 2**16}
# On smaller tensors, a transform takes as much host time as this many of torch's calls.
FEWEST_SMALL_STEPS = {"cuda": 2, "cpu": 4}
# On shorter rows, torch's layer_norm and softmax are faster than ours by more than a fusion saves.
SHORTEST_ROW = {"cuda": 1, "cpu": 384}
# Whether an activation is bound by memory, so that it may take a bias or be computed again for
# free. On the CPU, our gelu and its backward take twice as long as torch's.
HAS_FREE_ARITHMETIC = {"cuda": True, "cpu": False}


def is_large(shapes: Shapes, nodes: Iterable[Node]) -> bool:
    """Whether the largest of the nodes is large. The plan then holds only while the answer does."""
    largest = max(nodes, key=lambda node: node.example.numel())
    return bool(shapes.elements(largest) >= LARGE[largest.device.type])
