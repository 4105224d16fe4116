"""Tests calls from a pool of threads, and from forked DataLoader workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import oracle
from torch.utils.data import DataLoader

import torchops


def centre(x):
    return x * 2 - 1


def prepare(image):
    x = torchops.cast(image, torch.float32, scale=1 / 255, memory_format=torch.channels_last)
    x = torchops.transform(centre, torchops.shuffle_channel(x, 2))
    return torchops.cast_many([torchops.cat_shuffle([x, x])], torch.float16)[0]


def stochastic(x):
    return torchops.cast(x, torch.bfloat16, rounding="stochastic")


def forked(items, call):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    return list(DataLoader(items, batch_size=None, collate_fn=call, **options))


@pytest.fixture
def images():
    """Returns images that are large enough for the kernels to use several threads."""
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
def test_workers_draw_their_own_random_bits():
    first, second = forked([torch.full((4096,), 1 + 2**-8)] * 2, stochastic)
    assert 0.45 < (first != second).float().mean() < 0.55


def test_calls_from_several_threads(images, several_threads):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare, images * 4))
    for got, wanted in zip(results, [prepare(image) for image in images] * 4, strict=True):
        oracle.assert_same(got, wanted)
