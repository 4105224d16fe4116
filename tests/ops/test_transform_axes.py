"""Tests views, and reductions over any axes, in a transform, against eager torch."""

import pytest
import torch
import torch.nn.functional as F
from helpers.axis_functions import CALLS, interleaved_rotary, make
from helpers.row_functions import check, listed
from helpers.sweeps import cases
from torch.testing import assert_close

import torchops
from torchops import transform
from torchops._codegen import service
from torchops._trace import tracing

BF16 = torch.bfloat16


def launches(fn, *args, **options):
    return torchops.explain(fn, *args, **options).count("\nlaunch ")


@pytest.mark.parametrize("dtype", [torch.float64, BF16])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(device, name, dtype):
    check(*make(name, device, dtype))


@pytest.mark.parametrize("name", CALLS)
def test_results_have_eager_strides(name):
    fn, *args = make(name, "cpu")
    for got, wanted in zip(listed(transform(fn, *args)), listed(fn(*args)), strict=True):
        assert got.stride() == torch.empty_like(wanted).stride() or 1 in got.shape


@pytest.mark.parametrize(
    "name, device",
    cases(
        ["interleaved rotary", "group norm", "channels", "cross entropy"],
        ["interleaved rotary", "channels", "cross entropy"],
    ),
)
def test_second_derivatives_and_tangents(device, name):
    fn, *args = make(name, device)
    args = [x.requires_grad_(x.is_floating_point()) for x in args]
    fused = torchops.elementwise(fn)
    assert torch.autograd.gradcheck(fused, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, args, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_under_vmap(device, name):
    fn, first, *others = make(name, device)
    batch = torch.stack([first, first.flip(-1), first * 2])
    got = torch.vmap(lambda x: transform(fn, x, *others))(batch)
    wanted = [
        torch.stack(each) for each in zip(*(listed(fn(x, *others)) for x in batch), strict=True)
    ]
    assert_close(listed(got), wanted)


def test_gradients_of_each_example_under_nested_vmap(device):
    fn, x, weight, bias = make("group norm", device)
    batch = torch.randn(2, 3, *x.shape, dtype=x.dtype, device=device)

    def gradients(f):
        loss = torch.func.grad(lambda w, x: f(x, w, bias).square().sum())
        return torch.vmap(torch.vmap(loss, (None, 0)), (None, 0))(weight, batch)

    assert_close(gradients(torchops.elementwise(fn)), gradients(fn))


@pytest.mark.parametrize("name", ["interleaved rotary", "each head", "channels", "pixel shuffle"])
def test_one_launch(name):
    assert launches(*make(name, "cpu")) == 1


def test_explain_shows_each_launch_and_its_buffers():
    text = torchops.explain(lambda x: x - x.mean(), torch.ones(300, 400))
    assert (
        "launch 2" in text and "buffer 0, the sum across rows" in text and "buffer 0, read" in text
    )


def test_new_sizes_need_no_new_trace_plan_or_kernel(device, traces, monkeypatch):
    def fn(x):
        batch, tokens, _ = x.shape
        heads = x.view(batch, tokens, -1, 16).softmax(-1)
        return heads.reshape(batch * tokens, -1)[:, ::2], x[:, :1].expand(batch, tokens, -1).sin()

    transform(fn, torch.randn(3, 5, 64, device=device))
    kernels = service.load.cache_info().misses
    monkeypatch.setattr(service, "plan", None)
    for shape in [(4, 7, 64), (9, 3, 64), (6, 11, 64)]:
        x = torch.randn(shape, device=device)
        assert_close(transform(fn, x), fn(x))
    assert len(traces) == 1 and service.load.cache_info().misses == kernels


def test_a_modules_tensor_expands_to_the_batch():
    class Token(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token = torch.nn.Parameter(torch.randn(1, 1, 4))

        def forward(self, x):
            return torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)

    module = Token()
    for x in (torch.randn(2, 3, 4), torch.randn(5, 3, 4)):
        assert_close(transform(module, x), module(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, BF16, torch.float32, torch.float64])
@pytest.mark.parametrize("step", [2, 3, 4, 8])
def test_interleaved_elements_at_any_alignment(device, dtype, step):
    def fn(x):
        return torch.stack([x[..., lane::step] for lane in reversed(range(step))], -1).flatten(-2)

    base = torch.arange(5 * 26 * step + 8, device=device).to(dtype)
    for start, pitch in [(0, 24 * step), (1, 24 * step), (0, 25 * step + 1), (step, 26 * step)]:
        x = base.as_strided((5, 24 * step), (pitch, 1), start)
        assert_close(transform(fn, x), fn(x), rtol=0, atol=0)


SHAPES = [
    (70_000, 3),
    (3, 70_000),
    (700, 900),
    (5, 7, 3000),
    (1_100_000,),
    (2, 1_100_000),
    (0, 4),
    (1, 1),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8])
def test_every_kind_of_reduction_over_leading_axes_and_everything(device, dtype):
    def fn(x):
        return (
            x.sum(0),
            x.sum(),
            (x > 0).any(0),
            (x > -200).all(),
            *((x.amax(0), x.min()) if x.numel() else ()),
        )

    for shape in SHAPES:
        x = (torch.randn(shape, device=device) * 20 - 30).clamp(-100, 100).round().to(dtype)
        assert_close(transform(fn, x), fn(x), rtol=1e-6, atol=0)


def test_an_index_is_that_of_the_first_extreme_or_nan(device):
    def fn(x):
        return x.argmax(), x.argmin(0), x.argmax(1, keepdim=True), *x.max(0), x.argmin(keepdim=True)

    for shape in [(6, 5), (3000, 40)]:
        x = torch.randn(shape, device=device).round()
        assert_close(transform(fn, x), fn(x))
        x[4, 2] = x[5, 2] = torch.nan
        assert_close(transform(fn, x), fn(x), equal_nan=True)


@pytest.mark.parametrize("shape", [(5, 3), (3000, 40), (9, 70_000), (3, 1100, 64)], ids=str)
def test_a_mean_across_rows_takes_no_further_launch(device, shape):
    x = torch.randn(shape, device=device) + 3
    for fn in (lambda x: x.mean(), lambda x: x.mean(0), lambda x: x.mean(-2, True).half()):
        assert_close(transform(fn, x), fn(x))
        assert transform(fn, torch.ones_like(x)).eq(1).all()
        assert launches(fn, x) == 1
    check(lambda x: (x.sum(0) / x.shape[-1], x.amax(0) / x.shape[0], x.sum(0) / x.sum()), x)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 45), (BF16, 45), (BF16, 46)])
@pytest.mark.parametrize("channels, device", cases([2, 21, 96, 513, 2048, 2500], [21]))
def test_channels_of_any_count(device, channels, dtype, width):
    def fn(x, weight):
        normed = F.layer_norm(x.permute(0, 2, 3, 1), (x.shape[1],), weight).permute(0, 3, 1, 2)
        return x.softmax(1), normed

    x = torch.randn(2, channels, 47, width, device=device).to(dtype)
    check(fn, x, torch.randn(channels, device=device).to(dtype))


def test_channels_in_place_and_at_an_odd_address(device):
    whole = torch.randn(1 + 3 * 40 * 38 * 38, device=device).to(BF16)
    for x in (whole[:-1].view(3, 40, 38, 38), whole[1:].view(3, 40, 38, 38)):
        wanted = x.float().softmax(1).to(BF16)
        assert_close(transform(lambda x: x.softmax(1), x, out=x), wanted)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(16, 320, 8, 8), (3, 64, 70, 66), (2, 32, 1, 1)], ids=str)
def test_group_norm_on_every_kind_of_kernel(device, shape, memory_format):
    x = torch.randn(shape, device=device).to(BF16).contiguous(memory_format=memory_format)
    weight, bias = torch.randn(2, shape[1], device=device).to(BF16)
    check(lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), x, weight, bias)


def test_sums_repeat_bit_for_bit(device):
    def fn(x):
        return x.sum(), x.sum(0), x.softmax(1), F.group_norm(x, 4)

    x = torch.randn(64, 16, 50, 50, device=device)
    first = transform(fn, x)
    for _ in range(3):
        assert_close(transform(fn, x), first, rtol=0, atol=0)


def test_a_very_long_rows_bits_do_not_depend_on_the_other_rows(device):
    x = torch.randn(9, 1_200_000, device=device)
    assert torch.equal(transform(lambda x: x.sum(-1), x)[3], transform(lambda x: x.sum(-1), x[3]))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_group_norm_keeps_its_digits(device, memory_format):
    x = torch.randn(2, 8, 128, 64, device=device) + 1e4
    x[:, :4, 0, 0] += 3e3  # The first pixel is an outlier, and the first rows are unlike the rest.
    x[:, 4:, :4] -= 50
    x = x.contiguous(memory_format=memory_format)
    got = transform(F.group_norm, x, 4)
    assert_close(got.double(), F.group_norm(x.double(), 4), rtol=1e-5, atol=2e-3)
    assert got.is_contiguous(memory_format=memory_format)
    assert not transform(F.group_norm, torch.full_like(x, 3.3), 4).any()


def test_group_norms_backward_reads_the_saved_statistics():
    fn, *args = make("group norm", "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        transform(fn, *(x.requires_grad_() for x in args))
    assert sorted(saved)[-2:] == [args[0].shape[:2].numel(), args[0].numel()]


IN_PLACE = {
    "interleaved": lambda x: interleaved_rotary(x, 0.5, 2.0),
    "transposed": lambda x: x.T * 2,
    "rolled rows": lambda x: torch.cat([x[1:], x[:1]]),
    "first row": lambda x: x - x[:1],
    "centred": lambda x: x - x.mean(),
    "columns": lambda x: x.softmax(0),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_is_as_if_all_were_read_first(device, name):
    for size in (6, 500):
        x = torch.randn(size, size, device=device)
        wanted = IN_PLACE[name](x)
        assert_close(transform(IN_PLACE[name], x, out=x), wanted)


def test_random_bits_follow_their_elements_through_views(device):
    x = torch.ones(6, 40, device=device)

    def bits(view):
        torch.manual_seed(0)
        return transform(lambda x: view(F.dropout(x, 0.5)), x)

    for view in (lambda x: x.T, lambda x: x.view(8, 30)[1::2], lambda x: x.sum(0)):
        assert_close(bits(view), view(bits(lambda x: x)))


@pytest.mark.parametrize(
    "bounds", [(5,), (2, 9), (9, 2, -3), (3, 3), (0.5, 3), (1, 2, 0.25)], ids=str
)
def test_arange(device, bounds):
    def fn(x):
        return torch.arange(*bounds, device=x.device), torch.arange(
            x.shape[0], dtype=BF16, device=x.device
        ) * x

    x = torch.randn(300, device=device)
    assert_close(transform(fn, x), fn(x))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_every_option(device, reduction):
    def fn(x, target, weight):
        options = {"ignore_index": 2, "reduction": reduction}
        smooth = F.cross_entropy(x, target, weight.detach(), label_smoothing=0.2, **options)
        return smooth, F.nll_loss(x, target, **options)

    x, weight = torch.randn(6, 5, 7, device=device), torch.rand(5, device=device)
    for target in (torch.randint(5, (6, 7), device=device), torch.full((6, 7), 2, device=device)):
        assert_close(transform(fn, x, target, weight), fn(x, target, weight), equal_nan=True)


def test_a_trace_holds_no_sizes():
    first, second = (
        tracing.find(lambda x: x.flatten(1).T, (torch.ones(s),), {})[0]
        for s in [(2, 3, 4), (5, 6, 7)]
    )
    assert first.program == second.program


@pytest.mark.cuda
def test_several_launches_in_a_cuda_graph():
    fn, x, *others = make("group norm", "cuda")
    transform(fn, x, *others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = transform(fn, x, *others)
    x.normal_()
    graph.replay()
    assert_close(y, fn(x, *others))


@pytest.mark.parametrize(
    ("name", "dtype"), [("atan", torch.float32), ("erfc", torch.float32), ("sin", torch.float64)]
)
def test_a_maximum_is_found_again_by_any_loop(device, name, dtype):
    def fn(x):
        y = torch.cat([x, getattr(torch, name)(x)[1:]])[2::2]
        return y.amax(0), y.argmax(0)

    for _ in range(20):
        check(fn, torch.randn(6, 6, dtype=dtype, device=device))


def test_the_gradient_of_a_maximum_goes_to_a_nan(device):
    x = torch.tensor([1, torch.nan, 2], device=device, requires_grad=True)
    assert torch.autograd.grad(transform(torch.max, x), x)[0].tolist() == [0, 1, 0]


def test_shapes_and_the_empty_cache_of_real_code(device):
    def fn(cache, x):
        return torch.cat([cache, x], -2) / x.shape[1:].numel() * len(x)

    x, cache = torch.randn(2, 3, 4, device=device), torch.tensor([], device=device)
    assert_close(transform(fn, cache, x), fn(cache, x))


@pytest.mark.parametrize(
    ("message", "fn"),
    [
        ("can't be cast", lambda x: F.binary_cross_entropy_with_logits(x, x.long())),
        ("cross_entropy", lambda x: F.cross_entropy(x, x[:, 0] > 0)),
        ("kl_div", lambda x: F.kl_div(x.long(), x)),
        (
            "as many elements",
            lambda x: F.cross_entropy(x[..., 0, 0], x[:, 0, 0, 0].long(), x[0, :1, 0, 0]),
        ),
        ("at most two", lambda x: x.t()),
        (
            r"group_norm.*dimension 1 of \(2, 6, 4, 3\) must divide by 4",
            lambda x: F.group_norm(x, 4),
        ),
        ("group_norm.*by 0", lambda x: F.group_norm(x, 0)),
        ("pixel_shuffle.*by 4", lambda x: F.pixel_shuffle(x, 2)),
        ("pixel_unshuffle.*by 2", lambda x: F.pixel_unshuffle(x, 2)),
        ("glu.*by 2", F.glu),
    ],
)
def test_what_torch_refuses_is_refused(message, fn):
    with pytest.raises(ValueError, match=message):
        transform(fn, torch.randn(2, 6, 4, 3))
