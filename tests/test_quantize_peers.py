"""quantize beside torchao, where that follows the rules, and before torch's matrix kernels."""

import pytest
import torch
from quantize_oracle import as_bytes, assert_same, draw

from torchops import dequantize, quantize
from torchops._bench.stock_formats import in_torchao

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *(("fp8", {"block": block}) for block in (None, "tensor", 128, (128, 128))),
        ("fp8_e5m2", {}),
        ("mxfp8", {}),
        ("mxfp4", {"scale_layout": "swizzled"}),
        ("nvfp4", {}),
        ("nvfp4", {"tensor_scale": torch.tensor(0.03), "scale_layout": "swizzled"}),
    ],
    ids=str,
)
def test_torchao_gives_the_same_bits(format, options):
    """On float32 values of ordinary size, in blocks that are not all zero."""
    pytest.importorskip("torchao")
    x = draw((256, 384), BF16).float()
    q, (data, scale) = quantize(x, format, **options), in_torchao(format, **options)(x)
    assert (as_bytes(q.data) == as_bytes(data)).all()
    assert_same(q.scale.flatten(), scale.flatten())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"block": "tensor"}, {"block": "tensor"}),
        ({}, {}),
        ({"block": 128, "scale_layout": "columns"}, {"block": (128, 128)}),
        ({"block": 128, "scale_layout": "columns"}, {"block": 128, "scale_layout": "columns"}),
    ],
    ids=str,
)
def test_scaled_mm_takes_the_results_as_they_are(left, right):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these kernels are for compute capability 9.0")
    x = quantize(draw((256, 1024), BF16).cuda(), "fp8", **left)
    w = quantize(draw((384, 1024), BF16, seed=1).cuda(), "fp8", **right)
    got = torch._scaled_mm(x.data, w.data.t(), x.scale, w.scale.t(), out_dtype=BF16)
    wanted = dequantize(x, torch.float64) @ dequantize(w, torch.float64).t()
    assert (got - wanted).norm() < 2**-8 * wanted.norm()
