"""Makes DTensors, and compares them with whole tensors and between two ranks."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

import torchops


def distribute(x, mesh, *placements):
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)


def assert_full_tensor(got, expected, *placements):
    assert isinstance(got, DTensor)
    assert not placements or got.placements == placements, (got.placements, placements)
    torch.testing.assert_close(got.full_tensor(), expected)


def stochastic(x, **options):
    return torchops.cast(x, torch.bfloat16, rounding="stochastic", **options)


def rank_agreement(x):
    """Returns the share of elements on which the two ranks' local tensors agree."""
    local = x.to_local().float().contiguous()
    both = [torch.empty_like(local) for _ in range(2)]
    dist.all_gather(both, local)
    assert len(local.unique()) == 2
    return (both[0] == both[1]).float().mean().item()
