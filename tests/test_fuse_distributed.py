"""Fused language models under FSDP2, on two gloo processes."""

import functools

import pytest
import torch
import two_ranks
from decoders import FAMILIES, calls_of, decoder, outcome
from torch.distributed.fsdp import fully_shard

from torchops.nn import fuse

pytestmark = pytest.mark.slow


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer.mlp, mesh=mesh)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(family, mesh):
    stock, count = decoder(family), calls_of(fuse(decoder(family)))
    for model in (sharded(fuse(decoder(family)), mesh), fuse(sharded(decoder(family), mesh))):
        got = {
            name: x if name == "logits" else x.full_tensor() for name, x in outcome(model).items()
        }
        torch.testing.assert_close(got, outcome(stock), rtol=1e-4, atol=2e-5)
        assert calls_of(model) == count


CASES = {family: functools.partial(check, family) for family in FAMILIES}


test_on_both_ranks = two_ranks.as_tests(CASES)


if __name__ == "__main__":
    two_ranks.run_rank(CASES)
