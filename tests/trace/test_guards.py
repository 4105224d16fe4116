"""Tests that what a function reads besides its arguments is guarded, or becomes an input."""

import dataclasses
import functools
import gc
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchops
from torchops import transform

X = torch.tensor([-1.5, 0.3, 2, 3])
FACTOR = 2.0

pytestmark = pytest.mark.filterwarnings("error:torchops.transform")


def assert_follows_changes(fn, changes, traces):
    """Asserts that after each change the result is eager's, and that only the first call traces."""
    for change in [lambda: None, *changes]:
        change()
        assert_close(transform(fn, X), fn(X))
        before = len(traces)
        assert_close(transform(fn, X), fn(X))
        assert len(traces) == before


def test_function_that_wraps_one_of_torchs(traces, monkeypatch):
    @functools.wraps(F.relu)
    def relu(a):
        return a * FACTOR

    for fn in (relu, lambda a: relu(a)):
        assert_follows_changes(
            fn, [lambda: monkeypatch.setitem(globals(), "FACTOR", FACTOR + 1)], traces
        )


def test_methods_added_to_tensor(traces, monkeypatch):
    def put(name, method):
        return lambda: monkeypatch.setattr(torch.Tensor, name, method, raising=False)

    put("scaled", lambda a: a * FACTOR)()
    changes = [
        lambda: monkeypatch.setitem(globals(), "FACTOR", 5.0),
        put("scaled", lambda a: a.neg()),
        put("sin", lambda a: a.cos()),
        put("__matmul__", lambda a, b: a),
        put("__mod__", lambda a, b: a * b),
    ]
    assert_follows_changes(lambda a: a.scaled().sin() % 4, changes, traces)


def test_partials(traces):
    bound = functools.partial(lambda a, k: a * k, k=2.0)
    bound.shift = 1.0
    changes = [lambda: setattr(bound, "shift", 3.0), lambda: bound.keywords.update(k=7.0)]
    assert_follows_changes(lambda a: bound(a) + bound.shift, changes, traces)


@dataclasses.dataclass(slots=True)
class Settings:
    eps: float = 0.5

    @property
    def twice(self):
        return 2 * self.eps

    def shifted(self, a):
        return a + self.eps


def eps_of(settings):
    return settings.eps


@pytest.mark.parametrize(
    "make",
    [
        lambda s: lambda a: a * s.eps,
        lambda s: lambda a: a * s.twice,
        lambda s: lambda a: a * eps_of(s),
        lambda s: lambda a: a * [t.eps for t in (s, s)][1],
        lambda s: s.shifted,
        lambda s: lambda a: s.shifted(a),
        lambda s: lambda a, table={"k": [s]}: a * table["k"][0].eps,
        lambda s: lambda a, box=types.SimpleNamespace(s=s): a * box.s.eps,  # noqa: B008
        lambda s: functools.partial(Settings.shifted, s),
    ],
)
def test_attributes(make, traces):
    s = Settings()
    values = (1.5, 2, np.float32(4), True)
    assert_follows_changes(
        make(s), [functools.partial(setattr, s, "eps", value) for value in values], traces
    )


def test_containers_and_classes(traces):
    class Config:
        shift = 1.0

    factors, table = [1.0], {"a": 1.0}
    changes = [
        lambda: factors.append(2.0),
        lambda: factors.reverse(),
        lambda: table.update(b=3.0),
        lambda: setattr(Config, "shift", 9.0),
    ]
    assert_follows_changes(
        lambda a: a * sum(factors) * factors[0] + table.get("b", 0) + Config.shift + Config().shift,
        changes,
        traces,
    )


class Gate(nn.Module):
    def __init__(self, cap=2.0):
        super().__init__()
        self.cap, self.act_fn = cap, nn.SiLU()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))
        self.linear, self.calls = nn.Linear(4, 4), 0

    def formula(self, a):
        return self.act_fn(a.float()).clamp(max=self.cap) * (1 + self.weight) + self.shift

    fused = torchops.elementwise(formula)

    def forward(self, a):
        self.calls += 1
        return transform(lambda b: self.formula(b) / self.cap, self.linear(a))

    def eager(self, a):
        return self.formula(self.linear(a)) / self.cap


def test_modules(traces):
    gate = Gate()
    changes = [
        lambda: setattr(gate, "cap", 0.5),
        lambda: setattr(gate, "act_fn", nn.LeakyReLU(0.3)),
        lambda: setattr(gate.act_fn, "negative_slope", 0.6),
        lambda: setattr(gate.act_fn, "forward", torch.cos),
        lambda: setattr(gate, "act_fn", nn.Sequential(nn.GELU("tanh"), nn.Hardtanh())),
        lambda: gate.act_fn.append(nn.Sigmoid()),
        lambda: setattr(gate, "weight", nn.Parameter(torch.randn(4).double())),
        lambda: gate.shift.add_(1),
    ]
    assert_follows_changes(gate.formula, changes, traces)


def test_parameters_are_inputs_and_get_gradients(traces, device):
    x = X.to(device)
    for gate in [Gate().to(device) for _ in range(3)]:
        for mine, theirs in ((gate(x), gate.eager(x)), (gate.fused(x), gate.formula(x))):
            assert_close(mine, theirs)
            assert_close(*(torch.autograd.grad(y.sum(), gate.weight) for y in (mine, theirs)))
    assert len(traces) <= 2


def test_parameter_swapped_or_tied(traces):
    class Tied(nn.Module):
        def forward(self, a):
            return a * self.first + self.second

    module = Tied()
    module.first = module.second = nn.Parameter(torch.randn(4))
    assert_follows_changes(
        module, [lambda: setattr(module, "second", nn.Parameter(torch.randn(4)))], traces
    )
    gate, weight = Gate(), torch.randn(4)
    got = torch.func.functional_call(gate, {"weight": weight}, X)
    gate.weight.data = weight
    assert_close(got, gate.eager(X))


def test_a_trace_keeps_no_module_alive():
    gate = Gate(cap=7.5)
    gate(X), gate.fused(X)
    references = [weakref.ref(each) for each in (gate, gate.weight, gate.act_fn)]
    del gate
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_hooks_run():
    gate = Gate()
    gate.fused(X)
    gate.act_fn.register_forward_hook(lambda module, args, result: result * 3)
    with pytest.warns(UserWarning, match="self.act_fn, which has hooks"):
        assert_close(gate.fused(X), gate.formula(X))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("count", torch.zeros(()))

    def flipped(self, a):
        return a * (self.weight * 2).flip(0)

    def counted(self, a):
        self.count.add_(1)
        return a * self.count

    def counted_late(self, a):
        b = a * self.count
        self.count.add_(1)
        return b


def test_other_operations_on_a_modules_tensors_run_outside():
    module = Counting()
    with pytest.warns(UserWarning, match="calls flip"):
        got = transform(module.flipped, X)
    assert_close(*(torch.autograd.grad(y.sum(), module.weight) for y in (got, module.flipped(X))))
    with pytest.warns(UserWarning, match="calls add_"):
        assert_close([transform(module.counted, X) for _ in range(2)], [X, X * 2])
    with pytest.raises(ValueError, match="in place"):
        transform(module.counted_late, X)
    assert module.count == 2


def test_parametrised_weight():
    class Scale(nn.Module):
        def forward(self, a):
            return a * self.weight

    module = Scale()
    module.weight = nn.Parameter(torch.randn(4))
    nn.utils.parametrize.register_parametrization(module, "weight", nn.Softplus())
    original = module.parametrizations.weight.original
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            original.data += 1
            pair = (transform(module, X), module(X))
            assert_close(*pair)
            assert_close(*(torch.autograd.grad(y.sum(), original) for y in pair))


def test_what_cannot_be_guarded_warns_once_by_name():
    table = np.ones(3)
    for fn, name in [
        (lambda a: a * random.random(), "random.random"),
        (lambda a: a * float(table[0]), "table, a ndarray"),
    ]:
        with pytest.warns(UserWarning, match=f"traced again on every call.*{name}") as caught:
            for _ in range(3):
                transform(fn, X)
        assert [each.filename for each in caught] == [__file__]


def test_a_value_that_keeps_changing_warns():
    s, x = Settings(), X.to("meta")
    with pytest.warns(UserWarning, match="s.eps, which keeps changing"):
        for step in range(250):
            s.eps = step / 7
            transform(lambda a, k: a * s.eps + k, x, step)


def test_numpy_functions_of_constants(traces):
    assert_follows_changes(lambda a: a * np.sqrt(2 / np.pi), [], traces)


def test_unusual_objects():
    warnings.simplefilter("ignore")

    class Table(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    class Tagged(float):
        pass

    for box in (Table(), Tagged(), types.SimpleNamespace()):
        for box.k in (2.0, 3.0):
            assert_close(transform(lambda a, box=box: a * box.k, X), X * box.k)
            assert_close(transform(lambda a, b: a * float("{0.k}".format(b)), X, box), X * box.k)  # noqa: UP030, UP032


def test_symbolic_trace_of_a_decorated_method():
    class Doubled(nn.Module):
        @torchops.elementwise
        def scaled(self, a):
            return a * 2

        def forward(self, a):
            return self.scaled(a)

    assert_close(torch.fx.symbolic_trace(Doubled())(X), X * 2)
