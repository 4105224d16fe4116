"""Times casts from views with awkward strides (transposes, crops and slices) to dense results."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import COMPILE, EAGER, OURS, Case, Config, Workload, stock

Pair = tuple[torch.dtype, torch.dtype]
MakeView = Callable[[Tensor], Tensor]

_PAIRS = (
    (torch.float16, torch.float32),
    (torch.float16, torch.bfloat16),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float8_e4m3fn),
    (torch.uint8, torch.float16),
)
# The random views also get same-dtype copies, and pairs with 8-byte elements, which take the
# kernels that serve any element size.
_RANDOM_PAIRS = (
    *_PAIRS,
    *((each, each) for each in (torch.uint8, torch.float16, torch.float32)),
    (torch.int64, torch.int32),
    (torch.float32, torch.float64),
)
_RANDOM_RANKS = range(2, 7)
_RANDOM_VIEWS_PER_RANK = 40
# Each entry is the side of a square image, the first pixel of its crop, and the crop's side.
_CROPS = ((256, 16, 224), (256, 13, 224), (341, 21, 299))


def cases(config: Config) -> Iterator[Case]:
    count = config.elements
    rows = 2 ** ((count.bit_length() - 1) // 2)
    transposes: list[tuple[str, tuple[int, ...]]] = [
        ("odd transpose", (rows - 1, count // rows + 1))
    ]
    transposes += (("small transposes", (count // (a * b), a, b)) for a, b in ((7, 7), (24, 13)))
    for pair in _PAIRS:
        for label, shape in transposes:
            name = f"{label}, {data.shape_name(shape)}, {data.pair_name(*pair)}"
            yield Case(name, partial(_workload, config, pair, shape, lambda x: x.mT))
    for side, first, kept in _CROPS:
        crop = (..., *[slice(first, first + kept)] * 2)
        for pair in ((torch.uint8, torch.float16), (torch.uint8, torch.float32)):
            shape = (math.ceil(count / (3 * kept**2)), 3, side, side)
            name = f"crop, {kept} of {side} from {first}, {data.pair_name(*pair)}"
            view = partial(_viewed, crop, range(4))
            yield Case(name, partial(_workload, config, pair, shape, view))

    for size, rank in ((2, min(count.bit_length() - 1, 24)), (3, round(math.log(count / 8, 3)))):
        view = partial(_viewed, (), range(rank - 1, -1, -1))
        yield Case(
            f"deep, {rank} dimensions of {size} reversed",
            partial(_workload, config, _PAIRS[0], (size,) * rank, view, (EAGER,)),
        )

    chooser = random.Random(0)
    for rank in _RANDOM_RANKS:
        for _ in range(1 if config.quick else _RANDOM_VIEWS_PER_RANK):
            pair = chooser.choice(_RANDOM_PAIRS)
            shape, slices, order = _random_view(chooser, rank, count // 4)
            name = f"random, {_spelled(shape, slices, order)}, {data.pair_name(*pair)}"
            work = partial(
                _workload, config, pair, shape, partial(_viewed, slices, order), (EAGER,)
            )
            yield Case(name, work)


def _random_view(
    chooser: random.Random, rank: int, count: int
) -> tuple[tuple[int, ...], tuple[slice, ...], list[int]]:
    """Returns the base shape, slices and permutation of a random view of about `count` elements."""
    weights = [chooser.uniform(0.15, 1) for _ in range(rank)]
    sizes = [max(2, round(count ** (weight / sum(weights)))) for weight in weights]
    order, slices = list(range(rank)), [slice(0, size, 1) for size in sizes]
    permutes, cuts = chooser.choice(((True, False), (False, True), (True, True)))
    while permutes and order == sorted(order):
        chooser.shuffle(order)
    for dim in chooser.sample(range(rank), chooser.randint(1, 2) * cuts):
        first, step = chooser.randint(0, 5), chooser.choice((1, 1, 2, 3))
        slices[dim] = slice(first, first + sizes[dim] * step, step)
        sizes[dim] = slices[dim].stop + chooser.randint(1, 5)
    return tuple(sizes), tuple(slices), order


def _spelled(shape: Sequence[int], slices: Sequence[slice], order: Sequence[int]) -> str:
    parts = (
        ":" if cut.stop == size else f"{cut.start}:{cut.stop}" + f":{cut.step}" * (cut.step > 1)
        for size, cut in zip(shape, slices, strict=True)
    )
    return f"{data.shape_name(shape)}[{','.join(parts)}] as {''.join(map(str, order))}"


def _viewed(index: tuple[object, ...], order: Sequence[int], x: Tensor) -> Tensor:
    return x[index].permute(*order)  # type: ignore[index]


def _workload(
    config: Config,
    pair: Pair,
    shape: Sequence[int],
    view: MakeView,
    peers: tuple[str, ...] = (EAGER, COMPILE),
) -> Workload:
    source, target = pair
    x = view(data.random(shape, source, config.device))
    out = torch.empty(x.shape, dtype=target, device=config.device)

    def ours() -> Tensor:
        return torchops.cast(x, target, out=out)

    contenders = stock(lambda out, x: out.copy_(x), out, x)
    return Workload(
        {OURS: ours, **{name: contenders[name] for name in peers}},
        check=lambda: data.assert_same(ours(), x.to(target)),
        traffic=x.numel() * (source.itemsize + target.itemsize),
    )
