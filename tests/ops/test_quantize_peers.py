"""Tests quantize against torchao, on inputs for which torchao follows the same rules."""

import pytest
import torch
from helpers.quantize_oracle import E4M3, FLOAT4, as_bytes, assert_same, draw

from torchops import quantize
from torchops._bench.workloads.stock_formats import in_torchao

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
    """The two agree on float32 values of ordinary size, in blocks that are not all zero."""
    pytest.importorskip("torchao")
    x = draw((256, 384), BF16).float()
    q, (data, scale) = quantize(x, format, **options), in_torchao(format, **options)(x)
    assert (as_bytes(q.data) == as_bytes(data)).all()
    assert_same(q.scale.flatten(), scale.flatten())


@pytest.mark.parametrize(("format", "dtype"), [("mxfp8", E4M3), ("mxfp4", FLOAT4)])
def test_the_default_of_torchaos_to_mx_is_floor_and_ours_is_not(format, dtype):
    to_mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").to_mx
    x = draw((256, 384), BF16).float()
    scale, data = to_mx(x, dtype, 32)
    q = quantize(x, format, scale_rounding="floor")
    assert (as_bytes(q.data) == as_bytes(data)).all()
    assert_same(q.scale, scale)
    assert (as_bytes(quantize(x, format).scale) != as_bytes(scale)).any()
