"""Builds one step of AdamW or AdamW8bit as a program, and the sums for clipping it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchops._program import axes, casts, formats, kernel_names, moment_codes
from torchops._program.graph import Graph, Value
from torchops._program.quantisation import ValueWithLayout

# One 32-bit random word serves an element's parameter and moments. The top bits decide a rounding,
# so each moment shifts the word left by its own amount. The maximum that amsgrad keeps shares the
# second moment's bits, and so is still at least that moment after rounding.
_SHIFTS = (8, 16, 16)


class StepVariant(NamedTuple):
    """The dtypes and options that select a step's program.

    The program's inputs are, in this order:

    - the parameter, its gradient and its state: three moments with `amsgrad`, or else two; or if
      `moment` is None, their codes and scales (moment_codes.py);
    - the parameter's steps so far, as float64, and an int64 seed;
    - the optimizer's steps so far, as float64, which select the random bits;
    - the `settings`: lr, the two betas, eps and weight_decay;
    - with `may_skip`, a float32 that is not 0 to skip the step;
    - with `is_scaled`, the float32 that the gradient has been multiplied by;
    - with `clips`, the float64 by which to multiply the gradient after that is undone.

    It gives the parameter, the state and, with `is_scaled`, the gradient without its scale. A
    program for codes takes parameters of up to `rank` dimensions.
    """

    parameter: torch.dtype
    gradient: torch.dtype
    moment: torch.dtype | None
    rank: int
    settings: tuple[torch.dtype, ...]
    amsgrad: bool
    maximize: bool
    is_stochastic: bool
    may_skip: bool
    is_scaled: bool
    clips: bool


def is_narrow(dtype: torch.dtype, parameter: torch.dtype) -> bool:
    """Returns whether such a parameter's step computes in more precision than `dtype` holds."""
    return dtype.itemsize < _wide(parameter).itemsize


def _wide(parameter: torch.dtype) -> torch.dtype:
    return torch.float64 if parameter == torch.float64 else torch.float32


@functools.cache
def program(variant: StepVariant) -> str:
    graph, wide = Graph(), _wide(variant.parameter)
    tensors = (_WithMoments if variant.moment else _WithCodes)(graph, variant)
    p, gradient, *moments = (x.to(wide) for x in tensors.values)
    step, seed = graph.input(torch.float64)[0] + 1, graph.input(torch.int64)[0]
    seed += graph.input(torch.float64)[0].to(torch.int64) + 1
    lr, beta1, beta2, eps, decay = (graph.input(x)[0].to(torch.float64) for x in variant.settings)
    skips = graph.input(torch.float32)[0].truth() if variant.may_skip else None
    unscaled = _unscaled(gradient, variant.is_scaled)
    g = unscaled * graph.input(torch.float64)[0].to(wide) if variant.clips else unscaled
    g = -g if variant.maximize else g

    def correction(beta: Value) -> Value:
        """Returns 1 - beta^step. Computed directly, it would have only four digits in float32."""
        return -(step.to(wide) * (beta - 1).to(wide).log1p()).expm1()  # type: ignore[no-any-return]

    def unless_skipped(old: Value | float, new: Value) -> Value:
        return skips.where(old, new) if skips else new

    # A skipped step has betas of 1 and a gradient of -0, the only number whose addition changes no
    # bits. That saves a select for each moment. Rounding or encoding them again keeps their values.
    g = unless_skipped(-0.0, g)
    m = unless_skipped(1, beta1).to(wide) * moments[0] + (1 - beta1).to(wide) * g
    v = unless_skipped(1, beta2).to(wide) * moments[1] + (1 - beta2).to(wide) * g * g
    kept = [m, v, *(unless_skipped(largest, largest.maximum(v)) for largest in moments[2:])]
    numerator = lr.to(wide) / correction(beta1) * m
    root = (kept[-1], 1 / correction(beta2).sqrt(), eps.to(wide))
    updated = p * (1 - lr * decay).to(wide) - tensors.divide_by_root(numerator, *root)

    random_bits = axes.apply("noise", seed, 0, tensors.numbered, dtype=torch.uint32)
    updated = _rounded(variant, unless_skipped(p, updated), variant.parameter, random_bits)
    outputs = [tensors.output(updated), *tensors.state(kept, random_bits)]
    if variant.is_scaled:
        outputs.append(tensors.output(unless_skipped(gradient, unscaled).to(variant.gradient)))
    name = "adamw" if variant.moment else "adamw8bit"
    return kernel_names.register(graph.finish(outputs).text(), name)


@functools.cache
def sum_of_squares(gradient: torch.dtype, is_scaled: bool) -> str:
    """Returns the program from a gradient, and any scale of it, to its squared norm in float64."""
    graph = Graph()
    x, layout = graph.input(gradient)
    x, scalar = _unscaled(x.to(_wide(gradient)), is_scaled), graph.layout([])
    total = axes.total(x * x, layout, scalar).to(torch.float64)
    return kernel_names.register(graph.finish([(total, scalar)]).text(), "gradient norm")


def _unscaled(gradient: Value, is_scaled: bool) -> Value:
    """With `is_scaled`, adds the input for a GradScaler's scale, and divides by it."""
    if not is_scaled:
        return gradient
    return gradient * (1 / gradient.graph.input(torch.float32)[0].to(gradient.dtype))


def _rounded(variant: StepVariant, x: Value, dtype: torch.dtype, random_bits: Value) -> Value:
    is_stochastic = variant.is_stochastic and is_narrow(dtype, variant.parameter)
    return casts.converted(x, dtype, False, random_bits if is_stochastic else None)


class _WithMoments:
    """A step's tensors where the moments are floats, so that the program is elementwise.

    Attributes:
        values: the parameter, the gradient and the moments.
        numbered: the layout that numbers the elements for their random bits. It is row-major, so
            that strides do not change them.
    """

    def __init__(self, graph: Graph, variant: StepVariant) -> None:
        assert variant.moment
        self._variant = variant
        dtypes = [variant.parameter, variant.gradient, *[variant.moment] * (2 + variant.amsgrad)]
        self.values, layouts = zip(*map(graph.input, dtypes), strict=True)
        self.numbered, self._layout = graph.row_major(layouts[0]), graph.layout(layouts)

    @staticmethod
    def divide_by_root(x: Value, square: Value, factor: Value, eps: Value) -> Value:
        return x / (square.sqrt() * factor + eps)  # type: ignore[no-any-return]

    def output(self, x: Value) -> ValueWithLayout:
        return x, self._layout

    def state(self, moments: Sequence[Value], random_bits: Value) -> list[ValueWithLayout]:
        """Returns the outputs that hold the new moments."""
        return [
            self.output(_rounded(self._variant, new, old.dtype, random_bits << shift))
            for old, new, shift in zip(self.values[2:], moments, _SHIFTS, strict=False)
        ]


class _WithCodes:
    """The same where the moments are codes. The program works on flattened tensors, in float32.

    Codes always round stochastically: to nearest, a moment with a beta near 1 would never move.
    """

    def __init__(self, graph: Graph, variant: StepVariant) -> None:
        dtypes = [variant.parameter, variant.gradient, *moment_codes.dtypes_of(2 + variant.amsgrad)]
        inputs = list(map(graph.input, dtypes))
        self._blocks = blocks = moment_codes.Blocks(graph, inputs[0][1], variant.rank)
        self.numbered = graph.row_major(blocks.flat)
        moments = moment_codes.decoded(blocks, blocks.state(inputs[2:]))
        self.values = (*(blocks.flattened(*x) for x in inputs[:2]), *moments)

    @staticmethod
    def divide_by_root(*operands: Value) -> Value:
        return formats.codec("divide_by_root", torch.float32, *operands)

    def output(self, x: Value) -> ValueWithLayout:
        return self._blocks.shaped(x)

    def state(self, moments: Sequence[Value], random_bits: Value) -> list[ValueWithLayout]:
        return self._blocks.stored(moment_codes.encoded(self._blocks, moments, random_bits))
