"""Tests the GPU's row kernel without a GPU: compiled by NVRTC, and run sanitized on the host."""

import functools

import pytest
import torch
from helpers.row_functions import rotate_half
from helpers.sanitizers import listed, run_cases
from helpers.sweeps import sample

from torchops import Quantized, dequantize, quantize, transform
from torchops._arguments import as_tensor
from torchops._codegen import cuda, nvrtc, rows, service
from torchops._codegen.source import Writer
from torchops._dtypes import STORED_AS
from torchops._extension import native
from torchops._program import adamw
from torchops._program.nodes import Node
from torchops._program.parser import parse
from torchops._trace import tracing

pytestmark = pytest.mark.slow


def softmax(x, w):
    return (x * w).softmax(-1) * x.shape[-1].real


def norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1).rsqrt() * w


def scaled(x, w):
    return x * w


def segments(x, w):
    largest = x.max(-1, True)
    return rotate_half(x) * w + x.gather(-1, (w[..., :1] * 3).long() + largest[1] * 0) * largest[0]


def channels(x, w):
    return x.softmax(1) * w


def extremes(x, w):
    return (x * w).amax(0), x.amin(0)


def smallest(x, w):
    return (x * w * 100).long().min()


def gathered(x, w):
    """Gathers rows at indices from -5 to 5, of which some are out of range."""
    return x[(w * 3).long()]


def weighted(x, w):
    return (gathered(x, w) * w[..., None]).sum(-2)


def gathered_softmax(x, w):
    return softmax(gathered(x, w), 1.0)


def quantised(format, **options):
    """Returns a quantising function whose reduction is exact, so both kernels give equal bytes."""

    def fn(x, w):
        q = quantize(x * x.amax(-1, keepdim=True) * w if w.dim() else x, format, **options)
        return q.data, q.scale

    return fn


def both_layouts(block):
    def fn(x, w):
        q = quantize(x * w, "fp8", block=block)
        return q.data, q.scale, q.data.flatten(0, -2).t().contiguous()

    return fn


def float4(x, w):
    return dequantize(
        Quantized(x.view(torch.float4_e2m1fn_x2), w.view(torch.float8_e8m0fnu), "mxfp4")
    )


def rounded(x, w):
    return x * w * dequantize(quantize(x.detach(), "int8", block=48))


def costly(x, w):
    """Has three reductions of each group, as AdamW8bit's step has."""
    for _ in range(3):
        x = dequantize(quantize(x * w, "int8", block=64), torch.bfloat16)
    return x


# A call is a function, the shapes of its two arguments, and the kind of call.
CALLS = [
    (softmax, (300, 3), (3,), "forward"),
    (softmax, (37, 64), (37, 1), "bfloat16"),
    (norm, (9, 333), (333,), "bfloat16"),
    (norm, (2, 3, 2048), (3, 2048), "transposed"),
    (softmax, (2, 9001), (9001,), "in place"),
    (norm, (1, 140_000), (), "forward"),
    (segments, (5, 77), (5, 77), "forward"),
    (norm, (500, 24), (24,), "backward"),
    (norm, (2, 9, 1001), (2, 1, 1001), "backward"),
    (softmax, (9, 4104), (), "backward"),
    (norm, (2, 70_000), (70_000,), "backward"),
    (norm, (9, 20_000), (20_000,), "backward"),
    (norm, (2, 140_000), (), "backward"),
    (scaled, (9000, 8), (8,), "backward"),
    (scaled, (70, 72), (72,), "backward"),
    (scaled, (9, 4099), (4099,), "backward"),
    (scaled, (30, 2500), (2500,), "backward"),
    (scaled, (20, 3, 50), (3, 1), "backward"),
    (quantised("mxfp4", scale_layout="swizzled"), (131, 576), (), "bfloat16"),
    (quantised("nvfp4", tensor_scale=0.01), (5, 1040), (1040,), "bfloat16"),
    (quantised("mxfp4", rounding="stochastic", seed=1), (9, 70), (70,), "forward"),
    (quantised("mxfp4", scale_layout="swizzled"), (40, 24), (), "forward"),
    (quantised("fp8", block=128), (2, 20_000), (20_000,), "forward"),
    (quantised("int8", block=1000), (3, 4097), (), "bfloat16"),
    (both_layouts("row"), (2, 24, 1160), (2, 1, 1160), "bfloat16"),
    (both_layouts("row"), (37, 200), (), "padded"),
    (both_layouts("row"), (32, 4104), (), "bfloat16"),
    (costly, (2, 20_992), (), "bfloat16"),
    (costly, (3, 4112), (4112,), "bfloat16"),
    (float4, (7, 288), (7, 18), "bytes"),
    (float4, (7, 33), (7, 3), "bytes"),
    (rounded, (11, 200), (200,), "backward"),
    (channels, (2, 3, 2100), (3, 1), "bfloat16"),
    (channels, (1, 40, 4100), (40, 1), "in place"),
    (channels, (1, 21, 4100), (21, 1), "backward"),
    (channels, (1, 600, 9), (600, 1), "forward"),
    (extremes, (2100, 40), (40,), "forward"),
    (smallest, (300, 70), (70,), "forward"),
    (gathered, (4, 2056), (9,), "bfloat16"),
    (gathered, (4, 77), (9,), "transposed"),
    (weighted, (6, 333), (7, 3), "bfloat16"),
    (weighted, (6, 40), (300,), "forward"),
    (gathered_softmax, (4, 140_000), (3,), "forward"),
    # A fifth entry is the largest cluster size, which is 1 on every GPU before the H100.
    (softmax, (2, 40_001), (40_001,), "in place", 1),
    (norm, (2, 20_000), (20_000,), "forward", 1),
    (norm, (9, 8192), (8192,), "backward", 1),
    (norm, (9, 20_000), (20_000,), "backward", 1),
    (quantised("fp8", block=128), (2, 40_000), (40_000,), "forward", 1),
    (norm, (2, 70_000), (), "backward", 2),
]


def plan(fn, shape, weight, kind, max_cluster_size=8):
    dtype = {"bfloat16": torch.bfloat16, "bytes": torch.uint8}.get(kind, torch.float32)
    x, w = torch.empty(shape, dtype=dtype), torch.empty(weight, dtype=dtype, device="meta")
    x = (x.transpose(0, -1).contiguous().transpose(0, -1) if kind == "transposed" else x).to("meta")
    trace, inputs = tracing.find(fn, (x, w), {})
    text, inputs = trace.program, [as_tensor(each) for each in inputs]
    if kind == "backward":
        text = service.backward(text, (0,), (0, 1), native.size_classes(inputs, text))
        inputs = [*inputs, torch.empty_like(x)]
    outs = [x] if kind == "in place" else None
    if kind == "padded":  # The last result's rows are padded to a multiple of 16 bytes.
        *outs, last = transform(fn, x, w)
        outs.append(last.new_empty(len(last), -(-len(x) // 16) * 16)[:, : len(x)])
    (planned,) = native.plan_transform(inputs, text, outs, max_cluster_size)
    numbers = [Node("", x.dtype, (), x.item()).slot() if x.is_cpu else 0 for x in inputs]
    slots = numbers + service.signature(text).constants + planned.extents
    return planned, slots, max_cluster_size, (len(x) - 1) * x.stride(0) * x.itemsize


@functools.cache
def plans():
    return [plan(*call) for call in CALLS]


def test_the_calls_cover_every_kind_of_row_kernel():
    variants = [variant for planned, *_ in plans() for variant in planned.variants]
    assert {1, 4, 32, 64} <= {variant.group_threads for variant in variants}
    assert any(variant.loads_reductions for variant in variants)
    assert sum(variant.stages_outputs for variant in variants) == 3
    assert any(variant.streamed and variant.quant_groups_in_registers for variant in variants)
    for flag in (
        "partial_packs",
        "checks_last_pack_only",
        "split",
        "clustered",
        "streamed",
        "transposed",
    ):
        assert {variant.reduces_across_rows for variant in variants if getattr(variant, flag)} >= {
            True,
            flag == "split",
        }


@pytest.mark.parametrize("kind", ["forward", "bfloat16", "in place", "backward"])
def test_no_cluster_is_planned_for_a_gpu_without_them(kind):
    for length in (2**power + odd for power in range(10, 21) for odd in (0, -1)):
        variants = plan(norm, (2, length), (length,), kind, 1)[0].variants
        assert variants and not any(variant.clustered for variant in variants)


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU torch has no NVRTC")
def test_every_planned_kernel_compiles_with_nvrtc():
    for number, (planned, *_) in enumerate(plans()):
        for variant in planned.variants:
            source = cuda.source(planned.launch, variant)
            if number % 4 == 1 and not variant.stages_outputs:
                source = cuda.row_batch_source(planned.launch, variant, 2560)
            has_cluster = variant.clustered or variant.stages_outputs
            code = nvrtc.compile_for(source, (9, 0) if has_cluster else (7, 5))
            assert code.startswith(b"\x7fELF")


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU torch has no NVRTC")
@pytest.mark.parametrize("dtype, amsgrad", [(torch.bfloat16, False), (torch.float32, True)])
def test_the_step_of_adamw8bit_is_one_kernel(dtype, amsgrad):
    variant = adamw.StepVariant(dtype, dtype, None, 2, (torch.float64,) * 5, amsgrad, *[True] * 5)
    program = parse(text := adamw.program(variant))
    shapes = [(576, 1536)] * (4 + amsgrad) + [(576 * 24,)] * (1 + amsgrad)
    shapes += [()] * (len(program.inputs) - len(shapes))
    inputs = [
        torch.empty(x, dtype=y, device="meta") for x, y in zip(shapes, program.inputs, strict=True)
    ]
    (planned,) = native.plan_transform(
        inputs, text, [inputs[0], *inputs[2 : 5 + 2 * amsgrad], inputs[1]]
    )
    assert planned.variants[0].split and planned.variants[0].quant_groups_in_registers
    source = cuda.row_batch_source(planned.launch, planned.variants[0], 2560)
    assert nvrtc.compile_for(source, (7, 5)).startswith(b"\x7fELF")


def reduction(kind, dtype):
    return listed([f"Reduction::Op::{kind}", f"DType::{STORED_AS[dtype]}"])


def case(number, planned, slots, max_cluster_size, last_row):
    launch, variant = planned.launch, planned.variants[0]
    operands = (
        listed(
            [
                x.role,
                f"DType::{STORED_AS[x.dtype]}",
                x.loop,
                x.cross_row,
                x.granularity,
                int(x.is_swizzled),
                reduction(*(x.reduction or ("sum", torch.float32))),
                listed(strides),
                x.gather_alignment,
                last_row,
            ]
        )
        for x, strides in zip(launch.operands, planned.strides, strict=True)
    )
    sm_count = 20 if planned.sizes[1] > 5000 else 1
    flags = (
        int(flag)
        for flag in (
            sm_count,
            max_cluster_size,
            launch.reductions,
            launch.plans_as_backward,
            variant.in_place,
            variant.syncs_before_stores,
            launch.quant_group_size,
            launch.quant_group_reductions,
            launch.may_transpose,
        )
    )
    fields = map(listed, (planned.sizes, planned.lengths, (f"{x}ull" for x in slots), operands))
    last = f"{{ {rows.source(Writer(launch), planned.variants[-1])} }}"
    last = last if len(planned.variants) > 1 else "= gpu;"
    # Every other kernel runs as an item of a batch.
    is_item = number % 2 and not variant.stages_outputs
    item = cuda.item(launch, variant) if is_item else "using Item = void;"
    return f"""
namespace case{number} {{
namespace gpu {{ {rows.source(Writer(launch), variant)} {item} }}
namespace last {last}
namespace host {{ {rows.source(Writer(launch), planned.on_cpu)} }}
void check() {{
  check_rows<gpu::Functor, gpu::Traits, gpu::Item, last::Functor, last::Traits, host::Functor,
             host::Traits>(
      {listed([*fields, *flags]).replace(".", "::")});
}}
}}"""


# Compiling a case takes two seconds, so two thirds of them are left to make stress.
@pytest.mark.parametrize("part", sample(range(3), [0]))
def test_both_devices_agree_under_sanitizers(tmp_path, part):
    cases = [case(number, *each) for number, each in enumerate(plans()[part::3])]
    assert f"{len(cases)} cases" in run_cases(tmp_path, "rows.h", cases, "engine/cpu/rows.cpp")
