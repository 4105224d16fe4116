"""Tests a tensor as an index in a transform, against eager torch."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers.axis_functions import weighted_rows
from helpers.row_functions import check
from torch.testing import assert_close

import torchops
from torchops import transform
from torchops._trace import tracing

BF16, F64 = torch.bfloat16, torch.float64


def rows(x, index):
    return x[index]


def make(device, shape, index_shape, dtype=F64, dim=0):
    x = torch.randn(shape, device=device).to(dtype)
    return x, torch.randint(shape[dim], index_shape, device=device)


def launches(fn, *args):
    return torchops.explain(fn, *args).count("\nlaunch ")


# Each function comes with the shapes of its table and of its index, and the indexed dimension.
CALLS = {
    "negative indices": (lambda x, i: x[i - 5], (5, 3, 4), (2, 6), 0),
    "elements": (lambda x, i: x[i.int()].exp(), (9,), (40,), 0),
    "one index": (lambda x, i: x[i] * x, (5, 7), (), 0),
    "one row": (rows, (1, 7), (4,), 0),
    "among slices": (lambda x, i: x[1, None, ::2, i, 1:], (2, 5, 4, 6), (3, 2), 2),
    "columns": (lambda x, i: x.index_select(-1, i), (3, 8), (5,), -1),
    "a computed table": (lambda x, i: torch.cat([x.sin(), x.softmax(-1)])[2 * i], (5, 7), (6,), 0),
    "a viewed table": (lambda x, i: x.t().reshape(4, 6)[i], (4, 6), (9,), 0),
    "a masked table": (
        lambda x, i: (x * torch.arange(x.numel(), device=x.device).view(x.shape))[i],
        (4, 6),
        (9,),
        0,
    ),
    "a computed index": (lambda x, i: x[x.argmax(-1)] * x[i], (6, 6), (6,), 0),
    "a computed column": (lambda x, i: x[:, x[0].argmax()] * x[:, 0][i], (3, 20), (3,), 0),
    "a shared column": (
        lambda x, i: x[i].gather(-1, x[0].argmax().expand(3, 1)),
        (3, 20),
        (3,),
        0,
    ),
    "a gather of a gather": (lambda x, i: x[i][i].gather(-1, i[:, None]), (6, 6), (6,), 0),
    "an index for each column": (lambda x, i: x * x[0][i], (6, 6), (6,), 0),
    "interleaved": (lambda x, i: x[i][:, ::2] * x[i][:, 1::2], (5, 34), (7,), 0),
    "a long bag": (lambda x, i: F.embedding(i, x).mean(1), (9, 20), (3, 40), 0),
    "a short bag": (lambda x, i: F.embedding(i, x, padding_idx=-2).amax(1), (3, 20), (4, 2), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(device, name):
    fn, shape, index_shape, dim = CALLS[name]
    check(fn, *make(device, shape, index_shape, dim=dim))


@pytest.mark.parametrize("width", [1, 333, 2048])
def test_a_weighted_sum_is_one_launch(device, width):
    x, index = make(device, (11, width), (24,), BF16)
    weights = torch.rand(6, 4, device=device)
    assert launches(weighted_rows, x, index, weights) == 1
    assert launches(lambda x, order: x[order // 4], x, index) == 1
    assert launches(lambda x, i: x.flatten(0, 1)[i], x[:10].unflatten(0, (2, 5)), index) == 1
    check(weighted_rows, x, index, weights)


def test_any_view_of_the_table(device):
    x, index = make(device, (40, 48), (50,), BF16)
    for view in (
        x,
        x[:, 1:33],
        x.view(-1)[:1440].view(40, 36)[:, :32],
        x.t(),
        x[:1].expand(40, 48),
    ):
        assert torch.equal(transform(rows, view, index[::2]), view[index[::2]])


def test_gathered_rows_are_loaded_as_aligned_vectors():
    def accesses(x):
        trace, inputs = tracing.find(rows, (x, torch.zeros(9, dtype=torch.long)), {})
        (planned,) = torchops._extension.native.plan_transform(inputs, trace.program, None)
        operands = enumerate(planned.launch.operands)
        return [planned.variants[0].access(k).name for k, x in operands if x.gather_alignment]

    assert accesses(torch.ones(5, 64)) == ["aligned"]
    assert accesses(torch.ones(5, 65)[:, :64]) == ["adjacent"]


def test_an_index_out_of_range_gives_nan_and_no_gradient(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    index = torch.tensor([3, -4, 2**62, -(2**63), -1, 1], device=device)
    for fn, inside in ((rows, [-1, 1]), (lambda x, i: x.index_select(0, i), [1])):
        y = transform(fn, x, index)
        assert y[: -len(inside)].isnan().all() and torch.equal(y[-len(inside) :], x[inside])
        (grad,) = torch.autograd.grad(y, x, y)
        assert_close(grad, torch.autograd.grad(x[inside], x, x[inside])[0])


def test_empty_tensors(device):
    for shape, count in (((4, 3), 0), ((4, 0), 5)):
        check(rows, *make(device, shape, (count,)))
    x = torch.empty(0, 3, device=device, requires_grad=True)
    y = transform(rows, x, torch.zeros(2, dtype=torch.long, device=device))
    assert y.isnan().all() and torch.autograd.grad(y.sum(), x)[0].shape == (0, 3)


def test_second_derivatives_and_tangents(device):
    x, index = make(device, (5, 3), (8,))
    args = (x.requires_grad_(), index, torch.rand(4, 2, dtype=F64, device=device).requires_grad_())
    fused = torchops.elementwise(lambda *xs: weighted_rows(*xs).sin())
    assert torch.autograd.gradcheck(fused, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dims", [(0, 0), (None, 0), (0, None)])
def test_gradients_inside_and_outside_vmap(device, dims):
    batches = make(device, (3, 5, 4), (3, 7), dim=1)
    x, index = (each if dim == 0 else each[0] for each, dim in zip(batches, dims, strict=True))

    def gradients(fn):
        inside = torch.vmap(torch.func.grad(lambda x, i: fn(x, i).sin().sum()), dims)(x, index)
        return inside, torch.func.grad(lambda x: torch.vmap(fn, dims)(x, index).sin().sum())(x)

    assert_close(gradients(torchops.elementwise(rows)), gradients(rows))


def test_the_gradient_repeats_bit_for_bit(device):
    x, index = make(device, (7, 64), (20_000,), torch.float32)
    y = transform(rows, x.requires_grad_(), index)
    incoming = torch.randn_like(y)
    first, *others = (torch.autograd.grad(y, x, incoming, retain_graph=True)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


def test_the_table_as_out(device):
    x, index = make(device, (40, 33), (40,))
    wanted = x[index]
    assert torch.equal(transform(rows, x, index, out=x), wanted)


def test_gathered_rows_can_be_quantised(device):
    def fn(x, index):
        q = torchops.quantize(x[index], "fp8", block=32)
        return q.data.view(torch.uint8), q.scale

    x, index = make(device, (9, 128), (20,), BF16)
    assert launches(fn, x, index) == 1
    assert_close(transform(fn, x, index), fn(x, index), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_cuda_graph_captures_the_forward_and_the_backward():
    x, index = make("cuda", (50, 64), (5000,), torch.float32)

    def step(fn):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(fn(leaf, index).square().sum(), leaf)[0]

    fused, graph = torchops.elementwise(rows), torch.cuda.CUDAGraph()
    step(fused)
    with torch.cuda.graph(graph):
        grad = step(fused)
    index.random_(50)
    graph.replay()
    assert_close(grad, step(rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x, i: x[i, i], ValueError, "one int64 or int32 tensor"),
        (lambda x, i: x[i.byte()], ValueError, "one int64 or int32 tensor"),
        (lambda x, i: i[i], TypeError, "indexing takes a float tensor"),
        (lambda x, i: x.index_select(0, i[None]), ValueError, "at most one dimension"),
        (lambda x, i: F.embedding(i, x, max_norm=1.0), ValueError, "with max_norm"),
        (lambda x, i: F.embedding(i, x, padding_idx=4), ValueError, "padding_idx must be within"),
        (lambda x, i: F.embedding(i, x[0]), ValueError, "two dimensions"),
    ],
)
def test_refusals(fn, error, message):
    with pytest.raises(error, match=message):
        transform(fn, *make("cpu", (4, 4), (3,)))


def test_program_text_is_checked():
    def run(node, index):
        fields = {"version": 2, "inputs": ["float32", "int64", "float32"], "layouts": []}
        text = json.dumps(fields | {"nodes": [node], "outputs": [[3, 2]]})
        return torch.ops.torchops.transform([x, index, torch.empty(3, 4)], text)[0]

    x, index = torch.randn(3, 4), torch.tensor([[2], [7], [-1]])
    assert torch.equal(run(["take", "float32", [0, 1], -2, [0, 2]], index), x[[2, 0, 0]])
    sums = torch.stack([x[1] + x[2], torch.zeros(4), x[0]])
    assert torch.equal(run(["scatter", "float32", [0, 1], -2, [0, 2]], index), sums)
    for op in ("take", "scatter"):
        for node, given in (
            ([op, "float32", [0, 1], 0, [0, 2]], index),
            ([op, "float32", [0, 2], -2, [0, 2]], index),
            ([op, "float32", [0, 1], -2, [2]], index),
            ([op, "float32", [0, 1], -2, [0, 2]], index[:2]),
        ):
            with pytest.raises(ValueError, match="program is not valid"):
                run(node, given)
    with pytest.raises(ValueError, match="a scatter does not fit"):
        run(["scatter", "float32", [0, 1], -2, [1, 2]], index)
