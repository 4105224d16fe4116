"""Times jobs that take torchops one pass and eager torch several.

They are casts that scale, saturate, round stochastically or change the layout, the normalisation
of images, and an AdamW step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torchops
from torchops._bench import data, gpu
from torchops._bench.case import (
    COMPILE,
    EAGER,
    OURS,
    Call,
    Case,
    Config,
    Deferred,
    Workload,
    compiled,
    stock,
)

_FLOAT8 = torch.float8_e4m3fn
_BLOCK = 128
_IMAGE = (3, 224, 224)
_OTHER_LAYOUT = {"NCHW": "NHWC", "NHWC": "NCHW"}
_STOCHASTIC = (
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.float16),
    (torch.float32, _FLOAT8),
    (torch.bfloat16, _FLOAT8),
    (torch.bfloat16, torch.float8_e5m2),
    (torch.bfloat16, torch.float8_e4m3fnuz),
)


def cases(config: Config) -> Iterator[Case]:
    for pair, unit in itertools.product(
        [(torch.bfloat16, _FLOAT8), (_FLOAT8, torch.bfloat16)], ("tensor", "row", "block")
    ):
        yield Case(f"{data.pair_name(*pair)}, {unit} scale", partial(_scaled, config, *pair, unit))
    for pair in [(torch.float32, torch.float16), (torch.bfloat16, _FLOAT8)]:
        yield Case(f"{data.pair_name(*pair)}, saturate", partial(_saturated, config, *pair))
    for pair in _STOCHASTIC:
        name = data.pair_name(*pair)
        yield Case(
            f"{name}, stochastic",
            partial(_stochastic, config, *pair),
            f"stochastic {name}" if pair[1] == torch.bfloat16 else None,
        )

    for pair in [
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.bfloat16, _FLOAT8),
    ]:
        name = f"{data.pair_name(*pair)}, transposed"
        yield Case(name, partial(_transposed, config, *pair))
    for layout, other in _OTHER_LAYOUT.items():
        name = f"uint8 {layout} to float16 {other}"
        yield Case(f"{name}, scaled", partial(_image_cast, config, layout))
        yield Case(
            f"{name}, normalised",
            partial(_normalised, config, layout),
            f"normalise {name}" if layout == "NHWC" else None,
        )

    yield Case("AdamW step", partial(_adamw, config), "bfloat16 AdamW step")


def _exact(
    ours: Call,
    theirs: Callable[..., Tensor],
    target: torch.dtype,
    *inputs: Tensor,
    also: Sequence[Call] = (),
) -> Workload:
    """Returns a workload whose result has the first input's shape, and must have torch's bits."""
    return Workload(
        {OURS: ours, **stock(theirs, *inputs, also=also)},
        check=lambda: data.assert_same(ours(), theirs(*inputs)),
        traffic=sum(x.nbytes for x in inputs) + inputs[0].numel() * target.itemsize,
    )


def _matrix(config: Config, dtype: torch.dtype, bound: float = 4) -> Tensor:
    rows = 2 ** (config.elements.bit_length() // 2)
    shape = (rows, config.elements // rows)
    return data.random(shape, dtype, config.device, between=(-bound, bound))


def _images(config: Config, layout: str) -> Tensor:
    shape = (math.ceil(config.elements / math.prod(_IMAGE)), *_IMAGE)
    return data.random(shape, torch.uint8, config.device, between=(0, 255.9), layout=layout)


def _scaled(config: Config, source: torch.dtype, target: torch.dtype, unit: str) -> Workload:
    x = _matrix(config, source)
    rows, columns = x.shape
    shape: tuple[int, ...] = (rows, 1) if unit == "row" else ()
    if unit == "block":
        x = x.view(rows // _BLOCK, _BLOCK, columns // _BLOCK, _BLOCK)
        shape = (rows // _BLOCK, 1, columns // _BLOCK, 1)
    scale = data.random(shape, torch.float32, config.device, between=(0.5, 100))

    def into_out() -> Tensor:
        factor = x.float() if source == _FLOAT8 else x  # torch does not promote float8.
        return torch.mul(factor, scale, out=torch.empty_like(x, dtype=target))

    return _exact(
        lambda: torchops.cast(x, target, scale=scale),
        lambda x, scale: (x.float() * scale).to(target),
        target,
        x,
        scale,
        also=[into_out],
    )


def _saturated(config: Config, source: torch.dtype, target: torch.dtype) -> Workload:
    limit = torch.finfo(target).max
    x = _matrix(config, source, 1.25 * limit)
    return _exact(
        lambda: torchops.cast(x, target, overflow="saturate"),
        lambda x: x.clamp(-limit, limit).to(target),
        target,
        x,
    )


def _transposed(config: Config, source: torch.dtype, target: torch.dtype) -> Workload:
    x = _matrix(config, source).t()
    return _exact(
        lambda: torchops.cast(x, target, memory_format=torch.contiguous_format),
        lambda x: x.to(target, memory_format=torch.contiguous_format),
        target,
        x,
    )


def _image_cast(config: Config, layout: str) -> Workload:
    x, memory_format = _images(config, layout), data.LAYOUTS[_OTHER_LAYOUT[layout]]

    def into_out() -> Tensor:
        out = torch.empty_like(x, dtype=torch.float16, memory_format=memory_format)
        return torch.mul(x, 1 / 255, out=out)

    return _exact(
        lambda: torchops.cast(x, torch.float16, scale=1 / 255, memory_format=memory_format),
        lambda x: (x * (1 / 255)).to(torch.float16, memory_format=memory_format),
        torch.float16,
        x,
        also=[into_out],
    )


def _normalise(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return ((x.float() - mean) / std).half()


def _normalised(config: Config, layout: str) -> Workload:
    x = _images(config, layout)
    out = data.random(x.shape, torch.float16, config.device, layout=_OTHER_LAYOUT[layout])
    mean = data.random((3, 1, 1), torch.float32, config.device, between=(100, 130))
    std = data.random((3, 1, 1), torch.float32, config.device, between=(55, 60))

    def ours() -> Tensor:
        return torchops.transform(_normalise, x, mean, std, out=out)

    def theirs(out: Tensor, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return out.copy_(_normalise(x, mean, std))

    as_one_call = partial(torch.addcmul, -mean / std, x, 1 / std, out=out)
    return Workload(
        {OURS: ours, **stock(theirs, out, x, mean, std, also=[as_one_call])},
        check=lambda: torch.testing.assert_close(ours(), _normalise(x, mean, std)),
        traffic=x.nbytes + out.nbytes,
    )


def _round_with_random_bits(x: Tensor) -> Tensor:
    """Rounds float32 to bfloat16 stochastically, as torch code usually does."""
    bits = x.view(torch.int32)
    return ((bits + torch.randint_like(bits, 2**16)) & -(2**16)).view(torch.float32).bfloat16()


def _assert_rounded(rounded: Tensor, exact: Tensor) -> None:
    """Checks that the rounding is within one ulp, has no bias, and is not simply to nearest."""
    info = torch.finfo(rounded.dtype)
    least = max(info.eps * info.tiny, 1e-6)
    torch.testing.assert_close(rounded.float(), exact, rtol=info.eps, atol=least)
    bias = ((rounded.float() - exact) * exact.sign()).mean() / exact.abs().mean()
    if abs(bias) > info.eps / 20 or torch.equal(rounded.float(), exact.to(rounded.dtype).float()):
        raise AssertionError(f"the rounding is not stochastic: its relative bias is {bias:.1e}")


def _stochastic(config: Config, source: torch.dtype, target: torch.dtype) -> Workload:
    """Only a cast to bfloat16 has peers, since torch has no short formula for other dtypes."""
    x = _matrix(config, source)

    def ours() -> Tensor:
        return torchops.cast(x, target, rounding="stochastic")

    return Workload(
        {OURS: ours, **(stock(_round_with_random_bits, x) if target == torch.bfloat16 else {})},
        check=lambda: _assert_rounded(ours(), x.float()),
        traffic=x.numel() * (source.itemsize + target.itemsize),
    )


def _adamw_update(p: Tensor, m: Tensor, v: Tensor, g: Tensor, *numbers: float) -> list[Tensor]:
    """Returns the new parameter and its two moments, in float32."""
    decay, step_size, correction = numbers
    g = g.float()
    m = 0.9 * m.float() + 0.1 * g
    v = 0.999 * v.float() + 0.001 * g * g
    return [p.float() * decay - step_size * m / (v.sqrt() * correction + 1e-8), m, v]


def _adamw_step(
    p: Tensor, m: Tensor, v: Tensor, g: Tensor, seed: int, *numbers: float
) -> tuple[Tensor, ...]:
    updated = _adamw_update(p, m, v, g, *numbers)
    return tuple(torchops.cast(x, p.dtype, rounding="stochastic", seed=seed) for x in updated)


def _adamw(config: Config) -> Workload:
    draw = partial(data.random, config.elements // 2, torch.bfloat16, config.device)
    p, m, g = (draw(between=(-1, 1)) for _ in range(3))
    v = draw(between=(0.01, 1))
    rate, step = 1e-3, 100
    numbers = (1 - rate * 0.01, rate / (1 - 0.9**step), (1 - 0.999**step) ** -0.5)
    # Passing a seed saves the launch that would draw one.
    seeds = itertools.count()

    def ours() -> tuple[Tensor, ...]:
        return torchops.transform(_adamw_step, p, m, v, g, next(seeds), *numbers, out=(p, m, v))

    def theirs(p: Tensor, m: Tensor, v: Tensor, g: Tensor) -> None:
        for state, new in zip((p, m, v), _adamw_update(p, m, v, g, *numbers), strict=True):
            state.copy_(_round_with_random_bits(new))

    def fused_step() -> Call:
        """Returns torch's best eager step. It rounds to nearest, and so does less work."""
        p.grad = g
        return torch.optim.AdamW([p], rate, fused=True).step

    def check() -> None:
        expected = _adamw_update(p, m, v, g, *numbers)
        for rounded, exact in zip(ours(), expected, strict=True):
            _assert_rounded(rounded, exact)

    return Workload(
        {OURS: ours, EAGER: Deferred(fused_step), COMPILE: compiled(theirs, p, m, v, g)},
        check,
        traffic=7 * p.nbytes,
        metrics={"launches": partial(gpu.launches, ours)} if config.cuda else {},
    )
