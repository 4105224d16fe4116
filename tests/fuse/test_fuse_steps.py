"""Tests what nn.fuse finds in hand-written modules, and that it keeps their meaning."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers.fused_modules import assert_same, count, outcome, pair, random_input
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from torchops._codegen import service
from torchops._fuse.steps import plans
from torchops.nn import fuse

pytestmark = pytest.mark.filterwarnings("error:torchops")

BF16 = torch.bfloat16


class Layers(nn.Module):
    """Runs `steps(self, x)`, with these children."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.wide, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)
        self.weight = nn.Parameter(torch.randn(8))
        self.matrix = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.steps(self, x)


def formula_gelu(self, x):
    h = self.a(x)
    inner = torch.sqrt(torch.tensor(2 / torch.pi)) * (h + 0.044715 * torch.pow(h, 3))
    return self.b(0.5 * h * (1 + torch.tanh(inner)))


def packed_gate(self, x):
    gate, up = self.a(x).chunk(2, -1)
    return F.gelu(gate) * up


def modulation(self, x):
    shift, scale, gate = self.wide(x.mean(1)).chunk(3, 1)
    h = F.layer_norm(x, (8,)) * (1 + scale[:, None]) + shift[:, None]
    return x + gate.unsqueeze(1) * self.a(h)


def pre_norm(self, x):
    x = x + self.a(self.norm(x))
    return x + self.c(F.relu(self.b(self.norm(x))))


def post_norm(self, x):
    x = self.norm(x + self.a(x))
    return self.norm(x + self.c(F.gelu(self.b(x)))), x


def interleaved_rotation(self, x):
    batch, length, _ = x.shape
    q = self.a(x).view(batch, length, 2, -1).transpose(1, 2)
    even, odd, (cos, sin) = q[..., ::2], q[..., 1::2], self.weight.view(2, 2, 1, 2)
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def attention(self, x):
    batch, length, width = x.size()
    q, k, v = (
        y.view(batch, length, 2, width // 2).transpose(1, 2) for y in self.wide(x).split(8, 2)
    )
    scores = (q @ k.mT * (1 / math.sqrt(k.size(-1))) + 1).softmax(-1)
    return self.b((scores @ v).transpose(1, 2).contiguous().view(batch, length, width))


def channels_first(self, x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()


def transposed_stream(self, x):
    x = (x.mT @ self.matrix[:5, :5]).mT
    return x + self.a(self.norm(x + self.b(self.norm(x))))


def in_place(self, x):
    h = self.a(x)
    h += x
    h.mul_(self.weight).clamp_(max=1)
    return self.b(F.silu(h, inplace=True))


def transposed_weights(self, x):
    h = torch.addmm(self.weight, x.view(-1, 8), self.matrix).view(*x.shape[:-1], 8)
    return (F.gelu(h) * h) @ self.matrix


# Each of these has the text that `explain` gives for it on large tensors.
FUSED = {
    formula_gelu: "pow",
    lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)): "silu, mul",
    lambda self, x: self.c(torch.mul(self.a(x), torch.sigmoid(self.b(x)))): "computed again",
    lambda self, x: (self.a(x), self.b(x), self.c(x)): "3 products share",
    packed_gate: "gelu, mul",
    modulation: "layer_norm, add, mul",
    pre_norm: "add, layer_norm",
    post_norm: "add, layer_norm",
    interleaved_rotation: "stack",
    attention: "softmax",
    channels_first: "norm (mean",
    transposed_stream: "layer_norm",
    in_place: "clamp",
    transposed_weights: "computed again",
}


def name_of(steps):
    return steps.__name__


@pytest.mark.parametrize("steps", FUSED, ids=name_of)
def test_steps_are_fused_whatever_their_names(device, size, steps):
    fused, stock = pair(lambda: Layers(steps), device)
    assert_same(fused, stock)
    assert not count(fused, "`", "left") and type(fused.norm) is nn.LayerNorm
    assert size == "small" or count(fused, FUSED[steps])
    with torch.inference_mode():
        assert_close(
            *(model(random_input(model)) for model in (fused, stock)), rtol=2e-4, atol=1e-4
        )


@pytest.mark.parametrize("steps", FUSED, ids=name_of)
def test_autocast_gives_the_dtypes_of_stock(device, large, steps):
    def run(model, x):
        with torch.autocast(device, BF16):
            return model(x)

    fused, stock = pair(lambda: Layers(steps), device)
    outcomes = outcome(fused, run=run), outcome(stock, run=run), outcome(stock)
    assert outcomes[0][1] == outcomes[1][1] and not count(fused, "`", "left")
    for ours, theirs, exact in zip(*([*y, *grads] for y, _, grads in outcomes), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.dtype == theirs.dtype
            assert (ours - exact).norm() <= 3 * (theirs - exact).norm() + 0.02 * exact.norm() + 0.01


@pytest.mark.parametrize(
    "steps", [modulation, pre_norm, post_norm, transposed_weights], ids=name_of
)
def test_second_derivatives(device, large, steps):
    def penalty(model, x):
        y = model(x * 1)
        y = y[0] if isinstance(y, tuple) else y
        return torch.autograd.grad(
            y.square().sum(), [x, model.a.weight], create_graph=True, materialize_grads=True
        )

    fused, stock = pair(lambda: Layers(steps), device, torch.float64)
    assert_same(fused, stock, run=penalty)


@pytest.mark.parametrize("frozen", ["a", "b", "c", "norm", ""])
def test_frozen_parts_and_unused_results(device, large, frozen):
    def steps(self, x):
        h = self.norm(x.detach() if frozen else x)
        return self.a(h), F.silu(self.b(h)) * h, self.c(h)

    fused, stock = pair(lambda: Layers(steps), device)
    for model in (fused, stock):
        model.get_submodule(frozen).requires_grad_(False)
    assert_same(fused, stock)
    assert_same(fused, stock, run=lambda model, x: model(x)[0])


def observed_sum(self, x):
    h = x + self.a(x)
    return h, self.b(self.norm(h))


def observed_view(self, x):
    h = (self.a(x) * x).unflatten(-1, (2, 4))
    return h, (h.softmax(-1) * h).flatten(-2)


def observed_product_input(self, x):
    h = F.silu(self.a(x)) * x
    return h, self.b(h) + self.c(h)


def observed_transposed_sum(self, x):
    h = (x.mT * 2).contiguous().mT + self.weight
    return h, self.norm(h)


@pytest.mark.parametrize(
    "steps",
    [observed_sum, observed_view, observed_product_input, observed_transposed_sum],
    ids=name_of,
)
def test_a_returned_intermediate_stays_upstream_of_its_users(device, size, steps):
    def run(model, x):
        h, y = model(x)
        h.register_hook(lambda grad: grad * -2)
        return y, torch.autograd.grad(y.square().sum(), h, retain_graph=True)[0].contiguous()

    assert_same(*pair(lambda: Layers(steps), device), run=run)


def test_a_bias_that_changes_before_the_backward(device, large):
    def run(model, x):
        y = model(x)
        model.a.bias.data += 1
        with torch.no_grad():
            model.a.bias *= 0.5
        return y

    assert_same(*pair(lambda: Layers(formula_gelu), device), run=run)


@pytest.mark.parametrize("steps", [modulation, pre_norm, interleaved_rotation], ids=name_of)
def test_batched_gradients(device, size, steps):
    def jacobians(model):
        x = random_input(model, (2, 2, 8))
        y = model(x)
        rows = torch.eye(y.numel(), device=device).view(-1, *y.shape)
        mapped = torch.func.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(
            rows
        )
        return mapped, torch.autograd.grad(y, [x, model.a.weight], rows, is_grads_batched=True)

    assert_close(*map(jacobians, pair(lambda: Layers(steps), device)), rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("levels", [(1,), (2,), (1, 3)])
def test_batched_gradients_in_the_state_of_a_gpus_autograd_thread(size, levels):
    """That thread gets the older vmap's dispatch key from the caller, but not its level."""

    def gradients(model):
        x = random_input(model, (2, 2, 8))
        y = model(x)
        rows = random_input(model, (*[3] * len(levels), *y.shape)).detach()
        for level in levels:
            rows = torch._add_batch_dim(rows, 0, level)
        with torch._C._IncludeDispatchKeyGuard(torch._C._parse_dispatch_key("VmapMode")):
            found = torch.autograd.grad(y, [x, model.a.weight], rows)
        for level in reversed(levels):
            found = [torch._remove_batch_dim(each, level, 3, 0) for each in found]
        return found

    assert_close(*map(gradients, pair(lambda: Layers(pre_norm), "cpu")), rtol=2e-4, atol=1e-4)


def test_heads_on_a_frozen_input_are_backpropagated_apart(device, large):
    fused, stock = pair(lambda: Layers(lambda self, x: (self.a(x), self.b(x))), device)
    for model in (fused, stock):
        for y in model(random_input(model).detach()):
            y.square().sum().backward()
    assert_close(fused.b.weight.grad, stock.b.weight.grad)


def saved_elements(model, x):
    weights, storages = {p.data_ptr() for p in model.parameters()}, {}

    def note(y):
        if y.numel() >= x.numel() and y.data_ptr() not in weights:
            storages[y.untyped_storage().data_ptr()] = y.numel()
        return y

    with torch.autograd.graph.saved_tensors_hooks(note, lambda y: y):
        result = model(x)
    return result.grad_fn and sum(storages.values()) // x.numel()


def test_a_gated_block_saves_its_sum_and_the_gates_inputs_alone(device, large):
    def block(self, x):
        x = x + x.flip(0)
        h = self.norm(x)
        return x + self.c(F.silu(self.a(h)) * self.b(h))

    fused, stock = pair(lambda: Layers(block), device)
    x = random_input(stock, (4, 16, 8))
    assert (saved_elements(fused, x), saved_elements(stock, x)) == (3, 6)


def dropped(self, x):
    return self.norm(x + F.dropout(self.a(x), 0.5, self.training)), F.dropout(
        x + 9, 0.25, self.training
    ) * 2


def test_dropout(device, large):
    fused, stock = pair(lambda: Layers(dropped), device)
    x = random_input(fused, (64, 32, 8))
    first, second = fused(x)[1], fused(x)[1]
    assert count(fused, "dropout") == 2 and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert_close(first, torch.where(first == 0, 0, (x + 9) * 2 / 0.75))
    assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) * 2 / 0.75)
    assert_same(fused.eval(), stock.eval())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_first_call_repeats_its_dropout(device, size, reentrant):
    def gradient(wrap):
        model = pair(lambda: Layers(dropped), device)[0]
        x = random_input(model)
        torch.manual_seed(3)
        sum(y.square().sum() for y in wrap(model)(x)).backward()
        return x.grad, model.a.weight.grad

    checkpointed = gradient(
        lambda model: functools.partial(checkpoint, model, use_reentrant=reentrant)
    )
    assert_close(checkpointed, gradient(lambda model: model))


def test_new_sizes_need_no_new_trace_or_kernel(device, large, traces, monkeypatch):
    fused, stock = pair(
        lambda: Layers(lambda *a: attention(*a) + interleaved_rotation(*a).sum()), device
    )
    assert_same(fused, stock, (3, 5, 8))
    traces.clear()
    monkeypatch.setattr(plans, "make", None)
    for shape in ((2, 7, 8), (5, 6, 8), (4, 5, 8)):
        assert_same(fused, stock, shape)
    assert not traces and not count(fused, "`", "left")


@pytest.mark.parametrize(
    "shape", [(1, 5, 8), (3, 1, 8), (0, 5, 8), (5, 8), (8,), (2, 2, 3, 8)], ids=str
)
def test_any_shape(device, large, shape):
    fused, stock = pair(lambda: Layers(pre_norm), device)
    assert_same(fused, stock)
    assert_same(fused, stock, shape)


def test_large_angles_keep_the_bits_of_stock(device, large):
    def embedding(self, x):
        angles = 1e5 * x[..., None] * torch.exp(self.weight / 3)
        return angles.sin() * 2 + 1

    fused, stock = pair(lambda: Layers(embedding), device)
    assert_close(fused(random_input(fused)), stock(random_input(stock)), rtol=0, atol=1e-6)


def test_attention_takes_its_operands_without_copies(device, large):
    def steps(self, x):
        q = self.a(x).unflatten(-1, (1, 8)).transpose(1, 2).contiguous()
        bias = (x @ x.mT)[:, None].mT
        return self.b(
            F.scaled_dot_product_attention(q, q * 2, q, attn_mask=bias).transpose(1, 2).flatten(2)
        )

    assert_same(*pair(lambda: Layers(steps), device))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(8),
        lambda: nn.RMSNorm(8),
        lambda: nn.Sequential(
            nn.GroupNorm(1, 5), nn.SiLU(), nn.Conv1d(5, 4, 1), nn.GroupNorm(2, 4)
        ),
        lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
    ],
)
def test_torchs_own_modules(device, large, make):
    fused, stock = pair(make, device)
    assert_same(fused, stock)
    assert count(fused, "norm (") + count(fused, "steps (") and repr(fused) == repr(stock)


@pytest.mark.cuda
def test_a_cuda_graph(large):
    fused, stock = pair(lambda: Layers(pre_norm), "cuda")
    graphed = torch.cuda.make_graphed_callables(
        fused, (random_input(fused),), allow_unused_input=True
    )
    assert_same(graphed, stock)


def test_a_fused_module_inside_a_transform(traces):
    class Activation(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.7 * x)

    act, x = fuse(Activation()), torch.randn(5)
    for _ in range(2):
        assert_close(
            torchops.transform(lambda module, x: module(x) + 1, act, x), Activation()(x) + 1
        )
    assert len(traces) == 1


def test_a_failed_compile_in_the_background_shows_in_the_call(large, monkeypatch):
    def fail(text):
        raise RuntimeError("the compiler failed")

    service.load.cache_clear()
    monkeypatch.setattr(service.cpu, "binary", fail)
    model = fuse(Layers(lambda self, x: (x.exp() * x).tanh().expm1() / x.abs().log1p()))
    with pytest.raises(RuntimeError, match="the compiler failed"):
        model(random_input(model))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Layers(pre_norm) for _ in range(3))

    def forward(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, x)


@pytest.mark.parametrize("skip", ["blocks.1", ["blocks.[1]"], ("*.1", "blocks.1.a")], ids=str)
def test_skip_covers_a_module_and_its_children(large, skip):
    stock = Blocks()
    fused = fuse(copy.deepcopy(stock), skip=skip)
    assert_same(fused, stock)
    assert type(fused.blocks[1]) is Layers and type(fused.blocks[1].norm) is nn.LayerNorm
    assert count(fused, "add, layer_norm") == 2 and count(fused, "skip names it", "left") == 1
    assert_same(fuse(fused), stock)
    assert count(fused, "add, layer_norm") == 3
    assert_same(fuse(fused, skip=skip), stock)
    assert count(fused, "add, layer_norm") == 2


def test_a_parent_does_not_inline_a_skipped_child(large):
    stock = Layers(pre_norm)
    fused = fuse(copy.deepcopy(stock), skip="norm")
    assert_same(fused, stock)
    assert not count(fused, "layer_norm") and count(fused, "which is skipped", "left")


@pytest.mark.parametrize(
    "skip, error, text",
    [
        (["blocks.7"], ValueError, "'blocks.7', which matches no name"),
        (["blocks.0", "norm"], ValueError, r"write '\*.norm' to match 'blocks.0.norm'"),
        ([nn.LayerNorm], TypeError, "skip must be module names"),
        (None, TypeError, "skip must be module names"),
    ],
)
def test_a_bad_skip_changes_nothing(skip, error, text):
    model = Blocks()
    with pytest.raises(error, match=text):
        fuse(model, skip=skip)
    assert type(model.blocks[2]) is Layers and not count(model, "skip", "left")


def test_a_stage_does_not_copy_a_result_that_no_product_reads(device, large):
    class Heads(nn.Module):
        def forward(self, x):
            return (x.transpose(1, 2) * 2 + 1).tanh().exp()

    model, x = fuse(Heads()), torch.randn(2, 3, 4, 8, device=device, requires_grad=True)
    assert "Stage" in model(x).grad_fn.name()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    assert "aten::flatten" not in {event.name for event in profile.events()}
