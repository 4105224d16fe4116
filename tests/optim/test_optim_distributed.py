"""Tests AdamW and transform_many under DDP and FSDP2, on two gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from helpers import two_ranks
from helpers.dtensors import assert_full_tensor, distribute, rank_agreement, stochastic
from helpers.optimizers import assert_all_moved, descend
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from torchops import quantize, transform_many
from torchops.optim import AdamW

pytestmark = pytest.mark.slow

BF16, F32 = torch.bfloat16, torch.float32
CASES = two_ranks.Cases()
on_both_ranks = CASES.add


def network(dtype, device="cpu"):
    """Returns a model whose last weight has one row, so that one rank's shard is empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.Tanh(), nn.Linear(33, 1))
    torch.manual_seed(1 + dist.get_rank())
    return model.to(device, dtype)


def train(model, optimizer, steps, own_data=True):
    for step in steps:
        source = torch.Generator().manual_seed(2 * step + own_data * dist.get_rank())
        x = torch.randn(8, 16, generator=source).to(next(model.parameters()).data)
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        with CommDebugMode() as communication:
            optimizer.step()
        assert communication.get_total_counts() == 0


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def full_tensors(model, optimizer):
    tensors = [x for p in model.parameters() for x in (p, *optimizer.state[p].values())]
    return [(x.full_tensor() if isinstance(x, DTensor) else x).detach() for x in tensors]


def assert_replicas_equal(tensors):
    for x in tensors:
        both = [torch.empty_like(x, dtype=F32) for _ in range(2)]
        dist.all_gather(both, x.float())
        assert torch.equal(*both)


def check_sharded_follows_torch(mesh):
    model, plain = sharded(network(F32, mesh.device_type), mesh), network(F32, mesh.device_type)
    ours, theirs = AdamW(model.parameters(), 0.01), torch.optim.AdamW(plain.parameters(), 0.01)
    train(model, ours, range(5), own_data=False)
    train(plain, theirs, range(5), own_data=False)
    assert_close(full_tensors(model, ours), full_tensors(plain, theirs), check_dtype=False)


def check_a_checkpoint_repeats_the_bits(mesh, folder):
    def make(**options):
        model = sharded(network(BF16, mesh.device_type), mesh)
        return model, AdamW(model.parameters(), **options)

    def resume(run):
        checkpoint.load(state := state_of(run), checkpoint_id=folder)
        set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def state_of(run):
        return dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))

    first, second = make(state_dtype=F32), make(state_dtype=F32)
    train(first[0], AdamW(first[0].parameters()), range(1))  # so that the saved salts are not 0
    train(*first, range(3))
    checkpoint.save(state_of(first), checkpoint_id=folder)
    with pytest.raises(ValueError, match="state_dtype=torch.float32"):
        resume(make())
    resume(second)
    train(*first, range(3, 6))
    train(*second, range(3, 6))
    assert_close(full_tensors(*first), full_tensors(*second), rtol=0, atol=0)


@on_both_ranks
def ddp_replicas_stay_equal(mesh):
    model = nn.parallel.DistributedDataParallel(network(BF16), gradient_as_bucket_view=True)
    for steps in (range(4), range(4, 8)):
        train(model, optimizer := AdamW(model.parameters()), steps)
    assert_replicas_equal(full_tensors(model, optimizer))
    assert (model.module[1].weight != 1).any()


@on_both_ranks
def hsdp_replicas_stay_equal(mesh):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = sharded(network(BF16), mesh)
    for steps in (range(4), range(4, 8)):
        train(model, optimizer := AdamW(model.parameters()), steps)
    assert_replicas_equal(full_tensors(model, optimizer))
    check_a_checkpoint_repeats_the_bits(mesh, two_ranks.shared_folder() / "replicated")


@on_both_ranks
def a_replica_stays_equal_beside_a_private_tensor(mesh):
    ones = torch.ones(2, 500, dtype=BF16)
    private = ones + torch.arange(2.0, dtype=BF16)[:, None]
    params = [private[dist.get_rank()].clone(), ones.clone()]
    params += [distribute(private, mesh, Shard(0)), distribute(ones, mesh, Replicate())]
    for p in params:
        p.requires_grad_().grad = p.detach().clone()
    for _ in range(3):
        AdamW(params).step()
    assert_replicas_equal([params[1].detach(), params[3].detach().to_local()])
    assert (params[1] != 1).any() and (params[3].to_local() != 1).any()


@on_both_ranks
def a_new_optimizer_moves_every_element_of_copied_shards(mesh):
    p = distribute(torch.ones(2, 2000, dtype=BF16), mesh, Shard(0))
    for _ in range(25):
        p = p.detach().clone().requires_grad_()
        descend(p, steps=4)
    assert_all_moved(p.detach().to_local())


@on_both_ranks
def fsdp_follows_torch(mesh):
    check_sharded_follows_torch(mesh)


@on_both_ranks
def fsdp_resumes_from_a_checkpoint(mesh):
    check_a_checkpoint_repeats_the_bits(mesh, two_ranks.shared_folder() / "checkpoint")


@on_both_ranks
def shards_draw_their_own_random_bits(mesh):
    params = [distribute(torch.ones(2, 9000, dtype=BF16), mesh, p) for p in (Shard(0), Replicate())]
    for p in params:
        p.requires_grad_().grad = torch.zeros_like(p)
    versions = [p._version for p in params]
    AdamW(params, lr=1, weight_decay=2**-9).step()
    assert (
        abs(rank_agreement(params[0].detach()) - 0.5) < 0.03
        and rank_agreement(params[1].detach()) == 1
    )
    assert all(p._version > version for p, version in zip(params, versions, strict=True))


@on_both_ranks
def a_partial_gradient_is_summed(mesh):
    plain = torch.randn(5).requires_grad_()
    p, plain.grad = distribute(plain, mesh, Replicate()).requires_grad_(), torch.full((5,), -1.0)
    p.grad = DTensor.from_local(torch.full((5,), 1.0 - 3 * dist.get_rank()), mesh, [Partial()])
    AdamW([p]).step()
    torch.optim.AdamW([plain]).step()
    assert_full_tensor(p, plain)


def pair(x, y, k):
    return x * k + y, -x


@on_both_ranks
def lists_of_dtensors(mesh):
    xs, ys = ([torch.randn(s) for s in [(5, 4), (3, 6), (4, 4), (7,)]] for _ in range(2))
    placements = [(Shard(0), Shard(1)), (Shard(1), Replicate()), (Replicate(), Replicate())]
    mine = [
        [distribute(x, mesh, p) for x, p in zip(c, own, strict=False)] + c[3:]
        for c, own in zip((xs, ys), zip(*placements, strict=True), strict=True)
    ]
    wanted = transform_many(pair, xs, ys, [1, 2.5, 3, 4])
    for backend in (None, "aot_eager"):
        for writes in (False, True):

            def call(a, b, writes=writes):
                out = (a, [torch.empty_like(x) for x in a]) if writes else None
                return transform_many(pair, a, b, [1, 2.5, 3, 4], out=out)

            if backend:
                call = torch.compile(call, backend=backend, fullgraph=True)
            for column, theirs in zip(call(*copy.deepcopy(mine)), wanted, strict=True):
                for y, expected, (placement, _) in zip(column, theirs, placements, strict=False):
                    assert_full_tensor(y, expected, placement)
                assert torch.equal(column[3], theirs[3])


@on_both_ranks
def lists_of_dtensors_with_axes(mesh):
    def fn(x):
        q = quantize(x / x.amax(-1, keepdim=True), "int8", block=4)
        return q.data, q.scale

    xs = [torch.randn(5, 8) for _ in range(2)]
    mine = [distribute(x, mesh, Shard(dim)) for dim, x in enumerate(xs)]
    for column, theirs in zip(transform_many(fn, mine), transform_many(fn, xs), strict=True):
        for y, expected, placement in zip(column, theirs, (Shard(0), Replicate()), strict=True):
            assert_full_tensor(y, expected, placement)
    for y, x in zip(transform_many(torch.sum, mine), xs, strict=True):
        assert_close(y.full_tensor(), x.sum())


@on_both_ranks
def lists_agree_on_one_seed(mesh):
    torch.manual_seed(dist.get_rank())
    x = torch.full((2, 9000), 1 + 2**-8)
    xs = [distribute(x, mesh, p) for p in [Shard(0), Replicate()] * 4]
    with CommDebugMode() as communication:
        ys = transform_many(stochastic, xs)
    assert communication.get_total_counts() == 1
    assert all(abs(rank_agreement(y) - 0.5) < 0.03 for y in ys[::2])
    assert all(rank_agreement(y) == 1 for y in ys[1::2])
    assert not torch.equal(ys[1].to_local(), ys[3].to_local())


test_on_both_ranks = two_ranks.as_tests(CASES)


@pytest.mark.cuda
def test_fsdp_on_one_gpu_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        check_sharded_follows_torch(mesh)
        check_a_checkpoint_repeats_the_bits(mesh, tmp_path / "checkpoint")
        x = torch.randn(5, 3, device="cuda")
        assert_full_tensor(
            transform_many(torch.neg, [distribute(x, mesh, Shard(0))])[0], -x, Shard(0)
        )
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    two_ranks.run_rank(CASES)
