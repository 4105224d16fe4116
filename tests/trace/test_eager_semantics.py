"""Tests that transform does what eager torch does, or refuses and names the cause."""

import enum
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchops
from torchops import transform


@pytest.fixture
def x(device):
    return torch.tensor([-1.5, 0.3, 2, 3], device=device, requires_grad=True)


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x)[0]


def tangent(fn, x):
    with forward_ad.dual_level():
        y = fn(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
        return forward_ad.unpack_dual(y).tangent


def clamped_in_place(x):
    b = x * 2
    with torch.no_grad():
        b.clamp_(-1, 1)
    return b * x


def converted_to_itself(x):
    b = x * 2
    with torch.no_grad():
        c = (+b.float().to(x.device)).type_as(x)
    return c * x


def computed_without_grad(x):
    with torch.no_grad():
        b = x * 2
        with torch.enable_grad():
            c = x.sin()
        b += c
    return b * c * x


def changed_through_a_conversion(x):
    b = x * 2
    b.float().mul_(x)
    return b


def through_data(x):
    return x + (x.data.round() - x.data) * x


def test_change_under_no_grad_keeps_the_gradient(x):
    assert_close(gradient(transform(clamped_in_place, x), x).tolist(), [-4.0, 1.2, 5.0, 7.0])


@pytest.mark.parametrize(
    "fn",
    [
        clamped_in_place,
        converted_to_itself,
        computed_without_grad,
        changed_through_a_conversion,
        through_data,
    ],
)
def test_grad_modes(fn, x):
    assert_close(transform(fn, x), fn(x))
    assert_close(gradient(transform(fn, x), x), gradient(fn(x), x))
    assert_close(tangent(torchops.elementwise(fn), x), tangent(fn, x))


def test_half_converted_to_itself_under_no_grad(x):
    def fn(a):
        b = a * a
        with torch.no_grad():
            c = b.half()
        return c * a

    h = x.detach().half().requires_grad_()
    assert_close(gradient(transform(fn, h), h), gradient(fn(h), h))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: a * 2 if torch.is_grad_enabled() else a * 3,
        lambda a: a * 2 if a.requires_grad else a * 3,
        lambda a: a * 2 if (a + 1).requires_grad else a * 3,
        lambda a: a * 2 if torch.is_inference_mode_enabled() else a * 3,
    ],
)
def test_branches_on_grad_mode_and_requires_grad(fn, x):
    for _ in range(2):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            for a in (x, x.detach()):
                with mode():
                    assert_close(transform(fn, a), fn(a))


def test_turning_gradients_on_is_refused(x):
    def fn(a):
        with torch.enable_grad():
            return a * 2

    with torch.no_grad(), pytest.raises(ValueError, match="turns gradients on"):
        transform(fn, x)


@torch.library.custom_op("mylib::gelu", mutates_args=())
def other_gelu(a: torch.Tensor) -> torch.Tensor:
    return a * 7


def relu(a):
    if torch.overrides.has_torch_function((a,)):
        return torch.overrides.handle_torch_function(relu, (a,), a)
    return a * 7


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (other_gelu, "mylib::gelu"),
        (torch.ops.mylib.gelu, "mylib::gelu"),
        (torch.ops.mylib.gelu.default, "mylib::gelu"),
        (relu, "test_eager_semantics.relu"),
    ],
)
def test_a_function_named_like_torchs_is_not_mistaken_for_it(fn, name, x):
    with pytest.raises(ValueError, match=f"uses {name}"):
        transform(lambda a: fn(a), x)


def test_aten_operators(x):
    def fn(a):
        return torch.ops.aten.add.Tensor(torch.ops.aten.gelu(a), a, alpha=2)

    assert_close(transform(fn, x), fn(x))


class Mode(enum.IntEnum):
    A = 1
    B = 2


class Kind(enum.Enum):
    LOW = 0.25
    HIGH = 4.0


DEFAULT = 0.5
NOTHING = object()


def by_match(a, k):
    match k:
        case True:
            return a * 2
        case Mode.A:
            return a * 3
        case float():
            return a * 4
        case None | "none":
            return a * 5
    return a * 6


def by_exception(a, k):
    try:
        return a * (1 / k)
    except ZeroDivisionError:
        return a


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda a, k: a * 2 if k is True else a * 3, [True, False, 1, 1.0]),
        (lambda a, k: a * 2 if (k > 1) is True else a * 3, [0, 2, 1.5]),
        (lambda a, k: a * 2 if k is Mode.A else a * k, [Mode.A, Mode.B, 1]),
        (lambda a, k: a * 2 if type(k) is int else a * 3, [1, 1.0, True, Mode.A]),
        (lambda a, k: a * 2 if k is DEFAULT else a * 3, [float("0.5"), DEFAULT, 0.7]),
        (lambda a, k: a * 2 if k is NOTHING else a * 3, [object(), NOTHING, None]),
        (lambda a, k: a * k.value, [Kind.LOW, Kind.HIGH, Mode.B]),
        (lambda a, k: a if k is None else a.to(k), [None, torch.float16, torch.int8]),
        (lambda a, k: F.gelu(a, approximate=k), ["none", "tanh"]),
        (lambda a, k: a.clamp(*k), [(0, 1), (None, 2.5), [-1, 0]]),
        (lambda a, k: k(a), [torch.sin, F.relu, lambda a: a + 1, lambda a: a + 2]),
        (by_match, [True, 1, Mode.A, 2, 2.0, None, "none", "other"]),
        (by_exception, [2, 0, 4.0, 0.0]),
    ],
)
def test_arguments_take_eagers_branch(fn, values, x):
    for k in values * 2:
        assert_close(transform(fn, x, k), fn(x, k), msg=repr(k))


def test_identity_and_type_checks_on_tensors_match_eager(x):
    def fn(a, b):
        return a * (
            1 + (a is b) + 2 * (type(a) is torch.Tensor) + 4 * isinstance(b, torch.nn.Parameter)
        )

    weight = torch.nn.Parameter(x.detach())
    for args in [(x, x + 0), (x, x), (weight, x), (x, weight), (x, x + 0)]:
        assert_close(transform(fn, *args), fn(*args))


def test_keyword_arguments(x):
    def fn(a, /, b=None, *, scale=1.0, dtype=None, **more):
        y = a * scale if b is None else a * scale + b
        return (y + sum(more.values())).to(dtype or a.dtype)

    fused = torchops.elementwise(fn)
    for kwargs in [
        {},
        {"scale": 2.0},
        {"scale": np.float32(3), "b": x},
        {"b": x, "scale": x},
        {"scale": x, "b": 2},
        {"dtype": torch.float64, "b": None},
        {"fn": 2, "a": x},
    ] * 2:
        assert_close(fused(x, **kwargs), fn(x, **kwargs))
    assert_close(transform(lambda *, a: a + 1, a=x), x + 1)


@pytest.mark.parametrize("k", [np.float32(1.5), np.float64(1.5), np.int8(3), np.True_, np.array(2)])
def test_numpy_numbers(k, x):
    assert_close(transform(torch.mul, x, k), x * k.item())


def test_a_tensor_kept_from_the_trace_cannot_be_used(x):
    kept = []
    with pytest.warns(UserWarning, match="changes kept"):
        transform(lambda a: kept.append(a * 2) or a, x)
    with pytest.raises(RuntimeError, match="kept from inside fn"):
        kept[0] + 1


def test_nan_to_num_sees_a_half_overflow(device):
    h = torch.tensor([300, -300, 2], dtype=torch.float16, device=device)
    assert transform(lambda a: (a * a.abs()).nan_to_num(), h).tolist() == [65504, -65504, 4]
    assert transform(lambda a: (a * a).nan_to_num(posinf=1), h).tolist() == [1, 1, 4]


@pytest.mark.parametrize(
    ("fn", "dtype", "good", "bad"),
    [
        (lambda a, k: a.masked_fill(a > 1, k), torch.int8, 3, 300),
        (lambda a, k: a.masked_fill(a > 1, k * 100), torch.int8, 1, 3),
        (lambda a, k: a.clamp(max=k), torch.int8, -3, -300),
        (lambda a, k: a**k, torch.int8, 5, -2),
        (lambda a, k: torch.full_like(a, k), torch.uint8, 3, 300),
        (lambda a, k: torch.where(a > 1, k, a), torch.int8, 3, 300),
        (lambda a, k: a.add(a, alpha=k), torch.int8, 3, 300),
        (lambda a, k: a.masked_fill(a > 1, k), torch.float16, 3.0, 1e9),
        (lambda a, k: a.clamp(min=k), torch.float32, 3.0, 1e40),
        (lambda a, k: F.hardtanh(a, k, 2.0), torch.float32, 1.0, 3.0),
        (lambda a, k: F.softshrink(a, k), torch.float32, 1.0, -1.0),
        (lambda a, k: F.celu(a, k), torch.float32, 1.0, 0.0),
    ],
)
def test_a_number_is_checked_on_every_call(fn, dtype, good, bad, device):
    a = torch.arange(4, device=device).to(dtype)
    with pytest.raises((RuntimeError, ValueError)):
        fn(a.cpu(), bad)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match="does not allow|cannot be greater"):
            transform(fn, a, bad)
        assert_close(transform(fn, a, good), fn(a, good))


@pytest.mark.parametrize("k", [3, 300, -300, 2**40, 2.5])
def test_numbers_outside_an_integer_dtype(k, device):
    def fn(a, k):
        return a + k, a * k, a == k, a < k, a >= k, a.maximum(a + 1) / k

    a = torch.tensor([-128, -44, 0, 3, 44, 127], dtype=torch.int8, device=device)
    assert_close(transform(fn, a, k), fn(a, k))
    assert_close(transform(lambda a: fn(a, k), a), fn(a, k))


def test_a_power_does_not_depend_on_how_it_is_given(device):
    a = torch.tensor([-math.inf, -0.0, 1.1, 7.3], device=device)
    for k in (1.5, 0.5, 3, -0.5):
        got = transform(lambda a, k: a**k, a, k)
        assert_close(got, a**k, equal_nan=True)
        assert_close(got, transform(lambda a, k=k: a**k, a), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("fn", "values", "wanted"),
    [
        (torch.xlogy, (0, 0), 0),
        (torch.special.xlog1py, (0, -1), 0),
        (lambda a: a**-2, (math.inf,), 0),
        (lambda b, a: torch.remainder(a, b), (-0.001, -0.25), -249),
    ],
)
def test_gradients_at_special_points(fn, values, wanted, device):
    args = [
        torch.tensor([v], dtype=torch.float64, device=device, requires_grad=True) for v in values
    ]
    assert gradient(transform(fn, *args), args[0]).item() == wanted


def test_logit_with_bounds_that_cross(device):
    zero = torch.zeros(1, device=device)
    assert_close(transform(lambda a: a.logit(eps=0.6), zero).item(), 0.405465, rtol=0, atol=1e-6)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def edge_values(dtype, device):
    info = torch.finfo(dtype)
    values = [0, info.tiny * info.eps, info.tiny / 4, info.tiny, 0.3, 1, 1 + info.eps, 8, info.max]
    values = torch.tensor([*values, math.inf, math.nan], dtype=dtype, device=device)
    return torch.cat([values, -values])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_frexp_nextafter_and_isclose(dtype, device):
    def fn(a, b):
        parts = a.frexp()
        return (
            parts.mantissa,
            parts.exponent,
            torch.nextafter(a, b),
            torch.isclose(a, b),
            a.isclose(b, 0.01, 0.5, equal_nan=True),
            torch.isclose(a, b, rtol=0, atol=0),
        )

    values = edge_values(dtype, device)
    a, b = (t.flatten() for t in torch.meshgrid(values, values, indexing="ij"))
    wanted = [y.to(device) for y in fn(a.cpu(), b.cpu())]
    assert_close(transform(fn, a, b), wanted, rtol=0, atol=0, equal_nan=True)


def test_views_as_other_dtypes(device):
    def fn(a, n):
        word = (a * a).view(torch.int16)
        return (
            word,
            (word & 0x7F80).view(torch.bfloat16),
            n.view(torch.float8_e5m2).float(),
            (n > 3).view(torch.int8),
        )

    a = torch.randn(99, device=device).bfloat16().requires_grad_()
    n = torch.arange(99, dtype=torch.uint8, device=device)
    got = transform(fn, a, n)
    assert_close(got, fn(a, n), rtol=0, atol=0)
    assert not got[1].requires_grad
    with pytest.raises(ValueError, match="same width"):
        transform(lambda a: a.view(torch.int32), a)


@pytest.mark.parametrize(
    "fn",
    [
        torch.rsub,
        lambda a, b: a.__rsub__(b),
        lambda a, b: a.__radd__(b),
        lambda a, b: a.__rmul__(b),
        lambda a, b: a.__rtruediv__(b),
        lambda a, b: a.__rfloordiv__(b),
        lambda a, b: a.__rmod__(b),
        lambda a, b: torch.add(other=b, input=a),
        lambda a, b: a.where(b > 0, b),
        lambda a, b: (a * 1).add_(b),
        lambda a, b: a.masked_fill(b > 0, 1),
        lambda a, b: a.clamp(max=b),
        lambda a, b: torch.lerp(a, b, 0.5),
        lambda a, b: a > b,
        torch.ldexp,
        torch.xlogy,
        torch.isclose,
    ],
)
def test_strides_of_operands_in_two_layouts(fn):
    rows, columns = torch.rand(3, 4), torch.rand(4, 3).t()
    for a, b in ((rows, columns), (columns, rows)):
        metas = (torch.empty_strided(t.shape, t.stride(), device="meta") for t in (a, b))
        assert transform(fn, *metas).stride() == fn(a, b).stride()


def test_an_operator_in_place_that_torch_refuses(x):
    def fn(a, b):
        total = a * 2
        total += b
        return total

    with pytest.raises(TypeError, match="can't be cast"):
        transform(fn, x.int(), x.detach())


def test_attributes_of_an_argument(x):
    for x.factor in (2.0, 3.0):
        assert_close(transform(lambda a: a * a.factor, x), x * x.factor)
