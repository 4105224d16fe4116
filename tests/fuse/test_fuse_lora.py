"""Tests nn.fuse on peft's adapters, and on hand-written ones, against the stock model."""

import copy

import pytest
import torch
from helpers.decoders import LAYERS, assert_agree, decoder, outcome, tokens
from helpers.fused_modules import assert_same, count, pair
from torch import nn
from torch.testing import assert_close

from torchops.nn import fuse

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:torchops")

BF16 = torch.bfloat16
ADAPTED = 7 * LAYERS

MOSTLY_LARGE = pytest.mark.parametrize(
    "size", [pytest.param("small", marks=pytest.mark.cpu_stress), "large"], indirect=True
)


def settings(**options):
    return peft.LoraConfig(
        **{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 4} | options
    )


def adapted(model, **options):
    torch.manual_seed(2)
    return peft.get_peft_model(model, settings(**options))


def both(family="llama", device="cpu", dtype=torch.float32, **options):
    stock = adapted(decoder(family, device, dtype), **options)
    return fuse(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("family, layers", [("llama", 7), ("qwen2", 7), ("phi3", 4)])
def test_adapters_join_their_layers_in_either_order(device, size, family, layers, fuses_first):
    options = {"modules_to_save": ["model.norm"]}
    fused, stock = both(family, device, **options)
    fused = adapted(fuse(decoder(family, device)), **options) if fuses_first else fused
    assert_agree(fused, stock)
    assert count(fused, "low-rank adapter") == layers * LAYERS
    assert_agree(*(model.merge_and_unload().requires_grad_() for model in (fused, stock)))


@pytest.mark.parametrize(
    "dtype, autocast, joined",
    [
        (BF16, None, True),
        (BF16, BF16, True),
        (torch.float32, BF16, True),
        (torch.float16, None, False),
    ],
    ids=str,
)
@MOSTLY_LARGE
def test_float32_adapters_keep_their_dtype(device, size, dtype, autocast, joined):
    fused, stock = both("llama", device, dtype)
    exact = outcome(copy.deepcopy(stock).float())
    with torch.autocast(device, autocast, enabled=bool(autocast)):
        ours, theirs = outcome(fused), outcome(stock)
    assert count(fused, "low-rank adapter") == ADAPTED * joined
    for name, wanted in exact.items():
        error, allowed = ((x[name] - wanted).norm() / wanted.norm() for x in (ours, theirs))
        assert ours[name].dtype == theirs[name].dtype and error < 1.5 * allowed + 0.01, name


@pytest.mark.parametrize(
    "options, joined",
    [
        ({"rank_pattern": {"q_proj": 3, "up_proj": 1}, "alpha_pattern": {"k_proj": 9}}, ADAPTED),
        ({"target_modules": ["q_proj", "v_proj"], "use_rslora": True}, 2 * LAYERS),
        ({"use_dora": True}, 0),
    ],
    ids=["ranks and scales", "some layers", "DoRA"],
)
@MOSTLY_LARGE
def test_variants(device, size, options, joined):
    fused, stock = both("qwen2", device, **options)
    assert_agree(fused, stock)
    assert count(fused, "low-rank adapter") == joined


def test_adapters_on_transposed_weights(device, size):
    stock = adapted(decoder("gpt2", device).eval(), fan_in_fan_out=True)
    fused = fuse(copy.deepcopy(stock))
    assert_agree(fused, stock)
    assert count(fused, "low-rank adapter") == 4 * LAYERS


@MOSTLY_LARGE
def test_the_gradient_follows_the_dropout_of_the_forward(device, size):
    """Compares with a finite difference, in which the same seed gives the same masks."""
    fused, stock = both("llama", device, torch.float64, lora_dropout=0.3)
    ids = tokens(device)
    first = fused.model.model.layers[0].self_attn.q_proj

    def loss(seed=5):
        torch.manual_seed(seed)
        return fused(ids).logits.square().mean()

    weight = first.lora_A.default.weight
    (grad,) = torch.autograd.grad(before := loss(), weight)
    assert count(fused, "low-rank adapter") == ADAPTED and before != loss(6)
    losses = []
    for step in (1e-3, -2e-3, 1e-3):
        weight.data += step * grad / grad.norm()
        losses.append(loss())
    assert_close((losses[0] - losses[1]) / 2e-3, grad.norm(), rtol=2e-2, atol=0)
    assert_agree(fused.eval(), stock.eval())


@MOSTLY_LARGE
def test_several_adapters_disabling_and_merging(device, size):
    stock = adapted(decoder("llama", device))
    stock.add_adapter("other", settings(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"]))
    fused, ids = fuse(copy.deepcopy(stock)), tokens(device)

    def assert_same_logits(**options):
        with torch.no_grad():
            assert_close(*(x(ids, **options).logits for x in (fused, stock)), rtol=1e-4, atol=1e-4)

    for active in ("default", "other", ["default", "other"]):
        for model in (fused, stock):
            model.base_model.set_adapter(active)
        assert_agree(fused, stock)
    assert count(fused, "low-rank adapter") == ADAPTED + 2 * LAYERS
    with fused.disable_adapter(), stock.disable_adapter():
        assert_same_logits()
    for change in ("merge_adapter", "unmerge_adapter", "eval"):
        for model in (fused, stock):
            getattr(model, change)()
        assert_same_logits()
    assert_same_logits(adapter_names=["other", "__base__"])
    # A disabled layer that is merged changes its weight in its forward.
    fused.merge_adapter(), stock.merge_adapter()
    with fused.disable_adapter(), stock.disable_adapter():
        assert_same_logits()
    assert_close(fused.state_dict(), stock.state_dict())


@MOSTLY_LARGE
def test_training_generating_and_saving_with_peft(device, size, tmp_path):
    fused, stock = both("llama", device)
    ids = tokens(device)
    for model in (fused, stock):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(ids, labels=ids).loss.backward()
            model(ids.flip(1), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    fused.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(decoder("llama", device), tmp_path)
    assert_close(loaded.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)
    assert torch.equal(
        *(x.eval().generate(ids, max_new_tokens=5, do_sample=False) for x in (fused, loaded))
    )


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 6)
        self.down, self.up = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.randn(2, 6))

    def forward(self, x):
        return 0.5 * (x @ self.down @ self.up) + self.base(x)


@pytest.mark.parametrize("frozen", [None, "down", "up"])
def test_a_hand_written_adapter_and_its_second_derivative(device, size, frozen):
    def penalty(model, x):
        return torch.autograd.grad(
            model(x).square().sum(), [x, model.base.weight], create_graph=True
        )

    fused, stock = pair(Adapted, device, torch.float64)
    for model in (fused, stock) if frozen else ():
        getattr(model, frozen).requires_grad_(False)
    assert_same(fused, stock)
    assert_same(fused, stock, run=penalty)
    assert count(fused, "low-rank adapter") == 1
