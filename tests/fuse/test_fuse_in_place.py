"""Tests models that overwrite the input of a fused layer, each against an unfused copy."""

import copy
import functools

import pytest
import torch
from helpers.decoders import both, tokens
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint

from torchops.nn import fuse

pytestmark = [pytest.mark.filterwarnings("error:torchops"), pytest.mark.usefixtures("size")]

BF16 = torch.bfloat16


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(64) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = RMSNorm(), nn.Linear(64, 64)

    def forward(self, x):
        x += self.linear(self.norm(x))
        x += self.linear(self.norm(x=x))
        return x


def pair(make, device="cpu", dtype=BF16):
    torch.manual_seed(0)
    stock = make().to(device, dtype)
    return fuse(copy.deepcopy(stock)), stock


def leaf(device="cpu", dtype=BF16):
    x = torch.randn(6, 64, generator=torch.Generator().manual_seed(1))
    return x.to(device, dtype).requires_grad_()


def gradients(model, run):
    first = next(model.parameters())
    x = leaf(first.device, first.dtype)
    loss = run(model, x).float().square().sum()
    return torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)


def assert_near(ours, theirs):
    """A norm that saved the overwritten input would be off by over 10%."""
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).float().norm() <= 0.02 * wanted.float().norm()


def checkpointed(model, x, **options):
    return checkpoint.checkpoint(lambda x: model(x * 1), x, use_reentrant=False, **options)


def with_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        return model(x * 1)


def written_without_grad(model, x):
    result = model.norm(x)
    with torch.no_grad():
        x += 1
    return result


SELECTIVE = functools.partial(
    checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)
RUNS = {
    "a result": lambda model, x: model(x * 1),
    "a view": lambda model, x: model(x.repeat(3, 2)[2:8, 32:96]),
    "a frozen input": lambda model, x: model(x.detach().clone()),
    "a leaf": written_without_grad,
    "checkpointing": checkpointed,
    "selective checkpointing": functools.partial(checkpointed, context_fn=SELECTIVE),
    "saved-tensor hooks": with_hooks,
    "vmap": lambda model, x: torch.func.vmap(model)(x * 1),
}


@pytest.mark.parametrize("run", RUNS)
def test_an_in_place_residual(device, run):
    assert_near(*(gradients(model, RUNS[run]) for model in pair(Block, device)))


def test_torch_func_grad():
    def gradient(model):
        return [torch.func.grad(lambda x: model(x * 1).float().square().sum())(leaf())]

    assert_near(*map(gradient, pair(Block)))


class Buffered(torch.autograd.Function):
    """Returns a static buffer, as a callable from torch.cuda.make_graphed_callables does."""

    @staticmethod
    def forward(ctx, x, buffer):
        return buffer.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.detach().clone(),
        lambda x: torch.empty_like(x).copy_(x),
        lambda x: Buffered.apply(x, x.detach().clone()),
    ],
    ids=["a leaf", "filled in place", "from a Function"],
)
def test_a_static_buffer_keeps_its_address(device, make):
    x = make(leaf(device))
    address = x.data_ptr()
    assert pair(Block, device)[0](x).data_ptr() == address


def test_a_numpy_array_still_shares_the_memory():
    x = leaf(dtype=torch.float16) * 1
    array = x.detach().numpy()
    pair(Block, dtype=torch.float16)[0](x)
    assert torch.equal(torch.from_numpy(array), x)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_model_that_does_not_write_copies_nothing(device, family, checkpoints):
    """A tensor that is still copy-on-write was never copied. Some operators copy it by reading."""
    model, _ = both(family, device, BF16)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = []
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            module.register_forward_hook(lambda module, args, result: inputs.append(args[0]))
    ids = tokens(device)
    model(ids, labels=ids).loss.backward()
    assert inputs and all(map(torch._C._is_cow_tensor, inputs))


class GatedByItsInput(nn.Module):
    """Stock torch saves the sigmoid's result, and the norm's float32 copy."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act = nn.Identity(), RMSNorm(), nn.Sigmoid()

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


def test_an_in_place_residual_around_a_gate(device):
    def run(model, x):
        x = x * 1
        return x.add_(model(x))

    fused, stock = pair(GatedByItsInput, device)
    assert type(fused) is not type(stock)
    assert_near(gradients(fused, run), gradients(stock, run))


def test_queries_that_are_written_after_their_rotation(device):
    def gradient(model):
        attention, kept = model.model.layers[0].self_attn, []
        attention.q_proj.register_forward_hook(lambda module, args, q: kept.append(q))
        loss = model(tokens(device), labels=tokens(device)).loss
        kept[0].detach().zero_()
        return torch.autograd.grad(loss, attention.q_proj.weight)

    assert_close(*map(gradient, both("llama", device)), rtol=1e-4, atol=2e-5)


@pytest.mark.cuda
def test_an_in_place_residual_in_a_cuda_graph():
    fused, stock = pair(Block, "cuda")
    graphed = torch.cuda.make_graphed_callables(
        nn.Sequential(nn.Softsign(), fused), (leaf("cuda"),)
    )
    eager = nn.Sequential(nn.Softsign(), stock)
    assert_near(*(gradients(model, lambda model, x: model(x)) for model in (graphed, eager)))
