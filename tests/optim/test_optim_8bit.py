"""Tests AdamW8bit against exact moments, on the gradients that break 8-bit optimizers."""

import copy
import math

import pytest
import torch
from helpers.optimizers import (
    BF16,
    F16,
    F32,
    F64,
    assert_all_moved,
    assert_same,
    contents,
    descend,
    give_gradients,
    parameters,
    resumed,
    through_a_file,
    train,
)
from torch.testing import assert_close

from torchops._codegen import service
from torchops.optim import AdamW, AdamW8bit

MOMENTS = ("exp_avg", "exp_avg_sq")
# These have whole blocks, a partial block, a partial pack, too few elements for codes, and none.
SHAPES = [(64, 128), (4, 1028), (3, 37, 41), (70,), (0, 5000)]


def make(device, dtype=F32, kind=AdamW8bit, shapes=SHAPES, **options):
    return kind(parameters(device, dtype, shapes), **options)


def updates(device, gradients, **options):
    """Yields our update and that of float64 moments for each gradient, in units of the rate."""
    optimizers = None
    for gradient in gradients:
        if optimizers is None:
            options = {"lr": 1, "weight_decay": 0, **options}
            p, exact = (
                torch.zeros_like(gradient, device=device),
                torch.zeros_like(gradient).double(),
            )
            optimizers = AdamW8bit([p], **options), torch.optim.AdamW([exact], **options)
        p.zero_().grad, exact.zero_().grad = gradient.to(device), gradient.double()
        for optimizer in optimizers:
            optimizer.step()
        yield p.to("cpu", F64, copy=True), exact.clone()


def stacked(pairs):
    return map(torch.stack, zip(*pairs, strict=True))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def assert_not_much_larger(got, wanted):
    assert (got.abs() <= 2.5 * wanted.abs() + 0.25).all()


def moments(optimizer, place=0):
    return [optimizer.state_dict()["state"][place][name].float() for name in MOMENTS]


@pytest.mark.parametrize(
    "dtype, options",
    [
        (F32, {}),
        (F32, {"amsgrad": True, "maximize": True, "weight_decay": 0.3, "betas": (0.8, 0.9)}),
        (F32, {"eps": 1e-3}),
    ],
    ids=str,
)
def test_follows_torch(device, dtype, options):
    ours, theirs = (
        train(make(device, dtype, kind, **options), 25, skips=True)
        for kind in (AdamW8bit, torch.optim.AdamW)
    )
    starts = parameters(device, dtype, SHAPES[:4])
    for got, wanted, start in zip(contents(ours), contents(theirs), starts, strict=False):
        assert error(got["p"] - start, wanted["p"] - start) < (0.05 if "scales" in got else 1e-4)
        assert got["step"] == wanted["step"] and ("scales" in got) == (start.numel() >= 4096)


def test_the_first_step_is_exact(device):
    ((got, wanted),) = updates(device, [torch.randn(4096) * torch.logspace(-12, 12, 4096)])
    assert_close(got, wanted, rtol=2e-6, atol=0)


def test_a_value_takes_two_bytes_and_a_sixteenth(device):
    (own,) = train(make(device, BF16, shapes=[(256, 250)]), 1).state.values()
    assert sum(x.nbytes for x in own.values()) == 256 * 250 * 2.0625 + 8


def test_the_state_has_the_format_of_the_manual(device):
    p = torch.zeros(4100, device=device)
    optimizer = AdamW8bit([p], amsgrad=True)
    for _ in range(3):
        p.grad = torch.randn_like(p) * 1e-8 ** (
            torch.rand_like(p) * torch.linspace(0, 1, 4100).to(p)
        )
        p.grad[::7] = 0
        optimizer.step()
    own, saved = optimizer.state[p], optimizer.state_dict()["state"][0]
    for name, key in (("max_exp_avg_sq", "max_scales"), ("exp_avg_sq", "scales")):
        scales = own[key].cpu().repeat_interleave(64)[:4100]
        bits = (scales >> 16) + (own[name].cpu().int() << (scales >> 8 & 7))
        assert torch.equal(bits.short().view(BF16) * (own[name].cpu() != 0), saved[name])
    assert len((scales >> 8 & 7).unique()) > 2
    code, offset = own["exp_avg"].cpu().int(), scales.to(torch.int8)
    e, f = code >> 4 & 7, code & 15
    units = torch.where(e == 0, f / 8, (1 + f / 16) * 2.0**e) * torch.where(code < 0, -1, 1)
    assert torch.equal(units * 2.0 ** (offset + ((bits >> 7) - 127) // 2), saved["exp_avg"].float())


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.99999), (0.0, 0.999)])
def test_updates_are_near_and_unbiased(device, betas):
    gradients = (0.3 + torch.randn(4096) for _ in range(300))
    got, wanted = stacked(updates(device, gradients, betas=betas))
    assert error(got, wanted) < 0.1 and got.sum() / wanted.sum() == pytest.approx(1, abs=0.005)


def test_elements_without_gradients_cost_their_neighbours_no_precision(device):
    is_live = torch.arange(4096) % 16 != 3
    gradients = ((0.3 + torch.randn(4096)) * is_live for _ in range(1000))
    got, wanted = stacked(updates(device, gradients))
    assert error(got, wanted) < 0.06 and got.sum() / wanted.sum() == pytest.approx(1, abs=0.005)
    assert not got[:, ~is_live].any()


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_float64_parameters_keep_their_range(device, size):
    got, wanted = stacked(updates(device, torch.randn(5, 4096, dtype=F64) * size, eps=1e-80))
    assert_close(got, wanted, rtol=1e-9, atol=0)
    first = train(make(device, F64), 2)
    assert_same(train(resumed(first, AdamW8bit), 2), train(first, 2))


def test_a_block_whose_gradients_span_eight_orders_trains_everywhere(device):
    sizes = torch.logspace(-8, 0, 64).repeat(64)
    gradients = ((0.3 + torch.randn(4096)) * sizes for _ in range(300))
    got, wanted = stacked(updates(device, gradients, eps=1e-16))
    assert_not_much_larger(got, wanted)
    by_size = got.view(-1, 64).sum(0) / wanted.view(-1, 64).sum(0)
    assert error(got, wanted) < 0.25 and 0.95 < by_size.min() and by_size.max() < 1.1


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_a_huge_gradient_makes_no_other_update_large(device, size):
    def gradients():
        for step in range(200):
            gradient = torch.randn(4096) * 1e-4
            gradient[5::64] *= size * 1e4 if step == 50 else 1
            yield gradient

    got, wanted = stacked(updates(device, gradients()))
    assert_not_much_larger(got, wanted)
    assert size > 1e4 or error(got, wanted) < 0.25


def test_a_first_moment_that_outlives_its_second_makes_no_neighbour_large(device):
    """With these betas, exact AdamW itself takes huge steps where the gradient stops."""
    goes_on = torch.arange(4096) % 64 != 5
    gradients = (torch.randn(4096) * (goes_on | (step < 6)) for step in range(150))
    got, wanted = stacked(updates(device, gradients, betas=(0.9, 0.5)))
    assert got.abs().max() < wanted.abs().max() and wanted.abs().max() > 1e4
    assert got[:, goes_on].abs().max() < 3 * wanted[:, goes_on].abs().max()


def test_rows_that_get_a_gradient_once_in_1000_steps(device):
    """A row has 40 elements, so it shares its blocks. Every eighth row has a gradient each time."""

    def gradients():
        for step in range(2100):
            gradient = torch.zeros(128, 40)
            gradient[::8] = torch.randn(16, 40)
            gradient[1::2] = torch.randn(64, 40) * (step % 1000 == 0)
            yield gradient

    got, wanted = stacked(updates(device, gradients()))
    assert_not_much_larger(got, wanted)
    assert not got[:, 2::8].any()
    assert error(got[2000:, 1::2].sum(0), wanted[2000:, 1::2].sum(0)) < 0.15


@pytest.mark.parametrize("beta, steps", [(0.9, 300), (0.999, 1000), (0.99999, 1000)])
def test_moments_decay_through_a_long_run_of_zeros(device, beta, steps):
    p = torch.zeros(64, 1024, device=device)
    optimizer, p.grad = (
        AdamW8bit([p], betas=(0.9, beta), rounding="nearest"),
        1 + torch.rand_like(p),
    )
    optimizer.step()
    start, p.grad = moments(optimizer)[1], torch.zeros_like(p)
    for _ in range(steps):
        optimizer.step()
    first, second = moments(optimizer)
    assert math.log(second.sum() / start.sum()) == pytest.approx(steps * math.log(beta), rel=0.03)
    assert first.abs().max() < 1e-12


def test_moments_reach_zero_and_start_again(device):
    gradients = [torch.randn(4096), *[torch.zeros(4096)] * 500, torch.randn(4096)]
    got, wanted = stacked(updates(device, gradients, betas=(0.5, 0.5)))
    assert not got[-2].any()
    assert_close(got[-1], wanted[-1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_spoils_only_its_own_element(device, bad, amsgrad):
    gradients = torch.randn(30, 4096)
    gradients[10, 70] = bad
    got, wanted = stacked(updates(device, gradients, amsgrad=amsgrad))
    assert got.isnan().nonzero().tolist() == [[10, 70]] and wanted[10, 70].isnan()
    assert error(got[:, 71:128], wanted[:, 71:128]) < 0.15


def test_a_gradient_whose_square_overflows_spoils_nothing(device):
    gradients = torch.randn(30, 4096)
    gradients[10, 70] = 1e30
    got, wanted = stacked(updates(device, gradients))
    assert got.abs().max() < 2 and error(got[:, 71:128], wanted[:, 71:128]) < 0.15


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_half_weights_lose_no_small_update(device, dtype):
    p = torch.ones(20_000, dtype=dtype, device=device)
    optimizer, p.grad = AdamW8bit([p], lr=1e-4, weight_decay=0), torch.full_like(p, 1e-4)
    for _ in range(200):
        optimizer.step()
    assert p.double().mean().item() == pytest.approx(0.98, abs=3e-4)


def test_a_new_optimizer_draws_new_bits(device):
    p = torch.ones(20_000, dtype=BF16, device=device)
    for _ in range(25):
        descend(p, 4, AdamW8bit)
    assert_all_moved(p)


def layouts(device):
    """Gives a channels_last parameter, a transposed one, and a slice with gaps."""
    convolution, matrix, wide = parameters(device, F32, [(32, 16, 3, 3), (70, 90), (70, 182)])
    return [
        convolution.detach().contiguous(memory_format=torch.channels_last),
        matrix.detach().t(),
        wide.detach()[:, 1::2],
    ]


def test_any_layout_of_parameter_and_gradient(device):
    ours, theirs = AdamW8bit(layouts(device)), torch.optim.AdamW(layouts(device))
    for step in range(10):
        for optimizer in (ours, theirs):
            give_gradients(params := optimizer.param_groups[0]["params"], step)
            for p in params * (step % 2):
                p.grad = torch.empty_like(p).copy_(p.grad)
            if step == 5:
                params[0].data = params[0].contiguous()
            optimizer.step()
    for place, start in enumerate(layouts(device)):
        got, wanted = (contents(x)[place]["p"] - start for x in (ours, theirs))
        assert error(got, wanted) < 0.05
        assert error(moments(ours, place)[0], contents(theirs)[place]["exp_avg"].cpu()) < 0.1


def test_a_state_with_other_strides_resumes_bit_for_bit(device):
    first = train(AdamW8bit(layouts(device)[:2]), 3)
    assert_same(train(resumed(first, AdamW8bit), 3), train(first, 3))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_state_resumes_bit_for_bit(device, amsgrad):
    """The gradients' sizes give blocks every coarseness, and reach float32's subnormals."""
    sizes = 10 ** (torch.rand(400, 64) * torch.linspace(0, -24, 400)[:, None])
    sizes *= 10 ** torch.randint(-20, 15, (400, 1)).float()
    sizes[::3, ::5] = 0

    def run(optimizer, steps):
        for step in steps:
            source = torch.Generator().manual_seed(step)
            (p,) = optimizer.param_groups[0]["params"]
            p.grad = (torch.randn(400, 64, generator=source) * sizes).to(p)
            optimizer.step()
        return optimizer

    first = run(make(device, BF16, shapes=[(400, 64)], amsgrad=amsgrad, seed=3), range(20))
    others = [resumed(first, AdamW8bit), through_a_file(first, weights_only=False)]
    assert_close(others[0].state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    run(first, range(20, 25))
    for other in others:
        assert_same(run(other, range(20, 25)), first)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
def test_a_state_loads_into_other_optimizers_and_back(device, kind, dtype):
    ours = train(make(device, dtype, lr=0.02), 5)
    other = resumed(ours, kind)
    for place in range(4):
        got = [contents(other)[place][name].float().cpu() for name in MOMENTS]
        assert_close(got, moments(ours, place), rtol=0, atol=0, check_device=False)
    back = resumed(train(other, 5), AdamW8bit)
    assert back.param_groups[0]["lr"] == 0.02 and contents(back)[0]["step"] == 10
    for got, name in zip(moments(back), MOMENTS, strict=True):
        assert error(got, contents(other)[0][name].float().cpu()) < 0.02
    assert "scales" in contents(train(back, 1))[0]


def test_a_state_that_is_assigned_goes_on(device):
    """ZeroRedundancyOptimizer loads a state in this way."""
    first = train(make(device), 3)
    second = resumed(first, AdamW8bit)
    for p, own in zip(second.state, first.state_dict()["state"].values(), strict=True):
        second.state[p] = copy.deepcopy(own)
    assert_same(train(second, 2), train(first, 2))


def test_the_codes_of_a_live_state_are_not_taken_for_moments():
    optimizer = train(make("cpu"), 1)
    saved = optimizer.state_dict() | {"state": dict(enumerate(optimizer.state.values()))}
    with pytest.raises(TypeError, match="a plain floating-point exp_avg, got torch.int8"):
        make("cpu", kind=AdamW).load_state_dict(saved)


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_torchaos_state_is_refused(kind):
    peer = pytest.importorskip("torchao.optim")
    p = torch.ones(4096, requires_grad=True)
    theirs = peer.AdamW8bit([p])
    moment = theirs._new_buffer(p, True)
    theirs.state[p] = {"step": torch.ones(()), "exp_avg": moment, "exp_avg_sq": moment}
    with pytest.raises(TypeError, match="a plain floating-point exp_avg, got OptimState8bit"):
        kind([p]).load_state_dict(theirs.state_dict())


def test_a_saved_state_dtype_is_dropped():
    loaded = resumed(train(make("cpu", BF16, AdamW, state_dtype=F32), 1), AdamW8bit)
    assert loaded.param_groups[0]["state_dtype"] is None and "scales" in contents(loaded)[0]
    with pytest.raises(TypeError, match="AdamW8bit: a group must have no state_dtype"):
        AdamW8bit([{"params": parameters(), "state_dtype": F32}])


def test_a_state_of_another_shape_changes_nothing():
    optimizer = train(make("cpu"), 2)
    before = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match=r"parameter 0 an exp_avg of shape \(64, 128\)"):
        optimizer.load_state_dict(
            train(make("cpu", shapes=[(128, 64), *SHAPES[1:]]), 1).state_dict()
        )
    assert_same(optimizer, before)


def test_a_state_that_is_zeroed_in_place_starts_again(device):
    optimizer = train(make(device), 3)
    for x in (x for own in optimizer.state.values() for x in own.values()):
        x.zero_()
    assert not any(x.any() for x in moments(optimizer))


def test_amsgrad_may_begin_later(device):
    optimizer = train(make(device), 3)
    optimizer.param_groups[0]["amsgrad"] = True
    assert_same(train(resumed(optimizer, AdamW8bit), 2), train(optimizer, 2))


def test_grad_scaler(device):
    def run(scale):
        optimizer = train(make(device, fused=True), 1)
        params = optimizer.param_groups[0]["params"]
        for step in (1, None, 2) if scale else (1, 2):
            give_gradients(params, step or 9)
            if scale:
                optimizer.found_inf = torch.tensor(float(step is None), device=device)
                optimizer.grad_scale = torch.tensor(scale, device=device)
                torch._foreach_mul_([p.grad for p in params], scale)
            optimizer.step()
        return optimizer, [p.grad for p in params]

    (scaled, got), (plain, wanted) = run(1024.0), run(None)
    assert_same(scaled, plain)
    assert_close(got, wanted, rtol=0, atol=0)


def test_a_changing_rate_or_step_compiles_nothing(device, monkeypatch):
    optimizer = train(make(device), 1)
    for name in ("signature", "launch", "plan", "kernel"):
        monkeypatch.setattr(service, name, None)
    optimizer.param_groups[0].update(lr=0.3, betas=(0.5, 0.6))
    assert contents(train(optimizer, 2))[0]["step"] == 3


@pytest.mark.cuda
def test_many_parameters_agree_with_the_cpu():
    """The moments take only exact operations, and so have the same bits on both devices."""
    shapes = [*SHAPES, *[(96, 64), (9, 1000)] * 40, (1500, 1000)]
    got, wanted = (train(make(at, BF16, shapes=shapes, lr=0), 3) for at in ("cuda", "cpu"))
    assert_same(got, wanted)


@pytest.mark.cuda
def test_a_graph_repeats_the_bits():
    ours, plain = (
        train(make("cuda", BF16, capturable=x, max_grad_norm=1), 1) for x in (True, False)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(3):
        graph.replay()
        plain.step()
    assert_same(ours, plain)


@pytest.mark.cuda
def test_a_step_does_not_wait_and_no_temporary_grows_with_the_model():
    optimizer = train(make("cuda", BF16, shapes=[(2048, 1024)] * 20, max_grad_norm=1), 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2**21
    optimizer.state_dict()
    assert torch.cuda.max_memory_allocated() - before <= 2048 * 1024 * 4 + 2**21
