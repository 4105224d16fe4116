"""Tests that a result is never stale, and that nothing is traced or compiled without need."""

import functools
import math
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchops import transform
from torchops._codegen import service
from torchops._trace import tracing

X = torch.arange(1.0, 5.0)
FACTOR = 2.0
settings = types.ModuleType("settings")

pytestmark = pytest.mark.filterwarnings("ignore:torchops.transform.*traced again")


def scaled_by_global(x):
    return x * FACTOR


def test_function_without_source():
    assert_close(transform(eval("lambda x: x * 3"), X), X * 3)


def test_closure_that_changes_traces_again_but_does_not_compile(traces):
    def fn(x):
        return x * factor

    factor = 1.5
    transform(fn, X)
    kernels = service.load.cache_info().misses
    for factor in (2.5, 0.0, -0.0, math.inf, 2.5):
        assert torch.equal(transform(fn, X).view(torch.int32), (X * factor).view(torch.int32))
    assert len(traces) == 5
    assert service.load.cache_info().misses == kernels


def test_change_after_many_calls_is_seen(monkeypatch):
    def fn(x):
        return settings.function(x) * factor + abs(FACTOR)

    def check():
        for _ in range(4):
            assert_close(transform(fn, X), fn(X))

    settings.function, factor = torch.sin, 1.5
    check()
    for step in range(3):
        factor = step + 0.25  # a new float, perhaps where the last one lay in memory
        check()
    settings.function = torch.cos
    check()
    monkeypatch.setitem(globals(), "FACTOR", 7.0)
    check()
    monkeypatch.setitem(globals(), "abs", math.sqrt)
    check()


def test_the_type_of_a_number_decides_the_dtype():
    n = torch.ones(2, dtype=torch.bool, device="meta")
    for factor in (1, 1.0, True):
        assert transform(lambda x, factor=factor: x * factor, n).dtype == (n * factor).dtype
        assert transform(lambda x, s: x * s, n, factor).dtype == (n * factor).dtype


@pytest.mark.parametrize(
    "fn",
    [
        scaled_by_global,
        lambda x: scaled_by_global(x),
        lambda x: [x * FACTOR for _ in range(1)][0],
        lambda x: x * settings.factor,
        lambda x: x * getattr(settings, "factor"),  # noqa: B009
        lambda x: x * globals()["FACTOR"],
        lambda x: x * scaled_by_global.factor,
        functools.partial(lambda x, inner: inner(x), inner=scaled_by_global),
    ],
)
def test_outer_numbers_are_read_on_each_call(fn, monkeypatch):
    for factor in (2.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        settings.factor = factor
        if "factor" in getattr(fn, "__code__", scaled_by_global.__code__).co_names:
            monkeypatch.setattr(scaled_by_global, "factor", factor, raising=False)
        assert_close(transform(fn, X), X * factor)


def test_mutable_state_is_read_on_each_call():
    class Scale(torch.nn.Module):
        def forward(self, x):
            return x * self.alpha

    module, box, weight = Scale(), [0.0], torch.zeros(())
    for value in (2.0, 5.0):
        module.alpha = box[0] = value
        weight.fill_(value)
        for fn in (module, module.forward, lambda x: x * box[0], lambda x: x * weight.item()):
            assert_close(transform(fn, X), X * value)
    draws = {transform(lambda x: x * random.random(), X)[0].item() for _ in range(3)}
    assert len(draws) == 3


def test_lambda_made_anew_is_traced_once(traces):
    for _ in range(3):
        transform(
            lambda x: torch.nn.functional.silu(x) * math.sqrt(2) + torch.sigmoid(x), X.to("meta")
        )
    assert len(traces) == 1


def test_number_arguments_need_no_new_trace(traces):
    def step(x, rate, count):
        return torch.add(x * (1 - rate), x, alpha=rate / (1 - 0.9**count)).clamp(max=count)

    for count in range(1, 5):
        assert_close(transform(step, X, 0.1 * count, count), step(X, 0.1 * count, count))
    assert len(traces) == 1
    assert_close(transform(step, X, np.float32(0.5), np.int64(2)), step(X, 0.5, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x * 2.0 if n > 2 else x * 3.0,
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x * float(len(range(n))),
        lambda x, n: x * max(n, 2.5),
        lambda x, n: x * {1: 1.5, 2: 2.5, 3: 4.5}[n],
        lambda x, n: x * (n.bit_length() if isinstance(n, int) else 0),
        lambda x, n: x * 2 ** (n - 2),
        lambda x, n: x * np.sqrt(n),
        lambda x, n: x * torch.tensor(n / 2),
    ],
)
def test_number_arguments_used_as_values(fn):
    for n in (1, 2, 3, 1):
        assert_close(transform(fn, X, n), fn(X, n))


def test_threads():
    results = {}

    def work(index):
        results[index] = [transform(lambda x, s: x * s + index, X, float(n)) for n in range(20)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {index: [X * n + index for n in range(20)] for index in range(6)})


def test_the_trace_cache_is_bounded():
    for n in range(1200):
        assert transform(lambda x, n=n: x * float(n), X)[0] == n
    assert max(len(g.traces) for listed in tracing.guards.values() for g in listed) <= 256
