"""Tests that AdamW's random bits never repeat: not in a new optimizer, nor past 2^24 steps."""

import copy

import pytest
import torch
from helpers.examples import example
from helpers.optimizers import (
    BF16,
    F16,
    F32,
    agreement,
    assert_all_moved,
    assert_same,
    constant,
    contents,
    descend,
    parameters,
    resumed,
    train,
)

from torchops._optim import salts
from torchops.optim import AdamW


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_a_new_optimizer_moves_every_element(device, name, copies, steps):
    kind = AdamW if name == "AdamW" else example("lion.py")[name]
    (p,) = constant(device, 1.0, 1.0, size=4000)
    for _ in range(100 // steps):
        p = p.detach().clone().requires_grad_() if copies else p
        descend(p, steps, kind)
    assert_all_moved(p.detach())


def zero_in_place(state):
    for entries in state.values():
        for x in entries.values():
            if isinstance(x, torch.Tensor):
                x.zero_()


@pytest.mark.parametrize("reset", [dict.clear, zero_in_place])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_cleared_state_moves_every_element(device, reset, capturable):
    params = constant(device, 1.0, 1.0, size=4000)
    optimizer = AdamW(params, weight_decay=0, capturable=capturable)
    for _ in range(100):
        reset(optimizer.state)
        optimizer.step()
    assert_all_moved(params[0].detach())


def test_zeroing_one_parameters_state_moves_every_element(device):
    optimizer = AdamW(params := constant(device, 1.0, 1.0, 2, size=4000), weight_decay=0)
    optimizer.found_inf = torch.zeros((), device=device)
    for _ in range(100):
        zero_in_place({1: optimizer.state.get(params[1], {})})
        optimizer.step()
    assert_all_moved(params[1].detach())


@pytest.mark.cuda
def test_zeroing_the_state_between_replays_moves_every_element():
    params = constant("cuda", 1.0, 1.0, size=4000)
    optimizer = AdamW(params, weight_decay=0, capturable=True)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(99):
        zero_in_place(optimizer.state)
        graph.replay()
    assert_all_moved(params[0].detach())


def test_loading_one_state_for_each_round_moves_every_element(device):
    optimizer = AdamW(params := constant(device, 1.0, 1.0, size=4000), weight_decay=0)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    for _ in range(99):
        optimizer.load_state_dict(copy.deepcopy(saved))
        optimizer.step()
    assert_all_moved(params[0].detach())


def test_going_back_to_a_checkpoint_repeats_the_bits(device):
    optimizer = train(AdamW(params := parameters(device, BF16)), 2)
    saved, weights = copy.deepcopy((optimizer.state_dict(), params))
    wanted = copy.deepcopy(train(optimizer, 3))
    for _ in range(2):
        for p, weight in zip(params, weights, strict=True):
            p.data.copy_(weight)
        optimizer.load_state_dict(copy.deepcopy(saved))
        assert_same(train(optimizer, 3), wanted)


@pytest.mark.parametrize("starts", [[1.0], [1.0, 0.75]], ids=str)
def test_a_parameter_reset_to_an_earlier_value_gets_new_random_bits(device, starts):
    (p,), moves = constant(device, 1.0, 1.0, size=1), []
    for start in starts * 200:
        p.data.fill_(start)
        descend(p, 1)
        moves.append(p.item() < start)
    for first in range(len(starts)):
        assert sum(moves[first :: len(starts)]) == pytest.approx(200 * 0.256, abs=25)


def test_a_trained_parameter_can_still_be_swapped():
    (p,) = constant("cpu", 1.0, 1.0, size=3)
    descend(p, 1)
    torch.utils.swap_tensors(p, torch.zeros(3, dtype=BF16, requires_grad=True))
    assert not p.any()


def test_a_refused_step_uses_up_no_salt():
    params = parameters(dtype=BF16)
    with pytest.raises(ValueError, match="overlaps"):
        train(AdamW([*params, params[0].detach()]), 1)
    assert_same(train(AdamW(params), 2), train(AdamW(parameters(dtype=BF16)), 2))


@pytest.mark.parametrize("dtype", [BF16, F16, F32, torch.float64])
def test_a_fingerprint_sees_every_element_and_no_layout_or_device(device, dtype, monkeypatch):
    monkeypatch.setattr(salts, "_CHUNK", 8)
    x = torch.randn(5, 7).to(dtype)
    others = [x, x.flip(0)]
    for at in range(x.numel()):
        others.append(x.clone())
        others[-1].view(-1)[at] *= 2
    same = [x] * len(others)
    assert len({*salts.fingerprints(others, same), *salts.fingerprints(same, others)}) == 73
    turned = x.to(device).t().contiguous().t()
    assert salts.fingerprints([turned], [turned]) == salts.fingerprints([x], [x])


def test_the_salt_of_shards_reads_a_sample_in_any_layout(device):
    shards = [torch.randn(s).bfloat16() for s in [(3, 70, 130), (), (0, 4), (9000,)]]
    turned = [x.to(device) for x in shards]
    turned[0] = turned[0].mT.contiguous().mT
    before = salts.of_shards(shards).item()
    assert salts.of_shards(turned).item() == before
    turned[3][5] += 1
    assert salts.of_shards(turned).item() != before


@pytest.mark.parametrize("options", [{}, {"capturable": True}], ids=str)
def test_random_bits_and_the_step_count_advance_past_2_to_the_24_steps(device, options):
    optimizer = AdamW(params := constant(device, 1.0, 0.0), 1, weight_decay=2**-9, **options)
    optimizer.step()
    saved, results = copy.deepcopy(optimizer.state_dict()), []
    saved["state"][0]["step"] = torch.tensor(2.0**24 - 1)
    # A plain seed carries no count of the optimizer's steps, so loading takes the parameter's.
    saved["param_groups"][0]["seed"] = 0
    optimizer.load_state_dict(saved)
    for _ in range(4):
        params[0].data.fill_(1)
        optimizer.step()
        assert all(abs(agreement(params[0], x) - 0.5) < 0.02 for x in results)
        results.append(params[0].detach().clone())
    assert contents(optimizer)[0]["step"].item() == 2**24 + 3
    assert_same(train(resumed(optimizer), 2), train(optimizer, 2))


def test_salts_survive_a_round_trip_through_torchs_adamw(device):
    ours = train(AdamW(parameters(device, BF16), seed=5), 2)
    back = resumed(resumed(ours, torch.optim.AdamW))
    assert back.param_groups[0]["seed"] == 5
    assert_same(train(back, 3), train(ours, 3))
