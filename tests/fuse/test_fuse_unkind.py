"""Tests nn.fuse on modules whose forwards have effects, branch, or change after they are traced."""

import copy
import functools
import gc
import importlib.util
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
from helpers.fused_modules import assert_same, count, outcome, pair, random_input
from torch import nn
from torch.testing import assert_close

from torchops._fuse.steps import plans
from torchops.nn import explain, fuse

pytestmark = [pytest.mark.filterwarnings("error:torchops"), pytest.mark.usefixtures("large")]

GAIN = 2.0


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))
        self.act, self.gain, self.calls, self.seen = nn.SiLU(), 1.5, 0, []
        self.options = types.SimpleNamespace(shift=0.5)
        self.register_buffer("average", torch.ones(8))

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))

    def mlp(self, x):
        return Gated.forward(self, x)


class Counts(Gated):
    def forward(self, x):
        self.calls += 1
        return self.mlp(x) * self.calls


class Collects(Gated):
    def forward(self, x):
        h = self.mlp(x)
        self.seen.append(h)
        return h * len(self.seen)


class UpdatesABuffer(Gated):
    def forward(self, x):
        h = self.mlp(x * self.average.double().float() * 2)
        with torch.no_grad():
            self.average.lerp_(h.mean((0, 1)), 0.1)
        return h


class HasBatchNorm(Gated):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return self.mlp(self.norm(x))


class HasSpectralNorm(Gated):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.down)


class SharesChildren(Gated):
    def __init__(self):
        super().__init__()
        self.up = self.gate
        self.down.weight = self.gate.weight

    def forward(self, x):
        return self.mlp(self.mlp(x))


class OverwritesItsInput(Gated):
    def forward(self, x):
        x *= 2
        y = self.mlp(x.tanh())
        x += y
        return x


class WritesThroughAView(Gated):
    def forward(self, x):
        h = self.mlp(x) * 2 + 1
        part = h[..., :4]
        part.mul_(3)
        h[:, 0] = 0
        return h, part


class BranchesOnValues(Gated):
    def forward(self, x):
        h = self.mlp(x)
        if h.sum() > 0:
            return h * h.abs().max().item()
        return h.sigmoid() * h


class Loops(Gated):
    def forward(self, x, rounds=4, *rest, scale=2, **options):
        for step in range(rounds):
            if step == 1:
                continue
            self.calls += 1
            x = self.mlp(x) * scale
            if step == 2:
                break
        else:
            return None
        while x.dim() < 4:
            x = x.unsqueeze(0)
        return {"x": x, "step": step, "shape": x.shape[1:]}


class SometimesAssigns(Gated):
    def forward(self, x):
        if self.training:
            extra = x.sigmoid() * x
        self.calls += 1
        y = self.mlp(x)
        self.calls += 1
        return y + extra if self.training else y


class Cleans(Gated):
    def forward(self, x):
        try:
            h = x * 2 if x.max() > 0 else x
        finally:
            self.seen.append(0)
        return self.mlp(h)


class TurnsOffGradients(Gated):
    def forward(self, x):
        with torch.no_grad():
            target = x.exp() * 2 + 1
        return self.mlp(x) * target


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class HasItsOwnBackward(Gated):
    def forward(self, x):
        return self.mlp(Reversal.apply(x * 2))


class WatchesAGradient(Gated):
    def forward(self, x):
        h = self.act(self.gate(x)) * self.up(x)
        h.register_hook(torch.neg)
        return self.down(h)


class CallsSuper(Gated):
    def forward(self, x):
        self.calls += 1
        return super().forward(x.float()).to(x.dtype)


class ReadsBeforeAChange(Gated):
    def forward(self, x):
        return self.mlp(x) * (self.calls + self.advance())

    def advance(self):
        self.calls += 1
        return self.calls


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        self.calls += 1
        return forward(self, x) * 2

    return wrapper


class IsDecorated(Gated):
    @doubled
    def forward(self, x):
        return self.mlp(x)


UNKIND = [
    *(Counts, Collects, UpdatesABuffer, HasBatchNorm, HasSpectralNorm, SharesChildren),
    *(OverwritesItsInput, WritesThroughAView, BranchesOnValues, Loops, SometimesAssigns, Cleans),
    *(TurnsOffGradients, HasItsOwnBackward, WatchesAGradient, CallsSuper, ReadsBeforeAChange),
    IsDecorated,
]


@pytest.mark.parametrize("kind", UNKIND)
def test_each_effect_happens_once_and_the_rest_is_fused(device, kind):
    fused, stock = pair(kind, device)
    for is_training in (True, False, True):
        assert_same(fused.train(is_training), stock.train(is_training))
    assert (fused.calls, len(fused.seen)) == (stock.calls, len(stock.seen))
    assert_close(fused.state_dict(), stock.state_dict())
    assert count(fused, "silu, mul") and "raises" not in explain(fused)


class Samples(Gated):
    def forward(self, x):
        first, _, second = torch.randn_like(x), torch.rand_like(x), torch.rand_like(x)
        return second * self.mlp(x) + first, x.to(x.dtype, copy=True)


def test_torchs_random_numbers_and_copies_stay():
    def run(model, x):
        torch.manual_seed(4)
        y, copied = model(x)
        return y, copied.data_ptr() == x.data_ptr(), torch.rand(3)

    assert_same(*pair(Samples), run=run)


class DropsPaths(Gated):
    def forward(self, x):
        keeps = torch.rand(x.shape[0], device=x.device) < 0.5
        noise = torch.randn((x.shape[-1],), device=x.device, dtype=x.dtype)
        return x + self.mlp(x + noise) * keeps[:, None, None]


def test_a_draw_of_a_given_size_does_not_cut_the_forward(device):
    def run(model, x):
        torch.manual_seed(4)
        return model(x), torch.rand(3, device=device)

    fused, stock = pair(DropsPaths, device)
    for shape in ((9, 5, 8), (20, 2, 8)):
        assert_same(fused, stock, shape, run)
    assert count(fused, "silu, mul") and "left alone: nothing" in explain(fused)


class DrawsAnyhow(Gated):
    def forward(self, x):
        first = torch.rand(x.shape[0], 1, 1, device=x.device)
        second = torch.rand(x.shape)
        unused = torch.randn_like(x)
        return self.mlp(x + unused if x is None else x) * first + second


def test_a_draw_that_is_left_alone_is_named_and_the_rest_is_fused():
    def run(model, x):
        torch.manual_seed(4)
        return model(x), torch.rand(3)

    fused, stock = pair(DrawsAnyhow)
    assert_same(fused, stock, run=run)
    assert count(fused, "silu, mul") and count(fused, "", "left alone") == 3
    for reason in ("randn_like(x)` draws random", "one by one", "rand without device="):
        assert count(fused, reason, "left alone") == 1


class Talks(Gated):
    def forward(self, x):
        print(f"width {x.shape[-1]}")
        warnings.warn("mind the gate", stacklevel=1)
        return self.mlp(x)


def test_output_and_warnings_come_once_for_each_call(capsys):
    fused = fuse(Talks())
    with pytest.warns(UserWarning, match="mind the gate") as caught:
        outcome(fused), outcome(fused)
    assert capsys.readouterr().out == "width 8\n" * 2 and len(caught) == 2
    assert count(fused, "silu, mul") and count(fused, "uses print", "left")


class HasALambda(Gated):
    def forward(self, x):
        later = lambda: x * 2  # noqa: E731
        self.calls += 1
        x = self.mlp(x)
        return later()


def test_a_forward_that_cannot_be_cut_runs_whole():
    fused, stock = pair(HasALambda)
    assert_same(fused, stock)
    assert count(fused, "its statements cannot be moved apart", "left") and fused.calls == 2


SOURCE = """
class Scaled(Gated):
    def forward(self, x):
        self.calls += {step}
        return self.mlp(x) {operator} 2
"""


def test_a_forward_without_source():
    def made(text):
        exec(text, scope := {"Gated": Gated})
        return pair(scope["Scaled"])

    fused, stock = made(SOURCE.format(step=1, operator="+"))
    assert_same(fused, stock)
    assert count(fused, "its source is not available", "left")
    fused, stock = made(SOURCE.replace("self.calls += {step}", "").format(operator="+"))
    assert_same(fused, stock)
    assert count(fused, "silu, mul")


def test_a_file_that_was_edited_after_its_import(tmp_path):
    (path := tmp_path / "edited.py").write_text(SOURCE.format(step=1, operator="+"))
    spec = importlib.util.spec_from_file_location("edited", path)
    (home := importlib.util.module_from_spec(spec)).Gated = Gated
    spec.loader.exec_module(home)
    path.write_text(SOURCE.format(step=1, operator="-"))
    assert_same(*pair(home.Scaled))


class Settings(Gated):
    @property
    def twice(self):
        return 2 * self.gain

    def forward(self, x):
        h = self.mlp(x) * self.twice + self.options.shift * GAIN + getattr(self, "extra", 0)
        h = h * 3 if hasattr(self.options, "triples") else h
        h = h + sum(self.seen)
        return h.tanh() if self.training else h * self.average


CHANGES = {
    "a number behind a property": lambda model: setattr(model, "gain", -1.0),
    "an object's attribute": lambda model: setattr(model.options, "shift", 4),
    "a new attribute": lambda model: setattr(model, "extra", 3.0),
    "a new parameter": lambda model: setattr(model, "extra", nn.Parameter(torch.ones(8))),
    "an object's new attribute": lambda model: setattr(model.options, "triples", True),
    "a list": lambda model: model.seen.append(2.0),
    "the mode": lambda model: model.eval(),
    "a child": lambda model: setattr(model, "act", nn.Softmax(1)),
    "a child's setting": lambda model: setattr(model, "act", nn.LeakyReLU(0.7)),
    "a child's forward": lambda model: setattr(model.up, "forward", torch.cos),
    "a method": lambda model: setattr(model, "mlp", torch.exp),
    "a bias": lambda model: setattr(model.up, "bias", None),
    "a weight": lambda model: setattr(model.down, "weight", nn.Parameter(torch.eye(8))),
    "a weight's data": lambda model: setattr(model.down.weight, "data", torch.eye(8).flip(0).t()),
    "the dtype": lambda model: model.double(),
    "requires_grad": lambda model: model.up.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_trace_is_followed(change):
    fused, stock = pair(Settings)
    assert_same(fused, stock)
    assert not count(fused, "`", "left")
    for model in (fused, stock):
        CHANGES[change](model)
    assert_same(fused, stock)


def test_a_changed_global_or_class_is_followed(monkeypatch):
    fused, stock = pair(Settings)
    assert_same(fused, stock)
    monkeypatch.setattr(sys.modules[__name__], "GAIN", -3.0)
    assert_same(fused, stock)
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x.cos())
    assert_same(fused, stock)
    monkeypatch.setattr(Settings.forward, "__code__", Gated.forward.__code__)
    assert_same(fused, stock)


def test_a_value_that_keeps_changing_is_not_traced_for_ever(monkeypatch):
    fused, stock = pair(Settings)
    made, make = [], plans.make
    monkeypatch.setattr(plans, "make", lambda *args: made.append(1) or make(*args))
    for step in range(60):
        fused.gain = stock.gain = step / 10
        assert_close(*(model(random_input(model)) for model in (fused, stock)))
    assert len(made) < 40 and count(fused, "keeps changing", "left")


HOOKS = {
    "forward": lambda x, note: x.register_forward_hook(lambda _, args, y: note(y) * 2),
    "pre": lambda x, note: x.register_forward_pre_hook(lambda _, args: note(args[0]) * 2),
    "backward": lambda x, note: x.register_full_backward_hook(lambda _, g, __: (note(g[0]) * 2,)),
    "global": lambda _, note: nn.modules.module.register_module_forward_hook(lambda *a: note(a[2])),
}


@pytest.mark.parametrize("child", ["gate", "up", "act", "down", ""])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_come_and_go(hook, child):
    def seen_by(model):
        seen = []
        with HOOKS[hook](model.get_submodule(child), lambda x: seen.append(x) or x):
            return outcome(model), seen

    fused, stock = pair(Gated)
    assert_same(fused, stock)
    assert_close(seen_by(fused), seen_by(stock))
    assert_same(fused, stock)


def test_a_gate_is_fused_between_layers_that_cannot_be_traced():
    fused, stock = pair(Gated)
    for model in (fused, stock):
        for child in (model.gate, model.up, model.down):
            child.register_forward_hook(lambda *_: None)
    assert_same(fused, stock)
    assert count(fused, "silu, mul") == 1 and count(fused, "which has hooks", "left") == 3


def test_a_compiled_child_stays_compiled():
    graphs, (fused, stock) = [], pair(Gated)
    torch.compiler.reset()
    fused.act = Gated()
    stock.act = copy.deepcopy(fused.act)
    fused.act.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same(fused, stock)
    assert len(graphs) == 1


class BranchesOnSizes(Gated):
    def forward(self, x, length=4):
        h = self.mlp(x)[:, :length]
        if h.shape[1] > 3:
            h = h / h.shape[0] + len(h)
        return [part.squeeze() * 2 + part.numel() for part in h.split(2)], h.size(1)


def test_branches_on_sizes():
    fused, stock = pair(BranchesOnSizes)
    for shape in ((3, 5, 8), (4, 5, 8), (6, 3, 8), (3, 2, 8), (5, 9, 8), (3, 5, 8)):
        for length in (4, 1, -1, 7):
            assert_same(
                fused, stock, shape, lambda model, x, length=length: model(x, length=length)
            )


def test_wrong_shapes_get_the_error_of_stock():
    fused, _ = pair(Settings)
    outcome(fused.eval())
    fused.average = torch.ones(7)
    for shape, text in (((3, 5, 8), "must match the size"), ((3, 5, 6), "cannot be multiplied")):
        with pytest.raises(RuntimeError, match=text):
            outcome(fused, shape)


def test_a_debugger_keeps_its_trace_function():
    def watch(*_):
        return None

    before, fused = sys.gettrace(), fuse(Counts())
    sys.settrace(watch)
    try:
        outcome(fused)
        assert sys.gettrace() is watch
    finally:
        sys.settrace(before)


def test_threads_trace_one_model_at_once():
    (fused, stock), found = pair(Settings), []
    threads = [threading.Thread(target=lambda: found.append(outcome(fused))) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_close(found, [outcome(stock)] * 4, rtol=2e-4, atol=1e-4)


def test_torch_fx_and_torch_func_get_the_stock_code():
    fused, stock = pair(Gated)
    x = random_input(stock)
    assert_same(fused, stock)
    assert torch.fx.symbolic_trace(fused).code == torch.fx.symbolic_trace(stock).code
    assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (fused, stock)))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        assert_close(
            *(torch.autograd.forward_ad.unpack_dual(model(dual)) for model in (fused, stock))
        )
    weights = {name: p * 2 for name, p in stock.named_parameters()}
    assert_close(*(torch.func.functional_call(model, weights, x) for model in (fused, stock)))


def test_a_trace_holds_no_tensor():
    fused, x = fuse(Counts()), torch.randn(3, 5, 8)
    vars(fused)["mlp"], reference = fused.requires_grad_(False).up, weakref.ref(x)
    gc.disable()
    try:
        fused(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_fused_model_is_freed():
    fused = fuse(Counts())
    outcome(fused)
    references = [weakref.ref(x) for x in (fused, fused.gate, fused.gate.weight)]
    del fused
    gc.collect()
    assert not any(reference() is not None for reference in references)
