"""explain says what a transform would run, and runs nothing."""

import pytest
import torch

import torchops
from torchops._codegen import service


def scaled(a, b, *, k=2.0):
    return a.sin() * b * k, b + 1


def test_program_launches_and_source(device):
    a, b = torch.ones(64, 48, device=device).t(), torch.ones(64, device=device).half()
    kernels = service.load.cache_info().misses
    text = torchops.explain(scaled, a, b, k=0.5)
    assert service.load.cache_info().misses == kernels
    assert "v0: float32 = input(shape (48, 64))" in text and "= sin(v0)" in text
    assert "loop [48, 64]" in text and "input 1: strides [0, 2] in bytes" in text
    assert "scalar values: v2" in text and "launch 2" in text and "launch 3" not in text
    assert ("strided walk" in text) == (device == "cuda")


def test_the_source_is_the_one_that_runs(device, monkeypatch):
    x, loaded, load = torch.ones(7, 5, device=device), [], service.load
    monkeypatch.setattr(service, "load", lambda text, at: loaded.append(text) or load(text, at))

    def fn(a):
        return a.cosh().neg().floor() * 0.8125

    torchops.transform(fn, x)
    assert "\n  ".join(loaded[0].splitlines()) in torchops.explain(fn, x)


def test_it_leaves_the_generator_alone():
    state = torch.get_rng_state()
    text = torchops.explain(
        lambda a: torchops.cast(a, torch.half, rounding="stochastic"), torch.ones(3)
    )
    assert "noise" in text and "position" in text
    assert torch.equal(torch.get_rng_state(), state)


def test_empty_and_refused_calls():
    assert "no launch" in torchops.explain(torch.neg, torch.ones(0, 3))
    with pytest.raises(ValueError, match="a reduction"):
        torchops.explain(torch.sum, torch.ones(3))
    with pytest.raises(ValueError, match="broadcast together"):
        torchops.explain(torch.add, torch.ones(3), torch.ones(4))
