"""Times `quantize` and `dequantize`: alone, fused with a layer, and before a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import (
    EAGER,
    OURS,
    TORCHAO,
    Case,
    Config,
    Contender,
    Deferred,
    Workload,
    compiled,
    stock,
)
from torchops._bench.workloads import layers, stock_formats
from torchops._bench.workloads.layers import Layer
from torchops._bench.workloads.stock_formats import as_stock
from torchops._quantized import Quantized

_LENGTH = 4096
Options = dict[str, Any]
# Each case's name maps to the format and the options that it passes to quantize.
_SCHEMES: dict[str, tuple[str, Options]] = {
    "fp8, row": ("fp8", {}),
    "int8, row": ("int8", {}),
    "int4, 1x128": ("int4", {"block": 128}),
    "uint4, 1x128": ("uint4", {"block": 128}),
    "uint8, row": ("uint8", {}),
    "fp8, 1x128": ("fp8", {"block": 128}),
    "fp8, 128x128": ("fp8", {"block": (128, 128)}),
    "mxfp8": ("mxfp8", {}),
    "fp8, 128x1": ("fp8", {"block": (128, 1)}),
    "fp8, tensor": ("fp8", {"block": "tensor"}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
    "nvfp4, given tensor scale": ("nvfp4", {"tensor_scale": 0.002}),
}
_LAYOUTS = {"fp8, 1x128": "columns", "mxfp8": "swizzled", "nvfp4, given tensor scale": "swizzled"}
_TRANSPOSED = (
    "fp8, row",
    "fp8, 1x128",
    "fp8, 128x128",
    "mxfp8",
    "mxfp4",
    "nvfp4, given tensor scale",
)
_STOCHASTIC = ("fp8, row", "mxfp8", "mxfp4")
_DECODED: tuple[str, ...] = ("fp8, row", "fp8, 1x128", "fp8, 128x128", "mxfp8", "mxfp4", "nvfp4")
_DECODED += ("int4, 1x128", "uint4, 1x128", "uint8, row")
_FUSED = ("fp8, row", "fp8, 1x128", "mxfp8")
_HEADLINES = {
    "fp8, row": "quantize to fp8, by row",
    "mxfp4": "quantize to MXFP4",
    "RMSNorm and fp8, row": "RMSNorm and quantize to fp8",
}


def cases(config: Config) -> Iterator[Case]:
    for name, (format, options) in _SCHEMES.items():
        prepare = partial(_encode, config, format, options)
        yield Case(name, prepare, _HEADLINES.get(name))
    others: list[tuple[str, str, Options]] = [
        *((name, layout, {"scale_layout": layout}) for name, layout in _LAYOUTS.items()),
        *((name, "transposed", {}) for name in _TRANSPOSED),
        *((name, "stochastic", {"rounding": "stochastic", "seed": 1}) for name in _STOCHASTIC),
    ]
    for name, kind, more in others:
        format, options = _SCHEMES[name]
        prepare = partial(_encode, config, format, options | more, transposed=kind == "transposed")
        yield Case(f"{name}, {kind}", prepare)
    for name in _DECODED:
        prepare = partial(_decode, config, *_SCHEMES[name])
        yield Case(f"dequantize {name}", prepare)
    for label, layer in {"RMSNorm": layers.RMS_NORM, "SwiGLU": layers.SWIGLU}.items():
        for name in _FUSED:
            prepare = partial(_fused, config, layer, *_SCHEMES[name])
            both = f"{label} and {name}"
            yield Case(both, prepare, _HEADLINES.get(both))
    yield Case("small call, fp8, row", partial(_encode, config, "fp8", {}, small=True))
    if config.cuda:
        yield Case("float8 linear layer", partial(_linear, config))


def _matrix(config: Config, length: int = _LENGTH, count: int | None = None) -> Tensor:
    length = length // 16 if config.quick else length
    shape = ((count or config.elements) // length, length)
    return data.random(shape, torch.bfloat16, config.device, between=(-3, 3))


def _bytes(q: Quantized) -> int:
    return sum(x.nbytes for x in (q.data, q.scale, q.zero_point) if x is not None)


def _assert_near(q: Quantized, x: Tensor) -> None:
    """Checks that no error exceeds 1/7 of the largest magnitude in `x`, or 1/3 for float4."""
    step = 1 / 3 if "4" in q.format else 1 / 7
    if not ((torchops.dequantize(q) - x).abs() <= step * x.abs().max()).all():
        raise AssertionError("the result does not decode to its input")


def _encode(
    config: Config, format: str, options: Options, transposed: bool = False, small: bool = False
) -> Workload:
    x = _matrix(config, 1024, 2**13) if small else _matrix(config)
    x = x.view(x.shape[::-1]).mT if transposed else x
    if "tensor_scale" in options:
        options = options | {"tensor_scale": torch.tensor(options["tensor_scale"], device=x.device)}
    ours = partial(torchops.quantize, x, format, **options)
    reads = 2 if options.get("block") == "tensor" or (format, options) == ("nvfp4", {}) else 1
    traffic = None if small else reads * x.nbytes + _bytes(ours())
    if "seed" in options:  # Stock torch has no stochastic rounding, so there is no peer.
        return Workload({OURS: ours}, lambda: _assert_near(ours(), x), traffic=traffic)

    plain: Callable[..., Any] = partial(stock_formats.quantize, name=format, **options)
    contenders: dict[str, Contender] = {OURS: ours, **stock(plain, x)}
    if config.cuda and "int" not in format:
        contenders[TORCHAO] = Deferred(
            lambda: compiled(stock_formats.in_torchao(format, **options), x).make()
        )

    def check() -> None:
        q, (wanted, scale) = ours(), plain(x)
        data.assert_same([as_stock(q.data), as_stock(q.scale).view(scale.shape)], [wanted, scale])

    return Workload(contenders, check, "wall" if small else "device", traffic)


def _decode(config: Config, format: str, options: Options) -> Workload:
    x = _matrix(config)
    q = torchops.quantize(x, format, **options)
    ours, plain = partial(torchops.dequantize, q, x.dtype), stock_formats.dequantize(q, x.dtype)
    return Workload(
        {OURS: ours, **stock(plain)},
        lambda: data.assert_same(ours(), plain()),
        traffic=x.nbytes + _bytes(q),
    )


def _fused(config: Config, layer: Layer, format: str, options: Options) -> Workload:
    x = _matrix(config, _LENGTH if layer.weights else 2 * _LENGTH)
    args, formula, block = [x, *[x[0].clone()] * layer.weights], layer.formula, options.get("block")

    def fn(*args: Tensor) -> tuple[Tensor, Tensor]:
        q = torchops.quantize(formula(*args), format, block=block)
        return q.data, q.scale

    ours: Callable[[], Any] = partial(torchops.transform, fn, *args)
    q = Quantized(*ours()[:2], format, block)  # type: ignore[call-arg]

    def after(step: Callable[..., Tensor], *args: Tensor) -> Any:
        return stock_formats.quantize(step(*args), format, block)

    return Workload(
        {
            OURS: ours,
            **stock(partial(after, formula), *args, also=[partial(after, layer.eager, *args)]),
        },
        lambda: _assert_near(q, formula(*args)),
        traffic=x.nbytes + _bytes(q),
    )


def _linear(config: Config) -> Workload:
    m, k, n = (256, 256, 256) if config.quick else (8192, 4096, 14336)
    x, weight = (
        torch.randn(rows, k, dtype=torch.bfloat16, device=config.device) for rows in (m, n)
    )
    w = torchops.quantize(weight, "fp8")

    def ours() -> Tensor:
        return torchops.linear(torchops.quantize(x, "fp8"), w)

    def check() -> None:
        wanted = (x @ weight.mT).float()
        if (ours() - wanted).norm() > 0.05 * wanted.norm():
            raise AssertionError("the product is over 5% off that in bfloat16")

    return Workload({OURS: ours, EAGER: lambda: x @ weight.mT}, check, record_extra_bytes=False)
