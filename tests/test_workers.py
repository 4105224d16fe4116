"""Other threads and processes: forked DataLoader workers, and the portable CPU kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
import torch
from torch.utils.data import DataLoader

import torchops

TESTS = Path(__file__).parent


def centre(x):
    return x * 2 - 1


def prepare(image):
    x = torchops.cast(image, torch.float32, scale=1 / 255, memory_format=torch.channels_last)
    x = torchops.transform(centre, torchops.shuffle_channel(x, 2))
    return torchops.cast_many([torchops.cat_shuffle([x, x])], torch.float16)[0]


def noisy(x):
    return torchops.cast(x, torch.bfloat16, rounding="stochastic")


def forked(items, call):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    return list(DataLoader(items, batch_size=None, collate_fn=call, **options))


@pytest.fixture
def images():
    """Large enough for the kernels to use several threads."""
    return [torch.randint(256, (2, 4, 200, 200), dtype=torch.uint8) for _ in range(4)]


@pytest.fixture
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
def test_workers_forked_after_the_parent_used_its_threads(images, several_threads):
    expected = [prepare(image) for image in images]
    for got, wanted in zip(forked(images, prepare), expected, strict=True):
        oracle.assert_same(got, wanted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
def test_workers_draw_their_own_noise():
    first, second = forked([torch.full((4096,), 1 + 2**-8)] * 2, noisy)
    assert 0.45 < (first != second).float().mean() < 0.55


def test_calls_from_several_threads(images, several_threads):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare, images * 4))
    for got, wanted in zip(results, [prepare(image) for image in images] * 4, strict=True):
        oracle.assert_same(got, wanted)


def run_portable(*arguments):
    environment = {**os.environ, "TORCHOPS_CPU": "portable"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_portable_kernels_follow_the_oracle():
    chosen = [
        "test_cast_rules.py::test_pair",
        "test_cast_rules.py::test_pair_raises_exactly_on_overflow",
        "test_cast_scale.py::test_pair",
        "test_cast_views.py::test_view",
        "test_cast_views.py::test_memory_format",
        "test_shuffle_channel.py::test_shape_and_layout",
        "test_shuffle_cat.py::test_shape_and_layout",
        "test_transform_rows.py::test_special_values",
    ]
    report = run_portable("-m", "pytest", "-q", "-pno:cacheprovider", "-m", "not cuda", *chosen)
    assert " passed" in report


def noise_of_every_pair():
    return [
        torchops.cast(oracle.samples(source)[:4099], target, rounding="stochastic", seed=1)
        for source in oracle.DTYPES
        for target in oracle.FLOATS
    ]


@pytest.mark.slow
def test_portable_kernels_draw_the_same_noise(tmp_path):
    code = (
        "import sys, torch, torchops._extension as extension, test_workers;"
        "torch.save(test_workers.noise_of_every_pair(), sys.argv[1]);"
        "print(extension.native.instruction_set())"
    )
    assert run_portable("-c", code, tmp_path / "noise.pt").strip() == "portable"
    for got, wanted in zip(torch.load(tmp_path / "noise.pt"), noise_of_every_pair(), strict=True):
        oracle.assert_same(got, wanted)
