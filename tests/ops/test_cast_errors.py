"""Tests that bad arguments to casts and shuffles give the same error for real and fake tensors."""

import pytest
import torch
from helpers import views
from torch._subclasses.fake_tensor import FakeTensorMode

from torchops import cast, cast_many, cat_shuffle, convert_halfs, shuffle_channel

F16 = torch.float16


def stochastic(x, dtype=F16, **options):
    return cast(x, dtype, rounding="stochastic", **options)


# Each call gets a float32 `x` and a float16 `out`, both of shape (4, 6).
TYPE_ERRORS = [
    (lambda x, out: cast([1.0], F16), "x must be a tensor, got list"),
    (lambda x, out: cast(x, "float16"), "dtype must be a torch.dtype, got str"),
    (lambda x, out: cast(x, torch.complex64), "dtype is torch.complex64; supported are"),
    (lambda x, out: cast(x.cfloat(), F16, out=out), "x is torch.complex64; supported are"),
    (lambda x, out: cast(x, F16, overflow=None, out=out), "overflow must be .*, got NoneType"),
    (lambda x, out: cast(x, F16, rounding=1, out=out), "rounding must be .*, got int"),
    (lambda x, out: cast(x, F16, memory_format="nhwc"), "memory_format must be .*, got str"),
    (lambda x, out: cast(x, F16, out=[out]), "out must be a tensor, got list"),
    (lambda x, out: cast(x, x.dtype, out=out), "out must have dtype torch.float32, got .*16"),
    (lambda x, out: cast(x, F16, scale="2", out=out), "scale must be a number or a tensor"),
    (lambda x, out: cast(x, F16, scale=1j, out=out), "scale must be .*, got complex"),
    (lambda x, out: cast(x, F16, scale=x.cfloat(), out=out), "scale is torch.complex64"),
    (lambda x, out: cast(x, torch.bool, scale=2), "dtype must be .* scale .*, got torch.bool"),
    (lambda x, out: stochastic(x, torch.int8), "dtype must be a float .*, got torch.int8"),
    (lambda x, out: stochastic(x, seed=1.5, out=out), "seed must be an int.*, got float"),
    (
        lambda x, out: stochastic(x, seed=x[0, 0], out=out),
        "seed must be an integer, got torch.float32",
    ),
    (lambda x, out: convert_halfs(x, F16, out=out), "x must have dtype torch.float16, got .*32"),
    (lambda x, out: convert_halfs(None), "x must be a tensor, got NoneType"),
    (lambda x, out: convert_halfs(x.half(), out=3), "out must be a tensor, got int"),
    (lambda x, out: cast_many(x, F16), "tensors must be a list or tuple"),
    (lambda x, out: cast_many([x, 1], F16), r"tensors\[1\] must be a tensor, got int"),
    (lambda x, out: cast_many([x], F16, out=out), "out must be a list or tuple"),
    (lambda x, out: cast_many([x, x], F16, out=[out, x + 1]), r"out\[1\] must have dtype"),
    (lambda x, out: cast_many([x, x], F16, scale=[1, None]), "scale.* must be a number"),
    (lambda x, out: cast_many([x], F16, rounding="stochastic", seed="1"), "seed must be an int"),
    (lambda x, out: shuffle_channel([x], 2), "x must be a tensor, got list"),
    (lambda x, out: shuffle_channel(x, 2.0), "groups must be an int, got float"),
    (lambda x, out: shuffle_channel(x, True), "groups must be an int, got bool"),
    (lambda x, out: cat_shuffle(x), "tensors must be a list or tuple"),
    (lambda x, out: cat_shuffle([x, None]), r"tensors\[1\] must be a tensor"),
    (lambda x, out: cat_shuffle([x, x.to(torch.float8_e5m2)]), r"tensors\[1\] .* promote"),
    (lambda x, out: cat_shuffle([x], chunks="2"), "chunks must be an int, got str"),
]
VALUE_ERRORS = [
    (lambda x, out: cast(x, F16, overflow="wrap", out=out), "overflow .*'saturate'.*, got 'wrap'"),
    (lambda x, out: cast(x, F16, rounding="up", out=out), "rounding .*'stochastic', got 'up'"),
    (lambda x, out: cast(x[1:], F16, out=out), r"out must have shape \(3, 6\), got \(4, 6\)"),
    (lambda x, out: cast(x[0], F16, out=out), r"out must have shape \(6,\)"),
    (lambda x, out: cast(x, F16, out=out[:0]), "out must have shape"),
    (lambda x, out: cast(x, F16, out=out[0].expand(4, 6)), "out must not overlap itself"),
    (lambda x, out: cast(out[1:], F16, out=out[:3]), "out overlaps x"),
    (lambda x, out: cast(x, F16, out=out.to("meta")), "out must be on device"),
    (lambda x, out: cast(x, F16, scale=x[:, 0], out=out), r"scale must broadcast .*, got \(4,\)"),
    (lambda x, out: cast(x[0], F16, scale=x), "scale must broadcast"),
    (lambda x, out: cast(x, F16, scale=10**400, out=out), "scale must fit"),
    (lambda x, out: cast(x, F16, scale=x.clone().requires_grad_()), "scale must not require grad"),
    (lambda x, out: cast(x, F16, memory_format=torch.channels_last), "memory_format .* needs 4"),
    (
        lambda x, out: cast(x.t(), F16, memory_format=torch.contiguous_format, out=out.t()),
        "out must be dense in the given memory_format",
    ),
    (lambda x, out: stochastic(x, seed=x.long(), out=out), "seed must have one element"),
    (lambda x, out: torch.ops.torchops.cast(x, F16, rounding="stochastic"), "seed is required"),
    (lambda x, out: cast_many([x, x], F16, out=[out]), "out must hold 2 tensors, got 1"),
    (lambda x, out: cast_many([x, x], F16, scale=[2]), "scale must hold .* 2 tensors, got 1"),
    (lambda x, out: cast_many([x, x], F16, out=[out, out]), r"out\[.\] overlaps out\[.\]"),
    (lambda x, out: shuffle_channel(x, 0), "groups must be a positive divisor .*, got 0"),
    (lambda x, out: shuffle_channel(x, -2), "groups must be a positive divisor .*, got -2"),
    (lambda x, out: shuffle_channel(x, 4), "groups must be .* of the 6 channels, got 4"),
    (lambda x, out: shuffle_channel(x, 2**70), "groups must"),
    (lambda x, out: shuffle_channel(x[0], 2), "x must have at least 2 dimensions"),
    (lambda x, out: cat_shuffle([]), "tensors must hold at least one"),
    (lambda x, out: cat_shuffle([x, x[:, :3]]), r"tensors\[1\] must have shape \(4, 6\)"),
    (lambda x, out: cat_shuffle([x, x], chunks=5), "chunks must be .* 12 channels, got 5"),
    (lambda x, out: cat_shuffle([x, x], chunks=0), "chunks must be a positive divisor"),
]
CASES = [
    pytest.param(call, error, message, id=message)
    for error, cases in ((TypeError, TYPE_ERRORS), (ValueError, VALUE_ERRORS))
    for call, message in cases
]


@pytest.mark.parametrize(("call", "error", "message"), CASES)
def test_error(device, call, error, message):
    out = views.layout((4, 6)).empty(F16, device)
    with pytest.raises(error, match=rf"^torchops\.\w+: {message}") as real:
        call(torch.ones(4, 6, device=device), out)
    views.assert_untouched(out)
    with FakeTensorMode(), pytest.raises(error) as fake:
        call(torch.ones(4, 6, device=device), torch.ones(4, 6, dtype=F16, device=device))
    assert str(fake.value).splitlines()[0] == str(real.value).splitlines()[0]


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|deprecated)")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: cast(x, F16),
        lambda x: cast_many([x], F16),
        lambda x: shuffle_channel(x, 1),
        lambda x: cat_shuffle([x]),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.nested_tensor([x, x[1:]]),
    ],
)
def test_tensors_without_strides_are_refused(call, make):
    with pytest.raises(TypeError, match="must be (a strided|an ordinary) tensor"):
        call(make(torch.ones(4, 6)))
