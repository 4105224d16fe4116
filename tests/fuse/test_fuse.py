"""Tests nn.fuse on language models, each against an unfused copy (the stock model)."""

import copy
import functools
import inspect
import io
import logging
import subprocess
import sys

import pytest
import torch
from helpers.decoders import (
    FAMILIES,
    LAYERS,
    assert_agree,
    both,
    calls,
    calls_of,
    decoder,
    outcome,
    tokens,
    transformers,
)
from helpers.fused_modules import count
from helpers.sweeps import cases, gpu_and_stress_cases
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from torchops.nn import ChannelShuffle, fuse

pytestmark = pytest.mark.filterwarnings("error:torchops")

BF16 = torch.bfloat16
every_family = pytest.mark.parametrize("family", FAMILIES)
swept_families = pytest.mark.parametrize("family, device", cases(FAMILIES, ["llama", "gemma2"]))


def assert_all_fused(model, family="llama"):
    """Checks the trace of a call with gradients, on tensors that count as large."""
    # In Gemma 2, a norm, the residual sum and the next norm are one kernel.
    assert count(model, "norm (") == LAYERS * (FAMILIES[family] - (family == "gemma2")) + 1
    assert count(model, "neg, cat") == 2 * LAYERS and count(model, "computed again") >= LAYERS


@every_family
def test_float32(device, size, family):
    fused, stock = both(family, device)
    assert_agree(fused, stock)
    if size == "large":
        assert_all_fused(fused, family)
    assert calls_of(fused) > 3 * LAYERS and not calls_of(stock)
    assert list(fused.state_dict()) == list(stock.state_dict()) and repr(fused) == repr(stock)


@pytest.mark.parametrize("autocast", [False, True])
@swept_families
def test_bfloat16_is_as_close_to_float32_as_stock(device, size, family, autocast):
    fused, stock = both(family, device, torch.float32 if autocast else BF16)
    exact = outcome(copy.deepcopy(stock).float())
    with torch.autocast(device, BF16, enabled=autocast):
        ours, theirs = outcome(fused), outcome(stock)
    for name, wanted in exact.items():
        error, allowed = ((x[name] - wanted).norm() / wanted.norm() for x in (ours, theirs))
        assert ours[name].dtype == theirs[name].dtype and error < 1.5 * allowed + 0.005, name


@every_family
def test_generate_does_not_retrace_as_the_sequence_grows(device, family, traces):
    fused, stock = (model.eval() for model in both(family, device))
    ids = tokens(device)
    ids[0, :3] = 0
    options = {"attention_mask": ids != 0, "do_sample": False}
    fused.generate(ids[:, :5], attention_mask=ids[:, :5] != 0, max_new_tokens=2)
    traces.clear()
    got = fused.generate(ids, max_new_tokens=12, **options)
    assert torch.equal(got, stock.generate(ids, max_new_tokens=12, **options)) and not traces


@pytest.mark.parametrize(
    "family, settings",
    [
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("llama", {"hidden_act": "gelu_new", "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "relu2", "attn_implementation": "eager"}),
        ("gemma3_text", {}),
        ("olmo2", {}),
        ("glm", {}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
    ],
    ids=str,
)
def test_variants(device, large, family, settings):
    fused, stock = both(family, device, **settings)
    assert_agree(fused, stock)
    assert count(fused, "norm (") > 2 * LAYERS and count(fused, "cat") >= LAYERS


@pytest.mark.parametrize("reentrant", [False, True])
@swept_families
def test_gradient_checkpointing(device, size, family, reentrant):
    fused, stock = both(family, device)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(fused, stock)
    runs = []
    fused.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    assert_agree(fused, stock)
    assert len(runs) == 2


@every_family
def test_saving_copying_and_pickling(family, tmp_path):
    fused, stock = both(family)
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert loaded.config.architectures == [type(stock).__name__] and calls_of(loaded) == 0
    torch.save(fused, file := io.BytesIO())
    copies = [copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = calls_of(fused)
    for p in fused.parameters():
        p.data.zero_()
    for each in copies:
        assert_agree(each, stock)
        assert calls_of(each) == expected > 0


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process(tmp_path):
    fused, _ = both("phi3")
    torch.save((fused, tokens(), fused(tokens()).logits), tmp_path / "model.pt")
    script = (
        "import sys, torch; model, ids, logits = torch.load(sys.argv[1], weights_only=False);"
        "assert torch.equal(model(ids).logits, logits)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


@swept_families
def test_compile_has_no_graph_break(device, family):
    torch.compiler.reset()
    fused, stock = both(family, device)
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_agree(fused, stock)


def test_the_compiler_gets_the_stock_graph():
    def operations(model):
        graphs = []
        torch.compiler.reset()
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(tokens())
        return [[node.target for node in x.graph.nodes if "call" in node.op] for x in graphs]

    ours, theirs = map(operations, both())
    assert ours == theirs and len(ours) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_stock_operators(strict):
    fused, stock = (model.eval() for model in both(use_cache=False))
    exported = torch.export.export(fused, (tokens(),), strict=strict)
    assert "torchops" not in {
        getattr(node.target, "namespace", "") for node in exported.graph.nodes
    }
    assert_close(exported.module()(tokens()).logits, stock(tokens()).logits)


@pytest.mark.parametrize(
    "name", ["input_layernorm", "mlp", "mlp.act_fn", "mlp.up_proj", "self_attn"]
)
def test_forward_hooks_still_run(size, name):
    def halved(module, args, result):
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    fused, stock = decoder(), decoder()
    for model in (fused, stock):
        model.model.layers[0].get_submodule(name).register_forward_hook(halved)
    fuse(fused)
    for model in (fused, stock):
        model.model.layers[1].get_submodule(name).register_forward_hook(halved)
    assert_agree(fused, stock)


def test_hidden_states_and_attentions_are_still_recorded():
    options = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}
    fused, stock = both(attn_implementation="eager")
    assert_close(dict(fused(tokens(), **options)), dict(stock(tokens(), **options)))
    for ours, theirs in zip(fused.modules(), stock.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_a_weight_that_is_parametrized_later():
    fused, stock = both()
    for model in (fused, stock):
        parametrize.register_parametrization(model.model.norm, "weight", nn.Sigmoid())
    assert_agree(copy.deepcopy(fused), stock)
    for model in (fused, stock):
        parametrize.remove_parametrizations(model.model.norm, "weight")
    assert_agree(fused, stock)
    assert calls_of(fused) == calls_of(fuse(decoder()))


def test_later_changes_are_followed(monkeypatch):
    fused, stock = both()
    outcome(fused)
    for model in (fused, stock):
        model.model.norm.variance_epsilon = 0.5
        model.model.norm.weight = nn.Parameter(torch.full((64,), 2.0))
        model.model.layers[0].mlp.act_fn = nn.Softmax(1)
    home = sys.modules[type(stock).__module__]
    monkeypatch.setattr(home, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q.flip(1), k))
    assert_agree(fused, stock)


@pytest.mark.parametrize("name", ["input_layernorm", "mlp", "self_attn"])
def test_a_class_that_is_patched_later_is_followed(monkeypatch, name):
    fused, stock = both()
    kind = type(stock.model.layers[0].get_submodule(name))
    forward, seen = kind.forward, []
    monkeypatch.setattr(kind, "forward", lambda *a, **k: seen.append(1) or forward(*a, **k))
    assert_close(fused(tokens()).logits, decoder()(tokens()).logits)
    assert len(seen) == 2 * (2 * LAYERS + 1 if "norm" in name else LAYERS)


def test_what_transform_refuses_runs_the_stock_code():
    x = torch.nested.nested_tensor([torch.randn(2, 64), torch.randn(3, 64)], layout=torch.jagged)
    layers = (model.model.layers[0] for model in both())
    assert_close(*(layer.mlp(layer.input_layernorm(x)).values() for layer in layers))


def test_a_model_whose_weights_are_offloaded():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(decoder(), "cpu")
    assert_close(fuse(model)(tokens()).logits, decoder()(tokens()).logits)
    assert calls(lambda: model(tokens())) > 3 * LAYERS


@pytest.mark.parametrize("order", ["fuse add remove", "add fuse remove", "add remove fuse"])
def test_accelerates_hooks_can_be_removed(order):
    hooks = pytest.importorskip("accelerate.hooks")
    model = decoder()
    steps = {
        "fuse": lambda: fuse(model),
        "add": lambda: [hooks.add_hook_to_module(x, hooks.ModelHook()) for x in model.modules()],
        "remove": lambda: hooks.remove_hook_from_module(model, recurse=True),
    }
    for step in order.split():
        steps[step]()
    for each in (model, copy.deepcopy(model)):
        assert_agree(each, decoder())
        assert calls_of(each) == calls_of(fuse(decoder()))


def test_a_model_that_is_fused_before_it_has_weights():
    stock = decoder()
    with torch.device("meta"):
        fused = fuse(transformers.AutoModelForCausalLM.from_config(stock.config))
    fused.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    fused.model.rotary_emb = stock.model.rotary_emb
    assert_agree(fused, stock)
    assert calls_of(fused) == calls_of(fuse(decoder()))


def test_other_models_of_the_same_class_are_unchanged():
    other = decoder()
    classes = {type(m): dict(vars(type(m))) for m in other.modules()}
    before = outcome(other)
    fuse(decoder())
    assert_close([outcome(other), outcome(decoder())], [before] * 2, rtol=0, atol=0)
    assert all(vars(kind) == members for kind, members in classes.items())


def test_fuse_logs_its_changes_and_warns_on_a_second_call(caplog):
    model = nn.ModuleList([decoder(), nn.ChannelShuffle(2)])
    with caplog.at_level(logging.INFO, "torchops"):
        assert fuse(model) is model
    assert type(model[1]) is ChannelShuffle
    for part in ("1 x channel shuffle", "2 x LlamaDecoderLayer", "1 x loss of LlamaForCausalLM"):
        assert part in caplog.text
    with pytest.warns(UserWarning, match="nothing to change"):
        fuse(model)
    with pytest.raises(TypeError, match="nn.fuse: model must be a torch.nn.Module"):
        fuse(model.state_dict())


def patched():
    module = nn.LayerNorm(4)
    module.forward = functools.partial(nn.LayerNorm.forward, module)
    return module


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x)


@pytest.mark.parametrize(
    "make",
    [
        Activation,
        lambda: nn.Linear(4, 4),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()),
        patched,
    ],
)
def test_a_module_with_nothing_to_fuse_is_unchanged(make):
    module = make()
    kind, attributes = type(module), dict(vars(module))
    with pytest.warns(UserWarning, match="nothing to change"):
        fuse(module)
    assert type(module) is kind and vars(module) == attributes


@pytest.mark.slow
@pytest.mark.parametrize("device", gpu_and_stress_cases())
def test_a_real_model(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    run = functools.partial(model.generate, **prompt, max_new_tokens=8, do_sample=False)
    wanted = run(return_dict_in_generate=True, output_logits=True)
    fuse(model)
    got = run(return_dict_in_generate=True, output_logits=True)
    assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-3)
    assert "Paris" in tokenizer.decode(got.sequences[0]) and calls_of(model) > 30 * 3


def test_a_selective_checkpoint_in_the_first_step(device):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    fused, stock = both("llama", device)
    for layer in fused.model.layers:
        layer.self_attn.register_forward_hook(lambda *_: None)
    fused.train().gradient_checkpointing_enable({"use_reentrant": False, "context_fn": policy})
    assert_agree(fused, stock)
