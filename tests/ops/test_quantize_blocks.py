"""Tests quantize and dequantize on every kind of block, scale layout and view."""

import pytest
import torch
from helpers import quantize_oracle as rules
from helpers import views
from helpers.quantize_oracle import assert_same, draw
from helpers.views import layout
from hypothesis import given, settings
from hypothesis import strategies as st

from torchops import Quantized, dequantize, quantize

BF16, F32 = torch.bfloat16, torch.float32

LAYOUTS = {
    "matrix": layout((256, 512)),
    "short_edges": layout((200, 130)),
    "offset": layout((40, 576), offset=1),
    "padded": layout((3, 33, 160), pads={2: 8, 1: 1}),
    "transposed": layout((384, 1040), (1, 0)),
    "transposed_edges": layout((131, 70), (1, 0), offset=3),
    "transposed_batch": layout((2, 3, 48, 64), (1, 0, 3, 2)),
    "stepped": layout((20, 96), steps={1: 2}),
    "expanded": layout((20, 96), expanded={0}),
    "repeated": layout((20, 96), expanded={1}),
    "narrow": layout((300, 2)),
    "no_rows": layout((0, 64)),
    "no_columns": layout((5, 0)),
}


def check(x, format, **options):
    q = quantize(x, format, **options)
    rules.check(q, x, **options)
    assert q.data.is_contiguous() and q.data.device == q.scale.device == x.device
    assert (q.scale.mT if q.scale_layout == "columns" else q.scale).is_contiguous()
    back = dequantize(q, x.dtype)
    assert back.is_contiguous()
    assert_same(back, rules.dequantize(q, x.dtype), options)
    return q


def holding(view, device, dtype=BF16):
    return view.holding(draw(view.shape, dtype), device)


@pytest.mark.parametrize(
    ("format", "block"),
    [
        *(("fp8", block) for block in ("row", "tensor", 128, (128, 128), (128, 1))),
        *((format, None) for format in ("mxfp8", "mxfp4", "nvfp4")),
    ],
    ids=str,
)
@pytest.mark.parametrize("view", LAYOUTS)
def test_view(device, view, format, block):
    check(holding(LAYOUTS[view], device), format, block=block)


BLOCKS = [
    *(1, 3, 8, 48, 256, 1000, 2048, 5000, 2**62),
    *((3, 5), (16, 32), (256, 256), (512, 1), (-1, 1), (-1, 64), (64, -1), (-1, -1)),
]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block(device, block):
    x = draw((520, 5008), BF16).to(device)
    for view in (x, x[1:300, 1:2100], x[:, :600].mT):
        check(view, "int8", block=block)


@pytest.mark.parametrize("length", [600, 4096, 5128, 8192, 9000])
def test_long_rows_of_a_transposed_input(device, length):
    x = draw((length, 72), F32).to(device)
    check(x.mT, "fp8")
    check(x.half(), "fp8", block=(-1, 1))


@pytest.mark.parametrize("shape", [(), (1,), (77,), (300_000,), (2, 270_000), (1, 1, 1)], ids=str)
@pytest.mark.parametrize(("format", "block"), [("fp8", "row"), ("fp8", "tensor"), ("mxfp8", 32)])
def test_few_rows(device, shape, format, block):
    check(draw(shape, BF16).to(device), format, block=block)


@pytest.mark.parametrize(
    ("format", "block", "scale_layout"),
    [
        *(("fp8", block, "columns") for block in ("row", 128, (128, 128))),
        ("mxfp8", None, "columns"),
        *((format, None, "swizzled") for format in ("mxfp8", "mxfp4", "nvfp4")),
    ],
    ids=str,
)
def test_scale_layout(device, format, block, scale_layout):
    for shape in [(256, 512), (200, 130), (1, 96), (130, 16), (3, 40_000), (0, 32)]:
        x = draw(shape, BF16).to(device)
        for view in (x, x.mT.contiguous().mT):
            torch.full((4096,), 255, dtype=torch.uint8, device=device)  # The scales may reuse this.
            check(view, format, block=block, scale_layout=scale_layout)


def test_the_shape_of_scales():
    def shape(format, **options):
        return tuple(quantize(torch.empty(200, 130, device="meta"), format, **options).scale.shape)

    assert shape("fp8", block=(128, 128)) == (2, 2)
    assert [shape("int8", block=block) for block in (None, "tensor", 64)] == [
        (200, 1),
        (),
        (200, 3),
    ]
    assert shape("nvfp4") == (200, 9)
    assert shape("mxfp4", scale_layout="swizzled") == (256 * 8,)


def test_a_negated_view(device):
    x = draw((40, 64)).to(device)
    for format, block in [("fp8", (16, 16)), ("mxfp4", None)]:
        q = check(x._neg_view(), format, block=block)
        out = torch.empty_like(x)._neg_view()
        assert_same(dequantize(q, out=out).resolve_neg(), dequantize(q))


@pytest.mark.parametrize(
    ("format", "options"),
    [("int8", {"block": (16, 48)}), ("mxfp8", {}), ("nvfp4", {"scale_layout": "swizzled"})],
)
@pytest.mark.parametrize(
    "form", [{"order": (1, 0)}, {"offset": 1, "pads": {1: 3}}, {"steps": {1: 2}}], ids=str
)
def test_dequantize_reads_and_writes_any_view(device, format, options, form):
    q = quantize(draw((70, 160)).to(device), format, **options)
    data = layout(q.data.shape, **form).holding(q.data, device)
    scale = views.strided(q.scale, device)
    out = layout((70, 160), **form).empty(BF16, device)
    version = out._version
    moved = Quantized(data, scale, format, q.block, q.tensor_scale, q.scale_layout)
    assert dequantize(moved, BF16, out=out) is out
    assert out._version > version
    assert_same(out, rules.dequantize(q, BF16))
    views.assert_guards_intact(out)


@settings(max_examples=30)
@given(data=st.data())
def test_random_views(device, data):
    shape = data.draw(views.shapes(min_rank=2, max_rank=4))
    format = data.draw(
        st.sampled_from([f for f in rules.FORMATS if shape[-1] % 2 == 0 or "4" not in f])
    )
    sizes = st.sampled_from([1, 7, 16, 32, 128, -1])
    block = rules.FORMATS[format][2] or data.draw(st.just("tensor") | st.tuples(sizes, sizes))
    dtype = data.draw(st.sampled_from([torch.float16, BF16, F32]))
    check(holding(data.draw(views.layouts(shape)), device, dtype), format, block=block)
