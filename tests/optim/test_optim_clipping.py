"""Tests max_grad_norm against clip_grad_norm_."""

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
    SHAPES,
    assert_follows,
    assert_same,
    contents,
    give_gradients,
    parameters,
    through_a_file,
    train,
)
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from torchops.optim import AdamW, AdamW8bit

LARGE = [*SHAPES, (300, 257), (70_000,)]


def grouped(params):
    return [{"params": params[:2], "lr": 0.01}, {"params": params[2:], "maximize": True}]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("limit", [0.01, 30, math.inf])
def test_takes_the_step_that_follows_clip_grad_norm(device, dtype, limit):
    mine, theirs = (parameters(device, dtype, LARGE) for _ in range(2))
    ours, stock = AdamW(grouped(mine), max_grad_norm=limit), torch.optim.AdamW(grouped(theirs))
    for step in range(6):
        give_gradients(mine, step, skips=True), give_gradients(theirs, step, skips=True)
        unclipped = copy.deepcopy([p.grad for p in theirs])
        norm = clip_grad_norm_(theirs, limit)
        ours.step(), stock.step()
        assert_close(ours.grad_norm, norm, rtol=1e-5, atol=0)
        assert_close([p.grad for p in mine], unclipped, rtol=0, atol=0)
    assert_follows(ours, stock)


def test_bytes_hold_the_clipped_moments(device):
    params = parameters(device, F32, LARGE)
    optimizer = train(AdamW8bit(params, max_grad_norm=2), 1)
    first = torch.cat(
        [x["exp_avg"].flatten().cpu() for x in optimizer.state_dict()["state"].values()]
    )
    assert first.norm().item() == pytest.approx(0.2, rel=1e-3)


def test_the_norm_of_mixed_dtypes_and_layouts_is_exact_to_float32(device):
    shapes = [(300, 257), (5,), (8, 64, 3, 3), (1100, 1000)]
    params = [p for dtype in (BF16, F16, F32) for p in parameters(device, dtype, shapes)]
    give_gradients(params, 0)
    params[0].grad = params[0].grad.t().contiguous().t()
    params[1].grad = params[1].grad[:1].expand(5)
    optimizer = AdamW(params, max_grad_norm=1)
    optimizer.step()
    wanted = torch.cat([p.grad.double().flatten() for p in params]).norm()
    assert_close(optimizer.grad_norm, wanted.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_skips_the_step(device, kind, bad):
    ours, plain = (train(kind(parameters(device, BF16, LARGE), max_grad_norm=1), 2) for _ in "ab")
    ours.param_groups[0]["params"][-1].grad[17] = bad
    ours.step()
    assert_close(ours.grad_norm.item(), bad, equal_nan=True)
    # AdamW8bit may give the same moments other codes, so their decoded values are compared.
    left = [(x.param_groups[0]["params"], x.state_dict()["state"]) for x in (ours, plain)]
    assert_close(*left, rtol=0, atol=0)
    assert_same(train(ours, 2), train(plain, 2))


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_the_norm_is_of_the_unscaled_gradients(device, fused, unscales_first):
    def run(kind, **options):
        optimizer = kind(params := parameters(device), **options)
        scaler = torch.amp.GradScaler(device)
        for step in range(5):
            optimizer.zero_grad()
            factor = math.inf if step == 2 else 1
            scaler.scale(sum((p * p).sum() for p in params) * factor).backward()
            if unscales_first or not options:
                scaler.unscale_(optimizer)
            if not options:
                optimizer.grad_norm = clip_grad_norm_(params, 3)
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    ours, theirs = run(AdamW, fused=fused, max_grad_norm=3), run(torch.optim.AdamW)
    assert_follows(ours, theirs)
    assert_close(ours.grad_norm, theirs.grad_norm)


def test_the_limit_may_change_and_each_norm_is_kept(device):
    optimizer, norms = AdamW(parameters(device)), []
    for step, limit in enumerate([None, numpy.float32(1), 2, None]):
        optimizer.max_grad_norm = limit
        norms.append(train(optimizer, [step]).grad_norm)
    assert norms[0] is norms[3] is None and 8 < norms[1] / norms[2] < 12
    assert contents(optimizer)[0]["step"] == 4


def test_no_gradients_have_a_norm_of_zero():
    optimizer = AdamW(parameters(), max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == 0 and not optimizer.state


def test_a_pickle_keeps_the_limit_and_a_state_dict_leaves_it_alone():
    first = train(AdamW(parameters(), max_grad_norm=0.5), 2)
    assert_same(train(through_a_file(first, weights_only=False), 2), train(first, 2))
    second = AdamW(parameters(), max_grad_norm=7)
    second.load_state_dict(first.state_dict())
    assert second.max_grad_norm == 7


@pytest.mark.parametrize(
    "limit, error",
    [
        (0, ValueError),
        (-1.0, ValueError),
        (math.nan, ValueError),
        ("1", TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_limit_changes_nothing(limit, error):
    with pytest.raises(error, match="max_grad_norm must be"):
        AdamW8bit(parameters(), max_grad_norm=limit)
    optimizer = AdamW(parameters())
    optimizer.max_grad_norm = limit
    with pytest.raises(error, match="max_grad_norm must be"):
        train(optimizer, 1)
    assert_same(optimizer, AdamW(parameters()))


def test_a_limit_in_a_group_is_refused():
    with pytest.raises(ValueError, match="max_grad_norm must not be in a group"):
        AdamW([{"params": parameters(), "max_grad_norm": 1}])


def test_the_shards_of_fsdp1_are_refused():
    """Each rank would clip by the norm of its own shards."""
    optimizer = AdamW([FlatParameter(torch.ones(8))], max_grad_norm=1)
    _set_fsdp_flattened(optimizer.param_groups[0]["params"][0])
    with pytest.raises(ValueError, match="must be None under FullyShardedDataParallel"):
        train(optimizer, 1)


@pytest.mark.cuda
def test_one_norm_covers_two_devices():
    def mixed():
        return [*parameters("cpu")[:2], *parameters("cuda")[2:]]

    ours, theirs = AdamW(mixed(), max_grad_norm=1), AdamW(parameters(), max_grad_norm=1)
    assert_follows(train(ours, 4), train(theirs, 4))


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_a_run_whose_only_step_was_skipped_resumes_with_its_bits(device, kind):
    first = kind(parameters(device, BF16, LARGE), max_grad_norm=1.0)
    for p in first.param_groups[0]["params"]:
        p.grad = torch.full_like(p, math.inf)
    first.step()
    second = kind(parameters(device, BF16, LARGE), max_grad_norm=1.0)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(train(second, 2), train(first, 2))


def test_each_of_a_thousand_parameters_counts_only_the_steps_taken(device):
    optimizer = train(AdamW(params := parameters(device, F32, [(3,)] * 1000), max_grad_norm=1), 2)
    params[500].grad[0] = math.inf
    optimizer.step()
    assert {float(state["step"]) for state in train(optimizer, 1).state.values()} == {3}


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_a_skipped_step_keeps_every_bit(device, kind):
    """Comparing values would not see a zero that changes its sign."""
    p = torch.ones(8192, device=device)
    optimizer, p.grad = kind([p], max_grad_norm=1.0), torch.randn_like(p)
    optimizer.step()
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"][::3] *= 0
    optimizer.load_state_dict(saved)
    p[::2] = torch.randn_like(p[::2]) * 0

    def bits():
        state = optimizer.state_dict()["state"][0]
        return [x.clone().view(torch.uint8) for x in (p, state["exp_avg"], state["exp_avg_sq"])]

    before, p.grad[0] = bits(), torch.nan
    optimizer.step()
    assert_close(bits(), before, rtol=0, atol=0)
