"""Tests scales that were made elsewhere: as other libraries store them, or given to quantize."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import quantize_oracle as rules
from helpers.quantize_oracle import E8M0, assert_same, draw

from torchops import Quantized, dequantize, linear, quantize, transform

U8 = torch.uint8


def record(x, format, block=None, layout="rows", **options):
    data, scale, tensor_scale = rules.quantize(x, format, block, scale_layout=layout, **options)
    return Quantized(data, scale, format, block, tensor_scale, layout)


def matrix(format, block=None, layout="rows", options=(), **changes):
    """Returns a Quantized with `changes` to its fields, and the values that it must decode to."""
    q = record(draw((130, 160)), format, block, layout, **dict(options))
    return changed(q, changes), rules.dequantize(q)


def stack(format, block=None, layout="rows", **changes):
    """Does what `matrix` does, for a stack of three experts that are each quantised alone."""
    experts = [record(draw((130, 160), seed=e) * 10**e, format, block, layout) for e in range(3)]

    def stacked(name):
        xs = [getattr(q, name) for q in experts]
        if xs[0] is None or xs[0].element_size() > 1:
            return None if xs[0] is None else torch.stack(xs)
        return torch.stack([x.view(U8) for x in xs]).view(xs[0].dtype)

    q = Quantized(stacked("data"), stacked("scale"), format, block, stacked("tensor_scale"), layout)
    return changed(q, changes), torch.stack([rules.dequantize(q) for q in experts])


def changed(q, changes):
    changes = {name.removeprefix("new_"): x for name, x in changes.items()}
    return replace(q, **{k: x(getattr(q, k)) if callable(x) else x for k, x in changes.items()})


def viewed(*shape_or_dtype):
    return lambda x: x.view(*shape_or_dtype)


def gpt_oss():
    q, wanted = stack("mxfp4", data=lambda x: x.view(U8).view(3, 130, 5, 16), scale=viewed(U8))
    return q, wanted.view(3, 130, 5, 32)


def exponents(scale):
    return scale.to(E8M0)


UP = {"scale_rounding": "up"}
STORED = {
    "fp8, e8m0": lambda: matrix("fp8", 32, options=UP, scale=exponents),
    "fp8, e8m0 for 128x128": lambda: matrix("fp8", (128, 128), options=UP, scale=exponents),
    "fp8, bytes": lambda: matrix(
        "fp8", options=UP, data=viewed(U8), scale=lambda x: exponents(x).view(U8)
    ),
    "fp8, (1,)": lambda: matrix("fp8", "tensor", scale=viewed(1)),
    "fp8, (1, 1)": lambda: matrix("fp8", "tensor", scale=viewed(1, 1)),
    "fp8, () and no block": lambda: matrix("fp8", "tensor", new_block=None),
    "fp8, (1,) and no block": lambda: matrix("fp8", "tensor", scale=viewed(1), new_block=None),
    "fp8, (1, 1) and no block": lambda: matrix("fp8", "tensor", scale=viewed(1, 1), new_block=None),
    "fp8, (N,)": lambda: matrix("fp8", "row", scale=viewed(-1)),
    "fp8, (E,)": lambda: stack("fp8", "tensor"),
    "fp8, (E, 1, 1) and no block": lambda: stack(
        "fp8", "tensor", scale=viewed(3, 1, 1), new_block=None
    ),
    "mxfp4, bytes": lambda: matrix("mxfp4", data=viewed(U8), scale=viewed(U8)),
    "mxfp4, as gpt-oss has it": gpt_oss,
    "nvfp4, bytes": lambda: matrix(
        "nvfp4", data=viewed(torch.int8), scale=viewed(U8), tensor_scale=viewed(1)
    ),
    "nvfp4, (E,)": lambda: stack("nvfp4"),
    "nvfp4, (E, 1, 1), swizzled": lambda: stack(
        "nvfp4", None, "swizzled", scale=viewed(3, 256, 12), tensor_scale=viewed(3, 1, 1)
    ),
    "swizzled, 2-d": lambda: matrix("mxfp8", None, "swizzled", scale=viewed(256, 8)),
    "swizzled, 3-d": lambda: matrix("mxfp8", None, "swizzled", scale=viewed(4, 32, 16)),
    "swizzled, a stack": lambda: stack("mxfp4", None, "swizzled"),
}
every_record = pytest.mark.parametrize("name", STORED)


@functools.cache
def stored(name, device="cpu"):
    q, wanted = STORED[name]()
    return replace(q, **{k: x.to(device) for k, x in vars(q).items() if torch.is_tensor(x)}), wanted


def in_a_transform(q):
    format, block, layout = q.format, q.block, q.scale_layout
    return transform(
        lambda data, scale, g: dequantize(Quantized(data, scale, format, block, g, layout)),
        q.data,
        q.scale,
        q.tensor_scale,
    )


@every_record
def test_dequantize_takes_each_stored_form(device, name):
    q, wanted = stored(name, device)
    assert_same(dequantize(q), wanted)
    out = torch.empty_like(wanted, device=device)
    assert dequantize(q, out=out) is out
    assert_same(out, wanted)


@pytest.mark.parametrize("name", [name for name in STORED if "128x128" not in name])
def test_inside_a_transform(device, name):
    q, wanted = stored(name, device)
    assert_same(in_a_transform(q), wanted)


@every_record
def test_compiled(device, name):
    q, wanted = stored(name, device)
    torch._dynamo.reset()
    calls = [dequantize, in_a_transform][: 2 - ("128x128" in name)]
    backend = "inductor" if device == "cuda" else "aot_eager"
    for got in torch.compile(lambda: [f(q) for f in calls], fullgraph=True, backend=backend)():
        assert_same(got, wanted)


@every_record
def test_under_vmap(name):
    q, wanted = stored(name)
    twice = {k: x.expand(2, *x.shape) for k, x in vars(q).items() if torch.is_tensor(x)}
    assert_same(torch.vmap(dequantize)(replace(q, **twice)), wanted.expand(2, *wanted.shape))


@every_record
def test_as_the_input_of_linear(device, name):
    q, wanted = stored(name, device)
    w = quantize(draw((16, wanted.shape[-1])).to(device), "fp8")
    product = wanted.double() @ rules.dequantize(w).double().T
    got = linear(q, w, dtype=torch.float32).cpu()
    assert ((got - product).norm(dim=-1) <= 2**-9 * product.norm(dim=-1)).all()


def test_a_stack_that_may_have_been_swizzled_whole_is_refused():
    q = stored("swizzled, a stack")[0]
    with pytest.raises(ValueError, match=r"q.scale must have shape \(3, 2048\)"):
        dequantize(replace(q, scale=q.scale.view(-1)))


def test_a_transform_refuses_scales_that_do_not_match_the_block():
    q = record(draw((4, 32)), "fp8")
    with pytest.raises(ValueError, match="scale that differs within a matrix"):
        in_a_transform(replace(q, block="tensor"))
    with pytest.raises(ValueError, match=r"scale of shape \(4, 1\), got \(4, 4\)"):
        in_a_transform(replace(q, scale=q.scale.T))


def test_an_inf_in_data_or_scales_does_not_dequantize_to_a_finite_value(device):
    data = torch.tensor([[math.inf, -math.inf, 57344, 1]]).to(device, torch.float8_e5m2)
    two = torch.full((1, 1), 2.0, device=device)
    got = dequantize(Quantized(data, two, "fp8_e5m2"), torch.float16)
    assert got.tolist() == [[math.inf, -math.inf, 65504, 2]]
    assert dequantize(Quantized(data, two * math.inf, "fp8_e5m2"), torch.float16).isnan().all()
    q = stored("nvfp4, bytes", device)[0]
    assert dequantize(replace(q, tensor_scale=two * math.inf)).isnan().all()


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.04), ("nvfp4", 0.15)])
def test_tiny_values_keep_their_precision(device, format, error):
    for size in (1e-11, 1e-16, 1e-32):
        x = draw((4, 64)).to(device) * size
        q = quantize(x, format)
        rules.check(q, x)
        assert (dequantize(q) - x).double().norm() < error * x.double().norm()


@pytest.mark.parametrize(
    ("format", "block"), [("fp8", (128, 128)), ("fp8", 128), ("int8", "tensor")]
)
def test_scales_that_are_powers_of_two(device, format, block):
    x = draw((300, 384)).to(device)
    x[:128, :128], x[128:256, :128] = 0, x[128:256, :128].clamp(-3.5, 3.5)  # 3.5 is 448 / 2^7
    q = quantize(x, format, block=block, scale_rounding="up")
    rules.check(q, x, block=block, scale_rounding="up")
    assert (q.scale.frexp().mantissa == 0.5).all()
    assert_same(q.scale.to(E8M0).float(), q.scale)


def wanted_data(x, format, block, scale):
    dtype, table, _ = rules.FORMATS[format]
    divisor = scale.cpu().numpy()
    if block != "tensor":
        divisor = rules.broadcast_scale(divisor, x.shape, rules.block_sizes(x.shape, format, block))
    scaled = x.cpu().float().numpy() / divisor
    values = np.copysign(table[rules.nearest_codes(table, np.abs(scaled))], scaled)
    return torch.from_numpy(values).to(dtype)


GIVEN = [
    *(("fp8", block) for block in ("tensor", "row", (16, 32))),
    ("fp8_e5m2", "tensor"),
    *(("int8", block) for block in ("tensor", "row", (16, 32))),
]
every_given = pytest.mark.parametrize(("format", "block"), GIVEN, ids=str)


@every_given
def test_a_given_scale_is_used_and_saturates(device, format, block):
    x = draw((2, 40, 80), torch.bfloat16).to(device)
    scale = record(x, format, block).scale.to(device) * 0.3
    wanted = wanted_data(x, format, block, scale)
    assert wanted.float().abs().max() == rules.FORMATS[format][1][-1]
    layout = "rows" if block == "tensor" else "columns"
    q = quantize(x, format, block=block, scale=scale, scale_layout=layout)
    assert_same(q.data, wanted)
    assert_same(q.scale, scale)
    assert block == "tensor" or q.scale.mT.is_contiguous()
    scale.zero_()  # as delayed scaling would change it for the next step
    assert (q.scale > 0).all()


@every_given
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_nan_and_inf_do_not_vanish_under_a_given_scale(device, format, block, poison):
    x = draw((2, 40, 80), torch.bfloat16).to(device)
    scale = record(x, format, block).scale.to(device)
    x[1, 35, 70] = poison
    wanted = rules.dequantize(record(x, format, block)).isnan()
    got = dequantize(quantize(x, format, block=block, scale=scale)).isnan().cpu()
    assert torch.equal(got, wanted if format == "int8" else ~x.isfinite().cpu())
    for unsound in (0, -1, math.inf):
        assert dequantize(quantize(x, format, block=block, scale=scale * unsound)).isnan().all()


def test_a_single_given_scale_covers_the_whole_tensor(device):
    x = draw((80, 40), torch.bfloat16).to(device).T
    scale = torch.tensor(0.0137)
    for given in (0.0137, scale, scale.to(device).view(1), scale.to(device).view(1, 1)):
        q = quantize(x, "fp8", scale=given)
        assert q.block == "tensor" and q.data.is_contiguous()
        assert_same(q.data, wanted_data(x, "fp8", "tensor", scale))
        assert_same(q.scale, scale)


@pytest.mark.parametrize(("format", "block"), [("fp8", "tensor"), ("int8", "row")])
def test_a_given_scale_in_a_transform_compiled_and_under_vmap(device, format, block):
    def fn(x, scale):
        q = quantize(x, format, block=block, scale=scale)
        return q.data, q.scale

    x = draw((2, 40, 80), torch.bfloat16).to(device)
    scale = record(x, format, block).scale.to(device) * 0.3
    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    fused = functools.partial(transform, fn)
    compiled = [torch.compile(f, fullgraph=True, backend=backend) for f in (fn, fused)]
    for call in (fused, *compiled, torch.vmap(fn, (0, 0 if scale.dim() else None))):
        data, kept = call(x, scale)
        assert_same(data, wanted_data(x, format, block, scale))
        assert (kept == scale).all()


def test_stochastic_rounding_under_a_given_scale(device):
    x = draw((40, 80), torch.bfloat16).to(device)
    found = quantize(x, "fp8", block="tensor", rounding="stochastic", seed=3)
    assert_same(
        quantize(x, "fp8", scale=found.scale, rounding="stochastic", seed=3).data, found.data
    )


def test_a_given_scale_has_no_derivative():
    x, scale = draw((40, 80), torch.bfloat16), torch.tensor(0.5)
    for a, b in [(x.clone().requires_grad_(), scale), (x, scale.clone().requires_grad_())]:
        with pytest.raises(RuntimeError, match="no derivative"):
            quantize(a, "fp8", scale=b)
