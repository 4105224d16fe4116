"""Tests transform against eager torch, on the OpInfo samples of torch's own tests.

By default a seeded few run: of each operation on a GPU, and of every third on the CPU. With
--stress, all of them do.
"""

import functools
import itertools
import random

import pytest
import torch
from helpers.sweeps import cases
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torchops
from torchops._trace import axis_calls, composites, names

pytest.importorskip("expecttest")

from torch.testing._internal.common_methods_invocations import op_db

ON_AXES = {*axis_calls.CALLS, *composites.FUNCTIONS}
RENAMED = {"logsigmoid": "log_sigmoid"}
# detach returns a view, and torch lays out logsigmoid's result differently on each device.
OTHER_STRIDES = ("detach", "nn.functional.logsigmoid")
# These patterns match the refusals that the manual states.
DOCUMENTED_REFUSALS = (
    "a reduction|weight for each channel|is random in training|for the device|not supported|"
    "supported are|which is not one of the supported|must not hold tensors|a real number or|"
    "indexing other than|of matrices|one index for each row|another dimension than the last|"
    "takes a float tensor|with max_norm|on a 0-d tensor|must return 1 to|the most is 64"
)


def is_supported(op):
    name = op.name.rpartition(".")[2]
    home = op.name.removesuffix(name)
    name = RENAMED.get(name, "linalg_" * (home == "linalg.") + name)
    return home in ("", "special.", "nn.functional.", "linalg.") and bool(
        names.resolve(name)
        or name in (names.CONVERSIONS | ON_AXES) - {"to", "dropout", "rand_like"}
    )


OPERATIONS = [
    op
    for op in op_db
    if is_supported(op) and not op.variant_test_name.startswith(("complex", "nuc", "subgradients"))
]


def as_function(op, sample):
    """Returns the sample's call as a function of its tensors, and those tensors."""
    given, form = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    indices = [at for at, x in enumerate(given) if isinstance(x, torch.Tensor)]

    def fn(*tensors):
        now = list(given)
        for at, x in zip(indices, tensors, strict=True):
            now[at] = x
        args, kwargs = tree_unflatten(now, form)
        return op.op(*args, **kwargs)

    floats = {given[at].dtype for at in indices if given[at].is_floating_point()}
    tracked = op.supports_autograd and floats == {torch.float64}
    return fn, [
        given[at].detach().requires_grad_(tracked and given[at].dtype in floats) for at in indices
    ]


def significant_strides(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def ambiguous_gradients(op, tensors):
    """Masks the elements whose gradient in torch depends on its version or on their address."""
    x = tensors[0]
    if op.name.startswith(("clamp", "fmax", "fmin")) and torch.__version__ >= "2.12":
        unordered = [~((a < b) | (a > b)) for a, b in itertools.combinations(tensors, 2)]
        return functools.reduce(torch.logical_or, unordered, x < x)
    if op.name == "clamp":
        return op.op(*tensors).isnan() if len(tensors) == 3 else x < x
    if op.name.endswith(("relu6", "hardtanh", "hardshrink", "softshrink")):
        return x.isnan()
    return torch.tensor(False, device=x.device)


def check(op, sample):
    """Returns whether transform took the sample."""
    fn, tensors = as_function(op, sample)
    if not tensors:
        return False
    try:
        # Only the CPU refuses an integer divided by zero, or the abs of a bool.
        if not all(x.is_cpu or x.is_floating_point() for x in tensors):
            fn(*(x.cpu() for x in tensors))
        wanted = tree_leaves(fn(*tensors))
    except (RuntimeError, TypeError, ValueError):
        return False
    if not wanted or wanted[0] is NotImplemented:
        return False
    if op.name in names.CONVERSIONS and not wanted[0].is_floating_point():
        wanted = [torchops.cast(tensors[0].detach(), wanted[0].dtype, **sample.kwargs)]
    try:
        got = tree_leaves(torchops.transform(fn, *tensors))
    except (ValueError, TypeError) as error:
        pytest.RaisesExc(match=DOCUMENTED_REFUSALS).matches(error) or pytest.fail(
            f"{sample}: {error}"
        )
        return False
    note = functools.partial("{1}\n{0}".format, sample.summary())
    assert_close(got, wanted, equal_nan=True, msg=note)
    for mine, theirs in zip(got, wanted, strict=True):
        if all(theirs is not x for x in tensors) and op.name not in OTHER_STRIDES:
            dense = torch.empty_like(theirs)  # A view's result has no gaps.
            assert significant_strides(mine) == significant_strides(dense), note("strides")

    tracked = [x for x in tensors if x.requires_grad]
    if tracked and wanted[0].requires_grad and wanted[0].is_floating_point():
        seed = (torch.rand_like(wanted[0]) + 0.5).masked_fill(ambiguous_gradients(op, tensors), 0)
        grad = functools.partial(torch.autograd.grad, materialize_grads=True)
        try:
            theirs = grad(wanted[0], tracked, seed)
        except RuntimeError:
            return True  # torch has no gradient here, as for a number % a tensor.
        mine = grad(got[0], tracked, seed)
        for a, b in zip(mine, theirs, strict=True):
            defined = b.isfinite()
            assert_close(a[defined], b[defined], rtol=1e-6, atol=1e-7, msg=note)
    return True


def samples(op, device, dtype, make):
    return list(make(device, dtype)) if op.supports_dtype(dtype, device) else []


BY_NAME = {op.full_name: op for op in OPERATIONS}
pytestmark = pytest.mark.filterwarnings("ignore:torchops.transform.*traced again")


def test_the_table_finds_its_operations():
    assert len(OPERATIONS) > 190


@pytest.mark.parametrize("name, device", cases(BY_NAME, list(BY_NAME)[::3]))
def test_some_samples(name, device):
    op = BY_NAME[name]
    chooser = random.Random(op.full_name)
    dtype = torch.float64 if op.supports_dtype(torch.float64, device) else torch.int32
    found = samples(op, device, dtype, op.sample_inputs)
    chooser.shuffle(found)
    taken = filter(functools.partial(check, op), found)
    assert list(itertools.islice(taken, 3 if op.name.rpartition(".")[2] in ON_AXES else 1))


@pytest.mark.stress
@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.full_name)
def test_every_sample(op, device):
    taken = 0
    for dtype in (torch.float64, torch.float32, torch.int64, torch.int8, torch.bool):
        for sample in samples(op, device, dtype, op.reference_inputs):
            taken += check(op, sample)
    assert taken
