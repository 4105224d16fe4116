"""The settings, options and fixtures that every test shares."""

import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

import torchops
from torchops._trace import tracing

pytest.register_assert_rewrite("helpers")

# Processes that the tests start must find the same package, and the helpers.
FOLDERS = [str(Path(torchops.__file__).parent.parent), str(Path(__file__).parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))

# Inductor's pool of workers is slow to start, and can hang at exit.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor would compile a probe for each instruction set, and import torch again to load it.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# Test processes share the cores, so an idle thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# With torch and transformers loaded, Python's usual collections take a tenth of the tests' time.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="also run the tests marked stress")


@pytest.hookimpl(tryfirst=True)  # `-m stress` must see the marks that this adds.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("cpu_stress") and not item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.stress)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("stress") and not config.getoption("--stress"):
            item.add_marker(pytest.mark.skip(reason="needs --stress"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def traces(monkeypatch):
    """Returns a list that grows by one entry whenever a function is traced."""
    made, record = [], tracing.record
    monkeypatch.setattr(tracing, "record", lambda *args: made.append(1) or record(*args))
    return made


@pytest.fixture(scope="module")
def rank_failures(request, tmp_path_factory):
    from helpers import two_ranks  # Without gloo, this import skips the test.

    return two_ranks.run_both(request.path, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
