"""The fixtures of the tests of nn.fuse and nn.to_float8."""

import functools

import pytest

from torchops._float8 import limits, products
from torchops._fuse import classes
from torchops._fuse.steps import sizes


@pytest.fixture
def large(monkeypatch):
    """Makes every tensor count as large, so that tiny models take the routes of real ones."""
    for name in ("LARGE", "SHORTEST_ROW", "HAS_FREE_ARITHMETIC"):
        monkeypatch.setattr(sizes, name, dict.fromkeys(sizes.LARGE, 1))
    # A fused class keeps its plans, and they hold the threshold.
    classes._cached_subclass.cache_clear()
    yield
    classes._cached_subclass.cache_clear()


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("large")
    return request.param


@pytest.fixture
def every_call_in_float8(monkeypatch):
    """Lets tiny layers and few tokens take the routes of real ones."""
    monkeypatch.setattr(limits, "MIN_WIDTH", 32)
    monkeypatch.setenv("TORCHOPS_FLOAT8", "always")
    classes._cached_subclass.cache_clear()
    yield
    classes._cached_subclass.cache_clear()


@pytest.fixture
def multiplied(monkeypatch):
    """Returns a list that gets the shape of each float8 product's result."""
    shapes = []

    def spy(product, *args):
        shapes.append((y := product(*args)).shape)
        return y

    for name in ("forward", "input_gradient", "weight_gradient"):
        monkeypatch.setattr(products, name, functools.partial(spy, getattr(products, name)))
    return shapes
