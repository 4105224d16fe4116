"""Tests AdamW8bit and max_grad_norm under DDP, FSDP2 and other shardings, on two gloo processes."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from helpers import two_ranks
from helpers.dtensors import distribute
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from torchops.optim import AdamW, AdamW8bit

pytestmark = pytest.mark.slow

BF16, F32 = torch.bfloat16, torch.float32
CASES = two_ranks.Cases()
on_both_ranks = CASES.add


def network(dtype, mesh=None):
    """Its first weight has uneven shards that end within blocks, and its last an empty one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(17, 4099), nn.Tanh(), nn.Linear(4099, 1)).to(dtype)
    return fully_shard(model, mesh=mesh) if mesh else model


def train(model, optimizer, steps, own_data=False, collectives=0):
    for step in steps:
        source = torch.Generator().manual_seed(2 * step + own_data * dist.get_rank())
        x = torch.randn(8, 17, generator=source).to(next(model.parameters()).data)
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        with CommDebugMode() as communication:
            optimizer.step()
        assert communication.get_total_counts() == collectives
    optimizer.zero_grad()
    return model, optimizer


def run(dtype, mesh=None, kind=AdamW8bit, steps=range(3), collectives=0, **options):
    model = network(dtype, mesh)
    return train(model, kind(model.parameters(), **options), steps, collectives=collectives)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().cpu()


def weights(model):
    return torch.cat([whole(p).float().flatten() for p in model.parameters()])


def moments(optimizer):
    state = optimizer.state_dict()["state"].values()
    return [whole(own[name]).float() for own in state for name in ("exp_avg", "exp_avg_sq")]


def assert_near(got, wanted, error):
    for a, b in zip(got, wanted, strict=True):
        assert (a - b).norm() <= error * b.norm()


def save(trained, folder):
    checkpoint.save({"optimizer": get_optimizer_state_dict(*trained)}, checkpoint_id=folder)


def load(trained, folder):
    checkpoint.load(
        state := {"optimizer": get_optimizer_state_dict(*trained)}, checkpoint_id=folder
    )
    set_optimizer_state_dict(*trained, state["optimizer"])
    return trained


def check_fsdp_follows_one_process(mesh):
    model, ours = run(F32, mesh, max_grad_norm=0.5, collectives=1)
    plain, theirs = run(F32, kind=AdamW, max_grad_norm=0.5)
    start = weights(network(F32))
    assert_near([weights(model) - start], [weights(plain) - start], 0.03)
    assert type(ours.grad_norm) is torch.Tensor
    assert_close(ours.grad_norm.cpu(), theirs.grad_norm, rtol=0.02, atol=0)


def check_a_checkpoint_repeats_the_bits(mesh, folder):
    save(first := run(BF16, mesh, amsgrad=True), folder)
    second = load(run(BF16, mesh, steps=(), amsgrad=True), folder)
    second[0].load_state_dict(first[0].state_dict())
    train(*first, range(3, 6)), train(*second, range(3, 6))
    assert torch.equal(weights(first[0]), weights(second[0]))
    assert_close(moments(first[1]), moments(second[1]), rtol=0, atol=0)


@on_both_ranks
def fsdp_follows_one_process_with_one_all_reduce(mesh):
    check_fsdp_follows_one_process(mesh)


@on_both_ranks
def hsdp_counts_each_replica_once(mesh):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    check_fsdp_follows_one_process(mesh)


@on_both_ranks
def fsdp_resumes_bit_for_bit(mesh):
    check_a_checkpoint_repeats_the_bits(mesh, two_ranks.shared_folder() / "same")


@on_both_ranks
def a_checkpoint_loads_on_another_number_of_ranks(mesh):
    """Each rank's unsharded model stands for a job of one rank. The blocks then lie elsewhere."""
    for number, (source, target) in enumerate([(mesh, None), (None, mesh)]):
        save(first := run(BF16, source), folder := two_ranks.shared_folder() / f"other{number}")
        second = load(run(BF16, target, steps=()), folder)
        assert_near(moments(second[1]), moments(first[1]), 0.03)
        assert all(own["step"] == 4 for own in train(*second, [3])[1].state.values())


@on_both_ranks
def a_checkpoint_passes_between_the_two_optimizers(mesh):
    for number, (source, target) in enumerate([(AdamW, AdamW8bit), (AdamW8bit, AdamW)]):
        save(first := run(F32, mesh, source), folder := two_ranks.shared_folder() / f"kind{number}")
        second = load(run(F32, mesh, target, steps=()), folder)
        assert_near(moments(second[1]), moments(first[1]), 0.03)


@on_both_ranks
def a_full_state_dict_loads(mesh):
    first, second = run(BF16, mesh), run(BF16, mesh, steps=())
    options = StateDictOptions(full_state_dict=True)
    full = get_optimizer_state_dict(*first, options=options)
    set_optimizer_state_dict(*second, full, options=options)
    assert_close(moments(second[1]), moments(first[1]), rtol=0, atol=0)


@on_both_ranks
def ddp_replicas_stay_equal(mesh):
    model = nn.parallel.DistributedDataParallel(network(BF16), gradient_as_bucket_view=True)
    train(model, AdamW8bit(model.parameters(), max_grad_norm=0.5), range(5), own_data=True)
    assert torch.equal(*whole(DTensor.from_local(weights(model)[None], mesh, [Shard(0)])))


@on_both_ranks
def any_placements_share_one_norm(mesh):
    plain = [torch.randn(70, 99).requires_grad_() for _ in range(5)]
    placements = (Shard(0), Shard(1), Replicate(), Replicate())
    params = [distribute(x, mesh, p) for x, p in zip(plain, placements, strict=False)]
    params.append(plain[4].detach().clone())
    for p, x in zip(params, plain, strict=True):
        p.requires_grad_().grad, x.grad = p.detach().clone(), x.detach().clone()
    params[3].grad = DTensor.from_local(plain[3].grad / 2, mesh, [Partial()])
    ours, theirs = AdamW8bit(params, max_grad_norm=1), AdamW(plain, max_grad_norm=1)
    ours.step(), theirs.step()
    assert_close(ours.grad_norm, theirs.grad_norm)
    assert_close([*map(whole, params)], [*map(whole, plain)])
    assert_near(moments(ours), moments(theirs), 0.1)


@on_both_ranks
def an_overflow_on_one_rank_skips_on_both(mesh):
    grad = torch.ones(2, 5000)
    grad[1, 7] = math.inf
    p = distribute(torch.ones(2, 5000), mesh, Shard(0)).requires_grad_()
    optimizer, p.grad = AdamW8bit([p], max_grad_norm=1), distribute(grad, mesh, Shard(0))
    optimizer.step()
    assert optimizer.grad_norm == math.inf and optimizer.state[p]["step"] == 0
    assert (whole(p) == 1).all()


test_on_both_ranks = two_ranks.as_tests(CASES)


@pytest.mark.cuda
def test_fsdp_with_bytes_on_one_gpu_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        check_fsdp_follows_one_process(mesh)
        check_a_checkpoint_repeats_the_bits(mesh, tmp_path / "checkpoint")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    two_ranks.run_rank(CASES)
