"""Runs the stages of a program that is too large or too deep for one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._program.stages import Concatenation, Plan, Stage


def run(plan: Plan, inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    """Runs the stages in order. It writes `outs` only at the end, as an output may be an input."""
    # The outputs take the keys -1, -2 and so on, which no node has.
    steps = plan.stored | {~number: stage for number, stage in enumerate(plan.outputs)}
    last_reader = {source: index for index, step in steps.items() for source in step.sources}
    values = dict(enumerate(inputs))
    for index, step in steps.items():
        sources = [values[source] for source in step.sources]
        if isinstance(step, Stage):
            (values[index],) = torch.ops.torchops.transform.default([*inputs, *sources], step.text)
        else:
            values[index] = _joined(step, sources, outs[0].device)
        for source in step.sources:
            if last_reader[source] == index and source >= len(inputs):
                values.pop(source, None)
    for number, out in enumerate(outs):
        out.copy_(values[~number].reshape(out.shape))


def _joined(join: Concatenation, sources: Sequence[Tensor], device: torch.device) -> Tensor:
    shape = (*torch.broadcast_shapes(*{x.shape[:-1] for x in sources}), join.length)
    result = (torch.zeros if join.adds else torch.empty)(shape, dtype=join.dtype, device=device)
    for x, span in zip(sources, join.spans, strict=True):
        (Tensor.add_ if join.adds else Tensor.copy_)(result.narrow(-1, *span), x)
    return result
