"""Tests checkpoint.save and convert. Stock transformers must load what they write."""

import itertools
import os
import sys

import pytest
import torch
import transformers
from helpers import checkpoint_writers as writers
from helpers.quantized_models import (
    assert_same_weights,
    logits,
    model_of,
    quantized_and_dense,
    quantized_names,
)
from helpers.sweeps import cases
from safetensors.torch import load_file

import torchops
from torchops import __main__ as command_line
from torchops._checkpoint import destination
from torchops.checkpoint import load, save

SCHEMES = {
    **{x: (x, None) for x in "fp8 int8 int4 uint4 uint8 mxfp8 mxfp4 nvfp4".split()},
    "ragged int4": ("int4", 40),
    "ragged uint4": ("uint4", 64),
    "ragged fp8": ("fp8", (40, 40)),
    "fp8 groups": ("fp8", 32),
    "fp8 tensor": ("fp8", "tensor"),
    "fp8 columns": ("fp8", (-1, 32)),
    "int8 blocks": ("int8", (16, 32)),
    "uint8 tensor": ("uint8", "tensor"),
}


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torchops", "convert", *map(str, arguments)])
    return command_line._main()


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(destination, "SHARD_BYTES", 20_000)


@pytest.mark.parametrize("name, device", cases(SCHEMES, ["ragged int4", "uint4", "nvfp4", "fp8"]))
def test_stock_transformers_loads_the_same_weights(name, device, tmp_path, small_shards):
    format, block = SCHEMES[name]
    stock = model_of("qwen2", device, tie_word_embeddings=True)
    model, dense = quantized_and_dense(stock, format, block=block, skip="*0.self_attn.o_proj")
    model.generation_config.max_new_tokens = 7
    save(torchops.nn.fuse(model), tmp_path)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 1
    assert_same_weights(theirs := writers.stock_dense(tmp_path), dense)
    torch.testing.assert_close(logits(theirs), logits(dense).cpu(), rtol=0.05, atol=0.1)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    assert_same_weights(type(stock).from_pretrained(tmp_path, quantization_config=settings), dense)
    assert_same_weights(loaded := load(tmp_path, device=device), dense)
    assert quantized_names(loaded) == quantized_names(model)
    assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize(
    "name, device", cases(["int4", "int8", "mxfp4", "fp8", "fp8 tensor"], ["int4"])
)
def test_experts(family, name, device, tmp_path):
    format, block = SCHEMES[name]
    model, dense = quantized_and_dense(model_of(family, device), format, block=block)
    save(model, tmp_path / "first")
    save(loaded := load(tmp_path / "first"), tmp_path / "second")
    assert quantized_names(loaded) == quantized_names(model)
    for folder in ("first", "second"):
        assert_same_weights(writers.stock_dense(tmp_path / folder), dense)


@pytest.mark.parametrize("format, preset", [("int4", "W4A16"), ("mxfp4", "MXFP4A16")])
def test_the_weights_are_those_of_compressed_tensors(format, preset, device, tmp_path):
    stock = model_of(hidden_size=128, intermediate_size=256, head_dim=32)
    writers.with_compressed_tensors(stock, {preset: ["Linear"]}, tmp_path)
    assert_same_weights(load(tmp_path), quantized_and_dense(stock.to(device), format)[1])


def test_two_formats(tmp_path):
    stock = torchops.nn.quantize(model_of("qwen3_moe"), "fp8", skip="*.mlp")
    save(model := torchops.nn.quantize(stock, "int4"), tmp_path)
    assert_same_weights(model, dense := load(tmp_path, dequantize=True))
    assert_same_weights(writers.stock_dense(tmp_path), dense)


def quantized(family="llama", format="int4", **options):
    return torchops.nn.quantize(model_of(family), format, **options)


REFUSED = {
    "fp8_e5m2, which compressed-tensors": lambda: quantized(format="fp8_e5m2"),
    "no whole blocks of 16": lambda: torchops.nn.quantize(model_of(intermediate_size=40), "nvfp4"),
    "loads experts only in": lambda: quantized("qwen3_moe", "uint4"),
    "is dense or unlike the other experts": lambda: quantized("qwen3_moe", skip="*.1.mlp"),
    "is stored stacked": lambda: quantized("gpt_oss"),
    "would round them": lambda: torchops.nn.quantize(model_of(dtype=torch.float32), "int4").half(),
    "has no data": lambda: quantized().to("meta"),
    "must be a model of transformers": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_writes_nothing(message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        save(REFUSED[message](), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_an_interrupted_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch, small_shards):
    """Checks the folder after each file that is written, replaced or removed."""
    old, (model, new) = model_of(initializer_range=1.0), quantized_and_dense(model_of(), "int4")
    old.save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    seen, calls, write = [], itertools.count(), destination.save_file

    def checked(step):
        def call(*args, **kwargs):
            step(*args, **kwargs)
            if str(tmp_path) in str(args[0]):
                found = load(tmp_path, dequantize=True)
                seen.append(torch.equal(found.lm_head.weight, new.lm_head.weight))
                assert_same_weights(found, new if seen[-1] else old)
                assert_same_weights(writers.stock_dense(tmp_path) if seen[-1] else old, found)

        return call

    def full_disk(*args):
        if next(calls) == 1:
            raise OSError("No space left on device")
        write(*args)

    before = set(tmp_path.iterdir())
    monkeypatch.setattr(destination, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(model, tmp_path)
    assert set(tmp_path.iterdir()) == before
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, checked(getattr(os, name)))
    save(model, tmp_path)
    assert seen == sorted(seen) and not seen[0] and seen[-1]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "model.safetensors").exists()


CONVERSIONS = {
    "fp8": ("qwen2", "fp8", None),
    "experts": ("mixtral", "int4", 32),
    "a renamed router": ("phimoe", "fp8", None),
    "nvfp4": ("llama", "nvfp4", None),
    "uint4": ("phi3", "uint4", 40),
}


@pytest.mark.parametrize("name, device", cases(CONVERSIONS, ["a renamed router", "experts"]))
def test_convert_gives_what_quantize_and_save_give(name, device, tmp_path, monkeypatch):
    family, format, block = CONVERSIONS[name]
    source, converted, saved, plain = (tmp_path / x for x in "abcd")
    (stock := model_of(family)).save_pretrained(source, max_shard_size="50KB")
    (source / "tokenizer.json").write_text("{}")
    options = ["--device", device, "--skip", "*.0.self_attn", *["--block", block] * bool(block)]
    assert run(monkeypatch, source, converted, "--format", format, *options) == 0
    model, dense = quantized_and_dense(stock, format, block=block, skip="*.0.self_attn")
    save(model, saved)
    found, wanted = (load_file(x / "model.safetensors") for x in (converted, saved))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert_same_weights(writers.stock_dense(converted), dense)
    assert run(monkeypatch, converted, plain, "--format", "bfloat16", "--device", device) == 0
    assert_same_weights(type(stock).from_pretrained(plain), dense)
    assert (plain / "tokenizer.json").exists()


def test_a_config_without_a_dtype_has_that_of_its_tensors(tmp_path, monkeypatch):
    (stock := model_of(dtype=torch.float32)).save_pretrained(source := tmp_path / "source")
    writers.edit(source, dtype=None)
    assert_same_weights(load(source), stock)
    assert run(monkeypatch, source, tmp_path / "int4", "--format", "int4") == 0
    assert_same_weights(load(tmp_path / "int4"), quantized_and_dense(stock, "int4")[1])


def test_convert_says_why_it_stops(tmp_path, monkeypatch, capsys):
    model_of().save_pretrained(source := tmp_path / "source")

    def fails(message, *arguments):
        assert run(monkeypatch, source, *arguments) == 2 and message in capsys.readouterr().err
        assert list(tmp_path.iterdir()) == [source]

    fails("is the source itself", source, "--format", "int4")
    fails("block must be 32", tmp_path / "x", "--format", "mxfp4", "--block", "128x128")
    fails("matches no name", tmp_path / "x", "--format", "int4", "--skip", "up_proj")
    writers.edit(source, lambda x: x.pop("model.layers.1.mlp.up_proj.weight"))
    fails("layers.1.mlp.up_proj.weight is missing", tmp_path / "x", "--format", "int4")
