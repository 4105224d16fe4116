"""Tests that an autograd.Function inside a transform keeps its own backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from torchops import transform


class Round(Function):
    @staticmethod
    def forward(ctx, a):
        return a.round()

    @staticmethod
    def backward(ctx, g):
        return g


class ClippedSign(Function):
    @staticmethod
    def forward(ctx, a):
        return a.sign()

    @staticmethod
    def backward(ctx, g):
        return F.hardtanh(g)


class Reverse(Function):
    @staticmethod
    def forward(ctx, a, strength):
        ctx.strength = strength
        return a

    @staticmethod
    def backward(ctx, g):
        return -Reverse.apply(g, 1.0).neg().neg() * ctx.strength, None


class Exp(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a):
        return a.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 2


class FakeQuantise(Function):
    @staticmethod
    def forward(ctx, a, step, top):
        steps = (a / step).round()
        inside = steps.abs() <= top
        ctx.save_for_backward(a, step, steps, inside)
        return steps.clamp(-top, top) * step

    @staticmethod
    def backward(ctx, g):
        a, step, steps, inside = ctx.saved_tensors
        slope = torch.where(inside, steps - a / step, steps.sign())
        return g * inside, g * slope if ctx.needs_input_grad[1] else None, None


class Pair(Function):
    @staticmethod
    def forward(ctx, a, b):
        mask = a > b
        ctx.mark_non_differentiable(mask)
        return a + b, mask, a - b

    @staticmethod
    def backward(ctx, g, _, h):
        return (g * 2 + h).tanh(), None


class InPlace(Function):
    @staticmethod
    def forward(ctx, a):
        ctx.mark_dirty(a)
        return a.floor_()

    @staticmethod
    def backward(ctx, g):
        return g * 3


class Once(Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Cumulative(Function):
    @staticmethod
    def forward(ctx, a):
        return a * 2

    @staticmethod
    def backward(ctx, g):
        return g.cumsum(0)


def without_grad(a, b):
    with torch.no_grad():
        c = Round.apply(a)
    return c * a + b


straight_through = Round.apply
FUNCTIONS = {
    "bound earlier": lambda a, b: straight_through(a) * b,
    "not linear": lambda a, b: ClippedSign.apply(a * b) * b * 3,
    "identity": lambda a, b: Reverse.apply(a, 0.25) * a * b,
    "saved result": lambda a, b: Exp.apply(a) * b,
    "quantise": lambda a, b: FakeQuantise.apply(a, b.abs() / 4, 3) * a,
    "two results": lambda a, b: (p := Pair.apply(a, b))[0] * p[2] + p[1],
    "unused result": lambda a, b: Pair.apply(a, b)[2] * b,
    "in place": lambda a, b: InPlace.apply(Round.apply(a * b)) * a,
    "chained": lambda a, b: Exp.apply(Round.apply(Round.apply(a) + b)),
    "changed later": lambda a, b: Round.apply(c := a * 2).mul_(b) * c.add_(1),
    "once": lambda a, b: Once.apply(a) * b,
    "without grad": without_grad,
}


def leaves(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def gradients(y, args, **options):
    return torch.autograd.grad(y.sin().sum(), args, materialize_grads=True, **options)


def test_straight_through_round(device):
    x = torch.tensor([-1.5, 0.3, 2, 3], device=device, requires_grad=True)
    transform(lambda a: Round.apply(a) * a, x).sum().backward()
    assert_close(x.grad.tolist(), [-3.5, 0.3, 4.0, 6.0])


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients(fn, device):
    args = leaves(device, 50, 50)
    with torch.no_grad():
        assert_close(transform(fn, *args), fn(*args))
    assert_close(gradients(transform(fn, *args), args), gradients(fn(*args), args))


@pytest.mark.parametrize("name", ["saved result", "identity", "quantise"])
def test_second_derivative(name, device):
    def second(fn):
        first = gradients(fn(*args), args, create_graph=True)
        return gradients(first[0] * first[1], args)

    args = leaves(device, 50, 50)
    assert_close(second(torchops.elementwise(FUNCTIONS[name])), second(FUNCTIONS[name]))


def test_half_and_a_changing_number(device):
    def fn(a, k):
        return Reverse.apply(Round.apply(a * 4), k)

    x = torch.randn(50, device=device).bfloat16().requires_grad_()
    for k in (0.5, 2.0):
        assert torch.autograd.grad(transform(fn, x, k).sum(), x)[0].tolist() == [-4 * k] * 50


def test_broadcasting(device):
    args = leaves(device, 7, (5, 7))
    for fn in (FUNCTIONS["quantise"], FUNCTIONS["saved result"], FUNCTIONS["not linear"]):
        assert_close(gradients(transform(fn, *args), args), gradients(fn(*args), args))

    def clipped(a, b):
        return ClippedSign.apply(a) * b

    assert_close(gradients(transform(clipped, *args), args), gradients(clipped(*args), args))


def test_missing_derivatives_are_errors(device):
    (x,) = leaves(device, 9)
    result = transform(Cumulative.apply, x)
    assert_close(result, x * 2)
    with pytest.raises(RuntimeError, match="backward of Cumulative calls cumsum, a reduction"):
        result.sum().backward()
    for fn in (lambda a: Round.apply(a) + a, lambda a: without_grad(a, a)):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            torch.func.jacfwd(torchops.elementwise(fn))(x.detach())
    (first,) = gradients(transform(Once.apply, x), [x], create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.sum().backward()


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, a, b):
        return transform(self.fn, a, b)


@pytest.mark.parametrize("name", ["bound earlier", "quantise", "not linear"])
def test_under_other_systems(name, device):
    fn, args = FUNCTIONS[name], leaves(device, (3, 9), (3, 9))
    wanted, model = gradients(fn(*args), args), Calling(fn)
    plain = tuple(x.detach() for x in args)
    torch.compiler.reset()
    for call in (
        lambda *xs: checkpoint(model, *xs, use_reentrant=False),
        torch.vmap(model),
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.export.export(model, plain).module(),
    ):
        assert_close(gradients(call(*args), args), wanted)
    assert_close(torch.func.grad(lambda *xs: model(*xs).sin().sum(), (0, 1))(*plain), wanted)


class Scheduled(Function):
    strength = 1.0
    forward = staticmethod(lambda ctx, a: a.clone())
    backward = staticmethod(lambda ctx, g: -g * Scheduled.strength)


def test_a_setting_that_changes_before_the_backward(monkeypatch):
    (x,) = leaves("cpu", 3)
    early = transform(Scheduled.apply, x)
    monkeypatch.setattr(Scheduled, "strength", 5.0)
    with pytest.raises(RuntimeError, match="reads Scheduled.strength, which has changed"):
        early.sum().backward()
    transform(Scheduled.apply, x).sum().backward()
    assert x.grad.tolist() == [-5] * 3


class AsksForMode(Function):
    forward = staticmethod(lambda ctx, a: (a * 2, a * 3))
    backward = staticmethod(lambda ctx, g, h: g * (2 if torch.is_grad_enabled() else 3))


class TakesNone(Function):
    forward = staticmethod(lambda ctx, a: ctx.set_materialize_grads(False) or (a * 2, a * 3))
    backward = staticmethod(lambda ctx, g, h: g * 7 if h is None else g + h)


@pytest.mark.parametrize(("function", "why"), [(AsksForMode, "grad mode"), (TakesNone, "None")])
def test_a_backward_that_depends_on_how_it_is_called(function, why):
    with pytest.raises(RuntimeError, match=why):
        transform(lambda a: function.apply(a)[0], *leaves("cpu", 3)).sum().backward()


def test_absent_gradients():
    class Masked(Function):
        forward = staticmethod(lambda ctx, a, b: (a * b, a > b))
        backward = staticmethod(lambda ctx, g, h: (g + h, None))

    a, b = leaves("cpu", 3, 3)
    transform(lambda a, b: Masked.apply(a, b)[0], a, b).sum().backward()
    assert a.grad.tolist() == [1] * 3 and b.grad is None
