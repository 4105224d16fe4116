"""Tests that explain reports what a transform would run, and itself runs nothing."""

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
    assert "v0: float32 = input(args[0], shape (48, 64))" in text and "input(k, now 0.5)" in text
    assert "= sin(v0)" in text
    assert "iteration space [48, 64]" in text and "input 1: strides [0, 2] in bytes" in text
    assert (
        "scalar values of the source: v2" in text and "launch 2" in text and "launch 3" not in text
    )
    assert ("strided kernel" in text) == (device == "cuda")


def test_the_source_is_the_one_that_runs(device, monkeypatch):
    x, loaded, load = torch.ones(7, 5, device=device), [], service.load
    monkeypatch.setattr(service, "load", lambda text, at: loaded.append(text) or load(text, at))

    def fn(a):
        return a.cosh().neg().floor() * 0.8125

    torchops.transform(fn, x)
    assert "\n  ".join(loaded[0].splitlines()) in torchops.explain(fn, x)


def test_explain_does_not_advance_the_generator():
    state = torch.get_rng_state()
    text = torchops.explain(
        lambda a: torchops.cast(a, torch.half, rounding="stochastic"), torch.ones(3)
    )
    assert "noise" in text and "position" in text
    assert torch.equal(torch.get_rng_state(), state)


def test_empty_and_refused_calls():
    assert "no launch" in torchops.explain(torch.neg, torch.ones(0, 3))
    with pytest.raises(ValueError, match="a reduction"):
        torchops.explain(torch.prod, torch.ones(3))
    with pytest.raises(ValueError, match="broadcast together"):
        torchops.explain(torch.add, torch.ones(3), torch.ones(4))


def test_out_is_planned_for_but_not_written(device):
    x, out = torch.ones(4, 6, device=device), torch.zeros(6, 4, device=device).t()
    text = torchops.explain(lambda a, out=None: a + 1 if out is None else a * out, x, out=out)
    assert "add(" in text and "mul(" not in text
    assert "output 0: strides [4, 16]" in text and "input 0: strides [24, 4]" in text
    assert not out.any()


def freed():
    x = torch.ones(3)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda x: ([x.to_sparse(), x], None),
        lambda x: ([x, x.to("meta")], None),
        lambda x: ([x, freed()], None),
        lambda x: ([x, x], torch.ones(4)),
        lambda x: ([x, x], (x,)),
        lambda x: ([x[1:], 2], x[:-1]),
    ],
)
def test_explain_refuses_what_transform_refuses(make):
    args, out = make(torch.ones(3))
    messages = []
    for function in (torchops.transform, torchops.explain):
        with pytest.raises((TypeError, ValueError)) as error:
            function(torch.mul, *args, out=out)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_explain_is_refused_under_vmap_tracing_and_fake_tensors():
    def explained(a):
        torchops.explain(torch.neg, a)
        return a

    for call in (torch.vmap(explained), torchops.elementwise(explained)):
        with pytest.raises(ValueError, match="call it outside"):
            call(torch.ones(3))
    with torch._subclasses.FakeTensorMode(), pytest.raises(TypeError, match="got a FakeTensor"):
        explained(torch.ones(3))
