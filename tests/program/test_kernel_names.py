"""Tests the names that generated kernels have in a profile."""

import functools

import pytest
import torch
from helpers.decoders import decoder, tokens
from torch.profiler import ProfilerActivity, profile

import torchops
from torchops._codegen import service
from torchops._program import kernel_names


@pytest.fixture
def names_of(device, monkeypatch):
    """Gives the names of a call's kernels: the profiler's on CUDA, the planned ones on the CPU."""

    def run(call):
        if device == "cuda":
            with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                call()
                torch.cuda.synchronize()
            return {event.name.removeprefix("torchops_") for event in profiled.events()}
        names, kernel = set(), service.kernel
        monkeypatch.setattr(service, "kernel", lambda *a: names.add(a[0].name) or kernel(*a))
        call()
        return names

    return run


def test_a_function_and_its_derivatives(device, names_of):
    def odd_gate(x):
        return x.sin() * 0.310001

    def call():
        x = torch.ones(9, device=device, requires_grad=True)
        torchops.transform(odd_gate, x).sum().backward()
        torch.func.jvp(functools.partial(torchops.transform, odd_gate), (x,), (x,))

    assert names_of(call) >= {"odd_gate", "odd_gate_backward", "odd_gate_jvp"}


class Scale(torch.nn.Module):
    def forward(self, x):
        return x


def größe(x):
    return x


def test_every_callable_gives_an_identifier():
    callables = {
        "Scale": Scale(),
        "Scale_forward": Scale().forward,
        "lambda": functools.partial(lambda x: x),
        "sin": torch.sin,
        "gr_e": größe,
    }
    for name, fn in callables.items():
        text = kernel_names.register(f"the program of {name}", kernel_names.of_function(fn))
        assert kernel_names.of_program(text.encode()) == name
    assert kernel_names.of_program("a program from an export") == "transform"


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_operators_and_a_fused_model(device, names_of):
    model, ids = torchops.nn.fuse(decoder().to(device, torch.bfloat16)), tokens(device)

    def call():
        model(ids, labels=ids).loss.backward()
        torchops.optim.AdamW(model.parameters()).step()
        torchops.dequantize(torchops.quantize(torch.ones(4, 64, device=device), "mxfp8"))

    # Layers are not checked by name: an earlier test may have named the same program otherwise.
    names = names_of(call)
    assert names >= {"adamw", "quantize_mxfp8", "dequantize_mxfp8"} and "kernel" not in names
    assert any(name.startswith("cross_entropy") and name.endswith("backward") for name in names)
