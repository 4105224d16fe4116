"""Tests that what each release offered and stored still works. See released/record.py."""

import dataclasses
import functools
import inspect
import json
import pkgutil
import subprocess
import sys

import pytest
import torch
from helpers import oracle
from helpers.paths import RELEASED
from torch.testing import assert_close

import torchops

RELEASES = sorted(path.parent for path in RELEASED.glob("*/interface.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# The results of these operations may differ between devices in their last bits.
LIBRARY_CALLS = """
    power hypot exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc sigmoid gate
""".split()
# The records hold these too, but the manual does not show them and no export stores them.
NOT_PROMISED = (
    "torchops.optim.AdamW.add_param_group",
    "torchops.optim.AdamW.load_state_dict",
    "torchops::_float8_encode",
    "torchops::_float8_linear",
    "torchops::_float8_linear_backward",
    "torchops::_token_losses_backward",
    "torchops::_unshuffle_split",
)
OPTIMIZERS = {"adamw": torchops.optim.AdamW, "adamw8bit": torchops.optim.AdamW8bit}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def interface(release):
    return json.loads((release / "interface.json").read_text())


def stored(release, name):
    if not (release / name).exists():
        pytest.skip(f"this release is older than what {name} holds")
    return release / name


def moved(x, device):
    """Copies x to `device` with its strides, on which the random bits depend."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)


def test_signatures(release):
    for name, old in interface(release)["signatures"].items():
        if name in NOT_PROMISED:
            continue
        value = pkgutil.resolve_name(name)
        if old is None:
            continue
        signature = inspect.signature(value)
        positional = [name for name, kind, _ in old if kind in POSITIONAL]
        assert list(signature.parameters)[: len(positional)] == positional, name
        kinds = {kind for _, kind, _ in old}
        assert {kind for kind in kinds if kind.startswith("VAR_")} <= {
            p.kind.name for p in signature.parameters.values()
        }, name
        # Beside *args, the parameters before it cannot have been given by name.
        named = {
            "KEYWORD_ONLY",
            *([] if "VAR_POSITIONAL" in kinds else ["POSITIONAL_OR_KEYWORD"]),
        }
        unnamed = [p for p, kind, _ in old if kind in POSITIONAL and kind not in named]
        signature.bind(*unnamed, **{p: None for p, kind, _ in old if kind in named})
        signature.bind(*unnamed, **{p: None for p, kind, d in old if kind in named and d is None})
        for parameter, _, default in old:
            if default is not None:
                assert repr(signature.parameters[parameter].default) == default, (name, parameter)


def test_operator_schemas(release):
    schemas = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    promised = {x for x in interface(release)["schemas"] if not x.startswith(NOT_PROMISED)}
    assert promised <= schemas


@functools.cache
def help_words(command):
    usage = [sys.executable, "-m", "torchops", command, "--help"]
    return set(subprocess.check_output(usage, text=True).replace(",", " ").split())


@pytest.mark.slow
def test_commands(release):
    old = interface(release)
    for command, flags in old["flags"].items():
        assert {*flags, *(old["suites"] if command == "bench" else [])} <= help_words(command)


def test_programs(release, device):
    for case in torch.load(release / "programs.pt"):
        fields = json.loads(case["text"])
        results = torch.ops.torchops.transform(
            [moved(x, device) for x in case["inputs"]], case["text"]
        )
        for (node, _), got, wanted in zip(fields["outputs"], results, case["results"], strict=True):
            op = fields["nodes"][node - len(fields["inputs"])][0]
            assert got.stride() == wanted.stride(), op
            if op in LIBRARY_CALLS:
                assert_close(got.cpu(), wanted, equal_nan=True)
            else:
                oracle.assert_same(got, wanted, note=op)


def test_seeded_stochastic_casts(release, device):
    record = torch.load(release / "stochastic.pt")
    for case in record["cases"]:
        x, dtype = moved(case["x"], device), getattr(torch, case["dtype"])
        options = {"rounding": "stochastic", **case["options"]}
        got = [
            torchops.cast(x, dtype, **options),
            *torchops.cast_many([x, x[1:, ::2]], dtype, **options),
        ]
        for mine, wanted in zip(got, [case["cast"], *case["cast_many"]], strict=True):
            oracle.assert_same(mine, wanted)
    torch.manual_seed(5)
    x = moved(record["cases"][0]["x"], device)
    drawn = torchops.cast(x, torch.bfloat16, rounding="stochastic")
    oracle.assert_same(drawn, record["after manual_seed(5)"])


def test_seeded_stochastic_casts_in_a_transform(release, device):
    def twice(a):
        return tuple(
            torchops.cast(a, dtype, rounding="stochastic", seed=seed, scale=scale) for _ in range(2)
        )

    for case in torch.load(release / "stochastic.pt")["cases"][::3]:
        dtype = getattr(torch, case["dtype"])
        seed, scale = case["options"]["seed"], case["options"]["scale"]
        got = torchops.transform(twice, moved(case["x"], device))
        for mine, wanted in zip(got, case["transform"], strict=True):
            oracle.assert_same(mine, wanted)


def test_exported_model(release):
    ran = torch.load(release / "model_results.pt")["exported"]
    model = torch.export.load(release / "exported.pt2").module()
    results = model(ran["x"])
    assert_close(list(results[:2]), ran["results"][:2])
    for got, wanted in zip(results[2:], ran["results"][2:], strict=True):
        oracle.assert_same(got, wanted)
    assert_close(torch.autograd.grad(results[0].sum(), model.weight)[0], ran["gradient"])


def test_exported_rows_and_lists(release):
    model = torch.export.load(stored(release, "rows.pt2")).module()
    ran = torch.load(release / "model_results.pt")["rows"]
    close, exact = model(*ran["args"])
    assert_close(close, ran["close"])
    for got, wanted in zip(exact, ran["exact"], strict=True):
        oracle.assert_same(got, wanted)
    assert_close(torch.autograd.grad(close[0].square().sum(), model.weight)[0], ran["gradient"])


def test_exported_axes(release):
    model = torch.export.load(stored(release, "axes.pt2")).module()
    ran = torch.load(release / "model_results.pt")["axes"]
    results = model(ran["x"])
    assert_close(results, ran["results"])
    assert_close(torch.autograd.grad(results[0].square().sum(), model.weight)[0], ran["gradient"])


def test_exported_gathers(release):
    model = torch.export.load(stored(release, "gathers.pt2")).module()
    ran = torch.load(release / "model_results.pt")["gathers"]
    assert_close(result := model(*ran["args"]), ran["result"])
    assert_close(torch.autograd.grad(result.square().sum(), ran["args"][0])[0], ran["gradient"])


def test_exported_loss_and_product(release):
    model = torch.export.load(stored(release, "products.pt2")).module()
    ran = torch.load(release / "model_results.pt")["products"]
    results = model(*ran["args"])
    assert_close(results, ran["results"])
    assert_close(torch.autograd.grad(results[0], model.weight)[0], ran["gradient"])


def test_pickled_fused_loss(release, device):
    model = torch.load(stored(release, "labelled.pickle.pt"), device, weights_only=False)
    ran = torch.load(release / "model_results.pt", device)["labelled"]
    loss, logits = model(*ran["args"])
    assert type(logits) is not torch.Tensor
    assert_close([loss, logits + 0], ran["results"])


def test_pickled_float8_layer(release):
    layer, x, result = torch.load(stored(release, "float8.pickle.pt"), weights_only=False)
    assert "1 x float8 products" in torchops.nn.explain(layer)
    assert_close(layer(x), result)


def test_quantised_models(release):
    model, state, x, result = torch.load(stored(release, "weights.pickle.pt"), weights_only=False)
    fresh = torch.nn.Sequential(torch.nn.Linear(40, 32), torch.nn.Linear(32, 8))
    torchops.nn.quantize(torchops.nn.quantize(fresh, "uint4", block=16, skip="1"), "nvfp4")
    fresh.load_state_dict(state)
    for each in (model, fresh, torch.export.load(release / "weights.pt2").module()):
        assert_close(each(x), result)
    pytest.importorskip("transformers")
    found = torchops.checkpoint.load(release / "checkpoint")(torch.arange(8)[None]).logits
    assert_close(found, torch.load(release / "logits.pt"))


def test_quantised_tensors(release, device):
    for case in torch.load(stored(release, "quantised.pt"), map_location=device):
        old = case["q"]
        oracle.assert_same(torchops.dequantize(old), case["decoded"])
        new = torchops.quantize(case["x"], old.format, **case["options"])
        for field in dataclasses.fields(old):
            got, wanted = getattr(new, field.name), getattr(old, field.name)
            if torch.is_tensor(wanted):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
                got, wanted = (x.flatten().view(torch.uint8).tolist() for x in (got, wanted))
            assert got == wanted, (old.format, case["options"], field.name)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_optimizer_repeats_its_bits(release, kind):
    record = torch.load(stored(release, f"{kind}.pt"))
    weights, after = record["before"]["weights"], record["after"]
    optimizer = OPTIMIZERS[kind]([{"params": weights[:1]}, {"params": weights[1:]}])
    optimizer.load_state_dict(record["before"]["state"])
    for weight, gradient in zip(weights, record["gradients"], strict=True):
        weight.grad = gradient
    optimizer.step()
    assert_close(weights, after["weights"], rtol=0, atol=0)
    assert_close(
        optimizer.state_dict()["state"], after["state"]["state"], rtol=0, atol=0, check_dtype=False
    )


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_pickled_optimizer(release, kind):
    optimizer = torch.load(stored(release, f"{kind}.pickle.pt"), weights_only=False)
    got, wanted = optimizer.state_dict(), torch.load(release / f"{kind}.pt")["after"]["state"]
    assert_close(got["state"], wanted["state"], rtol=0, atol=0)
    for new, old in zip(got["param_groups"], wanted["param_groups"], strict=True):
        # A later format stores more after the seed.
        new["seed"] = (
            new["seed"][: len(old["seed"])] if type(old["seed"]) is tuple else new["seed"][0]
        )
        assert {key: new[key] for key in old} == old
    for weight in optimizer.state:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [4] * len(wanted["state"])


def test_pickled_fused_layers(release, device):
    model = torch.load(stored(release, "fused.pickle.pt"), device, weights_only=False)
    ran = torch.load(release / "model_results.pt", device)["fused"]
    assert_close(model(*ran["args"]), ran["result"])
    assert pytest.importorskip("helpers.decoders").calls(lambda: model(*ran["args"])) > 0


def test_pickled_shufflenet(release, device):
    pytest.importorskip("torchvision")
    ran = torch.load(release / "model_results.pt")["shufflenet"]
    model = torch.load(release / "shufflenet.pickle.pt", weights_only=False).to(device)
    classes = {type(module).__name__ for module in model.modules()}
    assert {"FusedBlock", "FusedStage", "ChannelShuffle"} <= classes
    assert_close(model(ran["x"].to(device)).cpu(), ran["result"], rtol=1e-9, atol=0)


def test_pickled_functions(release):
    pytest.importorskip("onnxruntime")
    for name, value in torch.load(release / "functions.pickle.pt", weights_only=False).items():
        assert value is pkgutil.resolve_name(name)
