"""Tests AdamW's state in torch.distributed.checkpoint, and as earlier releases stored it."""

import pytest
import torch
from helpers.optimizers import (
    BF16,
    F16,
    F32,
    F64,
    assert_same,
    contents,
    parameters,
    resumed,
    through_a_file,
    train,
)
from helpers.paths import RELEASED
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

from torchops.optim import AdamW, AdamW8bit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def make(device="cpu", dtype=BF16, kind=AdamW, **settings):
    model = torch.nn.ParameterList(parameters(device, dtype, [(66, 70), (5,)]))
    return model, kind(model.parameters(), **settings)


def state_of(run, **options):
    run[1].zero_grad()
    states = get_state_dict(*run, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def load(run, folder, **options):
    checkpoint.load(state := state_of(run, **options), checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run[1]


@pytest.mark.parametrize(
    "options", [{}, {"flatten_optimizer_state_dict": True}, {"cpu_offload": True}], ids=str
)
@pytest.mark.parametrize(
    "dtype, state_dtype, is_refused",
    [(BF16, None, False), (F32, BF16, False), (BF16, F32, True), (F32, F64, True)],
)
def test_a_checkpoint_keeps_its_precision_or_is_refused(
    device, tmp_path, options, dtype, state_dtype, is_refused
):
    first, second = make(device, dtype, state_dtype=state_dtype, seed=7), make(device, dtype)
    train(first[1], 3)
    checkpoint.save(state_of(first, **options), checkpoint_id=tmp_path)
    if is_refused:
        with pytest.raises(ValueError, match=f"rounds them.*state_dtype={state_dtype}"):
            load(second, tmp_path, **options)
        assert second[1].param_groups[0]["state_dtype"] is None
        second[1].param_groups[0]["state_dtype"] = state_dtype
    assert_same(train(load(second, tmp_path, **options), 3), train(first[1], 3))


@pytest.mark.parametrize(
    "options", [{}, {"flatten_optimizer_state_dict": True}, {"cpu_offload": True}], ids=str
)
def test_a_checkpoint_of_bytes_resumes_bit_for_bit(device, tmp_path, options):
    first, second = (make(device, kind=AdamW8bit, amsgrad=True) for _ in range(2))
    train(first[1], 3)
    checkpoint.save(state_of(first, **options), checkpoint_id=tmp_path)
    assert_same(train(load(second, tmp_path, **options), 3), train(first[1], 3))


def test_an_optimizer_that_is_read_into_directly_is_refused_too(tmp_path):
    checkpoint.save({"optimizer": train(make(state_dtype=F32)[1], 2)}, checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match="Missing key"):
        checkpoint.load({"optimizer": train(make(amsgrad=True)[1], 1)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="saved with float32 moments, but has bfloat16 ones"):
        checkpoint.load({"optimizer": train(make()[1], 1)}, checkpoint_id=tmp_path)


def test_a_checkpoint_with_amsgrad_is_refused_without_it(tmp_path):
    train((run := make(amsgrad=True))[1], 2)
    checkpoint.save(state_of(run), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="no 'max_exp_avg_sq' for parameter 0.*amsgrad=True"):
        load(make(), tmp_path)


def test_a_state_dtype_that_no_step_has_applied_yet_is_saved():
    first, second = train(make()[1], 2), train(make()[1], 1)
    first.param_groups[0]["state_dtype"] = F32
    second.load_state_dict(first.state_dict())
    wanted = contents(first)[0]["exp_avg"].float()
    assert_close(contents(second)[0]["exp_avg"], wanted, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
def test_checkpoints_pass_through_the_optimizer_of_torch(tmp_path, kind):
    train((run := make(kind=kind))[1], 3)
    checkpoint.save(state_of(run), checkpoint_id=tmp_path)
    assert_same(resumed(load(make(kind=torch.optim.AdamW), tmp_path)), resumed(run[1]))


def test_a_checkpoint_without_salts_loads_whole(tmp_path):
    """The released file holds a state_dict with float32 counts and plain seeds."""
    record = torch.load(RELEASED / "e300795" / "adamw.pt")
    weights, saved = record["before"]["weights"], record["before"]["state"]
    checkpoint.save({"optimizer": saved}, checkpoint_id=tmp_path)
    blanks = [torch.ones_like(x) for x in weights]
    last = {"params": blanks[1:], "amsgrad": True, "state_dtype": BF16}
    optimizer = train(AdamW([{"params": blanks[:1]}, last]), 1)
    checkpoint.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    for blank, weight, gradient in zip(blanks, weights, record["gradients"], strict=True):
        blank.copy_(weight).grad = gradient
    optimizer.step()
    assert_close(blanks, record["after"]["weights"], rtol=0, atol=0)


def test_saved_float16_moments_become_float32():
    old = train(make(dtype=F16)[1], 2)
    old.param_groups[0]["state_dtype"] = F16
    for own in old.state.values():
        own.update(exp_avg=own["exp_avg"].half(), exp_avg_sq=own["exp_avg_sq"].half())
    wanted = contents(old)[0]["exp_avg_sq"].float()
    for new in (resumed(old), through_a_file(old, weights_only=False)):
        assert new.param_groups[0]["state_dtype"] == F32
        assert_close(contents(new)[0]["exp_avg_sq"].float(), wanted, rtol=0, atol=0)
        assert contents(train(new, 1))[0]["exp_avg_sq"].dtype == F32
