"""Tests that transform_many gives each item transform's result, with its own random bits."""

import functools

import numpy
import pytest
import torch
from helpers import oracle, views
from helpers.tensor_lists import BF16, F16, F32, F64, assert_all_same, drawn, halfway, stochastic
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchops import transform, transform_many


def affine(x, y, k):
    return x * k + y


def pair(x, y, k):
    return x * k - y, x > y


def test_follows_eager_torch(device):
    xs, ys = drawn(device), drawn(device)
    got = transform_many(affine, xs, ys, 0.3)
    assert_all_same(got, [affine(x, y, 0.3) for x, y in zip(xs, ys, strict=True)])


def test_items_differ_in_dtype_layout_and_number(device):
    xs = drawn(device, (F32, BF16, F64)) + [torch.randn(70, 90, device=device).t()]
    ys = drawn(device, (F32, F16)) + [torch.randn(70, device=device)]
    ks = [0.5, 2, True, -1.5, numpy.float32(3), 7, 0.25, numpy.int64(2), 1.0]
    got = transform_many(pair, xs, ys, ks)
    wanted = [transform(pair, *item) for item in zip(xs, ys, ks, strict=True)]
    assert type(got) is tuple
    for column, theirs in zip(got, zip(*wanted, strict=True), strict=True):
        assert_all_same(column, theirs)
        assert [*map(views.significant_strides, column)] == [
            *map(views.significant_strides, theirs)
        ]


def test_anything_but_a_list_is_shared(device):
    def fn(x, row, scalar, bounds, dtype):
        return (x * row + scalar).clamp(*bounds).to(dtype)

    xs = drawn(device, shapes=[(3, 8), (8,), (2, 1, 1)])
    for scalar in (torch.tensor(0.5), torch.tensor(0.5, device=device), 0.5):
        shared = (torch.randn(8, device=device), scalar, (-1, 1), F16)
        assert_all_same(transform_many(fn, tuple(xs), *shared), [fn(x, *shared) for x in xs])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, BF16, F32, F64])
def test_a_list_of_scalars_on_the_device(device, dtype):
    xs = drawn(device)
    ks = [torch.tensor(at, device=device).to(dtype) for at in range(len(xs))]
    assert_all_same(transform_many(torch.mul, xs, ks), [*map(torch.mul, xs, ks)])


@given(st.data())
def test_any_views(device, data):
    shapes = data.draw(st.lists(views.shapes(limit=9000), min_size=1, max_size=4))
    xs = [data.draw(views.layouts(shape)).drawn(torch.int16, device) for shape in shapes]
    outs = [
        data.draw(views.layouts(s, may_expand=False)).empty(torch.int16, device) for s in shapes
    ]
    transform_many(torch.neg, xs, out=outs)
    assert_all_same(outs, [-x for x in xs])
    for out in outs:
        views.assert_guards_intact(out)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_more_items_than_one_launch_holds(device, threads):
    sizes = [(at * 37 % 600, at % 7 + 1) for at in range(700)] + [(3, 70001), (70001, 3)]
    xs = [x.t() if at % 5 == 0 else x for at, x in enumerate(drawn(device, shapes=sizes))]
    wanted = [x * at + 1 for at, x in enumerate(xs)]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        transform_many(lambda x, k: x * k + 1, xs, list(range(len(xs))), out=xs)
    finally:
        torch.set_num_threads(before)
    assert_all_same(xs, wanted)


def test_in_place_and_swapped(device):
    xs, ys = drawn(device), drawn(device)
    wanted = [y + 1 for y in ys], [x * 2 for x in xs]
    versions = [x._version for x in xs]
    got = transform_many(lambda x, y: (y + 1, x * 2), xs, ys, out=(xs, ys))
    assert all(a is b for a, b in zip(got[0] + got[1], xs + ys, strict=True))
    assert_all_same(xs + ys, wanted[0] + wanted[1])
    assert all(x._version > version for x, version in zip(xs, versions, strict=True))


def test_a_small_result_in_place_is_written_after_it_is_read(device):
    xs = drawn(device, shapes=[(300, 200), (7,), (90, 3)])
    counts = [torch.tensor(float(at), device=device) for at in range(3)]
    wanted = [x + count for x, count in zip(xs, counts, strict=True)]
    transform_many(lambda count, x: (count + 1, x + count), counts, xs, out=(counts, xs))
    assert_all_same(xs, wanted)
    assert [count.item() for count in counts] == [1, 2, 3]


def test_negated_views(device):
    xs = drawn(device)
    outs = [torch.empty_like(x)._neg_view() for x in xs]
    transform_many(torch.relu, [x._neg_view() for x in xs], out=outs)
    assert_all_same([out.resolve_neg() for out in outs], [(-x).relu() for x in xs])


def test_each_item_takes_its_own_branch(device):
    def fn(x, k):
        return x * (k + 1) if k > 2 else x - x.dim()

    xs, ks = drawn(device), [1, 5, 2, 9, 0, 3, 3, 1]
    for _ in range(3):
        assert_all_same(transform_many(fn, xs, ks), [*map(fn, xs, ks)])


def test_items_differ_in_what_fn_reads_of_them(device):
    xs = drawn(device, shapes=[(3,)] * 4)
    for at, x in enumerate(xs):
        x.gain = at
    for fn in (lambda x, y: x * x.gain, lambda x, y: x + 1 if x is y else x - 1):
        for _ in range(2):
            assert_all_same(transform_many(fn, xs, xs[2]), [fn(x, xs[2]) for x in xs])


def test_changing_numbers_and_sizes_need_no_trace(device, traces):
    def fn(x, rate, own):
        return x * (1 - rate) + own * 2

    for step in range(1, 5):
        xs = drawn(device, shapes=[(step,), (9 * step,)])
        got = transform_many(fn, xs, 0.1 * step, [0.5 * step, 1.5])
        assert_all_same(got, [fn(xs[0], 0.1 * step, 0.5 * step), fn(xs[1], 0.1 * step, 1.5)])
    assert len(traces) == 1


def test_no_items():
    assert transform_many(affine, [], [], 1) == transform_many(affine, (), (), 1) == []
    assert transform_many(pair, [], [], 1, out=([], [])) == ([], [])


def test_each_item_and_each_cast_has_its_own_random_bits(device):
    x = halfway(1, device)[0]
    first, second = transform_many(lambda a: (stochastic(a, 1), stochastic(a, 1)), [x] * 70)
    ups = torch.stack(first + second).float().sub(1).mul(2**8).sub(1)
    agreement = (ups @ ups.t() / len(x)).fill_diagonal_(0)
    assert agreement.abs().max() < 0.09
    oracle.assert_same(first[0], transform(lambda a: stochastic(a, 1), x).cpu())


def test_random_bits_depend_on_the_list_index_and_not_on_other_items(device):
    xs = halfway(3, "cpu")
    wanted = transform_many(stochastic, xs, 5)
    others = [torch.ones(2, 2, dtype=F64), torch.ones(9)[::2], xs[2]]
    oracle.assert_same(transform_many(stochastic, [x.to(device) for x in others], 5)[2], wanted[2])


def test_one_seed_is_drawn_for_a_call(device):
    def fn(x):
        return stochastic(x)

    results = []
    for _ in range(2):  # the first is traced
        torch.manual_seed(1)
        results.append(
            (transform_many(fn, halfway(3, device) + drawn(device, (F64,))), torch.rand(3))
        )
    assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0][0], transform_many(fn, halfway(3, device))[0])


def test_is_refused_only_where_autograd_would_record(device):
    xs = [x.requires_grad_() for x in drawn(device)]
    with pytest.raises(RuntimeError, match="transform_many has no derivative.*no_grad"):
        transform_many(torch.neg, xs)
    with pytest.raises(RuntimeError, match="out= does not support"):
        transform_many(torch.neg, xs, out=xs)
    with pytest.raises(RuntimeError, match="no derivative"):
        torch.func.jvp(lambda x: transform_many(torch.neg, [x]), (xs[0],), (xs[0],))
    assert_all_same(transform_many(lambda x: x.detach() * 2, xs), [x.detach() * 2 for x in xs])
    with torch.no_grad():
        assert_all_same(transform_many(torch.neg, xs), [-x for x in xs])


def replaced(values, at, value):
    return [value if index == at else x for index, x in enumerate(values)]


# Each gets two lists of three tensors of shape (4, 6), and a third to write.
BAD_CALLS = {
    r"args\[1\] must hold 3 items, as args\[0\] does, got 2": (
        ValueError,
        lambda xs, ys, out: transform_many(affine, xs, ys[:2], 1, out=out),
    ),
    "at least one list": (TypeError, lambda xs, ys, out: transform_many(affine, xs[0], ys[0], 1)),
    r"args\[1\] must be a list.*generator": (
        TypeError,
        lambda xs, ys, out: transform_many(affine, xs, (y for y in ys), 1, out=out),
    ),
    "fn must be callable": (TypeError, lambda xs, ys, out: transform_many(xs, ys, out=out)),
    "in item 2, args must broadcast": (
        ValueError,
        lambda xs, ys, out: transform_many(affine, xs, replaced(ys, 2, ys[2].t()), 1, out=out),
    ),
    r"in item 1, args\[1\] must be a tensor.*ndarray": (
        TypeError,
        lambda xs, ys, out: transform_many(affine, xs, replaced(ys, 1, numpy.ones(6)), 1, out=out),
    ),
    r"in item 2, args\[0\] must be a strided": (
        TypeError,
        lambda xs, ys, out: transform_many(torch.neg, replaced(xs, 2, xs[2].to_sparse()), out=out),
    ),
    r"in item 2, args\[1\] must be on device": (
        ValueError,
        lambda xs, ys, out: transform_many(
            affine, xs, replaced(ys, 2, ys[2].to("meta")), 1, out=out
        ),
    ),
    "in item 2, out must have dtype": (
        TypeError,
        lambda xs, ys, out: transform_many(torch.neg, replaced(xs, 2, xs[2].half()), out=out),
    ),
    "in item 1, out must have shape": (
        ValueError,
        lambda xs, ys, out: transform_many(torch.neg, replaced(xs, 1, xs[1][0]), out=out),
    ),
    "out must hold 3 tensors": (
        ValueError,
        lambda xs, ys, out: transform_many(torch.neg, xs, out=out[:2]),
    ),
    "out must hold 2 lists": (
        ValueError,
        lambda xs, ys, out: transform_many(pair, xs, ys, 1, out=out),
    ),
    r"out\[0\] must be a tensor, got list": (
        TypeError,
        lambda xs, ys, out: transform_many(torch.neg, xs, out=(out,)),
    ),
    r"out of item \d overlaps out of item \d": (
        ValueError,
        lambda xs, ys, out: transform_many(torch.neg, xs, out=replaced(out, 2, out[0])),
    ),
    r"out of item 0 overlaps args\[0\] of item 2": (
        ValueError,
        lambda xs, ys, out: transform_many(torch.neg, replaced(xs, 2, out[0]), out=out),
    ),
    r"out of item 1 overlaps args\[1\]": (
        ValueError,
        lambda xs, ys, out: transform_many(affine, xs, out[1], 1, out=out),
    ),
    "in item 1, .*complex64": (
        TypeError,
        lambda xs, ys, out: transform_many(torch.neg, replaced(xs, 1, xs[1] * 1j), out=out),
    ),
    "in item 2": (
        TypeError,
        lambda xs, ys, out: transform_many(affine, xs, replaced(ys, 2, None), 1, out=out),
    ),
    "for every item": (
        ValueError,
        lambda xs, ys, out: transform_many(lambda x, k: (x, x) if k else x, xs, [0, 0, 1], out=out),
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_writes_nothing(device, message):
    error, call = BAD_CALLS[message]
    xs, ys = (drawn(device, shapes=[(4, 6)] * 3) for _ in range(2))
    outs = [views.layout((4, 6)).empty(F32, device) for _ in range(3)]
    with pytest.raises(error, match=f"torchops.transform_many: .*{message}"):
        call(xs, ys, outs)
    for out in outs:
        views.assert_untouched(out)


def test_is_refused_inside_a_transform():
    with pytest.raises(ValueError, match="calls transform_many"):
        transform(lambda x: transform_many(torch.neg, [x])[0], torch.ones(2))


def operator_arguments(fn, *args):
    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.last = args
            return op(*args, **(kwargs or {}))

    with Spy() as spy:
        transform_many(fn, *args)
    return spy.last


def test_opcheck(device):
    xs, ys = drawn(device, (F32, F16)), drawn(device)
    args = operator_arguments(lambda x, y, k: (stochastic(x * k, 3), x + y), xs, ys, 2.0)
    op = torch.ops.torchops.transform_many
    torch.library.opcheck(op.default, args)
    torch.library.opcheck(op.out, args, {"out": op(*args)})


@pytest.mark.parametrize(
    "at, wrong, message",
    [
        (0, lambda inputs: inputs[:-1], "inputs must hold as many"),
        (1, lambda programs: f"{programs}\t{programs}", "programs must hold a program"),
        (1, lambda programs: "", "programs must hold a program"),
        (2, lambda counts: [0], "counts must hold positive"),
        (3, lambda lengths: [2, *lengths[1:]], "lengths must hold 1 or the count"),
        (3, lambda lengths: lengths[:-1], "lengths must hold 1 or the count"),
        (4, lambda places: places[:-1], "places must hold a number for each"),
        (4, lambda places: [0, 1, 2**18], "at most 262144 items where fn draws random bits"),
    ],
)
def test_the_operator_checks_its_counts_lengths_and_places(at, wrong, message):
    args = list(operator_arguments(stochastic, halfway(3, "cpu", 4), 1))
    with pytest.raises(ValueError, match=message):
        torch.ops.torchops.transform_many(*replaced(args, at, wrong(args[at])))


@pytest.mark.parametrize("fn", [torch.neg, functools.partial(stochastic, seed=4)])
def test_vmap(device, fn):
    batch, plain = torch.randn(3, 5, device=device), torch.randn(2, device=device)
    got = torch.vmap(lambda x: transform_many(fn, [plain, x, x[0]]))(batch)
    examples = [transform_many(fn, [plain, x, x[0]]) for x in batch]
    assert_all_same(got, [torch.stack(each) for each in zip(*examples, strict=True)])


def test_symbolic_trace():
    traced = torch.fx.symbolic_trace(lambda a, b: transform_many(affine, [a, b], 1, [2, 3]))
    x = torch.randn(3)
    assert_all_same(traced(x, x), [x * 2 + 1, x * 3 + 1])


@pytest.mark.cuda
def test_items_on_several_devices():
    xs = [torch.randn(9, device=name) for name in ("cuda", "cpu", "cuda", "meta")]
    *got, last = transform_many(torch.neg, xs)
    assert [y.device for y in (*got, last)] == [x.device for x in xs]
    assert_all_same(got, [-x for x in xs[:3]])


@pytest.mark.cuda
def test_a_few_launches_that_a_graph_can_hold():
    from torchops._bench import gpu

    xs = drawn("cuda", (F32, F16), [(at + 1, 5) for at in range(300)])
    outs, k = [torch.empty_like(x) for x in xs], torch.tensor(2.0, device="cuda")

    def call():
        return transform_many(torch.mul, xs, k, out=outs)

    assert gpu.launches(call) <= 4
    replay = gpu.graphed(call).make()
    k.fill_(4)
    assert_all_same(replay(), [x * 4 for x in xs])


@pytest.mark.cuda
def test_each_replay_of_a_graph_draws_new_random_bits():
    from torchops._bench import gpu

    xs = halfway(2, "cuda")
    replay = gpu.graphed(lambda: transform_many(stochastic, xs)).make()
    first = [y.clone() for y in replay()]
    assert not torch.equal(*first) and not torch.equal(first[1], replay()[1])
