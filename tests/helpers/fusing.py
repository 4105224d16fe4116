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
FOREIGN = (*FNUZ, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)  # to Inductor's own operators


@pytest.fixture
def whatever_its_speed(monkeypatch):
    """Inductor fuses all that it can do exactly, as it does for small CPU tensors."""
    monkeypatch.setattr(fusion_rule, "SMALL", dict.fromkeys(fusion_rule.SMALL, 2**40))
    with config.patch(fx_graph_cache=False):
        yield


def beyond_ci(*values, **options):
    """A case that runs on a GPU, or on the CPU with --stress."""
    return [
        pytest.param(*values, "cpu", marks=pytest.mark.stress, **options),
        pytest.param(*values, "cuda", marks=pytest.mark.cuda, **options),
    ]


def cases(values, quick):
    """For the parameters `value, device`. CI runs only the quick ones."""
    found = [case for value in values for case in beyond_ci(value)]
    return [
        pytest.param(*case.values) if case.values[1] == "cpu" and case.values[0] in quick else case
        for case in found
    ]


def sources(run):
    """The result of `run`, and the code that Inductor writes for it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchops")
        result, code = run_and_get_code(run)
    return result, "\n".join(code)


def calls_in(code):
    return re.findall(r"^ *\w+ = torch\.ops\.torchops\.([a-z]\w+|_unshuffle_split)", code, re.M)


def compiled(fn, *args, **options):
    """The results, and the names of the operators that stayed calls."""
    result, code = sources(lambda: torch.compile(fn, fullgraph=True, **options)(*args))
    return result, calls_in(code)


def flipped(values):
    """A neighbour that Inductor fuses, and that changes no bit."""

    def flip(x):
        return x.flip(0) if x.dim() and x.dtype not in FOREIGN else x

    return tree_map_only(torch.Tensor, flip, values)


def reversed_eagerly(values):
    def flip(x):
        words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        return x if x.dtype in FOREIGN else flipped(x.view(words)).view(x.dtype)

    return tree_map_only(torch.Tensor, flip, values)


def between_neighbours(fn, *args, **options):
    """As `compiled`, with a neighbour on each side of `fn`."""
    results, calls = compiled(
        lambda *xs: flipped(fn(*flipped(xs))), *reversed_eagerly(args), **options
    )
    return reversed_eagerly(results), calls
