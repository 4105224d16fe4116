"""Builds one step of AdamW as a program."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from torchops._program import casts, kernel_names
from torchops._program.graph import Graph, Value
from torchops._program.nodes import Node

# One 32-bit random word serves an element's parameter and moments. The top bits decide a rounding,
# so each of them shifts the word left by its own amount. The maximum that amsgrad keeps shares the
# second moment's bits, and so is still at least that moment after rounding.
_SHIFTS = (0, 8, 16, 16)


class StepVariant(NamedTuple):
    """The dtypes and options that select a step's program.

    The program's inputs are, in this order:

    - the parameter, its gradient and its moments: three with `amsgrad`, or else two;
    - the parameter's steps so far, as float64, and an int64 seed;
    - the optimizer's steps so far, as float64, which select the random bits;
    - the `settings`: lr, the two betas, eps and weight_decay;
    - with `may_skip`, a float32 that is not 0 to skip the step;
    - with `is_scaled`, the float32 that the gradient has been multiplied by.

    It gives the parameter, the moments and, with `is_scaled`, the gradient without its scale.
    """

    parameter: torch.dtype
    gradient: torch.dtype
    moment: torch.dtype
    settings: tuple[torch.dtype, ...]
    amsgrad: bool
    maximize: bool
    is_stochastic: bool
    may_skip: bool
    is_scaled: bool


def is_narrow(dtype: torch.dtype, parameter: torch.dtype) -> bool:
    """Returns whether such a parameter's step computes in more precision than `dtype` holds."""
    return dtype.itemsize < _wide(parameter).itemsize


def _wide(parameter: torch.dtype) -> torch.dtype:
    return torch.float64 if parameter == torch.float64 else torch.float32


@functools.cache
def program(variant: StepVariant) -> str:
    graph = Graph()
    wide = _wide(variant.parameter)
    dtypes = [variant.parameter, variant.gradient, *[variant.moment] * (2 + variant.amsgrad)]
    tensors, layouts = zip(*map(graph.input, dtypes), strict=True)
    p, gradient, *moments = (x.to(wide) for x in tensors)
    step, seed = graph.input(torch.float64)[0] + 1, graph.input(torch.int64)[0]
    seed += graph.input(torch.float64)[0].to(torch.int64) + 1
    lr, beta1, beta2, eps, decay = (graph.input(x)[0].to(torch.float64) for x in variant.settings)
    skips = graph.input(torch.float32)[0].truth() if variant.may_skip else None
    unscaled = gradient
    if variant.is_scaled:
        unscaled = gradient * (1 / graph.input(torch.float32)[0].to(wide))
    g = -unscaled if variant.maximize else unscaled

    def correction(beta: Value) -> Value:
        """Returns 1 - beta^step. Computed directly, it would have only four digits in float32."""
        return -(step.to(wide) * (beta - 1).to(wide).log1p()).expm1()  # type: ignore[no-any-return]

    m = beta1.to(wide) * moments[0] + (1 - beta1).to(wide) * g
    v = beta2.to(wide) * moments[1] + (1 - beta2).to(wide) * g * g
    averages = [m, v, *(largest.maximum(v) for largest in moments[2:])]
    denominator = averages[-1].sqrt() * (1 / correction(beta2).sqrt()) + eps.to(wide)
    updated = p * (1 - lr * decay).to(wide) - lr.to(wide) / correction(beta1) * m / denominator

    results = [updated, *averages, *[unscaled] * variant.is_scaled]
    if skips:
        pairs = zip((p, *moments, gradient), results, strict=False)
        results = [skips.where(old, new) for old, new in pairs]

    # Elements are numbered in row-major order, so that strides do not change their random bits.
    numbered = graph.row_major(layouts[0])
    random_bits = graph.add(Node("noise", torch.uint32, (seed.index,), 0, (numbered,)))
    outputs = []
    for x, dtype, shift in zip(results, [variant.parameter, *dtypes[2:]], _SHIFTS, strict=False):
        is_stochastic = variant.is_stochastic and is_narrow(dtype, variant.parameter)
        bits = random_bits << shift if is_stochastic else None
        outputs.append(casts.converted(x, dtype, False, bits))
    outputs += [results[-1].to(variant.gradient)] * variant.is_scaled
    layout = graph.layout(layouts)
    return kernel_names.register(graph.finish([(y, layout) for y in outputs]).text(), "adamw")
