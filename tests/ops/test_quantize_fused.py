"""Tests quantize and dequantize inside transform, against the same calls made one by one."""

import pytest
import torch
import torch.nn.functional as F
from helpers import quantize_oracle as rules
from helpers.quantize_oracle import assert_same, draw
from helpers.row_functions import rotate_half
from helpers.sweeps import cases

import torchops
from torchops import Quantized, dequantize, quantize, transform
from torchops._ops import quantisation
from torchops._program import formats

BF16 = torch.bfloat16
SCHEMES = {
    "row": ("fp8", {}),
    "128": ("fp8", {"block": 128, "scale_layout": "columns"}),
    "48": ("int8", {"block": 48}),
    "1024": ("fp8_e5m2", {"block": 1024}),
    "mxfp8": ("mxfp8", {"scale_layout": "swizzled"}),
    "mxfp4": ("mxfp4", {"scale_rounding": "floor"}),
    "nvfp4": ("nvfp4", {"tensor_scale": 0.125}),
}
every_scheme = pytest.mark.parametrize(("format", "options"), SCHEMES.values(), ids=SCHEMES)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def swiglu(x, weight):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def parts(q):
    return q.data, q.scale


def launches(fn, *args):
    return torchops.explain(fn, *args).count("\nlaunch ")


@every_scheme
@pytest.mark.parametrize("layer", [rms_norm, swiglu])
def test_a_layer_and_its_quantisation_are_one_kernel(device, layer, format, options):
    def fn(x, weight):
        y = layer(x, weight)
        return y, *parts(quantize(y, format, **options))

    for shape in [(130, 1152), (3, 4096), (5, 260), (4, 16), (2, 40_000)]:
        x, weight = draw(shape, BF16).to(device), draw(shape[1:], BF16).to(device)
        y, data, scale = transform(fn, x, weight)
        torch.testing.assert_close(y, transform(layer, x, weight))
        wanted = rules.quantize(y, format, **options)
        assert_same(data, wanted[0], shape)
        assert_same(scale, wanted[1], shape)
        assert scale.stride() == quantize(y, format, **options).scale.stride()
        assert launches(fn, x, weight) == 1


def test_the_operand_is_rounded_to_its_dtype_first(device):
    x, y = draw((64, 256), BF16).to(device), draw((64, 256), BF16, seed=1).to(device)
    data, scale = transform(lambda x, y: parts(quantize(x * y, "int8")), x, y)
    rules.check(Quantized(data, scale, "int8"), x * y)


@every_scheme
def test_quantize_then_dequantize(device, format, options):
    def fn(x):
        back = dequantize(quantize(x, format, **options))
        return back, (back - x).abs().amax(-1)

    for shape in [(9, 2080), (3, 66), (2, 16)]:
        x = draw(shape).to(device)
        for got, wanted in zip(transform(fn, x), fn(x), strict=True):
            assert_same(got, wanted, shape)
    assert_same(transform(lambda x: fn(x)[0], y := x.clone(), out=y), fn(x)[0])


@every_scheme
def test_dequantize_of_arguments(device, format, options):
    def fn(data, scale, bias):
        q = Quantized(data, scale, format, stored.block, tensor_scale, stored.scale_layout)
        return dequantize(q) + bias

    tensor_scale = options.get("tensor_scale")
    for shape in [(140, 2080), (3, 66), (2, 2)]:
        stored, bias = (
            quantize(draw(shape).to(device), format, **options),
            draw(shape[1:]).to(device),
        )
        assert_same(transform(fn, *parts(stored), bias), fn(*parts(stored), bias), shape)


FUNCTIONS = {
    "after cat": lambda x: parts(quantize(rotate_half(x), "mxfp4", scale_layout="swizzled")),
    "one block across a cat": lambda x: parts(quantize(rotate_half(x), "fp8", block=256)),
    "a part": lambda x: quantize(x, "mxfp8").data[..., 64:],
    "only scales": lambda x: quantize(x, "fp8", block=64).scale,
    "work on scales": lambda x: quantize(x, "fp8", block=64).scale * x.amax(-1, keepdim=True),
    "bytes": lambda x: [y.view(torch.uint8) for y in parts(quantize(x, "mxfp4"))],
    "twice": lambda x: parts(quantize(dequantize(quantize(x, "mxfp8")), "mxfp4")),
    "rows and blocks": lambda x: (quantize(x, "int8").data, quantize(x, "mxfp8").data),
    "stochastic": lambda x: parts(quantize(x, "mxfp4", rounding="stochastic", seed=4)),
    "tensor scale": lambda x: quantize(x, "nvfp4", tensor_scale=0.5).tensor_scale,
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_function(device, fn):
    x = draw((5, 256)).to(device)
    results = [y if isinstance(y, tuple | list) else [y] for y in (transform(fn, x), fn(x))]
    for got, wanted in zip(*results, strict=True):
        assert_same(got, wanted)


def test_numbers_and_tensors_may_change_without_a_new_trace(device, traces):
    def fn(x, tensor_scale, seed):
        return parts(
            quantize(x, "nvfp4", tensor_scale=tensor_scale, rounding="stochastic", seed=seed)
        )

    x = draw((5, 64)).to(device)
    tensors = [(torch.tensor(g, device=device), torch.tensor(3, device=device)) for g in (0.5, 0.1)]
    for args in [(0.5, 1), (0.01, 2), *tensors]:
        for got, wanted in zip(transform(fn, x, *args), fn(x, *args), strict=True):
            assert_same(got, wanted)
    assert len(traces) == 2


def test_out(device):
    x = draw((130, 96)).to(device)
    q = quantize(x, "mxfp4", scale_layout="swizzled")
    out = [torch.full_like(y.view(torch.uint8), 255).view(y.dtype) for y in parts(q)]
    transform(lambda x: parts(quantize(x, "mxfp4", scale_layout="swizzled")), x, out=out)
    rules.check(Quantized(*out, "mxfp4"), x, scale_layout="swizzled")


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return dequantize(quantize(x, "mxfp4"))

    @staticmethod
    def backward(ctx, grad):
        return grad


def straight_through(x):
    return x + (dequantize(quantize(x.detach(), "fp8", block=48)) - x).detach()


def without_grad(x):
    with torch.no_grad():
        rounded = dequantize(quantize(x, "mxfp8"))
    return rounded * x


@pytest.mark.parametrize("rounded", [straight_through, Rounded.apply, without_grad])
def test_straight_through_gradients_bypass_quantisation(device, rounded):
    def fn(x, weight):
        return rounded(x) * weight

    inputs = [draw(shape).to(device).requires_grad_() for shape in [(70, 1056), (1056,)]]
    grad = torch.randn_like(inputs[0])
    got, wanted = (
        torch.autograd.grad(y, inputs, grad) for y in (transform(fn, *inputs), fn(*inputs))
    )
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    "fn", [lambda x: quantize(x * 2, "int8").data, lambda x: quantize(x, "mxfp8").scale]
)
def test_quantize_is_refused_where_autograd_would_record_it(fn):
    x = draw((2, 64)).requires_grad_()
    with torch.no_grad():
        out = transform(fn, x)
    for call in (
        lambda: transform(fn, x),
        lambda: transform(fn, x, out=out),
        lambda: torch.func.jvp(lambda x: transform(fn, x), (x.detach(),), (x.detach(),)),
    ):
        with pytest.raises(RuntimeError, match=r"no derivative.*x\.detach\(\).*no_grad"):
            call()


def decoded(data, scale, format="mxfp8"):
    return dequantize(Quantized(data, scale, format))


REFUSED = {
    "more than one row": lambda x: quantize(x, "fp8", block="tensor").data,
    "for more than one row": lambda x: quantize(x, "fp8", block=(2, 2)).data,
    "without a tensor_scale": lambda x: quantize(x, "nvfp4").data,
    "blocks of two lengths": lambda x: (
        dequantize(quantize(x, "mxfp8")) + dequantize(quantize(x, "fp8", block=64))
    ),
    "even length": lambda x: quantize(x[..., 1:], "mxfp4").data,
    r"scale of shape \(4, 2\), got \(4, 3\)": lambda x: decoded(
        quantize(x, "mxfp8").data[..., :64], quantize(x, "mxfp8").scale
    ),
    "must be 'nearest' for 'int8'": lambda x: quantize(x, "int8", rounding="stochastic").data,
    "of 3 dimensions": lambda x: quantize(x[None], "mxfp8", scale_layout="swizzled").scale,
}


@pytest.mark.parametrize(("message", "fn"), REFUSED.items(), ids=REFUSED)
def test_refused(message, fn):
    with pytest.raises(ValueError, match=message):
        transform(fn, draw((4, 96)))


def test_e8m0_scales_can_only_be_returned():
    with pytest.raises(TypeError, match="float8_e8m0fnu, which it can only return"):
        transform(lambda x: quantize(x, "mxfp8").scale.float(), draw((4, 96)))


def test_scales_can_be_written_in_place(device):
    def fn(x, old):
        return quantize(x, "fp8", block=32).scale + old

    x, old = draw((4, 96)).to(device), torch.ones(4, 3, device=device)
    wanted = fn(x, old)
    torch.testing.assert_close(transform(fn, x, old, out=old), wanted, rtol=0, atol=0)


def per_head(x):
    heads = x.unflatten(-1, (-1, 32))
    q = quantize((heads * heads.amax(-1, True)).flatten(-2), "mxfp4")
    return q.data.view(torch.uint8), q.scale.view(torch.uint8)


BESIDE_VIEWS = {
    "two lengths": lambda x: (quantize(x, "mxfp8").data, quantize(x, "fp8", block=64).data),
    "a slice inside a block": lambda x: quantize(x, "mxfp8").data[..., 8:],
    "a cat inside a block": lambda x: quantize(rotate_half(x), "fp8", block=64).data,
    "one column": lambda x: quantize(x, "mxfp8").data[..., 0],
    "reduced scales": lambda x: quantize(x, "fp8", block=32).scale.amax(-1),
    "transposed scales": lambda x: quantize(x, "fp8", block=40).scale.T.contiguous(),
    "float4 bytes": lambda x: quantize(x, "mxfp4").data.view(torch.uint8) + 1,
    "swizzled bytes": lambda x: quantize(x, "mxfp8", scale_layout="swizzled").scale.view(
        torch.uint8
    )[3:],
    "transposed input": lambda x: dequantize(quantize(x.view(8, 48).T, "nvfp4", tensor_scale=0.5)),
    "odd columns": lambda x: dequantize(quantize(x, "mxfp4"))[1:, 1::2],
    "each head": per_head,
    "its own tensor scale": lambda x: quantize(x, "nvfp4", tensor_scale=x.amax() / 2048).data.view(
        torch.uint8
    ),
    "its own scale": lambda x: dequantize(quantize(x, "fp8", scale=x.abs().amax() / 256)),
}


@pytest.mark.parametrize("name", BESIDE_VIEWS)
def test_beside_views_and_reductions(device, name):
    fn, x = BESIDE_VIEWS[name], draw((4, 96), torch.float32).to(device)
    torch.testing.assert_close(transform(fn, x), fn(x), rtol=0, atol=0)


def test_a_new_format_needs_only_its_class(device, monkeypatch):
    class MXINT8(formats.Int8, formats.Microscaled):
        pass

    monkeypatch.setitem(formats.FORMATS, "mxint8", MXINT8("mxint8", torch.int8, 127))
    monkeypatch.setitem(quantisation._DEFAULT_BLOCKS, "mxint8", 32)  # It is filled at import.
    x = draw((20, 96), torch.float32).to(device)
    scale = torch.exp2(torch.log2(x.double().unflatten(1, (3, 32)).abs().amax(-1) / 127).ceil())
    steps = scale.repeat_interleave(32, 1)
    wanted = ((x / steps).round() * steps).float()

    def round_trip(x):
        return dequantize(quantize(x, "mxint8"))

    for fn in (round_trip, torchops.elementwise(round_trip), torch.vmap(round_trip)):
        torch.testing.assert_close(fn(x), wanted, rtol=0, atol=0)
        torch.testing.assert_close(fn(x.T.contiguous().T), wanted, rtol=0, atol=0)


def both_layouts(x, y, block):
    q = torchops.quantize(x * y, "fp8", block=block)
    return q.data, q.scale, q.data.flatten(0, -2).t().contiguous()


# On a GPU, the row kernel stages the first of these. The last three go through a buffer.
BOTH_LAYOUTS = [
    (2, 48, 2048),
    (48, 64),
    (160, 8200),
    (64, 14336),
    (33, 512),
    (64, 1001),
    (32, 20000),
]


@pytest.mark.parametrize("block", ["row", 128])
@pytest.mark.parametrize("shape, device", cases(BOTH_LAYOUTS, [(48, 64)]))
def test_both_layouts_in_one_launch(shape, block, device):
    x = torch.randn(shape, device=device).bfloat16()
    y = x[..., :1, :].clone()
    wanted = torchops.quantize(x * y, "fp8", block=block)
    data, scale, transposed = torchops.transform(both_layouts, x, y, block)
    codes = wanted.data.view(torch.uint8)
    assert torch.equal(data.view(torch.uint8), codes) and torch.equal(scale, wanted.scale)
    assert torch.equal(transposed.view(torch.uint8), codes.flatten(0, -2).t())
    assert transposed.is_contiguous()
    if block == "row":
        assert "launch 2" not in torchops.explain(both_layouts, x, y, block)

    # With a padded pitch, any number of rows is staged, and nothing is written past them.
    rows = len(codes.flatten(0, -2)) - 3
    x, y = x.flatten(0, -2)[:rows], y.flatten(0, -2)[:1]
    data, scale, wanted = torchops.transform(both_layouts, x, y, block)
    padded = torch.full((shape[-1], (rows + 19) // 16 * 16), 7, dtype=torch.uint8, device=device)
    torchops.transform(
        both_layouts, x, y, block, out=(data, scale, padded.view(data.dtype)[:, :rows])
    )
    assert torch.equal(padded[:, :rows], wanted.view(torch.uint8)) and (padded[:, rows:] == 7).all()
