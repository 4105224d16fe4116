"""Tests linear against float64: by dequantising, on emulated tensor cores, and on real ones."""

import contextlib
import dataclasses
import functools
import io
import itertools

import pytest
import torch
from helpers import cublas
from helpers import quantize_oracle as oracle
from helpers.quantize_oracle import draw
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import torchops
from torchops import Quantized, _torch, linear, quantize
from torchops._ops import scaled_mm
from torchops._ops.scaled_mm import Gpu

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
EMULATED = {
    "sm_90": Gpu((9, 0), (13, 0)),
    "sm_90, CUDA 12.8": Gpu((9, 0), (12, 8)),
    "sm_80": Gpu((8, 0), (13, 0)),
    "sm_89": Gpu((8, 9), (13, 0)),
    "sm_100": Gpu((10, 0), (13, 0)),
    "sm_120": Gpu((12, 0), (13, 0)),
}
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
# Maps each scaling recipe that an H100 has to the blocks of the input and of the weight.
RECIPES = {
    "tensor": ("tensor", "tensor"),
    "row": ("row", "row"),
    "1x128 by 128x128": (128, (128, 128)),
    "1x128 by 1x128": (128, 128),
}
each_recipe = pytest.mark.parametrize("blocks", RECIPES.values(), ids=RECIPES)


@dataclasses.dataclass
class Machine:
    device: str
    gpu: Gpu | None
    calls: list  # the arguments of each call of torch._scaled_mm

    def record(self, shape, block=None, format="fp8", seed=0, layout="rows", x=None):
        """Returns a Quantized that the oracle makes, so that no kernel is compiled for it."""
        x = draw(shape, seed=seed + len(shape) + shape[0]) if x is None else x
        tensors = oracle.quantize(x, format, block, scale_layout=layout)
        data, scale, tensor_scale = (t if t is None else t.to(self.device) for t in tensors)
        scale = scale.mT.contiguous().mT if layout == "columns" else scale
        return Quantized(data, scale, format, block, tensor_scale, layout)

    def pair(self, blocks, m=8, n=144, k=384):
        leading = m if isinstance(m, tuple) else (m,)
        return self.record((*leading, k), blocks[0]), self.record((n, k), blocks[1], seed=1)

    def bias(self, n=144, dtype=BF16):
        return (50 * draw((n,), seed=2)).to(self.device, dtype)

    def recipes(self):
        return [
            cublas.recipe_of(*map(with_its_storage_on_the_cpu, call[:4]))[0] for call in self.calls
        ]

    def check(self, x, w, bias=None, dtype=None, function=linear):
        """Bounds each result's error by its rounding plus a share of the 2-norm of its terms."""
        self.calls.clear()
        got = function(x, w, bias, dtype=dtype)
        a, b = decoded(x), decoded(w)
        offset = 0 if bias is None else bias.detach().cpu().double()
        wanted, dtype = a @ b.T + offset, dtype or BF16
        assert (got.shape, got.dtype, got.device) == (wanted.shape, dtype, x.data.device)
        assert got.is_contiguous()
        share = 2**-45 if dtype == F64 else 2**-16
        if self.device == "cuda" and dtype != F64:
            share = 2**-6 if dtype == BF16 else 2**-7 if self.calls else share
        terms = (a.square() @ b.square().T + offset**2).sqrt()
        info = torch.finfo(dtype)
        bound = info.eps * (wanted.abs() + info.tiny) + share * terms
        result = got.detach().cpu().double()
        label = (
            f"{describe(x)} by {describe(w)}, to {dtype}; torch._scaled_mm got {self.calls_text()}"
        )
        assert torch.equal(result.isnan(), wanted.isnan()), f"NaN differ: {label}"
        excess = ((result - wanted).abs() / bound).nan_to_num(0)
        assert not (excess > 1).any(), (
            f"{(excess > 1).sum()} of {excess.numel()} are off, from {(excess > 1).nonzero()[0]}, "
            f"by up to {excess.max():.3g} bounds: {label}"
        )
        return got

    def calls_text(self):
        return [
            [(x.dtype, tuple(x.shape), x.stride()) if torch.is_tensor(x) else x for x in call]
            for call in self.calls
        ]

    def check_all(self, cases):
        """Reports every case that fails, and not only the first."""
        failures = []
        for x, w, *rest in cases:
            try:
                self.check(x, w, *rest)
            except AssertionError as error:
                failures.append(str(error).partition("\n")[0] or f"{self.calls_text()} refused")
            except (RuntimeError, ValueError) as error:
                failures.append(f"{describe(x)} by {describe(w)}, {self.calls_text()}: {error!r}")
        assert not failures, f"{len(failures)} cases fail:\n" + "\n".join(failures[:12])


@functools.lru_cache(maxsize=32)
def decoded(q):
    return oracle.dequantize(q).double()


def with_its_storage_on_the_cpu(x):
    flat = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage().cpu()).view(x.dtype)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def describe(q):
    return f"{q.format} {tuple(q.data.shape)} in blocks of {q.block}, {q.scale_layout}"


def on(*names):
    return pytest.mark.parametrize("machine", names, indirect=True)


@pytest.fixture(params=["cpu", "sm_90", CUDA])
def machine(request, monkeypatch):
    kernel, gpu, device = torch._scaled_mm, EMULATED.get(request.param), "cpu"
    if gpu:
        kernel = functools.partial(cublas.scaled_mm, gpu)
        monkeypatch.setattr(scaled_mm, "gpu_of", lambda device: gpu)
    elif request.param == "cuda":
        gpu, device = scaled_mm.gpu_of(torch.device("cuda", 0)), "cuda"
    made = Machine(device, gpu, [])
    monkeypatch.setattr(_torch, "scaled_mm", lambda *args: made.calls.append(args) or kernel(*args))
    return made


def needs_every_recipe(machine):
    if not (machine.gpu and machine.gpu.has_cublas_recipes):
        pytest.skip("needs compute capability 9.0 and CUDA 12.9")


@on("sm_90", CUDA)
@pytest.mark.parametrize("k", [896, 1024, 11008])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_at_the_widths_of_models(machine, recipe, k):
    needs_every_recipe(machine)
    x, w = machine.pair(RECIPES[recipe], 256 if machine.device == "cuda" else 4, 272, k)
    machine.check(x, w)
    assert machine.recipes() == [recipe]
    assert [each.data_ptr() for each in machine.calls[0][:2]] == [q.data.data_ptr() for q in (x, w)]


def test_the_emulation_misreads_unpadded_scales_as_cublas_does():
    machine = Machine("cpu", EMULATED["sm_90"], [])
    x, w = machine.record((4, 896), 128, layout="columns"), machine.record((256, 896), (128, 128))
    scale = torch.cat([w.scale, w.scale])[:2]  # leaves storage to read past the end
    got = cublas.scaled_mm(machine.gpu, x.data, w.data.T, x.scale, scale.T, None, None, F32)
    wanted = oracle.dequantize(x) @ oracle.dequantize(w).T
    assert (got - wanted).norm() > 0.1 * wanted.norm()


@on("sm_90", CUDA)
@pytest.mark.parametrize(
    ("blocks", "layout"),
    [(("tensor", "tensor"), "rows"), (("row", "row"), "rows"), ((128, (128, 128)), "columns")],
    ids=str,
)
def test_operands_in_the_layout_of_cublas_are_not_copied(machine, blocks, layout):
    needs_every_recipe(machine)
    x, w = machine.record((8, 512), blocks[0], layout=layout), machine.record((256, 512), blocks[1])
    x = dataclasses.replace(x, data=torch.cat([x.data, x.data], 1)[:, 512:])
    bias = machine.bias(256)
    machine.check(x, w, bias)
    given = [x.data, w.data, x.scale, w.scale, bias]
    assert [each.data_ptr() for each in machine.calls[0][:5]] == [each.data_ptr() for each in given]


@on("sm_90", "sm_120", CUDA)
def test_every_pair_of_blocks(machine):
    blocks = ["tensor", "row", (48, -1), 128, (128, 128), (256, 256), (64, 384), (-1, 128), 64]
    inputs = [machine.record((2, 131, 400), block) for block in blocks]
    weights = [machine.record((272, 400), block) for block in blocks]
    machine.check_all(itertools.product(inputs, weights))


@on(*EMULATED)
def test_which_blocks_use_the_tensor_cores(machine):
    def uses(block, other=None, format="fp8"):
        machine.check(
            machine.record((8, 384), block, format),
            machine.record((16, 384), other or block, format),
        )
        return bool(machine.calls)

    has_float8, is_h100 = machine.gpu.capability >= (8, 9), machine.gpu == EMULATED["sm_90"]
    assert uses("tensor") == uses("row", "tensor") == uses((3, 1000)) == has_float8
    assert uses(128, "row") == uses("tensor", (128, 256)) == uses((5, 128)) == is_h100
    assert uses(32, format="mxfp8") == (machine.gpu.capability >= (10, 0))
    assert not (uses(64) or uses((128, 1)) or uses("row", format="int8"))


@on("sm_90", "sm_100", CUDA)
def test_every_pair_of_formats_and_scale_layouts(machine):
    kinds = [
        *((format, None, "rows") for format in oracle.FORMATS),
        *((format, 128, "columns") for format in ("fp8", "fp8_e5m2")),
        ("fp8_e5m2", "tensor", "rows"),
        ("fp8", "tensor", "rows"),
        ("fp8", (128, 128), "columns"),
        ("mxfp8", None, "columns"),
        ("mxfp8", None, "swizzled"),
        ("nvfp4", None, "swizzled"),
    ]
    for k in (256, 138):
        inputs, weights = (
            [
                machine.record((rows, k), block, format, layout=layout)
                for format, block, layout in kinds
            ]
            for rows in (5, 130)
        )
        machine.check_all(itertools.product(inputs, weights))


@on("sm_90", "sm_89", CUDA)
@each_recipe
def test_any_sizes(machine, blocks):
    sizes = [(m, 144, 384) for m in (1, 2, 3, 4, 12, 17, 129, (), (1, 1), (2, 3, 5))]
    sizes += [(8, n, 384) for n in (1, 15, 16, 130, 576)]
    sizes += [(8, 144, k) for k in (1, 15, 16, 128, 129, 144, 576, 1000)]
    sizes += [(1, 1, 1), (1, 1, 300), (0, 16, 256), ((2, 0), 16, 256), (4, 0, 256), (4, 16, 0)]
    machine.check_all((*machine.pair(blocks, m, n, k), machine.bias(n)) for m, n, k in sizes)


@each_recipe
def test_any_strides(machine, blocks):
    def transposed(x):
        return x.mT.contiguous().mT if x.dim() > 1 else x

    def misaligned(x):
        return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)

    def stepped(x):
        return torch.stack([x, x], -1)[..., 1]

    def narrowed(x):
        return torch.cat([x, x[..., :1]], -1)[..., :-1] if x.dim() else x

    def expanded(x):
        return x[:1].expand(x.shape) if x.dim() else x

    def seen(q, view):
        return dataclasses.replace(q, data=view(q.data), scale=view(q.scale))

    machine.check_all(
        (*(seen(q, view) for q in machine.pair(blocks, m, 144, 512)), view(machine.bias()))
        for view in (transposed, misaligned, stepped, narrowed, expanded)
        for m in (8, 1, (2, 4))
    )


@on("sm_90", "sm_89", CUDA)
@each_recipe
def test_each_dtype_with_each_bias(machine, blocks):
    x, w = machine.pair(blocks)
    biases = [None, *(machine.bias(dtype=dtype) for dtype in (BF16, F16, F32))]
    machine.check_all((x, w, bias, dtype) for bias in biases for dtype in (BF16, F16, F32, F64))


@each_recipe
def test_narrow_scales_and_one_on_the_cpu(machine, blocks):
    x, w = (dataclasses.replace(q, scale=q.scale.bfloat16()) for q in machine.pair(blocks))
    machine.check(x, w)
    if blocks[0] == "tensor":
        machine.check(dataclasses.replace(x, scale=x.scale.cpu()), w)


@on("sm_90", "sm_100", CUDA)
@each_recipe
def test_the_tensor_cores_take_what_other_writers_store(machine, blocks):
    def records(shape, block):
        x = draw(shape, seed=shape[0])
        data, scale, _ = oracle.quantize(x, "fp8", block, "up")
        data, scale = data.to(machine.device), scale.to(machine.device)
        exponents = (scale.view(torch.int32) >> 23).to(torch.uint8)
        stored = exponents.view(-1) if block in ("tensor", "row") else exponents
        return Quantized(data, scale, "fp8", block), Quantized(
            data.view(torch.uint8), stored, "fp8", block
        )

    (x, stored_x), (w, stored_w) = records((6, 896), blocks[0]), records((144, 896), blocks[1])
    machine.check(x, w, function=lambda *_, dtype: linear(stored_x, stored_w))
    assert machine.calls or not machine.gpu or machine.gpu.capability < (9, 0)


def test_linear_is_refused_inside_a_transform():
    with pytest.raises(ValueError, match="calls torchops.linear"):
        torchops.transform(lambda x: linear(*[quantize(x, "fp8")] * 2), torch.ones(4, 32))


@pytest.mark.parametrize("block", ["tensor", "row", 128, 64])
def test_a_float16_result_is_finite_for_operands_outside_its_range(machine, block):
    x = machine.record((8, 384), block, x=draw((8, 384)) * 1e7)
    w = machine.record((16, 384), block, x=draw((16, 384), seed=1) * 1e-8)
    assert machine.check(x, w, dtype=F16).isfinite().all()


@on("cpu", "sm_90", "sm_120", CUDA)
@pytest.mark.parametrize("blocks", [*RECIPES.values(), (64, 64)], ids=str)
def test_nan_blocks_reach_the_result(machine, blocks):
    x, w = draw((6, 400)), draw((300, 400), seed=1)
    spoiled_x, spoiled_w = x.clone(), w.clone()
    spoiled_x[2, 399], spoiled_w[290, 130] = torch.inf, torch.nan
    for pair in [(spoiled_x, w), (x, spoiled_w)]:
        records = (machine.record(t.shape, b, x=t) for t, b in zip(pair, blocks, strict=True))
        assert machine.check(*records).isnan().any()


@pytest.mark.parametrize("leading", [(), (7,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("bias_dtype", [BF16, F32])
def test_the_bias_gets_its_gradient(machine, leading, bias_dtype):
    bias = machine.bias(dtype=bias_dtype).requires_grad_()
    y = machine.check(*machine.pair((128, (128, 128)), leading), bias)
    grad = draw(tuple(y.shape), BF16).to(machine.device)
    y.mul_(2).backward(grad)  # a residual writes in place like this
    torch.testing.assert_close(bias.grad, (2 * grad.view(-1, 144).double().sum(0)).to(bias_dtype))


def test_forward_mode_and_vmap(machine):
    (x, w), bias = machine.pair(("row", "row"), (3, 4)), machine.bias(dtype=F32)
    with forward_ad.dual_level():
        y = linear(x, w, forward_ad.make_dual(bias, torch.ones_like(bias)), dtype=F32)
        assert (forward_ad.unpack_dual(y).tangent == 1).all()
    machine.check(x, w, bias, F32, torch.vmap(linear, (0, None, None)))


def test_a_quantized_operand_has_no_derivative(machine):
    x, w = machine.pair(("row", "row"))
    w.scale.requires_grad_()
    with pytest.raises(RuntimeError, match="linear has no derivative for input or weight"):
        linear(x, w)
    with torch.no_grad():
        assert not linear(x, w).requires_grad


@pytest.mark.parametrize("block", ["row", 64])
def test_autocast_and_inference_mode_change_nothing(machine, block):
    (x, w), bias = machine.pair((block, block)), machine.bias(dtype=F32)
    for dtype, mode in itertools.product(
        (None, F32), (torch.autocast(machine.device, F16), torch.inference_mode())
    ):
        wanted = linear(x, w, bias, dtype=dtype)
        with mode:
            oracle.assert_same(linear(x, w, bias, dtype=dtype), wanted)


@on("sm_90", CUDA)
@pytest.mark.parametrize("block", ["row", (128, 128)], ids=str)
def test_compiled_with_any_number_of_tokens(machine, block):
    w, bias = machine.record((144, 896), block), machine.bias().requires_grad_()

    def layer(x):
        return linear(quantize(x, "fp8", block=block), w, bias)

    torch._dynamo.reset()
    backend = "inductor" if machine.device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (8, 5, 130):
        x = draw((2, tokens, 896), BF16).to(machine.device)
        machine.calls.clear()
        got, calls = compiled(x), len(machine.calls)
        oracle.assert_same(got, layer(x))
        assert len(machine.calls) == 2 * calls
        assert (torch.autograd.grad(got.sum(), bias)[0] == 2 * tokens).all()


@on("cpu")
def test_export_and_fx_hold_one_call(machine):
    x, w = machine.record((4, 64), 32), machine.record((16, 64), "tensor")

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return torchops.linear(x, w, dtype=F32)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (x, w)), file)
    for module in (torch.export.load(file).module(), torch.fx.symbolic_trace(Layer())):
        assert sum("linear" in str(node.target) for node in module.graph.nodes) == 1
        oracle.assert_same(module(x, w), Layer()(x, w))


def test_an_export_refuses_forward_mode():
    q, bias = torchops.quantize(torch.randn(4, 16), "int8"), torch.zeros(4)

    class Layer(torch.nn.Module):
        def forward(self, q, bias):
            return torchops.linear(q, q, bias)

    exported = torch.export.export(Layer(), (q, bias)).module()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda bias: exported(q, bias), (bias,), (bias + 1,))


@pytest.mark.slow
def test_onnx_refuses_by_name():
    pytest.importorskip("onnxscript")

    class Layer(torch.nn.Module):
        def forward(self, data, scale):
            record = torchops.Quantized(data, scale, "int8")
            return torchops.linear(record, record)

    q, table = torchops.quantize(torch.randn(4, 16), "int8"), torchops.onnx.translation_table()
    with pytest.raises(Exception, match="linear, quantize and dequantize cannot be exported"):
        torch.onnx.export(Layer().eval(), (q.data, q.scale), custom_translation_table=table)


@on("sm_90", CUDA)
def test_opcheck(machine):
    x, w = machine.pair((128, (128, 128)), (2, 3), 20)
    fields = (x.data, x.scale, "fp8", [1, 128], None, "rows")
    fields += (w.data, w.scale, "fp8", [128, 128], None, "rows")
    # The check of the schema compares the inputs in a way that torch lacks for float8.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    bias = machine.bias(20).requires_grad_()
    torch.library.opcheck(torch.ops.torchops.linear, (bias, *fields, BF16), test_utils=checks)


@on(CUDA)
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("blocks", [*RECIPES.values(), ("tensor", "row"), (64, 64)], ids=str)
def test_a_cuda_graph_replays_on_new_values(machine, blocks, dtype):
    x = draw((7, 900), BF16).cuda()
    w, bias = machine.record((130, 900), blocks[1]), machine.bias(130)

    def layer():
        return linear(quantize(x, "fp8", block=blocks[0]), w, bias, dtype=dtype)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer()
    x.copy_(draw((7, 900), seed=5))
    w.scale.mul_(3)
    graph.replay()
    oracle.assert_same(y, machine.check(quantize(x, "fp8", block=blocks[0]), w, bias, dtype))


def ones(*shape, format="fp8", **changes):
    return dataclasses.replace(quantize(torch.ones(shape), format), **changes)


def calling(x=(4, 32), w=(16, 32), bias=None, dtype=None, **changes):
    return lambda: linear(ones(*x), ones(*w, **changes), bias and bias(), dtype=dtype)


BAD_CALLS = {
    "input must be a tensor or a torchops.Quantized, got list": (
        TypeError,
        lambda: linear([1.0] * 32, ones(16, 32)),
    ),
    "weight must be a torchops.Quantized, got Tensor": (
        TypeError,
        lambda: linear(ones(4, 32), torch.ones(16, 32)),
    ),
    "weight.scale must be a tensor, got NoneType": (TypeError, calling(scale=None)),
    "bias must be a tensor or None, got float": (TypeError, calling(bias=lambda: 1.0)),
    "bias must be .*, got torch.int64": (TypeError, calling(bias=lambda: torch.arange(16))),
    "dtype must be .* or torch.float64, got torch.int8": (TypeError, calling(dtype=torch.int8)),
    r"bias must have shape \(16,\), got \(1,\)": (ValueError, calling(bias=lambda: torch.ones(1))),
    "bias must be on device cpu, got meta": (
        ValueError,
        calling(bias=lambda: torch.ones(16, device="meta")),
    ),
    r"weight must have 2 dimensions, got shape \(32,\)": (ValueError, calling(w=(32,))),
    r"input must have shape \(..., 32\) .* got \(4, 48\)": (ValueError, calling(x=(4, 48))),
    r"input must have shape \(..., 32\) .* got \(\)": (ValueError, calling(x=())),
    r"weight.scale must have shape \(16, 2\) .* got \(16, 1\)": (ValueError, calling(block=16)),
    "weight.tensor_scale must be None for 'fp8'": (ValueError, calling(tensor_scale=2.0)),
    "weight.scale_layout must be 'rows' or 'columns'": (ValueError, calling(scale_layout="tiles")),
}


@on("cpu", "sm_90")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, FakeTensorMode])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(machine, mode, message):
    error, call = BAD_CALLS[message]
    with mode(), pytest.raises(error, match=f"^torchops.linear: {message}"):
        call()
    assert not machine.calls
