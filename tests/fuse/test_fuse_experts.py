"""Tests nn.fuse on stacked experts, against the stock modules of transformers."""

import copy
import pickle

import pytest
import torch
from helpers.decoders import assert_agree, both, calls, decoder
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from torchops._fuse import experts

BF16, F32 = torch.bfloat16, torch.float32
EXPERTS, WIDTH = 6, 64
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16, "num_key_value_heads": 4}
FAMILIES = {
    "qwen3_moe": ROUTED | {"num_experts": EXPERTS},
    "mixtral": {"num_experts_per_tok": 3, "num_local_experts": EXPERTS},
    "gpt_oss": {"num_experts_per_tok": 2, "num_local_experts": EXPERTS},
    "deepseek_v3": ROUTED
    | GROUPED
    | LATENT
    | {"first_k_dense_replace": 1, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    "nemotron_h": ROUTED
    | GROUPED
    | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 32},
}


def stacked_in(model):
    return next(x for x in model.modules() if hasattr(x, "has_gate"))


def layers(family, device="cpu", dtype=F32):
    """Returns a family's experts, fused and stock.

    Float32 values pass the limits of a gate. Bfloat16 ones would also land on them, where the
    gradient depends on the version of torch.
    """
    stock = stacked_in(decoder(family, device, dtype, **FAMILIES[family]))
    stock.config._experts_implementation = "grouped_mm"
    for p in stock.parameters():
        p.data.normal_(0, 0.5 if dtype == F32 else 0.1)
    return torchops.nn.fuse(copy.deepcopy(stock)), stock


def routed(device="cpu", dtype=F32, tokens=13, scores_dtype=None, each=2):
    """Returns the arguments of a call, in which the first expert gets no token."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, WIDTH, generator=generator).to(device, dtype)
    scores, chosen = torch.rand(tokens, EXPERTS - 1, generator=generator).topk(each)
    scores = scores.to(device, scores_dtype or dtype)
    return x.requires_grad_(), chosen.to(device) + 1, scores.requires_grad_()


def tracked(layer, args):
    return [x for x in (*args, *layer.parameters()) if x.requires_grad]


def outcome(layer, args, run=None):
    """Returns the result, and the gradient of everything that needs one."""
    y = (run or layer)(*args)
    incoming = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, tracked(layer, args), incoming)]


def assert_near(got, wanted, tolerance=1e-4):
    """Allows an error relative to each tensor's norm, as a product's grows with its terms."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in wanted]
    for x, y in zip(got, wanted, strict=True):
        assert (x.double() - y.double()).norm() <= tolerance * y.double().norm()


def is_fused(layer, args):
    return calls(lambda: layer(*args)) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_agrees_with_its_stock_self(device, family):
    fused, stock = both(family, device, **FAMILIES[family])
    assert experts.reason_not_fused(stacked_in(fused)) is None
    assert type(stacked_in(fused)) is not type(stacked_in(stock))
    assert fused.config.to_dict() == stock.config.to_dict()
    assert_agree(fused, stock)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("weights", "tokens", "scores", "autocasts"),
    [
        (F32, F32, F32, False),
        (BF16, BF16, BF16, False),
        (F32, F32, BF16, True),
        (BF16, F32, F32, True),
    ],
)
def test_values_gradients_and_dtypes(device, family, weights, tokens, scores, autocasts):
    fused, stock = layers(family, device, weights)
    args = routed(device, tokens, scores_dtype=scores)

    def run(layer):
        return outcome(layer, args, torch.autocast(device, BF16, enabled=autocasts)(layer.forward))

    assert is_fused(fused, args)
    got = run(fused)
    assert_near(got, run(stock), 2e-2 if BF16 in (weights, scores) else 1e-4)
    assert not any(grad[0].any() for grad in got[3:])
    assert [x.stride() for x in got[3:] if x.dim() == 3] == [
        x.stride() for x in fused.parameters() if x.dim() == 3
    ]
    assert all(map(torch.equal, got, run(fused)))


@pytest.mark.parametrize(("tokens", "each"), [(1, 1), (1, 2), (300, 5)])
def test_any_number_of_tokens(device, tokens, each):
    fused, stock = layers("gpt_oss", device)
    args = routed(device, tokens=tokens, each=each)
    assert_near(outcome(fused, args), outcome(stock, args))
    with torch.inference_mode():
        assert_near([fused(*args)], [stock(*args)])


def penalty_gradients(layer, args):
    inputs = tracked(layer, args)
    first = torch.autograd.grad(layer(*args).square().sum(), inputs, create_graph=True)
    return [*first, *torch.autograd.grad(sum(x.square().sum() for x in first), inputs)]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_second_derivatives_and_the_experts_of_other_ranks(device, family, monkeypatch):
    fused, stock = layers(family, device)
    x, chosen, scores = routed(device)
    assert_near(*(penalty_gradients(layer, (x, chosen, scores)) for layer in (fused, stock)))

    def poisoned(rows, weight, offs, product=torch.nn.functional.grouped_mm):
        y = product(rows, weight, offs=offs)
        if weight.dim() == 3:
            y.data[offs[-1] :] = torch.nan
        return y

    is_remote = chosen % 2 == 0
    stock.config._experts_implementation = "eager"
    wanted = penalty_gradients(with_masked_scores(stock, ~is_remote), (x, chosen, scores))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", poisoned)
    got = penalty_gradients(fused, (x, chosen.masked_fill(is_remote, EXPERTS), scores))
    assert_near(got, wanted)


def with_masked_scores(layer, is_kept):
    layer.register_forward_pre_hook(lambda _, args: (*args[:2], args[2] * is_kept))
    return layer


@pytest.mark.parametrize(
    "needed", ["x", "scores", "gate_up_proj", "gate_up_proj_bias", "down_proj"]
)
def test_one_tensor_needs_a_gradient(device, needed):
    fused, stock = layers("gpt_oss", device)
    x, _, scores = args = routed(device)
    for name, t in (
        ("x", x),
        ("scores", scores),
        *fused.named_parameters(),
        *stock.named_parameters(),
    ):
        t.requires_grad_(name == needed)
    assert_near(outcome(fused, args), outcome(stock, args))


def test_it_saves_only_the_tokens_and_the_up_projection(device):
    fused, _ = layers("qwen3_moe", device)
    args, saved = routed(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fused(*args)
    large = [t.shape for t in saved if t.dim() == 2 and t.shape[1] > 2]
    assert large == [(13, WIDTH), (26, 2 * ROUTED["moe_intermediate_size"])]


def checkpointed(reentrant):
    return lambda layer, *args: checkpoint(layer, *args, use_reentrant=reentrant)


def offloaded(layer, *args):
    with torch.autograd.graph.save_on_cpu():
        return layer(*args)


def overwritten(layer, x, chosen, scores):
    x, scores = x * 1, scores * 1
    y = layer(x, chosen, scores)
    scores.zero_()
    return y.mul_(2) + x.add_(1)


def by_name(layer, x, chosen, scores):
    return layer(x, top_k_weights=scores, top_k_index=chosen)


@pytest.mark.parametrize(
    "run", [checkpointed(True), checkpointed(False), offloaded, overwritten, by_name]
)
def test_ways_to_call_it(device, run):
    def gradients(layer):
        args = routed(device)
        loss = run(layer, *args).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad for x in tracked(layer, args)]

    fused, stock = layers("qwen3_moe", device)
    if run is overwritten:  # Later releases of transformers save the routing weights themselves.
        stock.register_forward_pre_hook(lambda _, args: (*args[:2], args[2].clone()))
    assert_near(gradients(fused), gradients(stock))


def test_parametrized_weights_and_a_pickle():
    fused, stock = layers("qwen3_moe")
    fused, args = pickle.loads(pickle.dumps(fused)), routed()
    for layer in (fused, stock):
        parametrize.register_parametrization(layer, "down_proj", torch.nn.Tanh())
    assert is_fused(fused, args)
    assert_near(outcome(fused, args), outcome(stock, args))


def test_the_automatic_choice_of_a_batched_product_is_kept(monkeypatch):
    moe = pytest.importorskip("transformers.integrations.moe")
    if not hasattr(moe, "auto_experts_forward"):
        pytest.skip("this transformers has no automatic choice")
    fused, _ = layers("qwen3_moe")
    fused.config._experts_implementation = "auto"
    assert is_fused(fused, routed())
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm")
    assert not is_fused(fused, routed())


def test_a_changed_gate_is_seen():
    fused, stock = layers("gpt_oss")
    args = routed()
    fused(*args)
    fused.limit = stock.limit = 0.5
    assert_near(outcome(fused, args), outcome(stock, args))


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "has hooks": lambda x: x.act_fn.register_forward_hook(lambda _, args, y: y * 2),
    "is 'batched_mm'": lambda x: setattr(x.config, "_experts_implementation", "batched_mm"),
    "is 'eager'": lambda x: setattr(x.config, "_experts_implementation", "eager"),
    "does not take its gate": lambda x: setattr(x, "act_fn", torch.nn.PReLU()),
    "not plain tensors": lambda x: setattr(
        x, "down_proj", torch.nn.Parameter(x.down_proj.data.as_subclass(Subclass))
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_what_runs_stock(reason):
    fused, stock = layers("qwen3_moe")
    for layer in (fused, stock):
        CHANGES[reason](layer)
    assert reason in experts.reason_not_fused(fused)
    got, wanted = outcome(fused, routed()), outcome(stock, routed())
    assert torch.equal(got[0], wanted[0])
    assert_near(got, wanted)


def test_a_step_that_transformers_adds_later_is_not_skipped(monkeypatch):
    stock = layers("qwen3_moe")[1]
    assert experts.recognise(stock) == ()
    stock.output_scale = 2

    def later(self, x, chosen, scores):
        return x * self.output_scale * (self.has_gate, self.has_bias, self.is_transposed)[0]

    monkeypatch.setattr("transformers.integrations.moe.grouped_mm_experts_forward", later)
    assert experts.recognise(stock) is None


def test_torch_func_runs_stock():
    fused, stock = layers("qwen3_moe")
    x, *others = routed()

    def gradient(layer):
        return torch.func.grad(lambda x: layer(x, *others).square().sum())(x)

    assert_close(gradient(fused), gradient(stock), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_cuda_graph_captures_the_forward_and_the_backward(family):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch's grouped product waits for this GPU")
    fused, stock = layers(family, "cuda", BF16)
    x, chosen, scores = routed("cuda", BF16)

    def step(layer):
        args = (x.detach().requires_grad_(), chosen, scores.detach().requires_grad_())
        return [y.detach() for y in outcome(layer, args)]

    # As torch asks, the warm-up is on another stream than the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(fused)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        got = step(fused)
    chosen.sub_(1)
    graph.replay()
    assert_near(got, step(stock), 2e-2)


def test_a_block_is_traced_through_its_experts_and_follows_their_changes(device, large):
    fused, stock = both(
        "qwen3_moe", device, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    for model in (fused, stock):
        model.requires_grad_(False).lm_head.requires_grad_(True)
    assert_agree(fused, stock)
    report = torchops.nn.explain(fused)
    assert "norm (add, " in report and "self.experts(" not in report
    for model in (fused, stock):
        model.model.layers[0].mlp.experts.requires_grad_(True)
    assert_agree(fused, stock)
    for model in (fused, stock):
        model.model.layers[1].mlp.experts.act_fn.register_forward_hook(lambda _, x, y: 2 * y)
    assert_agree(fused, stock)
    fused.set_experts_implementation("eager")
    assert_agree(fused, stock)
