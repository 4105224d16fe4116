"""Tests checkpoint.load on files that others wrote. Their owners' code is the judge, if it runs."""

import json

import pytest
import torch
import transformers
from helpers import checkpoint_writers as writers
from helpers.quantized_models import assert_same_weights, logits, model_of, quantized_names
from helpers.sweeps import cases
from torch.testing import assert_close

import torchops
from torchops._checkpoint.converting import convert
from torchops.checkpoint import load

E4M3, UP = torch.float8_e4m3fn, "model.layers.1.mlp.up_proj"
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def assert_loads_as(folder, dense, device, count=14, **tolerance):
    model = load(folder, device=device)
    assert len(quantized_names(model)) == count and not model.training
    assert {x.device.type for x in model.state_dict().values() if x.dim() > 1} == {device}
    assert_same_weights(model, dense, **tolerance)
    assert_close(logits(model), logits(dense.to(device)), rtol=0.05, atol=0.2)
    plain = load(folder, device=device, dequantize=True)
    assert not quantized_names(plain) and all(x.requires_grad for x in plain.parameters())
    assert_same_weights(plain, dense, **tolerance)
    format = str(dense.dtype).removeprefix("torch.")
    convert(str(folder), folder.with_suffix(".dense"), format, None, (), torch.device(device))
    assert_same_weights(
        type(dense).from_pretrained(folder.with_suffix(".dense")), dense, **tolerance
    )
    return model


def decoded_by_transformers(folder, like):
    """Returns a plain model, without the layers that quantise activations."""
    state = writers.stock_dense(folder).state_dict()
    like.load_state_dict({name: state[name] for name in like.state_dict()})
    return like


PRESETS = """W4A16 W4A16_ASYM W8A16 W8A8 W4A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4 NVFP4A16 MXFP4A16
MXFP8A16""".split()


@pytest.mark.parametrize("preset, device", cases(PRESETS, ["W4A16", "W4A16_ASYM", "FP8", "NVFP4"]))
def test_what_compressed_tensors_writes(preset, device, tmp_path):
    sizes = WIDE | {"head_dim": 32 if preset != "FP8_BLOCK" else 96}
    stock = model_of("qwen2", tie_word_embeddings=True, **sizes)
    ignore = ("lm_head", "re:.*0.mlp.down_proj")
    writers.with_compressed_tensors(
        stock, {preset: ["Linear"]}, tmp_path, ignore, max_shard_size="100KB"
    )
    assert (tmp_path / "model.safetensors.index.json").exists()
    # The reciprocal of NVFP4's global scale is rounded.
    tolerance = {"rtol": 2**-7} if "NV" in preset else {}
    dense = decoded_by_transformers(tmp_path, stock)
    model = assert_loads_as(tmp_path, dense, device, 13, **tolerance)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_mixed_schemes(device, tmp_path):
    stock = model_of(head_dim=32, **WIDE)
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*proj"], "W4A16": ["re:.*mlp.*proj"]}
    writers.with_compressed_tensors(stock, groups, tmp_path)
    assert_loads_as(tmp_path, decoded_by_transformers(tmp_path, stock), device)


def test_compressed_tensors_with_g_idx(device, tmp_path):
    """compressed-tensors no longer reads or writes these files."""

    def encode(weight):
        codes, _, scales, groups, _ = writers.affine(weight, 4, 32, is_shuffled=True)
        stored = {"weight_packed": writers.words(codes.t(), 4), "weight_scale": scales.t()}
        stored |= {"weight_shape": torch.tensor(weight.shape), "weight_g_idx": groups}
        return stored, ((codes - 8) * scales[groups].float()).t()

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {"a": {"targets": ["Linear"], "weights": weights}}
    assert_loads_as(tmp_path, writers.rewritten(model_of(), tmp_path, encode, **settings), device)


def deepseek(block, scale_dtype):
    def encode(weight):
        sides = block or weight.shape
        scale = torch.rand([-(-n // m) for n, m in zip(weight.shape, sides, strict=True)]) + 1
        scale = (scale / 500).to(scale_dtype)
        data = (weight * 300).to(E4M3)
        spread = torch.kron(scale.float(), torch.ones(*sides))[: len(data), : data.shape[1]]
        stored = {"weight": data, "weight_scale_inv": scale if block else scale.view(())}
        return stored | {
            "input_scale": torch.ones(())
        } if not block else stored, data.float() * spread

    return encode


@pytest.mark.parametrize("family, device", cases(["llama", "qwen3_moe"], ["qwen3_moe"]))
def test_float8_as_transformers_decodes_it(family, device, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    stock = model_of(family)
    dense = writers.rewritten(stock, tmp_path, deepseek((32, 32), torch.float32), **settings)
    config = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(32, 32))
    theirs = type(stock).from_pretrained(tmp_path, quantization_config=config)
    assert_same_weights(theirs, dense, rtol=2**-7)
    assert_loads_as(tmp_path, dense, device, 14 if family == "llama" else 12)


@pytest.mark.parametrize("block", [None, [40, 40]], ids=["tensor", "ragged"])
@pytest.mark.parametrize(
    "dtype, device", cases([torch.float32, torch.float8_e8m0fnu], [torch.float32])
)
def test_float8_experts_with_scales_of_their_own(block, dtype, device, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": block}
    dense = writers.rewritten(model_of("qwen3_moe"), tmp_path, deepseek(block, dtype), **settings)
    assert_loads_as(tmp_path, dense, device, 12)


def test_gpt_oss_as_transformers_decodes_it(device, tmp_path):
    (stock := model_of("gpt_oss")).save_pretrained(tmp_path)

    def change(tensors):
        for name in [x for x in tensors if x.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = (count, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)

    writers.edit(tmp_path, change, quantization_config={"quant_method": "mxfp4"})
    config = transformers.Mxfp4Config(dequantize=True)
    dense = type(stock).from_pretrained(tmp_path, quantization_config=config)
    assert_loads_as(tmp_path, dense, device, 4)


@pytest.mark.parametrize("family, device", cases(["llama", "qwen3_moe"], ["qwen3_moe"]))
def test_modelopt(family, device, tmp_path):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def encode(weight):
        codes, factor = torch.randint(16, weight.shape), (torch.rand(()) + 1) / 4000
        scale = (torch.rand(len(weight), weight.shape[1] // 16) * 100 + 1).to(E4M3)
        values = torch.cat([table, -table])[codes] * (scale.float() * factor).repeat_interleave(
            16, 1
        )
        data = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        scales = {"weight_scale": scale, "weight_scale_2": factor, "input_scale": factor + 1}
        return {"weight": data, **scales}, values

    dense = writers.rewritten(model_of(family), tmp_path, encode)
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": []}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_loads_as(tmp_path, dense, device, 14 if family == "llama" else 12)


def test_awq_as_compressed_tensors_converts_it(device, tmp_path):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter, convert_checkpoint

    def encode(weight):
        codes, zeros, scales, _, values = writers.affine(weight, 4, 32)
        qweight, qzeros = (writers.words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    stock, folder = model_of(dtype=torch.float16), tmp_path / "awq"
    dense = writers.rewritten(stock, folder, encode, **settings)
    (folder / "dense").rename(tmp_path / "dense")
    assert_loads_as(folder, dense, device)
    convert_checkpoint(folder, tmp_path / "theirs", AutoAWQConverter(group_size=32), 1, "cpu")
    assert_same_weights(writers.stock_dense(tmp_path / "theirs"), dense)


GPTQ = {
    "sorted experts": ("qwen3_moe", 4, 16, True, "gptq"),
    "sorted and ragged": ("llama", 4, 40, True, "gptq"),
    "rows": ("llama", 4, -1, False, "gptq_v2"),
    "bytes": ("llama", 8, 32, True, "gptq"),
}


@pytest.mark.parametrize("name, device", cases(GPTQ, ["sorted experts"]))
def test_gptq(name, device, tmp_path):
    family, bits, group, is_sorted, version = GPTQ[name]

    def encode(weight):
        length = weight.shape[1] if group < 0 else group
        codes, zeros, scales, groups, values = writers.affine(weight, bits, length, is_sorted)
        stored = {"qweight": writers.words(codes.t(), bits).t(), "scales": scales, "g_idx": groups}
        stored |= {"qzeros": writers.words(zeros - int(version == "gptq"), bits)}
        return stored | {"bias": torch.zeros(len(weight))} if family == "llama" else stored, values

    settings = {"bits": bits, "group_size": group, "desc_act": is_sorted}
    settings |= {"quant_method": "gptq", "checkpoint_format": version}
    dense = writers.rewritten(model_of(family), tmp_path, encode, **settings)
    model = assert_loads_as(tmp_path, dense, device, 14 if family == "llama" else 12)
    if name == "sorted and ragged":
        assert_close(logits(torchops.nn.fuse(model)), logits(dense), rtol=0.05, atol=0.2)


@pytest.fixture
def saved(tmp_path):
    torchops.checkpoint.save(torchops.nn.quantize(model_of(), "int4"), tmp_path / "model")
    return tmp_path / "model"


def replaced(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


FAULTS = {
    f"{UP}.weight_scale is missing": lambda x: x.pop(f"{UP}.weight_scale"),
    f"{UP}.weight_packed is missing": lambda x: x.pop(f"{UP}.weight_packed"),
    "model.norm.weight is missing": lambda x: x.pop("model.norm.weight"),
    "model.other is no tensor of the model": replaced("model.other", lambda _: torch.ones(1)),
    f"{UP}.bias is no tensor of the model": replaced(f"{UP}.bias", lambda _: torch.ones(96)),
    f"{UP}.pre_quant_scale is no part": replaced(f"{UP}.pre_quant_scale", lambda _: torch.ones(9)),
    f"{UP}.weight_zero_point is no part": replaced(
        f"{UP}.weight_zero_point", lambda _: torch.ones(9)
    ),
    rf"{UP}.weight_scale has shape \(95, 1\)": replaced(f"{UP}.weight_scale", lambda x: x[1:]),
    f"{UP}.weight_packed is torch.int64": replaced(f"{UP}.weight_packed", lambda x: x.long()),
    r"model.norm.weight has shape \(63,\)": replaced("model.norm.weight", lambda x: x[1:]),
    "lm_head.weight is quantised, but its scale": replaced("lm_head.weight", lambda x: x.to(E4M3)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_tensor_is_named(message, saved):
    writers.edit(saved, FAULTS[message])
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_unknown_schemes_and_architectures(saved):
    own = json.loads((saved / "config.json").read_text())["quantization_config"]
    group = {"a": {"targets": ["Linear"], "weights": {"num_bits": 3}}}
    for settings, message in (
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (own | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (own | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (own | {"config_groups": group}, "num_bits is 3"),
        (None, "weight_packed|weight_scale"),
    ):
        writers.edit(saved, quantization_config=settings)
        with pytest.raises(ValueError, match=message):
            load(saved)
    (saved / "own.py").write_text("raise SystemExit")
    writers.edit(saved, quantization_config=own, auto_map={"AutoModelForCausalLM": "own.Model"})
    writers.edit(saved, _attn_implementation_internal="a/b", attn_implementation="a/b")
    assert load(saved).config._attn_implementation == "sdpa"
    writers.edit(saved, architectures=["Model"])
    with pytest.raises(ValueError, match="architecture is 'Model'"):
        load(saved)


def test_damaged_files_and_paths_that_leave_the_folder(saved):
    file, index = saved / "model.safetensors", saved / "model.safetensors.index.json"
    outside = file.rename(saved.parent / "outside.safetensors")
    for name in ("../outside.safetensors", str(outside)):
        index.write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
        with pytest.raises(ValueError, match="outside the folder"):
            load(saved)
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": "gone.safetensors"}}))
    with pytest.raises(FileNotFoundError, match="has no gone.safetensors"):
        load(saved)
    index.write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        load(saved)
    file.symlink_to(outside)
    with pytest.raises(ValueError, match="outside the folder"):
        load(saved)
    file.unlink()
    for size in (0, 100, -1):
        file.write_bytes(outside.read_bytes()[:size])
        with pytest.raises(ValueError, match="model.safetensors is truncated"):
            load(saved)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(saved / "absent")
