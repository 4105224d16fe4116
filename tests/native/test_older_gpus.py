"""Tests, on this GPU, the plans for a GPU with small clusters or none, and for an old driver."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from torchops._extension import native

pytestmark = pytest.mark.cuda


@pytest.fixture
def device_info():
    torch.ones(1, device="cuda")
    return native.device_info(torch.cuda.current_device())


def test_the_driver_is_asked_for_the_largest_cluster(device_info):
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() < (9, 0):
        assert device_info.max_cluster_size == 1
    else:
        assert device_info.max_cluster_size in (
            (8,) if "H100" in name and "MIG" not in name else (2, 4, 8)
        )


@pytest.mark.parametrize("max_cluster_size", [1, 2, 4])
@pytest.mark.parametrize("length", [8192, 20_000, 50_257, 300_000])
def test_rows_and_columns(device_info, monkeypatch, max_cluster_size, length):
    monkeypatch.setattr(
        device_info, "max_cluster_size", min(max_cluster_size, device_info.max_cluster_size)
    )

    def fn(x, weight):
        return F.layer_norm(x, x.shape[-1:], weight)

    x = torch.randn(37, length, device="cuda", requires_grad=True)
    weight = torch.randn(length, device="cuda", requires_grad=True)
    grad = torch.randn_like(x)
    results = [torchops.transform(fn, x, weight), fn(x, weight)]
    assert_close(*results)
    grads = (torch.autograd.grad(y, (x, weight), grad) for y in results)
    assert_close(*grads, rtol=1e-4, atol=1e-4)

    tall = torch.randn(length // 8, 64)
    on_gpu, on_cpu = (torchops.quantize(y, "int8", block=(-1, 1)) for y in (tall.cuda(), tall))
    assert torch.equal(on_gpu.data.cpu(), on_cpu.data)


def test_lists_with_small_parameters(device_info, monkeypatch):
    monkeypatch.setattr(device_info, "has_large_parameters", False)
    tensors = [torch.randn(size, 7, device="cuda").t() for size in range(1, 300)]
    halves = [x.half() for x in tensors]
    assert_close(torchops.cast_many(tensors, torch.float16), halves, rtol=0, atol=0)
    got = torchops.transform_many(lambda x, y: x - y, tensors, halves)
    assert_close(got, [x - y for x, y in zip(tensors, halves, strict=True)], rtol=0, atol=0)
