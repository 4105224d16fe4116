"""Compiles with Inductor, and tells which of the operators it still calls."""

import re
import warnings

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only

from torchops._interop.inductor import fusion_rule

FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Inductor's own operators cannot take these dtypes.
UNKNOWN_TO_INDUCTOR = (*FNUZ, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


@pytest.fixture
def fuse_regardless_of_speed(monkeypatch):
    """Makes Inductor fuse all that it can compute exactly, as it does for small CPU tensors."""
    monkeypatch.setattr(fusion_rule, "SMALL", dict.fromkeys(fusion_rule.SMALL, 2**40))
    with config.patch(fx_graph_cache=False):
        yield


def sources(run):
    """Returns the result of `run`, and the code that Inductor writes for it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchops")
        result, code = run_and_get_code(run)
    return result, "\n".join(code)


def calls_in(code):
    return re.findall(r"^ *\w+ = torch\.ops\.torchops\.([a-z]\w+|_unshuffle_split)", code, re.M)


def compiled(fn, *args, **options):
    """Returns the compiled results, and the names of the operators that Inductor did not fuse."""
    result, code = sources(lambda: torch.compile(fn, fullgraph=True, **options)(*args))
    return result, calls_in(code)


def flipped(values):
    """Flips each tensor. The flip is a neighbouring operator to fuse with that changes no bit."""

    def flip(x):
        return x.flip(0) if x.dim() and x.dtype not in UNKNOWN_TO_INDUCTOR else x

    return tree_map_only(torch.Tensor, flip, values)


def reversed_eagerly(values):
    def flip(x):
        words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        return x if x.dtype in UNKNOWN_TO_INDUCTOR else flipped(x.view(words)).view(x.dtype)

    return tree_map_only(torch.Tensor, flip, values)


def between_neighbours(fn, *args, **options):
    """Does what `compiled` does, with a flip before and after `fn` for Inductor to fuse it with."""
    results, calls = compiled(
        lambda *xs: flipped(fn(*flipped(xs))), *reversed_eagerly(args), **options
    )
    return reversed_eagerly(results), calls
