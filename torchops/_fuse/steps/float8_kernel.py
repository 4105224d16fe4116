"""Runs the kernel of a float8 stage, forward and backward, with its operands in float8.

A *gate* is such a kernel that is the only reader of some float8 products, as in an MLP. It saves
their results in float8, and its backward writes their gradients in float8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchops import _torch
from torchops._float8.encoding import PLAIN, Call, Encoded, Precisions
from torchops._fuse import program_backward
from torchops._ops.transform import transform


class Float8Kernel(NamedTuple):
    """An input or a result is named by its place in the program.

    Attributes:
        precisions: how the forward writes each result.
        recomputed: how the backward writes some results again.
        gate_inputs: the inputs of a gate that are results of float8 products, each with the
            precisions in which its product wants the gradient.
    """

    program: str
    precisions: tuple[Precisions, ...]
    recomputed: dict[int, Precisions]
    gate_inputs: dict[int, Precisions]

    def forward(self, inputs: Sequence[Any], saved: tuple[int, ...]) -> Call:
        """The call gives the results, and then the data and scales of each `saved` input."""
        return Call(self.program, inputs, self.precisions, saved)

    def backward(self, request: Request) -> tuple[Call, dict[int, int], list[Tensor]]:
        """Returns the call, each gradient's place, and the given gradients, which come first."""
        inputs, kept, terms, wanted, added, decoded = request
        grads = [x[0] if x else None for x in terms]
        text, operands, places = program_backward.bound(
            self.program, inputs, kept, grads, wanted, tuple(self.recomputed), added
        )
        given = [x for x in terms if x]
        # A gradient that passes through unchanged is not written, so it must be a sum already.
        if any(len(given[at]) > 1 for at in places.values() if at < len(given)):
            return self.backward(request._replace(terms=[x and [summed(x)] for x in terms]))
        precisions = dict(enumerate(self.recomputed.values(), len(given)))
        for index, place in places.items():
            both = zip(
                precisions.get(place, Precisions()), self.gate_inputs.get(index, PLAIN), strict=True
            )
            precisions[place] = Precisions(*map(any, both))
        written = tuple([precisions[at] for at in sorted(precisions) if at >= len(given)])
        first = len(operands) - len(added) - len(given)
        addends = {at: x[1:] for at, x in enumerate(given, first)}
        return Call(text, operands, written, (), addends, decoded), places, [x[0] for x in given]

    def gradients(self, request: Request) -> tuple[dict[int, Tensor], dict[int, Encoded]]:
        """Returns the gradients of the inputs, and the results that were written again."""
        call, places, given = self.backward(request)
        results = call.run() if call.program else []
        available, found = [*(Encoded(x.shape, x) for x in given), *results], {}
        for index, place in places.items():
            grad, x = available[place], request.inputs[index]
            if grad.data is not None and index in self.gate_inputs:
                found[index] = EncodedGradient.of(grad, x)
            else:
                found[index] = program_backward.like_input(grad.plain, x)
        return found, dict(zip(self.recomputed, results, strict=False))


class Request(NamedTuple):
    """The operands of a kernel's backward.

    Attributes:
        kept: the results that it reads.
        terms: the terms of each result's gradient, which it sums as it reads them.
        wanted, added: the inputs that need a gradient, and the gradients that some have already.
        decoded: the inputs that it reads from float8.
    """

    inputs: Sequence[Any]
    kept: dict[int, Tensor]
    terms: list[list[Tensor]]
    wanted: tuple[int, ...]
    added: dict[int, Tensor]
    decoded: dict[int, tuple[Tensor, Tensor]]


class EncodedGradient(Tensor):
    """Takes an Encoded to the next node of autograd's graph. Any other reader gets its values."""

    encoded: Encoded

    __torch_function__ = _torch.without_torch_function

    @staticmethod
    def of(encoded: Encoded, like: Tensor) -> Tensor:
        made: EncodedGradient = _torch.without_storage(EncodedGradient, like, like.device)
        made.encoded = encoded
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)

    def decoded(self) -> Tensor:
        if self.encoded.plain is not None:
            return self.encoded.plain  # type: ignore[no-any-return]
        values = (self.encoded.data.float() * self.encoded.scale).to(self.dtype)
        return values[: self.shape[:-1].numel()].view(self.shape)  # type: ignore[no-any-return]


def summed(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else transform(gradient_sum, *terms)


def gradient_sum(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)
