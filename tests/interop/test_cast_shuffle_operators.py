"""Tests the casts and shuffles as torch operators: autograd, compile, export and torch.func."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch._inductor.config
from helpers import oracle
from helpers.operators import OperatorCalls, compiled, fresh_compiler  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import torchops
from torchops import cast, cast_many, cat_shuffle, convert_halfs, shuffle_channel

ops = torch.ops.torchops
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
SHAPE = (2, 6, 3, 4)


@dataclass
class Sample:
    """A call on a float64 tensor of SHAPE, or of any larger shape with a multiple of 6 channels."""

    call: Callable
    stock: Callable | None = None  # the same in torch's operators, if it has a gradient
    smooth: bool = True  # stays in float64, so finite differences work


def stock_shuffle(x, groups):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def stock_cat_shuffle(parts):
    return stock_shuffle(torch.cat(parts, 1), len(parts))


def last(x):
    """Converts to channels_last in a way that vmap allows."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def rows(x):
    return x.detach()[..., :1].sign() + 3


SAMPLES = {
    "cast": Sample(lambda x: cast(x, F64), lambda x: x * 1),
    "cast_narrow": Sample(lambda x: cast(x, F32), lambda x: x.float(), smooth=False),
    "cast_view": Sample(lambda x: cast(x.mT[:, 1::2], F64), lambda x: x.mT[:, 1::2] * 1),
    "cast_scalar": Sample(lambda x: cast(x[0, 0, 0, 0], F64), lambda x: x[0, 0, 0, 0] * 1),
    "cast_empty": Sample(lambda x: cast(x[:0], F32)),
    "cast_integer": Sample(lambda x: cast(x * 100, torch.int8, overflow="saturate")),
    "cast_float8": Sample(lambda x: cast(x.detach(), torch.float8_e4m3fn, scale=8).float()),
    "cast_raise": Sample(lambda x: cast(x, torch.int32, overflow="raise")),
    "cast_number_scale": Sample(lambda x: cast(x, F64, scale=0.3), lambda x: x * 0.3),
    "cast_row_scale": Sample(lambda x: cast(x, F64, scale=rows(x)), lambda x: x * rows(x)),
    "cast_format": Sample(
        lambda x: cast(x, F64, memory_format=torch.channels_last), lambda x: last(x)
    ),
    "cast_stochastic": Sample(lambda x: cast(x, BF16, rounding="stochastic", seed=2**63 + 1)),
    "convert_halfs": Sample(
        lambda x: convert_halfs(x.half()), lambda x: x.half().float(), smooth=False
    ),
    "cast_many": Sample(lambda x: cast_many([x, x[0].mT], F64), lambda x: [x * 1, x[0].mT * 1]),
    "cast_many_scales": Sample(
        lambda x: cast_many([x, x[1]], F64, scale=[rows(x), 2]), lambda x: [x * rows(x), x[1] * 2]
    ),
    "cast_many_stochastic": Sample(
        lambda x: cast_many([x, x.float()], F16, rounding="stochastic", seed=3, scale=0.5)
    ),
    "shuffle": Sample(lambda x: shuffle_channel(x, 2), lambda x: stock_shuffle(x, 2)),
    "shuffle_last": Sample(lambda x: shuffle_channel(last(x), 3), lambda x: stock_shuffle(x, 3)),
    "cat_shuffle": Sample(
        lambda x: cat_shuffle([x, x * 2, x.detach().sign()]),
        lambda x: stock_cat_shuffle([x, x * 2, x.detach().sign()]),
    ),
    "cat_shuffle_chunks": Sample(
        lambda x: cat_shuffle(last(x).chunk(2, 1), chunks=3),
        lambda x: stock_cat_shuffle(x.chunk(2, 1)).chunk(3, 1),
    ),
}
WRITES = {
    "cast": lambda x, out: cast(x, F32, out=out),
    "cast_view": lambda x, out: cast(x[0], F32, out=out[1]),
    "cast_in_place": lambda x, out: cast(out, F32, scale=2, out=out),
    "cast_options": lambda x, out: cast(x, F32, scale=3, rounding="stochastic", seed=1, out=out),
    "cast_many": lambda x, out: cast_many([x[1], x[0]], F32, scale=[2, 3], out=[out[0], out[1]]),
    "convert_halfs": lambda x, out: convert_halfs(x.half(), out=out),
}


def samples(keep=lambda sample: True):
    chosen = {name: sample for name, sample in SAMPLES.items() if keep(sample)}
    return pytest.mark.parametrize("sample", chosen.values(), ids=chosen)


every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@pytest.fixture
def x(device):
    return torch.randn(SHAPE, dtype=F64, device=device)


def assert_same(got, expected):
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        oracle.assert_same(a, b)


def loss(results):
    return sum(y.double().square().sum() for y in tree_leaves(results))


def gradient(call, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(call(x)), x)[0]


@samples()
def test_opcheck(x, sample):
    with OperatorCalls() as seen:
        sample.call(x)
    ((op, args, kwargs),) = seen.calls
    if not args[1:] == (torch.float8_e4m3fn,):
        first = tree_map(lambda tensor: tensor.detach().requires_grad_(), args[0])
        utilities = {}
    else:
        # opcheck's comparisons are not implemented for float8.
        first, utilities = args[0], {"test_utils": ["test_faketensor"]}
    assert set(torch.library.opcheck(op, (first, *args[1:]), kwargs, **utilities).values()) == {
        "SUCCESS"
    }


@every_write
def test_opcheck_out(x, write):
    with OperatorCalls() as seen:
        write(x, x.float())
    ((op, args, kwargs),) = seen.calls
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}
    assert op(*args, **kwargs) is None


def test_opcheck_backward_of_cat_shuffle(x):
    chunks = [x.clone().requires_grad_() for _ in range(2)]
    report = torch.library.opcheck(ops._unshuffle_split.default, (chunks, 3))
    assert set(report.values()) == {"SUCCESS"}


def test_operators_need_only_their_positional_arguments(x):
    assert_same(ops.cast(x, F16), cast(x, F16))
    assert_same(ops.cast_many([x], F16), cast(x, F16))
    assert_same(ops.convert_halfs(x.half(), F32), x.half().float())
    assert_same(ops.shuffle_channel(x, 2), stock_shuffle(x, 2))


@samples(lambda sample: sample.stock and sample.smooth)
def test_gradcheck(x, sample):
    def call(x):
        return tuple(tree_leaves(sample.call(x)))

    x.requires_grad_()
    assert gradcheck(call, x, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, x, check_fwd_over_rev=True, fast_mode=True)


@samples(lambda sample: sample.stock)
def test_values_and_gradients_equal_stock(x, sample):
    assert_same(sample.call(x), sample.stock(x))
    torch.testing.assert_close(gradient(sample.call, x), gradient(sample.stock, x))


def test_gradient_is_straight_through_by_the_default_rules(device):
    x = torch.tensor([1.0, 1000.0, 3.3], dtype=F16, device=device, requires_grad=True)
    grad = torch.tensor([1 + 2**-11 + 2**-30, 1e9, -2], dtype=F64, device=device)
    cast(x, F64, overflow="saturate").backward(grad)
    assert x.grad.tolist() == [1.0009765625, float("inf"), -2]
    y = cast(x, torch.float8_e4m3fn, rounding="stochastic")
    assert torch.autograd.grad(cast(y, F32).sum(), x)[0].tolist() == [1, 1, 1]
    assert not cast(x, torch.int32).requires_grad and not cast(x, torch.bool).requires_grad


@every_write
def test_out_is_refused_where_autograd_would_record(x, write):
    out = x.float().requires_grad_()
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        write(x, out)
    assert_same(out, x.float())
    with torch.no_grad():
        assert_same(write(x.requires_grad_(), out), write(x.detach(), x.float()))


def test_out_is_refused_for_an_input_with_a_derivative(x):
    out = x.float()
    with pytest.raises(RuntimeError, match="out= does not support"):
        cast(x.clone().requires_grad_(), F32, out=out)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="out= does not"):
        cast(torch.autograd.forward_ad.make_dual(x, x), F32, out=out)


def check_compiled(call, has_gradient, backend, device):
    counter = CompileCounterWithBackend(backend)
    fast = compiled(call, counter)
    for shape in [(7, 12, 3, 5), (4, 18, 5, 2), (3, 24, 2, 7)]:
        x = torch.randn(shape, dtype=F64, device=device, requires_grad=has_gradient)
        got, expected = fast(x), call(x)
        assert_same(got, expected)
        assert tree_map(torch.Tensor.stride, got) == tree_map(torch.Tensor.stride, expected)
        if has_gradient:
            grads = [torch.autograd.grad(loss(y), x) for y in (got, expected)]
            torch.testing.assert_close(*grads)
    assert counter.frame_count == 1


@samples()
def test_compile(device, sample):
    check_compiled(sample.call, sample.stock is not None, "aot_eager", device)


@pytest.mark.slow
def test_inductor(device):
    def call(x):
        y = shuffle_channel(cast(x * 2, F32, memory_format=torch.channels_last), 3)
        halves = cat_shuffle([y, y + 1], chunks=2)
        return y, cast_many(halves, F64, scale=0.5), cast(x.mT, F32, rounding="stochastic", seed=1)

    check_compiled(call, True, "inductor", device)


@every_write
def test_compile_out(x, write):
    got, expected = x.float(), x.float()
    assert_same(compiled(write)(x, got), write(x, expected))
    assert_same(got, expected)


@every_write
def test_compile_out_of_another_layout(x, write):
    got, expected = last(x.float()), last(x.float())
    assert_same(compiled(write)(x, got), write(x, expected))
    assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, last], ids=["contiguous", "last"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_inductor_out(x, arrange, mode):
    def write(x, out):
        cast(x, F32, scale=2, out=out)
        cast_many([x[0], x[1]], F32, out=[out[0], out[1]], scale=[3, 4])
        cast(x[0], F32, scale=5, out=out[1])
        return cast(out, F32, scale=0.5, out=out) + 1

    with mode():
        got, expected = arrange(x.float()).clone(), arrange(x.float())
        assert_same(compiled(write, "inductor")(x, got), write(x, expected))
    assert_same(got, expected)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_changing_scale_or_seed_does_not_recompile(x, backend, dynamic):
    def call(x, scale, seed):
        options = {"rounding": "stochastic", "seed": seed}
        return cast(x, F16, scale=scale, **options), cast_many([x], F16, scale=[scale], **options)

    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(call, backend=counter, fullgraph=True, dynamic=dynamic)
    for step in range(2, 14):
        assert_same(fast(x, 0.1 * step, step**15), call(x, 0.1 * step, step**15))
    assert counter.frame_count <= 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_calls_draw_their_own_random_bits(device, backend):
    def twice(x):
        return cast(x, BF16, rounding="stochastic"), cast(x, BF16, rounding="stochastic")

    x = torch.full((4096,), 1 + 2**-8, device=device, requires_grad=True)
    fast = compiled(twice, backend)
    (a, b), (c, _) = fast(x), fast(x)
    for other in (b, c):
        assert 0.45 < (a != other).float().mean() < 0.55


def test_compiled_raise_still_raises(x):
    with pytest.raises(ValueError, match="does not fit torch.int8"):
        compiled(lambda x: cast(x * 1e4, torch.int8, overflow="raise"))(x)


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


@samples()
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, sample, strict):
    example, other = (
        torch.randn(shape, dtype=F64, device=device) for shape in [(5, 6, 3, 4), (7, 6, 5, 4)]
    )
    sizes = {"x": {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(
        Calling(sample.call), (example,), dynamic_shapes=sizes, strict=strict
    )
    assert "torch.ops.torchops." in program.graph_module.code
    assert_same(program.module()(other), sample.call(other))


@samples()
def test_autocast_inference_mode_and_meta(x, sample):
    x = x.float()
    expected = sample.call(x)
    with torch.autocast(x.device.type, BF16):
        assert_same(sample.call(x), expected)
    with torch.inference_mode():
        assert_same(sample.call(x.clone()), expected)
    for meta, y in zip(tree_leaves(sample.call(x.to("meta"))), tree_leaves(expected), strict=True):
        assert (meta.shape, meta.stride(), meta.dtype) == (y.shape, y.stride(), y.dtype)


@every_write
def test_out_in_inference_mode(x, write):
    with torch.inference_mode():
        out = x.float()
        got = write(x, out)
    assert_same(got, write(x, x.float()))
    with pytest.raises(RuntimeError, match="inference tensor"):
        write(x, out)


@samples()
def test_subclasses_and_default_device(x, sample):
    class Tagged(torch.Tensor):
        pass

    got = sample.call(x.as_subclass(Tagged))
    assert all(type(y) is Tagged for y in tree_leaves(got))
    assert_same(tree_map(lambda y: y.as_subclass(torch.Tensor), got), sample.call(x))
    with torch.device("meta"):
        got = sample.call(x)
    assert_same(got, sample.call(x))


def stacked(results):
    return tree_map(lambda *ys: torch.stack(ys), *results)


@samples()
@pytest.mark.parametrize("dim", [0, 2, 4])
def test_vmap(x, sample, dim):
    batch = torch.stack([x, -x, x + 1], dim)
    expected = stacked([sample.call(each.contiguous()) for each in batch.unbind(dim)])
    assert_same(torch.vmap(sample.call, in_dims=dim)(batch), expected)


@samples()
def test_nested_vmap(x, sample):
    batch = torch.stack([x, -x, x + 1, x * 2]).unflatten(0, (2, 2))
    expected = stacked([stacked([sample.call(each) for each in row]) for row in batch])
    assert_same(torch.vmap(torch.vmap(sample.call))(batch), expected)


def test_vmap_over_other_arguments(x):
    scales, seeds = torch.rand(3, 4, device=x.device), torch.arange(3, device=x.device)
    for call, batch in [
        (lambda scale: cast(x, F16, scale=scale), scales),
        (lambda scale: cast(x, F16, scale=scale), scales[:, 0].cpu()),
        (lambda scale: cast_many([x, x[0]], F16, scale=scale), scales),
        (lambda seed: cast(x, F16, rounding="stochastic", seed=seed), seeds),
        (lambda part: cat_shuffle([x, part]), torch.stack([x, -x])),
        (lambda first: cast_many([first, x], F16), scales),
    ]:
        assert_same(torch.vmap(call)(batch), stacked([call(each) for each in batch]))


def test_vmap_randomness(device):
    call = functools.partial(cast, dtype=BF16, rounding="stochastic")
    x = torch.full((2, 999), 1 + 2**-8, device=device)
    assert torch.equal(*torch.vmap(call, randomness="same")(x))
    assert not torch.equal(*torch.vmap(call, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(call)(x)


def test_vmap_reports_the_shapes_of_an_example(x):
    with pytest.raises(ValueError, match=r"at least 2 dimensions.*\(6,\)"):
        torch.vmap(lambda row: shuffle_channel(row, 2))(x[..., 0, 0])
    with pytest.raises(ValueError, match="scale must broadcast"):
        torch.vmap(lambda row: cast(row, F16, scale=x[..., 0, 0]))(x[..., 0, 0])


@samples(lambda sample: sample.stock)
@pytest.mark.parametrize(
    "derive",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.grad(lambda x: loss(f(x))),
        lambda f: torch.func.hessian(lambda x: loss(f(x))),
        lambda f: lambda x: torch.vmap(torch.func.grad(lambda x: loss(f(x))))(torch.stack([x, -x])),
        lambda f: torch.func.grad(lambda x: loss(torch.vmap(f)(torch.stack([x, -x])))),
        lambda f: lambda x: torch.func.functionalize(f)(x),
    ],
    ids=["jacrev", "jacfwd", "grad", "hessian", "vmap_grad", "grad_vmap", "functionalize"],
)
def test_func(x, sample, derive):
    torch.testing.assert_close(derive(sample.call)(x), derive(sample.stock)(x))


@pytest.mark.parametrize("mode", ["reentrant", "plain", "compiled"])
def test_checkpointing_repeats_the_random_bits(device, mode):
    def rounded_square(x):
        y = cast(x, BF16, rounding="stochastic").float()
        return y * y

    def call(x):
        return checkpoint(rounded_square, x, use_reentrant=mode == "reentrant")

    x = torch.full((999,), 1 + 2**-8, device=device, requires_grad=True)
    y = (compiled(call) if mode == "compiled" else call)(x)
    y.sum().backward()
    assert len(y.unique()) == 2
    torch.testing.assert_close(x.grad, 2 * y.sqrt())


def test_symbolic_trace_of_a_module(x):
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(torchops.nn.ChannelShuffle(2)))
    assert_same(traced(x), stock_shuffle(x, 2))


@samples()
def test_symbolic_trace(x, sample):
    assert_same(torch.fx.symbolic_trace(Calling(sample.call))(x), sample.call(x))


def test_symbolic_trace_draws_random_bits_at_each_call_and_takes_a_transform(x):
    def call(x):
        y = torchops.transform(lambda a, k: a * k, x, k=3)
        return cast(y, BF16, rounding="stochastic"), y

    traced = torch.fx.symbolic_trace(Calling(call))
    (first, y), (second, _) = traced(x), traced(x)
    assert torch.equal(y, x * 3) and not torch.equal(first, second)


FREED = {
    "cast": lambda bad, good: cast(bad, F32),
    "out": lambda bad, good: cast(good, F16, out=bad),
    "scale": lambda bad, good: cast(good, F32, scale=bad),
    "cast_many": lambda bad, good: cast_many([good, bad], F32),
    "convert_halfs": lambda bad, good: convert_halfs(bad),
    "shuffle_channel": lambda bad, good: shuffle_channel(bad, 2),
    "cat_shuffle": lambda bad, good: cat_shuffle([good, bad]),
    "promoted": lambda bad, good: cat_shuffle([good.float(), bad]),
    "transform": lambda bad, good: torchops.transform(torch.add, good, bad),
    "transform out": lambda bad, good: torchops.transform(torch.neg, good, out=bad),
    "reference.convert_halfs": lambda bad, good: torchops.reference.convert_halfs(bad),
    "reference.transform": lambda bad, good: torchops.reference.transform(torch.add, good, bad),
}


@pytest.mark.parametrize("call", FREED.values(), ids=FREED)
@pytest.mark.parametrize("left", [0, 62])
@pytest.mark.parametrize(
    "view", [torch.Tensor.detach, torch.Tensor._neg_view], ids=["plain", "negated"]
)
def test_a_freed_storage_is_an_error(device, call, left, view):
    good = torch.ones(4, 8, dtype=F16, device=device)
    bad = view(good.clone())
    bad.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="storage is freed or too small"):
        call(bad, good)


def test_a_storage_freed_before_the_backward(device):
    x = torch.ones(9, device=device, requires_grad=True)
    y = torchops.transform(torch.sin, x).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage is freed"):
        y.backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torchops.cast(x, torch.float32),
        lambda x: torchops.cast_many([x], torch.float32),
        lambda x: torchops.convert_halfs(x),
        lambda x: torchops.shuffle_channel(x, 1),
        lambda x: torchops.cat_shuffle([x, x]),
        lambda x: torchops.transform(torch.neg, x),
    ],
)
def test_a_jagged_tensor_is_refused_by_name(call):
    parts = [torch.ones(2, 4).half(), torch.ones(3, 4).half()]
    with pytest.raises(TypeError, match="got a nested one"):
        call(torch.nested.nested_tensor(parts, layout=torch.jagged))
