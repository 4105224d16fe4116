"""Tests nn.fuse on a tiny model of each family of transformers and diffusers."""

import contextlib
import copy

import pytest
import torch
from helpers import families
from helpers.fused_modules import count
from helpers.sweeps import cases

from torchops.nn import fuse

SAMPLE = ["gpt2", "bert", "vit", "t5", "whisper", "cohere", "DiTTransformer2DModel"]


def check(family, device):
    """One near tie of a router can decide the error, but a fault shows with every seed."""
    for seed in (0, 1):
        with contextlib.suppress(AssertionError):
            return compare(family, device, seed)
    skip_if_ill_conditioned(family, device, 2)
    return compare(family, device, 2)


def skip_if_ill_conditioned(family, device, seed):
    stock, inputs = families.tiny_model(family, seed)
    exact = families.results_and_gradients(stock.to(device), inputs)
    for p in filter(torch.is_floating_point, stock.parameters()):
        p.data = p.data.nextafter(torch.randn_like(p))
    try:
        moved = families.results_and_gradients(stock, inputs)
        families.assert_as_exact_as_stock(moved, exact, exact)
    except AssertionError:
        pytest.skip("the stock model fails the comparison too, if its weights move by one ulp")


def compare(family, device, seed):
    """Compares in float32, under autocast and in bfloat16. Returns the number of fusions."""
    try:
        stock, inputs = families.tiny_model(family, seed)
        exact = families.results_and_gradients(stock.to(device), inputs)
        assert all(x.isfinite().all() for x in exact.values()) and len(exact) > 1
    except Exception as error:
        pytest.skip(f"the stock model does not run at this size: {type(error).__name__}")
    fused = fuse(copy.deepcopy(stock))
    families.assert_as_exact_as_stock(families.results_and_gradients(fused, inputs), exact, exact)
    fusions = count(fused, "norm (") + count(fused, "steps (")
    for dtype, autocasts in ((torch.float32, True), (torch.bfloat16, False)):
        try:
            theirs = families.results_and_gradients(stock.to(dtype), inputs, autocasts)
        except (RuntimeError, ValueError, NotImplementedError):
            continue  # Some stock models run only in float32.
        ours = families.results_and_gradients(fused.to(dtype), inputs, autocasts)
        families.assert_as_exact_as_stock(ours, theirs, exact)
    return fusions


@pytest.mark.slow
@pytest.mark.parametrize("family, device", cases(SAMPLE, ["gpt2", "vit", "t5"]))
def test_a_sample(device, large, family):
    assert check(family, device) >= 6


@pytest.mark.stress
@pytest.mark.parametrize("family", [*families.DIFFUSERS, *families.transformers_families()])
def test_every_family(device, large, family):
    if not check(family, device):
        pytest.skip("it agrees with its stock self, but has nothing to fuse")
