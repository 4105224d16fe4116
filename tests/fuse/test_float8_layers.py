"""Tests the values and gradients of float8 layers, alone and fused."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers.float8_layers import (
    WIDTH,
    Block,
    assert_equal,
    assert_near,
    converted,
    error,
    exact,
    gradient_like,
    outcome,
)
from helpers.sweeps import cases
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torchops._float8 import encoding
from torchops.nn import explain, fuse, to_float8

pytestmark = pytest.mark.usefixtures("every_call_in_float8")

# One product of two e4m3 operands is 3.7% off, and a gated MLP's gradients pass through three.
ONE_PRODUCT, MLP = 0.05, 0.11
FUSES = pytest.mark.parametrize("fuses", [False, True], ids=["alone", "fused"])


def layer(device, dtype=torch.bfloat16, bias=True):
    return nn.Linear(WIDTH, 96, bias).to(device, dtype)


def block(device, dtype=torch.bfloat16, bias=False):
    return Block(bias).to(device, dtype)


def tokens(device, *shape):
    return torch.randn(*(shape or (3, 16)), WIDTH).bfloat16().to(device)


def rounded(x):
    """The recipe in float64: e4m3 under a power of two for each row."""
    scale = (x.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


@pytest.mark.parametrize(
    "dtype, device", cases([torch.float32, torch.bfloat16, torch.float16], [torch.float32])
)
def test_the_three_products_are_those_of_the_rounded_operands(dtype, device):
    stock, x = layer(device, dtype), tokens(device, 48).to(dtype)
    found, dy = outcome(converted(stock), x), gradient_like(stock(x)).double()
    x, w, b = x.double(), stock.weight.detach().double(), stock.bias.detach().double()
    wanted = {
        "y": rounded(x) @ rounded(w).T + b,
        "dx": rounded(dy) @ rounded(w.T).T,
        "weight": rounded(dy).T @ rounded(x),
        "bias": dy.sum(0),
    }
    assert_near(found, wanted, max(torch.finfo(dtype).eps, 5e-4))


@pytest.mark.parametrize("shape", [(1,), (15,), (33,), (3, 11), (2, 1, 64), (5, 100)], ids=str)
def test_any_number_of_tokens(shape, device, multiplied):
    stock, x = layer(device), tokens(device, *shape)
    # Memory that held NaN shows whether the padding is written.
    torch.full((2**16,), 255, dtype=torch.uint8, device=device)
    assert_near(outcome(converted(stock), x), exact(stock, x), 1.3 * ONE_PRODUCT)
    assert len(multiplied) == 3


@FUSES
def test_no_tokens_and_other_layouts(fuses, device):
    stock = block(device)
    model, x = converted(stock, fuses), tokens(device, 4, 24)
    assert outcome(model, x[:0])["up.weight"].count_nonzero() == 0
    for view in (x.transpose(0, 1), x[:, 1::2], x[:1].expand(3, -1, -1), x[0, 0]):
        assert_near(outcome(model, view), exact(stock, view), 1.5 * MLP)


OUTLIERS = {"token": (5, ...), "channel": (..., 7), "element": (5, 7)}


@pytest.mark.parametrize("side", ["input", "gradient"])
@pytest.mark.parametrize("where", OUTLIERS)
def test_outliers_cost_the_other_values_no_precision(where, side, device):
    stock, x = layer(device, bias=False), tokens(device, 128)
    dy = gradient_like(stock(x))
    (x if side == "input" else dy)[OUTLIERS[where]] *= 2**12
    found, wanted = outcome(converted(stock), x, dy), exact(stock, x, dy)
    assert_near(found, wanted, 1.6 * ONE_PRODUCT)
    for name, others in (
        ("y", (slice(6, None),)),
        ("dx", (slice(6, None),)),
        ("weight", (slice(8, None),) * 2),
    ):
        assert error(found[name][others], wanted[name][others]) < 1.6 * ONE_PRODUCT, name


@FUSES
@pytest.mark.parametrize("side", ["input", "gradient"])
def test_a_huge_element_leaves_the_rest_of_the_weights_gradient(side, fuses, device):
    stock, x = nn.Sequential(nn.ReLU(), layer(device, bias=False)), tokens(device, 128)
    dy = gradient_like(stock(x))
    (x if side == "input" else dy)[5] = 0
    (x if side == "input" else dy)[5, 7] = 1e7
    found, wanted = (
        each["1.weight"][8:, 8:]
        for each in (outcome(converted(stock, fuses), x, dy), exact(stock, x, dy))
    )
    assert error(found, wanted) < ONE_PRODUCT


def test_an_outlying_token_changes_no_bit_of_another(device):
    model, x = converted(block(device), True), tokens(device, 48)
    wanted = model(x)
    x[0] *= 1e30
    assert torch.equal(model(x)[1:], wanted[1:])


@FUSES
@pytest.mark.parametrize("factor", [2.0**-70, 2.0**50])
def test_gradients_of_any_size_beside_zeros(factor, fuses, device):
    model, x = converted(block(device), fuses), tokens(device)
    dy = gradient_like(x)
    x[0], dy[1] = 0, 0
    found, wanted = outcome(model, x, dy * factor), outcome(model, x, dy)
    assert_equal({k: v / (1 if k == "y" else factor) for k, v in found.items()}, wanted)
    assert_near(wanted, exact(block_like(model), x, dy), MLP)


def block_like(model):
    stock = Block(model.up.bias is not None).to(model.up.weight)
    stock.load_state_dict(model.state_dict())
    return stock


@FUSES
def test_a_weight_of_zeros_gets_its_gradient(fuses, device):
    stock, x = block(device), tokens(device)
    nn.init.zeros_(stock.down.weight)
    found = outcome(converted(stock, fuses), x)
    assert torch.equal(found["y"], x.double()) and not found["up.weight"].any()
    assert error(found["down.weight"], exact(stock, x)["down.weight"]) < MLP


@FUSES
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_are_seen(value, fuses, device):
    model, x = converted(block(device), fuses), tokens(device)
    bad = x.clone()
    bad[1, 2, 3] = value
    for found in (outcome(model, bad), outcome(model, x, bad)):
        assert all(not found[name].isfinite().all() for name in found.keys() - {"y"})
        assert found["y"][0].isfinite().all() and found["dx"][0].isfinite().all()
    model.up.weight.data[1, 2] = value
    assert not outcome(model, x)["y"].isfinite().any()


class Gelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Halves(Gelu):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 192, bias=False)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Pole(Gelu):
    """A root can have an infinite derivative where float8 rounds its operand to zero."""

    def forward(self, x):
        return self.down((self.up(x).square() + 1).sqrt())


class Shared(nn.Module):
    """One input goes to two float8 layers, to a narrow one and to the caller."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, n) for n in (WIDTH, WIDTH, 1))

    def forward(self, x):
        h = x * x.sigmoid()
        return self.a(h) + self.b(h) * 2.0**-20 + self.c(h) + h


class Sum(Gelu):
    """The kernel's backward passes its gradient on unchanged."""

    def __init__(self):
        super().__init__()
        self.other, self.last = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)

    def forward(self, x):
        h = self.up(x) + self.other(x)
        return self.down(h) + self.last(h)


# Each comes with whether it has a gate. With None, it has one only if the biases join its kernel.
MODULES = {
    "gated": (Block, True),
    "with biases": (lambda: Block(True), None),
    "gelu": (Gelu, None),
    "halves": (Halves, True),
    "pole": (Pole, False),
    "shared": (Shared, False),
    "sum": (Sum, None),
}


@pytest.mark.parametrize("name, device", cases(MODULES, ["gated", "gelu", "shared", "sum"]))
def test_fused_modules(name, device, size, multiplied):
    (make, has_gate), x = MODULES[name], tokens(device, 3, 23)
    stock = make().to(device, torch.bfloat16)
    model = converted(stock, fuses=True)
    assert_near(outcome(model, x), wanted := exact(stock, x), MLP)
    layers = sum(isinstance(x, nn.Linear) and x.out_features > 1 for x in stock.modules())
    assert len(multiplied) == 3 * layers
    moves_biases = size == "large"
    assert ("gate whose inputs" in explain(model)) == (
        has_gate or (has_gate is None and moves_biases)
    )
    with torch.inference_mode():
        assert error(model(x).double(), wanted["y"]) < MLP


@pytest.mark.parametrize("frozen", ["gate", "down", "norm gate up", "gate up down"])
def test_some_layers_frozen(frozen, device):
    stock, x = block(device), tokens(device)
    for name in frozen.split():
        getattr(stock, name).requires_grad_(False)
    model = converted(stock, fuses=True)
    assert_near(first := outcome(model, x), exact(stock, x), MLP)
    assert_equal(outcome(model, x), first)
    model.requires_grad_(True)
    assert_near(outcome(model, x), exact(stock.requires_grad_(True), x), MLP)


def test_a_large_bias_costs_a_gate_no_precision(device, size):
    class Shifted(Gelu):
        def forward(self, x):
            return self.down(F.silu(self.up(x) - 10))

    stock, x = Shifted().to(device), tokens(device)
    stock.up.bias.data += 10
    assert_near(outcome(converted(stock, True), x), exact(stock, x), MLP)


def test_either_order_and_twice_and_after_a_call(device):
    stock, x = block(device), tokens(device)
    wanted, model = outcome(converted(stock, True), x), fuse(copy.deepcopy(stock))
    before = outcome(model, x)
    assert_equal(outcome(to_float8(to_float8(model)), x), wanted)
    assert_equal(outcome(fuse(copy.deepcopy(stock)), x), before)
    assert_equal(outcome(copy.deepcopy(model), x), wanted)
    assert_equal(outcome(pickle.loads(pickle.dumps(model)), x), wanted)
    assert_equal(model.state_dict(), stock.state_dict())
    assert not torch.equal(before["y"], wanted["y"])


@FUSES
def test_the_backward_keeps_float8(fuses, device):
    model, x, saved = converted(block(device), fuses), tokens(device, 128).requires_grad_(), []
    model(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        model(x)
    wide = [y for y in saved if y.numel() == 128 * 96]
    in_float8 = sum(y.dtype == torch.float8_e4m3fn for y in wide)
    assert (len(wide), in_float8) == ((2, 2) if fuses else (4, 1))


@FUSES
def test_layers_that_share_an_input_encode_it_once(fuses, device, monkeypatch):
    model, x, calls, run = converted(block(device), fuses), tokens(device), [], encoding.Call.run
    monkeypatch.setattr(encoding.Call, "run", lambda call: calls.append(1) or run(call))
    y = model(x)
    assert len(calls) == 2
    y.sum().backward()
    # Fused, the passes are the last gradient's, the gate's and the norm's.
    assert len(calls) == 2 + 3


def test_an_input_that_is_changed_between_two_layers(device):
    model = converted(block(device))
    h = tokens(device).requires_grad_() * 1
    model.gate(h)
    assert torch.equal(model.up(h.mul_(-1)), -model.up(-h))
    for zero in (lambda h: h.data.zero_(), lambda h: setattr(h, "data", 0 * h.data)):
        model.gate(h := tokens(device).requires_grad_() * 1)
        zero(h)
        assert not model.up(h).any()
    model.up(tokens(device).requires_grad_()).relu_().sum().backward()


@FUSES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_over_float32_weights(dtype, fuses, device, multiplied):
    stock, x = block(device, torch.float32, bias=True), tokens(device)
    model = converted(stock, fuses)
    with torch.autocast(device, dtype):
        assert model.up(x).dtype == dtype
    found = outcome(model, x, call=torch.autocast(device, dtype)(model.__call__))
    assert_near(found, exact(stock, x), MLP)
    assert len(multiplied) == 1 + 9


@FUSES
def test_accumulation_checkpointing_and_a_retained_graph(fuses, device):
    model, x = converted(block(device), fuses), tokens(device)
    wanted = outcome(model, x)
    for is_reentrant in (False, True):
        call = lambda x, how=is_reentrant: checkpoint(model, x, use_reentrant=how)  # noqa: E731
        assert_equal(outcome(model, x, call=call), wanted)
    model.zero_grad()
    y = model(x)
    for _ in range(2):
        y.backward(gradient_like(y), retain_graph=True)
    assert_equal(model.up.weight.grad.double(), 2 * wanted["up.weight"])


@FUSES
def test_batched_gradients_and_no_second_derivative(fuses, device):
    model, x = converted(block(device, bias=True), fuses), tokens(device).requires_grad_()
    y, inputs = model(x), (x, model.up.weight, model.up.bias)
    dys = torch.stack([gradient_like(y), torch.randn_like(y)])
    found = torch.autograd.grad(y, inputs, dys, retain_graph=True, is_grads_batched=True)
    for at, dy in enumerate(dys):
        for one, each in zip(
            torch.autograd.grad(y, inputs, dy, retain_graph=True), found, strict=True
        ):
            assert error(each[at].double(), one.double()) < ONE_PRODUCT
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y, x, dys[0], create_graph=True)


def test_hooks_modes_and_skips_keep_float8(device, multiplied):
    stock, x = block(device), tokens(device)
    hooked, skipped = converted(stock, True), fuse(converted(stock), skip="up")
    hooked.gate.register_full_backward_hook(lambda *_: None)
    for model in (hooked, skipped):
        assert_near(outcome(model, x), exact(stock, x), MLP)
    with FlopCounterMode(display=False):
        found = outcome(converted(stock, True), x)
    with torch.autograd.set_detect_anomaly(True):
        assert_near(outcome(converted(stock, True), x), found, MLP)
    assert len(multiplied) == 4 * 9


def test_other_calls_are_those_of_stock_torch(device):
    stock, x = layer(device), tokens(device)
    model = converted(stock)
    assert torch.equal(torch.vmap(model)(x), torch.vmap(stock)(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), stock(x))
    for wrong in (x[..., 1:], x.float()):
        with pytest.raises(RuntimeError, match="shapes|dtype"):
            model(wrong)
    assert torch.equal(model.double()(x.double()), stock.double()(x.double()))


def refilled(weight, values):
    for size in (0, weight.nbytes):
        weight.untyped_storage().resize_(size)
    weight.data.copy_(values)


WRITES = {
    "in place": lambda w: w.neg_(),
    "through data": lambda w: w.data.neg_(),
    "new data": lambda w: setattr(w, "data", -w.data),
    "a view": lambda w: w.detach().view(-1)[:].neg_(),
    "freed and filled": lambda w: refilled(w, -w),
    "DLPack": lambda w: torch.from_dlpack(w.detach()).neg_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_frozen_weight_is_never_stale(write, device):
    model, x = converted(layer(device, bias=False).requires_grad_(False)), tokens(device)
    first = outcome(model, x)
    assert_equal(outcome(model, x), first)
    WRITES[write](model.weight)
    assert_equal(outcome(model, x), {name: -value for name, value in first.items()})


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_frozen_weights_copy_follows_writes_that_the_host_cannot_see(dtype):
    model, x = converted(layer("cuda", dtype, False).requires_grad_(False)), tokens("cuda")
    values = model.weight.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        model.weight.copy_(values)
    first = outcome(model, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_equal(outcome(model, x), first)
    called = {event.name for event in profile.events()}
    assert "torchops::transform" in called and "torchops::quantize" not in called

    for change in (
        lambda: values[3, 5].fill_(448),
        lambda: values[4].copy_(values[4].roll(8)),
        lambda: values[5:9].zero_(),
        lambda: values.normal_().mul_(torch.logspace(-4, 3, 96, device="cuda")[:, None]),
        lambda: values[2, 2].fill_(torch.inf),
    ):
        change()
        graph.replay()
        assert_equal(outcome(model, x), outcome(copy.deepcopy(model), x), equal_nan=True)


def test_frozen_weights_that_share_memory(device):
    both = torch.randn(2, 96, WIDTH, device=device).bfloat16()
    models, x = [converted(layer(device, bias=False)) for _ in both], tokens(device)
    for model, weight in zip(models, both, strict=True):
        model.weight = nn.Parameter(weight, requires_grad=False)
    before = [model(x) for model in 2 * models]
    both.neg_()
    assert_equal([-model(x) for model in 2 * models], before)


def test_a_frozen_weight_under_an_array():
    model, x = converted(layer("cpu", torch.float32, False).requires_grad_(False)), tokens("cpu")
    array = model.weight.numpy()
    before = [model(x.float()) for _ in range(3)]
    array *= -1
    assert_equal(model(x.float()), -before[0])


@pytest.mark.cuda
@FUSES
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_cuda_graph_sees_new_inputs_and_weights(is_frozen, fuses):
    model, x = converted(block("cuda"), fuses), tokens("cuda", 3, 23).requires_grad_()
    model.up.requires_grad_(not is_frozen)
    inputs, dy = (x, model.gate.weight), gradient_like(x)

    def step():
        return (y := model(x)).detach(), *torch.autograd.grad(y, inputs, dy)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.up.weight.data.mul_(-3)
        found = step()
    for _ in range(3):
        x.data.normal_()
        graph.replay()
        assert_equal(step(), found)


@pytest.mark.parametrize("backend, device", cases(["aot_eager", "inductor"], ["aot_eager"]))
def test_compiled(backend, device, multiplied):
    stock = block(device, bias=True)
    stock.gate.requires_grad_(False)
    model = converted(stock, fuses=True)
    torch.compiler.reset()
    call = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for count in (23, 32):
        x = tokens(device, 3, count)
        assert_near(outcome(model, x, call=call), exact(stock, x), MLP)
    assert len(multiplied) == 2 * 8


def test_opcheck(device):
    ops, stock, x = torch.ops.torchops, layer(device), tokens(device, 3, 11)
    torch.library.opcheck(ops._float8_encode, (x,), test_utils=("test_faketensor",))
    data, scale = ops._float8_encode(x)
    args = (x.requires_grad_(), stock.weight, stock.bias, data, scale, False, x.dtype)
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(ops._float8_linear, args, test_utils=checks)
    args = (stock(x).detach(), stock.weight.detach(), data, scale, False, x.dtype)
    torch.library.opcheck(ops._float8_linear_backward, args, test_utils=checks)
