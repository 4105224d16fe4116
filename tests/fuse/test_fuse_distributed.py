"""Tests fused language models under FSDP2 and DDP, on two gloo processes."""

import functools
from unittest import mock

import pytest
import torch
from helpers import two_ranks
from helpers.decoders import calls_of, decoder, outcome, tokens
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torchops._float8 import limits, products
from torchops._fuse.head_inputs import HeadInputs
from torchops.nn import explain, fuse, quantize, to_float8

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
        assert calls_of(model) >= count > 0


def steps(model, inner, reads):
    """Trains two steps. `reads` says whether the logits are read after each, or are the loss."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
    for ids in tokens(shape=(2, 2, 9)):
        output = model(ids, labels=ids)
        (output.logits.square().mean() if reads == "as the loss" else output.loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [output.logits + 0] if reads else []
    head = inner.state_dict()["lm_head.weight"]
    return seen, getattr(head, "full_tensor", lambda: head)()


WRAPPERS = {
    "FSDP2": sharded,
    "FSDP2 that frees the root": lambda model, mesh: fully_shard(
        model, mesh=mesh, reshard_after_forward=True
    ),
    "DDP": lambda model, mesh: DistributedDataParallel(model),
    "DDP with a search": lambda model, mesh: DistributedDataParallel(
        model, find_unused_parameters=True
    ),
    "DDP with a static graph": lambda model, mesh: DistributedDataParallel(
        model, static_graph=True
    ),
}


def check_logits(name, mesh):
    for reads in (None, "after the step", "as the loss"):
        stock, fused = decoder(), fuse(decoder())
        with mock.patch.object(
            HeadInputs, "logits", autospec=True, side_effect=HeadInputs.logits
        ) as spy:
            got = steps(WRAPPERS[name](fused, mesh), fused, reads)
        torch.testing.assert_close(got, steps(stock, stock, reads), rtol=1e-4, atol=1e-4)
        assert spy.call_count == (2 if reads else 0) and "1 x loss of" in explain(fused)


def check_float8(name, mesh):
    """Both ranks have the same batches, so their steps are those of one process."""

    def model():
        made = decoder(dtype=torch.bfloat16)
        made.model.layers[0].mlp.up_proj.requires_grad_(False)
        with mock.patch.object(limits, "MIN_WIDTH", 32):
            return fuse(to_float8(made))

    alone, wrapped = model(), model()
    with mock.patch.object(
        products, "weight_gradient", side_effect=products.weight_gradient
    ) as spy:
        got = steps(WRAPPERS[name](wrapped, mesh), wrapped, "after the step")
    assert spy.call_count == 2 * 13
    for found, wanted in zip(got[0], steps(alone, alone, "after the step")[0], strict=True):
        assert (found - wanted).norm() <= (0.3 if name == "FSDP2" else 0) * wanted.norm()


def check_quantized(name, mesh):
    alone, wrapped = (fuse(quantize(decoder(), "int4")) for _ in range(2))
    got = steps(WRAPPERS[name](wrapped, mesh), wrapped, "after the step")
    torch.testing.assert_close(got, steps(alone, alone, "after the step"), rtol=1e-4, atol=1e-4)


CASES = {family: functools.partial(check, family) for family in ("llama", "gemma2")}
CASES |= {name: functools.partial(check_logits, name) for name in WRAPPERS}
CASES |= {f"float8, {name}": functools.partial(check_float8, name) for name in list(WRAPPERS)[:3]}
CASES |= {f"int4, {x}": functools.partial(check_quantized, x) for x in ("FSDP2", "DDP")}


test_on_both_ranks = two_ranks.as_tests(CASES)


if __name__ == "__main__":
    two_ranks.run_rank(CASES)
