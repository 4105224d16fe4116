"""Tests which layers nn.to_float8 converts, and whole models that train in float8."""

import copy
import warnings

import pytest
import torch
from helpers.decoders import decoder, outcome, tokens, transformers
from helpers.float8_layers import (
    Block,
    assert_equal,
    converted,
    error,
)
from helpers.sweeps import cases
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import remove_parametrizations

from torchops._float8 import limits
from torchops._fuse import marks
from torchops._ops import scaled_mm
from torchops.nn import explain, fuse, to_float8

pytestmark = pytest.mark.usefixtures("every_call_in_float8")

SMALL = {"vocab_size": 112, "initializer_range": 0.05}


def names(model):
    return {name for name, x in model.named_modules() if marks.kind_of(x) == marks.FLOAT8}


def assert_close_to_stock(found, wanted):
    assert found.keys() == wanted.keys()
    errors = {name: error(found[name].double(), wanted[name].double()) for name in wanted}
    assert all(0 < x < 0.3 for x in errors.values()), errors


@pytest.mark.parametrize("family, device", cases(["llama", "qwen2", "gemma2", "phi3"], ["llama"]))
def test_decoders(family, device, size, multiplied):
    stock = decoder(family, device, torch.bfloat16, **SMALL)
    model = converted(stock, fuses=True)
    assert_close_to_stock(outcome(model), outcome(stock))
    assert len(multiplied) == 3 * len(names(model)) > 0
    report = explain(model)
    assert "2 x gate whose inputs" in report and "1 x loss of" in report
    assert "1 x products of Linear(64, 112): it is the output head" in report
    assert model.generate(tokens(device), max_new_tokens=2, do_sample=False).shape == (2, 11)


@pytest.mark.parametrize("order, device", cases(["before", "after", "alone"], ["after"]))
def test_lora_and_merging(order, device, multiplied):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, copy.deepcopy(settings))

    base = decoder("llama", device, torch.bfloat16, **SMALL)
    stock = adapted(copy.deepcopy(base))
    model = (
        adapted(converted(base, True)) if order == "before" else converted(stock, order != "alone")
    )
    assert all(name.endswith("base_layer") for name in names(model)) and len(names(model)) == 14
    assert_close_to_stock(first := outcome(model), outcome(stock))
    assert len(multiplied) == 2 * 14 - 3
    assert_equal(outcome(model), first)
    assert ("14 x low-rank adapter" in explain(model)) <= (order != "alone")
    model.merge_adapter()
    with torch.no_grad():
        assert error(model(tokens(device)).logits.double(), first["logits"].double()) < 0.2


def test_trainer(tmp_path, device, multiplied):
    pytest.importorskip("accelerate")
    data, losses = [{"input_ids": x, "labels": x} for x in tokens(shape=(4, 9))], []
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=3e-3,
        bf16=True,
        use_cpu=device == "cpu",
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    for model in (stock := decoder(**SMALL), converted(stock, fuses=True)):
        losses.append(transformers.Trainer(model, settings, train_dataset=data).train()[1])
    assert multiplied and losses[0] < 4 and losses[1] == pytest.approx(losses[0], rel=0.02)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.pick = nn.Linear(32, 32)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(32))


def test_what_is_left_alone():
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    left = {
        "it is narrower than 32": nn.Linear(16, 64),
        "its widths are not multiples of 16": nn.Linear(40, 64),
        "its weight is not bfloat16": nn.Linear(64, 64).double(),
        "its class has another forward": Own(64, 64),
        "its parent uses its weight": nn.MultiheadAttention(64, 2),
        "it is a router": Experts(),
        "skip names it": nn.Sequential(nn.Linear(64, 64)),
        "words": nn.Embedding(128, 64),
        "it is the output head": nn.Linear(64, 128),
    }
    model = to_float8(nn.ModuleDict(left), skip="skip*")
    assert names(model) == {f"it is a router.experts.{k}" for k in range(32)}
    assert all(f"): {reason}" in explain(model) for reason in left.keys() - {"words"})
    assert names(to_float8(nn.Sequential(Block(), Block(), nn.Linear(64, 32)))) == {
        f"{k}.{name}" for k in (0, 1) for name in ("gate", "up", "down")
    }
    assert names(to_float8(nn.Sequential(nn.Embedding(64, 96), nn.Linear(96, 64)))) == {"1"}
    assert names(to_float8(nn.Linear(64, 128))) == {""}


def test_skip_is_stated_anew_and_checked():
    model = to_float8(Block(), skip=["up"])
    assert names(model) == {"gate", "down"}
    assert names(to_float8(model, skip="d*")) == {"gate", "up"} and type(model.down) is nn.Linear
    with pytest.raises(ValueError, match="to_float8: skip has 'none'"):
        to_float8(model, skip="none")
    with pytest.raises(TypeError, match="to_float8: model"):
        to_float8(model.state_dict())
    assert names(fuse(model)) == {"gate", "up"}
    with pytest.warns(UserWarning, match="found no Linear"):
        model = to_float8(nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.ReLU()))
    assert explain(model).endswith("alone:\n  1 x products of Sequential: it has no Linear")


def test_parametrizations_come_and_go(multiplied):
    before, after = (
        to_float8(weight_norm(nn.Linear(64, 64))),
        weight_norm(to_float8(nn.Linear(64, 64))),
    )
    for layer in (before, after):
        with pytest.warns(UserWarning, match="found no Linear"):
            assert not names(to_float8(copy.deepcopy(layer), skip="*"))
        assert names(layer) and layer(torch.ones(2, 64)).any()
        assert names(remove_parametrizations(layer, "weight")) and layer(torch.ones(2, 64)).any()
    assert len(multiplied) == 4


def test_a_gpu_without_float8_gets_one_warning(monkeypatch):
    monkeypatch.setattr(scaled_mm, "gpu_of", lambda _: scaled_mm.Gpu((8, 0), (13, 0)))
    limits._check_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not names(to_float8(Block()))
        assert not any(
            limits.pays(torch.device("cuda"), 2**20, (4096, 4096), False) for _ in range(2)
        )
    limits._check_once.cache_clear()
    assert ["compute capability 8.9" in str(x.message) for x in caught] == [True, True]


@pytest.mark.cuda
@pytest.mark.parametrize("fuses", [False, True])
def test_a_gpu_uses_float8_from_the_stated_number_of_tokens(fuses, monkeypatch, multiplied):
    monkeypatch.delenv("TORCHOPS_FLOAT8")
    stock = nn.Sequential(nn.LayerNorm(4096), nn.Linear(4096, 4096), nn.GELU())
    model = converted(stock.to("cuda", torch.bfloat16), fuses)
    fewest = limits.fewest_tokens((4096, 4096), False)
    assert f"from {fewest} tokens on" in explain(model)
    for count in (fewest - 1, fewest, 8, fewest + 3):
        x = torch.randn(count, 4096, device="cuda").bfloat16()
        assert error(model(x).double(), stock(x).double()) < 0.07
    assert [len(multiplied), *(x[0] for x in multiplied)] == [2, fewest, fewest + 3]
