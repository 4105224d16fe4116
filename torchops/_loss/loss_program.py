"""A traced loss function, bound to its arguments, that runs on a chunk of the logits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._extension import native
from torchops._program import derivative, kernel_names
from torchops._program.graph import with_seed_offset
from torchops._program.parser import parse

# The role of a program's input: the same for all tokens, a row for each token, or the logits.
SHARED, PER_TOKEN, LOGITS = range(3)

Tokens = slice | Tensor | None  # a range of the tokens, their indices, or all of them


class LossProgram(NamedTuple):
    """A loss's program text and operands, in a form that an operator's schema can carry.

    Attributes:
        operands: the program's inputs other than the logits.
        roles: SHARED, PER_TOKEN or LOGITS, for each of the program's inputs.
        width: the length of the rows that the program reads. It may include padding.
    """

    program: str
    operands: Sequence[Tensor]
    roles: Sequence[int]
    width: int

    @property
    def logits_dtype(self) -> torch.dtype:
        return parse(self.program).inputs[self.roles.index(LOGITS)]

    @property
    def loss_dtype(self) -> torch.dtype:
        program = parse(self.program)
        return program.nodes[program.outputs[0].node].dtype

    @property
    def rank(self) -> int:
        """The dimensions of the program's result: 1, or 2 if it is a column."""
        ranks = [x.dim() for x in self.operands]
        ranks.insert(self.roles.index(LOGITS), 2)
        return _rank(self.program, tuple(ranks))

    def inputs(self, logits: Tensor, tokens: Tokens) -> list[Tensor]:
        operands = iter(self.operands)
        logits = logits if logits.shape[1] == self.width else logits[:, : self.width]
        return [
            logits
            if role == LOGITS
            else select(next(operands), tokens if role == PER_TOKEN else None)
            for role in self.roles
        ]

    def losses(self, logits: Tensor, tokens: Tokens, chunk: int) -> Tensor:
        """Returns the chunk's losses. Autograd can differentiate this call."""
        program, inputs = self._for_chunk(logits, tokens, chunk)
        results = native.transform(inputs, program)
        if results is NotImplemented:
            results = torch.ops.torchops.transform.default(inputs, program)
        return results[0]  # type: ignore[no-any-return]

    def differentiate(self, logits: Tensor, tokens: Tokens, chunk: int, grad: Tensor) -> Tensor:
        """Overwrites the logits with their gradient, and returns the losses from the same pass."""
        program, inputs = self._for_chunk(logits, tokens, chunk)
        index = self.roles.index(LOGITS)
        both = _with_gradient(program, index, tuple(native.size_classes(inputs, program)))
        losses = logits.new_empty((logits.shape[0], 1)[: self.rank], dtype=self.loss_dtype)
        grad = grad.view_as(losses) if grad.dim() else grad
        inputs, outs = [*inputs, grad], [inputs[index], losses]
        if native.transform_out(inputs, both, outs) is NotImplemented:
            torch.ops.torchops.transform.out(inputs, both, out=outs)
        return losses

    def _for_chunk(self, logits: Tensor, tokens: Tokens, chunk: int) -> tuple[str, list[Tensor]]:
        inputs = self.inputs(logits, tokens)
        if not parse(self.program).random_layouts:
            return self.program, inputs
        # Elements are numbered within their chunk, so each chunk needs a seed of its own.
        return with_seed_offset(self.program), [*inputs, torch.tensor(chunk, device="cpu")]


def select(x: Tensor, tokens: Tokens) -> Tensor:
    if tokens is None:
        return x
    return x[tokens] if isinstance(tokens, slice) else x.index_select(0, tokens)


@functools.lru_cache(maxsize=64)
def _rank(text: str, of_inputs: tuple[int, ...]) -> int:
    program = parse(text)
    return program.ranks(of_inputs)[program.outputs[0].layout]


@functools.lru_cache(maxsize=64)
def _with_gradient(program: str, logits: int, size_classes: tuple[int, ...]) -> str:
    """Returns the text of a program that computes both the logits' gradient and the loss."""
    both = derivative.gradient_and_value(parse(program), logits, size_classes)
    return kernel_names.register_derived(both.text(), program, "and backward")
