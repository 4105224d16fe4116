"""Tests models after nn.quantize, against dense models with the decoded weights."""

import copy
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from helpers.decoders import outcome, tokens
from helpers.quantized_models import (
    assert_same_weights,
    logits,
    model_of,
    quantized_and_dense,
    quantized_names,
)
from helpers.sweeps import cases
from torch import nn
from torch.testing import assert_close

import torchops
from torchops.nn import explain, fuse, quantize, to_float8

peft = pytest.importorskip("peft")

# Each format has the relative error of a normal weight, with some room.
ERRORS = {"fp8": 0.03, "fp8_e5m2": 0.06, "int8": 0.01, "int4": 0.12, "uint4": 0.11, "uint8": 0.01}
ERRORS |= {"mxfp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.11}
F32, CLOSE = torch.float32, {"rtol": 1e-4, "atol": 2e-5}


def dense_bytes_saved(model, shapes):
    """Returns the bytes of the plain float tensors of these shapes that a forward saves."""
    saved, ids = [], tokens(model.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(ids, labels=ids)
    plain = (x for x in saved if type(x) is torch.Tensor and x.is_floating_point())
    return sum(x.nbytes for x in plain if tuple(x.shape) in shapes)


@pytest.mark.parametrize("format, device", cases(ERRORS, ["int4", "nvfp4"]))
def test_a_model_computes_with_the_decoded_weights(format, device):
    stock = model_of("qwen2", device)
    model, dense = quantized_and_dense(stock, format)
    assert len(quantized_names(model)) == 14 and "it is the output head" in explain(model)
    for name in quantized_names(model):
        found, wanted = (x.get_parameter(name).float() for x in (dense, stock))
        assert 0 < (found - wanted).norm() < ERRORS[format] * wanted.norm()
    assert_close(logits(model), logits(dense), rtol=0.02, atol=0.05)
    with torch.inference_mode():
        generated = (x.float().generate(tokens(device), max_new_tokens=3) for x in (model, dense))
        assert next(generated).shape == next(generated).shape == (2, 12)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family, device", cases(["qwen3_moe", "gpt_oss"], ["qwen3_moe"]))
def test_stacked_experts(family, implementation, device):
    stock = model_of(family, device, F32, experts_implementation=implementation)
    model, dense = quantized_and_dense(stock, "int4", block=32)
    assert sum("experts" in name for name in quantized_names(model)) == 4
    for name in quantized_names(model):
        wanted = stock.get_parameter(name)
        assert (dense.get_parameter(name) - wanted).norm() < 0.12 * wanted.norm()
    assert_close(outcome(model), outcome(dense), **CLOSE)
    shapes = {tuple(x.shape) for p in dense.parameters() if p.dim() == 3 for x in (p, p.mT, p[0])}
    assert dense_bytes_saved(model, shapes) == 0
    if implementation == "grouped_mm":
        for each in (fuse(model), quantize(fuse(stock), "int4", block=32)):
            each = pickle.loads(pickle.dumps(each))
            assert_close(outcome(each), outcome(dense), **CLOSE)
            assert "experts of" in explain(each).partition("left alone")[0]


def with_adapters(model):
    torch.manual_seed(3)
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, settings)


@pytest.mark.parametrize(
    "order, device", cases(["q l", "q l f", "f l q", "l f q"], ["q l", "q l f"])
)
def test_adapters_train(order, device):
    stock = model_of("llama", device, F32)
    model, dense = copy.deepcopy(stock), with_adapters(quantized_and_dense(stock, "int4")[1])
    for step in order.split():
        model = {"q": lambda x: quantize(x, "int4"), "l": with_adapters, "f": fuse}[step](model)
        logits(model)
    assert_close(outcome(model), outcome(dense), **CLOSE)
    assert dense_bytes_saved(model, {(96, 64), (64, 96)}) == 0
    assert ("low-rank adapter" in explain(model)) == ("f" in order)
    with torch.autocast(device, torch.bfloat16):
        assert dense_bytes_saved(model, {(96, 64), (64, 96)}) == 0
        assert_close(logits(model), logits(dense), rtol=0.05, atol=0.1)
    before = logits(model)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="read-only"):
            model.merge_adapter(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("order, device", cases(["q l", "l q f", "q f l"], ["q l"]))
def test_adapters_on_experts(order, device):
    stock = model_of("mixtral", device, F32)
    model, dense = copy.deepcopy(stock), with_adapters(quantized_and_dense(stock, "int4")[1])
    for step in order.split():
        model = {"q": lambda x: quantize(x, "int4"), "l": with_adapters, "f": fuse}[step](model)
    for _ in range(2):
        assert_close(found := outcome(model), outcome(dense), **CLOSE)
    assert any("experts.lora_A" in name for name in found)


def test_offloading_after_quantising():
    accelerate = pytest.importorskip("accelerate")
    wanted = logits(model := quantize(model_of("mixtral"), "int4"))
    accelerate.cpu_offload(model, "cpu")
    assert torch.equal(model(tokens()).logits, wanted)


def test_moving_and_casting_leave_the_parts_alone(device):
    model = quantize(model_of(dtype=F32), "int4")
    before = {name: x.clone() for name, x in model.state_dict().items() if ".weight_" in name}
    for change in (model.bfloat16, lambda: model.type(torch.half), lambda: model.to(device, F32)):
        change()
        found = {name: model.state_dict()[name].cpu() for name in before}
        assert_close(found, before, rtol=0, atol=0)
        weight = model.model.layers[0].mlp.up_proj.weight
        assert (weight.dtype, weight.device, weight.shape) == (model.dtype, model.device, (96, 64))
        assert logits(model).dtype == model.dtype


def test_state_dicts_copies_and_pickles(device):
    model, dense = quantized_and_dense(model_of("llama", device), "int4", block=32)
    torch.save(model.state_dict(), file := io.BytesIO())
    states = [torch.load(io.BytesIO(file.getvalue()))]
    states.append(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for state, place in zip(states, (device, "meta"), strict=True):
        other = quantize(model_of(initializer_range=1.0).to(place), "int4", block=32)
        other.load_state_dict(state, assign=place == "meta")
        assert_same_weights(other, dense)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
    for other in (dense, quantize(model_of().to("meta"), "uint4", block=32)):
        for to, source in ((other, model), (model, other)):
            with pytest.raises(RuntimeError, match="up_proj.weight"):
                copy.deepcopy(to).load_state_dict(source.state_dict(), strict=False)


def test_save_pretrained_keeps_the_state_and_cannot_pass_for_a_dense_model(tmp_path):
    model = quantize(model_of("qwen3_moe"), "int4")
    model.save_pretrained(tmp_path)
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_each_dense_weight_is_freed_before_the_next_is_quantised(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    originals, alive = [weakref.ref(x.weight) for x in model], []
    encode = torchops._weights.encoding.encode

    def spy(*args):
        alive.append(sum(x() is not None for x in originals))
        return encode(*args)

    monkeypatch.setattr(torchops._weights.encoding, "encode", spy)
    quantize(model, "int4")
    assert alive == [4, 3, 2, 1] and all(x() is None for x in originals)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(64, 64), nn.MultiheadAttention(64, 4)
        self.tied, self.first, self.second, self.read = (nn.Linear(64, 64) for _ in range(4))
        self.odd, self.widen = nn.Linear(63, 8), nn.Linear(8, 8)
        self.tied.weight, self.second.weight = self.words.weight, self.first.weight

    def forward(self, x):
        x = self.second(self.first(self.tied(x))).to(self.read.weight.dtype)
        x = self.attention(x, x, x)[0] @ self.read.weight.T + self.read.weight[3]
        return self.widen(self.odd(x[..., 1:]).tanh())


@pytest.mark.parametrize("fuses", [False, True])
def test_shared_odd_and_directly_read_weights(fuses, device):
    model, dense = quantized_and_dense(Unusual().to(device), "int4", skip="widen")
    assert quantized_names(model) == {"attention.out_proj.weight", "first.weight", "read.weight"}
    assert model.second.weight_data is model.first.weight_data
    assert all(x in explain(model) for x in ("shares its weight", "odd number", "skip names it"))
    model, x = fuse(model) if fuses else model, torch.randn(5, 2, 64, device=device)
    assert_close(model(x), dense(x), **CLOSE)
    with torch.inference_mode():
        assert_close(model(x), dense(x), **CLOSE)


def test_a_weight_is_read_only():
    weight = (layer := quantize(nn.Linear(64, 8), "int4")).weight
    for write in (
        lambda: weight.zero_(),
        lambda: setattr(layer, "weight", nn.Parameter(torch.zeros(8, 64))),
        lambda: weight.data.t()[3].mul_(2),
        lambda: weight.view(-1).chunk(2)[1].zero_(),
        lambda: torch.add(weight, 1, out=weight),
        lambda: setattr(weight, "data", torch.zeros(8, 64)),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    with torch.inference_mode():
        assert weight.t().tolist() == layer.weight.clone().t().tolist()


def test_twice_and_with_float8():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    quantize(to_float8(model), "int4", skip="[12]")
    before = model[0].weight.clone()
    to_float8(quantize(model, "int8", skip="2"))
    assert torch.equal(model[0].weight, before)
    assert all(x in explain(model) for x in ("in int4", "in int8", "1 x float8", "is quantised"))
    with pytest.warns(UserWarning, match="no dense weight"):
        quantize(model, "fp8", skip="2")


@pytest.mark.parametrize("backend, device", cases(["aot_eager", "inductor"], ["aot_eager"]))
def test_compile_and_export(backend, device):
    stock = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8)).to(device)
    (model, dense), x = quantized_and_dense(stock, "uint4"), torch.randn(3, 64, device=device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for each in (compiled, torch.export.export(model, (x,)).module()):
        found, wanted = (f(x.requires_grad_()) for f in (each, dense))
        assert_close(found, wanted)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))


@pytest.mark.cuda
def test_a_cuda_graph():
    model, dense = quantized_and_dense(nn.Linear(64, 32).cuda(), "uint4")
    model(x := torch.randn(3, 64, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    x.normal_()
    graph.replay()
    assert_close(y, dense(x))


def test_bad_arguments_change_nothing():
    model = nn.Linear(64, 8)
    for options, message in (
        ({"format": "nf4"}, "nn.quantize: format must be"),
        ({"format": "mxfp4", "block": 64}, "nn.quantize: block must be 32"),
        ({"format": "int4", "skip": "head"}, "matches no name"),
    ):
        with pytest.raises(ValueError, match=message):
            quantize(model, **options)
    assert type(model) is nn.Linear
