"""Tests linear_cross_entropy and linear_loss against torch in float64."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from helpers.loss_chunks import Spy, chunk_by
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchops import linear_cross_entropy, linear_loss, quantize
from torchops._loss import chunks

F64, BF16, CLASSES = torch.float64, torch.bfloat16, 37


@pytest.fixture(params=["few tokens", "one chunk", "3 chunks", "many padded chunks"])
def chunking(request, monkeypatch):
    """Selects each way to divide 24 tokens into chunks."""
    if request.param != "few tokens":
        chunk_by(monkeypatch, {"one chunk": 24, "3 chunks": 8}.get(request.param, 2))
    if "padded" in request.param:
        monkeypatch.setattr(chunks, "padded_width", lambda weight: (len(weight) + 63) // 64 * 64)


def layer(device, dtype=F64, leading=(2, 12), features=16, classes=CLASSES):
    shapes = ((*leading, features), (classes, features), (classes,))
    tensors = [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    target = torch.randint(classes, leading, device=device)
    target.view(-1)[1::5] = -100
    return *tensors, target


def stock(x, w, target, *, linear_bias=None, softcap=None, **options):
    z = F.linear(x, w, linear_bias)
    z = z if z.dtype == F64 else z.float()
    z = softcap * torch.tanh(z / softcap) if softcap else z
    flat = target.reshape(-1, len(w)) if target.is_floating_point() else target.reshape(-1)
    loss = F.cross_entropy(z.reshape(-1, len(w)), flat, **options)
    return loss.reshape(x.shape[:-1]) if loss.dim() else loss


def outcome(loss, *tensors):
    grad = torch.linspace(0.3, 2, loss.numel()).view(loss.shape).to(loss)
    return loss, *torch.autograd.grad(loss, tensors, grad)


def error(got, exact):
    return ((got.double() - exact).norm() / exact.norm()).item()


OPTIONS = {
    "plain": {},
    "everything": {"label_smoothing": 0.2, "softcap": 1.5, "weight": True, "ignore_index": 3},
    "smoothing": {"label_smoothing": 0.1},
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, chunking, name, reduction):
    x, w, b, target = layer(device)
    options = OPTIONS[name] | {"reduction": reduction, "linear_bias": b}
    if "weight" in options:
        options["weight"] = torch.rand(CLASSES, dtype=F64, device=device)
        target = target.where(target >= 0, 3)
    got, expected = (f(x, w, target, **options) for f in (linear_cross_entropy, stock))
    assert_close(outcome(got, x, w, b), outcome(expected, x, w, b))


def test_probabilities(device, chunking):
    x, w, _, _ = layer(device)
    target = torch.rand(2, 12, CLASSES, dtype=F64, device=device).softmax(-1)
    options = {"weight": target[0, 0], "label_smoothing": 0.1}
    got, expected = (f(x, w, target, **options) for f in (linear_cross_entropy, stock))
    assert_close(outcome(got, x, w), outcome(expected, x, w))


@pytest.mark.parametrize("leading", [(), (0,), (1,), (CLASSES,), (2, 1, 3)])
def test_leading_shapes_and_views(device, leading):
    x, w, _, target = layer(device, leading=leading)
    views = (torch.stack([x, x], -1)[..., 0], w.t().contiguous().t())
    got = linear_cross_entropy(*views, target.int(), reduction="none")
    assert_close(outcome(got, x, w), outcome(stock(x, w, target, reduction="none"), x, w))


@pytest.mark.parametrize("compiles", [False, True])
def test_every_label_ignored(device, chunking, compiles):
    x, w, b, target = layer(device)
    fn = linear_cross_entropy
    fn = torch.compile(fn, fullgraph=True, backend="aot_eager") if compiles else fn
    loss, *grads = outcome(fn(x, w, target.fill_(-100), linear_bias=b), x, w, b)
    assert loss.isnan() and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("label", [CLASSES, CLASSES + 2, -1, 2**40])
def test_a_label_out_of_range(device, chunking, label):
    x, w, _, target = layer(device)
    target[0, 0], weight = label, torch.ones(CLASSES, dtype=F64, device=device)
    if device == "cpu":
        with pytest.raises(IndexError, match=f"target must lie from 0 to 36 .* got {label}"):
            linear_cross_entropy(x, w, target, weight=weight)
    else:
        assert linear_cross_entropy(x, w, target, weight=weight).isnan()


def test_tied_weights_accumulation_and_a_second_backward(device, chunking):
    _, w, _, target = layer(device)
    ids = torch.randint(CLASSES, target.shape, device=device)
    grads = []
    for fn in (linear_cross_entropy, stock):
        w.grad = None
        loss = fn(F.embedding(ids, w), w, target)
        loss *= 3
        loss.backward(retain_graph=True)
        (loss / 7).backward()
        fn(F.embedding(ids.flip(0), w), w, target).backward()
        grads.append(w.grad)
    assert_close(*grads)


def test_a_second_derivative(device, chunking):
    _, w, _, target = layer(device)
    results = []
    for fn in (linear_cross_entropy, stock):
        (grad,) = torch.autograd.grad(fn(w[:24].view(2, 12, 16), w, target), w, create_graph=True)
        results.append((grad, *torch.autograd.grad(grad.square().sum(), w)))
    assert_close(*results)


def test_torch_func_and_inference_mode(device):
    x, w, _, target = layer(device)
    each = (
        torch.func.vmap(torch.func.grad(f, 1), (0, None, 0)) for f in (linear_cross_entropy, stock)
    )
    assert_close(*(f(x, w, target) for f in each))
    with torch.inference_mode():
        assert_close(linear_cross_entropy(x * 1, w, target), stock(x, w, target))


@pytest.mark.parametrize(
    ("trains", "reduction", "products"),
    [("xw", "mean", 3), ("x", "mean", 2), ("", "mean", 1), ("xw", "none", 3.5)],
)
def test_multiplications_and_largest_tensor_are_as_planned(
    device, monkeypatch, trains, reduction, products
):
    chunk_by(monkeypatch, 256)
    x, w, _, target = layer(device, torch.float32, (1024,), 8, 64)
    w.requires_grad_("w" in trains)
    target = target.abs().clamp(max=63).where(torch.arange(1024, device=device) % 2 == 0, -100)
    with Spy() as spy, torch.set_grad_enabled(bool(trains)):
        loss = linear_cross_entropy(x, w, target, reduction=reduction)
        if trains:
            loss.sum().backward()
    assert (spy.work, spy.largest) == (products * 512 * 8 * 64, 256 * 64)


@pytest.mark.parametrize("tokens", [4 * 128, 64 * 128])
def test_the_error_does_not_grow_with_the_chunk_count_and_runs_are_deterministic(
    device, monkeypatch, tokens
):
    chunk_by(monkeypatch, 128)
    x, w, _, target = layer(device, BF16, (tokens,), 32, 200)
    wide = [each.detach().double().requires_grad_() for each in (x, w)]
    exact = outcome(stock(*wide, target), *wide)
    got, again = (outcome(linear_cross_entropy(x, w, target), x, w) for _ in range(2))
    assert [each.dtype for each in got] == [torch.float32, BF16, BF16]
    assert max(map(error, got, exact)) < 0.005
    assert_close(got, again, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_autocast_with_a_loss_scale(device, monkeypatch, dtype):
    """Without the scale, these gradients of the logits would be 0 in float16."""
    chunk_by(monkeypatch, 8)
    x, w, b, target = layer(device, torch.float32)
    weight = torch.full((CLASSES,), 1e-8, device=device)
    options = {"linear_bias": b, "weight": weight, "reduction": "sum"}
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
    with torch.autocast(device, dtype):
        loss = linear_cross_entropy(x, w, target, **options)
    got = torch.autograd.grad(scaler.scale(loss), (x, w, b))
    exact = torch.autograd.grad(stock(x, w, target, **options) * 2.0**30, (x, w, b))
    assert {each.dtype for each in (loss, *got)} == {torch.float32}
    assert max(map(error, got, exact)) < 2 * torch.finfo(dtype).eps


def distilled(logits, teacher, mask, prior, temperature):
    student = ((logits + prior) / temperature).log_softmax(-1)
    return (teacher * (teacher.log() - student)).sum(-1) * mask


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_formula(device, chunking, reduction):
    x, w, b, target = layer(device)
    teacher = torch.rand(2, 12, CLASSES, dtype=F64, device=device).softmax(-1)
    args = (teacher, target > 9, teacher[0, 0], 2.0)
    got = linear_loss(distilled, x, w, *args, linear_bias=b, reduction=reduction)
    expected = distilled(F.linear(x, w, b), *args)
    expected = expected.mean() if reduction == "mean" else expected
    assert_close(outcome(got, x, w, b), outcome(expected, x, w, b))


def test_as_many_tokens_as_classes(device, monkeypatch):
    class Weighted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("own", torch.rand(24, dtype=F64, device=device))

        def forward(self, logits, shared):
            return (logits * self.own + shared).square().sum(-1, keepdim=True)

    chunk_by(monkeypatch, 8)
    (x, w, _, _), fn = layer(device, classes=24), Weighted()
    got = linear_loss(fn, x, w, fn.own.flip(0))
    assert_close(outcome(got, x, w), outcome(fn(F.linear(x, w), fn.own.flip(0)).mean(), x, w))


def test_a_metric_has_no_gradient(device):
    x, w, _, target = layer(device)
    hits = linear_loss(lambda z, t: z.max(-1).indices == t, x, w, target, reduction="none")
    assert torch.equal(hits, F.linear(x, w).argmax(-1) == target)


def test_each_chunk_has_its_own_random_bits(device, monkeypatch):
    chunk_by(monkeypatch, 8)
    x = torch.ones(24, 1, dtype=F64, device=device, requires_grad=True)
    w = torch.rand(CLASSES, 1, dtype=F64, device=device)
    losses = linear_loss(lambda z: F.dropout(z).sum(-1), x, w, reduction="none")
    assert len(losses.unique()) == 24
    assert_close(torch.autograd.grad(losses.sum(), x)[0].view(-1), losses.detach())


REFUSED = {
    "one value for each of 24 rows": lambda x, w, t: linear_loss(torch.exp, x, w),
    "one tensor": lambda x, w, t: linear_loss(lambda z: torch.var_mean(z, -1), x, w),
    "different tokens": lambda x, w, t: linear_loss(lambda z, t: z.sum(-1) / t.sum(-1), x, w, t),
    "requires grad": lambda x, w, t: linear_loss(lambda z, y: z.sum(-1) * y.sum(-1), x, w, x),
    "quantises": lambda x, w, t: linear_loss(
        lambda z: z.sum(-1) * quantize(z.float(), "fp8").scale.squeeze(-1), x, w
    ),
    r"args\[0\] must hold": lambda x, w, t: linear_loss(torch.mul, x, w, t[0]),
    "target must have shape": lambda x, w, t: linear_cross_entropy(x, w, t.t()),
    "linear_weight must be": lambda x, w, t: linear_cross_entropy(x, w.t(), t),
    "linear_bias must have": lambda x, w, t: linear_cross_entropy(x, w, t, linear_bias=w[0]),
    "weight gets no gradient": lambda x, w, t: linear_cross_entropy(x, w, t, weight=w[:, 0]),
    "reduction must be": lambda x, w, t: linear_cross_entropy(x, w, t, reduction="max"),
    "label_smoothing": lambda x, w, t: linear_cross_entropy(x, w, t, label_smoothing=2),
    "softcap": lambda x, w, t: linear_cross_entropy(x, w, t, softcap=math.nan),
    "input's dtype": lambda x, w, t: linear_cross_entropy(x, w.float(), t),
    "input's device": lambda x, w, t: linear_cross_entropy(x, w, t.to("meta")),
    "target must be a tensor": lambda x, w, t: linear_cross_entropy(x, w, [1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    x, w, _, target = layer("cpu")
    kind = TypeError if "dtype" in message or "a tensor" in message else ValueError
    with pytest.raises(kind, match=message):
        REFUSED[message](x, w, target)


def both_losses(x, w, b, target):
    tokens = linear_loss(lambda z, t: z.logsumexp(-1) * (t > 0), x, w, target, reduction="none")
    return linear_cross_entropy(x, w, target, linear_bias=b, softcap=3.0) + tokens.square().sum()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_once_for_every_length(device, monkeypatch, backend):
    chunk_by(monkeypatch, 8)
    torch.compiler.reset()
    compiled = torch.compile(both_losses, fullgraph=True, dynamic=True, backend=backend)
    for length in (12, 21):
        *tensors, target = layer(device, leading=(2, length))
        with torch.compiler.set_stance("default" if length == 12 else "fail_on_recompile"):
            got = outcome(compiled(*tensors, target), *tensors)
        assert_close(got, outcome(both_losses(*tensors, target), *tensors))


class Losses(torch.nn.Module):
    def forward(self, x, w, b, target):
        return both_losses(x, w, b, target)


def test_exported(device):
    *tensors, target = layer(device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Losses(), (*tensors, target)), file)
    got = torch.export.load(file).module()(*tensors, target)
    assert_close(outcome(got, *tensors), outcome(both_losses(*tensors, target), *tensors))


def test_forward_mode_and_compiled_torch_func(device, monkeypatch):
    chunk_by(monkeypatch, 8)
    x, w, _, target = (each.detach() for each in layer(device))
    ours, theirs = (lambda x, f=f: f(x, w, target) for f in (linear_cross_entropy, stock))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.flip(0))
        assert_close(*(forward_ad.unpack_dual(f(dual)).tangent for f in (ours, theirs)))
    compiled = torch.compile(torch.func.grad(ours), backend="aot_eager")
    assert_close(compiled(x), torch.func.grad(theirs)(x))


def test_an_export_refuses_forward_mode(device):
    x, *rest = (each.detach() for each in layer(device))
    exported = torch.export.export(Losses(), (x, *rest)).module()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: exported(x, *rest), (x,), (x,))
    with pytest.raises(RuntimeError, match="no forward-mode derivative"), forward_ad.dual_level():
        exported(forward_ad.make_dual(x, x), *rest)


def test_opcheck(device):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * op.name().startswith("torchops::_token_losses"))
            return op(*args, **(kwargs or {}))

    *tensors, target = layer(device)
    exported = torch.export.export(Losses(), (*tensors, target)).module()
    with Record():
        exported(*tensors, target).backward()
    assert len({op for op, _ in calls}) == 2
    for op, args in calls:
        is_forward = op is torch.ops.torchops._token_losses.default
        leaves = [x.detach().requires_grad_(is_forward) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(op, leaves)


@pytest.mark.cuda
def test_captured_in_a_cuda_graph():
    x, w, _, target = layer("cuda", torch.float32, (600,))

    def step():
        return outcome(linear_cross_entropy(x, w, target, reduction="sum"), x, w)

    def captured():
        loss = linear_cross_entropy(x, w, target, reduction="sum")
        return loss, *torch.autograd.grad(loss * 0.3, (x, w))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured()
    with torch.cuda.graph(graph, stream=stream):
        got = captured()
    target.copy_(target.roll(2))
    graph.replay()
    assert_close(got, step(), rtol=1e-4, atol=1e-4)
