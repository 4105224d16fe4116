"""The fixtures of nn.fuse's tests."""

import pytest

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
