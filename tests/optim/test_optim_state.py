"""Tests resuming from AdamW's state, and passing that state to and from torch's AdamW."""

import copy

import numpy
import pytest
import torch
from helpers.optimizers import (
    BF16,
    F16,
    F32,
    assert_follows,
    assert_same,
    contents,
    parameters,
    resumed,
    through_a_file,
    train,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

from torchops.optim import AdamW


@pytest.mark.parametrize(
    "dtype, options",
    [
        (BF16, {}),
        (BF16, {"state_dtype": F32, "seed": 7, "amsgrad": True}),
        (BF16, {"capturable": True}),
        (F16, {}),
        (F32, {"state_dtype": BF16}),
    ],
    ids=str,
)
def test_a_resumed_run_repeats_the_bits(device, dtype, options):
    whole = train(AdamW(parameters(device, dtype), 0.01, **options), 4, skips=True)
    others = [resumed(whole), resumed(whole, **options), through_a_file(whole, weights_only=False)]
    for optimizer in (whole, *others):
        torch.seed()
        train(optimizer, range(4, 9), skips=True)
        assert_same(optimizer, whole)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_passes_both_ways(device, kinds, options):
    first = train(kinds[0](parameters(device), 0.02, **options), 4, skips=True)
    assert_follows(train(resumed(first, kinds[1]), range(4, 9)), train(first, range(4, 9)))


def test_loading_keeps_the_settings_that_torch_lacks(device):
    theirs = train(torch.optim.AdamW(parameters(device, BF16), lr=0.5), 2)
    ours = resumed(theirs, state_dtype=F32, seed=3, rounding="nearest")
    wanted = {"lr": 0.5, "state_dtype": F32, "seed": 3, "rounding": "nearest"}
    assert wanted.items() <= ours.param_groups[0].items()
    assert_close(
        contents(ours)[0]["exp_avg"], contents(theirs)[0]["exp_avg"].float(), rtol=0, atol=0
    )


def test_a_given_state_dtype_outranks_the_saved_one():
    wide = train(AdamW(parameters(dtype=BF16), state_dtype=F32), 2)
    narrow = train(resumed(wide, state_dtype=BF16), 1)
    assert {contents(narrow)[0][name].dtype for name in ("exp_avg", "exp_avg_sq")} == {BF16}


@pytest.mark.parametrize("change", ["amsgrad", "state_dtype", "model", "one moment"])
def test_a_run_resumes_after_a_change_between_steps(change):
    optimizer = train(AdamW(params := parameters(), seed=numpy.int64(3)), 2)
    if change == "model":
        for p in params:
            p.data, p.grad = p.data.bfloat16(), None
    elif change == "one moment":
        optimizer.state[params[0]]["exp_avg_sq"] = optimizer.state[params[0]]["exp_avg_sq"].double()
    else:
        optimizer.param_groups[0][change] = {"amsgrad": True, "state_dtype": BF16}[change]
    assert_same(train(resumed(optimizer), 3), train(optimizer, 3))


def test_a_whole_state_for_a_distributed_checkpoint():
    model = torch.nn.Linear(3, 4, dtype=BF16)
    first, second = train(AdamW(model.parameters(), state_dtype=F32), 2), AdamW(model.parameters())
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    saved = get_optimizer_state_dict(model, first, options=options)
    model.zero_grad()
    set_optimizer_state_dict(model, second, saved, options=options)
    assert_same(first, second)


def test_hooks_see_ordinary_state_and_the_saved_state_stays():
    saved = train(torch.optim.AdamW(parameters()), 1).state_dict()
    saved["state"][0]["step"] = 1  # as torch 1.11 saved it
    before, seen, optimizer = copy.deepcopy(saved), [], AdamW(params := parameters())
    optimizer.register_load_state_dict_pre_hook(lambda _, x: seen.append(x["state"][0]["step"]))
    optimizer.register_load_state_dict_post_hook(lambda x: seen.append(x.state[params[0]]["step"]))
    optimizer.load_state_dict(saved)
    assert seen == [1, torch.tensor(1.0)] and saved["param_groups"] == before["param_groups"]
    assert_close(saved["state"], before["state"])


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: AdamW(parameters()[::-1]), r"parameter 0 an exp_avg of shape \(33, 70\)"),
        (lambda: AdamW(parameters()[:2]), "doesn't match the size"),
        (lambda: torch.optim.SGD(parameters(), momentum=0.9), "without betas"),
        (lambda: torch.optim.Adamax(parameters()), "no 'exp_avg_sq' for parameter 0"),
        (lambda: torch.optim.Adam(parameters(), weight_decay=0.1), "not decoupled"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    optimizer, twin = (train(AdamW(parameters(), lr=0.3), 2) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(train(other(), 1).state_dict())
    assert_same(train(optimizer, 1), train(twin, 1))
