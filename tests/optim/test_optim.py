"""Tests AdamW's arithmetic against torch's, its random bits, and what it refuses."""

import copy
import math

import numpy
import pytest
import torch
from helpers.optimizers import (
    BF16,
    F16,
    F32,
    F64,
    agreement,
    assert_follows,
    assert_same,
    constant,
    contents,
    give_gradients,
    parameters,
    train,
)
from torch.testing import assert_close

from torchops._codegen import service
from torchops.optim import AdamW

MOMENTS = ("exp_avg", "exp_avg_sq")


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.8, 0.9)},
        {"maximize": True, "lr": 0.01, "weight_decay": 0.3, "eps": 1e-3},
        {"betas": (0.0, 0.0), "weight_decay": 0},
        {"betas": (0.99, 0.999999), "foreach": False, "fused": False},
    ],
    ids=str,
)
def test_follows_torch(device, dtype, options):
    both = (kind(parameters(device, dtype), **options) for kind in (AdamW, torch.optim.AdamW))
    assert_follows(*(train(each, 25, skips=True) for each in both))


def test_has_the_defaults_of_torch():
    ours, theirs = AdamW(parameters()), torch.optim.AdamW(parameters())
    extra = {"rounding": "stochastic", "seed": 0, "state_dtype": None}
    assert isinstance(ours, torch.optim.Optimizer) and ours.defaults == theirs.defaults | extra


def test_the_first_step_is_exact_to_float32(device):
    """1 - 0.999 ** 1 in float32 is wrong in its fifth digit."""
    (p,) = constant(device, 0.0, 1.0, size=3, dtype=F32)
    AdamW([p], lr=1, eps=0).step()
    assert_close(p.detach(), torch.full_like(p, -1), rtol=5e-7, atol=0)


def test_groups_schedulers_and_a_closure(device):
    def run(kind):
        params = parameters(device)
        groups = [
            {"params": params[:2], "weight_decay": 0.5},
            {"params": params[2:4], "amsgrad": True},
        ]
        optimizer = kind(groups)
        optimizer.add_param_group({"params": params[4:], "maximize": True})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01, 0.02], 12)

        def closure():
            optimizer.zero_grad()
            loss = sum((p - 1).square().sum() for p in params)
            loss.backward()
            return loss

        losses = [(optimizer.step(closure), schedule.step())[0] for _ in range(10)]
        return optimizer, losses

    (ours, got), (theirs, wanted) = run(AdamW), run(torch.optim.AdamW)
    assert_follows(ours, theirs)
    assert_close(got, wanted)


@pytest.mark.parametrize(
    "spell",
    [
        lambda x, device: torch.tensor(x),
        lambda x, device: torch.tensor([x], device=device, dtype=F64),
        lambda x, device: torch.tensor(x, device=device),
        lambda x, device: numpy.float32(x),
    ],
)
def test_settings_as_tensors_and_numpy_numbers(device, spell):
    def run(spell):
        rate, *betas = (spell(x, device) for x in (2**-7, 0.75, 0.875))
        optimizer = AdamW(parameters(device, BF16), rate, betas, seed=numpy.int64(3))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            train(optimizer, [step])
            schedule.step()
        return optimizer

    assert_same(run(spell), run(lambda x, device: x))


def test_a_changing_rate_or_step_compiles_nothing(device, traces, monkeypatch):
    optimizer = train(AdamW(parameters(device, BF16)), 1)
    for name in ("signature", "launch", "kernel"):
        monkeypatch.setattr(service, name, None)
    for step, rate in enumerate([0, 1, 0.5, numpy.float32(0.1), torch.tensor(0.2)]):
        optimizer.param_groups[0].update(lr=rate, weight_decay=rate, betas=(step / 9, 0.9))
        train(optimizer, [step], skips=True)
    assert not traces and contents(optimizer)[1]["step"] == 5


def test_weight_decay_is_not_lost(device):
    def mean(rounding):
        (p,) = constant(device, 1.0, 0.0)
        optimizer = AdamW([p], lr=1e-3, weight_decay=0.1, rounding=rounding)
        for _ in range(1000):
            optimizer.step()
        return p.double().mean().item()

    assert mean("stochastic") == pytest.approx(0.905, abs=1e-3)
    assert mean("nearest") == 1


def test_the_second_moment_does_not_stall(device):
    def mean(rounding):
        optimizer = AdamW(constant(device, 1.0, 1.0), rounding=rounding)
        for _ in range(2000):
            optimizer.step()
        return contents(optimizer)[0]["exp_avg_sq"].double().mean().item()

    assert mean("stochastic") == pytest.approx(0.865, abs=2e-3)
    assert mean("nearest") < 0.3


@pytest.mark.parametrize(
    "dtype, state_dtype",
    [(BF16, None), (F16, None), (F16, BF16), (F32, BF16), (F64, F32), (BF16, F32)],
)
def test_each_value_goes_to_a_neighbour_without_bias(device, dtype, state_dtype):
    size, options = 200_000, {"lr": 0.0123, "amsgrad": True}
    ours = AdamW(
        constant(device, 0.75, 0.328125, size=size, dtype=dtype), **options, state_dtype=state_dtype
    )
    exact = torch.optim.AdamW(constant("cpu", 0.75, 0.328125, size=1, dtype=F64), **options)
    nearest = copy.deepcopy(ours)
    nearest.param_groups[0].update(rounding="nearest")
    nearest.param_groups[0]["params"][0].grad = ours.param_groups[0]["params"][0].grad
    for optimizer in (ours, exact, nearest):
        optimizer.step()
    for name in ("p", *MOMENTS, "max_exp_avg_sq"):
        got, wanted = contents(ours)[0][name].cpu(), contents(exact)[0][name].item()
        assert got.dtype == (dtype if name == "p" else state_dtype or {F16: F32}.get(dtype, dtype))
        if got.dtype.itemsize < max(dtype.itemsize, 4):
            low, high = got.unique().tolist()
            assert low < wanted < high and got.min().nextafter(got.max()) == got.max()
            assert abs(got.double().mean() - wanted) < 0.005 * (high - low)
            closer = low if wanted - low < high - wanted else high
            assert contents(nearest)[0][name].unique().tolist() == [closer]
        else:
            assert got.unique().tolist() == [pytest.approx(wanted, rel=1e-6)]


def test_random_bits_differ_between_parameters_steps_and_seeds(device):
    def decayed(seed=0, steps=1):
        params = constant(device, 1.0, 0.0, count=3)
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        optimizer = AdamW(groups, lr=1, weight_decay=2**-9, seed=seed)
        for _ in range(steps):
            for p in params:
                p.data.fill_(1)
            optimizer.step()
        return params

    results = [*decayed(), *decayed(steps=2), *decayed(seed=1), *decayed(seed=-(2**70) - 1)]
    for at, a in enumerate(results):
        assert all(abs(agreement(a, b) - 0.5) < 0.02 for b in results[:at])


def test_random_bits_ignore_the_generator_the_layout_and_the_other_parameters(device):
    plain = train(AdamW(parameters(device, BF16)), 3)
    params = [p.detach() for p in parameters(device, BF16)]
    memory = torch.zeros(70, 66, dtype=BF16, device=device)
    params[0] = memory[:, 1::2].t().copy_(params[0])
    params[1] = params[1].float()
    params[4] = params[4].contiguous(memory_format=torch.channels_last)
    torch.manual_seed(9)
    generator = torch.get_rng_state()
    other = AdamW([{"params": [p.requires_grad_()]} for p in params])
    for step in range(3):
        give_gradients(params, step)
        params[2].grad = None
        other.step()
    for at in (0, 4):
        assert_close(contents(other)[at], contents(plain)[at], rtol=0, atol=0)
    assert not memory[:, ::2].any() and torch.equal(generator, torch.get_rng_state())
    assert params[2] not in other.state


def test_a_step_bumps_the_version_counter(device):
    params = parameters(device)
    loss = params[0].square().sum()
    train(AdamW(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler(device, unscales_first, fused):
    def run(kind, **options):
        optimizer = kind(params := parameters(device), **options)
        scaler = torch.amp.GradScaler(device)
        for step in range(6):
            optimizer.zero_grad()
            factor = math.inf if step in (0, 3) else 1
            scaler.scale(
                sum((p * p).sum() for p in params[1:]) + params[0].sum() * factor
            ).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return optimizer, [p.grad for p in params], scaler.get_scale()

    ours, theirs = run(AdamW, fused=fused), run(torch.optim.AdamW)
    assert_follows(ours[0], theirs[0])
    assert_close(ours[1:], theirs[1:])
    assert contents(ours[0])[0]["step"] == 4


def test_grad_scaler_with_float16_parameters(device):
    (p,) = constant(device, 1.0, 0.0, dtype=F16)
    optimizer, scaler = AdamW([p], lr=1e-4, weight_decay=0, eps=0), torch.amp.GradScaler(device)
    for _ in range(50):
        optimizer.zero_grad()
        scaler.scale(p.float().sum() * 1e-8).backward()  # unscaled, it would round to 0
        scaler.step(optimizer)
        scaler.update()
    assert p.double().mean().item() == pytest.approx(0.995, abs=1e-4)


@pytest.mark.parametrize("state_dtype", [None, BF16, F32])
def test_small_float16_gradients_still_move_weights_by_the_learning_rate(device, state_dtype):
    p = torch.zeros(4000, dtype=F16, device=device, requires_grad=True)
    optimizer, p.grad = AdamW([p], state_dtype=state_dtype), torch.full_like(p, 1e-4)
    for _ in range(50):
        optimizer.step()
    assert_close(p.detach(), torch.full_like(p, -0.05), rtol=0.05, atol=0)


def test_a_compiled_step(device):
    optimizer = AdamW(params := parameters(device, BF16))
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for at in range(3):
        give_gradients(params, at)
        step()
    assert_same(optimizer, train(AdamW(parameters(device, BF16)), 3))


BAD_SETTINGS = [
    ("lr", -1.0, ValueError),
    ("lr", -1e-8, ValueError),
    ("lr", math.nan, ValueError),
    ("lr", math.inf, ValueError),
    ("lr", torch.tensor(-1.0), ValueError),
    ("lr", torch.ones(2), ValueError),
    ("lr", "1e-3", TypeError),
    ("betas", (1.0, 0.9), ValueError),
    ("betas", (0.9, -0.1), ValueError),
    ("betas", 0.9, ValueError),
    ("eps", -1e-8, ValueError),
    ("weight_decay", -0.1, ValueError),
    ("differentiable", True, ValueError),
    ("rounding", "up", ValueError),
    ("seed", 0.5, TypeError),
    ("state_dtype", torch.int8, TypeError),
    ("state_dtype", F16, TypeError),
]


@pytest.mark.parametrize("name, value, error", BAD_SETTINGS, ids=str)
def test_a_bad_setting_changes_nothing(name, value, error):
    params, message = parameters(), f"torchops.optim.AdamW: {name}"
    with pytest.raises(error, match=message):
        AdamW(params, **{name: value})
    optimizer = AdamW(params[:1])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": params[1:], name: value})
    optimizer.add_param_group({"params": params[1:]})
    optimizer.param_groups[1][name] = value
    with pytest.raises(error, match=message):
        train(optimizer, 1)
    assert_same(optimizer, AdamW(parameters()))


@pytest.mark.parametrize("rate", [1e-3, 0.1, 30.0])
def test_a_schedule_that_ends_at_zero_may_pass_it_by_a_rounding_error(rate):
    optimizer = AdamW(params := parameters(shapes=[(5,)]), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.0, 100)
    for step in range(100):
        train(optimizer, [step])
        schedule.step()
    group, before = optimizer.param_groups[0], params[0].clone()
    assert group["lr"] < 0
    group["weight_decay"] = 0.3 - 0.1 - 0.1 - 0.1
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, 2)
    assert torch.equal(params[0], before) and contents(optimizer)[0]["step"] == 102


def test_a_sparse_gradient_changes_nothing(device):
    optimizer = train(AdamW([{"params": [p]} for p in parameters(device)]), 2)
    before = copy.deepcopy(contents(optimizer))
    last = optimizer.param_groups[-1]["params"][0]
    last.grad = last.grad.to_sparse()
    with pytest.raises(TypeError, match="the gradient of parameter 4 must be dense"):
        optimizer.step()
    assert_close(contents(optimizer), before, rtol=0, atol=0)


def test_a_complex_parameter_is_refused_once_it_is_trained():
    odd = torch.ones(3, dtype=torch.complex64)
    optimizer = AdamW([*(params := parameters()), odd])
    give_gradients(params, 0)
    odd.requires_grad_().grad = torch.ones_like(odd)
    for call in (optimizer.step, lambda: AdamW([*params, odd])):
        with pytest.raises(TypeError, match="parameter 5 must be float16.*got torch.complex64"):
            call()
    assert_close(params, parameters(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_parameters_that_share_memory_are_refused():
    params = parameters()
    with pytest.raises(ValueError, match="each parameter once, but 5 is 1 again"):
        AdamW([*params, params[1]])
    optimizer = AdamW([*params, params[0].detach()[3].requires_grad_()])
    with pytest.raises(ValueError, match="AdamW: parameter [05] overlaps parameter [05] in memory"):
        train(optimizer, 1)
    assert_close(params, parameters(), rtol=0, atol=0)
    assert not optimizer.state


def test_the_error_for_weights_untied_by_loading_names_the_remedy():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(ValueError, match=r"parameter [01] overlaps.*assign=True.*tie_weights\(\)"):
        train(AdamW(model.parameters()), 1)
    model[1].weight = model[0].weight
    assert contents(train(AdamW(model.parameters()), 1))[0]["step"] == 1


@pytest.mark.cuda
def test_a_graph_repeats_the_bits_and_follows_the_rate():
    def make(**options):
        rate = torch.tensor(0.01, device="cuda")
        return train(AdamW(parameters("cuda", BF16), rate, **options), 1), rate

    (ours, rate), (plain, plain_rate) = make(capturable=True), make()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(3):
        rate.mul_(2), plain_rate.mul_(2)
        graph.replay()
        plain.step()
    assert_same(ours, plain)


@pytest.mark.cuda
def test_a_graph_holds_a_grad_scaler():
    def make():
        optimizer = AdamW(params := parameters("cuda"), capturable=True)
        scaler = torch.amp.GradScaler("cuda", init_scale=1.0)
        scaler.scale(params[0].sum())
        give_gradients(params, 0)

        def step():
            scaler.step(optimizer)
            scaler.update()

        step()
        return optimizer, step

    (ours, captured), (plain, step) = make(), make()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured()
    for _ in range(2):
        graph.replay()
        step()
    assert_same(ours, plain)
    assert contents(ours)[0]["step"] == 3


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("capturable, steps", [(False, 1), (True, 0)])
def test_a_capture_that_would_repeat_one_step_is_refused(capturable, steps):
    optimizer = train(AdamW(params := parameters("cuda"), capturable=capturable), steps)
    give_gradients(params, 0)
    with pytest.raises(RuntimeError, match="capturable=True and take one step"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            optimizer.step()


@pytest.mark.cuda
@pytest.mark.parametrize("scales", [False, True])
def test_a_later_step_does_not_wait_and_holds_only_the_moments(scales):
    params = parameters("cuda", BF16, [(512, 512)] * 4)
    optimizer = AdamW(params)
    give_gradients(params, 0)
    if scales:
        optimizer.found_inf, optimizer.grad_scale = torch.tensor([0.0, 4.0], device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(), optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (
        0 <= torch.cuda.max_memory_allocated() - before - 2 * sum(p.nbytes for p in params) < 2**13
    )


@pytest.mark.cuda
def test_parameters_on_two_devices():
    def mixed():
        return [*parameters("cpu")[:2], *parameters("cuda")[2:]]

    assert_follows(train(AdamW(mixed()), 4), train(torch.optim.AdamW(mixed()), 4))
