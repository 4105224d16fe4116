"""Runs the matmuls of a linear layer and its backward around a loss, one chunk at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._dtypes import compute_type
from torchops._loss.loss_program import LossProgram, Tokens, select

# A chunk holds this many bytes of logits, or this many tokens if that is more. Each chunk reads the
# weight and updates its gradient, and with fewer tokens that traffic no longer hides behind the
# matmuls. On the H100, at 2048 x 128256, chunks of twice the size are no faster.
CHUNK_BYTES, MIN_CHUNK_TOKENS = 576 << 20, 2048
# Up to this many tokens, the host takes about as long as the GPU does. So such a call neither
# synchronises to find its ignored tokens, nor has a backward in Python.
FEW_TOKENS = 512
# Each chunk rounds the weight's gradient again, by 0.17% in bfloat16. Past this many chunks, the
# sum is float32.
_MAX_NARROW_SUMS = 4
_TILE = 128  # cuBLAS computes whole tiles of this many tokens.


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def padded_width(weight: Tensor) -> int:
    """Returns the length to which the rows of logits are padded.

    cuBLAS is about four times slower on rows that are not a multiple of 16 bytes.
    """
    classes = weight.shape[0]
    return (classes + 63) // 64 * 64 if weight.is_cuda and classes % 8 else classes


class ChunkedLinear:
    """A linear layer and its loss, on a matrix of tokens.

    `kept` holds the indices of the tokens to compute, or is None for all of them.

    It holds the logits of the chunk that it computed last, and does not compute them again.
    """

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss_program: LossProgram,
        kept: Tensor | None = None,
    ) -> None:
        self._loss_program, self._kept, self._dtype = loss_program, kept, loss_program.logits_dtype
        self._input, self._classes = input, len(weight)
        width = padded_width(weight)
        self._weight = self._padded(weight, width)
        self._bias = None if bias is None else self._padded(bias, width)

        count = len(input if kept is None else kept)
        max_tokens = max(CHUNK_BYTES // (max(width, 1) * self._dtype.itemsize), MIN_CHUNK_TOKENS)
        max_tokens -= max_tokens % _TILE if max_tokens > _TILE else 0
        chunks = max(-(-count // max_tokens), 1)
        self._size = min(-(-count // (chunks * _TILE)) * _TILE, max_tokens, count)
        self._starts = range(0, count, max(self._size, 1))
        self._count = count
        is_long = len(self._starts) > _MAX_NARROW_SUMS
        self._sum_dtype = compute_type(weight.dtype) if is_long else weight.dtype
        self._sum_dtype = torch.promote_types(self._sum_dtype, self._dtype)
        self._buffer: Tensor | None = None
        # This is the index of the chunk whose logits are in the buffer.
        self._held: int | None = None

    @property
    def chunks(self) -> int:
        return len(self._starts)

    def losses(self) -> Tensor:
        parts = []
        for chunk in range(self.chunks):
            tokens = self._tokens(chunk)
            logits = self._logits(chunk, self._hidden(tokens))
            parts.append(self._loss_program.losses(logits, tokens, chunk))
        return self.joined(parts)

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Concatenates the chunks' losses into one entry for each token. Ignored tokens get 0."""
        if len(parts) == 1:
            losses = parts[0]
        else:
            losses = torch.cat(
                parts or [self._input.new_empty(0, dtype=self._loss_program.loss_dtype)]
            )
        if self._kept is None:
            return losses.view(-1)
        return losses.new_zeros(self._input.shape[0]).index_copy_(0, self._kept, losses.view(-1))

    def gradients(self, grad: Tensor, needs: tuple[bool, ...]) -> tuple[list[Tensor], Gradients]:
        """Returns each chunk's losses, and the gradients that `needs` asks for.

        `grad` is 0-d, or has an entry for each token. A gradient may have a wider dtype than its
        tensor.
        """
        losses = list[Tensor]()
        grad_input = grad_weight = grad_bias = None
        if needs[0]:
            make = self._input.new_empty if self._kept is None else self._input.new_zeros
            grad_input = make(self._input.shape, dtype=self._dtype)
        if needs[2]:
            grad_bias = self._weight.new_zeros(len(self._weight), dtype=compute_type(self._dtype))
        # The last chunk comes first, as the forward may have left its logits in the buffer.
        for chunk in reversed(range(self.chunks)):
            tokens = self._tokens(chunk)
            hidden = self._hidden(tokens)
            logits = self._logits(chunk, hidden)
            chunk_grad = select(grad, tokens) if grad.dim() else grad
            losses.insert(0, self._loss_program.differentiate(logits, tokens, chunk, chunk_grad))
            self._held = None
            # From here on, `logits` holds their gradient.
            if grad_input is not None:
                if isinstance(tokens, Tensor):
                    grad_input.index_copy_(0, tokens, logits @ self._weight)
                else:
                    torch.mm(logits, self._weight, out=select(grad_input, tokens))
            if needs[1]:
                grad_weight = _add_product(grad_weight, logits.t(), hidden, self._sum_dtype)
            if grad_bias is not None:
                grad_bias += logits.sum(0, dtype=grad_bias.dtype)
        self._buffer = None
        if needs[1] and grad_weight is None:
            grad_weight = torch.zeros_like(self._weight)
        unpadded = (x if x is None else x[: self._classes] for x in (grad_weight, grad_bias))
        return losses, Gradients(grad_input, *unpadded)

    def _padded(self, x: Tensor, width: int) -> Tensor:
        if width == len(x):
            return x.to(self._dtype)
        padded = x.new_empty((width, *x.shape[1:]), dtype=self._dtype)
        padded[: len(x)], padded[len(x) :] = x, 0
        return padded

    def _tokens(self, chunk: int) -> Tokens:
        if self.chunks == 1:
            return self._kept
        span = slice(self._starts[chunk], min(self._starts[chunk] + self._size, self._count))
        return span if self._kept is None else self._kept[span]

    def _hidden(self, tokens: Tokens) -> Tensor:
        return select(self._input, tokens).to(self._dtype)

    def _logits(self, chunk: int, hidden: Tensor) -> Tensor:
        if self._buffer is None:
            self._buffer = hidden.new_empty(self._size, len(self._weight))
        logits = self._buffer[: len(hidden)]
        is_held, self._held = self._held == chunk, chunk
        if is_held:
            return logits
        if self._bias is None:
            return torch.mm(hidden, self._weight.t(), out=logits)
        return torch.addmm(self._bias, hidden, self._weight.t(), out=logits)

    def differentiable_losses(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the losses with ordinary operators, which save every chunk for the backward."""
        weight, bias = weight.to(self._dtype), None if bias is None else bias.to(self._dtype)
        parts = []
        for chunk in range(self.chunks):
            tokens = self._tokens(chunk)
            logits = F.linear(select(input, tokens).to(self._dtype), weight, bias)
            logits = F.pad(logits, (0, self._loss_program.width - len(weight)))
            parts.append(self._loss_program.losses(logits, tokens, chunk))
        return self.joined(parts)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `total + a @ b` in `dtype`, in place. Only CUDA has matmuls with a wider output."""
    if dtype == a.dtype:
        return a @ b if total is None else total.addmm_(a, b)
    if not a.is_cuda:
        return (a @ b).to(dtype) if total is None else total.add_(a @ b)
    if total is None:
        return torch.mm(a, b, out_dtype=dtype)
    return torch.addmm(total, a, b, out_dtype=dtype, out=total)
